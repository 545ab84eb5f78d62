//! The driver, the toolkit and the exporter on real nodes, with stand-ins for NVIDIA's images.

use std::cell::RefCell;
use std::collections::BTreeMap;

use futures::StreamExt;
use gpuwright_api::UPGRADE_STATE_LABEL;
use kube::ResourceExt;
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::Value;

use super::chart::{containers, offers, values};
use super::operator::POLICY;
use super::*;

pub const VERSIONS: [&str; 2] = ["580.126.16", "595.91.07"];
const MIG_RESOURCE: &str = "nvidia.com/mig-1g.24gb";
pub const DRIVER_PODS: &str = "-n gpuwright -l app=nvidia-driver-daemonset";
const LASTING_PODS: &str = "-n gpuwright -l gpuwright.dev/lasting";

/// The values of a user on RKE2, and a probe that does not wait a minute for a build.
pub fn rke2_values() -> Value {
    let env = |pairs: &[(&str, &str)]| {
        pairs.iter().map(|(name, value)| json!({"name": name, "value": value})).collect::<Value>()
    };
    json!({
        "driver": {
            "enabled": true,
            "version": VERSIONS[0],
            "startupProbe": {"initialDelaySeconds": 1, "periodSeconds": 1},
        },
        "mig": {"strategy": "mixed"},
        "migManager": {"env": env(&[("WITH_REBOOT", "true")])},
        "toolkit": {"enabled": true, "env": env(&[
            ("CONTAINERD_CONFIG", "/var/lib/rancher/rke2/agent/etc/containerd/config.toml.tmpl"),
            ("CONTAINERD_SOCKET", "/run/k3s/containerd/containerd.sock"),
            ("CONTAINERD_RUNTIME_CLASS", "nvidia"),
            ("CONTAINERD_SET_AS_DEFAULT", "true"),
        ])},
        "psp": {"enabled": true},
        "validator": {"driver": {"env": env(&[("DISABLE_DEV_CHAR_SYMLINK_CREATION", "true")])}},
        "daemonsets": {"tolerations": [{"operator": "Exists"}]},
    })
}

pub async fn load_images(cluster: &Cluster, drivers: &[String]) -> Result<()> {
    cluster.load_image(&library()).await?;
    let others = [
        "cloud-native/k8s-driver-manager:v0.12.0",
        "k8s/container-toolkit:v1.20.0",
        "k8s/dcgm-exporter:4.6.0-4.8.3-distroless",
    ];
    for name in drivers.iter().map(|tag| format!("driver:{tag}")).chain(others.map(str::to_owned)) {
        cluster.load_stand_in(&format!("nvcr.io/nvidia/{name}")).await?;
    }
    Ok(())
}

pub async fn run_mig_pods(cluster: &Cluster, replicas: u32) -> Result<()> {
    // The stand-in for the driver manager knows a pod that uses the driver by this variable.
    let script = "trap exit TERM; NVIDIA_VISIBLE_DEVICES=MIG sleep inf & wait";
    let container = json!({
        "name": "c",
        "image": "localhost/busybox:1",
        "command": ["sh", "-c", script],
        "resources": {"limits": {MIG_RESOURCE: 1}},
    });
    let template = json!({"metadata": {"labels": {"app": "train"}}, "spec": {"containers": [container]}});
    let spec =
        json!({"replicas": replicas, "selector": {"matchLabels": {"app": "train"}}, "template": template});
    let manifest =
        json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "train"}, "spec": spec});
    cluster.apply(&manifest.to_string()).await?;
    cluster.kubectl("rollout status deployment/train --timeout 90s").await?;
    Ok(())
}

pub async fn has_driver(cluster: &Cluster, node: &str, version: &str) -> Result<()> {
    let is_done = |node: &gpuwright_agent::NodeView| {
        node.label("nvidia.com/cuda.driver-version.full") == Some(version)
            && node.label(UPGRADE_STATE_LABEL) == Some("upgrade-done")
    };
    cluster.wait_for_node(node, version, is_done).await?;
    Ok(())
}

#[test]
#[ignore = "needs the test cluster"]
fn one_install_goes_from_no_driver_to_mig_pods_and_an_upgrade_rolls_while_the_operator_is_killed()
-> Result<()> {
    const NODES: [(&str, (&str, &str), &str, &str); 3] = [
        ("node-1", ("ubuntu", "24.04"), "all-1g.24gb", "mig-1g.24gb=4"),
        ("node-2", ("ubuntu", "24.04"), "all-2g.48gb", "mig-2g.48gb=2"),
        ("node-3", ("rhel", "9.4"), "all-1g.24gb", "mig-1g.24gb=4"),
    ];
    on_nodes(3, async |cluster| {
        let tags: Vec<_> = VERSIONS
            .iter()
            .flat_map(|version| ["ubuntu24.04", "rhel9"].map(|os| format!("{version}-{os}")))
            .collect();
        load_images(cluster, &tags).await?;
        let mut machines = Vec::new();
        for (number, (node, os, config, _)) in (1..).zip(NODES) {
            machines.push(cluster.add_gpus_without_driver(number, "rtx-pro-6000-max-q", os).await?);
            cluster.relabel(node, json!({"nvidia.com/mig.config": config})).await?;
        }
        let mut chart_values = rke2_values();
        cluster
            .helm(&format!("install gpuwright CHART --create-namespace {}", values(cluster, &chart_values)?))
            .await?;
        for (node, _, _, offer) in NODES {
            offers(cluster, node, offer).await?;
        }
        run_mig_pods(cluster, 6).await?;
        cluster.wait_for_policy(POLICY, "ready", &["all 3 GPU nodes"]).await?;
        let images = format!(
            "get pods {DRIVER_PODS} --sort-by .spec.nodeName -o jsonpath={{.items[*].spec.containers[*].image}}"
        );
        assert_eq!(
            cluster.kubectl(&images).await?,
            [0, 0, 1].map(|tag| format!("nvcr.io/nvidia/driver:{}", tags[tag])).join(" ")
        );

        // What the exporter sees follows the layout.
        let exporter =
            "-n gpuwright get pods -l app=nvidia-dcgm-exporter --field-selector spec.nodeName=node-2 -o name";
        let before = cluster.kubectl(exporter).await?;
        cluster.relabel("node-2", json!({"nvidia.com/mig.config": "all-4g.96gb"})).await?;
        offers(cluster, "node-2", "mig-4g.96gb=1").await?;
        assert!(
            cluster
                .on_nth_node(2, "cat /run/cdi/management.nvidia.com-gpu.yaml")
                .await?
                .contains("INSTANCES=1")
        );
        cluster
            .until("a new exporter", async || {
                Ok((!cluster.kubectl(exporter).await?.contains(&before)).then_some(()))
            })
            .await?;
        // With no label, only the agent's saved state can restore this node's layout.
        cluster.relabel("node-2", json!({"nvidia.com/mig.config": null})).await?;
        let all_layouts =
            || machines.iter().map(|machine| machine.with(layouts)).collect::<Result<Vec<_>, _>>();
        let laid_out = all_layouts()?;

        // In a pod, the kubelet would wait longer after each death.
        let own = "-n gpuwright get deployment gpuwright-operator -o \
             jsonpath={..env[?(@.name=='GPUWRIGHT_AGENT_POD')].value}";
        let settings = cluster.kubectl(own).await?;
        cluster.sign_in("gpuwright", "gpuwright-operator").await?;
        let start =
            || cluster.start("gpuwright", &["operator", "--identity", "one", "--agent-pod", &settings], &[]);
        cluster.kubectl("create poddisruptionbudget train --selector app=train --min-available 6").await?;
        chart_values["driver"]["version"] = json!(VERSIONS[1]);
        chart_values["operator"]["replicas"] = json!(0);
        let states = RefCell::new(BTreeMap::new());
        let kill_operator_at_random = async {
            let mut operator = start()?;
            let mut random = fastrand::Rng::with_seed(8);
            let mut nodes =
                std::pin::pin!(watcher(cluster.nodes(), watcher::Config::default()).applied_objects());
            while let Some(node) = nodes.next().await.transpose()? {
                let state = (
                    node.labels()[UPGRADE_STATE_LABEL].clone(),
                    node.spec.as_ref().unwrap().unschedulable == Some(true),
                );
                let has_changed = states.borrow_mut().insert(node.name_any(), state.clone()) != Some(state);
                let is_unavailable = |(state, is_cordoned): &&(String, bool)| {
                    *is_cordoned || !["upgrade-required", "upgrade-done"].contains(&state.as_str())
                };
                assert!(states.borrow().values().filter(is_unavailable).count() <= 1, "{states:?}");
                if has_changed && random.bool() {
                    operator.kill().await?;
                    operator = start()?;
                }
            }
            anyhow::bail!("the watch ended")
        };
        let upgrade = async {
            cluster.helm(&format!("upgrade gpuwright CHART {}", values(cluster, &chart_values)?)).await?;
            cluster
                .wait_for_policy(POLICY, "notReady", &["Evicting pod default/train", "disruption budget"])
                .await?;
            cluster.kubectl("delete poddisruptionbudget train").await?;
            for (node, ..) in NODES {
                has_driver(cluster, node, VERSIONS[1]).await?;
            }
            cluster.wait_for_policy(POLICY, "ready", &[]).await
        };
        tokio::select! {
            outcome = kill_operator_at_random => return outcome,
            outcome = upgrade => outcome?,
        };
        run_mig_pods(cluster, 6).await?;
        assert_eq!(all_layouts()?, laid_out);
        for number in 1..=3 {
            let node = cluster.kubectl(&format!("get node node-{number} -o json")).await?;
            assert!(!node.contains("paused-for") && !node.contains("unschedulable"), "{node}");
            assert_eq!(cluster.on_nth_node(number, "cat /var/log/faults").await?, "");
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs the test cluster"]
fn a_driver_pod_restarts_under_running_pods_and_outlasts_the_chart_until_cleanup_is_told_to_remove_it()
-> Result<()> {
    on_nodes(1, async |cluster| {
        load_images(cluster, &[format!("{}-ubuntu24.04", VERSIONS[0])]).await?;
        cluster.add_gpus_without_driver(1, "rtx-pro-6000-max-q", ("ubuntu", "24.04")).await?;
        cluster.label("nvidia.com/mig.config", Some("all-1g.24gb")).await?;
        let mut chart_values = rke2_values();
        let original_labels = cluster.view_of("node-1").await?.labels;
        chart_values["dcgmExporter"]["enabled"] = json!(false);
        cluster
            .helm(&format!("install gpuwright CHART --create-namespace {}", values(cluster, &chart_values)?))
            .await?;
        wait_for_reason(cluster, Reason::WaitingForDriver, &["nvidia-driver-daemonset"]).await?;
        assert_eq!(cluster.reports(Reason::WaitingForToolkit).await?.count(MIG_RESOURCE), 0);
        run_mig_pods(cluster, 1).await?;
        let train = containers(cluster, "").await?;
        let driver = containers(cluster, DRIVER_PODS).await?;

        cluster.kubectl("annotate node node-1 nvidia.com/gpu-driver-upgrade-requested=true").await?;
        cluster.node_until("the devices to go", |node| node.count(MIG_RESOURCE) <= 1).await?;
        has_driver(cluster, "node-1", VERSIONS[0]).await?;
        offers(cluster, "node-1", "mig-1g.24gb=4").await?;
        assert_ne!(containers(cluster, DRIVER_PODS).await?, driver);

        super::admission::check_driver_and_operator_tokens(cluster).await?;

        // Turning the driver off takes it from no pod.
        let lasting = containers(cluster, LASTING_PODS).await?;
        chart_values["driver"]["enabled"] = json!(false);
        cluster.helm(&format!("upgrade gpuwright CHART {}", values(cluster, &chart_values)?)).await?;
        let status = "get clusterpolicy cluster-policy -o jsonpath={.status}";
        let is_waiting = async || {
            Ok(cluster.kubectl(status).await?.contains("driver stays for pod default/train").then_some(()))
        };
        cluster.until("the driver to wait for the pod", is_waiting).await?;
        cluster.node_until("no new pods", |node| node.count(MIG_RESOURCE) == 0).await?;
        let driver = containers(cluster, DRIVER_PODS).await?;
        assert!(!driver.is_empty() && lasting.contains(&driver[..30]), "{driver}");
        assert_eq!(containers(cluster, "").await?, train);
        cluster.kubectl("scale deployment train --replicas 0").await?;
        let daemonsets = "-n gpuwright get daemonsets,pods -l app=nvidia-driver-daemonset -o name";
        cluster
            .until("the driver to go", async || {
                Ok(cluster.kubectl(daemonsets).await?.is_empty().then_some(()))
            })
            .await?;
        chart_values["driver"]["enabled"] = json!(true);
        cluster.helm(&format!("upgrade gpuwright CHART {}", values(cluster, &chart_values)?)).await?;
        run_mig_pods(cluster, 1).await?;
        let train = containers(cluster, "").await?;
        cluster.wait_for_policy(POLICY, "ready", &[]).await?;

        let lasting = containers(cluster, LASTING_PODS).await?;
        cluster.helm("uninstall gpuwright").await?;
        assert_eq!(containers(cluster, "").await?, train);
        assert_eq!(containers(cluster, LASTING_PODS).await?, lasting);
        // Its pod can also come back with nothing of ours left to wait for.
        cluster.kubectl(&format!("delete pods {DRIVER_PODS}")).await?;
        cluster
            .kubectl(&format!("wait pods {DRIVER_PODS} --for create --for condition=Ready --timeout 90s"))
            .await?;
        assert_eq!(cluster.on_node("cat /var/log/faults").await?, "");

        let admin = cluster.path("kubeconfig").display().to_string();
        let cleanup = cluster.start("gpuwright", &["cleanup", "--driver", "--kubeconfig", &admin], &[])?;
        cleanup.logs("Removing ValidatingAdmissionPolicy gpuwright-driver-evictions").await?;
        assert_eq!(cluster.kubectl("-n gpuwright get daemonsets,runtimeclasses,pods -o name").await?, "");
        let mut left = cluster.view_of("node-1").await?.labels;
        left.retain(|key, _| !original_labels.contains_key(key));
        assert_eq!(left, BTreeMap::new());
        Ok(())
    })
}
