//! What gpuwright is tested on.
//!
//! A [`World`] runs the whole agent in this process, against stand-ins, and checks its promises at every step.
//! A [`Cluster`] runs the real program on a real kubelet. Both are a [`Stage`], so one story plays on either.

pub mod bench;
pub mod claims;
mod cluster;
pub mod fleet;
pub mod footprint;
pub mod history;
mod installation;
mod program;
mod recorder;
pub mod scale;
mod stage;
mod stand_ins;
pub mod story;
mod world;

pub use cluster::{Cluster, NODE};
pub use installation::{IMAGE, NFD_GPU, chart, on_host_driver};
pub use program::Running;
pub use recorder::{Recorder, Registered};
pub use stage::{Outlook, Stage, layouts};
pub use world::{PodSpec, PodStage, Sabotage, Setup, World, first_fit};
