//! What a node is for, and which of the agent's jobs are switched on there. Pure.

use gpuwright_api::{DEPLOY_LABEL_PREFIX, MANAGED_LABEL, OPERANDS_LABEL, Reason, WORKLOAD_LABEL};
use gpuwright_model::{NodePolicy, Sandbox, SandboxMode, Workload};
use serde::{Deserialize, Serialize};

use crate::report::Finding;
use crate::{NodeView, Phase, PodView, Settings};

/// The `app` labels of NVIDIA's pods.
const PLUGINS: [&str; 2] = ["nvidia-device-plugin-daemonset", "nvidia-device-plugin"];
const MIG_MANAGERS: [&str; 1] = ["nvidia-mig-manager"];
const VFIO_MANAGERS: [&str; 1] = ["nvidia-vfio-manager"];
const SANDBOX_PLUGINS: [&str; 3] = [
    "nvidia-sandbox-device-plugin-daemonset",
    "nvidia-kata-sandbox-device-plugin-daemonset",
    "nvidia-kubevirt-gpu-dp-ds",
];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Orders {
    pub policy: NodePolicy,
    /// `None` while a wrong label is all that the node has ever had.
    pub workload: Option<Workload>,
    /// Offering devices to the kubelet.
    pub serve: bool,
    pub partition: bool,
    /// Giving cards to VFIO, and taking them back.
    pub rebind: bool,
    pub label: bool,
    pub validate: bool,
}

impl Default for Orders {
    fn default() -> Self {
        Self::new(&NodeView::default(), &NodePolicy::default(), None).0
    }
}

fn deploy<'a>(node: &'a NodeView, job: &str) -> Option<&'a str> {
    node.label(&format!("{DEPLOY_LABEL_PREFIX}{job}")).filter(|value| !value.is_empty())
}

/// With no policy of its own, an agent goes by the deploy labels that an operator has set.
fn implied_sandbox(node: &NodeView) -> Option<Sandbox> {
    let is_managed = node.label(MANAGED_LABEL) == Some("true");
    let has = |job| deploy(node, job).is_some_and(|value| value != "false" || is_managed);
    let default_workload = [("vfio-manager", Workload::VmPassthrough), ("vgpu-manager", Workload::VmVgpu)]
        .into_iter()
        .find(|(job, _)| has(job))?
        .1;
    let mode = if has("kata-sandbox-device-plugin") { SandboxMode::Kata } else { SandboxMode::Kubevirt };
    Some(Sandbox { default_workload, mode, ..Sandbox::default() })
}

impl Orders {
    /// A wrong workload label leaves the node at its `earlier` workload.
    pub fn new(node: &NodeView, policy: &NodePolicy, earlier: Option<Workload>) -> (Self, Option<Finding>) {
        let mut policy = policy.clone();
        if policy.format == 0 && policy.sandbox.is_none() {
            policy.sandbox = implied_sandbox(node);
        }
        let chosen = gpuwright_api::workload(node.label(WORKLOAD_LABEL), policy.sandbox.as_ref());
        let (workload, finding) = match chosen {
            Ok(workload @ Workload::VmVgpu) => {
                let text = "The workload vm-vgpu is not supported, so nothing is offered; use NVIDIA's vGPU components on this node, or vm-passthrough";
                (Some(workload), Some(Finding::new(Reason::WorkloadUnsupported, text)))
            }
            Ok(workload) => (Some(workload), None),
            Err(cause) => (
                earlier,
                Some(Finding::new(
                    Reason::InvalidWorkload,
                    format!("The node stays as it is, because {cause}"),
                )),
            ),
        };
        let is_managed = node.label(MANAGED_LABEL) == Some("true");
        let is_on = |job: &str| {
            let by_label = match deploy(node, job) {
                None | Some("true") => is_managed || node.label(OPERANDS_LABEL) != Some("false"),
                Some(value) => is_managed && value == "false",
            };
            by_label && !policy.disabled.contains(job)
        };
        let (is_container, is_passthrough) =
            (workload == Some(Workload::Container), workload == Some(Workload::VmPassthrough));
        let plugin = match policy.sandbox.as_ref().filter(|_| is_passthrough).map(|sandbox| sandbox.mode) {
            None => "device-plugin",
            Some(SandboxMode::Kubevirt) => "sandbox-device-plugin",
            Some(SandboxMode::Kata) => "kata-sandbox-device-plugin",
        };
        let orders = Self {
            serve: (is_container || is_passthrough) && is_on(plugin),
            partition: is_container && is_on("mig-manager"),
            rebind: (is_container || is_passthrough) && is_on("vfio-manager"),
            label: (is_container || is_passthrough) && is_on("gpu-feature-discovery"),
            validate: is_on(if is_container { "operator-validator" } else { "sandbox-validator" }),
            workload,
            policy,
        };
        (orders, finding)
    }

    pub fn is_for_containers(&self) -> bool {
        self.workload == Some(Workload::Container)
    }

    pub fn is_for_vms(&self) -> bool {
        self.workload == Some(Workload::VmPassthrough)
    }

    pub fn settings(&self, own: &Settings) -> Settings {
        Settings {
            strategy: self.policy.default_strategy.unwrap_or(own.strategy),
            plugin: own.plugin.or(&self.policy.plugin),
            plugin_default: own.plugin_default.clone().or(self.policy.plugin_default.clone()),
            ..own.clone()
        }
    }

    /// The jobs that are off although the workload has them.
    pub fn note(&self) -> Option<String> {
        let jobs = [
            ("offering devices", self.serve),
            ("partitioning", self.partition || self.is_for_vms()),
            ("binding to VFIO", self.rebind || !self.is_for_vms()),
        ];
        let off = gpuwright_model::join(jobs.iter().filter(|(_, on)| !on).map(|(name, _)| name));
        (!off.is_empty() && (self.is_for_containers() || self.is_for_vms()))
            .then(|| format!("Switched off by a deploy label or the policy: {off}"))
    }
}

/// NVIDIA's components that are live on the node, each described for a message.
#[derive(Default)]
pub(crate) struct Rivals {
    pub plugin: Option<String>,
    pub mig_manager: Option<String>,
    vfio_manager: Option<String>,
    sandbox_plugin: Option<String>,
}

impl Rivals {
    /// `sockets` are those of other device plugins that accept a connection.
    pub fn find(pods: &[PodView], sockets: &[String]) -> Self {
        let pod = |apps: &[&str]| {
            let is_rival = |pod: &&PodView| {
                pod.phase != Phase::Ended && pod.app.as_deref().is_some_and(|app| apps.contains(&app))
            };
            pods.iter().find(is_rival).map(|pod| format!("pod {}", pod.name))
        };
        let socket = |starts: &[&str]| {
            sockets
                .iter()
                .find(|name| starts.iter().any(|start| name.starts_with(start)))
                .map(|name| format!("the plugin behind {name}"))
        };
        Self {
            plugin: pod(&PLUGINS).or_else(|| socket(&["nvidia-gpu", "nvidia-mig", "nvidia.sock"])),
            mig_manager: pod(&MIG_MANAGERS),
            vfio_manager: pod(&VFIO_MANAGERS),
            sandbox_plugin: pod(&SANDBOX_PLUGINS)
                .or_else(|| socket(&["kubevirt-"]).filter(|_| sockets.iter().any(|name| is_for_a_gpu(name)))),
        }
    }

    /// One that does a job of ours.
    pub fn finding(&self, orders: &Orders) -> Option<Finding> {
        let for_vms = orders.is_for_vms();
        let contested = [
            (&self.plugin, orders.serve || for_vms && orders.rebind, "device-plugin"),
            (&self.mig_manager, orders.partition, "mig-manager"),
            (&self.vfio_manager, for_vms && orders.rebind, "vfio-manager"),
            (&self.sandbox_plugin, for_vms && orders.serve, "sandbox-device-plugin"),
        ];
        let (rival, job) = contested
            .into_iter()
            .find_map(|(rival, is_ours, job)| Some((rival.as_ref().filter(|_| is_ours)?, job)))?;
        let text = format!(
            "Waiting for {rival} to end, which does the job {job} here; to send it away, label the Node {DEPLOY_LABEL_PREFIX}{job}=false {MANAGED_LABEL}=true"
        );
        Some(Finding::new(Reason::WaitingForRival, text))
    }
}

/// KubeVirt's own sockets, such as `kubevirt-kvm.sock`, have no capital letter.
fn is_for_a_gpu(socket: &str) -> bool {
    socket.strip_prefix("kubevirt-").is_some_and(|name| name.starts_with(|c: char| c.is_ascii_uppercase()))
}
