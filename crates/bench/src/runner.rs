//! Runs the chosen benchmarks for each side, and collects their figures.

use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::{Result, ensure};
use clap::ValueEnum;
use gpuwright_testbed::Cluster;

use crate::table::{Figure, Table};
use crate::{
    PROGRAM, block_on, change, claims, commands, fleet, gpu_metrics, growth, library_of, operator, programs,
};

/// Measures on the real cluster, and prints a table
#[derive(clap::Args)]
pub struct Bench {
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
    /// For the stream and for each load. NVIDIA's side gets a tenth
    #[arg(long, default_value = "1000")]
    pub pods: usize,
    /// Run only this one of the loads
    #[arg(long)]
    pub load: Option<gpuwright_testbed::load::Load>,
    #[arg(long, default_value = "1")]
    pub seed: u64,
    #[arg(long, env = PROGRAM, hide = true)]
    pub program: PathBuf,
    #[arg(skip)]
    table: Mutex<Table>,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    Change,
    Quiet,
    Loads,
    Addition,
    EightGpus,
    HungGpu,
    Stream,
    Calls,
    Plugin,
    Operator,
    Growth,
    HeldReplicas,
    Fleet,
    Commands,
    GpuMetrics,
    MetricsGrowth,
    Healing,
    DynamicMig,
    LargeQueue,
    ShiftingMix,
    OnDemand,
    Claims,
    Kills,
}

/// Whose programs are measured.
#[derive(Clone, Copy)]
pub enum Side<'a> {
    Ours,
    Nvidia(&'a Path),
}

impl Side<'_> {
    pub fn is_ours(self) -> bool {
        matches!(self, Self::Ours)
    }
}

impl Bench {
    pub fn library(&self) -> PathBuf {
        library_of(&self.program)
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn record(&self, side: Side, measure: &str, figure: Figure) {
        eprintln!("{}: {measure}: {figure}", if side.is_ours() { "gpuwright" } else { "NVIDIA" });
        self.table().record(side, measure, figure);
    }

    fn measure(&self, part: Part, side: Side) -> Result<()> {
        let program = &self.program;
        let fifth = self.nodes / 5;
        match part {
            Part::Change => change::with_a_waiting_pod(self, side),
            Part::EightGpus => change::on_a_slow_driver(self, side),
            Part::Stream => change::beside_a_stream_of_pods(self, side),
            Part::Calls => block_on(programs::calls(self, side)),
            Part::Plugin => block_on(programs::plugin(self, side)),
            Part::Operator => {
                Cluster::with_nodes(program, 0, "t4", async |cluster| {
                    operator::beside_a_bare_client(self, side, cluster, self.nodes).await
                })?;
                Cluster::with_nodes(program, 0, "t4", async |cluster| {
                    operator::with_pods(self, side, cluster, fifth).await
                })
            }
            _ if !side.is_ours() => Ok(()),
            Part::Quiet => change::on_a_quiet_node(self),
            Part::Loads => change::under_each_load(self),
            Part::Addition => change::that_only_adds(self),
            Part::HungGpu => change::beside_a_hung_gpu(self),
            Part::Growth => growth::measure(self),
            Part::HeldReplicas => growth::idle_with_held_replicas(self),
            Part::Fleet => Cluster::with_nodes(program, 1, "t4", async |cluster| {
                fleet::measure(self, cluster, fifth).await
            }),
            Part::Commands => Cluster::with_nodes(program, 0, "t4", async |cluster| {
                commands::measure(self, cluster, fifth).await
            }),
            Part::GpuMetrics => gpu_metrics::measure(self),
            Part::MetricsGrowth => gpu_metrics::growth(self),
            Part::Healing => crate::healing::measure(self),
            Part::DynamicMig => crate::dynamic_mig::binding(self),
            Part::LargeQueue => Cluster::with_nodes(program, 1, "t4", async |cluster| {
                crate::dynamic_mig::large_queue(self, cluster, fifth).await
            }),
            Part::ShiftingMix => crate::shifting_mix::measure(self),
            Part::OnDemand => claims::on_demand(self),
            Part::Claims => claims::stream(self),
            Part::Kills => change::among_kills(self),
        }
    }

    /// A part that fails does not take the others' figures with it.
    pub fn run(&self) -> Result<()> {
        let mut failures = 0;
        let nvidia = self.nvidia.as_deref().map(Path::canonicalize).transpose()?;
        for part in if self.parts.is_empty() { Part::value_variants() } else { &self.parts } {
            for side in [Side::Ours].into_iter().chain(nvidia.as_deref().map(Side::Nvidia)) {
                if let Err(error) = self.measure(*part, side) {
                    eprintln!("{part:?} failed: {error:#}");
                    failures += 1;
                }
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
