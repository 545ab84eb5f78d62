//! The seam between gpuwright and the hardware, and the executor that carries plans across it.
//!
//! [`Gpus`] is implemented here for NVIDIA's driver ([`NvmlProcess`]) and in `gpuwright-sim` for the simulator.

mod chroot;
mod clients;
pub mod conformance;
mod cri;
mod device_nodes;
mod driver_check;
mod driver_command;
mod driver_nodes;
mod error;
mod executor;
mod files;
mod gate;
mod host;
mod installation;
mod lock;
mod management;
mod mps;
mod mps_control;
mod namespace;
mod nvml;
mod pci;
mod resolve;
mod roots;
mod runtime;
mod store;
mod systemd;
mod validations;
mod worker;

use async_trait::async_trait;
use gpuwright_model::{
    ComputeId, ComputeSlot, Gpu, GpuIndex, GpuUuid, InstanceId, Inventory, MigMode, Placement, ProfileId, Xid,
};
use serde::{Deserialize, Serialize};

pub use chroot::in_root;
pub use driver_check::DriverProblem;
pub use driver_nodes::DeviceNodeError;
pub use error::{Code, DriverError, memory_fault, within};
pub use executor::{Aftermath, Bystanders, Failure, Job, Obstacle, Reset, carry_out};
pub use files::MACHINE_LINK;
pub use gate::DriverGate;
pub use host::{HostError, HostPower, Power, Services};
pub use installation::{HostInstallation, Installation};
pub use lock::{Lock, LockFile};
pub use mps::{MPS_CONTROL, MPS_SERVER, MpsFolder};
pub use mps_control::{MpsControl, MpsError};
pub use pci::{Pci, Sysfs};
pub use resolve::{ResolveError, resolve_in_root};
pub use roots::{Roots, below};
pub use runtime::runtime_setup;
pub use store::replace_file;
pub use systemd::Systemd;
pub use validations::{Checks, Validator, driver_environment};
pub use worker::{NvmlProcess, WORKER_ARGUMENT, serve_worker};

/// A machine's GPUs. Every method ends by a deadline.
///
/// After an error from [`perform`](Self::perform) the call may or may not have taken effect: look again.
#[async_trait]
pub trait Gpus: Send + Sync {
    /// Fails only if the driver as a whole does. A single bad GPU is listed as unreadable.
    async fn inventory(&self) -> Result<Inventory, DriverError>;

    /// Fails if the driver cannot be opened.
    async fn open(&self) -> Result<(), DriverError> {
        self.inventory().await.map(drop)
    }

    async fn gpu(&self, uuid: &GpuUuid) -> Result<Gpu, DriverError>;

    async fn perform(&self, gpu: &GpuUuid, call: Call) -> Result<Reply, DriverError>;

    /// Whatever has the GPU open, as far as can be found out. Monitors run no work on it and still block a reset.
    async fn clients(&self, gpu: &Gpu) -> Vec<String>;

    /// The Xid errors since the last call. Listening begins with the first inventory.
    async fn xids(&self) -> Vec<Xid>;

    /// Closes our handles on these GPUs, so that someone can reset them, and leaves them out of the inventory.
    async fn leave_alone(&self, gpus: &[GpuIndex]);

    /// Turns persistence off on these GPUs, and then closes the driver until the next call.
    async fn let_go(&self, gpus: &[GpuUuid]);

    /// The right to change GPUs, or `None` while another process has it.
    fn try_lock(&self) -> Result<Option<Lock>, DriverError>;

    /// Whether a driver container has asked for the driver back, or has not yet given one. Calls then fail.
    fn is_recalled(&self) -> bool {
        false
    }

    /// Says whether anything of the caller's still stands in the way of replacing a recalled driver.
    fn stand_clear(&self, _is_clear: bool) {}
}

/// Something that changes a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Call {
    SetMode(MigMode),
    CreateInstance {
        profile: ProfileId,
        placement: Placement,
    },
    CreateCompute {
        instance: InstanceId,
        slot: ComputeSlot,
    },
    DestroyCompute {
        instance: InstanceId,
        compute: ComputeId,
    },
    DestroyInstance {
        instance: InstanceId,
    },
    /// Makes the `/dev/nvidia-caps` nodes that containers need for the GPU's instances. The driver does not.
    MakeDeviceNodes,
    /// Resets this GPU alone, after closing our own handles, which would block that.
    Reset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Done,
    Created(InstanceId),
    /// The mode was recorded as pending, and this kept it from taking effect.
    NotActivated(Code),
}

impl std::fmt::Display for Call {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::SetMode(mode) => write!(f, "turning MIG {mode}"),
            Self::CreateInstance { profile, placement } => {
                write!(f, "creating a GPU instance of profile ID {profile} at {placement}")
            }
            Self::CreateCompute { instance, slot } => {
                write!(f, "creating a {}-slice compute instance in GPU instance {instance}", slot.slices)
            }
            Self::DestroyCompute { instance, compute } => {
                write!(f, "destroying compute instance {compute} of GPU instance {instance}")
            }
            Self::DestroyInstance { instance } => write!(f, "destroying GPU instance {instance}"),
            Self::MakeDeviceNodes => f.write_str("making the device nodes"),
            Self::Reset => f.write_str("resetting the GPU"),
        }
    }
}
