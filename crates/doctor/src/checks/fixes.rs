//! What to do about each reason that an agent gives.

use gpuwright_api::Reason;

use crate::finding::Topic;

pub const DRIVER_FIX: &str = "install NVIDIA's driver and load its module, or set driver.enabled=true in the chart's \
     values; if it is in an unusual place, set hostPaths.driverInstallDir or --driver-root";
pub const KUBELET_FIX: &str = "check that the kubelet runs. If it has its own --root-dir, set hostPaths.kubeletRootDir in \
     the chart's values, or --pod-resources-dir and --device-plugin-dir";
pub const OTHER_PLUGIN_FIX: &str = "remove the other device plugin from this node, and then delete the agent's pod so that it \
     registers again";
pub const CDI_FIX: &str = "set enable_cdi = true for containerd and restart it, or set toolkit.enabled=true";
pub const UPGRADE_FIX: &str = "use a gpuwright as new as the agent";
pub const HEALTH_FIX: &str = "take the step named above; docs/reference/health.md lists each fault";

/// `None` for a reason that needs no fix. The words NODE and INDEX are replaced by the node's name and the GPU's index.
pub fn fix_for(reason: Reason) -> Option<(Topic, &'static str)> {
    Some(match reason {
        Reason::Configured | Reason::Changing | Reason::Rebooting => return None,
        Reason::EditNotApplied => (Topic::Config, "remove the label and set it again"),
        Reason::WaitingForTurn => (
            Topic::Config,
            "\"kubectl get gpulayouts\" shows the rollout. To go ahead now, run \
             \"kubectl label node NODE --overwrite gpuwright.dev/rollout=changing\"",
        ),
        Reason::SwitchedOff => {
            (Topic::Labels, "set that deploy label to true, and enable the component in the policy")
        }
        Reason::WaitingForRival => (
            Topic::ConflictingComponents,
            "remove NVIDIA's component from this node; docs/guides/moving-from-nvidia.md has the steps for moving over",
        ),
        Reason::Cordoned => (Topic::Gpu, "run \"gpuwright uncordon NODE INDEX\""),
        Reason::InvalidCordon => {
            (Topic::Gpu, "run \"gpuwright uncordon NODE --all\", and cordon with \"gpuwright cordon\"")
        }
        Reason::LayoutConflict => {
            (Topic::Config, "\"kubectl get gpulayouts -o yaml\" shows the selectors; leave one that matches")
        }
        Reason::NoAgent => (Topic::Agent, "take the step named above"),
        Reason::WaitingForFabric => (Topic::Driver, "start NVIDIA's fabric manager, and read its log"),
        Reason::WaitingForMps => (
            Topic::Agent,
            "see that the pod gpuwright-mps runs on this node; a GPU joins a daemon only while \
             that has no pods",
        ),
        Reason::WaitingToReboot | Reason::WaitingForHolder => (
            Topic::Gpu,
            "wait for the holders to end, or evict all pods of that GPU with \
             \"gpuwright drain NODE INDEX && gpuwright uncordon NODE INDEX\"",
        ),
        Reason::WaitingForDra => {
            (Topic::Agent, "if this lasts, see that the agent's role covers resourceslices, and read its log")
        }
        Reason::DraUnavailable => (
            Topic::Config,
            "turn on the Kubernetes feature named above, or take dra and migOnDemand out of the layout",
        ),
        Reason::StateNotSaved => {
            (Topic::Agent, "make room in the state folder on the node, and make it writable")
        }
        Reason::StateUnreadable => {
            (Topic::Agent, "fix or remove the state file that is named; the agent then goes on")
        }
        Reason::StatusNotWritten => (
            Topic::Agent,
            "see that the agent's role covers nodes/status, and that no admission policy refuses it",
        ),
        Reason::WaitingForKubelet => (Topic::Kubelet, KUBELET_FIX),
        Reason::WaitingForToolkit => (
            Topic::Runtime,
            "read the log of the toolkit's pod on this node, or set toolkit.enabled=false if the \
             host has its own",
        ),
        Reason::WaitingForDriver => (Topic::Driver, "read the log of the driver's pod on this node"),
        Reason::InvalidPluginConfig => (
            Topic::Config,
            "set the label nvidia.com/device-plugin.config to a key that exists, or fix that key; \
             \"gpuwright check\" tests it",
        ),
        Reason::DriverFilesMissing => (
            Topic::Driver,
            "install or make the file that is named, and see that the agent is privileged and has \
             its host mounts",
        ),
        Reason::RuntimeNotConfigured => (Topic::Runtime, CDI_FIX),
        Reason::ClientsFailed => {
            (Topic::Agent, "stop that service or pod by hand, or take it out of the clients file")
        }
        Reason::StrategyMismatch => {
            (Topic::Config, "set mig.strategy=mixed, or select a MIG config that the strategy can name")
        }
        Reason::GpuBusy => (Topic::Gpu, "stop what has the GPU open, or list it in the clients file"),
        Reason::RebootRequired => (Topic::Gpu, "reboot the node, or set agent.reboot=true"),
        Reason::RebindFailed | Reason::PassthroughRefused => {
            (Topic::Gpu, "read the kernel's log, and the requirements in docs/reference/layouts.md")
        }
        Reason::DriverError => {
            (Topic::Driver, "read the kernel's log for Xids, and run \"gpuwright selftest\" on the node")
        }
        Reason::LayoutRefused => {
            (Topic::Config, "choose a layout that fits; \"gpuwright plan --node\" tries one")
        }
        Reason::MigUnsupported => (
            Topic::Gpu,
            "select a config that leaves this GPU whole, or enable MIG support as described above",
        ),
        Reason::InvalidConfig => (
            Topic::Config,
            "set the label nvidia.com/mig.config to a config that exists, or fix that config; \
             \"gpuwright check\" tests it",
        ),
        Reason::InvalidLayout => (
            Topic::Config,
            "create or fix the GpuLayout, or correct the label gpuwright.dev/layout; \"gpuwright \
             plan --node\" tries it",
        ),
        Reason::NoDriver => (Topic::Driver, DRIVER_FIX),
        Reason::InvalidPool => (
            Topic::Config,
            "correct the pool's label, the chart's topology, or the annotation gpuwright.dev/fault",
        ),
        Reason::WorkloadUnsupported | Reason::InvalidWorkload => {
            (Topic::Labels, "set nvidia.com/gpu.workload.config to container or vm-passthrough")
        }
    })
}
