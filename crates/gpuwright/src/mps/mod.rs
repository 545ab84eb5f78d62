//! `gpuwright mps`: keeps NVIDIA's MPS control daemons as the agent asks. It is a process of its own, so that
//! restarting the agent breaks no client.

mod supervisor;

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use gpuwright_machine::MpsFolder;
use gpuwright_model::{Holds, MpsDaemons, Plan};
use rustix::mount::{MountFlags, mount};
use tokio::time::{Instant, timeout};

use self::supervisor::Supervisor;
use crate::hardware::{Hardware, HardwareArgs};
use crate::node::{read_config, termination};
use crate::output::{self, Logs};

/// How often the agent's file is read.
const PERIOD: Duration = Duration::from_millis(250);
/// How often the daemons are checked. After each failure in a row the time doubles, since a try opens the GPUs.
const PROBE_PERIOD: Duration = Duration::from_secs(2);
const MAX_PROBE_PERIOD: Duration = Duration::from_secs(16);

#[derive(clap::Args)]
pub struct Args {
    /// The host's MPS folder as this program sees it [default: /mps if that exists, else /run/nvidia/mps]
    #[arg(long, env = "GPUWRIGHT_MPS_DIR", value_name = "DIR")]
    mps_dir: Option<PathBuf>,
    /// Where the agent keeps a simulated pool's machine, which is used if it has GPUs
    #[arg(long, env = "GPUWRIGHT_POOL_DIR", value_name = "DIR", default_value = "/var/lib/gpuwright/pool")]
    pool_dir: PathBuf,
    /// Go by this plugin config, as read at the start, rather than by the agent
    #[arg(long, env = "CONFIG_FILE", value_name = "FILE")]
    plugin_config_file: Option<PathBuf>,
}

pub async fn run(args: Args, hardware: &HardwareArgs) -> Result<()> {
    output::start_logs(Logs::Daemon, false);
    let mut shutdown = std::pin::pin!(termination()?);
    let hardware = hardware.open_or_pool(&args.pool_dir)?;
    let usual = if Path::new("/mps").is_dir() { "/mps" } else { "/run/nvidia/mps" };
    let folder = MpsFolder {
        path: args.mps_dir.or(hardware.simulated_mps()).unwrap_or(usual.into()),
        roots: hardware.roots.clone(),
    };
    make_shared_memory(&folder.shared_memory(), hardware.simulator.is_none())?;
    let fixed = match &args.plugin_config_file {
        Some(path) => Some(from_config(path, &hardware).await?),
        None => None,
    };
    let mut supervisor = Supervisor::new(folder, hardware);
    let mut wanted = supervisor.applied().clone();
    let mut period = PROBE_PERIOD;
    let mut next_probe = Instant::now();
    let mut last_failure = None;
    loop {
        let asked = fixed.clone().or_else(|| supervisor.folder().read(MpsFolder::WANTED));
        let changed = asked.filter(|asked| *asked != wanted);
        if changed.is_some() || Instant::now() >= next_probe {
            wanted = changed.unwrap_or(wanted);
            let failure = supervisor.reconcile(&wanted).await.err().map(|error| error.to_string());
            match &failure {
                Some(_) if failure == last_failure => period = MAX_PROBE_PERIOD.min(period * 2),
                Some(cause) => {
                    tracing::warn!("{cause}");
                    period = PROBE_PERIOD;
                }
                None => period = PROBE_PERIOD,
            }
            last_failure = failure;
            next_probe = Instant::now() + period;
        }
        if timeout(PERIOD, &mut shutdown).await.is_ok() {
            return supervisor.stop_all().await;
        }
    }
}

async fn from_config(path: &Path, hardware: &Hardware) -> Result<MpsDaemons> {
    let scheme = read_config(Some(path))?.scheme();
    let inventory = hardware.gpus.inventory().await?;
    let plan = Plan::default();
    let holds = Holds::default();
    gpuwright_planner::check_sharing(&inventory, &plan, &scheme)?;
    let mut offer = gpuwright_planner::offer(&inventory, &plan, &scheme, &holds);
    Ok(gpuwright_planner::mps_daemons(&inventory, &scheme, &holds, &MpsDaemons::new(), &mut offer))
}

/// Clients get this as their `/dev/shm`. A tmpfs takes half of the memory unless told otherwise.
fn make_shared_memory(path: &Path, is_real: bool) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("cannot make {}; set --mps-dir", path.display()))?;
    if is_real && fs::metadata(path)?.dev() == fs::metadata(path.join(".."))?.dev() {
        mount(
            "shm",
            path,
            "tmpfs",
            MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC,
            c"mode=1777",
        )
        .with_context(|| format!("cannot mount a tmpfs on {}; run privileged", path.display()))?;
    }
    Ok(())
}
