//! Seeded histories: wishes, pods and misfortunes at random, then calm, in which the node must converge.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use gpuwright_agent::{Condition, HostClients};
use gpuwright_api::{DEPLOY_PAUSED, LAYOUT_LABEL, MIG_CONFIG_LABEL, Reason};
use gpuwright_machine::Code;
use gpuwright_model::{GpuIndex, MigStrategy};
use gpuwright_sim::{Effect, Fault, Machine, Operation};
use tokio::time::sleep;

use crate::world::IMPOSSIBLE;
use crate::{PodSpec, PodStage, Sabotage, Setup, Stage, World};

const STEPS: usize = 25;
const CONFIGS: [&str; 3] = ["a", "b", "c"];

/// Both models have these profiles. The first four layouts are uniform, as the strategy `single` needs.
const LAYOUTS: [&str; 9] = [
    "",
    "1g.10gb: 7",
    "2g.20gb: 3",
    "3g.40gb: 2",
    "1g.10gb: 2, 2g.20gb: 1, 3g.40gb: 1",
    "1g.10gb: 3, 4g.40gb: 1",
    "1c.3g.40gb: 3, 3g.40gb: 1",
    "1g.10gb: 1",
    "7g.80gb: 1",
];
const RESOURCES: [&str; 6] =
    ["gpu", "mig-1g.10gb", "mig-1g.10gb", "mig-2g.20gb", "mig-3g.40gb", "mig-1c.3g.40gb"];

const ROLES: [&str; 8] = [
    "",
    "mig: {1g.10gb: 7}",
    "mig: {1g.10gb: 2, 2g.20gb: 1, 3g.40gb: 1}",
    "mig: {1g.10gb: 3, 4g.40gb: 1}, share: {timeSlicing: 2}",
    "share: {timeSlicing: 3}, resource: nvidia.com/small",
    "resource: nvidia.com/small",
    "hidden: true",
    "passthrough: true",
];
const LAYOUT_RESOURCES: [&str; 3] = ["small", "GH100_H100_SXM5_80GB", "GA100_A100_SXM4_80GB"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Happening {
    Recast,
    Select,
    Pods,
    BadLabel,
    Edit,
    BadEdit,
    DeletePod,
    FailedCall,
    Kill,
    Upgrade,
    KubeletRestart,
    Outage,
    Reboot,
    Drift,
    Share,
}

/// Plays one history on a paused clock. Returns the Events that the agent published, or an error that names the seed.
pub fn play(seed: u64, sabotage: Option<Sabotage>) -> Result<Vec<Condition>> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build()?;
    let outcome = runtime.block_on(async {
        let history = History::new(seed, sabotage)?;
        let world = history.world.clone();
        history.run().await.map(|()| world.events())
    });
    outcome.with_context(|| format!("seed {seed}; replay it with: cargo xtask history {seed}"))
}

struct History {
    world: World,
    random: Rng,
    setup: Setup,
    /// Each history has only some kinds, so that one misfortune does not always excuse what another does.
    kinds: Vec<Happening>,
    pods: usize,
}

fn pick<T: Copy>(random: &mut Rng, choices: &[T]) -> T {
    choices[random.usize(..choices.len())]
}

impl History {
    fn new(seed: u64, sabotage: Option<Sabotage>) -> Result<Self> {
        use Happening::*;
        let mut random = Rng::with_seed(seed);
        let mut kinds = vec![Select, Select, Pods, Pods];
        let optional = [
            BadLabel,
            Edit,
            BadEdit,
            DeletePod,
            FailedCall,
            Kill,
            Upgrade,
            KubeletRestart,
            Outage,
            Reboot,
            Drift,
            Share,
        ];
        kinds.extend(optional.into_iter().filter(|_| random.u8(..5) < 2));

        let gpus =
            pick(&mut random, &["h100-sxm-80gb:2", "a100-sxm4-80gb:2", "a100-sxm4-80gb,h100-sxm-80gb"]);
        let mut setup =
            Setup { seed, sabotage, slowest_call_ms: pick(&mut random, &[1, 20, 150]), ..Setup::new(gpus) };
        setup.calls_can_hang = kinds.contains(&FailedCall);
        setup.as_manager = random.u8(..10) == 0;
        if random.u8(..5) == 0 && !setup.as_manager {
            kinds = kinds
                .into_iter()
                .map(|kind| if [Select, Edit].contains(&kind) { Recast } else { kind })
                .collect();
        }
        setup.settings.strategy =
            pick(&mut random, &[MigStrategy::Mixed, MigStrategy::Mixed, MigStrategy::Single]);
        (setup.settings.evict, setup.settings.reboot) = (random.u8(..4) == 0, true);
        setup.settings.host_clients =
            Some(HostClients::Units(vec!["dcgm.service".to_owned(), "off.service".to_owned()]));

        let world = World::new(setup.clone())?;
        let (in_vm, old_driver) = (random.u8(..6) == 0, random.u8(..4) == 0);
        world.machine(|machine| {
            for gpu in &mut machine.gpus {
                gpu.resettable = !in_vm;
                gpu.fresh_mig_uuids = seed.is_multiple_of(2).then_some(0);
                gpu.has_persistence_daemon = seed.is_multiple_of(3);
            }
            if old_driver {
                "535.104.05".clone_into(&mut machine.driver_version);
            }
        });
        world.add_unit("dcgm.service", true);
        world.add_unit("off.service", false);
        world.add_daemon("dcgm-exporter", "nvidia-dcgm-exporter");
        Ok(Self { world, random, setup, kinds, pods: 0 })
    }

    async fn run(mut self) -> Result<()> {
        self.edit();
        self.world.start_agent();
        for _ in 0..STEPS {
            let happening = pick(&mut self.random, &self.kinds);
            tracing::info!("world: {happening:?}");
            self.happen(happening).await?;
            let longest = pick(&mut self.random, &[20, 300, 300, 3000, 12_000]);
            sleep(Duration::from_millis(self.random.u64(..longest))).await;
            self.world.start_agent();
            self.world.verdict()?;
        }
        self.converge().await
    }

    async fn converge(mut self) -> Result<()> {
        tracing::info!("world: calm");
        self.world.kill_agent_after(None);
        self.world.machine(|machine| machine.faults.clear());
        self.world.set_plugin_configs(&[("default", "")]);
        self.edit();
        if self.kinds.contains(&Happening::Recast) {
            self.recast().await?;
        }
        let world = &self.world;
        world.select(pick(&mut self.random, &CONFIGS)).await?;
        world.start_agent();
        for (name, _) in world.pods().iter().filter(|(name, _)| name.starts_with("pod-")) {
            world.delete_pod(name).await?;
        }
        // What the Node says at this moment may be about the time before.
        sleep(Duration::from_secs(45)).await;
        world.until("the GPUs to be as declared", World::is_as_declared).await?;
        let node = world.reports(Reason::Configured).await?;
        ensure!(node.labels.values().all(|value| value != DEPLOY_PAUSED), "a deploy label is left paused");
        ensure!(world.active_units() == ["dcgm.service"], "the active units are {:?}", world.active_units());
        world.rests().await?;
        let is_persistent = world.machine(|machine| machine.gpus.iter().all(|gpu| gpu.persistent));
        ensure!(is_persistent, "persistence mode was left off");
        Ok(())
    }

    fn edit(&mut self) {
        let is_single = self.setup.settings.strategy == MigStrategy::Single;
        let entry = |devices: &str, layout: &str| {
            format!("{{devices: {devices}, mig-enabled: {}, mig-devices: {{{layout}}}}}", !layout.is_empty())
        };
        let mut text =
            format!("version: v1\nmig-configs:\n  {IMPOSSIBLE}: [{}]\n", entry("all", "1g.10gb: 8"));
        for name in CONFIGS {
            let first = pick(&mut self.random, &LAYOUTS[..if is_single { 4 } else { LAYOUTS.len() }]);
            let second = if is_single { first } else { pick(&mut self.random, &LAYOUTS) };
            text += &format!("  {name}: [{}, {}]\n", entry("[0]", first), entry("[1]", second));
        }
        tracing::info!("world: the configs are {text}");
        self.world.set_configs(Some(&text));
    }

    async fn recast(&mut self) -> Result<()> {
        let entries = [0, 1]
            .map(|index| format!("{{select: {{index: [{index}]}}, {}}}", pick(&mut self.random, &ROLES)));
        tracing::info!("world: the layout is {entries:?}");
        self.world.set_layout("roles", Some(&entries.join(", ")), false);
        self.world.label(LAYOUT_LABEL, Some("roles")).await
    }

    async fn happen(&mut self, happening: Happening) -> Result<()> {
        let (world, random) = (&self.world.clone(), &mut self.random);
        match happening {
            Happening::Select => world.select(pick(random, &CONFIGS)).await?,
            Happening::BadLabel => {
                // An old driver must be asked before it can refuse, which the checker would take for a change.
                let is_old = world.machine(|machine| machine.driver_version.starts_with("535"));
                world
                    .label(
                        MIG_CONFIG_LABEL,
                        pick(random, &[None, Some("missing"), Some(IMPOSSIBLE).filter(|_| !is_old)]),
                    )
                    .await?;
            }
            Happening::Recast => self.recast().await?,
            Happening::Edit => self.edit(),
            Happening::BadEdit => {
                world.set_configs(pick(random, &[None, Some("version: v1\nmig-configs: [")]))
            }
            Happening::Pods if self.setup.as_manager => {}
            Happening::Pods => (0..random.u8(1..8)).for_each(|_| self.add_pod()),
            Happening::DeletePod => {
                let running = world
                    .pods()
                    .into_iter()
                    .filter(|(name, stage)| name.starts_with("pod-") && *stage == PodStage::Running);
                match random.choice(running.collect::<Vec<_>>()) {
                    Some((name, _)) if random.bool() => world.force_delete_pod(&name),
                    Some((name, _)) => world.delete_pod(&name).await?,
                    None => {}
                }
            }
            Happening::FailedCall => world.machine(|machine| machine.faults.push(fault(random))),
            Happening::Kill => world.kill_agent_after(Some(random.u32(..120))),
            Happening::Upgrade => world.terminate_agent().await?,
            Happening::KubeletRestart => world.restart_kubelet(),
            Happening::Outage => {
                world.set_api(false);
                if random.bool() {
                    world.kill_agent();
                    world.start_agent();
                }
                sleep(Duration::from_millis(random.u64(..20_000))).await;
                world.set_api(true);
            }
            Happening::Share => {
                let entry = |name| format!("{{name: {name}, replicas: {}}}", random.u8(1..4));
                let resources = ["gpu", "mig-1g.10gb"].map(entry).join(", ");
                let text = format!("sharing: {{timeSlicing: {{resources: [{resources}]}}}}");
                world.set_plugin_configs(&[("default", pick(random, &[text.as_str(), &text, "sharing: ["]))]);
            }
            Happening::Reboot => world.reboot(),
            Happening::Drift => world.drift(|machine| drift(machine, random)),
        }
        Ok(())
    }

    fn add_pod(&mut self) {
        let random = &mut self.random;
        let resource = if self.kinds.contains(&Happening::Recast) {
            pick(random, &[&RESOURCES[..5], &LAYOUT_RESOURCES].concat())
        } else if self.setup.settings.strategy == MigStrategy::Single {
            "gpu"
        } else {
            pick(random, &RESOURCES)
        };
        let spec = PodSpec {
            resource: Some(format!("nvidia.com/{resource}")),
            lifetime: (random.u8(..8) > 0).then(|| Duration::from_millis(random.u64(..4000))),
            has_process: random.bool(),
            in_init_container: random.u8(..8) == 0,
            ..PodSpec::default()
        };
        self.pods += 1;
        self.world.add_pod(&format!("pod-{}", self.pods), spec);
    }
}

fn fault(random: &mut Rng) -> Fault {
    use Operation::*;
    let failures =
        [Code::UNKNOWN, Code::IN_USE, Code::NO_PERMISSION, Code::INSUFFICIENT_RESOURCES].map(Effect::Fail);
    let effect = pick(
        random,
        &[
            pick(&mut random.clone(), &failures),
            Effect::Fail(Code::UNKNOWN),
            Effect::Delay(Duration::from_secs(2)),
            Effect::Hang,
        ],
    );
    let operation =
        pick(random, &[Read, SetMode, CreateInstance, CreateCompute, DestroyCompute, DestroyInstance, Reset]);
    let (gpu, after, times) =
        (random.bool().then(|| GpuIndex(random.u32(..2))), random.u32(..4), Some(random.u32(1..4)));
    Fault { gpu, after, times, ..Fault::on(operation, effect) }
}

/// Someone reloads an idle driver, or destroys an idle instance with `nvidia-smi`.
fn drift(machine: &mut Machine, random: &mut Rng) {
    if random.bool() && machine.gpus.iter().all(|gpu| gpu.processes.is_empty()) {
        return machine.reload_driver();
    }
    let Some(gpu) = machine.gpus.get_mut(random.usize(..2)) else { return };
    if let Some(instance) = random.choice(gpu.instances.clone()) {
        let emptied = instance.compute.iter().try_for_each(|part| gpu.destroy_compute(instance.id, part.id));
        let _ = emptied.and_then(|()| gpu.destroy_instance(instance.id));
    }
}
