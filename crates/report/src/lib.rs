//! Checks what gpuwright reads on this machine against other sources, and changes nothing. Start at [`build`].
//!
//! A step that fails becomes part of the report, and the steps that do not depend on it still run.

mod cdi;
mod comparison;
mod document;
mod inventory;
mod kernel;
mod labels;
mod metrics;
mod run_smi;
mod smi;

use std::cmp::Reverse;
use std::path::PathBuf;
use std::time::Duration;

use gpuwright_machine::conformance::{self, Check};
use gpuwright_machine::{CallTime, Gpus, HostInstallation, Installation, Roots};
use gpuwright_model::{Gpu, Inventory, ListStrategy, MigStrategy, Plan, PluginSettings};
use gpuwright_planner::{AllocateConfig, cdi_file};
use gpuwright_sim::Capture;
use serde_json::Value;

use crate::cdi::HostFiles;
pub use crate::document::Report;
use crate::kernel::Kernel;
use crate::run_smi::read_smi;
pub use crate::smi::{Smi, SmiOutput};

/// How the commands `inspect` and `selftest` print their results, which the report repeats.
pub struct Renderers {
    pub gpu: fn(&Gpu) -> String,
    pub check: fn(&Check) -> String,
}

/// `roots` have to be absolute, because the CDI spec names files by their full paths.
pub async fn build(gpus: &dyn Gpus, roots: Roots, render: &Renderers) -> Report {
    let mut report = Report::default();
    report.add_section("Machine", describe_machine(&roots));

    let inventory = gpus.inventory().await;
    let smi = read_smi(&roots, &mut report).await;
    match inventory {
        Ok(inventory) => {
            add_inspection(&mut report, &inventory, render);
            add_selftest(&mut report, conformance::read_only(gpus).await, render);
            add_metrics(&mut report, gpus, &inventory, smi.is_some().then_some(&roots)).await;
            add_call_times(&mut report, gpus.call_times().await);
            add_comparisons(&mut report, &inventory, smi.as_ref(), roots);
            add_capture(&mut report, &inventory);
        }
        Err(error) => report.add_problem("inspect", error),
    }
    report
}

fn os_name() -> String {
    match std::fs::read_to_string("/etc/os-release") {
        Ok(release) => {
            let name = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
            name.unwrap_or("unknown").trim_matches('"').to_owned()
        }
        Err(error) => format!("unknown (cannot read /etc/os-release: {error})"),
    }
}

fn describe_machine(roots: &Roots) -> String {
    let system = rustix::system::uname();
    [
        format!("OS: {}", os_name()),
        format!("Kernel: {} {}", system.release().to_string_lossy(), system.machine().to_string_lossy()),
        format!("User ID: {}", rustix::process::geteuid().as_raw()),
        format!("Driver root: {}", roots.driver().display()),
        format!("NVML: {}", roots.library().unwrap_or("not found".into()).display()),
    ]
    .join("\n")
}

fn add_inspection(report: &mut Report, inventory: &Inventory, render: &Renderers) {
    let mut parts = vec![format!("Driver {}", inventory.driver_version)];
    parts.extend(inventory.gpus.iter().map(render.gpu));
    report.add_section("inspect", parts.join("\n\n"));
    for gpu in &inventory.unreadable {
        report.add_problem("inspect", gpu);
    }
}

fn add_selftest(report: &mut Report, checks: Vec<Check>, render: &Renderers) {
    let lines: Vec<_> = checks.iter().map(render.check).collect();
    report.add_section("selftest (the read-only conformance suite)", lines.join("\n"));
    for check in checks {
        if let Some(failure) = check.failure {
            report.add_problem("selftest", format!("{}: {failure}", check.description));
        }
    }
}

/// `roots_with_smi` is `None` if `nvidia-smi` cannot be run.
async fn add_metrics(
    report: &mut Report,
    gpus: &dyn Gpus,
    inventory: &Inventory,
    roots_with_smi: Option<&Roots>,
) {
    /// GPM needs two samples that are this far apart.
    const GPM_INTERVAL: Duration = Duration::from_millis(200);
    let before = metrics::sample_all(gpus, inventory).await;
    let smi = match roots_with_smi {
        Some(roots) => {
            run_smi::query(roots, &[&metrics::query(), "--format=csv,noheader,nounits"], report).await
        }
        None => None,
    };
    tokio::time::sleep(GPM_INTERVAL).await;
    let after = metrics::sample_all(gpus, inventory).await;
    report.add_section("GPU metrics", metrics::describe(inventory, &after));
    if let Some(smi) = smi {
        report
            .add_comparison("metrics against nvidia-smi", metrics::compare(inventory, &before, &smi, &after));
    }
}

fn add_call_times(report: &mut Report, mut times: Vec<CallTime>) {
    times.sort_by_key(|time| Reverse(time.total));
    let milliseconds = |duration: Duration| duration.as_secs_f64() * 1000.0;
    let mut lines = vec![format!("{:<52}{:>7}{:>12}{:>12}", "FUNCTION", "CALLS", "TOTAL MS", "LONGEST MS")];
    for time in &times {
        let total = milliseconds(time.total);
        let longest = milliseconds(time.longest);
        lines.push(format!("{:<52}{:>7}{total:>12.3}{longest:>12.3}", time.name, time.count));
    }
    if times.is_empty() {
        report.add_problem("NVML calls", "the NVML process ended before it gave their times");
    }
    report.add_section("NVML calls", lines.join("\n"));
}

fn add_capture(report: &mut Report, inventory: &Inventory) {
    let capture = Capture::of(inventory);
    if let Err(error) = capture.machine("report") {
        report.add_problem("sim capture", format!("the simulator refuses this machine: {error}"));
    }
    match serde_json::to_string(&capture) {
        Ok(text) => report.add_section("sim capture", text),
        Err(error) => report.add_problem("sim capture", error),
    }
}

fn add_comparisons(report: &mut Report, inventory: &Inventory, smi: Option<&Smi>, roots: Roots) {
    let kernel = Kernel::read(&roots.proc(), &roots.sys());
    let nvml = roots.library();
    let installation = HostInstallation {
        roots: Some(roots),
        host: Some("/".into()),
        cdi_folder: PathBuf::new(),
        mps_folder: None,
    };
    let settings = PluginSettings {
        mig_strategy: Some(MigStrategy::Mixed),
        list_strategies: Some(vec![ListStrategy::CdiCri]),
        ..PluginSettings::default()
    };

    let machine_name = installation.machine_name(&settings);
    let labels =
        gpuwright_planner::labels(inventory, &Plan::default(), &settings.scheme(), machine_name.as_deref());
    let lines: Vec<_> = labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
    report.add_section("Labels", lines.join("\n"));

    report.add_comparison(
        "inventory against /proc and /sys",
        inventory::compare_with_kernel(inventory, &kernel),
    );
    if let Some(smi) = smi {
        report.add_comparison("inventory against nvidia-smi", inventory::compare_with_smi(inventory, smi));
        report.add_comparison("labels against nvidia-smi", labels::compare(&labels, smi));
    }

    let driver_files = match installation.files(inventory, &settings) {
        Ok(files) => files,
        Err(error) => {
            report.add_problem("CDI spec", error);
            return;
        }
    };
    // This is the spec that the agent would write. With no device there is none, and nvidia-smi should list none.
    let mut specs = AllocateConfig::new(inventory, settings, driver_files).cdi_specs(inventory, |_, _| false);
    let spec = specs.remove(&cdi_file("gpu")).unwrap_or(Value::Null);
    if let Some(smi) = smi {
        report.add_comparison("CDI spec against nvidia-smi", cdi::compare_with_smi(&spec, smi, &kernel));
    }
    if !spec.is_null() {
        let version = &inventory.driver_version;
        let files = HostFiles::read(&spec, nvml.as_deref(), version);
        report.add_comparison("CDI spec against the files", cdi::compare_with_files(&spec, &files, version));
        report.add_section("CDI spec", spec.to_string());
    }
}
