//! The real kubelet, reached through its Unix sockets.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::error::Error;
use std::hash::{BuildHasher, RandomState};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Once};
use std::time::Duration;

use async_trait::async_trait;
use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use gpuwright_model::{DeviceId, PodName, ResourceName};
use tokio::net::UnixListener;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::transport::{Channel, Server};
use tonic::{Response, Status};

use crate::admissions::Admissions;
use crate::plugin::{OPTIONS, Plugin};
use crate::wire::plugin::device_plugin_server::DevicePluginServer;
use crate::wire::plugin::{RegisterRequest, registration_client::RegistrationClient};
use crate::wire::pods::{Empty, pod_resources_lister_client::PodResourcesListerClient};
use crate::{Allocation, Endpoint, Kubelet, KubeletError, Preparer, checkpoint};

const SOCKET_PREFIX: &str = "gpuwright-";
const CALL_DEADLINE: Duration = Duration::from_secs(2);
/// The pod resources socket takes a hundred calls a second.
const RATE_LIMIT_PAUSE: Duration = Duration::from_millis(15);

type Lister = PodResourcesListerClient<Channel>;

pub struct KubeletSockets {
    device_plugins: PathBuf,
    kubelet: PathBuf,
    pod_resources: Option<PathBuf>,
    registry: PathBuf,
    stale_socket_cleanup: Once,
    admissions: Arc<Admissions>,
}

impl KubeletSockets {
    /// Takes the two folders separately, since a kubelet's `--root-dir` moves only `pod_resources`. Without
    /// `pod_resources`, allocations are read from the checkpoint alone.
    pub fn new(device_plugins: &Path, pod_resources: Option<&Path>) -> Self {
        let registry = pod_resources.unwrap_or(device_plugins).with_file_name("plugins_registry");
        let kubelet = device_plugins.join("kubelet.sock");
        let pod_resources = pod_resources.map(|folder| folder.join("kubelet.sock"));
        Self {
            device_plugins: device_plugins.to_owned(),
            kubelet,
            pod_resources,
            registry,
            stale_socket_cleanup: Once::new(),
            admissions: Arc::new(Admissions::new()),
        }
    }

    /// Uses a plugin registry that is not beside the pod resources folder.
    pub fn with_registry(self, registry: Option<PathBuf>) -> Self {
        Self { registry: registry.unwrap_or(self.registry), ..self }
    }

    /// Registers through a socket other than the usual one.
    pub fn registering_at(self, kubelet: PathBuf) -> Self {
        Self { kubelet, ..self }
    }

    fn read_checkpoint<T: Default>(
        &self,
        parse: fn(&[u8]) -> serde_json::Result<T>,
    ) -> Result<T, KubeletError> {
        let path = self.device_plugins.join(checkpoint::FILE);
        let unreadable = |error: &dyn Error| KubeletError(format!("cannot read {}: {error}", path.display()));
        match std::fs::read(&path) {
            Ok(bytes) => parse(&bytes).map_err(|error| unreadable(&error)),
            // A kubelet that has never had a plugin has written none. Its socket shows that the folder is the right one.
            Err(error) if error.kind() == ErrorKind::NotFound => identity(&self.kubelet)
                .map(|_| T::default())
                .map_err(|error| unreachable(&self.kubelet, &error)),
            Err(error) => Err(unreadable(&error)),
        }
    }

    fn plugin(&self, endpoint: Endpoint, ended: Shared<BoxFuture<'static, ()>>) -> Plugin {
        Plugin { endpoint, admissions: self.admissions.clone(), ended }
    }

    async fn register_and_serve(&self, endpoint: Endpoint) -> Result<Infallible, KubeletError> {
        let kubelet = self.kubelet.clone();
        let kubelet_identity = identity(&kubelet).map_err(|error| unreachable(&kubelet, &error))?;
        // A new name each time: newer kubelets refuse a path that they still have a connection to.
        let name =
            format!("{SOCKET_PREFIX}{:08x}.sock", RandomState::new().hash_one(&endpoint.resource) >> 32);
        let socket = Socket(self.device_plugins.join(&name));
        let listener = UnixListener::bind(&socket.0)
            .map_err(|error| KubeletError(format!("cannot listen on {}: {error}", socket.0.display())))?;

        let (_while_registered, ended) = oneshot::channel::<()>();
        let ended = ended.map(drop).boxed().shared();
        let service = DevicePluginServer::new(self.plugin(endpoint.clone(), ended.clone()));
        tokio::spawn(Server::builder().serve_with_incoming_shutdown(
            service,
            UnixListenerStream::new(listener),
            ended,
        ));

        let register = async {
            let resource_name = endpoint.resource.to_string();
            let request = RegisterRequest {
                version: "v1beta1".into(),
                endpoint: name,
                resource_name,
                options: Some(OPTIONS),
            };
            let refused = |status: Status| {
                KubeletError(format!("the kubelet refused the registration: {}", status.message()))
            };
            RegistrationClient::new(connect(&kubelet).await?).register(request).await.map_err(refused)?;
            std::future::pending().await
        };
        // A restarting kubelet deletes our socket, and a Register in flight then hangs, so poll often until a
        // stream is open. After that, the end of the stream is the first sign of a restart.
        let watch_sockets = async {
            while socket.0.exists() && identity(&kubelet).is_ok_and(|now| now == kubelet_identity) {
                let streaming = *endpoint.streams.borrow() > 0;
                sleep(Duration::from_millis(if streaming { 1000 } else { 20 })).await;
            }
            Err(KubeletError("the kubelet restarted, or our socket was deleted".to_owned()))
        };
        tokio::select! {
            failure = register => failure,
            failure = watch_sockets => failure,
        }
    }

    /// Connects for each call: that costs little on a local socket, and no connection outlives a kubelet.
    async fn call_pod_resources<T, Call>(
        &self,
        socket: &Path,
        call: impl Fn(Lister) -> Call,
    ) -> Result<T, KubeletError>
    where
        Call: Future<Output = Result<Response<T>, Status>>,
    {
        let exchange = async {
            let client = Lister::new(connect(socket).await?).max_decoding_message_size(16 << 20);
            loop {
                match call(client.clone()).await {
                    Ok(response) => return Ok(response.into_inner()),
                    Err(status) if status.code() == tonic::Code::ResourceExhausted => {
                        sleep(RATE_LIMIT_PAUSE).await
                    }
                    Err(status) => return Err(unreachable(socket, &status)),
                }
            }
        };
        timeout(CALL_DEADLINE, exchange).await.map_err(|elapsed| unreachable(socket, &elapsed))?
    }
}

#[async_trait]
impl Kubelet for KubeletSockets {
    async fn serve(&self, endpoint: Endpoint) -> KubeletError {
        self.stale_socket_cleanup.call_once(|| remove_dead_sockets(&self.device_plugins));
        let Err(error) = self.register_and_serve(endpoint).await;
        error
    }

    async fn serve_claims(&self, preparer: Arc<dyn Preparer>) -> KubeletError {
        let Err(error) = crate::dra::serve(&self.registry, preparer).await;
        error
    }

    async fn allocatable(&self) -> Result<BTreeMap<ResourceName, BTreeSet<DeviceId>>, KubeletError> {
        let Some(socket) = &self.pod_resources else { return self.read_checkpoint(checkpoint::registered) };
        let mut healthy = BTreeMap::<_, BTreeSet<_>>::new();
        for group in self
            .call_pod_resources(socket, |mut lister| async move {
                lister.get_allocatable_resources(Empty {}).await
            })
            .await?
            .devices
        {
            healthy
                .entry(ResourceName::new(group.resource_name))
                .or_default()
                .extend(group.device_ids.into_iter().map(DeviceId::new));
        }
        Ok(healthy)
    }

    fn has_only_checkpoint(&self) -> bool {
        self.pod_resources.is_none()
    }

    async fn in_use(&self) -> Result<Vec<Allocation<PodName>>, KubeletError> {
        let Some(socket) = &self.pod_resources else { return Ok(Vec::new()) };
        let _while_listing = self.admissions.pause().await;
        let mut allocations = Vec::new();
        for pod in self
            .call_pod_resources(socket, |mut lister| async move { lister.list(Empty {}).await })
            .await?
            .pod_resources
        {
            let name = PodName { namespace: pod.namespace, name: pod.name };
            for (container, group) in pod
                .containers
                .into_iter()
                .flat_map(|container| std::iter::repeat(container.name).zip(container.devices))
            {
                let resource = ResourceName::new(group.resource_name);
                let allocation = |id| Allocation {
                    pod: name.clone(),
                    container: container.clone(),
                    resource: resource.clone(),
                    device: DeviceId::new(id),
                };
                allocations.extend(group.device_ids.into_iter().map(allocation));
            }
        }
        Ok(allocations)
    }

    async fn checkpoint(&self) -> Result<Vec<Allocation<String>>, KubeletError> {
        self.read_checkpoint(checkpoint::parse)
    }

    fn remembered(&self) -> Result<BTreeSet<ResourceName>, KubeletError> {
        self.read_checkpoint(checkpoint::resources)
    }

    fn other_plugins(&self) -> Vec<String> {
        let names = std::fs::read_dir(&self.device_plugins)
            .into_iter()
            .flatten()
            .flatten()
            .filter_map(|entry| entry.file_name().into_string().ok());
        // A full backlog must not block us, and shows a listener too.
        let is_live = |name: &String| {
            tokio::net::UnixStream::connect(self.device_plugins.join(name))
                .now_or_never()
                .is_none_or(|connected| connected.is_ok())
        };
        names
            .filter(|name| name.starts_with("nvidia") || name.starts_with("kubevirt-"))
            .filter(is_live)
            .collect()
    }
}

async fn connect(socket: &Path) -> Result<Channel, KubeletError> {
    let dial = async {
        tonic::transport::Endpoint::from_shared(format!("unix:{}", socket.display()))?.connect().await
    };
    dial.await.map_err(|error| unreachable(socket, &error))
}

fn unreachable(socket: &Path, mut error: &(dyn Error + 'static)) -> KubeletError {
    while let Some(cause) = error.source() {
        error = cause;
    }
    KubeletError(format!("cannot reach the kubelet at {}: {error}", socket.display()))
}

/// Tells one kubelet's socket from the next one's, which may get the same inode.
fn identity(socket: &Path) -> std::io::Result<(u64, i64, i64)> {
    std::fs::metadata(socket).map(|file| (file.ino(), file.mtime(), file.mtime_nsec()))
}

/// The path of a socket that is removed when this value is dropped.
pub(crate) struct Socket(pub PathBuf);

impl Drop for Socket {
    fn drop(&mut self) {
        remove_socket(&self.0);
    }
}

/// A failure is ignored: the kubelet may have removed the socket already.
pub(crate) fn remove_socket(path: &Path) {
    let _ = std::fs::remove_file(path);
}

/// Removes the sockets that a killed agent left behind, and keeps those of a running agent.
fn remove_dead_sockets(folder: &Path) {
    for entry in std::fs::read_dir(folder).into_iter().flatten().flatten() {
        let is_dead = || {
            std::os::unix::net::UnixStream::connect(entry.path())
                .is_err_and(|e| e.kind() == ErrorKind::ConnectionRefused)
        };
        if entry.file_name().to_string_lossy().starts_with(SOCKET_PREFIX) && is_dead() {
            remove_socket(&entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use gpuwright_model::ContainerEdits;
    use tokio::sync::watch;
    use tokio::time::Instant;
    use tonic::Request;

    use super::*;
    use crate::Allocator;
    use crate::wire::plugin::device_plugin_server::DevicePlugin;

    struct NoDevices;

    impl Allocator for NoDevices {
        fn prefer(&self, _: &ResourceName, _: &[DeviceId], _: &[DeviceId], _: usize) -> Vec<DeviceId> {
            Vec::new()
        }

        fn allocate(&self, _: &ResourceName, _: &[DeviceId]) -> Result<ContainerEdits, String> {
            Ok(ContainerEdits::default())
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_pods_devices_are_not_listed_just_after_either_call_of_an_admission() {
        let folder = Path::new("/nonexistent");
        let kubelet = KubeletSockets::new(folder, Some(folder));
        let endpoint = Endpoint {
            resource: ResourceName::new("nvidia.com/gpu"),
            allocator: Arc::new(NoDevices),
            devices: watch::channel(Vec::new()).1,
            streams: watch::Sender::new(0),
        };
        let plugin = kubelet.plugin(endpoint, std::future::pending().boxed().shared());
        let listing_waits = async || {
            let started = Instant::now();
            kubelet.in_use().await.unwrap_err();
            Instant::now() > started
        };
        assert!(!listing_waits().await);

        plugin.get_preferred_allocation(Request::new(Default::default())).await.unwrap();
        assert!(listing_waits().await);
        plugin.allocate(Request::new(Default::default())).await.unwrap();
        assert!(listing_waits().await);
    }
}
