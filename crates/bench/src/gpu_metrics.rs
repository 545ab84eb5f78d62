//! What the GPU metrics cost an agent that has 8 GPUs with 7 busy instances each, through the NVML backend.

use std::time::Duration;

use anyhow::{Result, ensure};
use gpuwright_sim::Work;
use gpuwright_testbed::{Cluster, TestNode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep};

use crate::change::until_running;
use crate::table::Figure;
use crate::{Bench, Side, usage};

const ADDRESS: &str = "127.0.0.1:9400";
const INSTANCES: usize = 56;
/// Longer than the time between samples, so that each scrape has to write the text anew.
const SCRAPE_PERIOD: Duration = Duration::from_secs(6);
const SCRAPES: u32 = 10;

pub async fn scrape(address: &str) -> Result<(Duration, String)> {
    let start = Instant::now();
    let mut stream = TcpStream::connect(address).await?;
    stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").await?;
    let mut answer = String::new();
    stream.read_to_string(&mut answer).await?;
    Ok((start.elapsed(), answer))
}

pub fn measure(bench: &Bench) -> Result<()> {
    Cluster::with(&bench.program, "h100-sxm-80gb:8", async |cluster| {
        cluster.lay_out_driver(&bench.library()).await?;
        let agent = cluster.start_on_nvml(&["--gpu-metrics-address", ADDRESS])?;
        cluster.reach("all-1g.10gb").await?;
        for number in 0..INSTANCES {
            cluster.create_pod(&format!("pod-{number}"), "nvidia.com/mig-1g.10gb").await?;
        }
        for name in (0..INSTANCES).map(|number| format!("pod-{number}")) {
            until_running(cluster, &name).await?;
            let device = cluster.device_of(&name).await?;
            let work = Work {
                percent: 50,
                memory_mib: 4000,
                pod_uid: cluster.pods().get(&name).await?.metadata.uid,
            };
            cluster.machine(|machine| machine.run(&device, "python", work))?;
        }
        sleep(SCRAPE_PERIOD * 2).await;

        let pids = usage::with_children(agent.pid()?)?;
        let time_before = usage::processor_time_of_all(&pids)?;
        let mut times = Vec::new();
        for _ in 0..SCRAPES {
            sleep(SCRAPE_PERIOD).await;
            let (time, answer) = scrape(ADDRESS).await?;
            let is_active =
                |line: &&str| line.starts_with("DCGM_FI_PROF_GR_ENGINE_ACTIVE{") && line.contains(",pod=");
            ensure!(answer.lines().filter(is_active).count() == INSTANCES, "some instances have no series");
            times.push(time);
        }
        let time_used = usage::processor_time_of_all(&pids)? - time_before;

        let record = |what: &str, figure| {
            bench.record(Side::Ours, &format!("GPU metrics of 56 instances: {what}"), figure)
        };
        record("slowest scrape", Figure::Time(times.iter().copied().max().unwrap_or_default()));
        record("scrape", Figure::median(times));
        record("processor time in a minute", Figure::Time(time_used));
        record("resident memory", Figure::KiB(usage::memory(&pids)?.resident));
        Ok(())
    })
}

/// A scrape of 8 GPUs and of 80, each with 7 instances and no pods.
pub fn growth(bench: &Bench) -> Result<()> {
    for gpus in [8, 80] {
        Cluster::with(&bench.program, &format!("h100-sxm-80gb:{gpus}"), async |cluster| {
            let agent = cluster.start_agent(&["--gpu-metrics-address", ADDRESS])?;
            cluster.reach("all-1g.10gb").await?;
            let mut times = Vec::new();
            for _ in 0..3 {
                sleep(SCRAPE_PERIOD).await;
                let (time, answer) = scrape(ADDRESS).await?;
                let instances =
                    answer.lines().filter(|line| line.starts_with("DCGM_FI_DEV_FB_USED{")).count();
                ensure!(instances == gpus * 7, "only {instances} instances have a series");
                times.push(time);
            }
            let record = |what: &str, figure| {
                bench.record(Side::Ours, &format!("GPU metrics of {gpus} GPUs: {what}"), figure)
            };
            record("scrape", Figure::median(times));
            record("peak memory", Figure::KiB(usage::peak_memory(agent.pid()?)?));
            Ok(())
        })?;
    }
    Ok(())
}
