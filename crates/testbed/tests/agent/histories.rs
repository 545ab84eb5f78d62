//! The seeded histories, and proof that their checker can fail.

use gpuwright_testbed::InjectedBug;
use gpuwright_testbed::history::play;

fn play_all(seeds: std::ops::Range<u64>) {
    let failures: Vec<_> =
        seeds.filter_map(|seed| play(seed, None).err()).map(|error| format!("{error:#}")).collect();
    assert!(failures.is_empty(), "{} histories failed:\n{}", failures.len(), failures.join("\n"));
}

#[test]
fn two_hundred_histories_keep_every_promise_and_converge() {
    play_all(0..200);
}

#[test]
#[ignore = "takes minutes; `cargo xtask test --full` runs it"]
fn eighteen_hundred_more_histories_keep_every_promise_and_converge() {
    play_all(200..2000);
}

fn assert_caught(injected_bug: InjectedBug, violation: &str) {
    let is_caught =
        |seed| play(seed, Some(injected_bug)).is_err_and(|error| format!("{error:#}").contains(violation));
    assert!((0..300).any(is_caught), "the checker never said {violation:?}");
}

#[test]
fn the_checker_catches_a_held_device_being_destroyed() {
    assert_caught(InjectedBug::HideHolders, "a held device was disturbed");
}

#[test]
fn the_checker_catches_a_pod_being_lost() {
    assert_caught(InjectedBug::IgnoreFence, "was lost");
}

#[test]
fn the_checker_catches_a_false_success() {
    assert_caught(InjectedBug::FalseSuccess, "success was written although");
}

#[test]
fn the_checker_catches_a_cordoned_gpu_being_offered() {
    assert_caught(InjectedBug::HideCordons, "which is cordoned");
}

#[test]
fn the_checker_catches_healing_without_a_slot() {
    assert_caught(InjectedBug::ForgeSlots, "or a fault and a slot");
}

#[test]
fn a_seed_replays_exactly() {
    let outcome = |seed| play(seed, None).map_err(|error| format!("{error:#}"));
    for seed in 0..40 {
        assert_eq!(outcome(seed), outcome(seed), "seed {seed}");
    }
}
