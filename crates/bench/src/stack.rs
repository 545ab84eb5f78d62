//! Either side's programs for a node, on the real kubelet and the simulated NVML library.

use std::fs;
use std::path::Path;

use anyhow::Result;
use gpuwright_agent::NodeView;
use gpuwright_testbed::churn::{STEADY, Target};
use gpuwright_testbed::{Cluster, NODE, NodeSummary, Running, TestNode};
use serde_json::json;

use crate::{Bench, Side, usage};

/// NVIDIA's programs. All but the first keep running.
const PROGRAMS: [&str; 5] = [
    "nvidia-mig-parted",
    "nvidia-mig-manager",
    "nvidia-device-plugin",
    "gpu-feature-discovery",
    "config-manager",
];

/// NVIDIA's programs read `/proc` and `/sys` at fixed paths.
const LAUNCHER: &str = r#"
export LD_LIBRARY_PATH=/driver/usr/lib64 PATH=/nvidia:/usr/bin:/bin KUBECONFIG=/nvidia/kubeconfig NODE_NAME=node-1
exec unshare --mount sh -c 'mount --bind /driver/sys /sys && mount --bind /driver/proc /proc && exec "$@"' sh "$@"
"#;

pub enum NodeStack {
    Ours(Running),
    Nvidia,
}

impl NodeStack {
    /// Returns once the node has the config of `first`, and offers its resource.
    pub async fn start(
        bench: &Bench,
        side: Side<'_>,
        cluster: &Cluster,
        configs: &str,
        first: Target,
    ) -> Result<Self> {
        Self::start_with_flags(bench, side, cluster, configs, first, &[]).await
    }

    /// `agent_flags` are for our side.
    pub async fn start_with_flags(
        bench: &Bench,
        side: Side<'_>,
        cluster: &Cluster,
        configs: &str,
        first: Target,
        agent_flags: &[&str],
    ) -> Result<Self> {
        cluster.lay_out_driver(&bench.library()).await?;
        let file = cluster.path(NODE).join("config.yaml");
        fs::write(&file, configs)?;
        cluster.select(first.config).await?;
        let stack = match side {
            Side::Ours => {
                let file = file.to_string_lossy();
                Self::Ours(cluster.start_on_nvml(&[&["--mig-config-file", &file], agent_flags].concat())?)
            }
            Side::Nvidia(folder) => start_nvidias(cluster, folder).await.map(|()| Self::Nvidia)?,
        };
        wait_until_settled(cluster, first.resource).await?;
        Ok(stack)
    }

    /// The IDs of the side's processes. For NVIDIA it first starts the two config-managers, which only this needs.
    pub async fn all_processes(&self, cluster: &Cluster) -> Result<Vec<u32>> {
        let Self::Ours(agent) = self else {
            let start = "sh /nvidia/run config-manager --node-label nvidia.com/device-plugin.config --config-file-srcdir /nvidia/configs \
                --config-file-dst /tmp/$i.yaml --default-config default --send-signal=false";
            cluster
                .on_node(&format!("mkdir /nvidia/configs; echo version: v1 >/nvidia/configs/default; for i in 1 2; do {start} >/nvidia/$i.log 2>&1 & done"))
                .await?;
            let files: Vec<_> =
                PROGRAMS[1..].iter().map(|name| cluster.path(NODE).join("nvidia").join(name)).collect();
            let all = async || Ok(Some(usage::running(&files)?).filter(|pids| pids.len() == 5));
            return cluster.until("NVIDIA's five processes", all).await;
        };
        usage::with_children(agent.pid()?)
    }
}

pub async fn wait_until_settled(cluster: &Cluster, resource: &str) -> Result<NodeView> {
    let is_settled = |node: &NodeView| {
        node.state() == Some("success") && [resource, STEADY].iter().all(|name| node.count(name) > 0)
    };
    cluster.node_until(resource, is_settled).await
}

/// The manager restarts the other two by their labels, so those are DaemonSets.
async fn start_nvidias(cluster: &Cluster, folder: &Path) -> Result<()> {
    let home = cluster.path(NODE).join("nvidia");
    fs::create_dir(&home)?;
    for name in PROGRAMS {
        fs::copy(folder.join(name), home.join(name))?;
    }
    fs::copy(cluster.path("kubeconfig"), home.join("kubeconfig"))?;
    fs::write(home.join("run"), LAUNCHER)?;
    let both = "--mig-strategy mixed --device-discovery-strategy nvml --driver-root-ctr-path /driver";
    for (app, component, line) in [
        ("nvidia-device-plugin-daemonset", "device-plugin", "nvidia-device-plugin"),
        (
            "gpu-feature-discovery",
            "gpu-feature-discovery",
            "gpu-feature-discovery --use-node-feature-api=false -o /tmp/features",
        ),
    ] {
        let label = format!("nvidia.com/gpu.deploy.{component}");
        let line = format!("chroot /host /bin/sh /nvidia/run {line} {both}");
        let container = json!({
            "name": "main", "image": "localhost/busybox:1", "command": line.split(' ').collect::<Vec<_>>(),
            "securityContext": {"privileged": true}, "volumeMounts": [{"name": "host", "mountPath": "/host"}],
        });
        let pod = json!({"nodeSelector": {&label: "true"}, "containers": [container], "volumes": [{"name": "host", "hostPath": {"path": "/"}}]});
        let spec = json!({"selector": {"matchLabels": {"app": app}}, "template": {"metadata": {"labels": {"app": app}}, "spec": pod}});
        let metadata = json!({"name": app, "namespace": "gpuwright"});
        cluster
            .apply(
                &json!({"apiVersion": "apps/v1", "kind": "DaemonSet", "metadata": metadata, "spec": spec})
                    .to_string(),
            )
            .await?;
        cluster.label(&label, Some("true")).await?;
    }
    // The manager dials the node's bus whether or not it has anything to say.
    let bus =
        "mkdir -p /run/dbus && dbus-daemon --session --fork --address unix:path=/run/dbus/system_bus_socket";
    let manager = "nvidia-mig-manager --config-file /config.yaml --host-root-mount / --default-gpu-clients-namespace gpuwright";
    cluster
        .on_node(&format!("{bus} >/dev/null 2>&1; sh /nvidia/run {manager} >/nvidia/manager.log 2>&1 &"))
        .await
        .map(drop)
}
