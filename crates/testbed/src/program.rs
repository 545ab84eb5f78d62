//! A gpuwright process with its output in a file.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

/// Generous, since a loaded CI machine is slow. Nothing waits this long unless it fails.
pub(crate) const PATIENCE: Duration = Duration::from_secs(90);

/// Asks until there is an answer.
pub(crate) async fn poll<T>(what: &str, mut ask: impl AsyncFnMut() -> Result<Option<T>>) -> Result<T> {
    let asking = async {
        loop {
            match ask().await? {
                Some(answer) => return Ok(answer),
                None => sleep(Duration::from_millis(25)).await,
            }
        }
    };
    timeout(PATIENCE, asking).await.with_context(|| format!("waited in vain for {what}"))?
}

/// Killed when dropped.
pub struct Running {
    child: Child,
    log: PathBuf,
}

impl Running {
    pub(crate) fn spawn(command: &mut Command, log: &Path) -> Result<Self> {
        let file = File::create(log)?;
        let child =
            command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file).kill_on_drop(true).spawn()?;
        Ok(Self { child, log: log.to_owned() })
    }

    pub fn log(&self) -> String {
        std::fs::read_to_string(&self.log).unwrap_or_default()
    }

    pub async fn logs(&self, text: &str) -> Result<()> {
        poll(&format!("{text:?} in the log"), async || Ok(self.log().contains(text).then_some(()))).await
    }

    pub async fn terminate(self) -> Result<ExitStatus> {
        self.end(Signal::TERM).await
    }

    pub async fn kill(self) -> Result<ExitStatus> {
        self.end(Signal::KILL).await
    }

    async fn end(mut self, signal: Signal) -> Result<ExitStatus> {
        let pid = self
            .child
            .id()
            .and_then(|pid| Pid::from_raw(pid.try_into().ok()?))
            .context("it has already ended")?;
        kill_process(pid, signal)?;
        Ok(timeout(PATIENCE, self.child.wait()).await??)
    }

    /// The most that the process has had resident, in KiB.
    pub fn peak_memory(&self) -> Option<u64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.child.id()?)).ok()?;
        status.lines().find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next()?.parse().ok())
    }

    /// The resident memory of the process and its children in KiB, with pages that they share counted once.
    pub fn memory(&self) -> Option<u64> {
        let pid = self.child.id()?.to_string();
        let children = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).ok()?;
        let rollup = |pid: &str, fields: &[&str]| {
            let text = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
            let field = |name: &&str| {
                text.lines()
                    .find_map(|line| line.strip_prefix(*name)?.split_whitespace().next()?.parse::<u64>().ok())
            };
            fields.iter().map(field).sum::<Option<u64>>()
        };
        let own =
            children.split_whitespace().map(|child| rollup(child, &["Private_Clean:", "Private_Dirty:"]));
        own.chain([rollup(&pid, &["Rss:"])]).sum()
    }
}
