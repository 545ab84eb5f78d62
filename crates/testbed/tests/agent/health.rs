use gpuwright_agent::Condition;
use gpuwright_model::{Fabric, GpuIndex};
use gpuwright_sim::Xid;

use super::sharing::{offers, serving, sliced};
use super::*;

/// NVIDIA's catalogue gives this Xid no action.
const UNCLASSIFIED: u32 = 61;
/// The last production driver that reports no recovery action, and the simulator's usual one, which does.
const DRIVERS: [&str; 2] = ["550.163.01", gpuwright_sim::DEFAULT_DRIVER];

async fn with_driver(gpus: &str, driver: &str) -> Result<World> {
    let world = World::new(Setup::new(gpus))?;
    world.machine(|machine| driver.clone_into(&mut machine.driver_version));
    world.start_agent();
    world.reports(Reason::Configured).await?;
    Ok(world)
}

/// Raises an Xid on one MIG device of the first GPU, and returns that device.
fn xid_on_instance(world: &World, position: usize, code: u32) -> gpuwright_model::DeviceId {
    world.machine(|machine| {
        let instance = machine.gpus[0].instances[position].clone();
        machine.raise_xid(Xid {
            gpu: GpuIndex(0),
            code,
            instance: Some((instance.id, instance.compute[0].id)),
        });
        instance.compute[0].uuid.clone()
    })
}

async fn reset_by_hand(world: &World) {
    world.cordon(&[&uuid(world, 0)]);
    pass(2).await;
    world.drift(|machine| machine.reset(GpuIndex(0))).unwrap();
    world.cordon(&[]);
}

fn xid(world: &World, gpu: u32, code: u32) {
    world.machine(|machine| machine.raise_xid(Xid { gpu: GpuIndex(gpu), code, instance: None }));
}

pub fn uuid(world: &World, gpu: usize) -> String {
    world.machine(|machine| machine.gpus[gpu].uuid.to_string())
}

pub async fn health(world: &World, reason: &str, parts: &[&str]) -> Result<()> {
    let says = |health: &Condition| {
        health.reason == reason && parts.iter().all(|part| health.message.contains(part))
    };
    world.node_until(reason, |node| node.health.as_ref().is_some_and(says)).await.map(drop)
}

pub async fn restart(world: &World) -> Result<()> {
    world.terminate_agent().await?;
    world.start_agent();
    pass(15).await;
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_lost_gpu_leaves_the_others_serving_before_and_after_a_restart() -> Result<()> {
    let world = serving("t4:4", "").await?;
    xid(&world, 3, 79);
    world.drift(|machine| machine.gpus[3].lost = true);
    for name in ["before", "after"] {
        offers(&world, "gpu=3").await?;
        health(&world, "GpuLost", &[&uuid(&world, 3), "0000:6e:00.0"]).await?;
        world.create_pod(name, "nvidia.com/gpu").await?;
        world.device_of(name).await?;
        restart(&world).await?;
    }
    world.reboot();
    pass(45).await;
    offers(&world, "gpu=4").await.map(drop)
}

#[tokio::test(start_paused = true)]
async fn a_passing_fault_ends_by_itself_and_one_that_repeats_only_by_hand() -> Result<()> {
    let world = serving("t4:2", "").await?;
    [13, 31, 43, 45, 68, 109].into_iter().for_each(|code| xid(&world, 0, code));
    world.rests().await?;

    world.create_pod("victim", "nvidia.com/gpu").await?;
    world.device_of("victim").await?;
    xid(&world, 0, UNCLASSIFIED);
    health(&world, "GpuFault", &[&uuid(&world, 0), "0000:1a:00.0", "Xid 61", "pod default/victim"]).await?;
    offers(&world, "gpu=1").await?;
    offers(&world, "gpu=2").await?;
    health(&world, "Healthy", &[]).await?;
    pass(1).await;
    let reasons: Vec<_> = world
        .events()
        .into_iter()
        .map(|event| event.reason)
        .filter(|reason| reason != "Configured")
        .collect();
    assert_eq!(reasons, ["GpuFault", "Healthy"]);

    world.delete_pod("victim").await?;
    xid(&world, 0, UNCLASSIFIED);
    health(&world, "GpuFault", &["after an earlier fault", "gpuwright.dev/cordon"]).await?;
    world.reboot();
    pass(3600).await;
    assert_eq!(world.node().offer(), "gpu=1");
    world.cordon(&[&uuid(&world, 0)]);
    pass(1).await;
    world.cordon(&[]);
    offers(&world, "gpu=2").await.map(drop)
}

#[tokio::test(start_paused = true)]
async fn a_memory_fault_outlasts_a_restart_and_ends_with_a_reset() -> Result<()> {
    for (driver, cause) in DRIVERS.into_iter().zip(["uncorrectable ECC", "the driver asks for a reset"]) {
        let world = with_driver("t4:2", driver).await?;
        world.machine(|machine| machine.gpus[1].ecc_errors = 2);
        xid(&world, 1, 48);
        health(&world, "GpuFault", &["Xid 48", cause]).await?;
        restart(&world).await?;
        pass(600).await;
        assert_eq!(world.node().offer(), "gpu=1");
        world.machine(|machine| machine.reset(GpuIndex(1))).unwrap();
        offers(&world, "gpu=2").await?;
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_xid_that_needs_a_reset_keeps_its_gpu_out_until_then() -> Result<()> {
    for driver in DRIVERS {
        for code in [46, 62, 110, 136, 143, 155, 156, 158] {
            let world = with_driver("t4", driver).await?;
            xid(&world, 0, code);
            pass(600).await;
            assert_eq!(world.node().offer(), "", "Xid {code} with {driver}");
            reset_by_hand(&world).await;
            offers(&world, "gpu=1").await?;
        }
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_xid_that_an_application_causes_takes_nothing_out_and_is_told_to_its_pod_once() -> Result<()> {
    let world = at(Setup::new(H100), "all-3g.40gb").await?;
    let mut pods = std::collections::BTreeMap::new();
    for name in ["first", "second"] {
        world.create_pod(name, "nvidia.com/mig-3g.40gb").await?;
        pods.insert(world.device_of(name).await?, name);
    }
    for _ in 0..3 {
        pass(90).await;
        let device = xid_on_instance(&world, 1, 94);
        pass(2).await;
        assert_eq!(world.node().offer(), "mig-3g.40gb=2");
        let [(pod, event)] = &world.pod_events()[..] else { panic!("{:?}", world.pod_events()) };
        assert_eq!((pod.as_str(), event.reason.as_str()), (pods[&device], "GpuApplicationError"));
        assert!(event.message.contains("Xid 94"), "{}", event.message);
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn the_drivers_verdict_outranks_the_catalogue_both_ways() -> Result<()> {
    let world = serving("t4", "").await?;
    xid(&world, 0, 119);
    world.machine(|machine| machine.gpus[0].recovery_action = 0);
    offers(&world, "").await?;
    offers(&world, "gpu=1").await?;

    xid(&world, 0, 109);
    world.machine(|machine| machine.gpus[0].recovery_action = 1);
    health(&world, "GpuFault", &["the driver asks for a reset"]).await?;
    pass(600).await;
    assert_eq!(world.node().offer(), "");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_contained_ecc_error_and_a_pending_row_remap_take_nothing_out() -> Result<()> {
    for driver in DRIVERS {
        let world = with_driver(A100, driver).await?;
        world.machine(|machine| {
            machine.gpus[0].ecc_errors = 1;
            machine.gpus[0].row_remap_pending = true;
        });
        xid(&world, 0, 63);
        world.rests().await?;
        assert_eq!(world.node().offer(), "gpu=1");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_gpu_that_needs_service_stays_out_while_mig_hides_that() -> Result<()> {
    let world = serving(H100, "").await?;
    world.machine(|machine| machine.gpus[0].row_remap_failed = true);
    health(&world, "GpuFault", &["needs service"]).await?;
    world.reach("all-1g.10gb").await?;
    restart(&world).await?;
    assert_eq!(
        (world.machine(layouts), world.node().offer()),
        (vec!["7 × 1g.10gb".to_owned()], String::new())
    );
    health(&world, "GpuFault", &["needs service"]).await
}

#[tokio::test(start_paused = true)]
async fn an_xid_on_a_mig_device_that_needs_a_reset_outlasts_a_new_layout() -> Result<()> {
    for driver in DRIVERS {
        for code in [48, 95, 119] {
            let world = with_driver(H100, driver).await?;
            world.reach("all-1g.10gb").await?;
            xid_on_instance(&world, 3, code);
            offers(&world, "").await?;
            world.reach("all-3g.40gb").await?;
            pass(600).await;
            assert_eq!(world.node().offer(), "");
            health(&world, "GpuFault", &[&format!("Xid {code}")]).await?;
            reset_by_hand(&world).await;
            offers(&world, "mig-3g.40gb=2").await?;
        }
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_xid_takes_every_replica_of_its_gpu_across_a_restart() -> Result<()> {
    let world = serving("t4:2", &sliced(4)).await?;
    xid(&world, 0, 79);
    offers(&world, "gpu=4").await?;
    restart(&world).await?;
    pass(600).await;
    assert_eq!(world.node().offer(), "gpu=4");
    let metrics = world.http("/metrics").1;
    for line in ["gpuwright_devices{resource=\"nvidia.com/gpu\",health=\"unhealthy\"} 4", "xid=\"79\"} 1"] {
        assert!(metrics.contains(line), "{metrics}");
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn an_xid_takes_exactly_the_instance_that_it_names_or_else_all() -> Result<()> {
    for struck in 0..7 {
        let world = at(Setup::new(H100), "all-1g.10gb").await?;
        let device = xid_on_instance(&world, struck, UNCLASSIFIED);
        offers(&world, "mig-1g.10gb=6").await?;
        for number in 0..6 {
            world.create_pod(&number.to_string(), SMALL).await?;
            assert_ne!(world.device_of(&number.to_string()).await?, device);
        }
        xid(&world, 0, 79);
        offers(&world, "").await?;
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_cordoned_gpu_keeps_its_holder_takes_no_new_one_and_waits_to_change() -> Result<()> {
    let world = at(Setup::new("h100-sxm-80gb:2"), "all-1g.10gb").await?;
    world.create_pod("stays", SMALL).await?;
    let device = world.device_of("stays").await?;
    world.cordon(&[&uuid(&world, 0), "GPU-typo"]);
    health(&world, "Healthy", &["is cordoned", "pod default/stays", "\"GPU-typo\", which is no GPU"]).await?;
    offers(&world, "mig-1g.10gb=8").await?;
    world.restart_kubelet();
    pass(20).await;
    assert_eq!(world.device_of("stays").await?, device);

    world.delete_pod("stays").await?;
    world.select("all-7g.80gb").await?;
    assert_eq!(world.reports(Reason::Cordoned).await?.offer(), "mig-7g.80gb=1");
    world.cordon(&[]);
    assert_eq!(world.reports(Reason::Configured).await?.offer(), "mig-7g.80gb=2");
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn no_gpu_is_offered_while_its_fabric_is_starting() -> Result<()> {
    let world = World::new(Setup::new("gb200"))?;
    world.machine(|machine| machine.gpus[0].fabric = Some(Fabric::Starting));
    assert_eq!(world.http("/readyz").0, 503);
    world.start_agent();
    assert_eq!(world.reports(Reason::WaitingForFabric).await?.offer(), "");
    world
        .machine(|machine| machine.gpus[0].fabric = Some(Fabric::Ready { clique: Some("abc.7".to_owned()) }));
    world
        .node_until("the clique", |node| {
            node.offer() == "gpu=1" && node.label("nvidia.com/gpu.clique") == Some("abc.7")
        })
        .await?;
    pass(1).await;
    assert_eq!((world.http("/readyz").0, world.http("/healthz").0), (200, 200));
    let metrics = world.http("/metrics").1;
    assert!(
        metrics.contains("waits_total{reason=\"WaitingForFabric\"} 1")
            && metrics.contains("convergence_seconds_count 1"),
        "{metrics}"
    );
    Ok(())
}
