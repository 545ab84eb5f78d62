//! The NVML process itself. It answers each line of JSON with another, which carries the same number.

use std::fs::File;
use std::io::{self, BufRead, Write};
use std::sync::{Mutex, PoisonError};

use gpuwright_model::GpuUuid;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};

use crate::nvml::Nvml;
use crate::{Call, DriverError};

/// A program that uses [`NvmlProcess`](super::NvmlProcess) calls [`serve_worker`] when this is its first argument.
pub const WORKER_ARGUMENT: &str = "__nvml-worker";

#[derive(Serialize, Deserialize)]
pub(super) enum Request {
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
    let answers = Mutex::new(File::from(rustix::io::fcntl_dupfd_cloexec(io::stdout(), 3)?));
    rustix::stdio::dup2_stdout(io::stderr())?;

    let mut lines = io::stdin().lock().lines();
    let Some(roots) = lines.next() else { return Ok(()) };
    let (roots, untouched) = serde_json::from_str(&roots?)?;
    let nvml = Nvml::open(roots, untouched);
    let serve = |number: u64, request: Request| {
        let answer = answer(nvml.as_ref(), request)?;
        writeln!(answers.lock().unwrap_or_else(PoisonError::into_inner), "{number} {answer}")
    };
    std::thread::scope(|scope| {
        for line in lines {
            match serde_json::from_str(&line?)? {
                // A change takes the driver up to a second, in which other GPUs can be changed.
                (number, request @ Request::Perform(..)) => {
                    std::thread::Builder::new().spawn_scoped(scope, move || serve(number, request))?;
                }
                (number, request) => serve(number, request)?,
            }
        }
        Ok(())
    })
}

fn answer(nvml: Result<&Nvml, &DriverError>, request: Request) -> serde_json::Result<String> {
    let (xids, nvml) = (|| nvml.map(Nvml::xids).unwrap_or_default(), nvml.map_err(DriverError::clone));
    match request {
        Request::Inventory => serde_json::to_string(&(nvml.and_then(Nvml::inventory), xids())),
        Request::Gpu(uuid) => serde_json::to_string(&(nvml.and_then(|nvml| nvml.gpu(&uuid)), xids())),
        Request::Perform(uuid, call) => {
            serde_json::to_string(&(nvml.and_then(|nvml| nvml.perform(&uuid, call)), xids()))
        }
        Request::Xids => serde_json::to_string(&(nvml.map(drop), xids())),
    }
}
