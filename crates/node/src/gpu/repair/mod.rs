//! Resets one GPU, or reboots the node for it, when a person asks or healing is on. `docs/reference/health.md` has the rules.
//!
//! Each pass works out every GPU's [`Step`] anew, from its fault and its stored history. So an agent that is killed at
//! any step carries on.

mod attempts;
mod node_drain;
mod outcomes;
mod report;
mod steps;

use std::collections::{BTreeMap, BTreeSet};

use gpuwright_api::{HEAL_LABEL, HealNeed, HealRequest, RESET_ANNOTATION_PREFIX, Reason};
use gpuwright_model::{
    Blocker, Gpu, GpuIdentity, GpuIndex, GpuUuid, Holder, Remedy, Repair, RepairOutcome, Withheld,
};
use serde::{Deserialize, Serialize};

use self::node_drain::NodeDrain;
use self::steps::Permission;
use super::health::Health;
use super::{Context, Output};
use crate::waits::blockers_of;
use crate::{Action, Condition, Finding, LastGood, NodeView, RecordChange, Wait};

/// One GPU's reset, with the record that has to be written before it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ResetJob {
    pub gpu: Gpu,
    pub record: Repair,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ResetResult {
    /// Nothing was recorded or touched.
    NotStarted,
    /// The driver has carried it out. Whether that helped shows in the next reading.
    Done,
    Failed(RepairOutcome, String),
}

/// What is saved besides the repairs themselves.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct RepairMemory {
    /// In seconds since 1970, for each GPU that has a fault which a reset or a reboot may end.
    faulty_since: BTreeMap<GpuUuid, u64>,
    /// A lost GPU cannot be asked for its number.
    serials: BTreeMap<GpuUuid, String>,
}

impl RepairMemory {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// What is kept in memory only.
#[derive(Clone, Debug, Default)]
pub(crate) struct RepairState {
    /// Until the GPU has been checked.
    results: BTreeMap<GpuUuid, ResetResult>,
    reboot_error: Option<String>,
    drain: Option<NodeDrain>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Step {
    /// The text says why, unless healing is simply off or not meant for this fault.
    LeftToPerson(Option<String>),
    AwaitingPods,
    AwaitingSlot(HealNeed),
    HealingStopped(HealNeed),
    /// The text says why the last reset failed.
    Pausing(String),
    Draining {
        may_evict: bool,
        request: Option<String>,
    },
    /// Until the GPU has been checked, after a reboot too.
    Resetting,
    Rebooting,
    Rebuilding,
}

/// A GPU that the node has, or has lost.
struct Subject<'a> {
    index: GpuIndex,
    uuid: &'a GpuUuid,
    gpu: Option<&'a Gpu>,
    is_out_of_service: bool,
    /// What would end its faults, and their names.
    fault: Option<(Remedy, String)>,
}

impl Subject<'_> {
    /// Whether the last scan has read the GPU, or it is known that it cannot be read.
    fn is_known(&self, context: &Context) -> bool {
        let gpus = &context.observed.gpus;
        let is_changing = gpus.busy().contains(&self.index);
        gpus.has_driver()
            && !is_changing
            && (self.is_out_of_service || self.gpu.is_some_and(|gpu| gpus.is_idle(gpu)))
    }

    fn blockers(&self, context: &Context) -> Vec<Blocker> {
        let machine = context.machine;
        let devices = self.gpu.iter().flat_map(|gpu| gpu.device_ids()).collect();
        let mut blockers = blockers_of(devices, &machine.inventory, &machine.holds);
        // Nothing would show that the processes of an unreadable GPU have ended. The driver refuses while they run.
        blockers
            .retain(|blocker| !(self.is_out_of_service && matches!(blocker.holder, Holder::Process { .. })));
        blockers
    }

    fn new_record(&self, context: &Context, action: Remedy, request: Option<String>) -> Repair {
        let host = &context.observed.host;
        Repair {
            action,
            at: host.unix_time,
            boot_id: host.boot_id.clone(),
            fault: self.fault.as_ref().map(|(_, fault)| fault.clone()).unwrap_or_default(),
            request,
            is_request_closed: false,
            outcome: None,
            detail: String::new(),
        }
    }
}

struct GpuRepair {
    index: GpuIndex,
    serial: Option<String>,
    needs: Option<Remedy>,
    step: Option<Step>,
    history: Vec<Repair>,
}

/// The repairs of the node's GPUs at one moment.
#[derive(Default)]
pub(crate) struct Repairs {
    gpus: BTreeMap<GpuUuid, GpuRepair>,
    /// What the node asks of the operator.
    request: Option<HealRequest>,
    /// The resets that no holder is in the way of.
    ready: Vec<ResetJob>,
    /// The records of the reboot, once the node is drained for it.
    pub reboot: BTreeMap<GpuUuid, Repair>,
    /// The GPUs whose wait may be ended by eviction.
    pub evictable: BTreeSet<GpuIndex>,
}

/// The annotations that ask for a reset, each as its key and value, by GPU.
pub(crate) type ResetRequests = BTreeMap<GpuUuid, (String, String)>;

/// Reads the Node's reset annotations, and refuses those that name no GPU.
pub(crate) fn requests(context: &Context, output: &mut Output) -> ResetRequests {
    let Context { observed, desired, machine, .. } = context;
    let mut requests = ResetRequests::new();
    for (name, value) in desired.node.iter().flat_map(|node| &node.resets) {
        let key = format!("{RESET_ANNOTATION_PREFIX}{name}");
        let present = GpuIdentity::find(&machine.identities, name).and_then(|gpu| gpu.identity.as_ref());
        let mut known = observed.gpus.known.values().map(|(uuid, _)| uuid);
        match present.map(|(uuid, _)| uuid).or_else(|| known.find(|uuid| uuid.as_str() == name)) {
            Some(uuid) => _ = requests.insert(uuid.clone(), (key, value.clone())),
            None if observed.gpus.awaits_scan || !observed.gpus.has_driver() => {}
            None => {
                let message =
                    format!("{key} names no GPU that the driver has; end it with an index or a UUID");
                let event = Condition { ok: false, reason: "InvalidReset".to_owned(), message };
                output.actions.push(Action::RemoveAnnotation(key, Some(event)));
            }
        }
    }
    requests
}

impl RepairState {
    pub fn record_reset(&mut self, gpu: GpuUuid, result: ResetResult) {
        if result != ResetResult::NotStarted {
            self.results.insert(gpu, result);
        }
    }

    pub fn record_reboot_request(&mut self, outcome: &Result<(), String>) {
        self.reboot_error = outcome.clone().err();
    }

    pub fn review(
        &mut self,
        context: &Context,
        health: &Health,
        requests: &ResetRequests,
        last_good: &mut LastGood,
        output: &mut Output,
    ) -> Repairs {
        let Context { observed, desired, .. } = context;
        let subjects = subjects(context, health);
        let permission = desired.node.as_ref().map(|node| Permission {
            mode: observed.settings.heal,
            has_operator: desired.components.policy.has_rollouts || last_good.rolled_out_layout.is_some(),
            node,
        });
        let memory = &mut last_good.repair_memory;
        let mut repairs = Repairs::default();
        for subject in &subjects {
            let request = requests.get(subject.uuid);
            let history = self.update_history(context, subject, request, output);
            memory.remember(context, subject);
            let since = memory.faulty_since.get(subject.uuid);
            let next = since.and_then(|since| steps::next_for(context, subject, *since, &history));
            let needs =
                next.as_ref().map(|next| next.remedy()).or(subject.fault.as_ref().map(|(remedy, _)| *remedy));
            let is_cordoned = health.cordoned().contains(subject.uuid);
            let is_unchecked = |repair: &Repair| {
                repair.outcome.is_none()
                    && (repair.action == Remedy::Reset || repair.boot_id != observed.host.boot_id)
            };
            let step = match (request, next.zip(permission.as_ref())) {
                _ if observed.gpus.resets.contains_key(subject.uuid)
                    || history.last().is_some_and(is_unchecked) =>
                {
                    Some(Step::Resetting)
                }
                (Some((_, value)), _) if !steps::is_answered(value, &history) => {
                    Some(steps::of_request(value))
                }
                (_, Some((next, permission))) => {
                    Some(permission.step_for(next, !subject.blockers(context).is_empty(), is_cordoned))
                }
                _ if needs.is_some() => Some(Step::LeftToPerson(None)),
                _ if observed.records.layouts_to_rebuild.contains_key(subject.uuid) && !is_cordoned => {
                    Some(Step::Rebuilding)
                }
                _ => None,
            };
            let serial = memory.serials.get(subject.uuid).cloned();
            let repair = GpuRepair { index: subject.index, serial, needs, step, history };
            repairs.gpus.insert(subject.uuid.clone(), repair);
        }
        memory.serials.retain(|uuid, _| repairs.gpus.contains_key(uuid));
        memory.faulty_since.retain(|uuid, _| repairs.gpus.contains_key(uuid));
        self.reboot_error = None;
        if let Some(permission) = &permission {
            repairs.follow_operator(permission, memory);
        }
        self.advance(context, &subjects, &mut repairs, output);
        repairs
    }

    /// Gives an unfinished repair its outcome, and answers a request that has been carried out.
    fn update_history(
        &mut self,
        context: &Context,
        subject: &Subject,
        request: Option<&(String, String)>,
        output: &mut Output,
    ) -> Vec<Repair> {
        let Context { observed, desired, .. } = context;
        let stored = observed.records.repairs.get(subject.uuid).cloned().unwrap_or_default();
        // A running job adds to the history.
        if observed.gpus.resets.contains_key(subject.uuid) {
            return stored;
        }
        let mut history = stored.clone();
        let mut ended = None;
        if let Some(repair) = history.last_mut().filter(|repair| repair.outcome.is_none())
            && let Some((outcome, detail)) = self.outcome_of(context, subject, repair)
        {
            repair.outcome = Some(outcome);
            repair.detail = detail;
            ended = Some(repair.clone());
        }
        match request {
            // The outcome is on the disk before the request goes, so it is answered in the pass after its end.
            Some((key, value)) if steps::is_answered(value, &stored) => {
                output.actions_after_publishing.push(Action::RemoveAnnotation(key.clone(), None));
            }
            Some((_, value)) if subject.gpu.is_none() && !observed.gpus.awaits_scan && ended.is_none() => {
                let refusal = Repair {
                    outcome: Some(RepairOutcome::Failed),
                    detail: "the driver does not have the GPU, as when it is lost or bound to VFIO"
                        .to_owned(),
                    ..subject.new_record(context, Remedy::Reset, Some(value.clone()))
                };
                history.push(refusal.clone());
                ended = Some(refusal);
            }
            None if desired.node.is_some() => {
                for repair in
                    history.iter_mut().filter(|repair| repair.request.is_some() && repair.outcome.is_some())
                {
                    repair.is_request_closed = true;
                }
            }
            _ => {}
        }
        if history != stored {
            output
                .actions
                .push(Action::ChangeRecords(RecordChange::SetRepairs(subject.uuid.clone(), history.clone())));
        }
        if let Some(repair) = ended {
            let event = report::event(subject.index, subject.uuid, &repair);
            output.actions.push(Action::AnnounceRepair { gpu: subject.uuid.clone(), repair, event });
        }
        history
    }

    /// Lists who is in the way of each step, and which steps can be taken.
    fn advance(
        &mut self,
        context: &Context,
        subjects: &[Subject],
        repairs: &mut Repairs,
        output: &mut Output,
    ) {
        let mut rebooting = Vec::new();
        for subject in subjects {
            let index = subject.index;
            match repairs.gpus[subject.uuid].step.clone() {
                Some(Step::Draining { may_evict, request }) => {
                    let blockers = subject.blockers(context);
                    if !blockers.is_empty() {
                        output.waits.push(Wait::new(index, Withheld::Reset, blockers));
                        repairs.evictable.extend(may_evict.then_some(index));
                        continue;
                    }
                    output
                        .findings
                        .push(Finding::new(Reason::Changing, format!("GPU {index} is being reset")));
                    if let Some(gpu) = subject.gpu.filter(|_| subject.is_known(context)) {
                        let record = subject.new_record(context, Remedy::Reset, request);
                        repairs.ready.push(ResetJob { gpu: gpu.clone(), record });
                    }
                }
                Some(Step::Resetting) => {
                    output
                        .findings
                        .push(Finding::new(Reason::Changing, format!("GPU {index} is being reset")));
                }
                Some(Step::Rebooting) => rebooting.push(subject),
                _ => {}
            }
        }
        let Some(first) = rebooting.first() else {
            self.drain = None;
            return;
        };
        let drain = self.drain.get_or_insert(NodeDrain::begin(context.now));
        let blockers = drain.blockers(context, &first.uuid.device());
        if !blockers.is_empty() {
            output.waits.push(Wait::new(first.index, Withheld::Reboot, blockers));
            repairs.evictable.insert(first.index);
        } else if drain.has_seen_every_pod(context.now) {
            let record = |subject: &&Subject| {
                (subject.uuid.clone(), subject.new_record(context, Remedy::Reboot, None))
            };
            repairs.reboot = rebooting.iter().map(record).collect();
        } else {
            output.findings.push(Finding::on(
                first.index,
                Reason::WaitingToReboot,
                "the node is being drained for it",
            ));
        }
    }
}

fn subjects<'a>(context: &Context<'a>, health: &Health) -> Vec<Subject<'a>> {
    let subject = |(index, (uuid, _)): (&GpuIndex, &'a (GpuUuid, _))| {
        let gpu = context.machine.inventory.gpu(uuid);
        let is_out_of_service = health.unreadable(*index).is_some();
        Subject { index: *index, uuid, gpu, is_out_of_service, fault: health.remedy(*index, gpu) }
    };
    context.observed.gpus.known.iter().map(subject).collect()
}

impl RepairMemory {
    fn remember(&mut self, context: &Context, subject: &Subject) {
        if let Some(serial) = subject.gpu.and_then(|gpu| gpu.serial.clone()) {
            self.serials.insert(subject.uuid.clone(), serial);
        }
        match subject.fault {
            Some((Remedy::Reset | Remedy::Reboot, _)) => {
                self.faulty_since.entry(subject.uuid.clone()).or_insert(context.observed.host.unix_time);
            }
            None if subject.is_known(context) => _ = self.faulty_since.remove(subject.uuid),
            _ => {}
        }
    }
}

impl Repairs {
    /// Makes the node's request, and lets the GPUs that have their slot go on.
    fn follow_operator(&mut self, permission: &Permission, memory: &RepairMemory) {
        let need_of = |gpu: &GpuRepair| match gpu.step {
            Some(Step::AwaitingPods) => Some(HealNeed::Busy),
            Some(Step::AwaitingSlot(need)) => Some(need),
            Some(Step::Pausing(_)) => Some(HealNeed::Reset),
            _ => None,
        };
        let needs = || {
            self.gpus.iter().filter_map(|(uuid, gpu)| Some((need_of(gpu)?, *memory.faulty_since.get(uuid)?)))
        };
        let wanted = needs().map(|(need, _)| need).max().zip(needs().map(|(_, since)| since).min());
        let request = self
            .request_under_way(permission.node)
            .or(wanted.map(|(need, since)| HealRequest { need, since }));
        for gpu in self.gpus.values_mut() {
            if let Some((Step::AwaitingSlot(need), request)) = gpu.step.as_ref().zip(request) {
                gpu.step = Some(permission.after_answer(*need, request));
            }
        }
        self.request = request.filter(|_| permission.has_operator);
    }

    /// A slot is kept until what it was for has been checked.
    fn request_under_way(&self, node: &NodeView) -> Option<HealRequest> {
        let is_resetting = self.gpus.values().any(|gpu| gpu.step == Some(Step::Resetting));
        node.label(HEAL_LABEL).and_then(HealRequest::parse).filter(|_| is_resetting)
    }

    /// The GPUs that get no new pod and no other change, because they are to be reset.
    pub fn resetting(&self) -> BTreeSet<GpuUuid> {
        let is_resetting =
            |gpu: &GpuRepair| matches!(gpu.step, Some(Step::Draining { .. } | Step::Resetting));
        self.gpus.iter().filter(|(_, gpu)| is_resetting(gpu)).map(|(uuid, _)| uuid.clone()).collect()
    }

    pub fn is_draining_node(&self) -> bool {
        self.gpus.values().any(|gpu| gpu.step == Some(Step::Rebooting))
    }

    pub fn awaits_holders(&self) -> bool {
        self.gpus.values().any(|gpu| gpu.step == Some(Step::AwaitingPods))
    }

    /// Asks for the resets that are due. `open_in_mps` are the GPUs that an MPS daemon has still to give up.
    pub fn start_resets(&self, context: &Context, open_in_mps: &BTreeSet<GpuIndex>, output: &mut Output) {
        let observed = context.observed;
        if observed.host.clients.is_running || observed.store.error.is_some() {
            return;
        }
        for job in &self.ready {
            if !open_in_mps.contains(&job.gpu.index) && !observed.gpus.tuning.contains(&job.gpu.uuid) {
                output.actions.push(Action::ResetGpu(Box::new(job.clone())));
            }
        }
    }
}
