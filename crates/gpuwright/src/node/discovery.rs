//! The link `gpu-feature-discovery`: labels for Node Feature Discovery to apply, as a file or a NodeFeature.

use std::path::{Path, PathBuf};
use std::time::{Duration, UNIX_EPOCH};

use anyhow::{Context, Result, ensure};
use gpuwright_agent::{Labels, NodeFeatures};
use gpuwright_api::SIMULATED_LABEL;
use gpuwright_formats::plugin::{discovery, interval};
use gpuwright_machine::{DriverError, Gpus, HostInstallation, Installation};
use gpuwright_model::{Inventory, MigStrategy, Plan, PluginSettings, ReadFailure, join};
use gpuwright_planner::TIMESTAMP_LABEL;
use tokio::signal::unix::{SignalKind, signal};

use super::device_plugin::{container_driver_root, read_config};
use super::{object_name, termination, variable};
use crate::arguments::{self, SWITCH};
use crate::hardware::BackendArgs;
use crate::output::{self, Logs};

pub const DISCOVERY_LINK: &str = "gpu-feature-discovery";

/// The variable with the prefix `GFD_` if that is set, since it wins.
fn either(prefixed: &'static str) -> &'static str {
    if variable(prefixed).is_some() { prefixed } else { prefixed.trim_start_matches("GFD_") }
}

/// Describes this node's GPUs as labels.
#[derive(clap::Parser)]
#[command(name = DISCOVERY_LINK, version)]
struct Link {
    /// none, single or mixed [default: none]
    #[arg(long, env = either("GFD_MIG_STRATEGY"), value_name = "STRATEGY")]
    mig_strategy: Option<MigStrategy>,
    /// Exit if NVML cannot start [default: true]
    #[arg(long, env = either("GFD_FAIL_ON_INIT_ERROR"), value_name = SWITCH)]
    fail_on_init_error: Option<bool>,
    /// The device plugin's config file
    #[arg(long, env = either("GFD_CONFIG_FILE"), value_name = "FILE")]
    config_file: Option<PathBuf>,
    /// Label once and exit
    #[arg(long, env = "GFD_ONESHOT", value_name = SWITCH)]
    oneshot: Option<bool>,
    /// Leave out the timestamp
    #[arg(long, env = "GFD_NO_TIMESTAMP", value_name = SWITCH)]
    no_timestamp: Option<bool>,
    /// The time between passes, or infinite [default: 60s]
    #[arg(long, env = "GFD_SLEEP_INTERVAL", value_name = "DURATION", value_parser = interval)]
    sleep_interval: Option<Duration>,
    /// The features file; "" is standard output [default: /etc/kubernetes/node-feature-discovery/features.d/gfd]
    #[arg(short, long, visible_alias = "output", env = "GFD_OUTPUT_FILE", value_name = "FILE")]
    output_file: Option<String>,
    /// [default: /sys/class/dmi/id/product_name]
    #[arg(long, env = "GFD_MACHINE_TYPE_FILE", value_name = "FILE")]
    machine_type_file: Option<PathBuf>,
    /// Publish a NodeFeature rather than a file [default: true]
    #[arg(long, env = either("GFD_USE_NODE_FEATURE_API"), value_name = SWITCH)]
    use_node_feature_api: Option<bool>,
    /// auto or nvml
    #[arg(long = "device-discovery-strategy", env = "DEVICE_DISCOVERY_STRATEGY", value_name = "STRATEGY", value_parser = discovery)]
    _discovery: Option<()>,
    /// The driver's root in this container
    #[arg(long, visible_alias = "container-driver-root", env = "DRIVER_ROOT_CTR_PATH", value_name = "DIR")]
    driver_root_ctr_path: Option<PathBuf>,
    #[arg(long, env = "NODE_NAME", value_name = "NAME", value_parser = object_name)]
    node_name: Option<String>,
    #[arg(long, env = "NAMESPACE", value_name = "NAME", default_value = "default", value_parser = object_name)]
    namespace: String,
    /// The pod that owns the NodeFeature
    #[arg(long, env = "POD_NAME", value_name = "NAME", value_parser = object_name)]
    pod_name: Option<String>,
    #[arg(long, value_name = "FILE")]
    kubeconfig: Option<PathBuf>,
    /// Has no effect: a pass makes at most three requests
    #[arg(long = "kube-api-qps", visible_alias = "kube-api-burst", value_name = "NUMBER")]
    _rate: Option<f64>,
    #[command(flatten)]
    backend: BackendArgs,
}

impl Link {
    fn settings(&self) -> Result<PluginSettings> {
        let flags = PluginSettings {
            mig_strategy: self.mig_strategy,
            fail_on_init_error: self.fail_on_init_error,
            oneshot: self.oneshot,
            no_timestamp: self.no_timestamp,
            sleep_interval: self.sleep_interval,
            output_file: self.output_file.clone(),
            machine_type_file: self.machine_type_file.clone(),
            use_node_feature_api: self.use_node_feature_api,
            ..PluginSettings::default()
        };
        let defaults = PluginSettings { mig_strategy: Some(MigStrategy::None), ..PluginSettings::default() };
        Ok(flags.or(&read_config(self.config_file.as_deref())?).or(&defaults))
    }

    /// The library is loaded for each pass, so that between passes it blocks no reset.
    async fn labels(&self, settings: &PluginSettings, timestamp: u64) -> Result<Labels> {
        let root = container_driver_root(self.driver_root_ctr_path.clone(), settings);
        let hardware = self.backend.open(self.node_name.as_deref().unwrap_or(DISCOVERY_LINK), &root, None)?;
        let inventory = match read_gpus(hardware.gpus.as_ref()).await {
            Err(error) if settings.fail_on_init_error != Some(false) => return Err(error.into()),
            inventory => inventory.inspect_err(|error| tracing::warn!("{error}")).unwrap_or_default(),
        };
        let has_other_gpus = !inventory.gpus.is_empty();
        ensure!(
            has_other_gpus || inventory.unreadable.iter().all(|gpu| gpu.is_lost()),
            "{}",
            join(&inventory.unreadable)
        );
        for gpu in &inventory.unreadable {
            tracing::warn!("{gpu}; the labels describe the other GPUs");
        }
        let files = HostInstallation {
            roots: hardware.roots,
            host: None,
            cdi_folder: PathBuf::new(),
            mps_folder: None,
        };
        let mut labels = gpuwright_planner::labels(
            &inventory,
            &Plan::default(),
            &settings.scheme(),
            files.machine_name(settings).as_deref(),
        );
        labels.extend(
            (settings.no_timestamp != Some(true))
                .then(|| (TIMESTAMP_LABEL.to_owned(), timestamp.to_string())),
        );
        labels.extend(hardware.simulator.map(|_| (SIMULATED_LABEL.to_owned(), "true".to_owned())));
        Ok(labels)
    }

    async fn publish(&self, settings: &PluginSettings, labels: &Labels) -> Result<()> {
        let text = labels.iter().map(|(key, value)| format!("{key}={value}\n")).collect::<String>();
        match output_file(settings) {
            Some(path) if path.as_os_str().is_empty() => output::print(text),
            Some(path) => crate::mig::write(path, &text),
            None => {
                let node = self
                    .node_name
                    .clone()
                    .context("set NODE_NAME, or write a file with --use-node-feature-api=false")?;
                Ok(NodeFeatures::connect(
                    self.kubeconfig.as_deref(),
                    &self.namespace,
                    node,
                    self.pod_name.clone(),
                )
                .await?
                .publish(labels)
                .await?)
            }
        }
    }
}

/// One failed read must not change the labels, so a GPU is left out only after three.
async fn read_gpus(gpus: &dyn Gpus) -> Result<Inventory, DriverError> {
    for _ in 0..2 {
        let inventory = gpus.inventory().await?;
        if inventory.unreadable.iter().all(|gpu| gpu.failure != ReadFailure::Failed) {
            return Ok(inventory);
        }
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
    gpus.inventory().await
}

fn output_file(settings: &PluginSettings) -> Option<&Path> {
    let path =
        settings.output_file.as_deref().unwrap_or("/etc/kubernetes/node-feature-discovery/features.d/gfd");
    (settings.use_node_feature_api == Some(false)).then_some(Path::new(path))
}

pub async fn run_as_discovery() -> Result<()> {
    let link: Link = arguments::parse().map_err(arguments::usage)?;
    output::start_logs(Logs::Daemon, false);
    let (mut hangup, mut shutdown) = (signal(SignalKind::hangup())?, std::pin::pin!(termination()?));
    let now = || UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let (mut settings, mut timestamp, mut has_published) = (link.settings()?, now(), false);
    loop {
        match async { link.publish(&settings, &link.labels(&settings, timestamp).await?).await }.await {
            Ok(()) if settings.oneshot == Some(true) => return Ok(()),
            Ok(()) => has_published = true,
            Err(error) if has_published => tracing::warn!("the labels stay as they are: {error:#}"),
            Err(error) => return Err(error),
        }
        let pause =
            settings.sleep_interval.unwrap_or(Duration::from_secs(60)).max(Duration::from_millis(100));
        tokio::select! {
            () = tokio::time::sleep(pause) => {}
            _ = hangup.recv() => match link.settings() {
                Ok(fresh) => (settings, timestamp) = (fresh, now()),
                Err(error) => tracing::warn!("the last good config stays in use: {error:#}"),
            },
            () = &mut shutdown => {
                // Labels that nobody keeps true any more must not stay.
                output_file(&settings).filter(|path| path.is_file() && pause != Duration::MAX).map(std::fs::remove_file).transpose()?;
                return Ok(());
            }
        }
    }
}
