//! A stand-in for the kubelet's device manager, with the delays and the hazards that were measured on a real one.
//! `docs/mig-changes.md` lists them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use gpuwright_kubelet::{Allocation, Allocator, Endpoint, Kubelet, KubeletError, ListedDevice, Preparer};
use gpuwright_model::{DeviceId, PodName, ResourceName};
use tokio::time::{Instant, sleep};

use super::Sabotage;
use super::state::{PodStage, Seam, Shared, State, pod_name};

const STATUS_PERIOD: Duration = Duration::from_secs(10);
/// How long it keeps a resource whose plugin has gone.
const GRACE: Duration = Duration::from_secs(300);
/// After a restart, how long `List` answers that no pod has a device.
const AMNESIA: Duration = Duration::from_millis(900);
/// After a restart, when it admits its pods again.
const READMISSION: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct DeviceManager {
    /// `None` while it is down.
    pub up_since: Option<Instant>,
    pub lists: BTreeMap<ResourceName, Vec<ListedDevice>>,
    /// With the number of the registration.
    plugins: BTreeMap<ResourceName, (u64, Arc<dyn Allocator>)>,
    pub registrations: u64,
    /// Since when each list has had no plugin.
    orphaned: BTreeMap<ResourceName, Instant>,
    allocations: Vec<Allocation<String>>,
    checkpoint: Vec<Allocation<String>>,
    /// A pod whose allocation stays after it has ended.
    kept_pod: Option<String>,
}

impl DeviceManager {
    pub fn healthy(&self, resource: &ResourceName) -> BTreeSet<DeviceId> {
        self.lists
            .get(resource)
            .into_iter()
            .flatten()
            .filter(|device| device.healthy)
            .map(|device| device.id.clone())
            .collect()
    }

    /// What a later plugin for the resource leaves behind: its own list, and our stream open.
    pub fn overrule(&mut self, resource: &ResourceName, healthy: usize) {
        let list = self.lists.get_mut(resource).into_iter().flatten();
        list.enumerate().for_each(|(at, device)| device.healthy = at < healthy);
    }

    pub fn stop(&mut self) {
        (self.up_since, self.allocations) = (None, self.checkpoint.clone());
        self.kept_pod = None;
        self.plugins.clear();
        self.lists.values_mut().for_each(Vec::clear);
    }

    fn is_awake(&self, after: Duration) -> bool {
        self.up_since.is_some_and(|since| since.elapsed() >= after)
    }
}

impl State {
    fn forget_ended_pods(&mut self) {
        let pods = &self.pods;
        let DeviceManager { allocations, kept_pod, .. } = &mut self.kubelet;
        allocations.retain(|held| {
            kept_pod.as_ref() == Some(&held.pod) || pods.get(&held.pod).is_some_and(|pod| pod.is_on_node())
        });
    }

    fn write_checkpoint(&mut self) {
        self.kubelet.checkpoint = self.kubelet.allocations.clone();
    }

    fn write_status(&mut self) {
        let DeviceManager { lists, plugins, orphaned, .. } = &mut self.kubelet;
        orphaned.retain(|name, _| !plugins.contains_key(name));
        for name in lists.keys().filter(|name| !plugins.contains_key(name)) {
            orphaned.entry(name.clone()).or_insert_with(Instant::now);
        }
        for (name, _) in orphaned.extract_if(.., |_, since| since.elapsed() >= GRACE) {
            lists.remove(&name);
        }
        for (name, list) in self.kubelet.lists.iter().filter(|_| self.api_is_up) {
            self.node.capacity.insert(name.clone(), list.len());
            self.node.allocatable.insert(name.clone(), self.kubelet.healthy(name).len());
        }
    }

    fn lose(&mut self, name: &str, why: &str) {
        let Some(pod) = self.pods.get_mut(name).filter(|pod| pod.is_on_node()) else { return };
        pod.stage = PodStage::Lost;
        if !pod.excused && !pod.deleting && !self.promises.is_upset() {
            self.promises.broken(format!("pod {name} was lost: {why}"));
        }
    }
}

/// Marks a resource's devices Unhealthy when its stream ends.
struct Connection<'a>(&'a Shared, ResourceName, u64);

impl Drop for Connection<'_> {
    fn drop(&mut self) {
        self.0.edit(|state| {
            if state.kubelet.plugins.get(&self.1).is_some_and(|(number, _)| *number == self.2) {
                state.kubelet.plugins.remove(&self.1);
                state
                    .kubelet
                    .lists
                    .entry(self.1.clone())
                    .or_default()
                    .iter_mut()
                    .for_each(|device| device.healthy = false);
            }
        });
    }
}

impl Seam {
    async fn ask<T>(&self, act: impl FnOnce(&mut State) -> T) -> Result<T, KubeletError> {
        self.step().await;
        self.world.lag(0..=2).await;
        self.world.peek(|state| state.kubelet.up_since.map(|_| act(state))).ok_or_else(down)
    }

    fn hides_holders(&self) -> bool {
        self.world.setup.sabotage == Some(Sabotage::HideHolders)
    }
}

fn down() -> KubeletError {
    KubeletError("cannot reach the kubelet".to_owned())
}

#[async_trait]
impl Kubelet for Seam {
    async fn serve(&self, mut endpoint: Endpoint) -> KubeletError {
        let name = endpoint.resource.clone();
        let register = self.ask(|state| {
            state.kubelet.registrations += 1;
            state
                .kubelet
                .plugins
                .insert(name.clone(), (state.kubelet.registrations, endpoint.allocator.clone()));
            state.kubelet.registrations
        });
        let Ok(number) = register.await else { return down() };
        let (_connection, _stream) = (Connection(&self.world, name.clone(), number), endpoint.open_stream());
        let is_current =
            |state: &State| state.kubelet.plugins.get(&name).is_some_and(|(current, _)| *current == number);
        let follow = async {
            loop {
                let list = endpoint.devices.borrow_and_update().clone();
                self.world.lag(2..=13).await;
                self.world.edit(|state| {
                    if is_current(state) {
                        tracing::debug!(
                            "world: {name} lists {}, {} Healthy",
                            list.len(),
                            list.iter().filter(|device| device.healthy).count()
                        );
                        state.kubelet.lists.insert(name.clone(), list);
                        state.write_checkpoint();
                    }
                });
                if endpoint.devices.changed().await.is_err() {
                    return;
                }
            }
        };
        tokio::select! {
            biased;
            () = self.world.until(|state| (!is_current(state)).then_some(())) => {}
            () = follow => {}
        }
        down()
    }

    async fn serve_claims(&self, preparer: Arc<dyn Preparer>) -> KubeletError {
        self.world.until(|state| state.kubelet.up_since).await;
        self.world.lag(1..=1000).await;
        preparer.note_registration(Ok(()));
        self.world.edit(|state| state.dra.preparer = Some((self.life, preparer)));
        std::future::pending().await
    }

    async fn allocatable(&self) -> Result<BTreeMap<ResourceName, BTreeSet<DeviceId>>, KubeletError> {
        self.ask(|state| {
            let all = state.kubelet.lists.keys().map(|name| (name.clone(), state.kubelet.healthy(name)));
            all.filter(|(_, healthy)| !healthy.is_empty()).collect()
        })
        .await
    }

    async fn in_use(&self) -> Result<Vec<Allocation<PodName>>, KubeletError> {
        self.ask(|state| {
            if !state.kubelet.is_awake(AMNESIA) || self.hides_holders() {
                return Vec::new();
            }
            state.forget_ended_pods();
            let shown = state
                .kubelet
                .allocations
                .iter()
                .filter(|held| state.pods.get(&held.pod).is_some_and(|pod| !pod.spec.in_init_container))
                .cloned();
            shown
                .map(|Allocation { pod, container, resource, device }| Allocation {
                    container,
                    pod: pod_name(&pod),
                    resource,
                    device,
                })
                .collect()
        })
        .await
    }

    fn remembered(&self) -> Result<BTreeSet<ResourceName>, KubeletError> {
        Ok(self.world.peek(|state| state.kubelet.lists.keys().cloned().collect()))
    }

    async fn checkpoint(&self) -> Result<Vec<Allocation<String>>, KubeletError> {
        self.step().await;
        Ok(if self.hides_holders() {
            Vec::new()
        } else {
            self.world.peek(|state| state.kubelet.checkpoint.clone())
        })
    }
}

/// Overwrites the Node's counts with its own at every tick.
pub(super) async fn report_status(world: Arc<Shared>) {
    world.lag(0..=10_000).await;
    loop {
        world.edit(|state| state.kubelet.up_since.map(|_| state.write_status()));
        sleep(STATUS_PERIOD).await;
    }
}

/// Starts a kubelet that is down. A pod whose device is not Healthy a second later is killed.
pub(super) async fn start(world: Arc<Shared>, spared: bool) {
    let life = world.edit(|state| {
        state.kubelet.up_since = Some(Instant::now());
        state.write_status();
        state.lives
    });
    sleep(READMISSION).await;
    world.edit(|state| {
        let is_orphan = |held: &&Allocation<String>| {
            state.pods.get(&held.pod).is_some_and(|pod| pod.is_on_node())
                && !state.kubelet.healthy(&held.resource).contains(&held.device)
        };
        let orphans: Vec<_> =
            state.kubelet.allocations.iter().filter(is_orphan).map(|held| held.pod.clone()).collect();
        let was_attended =
            state.agent.as_ref().is_some_and(|agent| agent.number == life && agent.terminate.is_some());
        for name in orphans.iter().filter(|_| state.kubelet.is_awake(READMISSION)) {
            state.pods.entry(name.clone()).and_modify(|pod| pod.stage = PodStage::Lost);
            if was_attended && !spared && !state.host.outlived.contains(name) {
                state
                    .promises
                    .broken(format!("a restarted kubelet killed pod {name}, whose device was not Healthy"));
            }
        }
    });
}

/// Admits bound pods, one at a time.
pub(super) async fn admit(world: Arc<Shared>) {
    let next = |state: &mut State| {
        let bound = state
            .pods
            .iter()
            .find(|(_, pod)| pod.stage == PodStage::Bound)
            .filter(|_| state.kubelet.is_awake(Duration::ZERO));
        bound.map(|(name, pod)| (name.clone(), pod.resource()))
    };
    loop {
        let (name, resource) = world.until(next).await;
        world.lag(5..=150).await;
        if world.setup.kubelet_keeps_last_pod {
            world.peek(|state| state.kubelet.kept_pod = Some(name.clone()));
        }
        let granted = match resource {
            Some(resource) => allocate(&world, &name, resource).await,
            None => Ok(()),
        };
        world.edit(|state| match granted {
            Ok(()) => {
                state
                    .pods
                    .get_mut(&name)
                    .filter(|pod| pod.stage == PodStage::Bound)
                    .into_iter()
                    .for_each(|pod| pod.stage = PodStage::Admitted);
                tokio::spawn(run_pod(world.clone(), name));
            }
            Err(why) => state.lose(&name, &why),
        });
    }
}

async fn allocate(world: &Shared, pod: &str, resource: ResourceName) -> Result<(), String> {
    let plugin = |state: &mut State| {
        state.kubelet.plugins.get(&resource).map(|(_, plugin)| plugin.clone()).ok_or("the plugin is gone")
    };
    let free: Vec<_> = world.peek(|state| {
        state.forget_ended_pods();
        let is_free = |id: &DeviceId| {
            !state.kubelet.allocations.iter().any(|held| held.resource == resource && held.device == *id)
        };
        state.kubelet.healthy(&resource).into_iter().filter(is_free).collect()
    });
    let fallback = free.first().ok_or("no healthy device is free")?;
    let device = world
        .peek(plugin)?
        .prefer(&resource, &free, &[], 1)
        .into_iter()
        .find(|id| free.contains(id))
        .unwrap_or(fallback.clone());
    world.lag(1..=20).await;
    world.peek(plugin)?.allocate(&resource, std::slice::from_ref(&device))?;
    world.lag(4..=28).await;
    world.edit(|state| {
        // Its connection may have closed meanwhile, which keeps the list.
        let list =
            state.kubelet.lists.get(&resource).filter(|_| state.kubelet.plugins.contains_key(&resource));
        if list.is_some_and(|list| !list.is_empty() && list.iter().all(|listed| listed.id != device))
            && !state.promises.kubelet_is_new()
        {
            state
                .promises
                .broken(format!("the kubelet crashed: {device} left the list while it was being allocated"));
        }
        if state.kubelet.up_since.is_none() || !state.kubelet.plugins.contains_key(&resource) {
            return Err("the kubelet or the plugin stopped during the call".to_owned());
        }
        tracing::debug!("world: pod {pod} is given {device}");
        world.judge_grant(state, pod, &device);
        state.pods.entry(pod.to_owned()).and_modify(|pod| pod.device = Some(device.clone()));
        state.kubelet.allocations.push(Allocation {
            pod: pod.to_owned(),
            container: String::new(),
            resource,
            device,
        });
        state.write_checkpoint();
        Ok(())
    })
}

pub(super) async fn run_pod(world: Arc<Shared>, name: String) {
    world.lag(600..=2200).await;
    let started = world.edit(|state| {
        let pod = state.pods.get_mut(&name).filter(|pod| pod.stage == PodStage::Admitted)?;
        pod.stage = PodStage::Running;
        Some((pod.spec.clone(), pod.device.clone()))
    });
    let Some((spec, device)) = started else { return };
    let pid = device
        .filter(|_| spec.has_process)
        .and_then(|device| world.machine(|machine| machine.hold(&device.physical(), &name).ok()));
    let stopped = world.until(|state| {
        state.pods.get(&name).is_none_or(|pod| pod.deleting || !pod.is_on_node()).then_some(())
    });
    drop(tokio::time::timeout(spec.lifetime.unwrap_or(Duration::from_secs(86_400)), stopped).await);
    // The process of a pod that was deleted by force outlives every record of it.
    world.lag(if world.peek(|state| state.pods.contains_key(&name)) { 50..=500 } else { 2000..=3000 }).await;
    let is_other =
        |process: &gpuwright_model::Process| Some(process.pid) != pid || process.name.as_ref() != Some(&name);
    world.machine(|machine| machine.gpus.iter_mut().for_each(|gpu| gpu.processes.retain(is_other)));
    world.edit(|state| {
        state.pods.get_mut(&name).filter(|pod| pod.is_on_node()).map(|pod| pod.stage = PodStage::Ended)
    });
}
