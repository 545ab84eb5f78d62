//! What gpuwright is tested on.
//!
//! A [`World`] runs the whole agent in this process, against stand-ins, and checks its promises at every step.
//! A [`Cluster`] runs the real program on a real kubelet. Both are a [`TestNode`], so one test can run on either.

pub mod churn;
pub mod claims;
mod cluster;
pub mod demo;
pub mod history;
pub mod load;
pub mod manual;
mod process;
mod recorder;
mod test_node;
mod toolkit;
mod wait;
mod world;

pub use cluster::operator::{IMAGE, NFD_GPU, chart, on_host_driver};
pub use cluster::{Cluster, NODE, repository, tools};
pub use process::Running;
pub use recorder::{Recorder, Registered};
pub use test_node::{NodeSummary, TestNode, layouts};
pub use toolkit::Toolkit;
pub use wait::poll;
pub use world::{
    CdiFault, HealingAnswer, InjectedBug, PodSpec, PodState, Request, Setup, StateFault, World, first_fit,
};
