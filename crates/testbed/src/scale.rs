//! The operator's benchmark: thousands of nodes on a real API server, beside a bare client that sends the same patches.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::Api;
use kube::api::{DeleteParams, ListParams, Patch, PatchParams, PostParams};
use kube::core::PartialObjectMeta;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use crate::installation::NFD_GPU;
use crate::{Cluster, Running};

const WRITTEN: [&str; 5] = ["nodes", "events", "daemonsets", "configmaps", "clusterpolicies"];

/// About 9.6 kB as stored, like a real GPU node's.
fn node() -> Value {
    let labels: Value = (0..40)
        .map(|number| (format!("feature.node.kubernetes.io/cpu-cpuid.FLAG{number}"), "true"))
        .chain([(NFD_GPU.to_owned(), "true")])
        .collect();
    let image = |number| json!({"names": [format!("registry.example/team/image-{number}@sha256:{number:064}"), format!("registry.example/team/image-{number}:1.0")], "sizeBytes": 1 << 30});
    json!({"metadata": {"labels": labels, "annotations": {"node.alpha.kubernetes.io/ttl": "0"}}, "status": {"images": (0..27).map(image).collect::<Value>()}})
}

fn names(range: std::ops::Range<usize>) -> impl Iterator<Item = String> {
    range.map(|number| format!("gpu-{number:05}"))
}

fn memory(operator: &Running) -> Result<String> {
    Ok(format!(
        "{:.1} MiB",
        f64::from(u32::try_from(operator.memory().context("no memory figure")?)?) / 1024.0
    ))
}

async fn remove(cluster: &Cluster, names: impl Iterator<Item = String>) -> Result<()> {
    let delete = async |name: String| cluster.nodes().delete(&name, &DeleteParams::default()).await.map(drop);
    Ok(stream::iter(names).map(delete).buffer_unordered(16).try_collect().await?)
}

/// The operator takes the nodes in the order of their names, so the last one is cheap to wait for.
async fn until_labelled(cluster: &Cluster, last: &str) -> Result<()> {
    let unlabelled = ListParams::default().labels("!nvidia.com/gpu.present");
    while cluster.view_of(last).await?.label("nvidia.com/gpu.present").is_none()
        || !cluster.nodes().list_metadata(&unlabelled).await?.items.is_empty()
    {
        sleep(Duration::from_millis(100)).await;
    }
    Ok(())
}

pub async fn measure(cluster: &Cluster, count: usize) -> Result<()> {
    let last = |end: usize| names(end - 1..end).collect::<String>();
    cluster.prepare_for_operator().await?;
    cluster.set_policy("cluster-policy", crate::on_host_driver(json!({}))).await?;
    cluster.add_nodes(names(0..count), &node()).await?;
    let (before, begun) = (cluster.writes(&["nodes"]).await?, Instant::now());
    let operator = cluster.start_operator("bench")?;
    until_labelled(cluster, &last(count)).await?;
    let ours = begun.elapsed();
    println!(
        "{count} nodes labelled in {ours:.1?} with {} writes to them; {} resident",
        cluster.writes(&["nodes"]).await? - before,
        memory(&operator)?
    );

    sleep(Duration::from_secs(3)).await;
    let before = cluster.writes(&WRITTEN).await?;
    operator.terminate().await?;
    let operator = cluster.start_operator("bench")?;
    sleep(Duration::from_secs(30)).await;
    println!(
        "Writes in a restart and 30 idle seconds, besides the Lease: {}; {} resident",
        cluster.writes(&WRITTEN).await? - before,
        memory(&operator)?
    );
    operator.terminate().await?;

    let model = cluster.nodes().get(&last(count)).await?.metadata;
    let set = |field: &str, all: Option<std::collections::BTreeMap<String, String>>| {
        let ours = all
            .into_iter()
            .flatten()
            .filter(|(key, _)| key.starts_with("nvidia.com/") || key.starts_with("gpuwright.dev/"));
        let paths: Vec<_> = ours
            .map(|(key, value)| (format!("/metadata/{field}/{}", key.replace('/', "~1")), value))
            .collect();
        paths.into_iter().flat_map(|(path, value)| {
            [
                json!({"op": "test", "path": path, "value": null}),
                json!({"op": "add", "path": path, "value": value}),
            ]
        })
    };
    let patch = Patch::<()>::Json(serde_json::from_value(
        set("labels", model.labels).chain(set("annotations", model.annotations)).collect(),
    )?);
    remove(cluster, names(0..count)).await?;
    cluster.add_nodes(names(0..count), &node()).await?;
    let (nodes, begun) = (Api::<PartialObjectMeta<Node>>::all(cluster.client.clone()), Instant::now());
    let send = async |name: String| nodes.patch(&name, &PatchParams::default(), &patch).await.map(drop);
    stream::iter(names(0..count)).map(send).buffer_unordered(16).try_collect::<()>().await?;
    println!(
        "A bare client's same patches took {:.1?}; the operator took {:.2} times that",
        begun.elapsed(),
        ours.div_duration_f64(begun.elapsed())
    );

    let kept = count.min(1000);
    remove(cluster, names(kept..count)).await?;
    let pods = Api::<Pod>::namespaced(cluster.client.clone(), "gpuwright");
    let create = async |name: String| {
        let spec = json!({"nodeName": name, "serviceAccountName": "gpuwright-agent", "containers": [{"name": "agent", "image": "x"}]});
        let pod = json!({"metadata": {"name": name, "labels": {"gpuwright.dev/operand": "gpuwright-agent"}}, "spec": spec});
        anyhow::Ok(pods.create(&PostParams::default(), &serde_json::from_value(pod)?).await.map(drop)?)
    };
    stream::iter(names(0..kept)).map(create).buffer_unordered(16).try_collect::<()>().await?;
    let operator = cluster.start_operator("bench")?;
    sleep(Duration::from_secs(10)).await;
    println!("{kept} nodes with their pods: {} resident", memory(&operator)?);
    for start in (count..).step_by(200).take(10) {
        cluster.add_nodes(names(start..start + 200), &node()).await?;
        until_labelled(cluster, &last(start + 200)).await?;
        remove(cluster, names(start..start + 200)).await?;
    }
    println!("After 2000 more nodes came and went: {} resident", memory(&operator)?);
    Ok(())
}
