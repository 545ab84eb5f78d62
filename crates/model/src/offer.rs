//! The resources and devices that a node gives to the kubelet.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crate::{DeviceId, GpuIndex, ProfileName, ResourceName};

/// How MIG devices are named as resources. The values are those of NVIDIA's device plugin.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum MigStrategy {
    /// Every GPU is one `nvidia.com/gpu`, whatever its mode.
    None,
    /// All MIG devices are alike, and each is one `nvidia.com/gpu`.
    Single,
    /// Each MIG device is one `nvidia.com/mig-<profile>`.
    #[default]
    Mixed,
}

impl FromStr for MigStrategy {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "none" => Ok(Self::None),
            "single" => Ok(Self::Single),
            "mixed" => Ok(Self::Mixed),
            _ => Err(format!("{text:?} is not a MIG strategy; use none, single or mixed")),
        }
    }
}

impl fmt::Display for MigStrategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "none",
            Self::Single => "single",
            Self::Mixed => "mixed",
        })
    }
}

impl ResourceName {
    const GPU: &str = "nvidia.com/gpu";
    const MIG_PREFIX: &str = "nvidia.com/mig-";

    pub fn gpu() -> Self {
        Self::new(Self::GPU)
    }

    pub fn mig(profile: &ProfileName) -> Self {
        Self::new(format!("{}{}", Self::MIG_PREFIX, profile.dotted()))
    }

    /// The name, if it is one that gpuwright could offer.
    pub fn if_ours(name: &str) -> Option<Self> {
        (name == Self::GPU || name.starts_with(Self::MIG_PREFIX)).then(|| Self::new(name))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    /// The devices that exist now.
    pub resources: BTreeMap<ResourceName, Vec<OfferedDevice>>,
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
    /// The plan destroys it or takes its name away.
    pub outgoing: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the MIG strategy \"single\" needs one kind of device on every GPU, but this node has {kinds}; \
     use the strategy \"mixed\" or a uniform layout"
)]
pub struct StrategyMismatch {
    pub kinds: String,
}
