//! MIG changes on the real kubelet. GPU 0 keeps its layout while the others alternate between two.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpuwright_agent::NodeView;
use gpuwright_model::GpuIndex;
use gpuwright_sim::{Effect, Fault, Operation};
use gpuwright_testbed::churn::{self, CONFIGS, GPUS, STEADY, Tally, WISHES};
use gpuwright_testbed::{Cluster, NODE, Outlook, Stage};
use k8s_openapi::api::core::v1::Pod;
use kube::runtime::wait::{await_condition, conditions};
use tokio::time::{Instant, sleep, timeout};

use crate::stack::{Stack, settles};
use crate::table::Figure;
use crate::{Bench, Side, usage};

const EIGHT_GPUS: &str = "h100-sxm-80gb:8";
const SLOW_CALL: Duration = Duration::from_millis(300);

/// From the label.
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

/// Spreads the rounds evenly over the kubelet's status period for NVIDIA's side, and its second between two looks at
/// its containers for ours.
async fn stagger(side: Side<'_>, round: u32, rounds: u32) {
    sleep(
        Duration::from_millis(300)
            + Duration::from_secs(if side.is_ours() { 1 } else { 10 }) * round / rounds,
    )
    .await;
}

async fn change(cluster: &Cluster, side: Side<'_>, (config, resource): (&str, &str)) -> Result<Times> {
    let (mut node, mut outage, begun) = (cluster.watch_node(), Duration::ZERO, Instant::now());
    let reach = async {
        cluster.select(config).await?;
        cluster.node_until(resource, |node| node.count(resource) > 0).await?;
        let allocatable = begun.elapsed();
        settles(cluster, resource).await.map(|_| allocatable)
    };
    // The Node shows that NVIDIA's plugin is away only if the kubelet's tick falls into that time.
    let socket = cluster.path(NODE).join("var/lib/kubelet/device-plugins/nvidia-mig-1g.10gb.sock");
    let is_out =
        |node: &NodeView| node.is_fenced() || node.count(STEADY) == 0 || !(side.is_ours() || socket.exists());
    let count = async {
        loop {
            let (was_out, since) = (is_out(&node.borrow_and_update()), Instant::now());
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

fn note(bench: &Bench, side: Side, all: &[Times], [allocatable, outage]: [&str; 2]) {
    bench.note(side, allocatable, Figure::median(all.iter().map(|it| it.allocatable).collect()));
    bench.note(side, outage, Figure::median(all.iter().map(|it| it.outage).collect()));
}

pub fn with_a_waiting_pod(bench: &Bench, side: Side) -> Result<()> {
    let rounds = if side.is_ours() { 15 } else { 7 };
    Cluster::with(&bench.program, GPUS, async |cluster| {
        let _stack = Stack::start(bench, side, cluster, CONFIGS, WISHES[1]).await?;
        let (mut changes, mut waited, mut plain) = (Vec::new(), Vec::new(), Vec::new());
        for (round, wish) in (0..rounds).zip(WISHES.into_iter().cycle()) {
            cluster.create_pod("waiting", wish.1).await?;
            // A pod that has only just been turned away is backing off.
            sleep(Duration::from_secs(1)).await;
            stagger(side, round, rounds).await;
            let begun = Instant::now();
            let running = async { until_running(cluster, "waiting").await.map(|()| begun.elapsed()) };
            let (times, running) = tokio::try_join!(change(cluster, side, wish), running)?;
            changes.push(times);
            waited.push(running);
            remove(cluster, "waiting").await?;
            if side.is_ours() {
                stagger(side, round, rounds).await;
                let begun = Instant::now();
                cluster.create_pod("plain", wish.1).await?;
                until_running(cluster, "plain").await?;
                plain.push(begun.elapsed());
                remove(cluster, "plain").await?;
            }
        }
        note(
            bench,
            side,
            &changes,
            ["MIG label to the new resource allocatable", "Time that the unchanged GPU cannot be allocated"],
        );
        bench.note(side, "MIG label to a waiting pod Running", Figure::median(waited));
        if side.is_ours() {
            bench.note(side, "A pod that needs no change to Running", Figure::median(plain));
        }
        Ok(())
    })
}

pub fn that_only_adds(bench: &Bench) -> Result<()> {
    let (fewer, more) = (WISHES[1], WISHES[0]);
    let configs =
        CONFIGS.replace("{3g.40gb: 2}", "{3g.40gb: 1}").replace("{2g.20gb: 3}", "{3g.40gb: 1, 2g.20gb: 1}");
    Cluster::with(&bench.program, GPUS, async |cluster| {
        let (_stack, mut times) =
            (Stack::start(bench, Side::Ours, cluster, &configs, fewer).await?, Vec::new());
        let mut writes = Vec::new();
        for round in 0..15 {
            stagger(Side::Ours, round, 15).await;
            let (mut node, text, begun) = (cluster.watch_node(), round.to_string(), Instant::now());
            cluster.label("bare", Some(&text)).await?;
            node.wait_for(|node| node.label("bare") == Some(&text)).await?;
            writes.push(begun.elapsed());
            stagger(Side::Ours, round, 15).await;
            times.push(change(cluster, Side::Ours, more).await?.allocatable);
            cluster.reach(fewer.0).await?;
        }
        bench.note(Side::Ours, "MIG label to allocatable, when nothing is withdrawn", Figure::median(times));
        bench.note(
            Side::Ours,
            "One write to the Node by a bare client, until its watch shows it",
            Figure::median(writes),
        );
        Ok(())
    })
}

/// Also the memory at rest, since that is wanted for eight GPUs too.
pub fn on_a_slow_driver(bench: &Bench, side: Side) -> Result<()> {
    Cluster::with(&bench.program, EIGHT_GPUS, async |cluster| {
        let configs = CONFIGS.replace("[1]", "[1, 2, 3, 4, 5, 6, 7]");
        let (stack, mut changes) =
            (Stack::start(bench, side, cluster, &configs, WISHES[1]).await?, Vec::new());
        let processes = stack.all_processes(cluster).await?;
        sleep(Duration::from_secs(15)).await;
        let memory = usage::memory(&processes)?;
        bench.note(side, "Idle memory on a node with 8 GPUs, resident", Figure::KiB(memory.resident));
        bench.note(side, "Idle memory on a node with 8 GPUs, anonymous", Figure::KiB(memory.anonymous));

        let slow = [Operation::CreateInstance, Operation::DestroyInstance]
            .map(|it| Fault::on(it, Effect::Delay(SLOW_CALL)));
        cluster.machine(|machine| machine.faults.extend(slow));
        for (round, wish) in (0..3).zip(WISHES.into_iter().cycle()) {
            stagger(side, round, 3).await;
            let begun = Instant::now();
            let times = change(cluster, side, wish).await?;
            cluster
                .node_until("every GPU", |node| {
                    node.count(wish.1) == 7 * if wish == WISHES[0] { 3 } else { 2 }
                })
                .await?;
            changes.push(Times { allocatable: begun.elapsed(), ..times });
        }
        note(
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
    let (config, resource) = WISHES[0];
    for (hung_call, measure) in [
        (None, "MIG label to allocatable, on four healthy GPUs"),
        (Some(Operation::Read), "The same, when one GPU's reads begin to hang"),
        (Some(Operation::CreateInstance), "The same, when one GPU hangs in its change"),
    ] {
        let mut times = Vec::new();
        for _ in 0..ROUNDS {
            times.push(Cluster::with(&bench.program, "h100-sxm-80gb:4", async |cluster| {
                let _stack = Stack::start(bench, Side::Ours, cluster, &configs, WISHES[1]).await?;
                let hang = |call| Fault { gpu: Some(GpuIndex(1)), ..Fault::on(call, Effect::Hang) };
                cluster.machine(|machine| machine.faults.extend(hung_call.map(hang)));
                let began = Instant::now();
                cluster.select(config).await?;
                let is_offered =
                    |node: &NodeView| node.count(resource) >= INSTANCES_ON_TWO_GPUS && !node.is_fenced();
                cluster.node_until(resource, is_offered).await?;
                Ok(began.elapsed())
            })?);
        }
        bench.note(Side::Ours, measure, Figure::median(times));
    }
    Ok(())
}

pub fn beside_a_stream_of_pods(bench: &Bench, side: Side) -> Result<()> {
    let pods = if side.is_ours() { bench.pods } else { bench.pods / 10 };
    Cluster::with(&bench.program, GPUS, async |cluster| {
        let (_stack, tally) =
            (Stack::start(bench, side, cluster, CONFIGS, WISHES[1]).await?, Tally::default());
        let ended = || tally.done.get() + tally.destroyed.get() + tally.lost.borrow().len();
        let changes = async {
            for (round, wish) in (0..7).cycle().zip(WISHES.into_iter().cycle()).take_while(|_| ended() < pods)
            {
                stagger(side, round, 7).await;
                change(cluster, side, wish).await?;
            }
            anyhow::Ok(())
        };
        tokio::select! {
            changed = changes => changed?,
            failed = churn::supply_pods(cluster, vec![STEADY; 7], &tally) => failed?,
        }
        bench.note(
            side,
            "Pods for the unchanged GPU that are lost",
            Figure::Share(ended() - tally.done.get(), ended()),
        );
        Ok(())
    })
}

pub fn among_kills(bench: &Bench) -> Result<()> {
    let churn =
        Cluster::with(&bench.program, GPUS, async |cluster| churn::churn(cluster, 100, bench.seed).await)?;
    eprintln!("{churn:?}");
    let (lost, pods) = (
        churn.pods_lost + churn.held_destroyed,
        churn.pods_done + churn.pods_lost + churn.pods_lost_to_kills,
    );
    bench.note(
        Side::Ours,
        "Pods lost in 100 changes, with 20 restarts and 20 kills of the agent",
        Figure::Share(lost, pods),
    );
    bench.note(
        Side::Ours,
        "Besides those, bound while the killed agent was down",
        Figure::Share(churn.pods_lost_to_kills, pods),
    );
    ensure!(!churn.kubelet_crashed, "the kubelet crashed");
    Ok(())
}
