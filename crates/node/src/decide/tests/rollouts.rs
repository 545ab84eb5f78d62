//! What a node says and does in a rollout.

use gpuwright_api::{ROLLOUT_WAIT_LABEL, UNMATCHED_LABEL};

use super::*;

const BY_PRODUCT: &str = r#"{select: {product: "*H100*"}, mig: {1g.10gb: 7}}, {}"#;
const WITH_TYPO: &str = "{select: {product: H100}, mig: {1g.10gb: 7}}, {}";

impl Case {
    /// Decides, and gives the Node the labels that follow.
    pub(super) fn step_and_label(&mut self) -> Decision {
        let decision = self.step();
        let changes = decision.status.label_changes(self.node(), 0);
        self.node().relabel(&changes);
        decision
    }

    pub(super) fn slot(&mut self) -> Option<&str> {
        self.node().label(ROLLOUT_LABEL)
    }
}

#[test]
fn a_layout_that_is_made_again_still_needs_a_slot_until_the_operator_has_let_go_of_it() {
    for (revision, expected) in [("second-1", Some("waiting")), ("first-2", None)] {
        let mut case = Case::with_layout(SEVEN);
        case.require_rollout_slots();
        "first-1".clone_into(&mut case.layout_object().revision);
        case.step();
        case.delete_layout();
        case.step();
        case.set_layout(TWO);
        revision.clone_into(&mut case.layout_object().revision);
        assert_eq!(changes_hardware(&case.step_and_label()), expected.is_none());
        assert_eq!(case.slot(), expected);
    }
}

#[test]
fn a_waiting_node_says_whether_pods_are_in_the_way() {
    for has_pod in [false, true] {
        let mut case = Case::with_layout(SEVEN);
        if has_pod {
            case.run_pod("train");
        }
        case.set_layout(TWO);
        case.require_rollout_slots();
        case.step_and_label();
        assert_eq!(case.node().label(ROLLOUT_WAIT_LABEL), Some(if has_pod { "busy" } else { "idle" }));
    }
}

#[test]
fn a_node_gives_its_slot_back_whatever_was_wrong_with_it_before_the_edit() {
    let table: [(&str, Change); 3] = [
        ("a cordoned GPU", Case::cordon),
        ("a failing driver", |case| {
            case.observed.gpus.driver = DriverStatus::Failed("GPU 1 is lost".to_owned())
        }),
        ("a broken plugin config", |case| {
            case.observed.sources.plugin_configs = Some(Err("broken".to_owned()))
        }),
    ];
    for (fault, spoil) in table {
        let mut case = Case::with_layout(WHOLE);
        spoil(&mut case);
        let is_cordoned = !case.node().cordon.is_empty();
        case.set_layout(if is_cordoned { SEVEN } else { "{share: {timeSlicing: 2}}" });
        case.require_rollout_slots();
        case.step_and_label();
        assert_eq!(case.slot(), Some("waiting"), "{fault}");
        case.label(ROLLOUT_LABEL, "changing");
        case.step_and_label();
        assert_ne!(case.step_and_label().status.reason(), Reason::Configured, "{fault}");
        assert_eq!(case.slot(), None, "{fault}");
    }
}

#[test]
fn an_entry_that_stops_matching_destroys_nothing_until_that_is_confirmed() {
    let confirmations: [Change; 2] =
        [|case| case.layout_object().is_confirmed = true, |case| case.label(ROLLOUT_LABEL, "changing")];
    for confirm in confirmations {
        let mut case = Case::with_layout(BY_PRODUCT);
        // A slot from an earlier edit confirms nothing.
        case.label(ROLLOUT_LABEL, "changing");
        case.set_layout(WITH_TYPO);
        for _ in 0..2 {
            let decision = case.step_and_label();
            assert_eq!((changes_hardware(&decision), withheld(&decision)), (false, None));
            assert!(decision.status.condition().message.contains(r#"GPU 0 is "NVIDIA H100 80GB HBM3""#));
        }
        let labels =
            [ROLLOUT_LABEL, ROLLOUT_WAIT_LABEL, UNMATCHED_LABEL].map(|key| case.node().labels[key].clone());
        assert_eq!(labels, ["waiting", "unconfirmed", "0"]);
        confirm(&mut case);
        assert!(changes_hardware(&case.step()));
    }
}

#[test]
fn removing_an_entry_or_adding_one_for_other_gpus_needs_no_confirmation() {
    for entries in
        ["{}", r#"{select: {product: "*B200*"}}, {select: {product: "*H100*"}, mig: {3g.40gb: 2}}, {}"#]
    {
        let mut case = Case::with_layout(BY_PRODUCT);
        case.set_layout(entries);
        assert!(changes_hardware(&case.step()), "{entries}");
    }
}
