//! The device plugin and feature discovery, against a real kubelet and containerd.

use std::fs;
use std::process::Command;
use std::time::Duration;

use gpuwright_api::PLUGIN_CONFIG_LABEL;
use gpuwright_kubelet::Kubelet;
use gpuwright_model::ResourceName;
use gpuwright_sim::Work;
use gpuwright_testbed::{NODE, Running};
use tokio::time::sleep;

use super::*;

const GPU: &str = "nvidia.com/gpu";
const FOLLOW: [&str; 2] = ["--plugin-configmap", "gpuwright/plugin"];

/// A ConfigMap with an empty `default`, and for each count a key `sliced-<count>`.
async fn set_counts(cluster: &Cluster, counts: &[u32]) -> Result<()> {
    let key = |count: &u32| {
        (
            format!("sliced-{count}"),
            format!("sharing: {{timeSlicing: {{resources: [{{name: gpu, replicas: {count}}}]}}}}"),
        )
    };
    let data: serde_json::Value =
        counts.iter().map(key).chain([("default".to_owned(), "version: v1".to_owned())]).collect();
    let manifest = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "plugin", "namespace": "gpuwright"},
        "data": data,
    });
    cluster.apply(&manifest.to_string()).await
}

async fn choose(cluster: &Cluster, count: u32) -> Result<()> {
    cluster.label(PLUGIN_CONFIG_LABEL, Some(&format!("sliced-{count}"))).await
}

/// Waits until the kubelet takes so many devices to be Healthy.
async fn kubelet_has(cluster: &Cluster, count: usize) -> Result<()> {
    let kubelet = cluster.kubelet();
    let has_count = async || {
        // A kubelet that is starting does not answer.
        let healthy = kubelet.allocatable().await.unwrap_or_default();
        Ok(healthy.get(&ResourceName::new(GPU)).filter(|devices| devices.len() == count).map(drop))
    };
    cluster.until("the kubelet's list", has_count).await
}

async fn registers_again(cluster: &Cluster, agent: &Running) -> Result<()> {
    let is_back = || agent.log().matches("is registered").count() > 1;
    cluster.until("a new registration", async || Ok(is_back().then_some(()))).await
}

/// The Node's count could be an earlier agent's, so this asks the kubelet too.
async fn serves(cluster: &Cluster, agent: &Running, count: usize) -> Result<()> {
    agent.logs("is registered").await?;
    kubelet_has(cluster, count).await?;
    cluster
        .node_until("the count", |node| {
            node.count(GPU) == count && node.condition.as_ref().is_some_and(|condition| condition.ok)
        })
        .await?;
    Ok(())
}

#[test]
#[ignore = "needs the test cluster"]
fn a_new_node_reaches_its_labelled_count_whenever_the_label_comes_and_however_busy_the_kubelet() -> Result<()>
{
    on_cluster("a10g", async |cluster| {
        set_counts(cluster, &[2, 3, 4, 30_000]).await?;
        cluster
            .kubectl(
                "taint node node-1 karpenter.sh/unregistered:NoExecute gpuwright.dev/not-ready:NoSchedule",
            )
            .await?;
        let mut agent = cluster.start_agent(&FOLLOW)?;
        choose(cluster, 4).await?;
        cluster.kubectl("taint node node-1 karpenter.sh/unregistered-").await?;
        assert_eq!(cluster.node_until("an offer", |node| node.count(GPU) > 0).await?.count(GPU), 4);
        cluster.node_until("the start-up taint to go", |node| node.taints.is_empty()).await?;

        // These pauses place the label in the race, and wait for nothing.
        for delay in [0, 3, 7, 15, 30, 60, 120, 500, 2000] {
            agent.terminate().await?;
            cluster.label(PLUGIN_CONFIG_LABEL, None).await?;
            agent = cluster.start_agent(&FOLLOW)?;
            sleep(Duration::from_millis(delay)).await;
            for count in [4, 2, 3, 2, 4].into_iter().take(if delay % 2 == 0 { 1 } else { 5 }) {
                choose(cluster, count).await?;
            }
            serves(cluster, &agent, 4).await?;
            assert_eq!(agent.log().matches("is registered").count(), 1);
        }
        // The kubelet takes a while over so long a list, and meanwhile closes a new registration for the old one.
        for restarts in [true, false, true, false] {
            choose(cluster, 30_000).await?;
            serves(cluster, &agent, 30_000).await?;
            choose(cluster, 4).await?;
            sleep(Duration::from_millis(15)).await;
            if restarts {
                let successor = cluster.start_agent(&FOLLOW)?;
                successor.logs("is registered").await?;
                std::mem::replace(&mut agent, successor).kill().await?;
                // The kubelet drops the resource when it notices the kill. Until then its record is the old one.
                let has_registered_again = || agent.log().matches("is registered").count() > 1;
                cluster
                    .until("a second registration", async || Ok(has_registered_again().then_some(())))
                    .await?;
            }
            serves(cluster, &agent, 4).await?;
        }
        cluster.create_pod("late", GPU).await?;
        cluster.device_of("late").await?;
        Ok(())
    })
}

#[test]
#[ignore = "needs the test cluster"]
fn the_largest_count_that_a_refusal_names_does_become_allocatable() -> Result<()> {
    on_cluster("a100-sxm4-40gb:8", async |cluster| {
        set_counts(cluster, &[7841, 7842]).await?;
        let agent = cluster.start_agent(&FOLLOW)?;
        choose(cluster, 7842).await?;
        wait_for_reason(cluster, Reason::InvalidPluginConfig, &["sliced-7842", "at most 7841"]).await?;
        choose(cluster, 7841).await?;
        serves(cluster, &agent, 8 * 7841).await?;
        // The list is longest with every device Unhealthy.
        cluster.machine(|machine| {
            for gpu in &mut machine.gpus {
                gpu.row_remap_failed = true;
            }
        });
        cluster
            .node_until("the faults", |node| {
                node.count(GPU) == 0 && node.health.as_ref().is_some_and(|health| !health.ok)
            })
            .await?;
        cluster.reports(Reason::Configured).await?;
        assert!(!agent.log().contains("closed the stream"));
        Ok(())
    })
}

#[test]
#[ignore = "needs the test cluster"]
fn devices_outlast_kubelet_restarts_a_surge_and_a_wrong_folder_is_named() -> Result<()> {
    on_cluster("t4:3", async |cluster| {
        let misconfigured = cluster.start_agent(&["--device-plugin-dir", "/nonexistent/device-plugins"])?;
        wait_for_reason(cluster, Reason::WaitingForKubelet, &["/nonexistent/device-plugins/kubelet.sock"])
            .await?;
        misconfigured.kill().await?;

        cluster.restart_kubelet().await?;
        let old = cluster.start_agent(&[])?;
        serves(cluster, &old, 3).await?;
        cluster.create_pod("bare", GPU).await?;
        let device = cluster.device_of("bare").await?;
        for pause in (0..20).map(|round| round * 37 % 400) {
            cluster.restart_kubelet().await?;
            sleep(Duration::from_millis(pause)).await;
        }
        kubelet_has(cluster, 3).await?;
        let new = cluster.start_agent(&[])?;
        new.logs("is registered").await?;
        old.terminate().await?;
        // When the old stream ends, the kubelet closes the new one, and admits no pod until there is another.
        registers_again(cluster, &new).await?;
        serves(cluster, &new, 3).await?;
        cluster.create_pod("second", GPU).await?;
        assert_ne!(cluster.device_of("second").await?, device);
        assert_eq!(cluster.device_of("bare").await?, device);

        // After a reboot the kubelet's stored IDs are on the very first list.
        new.kill().await?;
        cluster.machine(|machine| machine.reboot());
        let agent = cluster.start_agent(&[])?;
        serves(cluster, &agent, 3).await?;
        cluster.delete_pod("second").await?;
        cluster.create_pod("replacement", GPU).await?;
        assert_ne!(cluster.device_of("replacement").await?, device);
        Ok(())
    })
}

#[test]
#[ignore = "needs the test cluster"]
fn devices_come_back_when_a_plugin_that_registered_later_leaves() -> Result<()> {
    on_cluster("t4:3", async |cluster| {
        let agent = cluster.start_agent(&[])?;
        serves(cluster, &agent, 3).await?;
        let later = cluster.start_agent(&[])?;
        serves(cluster, &later, 3).await?;
        later.kill().await?;
        registers_again(cluster, &agent).await?;
        serves(cluster, &agent, 3).await?;
        cluster.create_pod("after", GPU).await?;
        cluster.device_of("after").await?;
        Ok(())
    })
}

#[test]
#[ignore = "needs the test cluster"]
fn through_cdi_a_program_in_a_pod_sees_only_its_device_and_a_cordon_lets_a_reset_through() -> Result<()> {
    on_cluster("h100-sxm-80gb:2", async |cluster| {
        cluster.lay_out_driver(&library()).await?;
        let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/list_devices.c");
        assert!(
            Command::new("cc").arg(source).arg("-o").arg(cluster.path(NODE).join("list")).status()?.success()
        );
        let _agent = cluster.start_on_nvml(&[
            "--device-list-strategy",
            "cdi-cri",
            "--http-address",
            "127.0.0.1:9402",
            "--gpu-metrics-address",
            "127.0.0.1:9400",
        ])?;
        cluster.reach("all-balanced").await?;

        // The image has only busybox, so the program and its C library come from the node.
        let paths = ["/list", "/lib64", &format!("/lib/{}-linux-gnu", std::env::consts::ARCH)];
        let volumes: Vec<_> = (0..)
            .zip(paths)
            .map(|(name, path)| json!({"name": format!("v{name}"), "hostPath": {"path": path}}))
            .collect();
        let mounts: Vec<_> = (0..)
            .zip(paths)
            .map(|(name, path)| json!({"name": format!("v{name}"), "mountPath": path, "readOnly": true}))
            .collect();
        let script = "echo $(/list) $(ls /dev | grep -x 'nvidia[0-9]'); sleep inf";
        let container = json!({
            "name": "c",
            "image": "localhost/busybox:1",
            "command": ["sh", "-c", script],
            "volumeMounts": mounts,
            "resources": {"limits": {"nvidia.com/mig-3g.40gb": 1}},
        });
        let manifest = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "viewer"},
            "spec": {"containers": [container], "volumes": volumes},
        });
        cluster.apply(&manifest.to_string()).await?;
        let [first, second] = cluster.machine(|machine| [0, 1].map(|index| machine.gpus[index].clone()));
        assert_eq!(
            cluster.device_of("viewer").await?.as_str(),
            format!("{} {} nvidia{}", first.uuid, first.devices()[3], first.minor)
        );

        // The second pod in the instance is known only by the cgroup of its process.
        cluster
            .apply(
                &manifest.to_string().replace("viewer", "guest").replace(r#""nvidia.com/mig-3g.40gb":1"#, ""),
            )
            .await?;
        for (pod, memory_mib) in [("viewer", 300), ("guest", 200)] {
            let work = Work { percent: 25, memory_mib, pod_uid: cluster.pods().get(pod).await?.metadata.uid };
            cluster.machine(|machine| machine.run(&first.devices()[3], "python", work))?;
        }
        let has_both = async || {
            let text = get("127.0.0.1:9400", "/metrics").await?;
            let ends = [r#"pod="viewer",container="c"} 300"#, r#"pod="guest",container="c"} 200"#];
            Ok(ends.iter().all(|end| text.contains(end)).then_some(()))
        };
        cluster.until("each pod's memory", has_both).await?;

        let index = gpuwright_model::GpuIndex(1);
        cluster.machine(|machine| {
            machine.raise_xid(gpuwright_sim::Xid { gpu: index, code: 119, instance: None })
        });
        let node = cluster
            .node_until("the fault", |node| {
                node.health.as_ref().is_some_and(|health| health.message.contains("Xid 119"))
            })
            .await?;
        assert_eq!(node.count("nvidia.com/mig-3g.40gb"), 1);
        assert!(
            get("127.0.0.1:9402", "/metrics").await?.contains("xid=\"119\"} 1")
                && get("127.0.0.1:9402", "/readyz").await?.starts_with("HTTP/1.1 200")
        );
        assert!(cluster.machine(|machine| machine.reset(index)).is_err(), "our own handles block it");
        cluster.kubectl(&format!("annotate node node-1 gpuwright.dev/cordon={}", second.uuid)).await?;
        cluster.until("the reset", async || Ok(cluster.machine(|machine| machine.reset(index).ok()))).await?;
        cluster.kubectl("annotate node node-1 gpuwright.dev/cordon-").await?;
        cluster
            .until("the instances", async || {
                Ok((cluster.machine(|machine| machine.gpus[1].devices()) == second.devices()).then_some(()))
            })
            .await?;
        cluster.node_until("the GPU to return", |node| node.count("nvidia.com/mig-3g.40gb") == 2).await?;
        Ok(())
    })
}

#[test]
#[ignore = "needs the test cluster"]
fn under_nvidias_names_it_serves_mps_replicas_without_an_api_server_and_publishes_a_node_feature()
-> Result<()> {
    on_cluster("a100-sxm4-40gb", async |cluster| {
        let config = cluster.path("plugin.yaml").display().to_string();
        fs::write(&config, "sharing: {mps: {resources: [{name: gpu, replicas: 4}]}}")?;
        let variables = [
            ("CONFIG_FILE", config.as_str()),
            ("MPS_ROOT", "/sim/mps"),
            ("KUBECONFIG", ""),
            ("GPUWRIGHT_POD_RESOURCES_DIR", "/nonexistent"),
        ];
        let plugin = cluster.start("nvidia-device-plugin", &[], &variables)?;
        plugin.logs("sim/mps/nvidia.com/gpu/pipe").await?;
        let supervisor = cluster.start("gpuwright", &["mps"], &[])?;
        cluster.create_job("client", GPU, "ls $CUDA_MPS_PIPE_DIRECTORY; sleep inf").await?;
        assert_eq!(cluster.device_of("client").await?.as_str(), "control");
        assert!(supervisor.terminate().await?.success());

        let version = json!({
            "name": "v1alpha1",
            "served": true,
            "storage": true,
            "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
        });
        let spec = json!({
            "group": "nfd.k8s-sigs.io",
            "scope": "Namespaced",
            "names": {"kind": "NodeFeature", "plural": "nodefeatures"},
            "versions": [version],
        });
        let manifest = json!({
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": "nodefeatures.nfd.k8s-sigs.io"},
            "spec": spec,
        });
        cluster.apply(&manifest.to_string()).await?;
        cluster.kubectl("wait --for condition=established crd/nodefeatures.nfd.k8s-sigs.io").await?;
        let admin = cluster.path("kubeconfig").display().to_string();
        for (config, replicas) in [("", "1"), (config.as_str(), "4")] {
            let _discovery = cluster.start(
                "gpu-feature-discovery",
                &[],
                &[("KUBECONFIG", &admin), ("POD_NAME", "client"), ("CONFIG_FILE", config)],
            )?;
            let line = r"get nodefeatures -l nfd.node.kubernetes.io/node-name=node-1 -o jsonpath={.items[*].metadata.ownerReferences[0].name}/{.items[*].spec.labels.nvidia\.com/gpu\.replicas}";
            cluster
                .until("the NodeFeature", async || {
                    Ok((cluster.kubectl(line).await? == format!("client/{replicas}")).then_some(()))
                })
                .await?;
        }
        Ok(())
    })
}

#[test]
#[ignore = "needs the test cluster and NVIDIA_DEVICE_PLUGIN"]
fn optional_a_pod_started_under_nvidias_plugin_survives_the_swap() -> Result<()> {
    on_cluster("a100-sxm4-40gb:2", async |cluster| {
        cluster.lay_out_driver(&library()).await?;
        fs::copy(std::env::var("NVIDIA_DEVICE_PLUGIN")?, cluster.path(NODE).join("plugin"))?;
        // It has its socket folder built in, so it runs inside the node.
        cluster
            .on_node(
                "LD_LIBRARY_PATH=/driver/usr/lib64 /plugin --device-discovery-strategy nvml \
                 --driver-root-ctr-path /driver >/plugin.log 2>&1 & echo $! >/plugin.pid",
            )
            .await?;
        cluster.create_pod("before", GPU).await?;
        let device = cluster.device_of("before").await?;
        cluster.on_node("kill $(cat /plugin.pid)").await?;

        let agent = cluster.start_on_nvml(&[])?;
        serves(cluster, &agent, 2).await?;
        cluster.restart_kubelet().await?;
        cluster
            .until("a second registration", async || {
                Ok((agent.log().matches("is registered").count() > 1).then_some(()))
            })
            .await?;
        cluster.create_pod("after", GPU).await?;
        assert_ne!(cluster.device_of("after").await?, device);
        assert_eq!(cluster.device_of("before").await?, device);
        Ok(())
    })
}
