//! The fleet's benchmark: one label repartitions every node, beside a bare client that sends ten patches to each.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use gpuwright_api::{MIG_CONFIG_LABEL, MIG_STATE_LABEL};
use gpuwright_testbed::Cluster;
use k8s_openapi::api::core::v1::Node;
use kube::api::{ListParams, Patch, PatchParams, PostParams};
use kube::core::PartialObjectMeta;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use crate::table::Figure;
use crate::{Bench, Side, usage};

const PODS: usize = 100;
/// A fleet in which no node changes for this long has failed.
const LONGEST_STALL: Duration = Duration::from_secs(120);

pub async fn until_all(cluster: &Cluster, count: usize, selector: &str) -> Result<()> {
    let nodes = watcher(
        Api::<PartialObjectMeta<Node>>::all(cluster.client.clone()),
        watcher::Config::default().labels(selector),
    );
    let mut nodes = std::pin::pin!(nodes.default_backoff().applied_objects());
    let mut seen = BTreeSet::new();
    while seen.len() < count {
        let stalled = || format!("only {} of {count} nodes have {selector}", seen.len());
        let event = timeout(LONGEST_STALL, nodes.next()).await.with_context(stalled)?;
        seen.extend(event.context("the watch ended")?.ok().map(|node| node.name_any()));
    }
    Ok(())
}

async fn patch_all(cluster: &Cluster, count: usize, labels: Value) -> Result<()> {
    let nodes = cluster.nodes();
    let patch = Patch::Merge(json!({"metadata": {"labels": labels}}));
    let send = async |number: usize| {
        nodes.patch_metadata(&format!("sim-{number:04}"), &PatchParams::default(), &patch).await.map(drop)
    };
    Ok(stream::iter(0..count).map(send).buffer_unordered(16).try_collect().await?)
}

pub async fn measure(bench: &Bench, cluster: &Cluster, count: usize) -> Result<()> {
    let fleet =
        cluster.start_fleet(&format!("--nodes {count} --sim a100-sxm4-40gb:8 --context test --no-taint"))?;
    until_all(cluster, count, "nvidia.com/gpu.count=8").await?;
    sleep(Duration::from_secs(5)).await;
    let before = cluster.writes(&["nodes"]).await?;
    let start = Instant::now();
    let selector = format!("{MIG_STATE_LABEL}=success,nvidia.com/mig-1g.5gb.count=56");
    tokio::try_join!(
        patch_all(cluster, count, json!({MIG_CONFIG_LABEL: "all-1g.5gb"})),
        until_all(cluster, count, &selector)
    )?;
    let record =
        |what: &str, figure| bench.record(Side::Ours, &format!("Fleet of {count} nodes: {what}"), figure);
    record("one label repartitions all", Figure::Time(start.elapsed()));
    record("its writes to Nodes", Figure::Count(cluster.writes(&["nodes"]).await? - before - count as u64));
    record("peak memory", Figure::KiB(usage::peak_memory(fleet.pid()?)?));

    let start = Instant::now();
    for round in 0..10 {
        patch_all(cluster, count, json!({"bare": round.to_string()})).await?;
    }
    record("a bare client patches each ten times", Figure::Time(start.elapsed()));

    let start = Instant::now();
    for number in 0..PODS {
        let container =
            json!({"name": "c", "image": "x", "resources": {"limits": {"nvidia.com/mig-1g.5gb": "1"}}});
        let pod = json!({"metadata": {"name": format!("pod-{number}")}, "spec": {"containers": [container]}});
        cluster.pods().create(&PostParams::default(), &serde_json::from_value(pod)?).await?;
    }
    let running = ListParams::default().fields("status.phase=Running");
    cluster
        .until("the pods to run", async || {
            Ok((cluster.pods().list_metadata(&running).await?.items.len() == PODS).then_some(()))
        })
        .await?;
    record(&format!("{PODS} pods are scheduled and run"), Figure::Time(start.elapsed()));
    Ok(())
}
