//! One node, as its Node and its GpuNode describe it.

use gpuwright_agent::{Condition, NodeView, node_view};
use gpuwright_api::gpu_node::{GpuStatus, NodeStatus};
use gpuwright_api::{
    FLEET_LABEL, GPU_FACT, KWOK_ANNOTATION, NFD_PREFIX, OUR_PREFIX, PRESENT_LABEL, Reason,
    UPGRADE_SKIP_LABEL, UPGRADE_STATE_LABEL, UpgradeState,
};
use gpuwright_model::join;
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::ResourceExt;

use crate::printable;

#[derive(Default)]
pub struct NodeSnapshot {
    pub view: NodeView,
    pub taints: Vec<Taint>,
    /// The kubelet says that the node is not ready, or has stopped answering.
    pub is_down: bool,
    /// False for a simulated node that has no kubelet, and for one whose Node could not be read.
    pub needs_agent_pod: bool,
    /// The status of the node's GpuNode.
    pub status: Option<NodeStatus>,
}

impl NodeSnapshot {
    pub(crate) fn new(node: Node) -> Self {
        let mut view = node_view(&node);
        for condition in view.condition.iter_mut().chain(&mut view.health) {
            condition.reason = printable(&condition.reason);
            condition.message = printable(&condition.message);
        }
        view.runtime = printable(&view.runtime);
        view.cordon = view.cordon.iter().map(|name| printable(name)).collect();
        let conditions =
            node.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default();
        Self {
            is_down: conditions
                .iter()
                .any(|condition| condition.type_ == "Ready" && condition.status != "True"),
            needs_agent_pod: view.label(FLEET_LABEL).is_none()
                && !node.annotations().contains_key(KWOK_ANNOTATION),
            view,
            taints: node.spec.and_then(|spec| spec.taints).unwrap_or_default(),
            status: None,
        }
    }

    /// For a reader who may not list Nodes.
    pub(crate) fn from_gpu_node(status: NodeStatus) -> Self {
        let condition = Condition {
            ok: status.state == "success",
            reason: status.reason.clone(),
            message: status.message.clone(),
        };
        let view =
            NodeView { labels: status.labels.clone(), condition: Some(condition), ..NodeView::default() };
        Self { view, status: Some(status), ..Self::default() }
    }

    /// Whether the node has a GPU, is declared to have one, or has an agent with something to report.
    pub(crate) fn is_gpu_node(&self) -> bool {
        let by_operator = self.view.label(PRESENT_LABEL);
        let by_nfd = self.view.label(&format!("{NFD_PREFIX}{GPU_FACT}"));
        let by_agent = self.view.label(&format!("{OUR_PREFIX}{GPU_FACT}"));
        let has_gpu = [by_operator, by_nfd, by_agent].contains(&Some("true"));
        let has_report =
            self.view.condition.as_ref().is_some_and(|condition| !condition.ok || by_agent != Some("false"));
        let is_declared = self.view.layout().is_some() || self.view.config().is_some();
        has_gpu || has_report || is_declared
    }

    /// The reason of the agent's condition, if this version knows it.
    pub fn reason(&self) -> Option<Reason> {
        Reason::named(&self.view.condition.as_ref()?.reason)
    }

    /// The step of the node's driver upgrade. `None` if none is due, or the skip label keeps it from starting.
    pub fn unfinished_driver_upgrade(&self) -> Option<UpgradeState> {
        match UpgradeState::parse(self.view.label(UPGRADE_STATE_LABEL)?)? {
            UpgradeState::UpgradeDone => None,
            UpgradeState::UpgradeRequired if self.view.label(UPGRADE_SKIP_LABEL) == Some("true") => None,
            step => Some(step),
        }
    }

    pub fn gpus(&self) -> &[GpuStatus] {
        self.status.as_ref().map_or(&[], |status| &status.gpus)
    }

    /// What is wrong with the node's GPUs. `None` if none has a fault.
    pub fn faults(&self) -> Option<String> {
        let describe = |gpu: &GpuStatus| {
            let repair = gpu.repair.as_ref().map(|repair| format!(". It {}", repair.message));
            format!("GPU {}: {}{}", gpu.index, gpu.faults.join("; "), repair.unwrap_or_default())
        };
        let sentences: Vec<_> =
            self.gpus().iter().filter(|gpu| !gpu.faults.is_empty()).map(describe).collect();
        if !sentences.is_empty() {
            return Some(sentences.join(". "));
        }
        let health = self.view.health.as_ref()?;
        (!health.ok && health.reason != Reason::NoAgent.as_str()).then(|| health.message.clone())
    }

    /// Such as `GPU 1 is cordoned`. `None` if none is.
    pub fn cordons(&self) -> Option<String> {
        let indices: Vec<_> = self.gpus().iter().filter(|gpu| gpu.cordoned).map(|gpu| gpu.index).collect();
        match indices[..] {
            [] => None,
            [index] => Some(format!("GPU {index} is cordoned")),
            _ => Some(format!("GPUs {} are cordoned", join(indices))),
        }
    }
}
