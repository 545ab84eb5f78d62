//! NVML in a child process.
//!
//! A call that hangs cannot be cancelled, a loaded library keeps the driver busy, and a crash in it would take the
//! node's devices from the kubelet. Ending the child solves all three. The child is this same program, and
//! answers one line of JSON with another.

use std::fs::File;
use std::io::{self, BufRead, Write};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use async_trait::async_trait;
use gpuwright_model::{Gpu, GpuIndex, GpuUuid, Inventory, Xid};
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStdin, ChildStdout, Command};
use tokio::sync::Mutex;

use crate::nvml::Nvml;
use crate::{Call, Code, DriverError, DriverGate, Gpus, Lock, LockFile, Reply, Roots, clients, within};

/// A program that uses [`NvmlProcess`] calls [`serve_worker`] when this is its first argument.
pub const WORKER_ARGUMENT: &str = "__nvml-worker";

#[derive(Serialize, Deserialize)]
enum Request {
    Inventory,
    Gpu(GpuUuid),
    Perform(GpuUuid, Call),
    /// Every answer carries the Xids so far, so this asks for nothing else.
    Xids,
}

/// The child's main function. It ends when the parent does.
pub fn serve_worker() -> io::Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    // Whatever the library prints must not reach the parent as an answer.
    let mut answers = File::from(rustix::io::fcntl_dupfd_cloexec(io::stdout(), 3)?);
    rustix::stdio::dup2_stdout(io::stderr())?;

    let mut lines = io::stdin().lock().lines();
    let Some(roots) = lines.next() else { return Ok(()) };
    let (roots, untouched) = serde_json::from_str(&roots?)?;
    let nvml = Nvml::open(roots, untouched);
    for line in lines {
        let xids = || nvml.as_ref().map(Nvml::xids).unwrap_or_default();
        let nvml = nvml.as_ref().map_err(DriverError::clone);
        let answer = match serde_json::from_str(&line?)? {
            Request::Inventory => encode(&(nvml.and_then(Nvml::inventory), xids())),
            Request::Gpu(uuid) => encode(&(nvml.and_then(|nvml| nvml.gpu(&uuid)), xids())),
            Request::Perform(uuid, call) => {
                encode(&(nvml.and_then(|nvml| nvml.perform(&uuid, call)), xids()))
            }
            Request::Xids => encode(&(nvml.map(drop), xids())),
        };
        answers.write_all(&answer?)?;
    }
    Ok(())
}

fn encode(value: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = serde_json::to_vec(value)?;
    line.push(b'\n');
    Ok(line)
}

/// The real GPUs of this machine. The child starts at the first call, and again whenever it had to go.
pub struct NvmlProcess {
    program: PathBuf,
    roots: Roots,
    deadline: Duration,
    lock: LockFile,
    gate: Option<DriverGate>,
    worker: Mutex<Option<Worker>>,
    notes: std::sync::Mutex<Notes>,
}

/// What outlasts a worker.
#[derive(Default)]
struct Notes {
    xids: Vec<Xid>,
    untouched: Vec<GpuIndex>,
    /// After a driver reload or a reset by someone else, only a new library sees a GPU again.
    missed_a_gpu: bool,
}

struct Worker {
    child: Child,
    requests: ChildStdin,
    answers: BufReader<ChildStdout>,
}

impl NvmlProcess {
    pub fn new(
        program: PathBuf,
        roots: Roots,
        deadline: Duration,
        lock: LockFile,
        gate: Option<DriverGate>,
    ) -> Self {
        Self { program, roots, deadline, lock, gate, worker: Mutex::default(), notes: Default::default() }
    }

    fn notes(&self) -> std::sync::MutexGuard<'_, Notes> {
        self.notes.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    fn enter(&self) -> Result<(), DriverError> {
        match self.gate.as_ref().map_or(Ok(true), DriverGate::enter) {
            Ok(true) => Ok(()),
            Ok(false) => Err(DriverError::Recalled),
            Err(error) => Err(DriverError::Host(format!(
                "cannot lock the driver: {error}; run as root, or set --lock-dir"
            ))),
        }
    }

    async fn start(&self) -> io::Result<Worker> {
        let mut command = Command::new(&self.program);
        command.arg0("gpuwright").arg(WORKER_ARGUMENT).stdin(Stdio::piped()).stdout(Stdio::piped());
        // In a group of its own, so that Ctrl-C does not end it in the middle of a change.
        let mut child = command.process_group(0).kill_on_drop(true).spawn()?;
        let (Some(mut requests), Some(answers)) = (child.stdin.take(), child.stdout.take()) else {
            return Err(io::ErrorKind::BrokenPipe.into());
        };
        let opening = encode(&(&self.roots, &self.notes().untouched))?;
        requests.write_all(&opening).await?;
        Ok(Worker { child, requests, answers: BufReader::new(answers) })
    }

    async fn ask<T: DeserializeOwned>(&self, doing: &str, request: Request) -> Result<T, DriverError> {
        let mut slot = self.worker.lock().await;
        // Taken out for the call, so that a deadline or a cancelled caller kills it instead of leaving an answer.
        let running = slot.take();
        if let Err(error) = self.enter() {
            if let Some(worker) = running {
                worker.stop(self.deadline).await;
            }
            return Err(error);
        }
        let exchange = async {
            let mut worker = match running {
                Some(worker) => worker,
                None => self.start().await?,
            };
            let (answer, xids) = worker.exchange::<(Result<T, DriverError>, Vec<Xid>)>(&request).await?;
            self.notes().xids.extend(xids);
            Ok((worker, answer))
        };
        let broken =
            |error: io::Error| DriverError::Host(format!("{doing} failed in the NVML process: {error}"));
        let (worker, answer) = within(self.deadline, doing, async { exchange.await.map_err(broken) }).await?;
        // A library that has lost its driver stays lost, and a mode change can renumber the GPU under it.
        if answer.is_err() || matches!(request, Request::Perform(_, Call::SetMode(_))) {
            worker.stop(self.deadline).await;
        } else {
            *slot = Some(worker);
        }
        answer
    }

    /// Closes every handle that we have on the driver, until the next call.
    async fn end_worker(&self) -> tokio::sync::MutexGuard<'_, Option<Worker>> {
        let mut slot = self.worker.lock().await;
        if let Some(worker) = slot.take() {
            worker.stop(self.deadline).await;
        }
        slot
    }

    /// NVML has no call for a reset, so this runs the driver's own `nvidia-smi`.
    async fn reset(&self, gpu: &GpuUuid) -> Result<Reply, DriverError> {
        let mut command = self.roots.command("nvidia-smi").map_err(DriverError::Host)?;
        let _no_new_worker = self.end_worker().await;
        self.enter()?;
        command.args(["-r", "-i", gpu.as_str()]);
        let cannot_run = |error| DriverError::Host(format!("cannot run nvidia-smi: {error}"));
        let output =
            within(self.deadline, Call::Reset, async { command.output().await.map_err(cannot_run) }).await?;
        let said =
            String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).trim().replace('\n', " ");
        let code = match output.status.code() {
            Some(0) => return Ok(Reply::Done),
            Some(3) => Code::NOT_SUPPORTED,
            Some(4) => Code::NO_PERMISSION,
            _ if said.to_lowercase().contains("not supported") => Code::NOT_SUPPORTED,
            _ if said.to_lowercase().contains("in use") || said.contains("being used") => Code::IN_USE,
            _ => {
                return Err(DriverError::Host(format!(
                    "nvidia-smi could not reset the GPU ({}): {said}",
                    output.status
                )));
            }
        };
        Err(DriverError::refused(Call::Reset, code))
    }
}

impl Worker {
    async fn exchange<T: DeserializeOwned>(&mut self, request: &Request) -> io::Result<T> {
        let mut line = String::new();
        let sent = self.requests.write_all(&encode(request)?).await;
        if sent.is_err() || self.answers.read_line(&mut line).await? == 0 {
            return Err(io::Error::other(format!("it ended with {}", self.child.wait().await?)));
        }
        Ok(serde_json::from_str(&line)?)
    }

    async fn stop(self, deadline: Duration) {
        let Self { mut child, requests, .. } = self;
        drop(requests);
        // If it does not end by itself, dropping it kills it.
        let _ = tokio::time::timeout(deadline, child.wait()).await;
    }
}

#[async_trait]
impl Gpus for NvmlProcess {
    async fn inventory(&self) -> Result<Inventory, DriverError> {
        if self.notes().missed_a_gpu {
            drop(self.end_worker().await);
        }
        let inventory: Inventory = self.ask("listing the GPUs", Request::Inventory).await?;
        self.notes().missed_a_gpu = !inventory.unreadable.is_empty();
        Ok(inventory)
    }

    async fn xids(&self) -> Vec<Xid> {
        // A worker that is busy brings them with its answer, and one that has gone is started by the next look.
        if self.worker.try_lock().is_ok_and(|worker| worker.is_some()) {
            drop(self.ask::<()>("asking for Xid errors", Request::Xids).await);
        }
        std::mem::take(&mut self.notes().xids)
    }

    async fn leave_alone(&self, gpus: &[GpuIndex]) {
        if std::mem::replace(&mut self.notes().untouched, gpus.to_vec()) != gpus {
            drop(self.end_worker().await);
        }
    }

    async fn let_go(&self, gpus: &[GpuUuid]) {
        for gpu in gpus {
            // The persistence daemon's socket is in the driver's root. If this fails, the daemon shows as a client.
            let root = self.roots.driver();
            let command = if root.join(crate::MACHINE_LINK).exists() {
                self.roots.command("nvidia-smi").ok()
            } else {
                Some(crate::in_root(&root, "nvidia-smi"))
            };
            if let Some(mut command) = command {
                drop(
                    tokio::time::timeout(
                        self.deadline,
                        command.args(["-i", gpu.as_str(), "-pm", "0"]).output(),
                    )
                    .await,
                );
            }
        }
        drop(self.end_worker().await);
    }

    async fn gpu(&self, uuid: &GpuUuid) -> Result<Gpu, DriverError> {
        self.ask("reading the GPU", Request::Gpu(uuid.clone())).await
    }

    async fn perform(&self, gpu: &GpuUuid, call: Call) -> Result<Reply, DriverError> {
        match call {
            Call::Reset => self.reset(gpu).await,
            _ => self.ask(&call.to_string(), Request::Perform(gpu.clone(), call)).await,
        }
    }

    async fn clients(&self, gpu: &Gpu) -> Vec<String> {
        let ours = self.worker.lock().await.as_ref().and_then(|worker| worker.child.id());
        let (proc, sys, minor) = (self.roots.proc(), self.roots.sys(), gpu.minor);
        tokio::task::spawn_blocking(move || clients::find(&proc, &sys, minor, ours)).await.unwrap_or_default()
    }

    fn try_lock(&self) -> Result<Option<Lock>, DriverError> {
        self.lock.try_lock()
    }

    fn is_recalled(&self) -> bool {
        self.gate.as_ref().is_some_and(|gate| !gate.is_open())
    }

    fn stand_clear(&self, is_clear: bool) {
        let Some(gate) = &self.gate else { return };
        if is_clear && self.worker.try_lock().is_ok_and(|worker| worker.is_none()) {
            gate.release();
        } else {
            // If this fails, the next call to the driver says why.
            drop(gate.hold());
        }
    }
}
