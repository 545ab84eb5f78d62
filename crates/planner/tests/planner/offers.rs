//! What each strategy offers, before and after a change.

use gpuwright_model::{
    DeviceId, GpuIndex, Holder, Holds, Intent, Inventory, MigStrategy, ResourceName, Role, join,
};
use gpuwright_planner::{offer, plan, resources_after};
use gpuwright_sim::Machine;

use crate::{FIRST, apply, machine, mig};

/// Gives the offer as `resource kept+outgoing`, and the resources afterwards.
fn describe(machine: &Machine, roles: &[Role], strategy: MigStrategy, holds: &Holds) -> [String; 2] {
    let gpus: Vec<_> = machine.indices().map(|index| machine.describe(index).unwrap()).collect();
    let roles = gpus.iter().map(|gpu| gpu.uuid.clone()).zip(roles.iter().cloned()).collect();
    let inventory = Inventory { gpus, ..Inventory::default() };
    let plan = plan(&inventory, &Intent { roles, ..Intent::default() }, holds);
    let offer = offer(&inventory, &plan, &strategy.into(), holds);
    let now = offer.resources.iter().map(|(name, devices)| {
        let outgoing = devices.iter().filter(|device| device.outgoing).count();
        format!("{name} {}+{outgoing}", devices.len() - outgoing)
    });
    let after = resources_after(&inventory, &plan, &strategy.into())
        .into_iter()
        .map(|(name, count)| format!("{name} {count}"));
    [join(now), offer.mismatch.map_or(join(after), |mismatch| mismatch.kinds)]
        .map(|text| text.replace("nvidia.com/", ""))
}

fn one_gpu_partitioned() -> Machine {
    let mut machine = machine("a100-sxm4-40gb:2");
    apply(&mut machine, FIRST, &mig("1g.5gb:7"));
    machine
}

fn unheld(roles: &[Role], strategy: MigStrategy) -> [String; 2] {
    describe(&one_gpu_partitioned(), roles, strategy, &Holds::default())
}

#[test]
fn mixed_names_each_profile_and_marks_what_the_plan_takes_away() {
    assert_eq!(
        unheld(&[mig("1g.5gb:2 1g.5gb+me 1c.3g.20gb"), Role::AsIs], MigStrategy::Mixed),
        ["gpu 1+0, mig-1g.5gb 2+5", "gpu 1, mig-1c.3g.20gb 1, mig-1g.5gb 2, mig-1g.5gb.me 1"]
    );
}

#[test]
fn none_offers_every_gpu_whole_but_not_while_it_loses_instances() {
    assert_eq!(unheld(&[mig("7g.40gb"), Role::AsIs], MigStrategy::None), ["gpu 1+1", "gpu 2"]);
}

#[test]
fn single_keeps_serving_while_the_node_is_on_its_way_to_being_uniform() {
    assert_eq!(unheld(&[mig("1g.5gb:7"), mig("1g.5gb:7")], MigStrategy::Single), ["gpu 7+1", "gpu 14"]);
}

#[test]
fn single_offers_nothing_on_a_node_that_will_not_be_uniform() {
    assert_eq!(unheld(&[], MigStrategy::Single), ["gpu 0+8", "a GPU with MIG off, 1g.5gb"]);
}

#[test]
fn under_single_a_gpu_that_cannot_comply_spoils_only_itself() {
    assert_eq!(unheld(&[mig("1g.5gb:7"), mig("1g.5gb:8")], MigStrategy::Single), ["gpu 7+1", "gpu 7"]);
}

#[test]
fn hardware_held_under_an_earlier_name_is_not_offered_under_a_second() {
    let machine = one_gpu_partitioned();
    let now = |id: DeviceId| {
        let mut holds = Holds::default();
        holds.claim(ResourceName::gpu(), id, Holder::StartingPod);
        describe(&machine, &[], MigStrategy::Mixed, &holds)[0].clone()
    };
    let under_single = machine.gpus[0].devices()[0].clone();
    assert_eq!(now(under_single), "gpu 1+1, mig-1g.5gb 6+1");
    let under_none = machine.gpus[0].uuid.device();
    assert_eq!(now(under_none), "gpu 1+1, mig-1g.5gb 0+7");
    let time_sliced = DeviceId::new(format!("{}::3", machine.gpu(GpuIndex(1)).unwrap().uuid));
    assert_eq!(now(time_sliced), "gpu 0+2, mig-1g.5gb 7+0");
}
