//! Counts and times the calls that this process makes to NVML.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Instant;

use super::locked;
use crate::CallTime;

static TIMES: Mutex<BTreeMap<&'static str, CallTime>> = Mutex::new(BTreeMap::new());

pub(super) fn timed<T>(name: &'static str, call: impl FnOnce() -> T) -> T {
    let began = Instant::now();
    let result = call();
    let elapsed = began.elapsed();
    let mut times = locked(&TIMES);
    let time = times.entry(name).or_insert_with(|| CallTime { name: name.to_owned(), ..CallTime::default() });
    time.count += 1;
    time.total += elapsed;
    time.longest = time.longest.max(elapsed);
    result
}

pub(crate) fn call_times() -> Vec<CallTime> {
    locked(&TIMES).values().cloned().collect()
}
