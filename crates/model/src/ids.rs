//! Identifiers. The driver uses plain integers and strings for all of these; here they cannot be mixed up.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

macro_rules! number {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(pub u32);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

macro_rules! text {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
        pub struct $name(String);

        impl $name {
            pub fn new(text: impl Into<String>) -> Self {
                Self(text.into())
            }

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number! {
    /// A GPU's position in PCI address order: the number that config files and people use.
    GpuIndex
}
number! {
    /// The N of `/dev/nvidiaN`. It need not equal the index, and a reset can change it.
    Minor
}
number! {
    /// An `NVML_GPU_INSTANCE_PROFILE_*` constant, by which a profile is looked up.
    ProfileIndex
}
number! {
    /// The driver's ID for a GPU instance profile, by which an instance is created.
    ProfileId
}
number! {
    /// An `NVML_COMPUTE_INSTANCE_PROFILE_*` constant.
    ComputeProfileIndex
}
number! {
    /// Names a GPU instance within its GPU.
    InstanceId
}
number! {
    /// Names a compute instance within its GPU instance.
    ComputeId
}
text! {
    /// A physical GPU's UUID.
    GpuUuid
}
text! {
    /// What the kubelet hands to a pod: the UUID of a GPU or of a MIG device, or for a VM a PCI address or a number.
    ///
    /// A MIG device that is made again in the same place may get its earlier UUID, even with another profile, or a new one.
    DeviceId
}
text! {
    /// An extended resource, such as `nvidia.com/mig-1g.5gb`.
    ResourceName
}
text! {
    /// A PCI address as sysfs spells it, such as `0000:1b:00.0`.
    PciAddress
}

impl GpuUuid {
    /// The ID under which the whole GPU is offered.
    pub fn device(&self) -> DeviceId {
        DeviceId::new(self.as_str())
    }
}

impl DeviceId {
    /// The device behind the ID of a shared replica, which NVIDIA's plugin writes `<UUID>::<n>`.
    pub fn physical(&self) -> Self {
        Self::new(self.uuid())
    }

    pub fn uuid(&self) -> &str {
        match self.0.split_once(':') {
            Some((uuid, rest)) if rest.starts_with(':') => uuid,
            _ => &self.0,
        }
    }

    pub fn is_replica(&self) -> bool {
        self.uuid().len() < self.0.len()
    }

    pub fn replica(&self, number: u32) -> Self {
        Self(format!("{self}::{number}"))
    }
}

impl ComputeProfileIndex {
    /// The compute slices of each constant, in order.
    const SLICES: [u32; 9] = [1, 2, 3, 4, 7, 8, 6, 1, 7];

    pub fn of_slices(slices: u32) -> Option<Self> {
        (0..).zip(Self::SLICES).find(|(_, own)| *own == slices).map(|(index, _)| Self(index))
    }

    pub fn slices(self) -> Option<u32> {
        Self::SLICES.get(self.0 as usize).copied()
    }
}

/// A PCI device and vendor, written `0xDDDDVVVV`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct PciId(pub u32);

impl PciId {
    pub fn device(self) -> u32 {
        self.0 >> 16
    }

    pub fn vendor(self) -> u32 {
        self.0 & 0xffff
    }
}

impl fmt::Display for PciId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "0x{:08X}", self.0)
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a PCI ID such as \"0x20B010DE\"")]
pub struct InvalidPciId(String);

impl FromStr for PciId {
    type Err = InvalidPciId;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.strip_prefix("0x").or_else(|| text.strip_prefix("0X")) {
            Some(hex) => u32::from_str_radix(hex, 16),
            None => text.parse(),
        }
        .map(Self)
        .map_err(|_| InvalidPciId(text.to_owned()))
    }
}

impl TryFrom<String> for PciId {
    type Error = InvalidPciId;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<PciId> for String {
    fn from(id: PciId) -> Self {
        id.to_string()
    }
}
