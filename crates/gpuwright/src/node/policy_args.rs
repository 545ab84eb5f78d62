//! The agent's flags for what the GPU Operator and its validator and VFIO manager would do.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use gpuwright_agent::Labels;
use gpuwright_api::{KERNEL_FACT, OS_FACT, OS_VERSION_FACT};
use gpuwright_machine::Validator;
use gpuwright_model::{NodePolicy, Sandbox, SandboxMode, Workload};

use crate::hardware::Hardware;

#[derive(clap::Args)]
#[command(next_help_heading = "Policy")]
pub struct PolicyArgs {
    /// With no policy: heed the label nvidia.com/gpu.workload.config, and take container or vm-passthrough without it
    #[arg(
        long,
        env = "DEFAULT_GPU_WORKLOAD_CONFIG",
        value_name = "WORKLOAD",
        conflicts_with = "policy_configmap"
    )]
    default_workload: Option<Workload>,
    /// With that: kubevirt or kata
    #[arg(long, env = "GPUWRIGHT_SANDBOX_MODE", value_name = "MODE", default_value = "kubevirt")]
    sandbox_mode: SandboxMode,
    /// Publish the node's PCI, OS and kernel facts as labels, and idle if it has no GPU
    #[arg(long, env = "GPUWRIGHT_DISCOVER")]
    discover: bool,
    /// Do the validator's work, with its files in this folder, such as /run/nvidia/validations
    #[arg(long, env = "GPUWRIGHT_VALIDATIONS_DIR", value_name = "DIR")]
    validations_dir: Option<PathBuf>,
    /// Leave the /dev/char links out of that work
    #[arg(long, env = "DISABLE_DEV_CHAR_SYMLINK_CREATION")]
    disable_dev_char_symlink_creation: bool,
}

impl PolicyArgs {
    /// The policy of an agent that follows none.
    pub fn own(&self) -> NodePolicy {
        let sandbox = self.default_workload.map(|default_workload| Sandbox {
            default_workload,
            mode: self.sandbox_mode,
            ..Sandbox::default()
        });
        NodePolicy { sandbox, ..NodePolicy::default() }
    }

    pub fn facts(&self, host: &Path) -> Option<Labels> {
        // The first is often an absolute link, which would lead into our own root.
        let read = |name: &&str| std::fs::read_to_string(host.join(name)).ok();
        let release = ["etc/os-release", "usr/lib/os-release"].iter().find_map(read).unwrap_or_default();
        let field = |name: &str| release.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix('='));
        let kernel = rustix::system::uname().release().to_string_lossy().into_owned();
        let facts = [
            (OS_FACT, field("ID")),
            (OS_VERSION_FACT, field("VERSION_ID")),
            (KERNEL_FACT, Some(kernel.as_str())),
        ];
        self.discover.then(|| {
            facts
                .into_iter()
                .filter_map(|(name, value)| Some((name.to_owned(), label_value(value?))))
                .collect()
        })
    }

    pub fn validator(&self, host: &Path, hardware: &Hardware) -> Option<Arc<Validator>> {
        let (folder, makes_links) = (self.validations_dir.clone()?, !self.disable_dev_char_symlink_creation);
        Some(Arc::new(Validator {
            folder,
            host: host.to_owned(),
            roots: hardware.roots.clone(),
            makes_links,
        }))
    }
}

/// As Node Feature Discovery spells it.
fn label_value(text: &str) -> String {
    let legal: String = text
        .chars()
        .map(|c| if c.is_ascii_alphanumeric() || "-.".contains(c) { c } else { '_' })
        .take(63)
        .collect();
    legal.trim_matches(|c: char| !c.is_ascii_alphanumeric()).to_owned()
}
