//! `powerLimit` and `clocks`.

use std::time::Duration;

use anyhow::Result;
use gpuwright_api::{ROLLOUT_WAIT_LABEL, Reason};
use gpuwright_model::ClockRange;
use gpuwright_testbed::{NodeSummary, Setup, StateFault, TestNode, World};

use crate::helpers::*;

const TUNED: &str = "{powerLimit: 500W, clocks: {min: 600, max: 1500}}";
const AS_TUNED: (u32, Option<ClockRange>) = (500, Some(ClockRange { min: 600, max: 1500 }));

fn tuning(world: &World) -> (u32, Option<ClockRange>) {
    world.machine(|machine| (machine.gpus[0].power_limit().watts(), machine.gpus[0].locked_clocks))
}

async fn wait_for_tuning(world: &World, wanted: (u32, Option<ClockRange>)) -> Result<()> {
    world.until(&format!("{wanted:?}"), |world| tuning(world) == wanted).await?;
    world.reports(Reason::Configured).await.map(drop)
}

#[tokio::test(start_paused = true)]
async fn they_need_no_drain_and_removing_one_restores_what_was_there_before() -> Result<()> {
    let world = with_layout(Setup::new(H100), "{}").await?;
    world.machine(|machine| machine.gpus[0].power_limit_milliwatts = Some(650_000));
    run_pod(&world, "train", GPU).await?;
    set_layout(&world, TUNED);
    wait_for_tuning(&world, AS_TUNED).await?;
    world.check_quiet().await?;

    restart_agent(&world).await?;
    set_layout(&world, "{powerLimit: 400W}");
    wait_for_tuning(&world, (400, None)).await?;
    set_layout(&world, "{}");
    wait_for_tuning(&world, (650, None)).await?;
    assert!(is_running(&world, "train") && world.node().offer() == "gpu=1");

    run_for(10).await;
    world.machine(|machine| machine.gpus[0].power_limit_milliwatts = Some(300_000));
    run_for(600).await;
    assert_eq!(tuning(&world), (300, None));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn they_return_after_a_reboot_a_driver_reload_and_a_change_by_hand() -> Result<()> {
    let world = with_layout(Setup::new(H100), TUNED).await?;
    world.reboot();
    wait_for_tuning(&world, AS_TUNED).await?;
    world.restart_driver(Duration::from_secs(10)).await;
    wait_for_tuning(&world, AS_TUNED).await?;
    world.drift(|machine| machine.gpus[0].locked_clocks = None);
    wait_for_tuning(&world, AS_TUNED).await
}

#[tokio::test(start_paused = true)]
async fn a_value_outside_the_gpus_range_is_refused_with_the_range_and_changes_nothing() -> Result<()> {
    let world = with_layout(Setup::new(H100), TUNED).await?;
    for (entry, cause) in [
        ("{mig: {1g.10gb: 7}, powerLimit: 900W}", "allows 200W to 700W"),
        ("{clocks: {min: 600, max: 2500}}", "allows 345 to 1980 MHz"),
        ("{powerLimit: 500}", "with the unit W"),
        ("{clocks: {min: 900, max: 600}}", "min cannot be above max"),
    ] {
        set_layout(&world, entry);
        wait_for_message(&world, cause).await?;
        run_for(30).await;
        assert_eq!((tuning(&world), world.node().offer().as_str()), (AS_TUNED, "gpu=1"));
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_edit_waits_for_its_rollout_slot_and_not_behind_idle_nodes() -> Result<()> {
    let world = with_layout(Setup::new(H100), "{}").await?;
    run_pod(&world, "train", GPU).await?;
    world.set_layout("a", Some(TUNED), true);
    let node = world.reports(Reason::WaitingForTurn).await?;
    assert_eq!((node.label(ROLLOUT_WAIT_LABEL), tuning(&world)), (Some("idle"), (700, None)));
    world.grant_rollout_slots();
    wait_for_tuning(&world, AS_TUNED).await
}

#[tokio::test(start_paused = true)]
async fn nothing_is_set_while_the_earlier_limit_cannot_be_recorded() -> Result<()> {
    let world = with_layout(Setup::new(H100), "{}").await?;
    world.set_state_fault(Some(StateFault::Full));
    set_layout(&world, TUNED);
    run_for(120).await;
    assert_eq!(tuning(&world), (700, None));
    world.set_state_fault(None);
    wait_for_tuning(&world, AS_TUNED).await
}
