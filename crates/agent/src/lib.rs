//! The loop that keeps one node's GPUs as declared. Start at [`run`], and at `reconcile/mod.rs` for one pass.
//!
//! The loop sees the world only through [`Seams`], so tests run it whole on a paused clock.

mod clients;
mod cluster;
mod comeback;
mod config_file;
mod decide;
mod eviction;
mod fence;
mod hardware;
mod holders;
mod kubernetes;
mod ledger;
mod observe;
mod plugin;
mod publish;
mod reboot;
mod reconcile;
mod report;
mod saved;
mod work;

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use gpuwright_formats::mig::MigConfigs;
use gpuwright_kubelet::Kubelet;
use gpuwright_machine::{Gpus, Power, Services};
use gpuwright_model::MigStrategy;
use tokio::sync::watch;

pub use clients::HostClients;
pub use cluster::{Cluster, ClusterError, Condition, Counts, Labels, NodeView, Phase, PodView, StatusChange};
pub use config_file::watch_config_file;
pub use kubernetes::{ConnectError, Kubernetes, NodeStore, RebootTurns};
pub use observe::observe;
pub use reconcile::run;
pub use saved::{FileStore, MemoryStore, Store};

/// The MIG configs as last read, or why they cannot be. `None` until the first read.
pub type Configs = Option<Result<Arc<MigConfigs>, String>>;

/// Everything outside the loop.
#[derive(Clone)]
pub struct Seams {
    pub gpus: Arc<dyn Gpus>,
    pub cluster: Arc<dyn Cluster>,
    pub duty: Duty,
    pub configs: watch::Receiver<Configs>,
    pub store: Arc<dyn Store>,
    pub services: Arc<dyn Services>,
    pub power: Arc<dyn Power>,
}

#[derive(Clone)]
pub enum Duty {
    /// Partitions the GPUs and is their device plugin.
    Agent(Arc<dyn Kubelet>),
    /// Only partitions, beside NVIDIA's other components, which it pauses for each change.
    /// Holds then come from the driver alone.
    MigManager(Arc<dyn Chores>),
}

/// What NVIDIA's other components rely on their MIG manager to do on the host.
#[async_trait]
pub trait Chores: Send + Sync {
    /// Runs after the hardware has changed and before the paused components return. It is retried if it fails.
    async fn after_change(&self) -> Result<(), String>;

    /// Tells the host's own MIG service of the config, which it would otherwise undo at the next boot.
    async fn persist(&self, config: &str);
}

#[derive(Clone, Debug)]
pub struct Settings {
    pub strategy: MigStrategy,
    pub simulated: bool,
    /// Whether an edit to the selected config is carried out, or only reported.
    pub apply_edits: bool,
    /// Whether pods in the way are evicted. The Node's annotation wins over this.
    pub evict: bool,
    pub reboot: bool,
    /// `None` leaves the host's services alone.
    pub host_clients: Option<HostClients>,
    /// Where NVIDIA's pods run.
    pub clients_namespace: String,
    /// How long paused pods get to go away.
    pub clients_deadline: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            strategy: MigStrategy::Mixed,
            simulated: false,
            apply_edits: true,
            evict: false,
            reboot: false,
            host_clients: None,
            clients_namespace: "default".to_owned(),
            clients_deadline: Duration::from_secs(300),
        }
    }
}

/// Locks a mutex that guards plain data, which a panic elsewhere cannot have left half-written.
fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}
