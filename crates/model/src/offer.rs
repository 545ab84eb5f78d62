//! The resources and devices that a node gives to the kubelet.

use std::collections::{BTreeMap, BTreeSet};

use crate::{DeviceId, GpuIndex, ProfileName, ResourceName};

impl ResourceName {
    const GPU: &str = "nvidia.com/gpu";
    const MIG_PREFIX: &str = "nvidia.com/mig-";

    pub fn gpu() -> Self {
        Self::new(Self::GPU)
    }

    pub fn mig(profile: &ProfileName) -> Self {
        Self::new(format!("{}{}", Self::MIG_PREFIX, profile.dotted()))
    }

    /// Other plugins, such as those for network cards, use this domain too.
    pub fn is_nvidias(&self) -> bool {
        self.as_str().starts_with("nvidia.com/")
    }

    /// A name that a user has chosen. Such names become folders, and the admission policy allows no other domain.
    pub fn chosen(name: &str) -> Result<Self, String> {
        let is_edge = |c: char| c.is_ascii_alphanumeric();
        let is_legal = |rest: &str| {
            rest.len() <= 63
                && rest.starts_with(is_edge)
                && rest.ends_with(is_edge)
                && rest.chars().all(|c| is_edge(c) || "-_.".contains(c))
        };
        name.strip_prefix("nvidia.com/").filter(|rest| is_legal(rest)).map(|_| Self::new(name)).ok_or_else(|| {
            format!("{name:?} is not nvidia.com/ and then up to 63 letters, digits, -, _ and ., as in nvidia.com/gpu.small")
        })
    }

    /// Whether it is one of the usual names of GPUs and MIG devices.
    pub fn is_usual(&self) -> bool {
        self.as_str().trim_end_matches(".shared") == Self::GPU || self.as_str().starts_with(Self::MIG_PREFIX)
    }

    /// Whether a device of this resource is one that gpuwright could offer to containers.
    pub fn is_ours_with(&self, device: &DeviceId) -> bool {
        self.is_usual()
            || (self.is_nvidias() && ["GPU-", "MIG-"].iter().any(|kind| device.as_str().starts_with(kind)))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    /// The devices that exist now.
    pub resources: BTreeMap<ResourceName, Vec<OfferedDevice>>,
    /// Every device that the machine has, whatever name it goes by, if any.
    pub hardware: BTreeSet<DeviceId>,
    /// Why the strategy cannot name the planned devices, which are then all outgoing.
    pub mismatch: Option<StrategyMismatch>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OfferedDevice {
    pub id: DeviceId,
    pub gpu: GpuIndex,
    /// Where on its GPU it starts; 0 for a whole GPU.
    pub start: u32,
    pub numa_node: Option<u32>,
    pub is_mig: bool,
    /// The plan destroys it or takes its name away, or it is to serve no new pod for now.
    pub outgoing: bool,
    pub faulty: bool,
}

impl OfferedDevice {
    pub fn whole(id: DeviceId, gpu: GpuIndex) -> Self {
        Self { id, gpu, start: 0, numa_node: None, is_mig: false, outgoing: false, faulty: false }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StrategyMismatch {
    #[error(
        "the MIG strategy \"single\" needs one kind of device on every GPU, but this node has {kinds}; \
         use the strategy \"mixed\" or a uniform layout"
    )]
    NotUniform { kinds: String },
    #[error(
        "the MIG strategy \"none\" offers only whole GPUs, and CUDA cannot use GPU {} whole with MIG on; \
         use the strategy \"mixed\" or \"single\", or the MIG config all-disabled",
        crate::join(.gpus)
    )]
    MigWithoutStrategy { gpus: Vec<GpuIndex> },
}

impl StrategyMismatch {
    /// `None` if there are no such GPUs.
    pub fn without_strategy(gpus: Vec<GpuIndex>) -> Option<Self> {
        (!gpus.is_empty()).then_some(Self::MigWithoutStrategy { gpus })
    }
}
