//! The little that the operator keeps of a Node. A cluster may have thousands.

use std::collections::BTreeMap;

use gpuwright_api::{
    ADDED_ANNOTATION, CONFIGURED_CONDITION, GPU_FACT, KERNEL_FACT, MigState, NFD_PREFIX, OS_FACT,
    OS_VERSION_FACT, OUR_PREFIX, Reason,
};
use serde::Deserialize;

use crate::kinds::Slim;

/// Node Feature Discovery gives one of these, depending on its config.
const PCI_LABELS: [&str; 3] = [GPU_FACT, "pci-0300_10de.present", "pci-0302_10de.present"];

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Node {
    /// Only those that the operator reads.
    pub labels: BTreeMap<String, String>,
    /// The same. `None` if the Node has none at all.
    pub annotations: Option<BTreeMap<String, String>>,
    /// The state and message of its condition, unless that is true.
    pub trouble: Option<(MigState, String)>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(crate) struct NodeStatus {
    conditions: Vec<Condition>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct Condition {
    #[serde(rename = "type")]
    kind: String,
    status: String,
    reason: String,
    message: String,
}

pub(crate) type RawNode = Slim<serde::de::IgnoredAny, NodeStatus>;

fn is_read(key: &str) -> bool {
    const OF_NVIDIA: [&str; 7] = [
        "gpu.present",
        "gpu.product",
        "gpu.workload.config",
        "mig.capable",
        "mig.config",
        "mig.strategy",
        "vgpu.host-driver-version",
    ];
    let is_nvidias = |name: &str| {
        OF_NVIDIA.contains(&name)
            || name.starts_with("gpu.deploy.")
            || name == "gfd.timestamp"
            || (name.starts_with("mig-") && name.ends_with(".count"))
    };
    let is_fact =
        |name: &str| PCI_LABELS.contains(&name) || [OS_FACT, OS_VERSION_FACT, KERNEL_FACT].contains(&name);
    key == gpuwright_api::FAKE_LABEL
        || key.starts_with(OUR_PREFIX)
        || key.strip_prefix("nvidia.com/").is_some_and(is_nvidias)
        || key.strip_prefix(NFD_PREFIX).is_some_and(is_fact)
}

impl From<RawNode> for Node {
    fn from(RawNode { metadata, status, .. }: RawNode) -> Self {
        let trouble = status
            .conditions
            .into_iter()
            .find(|condition| condition.kind == CONFIGURED_CONDITION && condition.status != "True");
        let state = |name: &str| {
            Reason::ALL
                .iter()
                .find(|reason| reason.as_str() == name)
                .map_or(MigState::Failed, |reason| reason.state())
        };
        Self {
            labels: metadata.labels.into_iter().flatten().filter(|(key, _)| is_read(key)).collect(),
            annotations: metadata
                .annotations
                .map(|all| all.into_iter().filter(|(key, _)| key == ADDED_ANNOTATION).collect()),
            trouble: trouble.map(|Condition { reason, message, .. }| {
                (state(&reason), format!("{reason}: {}", gpuwright_api::client::shorten(message, 400)))
            }),
        }
    }
}

impl Node {
    pub fn label(&self, key: &str) -> Option<&str> {
        self.labels.get(key).map(String::as_str)
    }

    pub fn annotation(&self, key: &str) -> Option<&str> {
        self.annotations.as_ref()?.get(key).map(String::as_str)
    }

    pub(crate) fn is_true(&self, key: &str) -> bool {
        self.label(key) == Some("true")
    }

    /// `None` where nobody has looked, or Node Feature Discovery's label is missing, as it is while that restarts.
    pub(crate) fn has_gpu(&self) -> Option<bool> {
        let by_nfd = PCI_LABELS.iter().any(|name| self.is_true(&format!("{NFD_PREFIX}{name}")));
        by_nfd.then_some(true).or(self.label(&format!("{OUR_PREFIX}{GPU_FACT}")).map(|value| value == "true"))
    }

    pub(crate) fn is_gpu_node(&self) -> bool {
        self.has_gpu().unwrap_or(self.is_true(gpuwright_api::PRESENT_LABEL))
    }
}
