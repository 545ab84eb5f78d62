//! The soak's pods. Each writes down its device while it runs, and an observer compares that with the machine.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::ops::RangeInclusive;
use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use gpuwright_model::MigMode;
use gpuwright_sim::Machine;
use gpuwright_testbed::claims::phase;
use gpuwright_testbed::{Cluster, Stage};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use serde_json::json;
use tokio::time::{Instant, sleep};

use super::wish::FOR_VMS;
use super::{NODES, simulator};

const RESOURCES: [&str; 7] =
    ["gpu", "gpu.shared", "mig-1g.10gb", "mig-1g.10gb.shared", "mig-2g.20gb", "mig-3g.40gb", FOR_VMS];
const PODS_FOR_EACH: usize = 3;

#[derive(Default)]
pub struct Pods {
    pub done: Cell<usize>,
    /// Those whose device had a second owner, or was changed.
    pub wronged: RefCell<BTreeSet<String>>,
    /// With its node, from when each was last seen unbound to when it was seen failed.
    lost: RefCell<Vec<(String, RangeInclusive<Instant>)>>,
}

fn pod(name: &str, resource: &str, seconds: u8) -> Result<Pod> {
    let script = format!(
        "id=$(env | sed -n 's/^PCI_RESOURCE_.*=//p'); trap 'rm /owners/{name}' EXIT; trap 'exit 1' TERM; \
         echo ${{id:-${{NVIDIA_VISIBLE_DEVICES:?}}}} {resource} >/owners/{name}; sleep {seconds} & wait"
    );
    let container = json!({
        "name": "work", "image": "localhost/busybox:1", "command": ["sh", "-c", script],
        "resources": {"limits": {format!("nvidia.com/{resource}"): "1"}}, "volumeMounts": [{"name": "owners", "mountPath": "/owners"}],
    });
    let volume = json!({"name": "owners", "hostPath": {"path": "/owners", "type": "DirectoryOrCreate"}});
    let spec = json!({"restartPolicy": "Never", "automountServiceAccountToken": false, "containers": [container], "volumes": [volume]});
    Ok(serde_json::from_value(
        json!({"metadata": {"name": name, "labels": {"resource": resource}}, "spec": spec}),
    )?)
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
        let (mut unbound, mut created) = (BTreeMap::<String, Instant>::new(), 0);
        loop {
            sleep(Duration::from_millis(400)).await;
            let (asked, Ok(pods)) = (Instant::now(), cluster.pods().list(&Default::default()).await) else {
                continue;
            };
            for pod in &pods {
                let name = pod.name_any();
                let Some(node) = pod.spec.as_ref().and_then(|spec| spec.node_name.clone()) else {
                    unbound.insert(name, asked);
                    continue;
                };
                if !["Succeeded", "Failed"].contains(&phase(pod)) {
                    continue;
                }
                drop(cluster.delete_pod(&name).await);
                let Some(since) = unbound.remove(&name) else { continue };
                if phase(pod) == "Succeeded" {
                    self.done.set(self.done.get() + 1);
                    continue;
                }
                let status = pod.status.clone().unwrap_or_default();
                let end = status
                    .container_statuses
                    .into_iter()
                    .flatten()
                    .find_map(|it| it.state?.terminated?.message);
                tracing::warn!("{name} failed on {node}: {}", status.message.or(end).unwrap_or_default());
                self.lost.borrow_mut().push((node, since..=Instant::now()));
            }
            for resource in RESOURCES {
                if pods.iter().filter(|pod| pod.labels()["resource"] == resource).count() < PODS_FOR_EACH {
                    created += 1;
                    let name = format!("job-{created}");
                    unbound.insert(name.clone(), Instant::now());
                    drop(
                        cluster
                            .pods()
                            .create(&Default::default(), &pod(&name, resource, random.u8(1..10))?)
                            .await,
                    );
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
            // Only a pod that ran both before and after the look at the machine ran during it.
            let (before, usable, after) = (read(), usable(&simulator(cluster, node)?.snapshot()?), read());
            let owners: Vec<_> = before.intersection(&after).collect();
            for (pod, device, shares) in &owners {
                let is_rival = |(other, its, also): &&&(String, String, bool)| {
                    other != pod && its == device && !(*shares && *also)
                };
                let rival = owners.iter().find(is_rival);
                if (rival.is_some() || !usable.contains(device))
                    && self.wronged.borrow_mut().insert(pod.clone())
                {
                    eprintln!(
                        "{pod} on node-{node} has {device}, beside {rival:?}, and the machine has {usable:?}"
                    );
                }
            }
            sleep(Duration::from_millis(50)).await;
        }
        Ok(())
    }

    /// Those outside the gaps of their node, and those inside.
    pub fn losses(&self, gaps: &[(u32, RangeInclusive<Instant>)]) -> (usize, usize) {
        let is_excused = |(node, life): &&(String, RangeInclusive<Instant>)| {
            gaps.iter().any(|(number, gap)| {
                *node == format!("node-{number}") && life.start() <= gap.end() && gap.start() <= life.end()
            })
        };
        let excused = self.lost.borrow().iter().filter(is_excused).count();
        (self.lost.borrow().len() - excused, excused)
    }
}
