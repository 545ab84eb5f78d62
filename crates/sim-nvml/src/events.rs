//! Event sets, through which health checks hear of Xid errors.

use std::collections::BTreeSet;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use gpuwright_machine::Code;
use gpuwright_model::GpuIndex;
use nvml_wrapper_sys::bindings as sys;

use crate::abi::{Pointer, Result};
use crate::handle::{Kind, Place};
use crate::session::{gpu, machine};

const XID: u64 = sys::nvmlEventTypeXidCriticalError as u64;
const SUPPORTED: u64 =
    XID | (sys::nvmlEventTypeSingleBitEccError | sys::nvmlEventTypeDoubleBitEccError) as u64;
/// As many as a handle can number.
const MOST_SETS: u32 = 4096;

struct EventSet {
    gpus: BTreeSet<GpuIndex>,
    /// How many of the machine's Xids are behind it.
    seen: usize,
}

static SETS: Mutex<std::collections::BTreeMap<u32, EventSet>> = Mutex::new(std::collections::BTreeMap::new());

fn sets<T>(act: impl FnOnce(&mut std::collections::BTreeMap<u32, EventSet>) -> Result<T>) -> Result<T> {
    act(&mut SETS.lock().unwrap_or_else(PoisonError::into_inner))
}

/// A set's number stands where a GPU's index does in other handles.
fn number(set: Pointer<sys::nvmlEventSet_st>) -> Result<u32> {
    set.place(Kind::EventSet).map(|place| place.gpu.0)
}

fn next(set: &mut EventSet) -> Result<Option<sys::nvmlEventData_t>> {
    machine(|machine| {
        while let Some(xid) = machine.xids.get(set.seen) {
            set.seen += 1;
            if set.gpus.contains(&xid.gpu) {
                return Ok(Some(sys::nvmlEventData_t {
                    device: Place::of(xid.gpu).handle(Kind::Gpu),
                    eventType: XID,
                    eventData: xid.code.into(),
                    gpuInstanceId: xid.instance.map_or(u32::MAX, |(instance, _)| instance.0),
                    computeInstanceId: xid.instance.map_or(u32::MAX, |(_, compute)| compute.0),
                }));
            }
        }
        set.gpus.iter().try_for_each(|index| machine.gpu(*index).map(drop)).map(|()| None)
    })
}

exports! {
    fn nvmlEventSetCreate(out: *mut sys::nvmlEventSet_t) {
        let (out, seen) = (out.checked()?, machine(|machine| Ok(machine.xids.len()))?);
        sets(|sets| {
            let number = (0..MOST_SETS).find(|number| !sets.contains_key(number)).ok_or(Code::INSUFFICIENT_RESOURCES)?;
            sets.insert(number, EventSet { gpus: BTreeSet::new(), seen });
            out.put(Place::of(GpuIndex(number)).handle(Kind::EventSet))
        })
    }

    fn nvmlEventSetFree(set: sys::nvmlEventSet_t) {
        sets(|sets| sets.remove(&number(set)?).map(drop).ok_or(Code::INVALID_ARGUMENT))
    }

    fn nvmlDeviceGetSupportedEventTypes(device: sys::nvmlDevice_t, types: *mut u64) {
        gpu(device.gpu()?, |_| types.put(SUPPORTED))
    }

    fn nvmlDeviceRegisterEvents(device: sys::nvmlDevice_t, types: u64, set: sys::nvmlEventSet_t) {
        let index = device.gpu()?;
        gpu(index, |_| if types & !SUPPORTED == 0 { Ok(()) } else { Err(Code::NOT_SUPPORTED) })?;
        sets(|sets| {
            sets.get_mut(&number(set)?).ok_or(Code::INVALID_ARGUMENT)?.gpus.extend((types & XID != 0).then_some(index));
            Ok(())
        })
    }

    fn nvmlEventSetWait_v2(set: sys::nvmlEventSet_t, out: *mut sys::nvmlEventData_t, milliseconds: u32) {
        let (out, deadline) = (out.checked()?, Instant::now() + Duration::from_millis(milliseconds.into()));
        loop {
            if let Some(event) = sets(|sets| next(sets.get_mut(&number(set)?).ok_or(Code::INVALID_ARGUMENT)?))? {
                return out.put(event);
            }
            let left = deadline.checked_duration_since(Instant::now()).ok_or(Code::TIMEOUT)?;
            std::thread::sleep(left.min(Duration::from_millis(50)));
        }
    }
}
