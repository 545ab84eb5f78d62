//! Follows the operator's policy for nodes, and the ConfigMaps that it names.

use std::sync::Arc;

use gpuwright_api::POLICY_KEY;
use gpuwright_model::NodePolicy;
use tokio::sync::watch;

use super::Kubernetes;
use crate::Policy;

fn parse(text: &str) -> Result<NodePolicy, String> {
    match serde_json::from_str::<NodePolicy>(text).map_err(|error| error.to_string())? {
        policy if policy.format == NodePolicy::FORMAT => Ok(policy),
        policy => Err(format!(
            "it has format {}, and this gpuwright reads format {}",
            policy.format,
            NodePolicy::FORMAT
        )),
    }
}

impl Kubernetes {
    /// While the ConfigMap is missing or broken, the last good policy stands.
    pub fn watch_policy(&self, namespace: &str, name: &str) -> watch::Receiver<Policy> {
        let mut readings = self.watch_configmap(namespace, name, |title, data| {
            let text = data
                .map_err(|error| error.to_string())?
                .remove(POLICY_KEY)
                .ok_or(format!("{title} has no key {POLICY_KEY}"))?;
            parse(&text).map_err(|cause| format!("{title} cannot be read: {cause}"))
        });
        let (sender, receiver) = watch::channel(None);
        tokio::spawn(async move {
            while readings.changed().await.is_ok() {
                match readings.borrow_and_update().clone() {
                    Some(Ok(policy)) => drop(sender.send_replace(Some(Arc::new(policy)))),
                    Some(Err(cause)) => tracing::warn!("waiting for the policy: {cause}"),
                    None => {}
                }
            }
        });
        receiver
    }
}

/// Follows the source that `open` gives for the name which the policy has at each moment.
pub fn as_policy_names<T: Clone + Send + Sync + 'static>(
    mut policy: watch::Receiver<Policy>,
    name: fn(&NodePolicy) -> Option<String>,
    open: impl Fn(Option<&str>) -> watch::Receiver<Option<T>> + Send + 'static,
) -> watch::Receiver<Option<T>> {
    let (sender, receiver) = watch::channel(None);
    tokio::spawn(async move {
        let mut current = None;
        while let Ok(named) = policy
            .wait_for(|now| now.as_deref().map(name) != current)
            .await
            .map(|now| now.as_deref().map(name))
        {
            current = named;
            let mut source = open(current.clone().flatten().as_deref());
            let forward = async {
                loop {
                    // What the earlier source said is not to be acted on under the new policy.
                    sender.send_replace(source.borrow_and_update().clone());
                    if source.changed().await.is_err() {
                        return std::future::pending().await;
                    }
                }
            };
            tokio::select! {
                biased;
                () = forward => {}
                Ok(_) = policy.wait_for(|now| now.as_deref().map(name) != current) => {}
            }
        }
    });
    receiver
}
