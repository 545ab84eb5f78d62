//! What a ClusterPolicy says about nodes, and how it names images.

use std::path::PathBuf;

use gpuwright_model::{ListStrategy, NodePolicy, PluginSettings, Sandbox, SandboxMode};

use crate::spec::Spec;

/// NVIDIA's operator makes this ConfigMap itself, so a policy may name it although it does not exist.
pub(crate) const DEFAULT_MIG_CONFIGMAP: &str = "default-mig-parted-config";

/// The agent looks there by itself.
pub(crate) const USUAL_TOOLKIT: &str = "/usr/local/nvidia";

/// All that a node's labels depend on, besides the node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct LabelPolicy {
    pub sandbox: Option<Sandbox>,
    /// Whether a MIG-capable node with no config gets `all-disabled`.
    pub disables_mig: bool,
}

fn sandbox(spec: &Spec) -> Option<Sandbox> {
    if !spec.is_on("sandboxWorkloads", false) {
        return None;
    }
    let switches = spec.variables("vfioManager", |name| name == "BIND_NVSWITCHES");
    let mut aliases =
        spec.variables("kataSandboxDevicePlugin", |name| ["P_GPU_ALIAS", "NVSWITCH_ALIAS"].contains(&name));
    for (name, alias) in aliases
        .iter()
        .filter(|(_, alias)| !alias.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)))
    {
        spec.complain(
            "kataSandboxDevicePlugin.env",
            format!("{name} is {alias:?}, and a resource's name has only letters, digits, -, _ and ."),
        );
    }
    Some(Sandbox {
        default_workload: spec.keyword("sandboxWorkloads.defaultWorkload").unwrap_or_default(),
        mode: spec.keyword("sandboxWorkloads.mode").unwrap_or_default(),
        bind_nvswitches: switches.values().any(|value| value.eq_ignore_ascii_case("true") || value == "1"),
        gpu_alias: aliases.remove("P_GPU_ALIAS"),
        nvswitch_alias: aliases.remove("NVSWITCH_ALIAS"),
    })
}

pub(crate) fn for_labels(spec: &Spec) -> LabelPolicy {
    const PATH: &str = "migManager.config.default";
    let default = spec.text(PATH);
    default
        .as_ref()
        .filter(|name| *name != "all-disabled")
        .inspect(|name| spec.complain(PATH, format!("{name:?} is not all-disabled or empty")));
    LabelPolicy { sandbox: sandbox(spec), disables_mig: spec.is_on("migManager", true) && default.is_some() }
}

/// The kernel modules that the driver's pod loads after the driver itself. `None` if there are none.
fn modules_of_driver_pod(spec: &Spec) -> Option<Vec<String>> {
    if !spec.is_on("driver", true) {
        return None;
    }
    let all = [("gdrcopy", "gdrdrv"), ("gds", "nvidia_fs"), ("driver.rdma", "nvidia_peermem")];
    let enabled = all.into_iter().filter(|(section, _)| spec.is_on(section, false));
    let modules: Vec<_> = enabled.map(|(_, module)| module.to_owned()).collect();
    (!modules.is_empty()).then_some(modules)
}

pub(crate) fn for_agents(spec: &Spec) -> NodePolicy {
    let sandbox = sandbox(spec);
    let jobs =
        [("devicePlugin", "device-plugin"), ("gfd", "gpu-feature-discovery"), ("migManager", "mig-manager")];
    let for_vms = [
        ("vfioManager", "vfio-manager"),
        ("sandboxDevicePlugin", "sandbox-device-plugin"),
        ("kataSandboxDevicePlugin", "kata-sandbox-device-plugin"),
    ];
    // With VMs off, a card that we once gave to VFIO must still come back.
    let for_vms = for_vms.into_iter().filter(|(section, _)| !spec.is_on(section, false) && sandbox.is_some());
    let disabled = jobs
        .into_iter()
        .filter(|(section, _)| !spec.is_on(section, true))
        .chain(for_vms)
        .map(|(_, job)| job.to_owned())
        .collect();
    let uses_cdi = spec.is_on("cdi", true);
    let toolkit =
        Some(spec.path("toolkit.installDir", USUAL_TOOLKIT)).filter(|folder| folder != USUAL_TOOLKIT);
    let plugin = PluginSettings {
        mig_strategy: spec.keyword("mig.strategy"),
        pass_device_specs: Some(true),
        list_strategies: Some(if uses_cdi {
            vec![ListStrategy::CdiAnnotations, ListStrategy::CdiCri]
        } else {
            vec![ListStrategy::Envvar]
        }),
        hook_path: toolkit.map(|folder| PathBuf::from(folder).join("toolkit/nvidia-cdi-hook")),
        gds: spec.is_on("gds", false).then_some(true),
        // GPUDirect Storage reaches remote storage through InfiniBand's nodes.
        mofed: spec.is_on("gds", false).then_some(true),
        gdrcopy: spec.is_on("gdrcopy", false).then_some(true),
        follow_modules: Some(true),
        required_modules: modules_of_driver_pod(spec),
        ..PluginSettings::default()
    };
    NodePolicy {
        format: NodePolicy::FORMAT,
        plugin,
        default_strategy: Some(gpuwright_model::MigStrategy::None),
        mig_configmap: spec.text("migManager.config.name"),
        plugin_configmap: spec.text("devicePlugin.config.name"),
        plugin_default: spec.text("devicePlugin.config.default"),
        sandbox,
        disabled,
        has_toolkit: spec.is_on("toolkit", true),
        has_dcgm: ["dcgm", "dcgmExporter"].iter().any(|section| spec.is_on(section, true)),
        has_rollouts: false,
    }
}

/// The deploy labels of a workload, without the MIG manager's.
pub(crate) fn deploy_labels(
    workload: gpuwright_model::Workload,
    mode: SandboxMode,
) -> &'static [&'static str] {
    use gpuwright_model::Workload::{Container, VmPassthrough, VmVgpu};
    match (workload, mode) {
        (Container, _) => &[
            "driver",
            "container-toolkit",
            "device-plugin",
            "gpu-feature-discovery",
            "dcgm",
            "dcgm-exporter",
            "node-status-exporter",
            "operator-validator",
            "client",
        ],
        (VmPassthrough, SandboxMode::Kubevirt) => &[
            "vfio-manager",
            "kata-manager",
            "sandbox-device-plugin",
            "sandbox-validator",
            "cc-manager",
            "client",
        ],
        (VmPassthrough, SandboxMode::Kata) => &[
            "vfio-manager",
            "kata-manager",
            "kata-sandbox-device-plugin",
            "sandbox-validator",
            "cc-manager",
            "client",
        ],
        (VmVgpu, _) => &[
            "vgpu-manager",
            "vgpu-device-manager",
            "sandbox-device-plugin",
            "sandbox-validator",
            "cc-manager",
            "client",
        ],
    }
}

pub(crate) fn check_reference(reference: &str) -> Result<(), String> {
    let (name, digest) =
        reference.split_once('@').map_or((reference, None), |(name, digest)| (name, Some(digest)));
    let (name, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, "latest"));
    let is_word = |text: &str, marks: &str| {
        text.starts_with(|c: char| c.is_ascii_alphanumeric())
            && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
    };
    let (host, path) = name.split_once('/').unwrap_or(("host", name));
    let is_digest = |digest: &str| {
        digest
            .strip_prefix("sha256:")
            .is_some_and(|hex| hex.len() == 64 && hex.chars().all(|c| c.is_ascii_hexdigit()))
    };
    let is_sound = is_word(host, "._-:")
        && path.split('/').all(|part| is_word(part, "._-") && part == part.to_lowercase())
        && is_word(tag, "._-")
        && tag.len() <= 128;
    if is_sound && digest.is_none_or(is_digest) {
        Ok(())
    } else {
        Err(format!("{reference:?} is not an image reference such as registry.example/name:tag"))
    }
}

/// `None` if the section names no image.
pub(crate) fn image(spec: &Spec, section: &str) -> Result<Option<String>, String> {
    let [repository, image, version] = ["repository", "image", "version"]
        .map(|field| spec.peek(&format!("{section}.{field}")).as_str().unwrap_or_default());
    let reference = match [repository, image, version].map(str::is_empty) {
        [true, true, true] => return Ok(None),
        [true, false, true] => image.to_owned(),
        [false, false, false] => {
            format!("{repository}/{image}{}{version}", if version.starts_with("sha256:") { '@' } else { ':' })
        }
        _ => {
            return Err(format!(
                "spec.{section} names its image only in part; give repository, image and version, or the whole reference as image"
            ));
        }
    };
    check_reference(&reference).map(|()| Some(reference)).map_err(|cause| format!("spec.{section}: {cause}"))
}
