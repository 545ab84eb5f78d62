//! What the node says about itself: its findings, labels, conditions and GpuNode.

use gpuwright_api::{Reason, UNMATCHED_LABEL};

use super::offer::Offered;
use super::plan::Planned;
use super::start_changes::starts_hardware_change;
use crate::decide::report;
use crate::desired::layout::Following;
use crate::gpu::health::Health;
use crate::gpu::{Context, Output, dynamic_mig};
use crate::status::StateLabel;
use crate::status::gpu_node::StatusInputs;
use crate::{Finding, NodeState, Program, Status, Wait};

pub(super) fn describe(
    context: &Context,
    health: &Health,
    planned: &Planned,
    offered: &Offered,
    next: &mut NodeState,
    output: &mut Output,
) -> Status {
    let Context { observed, desired, machine, .. } = context;
    let Planned { layout, config, .. } = planned;
    let has_plugin = observed.program != Program::MigManager;
    let routine_withdrawals = planned.dynamic.withheld_for_demand(&offered.offer);
    output.findings.extend(output.waits.iter().map(Wait::finding));
    for gpu in machine.inventory.gpus.iter().filter(|gpu| desired.overrides.retiring.contains(&gpu.uuid)) {
        if output.waits.iter().all(|wait| wait.gpu != gpu.index) {
            output.findings.push(Finding::on(gpu.index, Reason::Changing, "its pool has changed"));
        }
    }
    report::explain_blocked_changes(desired, output);
    if has_plugin {
        if desired.components.is_for_containers() {
            output.findings.extend(config.finding.clone());
        }
        report::add_plugin_findings(context, &offered.offer, &routine_withdrawals, output);
    }
    output.notes.extend(config.notes_for_status());
    output.notes.extend(layout.notes.iter().cloned());
    if layout.refused_plan.is_some() && layout.following == Following::LastGood {
        output.notes.push("The node stays as it was".to_owned());
    }
    if layout.following == Following::Nothing && layout.refused_plan.is_none() {
        output.notes.push("No free device is offered until the layout can be used".to_owned());
    }
    if let Some(node) = &desired.node {
        report::add_layout_notes(node, layout, &config.without_layout, output);
        if output.findings.is_empty() {
            output.findings.extend(layout.unbound_gpu(machine));
        }
    }

    let mut status = report::status(observed, desired, output);
    status.routine_withdrawals = routine_withdrawals;
    status.is_mig_postponed = planned.could_not_offer;
    if layout.layout.is_some() {
        status.config = None;
        status.state_label = StateLabel::Remove;
    }
    if let Some(node) = desired.steady_node() {
        let edit = layout.edit.max(planned.mig_config.edit).max(config.edit);
        status.labels.extend(next.rollout.label_changes(observed, node, edit, &status.findings));
        status.labels.insert(UNMATCHED_LABEL.to_owned(), layout.unmatched_label());
        status.labels.extend([planned.repairs.label()]);
    }
    status.labels.extend(offered.dra.labels.clone());
    if has_plugin {
        status.health = Some(health.status(&machine.inventory, &machine.holds, planned.repairs.remarks()));
        status.repair = desired.node.as_ref().and_then(|node| planned.repairs.condition(node));
        // A GPU that has a job stands in the inventory as it was before.
        if observed.gpus.are_steady() && !starts_hardware_change(output) {
            let has_mps = next.last_good.mps.as_ref().is_some_and(|daemons| !daemons.is_empty());
            status.add_gpu_labels(context, &config.settings, &layout.intent, has_mps);
            status.labels.extend(dynamic_mig::labels(context, &layout.intent));
        }
    }
    let inputs = StatusInputs {
        context,
        offer: &offered.offer,
        waits: &output.waits,
        health,
        config,
        repairs: &planned.repairs,
        dynamic: &planned.dynamic,
        tuning: &layout.intent.tuning,
    };
    status.gpu_node = status.gpu_node.map(|outline| inputs.add_gpus(outline));
    status
}
