//! Listens for a GPU's Xid errors and MIG changes.
//!
//! Each GPU has its own thread and event set. So an Xid is passed on while other calls hang, which is how Xid 119
//! arrives, and it is known which GPU it came from when that GPU no longer gives its UUID.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use gpuwright_model::{ComputeId, GpuUuid, InstanceId, Xid};

use super::ffi::{Device, Event, EventSet};
use super::{GpuState, Nvml, locked, optional};
use crate::{Code, DriverError};

/// An event ends the wait at once, so this only sets how often an idle listener calls NVML.
const WAIT: Duration = Duration::from_secs(30);
/// Waiting fails at once, again and again, while a GPU is lost.
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(1);

impl Nvml {
    /// Starts the GPU's listener, unless it has one.
    pub(super) fn listen(
        &'static self,
        device: Device<'static>,
        state: &Arc<GpuState>,
    ) -> Result<(), DriverError> {
        if state.has_listener.swap(true, Ordering::SeqCst) {
            return Ok(());
        }
        self.start_listener(device, state.clone())
            .inspect_err(|_| state.has_listener.store(false, Ordering::SeqCst))
    }

    fn start_listener(
        &'static self,
        device: Device<'static>,
        state: Arc<GpuState>,
    ) -> Result<(), DriverError> {
        let uuid = GpuUuid::new(device.uuid()?);
        // Older GPUs and vGPUs have no events.
        let Some(events) = optional(device.subscribe())? else { return Ok(()) };
        let listener = std::thread::Builder::new().spawn(move || self.pass_events_on(&events, &uuid, &state));
        listener.map(drop).map_err(|error| DriverError::Host(format!("cannot start a thread: {error}")))
    }

    fn pass_events_on(&self, events: &EventSet, uuid: &GpuUuid, state: &GpuState) -> ! {
        loop {
            match events.wait(WAIT) {
                Ok(Event::Xid { code, instance_ids }) => {
                    let instance = instance_ids.map(|(gpu, compute)| (InstanceId(gpu), ComputeId(compute)));
                    (self.report_xid)(Xid { gpu: uuid.clone(), code, instance });
                }
                Ok(Event::MigChange) => locked(&state.cache).invalidate(),
                Ok(Event::Other) => {}
                Err(error) if error.code() == Some(Code::TIMEOUT) => {}
                Err(_) => std::thread::sleep(PAUSE_AFTER_ERROR),
            }
        }
    }
}
