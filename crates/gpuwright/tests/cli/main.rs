//! The program as people run it, on simulated machines.
//!
//! Ignored tests named `with_tools_…` are run by `cargo xtask test`. Those named `optional_…` need NVIDIA's own
//! programs; CONTRIBUTING.md says how to run them.
#![cfg(test)]

mod apply;
mod boot;
mod cdi;
mod check;
mod discovery;
mod doctor;
mod documents;
mod driver;
mod driver_layouts;
mod driver_root;
mod faulty_gpus;
mod gpu_layouts;
mod gpu_metrics;
mod hooks;
mod host;
mod in_image;
mod manual;
mod mig_parted;
mod modules;
mod mps;
mod nvml;
mod originals;
mod packages;
mod plugin;
mod plugin_config;
mod process;
mod recordings;
mod replay;
mod report;
mod simulator;
mod smi;
mod stored;
mod values;

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use gpuwright_sim::Machine;
use serde_json::Value;

use self::host::{Host, remove_if_present, sim_library};
use self::process::{KillOnDrop, Outcome, assert_contains, run_to_end};

const PROGRAM: &str = env!("CARGO_BIN_EXE_gpuwright");
const A100: &str = "a100-sxm4-40gb";
const H100: &str = "h100-sxm-80gb";

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

/// An entry of a MIG config that turns MIG on.
fn on(devices: &str, layout: &str) -> String {
    format!("{{devices: {devices}, mig-enabled: true, mig-devices: {{{layout}}}}}")
}

/// An entry of a MIG config that turns MIG off.
fn off(devices: &str) -> String {
    format!("{{devices: {devices}, mig-enabled: false}}")
}
