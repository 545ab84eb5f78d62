//! Plays a trace of pods against fixed MIG layouts and against dynamic MIG. Nothing here does I/O.
//!
//! `docs/reference/mig-on-demand.md` says what the model assumes. Times are in seconds from the trace's first arrival.

mod dynamic;
mod fixed;
mod outcome;
mod plot;
#[cfg(test)]
mod tests;
mod timeline;
mod trace;

use gpuwright_model::{Profile, SliceSize};

pub use self::outcome::{Outcome, SizeOutcome};
pub use self::plot::plot;
pub use self::trace::{Trace, TraceError, TracePod};

/// GPUs of one model. The last node has those that are left over.
#[derive(Clone, Debug)]
pub struct Pool {
    /// Not empty.
    pub profiles: Vec<Profile>,
    pub gpus: u32,
    pub gpus_per_node: u32,
    /// How long a pod waits before it gives up. `None` is for ever.
    pub patience: Option<u64>,
}

impl Pool {
    fn compute_slices(&self) -> u32 {
        self.profiles.iter().map(|profile| profile.name.slices).max().unwrap_or(1)
    }

    fn most_on_one_gpu(&self, size: &SliceSize) -> u32 {
        let is_size = |profile: &&Profile| matches!(size, SliceSize::Mig(name) if *name == profile.name);
        self.profiles.iter().find(is_size).map_or(1, |profile| profile.max_instances)
    }

    /// The part of a GPU's compute that one slice is.
    fn share(&self, size: &SliceSize) -> f64 {
        match size {
            SliceSize::Mig(profile) => f64::from(profile.slices) / f64::from(self.compute_slices()),
            SliceSize::Whole => 1.0,
        }
    }
}

pub struct Comparison {
    /// With as many GPUs as the trace can use.
    pub asked: Outcome,
    /// The best layout for all GPUs alike.
    pub uniform: Outcome,
    /// The best that was found with a layout of its own for each GPU.
    pub mixed: Outcome,
    pub dynamic: Outcome,
}

pub fn compare(trace: &Trace, pool: &Pool) -> Comparison {
    let at_once: Vec<_> = trace.pods.iter().map(|pod| Some(pod.arrival)).collect();
    let (uniform, mixed) = fixed::best(trace, pool);
    Comparison {
        asked: Outcome::of(trace, pool, &at_once),
        uniform,
        mixed,
        dynamic: dynamic::play(trace, pool),
    }
}
