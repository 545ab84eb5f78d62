//! Whether a node may take an edit to its GpuLayout.

use gpuwright_api::{CONFIRM_ANNOTATION, Reason, RolloutSlot, RolloutWait};
use gpuwright_formats::layout::{Entry, GpuLayout};
use gpuwright_model::{GpuIdentity, Intent};

use super::layout::LayoutObject;
use super::rollout::{Edit, has_holder};
use crate::gpu::Machine;
use crate::{Finding, NodeState};

pub(super) struct LayoutEdit<'a> {
    /// The version that the node last followed.
    pub earlier: &'a GpuLayout,
    pub object: &'a LayoutObject,
    pub machine: &'a Machine,
    pub has_rollouts: bool,
    pub slot: Option<RolloutSlot>,
}

impl LayoutEdit<'_> {
    /// The finding says why the edit is held back.
    pub fn review(&self, next: &mut NodeState) -> (Edit, Option<Finding>) {
        let edit = match &self.object.layout {
            Err(_) => Edit::new(true, false, self.has_rollouts, self.slot),
            Ok(layout) if layout.entries == self.earlier.entries => Edit::None,
            Ok(layout) => {
                let changed = self.changed_gpus(layout);
                if let Some(finding) = self.needs_confirmation(layout, &changed, next) {
                    return (Edit::HeldBack(RolloutWait::Unconfirmed), Some(finding));
                }
                let mut gpus = self.machine.inventory.gpus.iter();
                let is_busy = gpus.any(|gpu| {
                    changed.iter().any(|it| it.index == gpu.index && self.needs_drain(layout, it))
                        && has_holder(self.machine, gpu)
                });
                Edit::new(!changed.is_empty(), is_busy, self.has_rollouts, self.slot)
            }
        };
        (edit, edit.finding("The layout"))
    }

    /// The GPUs whose role differs in `layout`. One whose identity is unknown may be among them.
    fn changed_gpus(&self, layout: &GpuLayout) -> Vec<&GpuIdentity> {
        let role = |layout: &GpuLayout, gpu: &GpuIdentity| layout.compile(std::slice::from_ref(gpu));
        let is_changed =
            |gpu: &&GpuIdentity| gpu.identity.is_none() || role(self.earlier, gpu) != role(layout, gpu);
        self.machine.identities.iter().filter(is_changed).collect()
    }

    /// A new power limit or new clocks wait for no pod.
    fn needs_drain(&self, layout: &GpuLayout, gpu: &GpuIdentity) -> bool {
        let role = |layout: &GpuLayout| Intent {
            tuning: Default::default(),
            ..layout.compile(std::slice::from_ref(gpu))
        };
        gpu.identity.is_none() || role(self.earlier) != role(layout)
    }

    /// For an edit that replaces a selector which chose GPUs here by one that chooses none, as a typo does.
    ///
    /// The operator still gives the node a slot if the selector matches on another node.
    fn needs_confirmation(
        &self,
        layout: &GpuLayout,
        changed: &[&GpuIdentity],
        next: &mut NodeState,
    ) -> Option<Finding> {
        let is_in =
            |layout: &GpuLayout, entry: &Entry| layout.entries.iter().any(|it| it.select == entry.select);
        let has_lost_its_entry = |gpu: &&&GpuIdentity| {
            let entry = self.earlier.entries.iter().find(|entry| entry.select.matches(gpu));
            entry.is_some_and(|entry| !is_in(layout, entry))
        };
        let gpu = changed.iter().find(has_lost_its_entry)?;
        let unmatched = layout.unmatched_entries(&self.machine.identities);
        let position =
            unmatched.into_iter().find(|position| !is_in(self.earlier, &layout.entries[*position]))?;

        // A slot that the node had before it reported this revision is no verdict on it.
        let asked = &mut next.rollout.unconfirmed_revision;
        if self.slot == Some(RolloutSlot::Waiting) {
            *asked = Some(self.object.revision.clone());
        }
        let has_slot =
            self.slot == Some(RolloutSlot::Changing) && asked.as_ref() == Some(&self.object.revision);
        if self.object.is_confirmed || has_slot {
            return None;
        }

        let mut text =
            format!("After the edit spec.gpus[{position}] matches no GPU here, so the node stays as it is");
        if let Some((pattern, (_, product))) =
            layout.entries[position].select.product.as_ref().zip(gpu.identity.as_ref())
        {
            text += &format!(
                ". The product {pattern:?} has to match the whole name, and GPU {} is {product:?}",
                gpu.index
            );
        }
        text += &format!(
            ". If the edit is meant, run: kubectl annotate gpulayout {} --overwrite {CONFIRM_ANNOTATION}={}",
            layout.name, self.object.revision
        );
        Some(Finding::new(Reason::WaitingForTurn, text))
    }
}
