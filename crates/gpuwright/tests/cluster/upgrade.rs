//! Upgrading from the previous release by the changelog's commands, and rolling back by the manual's.
//!
//! `cargo xtask test --tier upgrade` builds that release, and names its source in `PREVIOUS_RELEASE`.

use std::cell::Cell;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail};
use gpuwright_api::{LAYOUT_LABEL, MIG_CONFIG_LABEL, ROLLOUT_LABEL, UPGRADE_STATE_LABEL};
use gpuwright_sim::Simulator;
use gpuwright_testbed::claims::{GATES, phase};
use gpuwright_testbed::manual::Page;
use kube::ResourceExt;
use kube::api::ListParams;
use serde_json::Value;

use super::chart::{containers, values};
use super::driver::{self, DRIVER_PODS, VERSIONS};
use super::*;

const PREVIOUS_VERSION: &str = "0.1.0";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const GUIDE: &str = "docs/guides/upgrading.md";

/// The first two nodes have the layout. The third has a MIG config and a plugin config.
const NODES: [&str; 3] = ["node-1", "node-2", "node-3"];
/// The PCI addresses of the layout's last two GPUs. A card that goes to VMs shifts the driver's indices.
const ON_DEMAND_GPU: &str = "0000:a6:00.0";
const EDITED_GPU: &str = "0000:c2:00.0";

/// Each pod's name, node and resource. All but the last two outlast everything.
const PODS: [(&str, &str, &str); 9] = [
    ("whole", "node-1", "gpu"),
    ("shared", "node-1", "gpu.shared"),
    ("mps", "node-1", "gpu.mps"),
    ("mig", "node-1", "mig.fixed"),
    ("vm", "node-1", "GH100_H100_SXM5_80GB"),
    ("claim", "node-1", "mig-3g.40gb"),
    ("by-config", "node-3", "mig-7g.80gb.shared"),
    ("in-the-way-1", "node-1", "mig.edited"),
    ("in-the-way-2", "node-2", "mig.edited"),
];

fn previous_release() -> Result<PathBuf> {
    Ok(std::env::var_os("PREVIOUS_RELEASE").context("run this with cargo xtask test --tier upgrade")?.into())
}

async fn load_previous_image(cluster: &Cluster) -> Result<()> {
    let built = previous_release()?.join("target/debug");
    let name = format!("localhost/gpuwright:{PREVIOUS_VERSION}");
    cluster.load_image_of(&built.join("gpuwright"), &built.join("libnvidia_ml_sim.so"), &name).await
}

/// `verb` is `install` or `upgrade`.
async fn deploy_previous_chart(cluster: &Cluster, verb: &str, chart_values: &Value) -> Result<()> {
    let chart = previous_release()?.join("charts/gpuwright");
    let line = format!("{verb} gpuwright {} {}", chart.display(), values(cluster, chart_values)?);
    cluster.helm(&line).await.map(drop)
}

async fn follow_changelog(cluster: &Cluster) -> Result<()> {
    cluster.follow(Page::read("CHANGELOG.md")?.example("Upgrading from 0.1.0")?).await
}

/// Waits until that many agents are ready, all of that version.
async fn wait_for_agents(cluster: &Cluster, count: usize, version: &str) -> Result<()> {
    let line = r#"-n gpuwright get pods -l app=gpuwright-agent -o jsonpath={range.items[*]}{.spec.containers[0].image}={.status.containerStatuses[0].ready},{end}"#;
    let expected = format!("localhost/gpuwright:{version}=true,").repeat(count);
    let check = async || {
        tokio::time::sleep(Duration::from_millis(500)).await;
        Ok((cluster.kubectl(line).await? == expected).then_some(()))
    };
    cluster.until(&format!("the agents of {version}"), check).await
}

async fn set_layout(cluster: &Cluster, edited_instances: &str) -> Result<()> {
    let roles = [
        "",
        "share: {timeSlicing: 4}, resource: nvidia.com/gpu.shared",
        "share: {mps: 4}, resource: nvidia.com/gpu.mps",
        "mig: {3g.40gb: 2}, resource: nvidia.com/mig.fixed",
        "passthrough: true",
        "migOnDemand: true",
        &format!("mig: {{{edited_instances}}}, resource: nvidia.com/mig.edited"),
    ];
    let entries =
        roles.iter().enumerate().map(|(index, role)| format!("{{select: {{index: [{index}]}}, {role}}}"));
    let spec = format!("{{maxUnavailable: 1, gpus: [{}]}}", entries.collect::<Vec<_>>().join(", "));
    cluster.set_layout("mixed", &spec).await
}

async fn wait_for_edited_gpus(cluster: &Cluster, devices: usize) -> Result<()> {
    for node in &NODES[..2] {
        let is_done = |view: &gpuwright_agent::NodeView| {
            view.count("nvidia.com/mig.edited") == devices
                && view.label(ROLLOUT_LABEL).is_none()
                && view.condition.as_ref().is_some_and(|condition| condition.ok)
        };
        cluster.wait_for_node(node, "the layout", is_done).await?;
    }
    Ok(())
}

async fn rollout_labels(cluster: &Cluster) -> Result<[Option<String>; 2]> {
    let label = async |node| anyhow::Ok(cluster.view_of(node).await?.label(ROLLOUT_LABEL).map(str::to_owned));
    Ok([label(NODES[0]).await?, label(NODES[1]).await?])
}

fn pod(name: &str, node: Option<&str>, resource: &str, script: &str) -> Value {
    let container = json!({
        "name": "c",
        "image": "localhost/busybox:1",
        "command": ["sh", "-c", script],
        "resources": {"limits": {format!("nvidia.com/{resource}"): "1"}},
    });
    let spec = json!({
        "restartPolicy": "Never",
        "automountServiceAccountToken": false,
        "nodeSelector": node.map(|node| json!({"kubernetes.io/hostname": node})),
        "containers": [container],
    });
    let kind = if node.is_some() { "lasting" } else { "short" };
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name, "labels": {"kind": kind}}, "spec": spec})
}

async fn start_pods(cluster: &Cluster, pods: &[(&str, &str, &str)]) -> Result<()> {
    for (name, node, resource) in pods {
        let script = "trap exit TERM; echo running; sleep inf & wait";
        cluster.apply(&pod(name, Some(node), resource, script).to_string()).await?;
    }
    for (name, ..) in pods {
        cluster.until_started(name).await?;
        cluster.device_of(name).await?;
    }
    Ok(())
}

/// Sends short pods, several a second, until one fails. Counts those that have run.
async fn stream_pods(cluster: &Cluster, done: &Cell<usize>) -> Result<()> {
    const AT_ONCE: usize = 8;
    let short = ListParams::default().labels("kind=short");
    for number in 0.. {
        let pods = cluster.pods().list(&short).await?.items;
        for pod in pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
            match phase(pod) {
                "Failed" => bail!("pod {} was lost: {:?}", pod.name_any(), pod.status),
                "Succeeded" => {
                    done.set(done.get() + 1);
                    cluster.delete_pod(&pod.name_any()).await?;
                }
                _ => {}
            }
        }
        if pods.len() < AT_ONCE {
            let pod = serde_json::from_value(pod(&format!("short-{number}"), None, "gpu.shared", "true"))?;
            cluster.pods().create(&Default::default(), &pod).await?;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    Ok(())
}

fn machine(cluster: &Cluster, node: &str) -> Result<gpuwright_sim::Machine> {
    Ok(Simulator::in_folder(&cluster.path(node).join("var/lib/gpuwright/sim"), None)?.snapshot()?)
}

/// What neither an upgrade nor a rollback may change.
#[derive(Debug, PartialEq)]
struct Workloads {
    containers: String,
    mps_supervisors: String,
    /// By node: the instances of each GPU that no edit changes, and each card's driver.
    hardware: Vec<String>,
}

async fn workloads(cluster: &Cluster) -> Result<Workloads> {
    let lasting: Vec<_> = PODS[..7].iter().map(|(name, ..)| *name).collect();
    let mut hardware = Vec::new();
    for node in NODES {
        let machine = machine(cluster, node)?;
        let instances: Vec<_> = machine
            .gpus
            .iter()
            .filter(|gpu| gpu.pci_address.to_string() != EDITED_GPU)
            .map(|gpu| &gpu.instances)
            .collect();
        let drivers: Vec<_> = machine.bus().gpus().map(|card| card.driver.clone()).collect();
        hardware.push(format!("{instances:?} {drivers:?}"));
    }
    Ok(Workloads {
        containers: containers(cluster, &lasting.join(" ")).await?,
        mps_supervisors: containers(cluster, "-n gpuwright -l app=gpuwright-mps").await?,
        hardware,
    })
}

/// The calls that have created and destroyed instances on each node. An instance that is rebuilt can have its old UUID.
fn instance_calls(cluster: &Cluster) -> Result<Vec<(u64, u64)>> {
    NODES.iter().map(|node| Ok(machine(cluster, node)?.creates_and_destroys())).collect()
}

#[test]
#[ignore = "needs the test cluster and the previous release"]
fn pods_of_every_kind_outlast_an_upgrade_in_the_middle_of_a_rollout_and_a_rollback() -> Result<()> {
    Cluster::with_gated_nodes(Path::new(env!("CARGO_BIN_EXE_gpuwright")), 3, GATES, async |cluster| {
        load_previous_image(cluster).await?;
        cluster.load_image(&library()).await?;
        for node in &NODES[..2] {
            cluster.relabel(node, json!({LAYOUT_LABEL: "mixed"})).await?;
        }
        cluster.relabel(NODES[2], json!({MIG_CONFIG_LABEL: "all-7g.80gb"})).await?;
        let shared = "sharing: {timeSlicing: {renameByDefault: true, resources: [{name: nvidia.com/mig-7g.80gb, replicas: 2}]}}";
        let chart_values = json!({
            "agent": {"sim": "h100-sxm-80gb:7"},
            "driver": {"enabled": false},
            "mig": {"strategy": "mixed"},
            "devicePlugin": {"config": {"create": true, "name": "plugin", "default": "any", "data": {"any": shared}}},
        });
        cluster
            .kubectl(&format!(
                "apply --server-side -f {}/charts/gpuwright/crds",
                previous_release()?.display()
            ))
            .await?;
        cluster.kubectl("wait --for condition=established crd/gpulayouts.gpuwright.dev").await?;
        set_layout(cluster, "1g.10gb: 7").await?;
        deploy_previous_chart(cluster, "install", &chart_values).await?;
        wait_for_edited_gpus(cluster, 7).await?;
        start_pods(cluster, &PODS).await?;

        // One node has the rollout slot and waits for its pod, and the other waits for the slot.
        set_layout(cluster, "7g.80gb: 1").await?;
        let is_halfway = async || {
            let labels = rollout_labels(cluster).await?;
            let has = |state: &str| labels.iter().flatten().any(|label| label == state);
            Ok((has("changing") && has("waiting")).then_some(labels))
        };
        let halfway = cluster.until("the rollout to be halfway", is_halfway).await?;
        let before = workloads(cluster).await?;
        let calls_before = instance_calls(cluster)?;

        let upgrade = async {
            let finish_rollout = async {
                wait_for_agents(cluster, NODES.len(), VERSION).await?;
                assert_eq!(rollout_labels(cluster).await?, halfway);
                assert_eq!(instance_calls(cluster)?, calls_before);
                cluster.kubectl("delete pods in-the-way-1 in-the-way-2").await
            };
            tokio::try_join!(follow_changelog(cluster), finish_rollout)?;
            wait_for_edited_gpus(cluster, 1).await?;
            assert_eq!(workloads(cluster).await?, before);

            // The new agent gives out devices of every kind, the old MPS supervisor's among them.
            let new_pods = [("new-mps", "node-1", "gpu.mps"), ("new-claim", "node-1", "mig-2g.20gb")];
            start_pods(cluster, &new_pods).await?;
            let before_rollback = workloads(cluster).await?;
            let calls_before = instance_calls(cluster)?;
            cluster.follow(Page::read(GUIDE)?.example("Roll back")?).await?;
            wait_for_agents(cluster, NODES.len(), PREVIOUS_VERSION).await?;
            wait_for_edited_gpus(cluster, 1).await?;
            assert_eq!(workloads(cluster).await?, before_rollback);
            assert_eq!(instance_calls(cluster)?, calls_before);
            anyhow::Ok(())
        };
        let done = Cell::new(0);
        tokio::select! {
            outcome = upgrade => outcome?,
            failure = stream_pods(cluster, &done) => failure?,
        }
        eprintln!("{} short pods ran during the upgrade and the rollback", done.get());
        assert!(done.get() > 20);

        // The old agent has read the new one's state: it removes the instance of a claim that it did not prepare.
        cluster.kubectl("delete pod new-claim").await?;
        let has_one_instance = async || {
            let gpus = machine(cluster, NODES[0])?.gpus;
            Ok(gpus
                .into_iter()
                .find(|gpu| gpu.pci_address.to_string() == ON_DEMAND_GPU && gpu.instances.len() == 1))
        };
        cluster.until("the claim's instance to go", has_one_instance).await?;
        set_layout(cluster, "3g.40gb: 2").await?;
        wait_for_edited_gpus(cluster, 2).await
    })
}

#[test]
#[ignore = "needs the test cluster and the previous release"]
fn an_upgrade_replaces_no_driver_pod_and_carries_on_a_driver_upgrade_that_is_under_way() -> Result<()> {
    on_nodes(2, async |cluster| {
        load_previous_image(cluster).await?;
        driver::load_images(cluster, &VERSIONS.map(|version| format!("{version}-ubuntu24.04"))).await?;
        for (number, node) in (1..).zip(&NODES[..2]) {
            cluster.add_gpus_without_driver(number, "rtx-pro-6000-max-q", ("ubuntu", "24.04")).await?;
            cluster.relabel(node, json!({MIG_CONFIG_LABEL: "all-1g.24gb"})).await?;
        }
        let mut chart_values = driver::rke2_values();
        deploy_previous_chart(cluster, "install", &chart_values).await?;
        for node in &NODES[..2] {
            super::chart::offers(cluster, node, "mig-1g.24gb=4").await?;
        }
        driver::run_mig_pods(cluster, 6).await?;

        // The budget holds the first node of the driver's upgrade at its evictions.
        cluster.kubectl("create poddisruptionbudget train --selector app=train --min-available 6").await?;
        chart_values["driver"]["version"] = json!(VERSIONS[1]);
        deploy_previous_chart(cluster, "upgrade", &chart_values).await?;
        cluster.wait_for_policy("cluster-policy", "notReady", &["disruption budget"]).await?;
        let progress = async || {
            let mut states = Vec::new();
            for node in &NODES[..2] {
                let view = cluster.view_of(node).await?;
                states.push((view.label(UPGRADE_STATE_LABEL).map(str::to_owned), view.is_cordoned));
            }
            anyhow::Ok((states, containers(cluster, DRIVER_PODS).await?, containers(cluster, "").await?))
        };
        let before = progress().await?;

        let finish_driver_upgrade = async {
            wait_for_agents(cluster, 2, VERSION).await?;
            assert_eq!(progress().await?, before);
            cluster.kubectl("delete poddisruptionbudget train").await?;
            for node in &NODES[..2] {
                driver::has_driver(cluster, node, VERSIONS[1]).await?;
            }
            anyhow::Ok(())
        };
        tokio::try_join!(follow_changelog(cluster), finish_driver_upgrade)?;
        driver::run_mig_pods(cluster, 6).await?;
        for number in 1..=2 {
            assert_eq!(cluster.on_nth_node(number, "cat /var/log/faults").await?, "");
        }
        Ok(())
    })
}
