//! A real cluster, made by `xtask/cluster.sh`: etcd, API server, scheduler, kubelet, containerd and runc.

mod driver_images;
mod logs;
mod node;
pub mod operator;
mod programs;
mod shell;

use std::cell::Cell;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, anyhow, ensure};
use futures::{StreamExt, TryStreamExt};
use gpuwright_agent::NodeView;
use gpuwright_kubelet::KubeletSockets;
use gpuwright_sim::{Machine, Simulator, parse_spec};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::PostParams;
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Config};
use logs::report_failure;
use node::view;
use rustix::process::Pid;
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::json;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::sync::watch;

use crate::wait::poll;

pub const NODE: &str = "node-1";

pub fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

pub fn tools() -> PathBuf {
    std::env::var_os("CLUSTER_TOOLS").map_or(repository().join("target/tools/cluster"), PathBuf::from)
}

fn script(arguments: &[&str], folder: &Path) -> std::process::Command {
    let mut command = std::process::Command::new(repository().join("xtask/cluster.sh"));
    command.arg(arguments[0]).arg(folder).args(&arguments[1..]).env("CLUSTER_TOOLS", tools());
    command
}

/// Stops the cluster when dropped.
struct Namespaces(tempfile::TempDir);

impl Drop for Namespaces {
    fn drop(&mut self) {
        if let Err(error) = script(&["down"], self.0.path()).status() {
            eprintln!("cannot stop the cluster in {}: {error}", self.0.path().display());
        }
    }
}

pub struct Cluster {
    folder: PathBuf,
    pub(crate) program: PathBuf,
    simulator: Simulator,
    pub client: Client,
    node: watch::Receiver<NodeView>,
    processes: Cell<u32>,
}

impl Cluster {
    /// One node, on which programs run with the role in `examples/rbac.yaml`.
    pub fn with<T: Send>(
        program: &Path,
        gpus: &str,
        test: impl AsyncFnOnce(&Self) -> Result<T> + Send,
    ) -> Result<T> {
        Self::with_gates(program, gpus, "", test)
    }

    /// Like [`with`](Self::with), with these feature gates on.
    pub fn with_gates<T: Send>(
        program: &Path,
        gpus: &str,
        gates: &str,
        test: impl AsyncFnOnce(&Self) -> Result<T> + Send,
    ) -> Result<T> {
        Self::up(program, 1, gpus, gates, async |cluster| {
            let files = [
                "charts/gpuwright/crds/gpulayouts.yaml",
                "charts/gpuwright/crds/gpunodes.yaml",
                "examples/rbac.yaml",
            ];
            let texts = files.iter().map(|file| fs::read_to_string(repository().join(file)));
            cluster.apply(&texts.collect::<Result<Vec<_>, _>>()?.join("---\n")).await?;
            cluster.sign_in("gpuwright", "gpuwright-agent").await?;
            test(cluster).await
        })
    }

    /// A cluster of so many nodes, in which nothing of gpuwright's is installed.
    pub fn with_nodes<T: Send>(
        program: &Path,
        nodes: u32,
        gpus: &str,
        test: impl AsyncFnOnce(&Self) -> Result<T> + Send,
    ) -> Result<T> {
        Self::up(program, nodes, gpus, "", test)
    }

    /// Like [`with_nodes`](Self::with_nodes), with these feature gates on.
    pub fn with_gated_nodes<T: Send>(
        program: &Path,
        nodes: u32,
        gates: &str,
        test: impl AsyncFnOnce(&Self) -> Result<T> + Send,
    ) -> Result<T> {
        Self::up(program, nodes, "t4", gates, test)
    }

    /// Starts a cluster, and runs `test` on a thread inside its network, which has no route out.
    fn up<T: Send>(
        program: &Path,
        nodes: u32,
        gpus: &str,
        gates: &str,
        test: impl AsyncFnOnce(&Self) -> Result<T> + Send,
    ) -> Result<T> {
        // A socket's path has at most 107 bytes, so this ignores TMPDIR.
        let namespaces = Namespaces(tempfile::Builder::new().prefix("gw").tempdir_in("/tmp")?);
        let folder = namespaces.0.path();
        let up = script(&["up", &nodes.to_string()], folder).env("FEATURE_GATES", gates).output()?;
        let log = fs::read_to_string(folder.join("log/cluster.log")).unwrap_or_default();
        ensure!(
            up.status.success(),
            "the cluster did not start: {}{log}",
            String::from_utf8_lossy(&up.stderr)
        );
        let network = File::open(format!("/proc/{}/ns/net", fs::read_to_string(folder.join("pid"))?.trim()))?;
        let inside = || {
            move_into_link_name_space(network.as_fd(), Some(LinkNameSpaceType::Network))?;
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
            runtime.block_on(async { test(&Self::connect(folder, program, gpus).await?).await })
        };
        let outcome = std::thread::scope(|scope| scope.spawn(inside).join())
            .unwrap_or_else(|_| Err(anyhow!("the test panicked")));
        if outcome.is_err()
            && let Err(error) = report_failure(folder)
        {
            eprintln!("cannot report on the cluster in {}: {error:#}", folder.display());
        }
        outcome
    }

    async fn connect(folder: &Path, program: &Path, gpus: &str) -> Result<Self> {
        let file = Kubeconfig::read_from(folder.join("kubeconfig"))?;
        let mut config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
        config.proxy_url = None;
        let client = Client::try_from(config)?;
        let nodes = Api::<Node>::all(client.clone());
        let first = nodes.get_opt(NODE).await?;
        let (sender, node) = watch::channel(first.as_ref().map(view).unwrap_or_default());
        let only_first = watcher::Config::default().fields(&format!("metadata.name={NODE}"));
        let updates = watcher(nodes, only_first).default_backoff().applied_objects();
        tokio::spawn(updates.map_ok(move |node| sender.send_replace(view(&node))).count());
        // Inside the node's root, where its pods can mount it.
        let simulator = Simulator::in_folder(
            &folder.join(NODE).join("sim"),
            Some(Machine::new(NODE, &parse_spec(gpus)?)),
        )?;
        let cluster = Self {
            folder: folder.to_owned(),
            program: program.canonicalize()?,
            simulator,
            client,
            node,
            processes: Cell::new(0),
        };
        cluster
            .apply(r#"{"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "gpuwright"}}"#)
            .await?;
        Ok(cluster)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.join(name)
    }

    /// The first node, as it changes.
    pub fn watch_node(&self) -> watch::Receiver<NodeView> {
        self.node.clone()
    }

    pub fn pods(&self) -> Api<Pod> {
        Api::default_namespaced(self.client.clone())
    }

    pub(crate) async fn run(&self, arguments: &[&str], input: &str) -> Result<String> {
        let mut command = Command::from(script(arguments, &self.folder));
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
        child.stdin.take().context("no pipe")?.write_all(input.as_bytes()).await?;
        let output = child.wait_with_output().await?;
        ensure!(output.status.success(), "{arguments:?} failed: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    /// The arguments are split at spaces.
    pub async fn kubectl(&self, arguments: &str) -> Result<String> {
        self.run(&["exec", "kubectl"].into_iter().chain(arguments.split_whitespace()).collect::<Vec<_>>(), "")
            .await
    }

    pub async fn apply(&self, manifest: &str) -> Result<()> {
        self.run(&["exec", "kubectl", "apply", "-f", "-"], manifest).await.map(drop)
    }

    pub async fn until<T>(&self, what: &str, check: impl AsyncFnMut() -> Result<Option<T>>) -> Result<T> {
        poll(what, check).await
    }

    /// `spec` is YAML.
    pub async fn set_layout(&self, name: &str, spec: &str) -> Result<()> {
        self.apply(&format!(
            "apiVersion: gpuwright.dev/v1alpha1\nkind: GpuLayout\nmetadata: {{name: {name}}}\nspec: {spec}"
        ))
        .await
    }

    /// Runs a shell script on the first node.
    pub async fn on_node(&self, script: &str) -> Result<String> {
        self.on_nth_node(1, script).await
    }

    pub async fn on_nth_node(&self, number: u32, script: &str) -> Result<String> {
        self.run(&["node", &number.to_string(), "sh", "-c", script], "").await
    }

    pub fn kubelet_pid(&self, node: u32) -> String {
        fs::read_to_string(self.path(&format!("node-{node}/run/kubelet.pid"))).unwrap_or_default()
    }

    pub async fn scheduler_pid(&self) -> Result<Pid> {
        let pid = self.run(&["scheduler-pid"], "").await?.trim().parse()?;
        Pid::from_raw(pid).context("the scheduler has no process")
    }

    /// A client of the first node's kubelet.
    pub fn kubelet(&self) -> KubeletSockets {
        let folder = self.path(NODE).join("var/lib/kubelet");
        KubeletSockets::new(&folder.join("device-plugins"), Some(&folder.join("pod-resources")))
    }

    pub async fn restart_kubelet(&self) -> Result<()> {
        self.restart_nth_kubelet(1).await
    }

    /// Returns when the old kubelet has gone and the new one has been started.
    pub async fn restart_nth_kubelet(&self, node: u32) -> Result<()> {
        let before = self.kubelet_pid(node);
        self.run(&["restart-kubelet", &node.to_string()], "").await?;
        poll("a new kubelet", async || Ok((self.kubelet_pid(node) != before).then_some(()))).await
    }

    /// Returns when the API server answers again.
    pub async fn restart_api_server(&self) -> Result<()> {
        self.run(&["restart-apiserver"], "").await.map(drop)
    }

    /// A pod that runs a shell script, with the simulated machine's folder at `/sim`.
    pub async fn create_job(&self, name: &str, resource: &str, script: &str) -> Result<()> {
        let pod = json!({
            "metadata": {"name": name, "labels": {"app": name}},
            "spec": {
                "restartPolicy": "Never",
                "terminationGracePeriodSeconds": 1,
                "automountServiceAccountToken": false,
                "volumes": [{"name": "sim", "hostPath": {"path": "/sim"}}],
                "containers": [{
                    "name": "work",
                    "image": "localhost/busybox:1",
                    "command": ["sh", "-c", script],
                    "resources": {"limits": {resource: "1"}},
                    "volumeMounts": [{"name": "sim", "mountPath": "/sim", "readOnly": true}],
                }],
            },
        });
        Ok(self.pods().create(&PostParams::default(), &serde_json::from_value(pod)?).await.map(drop)?)
    }
}
