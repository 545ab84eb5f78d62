//! The names that go with the driver's pods and their upgrades. Most are the GPU Operator's.

use serde::{Deserialize, Serialize};

/// On a Node, the name of the driver DaemonSet that serves it.
pub const DRIVER_LABEL: &str = "gpuwright.dev/driver";

/// The Node label with the step that an upgrade has reached.
pub const UPGRADE_STATE_LABEL: &str = "nvidia.com/gpu-driver-upgrade-state";

/// With `true`, a node waits in `upgrade-required`.
pub const UPGRADE_SKIP_LABEL: &str = "nvidia.com/gpu-driver-upgrade.skip";

/// With `true`, a pod stays through a drain.
pub const DRAIN_SKIP_LABEL: &str = "nvidia.com/gpu-driver-upgrade-drain.skip";

/// `true` tells NVIDIA's driver manager to leave cordons and evictions to the operator.
pub const UPGRADE_ENABLED_ANNOTATION: &str = "nvidia.com/gpu-driver-upgrade-enabled";

/// `true` asks for a node's driver pod to be replaced although it is current.
pub const UPGRADE_REQUESTED_ANNOTATION: &str = "nvidia.com/gpu-driver-upgrade-requested";

/// `true` on a node that was cordoned before its upgrade.
pub const WAS_CORDONED_ANNOTATION: &str = "nvidia.com/gpu-driver-upgrade.node-initial-state.unschedulable";

/// What the operator remembers of a node's upgrade, as JSON.
pub const UPGRADE_ANNOTATION: &str = "gpuwright.dev/upgrade";

/// The names of NVIDIA's DaemonSets, which are also their pods' `app` labels.
pub const DRIVER_APP: &str = "nvidia-driver-daemonset";
pub const TOOLKIT_APP: &str = "nvidia-container-toolkit-daemonset";
pub const DCGM_APP: &str = "nvidia-dcgm";
pub const EXPORTER_APP: &str = "nvidia-dcgm-exporter";

/// The values of [`UPGRADE_STATE_LABEL`], which are NVIDIA's, in the order of an upgrade.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum UpgradeState {
    UpgradeRequired,
    CordonRequired,
    WaitForJobsRequired,
    PodDeletionRequired,
    DrainRequired,
    PodRestartRequired,
    ValidationRequired,
    UncordonRequired,
    UpgradeFailed,
    UpgradeDone,
}

impl UpgradeState {
    pub fn parse(label: &str) -> Option<Self> {
        serde_json::from_value(label.into()).ok()
    }

    pub fn label(self) -> String {
        serde_json::json!(self).as_str().unwrap_or_default().to_owned()
    }

    /// Whether a node in this state counts against the limits of the upgrade policy.
    pub fn has_slot(self) -> bool {
        !matches!(self, Self::UpgradeRequired | Self::UpgradeDone)
    }
}
