//! The soak's pods. Each writes down its device while it runs, and an observer compares that with the machine.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use gpuwright_model::MigMode;
use gpuwright_sim::Machine;
use gpuwright_testbed::claims::phase;
use gpuwright_testbed::{Cluster, TestNode};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::desired::FOR_VMS;
use super::{NODES, simulator};

/// Only dynamic MIG gives `mig-1g.20gb` and `mig-4g.40gb`.
const RESOURCES: [&str; 9] = [
    "gpu",
    "gpu.shared",
    "mig-1g.10gb",
    "mig-1g.10gb.shared",
    "mig-1g.20gb",
    "mig-2g.20gb",
    "mig-3g.40gb",
    "mig-4g.40gb",
    FOR_VMS,
];
const PODS_FOR_EACH: usize = 3;

#[derive(Default)]
pub struct Pods {
    /// By resource, the pods that ran to their end.
    pub done: RefCell<BTreeMap<String, usize>>,
    /// The pods whose device had a second owner, or was changed.
    pub disturbed: RefCell<BTreeSet<String>>,
    /// Each lost pod's node, and the time from when the pod was last seen unbound to when it was seen failed.
    lost: RefCell<Vec<(String, RangeInclusive<Instant>)>>,
}

fn pod(name: &str, resource: &str, seconds: u8, tolerates_everything: bool) -> Result<Pod> {
    let script = format!(
        "id=$(env | sed -n 's/^PCI_RESOURCE_.*=//p'); trap 'rm /owners/{name}' EXIT; trap 'exit 1' TERM; \
         echo ${{id:-${{NVIDIA_VISIBLE_DEVICES:?}}}} {resource} >/owners/{name}; sleep {seconds} & wait"
    );
    let container = json!({
        "name": "work", "image": "localhost/busybox:1", "command": ["sh", "-c", script],
        "resources": {"limits": {format!("nvidia.com/{resource}"): "1"}}, "volumeMounts": [{"name": "owners", "mountPath": "/owners"}],
    });
    let volume = json!({"name": "owners", "hostPath": {"path": "/owners", "type": "DirectoryOrCreate"}});
    let spec = json!({
        "restartPolicy": "Never",
        "automountServiceAccountToken": false,
        "tolerations": tolerates_everything.then(|| json!([{"operator": "Exists"}])),
        "containers": [container],
        "volumes": [volume],
    });
    Ok(serde_json::from_value(
        json!({"metadata": {"name": name, "labels": {"resource": resource}}, "spec": spec}),
    )?)
}

async fn print_agents_log(cluster: &Cluster, node: &str) {
    let number = node.trim_start_matches("node-").parse().unwrap_or_default();
    let script = "tail -n 15 /var/log/containers/gpuwright-agent-*.log";
    match cluster.on_nth_node(number, script).await {
        Ok(log) => eprint!("{log}"),
        Err(error) => eprintln!("{node}'s agent has no log: {error:#}"),
    }
}

/// Healing evicts the pods of a faulty GPU.
fn is_evicted(pod: &Pod) -> bool {
    let mut conditions = pod.status.iter().flat_map(|status| status.conditions.iter().flatten());
    conditions.any(|condition| condition.reason.as_deref() == Some("EvictionByEvictionAPI"))
}

/// What a pod or a VM could be using.
fn usable(machine: &Machine) -> BTreeSet<String> {
    let gpus = machine.indices().filter_map(|index| machine.describe(index).ok());
    let devices =
        gpus.flat_map(|gpu| gpu.device_ids().skip((gpu.mode() == MigMode::On).into()).collect::<Vec<_>>());
    let bus = machine.bus();
    let cards = bus.gpus().filter(|card| card.is_on_vfio()).map(|card| card.address.to_string());
    devices.map(|id| id.to_string()).chain(cards).collect()
}

impl Pods {
    /// Replaces each pod as it ends, whether or not the API server has been away.
    pub async fn supply(&self, cluster: &Cluster, mut random: Rng) -> Result<()> {
        let mut unbound = BTreeMap::<String, Instant>::new();
        let mut created = 0;
        loop {
            sleep(Duration::from_millis(400)).await;
            let asked = Instant::now();
            let Ok(pods) = cluster.pods().list(&Default::default()).await else { continue };
            for pod in &pods {
                let name = pod.name_any();
                let Some(node) = pod.spec.as_ref().and_then(|spec| spec.node_name.clone()) else {
                    unbound.insert(name, asked);
                    continue;
                };
                if !["Succeeded", "Failed"].contains(&phase(pod)) {
                    continue;
                }
                if let Err(error) = cluster.delete_pod(&name).await {
                    tracing::debug!("{name} is deleted in the next round: {error:#}");
                }
                let Some(since) = unbound.remove(&name) else { continue };
                if phase(pod) == "Succeeded" {
                    *self.done.borrow_mut().entry(pod.labels()["resource"].clone()).or_default() += 1;
                    continue;
                }
                if is_evicted(pod) {
                    continue;
                }
                let status = pod.status.clone().unwrap_or_default();
                let end = status
                    .container_statuses
                    .into_iter()
                    .flatten()
                    .find_map(|container| container.state?.terminated?.message);
                tracing::warn!("{name} failed on {node}: {}", status.message.or(end).unwrap_or_default());
                self.lost.borrow_mut().push((node.clone(), since..=Instant::now()));
                print_agents_log(cluster, &node).await;
            }
            for resource in RESOURCES {
                if pods.iter().filter(|pod| pod.labels()["resource"] == resource).count() < PODS_FOR_EACH {
                    created += 1;
                    let name = format!("job-{created}");
                    unbound.insert(name.clone(), Instant::now());
                    let pod = pod(&name, resource, random.u8(1..10), random.bool())?;
                    if let Err(error) = cluster.pods().create(&Default::default(), &pod).await {
                        tracing::debug!("{name} is replaced in the next round: {error}");
                    }
                }
            }
        }
    }

    pub async fn watch_owners(&self, cluster: &Cluster) -> Result<()> {
        for node in NODES.into_iter().cycle() {
            let read = || {
                let files = fs::read_dir(cluster.path(&format!("node-{node}/owners")))
                    .into_iter()
                    .flatten()
                    .flatten();
                let owner = |file: fs::DirEntry| {
                    let text = fs::read_to_string(file.path()).ok()?;
                    let (device, resource) = text.strip_suffix('\n')?.split_once(' ')?;
                    Some((
                        file.file_name().display().to_string(),
                        device.to_owned(),
                        resource.ends_with(".shared"),
                    ))
                };
                files.filter_map(owner).collect::<BTreeSet<_>>()
            };
            // Only a pod that ran both before and after the scan of the machine ran during it.
            let before = read();
            let usable = usable(&simulator(cluster, node)?.snapshot()?);
            let after = read();
            let owners: Vec<_> = before.intersection(&after).collect();
            for (pod, device, shares) in &owners {
                let is_other_owner = |(other, other_device, other_shares): &&&(String, String, bool)| {
                    other != pod && other_device == device && !(*shares && *other_shares)
                };
                let other_owner = owners.iter().find(is_other_owner);
                if (other_owner.is_some() || !usable.contains(device))
                    && self.disturbed.borrow_mut().insert(pod.clone())
                {
                    eprintln!(
                        "{pod} on node-{node} has {device}, beside {other_owner:?}, and the machine has {usable:?}"
                    );
                }
            }
            sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }

    /// How many pods were lost outside the downtimes of their node, and how many inside.
    pub fn losses(&self, downtimes: &[(u32, RangeInclusive<Instant>)]) -> (usize, usize) {
        let is_excused = |(node, lifetime): &&(String, RangeInclusive<Instant>)| {
            downtimes.iter().any(|(number, downtime)| {
                *node == format!("node-{number}")
                    && lifetime.start() <= downtime.end()
                    && downtime.start() <= lifetime.end()
            })
        };
        let excused = self.lost.borrow().iter().filter(is_excused).count();
        (self.lost.borrow().len() - excused, excused)
    }
}
