//! Sums a node up in one state and one message. Pure.

use gpuwright_api::gpu_node::CHOOSING_LABELS;
use gpuwright_api::{LAYOUT_REVISION_LABEL, LAYOUT_STATE_LABEL, MigState, Reason, no_agent_message};
use gpuwright_formats::layout::NodeSelector;
use kube::ResourceExt;
use serde::Deserialize;

use crate::{AgentState, ClusterSnapshot, NodeSnapshot};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeSummary {
    pub state: MigState,
    /// The reason of one of the agent's conditions, or a word for why its report cannot be believed.
    pub reason: String,
    /// For any state but `success`, the cause.
    pub message: String,
}

impl NodeSummary {
    fn new(state: MigState, reason: &str, message: impl Into<String>) -> Self {
        Self { state, reason: reason.to_owned(), message: message.into() }
    }
}

impl ClusterSnapshot {
    /// A fault comes before all else that the agent says.
    pub fn summary(&self, name: &str, node: &NodeSnapshot) -> NodeSummary {
        let summary = self.summary_without_faults(name, node);
        let Some(mut message) = node.faults().filter(|_| self.is_reporting(name, node)) else {
            return summary;
        };
        if summary.state != MigState::Success {
            message += &format!(". {}", summary.message);
        }
        let reason = if node.gpus().iter().any(|gpu| gpu.lost) { "GpuLost" } else { "GpuFault" };
        NodeSummary::new(MigState::Failed, reason, message)
    }

    /// Whether the node is as declared, whatever the health of its GPUs.
    pub fn summary_without_faults(&self, name: &str, node: &NodeSnapshot) -> NodeSummary {
        if node.is_down {
            return NodeSummary::new(
                MigState::Pending,
                "NodeNotReady",
                "The node is not ready, so what it says may be out of date",
            );
        }
        if let Some(summary) = self.agent_summary(name, node) {
            return summary;
        }
        let Some(condition) = &node.view.condition else {
            return NodeSummary::new(MigState::Pending, "NoReport", "No agent has reported on it");
        };
        if node.reason() != Some(Reason::NoAgent) && !self.is_current(node) {
            return NodeSummary::new(
                MigState::Pending,
                "ReportOutdated",
                "Its agent has not caught up with its labels and layout",
            );
        }
        if condition.ok && self.awaits_gpu_node(name, node) {
            return NodeSummary::new(
                MigState::Pending,
                "NoReport",
                "Its agent has not written its GpuNode yet",
            );
        }
        NodeSummary::new(
            node.reason().map_or(MigState::Failed, Reason::state),
            &condition.reason,
            &condition.message,
        )
    }

    /// An agent writes its GpuNode some moments after the Node's condition. The programs that run under NVIDIA's
    /// names write the condition and no GpuNode, so this needs a sign of the agent: its pod, or a layout.
    fn awaits_gpu_node(&self, name: &str, node: &NodeSnapshot) -> bool {
        let has_agent_pod = self.installation.agent_pods.as_ref().is_some_and(|pods| pods.contains_key(name));
        let is_absent = node.status.is_none()
            && self.gpu_nodes_error.is_none()
            && !self.unparsed_statuses.contains_key(name);
        (has_agent_pod || node.view.layout().is_some()) && is_absent
    }

    /// `None` if nothing is wrong with the agent's pod.
    pub fn agent_summary(&self, name: &str, node: &NodeSnapshot) -> Option<NodeSummary> {
        let installation = &self.installation;
        Some(match installation.agent_of(name, node) {
            AgentState::Present => return None,
            AgentState::LeftOut => NodeSummary::new(
                MigState::Pending,
                "LeftOut",
                "It has no agent, because the agents' DaemonSet does not select it",
            ),
            AgentState::Tainted(taint) => {
                let message = no_agent_message(&taint, installation.tolerations_value());
                NodeSummary::new(MigState::Failed, Reason::NoAgent.as_str(), message)
            }
            AgentState::Absent => {
                NodeSummary::new(MigState::Pending, "AgentNotRunning", "It has no agent yet")
            }
            AgentState::NotRunning(pod) => {
                let state = if pod.has_failed() { MigState::Failed } else { MigState::Pending };
                let reason = pod.not_running.as_deref().unwrap_or_default();
                NodeSummary::new(state, "AgentNotRunning", format!("The agent's pod is {reason}"))
            }
            AgentState::Outdated(pod) => NodeSummary::new(
                MigState::Pending,
                "AgentOutdated",
                format!("Its agent has yet to be replaced, and runs the image {}", pod.image),
            ),
        })
    }

    /// Whether an agent keeps the node's GpuNode up to date, as far as can be told.
    pub fn is_reporting(&self, name: &str, node: &NodeSnapshot) -> bool {
        !node.is_down
            && node.reason() != Some(Reason::NoAgent)
            && matches!(self.installation.agent_of(name, node), AgentState::Present | AgentState::Outdated(_))
    }

    /// Whether the agent's report is about the node's labels and layout as they are now.
    pub fn is_current(&self, node: &NodeSnapshot) -> bool {
        self.nodes_error.is_some()
            || (reports_on_present_labels(node)
                && state_label_matches_condition(node)
                && self.has_latest_revision(node)
                && self.has_seen_selectors(node))
    }

    fn has_latest_revision(&self, node: &NodeSnapshot) -> bool {
        let Some(layout) = node.view.layout().and_then(|name| self.layouts.get(name)) else { return true };
        let uid = layout.uid().unwrap_or_default();
        let revision = gpuwright_api::revision(&uid, layout.metadata.generation.unwrap_or(0));
        node.view.label(LAYOUT_REVISION_LABEL) == Some(&revision)
    }

    fn has_seen_selectors(&self, node: &NodeSnapshot) -> bool {
        let selecting = self.layouts_selecting(node);
        let is_followed = |name: &&str| node.view.layout() == Some(name);
        node.view.condition.as_ref().is_some_and(|condition| !condition.ok)
            || selecting.iter().all(is_followed)
    }

    /// The layouts whose `nodeSelector` chooses a node. None does if the node has its own label.
    pub fn layouts_selecting(&self, node: &NodeSnapshot) -> Vec<&str> {
        let mut names = Vec::new();
        if node.view.label(gpuwright_api::LAYOUT_LABEL).is_none() {
            for (name, layout) in &self.layouts {
                let selector =
                    NodeSelector::deserialize(&layout.data["spec"]["nodeSelector"]).unwrap_or_default();
                if selector.matches(&node.view.labels) {
                    names.push(name.as_str());
                }
            }
        }
        names
    }
}

fn reports_on_present_labels(node: &NodeSnapshot) -> bool {
    let view = &node.view;
    let Some(condition) = &view.condition else { return false };
    match &node.status {
        Some(status) => {
            status.message == condition.message
                && CHOOSING_LABELS.iter().all(|key| status.labels.get(*key) == view.labels.get(*key))
        }
        None => view
            .layout()
            .or(view.config())
            .is_none_or(|name| condition.message.contains(&format!("{name:?}"))),
    }
}

/// The agent writes the labels of a change before its condition.
fn state_label_matches_condition(node: &NodeSnapshot) -> bool {
    let Some(label) = node.view.label(LAYOUT_STATE_LABEL) else { return true };
    node.reason().is_some_and(|reason| reason.state().as_str() == label)
}
