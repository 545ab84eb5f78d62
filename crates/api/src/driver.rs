//! The names that go with the driver's pods and their upgrades. Most are the GPU Operator's.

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
