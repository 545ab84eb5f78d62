//! Whether a node may take an edit to its layout or configs now, or has to wait for a rollout slot.

use gpuwright_api::{MigState, ROLLOUT_LABEL, ROLLOUT_WAIT_LABEL, Reason, RolloutSlot, RolloutWait};
use gpuwright_model::Gpu;

use crate::gpu::Machine;
use crate::{Finding, LabelChanges, NodeView, Observed};

/// Where a node stands with an edit to what it follows.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Edit {
    #[default]
    None,
    /// The node is taking the edit, which is not yet its last good version.
    Taking,
    HeldBack(RolloutWait),
}

impl Edit {
    /// `is_busy` is whether a GPU that the edit changes has a holder.
    pub fn new(is_edited: bool, is_busy: bool, has_rollouts: bool, slot: Option<RolloutSlot>) -> Self {
        match (is_edited, slot) {
            (false, _) => Self::None,
            (true, None | Some(RolloutSlot::Waiting)) if has_rollouts => {
                Self::HeldBack(if is_busy { RolloutWait::Busy } else { RolloutWait::Idle })
            }
            (true, _) => Self::Taking,
        }
    }

    pub fn is_held_back(self) -> bool {
        matches!(self, Self::HeldBack(_))
    }

    /// `subject` names what was edited, and opens the sentence.
    pub fn finding(self, subject: &str) -> Option<Finding> {
        let text = format!("{subject} was edited, and this node waits for a rollout slot");
        self.is_held_back().then(|| Finding::new(Reason::WaitingForTurn, text))
    }
}

pub(crate) fn has_holder(machine: &Machine, gpu: &Gpu) -> bool {
    gpu.device_ids().any(|id| machine.holds.is_held(&id))
}

#[derive(Clone, Debug, Default)]
pub(crate) struct RolloutState {
    /// What was wrong with the node while it waited for its slot.
    earlier_failures: Vec<Finding>,
    /// The revision of the layout for which the Node has been seen waiting as unconfirmed.
    pub unconfirmed_revision: Option<String>,
}

impl RolloutState {
    /// The rollout labels that the Node should have and does not.
    ///
    /// Only changes are written, so as not to undo what the operator has written since the Node was read.
    pub fn label_changes(
        &mut self,
        observed: &Observed,
        node: &NodeView,
        edit: Edit,
        findings: &[Finding],
    ) -> LabelChanges {
        if edit.is_held_back() {
            let failures = findings.iter().filter(|finding| finding.reason.state() == MigState::Failed);
            self.earlier_failures = failures.cloned().collect();
        }
        let slot = next_slot(node.rollout_slot(), edit, self.state_of_edit(observed, findings));
        if slot.is_none() {
            self.earlier_failures.clear();
        }
        let wait = if let Edit::HeldBack(wait) = edit { Some(wait) } else { None };
        let labels = [
            (ROLLOUT_LABEL, slot.map(RolloutSlot::as_str)),
            (ROLLOUT_WAIT_LABEL, wait.map(RolloutWait::as_str)),
        ];
        let changed = labels.into_iter().filter(|(key, value)| node.label(key) != *value);
        changed.map(|(key, value)| (key.to_owned(), value.map(str::to_owned))).collect()
    }

    /// The node's state without the findings that the edit did not cause, and that must not hold up the other nodes.
    fn state_of_edit(&self, observed: &Observed, findings: &[Finding]) -> MigState {
        // A GPU that has a job may have failed because of it.
        let of_gpus = if observed.gpus.jobs.is_empty() { observed.gpus.findings() } else { Vec::new() };
        let is_unrelated = |finding: &Finding| {
            let is_gpu_failure = finding.reason.state() == MigState::Failed && of_gpus.contains(finding);
            matches!(finding.reason, Reason::StateNotSaved | Reason::Cordoned | Reason::InvalidCordon)
                || is_gpu_failure
                || self.earlier_failures.contains(finding)
        };
        let reasons = findings.iter().filter(|finding| !is_unrelated(finding)).map(|finding| finding.reason);
        reasons.max().unwrap_or(Reason::Configured).state()
    }
}

fn next_slot(current: Option<RolloutSlot>, edit: Edit, state: MigState) -> Option<RolloutSlot> {
    match (current, state, edit) {
        (_, _, Edit::HeldBack(_)) => Some(RolloutSlot::Waiting),
        (None | Some(RolloutSlot::Waiting), ..) | (_, MigState::Success, Edit::None) => None,
        (_, MigState::Failed, _) => Some(RolloutSlot::Failed),
        _ => Some(RolloutSlot::Changing),
    }
}
