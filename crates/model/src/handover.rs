//! What a container needs in order to use a device.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::{DeviceId, GpuIndex, GpuUuid, ResourceName};

/// On a simulated node, a container has one such variable for each resource that it asked for, with its devices.
pub const VISIBLE_PREFIX: &str = "GPUWRIGHT_SIM_DEVICES_";

/// The answer to the kubelet's `Allocate`.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ContainerEdits {
    pub env: BTreeMap<String, String>,
    pub mounts: Vec<HostFile>,
    /// Those of `mounts` that a container must not write to.
    pub read_only: Vec<PathBuf>,
    pub devices: Vec<HostFile>,
    pub annotations: BTreeMap<String, String>,
    pub cdi_devices: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct HostFile {
    /// In the container.
    pub path: PathBuf,
    pub on_host: PathBuf,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceNode {
    pub file: HostFile,
    /// Major, minor and file mode, if the node could be looked at.
    pub details: Option<(u32, u32, u32)>,
    /// The group that a user needs to open it, if it is not open to all.
    pub group: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Library {
    pub file: HostFile,
    /// The file name by which programs ask for it.
    pub soname: Option<String>,
}

/// The driver's files, as far as this machine has them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DriverFiles {
    pub control_nodes: Vec<DeviceNode>,
    /// For each GPU and MIG device.
    pub nodes: BTreeMap<DeviceId, Vec<DeviceNode>>,
    /// The DRM nodes that graphics needs besides.
    pub display_nodes: BTreeMap<DeviceId, Vec<DeviceNode>>,
    pub libraries: Vec<Library>,
    /// Programs, firmware and settings, which are mounted read-only.
    pub others: Vec<HostFile>,
    pub sockets: Vec<HostFile>,
    /// By CDI class: `gdrcopy`, `gds`, `mofed` and `imex-channel`, each only if it has nodes.
    pub extras: BTreeMap<&'static str, (Vec<DeviceNode>, Vec<HostFile>)>,
    /// NVIDIA's CDI hook program on the host, if there is one.
    pub hook: Option<PathBuf>,
}

/// The MPS control daemons that should run, or that do, by the resource that each serves.
pub type MpsDaemons = BTreeMap<ResourceName, MpsDaemon>;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MpsDaemon {
    pub thread_percentage: u32,
    pub gpus: BTreeMap<GpuUuid, MpsGpu>,
    /// The only GPUs that it may see, which are fixed at its start. `None` is all.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub visible: Option<Vec<GpuUuid>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MpsGpu {
    /// As its daemon counts.
    pub index: GpuIndex,
    /// `None` where the GPU reports no memory size.
    pub memory_limit_mib: Option<u64>,
}
