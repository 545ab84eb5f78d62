//! The ledger's answers to the kubelet's two questions about a pod.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::SystemTime;

use gpuwright_model::{ContainerEdits, DeviceId, Link, ResourceName};
use gpuwright_node::DeviceLists;
use gpuwright_planner::{AllocateConfig, AllocationRequest, VfioDevices, preferred};
use tokio::time::Instant;
use uuid::Uuid;

use super::{Ledger, ListState, Resource};

/// Has the last word on what a container gets. It must never block.
pub(crate) trait AllocateHook: Send + Sync {
    /// `usual` is the answer that there would be without the hook.
    fn answer(
        &self,
        resource: &ResourceName,
        devices: &[DeviceId],
        usual: Result<ContainerEdits, String>,
    ) -> Result<ContainerEdits, String>;
}

/// What the answers are made from, worked out beforehand, since the kubelet waits.
#[derive(Default)]
pub(super) struct Answers {
    config: Arc<AllocateConfig>,
    vfio: VfioDevices,
    links: Vec<Link>,
    hook: Option<Arc<dyn AllocateHook>>,
    given: u64,
}

impl Answers {
    fn answer(&mut self, resource: &ResourceName, devices: &[DeviceId]) -> Result<ContainerEdits, String> {
        if let Some(edits) = self.vfio.answer(resource, devices) {
            return Ok(edits);
        }
        self.given += 1;
        let unique = Uuid::new_v5(&Uuid::nil(), format!("{:?} {}", SystemTime::now(), self.given).as_bytes());
        let usual = self.config.answer(resource, devices, &unique.to_string());
        match &self.hook {
            Some(hook) => hook.answer(resource, devices, usual),
            None => usual,
        }
    }
}

impl Resource {
    /// The devices that the kubelet calls available, without those that we know as taken, as far as `size` allows.
    ///
    /// A kubelet that is asked for its pods' devices in the middle of an `Allocate` can forget that device, and offer it
    /// for the next pod too. A device also seems taken for a moment after its pod has ended, so the oldest grants stay.
    /// No pod is sent to a withheld device in its place, or steady demand would keep a change from ever happening.
    fn surely_free<'a>(
        &self,
        available: &'a [DeviceId],
        required: &[DeviceId],
        size: usize,
    ) -> Cow<'a, [DeviceId]> {
        let taken: HashMap<_, _> = self.entries.iter().filter(|(_, entry)| entry.is_taken()).collect();
        let mut doubtful: Vec<_> =
            available.iter().filter(|id| taken.contains_key(id) && !required.contains(id)).collect();
        doubtful.sort_by_key(|id| Reverse(taken.get(id).and_then(|entry| entry.last_granted_at)));
        if doubtful.is_empty() {
            return Cow::Borrowed(available);
        }
        let is_kept = |id: &&DeviceId| self.entries.get(id).is_some_and(|entry| !entry.device.is_withheld());
        let spare = available.iter().filter(is_kept).count().saturating_sub(size);
        let (kept, withheld): (Vec<_>, Vec<_>) = doubtful.into_iter().partition(is_kept);
        let avoidable = kept.into_iter().take(spare).chain(withheld);
        let avoided: HashSet<_> = avoidable.take(available.len().saturating_sub(size)).collect();
        available.iter().filter(|id| !avoided.contains(id)).cloned().collect()
    }
}

impl Ledger {
    pub fn answer_with(&mut self, lists: &DeviceLists, hook: Option<Arc<dyn AllocateHook>>) {
        self.answers.config = lists.allocate_config.clone();
        self.answers.vfio.clone_from(&lists.vfio);
        self.answers.links.clone_from(&lists.links);
        self.answers.hook = hook;
    }

    pub fn prefer(
        &self,
        resource: &ResourceName,
        available: &[DeviceId],
        required: &[DeviceId],
        size: usize,
    ) -> Vec<DeviceId> {
        let Some(own) = self.resources.get(resource) else { return Vec::new() };
        let available = own.surely_free(available, required, size);
        if let Some(chosen) = self.answers.vfio.prefer(resource, &available, required, size) {
            return chosen;
        }
        let free: HashSet<_> = available.iter().collect();
        let (free, given): (Vec<_>, Vec<_>) =
            own.entries.values().partition(|entry| free.contains(&entry.device.id));
        let others = self.resources.iter().filter(|(name, _)| *name != resource);
        let others = others.flat_map(|(_, other)| other.entries.values()).filter(|entry| entry.is_taken());
        let taken: Vec<_> = given
            .into_iter()
            .chain(others)
            .filter(|entry| entry.is_healthy())
            .map(|entry| &entry.device)
            .collect();
        let available: &Vec<_> = &free.iter().map(|entry| &entry.device).collect();
        let required: &Vec<_> =
            &required.iter().filter_map(|id| Some(&own.entries.get(id)?.device)).collect();
        let policy = self.answers.config.settings.replica_policy.unwrap_or_default();
        preferred(&AllocationRequest {
            available,
            required,
            size,
            taken: &taken,
            links: &self.answers.links,
            policy,
        })
    }

    pub fn allocate(
        &mut self,
        resource: &ResourceName,
        devices: &[DeviceId],
    ) -> Result<ContainerEdits, String> {
        let refuse = |why: String| format!("invalid allocation request for \"{resource}\": {why}");
        let entries = &mut self
            .resources
            .get_mut(resource)
            .ok_or_else(|| refuse("unknown resource".to_owned()))?
            .entries;
        for id in devices {
            match entries.get(id).map(|entry| entry.state) {
                Some(ListState::Healthy | ListState::Withdrawn) => {}
                Some(ListState::Sealed) => {
                    return Err(refuse(format!("the GPU of device {id} is being changed")));
                }
                Some(ListState::Gone) | None => {
                    return Err(refuse(format!("invalid request: unknown device: {id}")));
                }
            }
        }
        let edits = self.answers.answer(resource, devices).map_err(refuse)?;
        let mut was_withdrawn = false;
        for id in devices {
            if let Some(entry) = entries.get_mut(id) {
                was_withdrawn |= entry.state == ListState::Withdrawn;
                entry.state = ListState::Healthy;
                entry.granted_at = Some(Instant::now());
                entry.last_granted_at = entry.granted_at;
            }
        }
        if was_withdrawn {
            self.send();
        }
        Ok(edits)
    }
}
