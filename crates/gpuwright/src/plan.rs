//! `gpuwright plan`.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anstyle::AnsiColor;
use anyhow::{Result, ensure};
use gpuwright_api::{MIG_CONFIG_LABEL, PLUGIN_CONFIG_LABEL, SIMULATED_LABEL};
use gpuwright_formats::plugin::PluginConfigs;
use gpuwright_formats::{Invalid, Source};
use gpuwright_model::{
    Fallback, Gpu, Holds, Intent, Layout, MigDevice, MigStrategy, PluginSettings, Scheme, Verdict, join,
};
use serde_json::{Value, json};

use crate::autoscalers::Forecast;
use crate::bars::{BOLD, Scale};
use crate::hardware::HardwareArgs;
use crate::mig;
use crate::output;

#[derive(clap::Args)]
pub struct Args {
    /// The MIG config file, or - for standard input [default: configs generated from the hardware]
    #[arg(short = 'f', long, value_name = "FILE")]
    config_file: Option<PathBuf>,
    /// The config to plan for; with neither this nor a file, the GPUs stay as they are
    #[arg(short = 'c', long, value_name = "NAME")]
    selected_config: Option<String>,
    /// The device plugin's config file, or a manifest with its ConfigMap
    #[arg(long, value_name = "FILE")]
    plugin_config: Option<PathBuf>,
    /// The key to take from that ConfigMap [default: "default", or the only one]
    #[arg(long, value_name = "KEY", requires = "plugin_config")]
    plugin_key: Option<String>,
    /// How MIG devices are named as resources: none, single or mixed [default: the plugin config's, or mixed]
    #[arg(long, env = "MIG_STRATEGY", value_name = "STRATEGY")]
    mig_strategy: Option<MigStrategy>,
    /// Limit what is printed for an autoscaler to this instance type
    #[arg(long, value_name = "NAME")]
    instance_type: Option<String>,
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
    /// A NodeOverlay with the capacity
    Karpenter,
    /// The tags for a node group's template
    ClusterAutoscaler,
}

impl Args {
    fn scheme(&self) -> Result<Scheme> {
        let mut settings = PluginSettings::default();
        if let Some(path) = &self.plugin_config {
            let configs = PluginConfigs::parse(&Source::read(path).map_err(Invalid::from)?);
            let (_, file) =
                configs.choose(self.plugin_key.as_deref(), &[Fallback::Named, Fallback::Single])?;
            output::show(&file.warnings);
            settings = file.settings;
        }
        Ok(PluginSettings { mig_strategy: self.mig_strategy.or(settings.mig_strategy), ..settings }.scheme())
    }
}

pub async fn run(args: &Args, hardware: &HardwareArgs) -> Result<()> {
    let name = args.selected_config.as_deref();
    let configs = mig::load_configs(args.config_file.as_deref(), name)?;
    let scheme = args.scheme()?;
    let inventory = hardware.inventory().await?;
    let is_selected = name.is_some() || args.config_file.is_some();
    let intent = if is_selected { mig::compile(&configs, name, &inventory)? } else { Intent::default() };

    let holds = Holds::of_processes(&inventory.gpus);
    let plan = gpuwright_planner::plan(&inventory, &intent, &holds);
    let resources = gpuwright_planner::resources_after(&inventory, &plan, &scheme);
    let mut labels = gpuwright_planner::labels(&inventory, &plan, &scheme, None);
    labels.remove("nvidia.com/gpu.machine");
    labels.extend(hardware.backend.is_simulated().then(|| (SIMULATED_LABEL.to_owned(), "true".to_owned())));
    let gpus = || inventory.gpus.iter().map(|gpu| (gpu, plan.verdict(&gpu.uuid)));
    let mut errors: Vec<_> = inventory.unreadable.iter().map(ToString::to_string).collect();
    errors.extend(gpus().filter_map(|(gpu, verdict)| match verdict {
        Verdict::Refused(refusal) => Some(format!("GPU {}: {refusal}", gpu.index)),
        _ => None,
    }));
    errors.extend(
        gpuwright_planner::offer(&inventory, &plan, &scheme.strategy.into(), &holds)
            .mismatch
            .map(|why| why.to_string()),
    );

    errors.extend(
        gpuwright_planner::check_sharing(&inventory, &plan, &scheme).err().map(|why| why.to_string()),
    );

    if matches!(args.output, Format::Karpenter | Format::ClusterAutoscaler) {
        let selectors = [
            (MIG_CONFIG_LABEL, &args.selected_config),
            (PLUGIN_CONFIG_LABEL, &args.plugin_key),
            ("node.kubernetes.io/instance-type", &args.instance_type),
        ];
        let selectors: BTreeMap<_, _> =
            selectors.into_iter().filter_map(|(key, value)| Some((key, value.as_deref()?))).collect();
        let is_overlay = args.output == Format::Karpenter;
        ensure!(
            !is_overlay || !selectors.is_empty(),
            "the overlay would apply to every node; add --instance-type, -c or --plugin-key"
        );
        ensure!(errors.is_empty(), "{}", errors.join("; "));
        let forecast = Forecast { selectors, resources: &resources, labels: &labels };
        output::print(if is_overlay { forecast.karpenter() } else { forecast.cluster_autoscaler() })?;
    } else if args.output == Format::Json {
        output::json(
            &json!({"gpus": gpus().map(as_json).collect::<Value>(), "resources": resources, "labels": labels, "errors": errors}),
        )?;
    } else {
        gpus().try_for_each(|(gpu, verdict)| output::say(format_args!("{}\n", as_text(gpu, verdict))))?;
        output::say(format_args!(
            "{BOLD}The node would offer{BOLD:#}{}",
            if resources.is_empty() { " nothing" } else { "" }
        ))?;
        resources.iter().try_for_each(|(name, count)| output::say(format_args!("  {name}: {count}")))?;
    }
    errors.iter().for_each(|error| output::remark(format_args!("error: {error}")));
    output::fail_if(!errors.is_empty())
}

fn as_json((gpu, verdict): (&Gpu, &Verdict)) -> Value {
    let (change, now) = (verdict.change(), gpu.mig_devices());
    let (keep, destroy, create) =
        change.map_or((&now[..], &[][..], &[][..]), |c| (&c.keep, &c.destroy, &c.create));
    let (name, blockers) = match verdict {
        Verdict::Unchanged | Verdict::Postponed => ("unchanged", &[][..]),
        Verdict::Ready(_) => ("ready", &[][..]),
        Verdict::Blocked(_, blockers) => ("blocked", &blockers[..]),
        Verdict::Refused(_) => ("refused", &[][..]),
    };
    json!({
        "index": gpu.index,
        "uuid": gpu.uuid,
        "verdict": name,
        "mig_mode": change.map_or(gpu.mode(), |change| change.mode),
        "provisional": change.is_some_and(|change| change.provisional),
        "keep": keep,
        "destroy": destroy,
        "create": create,
        "waits_for": blockers.iter().map(ToString::to_string).collect::<Value>(),
    })
}

fn as_text(gpu: &Gpu, verdict: &Verdict) -> String {
    let now = gpu.slots();
    let after = verdict.change().map_or(&now, |change| &change.target);
    let scale = Scale::new(gpu, &[&now, after]);
    let mut lines = vec![
        format!("{BOLD}GPU {}  {}{BOLD:#}", gpu.index, gpu.product),
        format!("now   {}", scale.bar(gpu.mode(), &now, after, AnsiColor::Red)),
    ];
    if let Some(change) = verdict.change() {
        let bar = if change.provisional {
            scale.unknown()
        } else {
            scale.bar(change.mode, after, &now, AnsiColor::Green)
        };
        lines.push(format!("after {bar}"));
        lines.push(summary(gpu, change));
    }
    lines.extend(match verdict {
        Verdict::Unchanged | Verdict::Postponed => Some("no change".to_owned()),
        Verdict::Ready(_) => None,
        Verdict::Blocked(_, blockers) => Some(format!("waits for {}", join(blockers))),
        Verdict::Refused(_) => Some("cannot comply, and stays as it is".to_owned()),
    });
    lines.join("\n  ")
}

/// A change in one line.
pub fn summary(gpu: &Gpu, change: &gpuwright_model::Change) -> String {
    let layout =
        |devices: &[MigDevice]| devices.iter().map(|device| device.profile.clone()).collect::<Layout>();
    let lists = [("keep", &change.keep), ("destroy", &change.destroy), ("create", &change.create)];
    let lists = lists
        .into_iter()
        .filter(|(_, devices)| !devices.is_empty())
        .map(|(verb, devices)| format!("{verb} {}", layout(devices)));
    let mode = mig::sets_mode(change)
        .then(|| format!("{} MIG {}", if change.mode == gpu.mode() { "keep" } else { "turn" }, change.mode));
    let parts: Vec<_> = mode.into_iter().chain(lists).collect();
    if parts.is_empty() {
        "change GPU instances that have no compute instance".to_owned()
    } else {
        parts.join("; ")
    }
}
