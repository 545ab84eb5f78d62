//! What is wrong with this machine. It needs no agent and no API server.

use std::path::PathBuf;

use gpuwright_kubelet::{Kubelet, KubeletSockets};
use gpuwright_model::{DeviceId, Gpu, ResourceName};

use super::node::{DRIVER_FIX, KUBELET_FIX, RIVAL_FIX, runtime, withheld_mig};
use super::{Examination, Finding, Topic};
use crate::hardware::HardwareArgs;

#[derive(clap::Args)]
#[command(next_help_heading = "With --local")]
#[group(id = "machine")]
pub struct Args {
    /// The folder with the kubelet's registration socket
    #[arg(
        long,
        env = "GPUWRIGHT_DEVICE_PLUGIN_DIR",
        value_name = "DIR",
        default_value = "/var/lib/kubelet/device-plugins"
    )]
    device_plugin_dir: PathBuf,
    /// The folder with the kubelet's pod resources socket
    #[arg(
        long,
        env = "GPUWRIGHT_POD_RESOURCES_DIR",
        value_name = "DIR",
        default_value = "/var/lib/kubelet/pod-resources"
    )]
    pod_resources_dir: PathBuf,
    /// Where the host's root folder is mounted
    #[arg(long, env = "HOST_ROOT_MOUNT", value_name = "DIR", default_value = "/")]
    host_root_mount: PathBuf,
}

pub async fn examine(args: &Args, hardware: &HardwareArgs) -> Examination {
    let (mut found, mut gpus) = (Vec::new(), Vec::new());
    match hardware.inventory().await {
        Err(error) => found.push(Topic::Driver.problem(format!("{error:#}"), DRIVER_FIX)),
        Ok(inventory) => {
            found.extend(inventory.unreadable.iter().map(|gpu| Topic::Gpu.problem(gpu, gpu.failure.fix())));
            gpus = inventory.gpus;
        }
    }
    found.extend(gpus.iter().filter_map(withheld_mig));
    for gpu in &gpus {
        let faults = gpuwright_planner::reported_faults(gpu, &gpu.health);
        found.extend(
            faults.iter().map(|fault| Topic::Gpu.problem(format!("GPU {} has a fault", gpu.index), fault)),
        );
    }
    found.extend(kubelet(args, &gpus).await);
    found.extend(
        gpuwright_machine::runtime_setup(&args.host_root_mount)
            .iter()
            .flat_map(|setup| runtime(setup, None, "")),
    );
    Examination {
        subject: "this machine".to_owned(),
        findings: found.into_iter().map(|it| (it, Vec::new())).collect(),
    }
}

async fn kubelet(args: &Args, gpus: &[Gpu]) -> Vec<Finding> {
    let kubelet = KubeletSockets::new(&args.device_plugin_dir, Some(&args.pod_resources_dir));
    let unreachable = |error| Topic::Kubelet.problem(error, KUBELET_FIX);
    let mut found: Vec<_> = kubelet.checkpoint().await.err().map(unreachable).into_iter().collect();
    let offered =
        kubelet.allocatable().await.map_err(|error| found.push(unreachable(error))).unwrap_or_default();
    let sockets = kubelet.other_plugins().into_iter().filter(|name| name.starts_with("nvidia"));
    let rivals: Vec<_> = sockets.map(|name| format!("Another device plugin listens on {name}")).collect();
    let is_strange = |id: &&DeviceId| !gpus.iter().flat_map(Gpu::device_ids).any(|own| own == id.physical());
    let stranger = offered.get(&ResourceName::gpu()).into_iter().flatten().find(is_strange);
    let stranger = stranger.filter(|_| !gpus.is_empty() && rivals.is_empty()).map(|id| {
        format!("Another device plugin serves nvidia.com/gpu: the kubelet has the device {:?}, which is no GPU here", id.as_str())
    });
    found.extend(rivals.into_iter().chain(stranger).map(|cause| Topic::Rivals.problem(cause, RIVAL_FIX)));
    found
}
