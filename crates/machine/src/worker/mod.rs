//! NVML in a child process.
//!
//! A call that hangs cannot be cancelled, a loaded library keeps the driver busy, and a crash in it would take the
//! node's devices from the kubelet. Ending the child solves all three. The child is this same program.

mod child;
mod handle;

use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use gpuwright_model::{Gpu, GpuIndex, GpuUuid, Inventory, Xid};
use serde::de::DeserializeOwned;
use tokio::sync::{RwLock, RwLockWriteGuard};

use self::child::Request;
pub use self::child::{WORKER_ARGUMENT, serve_worker};
use self::handle::Worker;
use crate::{Call, Code, DriverError, DriverGate, Gpus, Lock, LockFile, Reply, Roots, clients, within};

/// The real GPUs of this machine. The child starts at the first call, and again whenever it had to go.
pub struct NvmlProcess {
    program: PathBuf,
    roots: Roots,
    deadline: Duration,
    lock: LockFile,
    gate: Option<DriverGate>,
    /// Calls about one GPU each share the driver. Whatever concerns them all has it to itself.
    turn: RwLock<()>,
    notes: Mutex<Notes>,
}

#[derive(Default)]
struct Notes {
    /// The one that new calls go to. An earlier one lasts until its calls have ended.
    worker: Option<Arc<Worker>>,
    xids: Vec<Xid>,
    untouched: Vec<GpuIndex>,
    /// After a driver reload or a reset by someone else, only a new library sees a GPU again.
    missed_a_gpu: bool,
}

/// A call's share of a worker. Unless the call goes well, that worker gets no more: after a deadline or a cancelled
/// caller it may be hanging.
struct Share<'a> {
    owner: &'a NvmlProcess,
    worker: Arc<Worker>,
    went_well: bool,
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        self.owner.notes().worker.take_if(|current| !self.went_well && Arc::ptr_eq(current, &self.worker));
    }
}

impl NvmlProcess {
    pub fn new(
        program: PathBuf,
        roots: Roots,
        deadline: Duration,
        lock: LockFile,
        gate: Option<DriverGate>,
    ) -> Self {
        Self { program, roots, deadline, lock, gate, turn: RwLock::default(), notes: Default::default() }
    }

    fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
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

    fn share(&self) -> io::Result<Share<'_>> {
        let Notes { worker, untouched, .. } = &mut *self.notes();
        let worker = match worker {
            Some(running) => running,
            None => {
                let opening = serde_json::to_string(&(&self.roots, untouched))?;
                worker.insert(Arc::new(Worker::start(&self.program, opening)?))
            }
        };
        Ok(Share { owner: self, worker: worker.clone(), went_well: false })
    }

    async fn ask<T: DeserializeOwned>(&self, doing: &str, request: Request) -> Result<T, DriverError> {
        let sets_mode = matches!(request, Request::Perform(_, Call::SetMode(_)));
        let _turn = match request {
            Request::Gpu(_) | Request::Perform(..) if !sets_mode => (Some(self.turn.read().await), None),
            _ => (None, Some(self.turn.write().await)),
        };
        if let Err(error) = self.enter() {
            let running = self.notes().worker.take();
            self.stop(running).await;
            return Err(error);
        }
        let broken =
            |error: io::Error| DriverError::Host(format!("{doing} failed in the NVML process: {error}"));
        let mut share = self.share().map_err(broken)?;
        let exchange = async { share.worker.exchange(request).await.map_err(broken) };
        let (answer, xids): (Result<T, DriverError>, Vec<Xid>) =
            within(self.deadline, doing, exchange).await?;
        self.notes().xids.extend(xids);
        // A library that has lost its driver stays lost, and a mode change can renumber the GPU under it.
        share.went_well = answer.is_ok() && !sets_mode;
        let worker = share.worker.clone();
        drop(share);
        self.stop(Some(worker)).await;
        answer
    }

    /// Does nothing to a worker that someone else still has.
    async fn stop(&self, worker: Option<Arc<Worker>>) {
        if let Some(worker) = worker.and_then(Arc::into_inner) {
            worker.stop(self.deadline).await;
        }
    }

    /// Closes every handle that we have on the driver, until the next call.
    async fn end_worker(&self) -> RwLockWriteGuard<'_, ()> {
        let turn = self.turn.write().await;
        let running = self.notes().worker.take();
        self.stop(running).await;
        turn
    }

    /// `None` while a call is under way.
    fn has_idle_worker(&self) -> Option<bool> {
        self.turn.try_write().ok().map(|_| self.notes().worker.is_some())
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

    async fn open(&self) -> Result<(), DriverError> {
        self.ask("opening the driver", Request::Xids).await
    }

    async fn xids(&self) -> Vec<Xid> {
        // A worker that is busy brings them with its answer, and one that has gone is started by the next look.
        if self.has_idle_worker() == Some(true) {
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
        let _turn = self.turn.write().await;
        let ours = self.notes().worker.as_ref().and_then(|worker| worker.pid);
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
        if is_clear && self.has_idle_worker() == Some(false) {
            gate.release();
        } else {
            // If this fails, the next call to the driver says why.
            drop(gate.hold());
        }
    }
}
