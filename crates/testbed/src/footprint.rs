//! What the agent costs, and how quickly it answers, through the real NVML backend on the simulated library.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use gpuwright_api::Reason;
use tokio::time::{Instant, sleep};

use crate::{Cluster, Recorder, Running, Stage};

pub const GPUS: &str = "h100-sxm-80gb:8";
const ROUNDS: usize = 11;

fn median(mut times: Vec<Duration>) -> Duration {
    times.sort_unstable();
    times[times.len() / 2]
}

/// Prints each figure.
pub async fn measure(cluster: &Cluster, library: &Path) -> Result<()> {
    cluster.lay_out_driver(library).await?;
    let agent = cluster.start_on_nvml(&[])?;
    cluster.reach("all-balanced").await?;
    sleep(Duration::from_secs(15)).await;
    let before = cluster.writes(&["nodes", "events"]).await?;
    sleep(Duration::from_secs(30)).await;
    println!(
        "Writes to Nodes and Events in 30 idle seconds: {}",
        cluster.writes(&["nodes", "events"]).await? - before
    );
    println!(
        "Idle with 8 GPUs, the agent and its NVML process, shared pages counted once: {} KiB",
        agent.memory().context("no memory figure")?
    );
    cluster.select("all-disabled").await?;
    cluster.reports(Reason::Configured).await?;
    agent.terminate().await?;

    let folder = cluster.path("plugins");
    let (mut recorder, text) = (Recorder::listen(&folder)?, folder.to_string_lossy());
    let mut times = Vec::new();
    for _ in 0..ROUNDS {
        let begun = Instant::now();
        let agent = cluster.start_on_nvml(&["--device-plugin-dir", &text])?;
        recorder.registration().await?.devices().await?;
        times.push(begun.elapsed());
        agent.kill().await?;
        recorder =
            std::fs::remove_dir_all(&folder).map_err(Into::into).and_then(|()| Recorder::listen(&folder))?;
    }
    println!("Start to first device list: median {:.1?}", median(times));

    for (gpus, replicas, size) in [(16, 1, 4), (8, 1000, 100)] {
        let config = cluster.path("plugin.yaml");
        std::fs::write(
            &config,
            format!("sharing: {{timeSlicing: {{resources: [{{name: gpu, replicas: {replicas}}}]}}}}"),
        )?;
        let (folder, spec) = (cluster.path(&format!("plugins-{gpus}")), format!("h100-sxm-80gb:{gpus}"));
        let mut recorder = Recorder::listen(&folder)?;
        let flags = [
            "--sim",
            &spec,
            "--config-file",
            &config.to_string_lossy(),
            "--device-plugin-dir",
            &folder.to_string_lossy(),
        ];
        let _plugin: Running = cluster.start("nvidia-device-plugin", &flags, &[("GPUWRIGHT_SIM_DIR", "")])?;
        let mut resource = recorder.registration().await?;
        let ids: Vec<_> = resource.devices().await?.into_iter().map(|(id, ..)| id).collect();
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            let (available, begun) = (ids.clone(), Instant::now());
            resource.prefer(available, Vec::new(), size).await?;
            times.push(begun.elapsed());
        }
        println!(
            "Preferred allocation of {size} of {} devices, over gRPC: median {:.1?}",
            ids.len(),
            median(times)
        );
    }
    Ok(())
}
