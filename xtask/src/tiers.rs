//! The slower tiers of `cargo xtask test --full`: more histories, long cluster tests, the upgrade, the guides, other versions of the cluster's programs, and a QEMU guest.

use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::run;
use crate::tools::{ClusterVersions, Tools};

/// Starts the name of each test that may run only inside the guest.
pub const GUEST_TESTS: &str = "guest::";

/// Starts the name of each test that needs the previous release.
pub const UPGRADE_TESTS: &str = "upgrade::";

/// Starts the name of each test that follows a guide.
pub const GUIDE_TESTS: &str = "manual::guides::";

/// Each takes over a minute.
pub const LONG_TESTS: [&str; 6] = [
    "agent::changes_under_a_stream_of_pods_lose_none",
    "dra::plain_pods_get_instances_on_demand_nvidias_claims_run_and_faults_leak_nothing",
    "driver::a_driver_pod_restarts_under_running_pods_and_outlasts_the_chart_until_cleanup_is_told_to_remove_it",
    "driver_pools::each_pool_gets_its_driver_mistakes_touch_none_and_pools_upgrade_under_one_budget",
    "gpu_layouts::an_impossible_edit_stops_after_one_batch_and_a_good_one_keeps_its_budget_while_the_operator_is_killed",
    "healing::the_same_fault_on_60_of_100_nodes_stops_healing_after_the_first_batch",
];

/// Tests in which the runtime acts on our CDI specs or our image, or tells the agent how it is set up.
const CONTAINERD_TESTS: [&str; 4] = [
    "plugin::through_cdi_a_program_in_a_pod_sees_only_its_device_and_a_cordon_lets_a_reset_through",
    "chart::without_nfd_the_agent_finds_out_that_a_node_has_no_gpu_and_later_serves_the_hosts_driver",
    "runtime::by_default_a_container_with_two_profiles_gets_both_and_the_doctor_says_where_it_cannot",
    "runtime::nothing_is_offered_by_cdi_until_the_running_containerd_has_it_on",
];

/// Tests of the kubelet's plugin API, checkpoint and CDI support, and of the chart's CRDs and admission policy.
const KUBERNETES_TESTS: [&str; 7] = [
    "chart::one_install_serves_containers_vms_and_mps_through_upgrades_and_uninstalls_without_a_trace",
    "agent::labels_repartition_around_a_running_pod",
    "agent::a_pod_in_the_way_outlives_restarts_and_is_evicted_only_when_its_budget_allows",
    "agent::changes_under_a_stream_of_pods_lose_none",
    "plugin::devices_outlast_kubelet_restarts_a_surge_and_a_wrong_folder_is_named",
    "plugin::through_cdi_a_program_in_a_pod_sees_only_its_device_and_a_cordon_lets_a_reset_through",
    "plugin::devices_come_back_when_a_plugin_that_registered_later_leaves",
];

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Tier {
    /// 1,800 more seeded histories
    Histories,
    /// Cluster tests of large fleets and many faults
    LongClusterTests,
    /// Upgrade from the previous release, and roll back
    Upgrade,
    /// Run the commands of the guides as they are printed
    Guides,
    /// Cluster tests on containerd 2
    #[value(name = "containerd-2")]
    Containerd2,
    /// Cluster tests on Kubernetes 1.30
    #[value(name = "kubernetes-1.30")]
    Kubernetes130,
    /// Pods on cgroup v2 and passthrough with the real vfio-pci, in a QEMU guest
    Guest,
}

impl Tier {
    pub const ALL: [Self; 7] = [
        Self::Histories,
        Self::LongClusterTests,
        Self::Upgrade,
        Self::Guides,
        Self::Containerd2,
        Self::Kubernetes130,
        Self::Guest,
    ];

    fn name(self) -> &'static str {
        match self {
            Self::Histories => "histories",
            Self::LongClusterTests => "long-cluster-tests",
            Self::Upgrade => "upgrade",
            Self::Guides => "guides",
            Self::Containerd2 => "containerd-2",
            Self::Kubernetes130 => "kubernetes-1.30",
            Self::Guest => "guest",
        }
    }
}

/// Runs every one of `tiers`, also after a failure. `cargo` makes the command for a line of Cargo's arguments.
pub fn run_tiers(tools: &Tools, tiers: &[Tier], cargo: impl Fn(&str) -> Result<Command>) -> Result<()> {
    let tests = build_cluster_tests(cargo("test --workspace --locked --test cluster --no-run")?)?;
    let mut summary = Vec::new();
    let mut failed = Vec::new();
    for &tier in tiers {
        let started = Instant::now();
        let outcome = match tier {
            Tier::Histories => {
                run(&mut cargo("test --workspace --locked --test agent -- --ignored histories::")?)
            }
            Tier::LongClusterTests => run_on(tools, ClusterVersions::Default, &tests, &LONG_TESTS),
            Tier::Upgrade => run_upgrade(tools, &tests),
            Tier::Guides => follow_guides(tools, &tests),
            Tier::Containerd2 => run_on(tools, ClusterVersions::Containerd2, &tests, &CONTAINERD_TESTS),
            Tier::Kubernetes130 => run_on(tools, ClusterVersions::Kubernetes130, &tests, &KUBERNETES_TESTS),
            Tier::Guest => run_in_guest(tools, &tests),
        };
        let seconds = started.elapsed().as_secs();
        match outcome {
            Ok(()) => summary.push(format!("{}: passed in {seconds} s", tier.name())),
            Err(error) => {
                summary.push(format!("{}: FAILED after {seconds} s: {error:#}", tier.name()));
                failed.push(tier.name());
            }
        }
    }
    eprintln!("{}", summary.join("\n"));
    ensure!(failed.is_empty(), "these tiers failed: {}", failed.join(", "));
    Ok(())
}

/// The program that holds the cluster tests. The guest has no Cargo to start it with.
struct TestProgram(PathBuf);

fn build_cluster_tests(mut cargo: Command) -> Result<TestProgram> {
    cargo.args(["--message-format", "json-render-diagnostics"]).stderr(Stdio::inherit());
    let output = cargo.output().context("cannot run cargo")?;
    ensure!(output.status.success(), "building the cluster tests ended with {}", output.status);
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        let message: Value = serde_json::from_str(line)?;
        if message["target"]["name"] == "cluster"
            && let Some(path) = message["executable"].as_str()
        {
            return Ok(TestProgram(path.into()));
        }
    }
    anyhow::bail!("cargo built no program for the cluster tests")
}

fn test_command(tools: &Tools, versions: ClusterVersions, tests: &TestProgram) -> Result<Command> {
    let folder = tools.cluster_with(versions)?;
    let mut command = Command::new(&tests.0);
    command.args(["--ignored", "--test-threads", "2"]);
    command.current_dir("crates/gpuwright").env("CLUSTER_TOOLS", folder).env("GOGC", "300");
    Ok(command)
}

fn run_on(tools: &Tools, versions: ClusterVersions, tests: &TestProgram, names: &[&str]) -> Result<()> {
    run(test_command(tools, versions, tests)?.arg("--exact").args(names))
}

fn run_upgrade(tools: &Tools, tests: &TestProgram) -> Result<()> {
    let mut command = test_command(tools, ClusterVersions::Default, tests)?;
    run(command.env("PREVIOUS_RELEASE", tools.previous_release()?).arg(UPGRADE_TESTS))
}

fn follow_guides(tools: &Tools, tests: &TestProgram) -> Result<()> {
    run(test_command(tools, ClusterVersions::Default, tests)?.arg(GUIDE_TESTS))
}

fn run_in_guest(tools: &Tools, tests: &TestProgram) -> Result<()> {
    let cluster_tools = tools.install_cluster(ClusterVersions::Default)?;
    let mut command = Command::new("xtask/guest.sh");
    command.arg("run").arg(tools.guest()?);
    // Emulation makes everything several times slower.
    command.args(["env", "TIMEOUT_FACTOR=5", "GOGC=300"]);
    command.arg(format!("CLUSTER_TOOLS={}", cluster_tools.display()));
    run(command.arg(&tests.0).args(["--ignored", "--test-threads", "1", GUEST_TESTS]))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A name that matches no test would be skipped in silence.
    #[test]
    fn every_test_that_a_tier_names_exists() {
        for name in CONTAINERD_TESTS.iter().chain(&KUBERNETES_TESTS).chain(&LONG_TESTS) {
            let (module, function) = name.split_once("::").unwrap();
            let path =
                format!("{}/../crates/gpuwright/tests/cluster/{module}.rs", env!("CARGO_MANIFEST_DIR"));
            let source = std::fs::read_to_string(path).unwrap();
            assert!(source.contains(&format!("fn {function}(")), "there is no test {name}");
        }
    }
}
