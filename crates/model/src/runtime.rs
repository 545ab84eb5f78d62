//! What a node's container runtime is set up to do, as far as its config files say.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RuntimeSetup {
    /// The files that this was read from.
    pub files: Vec<String>,
    /// Whether NVIDIA's runtime is one of the handlers, and whether pods get it without asking.
    pub has_nvidia: bool,
    pub nvidia_is_default: bool,
    /// `None` where no file says.
    pub cdi: Option<bool>,
    /// Whether NVIDIA's runtime heeds `NVIDIA_VISIBLE_DEVICES` in a container that is not privileged.
    pub trusts_variable: bool,
}
