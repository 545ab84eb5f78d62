//! `gpuwright sim`.

mod driver_root;
mod fault;
mod fleet;
mod mps_control;
mod set;
pub mod smi;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use gpuwright_model::{DeviceId, Gpu, GpuIndex, PciAddress, PciFunction, join};
use gpuwright_sim::{Capture, Machine, Xid, catalogue};

use crate::hardware::HardwareArgs;
use crate::output::{self, Format};

/// As Cargo names it.
const LIBRARY: &str = "libnvidia_ml_sim.so";

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the GPU models that can be simulated
    Models {
        #[arg(short, long, value_enum, default_value = "text")]
        output: Format,
    },
    /// Run simulated nodes that have no kubelet, in the cluster of KUBECONFIG
    Fleet(Box<fleet::Args>),
    /// Start a pretend process on a GPU or MIG device, or a pretend VM on a PCI address
    Hold {
        uuid: String,
        /// The name of the process
        #[arg(long, default_value = "workload")]
        name: String,
    },
    /// End the processes on a GPU or MIG device
    Release { uuid: String },
    /// Print the PCI functions with their groups and drivers, as JSON
    Pci,
    /// Raise an Xid error
    Xid {
        code: u32,
        #[arg(long, value_name = "INDEX")]
        gpu: u32,
        /// Strike only this MIG device of the GPU
        #[arg(long, value_name = "UUID")]
        device: Option<String>,
    },
    /// Reset a GPU, as nvidia-smi -r does
    Reset {
        #[arg(long, value_name = "INDEX")]
        gpu: u32,
    },
    /// Reboot the machine, which loses what real hardware loses
    Reboot,
    /// Unload the driver and load it again, which loses the same
    ReloadDriver,
    /// Change the machine's circumstances
    Set(set::Args),
    /// Make driver calls fail, take long, or hang
    Fault(fault::Args),
    /// Print how often each changing call was made, as JSON
    Calls,
    /// Record this machine, without UUIDs or serial numbers, in a file that --sim takes
    Capture {
        /// [default: standard output]
        #[arg(short = 'f', short_alias = 'o', long, value_name = "FILE")]
        output_file: Option<PathBuf>,
    },
    /// Lay out a driver root whose NVML library shows this machine to any program
    DriverRoot(driver_root::Args),
    /// What a driver root's nvidia-smi runs
    #[command(hide = true)]
    NvidiaSmi { arguments: Vec<String> },
    /// What its nvidia-cuda-mps-control runs
    #[command(hide = true)]
    MpsControl { arguments: Vec<String> },
}

pub async fn run(command: Command, hardware: &HardwareArgs) -> Result<()> {
    let with = |act: &dyn Fn(&mut Machine) -> Result<String>| {
        output::print(hardware.lasting_simulator()?.with(act)??)
    };
    match command {
        Command::Models { output } => models(output),
        Command::Fleet(args) => fleet::run(*args, hardware).await,
        Command::Hold { uuid, name } if uuid.contains(':') => with(&|machine| {
            let address = PciAddress::new(&uuid);
            ensure!(
                machine.bus().function(&address).is_some_and(PciFunction::is_on_vfio),
                "no function at {uuid} is bound to VFIO; see \"gpuwright sim pci\""
            );
            machine.pci.guests.insert(address, format!("the VM {name}"));
            Ok(format!("the VM {name} holds {uuid}\n"))
        }),
        Command::Pci => with(&|machine| Ok(serde_json::to_string_pretty(&machine.bus().functions)? + "\n")),
        Command::Hold { uuid, name } => with(&|machine| {
            Ok(format!("process {} holds {uuid}\n", machine.hold(&DeviceId::new(&uuid), &name)?))
        }),
        Command::Release { uuid } => with(&|machine| {
            Ok(format!(
                "{uuid} {}\n",
                if machine.pci.guests.remove(&PciAddress::new(&uuid)).is_some()
                    || machine.release(&DeviceId::new(&uuid))? > 0
                {
                    "is released"
                } else {
                    "was not held"
                }
            ))
        }),
        Command::Xid { code, gpu, device } => {
            hardware.lasting_simulator()?.with(|machine| xid(machine, GpuIndex(gpu), code, device))?
        }
        Command::Reset { gpu } => {
            smi::run(&["-r".to_owned(), "-i".to_owned(), gpu.to_string()], &hardware.lasting_simulator()?)
        }
        Command::Reboot => Ok(hardware.lasting_simulator()?.with(Machine::reboot)?),
        Command::ReloadDriver => Ok(hardware.lasting_simulator()?.with(Machine::reload_driver)?),
        Command::Set(args) => hardware.lasting_simulator()?.with(|machine| args.apply(machine))?,
        Command::Fault(args) => hardware.lasting_simulator()?.with(|machine| args.apply(machine))?,
        Command::Calls => with(&|machine| Ok(serde_json::to_string_pretty(&machine.calls)? + "\n")),
        Command::Capture { output_file } => {
            let inventory = hardware.inventory().await?;
            inventory
                .unreadable
                .iter()
                .for_each(|gpu| output::remark(format_args!("warning: {gpu}; it is left out")));
            if inventory.gpus.iter().any(Gpu::hides_profiles) {
                output::remark(
                    "warning: this driver lists no profiles while MIG is off; turn MIG on for a full capture",
                );
            }
            let text = serde_json::to_string_pretty(&Capture::of(&inventory))? + "\n";
            output_file.map_or_else(|| output::print(&text), |path| crate::mig::write(&path, &text))
        }
        Command::DriverRoot(args) => driver_root::run(args, hardware),
        Command::MpsControl { arguments } => {
            mps_control::run(&arguments, hardware.lasting_simulator().ok()).await
        }
        Command::NvidiaSmi { arguments } => smi::run(&arguments, &hardware.lasting_simulator()?),
    }
}

/// The simulated NVML library: the one that is named, or else the one beside this program.
pub fn library(named: Option<PathBuf>) -> Result<PathBuf> {
    Ok(named.unwrap_or(std::env::current_exe()?.with_file_name(LIBRARY)))
}

fn models(format: Format) -> Result<()> {
    if format == Format::Json {
        return output::json(&catalogue());
    }
    output::say(format_args!("{:<26}{:<57}{:>6}  SMALLEST PROFILE", "MODEL", "PRODUCT", "GiB"))?;
    catalogue().iter().try_for_each(|model| {
        let memory = model.memory_mib.map_or("shared".to_owned(), |mib| mib.div_ceil(1024).to_string());
        let smallest = model
            .mig_profiles
            .first()
            .map_or("no MIG".to_owned(), |one| format!("{} × {}", one.max_instances, one.name));
        output::say(format_args!("{:<26}{:<57}{memory:>6}  {smallest}", model.key, model.product))
    })
}

fn xid(machine: &mut Machine, index: GpuIndex, code: u32, device: Option<String>) -> Result<()> {
    let gpu = machine
        .gpus
        .get(index.0 as usize)
        .ok_or_else(|| no_such_gpu(index.0 as usize, machine.gpus.len()))?;
    let find = |uuid: String| {
        let mut parts = gpu.instances.iter().flat_map(|gi| gi.compute.iter().map(move |ci| (gi, ci)));
        let found = parts.find(|(_, ci)| ci.uuid.as_str() == uuid).map(|(gi, ci)| (gi.id, ci.id));
        found.with_context(|| format!("GPU {index} has no MIG device {uuid}; it has {}", join(gpu.devices())))
    };
    let instance = device.map(find).transpose()?;
    machine.raise_xid(Xid { gpu: index, code, instance });
    Ok(())
}

fn no_such_gpu(index: usize, count: usize) -> anyhow::Error {
    anyhow!("there is no GPU {index}; there are {}", join(0..count))
}
