//! Tables of clusters, and of what is said of them.

use gpuwright_api::{LAYOUT_LABEL, MigState, UPGRADE_SKIP_LABEL, UPGRADE_STATE_LABEL};
use gpuwright_kube::client::ClusterError;
use serde_json::{Value, from_value, json};

use crate::installation::{AgentDaemonSet, Operator, OperatorDeployment};
use crate::why::{CauseKind, PodFacts, explain};
use crate::*;

const GPU: &str = "nvidia.com/gpu";

/// One node `a` with four GPUs, of which pod `ml/big` has three.
fn cluster() -> ClusterSnapshot {
    let status = json!({
        "state": "success",
        "reason": "Configured",
        "agentVersion": "1",
        "gpus": [{"index": 0, "holders": [{"kind": "Pod", "name": "ml/big"}]}, {"index": 3}],
        "profiles": {"H100": [{"name": "1g.10gb"}]},
        "usage": {GPU: {"used": 3, "free": 1, "holders": {"ml/big": 3}}},
    });
    let node =
        NodeSnapshot { needs_agent_pod: true, ..NodeSnapshot::from_gpu_node(from_value(status).unwrap()) };
    let installation = Installation {
        daemonset: Some(AgentDaemonSet {
            image: "new".to_owned(),
            is_operators: true,
            ..AgentDaemonSet::default()
        }),
        agent_pods: Some([("a".to_owned(), OwnPod { image: "new".to_owned(), ..OwnPod::default() })].into()),
        operator: Operator::Deployed(OperatorDeployment {
            replicas: 1,
            available: 1,
            ..OperatorDeployment::default()
        }),
    };
    ClusterSnapshot { nodes: [("a".to_owned(), node)].into(), installation, ..ClusterSnapshot::default() }
}

fn node(cluster: &mut ClusterSnapshot) -> &mut NodeSnapshot {
    cluster.nodes.get_mut("a").unwrap()
}

fn operator(cluster: &mut ClusterSnapshot) -> &mut OperatorDeployment {
    let Operator::Deployed(deployment) = &mut cluster.installation.operator else {
        panic!("there is no operator")
    };
    deployment
}

fn taint(cluster: &mut ClusterSnapshot) {
    node(cluster)
        .taints
        .push(from_value(json!({"key": "dedicated", "value": "gpu", "effect": "NoSchedule"})).unwrap());
}

fn set_label(cluster: &mut ClusterSnapshot, key: &str, value: &str) {
    node(cluster).view.labels.insert(key.to_owned(), value.to_owned());
}

fn delete_agent(cluster: &mut ClusterSnapshot) {
    cluster.installation.agent_pods = Some(Default::default());
}

/// Withholds the free GPU, and returns it.
fn withhold(cluster: &mut ClusterSnapshot) -> &mut gpuwright_api::gpu_node::GpuStatus {
    let status = node(cluster).status.as_mut().unwrap();
    let counts = status.usage.values_mut().next().unwrap();
    counts.withheld = std::mem::take(&mut counts.free);
    &mut status.gpus[1]
}

fn fault(cluster: &mut ClusterSnapshot) {
    withhold(cluster).faults.push("Xid 79".to_owned());
}

type Change = fn(&mut ClusterSnapshot);

#[test]
fn a_wait_ends_well_only_if_the_agents_the_operator_and_the_gpus_are_well() {
    let table: [(Change, MigState, &str); 10] = [
        (
            |cluster| {
                fault(cluster);
                withhold(cluster).lost = true;
                "DriverError".clone_into(&mut node(cluster).view.condition.as_mut().unwrap().reason);
            },
            MigState::Failed,
            "Failed(\"node a has a fault",
        ),
        (|_| {}, MigState::Success, "Done"),
        (|cluster| withhold(cluster).cordoned = true, MigState::Success, "Done"),
        (fault, MigState::Failed, "Failed(\"node a has a fault: GPU 3: Xid 79"),
        (delete_agent, MigState::Pending, "Waiting(\"1 of 1 nodes"),
        (
            |cluster| {
                taint(cluster);
                delete_agent(cluster);
            },
            MigState::Failed,
            "Stuck(\"node a has failed: It has no agent, because of the taint dedicated=gpu:NoSchedule",
        ),
        (|cluster| operator(cluster).replicas = 0, MigState::Success, "Stuck(\"The operator is scaled to 0"),
        (
            |cluster| cluster.installation.operator = Operator::Absent,
            MigState::Success,
            "Stuck(\"The operator that",
        ),
        (
            |cluster| operator(cluster).agent_image = Some("newer".to_owned()),
            MigState::Success,
            "Waiting(\"The agents are to",
        ),
        (
            |cluster| {
                let daemonset = cluster.installation.daemonset.as_mut().unwrap();
                "newer".clone_into(&mut daemonset.image);
                daemonset.is_rolling = true;
            },
            MigState::Pending,
            "Waiting(\"1 of 1 nodes are not as declared, such as a. a: Its agent has yet to be replaced",
        ),
    ];
    for (change, state, opening) in table {
        let mut cluster = cluster();
        change(&mut cluster);
        let progress = format!("{:?}", wait_progress(&cluster, false));
        assert!(progress.starts_with(opening), "{progress}");
        assert_eq!(cluster.summary("a", &cluster.nodes["a"]).state, state, "{opening}");
    }
}

fn pod(resource: &str, count: u32, mut spec: Value) -> PodFacts {
    spec["containers"] = json!([{"name": "c", "resources": {"limits": {resource: count.to_string()}}}]);
    PodFacts::of(&from_value(json!({"metadata": {"name": "p", "namespace": "ml"}, "spec": spec})).unwrap())
}

#[test]
fn each_obstacle_of_a_pending_pod_is_named() {
    let plain = |resource, count| pod(resource, count, json!({}));
    let gated = pod(GPU, 1, json!({"schedulingGates": [{"name": "kueue.x-k8s.io/admission"}]}));
    let tolerant = pod(GPU, 1, json!({"tolerations": [{"operator": "Exists"}]}));
    let plan_slices: Change = |cluster| {
        let usage = &mut node(cluster).status.as_mut().unwrap().usage;
        usage.entry(gpuwright_model::ResourceName::new("nvidia.com/mig-1g.10gb")).or_default().planned = 7;
    };
    let table: [(PodFacts, Change, CauseKind, &str); 16] = [
        (
            plain("nvidia.com/mig-1g.10g", 1),
            |_| {},
            CauseKind::MisspeltResource,
            "typo for nvidia.com/mig-1g.10gb",
        ),
        (plain("nvida.com/gpu", 1), |_| {}, CauseKind::MisspeltResource, "ask for nvidia.com/gpu"),
        (plain("nvidia.com/mig-1g.10gb", 1), |_| {}, CauseKind::NotOffered, "mig: {1g.10gb: 1}"),
        (plain("nvidia.com/mig-1g.12gb", 1), |_| {}, CauseKind::NotOffered, "no GPU here has the profile"),
        (plain(GPU, 8), |_| {}, CauseKind::MoreThanAnyNodeHas, "no node has more than 4"),
        (plain(GPU, 2), |_| {}, CauseKind::InUse, "by ml/big"),
        (plain("nvidia.com/mig-1g.10gb", 1), plan_slices, CauseKind::ChangeWaiting, "a will after a change"),
        (plain(GPU, 1), |cluster| _ = withhold(cluster), CauseKind::ChangeWaiting, "A change keeps"),
        (plain(GPU, 1), fault, CauseKind::Fault, "Xid 79"),
        (plain(GPU, 1), |cluster| withhold(cluster).cordoned = true, CauseKind::Cordoned, "uncordon a 3"),
        (plain(GPU, 1), taint, CauseKind::Taint, "dedicated=gpu:NoSchedule"),
        (plain(GPU, 1), delete_agent, CauseKind::NodeUnavailable, "no agent"),
        (pod(GPU, 1, json!({"nodeSelector": {"a": "b"}})), |_| {}, CauseKind::NodeSelector, "rules out"),
        (gated, |_| {}, CauseKind::Quota, "Kueue"),
        (tolerant, taint, CauseKind::Other, "is free on a"),
        (plain("example.com/nic", 1), |_| {}, CauseKind::Other, "none of NVIDIA's GPUs"),
    ];
    for (pod, change, kind, part) in table {
        let mut cluster = cluster();
        change(&mut cluster);
        let causes = explain(&pod, &Default::default(), &cluster);
        assert!(
            matches!(&causes[..], [cause] if cause.kind == kind && format!("{cause:?}").contains(part)),
            "{part}: {causes:?}"
        );
    }
}

#[test]
fn a_selector_is_not_blamed_by_a_reader_who_cannot_see_the_nodes_labels() {
    let mut cluster = cluster();
    cluster.nodes_error = Some(ClusterError { message: String::new(), status: Some(403) });
    let causes = explain(&pod(GPU, 2, json!({"nodeSelector": {"a": "b"}})), &Default::default(), &cluster);
    assert_eq!(causes[0].kind, CauseKind::InUse);
}

#[test]
fn nothing_is_free_on_a_node_without_an_agent() {
    let mut cluster = cluster();
    delete_agent(&mut cluster);
    let counts = usage::by_resource(&cluster).pop_first().unwrap().1;
    assert_eq!((counts.used, counts.free, counts.withheld), (3, 0, 1));
}

#[test]
fn no_control_character_survives_in_a_value_or_a_key() {
    let mut value = json!({"a\u{1b}[2J": [{"b": "c\u{9b}\n"}]});
    printable::make_printable(&mut value);
    assert_eq!(value, json!({"a [2J": [{"b": "c  "}]}));
}

#[test]
fn a_mistyped_name_finds_the_pods_that_have_a_generated_suffix() {
    assert_eq!(
        near_names("trian", ["serve-x7k2p", "train-695c95ff5b-89nhk", "train"]),
        ["train", "train-695c95ff5b-89nhk"]
    );
}

#[test]
fn a_wait_does_not_end_before_the_agent_has_written_its_gpu_node() {
    let mut cluster = cluster();
    assert_eq!(wait_progress(&cluster, false), WaitProgress::Done);
    node(&mut cluster).status = None;
    assert!(
        matches!(wait_progress(&cluster, false), WaitProgress::Waiting(cause) if cause.contains("GpuNode"))
    );
}

#[test]
fn an_agent_outside_a_pod_is_expected_to_write_a_gpu_node_only_if_it_follows_a_layout() {
    let mut cluster = ClusterSnapshot { installation: Installation::default(), ..cluster() };
    node(&mut cluster).status = None;
    assert_eq!(wait_progress(&cluster, false), WaitProgress::Done);

    set_label(&mut cluster, LAYOUT_LABEL, "research");
    let condition = node(&mut cluster).view.condition.as_mut().unwrap();
    "Layout \"research\" is applied".clone_into(&mut condition.message);
    assert!(
        matches!(wait_progress(&cluster, false), WaitProgress::Waiting(cause) if cause.contains("GpuNode"))
    );
}

#[test]
fn a_wait_lasts_until_a_driver_upgrade_has_uncordoned_the_node_unless_it_is_skipped() {
    for (step, is_skipped, opening) in [
        ("upgrade-required", "false", "Waiting"),
        ("upgrade-required", "true", "Done"),
        ("drain-required", "true", "Waiting"),
        ("uncordon-required", "false", "Waiting"),
        ("upgrade-failed", "false", "Stuck"),
        ("upgrade-done", "false", "Done"),
    ] {
        let mut cluster = cluster();
        set_label(&mut cluster, UPGRADE_STATE_LABEL, step);
        set_label(&mut cluster, UPGRADE_SKIP_LABEL, is_skipped);
        let progress = format!("{:?}", wait_progress(&cluster, false));
        assert!(progress.starts_with(opening), "{step}: {progress}");
    }
}
