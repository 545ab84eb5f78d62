//! The demo, the benchmarks, the soak, and the replay of a history. `cargo xtask` runs this after setting things up.

mod change;
mod claims;
mod fleet;
mod growth;
mod operator;
mod programs;
mod registrar;
mod soak;
mod stack;
mod table;
mod usage;

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Parser, ValueEnum};
use gpuwright_testbed::{Cluster, Setup, World, history, story};

use crate::table::{Figure, Table};

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// With no program, the agent runs in this process against stand-ins
    Demo {
        #[arg(long, env = PROGRAM)]
        program: Option<PathBuf>,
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

/// Measures on the real cluster, and prints a table
#[derive(clap::Args)]
struct Bench {
    /// [default: all]
    parts: Vec<Part>,
    /// Measure NVIDIA's programs too, from a folder like the one in docs/performance.md
    #[arg(long, value_name = "DIR")]
    nvidia: Option<PathBuf>,
    /// Draw the ratios into this SVG file
    #[arg(long, value_name = "FILE")]
    plot: Option<PathBuf>,
    /// For the operator. Its second run and the fleet have a fifth of that
    #[arg(long, default_value = "5000", value_parser = clap::builder::RangedU64ValueParser::<usize>::new().range(5..))]
    nodes: usize,
    /// For the stream. NVIDIA's side gets a tenth
    #[arg(long, default_value = "1000")]
    pods: usize,
    #[arg(long, default_value = "1")]
    seed: u64,
    #[arg(long, env = PROGRAM, hide = true)]
    program: PathBuf,
    #[arg(skip)]
    table: Mutex<Table>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    Change,
    Addition,
    EightGpus,
    HungGpu,
    Stream,
    Calls,
    Plugin,
    Operator,
    Growth,
    Fleet,
    OnDemand,
    Claims,
    Kills,
}

#[derive(Clone, Copy)]
enum Side<'a> {
    Ours,
    Nvidia(&'a Path),
}

impl Side<'_> {
    fn is_ours(self) -> bool {
        matches!(self, Self::Ours)
    }
}

fn library_of(program: &Path) -> PathBuf {
    program.with_file_name("libnvidia_ml_sim.so")
}

fn block_on(work: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(work)
}

impl Bench {
    fn library(&self) -> PathBuf {
        library_of(&self.program)
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn note(&self, side: Side, measure: &str, figure: Figure) {
        eprintln!("{}: {measure}: {figure}", if side.is_ours() { "gpuwright" } else { "NVIDIA" });
        self.table().note(side, measure, figure);
    }

    fn measure(&self, part: Part, side: Side) -> Result<()> {
        let (program, fifth) = (&self.program, self.nodes / 5);
        match part {
            Part::Change => change::with_a_waiting_pod(self, side),
            Part::EightGpus => change::on_a_slow_driver(self, side),
            Part::Stream => change::beside_a_stream_of_pods(self, side),
            Part::Calls => block_on(programs::calls(self, side)),
            Part::Plugin => block_on(programs::plugin(self, side)),
            Part::Operator => {
                Cluster::with_nodes(program, 0, "t4", async |it| {
                    operator::beside_a_bare_client(self, side, it, self.nodes).await
                })?;
                Cluster::with_nodes(program, 0, "t4", async |it| {
                    operator::with_pods(self, side, it, fifth).await
                })
            }
            _ if !side.is_ours() => Ok(()),
            Part::Addition => change::that_only_adds(self),
            Part::HungGpu => change::beside_a_hung_gpu(self),
            Part::Growth => growth::measure(self),
            Part::Fleet => {
                Cluster::with_nodes(program, 1, "t4", async |it| fleet::measure(self, it, fifth).await)
            }
            Part::OnDemand => claims::on_demand(self),
            Part::Claims => claims::stream(self),
            Part::Kills => change::among_kills(self),
        }
    }

    /// A part that fails does not take the others' figures with it.
    fn run(&self) -> Result<()> {
        let (mut failures, nvidia) = (0, self.nvidia.as_deref().map(Path::canonicalize).transpose()?);
        for part in if self.parts.is_empty() { Part::value_variants() } else { &self.parts } {
            for side in [Side::Ours].into_iter().chain(nvidia.as_deref().map(Side::Nvidia)) {
                let outcome =
                    self.measure(*part, side).inspect_err(|error| eprintln!("{part:?} failed: {error:#}"));
                failures += usize::from(outcome.is_err());
            }
        }
        print!("{}", self.table());
        if let Some(path) = &self.plot {
            std::fs::write(path, self.table().plot()?)?;
        }
        ensure!(failures == 0, "{failures} parts failed");
        Ok(())
    }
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
            block_on(async { story::tell(&World::started(Setup::new(story::GPUS))?, print_step).await })
        }
        Task::Bench(bench) => bench.run(),
        Task::Soak(soak) => soak.run(),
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
