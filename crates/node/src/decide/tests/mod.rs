//! Tables of what is observed and what is decided. No agent and no cluster runs here.

mod defaults;
mod holders;
mod reports;
mod rollouts;
mod selectors;
mod withholding;

use std::sync::Arc;
use std::time::{Duration, Instant};

use gpuwright_api::{LAYOUT_LABEL, MIG_CONFIG_LABEL, ROLLOUT_LABEL, Reason};
use gpuwright_formats::Source;
use gpuwright_formats::layout::LayoutFile;
use gpuwright_model::{
    DraFeatures, GpuIndex, Holder, Inventory, ListStrategy, NodePolicy, PodName, ResourceName, Sandbox,
    Withheld, Workload, join,
};
use gpuwright_sim::{Machine, parse_spec};

use crate::preview::assume_success;
use crate::*;

const WHOLE: &str = "{}";
const SEVEN: &str = "{mig: {1g.10gb: 7}}";
const TWO: &str = "{mig: {3g.40gb: 2}}";
const IMPOSSIBLE: &str = "{mig: {1g.10gb: 8}}";

/// One H100, what its agent would observe, and its state.
#[derive(Clone)]
struct Case {
    machine: Machine,
    observed: Observed,
    state: NodeState,
    now: Instant,
}

type Change = fn(&mut Case);

impl Case {
    fn new() -> Self {
        let node = NodeView { uid: "first".to_owned(), ..NodeView::default() };
        Self {
            machine: Machine::new("node", &parse_spec("h100-sxm-80gb").unwrap()),
            observed: Observed { sources: Sources::of_node(node), ..Observed::default() },
            state: NodeState::default(),
            now: Instant::now(),
        }
    }

    /// A node that has reached a layout, and whose MIG config would undo that.
    fn with_layout(entries: &str) -> Self {
        let mut case = Self::new();
        case.label(MIG_CONFIG_LABEL, "all-disabled");
        case.set_layout(entries);
        for action in case.step().actions {
            if let Action::StartMigJob { job, .. } = action {
                case.machine.follow(job.gpu.index, &job.change.steps).unwrap();
            }
        }
        assert_eq!(case.step().status.reason(), Reason::Configured);
        case
    }

    fn node(&mut self) -> &mut NodeView {
        self.observed.sources.node.as_mut().unwrap()
    }

    fn label(&mut self, key: &str, value: &str) {
        self.node().labels.insert(key.to_owned(), value.to_owned());
    }

    fn set_layout(&mut self, entries: &str) {
        let text = format!(
            "{{apiVersion: gpuwright.dev/v1alpha1, kind: GpuLayout, metadata: {{name: a}}, spec: {{gpus: [{entries}]}}}}"
        );
        let file = LayoutFile::all(&Source::decode("a", text.as_bytes()).unwrap()).remove(0);
        let layout = file.map(|file| file.layout).map_err(|invalid| invalid.to_string());
        self.observed.sources.layout = Some(Ok(Arc::new(LayoutObject {
            revision: String::new(),
            has_rollouts: false,
            is_confirmed: false,
            layout,
        })));
        self.label(LAYOUT_LABEL, "a");
    }

    /// Records that DRA has the GPU, as the agent would once the layout has given it to DRA.
    fn hand_to_dra(&mut self) {
        self.observed.dra.pool.features = Some(Ok(DraFeatures::default()));
        for action in self.step().actions {
            if let Action::SaveDraCheckpoint(checkpoint) = action {
                Arc::make_mut(&mut self.observed.records).dra = checkpoint;
            }
        }
        assert_eq!(self.observed.records.dra.gpus.len(), 1);
    }

    /// Makes this a node for VMs.
    fn switch_to_vms(&mut self) {
        let sandbox = Sandbox { default_workload: Workload::VmPassthrough, ..Sandbox::default() };
        self.observed.sources.policy =
            Some(Arc::new(NodePolicy { sandbox: Some(sandbox), ..NodePolicy::default() }));
    }

    fn delete_layout(&mut self) {
        self.observed.sources.layout = Some(Err("it does not exist".to_owned()));
    }

    fn layout_object(&mut self) -> &mut LayoutObject {
        let Some(Ok(object)) = &mut self.observed.sources.layout else { panic!("there is no layout") };
        Arc::make_mut(object)
    }

    fn require_rollout_slots(&mut self) {
        self.layout_object().has_rollouts = true;
    }

    /// The agent remembers each GPU that it has read.
    fn remember_gpu(&mut self) {
        let gpu = &self.machine.gpus[0];
        self.observed.gpus.known.insert(GpuIndex(0), (gpu.uuid.clone(), gpu.pci_address.clone()));
    }

    fn cordon(&mut self) {
        self.remember_gpu();
        let uuid = self.machine.gpus[0].uuid.to_string();
        self.node().cordon.insert(uuid);
    }

    /// Gives a pod the first free device that is on offer.
    fn run_pod(&mut self, name: &str) {
        let offer = self.clone().step().plugin.offer().unwrap().clone();
        let mut devices =
            offer.resources.iter().flat_map(|(resource, all)| all.iter().map(move |it| (resource, &it.id)));
        let (resource, id) =
            devices.find(|(resource, id)| !self.observed.holds.is_allocated(resource, id)).unwrap();
        let name = PodName { namespace: "default".to_owned(), name: name.to_owned() };
        self.observed.holds.add_allocation(resource.clone(), id.clone(), Holder::Pod(name.clone()));
        self.observed.pods.push(PodView {
            uid: name.name.clone(),
            name,
            phase: Phase::Running,
            deleting: false,
            is_ready: true,
            is_admitted: true,
            stays_on_drain: false,
            has_host_access: false,
            containers: Vec::new(),
            hints: Labels::new(),
            requests: [resource.clone()].into(),
            app: None,
            daemon_selectors: Default::default(),
            claims: Default::default(),
        });
    }

    /// Scans, decides with every prerequisite succeeding, and keeps the state.
    fn step(&mut self) -> Decision {
        let gpus = self.machine.indices().map(|index| self.machine.describe(index).unwrap()).collect();
        self.observed.gpus.inventory = Some(Inventory { gpus, ..Inventory::default() });
        self.observed.gpus.bus = Some(Ok(self.machine.bus()));
        loop {
            let decision = decide(&self.observed, &self.state, self.now);
            if decision.prerequisites.is_empty() {
                self.state = decision.next.clone();
                return decision;
            }
            for prerequisite in decision.prerequisites {
                assume_success(&mut self.observed, prerequisite, self.now);
            }
        }
    }
}

fn changes_hardware(decision: &Decision) -> bool {
    decision
        .actions
        .iter()
        .any(|action| matches!(action, Action::StartMigJob { .. } | Action::StartRebinds(_)))
}

/// The first reason for which a device is withheld.
fn withheld(decision: &Decision) -> Option<Withheld> {
    decision.plugin.offer().unwrap().devices().find_map(|device| device.withheld)
}

fn evicted(decision: &Decision) -> String {
    let evictions = decision.actions_after_publishing.iter().filter_map(|action| match action {
        Action::Evict { pods, .. } => Some(pods),
        _ => None,
    });
    join(evictions.flatten().map(|pod| &pod.name.name))
}

#[test]
fn a_layout_that_cannot_be_used_changes_nothing_whatever_became_of_the_state() {
    let bad_layouts: [(&str, Change); 3] = [
        ("deleted", Case::delete_layout),
        ("impossible", |case| case.set_layout(IMPOSSIBLE)),
        ("broken", |case| case.set_layout("{mig: {one: 1}}")),
    ];
    let outdate: Change = |case| {
        case.state = NodeState::restored(Case::with_layout(TWO).state.last_good, StateOrigin::MaybeOutdated);
    };
    let states: [(&str, Change, _); 4] = [
        ("kept", |_| (), None),
        ("lost", |case| case.state = NodeState::default(), Some(Withheld::LayoutUnknown)),
        ("maybe outdated", outdate, Some(Withheld::LayoutUnknown)),
        ("outdated unnoticed", |case| case.state = Case::with_layout(TWO).state, None),
    ];
    for (layout, spoil_layout) in bad_layouts {
        for (state, spoil_state, expected) in states {
            let mut case = Case::with_layout(SEVEN);
            spoil_layout(&mut case);
            spoil_state(&mut case);
            let decision = case.step();
            assert!(!changes_hardware(&decision), "layout {layout}, state {state}");
            assert_eq!(withheld(&decision), expected, "layout {layout}, state {state}");
            assert_eq!(decision.status.reason(), Reason::InvalidLayout, "layout {layout}, state {state}");
        }
    }
}

#[test]
fn the_last_good_layout_is_built_again_after_a_reboot() {
    let mut case = Case::with_layout(SEVEN);
    case.delete_layout();
    case.machine.reboot();
    assert_eq!(case.step().target.resources, [(ResourceName::new("nvidia.com/mig-1g.10gb"), 7)].into());
}

#[test]
fn each_reason_to_withhold_a_device_is_kept_with_the_device() {
    let table: [(Change, _, _); 7] = [
        (|_| (), None, Reason::Configured),
        (|case| case.set_layout(SEVEN), Some(Withheld::Repartition), Reason::Changing),
        (Case::cordon, Some(Withheld::Cordoned), Reason::Configured),
        (|case| case.set_layout("{share: {mps: 2}}"), Some(Withheld::MpsNotReady), Reason::WaitingForMps),
        (
            |case| case.observed.gpus.driver = DriverStatus::Upgrading(String::new()),
            Some(Withheld::DriverUpgrade),
            Reason::WaitingForDriver,
        ),
        (
            |case| {
                case.run_pod("train");
                case.set_layout("{resource: nvidia.com/small}");
            },
            Some(Withheld::Renamed),
            Reason::WaitingForHolder,
        ),
        (
            |case| {
                case.run_pod("monitor");
                let policy = NodePolicy { has_toolkit: true, ..Default::default() };
                case.observed.sources.policy = Some(Arc::new(policy));
            },
            Some(Withheld::ToolkitNotReady),
            Reason::WaitingForToolkit,
        ),
    ];
    for (change, expected, reason) in table {
        let mut case = Case::with_layout(WHOLE);
        change(&mut case);
        let decision = case.step();
        assert_eq!((withheld(&decision), decision.status.reason()), (expected, reason));
    }
}

#[test]
fn one_list_of_waits_names_the_pod_in_the_status_and_evicts_it() {
    for (entries, why) in [
        (SEVEN, Withheld::Repartition),
        ("{share: {timeSlicing: 2}}", Withheld::Renamed),
        ("{hidden: true}", Withheld::Renamed),
        ("{dra: true}", Withheld::Renamed),
        ("{passthrough: true}", Withheld::Rebind),
    ] {
        let mut case = Case::with_layout(WHOLE);
        case.run_pod("train");
        case.set_layout(entries);
        let patient = case.clone().step();
        assert_eq!(patient.waits.iter().map(|wait| wait.why).collect::<Vec<_>>(), [why], "{entries}");
        assert!(patient.status.condition().message.contains("waits for pod default/train"), "{entries}");
        assert!(!changes_hardware(&patient) && evicted(&patient).is_empty(), "{entries}");

        case.node().evict = Some(true);
        assert_eq!(evicted(&case.step()), "train", "{entries}");
    }
}

#[test]
fn no_pod_is_evicted_where_that_would_not_free_the_gpu() {
    let add_host_process: Change = |case| {
        let device = case.machine.gpus[0].devices().pop().unwrap();
        case.observed.holds.add(device, Holder::Process { pid: 1, name: None });
    };
    let table: [(&str, Change, _); 5] = [
        ("nothing else is in the way", |_| (), "one, two"),
        ("a host process has a device", add_host_process, ""),
        (
            "a free device is still on offer",
            |case| case.observed.kubelet.exposed_devices = [gpuwright_model::DeviceId::new("GPU-0")].into(),
            "",
        ),
        ("the GPU is cordoned", Case::cordon, ""),
        ("the edit has no rollout slot", Case::require_rollout_slots, ""),
    ];
    for (situation, change, expected) in table {
        let mut case = Case::with_layout(SEVEN);
        case.run_pod("one");
        case.run_pod("two");
        case.node().evict = Some(true);
        case.set_layout(WHOLE);
        change(&mut case);
        assert_eq!(evicted(&case.step()), expected, "{situation}");
    }
}

#[test]
fn a_node_that_registers_again_keeps_what_was_chosen_unless_it_brings_its_own() {
    let mut case = Case::with_layout(SEVEN);
    case.cordon();
    case.step();
    *case.node() = NodeView { uid: "second".to_owned(), ..NodeView::default() };
    case.label(MIG_CONFIG_LABEL, "all-balanced");
    let decision = case.step();
    assert!(!changes_hardware(&decision));
    assert_eq!(withheld(&decision), Some(Withheld::Cordoned));
    let Some(Action::RestoreNodeChoices(choices)) = decision.actions.first() else {
        panic!("{:?}", decision.actions)
    };
    assert_eq!(choices.labels(), [(LAYOUT_LABEL.to_owned(), Some("a".to_owned()))].into());
    assert_eq!(choices.annotations().len(), 1);

    // Once the new Node has them, removing them counts.
    choices.clone().apply_to(case.node());
    case.step();
    case.node().labels.remove(LAYOUT_LABEL);
    case.node().cordon.clear();
    assert!(changes_hardware(&case.step()));
}

#[test]
fn a_cordoned_gpu_is_not_given_to_vms() {
    let mut case = Case::with_layout(WHOLE);
    case.set_layout("{passthrough: true}");
    assert!(changes_hardware(&case.clone().step()));
    case.cordon();
    let decision = case.step();
    assert_eq!((changes_hardware(&decision), decision.status.reason()), (false, Reason::Cordoned));
}

#[test]
fn a_change_starts_only_if_its_cdi_spec_could_be_written() {
    for (outcome, reason) in
        [(Ok(()), Reason::Changing), (Err("no space".to_owned()), Reason::DriverFilesMissing)]
    {
        let mut case = Case::with_layout(WHOLE);
        Arc::make_mut(&mut case.observed.settings).plugin.list_strategies = Some(vec![ListStrategy::CdiCri]);
        case.set_layout(SEVEN);
        case.observed.host.setup.cdi_probe =
            Some(Attempt { request: (), outcome: outcome.clone(), at: case.now });
        let decision = case.step();
        assert_eq!((changes_hardware(&decision), decision.status.reason()), (outcome.is_ok(), reason));
        assert_eq!(withheld(&decision).is_some(), outcome.is_ok());
    }
}

#[test]
fn an_edit_asks_for_a_rollout_slot_and_gives_it_back_even_if_the_state_cannot_be_saved() {
    for (edit, slot, expected) in [
        (TWO, None, Some(Some("waiting"))),
        (TWO, Some("waiting"), None),
        (TWO, Some("changing"), None),
        (IMPOSSIBLE, Some("changing"), Some(Some("failed"))),
        (SEVEN, Some("changing"), Some(None)),
        (SEVEN, None, None),
    ] {
        for store_error in [None, Some(StoreProblem::Unwritable("no space".to_owned()))] {
            let mut case = Case::with_layout(SEVEN);
            case.observed.store.error = store_error;
            case.set_layout(edit);
            case.require_rollout_slots();
            if let Some(slot) = slot {
                case.label(ROLLOUT_LABEL, slot);
            }
            let status = case.step().status;
            assert_eq!(
                status.labels.get(ROLLOUT_LABEL).map(Option::as_deref),
                expected,
                "{edit} with {slot:?}"
            );
        }
    }
}

#[test]
fn success_waits_for_a_scan_that_began_after_the_target_was_set() {
    let mut case = Case::with_layout(SEVEN);
    case.set_layout("{select: {index: [0]}, mig: {1g.10gb: 7}}");
    assert_eq!(case.step().publish, Publish::Counts);
    case.observed.gpus.awaits_scan = true;
    assert_eq!(case.step().publish, Publish::Counts);
    case.observed.gpus.awaits_scan = false;
    assert_eq!(case.step().publish, Publish::Everything);
}

#[test]
fn a_failed_job_is_tried_again_after_a_pause_and_the_gpu_serves_meanwhile() {
    let mut case = Case::with_layout(WHOLE);
    case.set_layout(SEVEN);
    let start = case.step().actions.into_iter().find(|action| matches!(action, Action::StartMigJob { .. }));
    let Some(Action::StartMigJob { job, .. }) = start else { panic!("no job starts") };
    let failure = JobFailure {
        finding: Finding::new(Reason::DriverError, "failed"),
        retry_when: RetryWhen::AfterBackoff,
    };
    case.observed.updates.push(Update::MigJobEnded(job, JobOutcome::Failed(failure)));
    let paused = case.step();
    assert_eq!((changes_hardware(&paused), withheld(&paused)), (false, None));

    case.observed.updates.clear();
    case.now += Duration::from_secs(1);
    let retried = case.step();
    assert_eq!((changes_hardware(&retried), retried.status.reason()), (true, Reason::DriverError));
}

#[test]
fn nothing_is_changed_or_offered_while_too_little_is_known() {
    let table: [(Change, _); 3] = [
        (
            |case| case.observed.store.error = Some(StoreProblem::Unreadable(String::new())),
            Reason::StateUnreadable,
        ),
        (
            |case| {
                case.observed.dra.recovery =
                    ClaimRecovery::Needed { failure: Some((String::new(), case.now)) }
            },
            Reason::DraUnavailable,
        ),
        (
            |case| case.observed.kubelet.other_plugins = vec!["nvidia-gpu.sock".to_owned()],
            Reason::WaitingForRival,
        ),
    ];
    for (change, reason) in table {
        let mut case = Case::new();
        case.set_layout(SEVEN);
        change(&mut case);
        let decision = case.step();
        assert_eq!(decision.status.reason(), reason);
        assert!(decision.plugin.offer().is_none() && !changes_hardware(&decision), "{reason:?}");
    }
}

#[test]
fn the_decision_needs_no_runtime_no_kubernetes_client_and_no_grpc() {
    let arguments = ["tree", "--offline", "--package=gpuwright-node", "--edges=normal", "--prefix=none"];
    let output = std::process::Command::new(env!("CARGO")).args(arguments).output().unwrap();
    let tree = String::from_utf8(output.stdout).unwrap();
    let packages: Vec<_> = tree.lines().filter_map(|line| line.split(' ').next()).collect();
    assert!(packages.contains(&"gpuwright-planner"), "{}", String::from_utf8_lossy(&output.stderr));
    for forbidden in ["tokio", "kube", "k8s-openapi", "tonic", "hyper"] {
        assert!(!packages.contains(&forbidden), "{tree}");
    }
}
