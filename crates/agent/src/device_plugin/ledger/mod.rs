//! What the kubelet has been told about each device, and what it has been given.
//!
//! `Allocate` and the loop meet here, under one lock that is never held across an await. A device on its way out
//! goes `Healthy → Withdrawn → Sealed` and only then leaves the list, because a kubelet that is granted an ID
//! which it no longer lists crashes.

mod answers;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use gpuwright_kubelet::{Allocation, ListedDevice};
use gpuwright_model::{
    DeviceId, GpuIndex, Holder, Holds, Offer, OfferedDevice, PodName, ResourceName, Withheld,
};
use tokio::sync::watch;
use tokio::time::Instant;

use super::withdrawal::{Withdrawal, Withdrawals};
use crate::Counts;

pub(crate) use self::answers::AllocateHook;
use self::answers::Answers;

/// How long an answered `Allocate` counts as a hold if the kubelet never names a pod for it.
const GRANT_LIFETIME: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum ListState {
    Healthy,
    /// Listed Unhealthy. An `Allocate` that was already on its way still wins, and makes it Healthy again.
    Withdrawn,
    /// Listed Unhealthy and refused: the hardware is being changed.
    Sealed,
    /// Listed Unhealthy and refused: it is no longer there. It is dropped once the kubelet knows.
    Gone,
}

struct Entry {
    device: OfferedDevice,
    state: ListState,
    is_allocated: bool,
    /// When `Allocate` last gave it out, until the kubelet names the pod.
    granted_at: Option<Instant>,
    /// When `Allocate` last gave it out.
    last_granted_at: Option<Instant>,
}

impl Entry {
    fn is_healthy(&self) -> bool {
        self.state == ListState::Healthy && !self.device.faulty
    }

    fn is_taken(&self) -> bool {
        self.is_allocated || self.granted_at.is_some()
    }

    /// Whether the device is withheld, and a new pod could still be given it.
    fn is_exposed(&self) -> bool {
        self.is_healthy() && self.device.is_withheld() && !self.is_taken()
    }
}

#[derive(Default)]
pub(crate) struct Resource {
    entries: BTreeMap<DeviceId, Entry>,
    list: watch::Sender<Vec<ListedDevice>>,
    /// When a pod was last found to have been given one of the devices.
    pub last_given: Option<Instant>,
}

impl Resource {
    pub fn subscribe(&self) -> watch::Receiver<Vec<ListedDevice>> {
        self.list.subscribe()
    }

    pub fn healthy(&self) -> BTreeSet<DeviceId> {
        self.entries.iter().filter(|(_, entry)| entry.is_healthy()).map(|(id, _)| id.clone()).collect()
    }

    fn healthy_count(&self) -> usize {
        self.entries.values().filter(|entry| entry.is_healthy()).count()
    }

    pub fn capacity(&self) -> usize {
        self.entries.len()
    }

    /// The scheduler subtracts pods from this number and knows no IDs. Leaving out the held devices that are
    /// withheld, once no other is free, keeps new pods from taking their place. That is how a GPU drains.
    pub fn allocatable(&self) -> usize {
        let healthy = || self.entries.values().filter(|entry| entry.is_healthy());
        let kept = healthy().filter(|entry| !entry.device.is_withheld()).count();
        let one_is_free = healthy().any(|entry| !entry.device.is_withheld() && !entry.is_taken());
        kept + healthy().filter(|entry| one_is_free && entry.device.is_withheld() && entry.is_taken()).count()
    }

    fn send(&self) -> bool {
        let listed = |entry: &Entry| ListedDevice {
            id: entry.device.id.clone(),
            healthy: entry.is_healthy(),
            numa_node: entry.device.numa_node,
        };
        crate::send_if_changed(&self.list, self.entries.values().map(listed).collect())
    }
}

#[derive(Default)]
pub(crate) struct Ledger {
    /// A resource stays, with an empty list, until it is unregistered.
    pub resources: BTreeMap<ResourceName, Resource>,
    /// When a list last changed or a stream last opened, after which the kubelet needs a moment.
    pub changed_at: Option<Instant>,
    answers: Answers,
}

pub(crate) struct DeviceCounts {
    pub resource: ResourceName,
    pub healthy: usize,
    pub unhealthy: usize,
}

/// Hardware that is still listed Healthy under a name that it no longer has.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct OldName {
    resource: ResourceName,
    hardware: DeviceId,
    gpu: GpuIndex,
    is_mig: bool,
    is_replica: bool,
}

impl OldName {
    /// Whether one pod could get this hardware under its old name while another gets `device`.
    fn overlaps(&self, resource: &ResourceName, device: &OfferedDevice) -> bool {
        let is_same = self.hardware.as_str() == device.id.uuid();
        let is_peer = is_same && self.resource == *resource && self.is_replica && device.id.is_replica();
        self.gpu == device.gpu && !is_peer && (is_same || !self.is_mig || !device.is_mig)
    }
}

impl Ledger {
    fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.resources.values().flat_map(|resource| resource.entries.values())
    }

    fn entries_mut(&mut self) -> impl Iterator<Item = &mut Entry> {
        self.resources.values_mut().flat_map(|resource| resource.entries.values_mut())
    }

    fn send(&mut self) {
        if self.resources.values().filter(|resource| resource.send()).count() > 0 {
            self.changed_at = Some(Instant::now());
        }
    }

    /// Sends the same lists again, which makes the kubelet rewrite its checkpoint without the pods that ended.
    pub fn resend(&self) {
        for resource in self.resources.values() {
            resource.list.send_modify(|_| ());
        }
    }

    /// Forgets the grants that `in_use`, asked for at `asked_at`, accounts for, and adds the others to `holds`.
    pub fn account_for_grants(
        &mut self,
        in_use: &[Allocation<PodName>],
        asked_at: Option<Instant>,
        holds: &mut Holds,
    ) {
        if self.entries().all(|entry| entry.granted_at.is_none()) {
            return;
        }
        let named: HashSet<_> =
            in_use.iter().map(|allocation| (&allocation.resource, &allocation.device)).collect();
        for (name, resource) in &mut self.resources {
            for (id, entry) in &mut resource.entries {
                let Some(granted_at) = entry.granted_at else { continue };
                let has_pod = Some(granted_at) < asked_at && named.contains(&(name, id));
                if has_pod || granted_at.elapsed() >= GRANT_LIFETIME {
                    entry.granted_at = None;
                } else if !holds.is_allocated(name, id) {
                    holds.add_allocation(name.clone(), id.clone(), Holder::StartingPod);
                }
            }
        }
    }

    /// Follows the offer in all that needs no fence. `busy` are the GPUs whose hardware is being changed.
    pub fn follow(&mut self, offer: &Offer, holds: &Holds, busy: &BTreeSet<GpuIndex>) {
        // Only sending a list makes the kubelet forget an ended pod, so an allocation needs one even if its device is gone.
        let allocated = holds.allocations().filter(|(name, id)| name.is_ours_with(id)).map(|(name, _)| name);
        for name in offer.resources.keys().chain(allocated) {
            if !self.resources.contains_key(name) {
                self.resources.insert(name.clone(), Resource::default());
            }
        }
        let old_names = self.retire_unoffered(offer, busy);
        for (name, resource) in &mut self.resources {
            for device in offer.resources.get(name).into_iter().flatten() {
                let is_allocated = holds.is_allocated(name, &device.id);
                // A held device is always Healthy, or a restarting kubelet would kill its pod.
                let serves = is_allocated
                    || !(device.is_withheld() || old_names.iter().any(|old| old.overlaps(name, device)));
                let entry = resource.entries.get_mut(&device.id);
                if is_allocated && entry.as_ref().is_none_or(|entry| !entry.is_allocated) {
                    resource.last_given = Some(Instant::now());
                }
                if let Some(entry) = entry {
                    entry.device.clone_from(device);
                    entry.is_allocated = is_allocated;
                    if serves && entry.state == ListState::Withdrawn {
                        entry.state = ListState::Healthy;
                    }
                } else if serves {
                    let entry = Entry {
                        device: device.clone(),
                        state: ListState::Healthy,
                        is_allocated,
                        granted_at: None,
                        last_granted_at: None,
                    };
                    resource.entries.insert(device.id.clone(), entry);
                }
            }
        }
        self.send();
    }

    /// Moves on the entries that are sealed or no longer offered.
    ///
    /// A name that goes while its hardware stays needs the fence too. Those names are returned, since until they have
    /// been withdrawn their hardware gets no new name.
    fn retire_unoffered(&mut self, offer: &Offer, busy: &BTreeSet<GpuIndex>) -> BTreeSet<OldName> {
        let mut old_names = BTreeSet::new();
        for (name, resource) in &mut self.resources {
            let offered: HashSet<_> =
                offer.resources.get(name).into_iter().flatten().map(|device| &device.id).collect();
            resource.entries.retain(|id, entry| {
                match (entry.state, offered.contains(id)) {
                    (ListState::Sealed, _) if busy.contains(&entry.device.gpu) => {}
                    (ListState::Sealed, false) => return false,
                    (ListState::Sealed | ListState::Gone, true) => entry.state = ListState::Withdrawn,
                    (_, false) if entry.is_healthy() && offer.hardware.contains(&id.physical()) => {
                        entry.device.withheld = Some(Withheld::Renamed);
                        entry.is_allocated = false;
                        old_names.insert(OldName {
                            resource: name.clone(),
                            hardware: id.physical(),
                            gpu: entry.device.gpu,
                            is_mig: entry.device.is_mig,
                            is_replica: id.is_replica(),
                        });
                    }
                    (_, false) => entry.state = ListState::Gone,
                    (_, true) => {}
                }
                true
            });
        }
        old_names
    }

    /// The free devices that are withheld, and still Healthy.
    pub fn exposed(&self) -> Withdrawals {
        let mut withdrawals = Withdrawals::new();
        for (name, resource) in &self.resources {
            let exposed = resource.entries.iter().filter(|(_, entry)| entry.is_exposed());
            let devices: BTreeSet<_> = exposed.map(|(id, _)| id.clone()).collect();
            if !devices.is_empty() {
                let remaining = resource.healthy_count() - devices.len();
                withdrawals.insert(name.clone(), Withdrawal { devices, remaining });
            }
        }
        withdrawals
    }

    pub fn healthy_counts(&self) -> Counts {
        self.resources.iter().map(|(name, resource)| (name.clone(), resource.healthy_count())).collect()
    }

    fn entries_of<'a>(&'a mut self, withdrawals: &'a Withdrawals) -> impl Iterator<Item = &'a mut Entry> {
        self.resources.iter_mut().flat_map(|(name, resource)| {
            let devices = withdrawals.get(name).map(|withdrawal| &withdrawal.devices);
            resource
                .entries
                .values_mut()
                .filter(move |entry| devices.is_some_and(|it| it.contains(&entry.device.id)))
        })
    }

    /// Lists those of the devices as Unhealthy that are still free and withheld.
    pub fn withdraw(&mut self, withdrawals: &Withdrawals) {
        for entry in self.entries_of(withdrawals).filter(|entry| entry.is_exposed()) {
            entry.state = ListState::Withdrawn;
        }
        self.send();
    }

    pub fn undo_withdrawal(&mut self, withdrawals: &Withdrawals) {
        for entry in self.entries_of(withdrawals).filter(|entry| entry.state == ListState::Withdrawn) {
            entry.state = ListState::Healthy;
        }
        self.send();
    }

    /// Drops the vanished devices of a resource whose list the kubelet has acknowledged.
    pub fn drop_gone(&mut self, resource: &ResourceName) {
        if let Some(resource) = self.resources.get_mut(resource) {
            resource.entries.retain(|_, entry| entry.state != ListState::Gone || entry.granted_at.is_some());
            // The Healthy devices are the same, so there is nothing new to acknowledge.
            resource.send();
        }
    }

    /// From now on `Allocate` refuses these devices. Fails if one of them can be, or has just been, given out.
    pub fn seal(&mut self, devices: &[DeviceId]) -> bool {
        let is_meant = |entry: &Entry| devices.contains(&entry.device.id.physical());
        if self.entries().any(|entry| is_meant(entry) && (entry.is_healthy() || entry.granted_at.is_some())) {
            return false;
        }
        for entry in self.entries_mut().filter(|entry| is_meant(entry)) {
            entry.state = ListState::Sealed;
        }
        true
    }

    /// The GPUs of which the kubelet may know a device.
    pub fn listed_gpus(&self) -> BTreeSet<GpuIndex> {
        self.entries().map(|entry| entry.device.gpu).collect()
    }

    /// The GPUs of which the kubelet could give a device out.
    pub fn allocatable_gpus(&self) -> BTreeSet<GpuIndex> {
        self.entries().filter(|entry| entry.is_healthy()).map(|entry| entry.device.gpu).collect()
    }

    pub fn device_counts(&self) -> Vec<DeviceCounts> {
        let count = |(name, resource): (&ResourceName, &Resource)| {
            let healthy = resource.healthy_count();
            DeviceCounts { resource: name.clone(), healthy, unhealthy: resource.capacity() - healthy }
        };
        self.resources.iter().map(count).collect()
    }

    /// Whether anything is under way that no event will announce the end of.
    pub fn is_unsettled(&self) -> bool {
        self.entries().any(|entry| {
            entry.device.is_withheld() || entry.granted_at.is_some() || entry.state != ListState::Healthy
        })
    }
}

#[cfg(test)]
mod tests {
    use gpuwright_model::join;

    use super::*;

    fn id(name: &str) -> DeviceId {
        DeviceId::new(name)
    }

    /// Capital letters are withheld; the IDs are the small ones.
    fn follow(ledger: &mut Ledger, devices: &str, allocated: &str) {
        let device = |letter: char| OfferedDevice {
            withheld: letter.is_uppercase().then_some(Withheld::Repartition),
            ..OfferedDevice::whole(
                id(&letter.to_lowercase().to_string()),
                GpuIndex(letter.to_digit(36).unwrap()),
            )
        };
        let offer = Offer {
            resources: [(ResourceName::gpu(), devices.chars().map(device).collect())].into(),
            ..Offer::default()
        };
        let mut holds = Holds::default();
        for letter in allocated.chars() {
            holds.add_allocation(ResourceName::gpu(), device(letter).id, Holder::StartingPod);
        }
        ledger.follow(&offer, &holds, &BTreeSet::new());
    }

    fn withdrawn() -> Ledger {
        let mut ledger = Ledger::default();
        follow(&mut ledger, "ab", "");
        follow(&mut ledger, "aB", "");
        assert!(!ledger.seal(&[id("b")]), "it is still Healthy");
        ledger.withdraw(&ledger.exposed());
        ledger
    }

    fn listed(ledger: &Ledger) -> String {
        let list = ledger.resources[&ResourceName::gpu()].subscribe().borrow().clone();
        join(
            list.iter()
                .map(|device| format!("{}{}", device.id, if device.healthy { "" } else { " unhealthy" })),
        )
    }

    #[test]
    fn an_allocate_that_crosses_a_withdrawal_wins() {
        let mut ledger = withdrawn();
        assert_eq!(listed(&ledger), "a, b unhealthy");
        assert_eq!(
            ledger.allocate(&ResourceName::gpu(), &[id("b"), id("a")]).unwrap().env["NVIDIA_VISIBLE_DEVICES"],
            "b,a"
        );
        assert_eq!(listed(&ledger), "a, b");
        assert!(!ledger.seal(&[id("b")]));
    }

    #[tokio::test(start_paused = true)]
    async fn of_devices_that_seem_taken_the_one_that_was_given_out_first_is_preferred() {
        let mut ledger = Ledger::default();
        follow(&mut ledger, "abc", "");
        for name in ["b", "a"] {
            ledger.allocate(&ResourceName::gpu(), &[id(name)]).unwrap();
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        let all = ["a", "b", "c"].map(id);
        let prefer = |available, required, size| {
            let chosen = ledger.prefer(&ResourceName::gpu(), available, required, size);
            join(BTreeSet::from_iter(chosen))
        };
        assert_eq!(prefer(&all, &[], 1), "c");
        assert_eq!(prefer(&all, &[], 2), "b, c");
        assert_eq!(prefer(&all[..2], &[], 1), "b");
        assert_eq!(prefer(&all, &all[..1], 2), "a, c", "an init container's device is used again");
    }

    #[test]
    fn a_device_that_seems_taken_is_preferred_to_one_that_is_withheld() {
        let mut ledger = Ledger::default();
        follow(&mut ledger, "ab", "");
        follow(&mut ledger, "aB", "a");
        assert_eq!(ledger.prefer(&ResourceName::gpu(), &[id("a"), id("b")], &[], 1), [id("a")]);
    }

    #[test]
    fn a_sealed_device_is_refused_and_so_is_the_rest_of_that_request() {
        let mut ledger = withdrawn();
        assert!(ledger.seal(&[id("b")]));
        assert!(ledger.allocate(&ResourceName::gpu(), &[id("a"), id("b")]).is_err());
        assert!(ledger.entries().all(|entry| entry.granted_at.is_none()));
    }

    #[test]
    fn a_vanished_device_stays_listed_while_an_allocate_for_it_may_be_in_flight() {
        let mut ledger = Ledger::default();
        follow(&mut ledger, "abc", "");
        ledger.allocate(&ResourceName::gpu(), &[id("b")]).unwrap();
        follow(&mut ledger, "a", "");
        ledger.drop_gone(&ResourceName::gpu());
        assert_eq!(listed(&ledger), "a, b unhealthy");
    }

    #[test]
    fn a_device_that_is_about_to_go_is_listed_only_for_its_holder() {
        let mut ledger = Ledger::default();
        follow(&mut ledger, "aBC", "c");
        assert_eq!(listed(&ledger), "a, c");
    }

    #[test]
    fn held_withheld_devices_count_as_allocatable_only_while_a_kept_one_is_free() {
        let allocatable = |allocated| {
            let mut ledger = Ledger::default();
            follow(&mut ledger, "abCD", allocated);
            ledger.resources[&ResourceName::gpu()].allocatable()
        };
        assert_eq!((allocatable("acd"), allocatable("abcd")), (4, 2));
    }
}
