use gpuwright_api::{NOT_READY_TAINT, PLUGIN_CONFIG_LABEL, UNREGISTERED_TAINT};

use super::*;

const GPU: &str = "nvidia.com/gpu";

pub fn shared(method: &str, name: &str, replicas: u32) -> String {
    format!("sharing: {{{method}: {{resources: [{{name: {name}, replicas: {replicas}}}]}}}}")
}

pub fn sliced(replicas: u32) -> String {
    shared("timeSlicing", "gpu", replicas)
}

pub async fn serving(gpus: &str, config: &str) -> Result<World> {
    let world = World::new(Setup::new(gpus))?;
    world.set_plugin_configs(&[("default", config)]);
    world.start_agent();
    world.reports(Reason::Configured).await?;
    Ok(world)
}

pub async fn offers(world: &World, offer: &str) -> Result<gpuwright_agent::NodeView> {
    world.node_until(offer, |node| node.offer() == offer && !node.is_fenced()).await
}

#[tokio::test(start_paused = true)]
async fn a_label_at_any_moment_ends_at_its_count_on_one_registration() -> Result<()> {
    for delay in (0..40).chain((40..2000).step_by(37)) {
        let world = World::new(Setup { seed: delay, ..Setup::new("a10g") })?;
        world.set_plugin_configs(&[("default", ""), ("two", &sliced(2)), ("four", &sliced(4))]);
        world.start_agent();
        for key in ["four", "two", "default", "four"].into_iter().take(if delay % 2 == 0 { 1 } else { 4 }) {
            sleep(Duration::from_millis(delay)).await;
            world.label(PLUGIN_CONFIG_LABEL, Some(key)).await?;
        }
        pass(15).await;
        assert_eq!(
            (world.reports(Reason::Configured).await?.offer().as_str(), world.registrations()),
            ("gpu=4", 1)
        );
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn nothing_happens_under_karpenters_taint_and_the_start_up_taint_goes_last() -> Result<()> {
    let world = World::new(Setup { slowest_call_ms: 300, ..Setup::new(H100) })?;
    [UNREGISTERED_TAINT, NOT_READY_TAINT].iter().for_each(|key| world.taint(key, true));
    world.start_agent();
    pass(60).await;
    assert_eq!((world.writes(), world.registrations()), (0, 0));
    world.select("all-1g.10gb").await?;
    world.taint(UNREGISTERED_TAINT, false);
    assert_eq!(
        world.node_until("the taint to go", |node| node.taints.is_empty()).await?.offer(),
        "mig-1g.10gb=7"
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_edit_changes_the_count_under_a_running_pod_and_a_bad_one_changes_nothing() -> Result<()> {
    let world = serving("t4", &sliced(4)).await?;
    world.create_pod("first", GPU).await?;
    let device = world.device_of("first").await?;
    world.set_plugin_configs(&[("default", &sliced(8)), ("broken", "sharing: [")]);
    world
        .node_until("eight", |node| {
            node.offer() == "gpu=8" && node.label("nvidia.com/gpu.replicas") == Some("8")
        })
        .await?;

    world.set_plugin_configs(&[("default", &sliced(0))]);
    assert_says(
        &world.reports(Reason::InvalidPluginConfig).await?,
        &["default:1", "replicas must be", "keeps serving"],
    );
    world.label(PLUGIN_CONFIG_LABEL, Some("absent")).await?;
    world.terminate_agent().await?;
    world.start_agent();
    world
        .node_until("the cause", |node| {
            node.message().contains("no plugin config \"absent\"; the keys are default")
        })
        .await?;
    offers(&world, "gpu=8").await?;
    assert_eq!(world.device_of("first").await?, device);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_held_gpu_gets_no_second_owner_on_the_way_to_shared_or_back() -> Result<()> {
    let world = serving("t4:2", "").await?;
    world.create_pod("whole", GPU).await?;
    let held = world.device_of("whole").await?;
    world.set_plugin_configs(&[("default", &sliced(3))]);
    assert_says(&world.reports(Reason::WaitingForHolder).await?, &["pod default/whole"]);
    for name in ["a", "b", "c"] {
        world.create_pod(name, GPU).await?;
        assert_ne!(world.device_of(name).await?.physical(), held);
    }
    world.create_pod("d", GPU).await?;
    world.delete_pod("whole").await?;
    assert_eq!(world.device_of("d").await?.physical(), held);

    world.set_plugin_configs(&[("default", "")]);
    world.reports(Reason::WaitingForHolder).await?;
    world.create_pod("next", GPU).await?;
    for name in ["a", "b", "c", "d"] {
        world.delete_pod(name).await?;
    }
    assert!(!world.device_of("next").await?.is_replica());
    assert_eq!(world.reports(Reason::Configured).await?.offer(), "gpu=2");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_list_too_large_for_the_kubelet_is_refused_with_the_count_that_fits() -> Result<()> {
    let world = serving("a100-sxm4-40gb:8", &sliced(2)).await?;
    world.set_plugin_configs(&[("default", &sliced(16384))]);
    let node = world.reports(Reason::InvalidPluginConfig).await?;
    assert_says(&node, &["16384 replicas of nvidia.com/gpu", "at most 7841"]);
    assert_eq!(node.offer(), "gpu=16");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn mps_replicas_are_offered_only_while_the_daemon_answers() -> Result<()> {
    let world = World::new(Setup::new("a100-sxm4-40gb,gb10"))?;
    world.set_plugin_configs(&[("default", &shared("mps", "gpu", 4))]);
    world.start_agent();
    world.node_until("the cause", |node| node.message().contains("no MPS control daemon answers")).await?;
    assert_eq!(world.reports(Reason::WaitingForMps).await?.offer(), "");
    let daemon = world.mps().into_values().next().unwrap();
    assert_eq!(
        daemon.gpus.values().filter_map(|gpu| gpu.memory_limit_mib).collect::<Vec<_>>(),
        [10240],
        "the GB10 has no size"
    );

    world.supervise_mps(true);
    assert_eq!(world.reports(Reason::Configured).await?.offer(), "gpu=8");
    world.supervise_mps(false);
    offers(&world, "").await.map(drop)
}

#[tokio::test(start_paused = true)]
async fn a_gpu_joins_and_leaves_mps_only_while_no_pod_has_it() -> Result<()> {
    let world = serving("t4", &sliced(4)).await?;
    world.supervise_mps(true);
    for (pod, config, served) in [("sliced", shared("mps", "gpu", 4), [0, 1]), ("client", sliced(4), [1, 0])]
    {
        world.create_pod(pod, GPU).await?;
        world.device_of(pod).await?;
        world.set_plugin_configs(&[("default", &config)]);
        world.reports(Reason::WaitingForHolder).await?;
        world.terminate_agent().await?;
        world.start_agent();
        pass(30).await;
        assert_eq!(world.mps().len(), served[0]);
        world.delete_pod(pod).await?;
        assert_eq!(
            (world.reports(Reason::Configured).await?.offer().as_str(), world.mps().len()),
            ("gpu=4", served[1])
        );
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn cdi_specs_come_before_the_offer_and_keep_the_names_that_pods_use() -> Result<()> {
    let by =
        |ids: &str| format!("flags: {{plugin: {{deviceListStrategy: cdi-cri, deviceIDStrategy: {ids}}}}}");
    let world = World::new(Setup::new("t4:2"))?;
    world.set_plugin_configs(&[("default", &by("index"))]);
    world.lose_driver_files(Some("libcuda is not in /usr/lib64"));
    world.start_agent();
    let node = world.reports(Reason::DriverFilesMissing).await?;
    assert_eq!((node.message(), node.offer().as_str()), ("libcuda is not in /usr/lib64", ""));
    world.lose_driver_files(None);
    offers(&world, "gpu=2").await?;
    assert_eq!(world.cdi_names(), ["0", "1"]);

    world.create_pod("old", GPU).await?;
    world.device_of("old").await?;
    world.set_plugin_configs(&[("default", &by("uuid"))]);
    world
        .until("the new names beside the held one", |world| {
            world.cdi_names().len() == 3 && world.cdi_names()[1] == "0"
        })
        .await?;
    world.delete_pod("old").await?;
    world.until("the old name to go", |world| world.cdi_names().len() == 2).await
}
