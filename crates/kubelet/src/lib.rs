//! The kubelet's device plugin, pod resources and DRA APIs. This crate speaks them and decides nothing.

mod admissions;
mod checkpoint;
mod dra;
mod plugin;
mod sockets;

/// The generated types, for test doubles of the kubelet.
pub mod wire {
    pub mod plugin {
        tonic::include_proto!("v1beta1");
    }
    pub mod registration {
        tonic::include_proto!("pluginregistration");
    }
    pub mod dra {
        tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
    }
    pub mod pods {
        tonic::include_proto!("v1");
    }
}

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use async_trait::async_trait;
use gpuwright_model::{AllocationResult, ClaimName, ContainerEdits, DeviceId, PodName, ResourceName};
use tokio::sync::watch;

pub use sockets::KubeletSockets;

/// The node's kubelet. Every method has a deadline, except `serve` and `serve_claims`.
#[async_trait]
pub trait Kubelet: Send + Sync {
    /// Registers once, on a new socket, and serves until that registration cannot work any more.
    /// Dropping the future ends the registration and closes its streams.
    async fn serve(&self, endpoint: Endpoint) -> KubeletError;

    /// Serves as a DRA driver until that cannot work any more, or the future is dropped.
    async fn serve_claims(&self, preparer: Arc<dyn Preparer>) -> KubeletError;

    /// The devices that the kubelet takes to be Healthy. It shows a new list within milliseconds.
    async fn allocatable(&self) -> Result<BTreeMap<ResourceName, BTreeSet<DeviceId>>, KubeletError>;

    /// Whether `allocatable` is read from the checkpoint, which can be out of date for any length of time.
    fn has_only_checkpoint(&self) -> bool {
        false
    }

    /// The devices of pods that have not ended. It omits init containers, and is empty just after a restart.
    async fn in_use(&self) -> Result<Vec<Allocation<PodName>>, KubeletError>;

    /// The allocations on disk, by pod UID. They are complete, but ended pods linger until the next write.
    async fn checkpoint(&self) -> Result<Vec<Allocation<String>>, KubeletError>;

    /// The resources that the kubelet writes into the Node's status.
    ///
    /// Each stays for five minutes after its plugin has gone.
    fn remembered(&self) -> Result<BTreeSet<ResourceName>, KubeletError> {
        Ok(BTreeSet::new())
    }

    /// The socket names of NVIDIA's and KubeVirt's device plugins that are running.
    fn other_plugins(&self) -> Vec<String> {
        Vec::new()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct KubeletError(pub String);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allocation<Pod> {
    pub pod: Pod,
    /// The container's name, or empty if it is not known.
    pub container: String,
    pub resource: ResourceName,
    pub device: DeviceId,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ListedDevice {
    pub id: DeviceId,
    pub healthy: bool,
    pub numa_node: Option<u32>,
}

/// Answers the kubelet's questions about devices. Pod admission waits for it, so it must never block.
pub trait Allocator: Send + Sync {
    fn prefer(
        &self,
        resource: &ResourceName,
        available: &[DeviceId],
        required: &[DeviceId],
        size: usize,
    ) -> Vec<DeviceId>;

    /// An error fails the pod for good.
    fn allocate(&self, resource: &ResourceName, devices: &[DeviceId]) -> Result<ContainerEdits, String>;
}

/// Answers the kubelet's calls about claims. The kubelet may repeat a call, and shows errors in the pod's events.
#[async_trait]
pub trait Preparer: Send + Sync {
    fn note_registration(&self, outcome: Result<(), KubeletError>);

    /// Each of the claim's devices, with its CDI name.
    async fn prepare(&self, uid: &str, name: &ClaimName) -> Result<Vec<(AllocationResult, String)>, String>;

    async fn unprepare(&self, uid: &str) -> Result<(), String>;
}

/// One registration of one resource.
#[derive(Clone)]
pub struct Endpoint {
    pub resource: ResourceName,
    pub allocator: Arc<dyn Allocator>,
    /// The device list. Each change is sent on every open `ListAndWatch` stream.
    pub devices: watch::Receiver<Vec<ListedDevice>>,
    /// How many `ListAndWatch` streams are open.
    pub streams: watch::Sender<usize>,
}

impl Endpoint {
    /// Counts a stream as open for as long as the result lives.
    pub fn open_stream(&self) -> OpenStream {
        self.streams.send_modify(|open| *open += 1);
        OpenStream(self.streams.clone())
    }
}

pub struct OpenStream(watch::Sender<usize>);

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.0.send_modify(|open| *open -= 1);
    }
}
