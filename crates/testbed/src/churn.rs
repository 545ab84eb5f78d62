//! Layout changes under a stream of pods, on the real cluster. GPU 0 keeps its layout while GPU 1 alternates between two.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::{Result, ensure};
use futures::StreamExt;
use gpuwright_api::Reason;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use kube::runtime::{WatchStreamExt, watcher};
use tokio::time::{Instant, sleep};

use crate::{Cluster, Running, Stage};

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
pub const WISHES: [(&str, &str); 2] =
    [("thirds", "nvidia.com/mig-2g.20gb"), ("halves", "nvidia.com/mig-3g.40gb")];
pub const STEADY: &str = "nvidia.com/mig-1g.10gb";

/// Runs for about a second, and fails if its device is ever missing from the machine.
const WORK: &str = r#"for i in 1 2 3 4 5 6 7 8 9 10; do grep -q "${NVIDIA_VISIBLE_DEVICES:?}" /sim/machine.json || exit 42; sleep 0.1; done"#;

fn start_agent(cluster: &Cluster) -> Result<Running> {
    let path = cluster.path("config.yaml");
    std::fs::write(&path, CONFIGS)?;
    cluster.start_agent(&["--mig-config-file", &path.to_string_lossy()])
}

#[derive(Debug, Default)]
pub struct Churn {
    pub restarts: usize,
    pub kills: usize,
    pub pods_done: usize,
    /// Failed with `UnexpectedAdmissionError`.
    pub pods_lost: usize,
    /// The same, bound or admitted between a SIGKILL and the next registration.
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
pub struct Tally {
    pub done: Cell<usize>,
    pub destroyed: Cell<usize>,
    /// From when each lost pod was seen bound to when it was seen failed.
    pub lost: RefCell<Vec<RangeInclusive<Instant>>>,
}

pub async fn churn(cluster: &Cluster, changes: usize, seed: u64) -> Result<Churn> {
    let (mut agent, kubelet) = (start_agent(cluster)?, cluster.kubelet_pid(1));
    cluster.reach("halves").await?;
    let (tally, mut churn, mut gaps) = (Tally::default(), Churn::default(), Vec::new());
    let change = async {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut fates = Vec::new();
        for (config, _) in WISHES.into_iter().cycle().take(changes) {
            // Of every five changes, one gets a restart and one a kill.
            if fates.is_empty() {
                fates.extend(0..5);
                random.shuffle(&mut fates);
            }
            sleep(Duration::from_millis(random.u64(..2500))).await;
            cluster.select(config).await?;
            sleep(Duration::from_millis(random.u64(..400))).await;
            match fates.pop() {
                Some(0) => {
                    ensure!(agent.terminate().await?.success());
                    (agent, churn.restarts) = (start_agent(cluster)?, churn.restarts + 1);
                }
                Some(1) => {
                    let killed = Instant::now();
                    agent.kill().await?;
                    (agent, churn.kills) = (start_agent(cluster)?, churn.kills + 1);
                    agent.logs("is registered with the kubelet").await?;
                    gaps.push(killed..=Instant::now());
                }
                _ => {}
            }
            cluster.reports(Reason::Configured).await?;
        }
        // The last pods get to end, and to fail if they are going to.
        let done = tally.done.get();
        cluster.until("more pods to end", async || Ok((tally.done.get() >= done + 8).then_some(()))).await
    };
    // Each resource of the changing GPU has more pods than devices, so some always wait.
    let due = [vec![STEADY; 3], vec![WISHES[0].1; 4], vec![WISHES[1].1; 3]].concat();
    tokio::select! {
        changed = change => changed?,
        failed = supply_pods(cluster, due, &tally) => failed?,
    }
    let lost = tally.lost.take();
    let in_gap = |pod: &&RangeInclusive<Instant>| {
        gaps.iter().any(|gap| pod.start() <= gap.end() && gap.start() <= pod.end())
    };
    let pods_lost_to_kills = lost.iter().filter(in_gap).count();
    Ok(Churn {
        pods_done: tally.done.get(),
        pods_lost: lost.len() - pods_lost_to_kills,
        pods_lost_to_kills,
        held_destroyed: tally.destroyed.get(),
        kubelet_crashed: cluster.kubelet_pid(1) != kubelet,
        ..churn
    })
}

/// Keeps a pod for each resource in `due`, and replaces it as it ends.
pub async fn supply_pods(cluster: &Cluster, mut due: Vec<&str>, tally: &Tally) -> Result<()> {
    let (mut live, mut created) = (BTreeMap::<String, (&str, Option<Instant>)>::new(), 0);
    let mut events =
        watcher(cluster.pods(), watcher::Config::default()).default_backoff().applied_objects().boxed();
    loop {
        for resource in due.drain(..) {
            created += 1;
            live.insert(format!("job-{created}"), (resource, None));
            cluster.create_job(&format!("job-{created}"), resource, WORK).await?;
        }
        let Some(Ok(pod)): Option<Result<Pod, _>> = events.next().await else { continue };
        let (name, status) = (pod.name_any(), pod.status.unwrap_or_default());
        let Some((resource, bound)) =
            live.get_mut(&name).filter(|_| pod.spec.is_some_and(|spec| spec.node_name.is_some()))
        else {
            continue;
        };
        let bound = *bound.get_or_insert_with(Instant::now);
        match (status.phase.as_deref(), status.reason.as_deref()) {
            (Some("Succeeded"), _) => tally.done.set(tally.done.get() + 1),
            (Some("Failed"), Some(reason)) => {
                eprintln!("{name} ({resource}): {reason}: {}", status.message.unwrap_or_default());
                tally.lost.borrow_mut().push(bound..=Instant::now());
            }
            (Some("Failed"), None) => {
                eprintln!(
                    "{name} ({resource}) failed: {:?}",
                    status.container_statuses.into_iter().flatten().next().map(|it| it.state)
                );
                tally.destroyed.set(tally.destroyed.get() + 1);
            }
            _ => continue,
        }
        due.push(resource);
        live.remove(&name);
        cluster.delete_pod(&name).await?;
    }
}
