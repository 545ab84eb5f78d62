//! Watches that keep the latest value, not a queue of events, so that a late reader misses nothing.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use gpuwright_kube::client::{follow, with_field};
use k8s_openapi::api::core::v1::{Node, Pod, Taint};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::runtime::watcher::{Error, Event};
use kube::{Api, ResourceExt};
use tokio::sync::watch;

use super::outage::Outage;
use super::views;
use crate::{NodeView, PodView, lock, send_if_changed};

/// The newest Node seen, whether in the watch or in the answer to a write.
#[derive(Default)]
pub(super) struct NodeCache {
    view: watch::Sender<Option<NodeView>>,
    latest: Mutex<Latest>,
    pub(super) outage: Mutex<Outage>,
}

#[derive(Default)]
struct Latest {
    version: u64,
    uid: Option<String>,
    taints: Option<Vec<Taint>>,
    view: Option<NodeView>,
    /// The Node is shown only after the first answer about its pods, among which a conflicting component may be.
    knows_pods: bool,
}

impl NodeCache {
    pub fn subscribe(&self) -> watch::Receiver<Option<NodeView>> {
        self.view.subscribe()
    }

    pub fn uid(&self) -> Option<String> {
        lock(&self.latest).uid.clone()
    }

    /// The Node of this name, as the owner of an object that is to be deleted with it.
    pub fn as_owner(&self, name: &str) -> OwnerReference {
        OwnerReference {
            api_version: "v1".to_owned(),
            kind: "Node".to_owned(),
            name: name.to_owned(),
            uid: self.uid().unwrap_or_default(),
            ..OwnerReference::default()
        }
    }

    pub fn taints(&self) -> Option<Vec<Taint>> {
        lock(&self.latest).taints.clone()
    }

    fn edit(&self, change: impl FnOnce(&mut Latest)) {
        let mut latest = lock(&self.latest);
        change(&mut latest);
        if latest.knows_pods {
            send_if_changed(&self.view, latest.view.clone());
        }
    }

    pub fn note_pods(&self) {
        self.edit(|latest| latest.knows_pods = true);
    }

    /// A `relisted` Node counts even if it looks older, as it does after etcd was restored.
    pub fn update(&self, node: Node, relisted: bool) {
        self.edit(|latest| {
            let version =
                node.resource_version().and_then(|version| version.parse().ok()).unwrap_or(latest.version);
            if relisted || version >= latest.version {
                latest.view = Some(views::node(&node));
                latest.uid = node.uid();
                latest.version = version;
                latest.taints = node.spec.and_then(|spec| spec.taints);
            }
        });
    }
}

pub(super) async fn follow_node(nodes: Api<Node>, name: String, cache: Arc<NodeCache>) {
    follow(nodes, with_field("metadata.name", &name), |event| match event {
        Ok(Event::Apply(node)) => cache.update(node, false),
        Ok(Event::InitApply(node)) => cache.update(node, true),
        Ok(Event::InitDone) if lock(&cache.latest).view.is_none() => {
            tracing::warn!("waiting for the Node {name:?}, which does not exist; check --node-name");
        }
        Err(Error::WatchStartFailed(_) | Error::InitialListFailed(_)) => lock(&cache.outage).note_failure(),
        // A deleted Node is no request to change anything. The kubelet may register it again.
        _ => {}
    })
    .await;
}

pub(super) async fn follow_pods(
    api: Api<Pod>,
    node: String,
    sender: watch::Sender<Vec<PodView>>,
    cache: Arc<NodeCache>,
) {
    let mut pods = BTreeMap::new();
    follow(api, with_field("spec.nodeName", &node), |event| {
        let is_answer = matches!(event, Ok(Event::InitDone) | Err(_));
        let is_complete = matches!(event, Ok(Event::Apply(_) | Event::Delete(_) | Event::InitDone));
        match event {
            Ok(Event::Init) => pods.clear(),
            Ok(Event::InitApply(pod) | Event::Apply(pod)) => _ = pods.insert(pod.uid(), views::pod(&pod)),
            Ok(Event::Delete(pod)) => _ = pods.remove(&pod.uid()),
            Ok(Event::InitDone) | Err(_) => {}
        }
        if is_complete {
            send_if_changed(&sender, pods.values().cloned().collect());
        }
        if is_answer {
            cache.note_pods();
        }
    })
    .await;
}
