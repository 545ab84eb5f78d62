//! Tables of a layout's nodes, and of the slots and the status that follow.

use gpuwright_api::{
    LAYOUT_LABEL, LAYOUT_REVISION_LABEL, LAYOUT_STATE_LABEL, ROLLOUT_LABEL, ROLLOUT_WAIT_LABEL, Reason,
    UNMATCHED_LABEL,
};
use gpuwright_kube::crd::{GpuLayout, GpuLayoutSpec, MaxUnavailable};
use k8s_openapi::jiff::Timestamp;

use super::slots::{budget, groups};
use super::status::status;
use crate::cluster::{NodeView, Unconfigured};

const NOW: Timestamp = Timestamp::constant(3600, 0);

/// | Letter | The node |
/// |---|---|
/// | `w`, `b`, `u`, `d` | Waits for a slot, and is idle, busy, unconfirmed or down |
/// | `s` | Waits for a slot, and does not say whether it is idle |
/// | `c`, `h`, `a` | Has a slot, and is changing, waits for a holder or is absent |
/// | `f` | Has failed in its slot |
/// | `r`, `n`, `x`, `o` | Is ready; the same with an unmatched entry; has failed without a slot; has the old revision |
///
/// With a capital letter it has been so for an hour.
fn node(letter: char) -> NodeView {
    let since = Some(if letter.is_uppercase() { Timestamp::UNIX_EPOCH } else { NOW });
    let letter = letter.to_ascii_lowercase();
    let (slot, state) = match letter {
        'w' | 'b' | 'u' | 'd' | 's' => ("waiting", "pending"),
        'c' | 'h' | 'a' => ("changing", "pending"),
        'f' => ("failed", "failed"),
        'x' => ("", "failed"),
        _ => ("", "success"),
    };
    let wait = match letter {
        'w' | 'd' => "idle",
        'b' => "busy",
        'u' => "unconfirmed",
        _ => "",
    };
    let revision = if letter == 'o' { "u-1" } else { "u-2" };
    let labels = [
        (LAYOUT_LABEL, "a"),
        (ROLLOUT_LABEL, slot),
        (ROLLOUT_WAIT_LABEL, wait),
        (LAYOUT_STATE_LABEL, state),
        (LAYOUT_REVISION_LABEL, revision),
    ];
    let unmatched = "un".contains(letter).then_some((UNMATCHED_LABEL, "0"));
    let reason = Some(if letter == 'h' { Reason::WaitingForHolder } else { Reason::Rebooting });
    NodeView {
        labels: labels
            .into_iter()
            .chain(unmatched)
            .map(|(key, value)| (key.to_owned(), value.to_owned()))
            .collect(),
        unconfigured: Some(Unconfigured { reason, text: String::new(), since }),
        is_down: "da".contains(letter),
        down_since: since,
        ..NodeView::default()
    }
}

fn layout(max_unavailable: &str) -> GpuLayout {
    let max_unavailable = match max_unavailable.parse() {
        Ok(count) => MaxUnavailable::Count(count),
        Err(_) => MaxUnavailable::Share(max_unavailable.to_owned()),
    };
    let mut layout = GpuLayout::new(
        "a",
        GpuLayoutSpec { max_unavailable: Some(max_unavailable), ..GpuLayoutSpec::default() },
    );
    layout.metadata.uid = Some("u-x".to_owned());
    layout.metadata.generation = Some(2);
    layout
}

#[test]
fn slots_fill_the_budget_pass_over_nodes_that_are_down_and_stop_at_a_failure() {
    for (letters, max_unavailable, next, reason) in [
        ("wwwww", "2", "0 1", "Progressing"),
        ("rcdww", "50%", "3", "Progressing"),
        ("wwwww", "1%", "0", "Progressing"),
        ("ccwww", "1", "", "Progressing"),
        ("frwww", "100%", "", "Stopped"),
        ("frrrr", "1", "", "NodesFailed"),
        ("rwwww", "0%", "", "Paused"),
        ("rrrro", "1", "", "Progressing"),
        ("rrrrr", "1", "", "Applied"),
        // Only a failure that the edit caused stops it.
        ("xwwww", "1", "1", "NodesFailed"),
        // Idle nodes go first, also past a node that waits for a pod.
        ("bbwww", "1", "2", "Progressing"),
        ("bbrrr", "1", "0", "Progressing"),
        ("hbwww", "1", "2", "Progressing"),
        ("hssss", "1", "", "Progressing"),
        ("rssss", "1", "1", "Progressing"),
        ("hbwww", "0", "", "Paused"),
        // A slot ends when its node has waited, or been away, for long.
        ("hbbrr", "1", "", "Progressing"),
        ("Hbbrr", "1", "1", "Progressing"),
        ("awwww", "1", "", "Progressing"),
        ("Awwww", "1", "1", "Progressing"),
        // An entry that has stopped matching needs a confirmation, unless it matches on some node.
        ("uuunn", "100%", "", "NeedsConfirmation"),
        ("uuunr", "2", "0 1", "Progressing"),
    ] {
        let nodes: Vec<_> = letters.chars().map(node).collect();
        let group = &groups(["0", "1", "2", "3", "4"].into_iter().zip(&nodes))[&Some("a")];
        let layout = layout(max_unavailable);
        let granted: Vec<_> =
            group.next(budget(&layout), true, NOW).into_iter().map(|(name, _)| name).collect();
        assert_eq!(granted.join(" "), next, "{letters}");
        assert_eq!(status(&layout, group, None, NOW).conditions[0].reason, reason, "{letters}");
    }
}

#[test]
fn a_condition_keeps_its_time_until_it_flips() {
    let mut layout = layout("1");
    for (letter, second, since) in [('w', 1, "00:00:01Z"), ('c', 2, "00:00:01Z"), ('r', 3, "00:00:03Z")] {
        let node = node(letter);
        let group = &groups([("0", &node)].into_iter())[&Some("a")];
        let status = status(&layout, group, None, Timestamp::new(second, 5000).unwrap());
        assert_eq!(status.conditions[0].last_transition_time, format!("1970-01-01T{since}"));
        layout.status = Some(status);
    }
}

#[test]
fn a_busy_node_gets_no_slot_before_the_others_have_had_time_to_ask() {
    let nodes = [node('b'), node('o')];
    let group = &groups(["0", "1"].into_iter().zip(&nodes))[&Some("a")];
    assert!(group.next(budget(&layout("1")), false, NOW).is_empty());
}
