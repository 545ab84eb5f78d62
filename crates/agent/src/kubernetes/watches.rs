//! Watches that keep the latest value, not a queue of events, so that a late reader misses nothing.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, Pod, Taint};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::{views, with_causes};
use crate::{NodeView, PodView, lock};

const FIRST_PAUSE: Duration = Duration::from_millis(100);
/// Short, because a label that is set during the pause waits for its end.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

const POLL: Duration = Duration::from_secs(15);

/// Calls `handle` with each event and each error, and never ends.
pub(super) async fn follow<K>(
    api: Api<K>,
    fields: String,
    mut handle: impl FnMut(Result<Event<K>, &watcher::Error>),
) where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let start = |config: watcher::Config| watcher::watcher(api.clone(), config.fields(&fields)).boxed();
    let (mut events, mut is_polling) = (start(watcher::Config::default()), false);
    let (mut pause, mut complaint) = (FIRST_PAUSE, String::new());
    while let Some(event) = events.next().await {
        match event {
            // This one comes before the request is made, so it is no sign of health.
            Ok(Event::Init) => handle(Ok(Event::Init)),
            Ok(event) => {
                (pause, complaint) = (FIRST_PAUSE, String::new());
                handle(Ok(event));
            }
            // The role of NVIDIA's MIG manager may list pods but not watch them.
            Err(
                watcher::Error::WatchStartFailed(kube::Error::Api(status))
                | watcher::Error::WatchError(status),
            ) if status.code == 403 => {
                if !std::mem::replace(&mut is_polling, true) {
                    tracing::info!(
                        "our role does not allow watching {}, so they are listed every {POLL:?}",
                        K::plural(&())
                    );
                }
                tokio::time::sleep(POLL).await;
                events = start(watcher::Config::default().any_semantic());
            }
            Err(error) => {
                if std::mem::replace(&mut complaint, with_causes(&error)) != complaint {
                    tracing::warn!("cannot watch {} with {fields}: {complaint}", K::plural(&()));
                }
                handle(Err(&error));
                tokio::time::sleep(pause).await;
                pause = (pause * 2).min(LONGEST_PAUSE);
            }
        }
    }
}

/// The newest Node seen, whether in the watch or in the answer to a write.
#[derive(Default)]
pub(super) struct NodeCache {
    view: watch::Sender<Option<NodeView>>,
    /// Its resource version and taints.
    latest: Mutex<(u64, Option<Vec<Taint>>)>,
}

impl NodeCache {
    pub fn subscribe(&self) -> watch::Receiver<Option<NodeView>> {
        self.view.subscribe()
    }

    pub fn taints(&self) -> Option<Vec<Taint>> {
        lock(&self.latest).1.clone()
    }

    /// A `relisted` Node counts even if it looks older, as it does after etcd was restored.
    pub fn update(&self, node: Node, relisted: bool) {
        let mut latest = lock(&self.latest);
        let version = node.resource_version().and_then(|version| version.parse().ok()).unwrap_or(latest.0);
        if relisted || version >= latest.0 {
            let view = Some(views::node(&node));
            *latest = (version, node.spec.and_then(|spec| spec.taints));
            self.view.send_if_modified(|old| std::mem::replace(old, view.clone()) != view);
        }
    }
}

pub(super) async fn follow_node(nodes: Api<Node>, name: String, cache: Arc<NodeCache>) {
    follow(nodes, format!("metadata.name={name}"), |event| match event {
        Ok(Event::Apply(node)) => cache.update(node, false),
        Ok(Event::InitApply(node)) => cache.update(node, true),
        Ok(Event::InitDone) if cache.view.borrow().is_none() => {
            tracing::warn!("waiting for the Node {name:?}, which does not exist; check --node-name");
        }
        // A deleted Node is no wish to change anything. The kubelet may register it again.
        _ => {}
    })
    .await;
}

pub(super) async fn follow_pods(api: Api<Pod>, node: String, sender: watch::Sender<Vec<PodView>>) {
    let mut pods = BTreeMap::new();
    follow(api, format!("spec.nodeName={node}"), |event| {
        let is_complete = matches!(event, Ok(Event::Apply(_) | Event::Delete(_) | Event::InitDone));
        match event {
            Ok(Event::Init) => pods.clear(),
            Ok(Event::InitApply(pod) | Event::Apply(pod)) => drop(pods.insert(pod.uid(), views::pod(&pod))),
            Ok(Event::Delete(pod)) => drop(pods.remove(&pod.uid())),
            Ok(Event::InitDone) | Err(_) => {}
        }
        if is_complete {
            let now: Vec<_> = pods.values().cloned().collect();
            sender.send_if_modified(|old| std::mem::replace(old, now.clone()) != now);
        }
    })
    .await;
}
