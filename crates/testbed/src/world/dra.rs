//! Stand-ins for the scheduler's and the kubelet's parts in DRA. The scheduler knows only what the slices say.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use gpuwright_agent::{ClusterError, DraApi, Pool};
use gpuwright_kubelet::Preparer;
use gpuwright_model::{ClaimName, DRA_DRIVER, DeviceId, DraFeatures};
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::state::{PodSpec, PodStage, Seam, Shared, State};
use super::{World, kubelet};

#[derive(Default)]
pub(super) struct Dra {
    pub features: DraFeatures,
    pub slices: Vec<Value>,
    unwritten: Option<Vec<Value>>,
    /// The kinds that did not fit, until something is given back.
    full: BTreeSet<String>,
    pub pool: watch::Sender<Pool>,
    /// With the agent's life.
    pub preparer: Option<(u64, Arc<dyn Preparer>)>,
    /// By the name of the claim, which is its pod's and its UID, the device as its slice had it.
    allocated: BTreeMap<String, Value>,
}

impl Dra {
    fn release(&mut self, claim: &str) {
        self.allocated.remove(claim);
        self.full.clear();
    }
}

fn list(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// By counter set and counter.
fn amounts<'a>(sets: impl Iterator<Item = &'a Value>, name: &str) -> BTreeMap<(String, String), u64> {
    let mut sums = BTreeMap::new();
    for set in sets {
        for (counter, amount) in set["counters"].as_object().into_iter().flatten() {
            let amount = amount["value"].as_str().and_then(|text| text.parse().ok()).unwrap_or(u64::MAX);
            *sums.entry((set[name].to_string(), counter.clone())).or_default() += amount;
        }
    }
    sums
}

/// The first device of a kind, `gpu` or a profile, that the slices allow beside those that are `taken`.
pub fn first_fit<'a>(slices: &'a [Value], taken: &[&Value], kind: &str) -> Option<&'a Value> {
    let devices = || slices.iter().flat_map(|slice| list(&slice["devices"]));
    let supply = amounts(slices.iter().flat_map(|slice| list(&slice["sharedCounters"])), "name");
    let is_taken = |device: &&Value| taken.iter().any(|other| other["name"] == device["name"]);
    let used: Vec<_> = devices().filter(is_taken).collect();
    let fits = |device: &&Value| {
        let all = used.iter().chain([device]).flat_map(|device| list(&device["consumesCounters"]));
        amounts(all, "counterSet")
            .iter()
            .all(|(counter, amount)| supply.get(counter).is_some_and(|most| amount <= most))
    };
    let is_meant =
        |device: &&Value| ["type", "profile"].iter().any(|name| device["attributes"][name]["string"] == kind);
    devices().filter(is_meant).filter(|device| device["taints"].is_null() && !is_taken(device)).find(fits)
}

#[async_trait]
impl DraApi for Seam {
    fn pool(&self) -> watch::Receiver<Pool> {
        self.world.peek(|state| {
            state.dra.pool.send_replace(Pool { features: Some(Ok(state.dra.features)), ..Pool::default() });
            state.dra.pool.subscribe()
        })
    }

    fn publish(&self, slices: Vec<Value>) {
        self.world.edit(|state| {
            state.dra.unwritten = Some(slices).filter(|slices| *slices != state.dra.slices);
            state.dra.pool.send_modify(|pool| pool.is_current = state.dra.unwritten.is_none());
        });
        let (world, life) = (self.world.clone(), self.life);
        tokio::spawn(async move {
            world.lag(1..=20).await;
            world.until(|state| state.api_is_up.then_some(())).await;
            world.edit(|state| {
                let is_alive = state.agent.as_ref().is_some_and(|agent| agent.number == life);
                let Some(slices) = state.dra.unwritten.take_if(|_| is_alive) else { return };
                (state.dra.slices, state.writes) = (slices, state.writes + 1);
                state.dra.pool.send_modify(|pool| pool.is_current = true);
                state.dra.full.clear();
            });
        });
    }

    async fn claim(&self, ClaimName { name, .. }: &ClaimName) -> Result<Value, ClusterError> {
        self.request(|state| {
            let missing = || ClusterError { message: format!("there is no claim {name}"), status: Some(404) };
            let device = &state.dra.allocated.get(name).ok_or_else(missing)?["name"];
            let results = [json!({"driver": DRA_DRIVER, "pool": "node-1", "request": "gpu", "device": device})];
            Ok(json!({"metadata": {"uid": name}, "status": {"allocation": {"devices": {"results": results}}}}))
        })
        .await
    }
}

impl Shared {
    /// `None` if the call fails, or the agent or the kubelet ends during it.
    async fn call_driver<T, F>(&self, call: impl FnOnce(Arc<dyn Preparer>) -> F) -> Option<T>
    where
        F: Future<Output = Result<T, String>>,
    {
        let connection = |state: &mut State| {
            let (life, preparer) = state.dra.preparer.clone()?;
            Some((life, state.kubelet.up_since?, preparer))
                .filter(|_| state.agent.as_ref().is_some_and(|agent| agent.number == life))
        };
        let (life, since, preparer) = self.until(connection).await;
        let broken = self
            .until(|state| connection(state).is_none_or(|now| (now.0, now.1) != (life, since)).then_some(()));
        tokio::select! {
            biased;
            () = broken => None,
            outcome = call(preparer) => outcome.ok(),
        }
    }
}

impl World {
    pub fn set_dra_features(&self, features: DraFeatures) {
        self.0.edit(|state| state.dra.features = features);
    }

    pub fn slices(&self) -> Vec<Value> {
        self.0.peek(|state| state.dra.slices.clone())
    }

    /// A pod with a claim for one device of a kind. With `is_forgotten` the kubelet never unprepares it.
    pub fn add_claim(&self, name: &str, kind: &str, spec: PodSpec, is_forgotten: bool) {
        tokio::spawn(live(self.0.clone(), name.to_owned(), kind.to_owned(), spec, is_forgotten));
    }

    /// The pod and its claim leave the API server at once, and its container ends some seconds later.
    pub fn force_delete_claim(&self, name: &str) {
        self.0.edit(|state| {
            state.dra.release(name);
            state.pods.get_mut(name).map(|pod| pod.is_unlisted = true)
        });
    }
}

async fn live(world: Arc<Shared>, name: String, kind: String, spec: PodSpec, is_forgotten: bool) {
    let allocate = |state: &mut State| {
        let Dra { slices, allocated, full, .. } =
            Some(&mut state.dra).filter(|dra| state.api_is_up && !dra.full.contains(&kind))?;
        let device = first_fit(slices, &allocated.values().collect::<Vec<_>>(), &kind).cloned();
        full.extend(device.is_none().then(|| kind.clone()));
        Some(allocated.insert(name.clone(), device?))
    };
    world.until(allocate).await;
    world.lag(5..=300).await;
    world.edit(|state| state.add_pod(&name, PodSpec { has_claim: true, ..spec }, PodStage::Admitted));
    world.lag(5..=3000).await;
    let claim = ClaimName { namespace: "default".to_owned(), name: name.clone() };
    let is_unwanted =
        |state: &mut State| state.pods.get(&name).is_none_or(|pod| pod.deleting || pod.is_unlisted);
    while !world.peek(is_unwanted) {
        let Some(devices) = world
            .call_driver(|driver| {
                let (name, claim) = (&name, &claim);
                async move { driver.prepare(name, claim).await }
            })
            .await
        else {
            world.lag(100..=2000).await;
            continue;
        };
        world.edit(|state| start(&world, state, &name, &devices[0].1));
        let mut run = std::pin::pin!(kubelet::run_pod(world.clone(), name.clone()));
        let forced =
            world.until(|state| state.pods.get(&name).is_none_or(|pod| pod.is_unlisted).then_some(()));
        tokio::select! {
            biased;
            () = &mut run => break,
            () = forced => {}
        }
        if timeout(Duration::from_secs(3), &mut run).await.is_err() {
            world.until(|state| state.kubelet.up_since).await;
            world.edit(|state| state.pods.get_mut(&name).map(|pod| pod.deleting = true));
            run.await;
        }
    }
    world.edit(|state| state.pods.get_mut(&name).map(|pod| pod.stage = PodStage::Ended));
    while !is_forgotten
        && world
            .call_driver(|driver| {
                let name = &name;
                async move { driver.unprepare(name).await }
            })
            .await
            .is_none()
    {
        sleep(Duration::from_millis(500)).await;
    }
    world.edit(|state| {
        state.dra.release(&name);
        state.host.log.push(format!("claim {name} has ended"));
    });
}

/// As the runtime would, by the CDI spec alone.
fn start(world: &Shared, state: &mut State, pod: &str, cdi_name: &str) {
    let devices =
        state.host.cdi.values().flat_map(|spec| list(&spec["devices"]).map(move |device| (spec, device)));
    let named = devices.filter(|(spec, device)| {
        json!(cdi_name) == format!("{}={}", text(&spec["kind"]), text(&device["name"]))
    });
    let mut lines = named.map(|(_, device)| text(&device["containerEdits"]["env"][0]));
    let found = lines.find_map(|line| Some(DeviceId::new(line.split_once('=')?.1)));
    drop(lines);
    let Some(device) = found else {
        return state.promises.broken(format!("no CDI spec has {cdi_name}"));
    };
    world.judge_grant(state, pod, &device);
    state.pods.entry(pod.to_owned()).and_modify(|pod| pod.device = Some(device));
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}
