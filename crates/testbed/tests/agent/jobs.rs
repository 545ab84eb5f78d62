//! Deploy labels, rivals, and the operator's policy.

use gpuwright_api::MANAGED_LABEL;
use gpuwright_model::{MigStrategy, NodePolicy};

use super::sharing::offers;
use super::*;

async fn deploy(world: &World, job: &str, value: Option<&str>) -> Result<()> {
    world.label(&format!("nvidia.com/gpu.deploy.{job}"), value).await
}

#[tokio::test(start_paused = true)]
async fn false_or_a_paused_value_switches_off_that_one_job() -> Result<()> {
    for value in ["false", "paused-for-driver-upgrade", "paused-for-mig-change"] {
        let world = at(Setup::new("a30"), "all-1g.6gb").await?;
        pass(1).await;
        deploy(&world, "device-plugin", Some(value)).await?;
        offers(&world, "").await?;
        let node = world.reach("all-2g.12gb").await?;
        assert_eq!((node.offer().as_str(), node.label("nvidia.com/mig-2g.12gb.count")), ("", Some("2")));
        assert_says(&node, &["Switched off", "offering devices"]);

        deploy(&world, "mig-manager", Some(value)).await?;
        deploy(&world, "device-plugin", Some("true")).await?;
        world.select("all-4g.24gb").await?;
        pass(10).await;
        offers(&world, "mig-2g.12gb=2").await?;

        deploy(&world, "gpu-feature-discovery", Some(value)).await?;
        deploy(&world, "mig-manager", None).await?;
        assert_eq!(offers(&world, "mig-4g.24gb=1").await?.label("nvidia.com/mig-4g.24gb.count"), None);
        world.rests().await?;
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn on_a_managed_node_the_agent_takes_over_once_each_rival_has_gone() -> Result<()> {
    let world = World::new(Setup::new("a30"))?;
    world.label(MANAGED_LABEL, Some("true")).await?;
    world.select("all-1g.6gb").await?;
    for (job, app) in
        [("device-plugin", "nvidia-device-plugin-daemonset"), ("mig-manager", "nvidia-mig-manager")]
    {
        deploy(&world, job, Some("false")).await?;
        world.add_running_pod(app);
    }
    world.start_agent();
    for app in ["nvidia-device-plugin-daemonset", "nvidia-mig-manager"] {
        let node =
            world.node_until(app, |node| node.message().contains(&format!("pod default/{app}"))).await?;
        assert_eq!((node.state(), world.registrations(), calls(&world)), (None, 0, (0, 0)));
        world.force_delete_pod(app);
    }
    offers(&world, "mig-1g.6gb=4").await?;

    world.add_running_pod("nvidia-device-plugin-daemonset");
    offers(&world, "").await?;
    world.node_until("the rival to be named", |node| node.message().starts_with("Waiting for pod")).await?;
    world.rests().await
}

#[tokio::test(start_paused = true)]
async fn a_change_of_policy_is_followed_live_and_remembered_while_the_api_server_is_away() -> Result<()> {
    let world = at(Setup::new("a30"), "all-1g.6gb").await?;
    let mut policy = NodePolicy { format: 1, ..NodePolicy::default() };
    policy.plugin.mig_strategy = Some(MigStrategy::Single);
    world.set_policy(policy);
    offers(&world, "gpu=4").await?;
    world.rests().await?;

    let before = world.registrations();
    world.kill_agent();
    world.set_api(false);
    world.start_agent();
    pass(30).await;
    assert_eq!((world.node().offer().as_str(), world.registrations()), ("gpu=4", before + 1));
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_plugin_that_an_earlier_manager_left_paused_is_resumed() -> Result<()> {
    let world = World::new(Setup::new("a30"))?;
    deploy(&world, "device-plugin", Some("paused-for-mig-change")).await?;
    world.start_agent();
    assert_eq!(offers(&world, "gpu=1").await?.label("nvidia.com/gpu.deploy.device-plugin"), Some("true"));
    Ok(())
}
