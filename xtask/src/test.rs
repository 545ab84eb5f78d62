//! `cargo xtask test`, which is what CI runs.

use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, anyhow, ensure};

use crate::tiers::{GUEST_TESTS, GUIDE_TESTS, LONG_TESTS, UPGRADE_TESTS};
use crate::tools::{Python, Tools};
use crate::{cargo, run};

const SCRIPTS: &[&str] = &[
    ".ci/run",
    "crates/gpuwright/tests/cli/in_image.sh",
    "crates/sim/src/driver_root/modprobe.sh",
    "crates/testbed/stand-in.sh",
    "examples/kind/up.sh",
    "xtask/cluster.sh",
    "xtask/debian.sh",
    "xtask/gpu/run.sh",
    "xtask/guest-init.sh",
    "xtask/guest.sh",
    "xtask/lint.sh",
    "xtask/nvidia-drivers.sh",
];

/// The tests that take minutes of processor time. Their clock is paused, so they can be kept waiting.
const HISTORIES: &str = "histories::";

/// It starts pods as fast as the machine can, so any test beside it would time out.
const LOAD_TEST: &str = "fence::no_pod_is_lost_whatever_it_tolerates_and_however_slow_its_scheduler_is";

/// The optional tools that could be installed on this machine.
struct InstalledTools {
    shellcheck: Option<PathBuf>,
    actionlint: Option<PathBuf>,
    python: Option<Python>,
    nvidia_drivers: Option<PathBuf>,
    /// Parts of the names of the tests that lack their program.
    skipped: Vec<&'static str>,
    has_cluster: bool,
}

fn install(tools: &Tools) -> Result<InstalledTools> {
    let python = tools.optional("the tests with NVIDIA's header and Python binding", Tools::python)?;
    let mut skipped = if python.is_some() { Vec::new() } else { vec!["header", "python"] };
    for (program, package, tests) in [
        ("dbus-daemon", "dbus", "over_the_bus"),
        ("systemd-analyze", "systemd", "systemd_accepts"),
        ("dpkg-deb", "dpkg", "debian_package"),
    ] {
        let found =
            tools.optional(&format!("the test with {program}"), |tools| tools.system(program, package))?;
        if found.is_none() {
            skipped.push(tests);
        };
    }
    let nvidia_drivers = tools.optional("the tests with NVIDIA's programs", Tools::nvidia_drivers)?;
    if nvidia_drivers.is_none() {
        skipped.push("in_image::");
    };
    Ok(InstalledTools {
        shellcheck: tools.optional("shellcheck", |tools| tools.conda("shellcheck", "shellcheck=0.11"))?,
        actionlint: tools.optional("actionlint", |tools| tools.conda("actionlint", "actionlint=1.7"))?,
        has_cluster: tools.optional("the tests on the real cluster", Tools::cluster)?.is_some(),
        python,
        nvidia_drivers,
        skipped,
    })
}

/// Builds with clippy as the compiler of our own crates, so a warning from either is an error.
pub fn linted(line: &str) -> Result<Command> {
    let mut command = cargo(line);
    command.env("RUSTC_WORKSPACE_WRAPPER", std::env::current_dir()?.join("xtask/lint.sh"));
    Ok(command)
}

pub fn run_all(tools: &Tools) -> Result<()> {
    run(&mut cargo("fmt --all --check"))?;
    // Installing mostly waits for downloads.
    let installed = std::thread::scope(|scope| {
        let installed = scope.spawn(|| install(tools));
        run(&mut linted("test --workspace --locked --no-run")?)?;
        installed.join().map_err(|_| anyhow!("installing the tools panicked"))?
    })?;
    // The programs that no test runs.
    run(&mut linted("build --workspace --locked --bins --tests")?)?;
    let has_cluster = installed.has_cluster;
    std::thread::scope(|scope| {
        let histories = scope.spawn(play_histories);
        let others = check_without_cluster(installed);
        others.and(histories.join().map_err(|_| anyhow!("playing the histories panicked"))?)
    })?;
    if has_cluster {
        run_cluster_tests()?;
    }
    Ok(())
}

/// Runs the seeded histories at low priority, in the time that the other tests leave idle.
fn play_histories() -> Result<()> {
    let mut command = linted("test --workspace --locked --test agent")?;
    let output = command.args(["--config", "target.'cfg(unix)'.runner='nice -n 19'", HISTORIES]).output()?;
    eprint!("{}{}", String::from_utf8_lossy(&output.stderr), String::from_utf8_lossy(&output.stdout));
    ensure!(output.status.success(), "the histories ended with {}", output.status);
    Ok(())
}

fn check_without_cluster(installed: InstalledTools) -> Result<()> {
    if let Some(shellcheck) = installed.shellcheck {
        run(Command::new(shellcheck).args(SCRIPTS))?;
    }
    if let Some(actionlint) = installed.actionlint {
        run(Command::new(actionlint).args([".github/workflows/release.yml", "examples/kind/workflow.yml"]))?;
    }
    run(linted("test --workspace --locked -- --skip")?.arg(HISTORIES))?;

    let mut with_tools = linted("test --workspace --locked -- --ignored with_tools")?;
    if let Some(python) = installed.python {
        run(Command::new(python.ruff).args(["check", "--no-cache", "crates"]))?;
        with_tools.env("TOOLS_PYTHON", python.interpreter).env("NVML_HEADER", python.header);
    }
    with_tools.envs(installed.nvidia_drivers.map(|folder| ("NVIDIA_DRIVERS", folder)));
    run(with_tools.args(installed.skipped.iter().flat_map(|name| ["--skip", name])))
}

/// Nothing that keeps the cores busy may run meanwhile, not even at low priority. A pod that requests no CPU has less
/// weight still, and its container could take a minute to start.
fn run_cluster_tests() -> Result<()> {
    let cluster_tests = || -> Result<Command> {
        let mut command = linted("test --workspace --locked --test cluster -- --ignored --test-threads 2")?;
        // A cluster needs a core while it starts, and less of it if its programs collect garbage less often.
        command.env("GOGC", "300");
        Ok(command)
    };
    let skipped =
        ["optional", LOAD_TEST, UPGRADE_TESTS, GUIDE_TESTS, GUEST_TESTS].into_iter().chain(LONG_TESTS);
    run(cluster_tests()?.args(skipped.flat_map(|name| ["--skip", name])))?;
    run(cluster_tests()?.args(["--exact", LOAD_TEST]))
}
