//! From the world to each node's driver DaemonSet and its place in an upgrade. Pure.

use std::collections::BTreeMap;

use gpuwright_api::{
    DRIVER_LABEL, Reason, UPGRADE_ANNOTATION, UPGRADE_ENABLED_ANNOTATION, UPGRADE_REQUESTED_ANNOTATION,
    UPGRADE_SKIP_LABEL, UPGRADE_STATE_LABEL, WAS_CORDONED_ANNOTATION,
};
use serde_json::{Value, json};

use crate::labels::{Changes, guarded, room_for_annotations};
use crate::landscape::driver_daemonsets;
use crate::operands::PLATFORM_ANNOTATION;
use crate::pod::{DriverPod, Revision};
use crate::upgrade::{Driver, Marks, State, Subject, UpgradePolicy};
use crate::world::World;
use crate::{Node, Platform};

/// With one of these the agent has not got through to the new driver. Any other is no matter of the upgrade's.
const UNPROVEN: [Reason; 7] = [
    Reason::WaitingForDriver,
    Reason::WaitingForToolkit,
    Reason::WaitingForKubelet,
    Reason::Changing,
    Reason::NoDriver,
    Reason::DriverError,
    Reason::DriverFilesMissing,
];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct DriverPolicy {
    pub is_on: bool,
    pub is_precompiled: bool,
    pub daemonsets: BTreeMap<Platform, String>,
    pub upgrade: Option<UpgradePolicy>,
}

/// How one node stands.
#[derive(Debug, Default)]
pub(crate) struct Standing {
    /// The DaemonSet that it should be assigned to now.
    pub daemonset: Option<String>,
    /// `None` if it gets no driver from us.
    pub subject: Option<Subject>,
    pub pod: Option<String>,
    pub trouble: Option<String>,
}

/// A driver DaemonSet that we have written.
struct Live<'a> {
    platform: &'a str,
    revision: Revision,
}

pub(crate) fn marks(node: &Node) -> Marks {
    Marks {
        state: node.label(UPGRADE_STATE_LABEL).and_then(State::parse),
        progress: node.annotation(UPGRADE_ANNOTATION).and_then(|text| serde_json::from_str(text).ok()),
        is_cordoned: node.is_cordoned,
        was_cordoned: node.annotation(WAS_CORDONED_ANNOTATION) == Some("true"),
        is_requested: node.annotation(UPGRADE_REQUESTED_ANNOTATION) == Some("true"),
    }
}

/// Leaves out the nodes that neither have nor want anything of a driver.
pub(crate) fn survey<'a>(policy: &DriverPolicy, world: &'a World) -> Vec<(&'a str, &'a Node, Standing)> {
    let live: BTreeMap<_, _> = driver_daemonsets(world)
        .filter_map(|(name, daemonset)| {
            let platform = daemonset["metadata"]["annotations"][PLATFORM_ANNOTATION].as_str()?;
            Some((name.as_str(), Live { platform, revision: Revision::of_template(daemonset) }))
        })
        .collect();
    let pods: BTreeMap<_, _> = world
        .driver_pods
        .iter()
        .filter(|(_, pod)| !pod.is_deleting)
        .map(|(name, pod)| (&pod.pod.node, (name, pod)))
        .collect();
    let agents: BTreeMap<_, _> = world
        .pods
        .iter()
        .filter(|(_, pod)| pod.operand == "gpuwright-agent")
        .map(|(_, pod)| (&pod.node, pod.is_ready))
        .collect();
    let stand = |(name, node): (&'a String, &'a Node)| {
        let standing = if policy.is_on && node.wants_driver() {
            standing(policy, &live, node, pods.get(name).copied(), agents.get(name) == Some(&true))
        } else if [DRIVER_LABEL, UPGRADE_STATE_LABEL].iter().any(|key| node.label(key).is_some()) {
            Standing::default()
        } else {
            return None;
        };
        Some((name.as_str(), node, standing))
    };
    world.nodes.iter().filter_map(stand).collect()
}

fn standing(
    policy: &DriverPolicy,
    live: &BTreeMap<&str, Live>,
    node: &Node,
    pod: Option<(&String, &DriverPod)>,
    has_ready_agent: bool,
) -> Standing {
    let (marks, platform) = (marks(node), Platform::of(node, policy.is_precompiled));
    let (pod_name, pod) = (pod.map(|(name, _)| name.clone()), pod.map(|(_, pod)| pod));
    let wanted = platform.as_ref().ok().and_then(|platform| {
        let name = policy.daemonsets.get(platform)?;
        Some((name, live.get(name.as_str()).filter(|live| live.platform == platform.tag())?))
    });
    let owner = pod.and_then(|pod| pod.daemonset.as_deref());
    let (assigned, is_inherited) =
        (node.label(DRIVER_LABEL), pod.is_some_and(|pod| pod.revision.pod.is_none()));
    // After a reboot into another OS or kernel, the old pod has no driver to keep.
    let still_fits = |name: &str| {
        let fits = |live: &Live| {
            [false, true]
                .iter()
                .any(|kernel| Platform::of(node, *kernel).is_ok_and(|it| it.tag() == live.platform))
        };
        is_inherited || live.get(name).is_some_and(fits)
    };
    let stays = owner.filter(|name| still_fits(name) && marks.state != Some(State::PodRestartRequired));
    let foreign = owner.filter(|name| !live.contains_key(name) && is_inherited && wanted.is_some());
    let unproven = match node
        .trouble
        .as_ref()
        .filter(|_| node.reason.is_some_and(|reason| UNPROVEN.contains(&reason)))
    {
        Some((_, why)) => Some(format!("the agent reports {why}")),
        None => (!has_ready_agent).then(|| "the agent's pod is not ready".to_owned()),
    };
    // With nothing to replace it by, a pod counts as current.
    let target = wanted.filter(|_| foreign.is_none());
    let driver = pod.map(|pod| Driver {
        uid: pod.uid.clone(),
        is_current: target.is_none_or(|(name, live)| owner == Some(name) && pod.revision == live.revision),
        hands_over: target.is_some_and(|(_, live)| {
            live.revision.config.is_some() && pod.revision.config == live.revision.config
        }),
        restarts: pod.restarts,
        unready: (!pod.pod.is_ready).then(|| pod.pod.trouble.clone().unwrap_or("is not ready".to_owned())),
    });
    Standing {
        daemonset: stays.or(target.map(|(name, _)| name.as_str())).or(assigned).map(str::to_owned),
        subject: Some(Subject { marks, is_down: node.is_down, is_skipped: node.is_true(UPGRADE_SKIP_LABEL), driver, unproven }),
        pod: pod_name,
        trouble: platform.as_ref().err().cloned().or(foreign.map(|name| {
            format!("its driver belongs to DaemonSet {name}, which this policy does not describe; set usePrecompiled as it was, or delete that")
        })),
    }
}

/// One JSON patch that gives a node these, and fails if any that it changes or rests on is no longer as it was seen.
pub(crate) fn patch(node: &Node, daemonset: Option<&str>, is_upgraded: bool, marks: &Marks) -> Vec<Value> {
    let flag = |is_on: bool| is_on.then(|| true.to_string());
    let differing = |all: Vec<(&str, Option<String>)>, seen: &dyn Fn(&str) -> Option<String>| -> Changes {
        all.into_iter()
            .filter(|(key, value)| seen(key) != *value)
            .map(|(key, value)| (key.to_owned(), value))
            .collect()
    };
    let labels = vec![
        (DRIVER_LABEL, daemonset.map(str::to_owned)),
        (UPGRADE_STATE_LABEL, marks.state.map(State::label)),
    ];
    let mut annotations = vec![
        (UPGRADE_ENABLED_ANNOTATION, flag(is_upgraded)),
        (UPGRADE_ANNOTATION, marks.progress.as_ref().map(|progress| json!(progress).to_string())),
        (WAS_CORDONED_ANNOTATION, flag(marks.was_cordoned)),
    ];
    if node.annotation(UPGRADE_REQUESTED_ANNOTATION) == Some("true") {
        annotations.push((UPGRADE_REQUESTED_ANNOTATION, flag(marks.is_requested)));
    }
    let labels = differing(labels, &|key| node.label(key).map(str::to_owned));
    let annotations = differing(annotations, &|key| node.annotation(key).map(str::to_owned));
    if labels.is_empty() && annotations.is_empty() && marks.is_cordoned == node.is_cordoned {
        return Vec::new();
    }
    let mut operations =
        vec![json!({"op": "test", "path": "/spec/unschedulable", "value": node.is_cordoned.then_some(true)})];
    if marks.is_cordoned != node.is_cordoned {
        operations.push(json!({"op": "add", "path": "/spec/unschedulable", "value": marks.is_cordoned}));
    }
    operations.extend(room_for_annotations(node).filter(|_| !annotations.is_empty()));
    operations.extend(guarded("labels", &labels, |key| node.label(key)));
    operations.extend(guarded("annotations", &annotations, |key| node.annotation(key)));
    operations
}
