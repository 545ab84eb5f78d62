//! The program on a real cluster. Each test starts its own, which needs root and the tools that
//! `cargo xtask test` installs.
#![cfg(test)]

mod admission;
mod agent;
mod chart;
mod day_to_day;
mod doctor;
mod dra;
mod driver;
mod driver_pools;
mod dynamic_mig;
mod end_to_end;
mod fence;
mod gpu_layouts;
mod gpu_metrics;
mod guest;
mod healing;
mod manual;
mod mig_manager;
mod monitoring;
mod operands;
mod operator;
mod plugin;
mod pools;
mod runtime;
mod simulation;
mod upgrade;
mod values;

use std::path::Path;

use anyhow::Result;
use gpuwright_api::Reason;
use gpuwright_testbed::{Cluster, NodeSummary, TestNode, layouts};
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

fn on_cluster(gpus: &str, test: impl AsyncFnOnce(&Cluster) -> Result<()> + Send) -> Result<()> {
    Cluster::with(Path::new(env!("CARGO_BIN_EXE_gpuwright")), gpus, test)
}

/// With no nodes there is only an API server. Nothing of gpuwright's is installed.
fn on_nodes(count: u32, test: impl AsyncFnOnce(&Cluster) -> Result<()> + Send) -> Result<()> {
    Cluster::with_nodes(Path::new(env!("CARGO_BIN_EXE_gpuwright")), count, "a30", test)
}

/// The simulated NVML library, which Cargo builds beside the tests.
fn library() -> std::path::PathBuf {
    std::env::current_exe().unwrap().with_file_name("libnvidia_ml_sim.so")
}

/// Waits until the Node's condition has this reason, and checks that its message has all of `parts`.
async fn wait_for_reason(
    cluster: &Cluster,
    reason: Reason,
    parts: &[&str],
) -> Result<gpuwright_agent::NodeView> {
    let node = cluster.reports(reason).await?;
    for part in parts {
        assert!(node.message().contains(part), "no {part:?} in: {}", node.message());
    }
    Ok(node)
}

/// A file with `all-disabled`, and configs that each give every GPU one layout.
fn configs(layouts: &[(&str, &str)]) -> String {
    let config = |(name, layout): &(&str, &str)| {
        format!("  {name}: [{{devices: all, mig-enabled: true, mig-devices: {{{layout}}}}}]\n")
    };
    format!(
        "version: v1\nmig-configs:\n  all-disabled: [{{devices: all, mig-enabled: false}}]\n{}",
        layouts.iter().map(config).collect::<String>()
    )
}

async fn set_configmap(cluster: &Cluster, text: &str) -> Result<()> {
    let map = json!({
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": {"name": "mig", "namespace": "gpuwright"},
        "data": {"config.yaml": text},
    });
    cluster.apply(&map.to_string()).await
}

/// Returns the whole HTTP response.
async fn get(address: &str, path: &str) -> Result<String> {
    let mut stream = tokio::net::TcpStream::connect(address).await?;
    let mut answer = String::new();
    stream
        .write_all(format!("GET {path} HTTP/1.1\r\nHost: node\r\nConnection: close\r\n\r\n").as_bytes())
        .await?;
    stream.read_to_string(&mut answer).await?;
    Ok(answer)
}

/// Runs a command again and again, until it succeeds or fails as expected and prints all of `parts`.
async fn wait_for_output(
    cluster: &Cluster,
    line: &str,
    should_succeed: bool,
    parts: &[&str],
) -> Result<String> {
    let mut succeeded = false;
    let mut output = String::new();
    let attempt = async || {
        (succeeded, output) = cluster.command(line).await?;
        let is_expected = succeeded == should_succeed && parts.iter().all(|part| output.contains(part));
        Ok(is_expected.then_some(()))
    };
    let waited = cluster.until(&format!("{line} to print {parts:?}"), attempt).await;
    waited.map_err(|error| error.context(format!("succeeded: {succeeded}, output: {output}")))?;
    Ok(output)
}
