//! One node and its cluster in this process, with no thread or socket, so that a paused clock and a seed replay it.

mod agent_process;
mod api;
mod checker;
mod config;
mod driver;
mod host;
mod installation;
mod kubelet;
mod node;
mod operator;
mod pods;
mod resource_claims;
mod resource_slices;
mod scheduler;
mod slice_operator;
mod state;
mod state_folder;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
pub use api::Request;
pub(crate) use checker::IMPOSSIBLE;
use gpuwright_agent::{NodeView, Settings};
use gpuwright_formats::mig::MigConfigs;
use gpuwright_model::DeviceId;
use gpuwright_sim::{Machine, Simulator, parse_spec};
pub use installation::CdiFault;
pub use operator::HealingAnswer;
pub use pods::{PodSpec, PodState};
pub use resource_slices::first_fit;
use state::{Shared, State};
pub use state_folder::StateFault;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::{TestNode, layouts};

/// Longer than the agent's longest back-off, and than its wait for client pods.
const WAIT_TIMEOUT: Duration = Duration::from_secs(600);

/// Breaks a promise on purpose, to show that the checker notices.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InjectedBug {
    /// The agent is not told which pods hold devices.
    HideHolders,
    /// The scheduler goes by the Node's capacity, so the fence keeps no pod away.
    IgnoreFence,
    /// Every state that the agent writes becomes `success`.
    FalseSuccess,
    /// The agent is not told which GPUs are cordoned.
    HideCordons,
    /// The agent is told that it has each healing slot that it asks for.
    ForgeSlots,
}

#[derive(Clone, Debug)]
pub struct Setup {
    pub gpus: String,
    pub seed: u64,
    pub settings: Settings,
    /// Runs the agent as `nvidia-mig-manager`.
    pub as_manager: bool,
    pub slowest_call_ms: u64,
    pub calls_can_hang: bool,
    /// The longest time from the scheduler's choice of the node to its binding.
    pub slowest_binding_ms: u64,
    /// The time between the kubelet's updates of the Node's status.
    pub status_period: Duration,
    /// The time from when the kubelet counts its devices until the Node has those counts.
    pub status_write_time: Duration,
    /// As in Kubernetes 1.30, the kubelet never forgets the devices of the pod that it admitted last.
    pub kubelet_keeps_last_pod: bool,
    /// The kubelet takes the device that it gave out last for free, as after a listing in the middle of an `Allocate`.
    pub kubelet_loses_reservations: bool,
    pub samples_gpus: bool,
    pub injected_bug: Option<InjectedBug>,
}

impl Setup {
    pub fn new(gpus: &str) -> Self {
        Self {
            gpus: gpus.to_owned(),
            seed: 0,
            settings: Settings { simulated: true, ..Settings::default() },
            as_manager: false,
            slowest_call_ms: 1,
            calls_can_hang: false,
            slowest_binding_ms: 70,
            status_period: Duration::from_secs(10),
            status_write_time: Duration::ZERO,
            kubelet_keeps_last_pod: false,
            kubelet_loses_reservations: false,
            samples_gpus: false,
            injected_bug: None,
        }
    }
}

/// The agent among stand-ins for the API server, the scheduler, the kubelet and the host.
#[derive(Clone)]
pub struct World(Arc<Shared>);

impl World {
    /// The agent is not running yet. The world's tasks end with the runtime.
    pub fn new(setup: Setup) -> Result<Self> {
        let world = Arc::new(Shared {
            simulator: Simulator::in_memory(Machine::new(crate::NODE, &parse_spec(&setup.gpus)?)),
            configs: watch::Sender::new(Some(Ok(Arc::new(MigConfigs::Generated)))),
            plugin_configs: watch::Sender::new(gpuwright_agent::no_plugin_config()),
            policy: watch::Sender::new(Some(Arc::default())),
            metrics: Arc::default(),
            began: tokio::time::Instant::now(),
            state: Mutex::new(State::new(setup.seed)),
            changed: Default::default(),
            setup,
        });
        if world.setup.samples_gpus {
            world.metrics.enable_gpu_sampling(crate::NODE);
        }
        tokio::spawn(api::feed_watches(world.clone()));
        tokio::spawn(scheduler::schedule(world.clone()));
        tokio::spawn(pods::remove_deleted(world.clone()));
        tokio::spawn(kubelet::admit(world.clone()));
        tokio::spawn(kubelet::report_status(world.clone()));
        tokio::spawn(pods::run_daemon_sets(world.clone()));
        tokio::spawn(operator::answer_healing(world.clone()));
        tokio::spawn(checker::check_deadlines(world.clone()));
        Ok(Self(world))
    }

    pub fn started(setup: Setup) -> Result<Self> {
        Self::new(setup).inspect(Self::start_agent)
    }

    /// Waits for a condition. After too long it fails, with `what` and a description of the node.
    pub async fn until(&self, what: &str, condition: impl Fn(&Self) -> bool) -> Result<()> {
        let wait = async {
            while !condition(self) {
                self.0.changed.notified().await;
            }
        };
        timeout(WAIT_TIMEOUT, wait).await.with_context(|| {
            format!(
                "timed out waiting for {what}\n{:?}\n{:?}\n{:?}",
                self.node(),
                self.machine(layouts),
                self.pods()
            )
        })
    }

    /// Fails if a promise has been broken so far.
    pub fn check_promises(&self) -> Result<()> {
        let violations = self.0.peek(|state| state.checker.violations.clone());
        ensure!(violations.is_empty(), "{}", violations.join("\n"));
        Ok(())
    }

    /// Fails if the agent, left alone for a minute, writes or changes anything, or if a promise has been broken.
    pub async fn check_quiet(&self) -> Result<()> {
        sleep(Duration::from_secs(1)).await;
        let activity =
            || (self.writes(), self.registrations(), self.machine(|machine| machine.calls.clone()));
        let before = activity();
        sleep(Duration::from_secs(60)).await;
        ensure!(activity() == before, "an unchanged node was not quiet: {before:?} became {:?}", activity());
        self.check_promises()
    }
}

impl TestNode for World {
    fn simulator(&self) -> &Simulator {
        &self.0.simulator
    }

    async fn label(&self, key: &str, value: Option<&str>) -> Result<()> {
        self.set_label(key, value);
        Ok(())
    }

    async fn node_until(&self, what: &str, condition: impl Fn(&NodeView) -> bool) -> Result<NodeView> {
        self.until(what, |world| condition(&world.node())).await?;
        self.check_promises()?;
        Ok(self.node())
    }

    async fn create_pod(&self, name: &str, resource: &str) -> Result<()> {
        self.add_pod(name, PodSpec { resource: Some(resource.to_owned()), ..PodSpec::default() });
        Ok(())
    }

    async fn device_of(&self, name: &str) -> Result<DeviceId> {
        let pod = || self.0.peek(|state| state.pods.get(name).map(|pod| (pod.status, pod.device.clone())));
        let is_starting =
            |status| matches!(status, PodState::Unscheduled | PodState::Bound | PodState::Admitted);
        self.until(&format!("pod {name} to run"), |_| pod().is_none_or(|(status, _)| !is_starting(status)))
            .await?;
        match pod() {
            Some((PodState::Running, Some(device))) => Ok(device),
            other => bail!("pod {name} is {other:?}"),
        }
    }

    async fn delete_pod(&self, name: &str) -> Result<()> {
        self.0.edit(|state| state.delete_pod(name));
        Ok(())
    }
}
