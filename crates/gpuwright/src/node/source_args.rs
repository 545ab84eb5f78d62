//! The flags that say where configs come from, which the agent and a fleet both take.

use std::path::PathBuf;
use std::sync::Arc;

use gpuwright_agent::{
    Configs, Kubernetes, PluginChoices, Policy, as_policy_names, fixed_policy, no_plugin_config,
    watch_config_file, watch_plugin_config,
};
use gpuwright_fleet::{Pools, PoolsReading};
use gpuwright_model::NodePolicy;
use tokio::sync::watch::{self, Receiver};

use super::{generated, namespaced};

pub type Sources = (Receiver<Policy>, Receiver<Configs>, Receiver<PluginChoices>);

#[derive(clap::Args)]
#[command(next_help_heading = "Configs")]
pub struct SourceArgs {
    /// Follow the MIG configs in this file [default: configs generated from the hardware]
    #[arg(long, env = "GPUWRIGHT_MIG_CONFIG_FILE", value_name = "FILE")]
    mig_config_file: Option<PathBuf>,
    /// Follow the MIG configs in this ConfigMap
    #[arg(long, env = "GPUWRIGHT_MIG_CONFIGMAP", value_name = "NAMESPACE/NAME", value_parser = namespaced, conflicts_with = "mig_config_file")]
    mig_configmap: Option<(String, String)>,
    /// Follow this plugin config: a file, a ConfigMap's manifest, or the folder where one is mounted
    #[arg(long, env = "GPUWRIGHT_PLUGIN_CONFIG_FILE", value_name = "PATH")]
    plugin_config_file: Option<PathBuf>,
    /// Follow the plugin configs in this ConfigMap
    #[arg(long, env = "GPUWRIGHT_PLUGIN_CONFIGMAP", value_name = "NAMESPACE/NAME", value_parser = namespaced, conflicts_with = "plugin_config_file")]
    plugin_configmap: Option<(String, String)>,
    /// Follow the operator's policy for nodes in this ConfigMap, and the configs that it names
    #[arg(long, env = "GPUWRIGHT_POLICY_CONFIGMAP", value_name = "NAMESPACE/NAME", value_parser = namespaced)]
    policy_configmap: Option<(String, String)>,
    /// Simulate the GPUs of nodes that are labelled for one of the pools in this ConfigMap
    #[arg(long, env = "GPUWRIGHT_TOPOLOGY_CONFIGMAP", value_name = "NAMESPACE/NAME", value_parser = namespaced)]
    topology_configmap: Option<(String, String)>,
}

impl SourceArgs {
    pub fn follows_policy(&self) -> bool {
        self.policy_configmap.is_some()
    }

    pub fn namespace(&self) -> String {
        self.policy_configmap.clone().or(self.topology_configmap.clone()).unwrap_or_default().0
    }

    pub fn pools(&self, cluster: &Kubernetes) -> Option<Receiver<PoolsReading>> {
        self.topology_configmap
            .as_ref()
            .map(|(namespace, name)| cluster.watch_configmap(namespace, name, Pools::parse))
    }

    /// `otherwise` is the policy where none is followed.
    pub fn watch(&self, cluster: &Arc<Kubernetes>, otherwise: NodePolicy) -> Sources {
        let policy = self.policy_configmap.as_ref().map_or_else(
            || fixed_policy(otherwise),
            |(namespace, name)| cluster.watch_policy(namespace, name),
        );
        let (source, here) = (cluster.clone(), self.namespace());
        let configs = match (&self.mig_config_file, &self.mig_configmap) {
            (Some(path), _) => watch_config_file(path.clone()),
            (None, Some((namespace, name))) => cluster.watch_mig_configmap(namespace, name),
            (None, None) => as_policy_names(
                policy.clone(),
                |policy| policy.mig_configmap.clone(),
                move |name| {
                    name.map_or_else(
                        || watch::channel(generated()).1,
                        |name| source.watch_mig_configmap(&here, name),
                    )
                },
            ),
        };
        let (source, here) = (cluster.clone(), self.namespace());
        let plugin_configs = match (&self.plugin_config_file, &self.plugin_configmap) {
            (Some(path), _) => watch_plugin_config(path.clone()),
            (None, Some((namespace, name))) => cluster.watch_plugin_configmap(namespace, name),
            (None, None) => as_policy_names(
                policy.clone(),
                |policy| policy.plugin_configmap.clone(),
                move |name| {
                    name.map_or_else(
                        || watch::channel(no_plugin_config()).1,
                        |name| source.watch_plugin_configmap(&here, name),
                    )
                },
            ),
        };
        (policy, configs, plugin_configs)
    }
}
