//! Layout changes under a stream of pods, on the real cluster. GPU 0 keeps its layout while GPU 1 alternates between two.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::StreamExt;
use gpuwright_api::Reason;
use gpuwright_kubelet::Kubelet;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::api::ListParams;
use kube::runtime::{WatchStreamExt, watcher};
use tokio::time::sleep;

use crate::{Cluster, Running, TestNode};

pub const GPUS: &str = "h100-sxm-80gb:2";

/// The two layouts share no instance ID, so a UUID that is destroyed stays away for a whole change.
pub const CONFIGS: &str = "
version: v1
mig-configs:
  halves:
    - {devices: [0], mig-enabled: true, mig-devices: {1g.10gb: 7}}
    - {devices: [1], mig-enabled: true, mig-devices: {3g.40gb: 2}}
  thirds:
    - {devices: [0], mig-enabled: true, mig-devices: {1g.10gb: 7}}
    - {devices: [1], mig-enabled: true, mig-devices: {2g.20gb: 3}}
";

/// One of [`CONFIGS`], with the resource that only it offers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Target {
    pub config: &'static str,
    pub resource: &'static str,
}

pub const HALVES: Target = Target { config: "halves", resource: "nvidia.com/mig-3g.40gb" };
pub const THIRDS: Target = Target { config: "thirds", resource: "nvidia.com/mig-2g.20gb" };
/// The order in which a node that starts at [`HALVES`] changes.
pub const TARGETS: [Target; 2] = [THIRDS, HALVES];

/// The resource of the GPU that never changes.
pub const STEADY: &str = "nvidia.com/mig-1g.10gb";

/// Runs for about a second, and fails if its device is ever missing from the machine.
const WORK: &str = r#"for i in 1 2 3 4 5 6 7 8 9 10; do grep -q "${NVIDIA_VISIBLE_DEVICES:?}" /sim/machine.json || exit 42; sleep 0.1; done"#;

#[derive(Clone, Copy)]
enum AgentFault {
    None,
    Restart,
    Kill,
}

const FAULTS_IN_FIVE_CHANGES: [AgentFault; 5] =
    [AgentFault::Restart, AgentFault::Kill, AgentFault::None, AgentFault::None, AgentFault::None];

fn start_agent(cluster: &Cluster) -> Result<Running> {
    let path = cluster.path("config.yaml");
    std::fs::write(&path, CONFIGS)?;
    cluster.start_agent(&["--mig-config-file", &path.to_string_lossy()])
}

/// A resource version. It orders what happens to pods, however late a watch delivers it.
type Revision = u64;

fn revision(resource_version: Option<String>) -> Result<Revision> {
    Ok(resource_version.context("there is no resource version")?.parse()?)
}

async fn current_revision(cluster: &Cluster) -> Result<Revision> {
    revision(cluster.pods().list_metadata(&ListParams::default().limit(1)).await?.metadata.resource_version)
}

/// Waits until the kubelet has this agent's devices of the GPU that never changes.
async fn wait_until_served(cluster: &Cluster, agent: &Running) -> Result<()> {
    agent.logs(&format!("{STEADY} is registered with the kubelet")).await?;
    let kubelet = cluster.kubelet();
    let has_devices = async || {
        let healthy = kubelet.allocatable().await?;
        Ok(healthy.keys().any(|name| name.to_string() == STEADY).then_some(()))
    };
    cluster.until("the kubelet to take the device list", has_devices).await
}

#[derive(Debug, Default)]
pub struct Churn {
    pub restarts: usize,
    pub kills: usize,
    pub pods_done: usize,
    /// Failed with `UnexpectedAdmissionError`.
    pub pods_lost: usize,
    /// Failed with `UnexpectedAdmissionError`, having been bound or admitted between a SIGKILL and the next registration.
    pub pods_lost_to_kills: usize,
    pub held_destroyed: usize,
    pub kubelet_crashed: bool,
}

impl Churn {
    pub fn is_clean(&self) -> bool {
        self.pods_lost == 0 && self.held_destroyed == 0 && !self.kubelet_crashed
    }
}

#[derive(Default)]
pub struct PodCounts {
    pub done: Cell<usize>,
    pub destroyed: Cell<usize>,
    /// From when each lost pod was bound to when it failed.
    pub lost: RefCell<Vec<RangeInclusive<Revision>>>,
}

pub async fn churn(cluster: &Cluster, changes: usize, seed: u64) -> Result<Churn> {
    let mut agent = start_agent(cluster)?;
    let kubelet = cluster.kubelet_pid(1);
    cluster.reach("halves").await?;
    let pod_counts = PodCounts::default();
    let mut churn = Churn::default();
    let mut downtimes = Vec::new();
    let change = async {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut faults = Vec::new();
        for Target { config, .. } in TARGETS.into_iter().cycle().take(changes) {
            if faults.is_empty() {
                faults.extend(FAULTS_IN_FIVE_CHANGES);
                random.shuffle(&mut faults);
            }
            sleep(Duration::from_millis(random.u64(..2500))).await;
            cluster.select(config).await?;
            sleep(Duration::from_millis(random.u64(..400))).await;
            match faults.pop() {
                Some(AgentFault::Restart) => {
                    ensure!(agent.terminate().await?.success());
                    agent = start_agent(cluster)?;
                    churn.restarts += 1;
                }
                Some(AgentFault::Kill) => {
                    let killed = current_revision(cluster).await?;
                    agent.kill().await?;
                    agent = start_agent(cluster)?;
                    churn.kills += 1;
                    wait_until_served(cluster, &agent).await?;
                    downtimes.push(killed..=current_revision(cluster).await?);
                }
                Some(AgentFault::None) | None => {}
            }
            cluster.reports(Reason::Configured).await?;
        }
        // The last pods get to end, and to fail if they are going to.
        let done = pod_counts.done.get();
        cluster
            .until("more pods to end", async || Ok((pod_counts.done.get() >= done + 8).then_some(())))
            .await
    };
    // Each resource of the changing GPU has more pods than devices, so some always wait.
    let missing = [vec![STEADY; 3], vec![THIRDS.resource; 4], vec![HALVES.resource; 3]].concat();
    tokio::select! {
        changed = change => changed?,
        failed = supply_pods(cluster, missing, &pod_counts) => failed?,
    }
    let lost = pod_counts.lost.take();
    let during_downtime = |pod: &&RangeInclusive<Revision>| {
        downtimes.iter().any(|downtime| pod.start() <= downtime.end() && downtime.start() <= pod.end())
    };
    let pods_lost_to_kills = lost.iter().filter(during_downtime).count();
    Ok(Churn {
        pods_done: pod_counts.done.get(),
        pods_lost: lost.len() - pods_lost_to_kills,
        pods_lost_to_kills,
        held_destroyed: pod_counts.destroyed.get(),
        kubelet_crashed: cluster.kubelet_pid(1) != kubelet,
        ..churn
    })
}

/// Keeps a pod for each resource in `missing`, and replaces it as it ends.
pub async fn supply_pods(cluster: &Cluster, mut missing: Vec<&str>, pod_counts: &PodCounts) -> Result<()> {
    let mut live = BTreeMap::<String, (&str, Option<Revision>)>::new();
    let mut created = 0;
    let mut events =
        watcher(cluster.pods(), watcher::Config::default()).default_backoff().applied_objects().boxed();
    loop {
        for resource in missing.drain(..) {
            created += 1;
            live.insert(format!("job-{created}"), (resource, None));
            cluster.create_job(&format!("job-{created}"), resource, WORK).await?;
        }
        let Some(Ok(pod)): Option<Result<Pod, _>> = events.next().await else { continue };
        let name = pod.name_any();
        let now = revision(pod.resource_version())?;
        let status = pod.status.unwrap_or_default();
        if pod.spec.is_none_or(|spec| spec.node_name.is_none()) {
            continue;
        }
        let Some((resource, bound)) = live.get_mut(&name) else { continue };
        let bound = *bound.get_or_insert(now);
        match (status.phase.as_deref(), status.reason.as_deref()) {
            (Some("Succeeded"), _) => pod_counts.done.set(pod_counts.done.get() + 1),
            (Some("Failed"), Some(reason)) => {
                eprintln!("{name} ({resource}): {reason}: {}", status.message.unwrap_or_default());
                pod_counts.lost.borrow_mut().push(bound..=now);
            }
            (Some("Failed"), None) => {
                eprintln!(
                    "{name} ({resource}) failed: {:?}",
                    status.container_statuses.into_iter().flatten().next().map(|container| container.state)
                );
                pod_counts.destroyed.set(pod_counts.destroyed.get() + 1);
            }
            _ => continue,
        }
        missing.push(resource);
        live.remove(&name);
        cluster.delete_pod(&name).await?;
    }
}
