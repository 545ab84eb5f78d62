//! Takes free devices from the kubelet behind the fence: lower the count, wait, settle, withdraw, and watch.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gpuwright_api::{MigState, Reason};
use gpuwright_kubelet::KubeletError;
use gpuwright_model::{DeviceId, PodName, ResourceName};
use gpuwright_node::{Decision, Finding, PluginMode, Publish, Status};
use tokio::time::{Instant, sleep_until, timeout};

use super::DevicePlugin;
use super::counts::count_of;
use super::fence::{CountHistory, Demand, SCHEDULER_LAG};
use crate::act::Publisher;
use crate::{ClusterError, Counts, NodeView, Phase, PodView};

/// A resource is in demand for this long after a pod was given one of its devices.
const RECENT_DEMAND: Duration = Duration::from_secs(300);
/// The longest wait for a pod that a scheduler has nominated for this node, as while its volume is made.
const NOMINATION_TIMEOUT: Duration = Duration::from_secs(30);
/// A pod that the kubelet has not admitted after this long is named in the status.
const ADMISSION_TIMEOUT: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
const SHORTEST_POLL: Duration = Duration::from_millis(20);

#[derive(Debug, thiserror::Error)]
pub(super) enum FenceError {
    #[error("the API server has been away, and the scheduler is given a minute to catch up")]
    SchedulerMayLag,
    #[error("pod {0} is bound to this node, and the kubelet has not admitted it")]
    PodNotAdmitted(PodName),
    #[error(transparent)]
    Cluster(#[from] ClusterError),
    #[error(transparent)]
    Kubelet(#[from] KubeletError),
}

/// The devices of one resource that are to be withdrawn.
pub(crate) struct Withdrawal {
    pub devices: BTreeSet<DeviceId>,
    /// How many Healthy devices that leaves.
    pub remaining: usize,
}

pub(crate) type Withdrawals = BTreeMap<ResourceName, Withdrawal>;

/// How far the withdrawal of one resource's devices has got.
struct Progress {
    begun: Instant,
    demand: Demand,
    /// The cluster is not asked again before this.
    not_before: Instant,
    settling: Option<Settling>,
}

/// The pods that were bound before the fence stood, and that the kubelet has yet to admit.
struct Settling {
    /// The withdrawal time that this list was made for. A later one needs a new list.
    due: Instant,
    uids: BTreeSet<String>,
}

#[derive(Default)]
pub(super) struct Fences {
    counts: BTreeMap<ResourceName, CountHistory>,
    progress: BTreeMap<ResourceName, Progress>,
    /// Why the last attempt failed.
    pub error: Option<FenceError>,
    /// When there is next something to do.
    pub next_attempt: Option<Instant>,
}

impl Fences {
    /// When a resource's withdrawal is due. `None` while the Node counts too many of it.
    fn due(&self, resource: &ResourceName, withdrawal: &Withdrawal) -> Option<Instant> {
        let demand = self.progress.get(resource)?.demand;
        self.counts.get(resource)?.withdrawal_time(withdrawal.remaining, demand)
    }

    fn is_due(&self, resource: &ResourceName, withdrawal: &Withdrawal) -> bool {
        self.due(resource, withdrawal).is_some_and(|due| due <= Instant::now())
    }

    fn attempt_time(&self, resource: &ResourceName, withdrawal: &Withdrawal) -> Option<Instant> {
        Some(self.due(resource, withdrawal)?.max(self.progress.get(resource)?.not_before))
    }

    pub fn note_writes(&mut self, allocatable: &Counts) {
        for (name, count) in allocatable {
            if let Some(history) = self.counts.get_mut(name) {
                history.note_write(*count);
            }
        }
    }

    fn postpone(&mut self, resource: &ResourceName, pause: Duration) {
        if let Some(progress) = self.progress.get_mut(resource) {
            progress.not_before = Instant::now() + pause;
        }
    }
}

impl DevicePlugin {
    /// Notes the Node's counts. This has to come before each write of them, which could hide that they were raised.
    pub(super) fn observe_counts(&mut self, node: &NodeView) {
        let now = Instant::now();
        let ledger = self.registrations.ledger();
        self.fences.counts.retain(|name, _| ledger.resources.contains_key(name));
        for (name, resource) in &ledger.resources {
            let count = count_of(&node.allocatable, name);
            let history =
                self.fences.counts.entry(name.clone()).or_insert_with(|| CountHistory::new(count, now));
            history.observe(count, resource.allocatable(), now);
        }
    }

    /// Takes the fence as far as it can go now. Returns the withheld free devices for which no pod is on its way.
    pub async fn advance_fence(&mut self, decision: &Decision, publisher: &mut Publisher) -> Withdrawals {
        let exposed = self.registrations.ledger().exposed();
        let may_write = decision.publish != Publish::Nothing && self.allocations.read_error.is_none();
        if exposed.is_empty() || !may_write {
            self.fences = Fences { counts: std::mem::take(&mut self.fences.counts), ..Fences::default() };
            return Withdrawals::new();
        }
        publisher.write_counts(self.lowered_counts()).await;
        let is_routine =
            exposed.values().all(|it| it.devices.is_subset(&decision.status.routine_withdrawals));
        let status = (!is_routine).then(|| status_behind_fence(&decision.status));
        self.await_fence(exposed, status.as_ref(), publisher).await
    }

    /// Waits only if one of the withdrawals is due within moments. Returns those that may be made now.
    pub(super) async fn await_fence(
        &mut self,
        withdrawals: Withdrawals,
        status: Option<&Status>,
        publisher: &mut Publisher,
    ) -> Withdrawals {
        self.observe_counts(&self.node().unwrap_or_default());
        self.begin_withdrawals(&withdrawals);
        let soon = Instant::now() + SCHEDULER_LAG;
        let (mut ready, later): (Withdrawals, Withdrawals) = withdrawals
            .into_iter()
            .partition(|(name, it)| self.fences.attempt_time(name, it).is_some_and(|time| time <= soon));
        let mut postponed = later;
        if let Some(time) = ready.iter().filter_map(|(name, it)| self.fences.attempt_time(name, it)).max() {
            // The status is written during the wait, so that it takes no time of its own.
            if let Some(status) = status
                && self.node().is_some_and(|node| node.condition.is_none_or(|condition| condition.ok))
            {
                publisher.write_status(Default::default(), status).await;
            }
            sleep_until(time).await;
            self.fences.error = None;
            if let Err(error) = self.keep_settled(&mut ready, &mut postponed).await {
                self.fences.error = Some(error);
                for name in ready.keys() {
                    self.fences.postpone(name, RETRY_PAUSE);
                }
                postponed.append(&mut ready);
            }
        }
        let attempts = postponed.iter().filter_map(|(name, it)| self.fences.attempt_time(name, it));
        self.fences.next_attempt = attempts.min();
        ready
    }

    fn begin_withdrawals(&mut self, withdrawals: &Withdrawals) {
        let now = Instant::now();
        let ledger = self.registrations.ledger();
        self.fences.progress.retain(|name, _| withdrawals.contains_key(name));
        for name in withdrawals.keys() {
            let new = Progress { begun: now, demand: Demand::Quiet, not_before: now, settling: None };
            let progress = self.fences.progress.entry(name.clone()).or_insert(new);
            let last_given = ledger.resources.get(name).and_then(|resource| resource.last_given);
            if last_given.is_some_and(|at| now - at < RECENT_DEMAND) {
                progress.demand = progress.demand.max(Demand::Recent);
            }
        }
    }

    /// Moves from `ready` to `postponed` each withdrawal for whose devices a pod may still come.
    async fn keep_settled(
        &mut self,
        ready: &mut Withdrawals,
        postponed: &mut Withdrawals,
    ) -> Result<(), FenceError> {
        if self.cluster.may_scheduler_be_blind() {
            return Err(FenceError::SchedulerMayLag);
        }
        // In this order, a pod that is bound meanwhile is in at least one of the two lists.
        let unbound = self.cluster.list_unbound_pods().await?;
        for name in ready.keys() {
            let Some(progress) = self.fences.progress.get_mut(name) else { continue };
            if unbound.is_partial || unbound.requests.contains(name) {
                progress.demand = Demand::Unbound;
            }
            if unbound.nominated.contains(name) && progress.begun.elapsed() < NOMINATION_TIMEOUT {
                progress.not_before = Instant::now() + RETRY_PAUSE;
            }
        }
        let is_early = |fences: &Fences, name: &ResourceName, withdrawal: &Withdrawal| {
            fences.attempt_time(name, withdrawal).is_none_or(|time| time > Instant::now())
        };
        postponed.extend(ready.extract_if(.., |name, it| is_early(&self.fences, name, it)));
        if ready.is_empty() {
            return Ok(());
        }

        let (pods, read) = tokio::join!(self.cluster.list_pods(), self.cluster.read_node());
        let pods = read.and(pods)?;
        self.allocations.read(self.kubelet.as_ref()).await;
        if let Some(error) = &self.allocations.read_error {
            return Err(error.clone().into());
        }
        self.observe_counts(&self.node().unwrap_or_default());
        postponed.extend(
            ready.extract_if(.., |name, it| {
                !self.fences.is_due(name, it) || !self.is_settled(name, it, &pods)
            }),
        );
        Ok(())
    }

    /// Whether each pod that was bound before the fence stood has been admitted or rejected. Later pods fit the
    /// lowered count, so a stream of them holds nothing up.
    fn is_settled(&mut self, resource: &ResourceName, withdrawal: &Withdrawal, pods: &[PodView]) -> bool {
        let Some(due) = self.fences.due(resource, withdrawal) else { return false };
        let Some(progress) = self.fences.progress.get_mut(resource) else { return false };
        let is_arriving = |pod: &&PodView| {
            pod.phase == Phase::Pending
                && !(pod.deleting || pod.is_admitted)
                && pod.requests.contains(resource)
                && !self.allocations.has_devices(pod, resource)
        };
        let mut arriving = pods.iter().filter(is_arriving);
        progress.settling.take_if(|settling| settling.due != due);
        let settling = progress.settling.get_or_insert_with(|| Settling {
            due,
            uids: arriving.clone().map(|pod| pod.uid.clone()).collect(),
        });
        let Some(pod) = arriving.find(|pod| settling.uids.contains(&pod.uid)) else { return true };

        let waited = Instant::now().max(progress.begun) - due.max(progress.begun);
        progress.not_before = Instant::now() + (waited / 2).clamp(SHORTEST_POLL, RETRY_PAUSE);
        if waited >= ADMISSION_TIMEOUT {
            self.fences.error = Some(FenceError::PodNotAdmitted(pod.name.clone()));
        }
        false
    }

    /// Lists the devices as Unhealthy, if they are still free and withheld.
    pub async fn withdraw(&mut self, withdrawals: &Withdrawals, decision: &Decision) {
        self.registrations.ledger().withdraw(withdrawals);
        let progress = withdrawals.keys().filter_map(|name| self.fences.progress.get(name));
        if let Some(watch_time) = progress.filter_map(|progress| progress.demand.watch_time()).max() {
            self.registrations.acknowledgement().await;
            self.undo_if_count_is_raised(withdrawals, watch_time).await;
        }
        // Hardware that has just lost its old name can now have its new one.
        if let PluginMode::Serving(lists) = &decision.plugin {
            self.list(lists, &decision.holds);
            self.registrations.register_new();
        }
    }

    /// The kubelet may have counted the devices just before they were withdrawn, and write that only now.
    async fn undo_if_count_is_raised(&mut self, withdrawals: &Withdrawals, watch_time: Duration) {
        let ledger = self.registrations.ledger().healthy_counts();
        let is_raised = |node: &Option<NodeView>| {
            let mut counts = node.iter().flat_map(|node| &node.allocatable);
            counts.any(|(name, count)| withdrawals.contains_key(name) && *count > count_of(&ledger, name))
        };
        let mut node = self.cluster.node();
        let raised = async { node.wait_for(is_raised).await.is_ok() };
        if timeout(watch_time, raised).await == Ok(true) {
            self.registrations.ledger().undo_withdrawal(withdrawals);
        }
    }
}

/// The decision was made before the ledger knew that devices have to be withdrawn.
fn status_behind_fence(status: &Status) -> Status {
    let mut status = status.clone();
    if status.state() == MigState::Success {
        status.findings.push(Finding::new(Reason::Changing, "Free devices are being withdrawn"));
        status.labels.remove(gpuwright_api::ROLLOUT_LABEL);
    }
    status
}
