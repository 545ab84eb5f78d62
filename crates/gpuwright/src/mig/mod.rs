//! `gpuwright mig`, and the link `nvidia-mig-parted`.

mod args;
mod boot;
mod change;
mod hooks;

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::error::{ContextKind, ErrorKind};
use gpuwright_formats::checkpoint::{self, Checkpoint};
use gpuwright_formats::mig::{ConfigFile, MigConfigs, Printable};
use gpuwright_formats::{Invalid, Source, unit_override};
use gpuwright_machine::{Gpus, replace_file};
use gpuwright_model::{Holds, Intent, Inventory, Verdict, join};

pub use args::Args;
use args::{ApplyArgs, AssertArgs, Command, DocumentFormat, Link, RestoreArgs, Selection};
pub use change::sets_mode;
use change::{Run, Scope};
use hooks::Hooks;

use crate::hardware::HardwareArgs;
use crate::output::{self, Exit, Logs};
use crate::{arguments, plan};

pub const LINK: &str = "nvidia-mig-parted";

/// Under the link's name a config file is required, as the original requires it.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Manner {
    Own,
    Link,
}

pub async fn run_as_link() -> Result<()> {
    match arguments::parse::<Link>() {
        Ok(Link { version: true, .. }) => {
            output::say(format_args!("{LINK} version 0.15.0 (gpuwright {})", env!("CARGO_PKG_VERSION")))
        }
        Ok(Link { args, hardware, .. }) => run(args, &hardware, Manner::Link).await,
        Err(error) if error.kind() == ErrorKind::InvalidSubcommand => {
            let topic =
                error.get(ContextKind::InvalidSubcommand).map(ToString::to_string).unwrap_or_default();
            output::remark(format_args!("No help topic for '{topic}'"));
            Err(Exit(3).into())
        }
        Err(error) => Err(arguments::usage(error)),
    }
}

pub async fn run(args: Args, hardware: &HardwareArgs, manner: Manner) -> Result<()> {
    output::start_logs(Logs::Command, args.debug);
    let Some(command) = args.command else {
        let name = if manner == Manner::Link { LINK } else { "gpuwright mig" };
        return output::print(<Link as clap::CommandFactory>::command().bin_name(name).render_help());
    };
    match command {
        Command::Apply(apply_args) => {
            let configs = apply_args.selection.load(manner)?;
            apply(&apply_args, &configs, hardware.open()?.gpus.as_ref(), args.debug).await
        }
        Command::Assert(args) => assert(&args, hardware, manner).await,
        Command::Export { output_format, config_label } => {
            let inventory = whole_inventory(hardware).await?;
            output::print(output_format.render(&gpuwright_formats::mig::export(&inventory, &config_label)))
        }
        Command::GenerateConfig { output_format, output_file } => {
            let configs = gpuwright_formats::mig::generate(&whole_inventory(hardware).await?)
                .context("Error generating MIG config")?;
            let text = output_format.render(&configs);
            output_file.map_or_else(|| output::print(&text), |path| write(&path, &text))
        }
        Command::Checkpoint { checkpoint_file } => {
            let path = checkpoint_file.ok_or_else(|| missing("checkpoint-file"))?;
            write(&path, &checkpoint::write(&whole_inventory(hardware).await?))?;
            output::say("MIG configuration checkpointed successfully")
        }
        Command::Restore(restore_args) => restore(&restore_args, hardware, args.debug).await,
        Command::Boot(boot_args) => boot::run(boot_args, hardware, args.debug).await,
    }
}

fn missing(flag: &str) -> anyhow::Error {
    anyhow!("Missing required flags '{flag}'")
}

/// A description that silently lacks a GPU would be taken for the whole machine.
async fn whole_inventory(hardware: &HardwareArgs) -> Result<Inventory> {
    let inventory = hardware.inventory().await?;
    ensure!(inventory.unreadable.is_empty(), "{}", join(&inventory.unreadable));
    Ok(inventory)
}

/// Replaces a file whole, or writes into a device or pipe such as `/dev/stdout`.
pub fn write(path: &Path, text: &str) -> Result<()> {
    let written = match path.metadata() {
        Ok(file) if !file.is_file() || path.starts_with("/dev") => std::fs::write(path, text),
        _ => replace_file(&path.canonicalize().unwrap_or(path.to_owned()), text.as_bytes()),
    };
    written.with_context(|| format!("cannot write {}", path.display()))
}

/// Records the config that the systemd unit applies at boot. Returns whether the file changed.
pub fn persist(path: &Path, name: &str) -> Result<bool> {
    let before = match std::fs::read_to_string(path) {
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => {
            path.parent().map_or(Ok(()), std::fs::create_dir_all).map(|()| String::new())
        }
        read => read,
    };
    let before = before.with_context(|| format!("cannot use {}", path.display()))?;
    let after = unit_override::select(&before, name);
    if after == before { Ok(false) } else { write(path, &after).map(|()| true) }
}

/// Reads a config file, or with none the generated configs, and makes sure of the selected config.
fn load_configs(path: Option<&Path>, name: Option<&str>) -> Result<MigConfigs> {
    let Some(path) = path else { return Ok(MigConfigs::Generated) };
    configs_in(&Source::read(path).map_err(Invalid::from).context(PARSING)?, name)
}

pub fn configs_in(source: &std::sync::Arc<Source>, name: Option<&str>) -> Result<MigConfigs> {
    let file = ConfigFile::parse(source).context(PARSING)?;
    output::show(&file.warnings_beside(name));
    if let Err(invalid) = file.select(name) {
        let is_in_file = invalid.0.iter().any(|one| one.location.is_some());
        return Err(invalid).context(if is_in_file { PARSING } else { SELECTING });
    }
    Ok(MigConfigs::File(file))
}

const PARSING: &str = "Error parsing config file";
const SELECTING: &str = "Error selecting MIG config";

pub fn compile(configs: &MigConfigs, name: Option<&str>, inventory: &Inventory) -> Result<Intent> {
    let selection = configs.select(name, inventory).context(SELECTING)?;
    selection.notes.iter().for_each(|note| output::remark(format_args!("warning: {note}")));
    Ok(selection.intent)
}

impl Selection {
    fn load(&self, manner: Manner) -> Result<MigConfigs> {
        if self.config_file.is_none() && (manner == Manner::Link || self.selected_config.is_none()) {
            return Err(missing("config-file"));
        }
        load_configs(self.config_file.as_deref(), self.selected_config.as_deref())
    }

    /// The name, which a file of one config may leave out.
    fn name<'a>(&'a self, configs: &'a MigConfigs) -> Option<&'a str> {
        match (self.selected_config.as_deref(), configs) {
            (None, MigConfigs::File(file)) => file.select(None).ok().map(|(name, _)| name),
            (name, _) => name,
        }
    }
}

impl DocumentFormat {
    fn render(self, configs: &Printable) -> String {
        match self {
            Self::Yaml => configs.yaml(),
            Self::Json => configs.json(),
        }
    }
}

async fn apply(args: &ApplyArgs, configs: &MigConfigs, gpus: &dyn Gpus, debug: bool) -> Result<()> {
    let name = args.selection.name(configs);
    let variables = [
        ("CONFIG_FILE", args.selection.config_file.clone().unwrap_or_default().into()),
        ("SELECTED_CONFIG", name.unwrap_or_default().into()),
        ("SKIP_RESET", args.skip_reset.to_string().into()),
    ];
    let hooks = Hooks::load(&args.change, variables, debug)?;
    let run = Run { gpus, args: &args.change, hooks, skip_reset: args.skip_reset, scope: Scope::EachGpu };
    run.carry_out(|inventory| compile(configs, name, inventory)).await?;
    if let Some((path, name)) = args.persist.as_deref().zip(name) {
        persist(path, name).context("the config is applied, but will not be at the next boot")?;
    }
    output::say("MIG configuration applied successfully")
}

async fn restore(args: &RestoreArgs, hardware: &HardwareArgs, debug: bool) -> Result<()> {
    let path = args.checkpoint_file.as_ref().ok_or_else(|| missing("checkpoint-file"))?;
    let parsed = Source::read(path).map_err(Invalid::from).and_then(|source| Checkpoint::parse(&source));
    let checkpoint = parsed.context("Error parsing checkpoint file")?;
    let (hooks, gpus) =
        (Hooks::load(&args.change, [("CHECKPOINT_FILE", path.into())], debug)?, hardware.open()?.gpus);
    let run =
        Run { gpus: gpus.as_ref(), args: &args.change, hooks, skip_reset: false, scope: Scope::AllOrNothing };
    run.carry_out(|inventory| Ok(checkpoint.compile(inventory)?)).await?;
    output::say("MIG configuration restored successfully")
}

async fn assert(args: &AssertArgs, hardware: &HardwareArgs, manner: Manner) -> Result<()> {
    let configs = args.selection.load(manner)?;
    let name = args.selection.name(&configs);
    if args.valid_config {
        // Generated configs exist only as far as the hardware has them.
        if configs == MigConfigs::Generated {
            compile(&configs, name, &hardware.inventory().await?)?;
        }
        return output::say("Selected MIG configuration is valid");
    }
    let inventory = whole_inventory(hardware).await.context("Assertion failure: the GPUs cannot be read")?;
    let intent = compile(&configs, name, &inventory)?;
    let plan = gpuwright_planner::plan(
        &inventory,
        &if args.mode_only { intent.modes_only() } else { intent },
        &Holds::default(),
    );
    let differences = inventory.gpus.iter().filter_map(|gpu| match plan.verdict(&gpu.uuid) {
        Verdict::Refused(refusal) => Some(format!("\n  GPU {}: {refusal}", gpu.index)),
        verdict => Some(format!(
            "\n  GPU {}: applying it would {}",
            gpu.index,
            plan::summary(gpu, verdict.change()?)
        )),
    });
    match differences.collect::<String>() {
        differences if !differences.is_empty() => {
            bail!("Assertion failure: selected configuration not currently applied{differences}")
        }
        _ if args.mode_only => output::say("Selected MIG mode settings from configuration currently applied"),
        _ => output::say("Selected MIG configuration currently applied"),
    }
}
