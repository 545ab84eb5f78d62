//! `cargo xtask`: each task does all of its own set-up.

mod tools;

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Parser;

use crate::tools::Tools;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Repartition two simulated H100s around a running pod, and time each step
    Demo,
    /// Check the format, run the linters, and run every test
    Test,
    /// Measure on the real cluster: [footprint] [idle] [churn] [operator] [fleet] [claims] [on-demand] [--nodes N] [--changes N] [--seed N]
    Bench {
        #[arg(allow_hyphen_values = true)]
        flags: Vec<String>,
    },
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
            let (program, has_cluster) =
                (build()?.join("gpuwright"), tools.optional("the real cluster", Tools::cluster)?.is_some());
            run(testbed("demo").args(has_cluster.then_some(program)))
        }
        Task::Test => test(&tools),
        Task::Bench { flags } => {
            tools.cluster()?;
            build()?;
            run(testbed("bench").arg(release()?.join("gpuwright")).args(flags))
        }
        Task::Image { name, output, rootfs } => {
            let (built, output) = (release()?, output.unwrap_or(target().join("gpuwright.tar")));
            let files = xtask::image::files(&built.join("gpuwright"), &built.join("libnvidia_ml_sim.so"))?;
            match rootfs {
                Some(folder) => xtask::image::unpack(&files, &folder),
                None => xtask::image::write(&files, "/usr/bin/gpuwright", &name, &output)
                    .inspect(|()| println!("{name} is in {}", output.display())),
            }
        }
        Task::History { seed, end } => {
            build()?;
            run(testbed("history").args([seed].into_iter().chain(end).map(|number| number.to_string())))
        }
    }
}

fn test(tools: &Tools) -> Result<()> {
    run(&mut cargo("fmt --all --check"))?;
    run(&mut cargo("clippy --workspace --all-targets --locked -- --deny warnings"))?;
    if let Some(shellcheck) = tools.optional("shellcheck", |tools| tools.conda("shellcheck", "0.11"))? {
        run(Command::new(shellcheck).args([
            ".ci/run",
            "xtask/cluster.sh",
            "examples/kind/up.sh",
            "crates/testbed/stand-in.sh",
        ]))?;
    }
    if let Some(actionlint) = tools.optional("actionlint", |tools| tools.conda("actionlint", "1.7"))? {
        run(Command::new(actionlint).args([".github/workflows/release.yml", "examples/kind/workflow.yml"]))?;
    }
    run(&mut cargo("test --workspace --locked"))?;

    let mut with_tools = cargo("test --workspace --locked --tests -- --ignored with_tools");
    match tools.optional("the tests with NVIDIA's header and Python binding", Tools::python)? {
        Some(python) => {
            run(Command::new(python.ruff).args(["check", "--no-cache", "crates"]))?;
            with_tools.env("TOOLS_PYTHON", python.interpreter).env("NVML_HEADER", python.header)
        }
        None => with_tools.args(["--skip", "header", "--skip", "python"]),
    };
    for (program, package, tests) in
        [("dbus-daemon", "dbus", "over_the_bus"), ("systemd-analyze", "systemd", "systemd_accepts")]
    {
        if tools
            .optional(&format!("the test with {program}"), |tools| tools.system(program, package))?
            .is_none()
        {
            with_tools.args(["--skip", tests]);
        }
    }
    run(&mut with_tools)?;

    if tools.optional("the tests on the real cluster", Tools::cluster)?.is_some() {
        // A cluster mostly waits, but needs a core while it starts.
        run(&mut cargo(
            "test --workspace --locked --test cluster -- --ignored --skip optional --test-threads 2",
        ))?;
    }
    Ok(())
}

fn target() -> PathBuf {
    std::env::var_os("CARGO_TARGET_DIR").unwrap_or("target".into()).into()
}

/// Returns the folder with the programs.
fn build() -> Result<PathBuf> {
    run(&mut cargo("build --workspace --locked")).map(|()| target().join("debug"))
}

fn release() -> Result<PathBuf> {
    run(&mut cargo("build --release --locked --package gpuwright --package gpuwright-sim-nvml"))
        .map(|()| target().join("release"))
}

fn testbed(task: &str) -> Command {
    let mut command = Command::new(target().join("debug/gpuwright-testbed"));
    command.arg(task);
    command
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
