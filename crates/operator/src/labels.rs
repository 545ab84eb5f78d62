//! A node's labels, as a pure function of the policy and the node.

use std::collections::{BTreeMap, BTreeSet};

use gpuwright_api::{
    ADDED_ANNOTATION, DEPLOY_LABEL_PREFIX, FAKE_LABEL, INSTANCES_LABEL, MIG_CONFIG_LABEL, OPERANDS_LABEL,
    PRESENT_LABEL, WORKLOAD_LABEL,
};
use gpuwright_model::{SandboxMode, Workload};
use serde_json::{Value, json};

use crate::Node;
use crate::policy::{LabelPolicy, deploy_labels};

const DOMAIN: &str = "nvidia.com/";
const MIG_MANAGER: &str = "mig-manager";
pub(crate) const DEFAULT_MIG_CONFIG: &str = "all-disabled";

/// `None` removes a key.
pub(crate) type Changes = BTreeMap<String, Option<String>>;

/// The labels that the operator has added to a node, by its annotation.
pub(crate) fn added(annotation: Option<&str>) -> BTreeSet<String> {
    annotation
        .into_iter()
        .flat_map(|list| list.split_terminator(','))
        .map(|name| format!("{DOMAIN}{name}"))
        .collect()
}

/// The annotation for those.
pub(crate) fn list(added: &BTreeSet<String>) -> String {
    added.iter().map(|key| key.trim_start_matches(DOMAIN)).collect::<Vec<_>>().join(",")
}

pub(crate) fn workload(policy: &LabelPolicy, node: &Node) -> Result<Workload, String> {
    gpuwright_api::workload(node.label(WORKLOAD_LABEL), policy.sandbox.as_ref())
}

fn is_mig_capable(node: &Node) -> bool {
    let product = node.label("nvidia.com/gpu.product").unwrap_or_default().to_lowercase();
    let by_name = ["h100", "a100", "a30"].iter().any(|name| product.contains(name));
    node.label("nvidia.com/vgpu.host-driver-version").is_none_or(str::is_empty)
        && node.label("nvidia.com/mig.capable").map_or(by_name, |value| value == "true")
}

/// The default config would destroy instances, so it takes evidence that there are none.
fn has_no_instances(node: &Node) -> bool {
    if let Some(has_instances) = node.label(INSTANCES_LABEL) {
        return has_instances == "false";
    }
    // NVIDIA's feature discovery shows instances only under a strategy.
    let is_blind =
        node.label("nvidia.com/gfd.timestamp").is_some() && node.label("nvidia.com/mig.strategy").is_none();
    let shows_some = node.labels.keys().any(|key| key.starts_with("nvidia.com/mig-"))
        || node.label("nvidia.com/gpu.product").is_some_and(|product| product.contains("-MIG-"));
    node.is_true("nvidia.com/mig.capable") && !is_blind && !shows_some
}

/// Only an absent or empty label is set, and only `true` is removed. Any other value is someone's word.
pub(crate) fn changes(policy: &LabelPolicy, node: &Node) -> Changes {
    let mut changes = Changes::new();
    let mut set = |key: &str, value: Option<&str>| {
        changes.extend((node.label(key) != value).then(|| (key.to_owned(), value.map(str::to_owned))))
    };
    let is_unset = |key: &str| node.label(key).is_none_or(str::is_empty);
    let (is_gpu_node, is_ours) =
        (node.is_gpu_node(), added(node.annotation(ADDED_ANNOTATION)).contains(PRESENT_LABEL));
    if is_ours || (is_gpu_node && is_unset(PRESENT_LABEL)) {
        set(PRESENT_LABEL, Some(if is_gpu_node { "true" } else { "false" }));
    }
    let is_served = is_gpu_node && node.label(OPERANDS_LABEL) != Some("false");
    let mode = policy.sandbox.as_ref().map(|sandbox| sandbox.mode).unwrap_or_default();
    let wanted = match workload(policy, node) {
        _ if !is_gpu_node && !is_ours => return changes,
        _ if !is_served => None,
        Ok(workload) => Some(workload),
        Err(_) => return changes,
    };
    let is_container = wanted == Some(Workload::Container);
    let all =
        [Workload::Container, Workload::VmPassthrough, Workload::VmVgpu].into_iter().flat_map(|workload| {
            [SandboxMode::Kubevirt, SandboxMode::Kata].map(|mode| deploy_labels(workload, mode))
        });
    for name in all.flatten().chain([&MIG_MANAGER]) {
        let key = format!("{DEPLOY_LABEL_PREFIX}{name}");
        let (is_wanted, is_due) = match *name {
            MIG_MANAGER => (is_container, is_mig_capable(node) && node.label(&key).is_none()),
            _ => {
                (wanted.is_some_and(|workload| deploy_labels(workload, mode).contains(name)), is_unset(&key))
            }
        };
        if is_wanted && is_due {
            set(&key, Some("true"));
        } else if !is_wanted && node.is_true(&key) {
            set(&key, None);
        }
    }
    // On a simulated node the default would win over the pool's own profile.
    if is_container
        && !node.is_true(FAKE_LABEL)
        && policy.disables_mig
        && is_mig_capable(node)
        && is_unset(MIG_CONFIG_LABEL)
        && has_no_instances(node)
    {
        set(MIG_CONFIG_LABEL, Some(DEFAULT_MIG_CONFIG));
    }
    changes
}

pub(crate) fn pointer(field: &str, key: &str) -> String {
    format!("/metadata/{field}/{}", key.replace('/', "~1"))
}

/// Operations that change some labels or annotations, and fail if one of those is no longer as it was seen.
pub(crate) fn guarded<'a>(
    field: &str,
    changes: &Changes,
    seen: impl Fn(&str) -> Option<&'a str>,
) -> Vec<Value> {
    let operations = changes.iter().flat_map(|(key, value)| {
        let (path, op) = (pointer(field, key), if value.is_some() { "add" } else { "remove" });
        [
            json!({"op": "test", "path": path, "value": seen(key)}),
            json!({"op": op, "path": path, "value": value}),
        ]
    });
    operations.collect()
}

pub(crate) fn room_for_annotations(node: &Node) -> impl Iterator<Item = Value> + use<> {
    let operations = [
        json!({"op": "test", "path": "/metadata/annotations", "value": null}),
        json!({"op": "add", "path": "/metadata/annotations", "value": {}}),
    ];
    node.annotations.is_none().then_some(operations).into_iter().flatten()
}

/// One JSON patch. It names no resource version, so others' writes to other keys do not make it fail.
pub(crate) fn patch(node: &Node, changes: &Changes) -> Vec<Value> {
    let mut ours = added(node.annotation(ADDED_ANNOTATION));
    ours.extend(changes.keys().cloned());
    ours.retain(|key| changes.get(key) != Some(&None));
    let list = list(&ours);

    let premises = [WORKLOAD_LABEL, OPERANDS_LABEL]
        .map(|key| json!({"op": "test", "path": pointer("labels", key), "value": node.label(key)}));
    let mut operations: Vec<_> = premises.into_iter().chain(room_for_annotations(node)).collect();
    operations.extend(guarded("labels", changes, |key| node.label(key)));
    operations.extend(guarded("annotations", &[(ADDED_ANNOTATION.to_owned(), Some(list))].into(), |key| {
        node.annotation(key)
    }));
    operations
}

#[cfg(test)]
mod tests {
    use gpuwright_model::Sandbox;

    use super::*;

    const NFD: &str = "feature.node.kubernetes.io/pci-10de.present=true";
    const OWN: &str = "gpuwright.dev/pci-10de.present";

    /// Keys with no domain are NVIDIA's.
    fn node(labels: &str, added: &str) -> Node {
        let label = |(key, value): (&str, &str)| {
            (if key.contains('/') { key.to_owned() } else { format!("{DOMAIN}{key}") }, value.to_owned())
        };
        let labels = labels.split_whitespace().filter_map(|pair| pair.split_once('=')).map(label).collect();
        Node {
            labels,
            annotations: Some([(ADDED_ANNOTATION.to_owned(), added.to_owned())].into()),
            ..Node::default()
        }
    }

    /// What changes, with `-` before a removal. Doing it leaves nothing to do.
    fn told(policy: &LabelPolicy, node: &mut Node) -> String {
        let due = changes(policy, node);
        if !due.is_empty() {
            let list = patch(node, &due).last().unwrap()["value"].as_str().unwrap().to_owned();
            node.annotations = Some([(ADDED_ANNOTATION.to_owned(), list)].into());
        }
        node.labels.retain(|key, _| !due.contains_key(key));
        node.labels.extend(due.iter().filter_map(|(key, value)| Some((key.clone(), value.clone()?))));
        assert_eq!(changes(policy, node), Changes::new());
        let short = |key: &str| key.trim_start_matches(DOMAIN).trim_start_matches("gpu.deploy.").to_owned();
        due.iter()
            .map(|(key, value)| format!("{}{}", if value.is_some() { "" } else { "-" }, short(key)))
            .collect::<Vec<_>>()
            .join(" ")
    }

    fn sandboxed(default_workload: Workload, mode: SandboxMode) -> LabelPolicy {
        LabelPolicy {
            sandbox: Some(Sandbox { default_workload, mode, ..Sandbox::default() }),
            disables_mig: true,
        }
    }

    #[test]
    fn each_workload_gets_its_own_labels_by_default_or_by_label() {
        for (workload, mode, labels) in [
            (
                "container",
                SandboxMode::Kata,
                "client container-toolkit dcgm dcgm-exporter device-plugin driver gpu-feature-discovery node-status-exporter operator-validator",
            ),
            (
                "vm-passthrough",
                SandboxMode::Kubevirt,
                "cc-manager client kata-manager sandbox-device-plugin sandbox-validator vfio-manager",
            ),
            (
                "vm-passthrough",
                SandboxMode::Kata,
                "cc-manager client kata-manager kata-sandbox-device-plugin sandbox-validator vfio-manager",
            ),
            (
                "vm-vgpu",
                SandboxMode::Kubevirt,
                "cc-manager client sandbox-device-plugin sandbox-validator vgpu-device-manager vgpu-manager",
            ),
        ] {
            let expected = format!("{labels} gpu.present");
            assert_eq!(told(&sandboxed(workload.parse().unwrap(), mode), &mut node(NFD, "")), expected);
            assert_eq!(
                told(
                    &sandboxed(Workload::VmVgpu, mode),
                    &mut node(&format!("{OWN}=true gpu.workload.config={workload}"), "")
                ),
                expected
            );
        }
        assert!(
            told(&LabelPolicy::default(), &mut node(&format!("{NFD} gpu.workload.config=vm-vgpu"), ""))
                .contains("driver")
        );
    }

    #[test]
    fn a_misspelt_workload_neither_sets_nor_removes_a_deploy_label() {
        let mut node = node(&format!("{NFD} gpu.workload.config=vm gpu.deploy.vfio-manager=true"), "");
        assert_eq!(told(&sandboxed(Workload::Container, SandboxMode::Kubevirt), &mut node), "gpu.present");
    }

    #[test]
    fn opt_outs_and_pauses_outlast_a_gap_in_discovery_a_change_of_workload_and_operands_false() {
        let theirs =
            "gpu.deploy.device-plugin=false gpu.deploy.dcgm=paused-for-driver-upgrade gpu.deploy.nvsm=true";
        let (policy, mut gpu) =
            (sandboxed(Workload::Container, SandboxMode::Kubevirt), node(&format!("{NFD} {theirs}"), ""));
        told(&policy, &mut gpu);
        let settled = gpu.labels.clone();
        gpu.labels.retain(|key, _| key.starts_with(DOMAIN));
        assert_eq!(told(&policy, &mut gpu), "");
        gpu.labels.extend(node(NFD, "").labels);
        for detour in ["gpu.deploy.operands=false", "gpu.workload.config=vm-passthrough"] {
            let detour = node(detour, "").labels;
            gpu.labels.extend(detour.clone());
            assert!(told(&policy, &mut gpu).contains("-driver"));
            gpu.labels.retain(|key, _| !detour.contains_key(key));
            told(&policy, &mut gpu);
            assert_eq!(gpu.labels, settled);
        }
    }

    #[test]
    fn only_the_agents_word_ends_a_gpu_node_and_other_nodes_are_never_touched() {
        let policy = LabelPolicy::default();
        assert_eq!(
            told(
                &policy,
                &mut node(&format!("{OWN}=false gpu.present=true gpu.deploy.driver=true"), "gpu.present")
            ),
            "-driver gpu.present"
        );
        assert_eq!(told(&policy, &mut node(&format!("{OWN}=false gpu.deploy.driver=true"), "")), "");
    }

    #[test]
    fn the_default_config_goes_only_on_a_node_that_is_known_to_have_no_instances() {
        let policy = LabelPolicy { sandbox: None, disables_mig: true };
        for (labels, has_manager, has_default) in [
            ("mig.capable=true gpuwright.dev/mig-instances=false gfd.timestamp=1", true, true),
            ("mig.capable=true mig.strategy=mixed gfd.timestamp=1", true, true),
            ("mig.capable=true gpuwright.dev/mig-instances=true", true, false),
            ("mig.capable=true mig-1g.5gb.count=7", true, false),
            ("mig.capable=true gpu.product=A100-MIG-1g.5gb", true, false),
            ("mig.capable=true gfd.timestamp=1", true, false),
            ("mig.capable=true mig.config=mine", true, false),
            ("mig.capable=true run.ai/fake.gpu=true", true, false),
            ("gpu.product=NVIDIA-A100", true, false),
            ("gpu.product=NVIDIA-A100 mig.capable=false", false, false),
            ("mig.capable=true vgpu.host-driver-version=550", false, false),
        ] {
            let told = told(&policy, &mut node(&format!("{NFD} {labels}"), ""));
            assert_eq!(
                (told.contains(MIG_MANAGER), told.contains("mig.config")),
                (has_manager, has_default),
                "{labels}"
            );
        }
    }
}
