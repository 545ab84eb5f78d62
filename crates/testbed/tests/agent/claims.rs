//! DRA, and MIG on demand.

use fastrand::Rng;
use gpuwright_api::LAYOUT_LABEL;
use gpuwright_model::{DraFeatures, GpuIndex};
use gpuwright_sim::Xid;
use serde_json::Value;

use super::sharing::offers;
use super::*;

const ALL_GATES: DraFeatures = DraFeatures { counters: true, taints: true, counters_apart: false };
const ON_DEMAND: &str = "{migOnDemand: true}";

async fn edit(world: &World, entries: &str) -> Result<()> {
    world.set_layout("a", Some(entries), false);
    world.label(LAYOUT_LABEL, Some("a")).await?;
    pass(1).await;
    Ok(())
}

async fn following(setup: Setup, features: DraFeatures, entries: &str) -> Result<World> {
    let world = World::new(setup)?;
    world.set_dra_features(features);
    edit(&world, entries).await?;
    world.start_agent();
    Ok(world)
}

fn devices(world: &World) -> Vec<Value> {
    world.slices().iter().flat_map(|slice| slice["devices"].as_array().cloned().unwrap_or_default()).collect()
}

async fn runs(world: &World, name: &str, kind: &str) -> Result<gpuwright_model::DeviceId> {
    world.add_claim(name, kind, PodSpec::default(), false);
    world.until("the binding", |world| world.pods().iter().any(|(pod, _)| pod == name)).await?;
    world.device_of(name).await
}

async fn becomes(world: &World, wanted: &[&str]) -> Result<()> {
    world.until(&format!("{wanted:?}"), |world| world.machine(layouts) == wanted).await
}

#[tokio::test(start_paused = true)]
async fn slices_and_the_whole_gpu_take_turns_and_the_node_says_nothing_about_it() -> Result<()> {
    let world = following(Setup::new(H100), ALL_GATES, "{migOnDemand: true, dra: true}").await?;
    let node = world.reports(Reason::Configured).await?;
    assert_eq!((node.label("gpuwright.dev/dra.mig-1g.10gb.me"), node.offer().as_str()), (Some("true"), ""));
    pass(1).await;
    let (events, slices) = (world.events(), world.slices());
    for (kind, layout) in [("1g.10gb", "1 × 1g.10gb"), ("gpu", "off"), ("7g.80gb", "1 × 7g.80gb")] {
        let name = kind.replace('.', "-");
        runs(&world, &name, kind).await?;
        assert_eq!(world.machine(layouts), [layout]);
        world.until("the GpuNode", |world| world.portrait().gpus[0].is_held()).await?;
        world.delete_pod(&name).await?;
    }
    becomes(&world, &["no instances"]).await?;
    assert_eq!((world.events(), world.slices(), world.cdi_names()), (events, slices, Vec::new()));
    world.rests().await
}

#[tokio::test(start_paused = true)]
async fn a_gpu_moves_between_the_plugin_and_dra_only_when_free_and_a_bound_pod_counts() -> Result<()> {
    let fixed = |more: &str| format!("{{select: {{index: [0]}}, mig: {{3g.40gb: 2}}, {more}}}");
    for (seed, role) in (0..6)
        .zip([fixed("dra: true"), "{select: {index: [0]}, migOnDemand: true}".to_owned()].iter().cycle())
    {
        let world = following(Setup { seed, ..Setup::new("h100-sxm-80gb:2") }, ALL_GATES, &fixed("")).await?;
        world.create_pod("old", "nvidia.com/mig-3g.40gb").await?;
        world.device_of("old").await?;
        edit(&world, role).await?;
        assert_says(&world.reports(Reason::WaitingForHolder).await?, &["default/old"]);
        assert!(devices(&world).is_empty());
        world.delete_pod("old").await?;
        assert_eq!(world.reports(Reason::Configured).await?.offer(), "gpu=1");

        // The scheduler has chosen a device for it, and the kubelet has not asked yet.
        world.add_claim("new", "3g.40gb", PodSpec::default(), false);
        sleep(Duration::from_millis(1)).await;
        edit(&world, "{}").await?;
        world.device_of("new").await?;
        world.kill_agent();
        world.start_agent();
        pass(30).await;
        let node = world.reports(Reason::WaitingForHolder).await?;
        assert_says(&node, &["GPU 0 waits for pod default/new, claim default/new"]);
        assert_eq!((node.offer().as_str(), devices(&world).len()), ("gpu=1", 0));
        world.delete_pod("new").await?;
        offers(&world, "gpu=2").await?;
        assert!(world.reports(Reason::Configured).await?.labels.keys().all(|key| !key.contains("/dra.")));
        world.rests().await?;
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_name_that_goes_to_dra_leaves_the_nodes_status_once_the_kubelet_lets_it_and_can_return()
-> Result<()> {
    let world = following(Setup::new(H100), ALL_GATES, "{mig: {3g.40gb: 2}}").await?;
    offers(&world, "mig-3g.40gb=2").await?;
    edit(&world, ON_DEMAND).await?;
    pass(280).await;
    assert_says(&world.reports(Reason::Configured).await?, &["nvidia.com/mig-3g.40gb without a claim wait"]);
    pass(60).await;
    let node = world.node_until("no note", |node| !node.message().contains("wait")).await?;
    assert!(node.capacity.keys().chain(node.allocatable.keys()).all(|name| !name.as_str().contains("mig-")));
    world.rests().await?;
    edit(&world, "{mig: {3g.40gb: 2}}").await?;
    offers(&world, "mig-3g.40gb=2").await.map(drop)
}

#[tokio::test(start_paused = true)]
async fn an_instance_that_we_did_not_make_stays_and_takes_its_room() -> Result<()> {
    let world = at(Setup::new(H100), "all-4g.40gb").await?;
    // Without its label the layout is nobody's.
    world.label("nvidia.com/mig.config", None).await?;
    world
        .drift(|machine| {
            let (gpu, place) = (&mut machine.gpus[0], gpuwright_model::Placement { start: 4, size: 1 });
            gpu.create_instance(gpuwright_model::ProfileId(19), Some(place)).map(drop)
        })
        .unwrap();
    pass(30).await;
    world.set_dra_features(ALL_GATES);
    edit(&world, ON_DEMAND).await?;
    world.reports(Reason::Configured).await?;
    let starts = devices(&world)
        .into_iter()
        .filter_map(|it| Some(it["name"].as_str()?.rsplit('-').next()?.to_owned()));
    assert_eq!(starts.collect::<std::collections::BTreeSet<_>>(), ["5", "6"].map(str::to_owned).into());
    runs(&world, "small", "1g.10gb").await?;
    world.kill_agent();
    world.start_agent();
    world.delete_pod("small").await?;
    pass(30).await;
    assert_eq!(world.machine(layouts), ["1 × 4g.40gb"]);
    assert_eq!(world.machine(|machine| machine.gpus[0].instances.len()), 2);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_missing_gate_or_a_name_with_two_sources_is_named_and_nothing_that_overlaps_is_offered()
-> Result<()> {
    let entries = "{select: {index: [0]}, migOnDemand: true}, {dra: true}";
    let world = following(Setup::new("h100-sxm-80gb:2"), DraFeatures::default(), entries).await?;
    assert_says(&world.reports(Reason::DraUnavailable).await?, &["DRAPartitionableDevices"]);
    runs(&world, "whole", "gpu").await?;
    assert_eq!(devices(&world).len(), 1);
    edit(&world, "{select: {index: [0]}, dra: true}").await?;
    assert_says(&world.reports(Reason::InvalidLayout).await?, &["nvidia.com/gpu would come from both"]);
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_fault_taints_a_gpus_devices_or_withdraws_them_until_it_has_gone_and_spares_its_neighbours()
-> Result<()> {
    for taints in [true, false] {
        let entries = "{select: {index: [0, 1]}, migOnDemand: true}, {select: {index: [2]}, passthrough: true}, {share: {timeSlicing: 2}}";
        let world = following(Setup::new("a30:4"), DraFeatures { taints, ..ALL_GATES }, entries).await?;
        assert_eq!(world.reports(Reason::Configured).await?.offer(), "GA100GL_A30_PCIE=1 gpu=2");
        let all = devices(&world);
        world.machine(|machine| machine.raise_xid(Xid { gpu: GpuIndex(0), code: 61, instance: None }));
        world.until("the fault", |world| devices(world) != all).await?;
        let (tainted, sound): (Vec<_>, Vec<_>) =
            devices(&world).into_iter().partition(|it| it["taints"][0]["value"] == "61");
        assert_eq!(
            (tainted.len(), &sound[..]),
            (if taints { all.len() / 2 } else { 0 }, &all[all.len() / 2..])
        );
        world.until("the recovery", |world| devices(world) == all).await?;
    }
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn two_hundred_claims_among_force_deletes_kubelet_restarts_and_kills_never_overlap_and_leak_nothing()
-> Result<()> {
    const KINDS: [&str; 7] = ["1g.10gb", "1g.10gb", "1g.10gb+me", "2g.20gb", "3g.40gb", "7g.80gb", "gpu"];
    for seed in 0..2 {
        let (mut random, setup) =
            (Rng::with_seed(seed), Setup { seed, slowest_call_ms: 150, ..Setup::new("h100-sxm-80gb:2") });
        let world = following(
            setup,
            DraFeatures { counters_apart: seed == 1, ..ALL_GATES },
            "{migOnDemand: true, dra: true}",
        )
        .await?;
        let mut grants = std::collections::BTreeSet::new();
        for number in 0..200 {
            let lifetime = Some(Duration::from_millis(random.u64(..4000)));
            let spec = PodSpec { lifetime, has_process: random.bool(), ..PodSpec::default() };
            world.add_claim(
                &format!("pod-{number}"),
                KINDS[random.usize(..KINDS.len())],
                spec,
                random.u8(..40) == 0,
            );
            let live: Vec<_> =
                world.pods().into_iter().filter(|(_, stage)| *stage != PodStage::Ended).collect();
            grants.extend(
                live.iter().filter(|(_, stage)| *stage == PodStage::Running).map(|(name, _)| name.clone()),
            );
            match random.u8(..16) {
                0..=3 => {
                    random.choice(live).into_iter().for_each(|(name, _)| world.force_delete_claim(&name))
                }
                4 => world.restart_kubelet(),
                5..=7 => world.kill_agent_after(Some(random.u32(..60))),
                _ => {}
            }
            sleep(Duration::from_millis(random.u64(..6000))).await;
            world.start_agent();
            world.verdict()?;
        }
        world.kill_agent_after(None);
        world.start_agent();
        world.until("every claim to end", |world| world.host_log().len() == 200).await?;
        becomes(&world, &["no instances"; 2]).await?;
        assert!(
            world.cdi_names().is_empty() && grants.len() > 20,
            "seed {seed}: {} were seen running",
            grants.len()
        );
        world.rests().await?;
    }
    Ok(())
}
