//! Which GpuLayout's `nodeSelector` chooses a node that names no layout itself.

use std::collections::BTreeMap;
use std::sync::Arc;

use gpuwright_api::{LAYOUT_LABEL, Reason, RolloutWait, SELECTED_LAYOUT_LABEL};
use gpuwright_formats::layout::NodeSelector;
use gpuwright_model::join;
use gpuwright_planner::is_feature_label;

use super::rollout::Edit;
use crate::{Finding, NodeView};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LayoutSelector {
    pub selector: NodeSelector,
    /// Whether an operator hands out rollout slots for the layout.
    pub has_rollouts: bool,
}

/// Every GpuLayout's selector, by the layout's name.
pub type LayoutSelectors = Arc<BTreeMap<String, LayoutSelector>>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum LayoutSelection {
    /// The Node has its own label, or no layout selects it.
    #[default]
    None,
    /// A layout that has been deleted stays chosen, as it does when a label names it.
    One(String),
    /// This layout no longer selects the node, which follows it until it has a rollout slot.
    Leaving(String),
    Conflict {
        selecting: Vec<String>,
        kept: Option<String>,
    },
}

impl LayoutSelection {
    pub fn of(node: &NodeView, selectors: &BTreeMap<String, LayoutSelector>) -> Self {
        if node.label(LAYOUT_LABEL).is_some() {
            return Self::None;
        }
        let current = node.label(SELECTED_LAYOUT_LABEL).map(str::to_owned);
        let mut selecting = Vec::new();
        for (name, LayoutSelector { selector, .. }) in selectors {
            // The layout may have given every GPU to VMs, which takes the feature labels away.
            let stays =
                current.as_ref() == Some(name) && selector.matches_but_for(&node.labels, is_feature_label);
            if stays || selector.matches(&node.labels) {
                selecting.push(name.clone());
            }
        }
        match (selecting.len(), current) {
            (0, None) => Self::None,
            (0, Some(name)) => match selectors.get(&name) {
                None => Self::One(name),
                Some(layout)
                    if Edit::new(true, false, layout.has_rollouts, node.rollout_slot()).is_held_back() =>
                {
                    Self::Leaving(name)
                }
                Some(_) => Self::None,
            },
            (1, _) => Self::One(selecting.remove(0)),
            (_, kept) => Self::Conflict { selecting, kept },
        }
    }

    /// The layout that the node follows because of a selector.
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::None => None,
            Self::One(name) | Self::Leaving(name) => Some(name),
            Self::Conflict { kept, .. } => kept.as_deref(),
        }
    }

    /// Gives `node` the label that the agent is about to write.
    pub fn apply_to(&self, node: &mut NodeView) {
        node.relabel(&[(SELECTED_LAYOUT_LABEL.to_owned(), self.name().map(str::to_owned))].into());
    }

    pub(crate) fn edit(&self) -> Edit {
        if matches!(self, Self::Leaving(_)) { Edit::HeldBack(RolloutWait::Idle) } else { Edit::None }
    }

    pub(crate) fn finding(&self) -> Option<Finding> {
        match self {
            Self::None | Self::One(_) => None,
            Self::Leaving(_) => self.edit().finding("The layout's nodeSelector, or a label that it needs,"),
            Self::Conflict { selecting, .. } => {
                let text = format!(
                    "The layouts {} all select this node, so it keeps what it has. Narrow their nodeSelectors, or \
                     choose one with the label {LAYOUT_LABEL}",
                    join(selecting)
                );
                Some(Finding::new(Reason::LayoutConflict, text))
            }
        }
    }
}
