//! What a VM is given.

use gpuwright_model::{
    Binding, Bus, ContainerEdits, DeviceId, Holds, PciAddress, ResourceName, Sandbox, SandboxMode,
};
use gpuwright_planner::Passages;
use gpuwright_sim::{Iommu, Machine, parse_spec};

const T4: &str = "nvidia.com/TU104GL_TESLA_T4";
const GPUS: [&str; 4] = ["0000:1a:00.0", "0000:36:00.0", "0000:52:00.0", "0000:6e:00.0"];

/// Four cards with audio functions, all on VFIO.
fn bus(iommu: Iommu) -> Bus {
    let mut machine = Machine::new("node", &parse_spec("t4:4").unwrap());
    machine.pci.iommu = iommu;
    machine.gpus.iter_mut().for_each(|gpu| (gpu.graphics_display_mode, gpu.persistent) = (true, false));
    for function in machine.bus().functions.iter().filter(|function| !function.is_bridge()) {
        machine.bind(&function.address, &Binding::Vfio).unwrap().unwrap();
    }
    Bus { stand_in: None, ..machine.bus() }
}

fn passages(bus: &Bus, sandbox: &Sandbox) -> Passages {
    let mut passages = Passages::new(bus);
    bus.cards().iter().for_each(|card| drop(passages.add(sandbox, card, true, &Holds::default())));
    passages
}

fn ids(names: &[&str]) -> Vec<DeviceId> {
    names.iter().copied().map(DeviceId::new).collect()
}

fn answer(bus: &Bus, sandbox: &Sandbox, resource: &str, requested: &[&str]) -> (ContainerEdits, String) {
    let edits = passages(bus, sandbox).answer(&ResourceName::new(resource), &ids(requested)).unwrap();
    let nodes = edits
        .devices
        .iter()
        .map(|node| node.on_host.display().to_string().replace("/dev/", ""))
        .collect::<Vec<_>>()
        .join(" ");
    (edits, nodes)
}

#[test]
fn kubevirts_variable_holds_exactly_the_requested_gpus_in_order_and_both_groups_are_passed() {
    let (edits, nodes) = answer(&bus(Iommu::On), &Sandbox::default(), T4, &[GPUS[1], GPUS[0]]);
    assert_eq!(
        edits.env,
        [("PCI_RESOURCE_NVIDIA_COM_TU104GL_TESLA_T4".to_owned(), "0000:36:00.0,0000:1a:00.0".to_owned())]
            .into()
    );
    assert_eq!(nodes, "vfio/20 vfio/21 vfio/vfio");
}

#[test]
fn iommufd_adds_each_members_node_and_extended_memory_goes_only_with_all_of_its_gpus() {
    let mut bus = bus(Iommu::Iommufd);
    bus.egm =
        [(4, [GPUS[0]].map(PciAddress::new).into()), (5, [GPUS[0], GPUS[1]].map(PciAddress::new).into())]
            .into();
    assert_eq!(
        answer(&bus, &Sandbox::default(), T4, &[GPUS[0]]).1,
        "egm4 iommu vfio/20 vfio/devices/vfio1 vfio/devices/vfio2 vfio/vfio"
    );
}

#[test]
fn kata_gets_numbers_and_no_variable_under_its_alias_or_by_model() {
    let kata = |alias: Option<&str>| Sandbox {
        mode: SandboxMode::Kata,
        gpu_alias: alias.map(str::to_owned),
        ..Sandbox::default()
    };
    let (edits, nodes) = answer(&bus(Iommu::On), &kata(None), "nvidia.com/pgpu", &["21"]);
    assert_eq!((edits.env.len(), nodes.as_str()), (0, "vfio/21 vfio/vfio"));
    assert_eq!(answer(&bus(Iommu::Iommufd), &kata(Some("")), T4, &["1"]).1, "vfio/devices/vfio1");
}

#[test]
fn a_vm_gets_its_gpus_from_one_numa_node_if_one_has_enough() {
    let passages = passages(&bus(Iommu::On), &Sandbox::default());
    let prefer = |available, required| {
        passages.prefer(&ResourceName::new(T4), &ids(available), &ids(required), 2).unwrap()
    };
    assert_eq!(prefer(&GPUS[1..], &[]), ids(&GPUS[2..]));
    assert_eq!(prefer(&GPUS, &GPUS[3..]), ids(&[GPUS[3], GPUS[2]]));
}
