//! A real cluster, made by `xtask/cluster.sh`: etcd, API server, scheduler, kubelet, containerd and runc.

use std::cell::Cell;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::{StreamExt, TryStreamExt};
use gpuwright_agent::{Condition, NodeView};
use gpuwright_api::{CONFIGURED_CONDITION, HEALTHY_CONDITION};
use gpuwright_model::{DeviceId, ResourceName};
use gpuwright_sim::{Machine, Simulator, parse_spec};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::api::{DeleteParams, LogParams, Patch, PatchParams, PostParams};
use kube::config::{KubeConfigOptions, Kubeconfig};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, Config, ResourceExt};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::sync::watch;

use crate::program::{PATIENCE, poll};
use crate::{Running, Stage};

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
        drop(script(&["down"], self.0.path()).status());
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

    /// The same, with these feature gates on.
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

    /// Nothing of gpuwright's is installed.
    pub fn with_nodes<T: Send>(
        program: &Path,
        nodes: u32,
        gpus: &str,
        test: impl AsyncFnOnce(&Self) -> Result<T> + Send,
    ) -> Result<T> {
        Self::up(program, nodes, gpus, "", test)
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
        outcome.inspect_err(|_| eprintln!("{}", last_logs(folder)))
    }

    async fn connect(folder: &Path, program: &Path, gpus: &str) -> Result<Self> {
        let file = Kubeconfig::read_from(folder.join("kubeconfig"))?;
        let mut config = Config::from_custom_kubeconfig(file, &KubeConfigOptions::default()).await?;
        config.proxy_url = None;
        let client = Client::try_from(config)?;
        let (sender, node) = watch::channel(
            Api::<Node>::all(client.clone()).get_opt(NODE).await?.as_ref().map(view).unwrap_or_default(),
        );
        let nodes = watcher(
            Api::<Node>::all(client.clone()),
            watcher::Config::default().fields(&format!("metadata.name={NODE}")),
        )
        .default_backoff()
        .applied_objects();
        tokio::spawn(nodes.map_ok(move |node| sender.send_replace(view(&node))).count());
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

    pub async fn until<T>(&self, what: &str, ask: impl AsyncFnMut() -> Result<Option<T>>) -> Result<T> {
        poll(what, ask).await
    }

    /// Makes a service account the one that programs run as from now on.
    pub async fn sign_in(&self, namespace: &str, account: &str) -> Result<()> {
        let token = self.kubectl(&format!("create token --duration 12h -n {namespace} {account}")).await?;
        let mut config: Value = serde_json::from_str(&self.kubectl("config view --raw -o json").await?)?;
        config["users"][0]["user"] = json!({"token": token.trim()});
        Ok(fs::write(self.path("agent.kubeconfig"), config.to_string())?)
    }

    /// Runs the program under `name`, with the variables that a DaemonSet would set and no others.
    pub fn start(&self, name: &str, arguments: &[&str], variables: &[(&str, &str)]) -> Result<Running> {
        let kubelet = self.path(NODE).join("var/lib/kubelet");
        let mut command = Command::new(&self.program);
        command.arg0(name).args(arguments).env_clear();
        command
            .env("NODE_NAME", NODE)
            .env("POD_NAMESPACE", "gpuwright")
            .env("KUBECONFIG", self.path("agent.kubeconfig"));
        command.env("GPUWRIGHT_DEVICE_PLUGIN_DIR", kubelet.join("device-plugins"));
        command.env("GPUWRIGHT_CDI_DIR", self.path(NODE).join("etc/cdi"));
        command.env("GPUWRIGHT_POD_RESOURCES_DIR", kubelet.join("pod-resources"));
        command
            .env("GPUWRIGHT_SIM_DIR", self.path(NODE).join("sim"))
            .env("HOST_ROOT_MOUNT", self.path("host"));
        self.processes.set(self.processes.get() + 1);
        Running::spawn(
            command.envs(variables.iter().copied()),
            &self.path(&format!("log/gpuwright-{:03}.log", self.processes.get())),
        )
    }

    /// Runs `kubectl gpuwright` as the cluster's administrator. Returns whether it succeeded, and all that it said.
    pub async fn command(&self, line: &str) -> Result<(bool, String)> {
        let mut command = Command::new(&self.program);
        command
            .arg0("kubectl-gpuwright")
            .args(line.split_whitespace())
            .current_dir(&self.folder)
            .kill_on_drop(true);
        let output = command.env_clear().env("KUBECONFIG", self.path("kubeconfig")).output().await?;
        Ok((output.status.success(), String::from_utf8([output.stdout, output.stderr].concat())?))
    }

    /// `spec` is YAML.
    pub async fn set_layout(&self, name: &str, spec: &str) -> Result<()> {
        self.apply(&format!(
            "apiVersion: gpuwright.dev/v1alpha1\nkind: GpuLayout\nmetadata: {{name: {name}}}\nspec: {spec}"
        ))
        .await
    }

    pub fn start_agent(&self, flags: &[&str]) -> Result<Running> {
        self.start("gpuwright", &[&["agent"], flags].concat(), &[])
    }

    /// Makes `/driver` on the node a simulated driver root.
    pub async fn lay_out_driver(&self, library: &Path) -> Result<()> {
        let draft = self.path(NODE).join("draft");
        self.start(
            "gpuwright",
            &["sim", "driver-root", &draft.to_string_lossy(), "--library", &library.to_string_lossy()],
            &[],
        )?
        .logs("Use it with")
        .await?;
        Ok(fs::rename(draft, self.path(NODE).join("driver"))?)
    }

    /// Starts an agent that goes through the NVML library in that root.
    pub fn start_on_nvml(&self, flags: &[&str]) -> Result<Running> {
        let [root, driver, cdi, own] =
            ["", "driver", "etc/cdi", "own"].map(|name| self.path(NODE).join(name).display().to_string());
        let arguments =
            ["agent", "--driver-root", &driver, "--cdi-dir", &cdi, "--state-dir", &own, "--lock-dir", &own];
        self.start(
            "gpuwright",
            &[&arguments, flags].concat(),
            &[("GPUWRIGHT_SIM_DIR", ""), ("HOST_ROOT_MOUNT", &root)],
        )
    }

    pub async fn on_node(&self, script: &str) -> Result<String> {
        self.on_nth_node(1, script).await
    }

    pub async fn on_nth_node(&self, number: u32, script: &str) -> Result<String> {
        self.run(&["node", &number.to_string(), "sh", "-c", script], "").await
    }

    pub fn kubelet_pid(&self, node: u32) -> String {
        fs::read_to_string(self.path(&format!("node-{node}/run/kubelet.pid"))).unwrap_or_default()
    }

    pub async fn restart_kubelet(&self) -> Result<()> {
        self.restart_nth_kubelet(1).await
    }

    /// Returns when the old one has gone and the new one has been started.
    pub async fn restart_nth_kubelet(&self, node: u32) -> Result<()> {
        let before = self.kubelet_pid(node);
        self.run(&["restart-kubelet", &node.to_string()], "").await?;
        poll("a new kubelet", async || Ok((self.kubelet_pid(node) != before).then_some(()))).await
    }

    /// Returns when it answers again.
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

fn last_logs(folder: &Path) -> String {
    let mut logs: Vec<_> =
        fs::read_dir(folder.join("log")).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    let entries =
        |folder: PathBuf| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    logs.extend(
        entries(folder.to_owned()).flat_map(|node| entries(node.join("var/log/containers"))).filter_map(
            |link| Some(link.ancestors().nth(4)?.join(fs::read_link(&link).ok()?.strip_prefix("/").ok()?)),
        ),
    );
    logs.retain(|path| path.to_string_lossy().contains("gpuwright-"));
    logs.sort();
    let tail = |path: &PathBuf| {
        let text = fs::read_to_string(path).unwrap_or_default();
        let lines: Vec<_> = text.lines().collect();
        format!("{}\n{}\n", path.display(), lines[lines.len().saturating_sub(12)..].join("\n"))
    };
    logs[logs.len().saturating_sub(8)..].iter().map(tail).collect()
}

/// Written apart from the agent's own reading of a Node.
pub(crate) fn view(node: &Node) -> NodeView {
    let json = serde_json::to_value(node).unwrap_or_default();
    let items = |list: &Value| list.as_array().cloned().unwrap_or_default();
    let counts = |field: &str| {
        let ours = json["status"][field]
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(name, _)| name.starts_with("nvidia.com/"));
        ours.filter_map(|(name, count)| {
            Some((ResourceName::new(name), count.as_str()?.replace('k', "000").parse().ok()?))
        })
        .collect()
    };
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    let condition = |kind: &str| {
        let found =
            items(&json["status"]["conditions"]).into_iter().find(|condition| condition["type"] == kind)?;
        Some(Condition {
            ok: found["status"] == "True",
            reason: text(&found["reason"]),
            message: text(&found["message"]),
        })
    };
    NodeView {
        labels: node.labels().clone(),
        taints: items(&json["spec"]["taints"]).iter().map(|taint| text(&taint["key"])).collect(),
        capacity: counts("capacity"),
        allocatable: counts("allocatable"),
        condition: condition(CONFIGURED_CONDITION),
        health: condition(HEALTHY_CONDITION),
        ..NodeView::default()
    }
}

impl Stage for Cluster {
    fn simulator(&self) -> &Simulator {
        &self.simulator
    }

    async fn label(&self, key: &str, value: Option<&str>) -> Result<()> {
        let patch = Patch::Merge(json!({"metadata": {"labels": {key: value}}}));
        Api::<Node>::all(self.client.clone()).patch(NODE, &PatchParams::default(), &patch).await?;
        self.node_until("our own label", |node| node.label(key) == value).await.map(drop)
    }

    async fn node_until(&self, what: &str, holds: impl Fn(&NodeView) -> bool) -> Result<NodeView> {
        let mut node = self.node.clone();
        let found =
            tokio::time::timeout(PATIENCE, async { node.wait_for(holds).await.map(|node| node.clone()) })
                .await;
        Ok(found.with_context(|| format!("waited in vain for {what}: {:#?}", *self.node.borrow()))??)
    }

    async fn create_pod(&self, name: &str, resource: &str) -> Result<()> {
        self.create_job(name, resource, "trap exit TERM; echo $NVIDIA_VISIBLE_DEVICES; sleep inf & wait")
            .await
    }

    async fn device_of(&self, name: &str) -> Result<DeviceId> {
        let ask = async || {
            let status = self.pods().get(name).await?.status.unwrap_or_default();
            match status.phase.as_deref() {
                Some("Pending") | None => return Ok(None),
                Some("Running") => {}
                Some(phase) => bail!("pod {name} is {phase}: {:?} {:?}", status.reason, status.message),
            }
            // The kubelet may be restarting.
            let output = self.pods().logs(name, &LogParams::default()).await.unwrap_or_default();
            Ok(output.lines().next().map(DeviceId::new))
        };
        poll(&format!("pod {name} to run"), ask).await
    }

    async fn delete_pod(&self, name: &str) -> Result<()> {
        Ok(self.pods().delete(name, &DeleteParams::default()).await.map(drop)?)
    }
}
