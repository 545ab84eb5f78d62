//! The chart on three real nodes, under a stream of pods, changes and faults.

mod desired;
mod faults;
mod pods;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use futures::future::try_join_all;
use gpuwright_model::GpuIndex;
use gpuwright_sim::Simulator;
use gpuwright_testbed::{Cluster, NodeSummary, poll};
use kube::api::{Patch, PatchParams};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use self::desired::DesiredState;
use self::faults::Process;
use self::pods::Pods;

/// Runs the chart on three real nodes under changes and faults, and counts what goes wrong
#[derive(clap::Args)]
pub struct Soak {
    #[arg(long, default_value = "30m", value_parser = humantime::parse_duration)]
    duration: Duration,
    #[arg(long, default_value = "1")]
    seed: u64,
    #[arg(long, env = crate::PROGRAM, hide = true)]
    program: PathBuf,
}

const NODES: [u32; 3] = [1, 2, 3];
/// The node whose agent is never killed, so that a leak would show.
const NEVER_KILLED: u32 = 3;
/// This includes the minute for which an agent withdraws nothing after a restart of the API server.
const STUCK_AFTER: Duration = Duration::from_secs(150);

struct Run<'a> {
    cluster: &'a Cluster,
    end: Instant,
    counts: RefCell<BTreeMap<&'static str, usize>>,
    /// By node, the times in which its kubelet or its killed agent was down, or a GPU had just failed.
    downtimes: RefCell<Vec<(u32, RangeInclusive<Instant>)>>,
    gpus_with_xid: RefCell<BTreeSet<(u32, GpuIndex)>>,
    stuck: Cell<usize>,
}

fn simulator(cluster: &Cluster, node: u32) -> Result<Simulator> {
    Ok(Simulator::in_folder(&cluster.path(&format!("node-{node}/machine")), None)?)
}

impl Soak {
    pub fn run(&self) -> Result<()> {
        tracing_subscriber::fmt().with_target(false).with_writer(std::io::stderr).init();
        Cluster::with_nodes(&self.program, 3, "t4", async |cluster| {
            cluster.load_image(&crate::library_of(&self.program)).await?;
            for node in NODES {
                cluster.on_nth_node(node, faults::MOUNT_STATE_DISK).await?;
                // The operator's own `all-disabled` would be only a default, which removes no instance.
                cluster.relabel(&format!("node-{node}"), DesiredState::default().labels()).await?;
            }
            std::fs::write(cluster.path("values.yaml"), desired::values().to_string())?;
            cluster
                .helm(&format!("install gpuwright CHART -f {}", cluster.path("values.yaml").display()))
                .await?;
            for (name, spec) in desired::LAYOUTS {
                cluster.set_layout(name, spec).await?;
            }
            cluster.wait_for_policy("cluster-policy", "ready", &["all 3 GPU nodes"]).await?;

            let run = Run {
                cluster,
                end: Instant::now() + self.duration,
                counts: RefCell::default(),
                downtimes: RefCell::default(),
                gpus_with_xid: RefCell::default(),
                stuck: Cell::new(0),
            };
            let pods = Pods::default();
            let mut random = Rng::with_seed(self.seed);
            let nodes = try_join_all(NODES.map(|node| run.disturb_node(node, random.fork())));
            let disturbances = async {
                tokio::try_join!(
                    run.watch_memory(self.duration / 6),
                    nodes,
                    run.disturb_api_server(random.clone())
                )
            };
            let (memory, ..) = tokio::select! {
                ended = disturbances => ended?,
                Err(error) = pods.supply(cluster, random.clone()) => return Err(error),
                Err(error) = pods.watch_owners(cluster) => return Err(error),
            };
            let (lost, excused) = pods.losses(&run.downtimes.borrow());
            println!("In {}: {:?}", humantime::format_duration(self.duration), run.counts.borrow());
            let done = pods.done.borrow();
            println!("Pods that ran to their end: {}, by resource {done:?}", done.values().sum::<usize>());
            println!("Pods lost: {lost}");
            println!(
                "Besides those, while the kubelet or a killed agent was down, or a GPU failed: {excused}"
            );
            println!("Devices with two owners, or changed under one: {}", pods.disturbed.borrow().len());
            println!("Nodes stuck: {}", run.stuck.get());
            println!("Anonymous memory after each sixth of the time, in KiB: {memory:?}");
            ensure!(
                lost + pods.disturbed.borrow().len() + run.stuck.get() == 0,
                "the target is none of each"
            );
            Ok(())
        })
    }
}

impl Run<'_> {
    fn count(&self, what: &'static str, on: impl std::fmt::Display) {
        tracing::info!("{what}: {on}");
        *self.counts.borrow_mut().entry(what).or_default() += 1;
    }

    /// Patches a Node, and retries while the API server is down.
    async fn patch(&self, node: u32, metadata: Value) -> Result<()> {
        let name = format!("node-{node}");
        let patch = Patch::Merge(json!({"metadata": metadata}));
        poll("a patch", async || {
            Ok(self.cluster.nodes().patch(&name, &PatchParams::default(), &patch).await.ok().map(drop))
        })
        .await
    }

    async fn kubectl(&self, line: &str) -> Result<String> {
        poll(line, async || {
            sleep(Duration::from_millis(300)).await;
            Ok(self.cluster.kubectl(line).await.ok())
        })
        .await
    }

    /// A node that does not meet the condition in time counts as stuck.
    async fn expect(&self, node: u32, what: &str, condition: impl Fn(&gpuwright_agent::NodeView) -> bool) {
        let name = format!("node-{node}");
        let reach = async {
            while !self.cluster.view_of(&name).await.is_ok_and(|view| condition(&view)) {
                sleep(Duration::from_millis(200)).await;
            }
        };
        if timeout(STUCK_AFTER, reach).await.is_err() {
            let view =
                self.cluster.view_of(&name).await.map(|view| (view.offer(), view.condition, view.health));
            eprintln!("{name} is stuck on its way to {what}: {view:?}");
            self.stuck.set(self.stuck.get() + 1);
        }
    }

    async fn disturb_node(&self, node: u32, mut random: Rng) -> Result<()> {
        let mut desired = DesiredState::default();
        while Instant::now() < self.end {
            let is_disk_full = random.u8(..10) == 0;
            if is_disk_full {
                self.fill_disk(node).await?;
            }
            self.count(desired.change(&mut random), node);
            self.patch(node, json!({"labels": desired.labels()})).await?;
            // A fault comes in the middle of the change, or soon after.
            sleep(Duration::from_millis(random.u64(..2000))).await;
            match random.u8(..10) {
                0 if node != NEVER_KILLED => self.interrupt(node, Process::Agent).await?,
                1 => self.interrupt(node, Process::Kubelet).await?,
                _ => {}
            }
            if is_disk_full {
                self.free_disk_after(node, Duration::from_secs(random.u64(2..15))).await?;
            }
            let target = format!("{desired:?}");
            self.expect(node, &target, |view| desired.is_reached(view)).await;

            let gpu = GpuIndex(random.u32(..2));
            match random.u8(..10) {
                _ if desired.is_for_vms => {}
                0 => self.raise_xid(node, gpu).await?,
                1 => self.hang_gpu(node, gpu).await?,
                _ => {}
            }
            self.expect(node, &target, |view| desired.is_reached(view)).await;
            let longest_rest_ms = if desired.is_dynamic() { 40_000 } else { 12_000 };
            sleep(Duration::from_millis(random.u64(..longest_rest_ms))).await;
        }
        Ok(())
    }

    async fn watch_memory(&self, period: Duration) -> Result<BTreeMap<&'static str, Vec<u64>>> {
        let mut all = BTreeMap::<_, Vec<_>>::new();
        for _ in 0..6 {
            sleep(period).await;
            for (command, nodes) in [("agent", &[NEVER_KILLED][..]), ("operator", &NODES)] {
                let script =
                    format!("grep RssAnon /proc/$(pgrep -of '^/usr/bin/gpuwright {command}')/status || true");
                let read = async || {
                    let texts =
                        try_join_all(nodes.iter().map(|node| self.cluster.on_nth_node(*node, &script)))
                            .await?;
                    Ok(texts.concat().split_whitespace().nth(1).and_then(|kib| kib.parse().ok()))
                };
                all.entry(command).or_default().push(poll("a process", read).await.context(command)?);
            }
        }
        Ok(all)
    }
}
