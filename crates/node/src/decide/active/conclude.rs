//! Puts the decision together, and says what may be published.

use std::collections::BTreeMap;

use gpuwright_api::MigState;
use gpuwright_model::ResourceName;

use super::offer::Offered;
use super::plan::Planned;
use super::start_changes::starts_hardware_change;
use crate::decide::report;
use crate::gpu::{Context, Output};
use crate::status::usage;
use crate::{
    Action, Decision, DeviceLists, Mode, NodeState, PluginMode, Publish, RecordChange, Status, Target,
};

pub(super) fn conclude(
    context: &Context,
    planned: Planned,
    offered: Offered,
    mut status: Status,
    next: &mut NodeState,
    output: &mut Output,
) -> Decision {
    let Context { observed, desired, machine, .. } = context;
    let sources = desired.target_sources();
    let is_new_target = sources.is_some() && sources != next.target_sources;
    if is_new_target {
        next.target_sources = sources;
    }
    // `success` rests on a scan that began after the target was set.
    let asks_for_scan = is_new_target || output.actions.iter().any(|it| matches!(it, Action::SetCordoned(_)));
    let is_success = status.state() == MigState::Success;
    let publish = match desired.node {
        None => Publish::Nothing,
        Some(_) if is_success && (observed.gpus.awaits_scan || asks_for_scan) => Publish::Counts,
        Some(_) => Publish::Everything,
    };
    let has_succeeded = is_success && publish == Publish::Everything;
    if has_succeeded {
        output.actions_after_publishing.extend(status.config.clone().map(Action::ConfigApplied));
        if observed.records.reboot.is_some() && observed.gpus.are_steady() {
            output.actions_after_publishing.push(Action::ChangeRecords(RecordChange::ForgetReboot));
        }
    }
    if !starts_hardware_change(output) {
        let has_uncounted_devices = offered.dra.has_current_slices || planned.dynamic.has_open_gpu();
        let taints = report::startup_taints_to_remove(context, has_uncounted_devices);
        output.actions_after_publishing.extend(taints.into_iter().map(Action::RemoveTaint));
    }
    let has_rollout_label = desired.node.as_ref().is_some_and(|node| node.rollout_slot().is_some());
    let has_work = has_rollout_label
        || !observed.dra.requests.is_empty()
        || observed.kubelet.is_unsettled
        || planned.dynamic.has_work(&planned.mig.plan)
        || !next.dra.retries.are_done();

    let allows_driver_upgrade = !has_devices_out(context, &planned, &offered, next, output);
    let resources = resources_after(context, &planned);
    if let Some(details) = &mut status.gpu_node
        && desired.serves(observed)
    {
        details.usage = offered.dra.usage;
        usage::add_plugin_devices(&mut details.usage, &offered.offer, &machine.holds, &resources);
        planned.dynamic.add_usage(context, &planned.layout.intent, &offered.offer, &mut details.usage);
    }
    let target = Target {
        resources,
        intent: gpuwright_model::Intent { roles: planned.mig.intent.roles, ..planned.layout.intent },
        plan: planned.mig.plan,
        refused_plan: planned.layout.refused_plan,
        plugin_settings: planned.config.settings,
    };
    let lists = || DeviceLists {
        offer: offered.offer,
        busy: observed.gpus.busy(),
        allocate_config: observed.host.setup.allocate_config(),
        vfio: planned.vfio.devices,
        links: machine.inventory.links.clone(),
        awaits_holders: offered.mps.is_waiting
            || !output.waits.is_empty()
            || !next.reboot.gpus().is_empty()
            || !planned.dynamic.withheld().is_empty()
            || planned.repairs.awaits_holders(),
    };
    Decision {
        mode: Mode::Active,
        is_new_target,
        target,
        holds: machine.holds.clone(),
        plugin: if desired.serves(observed) {
            PluginMode::Serving(Box::new(lists()))
        } else {
            PluginMode::Off
        },
        mps: offered.mps.request,
        dra: offered.dra.mode,
        unready: report::unready(observed, &status),
        status,
        publish,
        allows_driver_upgrade,
        is_settled: has_succeeded && !has_work,
        ..Decision::default()
    }
}

fn resources_after(context: &Context, planned: &Planned) -> BTreeMap<ResourceName, u32> {
    let Context { observed, desired, machine, .. } = context;
    let mut counts = BTreeMap::new();
    if desired.serves_containers(observed) {
        let scheme = planned.config.settings.scheme();
        counts = gpuwright_planner::resources_after(&machine.inventory, &planned.mig.plan, &scheme);
    }
    if desired.serves(observed) {
        for resource in &planned.vfio.resources_after {
            *counts.entry(resource.clone()).or_default() += 1;
        }
    }
    counts
}

/// NVIDIA's driver manager unbinds every GPU, so no VM may have one, and nobody may be about to get one.
fn has_devices_out(
    context: &Context,
    planned: &Planned,
    offered: &Offered,
    next: &NodeState,
    output: &Output,
) -> bool {
    let holds = &context.machine.holds;
    let is_held_by_vm =
        planned.vfio.offered.iter().any(|(resource, device)| holds.is_allocated(resource, &device.id));
    // A rebind has found a process that the kubelet does not know of.
    let is_open_in_vm = next.failed_rebinds.has_open_card();
    let is_stopping_mps = offered.mps.is_waiting && next.last_good.mps.iter().all(BTreeMap::is_empty);
    context.desired.components.is_for_vms()
        || is_held_by_vm
        || is_stopping_mps
        || offered.dra.has_outdated_slices
        || !context.observed.kubelet.exposed_devices.is_empty()
        || is_open_in_vm
        || starts_hardware_change(output)
}
