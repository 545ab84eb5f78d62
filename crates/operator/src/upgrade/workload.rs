//! The pods that are in an upgrade's way.

use gpuwright_api::DRAIN_SKIP_LABEL;
use gpuwright_model::PodName;
use serde_json::Value;

use super::policy::Removal;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Workload {
    pub name: PodName,
    pub uid: String,
    pub has_gpus: bool,
    pub is_deleting: bool,
    /// The kind of its controller. That of a static pod is `Node`.
    pub controller: Option<String>,
    pub has_empty_dir: bool,
    pub skips_drain: bool,
    /// Why its last eviction failed.
    pub refusal: Option<String>,
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

impl Workload {
    /// `None` for a pod that has ended.
    pub fn of(pod: &Value) -> Option<Self> {
        let (metadata, spec, text) =
            (&pod["metadata"], &pod["spec"], |value: &Value| value.as_str().unwrap_or_default().to_owned());
        let containers = list(&spec["containers"]).chain(list(&spec["initContainers"]));
        let mut limits =
            containers.flat_map(|container| container["resources"]["limits"].as_object()).flatten();
        let is_gpu = |name: &str| name.starts_with("nvidia.com/gpu") || name.starts_with("nvidia.com/mig-");
        let workload = Self {
            name: PodName { namespace: text(&metadata["namespace"]), name: text(&metadata["name"]) },
            uid: text(&metadata["uid"]),
            has_gpus: limits.any(|(name, count)| is_gpu(name) && count != "0"),
            is_deleting: !metadata["deletionTimestamp"].is_null(),
            controller: list(&metadata["ownerReferences"])
                .find(|owner| owner["controller"] == true)
                .map(|owner| text(&owner["kind"])),
            has_empty_dir: list(&spec["volumes"]).any(|volume| !volume["emptyDir"].is_null()),
            skips_drain: metadata["labels"][DRAIN_SKIP_LABEL] == "true",
            refusal: None,
        };
        (!matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"))).then_some(workload)
    }

    /// Evicting it would only bring it back.
    pub(super) fn belongs_to_node(&self) -> bool {
        matches!(self.controller.as_deref(), Some("DaemonSet" | "Node"))
    }

    /// Why it may not be evicted.
    pub(super) fn protection(&self, removal: &Removal) -> Option<String> {
        let (name, section) = (&self.name, removal.section);
        if self.is_deleting {
            None
        } else if self.belongs_to_node() {
            Some(format!(
                "pod {name} has a GPU and belongs to the node, so an eviction would not last; take it off the node"
            ))
        } else if self.controller.is_none() && !removal.force {
            Some(format!(
                "pod {name} has no controller to make it again; end it, or set upgradePolicy.{section}.force"
            ))
        } else if self.has_empty_dir && !removal.delete_empty_dir {
            Some(format!(
                "pod {name} would lose an emptyDir; end it, or set upgradePolicy.{section}.deleteEmptyDir"
            ))
        } else {
            None
        }
    }
}
