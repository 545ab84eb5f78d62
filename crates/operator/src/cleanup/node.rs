//! What there is to undo on a Node. Pure.

use gpuwright_api::{
    ADDED_ANNOTATION, AGENT_MANAGER, CONFIGURED_CONDITION, DEPLOY_LABEL_PREFIX, DEPLOY_PAUSED, DRIVER_LABEL,
    FAKE_LABEL, FENCE_TAINT, GPU_FACT, HEALTHY_CONDITION, MIG_CONFIG_LABEL, MIG_MAPPING_ANNOTATION,
    OPERATOR_MANAGER, OUR_PREFIX, PRESENT_LABEL, ROLLOUT_LABEL, SIMULATED_LABEL, STATE_ANNOTATION,
    UPGRADE_ANNOTATION, UPGRADE_ENABLED_ANNOTATION, UPGRADE_STATE_LABEL, WAS_CORDONED_ANNOTATION,
};
use serde_json::{Value, json};

use crate::labels::{self, Changes, DEFAULT_MIG_CONFIG};
use crate::landscape::TOOLKIT_LABEL;
use crate::{AgentPod, Node, drivers};

pub(super) fn was_written_by(object: &Value, manager: &str, label: &str) -> bool {
    let entries = object["metadata"]["managedFields"].as_array().into_iter().flatten();
    entries
        .filter(|entry| entry["manager"] == manager)
        .any(|entry| entry["fieldsV1"]["f:metadata"]["f:labels"].get(format!("f:{label}")).is_some())
}

/// A label goes if we added it and it still says what we said.
fn label_changes(node: &Value, kept: &[&str]) -> Changes {
    let added = labels::added(node["metadata"]["annotations"][ADDED_ANNOTATION].as_str());
    let change = |(key, value): (&String, &Value)| {
        let (value, is_the_agents) = (value.as_str()?, was_written_by(node, AGENT_MANAGER, key));
        let goes = match key.as_str() {
            key if kept.contains(&key) => false,
            DRIVER_LABEL | ROLLOUT_LABEL => true,
            UPGRADE_STATE_LABEL => was_written_by(node, OPERATOR_MANAGER, key),
            MIG_CONFIG_LABEL => {
                added.contains(key)
                    && value == DEFAULT_MIG_CONFIG
                    && was_written_by(node, OPERATOR_MANAGER, key)
            }
            PRESENT_LABEL => added.contains(key),
            _ if !key.starts_with(DEPLOY_LABEL_PREFIX) => is_the_agents,
            _ if added.contains(key) => value == "true" || value.starts_with("paused-for-"),
            _ => {
                return (value == DEPLOY_PAUSED && is_the_agents)
                    .then(|| (key.clone(), Some("true".to_owned())));
            }
        };
        goes.then(|| (key.clone(), None))
    };
    node["metadata"]["labels"].as_object().into_iter().flatten().filter_map(change).collect()
}

/// What becomes of the driver's and the toolkit's pods. Those that stay need the labels that they select nodes by.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Driver {
    Goes,
    Stays,
    IsNvidias,
}

/// A JSON patch for the Node, and the conditions to remove.
pub(super) fn undo(node: &Value, driver: Driver) -> (Vec<Value>, Vec<&'static str>) {
    let seen = |field: &'static str| move |key: &str| node["metadata"][field][key].as_str();
    let found_gpu = format!("{OUR_PREFIX}{GPU_FACT}");
    let is_real = seen("labels")(SIMULATED_LABEL).is_none() && seen("labels")(PRESENT_LABEL) != Some("false");
    let for_driver = [DRIVER_LABEL, "nvidia.com/gpu.deploy.driver", TOOLKIT_LABEL, &found_gpu];
    let has_lasting_pods =
        driver != Driver::Goes && is_real && for_driver[1..3].iter().any(|key| seen("labels")(key).is_some());
    let kept = match driver {
        _ if !has_lasting_pods => &[],
        Driver::IsNvidias => &for_driver[1..3],
        _ => &for_driver[..],
    };
    let labels = label_changes(node, kept);

    let is_upgraded = labels.contains_key(UPGRADE_STATE_LABEL);
    let ours = [
        (STATE_ANNOTATION, true),
        (UPGRADE_ANNOTATION, true),
        (WAS_CORDONED_ANNOTATION, is_upgraded),
        // Without it, the driver manager of a pod that stays would evict, and uncordon, by itself.
        (UPGRADE_ENABLED_ANNOTATION, !has_lasting_pods && seen("labels")(DRIVER_LABEL).is_some()),
        (MIG_MAPPING_ANNOTATION, was_written_by(node, AGENT_MANAGER, FAKE_LABEL)),
    ];
    let mut annotations: Changes =
        ours.into_iter().filter(|(_, goes)| *goes).map(|(key, _)| (key.to_owned(), None)).collect();
    let mut still_added = labels::added(seen("annotations")(ADDED_ANNOTATION));
    still_added.retain(|key| kept.contains(&key.as_str()));
    annotations
        .insert(ADDED_ANNOTATION.to_owned(), (!still_added.is_empty()).then(|| labels::list(&still_added)));
    annotations.retain(|key, value| seen("annotations")(key) != value.as_deref());
    let mut patch = [
        labels::guarded("labels", &labels, seen("labels")),
        labels::guarded("annotations", &annotations, seen("annotations")),
    ]
    .concat();
    let marks = serde_json::from_value(node.clone())
        .map(|node| drivers::marks(&Node::new(node, &AgentPod::default())))
        .unwrap_or_default();
    if marks.progress.is_some() && marks.is_cordoned != marks.cleared().is_cordoned {
        patch.push(json!({"op": "remove", "path": "/spec/unschedulable"}));
    }
    if let Some(position) =
        node["spec"]["taints"].as_array().into_iter().flatten().position(|taint| taint["key"] == FENCE_TAINT)
    {
        let path = format!("/spec/taints/{position}");
        patch.extend([
            json!({"op": "test", "path": format!("{path}/key"), "value": FENCE_TAINT}),
            json!({"op": "remove", "path": path}),
        ]);
    }
    let has = |kind: &&str| {
        node["status"]["conditions"]
            .as_array()
            .into_iter()
            .flatten()
            .any(|condition| condition["type"] == *kind)
    };
    (patch, [CONFIGURED_CONDITION, HEALTHY_CONDITION].into_iter().filter(has).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pods_that_stay_keep_their_labels_and_only_our_own_cordon_is_lifted() {
        for (driver, cordoned, removed) in [
            (
                Driver::Goes,
                true,
                "gpuwright.dev~1driver gpu.deploy.dcgm gpu.deploy.driver gpuwright.dev~1added gpuwright.dev~1upgrade unschedulable",
            ),
            (Driver::Stays, false, "gpu.deploy.dcgm gpuwright.dev~1upgrade"),
            (Driver::IsNvidias, false, "gpuwright.dev~1driver gpu.deploy.dcgm gpuwright.dev~1upgrade"),
        ] {
            let progress =
                json!({"format": 1, "state": "drain-required", "since": 0, "cordoned": cordoned}).to_string();
            let labels = json!({DRIVER_LABEL: "d", "nvidia.com/gpu.deploy.driver": "true", "nvidia.com/gpu.deploy.dcgm": "true"});
            let annotations =
                json!({ADDED_ANNOTATION: "gpu.deploy.dcgm,gpu.deploy.driver", UPGRADE_ANNOTATION: progress});
            let node = json!({"metadata": {"labels": labels, "annotations": annotations}, "spec": {"unschedulable": true}});
            let removals = undo(&node, driver).0.into_iter().filter(|operation| operation["op"] == "remove");
            let keys = removals.map(|it| {
                it["path"].as_str().unwrap().rsplit('/').next().unwrap().replace("nvidia.com~1", "")
            });
            assert_eq!(keys.collect::<Vec<_>>().join(" "), removed);
        }
    }
}
