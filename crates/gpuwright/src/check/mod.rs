//! `gpuwright check`.

mod layout;
mod mig;
mod policy;

use std::path::{Path, PathBuf};

use anyhow::Result;
use gpuwright_formats::checkpoint::Checkpoint;
use gpuwright_formats::layout::LayoutFile;
use gpuwright_formats::mig::ConfigFile;
use gpuwright_formats::plugin::PluginFile;
use gpuwright_formats::topology::{Pool, Topology};
use gpuwright_formats::{ClientsFile, Diagnostic, Document, HooksFile, Invalid, Kind, Severity, Source};
use gpuwright_model::{Bus, Inventory, Plan, join};

use crate::hardware::HardwareArgs;
use crate::output;

type Machine<'a> = Option<&'a (Inventory, Bus)>;

#[derive(clap::Args)]
pub struct Args {
    /// GpuLayouts, ClusterPolicies or Helm values; or MIG configs, plugin configs, hooks, clients files, checkpoints or
    /// topologies, bare or in ConfigMaps
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
}

pub async fn run(args: &Args, hardware: &HardwareArgs) -> Result<()> {
    let machine = if hardware.backend.is_simulated() { Some(hardware.survey().await?) } else { None };
    let mut failed = false;
    for path in &args.files {
        let mut found = check_file(path, machine.as_ref());
        found.sort_by_key(|one| one.location.as_ref().map(|at| (at.file().to_owned(), at.line())));
        found.dedup();
        output::show(&found);
        found.retain(|one| one.severity != Severity::Note);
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

fn check_file(path: &Path, machine: Machine) -> Vec<Diagnostic> {
    let documents = match Source::read(path) {
        Ok(source) => gpuwright_formats::documents(&source),
        Err(error) => return vec![error],
    };
    if let [only] = &documents[..]
        && let Some(found) = policy::check_values(only, machine)
    {
        return found;
    }
    // Other keys of a ConfigMap need not be YAML at all.
    let is_ours = |document: &&Document| {
        document.kind.is_some() || (document.key.is_none() && document.syntax_error().is_some())
    };
    if !documents.iter().any(|document| is_ours(&document)) {
        let help = format!(
            "such a file is a GpuLayout, a ClusterPolicy or Helm values, or has one of the keys {}",
            join(Kind::ALL.map(Kind::key))
        );
        return vec![
            Diagnostic::error(format!("{} holds nothing that gpuwright reads", path.display())).help(help),
        ];
    }
    documents.iter().filter(is_ours).flat_map(|document| check_document(document, machine)).collect()
}

fn check_document(document: &Document, whole: Machine) -> Vec<Diagnostic> {
    let machine = whole.map(|(inventory, _)| inventory);
    let checked = match document.kind {
        Some(Kind::Layout) => {
            LayoutFile::from_document(document).map(|file| layout::check(document, file, whole))
        }
        Some(Kind::ClusterPolicy) => Ok(policy::check_policy(document)),
        Some(Kind::MigConfigs) => {
            ConfigFile::from_document(document).map(|file| mig::check_configs(file, machine))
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
    checked.unwrap_or_else(|invalid| invalid.0)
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
