//! The little that the operator keeps of its operands' pods.

use std::collections::BTreeMap;

use kube::ResourceExt;
use serde::Deserialize;
use serde_json::Value;

use crate::kinds::Slim;
use crate::operands::{CONFIG_LABEL, OPERAND_LABEL, REVISION_LABEL};

/// `kubectl rollout restart` sets this in a template.
pub(crate) const RESTARTED: &str = "kubectl.kubernetes.io/restartedAt";

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Pod {
    pub node: String,
    pub operand: String,
    pub is_ready: bool,
    /// Why a container cannot start.
    pub trouble: Option<String>,
}

/// Which template a driver pod was made from. Kubernetes' own hash also changes with what is no reason to replace one.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Revision {
    /// `None` for a pod of NVIDIA's operator.
    pub pod: Option<String>,
    /// Pods that agree in this take over the loaded driver from each other.
    pub config: Option<String>,
    pub restarted_at: Option<String>,
}

impl Revision {
    pub fn of_template(daemonset: &Value) -> Self {
        let get = |field: &str, key: &str| {
            daemonset["spec"]["template"]["metadata"][field][key].as_str().map(str::to_owned)
        };
        Self {
            pod: get("labels", REVISION_LABEL),
            config: get("labels", CONFIG_LABEL),
            restarted_at: get("annotations", RESTARTED),
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct DriverPod {
    pub pod: Pod,
    pub uid: String,
    pub daemonset: Option<String>,
    pub revision: Revision,
    pub is_deleting: bool,
    /// Of the container that has the most and is not ready.
    pub restarts: u32,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodSpec {
    node_name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodStatus {
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
}

impl PodStatus {
    fn unready(&self) -> impl Iterator<Item = &ContainerStatus> {
        self.init_container_statuses
            .iter()
            .chain(&self.container_statuses)
            .filter(|container| !container.ready)
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct ContainerStatus {
    name: String,
    image: String,
    ready: bool,
    restart_count: u32,
    state: Value,
}

impl ContainerStatus {
    /// The states that a failing container goes round in are no news, so each round has one text.
    fn trouble(&self) -> Option<String> {
        let has_failed = self.state["terminated"]["exitCode"].as_i64().is_some_and(|code| code != 0);
        match self.state["waiting"]["reason"].as_str().or(has_failed.then_some("CrashLoopBackOff"))? {
            "ContainerCreating" | "PodInitializing" => None,
            "ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" => {
                Some(format!("cannot pull the image {}", self.image))
            }
            reason => Some(format!("has its container {} in {reason}", self.name)),
        }
    }
}

pub(crate) type RawPod = Slim<PodSpec, PodStatus>;

impl From<RawPod> for Pod {
    fn from(pod: RawPod) -> Self {
        let (containers, stays) = (&pod.status.container_statuses, pod.metadata.deletion_timestamp.is_none());
        let trouble = pod.status.unready().filter(|_| stays).find_map(ContainerStatus::trouble);
        Self {
            operand: pod.labels().get(OPERAND_LABEL).cloned().unwrap_or_default(),
            is_ready: !containers.is_empty() && containers.iter().all(|container| container.ready) && stays,
            trouble,
            node: pod.spec.node_name,
        }
    }
}

impl From<RawPod> for DriverPod {
    fn from(pod: RawPod) -> Self {
        let get = |all: &BTreeMap<String, String>, key: &str| all.get(key).cloned();
        let restarts = pod.status.unready().map(|container| container.restart_count).max().unwrap_or(0);
        Self {
            uid: pod.uid().unwrap_or_default(),
            daemonset: pod.owner_references().first().map(|owner| owner.name.clone()),
            revision: Revision {
                pod: get(pod.labels(), REVISION_LABEL),
                config: get(pod.labels(), CONFIG_LABEL),
                restarted_at: get(pod.annotations(), RESTARTED),
            },
            is_deleting: pod.metadata.deletion_timestamp.is_some(),
            restarts,
            pod: pod.into(),
        }
    }
}
