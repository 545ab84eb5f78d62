//! `gpuwright check`.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use gpuwright_formats::checkpoint::Checkpoint;
use gpuwright_formats::mig::{Config, ConfigFile, Entry};
use gpuwright_formats::plugin::PluginFile;
use gpuwright_formats::topology::{Pool, Topology};
use gpuwright_formats::{ClientsFile, Diagnostic, Document, HooksFile, Invalid, Kind, Source};
use gpuwright_model::{
    Gpu, GpuIndex, Holds, Inventory, Layout, MigWish, Plan, ProfileName, Refusal, Role, Verdict, join,
};
use gpuwright_sim::{Machine, Model, catalogue};

use crate::hardware::HardwareArgs;
use crate::output;

/// No GPU has, and NVML has no constant for, more.
const MOST_SLICES: u64 = 8;

#[derive(clap::Args)]
pub struct Args {
    /// MIG configs, plugin configs, hooks, clients files, checkpoints or topologies, bare or in ConfigMaps
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
}

pub async fn run(args: &Args, hardware: &HardwareArgs) -> Result<()> {
    let machine = if hardware.backend.is_simulated() { Some(hardware.inventory().await?) } else { None };
    let mut failed = false;
    for path in &args.files {
        let mut found = check_file(path, machine.as_ref());
        found.sort_by_key(|one| one.location.as_ref().map(|at| (at.file().to_owned(), at.line())));
        found.dedup();
        output::show(&found);
        let errors = found.iter().filter(|one| one.is_error()).count();
        failed |= errors > 0 || (args.strict && !found.is_empty());
        let count = |count: usize, noun: &str| {
            (count > 0).then(|| format!("{count} {noun}{}", if count == 1 { "" } else { "s" }))
        };
        let tally =
            join([count(errors, "error"), count(found.len() - errors, "warning")].into_iter().flatten());
        output::say(format_args!("{}: {}", path.display(), if found.is_empty() { "ok" } else { &tally }))?;
    }
    output::fail_if(failed)
}

fn check_pools(document: &Document, topology: Topology) -> Vec<Diagnostic> {
    let check = |(name, pool): (String, Result<Pool, Invalid>)| {
        let unusable = |cause| document.diagnostic(Diagnostic::error(format!("pool {name:?}: {cause}")));
        pool.map_or_else(
            |invalid| invalid.0,
            |pool| {
                gpuwright_fleet::Shape::of(&pool)
                    .err()
                    .map(unusable)
                    .into_iter()
                    .chain(pool.warnings)
                    .collect()
            },
        )
    };
    topology.pools.into_iter().flat_map(check).chain(topology.warnings).collect()
}

fn check_file(path: &Path, machine: Option<&Inventory>) -> Vec<Diagnostic> {
    let documents = match Source::read(path) {
        Ok(source) => gpuwright_formats::documents(&source),
        Err(error) => return vec![error],
    };
    // Other keys of a ConfigMap need not be YAML at all.
    let is_ours = |document: &&Document| {
        document.kind.is_some() || (document.key.is_none() && document.syntax_error().is_some())
    };
    if !documents.iter().any(|document| is_ours(&document)) {
        let help = format!("such a file has one of the keys {}", join(Kind::ALL.map(Kind::key)));
        return vec![
            Diagnostic::error(format!("{} holds nothing that gpuwright reads", path.display())).help(help),
        ];
    }
    let check = |document: &Document| match document.kind {
        Some(Kind::MigConfigs) => {
            ConfigFile::from_document(document).map(|file| check_configs(file, machine))
        }
        Some(Kind::Hooks) => HooksFile::from_document(document).map(|file| file.warnings),
        Some(Kind::Clients) => ClientsFile::from_document(document).map(|file| file.warnings),
        Some(Kind::Checkpoint) => Checkpoint::from_document(document).map(|_| Vec::new()),
        Some(Kind::PluginConfig) => {
            PluginFile::from_document(document).map(|file| check_plugin(document, file, machine))
        }
        Some(Kind::Topology) => Topology::from_document(document, &Default::default())
            .map(|topology| check_pools(document, topology)),
        None => Err(Invalid(document.syntax_error().cloned().into_iter().collect())),
    };
    documents
        .iter()
        .filter(is_ours)
        .flat_map(|document| check(document).unwrap_or_else(|invalid| invalid.0))
        .collect()
}

fn check_plugin(document: &Document, file: PluginFile, machine: Option<&Inventory>) -> Vec<Diagnostic> {
    let refusal = gpuwright_planner::check_sharing(
        machine.unwrap_or(&Inventory::default()),
        &Plan::default(),
        &file.settings.scheme(),
    )
    .err();
    file.warnings
        .into_iter()
        .chain(refusal.map(|refusal| document.diagnostic(Diagnostic::error(refusal.to_string()))))
        .collect()
}

fn check_configs(file: ConfigFile, machine: Option<&Inventory>) -> Vec<Diagnostic> {
    let mut found = file.warnings;
    for (name, config) in file.configs {
        found.extend(match (config, machine) {
            (Err(invalid), _) => invalid.0,
            (Ok(config), Some(machine)) => on_machine(&name, &config, machine),
            (Ok(config), None) => {
                config.entries.iter().flat_map(|entry| on_implied_models(&name, &config, entry)).collect()
            }
        });
    }
    found
}

fn refusal(gpu: &Gpu, role: &Role) -> Option<Refusal> {
    match gpuwright_planner::plan_gpu(gpu, role, &[], &Holds::default()) {
        Verdict::Refused(refusal) => Some(refusal),
        _ => None,
    }
}

fn on_machine(name: &str, config: &Config, machine: &Inventory) -> Vec<Diagnostic> {
    let intent = match config.compile(name, machine) {
        Ok(selection) => selection.intent,
        Err(invalid) => return invalid.0,
    };
    let complaint = |gpu: &Gpu| {
        let refusal = refusal(gpu, intent.role(&gpu.uuid))?;
        let entry = config.entries.iter().rfind(|entry| entry.covers(gpu))?;
        Some(
            Diagnostic::error(format!("config {name:?} cannot work on the {}: {refusal}", gpu.product))
                .at(entry.location.clone()),
        )
    };
    machine.gpus.iter().filter_map(complaint).collect()
}

fn has(model: &Model, name: &ProfileName) -> bool {
    model.mig_profiles.iter().any(|profile| profile.name == name.instance())
}

fn gpu_of(model: &Arc<Model>) -> Option<Gpu> {
    Machine::new("", std::slice::from_ref(model)).describe(GpuIndex(0)).ok()
}

fn on_implied_models(name: &str, config: &Config, entry: &Entry) -> Vec<Diagnostic> {
    let Some(layout) = &entry.layout else { return Vec::new() };
    let by_names: Vec<_> = catalogue()
        .iter()
        .filter(|model| !model.mig_profiles.is_empty() && layout.iter().all(|(name, _)| has(model, name)))
        .collect();
    // Each ID of a filter has to work. One ID can stand for several boards, and one of those has to.
    let by_id = |id| catalogue().iter().filter(|model| model.pci_ids.contains(&id)).collect::<Vec<_>>();
    let mut groups: Vec<_> =
        entry.filters.iter().flatten().map(|filter| (Some(filter), by_id(filter.id))).collect();
    groups.retain(|(_, models)| !models.is_empty());
    if groups.is_empty() {
        groups.push((entry.filters.iter().flatten().next(), by_names));
    }

    let role = Role::Mig(MigWish::Layout(layout.clone()));
    let mut found = Vec::new();
    for (filter, models) in groups {
        let gpus: Vec<_> = models.into_iter().filter_map(gpu_of).collect();
        if let Some(gpu) = gpus.iter().find(|gpu| refusal(gpu, &role).is_none()) {
            let (pci_id, subsystem) =
                filter.map_or((gpu.pci_id, None), |filter| (filter.id, filter.subsystem));
            found.extend(conflicts(
                name,
                config,
                &Gpu { pci_id, pci_subsystem: subsystem.unwrap_or(gpu.pci_subsystem), ..gpu.clone() },
            ));
        } else {
            let refused = gpus.first().and_then(|gpu| Some((&gpu.product, refusal(gpu, &role)?)));
            let complaint = refused.map_or_else(
                || unknown_hardware(name, layout),
                |(product, refusal)| {
                    Diagnostic::error(format!("config {name:?} cannot work on the {product}: {refusal}"))
                },
            );
            found.push(complaint.at(entry.location.clone()));
        }
    }
    found
}

/// The entries that turn MIG both on and off, on a machine full of such GPUs.
fn conflicts(name: &str, config: &Config, gpu: &Gpu) -> Vec<Diagnostic> {
    const MOST_INDICES: usize = 128;
    let listed = config
        .entries
        .iter()
        .flat_map(|entry| entry.devices.iter().flatten())
        .filter_map(|index| u32::try_from(*index).ok());
    let indices: BTreeSet<_> = listed.chain([0]).collect();
    let gpus =
        indices.into_iter().take(MOST_INDICES).map(|index| Gpu { index: GpuIndex(index), ..gpu.clone() });
    config
        .conflicts(name, &Inventory { gpus: gpus.collect(), ..Inventory::default() })
        .into_iter()
        .take(1)
        .collect()
}

fn unknown_hardware(name: &str, layout: &Layout) -> Diagnostic {
    let slices: u64 = layout
        .iter()
        .map(|(name, count)| u64::from(name.compute) * u64::from(count))
        .fold(0, u64::saturating_add);
    let strangers = join(
        layout.iter().map(|(name, _)| name).filter(|name| !catalogue().iter().any(|model| has(model, name))),
    );
    if slices > MOST_SLICES {
        Diagnostic::error(format!(
            "config {name:?} needs {slices} compute slices, and no GPU has more than {MOST_SLICES}"
        ))
    } else if strangers.is_empty() {
        Diagnostic::error(format!("config {name:?} mixes the profiles of different GPU models"))
            .help("give each model an entry of its own, with a device-filter")
    } else {
        Diagnostic::warning(format!(
            "config {name:?} was not checked: no model that gpuwright knows has {strangers}"
        ))
        .help("check the spelling, or pass a capture of the GPU to --sim")
    }
}
