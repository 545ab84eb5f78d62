//! `cargo xtask`: each task does all of its own set-up.

mod test;
mod tiers;
mod tools;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::tiers::Tier;
use crate::tools::Tools;

/// Tells the benchmarks which program to run.
const PROGRAM: &str = "GPUWRIGHT_PROGRAM";

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Repartition two simulated H100s around a running pod, and time each step
    Demo,
    /// Open a shell on a throwaway Kubernetes cluster, for the tutorial. Needs root
    Cluster,
    /// Check the format, run the linters, and run every test
    Test {
        /// Then run the slower tiers: more histories, long cluster tests, the upgrade, the guides, containerd 2, Kubernetes 1.30 and a QEMU guest
        #[arg(long)]
        full: bool,
        /// Run only this one of the slower tiers
        #[arg(long, conflicts_with = "full")]
        tier: Option<Tier>,
    },
    /// Measure on the real cluster, beside NVIDIA's programs if they are given
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(allow_hyphen_values = true)]
        flags: Vec<String>,
    },
    /// Run three real nodes for half an hour under changes and faults
    #[command(disable_help_flag = true)]
    Soak {
        #[arg(allow_hyphen_values = true)]
        flags: Vec<String>,
    },
    /// Fuzz the parsers and the planner. Needs cargo-fuzz
    Fuzz {
        /// How long to fuzz each target
        #[arg(long, default_value = "300")]
        seconds: u32,
        #[arg(default_values = ["files", "words", "captures", "planner"])]
        targets: Vec<String>,
    },
    /// Build the tarball, the Debian package and the chart's archive into target/dist
    Package,
    /// Build target/gpu, a folder that checks gpuwright against a real GPU machine and writes a report
    Gpu,
    /// Build the container image as an OCI archive
    Image {
        #[arg(long, default_value = concat!("localhost/gpuwright:", env!("CARGO_PKG_VERSION")))]
        name: String,
        /// [default: gpuwright.tar in the target folder]
        #[arg(short, long, value_name = "FILE")]
        output: Option<PathBuf>,
        /// Lay its files out in this folder instead
        #[arg(long, value_name = "DIR", conflicts_with = "output")]
        rootfs: Option<PathBuf>,
    },
    /// Replay one seeded history with its log, or play the seeds from SEED up to END
    History { seed: u64, end: Option<u64> },
}

fn main() -> Result<()> {
    std::env::set_current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join(".."))?;
    let tools = Tools::new()?;
    match Task::parse() {
        Task::Demo => {
            let has_cluster = tools.optional("the real cluster", Tools::cluster)?.is_some();
            let mut command = bench("demo")?;
            if has_cluster {
                command.env(PROGRAM, target().join("debug/gpuwright"));
            }
            run(&mut command)
        }
        Task::Cluster => {
            tools.cluster()?;
            run(bench("cluster")?.env(PROGRAM, target().join("debug/gpuwright")))
        }
        Task::Test { tier: Some(tier), .. } => tiers::run_tiers(&tools, &[tier], |line| Ok(cargo(line))),
        Task::Test { full: false, tier: None } => test::run_all(&tools),
        Task::Test { full: true, tier: None } => {
            test::run_all(&tools)?;
            tiers::run_tiers(&tools, &Tier::ALL, test::linted)
        }
        Task::Bench { flags } => measure(&tools, "bench", &flags),
        Task::Soak { flags } => measure(&tools, "soak", &flags),
        Task::Fuzz { seconds, targets } => targets.iter().try_for_each(|target| fuzz(target, seconds)),
        Task::Package => {
            let built = release()?;
            let folder = target().join("dist");
            xtask::package::write_all(&built.join("gpuwright"), &built.join("libnvidia_ml_sim.so"), &folder)?;
            let helm = tools.conda("helm", "kubernetes-helm")?;
            run(Command::new(helm).args(["package", "charts/gpuwright", "--destination"]).arg(folder))
        }
        Task::Gpu => build_gpu_folder(),
        Task::Image { name, output, rootfs } => {
            let built = release()?;
            let output = output.unwrap_or(target().join("gpuwright.tar"));
            let files = xtask::image::files(&built.join("gpuwright"), &built.join("libnvidia_ml_sim.so"))?;
            match rootfs {
                Some(folder) => xtask::image::unpack(&files, &folder),
                None => {
                    xtask::image::write(&files, "/usr/bin/gpuwright", &name, &output)?;
                    println!("{name} is in {}", output.display());
                    Ok(())
                }
            }
        }
        Task::History { seed, end } => {
            run(bench("history")?.args([seed].into_iter().chain(end).map(|number| number.to_string())))
        }
    }
}

fn build_gpu_folder() -> Result<()> {
    const MIB: u64 = 1024 * 1024;
    const MAX_SIZE: u64 = 60 * MIB;
    let built = release()?;
    let folder = target().join("gpu");
    let size =
        xtask::gpu::write_folder(&built.join("gpuwright"), &built.join("libnvidia_ml_sim.so"), &folder)?;
    ensure!(size < MAX_SIZE, "{} has {} MiB; the limit is {}", folder.display(), size / MIB, MAX_SIZE / MIB);
    println!(
        "Copy {} ({} MiB) to a GPU machine, and run its run.sh there.",
        folder.display(),
        size.div_ceil(MIB)
    );
    Ok(())
}

fn measure(tools: &Tools, task: &str, flags: &[String]) -> Result<()> {
    let mut command = bench(task)?;
    if !flags.iter().any(|flag| flag == "--help" || flag == "-h") {
        tools.cluster()?;
        command.env(PROGRAM, release()?.join("gpuwright"));
    }
    run(command.args(flags))
}

fn fuzz(target: &str, seconds: u32) -> Result<()> {
    let corpus = format!("crates/fuzz/corpus/{target}");
    let samples = format!("crates/fuzz/samples/{target}");
    std::fs::create_dir_all(&corpus)?;
    // Sanitizers need a nightly compiler, and this code has nothing unsafe for them to find.
    let mut command = cargo("fuzz run --fuzz-dir crates/fuzz --dev --sanitizer none");
    command.args([target, &corpus]);
    if Path::new(&samples).exists() {
        command.arg(samples);
    }
    run(command.args(["--", "-timeout=10", "-max_len=4096", &format!("-max_total_time={seconds}")]))
}

fn target() -> PathBuf {
    std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()).into()
}

/// Returns the folder with the programs.
fn release() -> Result<PathBuf> {
    run(&mut cargo("build --release --locked --package gpuwright --package gpuwright-sim-nvml"))
        .map(|()| target().join("release"))
}

fn bench(task: &str) -> Result<Command> {
    run(&mut cargo("build --workspace --locked"))?;
    let mut command = Command::new(target().join("debug/gpuwright-bench"));
    command.arg(task);
    Ok(command)
}

fn cargo(line: &str) -> Command {
    let mut command = Command::new(std::env::var_os("CARGO").unwrap_or("cargo".into()));
    command.args(line.split(' '));
    // `cargo run` describes xtask in these, and build scripts that watch them would run again at each switch.
    for (name, _) in std::env::vars_os() {
        if name
            .to_str()
            .is_some_and(|name| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
        {
            command.env_remove(name);
        }
    }
    command
}

fn run(command: &mut Command) -> Result<()> {
    let line: Vec<_> = [command.get_program()]
        .into_iter()
        .chain(command.get_args())
        .map(|word| word.to_string_lossy())
        .collect();
    let line = line.join(" ");
    let status = command.status().with_context(|| format!("cannot run {line}"))?;
    ensure!(status.success(), "{line} ended with {status}");
    Ok(())
}
