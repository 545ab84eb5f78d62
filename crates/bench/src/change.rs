//! MIG changes on the real kubelet. GPU 0 keeps its layout while the others alternate between two.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpuwright_agent::NodeView;
use gpuwright_model::GpuIndex;
use gpuwright_sim::{Effect, Fault, Operation};
use gpuwright_testbed::churn::{self, CONFIGS, GPUS, HALVES, PodCounts, STEADY, TARGETS, THIRDS, Target};
use gpuwright_testbed::load::{self, Load, LoadResult};
use gpuwright_testbed::{Cluster, NODE, NodeSummary, TestNode};
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::wait::{await_condition, conditions};
use tokio::time::{Instant, sleep, timeout};

use crate::stack::{NodeStack, wait_until_settled};
use crate::table::Figure;
use crate::{Bench, Side, usage};

const EIGHT_GPUS: &str = "h100-sxm-80gb:8";
/// Longer than the time within which the agent takes a label's changes for flapping.
const LABEL_REST: Duration = Duration::from_millis(2100);
const SLOW_CALL: Duration = Duration::from_millis(300);

/// Measured from the moment at which the label is set.
struct Times {
    allocatable: Duration,
    outage: Duration,
}

pub async fn until_running(cluster: &Cluster, pod: &str) -> Result<()> {
    let running = await_condition(cluster.pods(), pod, conditions::is_pod_running());
    timeout(Duration::from_secs(90), running).await.with_context(|| format!("pod {pod} does not run"))??;
    Ok(())
}

async fn remove(cluster: &Cluster, pod: &str) -> Result<()> {
    cluster.delete_pod(pod).await?;
    Ok(await_condition(cluster.pods(), pod, |pod: Option<&Pod>| pod.is_none()).await.map(drop)?)
}

/// Spreads the rounds evenly over the kubelet's status period for NVIDIA's side, and its second between two checks of
/// its containers for ours.
async fn stagger(side: Side<'_>, round: u32, rounds: u32) {
    sleep(
        Duration::from_millis(300)
            + Duration::from_secs(if side.is_ours() { 1 } else { 10 }) * round / rounds,
    )
    .await;
}

async fn change(cluster: &Cluster, side: Side<'_>, Target { config, resource }: Target) -> Result<Times> {
    let mut node = cluster.watch_node();
    let mut outage = Duration::ZERO;
    let start = Instant::now();
    let reach = async {
        cluster.select(config).await?;
        cluster.node_until(resource, |node| node.count(resource) > 0).await?;
        let allocatable = start.elapsed();
        wait_until_settled(cluster, resource).await.map(|_| allocatable)
    };
    // The Node shows that NVIDIA's plugin is away only if the kubelet's tick falls into that time.
    let socket = cluster.path(NODE).join("var/lib/kubelet/device-plugins/nvidia-mig-1g.10gb.sock");
    let is_out = |node: &NodeView| node.count(STEADY) == 0 || !(side.is_ours() || socket.exists());
    let count = async {
        loop {
            let was_out = is_out(&node.borrow_and_update());
            let since = Instant::now();
            if let Ok(Err(_)) = timeout(Duration::from_millis(20), node.changed()).await {
                break;
            }
            if was_out {
                outage += since.elapsed();
            }
        }
    };
    let allocatable = tokio::select! {
        biased;
        () = count => anyhow::bail!("the watch has ended"),
        allocatable = reach => allocatable?,
    };
    Ok(Times { allocatable, outage })
}

fn record(bench: &Bench, side: Side, all: &[Times], [allocatable, outage]: [&str; 2]) {
    bench.record(side, allocatable, Figure::median(all.iter().map(|times| times.allocatable).collect()));
    bench.record(side, outage, Figure::median(all.iter().map(|times| times.outage).collect()));
}

pub fn with_a_waiting_pod(bench: &Bench, side: Side) -> Result<()> {
    let rounds = if side.is_ours() { 15 } else { 7 };
    Cluster::with(&bench.program, GPUS, async |cluster| {
        let _stack = NodeStack::start(bench, side, cluster, CONFIGS, HALVES).await?;
        let mut changes = Vec::new();
        let mut waited = Vec::new();
        let mut plain = Vec::new();
        for (round, target) in (0..rounds).zip(TARGETS.into_iter().cycle()) {
            cluster.create_pod("waiting", target.resource).await?;
            // A pod that has only just been turned away is backing off.
            sleep(Duration::from_secs(1)).await;
            stagger(side, round, rounds).await;
            let start = Instant::now();
            let running = async { until_running(cluster, "waiting").await.map(|()| start.elapsed()) };
            let (times, running) = tokio::try_join!(change(cluster, side, target), running)?;
            changes.push(times);
            waited.push(running);
            remove(cluster, "waiting").await?;
            if side.is_ours() {
                stagger(side, round, rounds).await;
                let start = Instant::now();
                cluster.create_pod("plain", target.resource).await?;
                until_running(cluster, "plain").await?;
                plain.push(start.elapsed());
                remove(cluster, "plain").await?;
            }
        }
        record(
            bench,
            side,
            &changes,
            ["MIG label to the new resource allocatable", "Time that the unchanged GPU cannot be allocated"],
        );
        bench.record(side, "MIG label to a waiting pod Running", Figure::median(waited));
        if side.is_ours() {
            bench.record(side, "A pod that needs no change to Running", Figure::median(plain));
        }
        Ok(())
    })
}

/// No pod has asked for any of the node's resources.
pub fn on_a_quiet_node(bench: &Bench) -> Result<()> {
    const ROUNDS: u32 = 15;
    Cluster::with(&bench.program, GPUS, async |cluster| {
        let _stack = NodeStack::start(bench, Side::Ours, cluster, CONFIGS, HALVES).await?;
        let mut times = Vec::new();
        for target in TARGETS.into_iter().cycle().take(ROUNDS as usize) {
            sleep(LABEL_REST).await;
            times.push(change(cluster, Side::Ours, target).await?.allocatable);
        }
        bench.record(Side::Ours, "MIG label to allocatable, on a quiet node", Figure::median(times));
        Ok(())
    })
}

pub fn under_each_load(bench: &Bench) -> Result<()> {
    for kind in bench.load.map_or(Load::ALL.to_vec(), |only| vec![only]) {
        let result = Cluster::with(&bench.program, load::GPUS, async |cluster| {
            load::run(cluster, kind, bench.pods).await
        })?;
        let LoadResult { admitted, lost, change_times } = result;
        let slowest = change_times.iter().max().copied().unwrap_or_default();
        bench.record(
            Side::Ours,
            &format!("{kind:?}: pods lost in {} changes", change_times.len()),
            Figure::Share(lost, admitted + lost),
        );
        bench.record(Side::Ours, &format!("{kind:?}: label to success"), Figure::median(change_times));
        bench.record(Side::Ours, &format!("{kind:?}: label to success, at worst"), Figure::Time(slowest));
    }
    Ok(())
}

pub fn that_only_adds(bench: &Bench) -> Result<()> {
    let fewer = HALVES;
    let more = THIRDS;
    let configs =
        CONFIGS.replace("{3g.40gb: 2}", "{3g.40gb: 1}").replace("{2g.20gb: 3}", "{3g.40gb: 1, 2g.20gb: 1}");
    Cluster::with(&bench.program, GPUS, async |cluster| {
        let _stack = NodeStack::start(bench, Side::Ours, cluster, &configs, fewer).await?;
        let mut times = Vec::new();
        let mut writes = Vec::new();
        for round in 0..15 {
            sleep(LABEL_REST).await;
            let mut node = cluster.watch_node();
            let text = round.to_string();
            let start = Instant::now();
            cluster.label("bare", Some(&text)).await?;
            node.wait_for(|node| node.label("bare") == Some(&text)).await?;
            writes.push(start.elapsed());
            stagger(Side::Ours, round, 15).await;
            times.push(change(cluster, Side::Ours, more).await?.allocatable);
            cluster.reach(fewer.config).await?;
        }
        bench.record(
            Side::Ours,
            "MIG label to allocatable, when nothing is withdrawn",
            Figure::median(times),
        );
        bench.record(
            Side::Ours,
            "One write to the Node by a bare client, until its watch shows it",
            Figure::median(writes),
        );
        Ok(())
    })
}

/// Changes seven GPUs on a slow driver. It also measures idle memory, which needs eight GPUs too.
pub fn on_a_slow_driver(bench: &Bench, side: Side) -> Result<()> {
    Cluster::with(&bench.program, EIGHT_GPUS, async |cluster| {
        let configs = CONFIGS.replace("[1]", "[1, 2, 3, 4, 5, 6, 7]");
        let stack = NodeStack::start(bench, side, cluster, &configs, HALVES).await?;
        let mut changes = Vec::new();
        let processes = stack.all_processes(cluster).await?;
        sleep(Duration::from_secs(15)).await;
        let memory = usage::memory(&processes)?;
        bench.record(side, "Idle memory on a node with 8 GPUs, resident", Figure::KiB(memory.resident));
        bench.record(side, "Idle memory on a node with 8 GPUs, anonymous", Figure::KiB(memory.anonymous));

        let slow = [Operation::CreateInstance, Operation::DestroyInstance]
            .map(|call| Fault::on(call, Effect::Delay(SLOW_CALL)));
        cluster.machine(|machine| machine.faults.extend(slow));
        for (round, target) in (0..3).zip(TARGETS.into_iter().cycle()) {
            stagger(side, round, 3).await;
            let start = Instant::now();
            let times = change(cluster, side, target).await?;
            cluster
                .node_until("every GPU", |node| {
                    node.count(target.resource) == 7 * if target == THIRDS { 3 } else { 2 }
                })
                .await?;
            changes.push(Times { allocatable: start.elapsed(), ..times });
        }
        record(
            bench,
            side,
            &changes,
            [
                "Changing 7 GPUs, at 0.3 s for each instance made or removed",
                "Time that the unchanged GPU cannot be allocated in that",
            ],
        );
        Ok(())
    })
}

/// Of four GPUs, three are to change. The time is until GPUs 2 and 3 are allocatable, whatever GPU 1 does.
pub fn beside_a_hung_gpu(bench: &Bench) -> Result<()> {
    const ROUNDS: u32 = 3;
    const INSTANCES_ON_TWO_GPUS: usize = 6;
    let configs = CONFIGS.replace("[1]", "[1, 2, 3]");
    let Target { config, resource } = THIRDS;
    for (hung_call, measure) in [
        (None, "MIG label to allocatable, on four healthy GPUs"),
        (Some(Operation::Read), "The same, when one GPU's reads begin to hang"),
        (Some(Operation::CreateInstance), "The same, when one GPU hangs in its change"),
    ] {
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            times.push(Cluster::with(&bench.program, "h100-sxm-80gb:4", async |cluster| {
                let _stack = NodeStack::start(bench, Side::Ours, cluster, &configs, HALVES).await?;
                let hang = |call| Fault { gpu: Some(GpuIndex(1)), ..Fault::on(call, Effect::Hang) };
                cluster.machine(|machine| machine.faults.extend(hung_call.map(hang)));
                let start = Instant::now();
                cluster.select(config).await?;
                let is_offered = |node: &NodeView| node.count(resource) >= INSTANCES_ON_TWO_GPUS;
                cluster.node_until(resource, is_offered).await?;
                Ok(start.elapsed())
            })?);
        }
        bench.record(Side::Ours, measure, Figure::median(times));
    }
    Ok(())
}

pub fn beside_a_stream_of_pods(bench: &Bench, side: Side) -> Result<()> {
    let pods = if side.is_ours() { bench.pods } else { bench.pods / 10 };
    Cluster::with(&bench.program, GPUS, async |cluster| {
        // The pods look for the device that NVIDIA_VISIBLE_DEVICES names, and through CDI it names none.
        let flags = ["--device-list-strategy", "envvar"];
        let _stack = NodeStack::start_with_flags(bench, side, cluster, CONFIGS, HALVES, &flags).await?;
        let pod_counts = PodCounts::default();
        let ended = || pod_counts.done.get() + pod_counts.destroyed.get() + pod_counts.lost.borrow().len();
        let changes = async {
            for (round, target) in
                (0..7).cycle().zip(TARGETS.into_iter().cycle()).take_while(|_| ended() < pods)
            {
                sleep(LABEL_REST).await;
                stagger(side, round, 7).await;
                change(cluster, side, target).await?;
            }
            anyhow::Ok(())
        };
        tokio::select! {
            changed = changes => changed?,
            failed = churn::supply_pods(cluster, vec![STEADY; 7], &pod_counts) => failed?,
        }
        bench.record(
            side,
            "Pods for the unchanged GPU that are lost",
            Figure::Share(ended() - pod_counts.done.get(), ended()),
        );
        Ok(())
    })
}

pub fn among_kills(bench: &Bench) -> Result<()> {
    let churn =
        Cluster::with(&bench.program, GPUS, async |cluster| churn::churn(cluster, 100, bench.seed).await)?;
    eprintln!("{churn:?}");
    let lost = churn.pods_lost + churn.held_destroyed;
    let pods = churn.pods_done + churn.pods_lost + churn.pods_lost_to_kills;
    bench.record(
        Side::Ours,
        "Pods lost in 100 changes, with 20 restarts and 20 kills of the agent",
        Figure::Share(lost, pods),
    );
    bench.record(
        Side::Ours,
        "Besides those, bound while the killed agent was down",
        Figure::Share(churn.pods_lost_to_kills, pods),
    );
    ensure!(!churn.kubelet_crashed, "the kubelet crashed");
    Ok(())
}
