//! `gpuwright mps`: keeps NVIDIA's MPS control daemons as the agent asks. It is a process of its own, so that
//! restarting the agent breaks no client.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use gpuwright_machine::MpsFolder;
use gpuwright_model::{GpuUuid, Holds, MpsDaemon, MpsDaemons, Plan, ResourceName};
use rustix::mount::{MountFlags, mount};
use tokio::process::Command;
use tokio::time::{Instant, timeout};

use crate::hardware::{Hardware, HardwareArgs};
use crate::node::{read_config, termination};
use crate::output::{self, Logs};

const PERIOD: Duration = Duration::from_millis(250);
const PROBE_PERIOD: Duration = Duration::from_secs(2);
const DEADLINE: Duration = Duration::from_secs(20);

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

struct Supervisor {
    folder: MpsFolder,
    hardware: Hardware,
    applied: MpsDaemons,
    /// The GPUs whose compute mode we may have changed.
    exclusive: BTreeSet<GpuUuid>,
}

pub async fn run(args: Args, hardware: &HardwareArgs) -> Result<()> {
    output::start_logs(Logs::Daemon, false);
    let (mut shutdown, hardware) = (std::pin::pin!(termination()?), hardware.open_or_pool(&args.pool_dir)?);
    let usual = if Path::new("/mps").is_dir() { "/mps" } else { "/run/nvidia/mps" };
    let folder = MpsFolder {
        path: args.mps_dir.or(hardware.simulated_mps()).unwrap_or(usual.into()),
        roots: hardware.roots.clone(),
    };
    shared_memory(&folder.path.join("shm"), hardware.simulator.is_none())?;
    let fixed = match &args.plugin_config_file {
        Some(path) => Some(from_config(path, &hardware).await?),
        None => None,
    };
    // After a crash, the daemons may still be running.
    let applied = folder.read(MpsFolder::APPLIED).unwrap_or_default();
    let exclusive = applied.values().flat_map(|daemon| daemon.gpus.keys().cloned()).collect();
    let mut supervisor = Supervisor { folder, hardware, applied, exclusive };
    let (mut wanted, mut due, mut complaint) = (supervisor.applied.clone(), Instant::now(), None);
    loop {
        let news = fixed
            .clone()
            .or_else(|| supervisor.folder.read(MpsFolder::WANTED))
            .filter(|news| *news != wanted);
        if news.is_some() || Instant::now() >= due {
            wanted = news.unwrap_or(wanted);
            let failure = supervisor.follow(&wanted).await.err().map(|error| format!("{error:#}"));
            failure.as_ref().filter(|_| failure != complaint).inspect(|cause| tracing::warn!("{cause}"));
            (complaint, due) = (failure, Instant::now() + PROBE_PERIOD);
        }
        if timeout(PERIOD, &mut shutdown).await.is_ok() {
            supervisor.follow(&MpsDaemons::new()).await?;
            return [MpsFolder::APPLIED, ".ready"]
                .iter()
                .try_for_each(|name| Ok(fs::remove_file(supervisor.folder.path.join(name))?));
        }
    }
}

async fn from_config(path: &Path, hardware: &Hardware) -> Result<MpsDaemons> {
    let (scheme, inventory, plan, holds) = (
        read_config(Some(path))?.scheme(),
        hardware.gpus.inventory().await?,
        Plan::default(),
        Holds::default(),
    );
    gpuwright_planner::check_sharing(&inventory, &plan, &scheme)?;
    let mut offer = gpuwright_planner::offer(&inventory, &plan, &scheme, &holds);
    Ok(gpuwright_planner::mps_daemons(&inventory, &scheme, &holds, &MpsDaemons::new(), &mut offer))
}

/// Clients get this as their `/dev/shm`. A tmpfs takes half of the memory unless told otherwise.
fn shared_memory(path: &Path, is_real: bool) -> Result<()> {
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

async fn finish(mut command: Command, doing: &str) -> Result<()> {
    let status = timeout(DEADLINE, command.stdin(Stdio::null()).status())
        .await
        .with_context(|| format!("{doing} did not end within {DEADLINE:?}"))?;
    let status = status.with_context(|| format!("{doing} failed"))?;
    ensure!(status.success(), "{doing} ended with {status}");
    Ok(())
}

impl Supervisor {
    /// Does all that it can, and returns the first failure.
    async fn follow(&mut self, wanted: &MpsDaemons) -> Result<()> {
        let mut outcome = Ok(());
        let is_wanted = |resource, daemon: &MpsDaemon| {
            wanted.get(resource).is_some_and(|it| it.visible == daemon.visible)
        };
        let applied = self.applied.clone();
        for (resource, _) in applied.iter().filter(|(resource, daemon)| !is_wanted(resource, daemon)) {
            tracing::info!("stopping the MPS control daemon of {resource}");
            // One that does not answer has stopped already.
            drop(self.folder.tell(resource, "quit", DEADLINE).await);
            drop(fs::remove_file(self.folder.of(resource, ".started")));
            self.applied.remove(resource);
        }
        for gpu in self
            .exclusive
            .clone()
            .into_iter()
            .filter(|gpu| wanted.values().all(|daemon| !daemon.gpus.contains_key(gpu)))
        {
            outcome =
                outcome.and(self.set_exclusive(&gpu, false).await.map(|()| _ = self.exclusive.remove(&gpu)));
        }
        for (resource, daemon) in wanted {
            let is_running = self.folder.probe(resource).await.is_ok();
            if !is_running || self.applied.get(resource) != Some(daemon) {
                outcome = outcome.and(self.start(resource, daemon, is_running).await);
            }
        }
        self.folder.write(MpsFolder::APPLIED, &self.applied).map_err(|cause| anyhow!(cause))?;
        outcome.and(fs::write(self.folder.path.join(".ready"), "").map_err(Into::into))
    }

    async fn start(&mut self, resource: &ResourceName, daemon: &MpsDaemon, is_running: bool) -> Result<()> {
        for gpu in daemon.gpus.keys() {
            self.exclusive.insert(gpu.clone());
            self.set_exclusive(gpu, true).await?;
        }
        if !is_running {
            tracing::info!("starting the MPS control daemon of {resource}");
            // Until it has its limits, the agent must not take it for ready.
            self.applied.insert(resource.clone(), MpsDaemon { gpus: Default::default(), ..daemon.clone() });
            self.folder.write(MpsFolder::APPLIED, &self.applied).map_err(|cause| anyhow!(cause))?;
            ["pipe", "log"].iter().try_for_each(|name| fs::create_dir_all(self.folder.of(resource, name)))?;
            // Under SELinux containers may use only such files. Elsewhere this fails, and does not matter.
            let _ = rustix::fs::setxattr(
                self.folder.of(resource, "pipe"),
                "security.selinux",
                b"system_u:object_r:container_file_t:s0",
                rustix::fs::XattrFlags::REPLACE,
            );
            let mut command = self.folder.control(resource).map_err(|cause| anyhow!(cause))?;
            let visible = daemon
                .visible
                .as_ref()
                .map(|gpus| gpus.iter().map(GpuUuid::as_str).collect::<Vec<_>>().join(","));
            command.arg("-d").envs(visible.map(|list| ("CUDA_VISIBLE_DEVICES", list)));
            finish(command, "starting the MPS control daemon").await?;
        }
        let limits = daemon.gpus.values().filter_map(|gpu| {
            if gpu.memory_limit_mib.is_none() {
                tracing::warn!(
                    "GPU {} reports no memory size, so its MPS clients get no memory limit",
                    gpu.index
                );
            }
            Some(format!("set_default_device_pinned_mem_limit {} {}M", gpu.index, gpu.memory_limit_mib?))
        });
        for line in
            limits.chain([format!("set_default_active_thread_percentage {}", daemon.thread_percentage)])
        {
            self.folder
                .tell(resource, &line, DEADLINE)
                .await
                .map_err(|cause| anyhow!("{line} failed: {cause}"))?;
        }
        self.applied.insert(resource.clone(), daemon.clone());
        Ok(fs::write(self.folder.of(resource, ".started"), "")?)
    }

    async fn set_exclusive(&self, gpu: &GpuUuid, exclusive: bool) -> Result<()> {
        if let Some(roots) = &self.hardware.roots {
            let mut command = roots.command("nvidia-smi").map_err(|cause| anyhow!(cause))?;
            command.args(["-i", gpu.as_str(), "-c", if exclusive { "EXCLUSIVE_PROCESS" } else { "DEFAULT" }]);
            finish(command, &format!("setting the compute mode of {gpu}")).await?;
        } else if let Some(simulator) = &self.hardware.simulator {
            simulator.with(|machine| {
                machine
                    .gpus
                    .iter_mut()
                    .filter(|one| one.uuid == *gpu)
                    .for_each(|one| one.exclusive = exclusive)
            })?;
        }
        Ok(())
    }
}
