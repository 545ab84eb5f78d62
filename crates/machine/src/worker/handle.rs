//! The parent's end of one NVML process, which several calls can use at once.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, Command};
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;

use super::child::{Request, WORKER_ARGUMENT};

type Caller = oneshot::Sender<io::Result<String>>;

/// The process is killed when this is dropped.
pub(super) struct Worker {
    pub pid: Option<u32>,
    calls: mpsc::UnboundedSender<(Request, Caller)>,
    relay: JoinSet<()>,
}

impl Worker {
    /// `opening` is the first line that it reads.
    pub fn start(program: &Path, opening: String) -> io::Result<Self> {
        let mut command = Command::new(program);
        command.arg0("gpuwright").arg(WORKER_ARGUMENT).stdin(Stdio::piped()).stdout(Stdio::piped());
        // In a group of its own, so that Ctrl-C does not end it in the middle of a change.
        let child = command.process_group(0).kill_on_drop(true).spawn()?;
        let (calls, incoming) = mpsc::unbounded_channel();
        let mut worker = Self { pid: child.id(), calls, relay: JoinSet::new() };
        worker.relay.spawn(relay(child, opening, incoming));
        Ok(worker)
    }

    pub async fn exchange<T: DeserializeOwned>(&self, request: Request) -> io::Result<T> {
        let (caller, answer) = oneshot::channel();
        drop(self.calls.send((request, caller)));
        Ok(serde_json::from_str(&answer.await.map_err(io::Error::other)??)?)
    }

    /// Lets it shut the library down first.
    pub async fn stop(self, deadline: Duration) {
        let Self { calls, mut relay, .. } = self;
        drop(calls);
        drop(tokio::time::timeout(deadline, relay.join_next()).await);
    }
}

async fn relay(mut child: Child, opening: String, mut calls: mpsc::UnboundedReceiver<(Request, Caller)>) {
    let mut waiting = BTreeMap::<u64, Caller>::new();
    let converse = async {
        let (mut requests, answers) = child.stdin.take().zip(child.stdout.take())?;
        let (mut answers, mut count) = (BufReader::new(answers).lines(), 0);
        requests.write_all((opening + "\n").as_bytes()).await.ok()?;
        loop {
            tokio::select! {
                call = calls.recv() => {
                    let (request, caller) = call?;
                    count += 1;
                    waiting.insert(count, caller);
                    let line = serde_json::to_string(&(count, request)).ok()? + "\n";
                    requests.write_all(line.as_bytes()).await.ok()?;
                }
                line = answers.next_line() => {
                    let line = line.ok()??;
                    let (number, answer) = line.split_once(' ')?;
                    drop(waiting.remove(&number.parse().ok()?)?.send(Ok(answer.to_owned())));
                }
            }
        }
    };
    let None::<std::convert::Infallible> = converse.await;
    let end =
        child.wait().await.map_or_else(|error| error.to_string(), |status| format!("it ended with {status}"));
    let refuse = |caller: Caller| drop(caller.send(Err(io::Error::other(end.clone()))));
    waiting.into_values().for_each(refuse);
    while let Some((_, caller)) = calls.recv().await {
        refuse(caller);
    }
}
