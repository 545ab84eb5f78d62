//! What tests of the operator and the chart do to a real cluster.

use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt, stream};
use gpuwright_agent::NodeView;
use k8s_openapi::api::core::v1::Node;
use kube::Api;
use kube::api::{ApiResource, DynamicObject, GroupVersionKind, Patch, PatchParams, PostParams};
use serde_json::{Value, json};

use super::node::view;
use super::repository;
use crate::wait::poll;
use crate::{Cluster, Running};

pub const IMAGE: &str = concat!("localhost/gpuwright:", env!("CARGO_PKG_VERSION"));
pub const NFD_GPU: &str = "feature.node.kubernetes.io/pci-10de.present";

pub fn chart() -> String {
    repository().join("charts/gpuwright").display().to_string()
}

/// A policy's spec, with all that runs NVIDIA's images turned off.
pub fn on_host_driver(mut spec: Value) -> Value {
    for section in ["driver", "toolkit", "dcgm", "dcgmExporter"] {
        spec[section]["enabled"] = json!(false);
    }
    spec
}

impl Cluster {
    /// Packs the program under test as `cargo xtask image` does, and loads it into every node.
    pub async fn load_image(&self, library: &Path) -> Result<()> {
        self.load_image_of(&self.program, library, IMAGE).await
    }

    /// Like [`load_image`](Self::load_image), for any build of the program.
    pub async fn load_image_of(&self, program: &Path, library: &Path, name: &str) -> Result<()> {
        let [stripped, simulated, archive] = ["program", "library", "image.tar"].map(|name| self.path(name));
        for (from, to) in [(program, &stripped), (library, &simulated)] {
            ensure!(Command::new("strip").arg(from).arg("-o").arg(to).status()?.success());
        }
        xtask::image::write(
            &xtask::image::files(&stripped, &simulated)?,
            "/usr/bin/gpuwright",
            name,
            &archive,
        )?;
        self.run(&["import", &archive.to_string_lossy()], "").await.map(drop)
    }

    /// The arguments are split at spaces, and `CHART` is ours. The namespace is `gpuwright`.
    pub async fn helm(&self, arguments: &str) -> Result<String> {
        let line = format!("exec helm --namespace gpuwright {arguments}");
        let chart = chart();
        let words: Vec<_> =
            line.split_whitespace().map(|word| if word == "CHART" { &chart } else { word }).collect();
        self.run(&words, "").await
    }

    /// Installs the CRD, and makes programs run with the role that the chart gives the operator.
    pub async fn prepare_for_operator(&self) -> Result<()> {
        self.kubectl(&format!("apply --server-side -f {}/crds", chart())).await?;
        self.apply(&self.helm("template gpuwright CHART --show-only templates/rbac.yaml").await?).await?;
        self.kubectl("wait --for condition=established crd/clusterpolicies.nvidia.com").await?;
        self.sign_in("gpuwright", "gpuwright-operator").await
    }

    pub fn start_operator(&self, identity: &str) -> Result<Running> {
        self.start("gpuwright", &["operator", "--identity", identity], &[])
    }

    /// Runs `sim fleet` as the cluster's administrator. The flags are split at spaces.
    pub fn start_fleet(&self, flags: &str) -> Result<Running> {
        let arguments: Vec<_> = ["sim", "fleet"].into_iter().chain(flags.split(' ')).collect();
        self.start(
            "gpuwright",
            &arguments,
            &[("KUBECONFIG", &self.path("kubeconfig").to_string_lossy()), ("GPUWRIGHT_SIM_DIR", "")],
        )
    }

    /// Runs Prometheus with the config in `prometheus.yml`.
    pub fn start_prometheus(&self, address: &str) -> Result<Running> {
        let mut command = tokio::process::Command::new(crate::cluster::tools().join("bin/prometheus"));
        command.env_clear().current_dir(self.path("")).args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=prometheus",
            "--web.listen-address",
            address,
        ]);
        Running::spawn(&mut command, &self.path("log/prometheus.log"))
    }

    pub fn nodes(&self) -> Api<Node> {
        Api::all(self.client.clone())
    }

    pub fn policies(&self) -> Api<DynamicObject> {
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("nvidia.com", "v1", "ClusterPolicy"));
        Api::all_with(self.client.clone(), &kind)
    }

    pub async fn set_policy(&self, name: &str, spec: Value) -> Result<()> {
        let policy = json!({"apiVersion": "nvidia.com/v1", "kind": "ClusterPolicy", "metadata": {"name": name}, "spec": spec});
        Ok(self
            .policies()
            .patch(name, &PatchParams::apply("test").force(), &Patch::Apply(policy))
            .await
            .map(drop)?)
    }

    /// Waits until a policy has that state, and its status all of `parts`.
    pub async fn wait_for_policy(&self, name: &str, state: &str, parts: &[&str]) -> Result<Value> {
        let mut last = Value::Null;
        let check = async || {
            last = self.policies().get(name).await?.data["status"].clone();
            Ok((last["state"] == state && parts.iter().all(|part| last.to_string().contains(part)))
                .then_some(()))
        };
        poll(&format!("{state} with {parts:?}"), check)
            .await
            .with_context(|| format!("{last:#}"))
            .map(|()| last)
    }

    /// Nodes with no kubelet, as copies of `template`.
    pub async fn add_nodes(&self, names: impl IntoIterator<Item = String>, template: &Value) -> Result<()> {
        let create = async |name: String| {
            let mut node: Node = serde_json::from_value(template.clone())?;
            node.metadata.name = Some(name);
            anyhow::Ok(self.nodes().create(&PostParams::default(), &node).await.map(drop)?)
        };
        stream::iter(names).map(create).buffer_unordered(16).try_collect().await
    }

    pub async fn relabel(&self, node: &str, labels: Value) -> Result<()> {
        Ok(self
            .nodes()
            .patch(node, &PatchParams::default(), &Patch::Merge(json!({"metadata": {"labels": labels}})))
            .await
            .map(drop)?)
    }

    pub async fn view_of(&self, node: &str) -> Result<NodeView> {
        Ok(view(&self.nodes().get(node).await?))
    }

    /// Waits until the Node of that name meets a condition.
    pub async fn wait_for_node(
        &self,
        node: &str,
        what: &str,
        condition: impl Fn(&NodeView) -> bool,
    ) -> Result<NodeView> {
        match poll(&format!("{what} on {node}"), async || {
            Ok(Some(self.view_of(node).await?).filter(&condition))
        })
        .await
        {
            Err(error) => Err(error.context(format!("{:#?}", self.view_of(node).await?))),
            found => found,
        }
    }

    /// How many requests so far have written to one of these resources, going by the API server's own count.
    pub async fn writes(&self, resources: &[&str]) -> Result<u64> {
        self.requests(resources, &["PATCH", "POST", "PUT", "APPLY", "DELETE"]).await
    }

    pub async fn requests(&self, resources: &[&str], verbs: &[&str]) -> Result<u64> {
        let metrics = self.kubectl("get --raw /metrics").await?;
        let is_counted = |line: &&str| {
            let has = |key: &str, values: &[&str]| {
                values.iter().any(|value| line.contains(&format!("{key}=\"{value}\"")))
            };
            line.starts_with("apiserver_request_total") && has(",resource", resources) && has("verb", verbs)
        };
        Ok(metrics
            .lines()
            .filter(is_counted)
            .filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok())
            .sum())
    }
}
