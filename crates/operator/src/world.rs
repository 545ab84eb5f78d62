//! What the operator has seen of the cluster.

use std::collections::{BTreeMap, BTreeSet};

use gpuwright_api::client::follow;
use kube::api::DynamicObject;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use serde::Deserialize;
use serde_json::Value;

use crate::Node;
use crate::kinds::{Kind, Slim};
use crate::operands::OPERAND_LABEL;

/// The newest of each object, whether from its watch or from the answer to a write.
pub(crate) struct Store<T> {
    items: BTreeMap<String, (u64, T)>,
    /// During a list, the names that it has not brought yet.
    unlisted: Option<BTreeSet<String>>,
    /// Nothing is decided before the first list has ended.
    pub is_complete: bool,
}

impl<T> Default for Store<T> {
    fn default() -> Self {
        Self { items: BTreeMap::new(), unlisted: None, is_complete: false }
    }
}

impl<T: PartialEq> Store<T> {
    pub fn get(&self, name: &str) -> Option<&T> {
        self.items.get(name).map(|(_, item)| item)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &T)> {
        self.items.iter().map(|(name, (_, item))| (name, item))
    }

    pub fn forget(&mut self, name: &str) {
        self.items.remove(name);
    }

    /// Returns the name if that was news.
    pub fn put<K: Resource>(&mut self, object: K, reduce: impl FnOnce(K) -> T) -> Option<String> {
        let (name, version) = (
            object.name_any(),
            object.resource_version().and_then(|version| version.parse().ok()).unwrap_or(u64::MAX),
        );
        // What a list brings counts even if it looks older, as it does after etcd was restored.
        let is_listed = self.unlisted.as_mut().is_some_and(|names| names.remove(&name));
        if !is_listed && self.items.get(&name).is_some_and(|(known, _)| *known > version) {
            return None;
        }
        let item = reduce(object);
        let is_news = self.get(&name) != Some(&item);
        self.items.insert(name.clone(), (version, item));
        is_news.then_some(name)
    }

    /// `None` if nothing has changed, and otherwise the name of the object that has, if it was only one.
    pub fn take<K: Resource>(
        &mut self,
        event: Event<K>,
        reduce: impl FnOnce(K) -> T,
    ) -> Option<Option<String>> {
        match event {
            Event::Init => self.unlisted = Some(self.items.keys().cloned().collect()),
            Event::InitApply(object) | Event::Apply(object) => return self.put(object, reduce).map(Some),
            Event::Delete(object) => {
                return self.items.remove_entry(&object.name_any()).map(|(name, _)| Some(name));
            }
            Event::InitDone => {
                self.unlisted.take().into_iter().flatten().for_each(|name| self.forget(&name));
                self.is_complete = true;
                return Some(None);
            }
        }
        None
    }
}

/// One of our operands' pods.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Pod {
    pub node: String,
    pub operand: String,
    pub is_ready: bool,
    /// Why a container cannot start.
    pub trouble: Option<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodSpec {
    node_name: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct PodStatus {
    init_container_statuses: Vec<ContainerStatus>,
    container_statuses: Vec<ContainerStatus>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
struct ContainerStatus {
    name: String,
    image: String,
    ready: bool,
    state: Value,
}

pub(crate) type RawPod = Slim<PodSpec, PodStatus>;

impl From<RawPod> for Pod {
    fn from(pod: RawPod) -> Self {
        let trouble = |container: &ContainerStatus| match container.state["waiting"]["reason"].as_str()? {
            "ContainerCreating" | "PodInitializing" => None,
            // These two alternate, which is no news.
            "ErrImagePull" | "ImagePullBackOff" | "ErrImageNeverPull" => {
                Some(format!("cannot pull the image {}", container.image))
            }
            reason => Some(format!("has its container {} in {reason}", container.name)),
        };
        let containers = &pod.status.container_statuses;
        Self {
            operand: pod.labels().get(OPERAND_LABEL).cloned().unwrap_or_default(),
            is_ready: !containers.is_empty()
                && containers.iter().all(|container| container.ready)
                && pod.metadata.deletion_timestamp.is_none(),
            trouble: pod.status.init_container_statuses.iter().chain(containers).find_map(trouble),
            node: pod.spec.node_name,
        }
    }
}

#[derive(Default)]
pub(crate) struct World {
    pub nodes: Store<Node>,
    pub pods: Store<Pod>,
    /// Policies, and all of the namespace's objects of the kinds that operands have.
    pub objects: BTreeMap<Kind, Store<Value>>,
}

pub(crate) fn whole(object: DynamicObject) -> Value {
    serde_json::to_value(object).unwrap_or_default()
}

impl World {
    pub fn all(&self, kind: Kind) -> impl Iterator<Item = (&String, &Value)> {
        self.objects.get(&kind).into_iter().flat_map(Store::iter)
    }

    pub fn object(&self, kind: Kind, name: &str) -> Option<&Value> {
        self.objects.get(&kind)?.get(name)
    }

    pub fn store(&mut self, kind: Kind) -> &mut Store<Value> {
        self.objects.entry(kind).or_default()
    }

    pub fn is_complete(&self) -> bool {
        let has = |kind: &Kind| self.objects.get(kind).is_some_and(|store| store.is_complete);
        self.nodes.is_complete
            && self.pods.is_complete
            && has(&Kind::ClusterPolicy)
            && Kind::OPERANDS.iter().all(has)
    }

    /// The one that counts comes first: the oldest, and then the lowest name.
    pub fn policies(&self) -> Vec<&Value> {
        let mut all: Vec<_> = self
            .all(Kind::ClusterPolicy)
            .map(|(_, policy)| policy)
            .filter(|policy| policy["metadata"]["deletionTimestamp"].is_null())
            .collect();
        all.sort_by_key(|policy| policy["metadata"]["creationTimestamp"].as_str());
        all
    }
}

/// In small pages, since a page is held whole while it is parsed.
pub(crate) async fn watch<K>(api: Api<K>, config: watcher::Config, mut handle: impl FnMut(Event<K>))
where
    K: Resource + Clone + std::fmt::Debug + serde::de::DeserializeOwned + Send + 'static,
{
    follow(api, config.page_size(200), |event| event.into_iter().for_each(&mut handle)).await;
}
