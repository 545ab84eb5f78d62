//! The program as people run it, on simulated machines.
//!
//! Ignored tests named `with_tools_…` are run by `cargo xtask test`. Those named `optional_…` need NVIDIA's own
//! programs; CONTRIBUTING.md says how to run them.
#![cfg(test)]

mod apply;
mod boot;
mod cdi;
mod check;
mod documents;
mod driver;
mod driver_layouts;
mod driver_root;
mod hooks;
mod in_image;
mod link;
mod mps;
mod nvml;
mod originals;
mod packages;
mod plugin;
mod recordings;
mod report;
mod roles;
mod sick_gpus;
mod simulator;
mod smi;

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use gpuwright_sim::{Machine, Simulator, parse_spec};
use gpuwright_testbed::layouts;
use serde_json::Value;

const PROGRAM: &str = env!("CARGO_BIN_EXE_gpuwright");
const A100: &str = "a100-sxm4-40gb";
const H100: &str = "h100-sxm-80gb";

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// A simulated machine, and a folder to work in.
struct Host {
    folder: tempfile::TempDir,
    simulator: Simulator,
}

struct Ran {
    status: Option<i32>,
    stdout: String,
    stderr: String,
}

fn finish(command: &mut Command) -> Ran {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    Ran { status: output.status.code(), stdout: text(&output.stdout), stderr: text(&output.stderr) }
}

impl Ran {
    #[track_caller]
    fn ok(self) -> String {
        assert_eq!(self.status, Some(0), "{}{}", self.stdout, self.stderr);
        self.stdout
    }

    #[track_caller]
    fn json(self) -> Value {
        serde_json::from_str(&self.ok()).unwrap()
    }

    #[track_caller]
    fn says(self, parts: &[&str]) -> Self {
        parts.iter().for_each(|part| assert!(self.stderr.contains(part), "no {part:?} in: {}", self.stderr));
        self
    }

    #[track_caller]
    fn fails(self, parts: &[&str]) -> Self {
        assert_eq!(self.status, Some(1), "{}{}", self.stdout, self.stderr);
        self.says(parts)
    }
}

impl Host {
    fn new(gpus: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let machine = Machine::new("test", &parse_spec(gpus).unwrap());
        let simulator = Simulator::in_folder(&folder.path().join("sim"), Some(machine)).unwrap();
        Self { folder, simulator }
    }

    /// With every GPU in this layout.
    fn at(gpus: &str, layout: &str) -> Self {
        let host = Self::new(gpus);
        host.apply(layout).ok();
        host
    }

    fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// The line is split at spaces. It sees no GPUs unless it names some, and never this machine's own.
    fn bare(&self, program: impl AsRef<Path>, line: &str) -> Command {
        let mut command = Command::new(program.as_ref());
        command
            .args(line.split_whitespace())
            .current_dir(&self.folder)
            .env_clear()
            .env("PATH", "/usr/bin:/bin");
        command.env("GPUWRIGHT_DRIVER_ROOT", self.path("root")).env("GPUWRIGHT_LOCK_DIR", self.path("lock"));
        command
    }

    fn command(&self, line: &str) -> Command {
        let mut command = self.bare(PROGRAM, line);
        command.env("GPUWRIGHT_SIM_DIR", self.path("sim"));
        command
    }

    fn run(&self, line: &str) -> Ran {
        finish(&mut self.command(line))
    }

    /// Starts a command, and waits until it has said `text`.
    fn start_until(&self, line: &str, text: &str) -> Child {
        let mut child = self.command(line).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let mut said = BufReader::new(child.stderr.as_mut().unwrap()).lines().map_while(Result::ok);
        assert!(said.any(|line| line.contains(text)), "it ended without saying {text:?}");
        child
    }

    /// Writes `config.yaml` with one config of these entries.
    fn config(&self, entries: &[String]) {
        self.write(
            "config.yaml",
            format!("version: v1\nmig-configs:\n  wish:\n    - {}\n", entries.join("\n    - ")),
        );
    }

    fn apply(&self, layout: &str) -> Ran {
        self.config(&[on("all", layout)]);
        self.run("mig apply -f config.yaml")
    }

    fn machine<T>(&self, act: impl FnOnce(&mut Machine) -> T) -> T {
        self.simulator.with(act).unwrap()
    }

    fn layouts(&self) -> Vec<String> {
        self.machine(layouts)
    }

    fn devices(&self) -> Vec<String> {
        self.machine(|machine| {
            machine.gpus.iter().flat_map(|gpu| gpu.devices()).map(|id| id.to_string()).collect()
        })
    }

    /// The create and destroy calls since this was last asked.
    fn calls(&self) -> (u64, u64) {
        self.machine(|machine| (machine.creates_and_destroys(), machine.calls.clear()).0)
    }

    /// Lays out the driver root that commands from [`Self::bare`] use.
    fn with_driver_root(self) -> Self {
        let library = std::env::current_exe().unwrap().with_file_name("libnvidia_ml_sim.so");
        finish(self.command("sim driver-root root --library").arg(library)).ok();
        self
    }

    /// Through the real NVML backend.
    fn on_nvml(&self, line: &str) -> Ran {
        finish(&mut self.bare(PROGRAM, line))
    }
}

fn on(devices: &str, layout: &str) -> String {
    format!("{{devices: {devices}, mig-enabled: true, mig-devices: {{{layout}}}}}")
}

fn off(devices: &str) -> String {
    format!("{{devices: {devices}, mig-enabled: false}}")
}
