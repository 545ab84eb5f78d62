//! The gRPC service that the kubelet calls on each of our sockets.

use std::sync::Arc;

use futures::future::{BoxFuture, Shared};
use futures::stream::{BoxStream, StreamExt};
use gpuwright_model::{ContainerEdits, DeviceId, HostFile};
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Response, Status};

use crate::admissions::Admissions;
use crate::wire::plugin as wire;
use crate::{Endpoint, ListedDevice};

pub(crate) const OPTIONS: wire::DevicePluginOptions =
    wire::DevicePluginOptions { pre_start_required: false, get_preferred_allocation_available: true };

pub(crate) struct Plugin {
    pub endpoint: Endpoint,
    pub admissions: Arc<Admissions>,
    /// Completes when the registration ends.
    pub ended: Shared<BoxFuture<'static, ()>>,
}

fn ids(raw: Vec<String>) -> Vec<DeviceId> {
    raw.into_iter().map(DeviceId::new).collect()
}

fn device(listed: ListedDevice) -> wire::Device {
    wire::Device {
        id: listed.id.to_string(),
        health: if listed.healthy { "Healthy" } else { "Unhealthy" }.to_owned(),
        topology: listed
            .numa_node
            .map(|id| wire::TopologyInfo { nodes: vec![wire::NumaNode { id: id.into() }] }),
    }
}

fn response(edits: ContainerEdits) -> wire::ContainerAllocateResponse {
    let paths = |file: HostFile| (file.path.display().to_string(), file.on_host.display().to_string());
    let mount = |(container_path, host_path): (String, _)| wire::Mount {
        read_only: edits.read_only.iter().any(|path| *path == container_path),
        container_path,
        host_path,
    };
    let node = |(container_path, host_path)| wire::DeviceSpec {
        container_path,
        host_path,
        permissions: "rw".to_owned(),
    };
    wire::ContainerAllocateResponse {
        envs: edits.env.into_iter().collect(),
        mounts: edits.mounts.into_iter().map(paths).map(mount).collect(),
        devices: edits.devices.into_iter().map(paths).map(node).collect(),
        annotations: edits.annotations.into_iter().collect(),
        cdi_devices: edits.cdi_devices.into_iter().map(|name| wire::CdiDevice { name }).collect(),
    }
}

#[tonic::async_trait]
impl wire::device_plugin_server::DevicePlugin for Plugin {
    type ListAndWatchStream = BoxStream<'static, Result<wire::ListAndWatchResponse, Status>>;

    async fn get_device_plugin_options(
        &self,
        _: Request<wire::Empty>,
    ) -> Result<Response<wire::DevicePluginOptions>, Status> {
        Ok(Response::new(OPTIONS))
    }

    async fn list_and_watch(
        &self,
        _: Request<wire::Empty>,
    ) -> Result<Response<Self::ListAndWatchStream>, Status> {
        let open = self.endpoint.open_stream();
        let lists = WatchStream::new(self.endpoint.devices.clone()).map(move |devices| {
            let _until_the_stream_is_dropped = &open;
            Ok(wire::ListAndWatchResponse { devices: devices.into_iter().map(device).collect() })
        });
        Ok(Response::new(lists.take_until(self.ended.clone()).boxed()))
    }

    async fn get_preferred_allocation(
        &self,
        request: Request<wire::PreferredAllocationRequest>,
    ) -> Result<Response<wire::PreferredAllocationResponse>, Status> {
        self.admissions.begin().await;
        let Endpoint { resource, allocator, .. } = &self.endpoint;
        let answers = request.into_inner().container_requests.into_iter().map(|container| {
            let size = usize::try_from(container.allocation_size).unwrap_or(0);
            let chosen =
                allocator.prefer(resource, &ids(container.available), &ids(container.must_include), size);
            wire::DeviceIds { ids: chosen.iter().map(DeviceId::to_string).collect() }
        });
        Ok(Response::new(wire::PreferredAllocationResponse { container_responses: answers.collect() }))
    }

    async fn allocate(
        &self,
        request: Request<wire::AllocateRequest>,
    ) -> Result<Response<wire::AllocateResponse>, Status> {
        self.admissions.extend();
        let Endpoint { resource, allocator, .. } = &self.endpoint;
        let answers = request.into_inner().container_requests.into_iter().map(|container| {
            let edits = allocator.allocate(resource, &ids(container.ids)).map_err(Status::unknown)?;
            Ok(response(edits))
        });
        Ok(Response::new(wire::AllocateResponse {
            container_responses: answers.collect::<Result<_, Status>>()?,
        }))
    }
}
