//! Starts, limits and stops the control daemons, and sets the compute mode of their GPUs.

use std::collections::BTreeSet;
use std::fs;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use gpuwright_machine::{MPS_CONTROL, MpsFolder};
use gpuwright_model::{GpuUuid, MpsDaemon, MpsDaemons, ResourceName};
use tokio::time::timeout;

use crate::hardware::Hardware;

const PROGRAM_TIMEOUT: Duration = Duration::from_secs(20);

// NVIDIA's MPS pod writes these two files, and probes look for them.
const READY_FILE: &str = ".ready";
const STARTED_FILE: &str = ".started";

#[derive(Clone, Copy, PartialEq, Eq)]
enum ComputeMode {
    Default,
    ExclusiveProcess,
}

pub(super) struct Supervisor {
    folder: MpsFolder,
    hardware: Hardware,
    /// The daemons that may be running. The agent offers the GPUs that are listed here, so a GPU is listed only after
    /// its limits have been read back and a server has started.
    applied: MpsDaemons,
    /// The GPUs whose compute mode we may have changed.
    exclusive: BTreeSet<GpuUuid>,
}

impl Supervisor {
    pub fn new(folder: MpsFolder, hardware: Hardware) -> Self {
        // After a crash, the daemons may still be running.
        let applied = folder.read(MpsFolder::APPLIED).unwrap_or_default();
        let exclusive = applied.values().flat_map(|daemon| daemon.gpus.keys().cloned()).collect();
        Self { folder, hardware, applied, exclusive }
    }

    pub fn folder(&self) -> &MpsFolder {
        &self.folder
    }

    pub fn applied(&self) -> &MpsDaemons {
        &self.applied
    }

    /// Does all that it can, and returns the first failure.
    pub async fn reconcile(&mut self, wanted: &MpsDaemons) -> Result<()> {
        let mut outcome = Ok(());
        for (resource, daemon) in self.applied.clone() {
            // The GPUs that a daemon sees are fixed at its start.
            if wanted.get(&resource).is_none_or(|wanted| wanted.visible != daemon.visible) {
                outcome = outcome.and(self.stop(&resource).await);
            }
        }
        for gpu in self.exclusive.clone() {
            if wanted.values().all(|daemon| !daemon.gpus.contains_key(&gpu)) {
                outcome = outcome.and(self.set_compute_mode(&gpu, ComputeMode::Default).await);
            }
        }
        for (resource, daemon) in wanted {
            outcome = outcome.and(self.reconcile_daemon(resource, daemon).await);
        }
        self.save()?;
        fs::write(self.folder.path.join(READY_FILE), "")?;
        outcome
    }

    pub async fn stop_all(mut self) -> Result<()> {
        self.reconcile(&MpsDaemons::new()).await?;
        for name in [MpsFolder::APPLIED, READY_FILE] {
            fs::remove_file(self.folder.path.join(name))?;
        }
        Ok(())
    }

    fn save(&self) -> Result<()> {
        self.folder.write(MpsFolder::APPLIED, &self.applied).map_err(|cause| anyhow!(cause))
    }

    async fn stop(&mut self, resource: &ResourceName) -> Result<()> {
        tracing::info!("stopping the MPS control daemon of {resource}");
        // A daemon that does not answer has stopped already.
        drop(self.folder.control(resource).quit().await);
        drop(fs::remove_file(self.folder.of(resource, STARTED_FILE)));
        self.applied.remove(resource);
        Ok(self.folder.report_failure(resource, None)?)
    }

    /// Keeps the agent from offering any GPU of this daemon.
    fn withdraw(&mut self, resource: &ResourceName, daemon: &MpsDaemon) -> Result<()> {
        drop(fs::remove_file(self.folder.of(resource, STARTED_FILE)));
        self.applied.insert(resource.clone(), MpsDaemon { gpus: Default::default(), ..daemon.clone() });
        self.save()
    }

    async fn reconcile_daemon(&mut self, resource: &ResourceName, wanted: &MpsDaemon) -> Result<()> {
        let is_running = self.folder.control(resource).ping().await.is_ok();
        if !is_running || !self.applied.contains_key(resource) {
            self.withdraw(resource, wanted)?;
        }

        // A GPU whose compute mode cannot be set is left out, and the others are served.
        let mut usable = wanted.clone();
        let mut gpu_outcome = Ok(());
        for gpu in wanted.gpus.keys() {
            if self.applied.get(resource).is_some_and(|applied| applied.gpus.contains_key(gpu)) {
                continue;
            }
            if let Err(error) = self.set_compute_mode(gpu, ComputeMode::ExclusiveProcess).await {
                usable.gpus.remove(gpu);
                gpu_outcome = gpu_outcome.and(Err(error));
            }
        }

        let outcome = if usable.gpus.is_empty() {
            std::mem::replace(&mut gpu_outcome, Ok(()))
        } else if self.applied.get(resource) == Some(&usable) {
            Ok(())
        } else {
            self.serve(resource, &usable, is_running).await
        };
        if let Err(error) = outcome {
            self.withdraw(resource, wanted)?;
            self.folder.report_failure(resource, Some(&error.to_string()))?;
            return Err(error);
        }
        self.folder.report_failure(resource, None)?;
        gpu_outcome
    }

    async fn serve(&mut self, resource: &ResourceName, daemon: &MpsDaemon, is_running: bool) -> Result<()> {
        if !is_running {
            self.start_daemon(resource, daemon).await?;
        }
        for gpu in daemon.gpus.values().filter(|gpu| gpu.memory_limit_mib.is_none()) {
            tracing::warn!(
                "GPU {} reports no memory size, so its MPS clients get no memory limit",
                gpu.index
            );
        }
        let control = self.folder.control(resource);
        control.set_limits(daemon).await?;
        control.try_server().await?;
        self.applied.insert(resource.clone(), daemon.clone());
        Ok(fs::write(self.folder.of(resource, STARTED_FILE), "")?)
    }

    async fn start_daemon(&self, resource: &ResourceName, daemon: &MpsDaemon) -> Result<()> {
        tracing::info!("starting the MPS control daemon of {resource}");
        for name in ["pipe", "log"] {
            let folder = self.folder.of(resource, name);
            fs::create_dir_all(&folder)
                .map_err(|error| anyhow!("cannot make {}: {error}", folder.display()))?;
        }
        // Under SELinux containers may use only such files. Elsewhere this fails, and does not matter.
        let _ = rustix::fs::setxattr(
            self.folder.of(resource, "pipe"),
            "security.selinux",
            b"system_u:object_r:container_file_t:s0",
            rustix::fs::XattrFlags::REPLACE,
        );
        // A simulated daemon has no clients, and runs without the right to mount.
        let shared_memory = self.hardware.simulator.is_none().then(|| self.folder.shared_memory());
        let mut command = self.folder.daemon_command(resource, daemon, shared_memory.as_deref())?;
        match timeout(PROGRAM_TIMEOUT, command.stdin(Stdio::null()).status()).await {
            Ok(Ok(status)) if status.success() => Ok(()),
            Ok(Ok(status)) => bail!("{MPS_CONTROL} -d ended with {status}; see the log of \"gpuwright mps\""),
            Ok(Err(error)) => bail!("cannot start {MPS_CONTROL}: {error}; run \"gpuwright mps\" privileged"),
            Err(_) => bail!("{MPS_CONTROL} -d did not end within {PROGRAM_TIMEOUT:?}"),
        }
    }

    async fn set_compute_mode(&mut self, gpu: &GpuUuid, mode: ComputeMode) -> Result<()> {
        // A call that fails may still have taken effect.
        self.exclusive.insert(gpu.clone());
        if let Some(roots) = &self.hardware.roots {
            let name = match mode {
                ComputeMode::Default => "DEFAULT",
                ComputeMode::ExclusiveProcess => "EXCLUSIVE_PROCESS",
            };
            let failed = format!("cannot set the compute mode of {gpu} to {name}");
            let mut command = roots.command("nvidia-smi").map_err(|cause| anyhow!("{failed}: {cause}"))?;
            command.args(["-i", gpu.as_str(), "-c", name]);
            let output = timeout(PROGRAM_TIMEOUT, command.output())
                .await
                .map_err(|_| anyhow!("{failed}: nvidia-smi did not end within {PROGRAM_TIMEOUT:?}"))?
                .map_err(|error| anyhow!("{failed}: cannot run nvidia-smi: {error}"))?;
            let said = [output.stdout, output.stderr].concat();
            let said = String::from_utf8_lossy(&said).trim().replace('\n', " ");
            ensure!(output.status.success(), "{failed}: nvidia-smi ended with {}: {said}", output.status);
        } else if let Some(simulator) = &self.hardware.simulator {
            simulator.with(|machine| {
                for simulated in machine.gpus.iter_mut().filter(|simulated| simulated.uuid == *gpu) {
                    simulated.exclusive = mode == ComputeMode::ExclusiveProcess;
                }
            })?;
        }
        if mode == ComputeMode::Default {
            self.exclusive.remove(gpu);
        }
        Ok(())
    }
}
