//! `gpuwright agent`.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use gpuwright_agent::{
    AgentKind, FileStore, Kubernetes, MemoryStore, Metrics, Ports, Settings, Simulation, Store,
};
use gpuwright_fleet::{Directory, PoolsReading, RealNode, wait_until_in_pool};
use gpuwright_kubelet::KubeletSockets;
use gpuwright_machine::HostInstallation;
use gpuwright_model::{Fallback, ListStrategy};
use tokio::sync::watch;

use super::node_args::NodeArgs;
use super::plugin_args::PluginArgs;
use super::policy_args::PolicyArgs;
use super::pool_args::PoolArgs;
use crate::hardware::{Hardware, HardwareArgs};
use crate::output::{self, Logs};
use crate::sources::{SourceArgs, Sources};
use crate::{http, signals};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    node: NodeArgs,
    /// Evict the pods that are in the way of a change. The Node annotation gpuwright.dev/evict wins over this
    #[arg(long, env = "GPUWRIGHT_EVICT")]
    evict: bool,
    /// Repair faulty GPUs: off; idle resets one once its pods have ended; evict evicts them; reboot may also reboot the node
    #[arg(long, env = "GPUWRIGHT_HEAL", value_name = "MODE", default_value_t)]
    heal: gpuwright_model::HealMode,
    /// Change and register nothing, and print what would be done
    #[arg(long, env = "GPUWRIGHT_OBSERVE")]
    observe: bool,
    /// Where layouts are remembered [default: /var/lib/gpuwright, or with a simulated machine]
    #[arg(long, env = "GPUWRIGHT_STATE_DIR", value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// Where the kubelet looks for DRA drivers [default: plugins_registry, beside the pod resources folder]
    #[arg(long, env = "GPUWRIGHT_PLUGIN_REGISTRY_DIR", value_name = "DIR")]
    plugin_registry_dir: Option<PathBuf>,
    /// The Node label that chooses a plugin config
    #[arg(long, env = "NODE_LABEL", value_name = "KEY", default_value = gpuwright_api::PLUGIN_CONFIG_LABEL)]
    node_label: String,
    /// The plugin config for a Node without that label
    #[arg(long, env = "DEFAULT_CONFIG", value_name = "KEY")]
    default_config: Option<String>,
    /// What to try without either: the key "default", the only key, no config
    #[arg(
        long,
        env = "FALLBACK_STRATEGIES",
        value_name = "STRATEGY,…",
        value_delimiter = ',',
        default_value = "named,single,empty"
    )]
    fallback_strategies: Vec<Fallback>,
    /// Sample the GPUs, and serve dcgm-exporter's series here, such as [::]:9400
    #[arg(long, env = "GPUWRIGHT_GPU_METRICS_ADDRESS", value_name = "ADDRESS:PORT")]
    gpu_metrics_address: Option<SocketAddr>,
    /// Put the labels of NVIDIA's feature discovery on the Node
    #[arg(long, env = "GPUWRIGHT_FEATURE_LABELS", default_value = "true")]
    feature_labels: bool,
    #[command(flatten)]
    plugin: PluginArgs,
    #[command(flatten)]
    policy: PolicyArgs,
    #[command(flatten)]
    sources: SourceArgs,
    #[command(flatten)]
    pools: PoolArgs,
}

pub async fn run(args: Args, flags: &HardwareArgs) -> Result<()> {
    output::start_logs(Logs::Daemon, args.node.debug);
    let shutdown = signals::termination()?;
    let hardware = flags.open_as(&args.node.node_name)?;
    let cluster = args.node.connect(false).await?;
    let sources = args.sources.watch(&cluster, args.policy.default_policy());
    let metrics = args.plugin.serve_metrics().await?;
    let wiring = Wiring { args, cluster, sources, metrics };

    if wiring.args.observe {
        let settings = wiring.settings(&hardware);
        let ports = wiring.ports(hardware, None);
        tokio::select! {
            () = gpuwright_agent::observe(ports, settings, output::progress) => {}
            () = shutdown => {}
        }
        return Ok(());
    }
    if hardware.simulator.is_none()
        && let Some(pools) = wiring.args.sources.watch_pools(&wiring.cluster)
    {
        return wiring.run_with_pools(hardware, flags, pools, shutdown).await;
    }
    wiring.serve_gpu_metrics().await?;
    wiring.run_agent(hardware, None, shutdown).await;
    Ok(())
}

/// What stays the same when a node joins a simulated pool, and its loop starts again on other hardware.
struct Wiring {
    args: Args,
    cluster: Arc<Kubernetes>,
    sources: Sources,
    metrics: Arc<Metrics>,
}

impl Wiring {
    async fn serve_gpu_metrics(&self) -> Result<()> {
        let Some(address) = self.args.gpu_metrics_address else { return Ok(()) };
        let bound =
            http::serve_gpu_metrics(address, self.metrics.enable_gpu_sampling(&self.args.node.node_name))
                .await?;
        tracing::info!("serving GPU metrics on {bound}");
        Ok(())
    }

    async fn run_agent(
        &self,
        hardware: Hardware,
        simulation: Option<Arc<dyn Simulation>>,
        shutdown: impl Future<Output = ()>,
    ) {
        if let Some(folder) = self.state_folder(&hardware) {
            self.cluster.remember_outages_in(&folder);
        }
        let settings = self.settings(&hardware);
        gpuwright_agent::run(self.ports(hardware, simulation), settings, shutdown).await;
    }

    /// Runs on the real hardware until the node joins a pool, and from then on on the pool's machine.
    async fn run_with_pools(
        &self,
        hardware: Hardware,
        flags: &HardwareArgs,
        pools: watch::Receiver<PoolsReading>,
        shutdown: impl Future<Output = ()>,
    ) -> Result<()> {
        let pool_args = &self.args.pools;
        let mut shutdown = std::pin::pin!(shutdown);
        let directory = Directory::new(pools.clone(), pool_args.sim_address.is_some());
        if self.args.gpu_metrics_address.is_some() && self.args.gpu_metrics_address == pool_args.sim_address {
            directory.add_gpu_metrics(&self.args.node.node_name, &self.metrics);
        } else {
            self.serve_gpu_metrics().await?;
        }
        http::serve_simulation(pool_args.sim_address, directory.clone()).await?;

        let real_pci = hardware.pci(&self.host_root());
        let real_node = Arc::new(RealNode(pools.clone().into()));
        // Only a node without GPUs joins a pool, so the loop that is dropped has nothing to finish.
        tokio::select! {
            biased;
            () = wait_until_in_pool(&pool_args.pool_dir, self.cluster.as_ref(), pools.clone(), real_pci.as_ref()) => {}
            () = self.run_agent(hardware, Some(real_node), &mut shutdown) => return Ok(()),
        }

        let (simulator, pool_node) = pool_args.open(&self.args.node.node_name, pools)?;
        directory.add(pool_node.clone(), &self.metrics);
        self.run_agent(flags.backend.simulated(simulator), Some(pool_node), shutdown).await;
        Ok(())
    }

    /// Outside a container nothing is mounted, and the host's root is our own.
    fn host_root(&self) -> PathBuf {
        let mount = &self.args.node.host_root_mount;
        if mount.is_dir() { mount.clone() } else { "/".into() }
    }

    /// `None` for a simulated machine that does not outlast the process.
    fn state_folder(&self, hardware: &Hardware) -> Option<PathBuf> {
        let default_dir = match &hardware.simulator {
            Some(simulator) => simulator.folder().map(|folder| folder.join("agent")),
            None => Some("/var/lib/gpuwright".into()),
        };
        self.args.state_dir.clone().or(default_dir)
    }

    fn store(&self, hardware: &Hardware) -> Arc<dyn Store> {
        match self.state_folder(hardware) {
            Some(folder) => Arc::new(FileStore::new(&folder)),
            None => Arc::new(MemoryStore::default()),
        }
    }

    fn settings(&self, hardware: &Hardware) -> Settings {
        let args = &self.args;
        let mut settings = args.plugin.settings(Settings {
            facts: args.policy.facts(&self.host_root()),
            evict: args.evict,
            heal: args.heal,
            plugin_label: args.node_label.clone(),
            plugin_default: args.default_config.clone(),
            plugin_fallbacks: args.fallback_strategies.clone(),
            feature_labels: args.feature_labels,
            ..args.node.settings(hardware)
        });
        if hardware.roots.is_none() && args.sources.follows_policy() {
            // A simulated machine has no files for the policy's CDI specs to name.
            settings.plugin.list_strategies.get_or_insert(vec![ListStrategy::Envvar]);
        }
        settings
    }

    fn ports(&self, hardware: Hardware, simulation: Option<Arc<dyn Simulation>>) -> Ports {
        let args = &self.args;
        let host_root = self.host_root();
        let services = args.node.services();
        let kubelet =
            KubeletSockets::new(&args.plugin.device_plugin_dir, Some(&args.plugin.pod_resources_dir))
                .with_registry(args.plugin_registry_dir.clone());
        Ports {
            pci: Some(hardware.pci(&host_root)),
            validator: args.policy.validator(&host_root, &hardware),
            store: self.store(&hardware),
            power: args.node.power(&hardware, services.clone()),
            installation: Arc::new(HostInstallation {
                mps_folder: args.plugin.mps_dir.clone().or(hardware.simulated_mps()),
                roots: hardware.roots,
                host: Some(host_root),
                cdi_folder: args.plugin.cdi_dir.clone(),
            }),
            gpus: hardware.gpus,
            cluster: self.cluster.clone(),
            kind: AgentKind::Agent(Arc::new(kubelet)),
            pass_limit: None,
            simulation,
            policy: self.sources.policy.clone(),
            configs: self.sources.mig_configs.clone(),
            plugin_configs: self.sources.plugin_configs.clone(),
            metrics: self.metrics.clone(),
            services,
        }
    }
}
