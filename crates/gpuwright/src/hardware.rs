//! The flags that say which GPUs a command works on: the machine's own, or simulated ones.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpuwright_formats::{Invalid, Source};
use gpuwright_machine::{DriverGate, Gpus, LockFile, MACHINE_LINK, NvmlProcess, Pci, Roots, Sysfs};
use gpuwright_model::{Bus, Inventory, join};
use gpuwright_sim::{Capture, Machine, SimGpus, SimPci, Simulator, parse_spec};

/// Seeds the UUIDs of a simulated machine that is no node.
const STANDALONE: &str = "gpuwright";

#[derive(clap::Args)]
#[command(next_help_heading = "GPUs")]
pub struct HardwareArgs {
    #[command(flatten)]
    pub backend: BackendArgs,
    /// The folder that the driver is installed under, or a host's root with the driver in a usual place
    #[arg(long, global = true, env = "GPUWRIGHT_DRIVER_ROOT", value_name = "DIR", default_value = "/")]
    driver_root: PathBuf,
    /// The folder that holds the driver's dev folder [default: the driver root if it has one, else /]
    #[arg(long, global = true, env = "GPUWRIGHT_DEV_ROOT", value_name = "DIR")]
    dev_root: Option<PathBuf>,
}

/// The flags that the MIG manager link, which names its roots in its own way, takes too.
#[derive(clap::Args)]
#[command(next_help_heading = "GPUs")]
pub struct BackendArgs {
    /// Simulate these GPUs, or the ones in a capture file
    #[arg(long, global = true, env = "GPUWRIGHT_SIM", value_name = "MODEL[:COUNT],…")]
    sim: Option<String>,
    /// Keep the simulated machine in this folder, shared with other processes
    #[arg(long, global = true, env = "GPUWRIGHT_SIM_DIR", value_name = "DIR")]
    pub sim_dir: Option<PathBuf>,
    /// The driver version of a new simulated machine
    #[arg(long, global = true, env = "GPUWRIGHT_SIM_DRIVER", value_name = "VERSION", requires = "sim", value_parser = driver_version)]
    sim_driver: Option<String>,
    /// The driver's library folder, below its root, if that is not a usual one
    #[arg(long, global = true, env = "GPUWRIGHT_DRIVER_LIBRARY_DIR", value_name = "DIR")]
    driver_library_dir: Option<PathBuf>,
    /// The same for its programs
    #[arg(long, global = true, env = "GPUWRIGHT_DRIVER_PROGRAM_DIR", value_name = "DIR")]
    driver_program_dir: Option<PathBuf>,
    /// Where a driver container installs it, below --driver-root [default: /run/nvidia/driver]
    #[arg(long, global = true, env = "GPUWRIGHT_DRIVER_INSTALL_DIR", value_name = "DIR")]
    driver_install_dir: Option<PathBuf>,
    /// Use a driver container's driver only while this file exists, and let go of it when the file is removed
    #[arg(long, global = true, env = "GPUWRIGHT_DRIVER_READY_FILE", value_name = "FILE")]
    driver_ready_file: Option<PathBuf>,
    /// Where the lock is that keeps two programs from changing GPUs at once
    #[arg(
        long,
        global = true,
        env = "GPUWRIGHT_LOCK_DIR",
        value_name = "DIR",
        default_value = "/run/gpuwright"
    )]
    lock_dir: PathBuf,
    /// How long one call to the driver may take
    #[arg(long, global = true, env = "GPUWRIGHT_DRIVER_TIMEOUT", value_name = "DURATION", default_value = "60s", value_parser = duration)]
    driver_timeout: Duration,
}

pub fn duration(text: &str) -> Result<Duration, String> {
    const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);
    let parsed =
        humantime::parse_duration(text).map_err(|error| format!("{error}; write it like 30s or 5m"))?;
    if parsed > YEAR { Err("the longest is a year".to_owned()) } else { Ok(parsed) }
}

pub fn driver_version(text: &str) -> Result<String, &'static str> {
    let is_version = text.split('.').all(|part| part.parse::<u32>().is_ok());
    if is_version { Ok(text.to_owned()) } else { Err("it is not a driver version such as 535.104.05") }
}

pub struct Hardware {
    pub gpus: Arc<dyn Gpus>,
    pub simulator: Option<Simulator>,
    /// `None` for a simulated machine, unless it is given a simulated driver root.
    pub roots: Option<Roots>,
    deadline: Duration,
}

impl Hardware {
    /// `host` is where the host's root is mounted.
    pub fn pci(&self, host: &Path) -> Arc<dyn Pci> {
        let own = self.roots.as_ref().map(Roots::sys).filter(|sys| sys != Path::new("/sys"));
        match self.simulator.clone() {
            Some(simulator) => Arc::new(SimPci { simulator, deadline: self.deadline }),
            None => Arc::new(Sysfs::new(own.unwrap_or(host.join("sys")), host.to_owned(), self.deadline)),
        }
    }

    pub fn simulated_mps(&self) -> Option<PathBuf> {
        Some(self.simulator.as_ref()?.folder()?.join("mps"))
    }
}

impl HardwareArgs {
    pub fn open(&self) -> Result<Hardware> {
        self.open_as(STANDALONE)
    }

    /// On a node of a simulated pool, that pool's machine.
    pub fn open_or_pool(&self, folder: &Path) -> Result<Hardware> {
        let pool = crate::node::pool_machine(folder).filter(|_| !self.backend.is_simulated());
        pool.map_or_else(|| self.open(), |simulator| Ok(self.backend.simulated(simulator)))
    }

    pub fn open_as(&self, name: &str) -> Result<Hardware> {
        self.backend.open(name, &self.driver_root, self.dev_root.as_deref())
    }

    pub async fn inventory(&self) -> Result<Inventory> {
        Ok(self.open()?.gpus.inventory().await?)
    }

    /// With the GPUs numbered as the agent numbers them.
    pub async fn survey(&self) -> Result<(Inventory, Bus)> {
        let hardware = self.open()?;
        let inventory = hardware.gpus.inventory().await?;
        let bus = hardware.pci(Path::new("/")).bus().await.unwrap_or_default();
        Ok((inventory.numbered_by(&bus), bus))
    }

    /// For commands whose effect would be lost with a throwaway machine.
    pub fn lasting_simulator(&self) -> Result<Simulator> {
        let simulator = self.backend.simulator(STANDALONE)?.filter(|simulator| simulator.folder().is_some());
        simulator.context("this needs a simulated machine that lasts; name its folder with --sim-dir")
    }
}

impl BackendArgs {
    pub fn is_simulated(&self) -> bool {
        self.sim.is_some() || self.sim_dir.is_some()
    }

    pub fn open(&self, name: &str, driver_root: &Path, dev_root: Option<&Path>) -> Result<Hardware> {
        let simulator = self.simulator(name)?;
        let (libraries, programs) = (self.driver_library_dir.clone(), self.driver_program_dir.clone());
        let roots = Roots {
            base: driver_root.to_owned(),
            dev: dev_root.map(Path::to_owned),
            install_dir: self.driver_install_dir.clone(),
            libraries,
            programs,
        };
        let gpus: Arc<dyn Gpus> = match &simulator {
            Some(simulator) => Arc::new(SimGpus::new(simulator.clone(), self.driver_timeout)),
            None => {
                let lock = LockFile::new(self.lock_dir.join("mig.lock"));
                // This name still works after an upgrade has replaced the file.
                Arc::new(NvmlProcess::new(
                    "/proc/self/exe".into(),
                    roots.clone(),
                    self.driver_timeout,
                    lock,
                    self.gate(&roots),
                ))
            }
        };
        let roots =
            Some(roots).filter(|roots| simulator.is_none() || roots.driver().join(MACHINE_LINK).exists());
        Ok(Hardware { gpus, simulator, roots, deadline: self.driver_timeout })
    }

    pub fn gate(&self, roots: &Roots) -> Option<DriverGate> {
        Some(DriverGate::new(
            roots.clone(),
            self.driver_ready_file.clone()?,
            self.lock_dir.join("driver.lock"),
        ))
    }

    pub fn simulated(&self, simulator: Simulator) -> Hardware {
        let deadline = self.driver_timeout;
        Hardware {
            gpus: Arc::new(SimGpus::new(simulator.clone(), deadline)),
            simulator: Some(simulator),
            roots: None,
            deadline,
        }
    }

    /// The machine that `--sim` describes.
    pub fn wanted(&self, name: &str) -> Result<Option<Machine>> {
        let mut wanted = self.sim.as_deref().map(|spec| machine(spec, name)).transpose()?;
        if let Some((machine, version)) = wanted.as_mut().zip(self.sim_driver.as_ref()) {
            machine.driver_version = version.clone();
        }
        Ok(wanted)
    }

    fn simulator(&self, name: &str) -> Result<Option<Simulator>> {
        let wanted = self.wanted(name)?;
        let Some(folder) = &self.sim_dir else { return Ok(wanted.map(Simulator::in_memory)) };
        let models = |machine: &Machine| join(machine.all_gpus().iter().map(|gpu| &gpu.model.key));
        let (asked, simulator) = (wanted.as_ref().map(models), Simulator::in_folder(folder, wanted)?);
        let found = simulator.with(|machine| models(machine))?;
        ensure!(
            asked.is_none_or(|asked| asked == found),
            "{} holds other GPUs than --sim names ({found}); leave --sim out, or use a new folder",
            folder.display()
        );
        Ok(Some(simulator))
    }
}

fn machine(spec: &str, name: &str) -> Result<Machine> {
    let models = parse_spec(spec);
    if models.is_ok() || !(spec.contains('/') || spec.ends_with(".json") || Path::new(spec).is_file()) {
        return Ok(Machine::new(name, &models?));
    }
    let source = Source::read(Path::new(spec)).map_err(Invalid::from)?;
    Capture::parse(source.text())
        .and_then(|capture| capture.machine(name))
        .with_context(|| format!("cannot simulate {spec}"))
}
