//! The demo, the benchmarks, and the replay of a history. `cargo xtask` runs this after setting things up.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;
use gpuwright_testbed::{Cluster, Setup, World, bench, claims, fleet, footprint, history, scale, story};

#[derive(Parser)]
enum Task {
    /// With no program, the agent runs in this process against stand-ins
    Demo { program: Option<PathBuf> },
    Bench {
        program: PathBuf,
        /// Measure only these
        #[arg(value_parser = ["footprint", "idle", "churn", "operator", "fleet", "claims", "on-demand"])]
        parts: Vec<String>,
        /// For the operator. The fleets have a fiftieth and a fifth of that
        #[arg(long, default_value = "5000")]
        nodes: usize,
        #[arg(long, default_value = "100")]
        changes: usize,
        #[arg(long, default_value = "1")]
        seed: u64,
    },
    /// Replays one seed with its log, or plays the seeds from `seed` up to `end` quietly
    History { seed: u64, end: Option<u64> },
}

fn print_step(action: &str, outcome: &str, time: Duration) {
    println!("{:>5.2} s  {action:<31} {outcome}", time.as_secs_f64());
}

/// Logs show the paused clock.
struct Clock(std::sync::OnceLock<tokio::time::Instant>);

impl tracing_subscriber::fmt::time::FormatTime for Clock {
    fn format_time(&self, line: &mut tracing_subscriber::fmt::format::Writer<'_>) -> std::fmt::Result {
        write!(line, "{:8.3}", self.0.get_or_init(tokio::time::Instant::now).elapsed().as_secs_f64())
    }
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo { program: Some(program) } => {
            println!("Starting a Kubernetes cluster whose node has two simulated H100s");
            Cluster::with(&program, story::GPUS, async |cluster| {
                let _agent = cluster.start_agent(&[])?;
                story::tell(cluster, print_step).await
            })
        }
        Task::Demo { program: None } => {
            println!("Two simulated H100s, with stand-ins for Kubernetes whose delays are modelled");
            let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
            runtime
                .block_on(async { story::tell(&World::started(Setup::new(story::GPUS))?, print_step).await })
        }
        Task::Bench { program, parts, nodes, changes, seed } => {
            let (library, has) = (program.with_file_name("libnvidia_ml_sim.so"), |part: &str| {
                parts.is_empty() || parts.iter().any(|it| it == part)
            });
            if has("footprint") {
                Cluster::with(&program, footprint::GPUS, async |cluster| {
                    footprint::measure(cluster, &library).await
                })?;
            }
            if has("idle") {
                let times =
                    Cluster::with(&program, bench::GPUS, async |cluster| bench::idle(cluster, 21).await)?;
                println!(
                    "Idle node, label to allocatable: median {:.0?}, worst {:.0?}",
                    times[times.len() / 2],
                    times[times.len() - 1]
                );
            }
            if has("operator") {
                Cluster::with_nodes(&program, 0, bench::GPUS, async |cluster| {
                    scale::measure(cluster, nodes).await
                })?;
            }
            for count in [nodes / 50, nodes / 5].into_iter().filter(|_| has("fleet")) {
                Cluster::with_nodes(&program, 1, bench::GPUS, async |cluster| {
                    fleet::measure(cluster, count).await
                })?;
            }
            if has("on-demand") {
                let [fixed, cut] =
                    Cluster::with_gates(&program, claims::GPUS, claims::GATES, async |cluster| {
                        cluster.lay_out_driver(&library).await?;
                        let _programs = (cluster.add_operator().await?, cluster.start_on_nvml(&[])?);
                        claims::start_times(cluster, 21).await
                    })?;
                println!(
                    "A pod with a claim runs after a median of {fixed:.2?} if its slice exists, and {cut:.2?} if it is cut"
                );
            }
            if has("claims") {
                let churn = Cluster::with_gates(&program, claims::GPUS, claims::GATES, async |cluster| {
                    let (_operator, agent) = (cluster.add_operator().await?, cluster.start_agent(&[])?);
                    claims::follow(cluster, "{migOnDemand: true}").await?;
                    claims::churn(cluster, agent, 2 * changes, seed).await
                })?;
                println!("{} claims left no instance, and no pod lost its device: {churn:?}", 2 * changes);
            }
            if has("churn") {
                let churn = Cluster::with(&program, bench::GPUS, async |cluster| {
                    bench::churn(cluster, changes, seed).await
                })?;
                println!("{changes} changes under a stream of pods: {churn:#?}");
                ensure!(churn.is_clean(), "the target is no lost pod, no destroyed instance and no crash");
            }
            Ok(())
        }
        Task::History { seed, end: Some(end) } => {
            let failures = (seed..end)
                .filter_map(|seed| history::play(seed, None).err())
                .inspect(|error| println!("{error:#}"))
                .count();
            ensure!(failures == 0, "{failures} histories failed");
            Ok(())
        }
        Task::History { seed, end: None } => {
            let logs = tracing_subscriber::fmt().with_max_level(tracing::Level::DEBUG).with_target(false);
            logs.with_timer(Clock(Default::default())).init();
            history::play(seed, None).map(drop)
        }
    }
}
