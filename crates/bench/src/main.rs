//! The demo, the tutorial's cluster, the benchmarks, the soak, and the replay of a history. `cargo xtask` runs this after setting things up.

mod change;
mod claims;
mod commands;
mod dynamic_mig;
mod fleet;
mod gpu_metrics;
mod growth;
mod healing;
mod operator;
mod programs;
mod registration;
mod replay;
mod runner;
mod shifting_mix;
mod soak;
mod stack;
mod table;
mod usage;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use gpuwright_testbed::{Cluster, Setup, World, demo};
use tokio::signal::unix::{SignalKind, signal};

use crate::runner::{Bench, Side};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// With no program, the agent runs in this process against stand-ins
    Demo {
        #[arg(long, env = PROGRAM)]
        program: Option<PathBuf>,
    },
    /// Opens a shell on a throwaway cluster
    Cluster {
        #[arg(long, env = PROGRAM)]
        program: PathBuf,
    },
    Bench(Bench),
    Soak(soak::Soak),
    /// Replays one seed with its log, or plays the seeds from `seed` up to `end` quietly
    History {
        seed: u64,
        end: Option<u64>,
    },
}

const PROGRAM: &str = "GPUWRIGHT_PROGRAM";

fn library_of(program: &Path) -> PathBuf {
    program.with_file_name("libnvidia_ml_sim.so")
}

fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

fn print_step(action: &str, outcome: &str, time: Duration) {
    println!("{:>5.2} s  {action:<31} {outcome}", time.as_secs_f64());
}

fn open_shell(program: &Path) -> Result<()> {
    println!("Starting a Kubernetes cluster with one node, node-1");
    Cluster::with_gated_nodes(program, 1, gpuwright_testbed::claims::GATES, async |cluster| {
        // If Ctrl-C ended this process, the cluster would stay.
        let _interrupts = signal(SignalKind::interrupt())?;
        cluster.load_manual_images(&library_of(program)).await?;
        println!("This shell has kubectl, helm and gpuwright. \"exit\" removes the cluster.");
        cluster.shell()?.env("PS1", "cluster$ ").status()?;
        Ok(())
    })
}

fn main() -> Result<()> {
    match Task::parse() {
        Task::Demo { program: Some(program) } => {
            println!("Starting a Kubernetes cluster whose node has two simulated H100s");
            Cluster::with(&program, demo::GPUS, async |cluster| {
                let _agent = cluster.start_agent(&[])?;
                demo::run(cluster, print_step).await
            })
        }
        Task::Demo { program: None } => {
            println!("Two simulated H100s, with stand-ins for Kubernetes whose delays are modelled");
            block_on(async { demo::run(&World::started(Setup::new(demo::GPUS))?, print_step).await })
        }
        Task::Cluster { program } => open_shell(&program),
        Task::Bench(bench) => bench.run(),
        Task::Soak(soak) => soak.run(),
        Task::History { seed, end: Some(end) } => replay::many(seed..end),
        Task::History { seed, end: None } => replay::one(seed),
    }
}
