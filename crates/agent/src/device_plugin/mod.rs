//! The device plugin: it lists the offer to the kubelet, and takes devices back without losing a pod.
//!
//! `docs/reference/mig.md` explains the order: fence, withdraw, acknowledge, seal, change, list, publish.

mod counts;
mod fence;
mod ledger;
mod registration;
mod withdrawal;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::OptionFuture;
use gpuwright_kubelet::{Allocation, Kubelet};
use gpuwright_model::{DeviceId, Holds, PodName, ResourceName};
use gpuwright_node::{Decision, DeviceLists, KubeletStatus, PluginMode, Publish};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use self::fence::SCHEDULER_LAG;
pub(crate) use self::ledger::{AllocateHook, DeviceCounts};
pub(crate) use self::registration::Acknowledgement;
use self::registration::Registrations;
use self::withdrawal::{Fences, Withdrawal, Withdrawals};
use crate::act::Publisher;
use crate::observe::allocations::KubeletAllocations;
use crate::{Cluster, NodeView, PodView, StatusChange};

/// How long the fence may take before the streams are ended anyway. It allows for one update of the kubelet's status.
const STOP_TIMEOUT: Duration = Duration::from_secs(7);
/// How long the kubelet gets to notice that our streams have ended.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct DevicePlugin {
    kubelet: Arc<dyn Kubelet>,
    cluster: Arc<dyn Cluster>,
    registrations: Registrations,
    allocations: KubeletAllocations,
    /// Whether the kubelet's lists and the Node's counts are ours to keep.
    is_serving: bool,
    /// The names that are not the usual ones, and that the Node may still count for an earlier agent.
    earlier_names: BTreeSet<ResourceName>,
    held_devices: BTreeSet<DeviceId>,
    /// Why the kubelet did not have every list at the last acknowledgement.
    list_error: Option<String>,
    fences: Fences,
}

impl DevicePlugin {
    pub fn new(kubelet: Arc<dyn Kubelet>, cluster: Arc<dyn Cluster>) -> Self {
        Self {
            registrations: Registrations::new(kubelet.clone()),
            kubelet,
            cluster,
            allocations: KubeletAllocations::default(),
            is_serving: false,
            earlier_names: BTreeSet::new(),
            held_devices: BTreeSet::new(),
            list_error: None,
            fences: Fences::default(),
        }
    }

    fn node(&self) -> Option<NodeView> {
        self.cluster.node().borrow().clone()
    }

    /// Completes after an `Allocate`, when a stream opens or closes, and when a withdrawal is due.
    pub async fn changed(&mut self) {
        tokio::select! {
            biased;
            () = self.registrations.changed() => {}
            Some(()) = OptionFuture::from(self.fences.next_attempt.map(sleep_until)) => self.fences.next_attempt = None,
        }
    }

    pub async fn read_allocations(&mut self) {
        self.allocations.read(self.kubelet.as_ref()).await;
    }

    pub fn allocations(&self) -> &[Allocation<PodName>] {
        &self.allocations.in_use
    }

    /// Adds the kubelet's allocations to the driver's holders. `needs_process` is for a plugin with no API server.
    pub fn add_holds(&mut self, pods: &[PodView], needs_process: bool, holds: &mut Holds) {
        if needs_process {
            self.allocations.forget_idle(holds);
        }
        self.allocations.add_to(holds, pods);
        self.registrations.ledger().account_for_grants(
            &self.allocations.in_use,
            self.allocations.asked_at,
            holds,
        );
        self.held_devices = holds.devices().cloned().collect();
    }

    /// The GPUs and MIG devices that had a holder at the last reading.
    pub fn held_devices(&self) -> BTreeSet<DeviceId> {
        self.held_devices.clone()
    }

    pub fn status(&self) -> KubeletStatus {
        let other_plugins = self.kubelet.other_plugins();
        let ledger = self.registrations.ledger();
        KubeletStatus {
            allocations_error: self.allocations.read_error.as_ref().map(ToString::to_string),
            list_error: self.list_error.clone(),
            fence_error: self.fences.error.as_ref().map(ToString::to_string),
            resources: ledger
                .resources
                .iter()
                .map(|(name, resource)| (name.clone(), resource.capacity()))
                .collect(),
            listed_gpus: ledger.listed_gpus(),
            allocatable_gpus: ledger.allocatable_gpus(),
            exposed_devices: ledger
                .exposed()
                .into_values()
                .flat_map(|withdrawal| withdrawal.devices)
                .collect(),
            is_unsettled: ledger.is_unsettled(),
            other_plugins,
        }
    }

    pub fn device_counts(&self) -> Vec<DeviceCounts> {
        self.registrations.ledger().device_counts()
    }

    /// Lists all of the offer that needs no fence.
    pub async fn advertise(
        &mut self,
        decision: &Decision,
        earlier_names: &BTreeSet<ResourceName>,
        hook: Option<Arc<dyn AllocateHook>>,
        publisher: &mut Publisher,
    ) {
        self.earlier_names.clone_from(earlier_names);
        match &decision.plugin {
            PluginMode::Off => self.stop_serving(publisher).await,
            PluginMode::Waiting => self.is_serving = true,
            PluginMode::Serving(lists) => {
                self.is_serving = true;
                self.registrations.ledger().answer_with(lists, hook);
                self.list(lists, &decision.holds);
                self.register(decision, publisher).await;
            }
        }
    }

    fn list(&mut self, lists: &DeviceLists, holds: &Holds) {
        let mut ledger = self.registrations.ledger();
        ledger.follow(&lists.offer, holds, &lists.busy);
        if self.allocations.needs_refresh(lists.awaits_holders || ledger.is_unsettled()) {
            ledger.resend();
        }
    }

    /// The Node may still count devices of an earlier agent that are no longer on our lists. Those counts are lowered
    /// before the kubelet is given lists to admit pods by.
    async fn register(&mut self, decision: &Decision, publisher: &mut Publisher) {
        if !self.registrations.has_unregistered() {
            return;
        }
        if decision.publish != Publish::Nothing {
            let lowered = self.lowered_counts();
            // Pods of a restarting kubelet depend on a prompt registration, so a slow API server does not delay it.
            if timeout(SCHEDULER_LAG, publisher.write_counts(lowered)).await.is_err() {
                tracing::debug!("registering before the Node's counts have been lowered");
            }
        }
        self.registrations.register_new();
    }

    /// The counts that the Node should have and does not.
    pub fn counts(&mut self, acknowledgement: &Acknowledgement) -> StatusChange {
        if !self.is_serving {
            return StatusChange::default();
        }
        let node = self.node().unwrap_or_default();
        self.observe_counts(&node);
        let change =
            counts::changes(&self.registrations.ledger(), acknowledgement, &self.earlier_names, &node);
        self.fences.note_writes(&change.allocatable);
        change
    }

    /// The allocatable counts that are too high on the Node. Lowering them needs no answer from the kubelet.
    fn lowered_counts(&mut self) -> StatusChange {
        let streaming = self.registrations.ledger().resources.keys().cloned().collect();
        self.counts(&Acknowledgement { streaming, ..Acknowledgement::default() })
    }

    /// Waits, briefly and only if a list has just changed, until the kubelet has every list.
    pub async fn acknowledge(&mut self) -> Acknowledgement {
        let acknowledgement = self.registrations.acknowledgement().await;
        for resource in &acknowledgement.current {
            self.registrations.ledger().drop_gone(resource);
        }
        self.list_error.clone_from(&acknowledgement.problem);
        acknowledgement
    }

    /// Confirms that the kubelet neither offers nor has allocated these devices, and makes sure that it cannot.
    pub fn seal(&self, devices: &[DeviceId], acknowledgement: &Acknowledgement) -> bool {
        if devices.is_empty() {
            return true;
        }
        let is_off_offer = acknowledgement
            .on_offer
            .as_ref()
            .is_some_and(|offered| devices.iter().all(|id| !offered.contains(id)));
        self.allocations.read_error.is_none() && is_off_offer && self.registrations.ledger().seal(devices)
    }

    pub fn unregister(&mut self, resource: &ResourceName) {
        self.registrations.unregister(resource);
    }

    /// Ends every registration. That withdraws all of their devices at once, so it needs the fence too.
    pub async fn stop_serving(&mut self, publisher: &mut Publisher) {
        let resources: BTreeSet<_> = self.registrations.ledger().resources.keys().cloned().collect();
        if !resources.is_empty() && self.node().is_some() {
            if timeout(STOP_TIMEOUT, self.fence_everything(publisher)).await.is_err() {
                let cause = self.fences.error.take().map(|error| format!(": {error}")).unwrap_or_default();
                tracing::warn!("stopping although pods may be on their way to this node{cause}");
            }
            self.registrations.close().await;
            // Until the kubelet has noticed, its next status update would bring the counts back. If it never says so,
            // a successor has registered, and the counts are that one's to look after.
            if timeout(CLOSE_TIMEOUT, self.await_closed(&resources)).await.is_ok() {
                publisher.write_counts(self.counts(&Acknowledgement::default())).await;
            }
        }
        if std::mem::take(&mut self.is_serving) {
            self.registrations = Registrations::new(self.kubelet.clone());
            self.fences = Fences::default();
        }
    }

    /// Holds every count at zero until no pod is on its way.
    async fn fence_everything(&mut self, publisher: &mut Publisher) {
        let mut node = self.cluster.node();
        loop {
            let healthy = self.registrations.ledger().healthy_counts();
            let offered = healthy.into_iter().filter(|(_, count)| *count > 0);
            let all: Withdrawals = offered
                .map(|(name, _)| (name, Withdrawal { devices: BTreeSet::new(), remaining: 0 }))
                .collect();
            let resources = all.len();
            publisher.write_counts(self.counts(&Acknowledgement::default())).await;
            node.mark_unchanged();
            if self.await_fence(all, None, publisher).await.len() == resources {
                return;
            }
            // The kubelet's status update has to be undone at once.
            let next_attempt = self.fences.next_attempt.unwrap_or(Instant::now() + SCHEDULER_LAG);
            tokio::select! {
                biased;
                Ok(()) = node.changed() => {}
                () = sleep_until(next_attempt) => {}
            }
        }
    }

    async fn await_closed(&self, resources: &BTreeSet<ResourceName>) {
        while self
            .kubelet
            .allocatable()
            .await
            .is_ok_and(|all| resources.iter().any(|name| all.contains_key(name)))
        {
            sleep(Duration::from_millis(10)).await;
        }
    }
}
