//! Saved state in a Node annotation, for a pod that has no folder on the host to write to.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use gpuwright_api::STATE_ANNOTATION;
use kube::ResourceExt;
use kube::api::Patch;
use serde_json::{Value, json};

use super::{Kubernetes, ours, request};
use crate::Store;

pub struct NodeStore(pub Arc<Kubernetes>);

impl NodeStore {
    async fn annotate(&self, annotations: Value) -> Result<(), String> {
        let patch = Patch::Merge(json!({"metadata": {"annotations": annotations}}));
        let written =
            request("saving state on the Node", self.0.nodes.patch(&self.0.name, &ours(), &patch)).await;
        written.map(drop).map_err(|error| error.to_string())
    }
}

#[async_trait]
impl Store for NodeStore {
    /// Waits for the API server: without the Node there is nothing to do, and forgetting could mean a second reboot.
    async fn load(&self) -> Result<Option<Vec<u8>>, String> {
        loop {
            if let Ok(node) = request("reading the Node", self.0.nodes.get_metadata(&self.0.name)).await {
                return Ok(node.annotations().get(STATE_ANNOTATION).map(|text| text.clone().into_bytes()));
            }
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
    }

    async fn save(&self, document: Vec<u8>) -> Result<(), String> {
        self.annotate(json!({STATE_ANNOTATION: String::from_utf8_lossy(&document)})).await
    }

    async fn set_aside(&self) -> Result<String, String> {
        let (aside, document) =
            (format!("{STATE_ANNOTATION}-damaged"), self.load().await?.unwrap_or_default());
        self.annotate(json!({STATE_ANNOTATION: null, &aside: String::from_utf8_lossy(&document)})).await?;
        Ok(format!("in the Node annotation {aside}"))
    }
}
