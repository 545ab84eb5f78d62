//! The demo: labels repartition two H100s around a running pod.

use std::time::Duration;

use anyhow::{Result, ensure};
use gpuwright_api::Reason;
use tokio::time::Instant;

use crate::{Outlook, Stage, layouts};

pub const GPUS: &str = "h100-sxm-80gb:2";

/// Checks each step, and reports what was done, what came of it, and how long that took.
pub async fn tell(stage: &impl Stage, mut step: impl FnMut(&str, &str, Duration)) -> Result<()> {
    let node = stage.reports(Reason::Configured).await?;
    ensure!(node.offer() == "gpu=2", "the node starts with {}", node.offer());

    let begun = Instant::now();
    let node = stage.reach("all-1g.10gb").await?;
    step("label mig.config=all-1g.10gb", &format!("success: {}", node.offer()), begun.elapsed());
    ensure!(node.offer() == "mig-1g.10gb=14");

    let begun = Instant::now();
    stage.create_pod("train", "nvidia.com/mig-1g.10gb").await?;
    let device = stage.device_of("train").await?;
    step("start pod train", &format!("runs on {device}"), begun.elapsed());

    let begun = Instant::now();
    let node = stage.reach("all-balanced").await?;
    step("label mig.config=all-balanced", &format!("success: {}", node.offer()), begun.elapsed());
    ensure!(node.offer() == "mig-1g.10gb=4 mig-2g.20gb=2 mig-3g.40gb=2");
    // A UUID can return, so only the count of calls shows that the pod's instance was never touched.
    let destroys = stage.machine(|machine| machine.creates_and_destroys().1);
    ensure!(destroys == 20, "{destroys} destroy calls, where five instances on each GPU take 20");

    let begun = Instant::now();
    stage.select("all-7g.80gb").await?;
    stage.node_until("the free GPU to change", |node| node.offer() == "mig-7g.80gb=1").await?;
    let node = stage.reports(Reason::WaitingForHolder).await?;
    let waits = node.message().split_once(". ").map_or("", |(_, details)| details);
    step(
        "label mig.config=all-7g.80gb",
        &format!("pending: {}; {}", node.offer(), waits.split(" MIG-").next().unwrap_or_default()),
        begun.elapsed(),
    );
    ensure!(waits.contains("pod default/train"), "the condition says: {waits}");
    ensure!(stage.device_of("train").await? == device);
    ensure!(stage.machine(|machine| machine.gpus.iter().any(|gpu| gpu.devices().contains(&device))));

    let begun = Instant::now();
    stage.delete_pod("train").await?;
    let node = stage.reports(Reason::Configured).await?;
    step("delete pod train", &format!("success: {}", node.offer()), begun.elapsed());
    ensure!(node.offer() == "mig-7g.80gb=2" && stage.machine(layouts) == ["1 × 7g.80gb"; 2]);
    Ok(())
}
