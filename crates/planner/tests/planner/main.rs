//! The planner, judged by the simulator, which shares no code with it.
#![cfg(test)]

mod exhaustive;
mod offers;
mod passages;
mod verdicts;

use gpuwright_model::{Change, GpuIndex, Holds, MigWish, Role, Verdict};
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
    machine.follow(index, &change.steps).unwrap_or_else(|code| panic!("{code} in {change:?}"));
}

fn apply(machine: &mut Machine, index: GpuIndex, role: &Role) -> Change {
    let Verdict::Ready(change) = verdict(machine, index, role) else { panic!("{role:?} is not ready") };
    execute(machine, index, &change);
    change
}
