//! Tells autoscalers what a node will offer before there is one, so that they can scale from zero.

use std::collections::BTreeMap;

use gpuwright_model::ResourceName;
use serde_json::Value;

pub struct Forecast<'a> {
    /// The labels that choose the configs, and perhaps the instance type.
    pub selectors: BTreeMap<&'static str, &'a str>,
    pub resources: &'a BTreeMap<ResourceName, u32>,
    pub labels: &'a BTreeMap<String, String>,
}

impl Forecast<'_> {
    /// Both assume whole GPUs for an instance type unless told that there are none.
    fn capacity(&self) -> BTreeMap<ResourceName, u32> {
        [(ResourceName::gpu(), 0)].into_iter().chain(self.resources.clone()).collect()
    }

    pub fn karpenter(&self) -> String {
        let words = self
            .selectors
            .values()
            .flat_map(|value| value.split(|c: char| !c.is_ascii_alphanumeric()))
            .filter(|word| !word.is_empty());
        let name = ["gpuwright"].into_iter().chain(words).collect::<Vec<_>>().join("-").to_lowercase();
        let requirement = |(key, value): (&&str, &&str)| {
            format!("\n    - {{key: {key}, operator: In, values: [{}]}}", Value::from(*value))
        };
        let requirements: String = self.selectors.iter().map(requirement).collect();
        let capacity: String =
            self.capacity().iter().map(|(name, count)| format!("    {name}: \"{count}\"\n")).collect();
        format!(
            "apiVersion: karpenter.sh/v1alpha1\nkind: NodeOverlay\nmetadata:\n  name: {name}\nspec:\n  requirements:{requirements}\n  capacity:\n{capacity}"
        )
    }

    pub fn cluster_autoscaler(&self) -> String {
        const PREFIX: &str = "k8s.io/cluster-autoscaler/node-template";
        let resources =
            self.capacity().into_iter().map(|(name, count)| format!("{PREFIX}/resources/{name}={count}\n"));
        // A group has room for 50 tags, so only the labels that pods commonly select by are given.
        let common = self
            .labels
            .iter()
            .filter(|(key, _)| [".product", "gpu.memory", "gpu.family"].iter().any(|end| key.ends_with(end)));
        let labels = self
            .selectors
            .clone()
            .into_iter()
            .chain(common.map(|(key, value)| (key.as_str(), value.as_str())));
        resources
            .chain(labels.map(|(key, value)| format!("{PREFIX}/label/{key}={}\n", value.escape_debug())))
            .collect()
    }
}
