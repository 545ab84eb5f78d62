//! The actions that can begin now.

use gpuwright_api::Reason;

use super::offer::Offered;
use super::plan::Planned;
use crate::desired::ChangeLimit;
use crate::eviction::EvictionInputs;
use crate::gpu::health::Health;
use crate::gpu::{Context, Output, jobs, validation};
use crate::{Action, NodeState, Program};

pub(super) fn start_changes(
    context: &Context,
    health: &Health,
    planned: &Planned,
    offered: &Offered,
    next: &mut NodeState,
    output: &mut Output,
) {
    let Context { observed, desired, now, .. } = context;
    let is_rebinding = !planned.vfio.rebinds.is_empty();
    let resetting = planned.repairs.resetting();
    next.driver.restore_persistence(context, &planned.mig.plan, is_rebinding, &resetting, output);
    next.tuning.tune(context, &planned.layout, &planned.mig.plan, &(&resetting | health.cordoned()), output);
    planned.repairs.start_resets(context, &offered.mps.withheld.keys().copied().collect(), output);
    if !observed.host.clients.is_running && !next.reboot.is_draining() {
        jobs::start_jobs(context, &planned.mig, &next.reboot.gpus(), output);
    }
    next.failed_rebinds.start_rebinds(context, &planned.vfio.rebinds, output);
    next.reboot.advance(context, &planned.vfio, output);
    next.clients.restart_clients(observed, desired, *now, output);
    validation::validate(observed, next.last_good.components.as_ref(), Some(&offered.offer), output);
    if observed.program == Program::MigManager {
        return;
    }
    next.empty_resources.unregister_unused(context, &offered.offer, output);
    let is_target_usable = planned.mig_config.limit == ChangeLimit::Unlimited
        && planned.config.finding.as_ref().is_none_or(|finding| finding.reason == Reason::WaitingForTurn)
        && desired.workload_label_error.is_none();
    let may_dra_offer_too_much = offered.dra.has_outdated_slices && !observed.records.dra.gpus.is_empty();
    let is_drained = observed.kubelet.exposed_devices.is_empty() && !may_dra_offer_too_much;
    let inputs = EvictionInputs {
        for_repair: &planned.repairs.evictable,
        evict_after: planned.layout.evict_after(),
        is_target_usable,
        is_drained,
    };
    next.evictions.evict(context, &inputs, output);
}

pub(super) fn starts_hardware_change(output: &Output) -> bool {
    output.actions.iter().any(|action| {
        matches!(action, Action::StartMigJob { .. } | Action::StartRebinds(_) | Action::ResetGpu(_))
    })
}
