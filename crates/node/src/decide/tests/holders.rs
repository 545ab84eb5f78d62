//! Whom a change waits for, and when they are evicted.

use gpuwright_model::DeviceId;

use super::*;

const HOUR: Duration = Duration::from_secs(3600);

/// A node whose GPU has the pod `train`, and is to be repartitioned.
fn waiting_case() -> Case {
    let mut case = Case::with_layout(WHOLE);
    case.run_pod("train");
    case.set_layout(SEVEN);
    case
}

fn message(case: &mut Case) -> String {
    case.step().status.condition().message
}

fn checks_permission(decision: &Decision) -> bool {
    decision.actions_after_publishing.iter().any(|action| matches!(action, Action::CheckEviction { .. }))
}

fn evict_after_an_hour(case: &mut Case) {
    case.layout_object().layout.as_mut().unwrap().evict_after = Some(HOUR);
}

/// Decides once more, with the API server's answer to an eviction.
fn answer(case: &mut Case, outcome: Result<(), String>) -> Decision {
    case.observed.updates.push(Update::Evicted(GpuIndex(0), outcome));
    let decision = case.step();
    case.observed.updates.clear();
    decision
}

fn held_device(case: &Case) -> DeviceId {
    case.observed.holds.devices().next().unwrap().clone()
}

#[test]
fn a_wait_names_its_holder_and_what_is_to_happen() {
    for (before, after, text) in [
        (WHOLE, SEVEN, "GPU 0 waits for pod default/train on the whole GPU"),
        (SEVEN, WHOLE, "GPU 0 waits for pod default/train on 1g.10gb MIG-"),
        (WHOLE, "{passthrough: true}", "GPU 0 (0000:1a:00.0) waits for pod default/train"),
        (WHOLE, "{hidden: true}", "GPU 0 waits for pod default/train, to be offered in its new way"),
    ] {
        let mut case = Case::with_layout(before);
        case.run_pod("train");
        case.set_layout(after);
        let message = message(&mut case);
        assert!(message.contains(text), "{message}");
        assert_eq!(message.contains(", to "), text.contains(", to "), "{message}");
    }
}

#[test]
fn each_kind_of_wait_says_what_it_is_for() {
    for (why, purpose) in [
        (Withheld::Repartition, "be repartitioned"),
        (Withheld::Rebind, "change its driver"),
        (Withheld::WrongWorkload, "change its driver"),
        (Withheld::Reset, "be reset"),
        (Withheld::Reboot, "be repaired by a reboot of the node"),
        (Withheld::LeavingDra, "be withdrawn from DRA"),
        (Withheld::MpsChange, "join or leave MPS"),
        (Withheld::PoolChanged, "follow its pool, which has changed"),
    ] {
        assert_eq!(Wait::new(GpuIndex(0), why, Vec::new()).purpose(), purpose);
    }
}

#[test]
fn a_renamed_slice_waits_with_its_own_profile_and_only_for_its_own_holder() {
    let mut case = Case::with_layout("{mig: {1g.10gb: 1, 3g.40gb: 1}}");
    case.run_pod("small");
    case.set_layout("{mig: {1g.10gb: 1, 3g.40gb: 1}, share: {timeSlicing: 2}}");
    let waits = case.step().waits;
    let profiles = waits.iter().flat_map(|wait| &wait.blockers).flat_map(|blocker| &blocker.profile);
    assert_eq!(join(profiles), "1g.10gb");

    case.cordon();
    assert!(case.step().waits.is_empty(), "nothing is to happen to a cordoned GPU");
}

#[test]
fn evict_after_checks_the_permission_each_minute_and_evicts_when_the_time_is_up() {
    let mut case = waiting_case();
    evict_after_an_hour(&mut case);
    let start = case.now;
    assert!(checks_permission(&case.step()));
    assert!(!checks_permission(&answer(&mut case, Ok(()))));
    for (seconds, is_checked, pods) in
        [(59, false, ""), (60, true, ""), (3599, true, ""), (3600, false, "train")]
    {
        case.now = start + Duration::from_secs(seconds);
        let decision = case.step();
        assert_eq!(
            (checks_permission(&decision), evicted(&decision).as_str()),
            (is_checked, pods),
            "{seconds}"
        );
    }
}

#[test]
fn the_time_starts_again_after_the_wait_has_ended() {
    let mut case = waiting_case();
    evict_after_an_hour(&mut case);
    case.step();
    case.set_layout(WHOLE);
    case.step();
    case.now += HOUR;
    case.set_layout(SEVEN);
    evict_after_an_hour(&mut case);
    assert_eq!(evicted(&case.step()), "");
}

#[test]
fn a_refused_eviction_is_reported_and_tried_again_after_a_pause() {
    let mut case = waiting_case();
    case.node().evict = Some(true);
    case.step();
    let refused = answer(&mut case, Err("A budget forbids it".to_owned()));
    assert!(refused.status.condition().message.contains("A budget forbids it"));
    assert_eq!(evicted(&refused), "");
    case.now += Duration::from_secs(5);
    assert_eq!(evicted(&case.step()), "train");
}

#[test]
fn the_annotation_wins_over_the_layout_and_that_over_the_flag() {
    for (annotation, has_delay, flag, pods) in [
        (None, false, true, "train"),
        (None, true, true, ""),
        (Some(true), true, false, "train"),
        (Some(false), false, true, ""),
    ] {
        let mut case = waiting_case();
        case.node().evict = annotation;
        Arc::make_mut(&mut case.observed.settings).evict = flag;
        if has_delay {
            evict_after_an_hour(&mut case);
        }
        assert_eq!(evicted(&case.step()), pods, "{annotation:?}, {has_delay}, {flag}");
    }
}

#[test]
fn only_running_pods_that_hold_the_gpu_are_evicted() {
    let table: [(&str, Change, _); 5] = [
        (
            "its process is on the GPU",
            |case| case.observed.holds.add(held_device(case), Holder::Process { pid: 7, name: None }),
            "train",
        ),
        ("a pod has no name yet", |case| case.observed.holds.add(held_device(case), Holder::StartingPod), ""),
        ("it is being deleted", |case| case.observed.pods[0].deleting = true, ""),
        ("it has ended", |case| case.observed.pods[0].phase = Phase::Ended, ""),
        ("it is another pod", |case| "other".clone_into(&mut case.observed.pods[0].name.name), ""),
    ];
    for (situation, change, pods) in table {
        let mut case = waiting_case();
        case.node().evict = Some(true);
        change(&mut case);
        assert_eq!(evicted(&case.step()), pods, "{situation}");
    }
}

#[test]
fn no_pod_is_evicted_for_a_step_that_could_not_be_recorded() {
    for (entries, pods) in [("{passthrough: true}", ""), (SEVEN, "train")] {
        let mut case = waiting_case();
        case.set_layout(entries);
        case.node().evict = Some(true);
        case.observed.store.error = Some(StoreProblem::Unwritable("no space".to_owned()));
        assert_eq!(evicted(&case.step()), pods, "{entries}");
    }
}

#[test]
fn only_a_reset_request_allows_evictions_for_a_reset() {
    for (request, annotation, pods) in [("wait", Some(true), ""), ("evict", None, "train")] {
        let mut case = Case::with_layout(WHOLE);
        case.run_pod("train");
        case.node().evict = annotation;
        case.remember_gpu();
        case.node().resets.insert("0".to_owned(), request.to_owned());
        assert_eq!(evicted(&case.step()), pods, "{request}");
    }
}

#[test]
fn no_pod_is_evicted_for_a_rebind_that_is_switched_off() {
    for (deploy_label, why, pods) in
        [("true", Withheld::Rebind, "train"), ("false", Withheld::WrongWorkload, "")]
    {
        let mut case = Case::new();
        case.run_pod("train");
        case.switch_to_vms();
        case.label("nvidia.com/gpu.deploy.vfio-manager", deploy_label);
        case.node().evict = Some(true);
        let decision = case.step();
        assert_eq!((decision.waits[0].why, evicted(&decision).as_str()), (why, pods));
    }
}

#[test]
fn no_pod_is_evicted_for_a_repartition_of_a_gpu_that_dra_has() {
    let mut case = Case::with_layout(WHOLE);
    case.run_pod("train");
    let holds = std::mem::take(&mut case.observed.holds);
    case.set_layout("{dra: true}");
    case.hand_to_dra();
    let seven_slices = Case::with_layout(SEVEN).step().target.intent.roles.into_values().next().unwrap();
    // As if DRA had had seven slices, and someone had removed them.
    for assignment in Arc::make_mut(&mut case.observed.records).dra.gpus.values_mut() {
        assignment.role = seven_slices.clone();
    }
    case.set_layout("{dra: true, mig: {1g.10gb: 7}}");
    case.observed.holds = holds;
    case.node().evict = Some(true);
    // No pod is evicted at all until the ResourceSlices have been written.
    let DraMode::Serving(slices) = case.step().dra else { panic!("DRA is not serving") };
    case.observed.dra.published = slices;
    case.observed.dra.pool.is_current = true;
    let decision = case.step();
    assert_eq!((decision.waits[0].why, evicted(&decision).as_str()), (Withheld::Repartition, ""));
}
