//! The whole agent in one process, on a paused clock. Every wait also asks the checker whether a promise was broken.
#![cfg(test)]

mod changes;
mod claims;
mod configs;
mod driver_habits;
mod features;
mod health;
mod histories;
mod holders;
mod jobs;
mod manager;
mod modes;
mod old_kubelet;
mod passthrough;
mod placements;
mod readiness;
mod roles;
mod sharing;
mod sick_gpus;

use std::time::Duration;

use anyhow::Result;
use gpuwright_api::Reason;
use gpuwright_testbed::{Outlook, PodSpec, PodStage, Setup, Stage, World, layouts};
use tokio::time::sleep;

const H100: &str = "h100-sxm-80gb";
const A100: &str = "a100-sxm4-40gb";
const SMALL: &str = "nvidia.com/mig-1g.10gb";

/// An agent that has reached a generated config.
async fn at(setup: Setup, config: &str) -> Result<World> {
    let world = World::started(setup)?;
    world.reach(config).await?;
    Ok(world)
}

fn calls(world: &World) -> (u64, u64) {
    world.machine(|machine| machine.creates_and_destroys())
}

fn pod(resource: &str) -> PodSpec {
    PodSpec { resource: Some(resource.to_owned()), ..PodSpec::default() }
}

/// A file whose configs each give every GPU one layout.
fn file(configs: &[(&str, &str)]) -> String {
    let config = |(name, layout): &(&str, &str)| {
        format!("  {name}: [{{devices: all, mig-enabled: true, mig-devices: {{{layout}}}}}]\n")
    };
    format!("version: v1\nmig-configs:\n{}", configs.iter().map(config).collect::<String>())
}

/// Lets the paused clock run, to show that something does not happen.
async fn pass(seconds: u64) {
    sleep(Duration::from_secs(seconds)).await;
}

#[track_caller]
fn assert_says(node: &gpuwright_agent::NodeView, parts: &[&str]) {
    parts
        .iter()
        .for_each(|part| assert!(node.message().contains(part), "no {part:?} in: {}", node.message()));
}
