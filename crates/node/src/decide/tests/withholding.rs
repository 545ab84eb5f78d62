//! Which devices are withheld or faulty, where a node has several kinds.

use gpuwright_model::{MigStrategy, Xid};
use gpuwright_planner::dra::Taint;

use super::*;

/// A node whose card has gone to VFIO.
fn passthrough_case() -> Case {
    let mut case = Case::with_layout(WHOLE);
    case.machine.gpus[0].persistent = false;
    case.set_layout("{passthrough: true}");
    for action in case.step().actions {
        let Action::StartRebinds(rebinds) = action else { continue };
        for (address, binding) in rebinds.iter().flat_map(|rebind| &rebind.steps) {
            case.machine.bind(address, binding).unwrap().unwrap();
        }
    }
    case
}

#[test]
fn a_card_for_vms_is_withheld_while_it_is_cordoned_or_the_driver_is_upgraded() {
    let table: [(Change, _); 3] = [
        (|_| (), None),
        (|case| _ = case.node().cordon.insert("0".to_owned()), Some(Withheld::Cordoned)),
        (
            |case| case.observed.gpus.driver = DriverStatus::Upgrading(String::new()),
            Some(Withheld::DriverUpgrade),
        ),
    ];
    for (change, expected) in table {
        let mut case = passthrough_case();
        change(&mut case);
        let decision = case.step();
        assert_eq!(decision.plugin.offer().unwrap().devices().count(), 1);
        assert_eq!(withheld(&decision), expected);
    }
}

#[test]
fn a_gpu_stays_on_offer_when_the_strategy_none_keeps_its_mig_off() {
    let mut case = Case::new();
    Arc::make_mut(&mut case.observed.settings).plugin.mig_strategy = Some(MigStrategy::None);
    case.label(MIG_CONFIG_LABEL, "all-1g.10gb");
    let decision = case.step();
    assert_eq!((decision.status.reason(), withheld(&decision)), (Reason::StrategyMismatch, None));
}

#[test]
fn an_xid_takes_out_the_slice_that_it_names_unless_it_needs_a_reset() {
    const UNLISTED_XID: u32 = 61;
    const RESET_XID: u32 = 48;
    for (code, faulty_slices) in [(UNLISTED_XID, 1), (RESET_XID, 7)] {
        let mut case = Case::with_layout(SEVEN);
        let gpu = case.machine.describe(GpuIndex(0)).unwrap();
        let instance = &gpu.instances()[0];
        case.observed.updates.push(Update::Xid(Xid {
            gpu: gpu.uuid.clone(),
            code,
            instance: Some((instance.id, instance.compute[0].id)),
        }));
        let decision = case.step();
        let faulty = decision.plugin.offer().unwrap().devices().filter(|device| device.faulty);
        assert_eq!(faulty.count(), faulty_slices, "Xid {code}");
    }
}

#[test]
fn a_driver_upgrade_withholds_no_card_on_a_node_for_vms() {
    let mut case = passthrough_case();
    case.switch_to_vms();
    case.observed.gpus.driver = DriverStatus::Upgrading(String::new());
    let decision = case.step();
    assert_eq!((decision.plugin.offer().unwrap().devices().count(), withheld(&decision)), (1, None));
}

#[test]
fn a_cordoned_gpu_is_tainted_in_its_resource_slice() {
    let taint = |case: &mut Case| match case.step().dra {
        DraMode::Serving(Some(slices)) => slices.gpus[0].devices[0].taint,
        other => panic!("{other:?}"),
    };
    let mut case = Case::with_layout("{hidden: true}");
    case.set_layout("{dra: true}");
    case.hand_to_dra();
    assert_eq!(taint(&mut case), None);
    case.cordon();
    assert_eq!(taint(&mut case), Some(Taint::Cordon));
}

#[test]
fn only_a_slice_whose_files_are_missing_is_withheld() {
    let mut case = Case::with_layout(SEVEN);
    let device = case.machine.gpus[0].devices().pop().unwrap();
    let files = case.observed.host.setup.files.as_mut().unwrap();
    Arc::make_mut(&mut files.outcome)
        .files
        .unusable
        .insert(device.clone(), "it has no device node".to_owned());
    let decision = case.step();
    let devices = decision.plugin.offer().unwrap().devices();
    let withheld: Vec<_> = devices.filter_map(|it| Some((&it.id, it.withheld?))).collect();
    assert_eq!(withheld, [(&device, Withheld::FilesMissing)]);
}

#[test]
fn no_device_is_offered_with_the_files_of_other_plugin_settings() {
    let mut case = Case::with_layout(WHOLE);
    let files = case.observed.host.setup.files.as_mut().unwrap();
    Arc::make_mut(&mut files.outcome).settings.list_strategies = Some(vec![ListStrategy::CdiCri]);
    assert_eq!(withheld(&case.step()), Some(Withheld::FilesMissing));
}

#[test]
fn a_pools_other_devices_are_offered_beside_its_gpus() {
    let mut case = Case::with_layout(WHOLE);
    let rdma = ResourceName::new("rdma/hca");
    case.observed.sources.overrides.as_mut().unwrap().other_devices.insert(rdma.clone(), 3);
    assert_eq!(case.step().plugin.offer().unwrap().resources[&rdma].len(), 3);
}
