//! The state of the host that containers depend on: the driver's device nodes, and the container runtime.

use std::time::Duration;

use gpuwright_machine::{DeviceNodeError, Installation};
use gpuwright_model::{DeviceId, Gpu, Inventory, RunningRuntime};
use tokio::time::Instant;

const NODES_PERIOD: Duration = Duration::from_secs(30);
const NODES_RETRY: Duration = Duration::from_secs(3);
const RUNTIME_PERIOD: Duration = Duration::from_secs(10);
const RUNTIME_RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct HostSetup {
    /// The devices that the nodes were last made for, and when.
    nodes_made: Option<(Vec<DeviceId>, Instant)>,
    pub node_failure: Option<DeviceNodeError>,
    /// Its last answer, which stands while it restarts. `None` if it has never answered.
    pub runtime: Option<RunningRuntime>,
    runtime_asked_at: Option<Instant>,
}

impl HostSetup {
    /// Makes the missing device nodes if that is due, and returns whether it was. `is_awaited` makes it due sooner.
    pub async fn make_nodes(
        &mut self,
        installation: &dyn Installation,
        inventory: &Inventory,
        is_awaited: bool,
    ) -> bool {
        let devices: Vec<_> = inventory.gpus.iter().flat_map(Gpu::device_ids).collect();
        let period = if is_awaited { NODES_RETRY } else { NODES_PERIOD };
        if self.nodes_made.as_ref().is_some_and(|(known, at)| *known == devices && at.elapsed() < period) {
            return false;
        }
        self.node_failure = installation.make_device_nodes(inventory).await.err();
        self.nodes_made = Some((devices, Instant::now()));
        true
    }

    /// For a driver that has gone, and may come back without its nodes.
    pub fn forget_nodes(&mut self) {
        self.nodes_made = None;
    }

    /// Asks the runtime that the Node names as `name`, if that is due. `is_awaited` makes it due sooner.
    pub async fn ask_runtime(&mut self, installation: &dyn Installation, name: &str, is_awaited: bool) {
        let period = if is_awaited { RUNTIME_RETRY } else { RUNTIME_PERIOD };
        if self.runtime_asked_at.is_some_and(|at| at.elapsed() < period) {
            return;
        }
        // An answer from before an upgrade of the runtime says nothing about the new one.
        self.runtime.take_if(|runtime| runtime.name != name);
        if let Some(runtime) = installation.running_runtime(name).await {
            self.runtime = Some(runtime);
        }
        self.runtime_asked_at = Some(Instant::now());
    }
}
