//! Pods and processes that hold devices during a change.

use super::*;

/// Keeps the node supplied with short pods.
fn queue(world: &World, count: usize) {
    for number in 0..count {
        let lifetime = Some(Duration::from_millis(1000 + 370 * (number as u64 % 7)));
        world.add_pod(&format!("job-{number:03}"), PodSpec { lifetime, ..pod(SMALL) });
    }
}

fn count_pods(world: &World, status: PodState) -> usize {
    world.pods().iter().filter(|(_, other)| *other == status).count()
}

#[tokio::test(start_paused = true)]
async fn a_node_with_a_queue_of_pods_still_drains() -> Result<()> {
    for seed in 0..10 {
        let world = with_mig_config(Setup { seed, ..Setup::new(H100) }, "all-1g.10gb").await?;
        queue(&world, 200);
        world.until("a full node", |world| count_pods(world, PodState::Running) >= 4).await?;
        world.reach("all-balanced").await?;
        assert!(count_pods(&world, PodState::Unscheduled) > 100, "the change waited for the queue to empty");
        assert_eq!(count_pods(&world, PodState::Lost), 0);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_upgrade_under_a_queue_of_pods_loses_none() -> Result<()> {
    let world = with_mig_config(Setup::new(H100), "all-1g.10gb").await?;
    queue(&world, 300);
    for _ in 0..20 {
        run_for(2).await;
        world.terminate_agent().await?;
        assert!(world.node().taints.is_empty());
        run_for(3).await;
        world.start_agent();
    }
    assert!(count_pods(&world, PodState::Ended) > 20);
    assert_eq!(count_pods(&world, PodState::Lost), 0);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_holder_that_only_the_checkpoint_shows_survives_kubelet_restarts() -> Result<()> {
    let world = with_mig_config(Setup::new(H100), "all-1g.10gb").await?;
    world.add_pod("init", PodSpec { in_init_container: true, ..pod(SMALL) });
    let device = world.device_of("init").await?;
    world.select("all-7g.80gb").await?;
    for _ in 0..3 {
        assert_message_has(&world.reports(Reason::WaitingForHolder).await?, &["pod default/init"]);
        world.restart_kubelet();
        run_for(20).await;
    }
    assert_eq!(world.device_of("init").await?, device);
    world.delete_pod("init").await?;
    world.reports(Reason::Configured).await.map(drop)
}

#[tokio::test(start_paused = true)]
async fn a_later_plugin_is_named_while_it_offers_devices_and_succeeded_once_it_leaves() -> Result<()> {
    let world = with_mig_config(Setup::new(H100), "all-1g.10gb").await?;
    let before = world.registrations();
    world.replace_device_list(SMALL, 2);
    assert_message_has(&world.reports(Reason::WaitingForKubelet).await?, &["another device plugin"]);
    run_for(30).await;
    assert_eq!(world.registrations(), before);

    world.replace_device_list(SMALL, 0);
    assert_eq!(world.reports(Reason::Configured).await?.offer(), "mig-1g.10gb=7");
    assert_eq!(world.registrations(), before + 1);
    world.check_quiet().await
}

#[tokio::test(start_paused = true)]
async fn the_process_of_a_pod_deleted_by_force_is_waited_for() -> Result<()> {
    let world = with_mig_config(Setup::new(H100), "all-1g.10gb").await?;
    world.add_pod("stubborn", PodSpec { has_process: true, ..pod(SMALL) });
    world.device_of("stubborn").await?;
    world.select("all-7g.80gb").await?;
    world.reports(Reason::WaitingForHolder).await?;
    world.force_delete_pod("stubborn");
    world
        .node_until("the process alone", |node| {
            node.message().contains("waits for process") && !node.message().contains("pod")
        })
        .await?;
    assert_eq!(creates_and_destroys(&world).1, 0);
    world.reports(Reason::Configured).await.map(drop)
}

#[tokio::test(start_paused = true)]
async fn a_newer_config_replaces_one_that_waits() -> Result<()> {
    let world = with_mig_config(Setup::new(H100), "all-1g.10gb").await?;
    run_pod(&world, "long", SMALL).await?;
    world.select("all-7g.80gb").await?;
    world.reports(Reason::WaitingForHolder).await?;
    assert_eq!(world.reach("all-1g.10gb").await?.offer(), "mig-1g.10gb=7");
    assert_eq!(creates_and_destroys(&world).1, 0);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn eviction_is_opt_in_spares_pods_that_fit_and_respects_budgets() -> Result<()> {
    let world = with_mig_config(Setup::new(H100), "all-1g.10gb").await?;
    for name in ["a", "b", "c"] {
        world.add_pod(name, PodSpec { protected: true, ..pod(SMALL) });
        world.device_of(name).await?;
    }
    world.select("all-balanced").await?;
    assert_message_has(&world.reports(Reason::WaitingForHolder).await?, &["pod default/c"]);
    run_for(60).await;
    assert!(!world.node().message().contains("budget"), "nothing was tried");

    world.allow_eviction(Some(true));
    world.node_until("the refusal", |node| node.message().contains("disruption budget")).await?;
    for name in ["a", "b", "c"] {
        world.protect_pod(name, false);
    }
    world.reports(Reason::Configured).await?;
    assert_eq!(count_pods(&world, PodState::Running), 2);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_device_that_the_kubelet_has_lost_track_of_gets_no_second_pod() -> Result<()> {
    for (config, resource, pods) in [("all-disabled", GPU, 3), ("all-1g.10gb", SMALL, 21)] {
        let world =
            World::started(Setup { kubelet_loses_reservations: true, ..Setup::new("h100-sxm-80gb:3") })?;
        world.reach(config).await?;
        let mut devices = std::collections::BTreeSet::new();
        for number in 0..pods {
            let name = format!("pod-{number}");
            world.create_pod(&name, resource).await?;
            devices.insert(world.device_of(&name).await?);
        }
        assert_eq!(devices.len(), pods);
        world.check_promises()?;
        world.kill_agent();
    }
    Ok(())
}
