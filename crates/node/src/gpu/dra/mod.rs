//! The DRA driver. The kubelet's calls become entries in a checkpoint, and the hardware follows that checkpoint as it
//! follows any other desired state. `docs/reference/mig-on-demand.md` has the life of a claim and of a GPU.

mod checkpoint;
mod claims;
mod ownership;
mod pending_pods;
mod recovery;
mod resource_slices;
mod sharing;
mod usage;

use std::collections::BTreeMap;
use std::time::Instant;

use gpuwright_api::Reason;
use gpuwright_model::{GpuUuid, PluginSettings};

pub use self::checkpoint::{ClaimRefusal, DraAssignment, DraCheckpoint};
pub use self::claims::ClaimAnswers;
pub(crate) use self::recovery::{adopt_claims, await_claims};
pub use self::resource_slices::SliceInputs;
pub(crate) use self::sharing::claim_daemons;
use super::health::Health;
use super::mig::MigPlan;
use super::{Context, Output};
use crate::offer::Rules;
use crate::{Action, DraMode, Finding, LabelChanges, Program, StoreProblem};

#[derive(Clone, Debug, Default)]
pub(crate) struct DraState {
    /// Since when each GPU that is leaving DRA has been in no ResourceSlice.
    withdrawn: BTreeMap<GpuUuid, Instant>,
    /// Since when each of these claims, by UID, has had no pod.
    orphans: BTreeMap<String, Instant>,
    /// When the node's pods and claims were last asked for.
    read_at: Option<Instant>,
    pub retries: pending_pods::Retries,
}

pub(crate) struct DraInputs<'a> {
    pub context: &'a Context<'a>,
    /// The GPUs that DRA is to have.
    pub desired: &'a BTreeMap<GpuUuid, DraAssignment>,
    pub mig: &'a MigPlan,
    pub health: &'a Health<'a>,
    pub rules: &'a Rules<'a>,
    pub offer: &'a gpuwright_model::Offer,
    pub settings: &'a PluginSettings,
    /// Each GPU as it was when it last had its role.
    pub reached: &'a BTreeMap<GpuUuid, crate::Reached>,
}

#[derive(Default)]
pub(crate) struct DraDecision {
    pub mode: DraMode,
    /// The operator keeps a DeviceClass for each of these labels.
    pub labels: LabelChanges,
    /// Whether the scheduler may see ResourceSlices other than the desired ones.
    pub has_outdated_slices: bool,
    /// Whether the desired ResourceSlices have been written.
    pub has_current_slices: bool,
    pub usage: gpuwright_api::usage::Usage,
}

impl DraState {
    pub fn decide(&mut self, inputs: &DraInputs, output: &mut Output) -> DraDecision {
        let observed = inputs.context.observed;
        let saved = &observed.records.dra;
        let is_desired = !inputs.desired.is_empty() && inputs.context.desired.serves(observed);
        // The labels show that there may be ResourceSlices to remove, even when the saved state has been lost.
        let has_labels = resource_slices::labels_on_node(inputs.context).next().is_some();
        if observed.program != Program::Agent || !(is_desired || has_labels || !saved.is_empty()) {
            *self = Self::default();
            return DraDecision { mode: DraMode::Off, ..DraDecision::default() };
        }

        let mut checkpoint = saved.clone();
        let answers = claims::enter_requests(inputs, &mut checkpoint, output);
        sharing::set_time_slices(inputs.context, &mut checkpoint, output);
        self.move_gpus(inputs, &mut checkpoint, output);
        if checkpoint.gpus != saved.gpus {
            output.findings.push(match &observed.store.error {
                Some(StoreProblem::Unwritable(_)) => Finding::new(
                    Reason::StateNotSaved,
                    "No GPU can go to DRA or come back without a record of that",
                ),
                _ => Finding::new(Reason::Changing, "A GPU is changing its owner"),
            });
        }
        if checkpoint != *saved {
            output.actions.push(Action::SaveDraCheckpoint(checkpoint));
        }
        self.release_claims(inputs.context, output);
        output.actions.push(Action::AnswerClaims(Box::new(answers)));
        output
            .findings
            .extend(observed.dra.claim_error.iter().map(|it| Finding::new(Reason::DraUnavailable, it)));

        resource_slices::free_resource_names(inputs, output);
        self.decide_slices(inputs, output)
    }
}
