//! No text causes a panic: when it is read, when its diagnostics are rendered, or when it is planned for.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use gpuwright_api::{HealRequest, HealSlot};
use gpuwright_formats::checkpoint::Checkpoint;
use gpuwright_formats::layout::LayoutFile;
use gpuwright_formats::mig::{ConfigFile, MigConfigs};
use gpuwright_formats::plugin::{PluginConfigs, PluginFile};
use gpuwright_formats::topology::Topology;
use gpuwright_formats::{
    ClientsFile, Diagnostic, Document, HooksFile, Invalid, Kind, Source, claim, unit_override,
};
use gpuwright_model::{
    Budget, Bus, DynamicMig, GpuIdentity, Holds, Intent, Inventory, PciId, PluginSettings, ProfileName,
    ResourceName, SliceRequests, SliceSize, Verdict,
};
use gpuwright_planner::dynamic::{Demand, arrange};
use gpuwright_planner::{obstacles, plan_gpu};
use gpuwright_replay::{Pool, Trace, compare};
use gpuwright_report::{Smi, SmiOutput};
use gpuwright_sim::{Capture, Machine, parse_spec};

static MACHINE: LazyLock<Machine> =
    LazyLock::new(|| Machine::new("fuzz", &parse_spec("a100-sxm4-40gb,h100-sxm-80gb,l4").unwrap()));
static INVENTORY: LazyLock<Inventory> = LazyLock::new(|| inventory(&MACHINE));
static BUS: LazyLock<Bus> = LazyLock::new(|| MACHINE.bus());

pub(crate) fn inventory(machine: &Machine) -> Inventory {
    Inventory {
        gpus: machine.indices().flat_map(|index| machine.describe(index)).collect(),
        ..Inventory::default()
    }
}

fn render(diagnostics: &[Diagnostic]) {
    for diagnostic in diagnostics.iter().take(8) {
        assert!(!diagnostic.render().is_empty());
    }
}

/// Renders the diagnostics of a refusal.
fn accepted<T>(outcome: Result<T, Invalid>) -> Option<T> {
    outcome.inspect_err(|invalid| render(&invalid.0)).ok()
}

fn plan(intent: &Intent, settings: &PluginSettings) {
    obstacles(&INVENTORY, &BUS, intent, &settings.scheme());
}

/// Every format that is YAML or JSON.
pub fn files(bytes: &[u8]) -> bool {
    let Some(source) = accepted(Source::decode("f", bytes).map_err(Invalid::from)) else { return false };
    render(&gpuwright_check::check_source(&source, None));
    accepted(PluginConfigs::parse(&source).choose(Some("default"), &[]));
    if let Some(configs) = accepted(MigConfigs::from_annotation(&source))
        && let Some(selection) = accepted(configs.select(None, &INVENTORY))
    {
        plan(&selection.intent, &PluginSettings::default());
    }
    gpuwright_formats::documents(&source).iter().filter_map(check_document).count() > 0
}

fn check_document(document: &Document) -> Option<()> {
    let json = document.json();
    let inventory = &*INVENTORY;
    drop(claim::allocation_results(&json));
    drop(claim::check_configs(&json));
    match document.kind? {
        Kind::MigConfigs => {
            let file = accepted(ConfigFile::from_document(document))?;
            render(&file.warnings_beside(Some("")));
            let select = |name: &String| {
                file.select(Some(name)).and_then(|(name, config)| config.compile(name, inventory))
            };
            for selection in file.configs.keys().take(3).filter_map(|name| accepted(select(name))) {
                plan(&selection.intent, &PluginSettings::default());
            }
        }
        Kind::Layout => {
            let file = accepted(LayoutFile::from_document(document))?;
            let intent = file.layout.compile(&GpuIdentity::all(inventory, &BUS, &BTreeMap::new()));
            plan(&intent, &intent.plugin_settings());
        }
        Kind::PluginConfig => {
            let file = accepted(PluginFile::from_document(document))?;
            render(&file.warnings);
            plan(&Intent::default(), &file.settings);
        }
        Kind::Checkpoint => drop(accepted(accepted(Checkpoint::from_document(document))?.compile(inventory))),
        Kind::Hooks => render(&accepted(HooksFile::from_document(document))?.warnings),
        Kind::Clients => render(&accepted(ClientsFile::from_document(document))?.warnings),
        Kind::Topology => {
            let pools = accepted(Topology::from_document(document, &BTreeMap::new()))?.pools;
            for pool in pools.into_values().filter_map(accepted) {
                drop(gpuwright_fleet::Shape::of(&pool));
            }
        }
        // `check_source` has read these.
        Kind::ClusterPolicy | Kind::NvidiaDriver | Kind::Values(_) => {}
    }
    Some(())
}

/// What comes from flags, labels, annotations and other programs. A name that is read is written so that it reads the same.
pub fn words(bytes: &[u8]) -> bool {
    let text = &*String::from_utf8_lossy(bytes);
    let profile = text.parse::<ProfileName>().ok().or(ProfileName::from_dotted(text)).inspect(|name| {
        assert_eq!(name.to_string().parse().ok().as_ref(), Some(name));
        assert_eq!(ProfileName::from_dotted(&name.dotted()).as_ref(), Some(name));
    });
    let id = text.parse::<PciId>().inspect(|id| assert_eq!(id.to_string().parse().ok(), Some(*id)));
    let (existing, name) = text.rsplit_once('|').unwrap_or(("", text));
    let selected = unit_override::select(existing, name);
    assert_eq!(unit_override::select(&selected, name).lines().last(), selected.lines().last());
    [
        profile.is_some(),
        id.is_ok(),
        slice_requests(text),
        trace(text),
        healing(text),
        smi_output(text),
        text.parse::<SliceSize>().is_ok(),
        text.parse::<Budget>().is_ok(),
        ResourceName::chosen(text).is_ok(),
        parse_spec(text).is_ok(),
        gpuwright_fleet::apply_faults(&mut MACHINE.clone(), text, false).is_ok(),
    ]
    .contains(&true)
}

/// Whatever the annotation asks for, a dynamic GPU gets a role that it can have.
fn slice_requests(text: &str) -> bool {
    let Ok(SliceRequests { pods, .. }) = serde_json::from_str(text) else { return false };
    let gpu = &INVENTORY.gpus[1];
    let holds = Holds::default();
    let role =
        arrange(gpu, &DynamicMig::default(), &holds, &Demand { requests: &pods, is_quiet: false }).role;
    assert!(!matches!(plan_gpu(gpu, &role, &[], &holds), Verdict::Refused(_)));
    true
}

fn healing(text: &str) -> bool {
    let request =
        HealRequest::parse(text).inspect(|it| assert_eq!(HealRequest::parse(&it.to_string()), Some(*it)));
    let slot = HealSlot::parse(text).inspect(|it| assert_eq!(HealSlot::parse(&it.to_string()), Some(*it)));
    request.is_some() || slot.is_some()
}

/// The text stands for the output of each of the four runs of `nvidia-smi`.
fn smi_output(text: &str) -> bool {
    let output = SmiOutput {
        gpus: text.to_owned(),
        capabilities: text.to_owned(),
        list: text.to_owned(),
        details: text.to_owned(),
    };
    !Smi::parse(&output).gpus.is_empty()
}

fn trace(text: &str) -> bool {
    let pool =
        Pool { profiles: INVENTORY.gpus[1].profiles().to_vec(), gpus: 2, gpus_per_node: 2, patience: None };
    Trace::parse(text, &pool).map(|trace| compare(&trace, &pool)).is_ok()
}

/// A capture comes from someone else's bug report, and describes hardware that the planner then has to take.
pub fn captures(bytes: &[u8]) -> bool {
    let Ok(machine) =
        Capture::parse(&String::from_utf8_lossy(bytes)).and_then(|capture| capture.machine("fuzz"))
    else {
        return false;
    };
    let inventory = inventory(&machine);
    if let Some(selection) = accepted(MigConfigs::Generated.select(Some("all-balanced"), &inventory)) {
        obstacles(&inventory, &machine.bus(), &selection.intent, &PluginSettings::default().scheme());
    }
    drop(gpuwright_formats::mig::generate(&inventory).map(|file| file.yaml()));
    true
}
