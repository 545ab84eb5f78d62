//! The fence: free devices are withdrawn without losing a pod, and without holding other pods back.

use gpuwright_api::{LEFTOVER_TAINT, MIG_CONFIG_LABEL, STARTUP_TAINTS};
use tokio::time::Instant;

use super::*;

/// GPU 0 keeps its instances, under the name that GPU 1's have too.
const CONFIGS: &str = "
version: v1
mig-configs:
  small: [{devices: all, mig-enabled: true, mig-devices: {1g.10gb: 7}}]
  mixed:
    - {devices: [0], mig-enabled: true, mig-devices: {1g.10gb: 7}}
    - {devices: [1], mig-enabled: true, mig-devices: {7g.80gb: 1}}
";

const ONE_KEPT_CONFIGS: &str = "
version: v1
mig-configs:
  small:
    - {devices: [0], mig-enabled: true, mig-devices: {1g.10gb: 1}}
    - {devices: [1], mig-enabled: true, mig-devices: {1g.10gb: 7}}
  mixed:
    - {devices: [0], mig-enabled: true, mig-devices: {1g.10gb: 1}}
    - {devices: [1], mig-enabled: true, mig-devices: {7g.80gb: 1}}
";

async fn start(setup: Setup) -> Result<World> {
    let world = World::new(setup)?;
    world.set_configs(Some(CONFIGS));
    world.start_agent();
    world.reach("small").await?;
    run_for(10).await;
    Ok(world)
}

fn two_gpus() -> Setup {
    Setup::new("h100-sxm-80gb:2")
}

async fn time_of_change(world: &World) -> Result<Duration> {
    let start = Instant::now();
    world.reach("mixed").await?;
    Ok(start.elapsed())
}

/// Keeps more short pods waiting than there are devices.
async fn supply_pods(world: &World, lifetime: Duration) {
    for number in 0.. {
        let waiting = world.pods().iter().filter(|(_, status)| *status == PodState::Unscheduled).count();
        if waiting < 12 {
            let lifetime = Some(lifetime);
            world.add_pod(&format!("pod-{number}"), PodSpec { lifetime, ..pod(SMALL) });
        }
        sleep(Duration::from_millis(50)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn changes_finish_under_steady_demand_and_lose_no_pod_to_a_slow_scheduler_or_a_busy_kubelet()
-> Result<()> {
    for (slowest_binding_ms, status_seconds) in [(70, 10), (700, 10), (2500, 10), (70, 1)] {
        for seed in 0..3 {
            let status_period = Duration::from_secs(status_seconds);
            let world = start(Setup { seed, slowest_binding_ms, status_period, ..two_gpus() }).await?;
            let changes = async {
                for _ in 0..3 {
                    run_for(5).await;
                    let time = time_of_change(&world).await?;
                    assert!(
                        time < Duration::from_secs(60),
                        "{time:?} with {slowest_binding_ms} ms, seed {seed}"
                    );
                    run_for(3).await;
                    world.reach("small").await?;
                }
                world.check_promises()
            };
            tokio::select! {
                outcome = changes => outcome?,
                () = supply_pods(&world, Duration::from_millis(500)) => {}
            }
            assert!(world.pods().iter().filter(|(_, status)| *status == PodState::Ended).count() > 20);
            assert!(world.pods().iter().all(|(_, status)| *status != PodState::Lost));
            world.kill_agent();
        }
    }
    Ok(())
}

/// The change starts at every point of the kubelet's period, so that one withdrawal falls between a count and its write.
#[tokio::test(start_paused = true)]
async fn no_pod_is_lost_to_a_count_that_the_kubelet_took_before_the_withdrawal_and_wrote_after_it()
-> Result<()> {
    for delay_ms in (0..11_000).step_by(500) {
        let world = start(Setup { status_write_time: Duration::from_millis(700), ..two_gpus() }).await?;
        sleep(Duration::from_millis(delay_ms)).await;
        world.select("mixed").await?;
        // Seven get the devices that stay, and the others wait.
        sleep(Duration::from_millis(50)).await;
        for number in 0..10 {
            let lifetime = Some(Duration::from_secs(20));
            world.add_pod(&format!("pod-{number}"), PodSpec { lifetime, ..pod(SMALL) });
        }
        wait_for_offer(&world, "mig-1g.10gb=7 mig-7g.80gb=1").await?;
        run_for(2).await;
        assert!(world.pods().iter().all(|(_, status)| *status != PodState::Lost), "after {delay_ms} ms");
        world.kill_agent();
    }
    Ok(())
}

/// The count then rises each time that the kept device is free, and each rise starts the wait again.
#[tokio::test(start_paused = true)]
async fn no_pod_is_lost_to_a_slow_scheduler_when_a_single_device_keeps_the_name() -> Result<()> {
    for seed in 0..6 {
        let world = World::new(Setup { seed, slowest_binding_ms: 2500, ..two_gpus() })?;
        world.set_configs(Some(ONE_KEPT_CONFIGS));
        world.start_agent();
        let changes = async {
            for config in ["small", "mixed"].into_iter().cycle().take(20) {
                world.reach(config).await?;
                run_for(3).await;
            }
            world.check_promises()
        };
        tokio::select! {
            outcome = changes => outcome?,
            () = supply_pods(&world, Duration::from_millis(30)) => {}
        }
        assert!(world.pods().iter().all(|(_, status)| *status != PodState::Lost), "seed {seed}");
        world.kill_agent();
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_fence_stands_for_as_long_as_a_pod_may_be_on_its_way() -> Result<()> {
    type Prepare = fn(&World);
    let table: [(&str, Prepare, _); 5] = [
        ("no pod", |_| (), 0.1..0.5),
        ("a pod for another resource", |world| world.add_pod("other", pod(GPU)), 0.1..0.5),
        (
            "a pod that was admitted without a device",
            |world| world.add_bound_pod("early", pod(SMALL), PodState::Admitted),
            0.1..0.5,
        ),
        (
            "a pod that has just ended",
            |world| world.add_pod("short", PodSpec { lifetime: Some(Duration::ZERO), ..pod(SMALL) }),
            1.0..2.5,
        ),
        (
            "a nominated pod",
            |world| world.add_pod("gang", PodSpec { is_nominated: true, ..pod(SMALL) }),
            30.0..35.0,
        ),
    ];
    for (situation, prepare, seconds) in table {
        let world = start(Setup { status_period: Duration::from_secs(3600), ..two_gpus() }).await?;
        prepare(&world);
        run_for(10).await;
        let time = time_of_change(&world).await?.as_secs_f64();
        assert!(seconds.contains(&time), "{situation}: {time} s");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_stream_of_pods_that_name_the_node_does_not_hold_a_change_up() -> Result<()> {
    let world = start(two_gpus()).await?;
    let stream = async {
        for number in 0.. {
            let spec = PodSpec { lifetime: Some(Duration::ZERO), ..pod(SMALL) };
            world.add_bound_pod(&format!("named-{number:04}"), spec, PodState::Bound);
            sleep(Duration::from_millis(400)).await;
        }
    };
    tokio::select! {
        time = time_of_change(&world) => assert!(time? < Duration::from_secs(20)),
        () = stream => {}
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_kill_at_any_call_of_a_change_leaves_no_taint_and_the_next_agent_finishes() -> Result<()> {
    for calls in 0..60 {
        let world = start(two_gpus()).await?;
        world.add_pod("waiting", PodSpec { lifetime: Some(Duration::ZERO), ..pod(SMALL) });
        run_for(5).await;
        world.kill_agent_after(Some(calls));
        world.select("mixed").await?;
        world.until("the kill", |world| !world.agent_is_running()).await?;
        world.add_pod("plain", PodSpec::default());
        world
            .until("a pod without a GPU", |world| {
                world.pods().contains(&("plain".to_owned(), PodState::Running))
            })
            .await?;
        world.start_agent();
        wait_for_offer(&world, "mig-1g.10gb=7 mig-7g.80gb=1").await?;
        world.check_promises()?;
        world.kill_agent();
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_taint_of_an_earlier_version_is_removed() -> Result<()> {
    let world = World::new(two_gpus())?;
    world.taint(LEFTOVER_TAINT, true);
    world.taint("theirs", true);
    world.start_agent();
    world.node_until("one taint", |node| node.taints.iter().eq(["theirs"])).await?;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn only_our_own_devices_lift_the_startup_taints() -> Result<()> {
    let world = World::new(two_gpus())?;
    for key in STARTUP_TAINTS {
        world.taint(key, true);
    }
    world.set_allocatable("vpc.amazonaws.com/efa", 4);
    set_layout(&world, "{hidden: true}");
    world.start_agent();
    run_for(30).await;
    assert_eq!(world.node().taints.len(), 2);
    set_layout(&world, "{}");
    world.node_until("no taint", |node| node.taints.is_empty()).await?;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_label_that_flaps_is_followed_at_first_and_again_once_it_rests() -> Result<()> {
    let world = start(two_gpus()).await?;
    let writes = world.writes();
    let events = world.events().len();
    for config in ["mixed", "small"].into_iter().cycle().take(151) {
        world.set_label(MIG_CONFIG_LABEL, Some(config));
        sleep(Duration::from_millis(400)).await;
    }
    assert_message_has(&world.node(), &["keeps changing"]);
    assert!(creates_and_destroys(&world).1 > 0, "the first change is made at once");
    assert!(world.writes() - writes < 60, "{} writes", world.writes() - writes);
    assert!(world.events().len() - events < 12, "{:?}", world.events());
    assert_eq!(world.reports(Reason::Configured).await?.offer(), "mig-1g.10gb=7 mig-7g.80gb=1");
    world.check_quiet().await
}
