//! A stand-in for the kubelet's device manager, with the delays and the hazards that were measured on a real one.
//! `docs/reference/mig.md` lists them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use gpuwright_agent::StatusChange;
use gpuwright_kubelet::{Allocation, Allocator, Endpoint, Kubelet, KubeletError, ListedDevice, Preparer};
use gpuwright_model::{DeviceId, PodName, ResourceName};
use tokio::time::{Instant, sleep};

use super::agent_process::AgentPorts;
use super::pods::{pod_name, run_pod};
use super::state::{Shared, State};
use super::{InjectedBug, PodState, World};

/// How long the kubelet keeps a resource whose plugin has gone.
const RESOURCE_GRACE_PERIOD: Duration = Duration::from_secs(300);
/// After a restart, how long `List` answers that no pod has a device.
const EMPTY_LIST_TIME: Duration = Duration::from_millis(900);
/// After a restart, when the kubelet admits its pods again.
const READMISSION_DELAY: Duration = Duration::from_secs(1);

struct Registration {
    number: u64,
    allocator: Arc<dyn Allocator>,
}

#[derive(Default)]
pub(super) struct DeviceManager {
    /// `None` while the kubelet is down.
    pub up_since: Option<Instant>,
    pub lists: BTreeMap<ResourceName, Vec<ListedDevice>>,
    plugins: BTreeMap<ResourceName, Registration>,
    registrations: u64,
    /// Since when each list has had no plugin.
    orphaned: BTreeMap<ResourceName, Instant>,
    allocations: Vec<Allocation<String>>,
    checkpoint: Vec<Allocation<String>>,
    /// A pod whose allocation stays after it has ended.
    kept_pod: Option<String>,
}

impl DeviceManager {
    pub fn healthy(&self, resource: &ResourceName) -> BTreeSet<DeviceId> {
        let list = self.lists.get(resource).into_iter().flatten();
        list.filter(|device| device.healthy).map(|device| device.id.clone()).collect()
    }

    /// The Healthy devices that the kubelet could give to a new pod.
    pub fn unallocated(&self, resource: &ResourceName) -> Vec<DeviceId> {
        let is_allocated = |id: &DeviceId| {
            self.allocations.iter().any(|held| held.resource == *resource && held.device == *id)
        };
        self.healthy(resource).into_iter().filter(|id| !is_allocated(id)).collect()
    }

    pub fn stop(&mut self) {
        self.up_since = None;
        self.allocations = self.checkpoint.clone();
        self.kept_pod = None;
        self.plugins.clear();
        for list in self.lists.values_mut() {
            list.clear();
        }
    }

    fn has_run_for(&self, time: Duration) -> bool {
        self.up_since.is_some_and(|since| since.elapsed() >= time)
    }

    fn is_registered(&self, resource: &ResourceName, number: u64) -> bool {
        self.plugins.get(resource).is_some_and(|plugin| plugin.number == number)
    }

    fn write_checkpoint(&mut self) {
        self.checkpoint = self.allocations.clone();
    }

    fn forget_orphaned_resources(&mut self) {
        self.orphaned.retain(|name, _| !self.plugins.contains_key(name));
        for name in self.lists.keys().filter(|name| !self.plugins.contains_key(name)) {
            self.orphaned.entry(name.clone()).or_insert_with(Instant::now);
        }
        for (name, _) in self.orphaned.extract_if(.., |_, since| since.elapsed() >= RESOURCE_GRACE_PERIOD) {
            self.lists.remove(&name);
        }
    }
}

impl State {
    fn forget_ended_pods(&mut self) {
        let DeviceManager { allocations, kept_pod, .. } = &mut self.kubelet;
        allocations.retain(|held| {
            kept_pod.as_ref() == Some(&held.pod)
                || self.pods.get(&held.pod).is_some_and(|pod| pod.is_on_node())
        });
    }

    /// Overwrites the Node's counts with the kubelet's own.
    pub fn write_device_counts(&mut self) {
        let patch = self.count_devices();
        self.patch_status(patch);
    }

    /// Returns the kubelet's counts where they differ from the Node's.
    fn count_devices(&mut self) -> StatusChange {
        let mut patch = StatusChange::default();
        if self.kubelet.up_since.is_none() {
            return patch;
        }
        self.kubelet.forget_orphaned_resources();
        for (name, list) in &self.kubelet.lists {
            patch.capacity.insert(name.clone(), list.len());
            patch.allocatable.insert(name.clone(), self.kubelet.healthy(name).len());
        }
        patch.capacity.retain(|name, count| self.node.capacity.get(name) != Some(count));
        patch.allocatable.retain(|name, count| self.node.allocatable.get(name) != Some(count));
        patch
    }

    fn patch_status(&mut self, patch: StatusChange) {
        if !self.api.is_down {
            self.node.capacity.extend(patch.capacity);
            self.node.allocatable.extend(patch.allocatable);
        }
    }

    fn reject_pod(&mut self, name: &str, cause: &str) {
        let Some(pod) = self.pods.get_mut(name).filter(|pod| pod.is_on_node()) else { return };
        pod.status = PodState::Lost;
        if !pod.may_be_lost && !pod.deleting && !self.checker.excuses_lost_pods() {
            self.checker.report(format!("pod {name} was lost: {cause}"));
        }
    }
}

/// Marks a resource's devices Unhealthy when its stream ends.
struct PluginConnection<'a> {
    world: &'a Shared,
    resource: ResourceName,
    number: u64,
}

impl Drop for PluginConnection<'_> {
    fn drop(&mut self) {
        self.world.edit(|state| {
            if state.kubelet.is_registered(&self.resource, self.number) {
                state.kubelet.plugins.remove(&self.resource);
                for device in state.kubelet.lists.entry(self.resource.clone()).or_default() {
                    device.healthy = false;
                }
            }
        });
    }
}

/// Unregisters the DRA driver when the agent stops serving it.
struct DriverRegistration<'a> {
    world: &'a Shared,
    driver: Arc<dyn Preparer>,
}

impl Drop for DriverRegistration<'_> {
    fn drop(&mut self) {
        self.world.edit(|state| state.claims.driver.take_if(|(_, driver)| Arc::ptr_eq(driver, &self.driver)));
    }
}

impl AgentPorts {
    async fn ask_kubelet<T>(&self, act: impl FnOnce(&mut State) -> T) -> Result<T, KubeletError> {
        self.kill_point().await;
        self.world.lag(0..=2).await;
        self.world.peek(|state| match state.kubelet.up_since {
            Some(_) => Ok(act(state)),
            None => Err(unreachable_kubelet()),
        })
    }

    fn hides_holders(&self) -> bool {
        self.world.setup.injected_bug == Some(InjectedBug::HideHolders)
    }

    /// Takes each list that the plugin sends, until the plugin ends its stream.
    async fn list_and_watch(&self, endpoint: &mut Endpoint, number: u64) {
        let resource = endpoint.resource.clone();
        loop {
            let list = endpoint.devices.borrow_and_update().clone();
            self.world.lag(2..=13).await;
            self.world.edit(|state| {
                if state.kubelet.is_registered(&resource, number) {
                    let healthy = list.iter().filter(|device| device.healthy).count();
                    tracing::debug!("world: {resource} lists {}, {healthy} Healthy", list.len());
                    state.kubelet.lists.insert(resource.clone(), list);
                    state.kubelet.write_checkpoint();
                }
            });
            if endpoint.devices.changed().await.is_err() {
                return;
            }
        }
    }
}

fn unreachable_kubelet() -> KubeletError {
    KubeletError("cannot reach the kubelet".to_owned())
}

#[async_trait]
impl Kubelet for AgentPorts {
    async fn serve(&self, mut endpoint: Endpoint) -> KubeletError {
        let resource = endpoint.resource.clone();
        let register = self.ask_kubelet(|state| {
            state.kubelet.registrations += 1;
            let number = state.kubelet.registrations;
            let allocator = endpoint.allocator.clone();
            state.kubelet.plugins.insert(resource.clone(), Registration { number, allocator });
            number
        });
        let number = match register.await {
            Ok(number) => number,
            Err(error) => return error,
        };
        let _connection = PluginConnection { world: &self.world, resource: resource.clone(), number };
        let _stream = endpoint.open_stream();
        tokio::select! {
            biased;
            () = self.world.until(|state| !state.kubelet.is_registered(&resource, number)) => {}
            () = self.list_and_watch(&mut endpoint, number) => {}
        }
        unreachable_kubelet()
    }

    async fn serve_claims(&self, driver: Arc<dyn Preparer>) -> KubeletError {
        self.world.until(|state| state.kubelet.up_since.is_some()).await;
        self.world.lag(1..=1000).await;
        driver.note_registration(Ok(()));
        self.world.edit(|state| state.claims.driver = Some((self.process, driver.clone())));
        let _registration = DriverRegistration { world: &self.world, driver };
        std::future::pending().await
    }

    async fn allocatable(&self) -> Result<BTreeMap<ResourceName, BTreeSet<DeviceId>>, KubeletError> {
        self.ask_kubelet(|state| {
            let all = state.kubelet.lists.keys().map(|name| (name.clone(), state.kubelet.healthy(name)));
            all.filter(|(_, healthy)| !healthy.is_empty()).collect()
        })
        .await
    }

    async fn in_use(&self) -> Result<Vec<Allocation<PodName>>, KubeletError> {
        self.ask_kubelet(|state| {
            if !state.kubelet.has_run_for(EMPTY_LIST_TIME) || self.hides_holders() {
                return Vec::new();
            }
            state.forget_ended_pods();
            let is_shown = |held: &&Allocation<String>| {
                state.pods.get(&held.pod).is_some_and(|pod| !pod.spec.in_init_container)
            };
            let with_pod_name = |held: &Allocation<String>| Allocation {
                pod: pod_name(&held.pod),
                container: held.container.clone(),
                resource: held.resource.clone(),
                device: held.device.clone(),
            };
            state.kubelet.allocations.iter().filter(is_shown).map(with_pod_name).collect()
        })
        .await
    }

    fn remembered(&self) -> Result<BTreeSet<ResourceName>, KubeletError> {
        Ok(self.world.peek(|state| state.kubelet.lists.keys().cloned().collect()))
    }

    async fn checkpoint(&self) -> Result<Vec<Allocation<String>>, KubeletError> {
        self.kill_point().await;
        if self.hides_holders() {
            return Ok(Vec::new());
        }
        Ok(self.world.peek(|state| state.kubelet.checkpoint.clone()))
    }
}

pub(super) async fn report_status(world: Arc<Shared>) {
    world.lag(0..=10_000).await;
    loop {
        let patch = world.edit(State::count_devices);
        if !world.setup.status_write_time.is_zero() {
            sleep(world.setup.status_write_time).await;
        }
        world.edit(|state| state.patch_status(patch));
        sleep(world.setup.status_period).await;
    }
}

/// Starts a kubelet that is down. A pod whose device is not Healthy a second later is killed, which breaks a
/// promise unless `is_excused`.
pub(super) async fn start(world: Arc<Shared>, is_excused: bool) {
    let process = world.edit(|state| {
        state.kubelet.up_since = Some(Instant::now());
        state.write_device_counts();
        state.agent_starts
    });
    sleep(READMISSION_DELAY).await;
    world.edit(|state| {
        if !state.kubelet.has_run_for(READMISSION_DELAY) {
            return;
        }
        let had_agent =
            state.agent.as_ref().is_some_and(|agent| agent.id == process && agent.terminate.is_some());
        for held in &state.kubelet.allocations {
            let Some(pod) = state.pods.get_mut(&held.pod) else { continue };
            if !pod.is_on_node() || state.kubelet.healthy(&held.resource).contains(&held.device) {
                continue;
            }
            pod.status = PodState::Lost;
            if had_agent && !is_excused && !pod.has_dead_device {
                let name = &held.pod;
                state
                    .checker
                    .report(format!("a restarted kubelet killed pod {name}, whose device was not Healthy"));
            }
        }
    });
}

/// Admits bound pods, one at a time.
pub(super) async fn admit(world: Arc<Shared>) {
    let next = |state: &mut State| {
        state.kubelet.up_since?;
        let (name, pod) = state.pods.iter().find(|(_, pod)| pod.status == PodState::Bound)?;
        Some((name.clone(), pod.resource()))
    };
    loop {
        let (name, resource) = world.until_found(next).await;
        world.lag(5..=150).await;
        if world.setup.kubelet_keeps_last_pod {
            world.peek(|state| state.kubelet.kept_pod = Some(name.clone()));
        }
        if let Some(resource) = resource
            && let Err(cause) = allocate(&world, &name, resource).await
        {
            world.edit(|state| state.reject_pod(&name, &cause));
            continue;
        }
        world.edit(|state| {
            if let Some(pod) = state.pods.get_mut(&name)
                && pod.status == PodState::Bound
            {
                pod.status = PodState::Admitted;
            }
        });
        tokio::spawn(run_pod(world.clone(), name));
    }
}

/// The error is the message with which the pod fails.
async fn allocate(world: &Shared, pod: &str, resource: ResourceName) -> Result<(), String> {
    let plugin = |state: &mut State| {
        state
            .kubelet
            .plugins
            .get(&resource)
            .map(|plugin| plugin.allocator.clone())
            .ok_or("the plugin is gone")
    };
    let free = world.peek(|state| {
        state.forget_ended_pods();
        let mut free = state.kubelet.unallocated(&resource);
        if world.setup.kubelet_loses_reservations {
            let last = state.kubelet.allocations.last().filter(|held| held.resource == resource);
            free.extend(last.map(|held| held.device.clone()));
        }
        free
    });
    let fallback = free.first().ok_or("no healthy device is free")?;
    let preferred = world.peek(plugin)?.prefer(&resource, &free, &[], 1);
    let device = preferred.into_iter().find(|id| free.contains(id)).unwrap_or(fallback.clone());
    world.lag(1..=20).await;
    world.peek(plugin)?.allocate(&resource, std::slice::from_ref(&device))?;
    world.lag(4..=28).await;
    world.edit(|state| {
        if state.kubelet.up_since.is_none() || !state.kubelet.plugins.contains_key(&resource) {
            return Err("the kubelet or the plugin stopped during the call".to_owned());
        }
        let lacks_device =
            |list: &Vec<ListedDevice>| !list.is_empty() && list.iter().all(|listed| listed.id != device);
        if state.kubelet.lists.get(&resource).is_some_and(lacks_device) && !state.checker.kubelet_is_new() {
            state
                .checker
                .report(format!("the kubelet crashed: {device} left the list while it was being allocated"));
        }
        world.give_device(state, pod, &device);
        let allocation = Allocation { pod: pod.to_owned(), container: String::new(), resource, device };
        state.kubelet.allocations.push(allocation);
        state.kubelet.write_checkpoint();
        Ok(())
    })
}

impl World {
    /// The kubelet is back a second later.
    pub fn restart_kubelet(&self) {
        let world = self.0.clone();
        if world.peek(|state| state.kubelet.up_since.is_none()) {
            return;
        }
        let is_excused = world.peek(|state| {
            state.checker.excuses_lost_pods() || state.checker.excuses_stale_view() || state.agent.is_none()
        });
        let boot = world.peek(|state| state.host.boots);
        let process = world.peek(|state| state.agent_starts);
        world.edit(|state| {
            state.kubelet.stop();
            state.checker.note_kubelet_restart();
        });
        tokio::spawn(async move {
            sleep(Duration::from_secs(1)).await;
            if world.peek(|state| state.host.boots == boot) {
                // A call that hangs delays a new agent's first scan.
                let may_lack_scan =
                    world.setup.calls_can_hang && world.peek(|state| state.agent_starts != process);
                start(world, is_excused || may_lack_scan).await;
            }
        });
    }

    /// Another plugin for the resource tells the kubelet that so many devices are Healthy, while the agent's stream
    /// stays open. With none, that plugin has left.
    pub fn replace_device_list(&self, resource: &str, healthy: usize) {
        self.0.edit(|state| {
            let list = state.kubelet.lists.get_mut(&ResourceName::new(resource)).into_iter().flatten();
            for (position, device) in list.enumerate() {
                device.healthy = position < healthy;
            }
            state.checker.excuse_lost_pods(Duration::from_secs(120));
        });
    }

    /// How often a plugin has registered so far.
    pub fn registrations(&self) -> u64 {
        self.0.peek(|state| state.kubelet.registrations)
    }

    /// The resources that have a plugin now.
    pub fn registered_resources(&self) -> Vec<String> {
        self.0.peek(|state| state.kubelet.plugins.keys().map(ToString::to_string).collect())
    }
}
