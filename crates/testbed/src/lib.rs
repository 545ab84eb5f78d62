//! What gpuwright is tested on.
//!
//! A [`World`] runs the whole agent in this process, against stand-ins, and checks its promises at every step.
//! A [`Cluster`] runs the real program on a real kubelet. Both are a [`Stage`], so one story plays on either.

pub mod churn;
pub mod claims;
mod cluster;
pub mod history;
mod installation;
mod program;
mod recorder;
mod stage;
mod stand_ins;
pub mod story;
mod toolkit;
mod world;

pub use cluster::{Cluster, NODE, repository, tools};
pub use installation::{IMAGE, NFD_GPU, chart, on_host_driver};
pub use program::{Running, poll};
pub use recorder::{Recorder, Registered};
pub use stage::{Outlook, Stage, layouts};
pub use toolkit::Toolkit;
pub use world::{PodSpec, PodStage, Sabotage, Setup, World, first_fit};
