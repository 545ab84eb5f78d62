//! Faults that can be put on the driver's calls.

use std::time::Duration;

use gpuwright_machine::Code;
use gpuwright_model::GpuIndex;
use serde::{Deserialize, Serialize};

/// A kind of driver call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Operation {
    /// Reading anything about a GPU.
    Read,
    SetMode,
    CreateInstance,
    CreateCompute,
    DestroyCompute,
    DestroyInstance,
    Reset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Effect {
    Fail(Code),
    Delay(Duration),
    /// The call never returns.
    Hang,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fault {
    /// `None` strikes every kind of call.
    pub operation: Option<Operation>,
    /// `None` strikes every GPU.
    pub gpu: Option<GpuIndex>,
    pub effect: Effect,
    /// Matching calls to let through first.
    pub after: u32,
    /// How often it strikes; `None` is until it is cleared.
    pub times: Option<u32>,
}

impl Fault {
    /// A lasting fault on one kind of call, on every GPU.
    pub fn on(operation: Operation, effect: Effect) -> Self {
        Self { operation: Some(operation), gpu: None, effect, after: 0, times: None }
    }

    /// Counts a call, and says what happens to it.
    pub(crate) fn strike(&mut self, operation: Operation, gpu: GpuIndex) -> Option<Effect> {
        if self.operation.is_some_and(|only| only != operation) || self.gpu.is_some_and(|only| only != gpu) {
            return None;
        }
        if self.after > 0 {
            self.after -= 1;
            return None;
        }
        self.times = self.times.map(|times| times.saturating_sub(1));
        Some(self.effect)
    }
}
