//! The real API server behind [`Cluster`].

mod configmaps;
mod features;
mod gpu_node;
mod layout_selectors;
mod layouts;
mod leases;
mod outage;
mod policy;
mod slices;
mod store;
mod views;
mod watches;

use std::path::Path;
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use gpuwright_api::gpu_node::NodeStatus;
use gpuwright_api::{CONFIGURED_CONDITION, HEALTHY_CONDITION, REPAIR_CONDITION};
pub use gpuwright_kube::client::ConnectError;
use gpuwright_kube::client::{client, request};
use k8s_openapi::api::core::v1::{Node, ObjectReference, Pod};
use k8s_openapi::api::events::v1::Event;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{MicroTime, Time};
use k8s_openapi::jiff::Timestamp;
use kube::api::{DeleteParams, ListParams, ObjectMeta, Patch, PatchParams, PostParams, Preconditions};
use kube::{Api, Client};
pub use policy::as_policy_names;
use serde_json::{Value, json};
use tokio::sync::{Semaphore, watch};
use tokio::task::JoinSet;

pub use features::NodeFeatures;
pub use leases::RebootSlots;
pub(crate) use outage::OUTAGE_FILE;
pub use store::NodeStore;
pub use views::{node as node_view, pod as pod_view};
use watches::NodeCache;

use crate::{
    Cluster, ClusterError, Condition, Counts, DraApi, EvictMode, LabelChanges, LayoutReading, NodeView,
    PodView, StatusChange, UnboundPods, lock, send_if_changed,
};
use gpuwright_api::shorten;

const COMPONENT: &str = gpuwright_api::AGENT_MANAGER;

/// What the nodes of one process share.
pub struct Common {
    layouts: Arc<layouts::Layouts>,
    layout_selectors: Arc<layout_selectors::SelectorWatch>,
    /// Limits the writes that run beside the loops.
    writes: Semaphore,
}

impl Default for Common {
    fn default() -> Self {
        Self { layout_selectors: Arc::default(), layouts: Arc::default(), writes: Semaphore::new(4) }
    }
}

pub struct Kubernetes {
    client: Client,
    name: String,
    nodes: Api<Node>,
    node: Arc<NodeCache>,
    pods: watch::Sender<Vec<PodView>>,
    reboot_slots: RebootSlots,
    watches: JoinSet<()>,
    common: Arc<Common>,
    /// The GpuNode as it should be, and the task that makes it so.
    gpu_node: Mutex<Option<(watch::Sender<NodeStatus>, JoinSet<()>)>>,
}

impl Kubernetes {
    /// Starts the watches. An API server that cannot be reached is no error: they keep trying.
    pub async fn connect(
        kubeconfig: Option<&Path>,
        node_name: &str,
        reboot_slots: RebootSlots,
    ) -> Result<Self, ConnectError> {
        let mut this = Self {
            reboot_slots,
            ..Self::without_watches(client(kubeconfig).await?, node_name, Arc::default())
        };
        this.watches.spawn(watches::follow_node(this.nodes.clone(), node_name.to_owned(), this.node.clone()));
        this.watches.spawn(watches::follow_pods(
            Api::all(this.client.clone()),
            node_name.to_owned(),
            this.pods.clone(),
            this.node.clone(),
        ));
        Ok(this)
    }

    /// With no watches of its own, for one of many nodes in a process.
    pub fn without_watches(client: Client, node_name: &str, common: Arc<Common>) -> Self {
        Self {
            nodes: Api::all(client.clone()),
            client,
            name: node_name.to_owned(),
            node: Arc::default(),
            pods: watch::Sender::default(),
            reboot_slots: RebootSlots { namespace: "default".to_owned(), at_once: 1, optional: true },
            watches: JoinSet::new(),
            common,
            gpu_node: Mutex::default(),
        }
    }

    /// Lets an agent that is restarted just after an outage of the API server know of it.
    pub fn remember_outages_in(&self, state_folder: &Path) {
        lock(&self.node.outage).remember_in(state_folder);
    }

    pub fn feed_node(&self, node: Node, is_from_a_list: bool) {
        self.node.update(node, is_from_a_list);
    }

    pub fn feed_pods(&self, pods: Vec<PodView>) {
        send_if_changed(&self.pods, pods);
        self.node.note_pods();
    }

    async fn json_patch(&self, doing: &str, operations: Vec<Value>) -> Result<(), ClusterError> {
        let operations = serde_json::from_value(Value::Array(operations))
            .map_err(|error| ClusterError { message: format!("{doing} failed: {error}"), status: None })?;
        let patched =
            request(doing, self.nodes.patch(&self.name, &patch_parameters(), &Patch::<()>::Json(operations)))
                .await?;
        self.node.update(patched, false);
        Ok(())
    }

    fn pods_in(&self, pod: &PodView) -> Api<Pod> {
        Api::namespaced(self.client.clone(), &pod.name.namespace)
    }
}

fn patch_parameters() -> PatchParams {
    PatchParams { field_manager: Some(COMPONENT.to_owned()), ..PatchParams::default() }
}

/// One step of a JSON patch on a label or an annotation.
fn metadata_operation(kind: &str, field: &str, key: &str, value: Option<&str>) -> Value {
    let path = format!("/metadata/{field}/{}", key.replace('/', "~1"));
    json!({"op": kind, "path": path, "value": value})
}

/// A pod that is gone, or was replaced by one of the same name, needs removing no more.
fn unless_gone<T>(result: Result<T, ClusterError>) -> Result<(), ClusterError> {
    match result {
        Err(error) if !matches!(error.status, Some(404 | 409)) => Err(error),
        _ => Ok(()),
    }
}

#[async_trait]
impl Cluster for Kubernetes {
    fn node(&self) -> watch::Receiver<Option<NodeView>> {
        self.node.subscribe()
    }

    fn pods(&self) -> watch::Receiver<Vec<PodView>> {
        self.pods.subscribe()
    }

    fn layout(&self, name: &str) -> watch::Receiver<LayoutReading> {
        self.common.layouts.follow(&self.client, name)
    }

    fn layout_selectors(&self) -> watch::Receiver<Option<gpuwright_node::LayoutSelectors>> {
        self.common.layout_selectors.follow(&self.client)
    }

    fn dra(&self) -> Arc<dyn DraApi> {
        Arc::new(slices::Slices::start(self.client.clone(), self.name.clone(), self.node.clone()))
    }

    fn set_gpu_node(&self, status: NodeStatus) {
        let mut gpu_node = lock(&self.gpu_node);
        if let Some((sender, _)) = &*gpu_node {
            send_if_changed(sender, status);
            return;
        }
        let (sender, desired) = watch::channel(status);
        let mut task = JoinSet::new();
        let writer = gpu_node::GpuNodeWriter {
            client: self.client.clone(),
            name: self.name.clone(),
            node: self.node.clone(),
            common: self.common.clone(),
            watches_for_deletion: !self.watches.is_empty(),
        };
        task.spawn(writer.run(desired));
        *gpu_node = Some((sender, task));
    }

    async fn list_pods(&self) -> Result<Vec<PodView>, ClusterError> {
        let here = ListParams::default().fields(&format!("spec.nodeName={}", self.name));
        let pods =
            request("listing the node's pods", Api::<Pod>::all(self.client.clone()).list(&here)).await?;
        Ok(pods.iter().map(views::pod).collect())
    }

    async fn list_unbound_pods(&self) -> Result<UnboundPods, ClusterError> {
        const MAX_PODS: u32 = 100;
        let filter = ListParams::default().fields("spec.nodeName=,status.phase=Pending").limit(MAX_PODS);
        let api = Api::<Pod>::all(self.client.clone());
        let pods = request("listing the pods that are not bound", api.list(&filter)).await?;
        let is_partial = pods.metadata.continue_.as_ref().is_some_and(|token| !token.is_empty());
        let mut unbound = UnboundPods { is_partial, ..UnboundPods::default() };
        for pod in &pods {
            let requests = views::pod(pod).requests;
            if pod.status.as_ref().and_then(|status| status.nominated_node_name.as_ref()) == Some(&self.name)
            {
                unbound.nominated.extend(requests.clone());
            }
            unbound.requests.extend(requests);
        }
        Ok(unbound)
    }

    async fn read_node(&self) -> Result<(), ClusterError> {
        self.node.update(request("reading the Node", self.nodes.get(&self.name)).await?, false);
        Ok(())
    }

    async fn set_labels(
        &self,
        labels: &LabelChanges,
        annotations: &LabelChanges,
        preconditions: &[(&str, Option<&str>)],
    ) -> Result<(), ClusterError> {
        const DOING: &str = "labelling the Node";
        if preconditions.is_empty() {
            let patch = Patch::Merge(json!({"metadata": {"labels": labels, "annotations": annotations}}));
            self.node.update(
                request(DOING, self.nodes.patch(&self.name, &patch_parameters(), &patch)).await?,
                false,
            );
            return Ok(());
        }
        let mut operations = Vec::new();
        for (key, value) in preconditions {
            operations.push(metadata_operation("test", "labels", key, *value));
        }
        for (field, changes) in [("labels", labels), ("annotations", annotations)] {
            for (key, value) in changes {
                let kind = if value.is_some() { "add" } else { "remove" };
                operations.push(metadata_operation(kind, field, key, value.as_deref()));
            }
        }
        self.json_patch(DOING, operations).await
    }

    fn may_scheduler_be_blind(&self) -> bool {
        lock(&self.node.outage).may_blind_scheduler()
    }

    async fn set_status(&self, change: &StatusChange) -> Result<(), ClusterError> {
        let quantities = |counts: &Counts| {
            let removed = change.removed.iter().map(|name| (name.to_string(), None));
            counts
                .iter()
                .map(|(name, count)| (name.to_string(), Some(count.to_string())))
                .chain(removed)
                .collect::<Value>()
        };
        let mut status =
            json!({"capacity": quantities(&change.capacity), "allocatable": quantities(&change.allocatable)});
        let now = Time(Timestamp::now());
        let before = self.node().borrow().clone().unwrap_or_default();
        // Each with whether it is true while all is well.
        let all = [
            (CONFIGURED_CONDITION, true, &change.condition, before.condition),
            (HEALTHY_CONDITION, true, &change.health, before.health),
            (REPAIR_CONDITION, false, &change.repair, before.repair),
        ];
        let conditions = all.into_iter().filter_map(|(kind, is_true_if_ok, condition, before)| {
            let Condition { ok, reason, message } = condition.as_ref()?;
            let status = if *ok == is_true_if_ok { "True" } else { "False" };
            let mut condition = json!({
                "type": kind,
                "status": status,
                "reason": reason,
                "message": message,
                "lastHeartbeatTime": now,
            });
            if before.is_none_or(|before| before.ok != *ok) {
                condition["lastTransitionTime"] = json!(now);
            }
            Some(condition)
        });
        status["conditions"] = conditions.collect();
        let patch = Patch::Strategic(json!({"status": status}));
        self.node.update(
            request(
                "patching the Node's status",
                self.nodes.patch_status(&self.name, &patch_parameters(), &patch),
            )
            .await?,
            false,
        );
        Ok(())
    }

    /// Taints are one list that no merge can share, so it is replaced whole, provided that nobody else just did.
    async fn remove_taint(&self, key: &str) -> Result<(), ClusterError> {
        const ATTEMPTS: usize = 5;
        let doing = format!("removing the taint {key}");
        let mut outcome = Ok(());
        for _ in 0..ATTEMPTS {
            let before = self.node.taints();
            let after: Vec<_> =
                before.iter().flatten().filter(|taint| taint.key != key).map(|taint| json!(taint)).collect();
            let test = json!({"op": "test", "path": "/spec/taints", "value": before});
            outcome = self
                .json_patch(&doing, vec![test, json!({"op": "add", "path": "/spec/taints", "value": after})])
                .await;
            if !outcome.as_ref().is_err_and(|error| matches!(error.status, Some(409 | 422))) {
                break;
            }
            self.read_node().await?;
        }
        outcome
    }

    async fn publish_event(
        &self,
        condition: &Condition,
        warning: bool,
        pod: Option<&PodView>,
    ) -> Result<(), ClusterError> {
        /// The API server's limits.
        const MAX_NOTE_BYTES: usize = 1024;
        const MAX_INSTANCE_BYTES: usize = 128;
        // `kubectl describe node` looks for events whose UID is the node's name, as the kubelet writes them.
        let node = ObjectReference {
            kind: Some("Node".to_owned()),
            uid: Some(self.name.clone()),
            name: Some(self.name.clone()),
            ..Default::default()
        };
        let pod_reference = pod.map(|pod| ObjectReference {
            api_version: Some("v1".to_owned()),
            kind: Some("Pod".to_owned()),
            namespace: Some(pod.name.namespace.clone()),
            name: Some(pod.name.name.clone()),
            uid: Some(pod.uid.clone()),
            ..Default::default()
        });
        let event = Event {
            metadata: ObjectMeta { generate_name: Some(format!("{COMPONENT}-")), ..ObjectMeta::default() },
            event_time: Some(MicroTime(Timestamp::now())),
            type_: Some(if warning { "Warning" } else { "Normal" }.to_owned()),
            action: Some("ConfigureGPUs".to_owned()),
            reason: Some(condition.reason.clone()),
            note: Some(shorten(condition.message.clone(), MAX_NOTE_BYTES)),
            related: pod.map(|_| node.clone()),
            regarding: Some(pod_reference.unwrap_or(node)),
            reporting_controller: Some(COMPONENT.to_owned()),
            reporting_instance: Some(shorten(self.name.clone(), MAX_INSTANCE_BYTES)),
            ..Event::default()
        };
        let events = Api::namespaced(self.client.clone(), pod.map_or("default", |pod| &pod.name.namespace));
        request("publishing an Event", events.create(&PostParams::default(), &event)).await.map(drop)
    }

    async fn evict(&self, pod: &PodView, mode: EvictMode) -> Result<(), ClusterError> {
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name.name, "namespace": pod.name.namespace},
            "deleteOptions": {"preconditions": {"uid": pod.uid}},
        });
        let pods = self.pods_in(pod);
        let parameters = PostParams { dry_run: mode == EvictMode::DryRun, field_manager: None };
        let evict = pods.create_subresource::<_, Value>("eviction", &pod.name.name, &parameters, &eviction);
        unless_gone(request(&format!("Evicting pod {}", pod.name), evict).await)
    }

    async fn annotate(&self, pod: &PodView, key: &str, value: &str) -> Result<(), ClusterError> {
        let patch = Patch::Merge(json!({"metadata": {"uid": pod.uid, "annotations": {key: value}}}));
        unless_gone(
            request(
                &format!("annotating pod {}", pod.name),
                self.pods_in(pod).patch_metadata(&pod.name.name, &patch_parameters(), &patch),
            )
            .await,
        )
    }

    async fn delete(&self, pod: &PodView) -> Result<(), ClusterError> {
        let this_one = DeleteParams::default()
            .preconditions(Preconditions { uid: Some(pod.uid.clone()), resource_version: None });
        unless_gone(
            request(
                &format!("deleting pod {}", pod.name),
                self.pods_in(pod).delete(&pod.name.name, &this_one),
            )
            .await,
        )
    }

    async fn acquire_reboot_slot(&self) -> Result<Vec<String>, ClusterError> {
        self.reboot_slots.take(&self.client, &self.name).await
    }

    async fn release_reboot_slot(&self) -> Result<(), ClusterError> {
        self.reboot_slots.end(&self.client, &self.name).await
    }
}
