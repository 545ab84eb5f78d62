//! Decides which node cuts which slices for which Pending pod. Nothing here does I/O or reads a clock.
//!
//! The operator and `gpuwright sim replay` both call [`Dispatcher::round`]. `docs/reference/mig-on-demand.md` has the rules.

mod dispatcher;
mod inputs;
mod node_plan;
mod offers;
#[cfg(test)]
mod tests;

pub use dispatcher::{Dispatcher, EMPTYING_DELAY, Requests};
pub use inputs::{DynamicGpu, Geometries, Node, NodeGpus, Pod, PodClass, Resources, SliceCounts};
