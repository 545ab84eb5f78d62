//! Tells a pod by an Event when the driver reports an error that an application caused on its device.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use gpuwright_api::APPLICATION_ERROR_REASON;
use gpuwright_model::{Holder, Holds, Inventory, Xid};
use gpuwright_planner::XidAction;

use super::{HealthChecks, device_named_by};
use crate::{Condition, PodView};

/// A pod that crashes in a loop gets one Event for each Xid code in this time.
const REPEAT_PAUSE: Duration = Duration::from_secs(600);

/// When each pod, by UID, was last told of each code.
#[derive(Default)]
pub(crate) struct ApplicationErrors(BTreeMap<(String, u32), Instant>);

impl ApplicationErrors {
    pub fn events(
        &mut self,
        xids: &[Xid],
        checks: &HealthChecks,
        inventory: &Inventory,
        holds: &Holds,
        pods: &[PodView],
        now: Instant,
    ) -> Vec<(PodView, Condition)> {
        self.0.retain(|_, told_at| now - *told_at < REPEAT_PAUSE);
        let mut events = Vec::new();
        for xid in xids.iter().filter(|xid| checks.action(xid.code) == XidAction::RestartApplication) {
            let Some(gpu) = inventory.gpu(&xid.gpu) else { continue };
            let device = device_named_by(xid, inventory);
            let affected = gpu.device_ids().filter(|id| device == gpu.uuid.device() || *id == device);
            let holders: Vec<_> = affected.flat_map(|id| holds.holders(&id)).collect();
            for pod in pods.iter().filter(|pod| holders.contains(&&Holder::Pod(pod.name.clone()))) {
                let key = (pod.uid.clone(), xid.code);
                if self.0.contains_key(&key) {
                    continue;
                }
                self.0.insert(key, now);
                let message = format!(
                    "The driver reported Xid {} on {device}, which this pod uses. An application caused it, and \
                     has to be restarted. The GPU stays in service",
                    xid.code
                );
                events.push((
                    pod.clone(),
                    Condition { ok: false, reason: APPLICATION_ERROR_REASON.to_owned(), message },
                ));
            }
        }
        events
    }
}
