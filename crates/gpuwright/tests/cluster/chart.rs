//! The chart and the image, on three real nodes with simulated GPUs.

use std::collections::BTreeMap;

use gpuwright_agent::NodeView;
use gpuwright_api::NO_GPU_LABEL;
use gpuwright_testbed::{NFD_GPU, chart};
use serde_json::Value;

use super::*;

const NODES: [&str; 3] = ["node-1", "node-2", "node-3"];
const GPU: &str = "nvidia.com/gpu";
const A30: &str = "nvidia.com/GA100GL_A30_PCIE";

pub fn values(cluster: &Cluster, values: &Value) -> Result<String> {
    std::fs::write(cluster.path("values.yaml"), values.to_string())?;
    Ok(format!("-f {}", cluster.path("values.yaml").display()))
}

pub async fn offers(cluster: &Cluster, node: &str, offer: &str) -> Result<NodeView> {
    cluster
        .wait_for_node(node, offer, |view| {
            view.offer() == offer && view.condition.as_ref().is_some_and(|condition| condition.ok)
        })
        .await
}

/// Starts a pod that prints one line and stays, and returns that line.
async fn run_on(cluster: &Cluster, node: &str, name: &str, resource: &str, line: &str) -> Result<String> {
    let container = json!({
        "name": "c",
        "image": "localhost/busybox:1",
        "command": ["sh", "-c", format!("trap exit TERM; echo {line}; sleep inf & wait")],
        "resources": {"limits": {resource: 1}},
    });
    let spec = json!({
        "restartPolicy": "Never",
        "nodeSelector": {"kubernetes.io/hostname": node},
        "containers": [container],
    });
    let manifest = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
    cluster.apply(&manifest.to_string()).await?;
    Ok(cluster.device_of(name).await?.to_string())
}

/// Each pod's name, with the ID of its container.
pub async fn containers(cluster: &Cluster, selection: &str) -> Result<String> {
    cluster.kubectl(&format!("get pods {selection} -o \
         jsonpath={{.items[*].metadata.name}}{{.items[*].status.containerStatuses[*].containerID}}{{.items[*].status.phase}}")).await
}

/// What an uninstall must leave as it was.
async fn node_metadata(cluster: &Cluster) -> Result<BTreeMap<&'static str, Value>> {
    let mut all = BTreeMap::new();
    for name in NODES {
        let node = serde_json::to_value(cluster.nodes().get(name).await?)?;
        let conditions: Vec<_> = node["status"]["conditions"]
            .as_array()
            .unwrap()
            .iter()
            .map(|condition| &condition["type"])
            .collect();
        all.insert(
            name,
            json!([
                node["metadata"]["labels"],
                node["metadata"]["annotations"],
                node["spec"]["taints"],
                conditions
            ]),
        );
    }
    Ok(all)
}

async fn agents_are_rolled_out(cluster: &Cluster, marker: &str) -> Result<()> {
    let has_marker = async || {
        Ok(cluster
            .kubectl("-n gpuwright get daemonset gpuwright-agent -o jsonpath={.spec.template.metadata}")
            .await?
            .contains(marker)
            .then_some(()))
    };
    cluster.until(marker, has_marker).await?;
    cluster.kubectl("-n gpuwright rollout status daemonset/gpuwright-agent --timeout 90s").await?;
    Ok(())
}

#[test]
#[ignore = "needs the test cluster"]
fn one_install_serves_containers_vms_and_mps_through_upgrades_and_uninstalls_without_a_trace() -> Result<()> {
    on_nodes(3, async |cluster| {
        cluster.load_image(&library()).await?;
        cluster
            .relabel(
                "node-1",
                json!({
                    "nvidia.com/gpu.workload.config": "container",
                    "nvidia.com/mig.config": "all-2g.12gb",
                    "nvidia.com/gpu.deploy.dcgm": "false",
                }),
            )
            .await?;
        cluster
            .relabel(
                "node-3",
                json!({
                    "nvidia.com/gpu.workload.config": "container",
                    "nvidia.com/device-plugin.config": "mps",
                }),
            )
            .await?;
        // The upgrades below rename this node's devices, which is to wait for its pod.
        cluster.kubectl("annotate node node-1 gpuwright.dev/evict=false").await?;
        let before = node_metadata(cluster).await?;
        let configs = json!({
            "default": "version: v1",
            "mps": "sharing: {mps: {resources: [{name: nvidia.com/gpu, replicas: 4}]}}",
        });
        let mut chart_values = json!({
            "agent": {"sim": "a30:2", "evict": true},
            "sandboxWorkloads": {"enabled": true, "defaultWorkload": "vm-passthrough"},
            "driver": {"enabled": false},
            "mig": {"strategy": "mixed"},
            "devicePlugin": {"config": {"create": true, "name": "plugin", "data": configs}},
            "daemonsets": {"annotations": {"round": "first"}, "rollingUpdate": {"maxUnavailable": 3}},
            "cleanup": {"waitForPods": "1s"},
            "misspelt": true,
        });
        let notes = cluster
            .helm(&format!("install gpuwright CHART --create-namespace {}", values(cluster, &chart_values)?))
            .await?;
        assert!(notes.contains("no effect: misspelt"), "{notes}");
        for (node, offer) in NODES.into_iter().zip(["mig-2g.12gb=4", "GA100GL_A30_PCIE=2", "gpu=8"]) {
            offers(cluster, node, offer).await?;
        }
        cluster
            .wait_for_policy("cluster-policy", "ready", &["all 3 GPU nodes", "no effect: misspelt"])
            .await?;
        assert_eq!(cluster.view_of("node-3").await?.config(), Some("all-disabled"));
        let (train, vm, client) = tokio::try_join!(
            run_on(cluster, "node-1", "train", "nvidia.com/mig-2g.12gb", "$NVIDIA_VISIBLE_DEVICES"),
            run_on(cluster, "node-2", "vm", A30, "$PCI_RESOURCE_NVIDIA_COM_GA100GL_A30_PCIE /dev/vfio/*"),
            run_on(cluster, "node-3", "client", GPU, "$(ls $CUDA_MPS_PIPE_DIRECTORY | head -1)"),
        )?;
        assert_eq!(&train[..4], "MIG-");
        assert_eq!(vm.as_str(), "0000:1a:00.0 /dev/vfio/20 /dev/vfio/vfio");
        assert_eq!(client.as_str(), "control");
        assert_eq!(
            cluster.on_nth_node(2, "cd /run/nvidia/validations; ls; cat workload-type").await?,
            "vfio-pci-ready\nworkload-type\nvm-passthrough"
        );
        super::admission::check_agents_token(cluster).await?;

        let machine = |node: &str| {
            gpuwright_sim::Simulator::in_folder(&cluster.path(node).join("var/lib/gpuwright/sim"), None)?
                .snapshot()
        };
        let workloads = async || {
            anyhow::Ok((
                containers(cluster, "").await?,
                containers(cluster, "-n gpuwright -l app=gpuwright-mps").await?,
                machine("node-1")?,
                machine("node-2")?,
            ))
        };
        let before_upgrades = workloads().await?;
        let agents = containers(cluster, "-n gpuwright").await?;
        chart_values["devicePlugin"]["config"]["default"] = json!("default");
        chart_values["gfd"]["enabled"] = json!(false);
        chart_values["mig"]["strategy"] = json!("single");
        cluster.helm(&format!("upgrade gpuwright CHART {}", values(cluster, &chart_values)?)).await?;
        cluster.wait_for_node("node-1", "the new name", |node| node.count(GPU) == 3).await?;
        assert_eq!(containers(cluster, "-n gpuwright").await?, agents, "a change of intent restarts no pod");

        cluster.kubectl("-n gpuwright delete pods -l app=gpuwright-agent").await?;
        chart_values["daemonsets"]["annotations"]["round"] = json!("second");
        cluster.helm(&format!("upgrade gpuwright CHART {}", values(cluster, &chart_values)?)).await?;
        agents_are_rolled_out(cluster, "second").await?;
        cluster.helm("rollback gpuwright 1").await?;
        agents_are_rolled_out(cluster, "first").await?;
        offers(cluster, "node-1", "mig-2g.12gb=4").await?;
        assert_eq!(workloads().await?, before_upgrades);

        assert!(cluster.helm("uninstall gpuwright").await.is_err(), "an MPS client is running");
        assert!(
            cluster
                .kubectl("-n gpuwright logs job/gpuwright-uninstall-check")
                .await?
                .contains("default/client")
        );
        assert_eq!(workloads().await?, before_upgrades);
        cluster.kubectl("delete pod client").await?;
        let is_free = async || {
            Ok((!cluster.kubectl("get gpunode node-3 -o json").await?.contains("client")).then_some(()))
        };
        cluster.until("the agent to see the client go", is_free).await?;
        let others = containers(cluster, "").await?;
        cluster.helm("uninstall gpuwright").await?;
        assert_eq!(node_metadata(cluster).await?, before);
        assert_eq!(containers(cluster, "").await?, others);
        assert_eq!(machine("node-1")?, before_upgrades.2);
        let drivers: Vec<_> =
            machine("node-2")?.bus().gpus().map(|gpu| gpu.driver.clone().unwrap()).collect();
        assert_eq!(drivers, ["vfio-pci", "nvidia"], "the VM keeps its GPU, and the free one is given back");
        assert_eq!(cluster.kubectl("-n gpuwright get daemonsets,leases,roles,jobs -o name").await?, "");

        let folder = cluster.path("").display().to_string();
        cluster.helm(&format!("package CHART --destination {folder}")).await?;
        let archive = format!("{folder}/gpuwright-{}.tgz", env!("CARGO_PKG_VERSION"));
        cluster
            .helm(&format!(
                "install again {archive} --set agent.sim=a30:2,daemonsets.rollingUpdate.maxUnavailable=3"
            ))
            .await?;
        cluster.kubectl("delete pods train vm").await?;
        for (node, offer) in NODES.into_iter().zip(["gpu=4", "gpu=2", "gpu=2"]) {
            offers(cluster, node, offer).await?;
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs the test cluster"]
fn one_node_moves_from_nvidias_daemonsets_to_the_agent_and_back_with_its_pods_running() -> Result<()> {
    on_nodes(3, async |cluster| {
        cluster.load_image(&library()).await?;
        let components = |value: &str| {
            json!({
                "nvidia.com/gpu.deploy.device-plugin": value,
                "nvidia.com/gpu.deploy.mig-manager": value,
            })
        };
        // gpuwright stands in for NVIDIA's plugin, and an idle pod for NVIDIA's MIG manager.
        let env = json!([
            {"name": "GPUWRIGHT_SIM", "value": "a30:2"},
            {"name": "GPUWRIGHT_SIM_DIR", "value": "/var/lib/gpuwright/sim"},
        ]);
        let plugin = json!({
            "name": "c",
            "image": gpuwright_testbed::IMAGE,
            "command": ["nvidia-device-plugin"],
            "env": env,
            "volumeMounts": [{"name": "lib", "mountPath": "/var/lib"}],
        });
        for (app, component, container) in [
            ("nvidia-device-plugin-daemonset", "device-plugin", plugin),
            ("nvidia-mig-manager", "mig-manager", json!({"name": "c", "image": "localhost/busybox:1"})),
        ] {
            let volumes = json!([{"name": "lib", "hostPath": {"path": "/var/lib"}}]);
            let pod = json!({
                "terminationGracePeriodSeconds": 2,
                "nodeSelector": {format!("nvidia.com/gpu.deploy.{component}"): "true"},
                "containers": [container],
                "volumes": volumes,
            });
            let spec = json!({
                "selector": {"matchLabels": {"app": app}},
                "template": {"metadata": {"labels": {"app": app}}, "spec": pod},
            });
            let manifest = json!({
                "apiVersion": "apps/v1",
                "kind": "DaemonSet",
                "metadata": {"name": app, "namespace": "kube-system"},
                "spec": spec,
            });
            cluster.apply(&manifest.to_string()).await?;
        }
        for node in NODES {
            cluster.relabel(node, components("true")).await?;
        }
        let chart_values = json!({
            "agentOnly": true,
            "agent": {"sim": "a30:2"},
            "migStrategy": "mixed",
            "nodeSelector": {"gpuwright.dev/managed": true},
        });
        cluster
            .helm(&format!("install gpuwright CHART --create-namespace {}", values(cluster, &chart_values)?))
            .await?;
        let held = run_on(cluster, "node-2", "before", GPU, "$NVIDIA_VISIBLE_DEVICES").await?;
        let others = async || containers(cluster, "-A --field-selector spec.nodeName=node-1").await;
        let pod = containers(cluster, "").await?;
        let elsewhere = others().await?;

        cluster.relabel("node-2", json!({"gpuwright.dev/managed": "true"})).await?;
        cluster
            .wait_for_node("node-2", "the wait", |node| {
                node.message().contains("Waiting for pod kube-system/nvidia-device-plugin")
            })
            .await?;
        cluster.relabel("node-2", components("false")).await?;
        offers(cluster, "node-2", "gpu=2").await?;
        assert_ne!(run_on(cluster, "node-2", "during", GPU, "$NVIDIA_VISIBLE_DEVICES").await?, held);
        cluster.kubectl("delete pod during").await?;

        cluster.relabel("node-2", json!({"gpuwright.dev/managed": null})).await?;
        cluster
            .until("the agent to end", async || {
                Ok(containers(cluster, "-n gpuwright").await?.is_empty().then_some(()))
            })
            .await?;
        cluster.relabel("node-2", components("true")).await?;
        assert_eq!(containers(cluster, "").await?, pod);
        assert_eq!(others().await?, elsewhere);
        assert_ne!(run_on(cluster, "node-2", "after", GPU, "$NVIDIA_VISIBLE_DEVICES").await?, held);
        Ok(())
    })
}

#[test]
#[ignore = "needs the test cluster"]
fn without_nfd_the_agent_finds_out_that_a_node_has_no_gpu_and_later_serves_the_hosts_driver() -> Result<()> {
    on_nodes(1, async |cluster| {
        cluster.load_image(&library()).await?;
        cluster
            .on_node(
                "mount -t tmpfs tmpfs /sys/bus && mkdir -p /sys/bus/pci/devices && printf 'ID=debian\\n\
                 VERSION_ID=\"12\"' >/etc/os-release",
            )
            .await?;
        cluster
            .helm("install gpuwright CHART --create-namespace --set \
                 mig.strategy=mixed,psa.enabled=true,driver.enabled=false,toolkit.enabled=false,dcgmExporter.enabled=false")
            .await?;
        cluster.wait_for_policy("cluster-policy", "ready", &["NoGPUNodes"]).await?;
        let idle = cluster.view_of("node-1").await?;
        let facts = ["pci-10de.present", "system-os_release.ID", "system-os_release.VERSION_ID"]
            .map(|name| idle.label(&format!("gpuwright.dev/{name}")));
        assert_eq!(facts, [Some("false"), Some("debian"), Some("12")]);
        assert_eq!(idle.condition, None);
        assert_eq!(idle.label("nvidia.com/gpu.present"), None);

        let agents = async |expected: bool| {
            let has_pod = async || {
                anyhow::Ok(
                    !cluster
                        .kubectl("-n gpuwright get pods -l app=gpuwright-agent -o name")
                        .await?
                        .is_empty(),
                )
            };
            cluster
                .until("the agent's pod to come or go", async || {
                    Ok((has_pod().await? == expected).then_some(()))
                })
                .await
        };
        cluster
            .wait_for_node("node-1", "the agent's verdict", |node| node.label(NO_GPU_LABEL).is_some())
            .await?;
        agents(false).await?;
        // After a reboot the label names an earlier boot. The agent comes back, looks again, and leaves.
        cluster.relabel("node-1", json!({NO_GPU_LABEL: "earlier"})).await?;
        let is_renewed = |node: &NodeView| node.label(NO_GPU_LABEL).is_some_and(|boot| boot != "earlier");
        cluster.wait_for_node("node-1", "a new verdict", is_renewed).await?;
        agents(false).await?;

        // The real backend, on a simulated driver where a driver container would put it.
        cluster.lay_out_driver(&library()).await?;
        cluster
            .on_node("mv /driver /sim /run/nvidia && ln -sfn ../sim /run/nvidia/driver/simulated-machine")
            .await?;
        cluster.relabel("node-1", json!({NFD_GPU: "true", "nvidia.com/mig.config": "all-1g.6gb"})).await?;
        offers(cluster, "node-1", "mig-1g.6gb=4").await?;
        let nodes = run_on(
            cluster,
            "node-1",
            "train",
            "nvidia.com/mig-1g.6gb",
            "/dev/nvidia-caps/* /usr/lib64/libnvidia-ml.so.1*",
        )
        .await?;
        assert!(nodes.matches("nvidia-cap").count() == 4 && !nodes.contains('*'), "{nodes}");
        let links = cluster.on_node("ls /run/nvidia/validations; readlink /dev/char/*").await?;
        assert!(
            links.starts_with("driver-ready\nplugin-ready\n")
                && links.matches("nvidia-caps/nvidia-cap").count() == 8,
            "{links}"
        );
        Ok(())
    })
}

#[test]
#[ignore = "needs the test cluster"]
fn a_second_server_side_apply_changes_nothing_and_another_crd_is_left_as_it_is() -> Result<()> {
    on_nodes(0, async |cluster| {
        let theirs = std::fs::read_to_string(format!("{}/crds/clusterpolicies.yaml", chart()))?
            .replace("name: Status", "name: Theirs");
        cluster.apply(&theirs).await?;
        cluster.helm("install gpuwright CHART --skip-crds --set cleanup.enabled=false").await?;
        cluster.helm("uninstall gpuwright").await?;
        assert!(
            cluster
                .kubectl("get crd clusterpolicies.nvidia.com -o jsonpath={.spec}")
                .await?
                .contains("Theirs")
        );

        let file = cluster.path("manifest.yaml").display().to_string();
        for (flags, has_extras) in [
            ("--set agentOnly=true,config.map.default=x", false),
            ("--set agent.evict=true,agent.reboot=true,psa.enabled=true", true),
        ] {
            let render = async || cluster.helm(&format!("template gpuwright CHART {flags}")).await;
            let manifest = render().await?;
            assert_eq!(manifest, render().await?);
            assert_eq!(
                ["pods/eviction", r#"["get","create","update"]"#, "namespaces"]
                    .map(|right| manifest.contains(right)),
                [has_extras; 3]
            );
            std::fs::write(&file, manifest)?;
            cluster.kubectl(&format!("apply --server-side -f {file}")).await?;
            assert_eq!(cluster.kubectl(&format!("diff --server-side -f {file}")).await?, "");

            let cleanup = cluster.start(
                "gpuwright",
                &["cleanup"],
                &[("KUBECONFIG", &cluster.path("kubeconfig").to_string_lossy())],
            )?;
            cleanup.logs("is still installed").await?;
            cluster.kubectl(&format!("delete --wait=false -f {file}")).await?;
        }
        Ok(())
    })
}
