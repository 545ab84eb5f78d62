//! The uses of `nvidia-smi` that node components make: listing devices, resetting GPUs, and the compute mode.

use anyhow::Result;
use gpuwright_machine::Code;
use gpuwright_model::GpuIndex;
use gpuwright_sim::{Machine, Operation, Simulator};

use crate::output::{self, Exit};

pub fn run(arguments: &[String], simulator: &Simulator) -> Result<()> {
    let machine = simulator.with(|machine| machine.clone())?;
    let refuse = |status: u8, text: &str| output::say(text).and(Err(Exit(status).into()));
    if !machine.driver_loaded {
        return refuse(9, "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.");
    }
    let targets = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] | ["-L" | "--list-gpus"] => return output::print(listing(&machine)),
        ["-r" | "--gpu-reset"] => Some(machine.indices().collect()),
        ["-r" | "--gpu-reset", "-i", names] | ["-i", names, "-r" | "--gpu-reset"] => {
            names.split(',').map(|name| find(&machine, name)).collect::<Option<Vec<_>>>()
        }
        ["-i", name, "-c", mode @ ("EXCLUSIVE_PROCESS" | "DEFAULT")] => {
            let Some(index) = find(&machine, name) else { return refuse(6, "No devices were found") };
            let set = simulator
                .with(|machine| machine.gpu_mut(index).map(|gpu| gpu.exclusive = mode != "DEFAULT"))?;
            return set.or_else(|code| refuse(255, &code.to_string()));
        }
        ["-i", name, "-pm", mode @ ("0" | "1")] => {
            let Some(index) = find(&machine, name) else { return refuse(6, "No devices were found") };
            let set =
                simulator.with(|machine| machine.gpu_mut(index).map(|gpu| gpu.persistent = mode == "1"))?;
            return set.or_else(|code| refuse(255, &code.to_string()));
        }
        _ => {
            return refuse(
                2,
                "This nvidia-smi is simulated, and knows only -L, -r [-i GPU,…], -i GPU -c MODE and -i GPU -pm 0|1.",
            );
        }
    };
    let Some(targets) = targets else { return refuse(6, "No devices were found") };
    for index in targets {
        let fault = simulator.with(|machine| machine.begin(Operation::Reset, index))?;
        let suffered = fault.map_or(Ok(()), gpuwright_sim::Effect::suffer);
        match suffered
            .map_or_else(|code| Ok(Err(code)), |()| simulator.with(|machine| machine.reset(index)))?
        {
            Ok(()) => output::say(format_args!("GPU {index} was successfully reset."))?,
            Err(Code::NOT_SUPPORTED) => {
                return refuse(3, &format!("Resetting GPU {index} is not supported."));
            }
            Err(Code::NO_PERMISSION) => return refuse(4, "Insufficient Permissions"),
            Err(Code::IN_USE) => {
                return refuse(255, &format!("GPU {index} is currently in use by another process."));
            }
            Err(code) => return refuse(255, &format!("GPU {index} could not be reset: {code}")),
        }
    }
    Ok(())
}

fn find(machine: &Machine, name: &str) -> Option<GpuIndex> {
    let mut gpus = machine.indices().zip(&machine.gpus);
    gpus.find(|(index, gpu)| index.to_string() == name || gpu.uuid.as_str() == name || gpu.is_at(name))
        .map(|(index, _)| index)
}

fn listing(machine: &Machine) -> String {
    let mut text = String::new();
    for gpu in machine.indices().filter_map(|index| machine.describe(index).ok()) {
        text += &format!("GPU {}: {} (UUID: {})\n", gpu.index, gpu.product, gpu.uuid);
        for (slot, device) in gpu.mig_devices().iter().enumerate() {
            text += &format!(
                "  MIG {:<11} Device {slot:>2}: (UUID: {})\n",
                device.profile.to_string(),
                gpuwright_model::join(&device.uuid)
            );
        }
    }
    text
}
