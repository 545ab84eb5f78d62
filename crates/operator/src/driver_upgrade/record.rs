//! What an upgrade keeps on a Node. A stored format.

pub(crate) use gpuwright_api::UpgradeState as State;
use gpuwright_api::{
    DRIVER_LABEL, UPGRADE_ANNOTATION, UPGRADE_ENABLED_ANNOTATION, UPGRADE_REQUESTED_ANNOTATION,
    UPGRADE_STATE_LABEL, WAS_CORDONED_ANNOTATION,
};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::cluster::{Changes, NodePatch, NodeView};

/// The part of an upgrade's state that the label has no room for, as JSON in an annotation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Progress {
    pub format: u32,
    /// The state that we last wrote. If the label has another, someone else has set the label.
    pub state: State,
    /// When the node entered the state, in seconds since 1970.
    pub since: i64,
    /// Whether the upgrade has cordoned the node.
    #[serde(default)]
    pub cordoned: bool,
    /// The UID of a driver pod that has to go although it is current.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replace: Option<String>,
    /// Why the upgrade has failed.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cause: Option<String>,
}

/// All that an upgrade keeps on a Node.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct UpgradeRecord {
    pub state: Option<State>,
    pub progress: Option<Progress>,
    pub is_cordoned: bool,
    /// The node was cordoned before its upgrade.
    pub was_cordoned: bool,
    /// A person has asked for a new driver pod.
    pub is_requested: bool,
}

impl UpgradeRecord {
    /// A label or an annotation that cannot be parsed counts as absent, and the next write replaces it.
    pub fn of(node: &NodeView) -> Self {
        Self {
            state: node.label(UPGRADE_STATE_LABEL).and_then(State::parse),
            progress: node.annotation(UPGRADE_ANNOTATION).and_then(|text| serde_json::from_str(text).ok()),
            is_cordoned: node.is_cordoned,
            was_cordoned: node.annotation(WAS_CORDONED_ANNOTATION) == Some("true"),
            is_requested: node.annotation(UPGRADE_REQUESTED_ANNOTATION) == Some("true"),
        }
    }

    /// Whether the node was cordoned by its upgrade, and not by someone else.
    pub fn owns_cordon(&self) -> bool {
        let has_cordoned = match &self.progress {
            Some(progress) => progress.cordoned,
            // NVIDIA's operator notes only the cordons that are not its own.
            None => self.state.is_some_and(|state| state.has_slot() && state != State::CordonRequired),
        };
        self.is_cordoned && !self.was_cordoned && has_cordoned
    }

    /// The record as it would be had no upgrade begun.
    pub fn cleared(&self) -> Self {
        Self {
            is_cordoned: self.is_cordoned && !self.owns_cordon(),
            is_requested: self.is_requested,
            ..Self::default()
        }
    }

    /// The one patch that gives a node this record and its driver DaemonSet. `None` if it has both.
    pub(super) fn patch(
        &self,
        node: &NodeView,
        daemonset: Option<&str>,
        has_auto_upgrade: bool,
    ) -> Option<json_patch::Patch> {
        let flag = |is_on: bool| is_on.then(|| "true".to_owned());
        let mut labels = Changes::from([
            (DRIVER_LABEL.to_owned(), daemonset.map(str::to_owned)),
            (UPGRADE_STATE_LABEL.to_owned(), self.state.map(State::label)),
        ]);
        let mut annotations = Changes::from([
            (UPGRADE_ENABLED_ANNOTATION.to_owned(), flag(has_auto_upgrade)),
            (
                UPGRADE_ANNOTATION.to_owned(),
                self.progress.as_ref().map(|progress| json!(progress).to_string()),
            ),
            (WAS_CORDONED_ANNOTATION.to_owned(), flag(self.was_cordoned)),
        ]);
        // Any value but `true` is a person's, and stays.
        if node.annotation(UPGRADE_REQUESTED_ANNOTATION) == Some("true") {
            annotations.insert(UPGRADE_REQUESTED_ANNOTATION.to_owned(), flag(self.is_requested));
        }
        labels.retain(|key, value| node.label(key) != value.as_deref());
        annotations.retain(|key, value| node.annotation(key) != value.as_deref());
        if labels.is_empty() && annotations.is_empty() && self.is_cordoned == node.is_cordoned {
            return None;
        }
        let mut patch = NodePatch::new(node);
        patch.set_cordoned(self.is_cordoned);
        patch.change_labels(&labels);
        patch.change_annotations(&annotations);
        Some(patch.build())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_annotation_of_the_first_release_opens_whole() {
        let stored = include_str!("../../tests/released/upgrade-annotation.json");
        let progress: Progress = serde_json::from_str(stored).unwrap();
        assert_eq!(json!(progress).to_string(), stored);
    }
}
