//! Which nodes get a rollout slot. Pure.

use std::collections::{BTreeMap, BTreeSet};

use gpuwright_api::{
    LAYOUT_REVISION_LABEL, ROLLOUT_LABEL, ROLLOUT_SINCE_ANNOTATION, ROLLOUT_WAIT_LABEL, Reason, RolloutSlot,
    RolloutWait, SIMULATED_LABEL, UNMATCHED_LABEL,
};
use gpuwright_kube::crd::{GpuLayout, MaxUnavailable};
use gpuwright_model::Budget;
use k8s_openapi::jiff::{SignedDuration, Timestamp};

use crate::cluster::{NodePatch, NodeView};
use crate::disruption::is_disrupted;

/// A slot ends when its node has waited for pods, or has been absent, for this long. A reboot takes less.
const SLOT_TIMEOUT: SignedDuration = SignedDuration::from_mins(15);

type NamedNode<'a> = (&'a str, &'a NodeView);

/// The nodes that share a budget, with their names: those of one layout, or all that follow NVIDIA's config files.
#[derive(Default)]
pub(super) struct Group<'a>(pub Vec<NamedNode<'a>>);

pub(super) fn slot(node: &NodeView) -> Option<RolloutSlot> {
    RolloutSlot::of(node.label(ROLLOUT_LABEL))
}

fn wait(node: &NodeView) -> Option<RolloutWait> {
    RolloutWait::of(node.label(ROLLOUT_WAIT_LABEL))
}

fn reason(node: &NodeView) -> Option<Reason> {
    node.unconfigured.as_ref()?.reason
}

fn waits_for_pods(node: &NodeView) -> bool {
    !node.is_down && matches!(reason(node), Some(Reason::WaitingForHolder | Reason::WaitingToReboot))
}

/// Whether a node's slot no longer counts. The node keeps its label, and finishes its change when it can.
fn has_timed_out(node: &NodeView, now: Timestamp) -> bool {
    let granted_at = node.annotation(ROLLOUT_SINCE_ANNOTATION).and_then(|text| text.parse().ok());
    let granted_at = granted_at.and_then(|seconds| Timestamp::from_second(seconds).ok());
    // A running agent leaves these reasons within moments.
    let has_no_agent =
        matches!(reason(node), Some(Reason::WaitingForTurn | Reason::Changing | Reason::NoAgent));
    let since = if node.is_down {
        node.down_since
    } else if waits_for_pods(node) || has_no_agent {
        node.unconfigured.as_ref().and_then(|unconfigured| unconfigured.since)
    } else {
        return false;
    };
    since.max(granted_at).is_some_and(|since| now.duration_since(since) >= SLOT_TIMEOUT)
}

pub(crate) fn holds_slot(node: &NodeView, now: Timestamp) -> bool {
    slot(node) == Some(RolloutSlot::Changing) && !has_timed_out(node, now)
}

fn unmatched_entries(node: &NodeView) -> BTreeSet<&str> {
    node.label(UNMATCHED_LABEL).into_iter().flat_map(|positions| positions.split('.')).collect()
}

pub(super) fn budget(layout: &GpuLayout) -> Budget {
    layout.spec.max_unavailable.as_ref().and_then(MaxUnavailable::budget).unwrap_or_default()
}

/// The groups by the name of their layout.
pub(super) fn groups<'a>(nodes: impl Iterator<Item = NamedNode<'a>>) -> BTreeMap<Option<&'a str>, Group<'a>> {
    let mut groups = BTreeMap::<_, Group>::new();
    for (name, node) in nodes {
        let layout = gpuwright_api::layout_of(&node.labels);
        if layout.is_some() || node.is_gpu_node() || node.is_true(SIMULATED_LABEL) || slot(node).is_some() {
            groups.entry(layout).or_default().0.push((name, node));
        }
    }
    groups
}

impl<'a> Group<'a> {
    fn with_slot(&self, state: RolloutSlot) -> impl Iterator<Item = NamedNode<'a>> {
        self.0.iter().copied().filter(move |(_, node)| slot(node) == Some(state))
    }

    pub fn has_waiting_node(&self) -> bool {
        self.with_slot(RolloutSlot::Waiting).next().is_some()
    }

    /// A node that has failed because of the edit stops the rollout.
    pub fn is_stopped(&self, now: Timestamp) -> bool {
        self.with_slot(RolloutSlot::Failed).any(|(_, node)| !has_timed_out(node, now))
    }

    /// The waiting nodes on which an entry has stopped matching, where that entry matches on no other node either.
    pub fn unconfirmed(&self) -> Vec<NamedNode<'a>> {
        let mut asking: Vec<_> = self.with_slot(RolloutSlot::Waiting).collect();
        asking.retain(|(_, node)| wait(node) == Some(RolloutWait::Unconfirmed));
        if asking.is_empty() {
            return asking;
        }
        let mut unmatched_everywhere = BTreeMap::<_, BTreeSet<_>>::new();
        for (_, node) in &self.0 {
            let own = unmatched_entries(node);
            let common =
                unmatched_everywhere.entry(node.label(LAYOUT_REVISION_LABEL)).or_insert_with(|| own.clone());
            common.retain(|position| own.contains(position));
        }
        asking.retain(|(_, node)| !unmatched_everywhere[&node.label(LAYOUT_REVISION_LABEL)].is_empty());
        asking
    }

    /// The waiting nodes that get a slot now. `have_all_asked` is whether every agent has had time to see the edit.
    ///
    /// Idle nodes go first. They finish in moments, so they also pass the nodes whose slot only waits for pods.
    /// A node that does not say that it is idle counts as busy, or any number of them could begin to drain.
    pub fn next(&self, budget: Budget, have_all_asked: bool, now: Timestamp) -> Vec<NamedNode<'a>> {
        if self.is_stopped(now) {
            return Vec::new();
        }
        let limit = budget.at_most(self.0.len());
        // A node that is disrupted already adds nothing to the count.
        let admit = |candidates: Vec<NamedNode<'a>>, counts: fn(&NodeView) -> bool| {
            let is_counted =
                |node: &NodeView| is_disrupted(node, now) && (!holds_slot(node, now) || counts(node));
            let free = limit.saturating_sub(self.0.iter().filter(|(_, node)| is_counted(node)).count());
            let own = self.0.iter().filter(|(_, node)| holds_slot(node, now) && counts(node)).count();
            let (disrupted, serving): (Vec<_>, Vec<_>) =
                candidates.into_iter().partition(|(_, node)| is_counted(node));
            disrupted
                .into_iter()
                .chain(serving.into_iter().take(free))
                .take(limit.saturating_sub(own))
                .collect()
        };
        let waiting = || {
            self.with_slot(RolloutSlot::Waiting)
                .filter(|(_, node)| !node.is_down && !node.is_marked_without_agent())
        };

        let idle: Vec<_> = waiting().filter(|(_, node)| wait(node) == Some(RolloutWait::Idle)).collect();
        if !idle.is_empty() || !have_all_asked {
            return admit(idle, |node| !waits_for_pods(node));
        }
        let unconfirmed: BTreeSet<_> = self.unconfirmed().into_iter().map(|(name, _)| name).collect();
        let busy = waiting().filter(|(name, _)| !unconfirmed.contains(name));
        admit(busy.collect(), |_| true)
    }
}

/// The patch that gives a waiting node its slot.
pub(super) fn grant(node: &NodeView, now: Timestamp) -> json_patch::Patch {
    let mut patch = NodePatch::new(node);
    patch.require_label_unchanged(ROLLOUT_WAIT_LABEL);
    patch.require_label_unchanged(LAYOUT_REVISION_LABEL);
    patch
        .change_labels(&[(ROLLOUT_LABEL.to_owned(), Some(RolloutSlot::Changing.as_str().to_owned()))].into());
    patch.change_annotations(
        &[(ROLLOUT_SINCE_ANNOTATION.to_owned(), Some(now.as_second().to_string()))].into(),
    );
    patch.build()
}
