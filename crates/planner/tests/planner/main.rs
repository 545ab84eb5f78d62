//! The planner, judged by the simulator, which shares no code with it.
#![cfg(test)]

mod exhaustive;
mod offers;
mod passages;
mod verdicts;

use std::collections::BTreeMap;

use gpuwright_machine::{Call, Reply};
use gpuwright_model::{Change, GpuIndex, Holds, MigWish, Role, Step, Verdict};
use gpuwright_planner::plan_gpu;
use gpuwright_sim::{Machine, parse_spec};

const FIRST: GpuIndex = GpuIndex(0);

fn machine(spec: &str) -> Machine {
    Machine::new("test", &parse_spec(spec).unwrap())
}

/// Reads `1g.5gb:2 3g.20gb`.
fn mig(layout: &str) -> Role {
    let count = |item: &str| {
        let (name, count) = item.split_once(':').unwrap_or((item, "1"));
        (name.parse().unwrap(), count.parse::<u32>().unwrap())
    };
    Role::Mig(MigWish::Layout(layout.split_whitespace().map(count).collect()))
}

fn verdict(machine: &Machine, index: GpuIndex, role: &Role) -> Verdict {
    let gpu = machine.describe(index).unwrap();
    plan_gpu(&gpu, role, &[], &Holds::of_processes([&gpu]))
}

/// Makes the calls of a change, each of which the simulated driver must accept.
fn execute(machine: &mut Machine, index: GpuIndex, change: &Change) {
    let mut ids: BTreeMap<_, _> =
        machine.gpu(index).unwrap().instances.iter().map(|gi| (gi.placement, gi.id)).collect();
    for step in &change.steps {
        let call = match *step {
            Step::SetMode(mode) => Call::SetMode(mode),
            Step::DestroyCompute { instance, compute } => Call::DestroyCompute { instance, compute },
            Step::DestroyInstance { instance } => Call::DestroyInstance { instance },
            Step::CreateInstance { profile, placement } => Call::CreateInstance { profile, placement },
            Step::CreateCompute { within, slot } => Call::CreateCompute { instance: ids[&within], slot },
        };
        let reply =
            machine.perform(index, call).unwrap_or_else(|code| panic!("{call}: {code} in {change:?}"));
        if let (Reply::Created(id), Call::CreateInstance { placement, .. }) = (reply, call) {
            ids.insert(placement, id);
        }
    }
}

fn apply(machine: &mut Machine, index: GpuIndex, role: &Role) -> Change {
    let Verdict::Ready(change) = verdict(machine, index, role) else { panic!("{role:?} is not ready") };
    execute(machine, index, &change);
    change
}
