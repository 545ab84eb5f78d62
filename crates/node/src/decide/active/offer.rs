//! What the node offers while it follows its plan: through the device plugin, MPS and DRA.

use std::collections::BTreeSet;

use gpuwright_model::Offer;

use super::plan::Planned;
use crate::desired::layout::Following;
use crate::gpu::containers::{self, Readiness};
use crate::gpu::dra::{DraDecision, DraInputs};
use crate::gpu::health::Health;
use crate::gpu::mps::{self, MpsDecision};
use crate::gpu::{Context, Output};
use crate::offer::{self, Rules};
use crate::status::labels;
use crate::{NodeState, Program, waits};

pub(super) struct Offered {
    pub offer: Offer,
    pub mps: MpsDecision,
    pub dra: DraDecision,
}

pub(super) fn offer(
    context: &Context,
    health: &Health,
    planned: &mut Planned,
    next: &mut NodeState,
    output: &mut Output,
) -> Offered {
    let Context { observed, desired, machine, .. } = context;
    let awaits_toolkit = next.driver.awaits_toolkit(context, output);
    let readiness = if containers::is_needed(context) {
        containers::prepare(
            context,
            next.driver.toolkit_pod.as_deref(),
            awaits_toolkit,
            &mut planned.config,
            output,
        )
    } else {
        Readiness { withheld: None, has_desired_files: true }
    };
    if let Some(choice) = &planned.config.choice
        && readiness.has_desired_files
    {
        next.last_good.plugin = Some(choice.clone());
    }
    let serves = desired.serves(observed);
    let without_vfio_spec = if serves {
        containers::prepare_for_vms(context, &planned.vfio.devices, output)
    } else {
        BTreeSet::new()
    };

    let settings = &planned.config.settings;
    if observed.program != Program::MigManager {
        output.prerequisites.extend(labels::machine_name_prerequisite(context, settings));
    }
    let rules = Rules {
        context,
        health,
        settings,
        resetting: &planned.repairs.resetting(),
        emptying: &planned.dynamic.withheld(),
        is_draining_for_reboot: next.reboot.is_draining() || planned.repairs.is_draining_node(),
        is_layout_unknown: planned.layout.following == Following::Nothing,
        awaits_toolkit,
        containers_not_ready: readiness.withheld,
        without_strategy: &planned.without_strategy,
        without_vfio_spec: &without_vfio_spec,
    };
    let mut offer = rules.offer(&planned.mig.plan, &planned.vfio);
    planned.dynamic.close(context, |gpu| !serves || rules.gpu_for_containers(gpu).is_some());

    // MPS has the driver open, and has to close it even while the driver manager has paused our components.
    let mut mps = MpsDecision::default();
    if serves || (observed.gpus.is_upgrading_driver() && observed.program != Program::MigManager) {
        mps = mps::decide(context, settings, &offer, next, output);
        offer::withhold_for_mps(&mut offer, &mps.withheld);
    }
    next.is_waiting_for_mps = mps.is_waiting || mps.is_claim_waiting;

    let dra_inputs = DraInputs {
        context,
        desired: &planned.dra_assignments,
        mig: &planned.mig,
        health,
        rules: &rules,
        offer: &offer,
        settings,
        reached: &next.last_good.reached,
    };
    let dra = next.dra.decide(&dra_inputs, output);
    if serves {
        waits::add_offer_waits(machine, &offer, health.cordoned(), &mut output.waits);
    }
    Offered { offer, mps, dra }
}
