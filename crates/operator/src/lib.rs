//! The cluster controller. What it wants is a pure function of the policy and of what it has watched: see
//! [`design`] for the operands, `labels.rs` for a node, `drivers.rs` and `upgrade/` for its driver, and `status.rs`.
//! `controller.rs` does the writing.

mod apply;
mod classes;
mod cleanup;
mod controller;
mod drivers;
mod kinds;
mod labeller;
mod labels;
mod landscape;
mod leader;
mod node;
mod operands;
mod platform;
mod pod;
mod policy;
mod pulse;
mod review;
mod rollout;
mod spec;
mod status;
mod upgrade;
mod upgrader;
mod usher;
mod world;

pub use cleanup::{Cleanup, cleanup};
pub use controller::Operator;
pub use landscape::Landscape;
pub use node::Node;
pub use operands::{AGENT_VARIABLES, Design, Surroundings, design};
pub use platform::{Platform, Runtime};
pub use pulse::Pulse;
pub use review::{CHART_FILES, Remark, Weight, is_values, review_policy, review_values};
use serde::Deserialize;

/// What the chart tells the operator.
#[derive(Clone, Debug, Default)]
pub struct Settings {
    /// Where the operands go.
    pub namespace: String,
    /// Tells this operator from others in the election. Without one it is random.
    pub identity: Option<String>,
    pub image: String,
    /// By variables such as `DRIVER_IMAGE`, for the sections of a policy that name none.
    pub fallback_images: std::collections::BTreeMap<String, String>,
    pub agent: AgentPod,
    /// With this, an edit to the agents' ConfigMaps goes through the nodes in turns.
    pub max_unavailable: Option<gpuwright_model::Budget>,
}

/// The parts of the agent's pod for which a ClusterPolicy has no field.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct AgentPod {
    pub image_pull_policy: Option<String>,
    pub image_pull_secrets: Vec<serde_json::Value>,
    pub env: Vec<serde_json::Value>,
    pub resources: Option<serde_json::Value>,
    /// Nodes with this label get an agent too, which simulates their GPUs.
    pub pool_label: Option<String>,
    pub node_selector: std::collections::BTreeMap<String, String>,
}

impl AgentPod {
    fn pool_label(&self) -> &str {
        self.pool_label.as_deref().unwrap_or("run.ai/simulated-gpu-node-pool")
    }

    fn simulates_every_node(&self) -> bool {
        self.env.iter().any(|entry| entry["name"] == "GPUWRIGHT_SIM" && entry["value"] != "")
    }
}
