//! What the GPUs should be, and the steps that lead there.

use std::collections::{BTreeMap, BTreeSet};

use gpuwright_model::{GpuIndex, GpuUuid, MigStrategy, Verdict};
use gpuwright_planner::mig_without_strategy;

use crate::decide::report;
use crate::desired::layout::{self, ResolvedLayout};
use crate::desired::mig_config::{self, ResolvedMig};
use crate::desired::plugin_config::{PluginConfigInputs, ResolvedPluginConfig};
use crate::gpu::dra::{self, DraAssignment};
use crate::gpu::dynamic_mig::DynamicGpus;
use crate::gpu::health::Health;
use crate::gpu::jobs::JobGates;
use crate::gpu::mig::{self, MigPlan};
use crate::gpu::repair::Repairs;
use crate::gpu::vfio::{self, VfioPlan};
use crate::gpu::{Context, Output, containers};
use crate::{NodeState, Program};

pub(super) struct Planned {
    pub layout: ResolvedLayout,
    pub mig_config: ResolvedMig,
    /// The GPUs that DRA is to have.
    pub dra_assignments: BTreeMap<GpuUuid, DraAssignment>,
    pub mig: MigPlan,
    pub dynamic: DynamicGpus,
    /// The GPUs that would have MIG on under the MIG strategy `none`.
    pub without_strategy: Vec<GpuIndex>,
    /// Whether a MIG change was put off because its devices could not be offered.
    pub could_not_offer: bool,
    pub config: ResolvedPluginConfig,
    pub vfio: VfioPlan,
    pub repairs: Repairs,
}

pub(super) fn plan(
    context: &Context,
    health: &Health,
    repairs: Repairs,
    next: &mut NodeState,
    output: &mut Output,
) -> Planned {
    let Context { observed, desired, machine, .. } = context;
    let mut layout = layout::resolve(desired, machine, next);
    let dra_assignments = DraAssignment::all_in(&layout.intent);
    dra::adopt_claims(context, &dra_assignments, output);
    observed.records.dra.apply_to_intent(&mut layout.intent, &machine.inventory, &machine.holds);
    let mut dynamic = next.dynamic.review(context, health, &repairs.resetting(), &mut layout.intent, output);
    let mut mig_config = mig_config::resolve(observed, desired, machine, &layout, next);
    output.findings.append(&mut layout.findings);
    output.findings.append(&mut mig_config.findings);
    output.notes.append(&mut mig_config.notes);
    report::add_node_findings(context, output);

    let mut mig = mig::plan(context, &mig_config, dynamic.routine(), &mut next.last_good, output);
    next.reboot.review(context, &next.failed_jobs.awaiting_reboot(), &mig.intent, &repairs.reboot, output);

    // A change is checked against the plugin config that would serve its devices, before it is allowed.
    let config_inputs = PluginConfigInputs {
        observed,
        desired,
        inventory: &machine.inventory,
        layout: layout.intent.plugin_settings(),
        last_good: next.last_good.plugin.as_ref(),
    };
    let mut config = config_inputs.resolve(&mig.plan);
    let without_strategy = gpus_without_strategy(context, &mig, config.settings.scheme().strategy);
    let could_not_offer = gpus_that_could_not_be_offered(context, &mig, &config, &without_strategy, output);
    let gates = JobGates {
        cordoned: health.cordoned(),
        resetting: &repairs.resetting(),
        rebooting: &next.reboot.gpus(),
        could_not_offer: &could_not_offer,
    };
    let unchecked_plan = mig.plan.clone();
    next.failed_jobs.postpone_jobs(context, &gates, &mut mig, output);
    if mig.plan != unchecked_plan {
        config = config_inputs.resolve(&mig.plan);
    }

    next.dynamic.follow_plan(&mut dynamic, &layout.intent, &mig);
    let vfio = vfio::plan(context, &layout, health.cordoned(), output);
    let could_not_offer = !could_not_offer.is_empty();
    Planned {
        layout,
        mig_config,
        dra_assignments,
        mig,
        dynamic,
        without_strategy,
        could_not_offer,
        config,
        vfio,
        repairs,
    }
}

/// Only the agent refuses MIG under the strategy `none`. The device plugin link offers such a GPU whole, as NVIDIA's does.
fn gpus_without_strategy(context: &Context, mig: &MigPlan, strategy: MigStrategy) -> Vec<GpuIndex> {
    let observed = context.observed;
    if observed.program == Program::Agent && context.desired.serves_containers(observed) {
        mig_without_strategy(&context.machine.inventory, &mig.plan, strategy)
    } else {
        Vec::new()
    }
}

fn gpus_that_could_not_be_offered(
    context: &Context,
    mig: &MigPlan,
    config: &ResolvedPluginConfig,
    without_strategy: &[GpuIndex],
    output: &mut Output,
) -> BTreeSet<GpuUuid> {
    let is_waiting_to_start =
        |uuid: &GpuUuid| !mig.on_demand.contains(uuid) && !context.observed.gpus.jobs.contains_key(uuid);
    let changing: Vec<_> = mig
        .plan
        .gpus
        .iter()
        .filter(|gpu| gpu.verdict.change().is_some() && is_waiting_to_start(&gpu.uuid))
        .collect();
    let has_dra =
        config.settings.exposures.iter().flatten().any(|(_, exposure)| exposure.exposed_via.is_dra());
    let needs_cdi = containers::is_needed(context) && (config.settings.uses_cdi() || has_dra);
    let is_change_due = changing.iter().any(|gpu| matches!(gpu.verdict, Verdict::Ready(_)));
    let lacks_cdi =
        needs_cdi && !changing.is_empty() && !containers::can_write_cdi_specs(context, is_change_due, output);
    let refused = changing.into_iter().filter(|gpu| lacks_cdi || without_strategy.contains(&gpu.index));
    refused.map(|gpu| gpu.uuid.clone()).collect()
}
