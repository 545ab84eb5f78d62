//! The names that go with GpuLayouts, and with rolling an edit out.

/// The Node label that chooses a GpuLayout.
pub const LAYOUT_LABEL: &str = "gpuwright.dev/layout";

/// The Node label in which the agent names the GpuLayout whose `nodeSelector` has chosen the node.
pub const SELECTED_LAYOUT_LABEL: &str = "gpuwright.dev/layout.selected";

/// The name of a node's GpuLayout. The Node's own label wins over a selector, even if it is empty.
pub fn layout_of(labels: &std::collections::BTreeMap<String, String>) -> Option<&str> {
    let name = labels.get(LAYOUT_LABEL).or(labels.get(SELECTED_LAYOUT_LABEL))?;
    (!name.is_empty()).then_some(name)
}

/// On a node with a layout, its [`MigState`](crate::MigState), and the [`revision`] that this is about.
pub const LAYOUT_STATE_LABEL: &str = "gpuwright.dev/layout.state";
pub const LAYOUT_REVISION_LABEL: &str = "gpuwright.dev/layout.revision";

/// A node has this label, followed by `gpu` or `mig-<profile>`, for each kind of device that it offers through DRA.
pub const DRA_LABEL_PREFIX: &str = "gpuwright.dev/dra.";

/// The Node label with a [`RolloutSlot`]. It is absent while the node has no edit to take.
pub const ROLLOUT_LABEL: &str = "gpuwright.dev/rollout";

/// The Node label with a [`RolloutWait`], on a node that waits for a slot.
pub const ROLLOUT_WAIT_LABEL: &str = "gpuwright.dev/rollout.wait";

/// The Node annotation with the Unix time at which the operator last gave the node a slot.
pub const ROLLOUT_SINCE_ANNOTATION: &str = "gpuwright.dev/rollout-since";

/// The Node label with the positions of the layout's entries that match none of the node's GPUs, joined by dots.
pub const UNMATCHED_LABEL: &str = "gpuwright.dev/layout.unmatched";

/// The GpuLayout annotation with the [`revision`] that is meant although one of its entries has stopped matching.
pub const CONFIRM_ANNOTATION: &str = "gpuwright.dev/confirm";

/// What else than a slot a waiting node needs in order to finish.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum RolloutWait {
    /// Nothing: the GPUs that have to change are free.
    Idle,
    /// A GPU that has to change is in use.
    Busy,
    /// An entry has stopped matching here, which may be a typo.
    Unconfirmed,
}

impl RolloutWait {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Idle => "idle",
            Self::Busy => "busy",
            Self::Unconfirmed => "unconfirmed",
        }
    }

    pub fn of(label: Option<&str>) -> Option<Self> {
        [Self::Idle, Self::Busy, Self::Unconfirmed].into_iter().find(|wait| Some(wait.as_str()) == label)
    }
}

/// A node's place in a rollout. The agent asks with `waiting`, and the operator grants a slot with `changing`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RolloutSlot {
    Waiting,
    Changing,
    /// The node keeps its slot, so that it takes the next edit at once.
    Failed,
}

impl RolloutSlot {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Waiting => "waiting",
            Self::Changing => "changing",
            Self::Failed => "failed",
        }
    }

    pub fn of(label: Option<&str>) -> Option<Self> {
        [Self::Waiting, Self::Changing, Self::Failed].into_iter().find(|slot| Some(slot.as_str()) == label)
    }
}

/// Tells each version of a layout from all others, and from those of an earlier one of that name.
pub fn revision(uid: &str, generation: i64) -> String {
    format!("{}-{generation}", uid.split('-').next().unwrap_or_default())
}
