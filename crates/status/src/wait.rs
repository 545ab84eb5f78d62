//! Decides when `status --wait` ends. Pure.

use gpuwright_api::{MigState, Reason, UpgradeState};

use crate::why::some_of;
use crate::{AgentState, ClusterSnapshot, NodeSnapshot};

/// Failures that last until a person acts.
const PERMANENT_FAILURES: [Reason; 14] = [
    Reason::InvalidCordon,
    Reason::LayoutConflict,
    Reason::DraUnavailable,
    Reason::InvalidPluginConfig,
    Reason::StrategyMismatch,
    Reason::RebootRequired,
    Reason::PassthroughRefused,
    Reason::LayoutRefused,
    Reason::MigUnsupported,
    Reason::InvalidConfig,
    Reason::InvalidLayout,
    Reason::InvalidPool,
    Reason::WorkloadUnsupported,
    Reason::InvalidWorkload,
];

#[derive(Debug, PartialEq, Eq)]
pub enum WaitProgress {
    /// Every node is as declared.
    Done,
    /// No wait will end this.
    Failed(String),
    /// This needs a person unless it passes within moments, as it may while a chart is being applied.
    Stuck(String),
    Waiting(String),
}

/// A fault ends the wait only after all else has, so that it cuts no rollout short.
pub fn wait_progress(cluster: &ClusterSnapshot, ignores_faults: bool) -> WaitProgress {
    let mut unfinished = Vec::new();
    let mut stuck = None;
    for (name, node) in &cluster.nodes {
        let summary = cluster.summary_without_faults(name, node);
        let reason = Reason::named(&summary.reason);
        if reason.is_some_and(|reason| PERMANENT_FAILURES.contains(&reason)) {
            return WaitProgress::Failed(format!("node {name} has failed: {}", summary.message));
        }
        if reason == Some(Reason::NoAgent) {
            stuck.get_or_insert(format!("node {name} has failed: {}", summary.message));
        }
        let is_finished = summary.state == MigState::Success
            || (reason == Some(Reason::DriverError) && lacks_only_a_lost_gpu(node))
            || cluster.installation.agent_of(name, node) == AgentState::LeftOut;
        let driver_upgrade = node.unfinished_driver_upgrade();
        if driver_upgrade == Some(UpgradeState::UpgradeFailed) {
            stuck.get_or_insert(format!(
                "the driver upgrade of node {name} has failed; \"kubectl describe clusterpolicy\" gives the cause"
            ));
        }
        if !is_finished {
            unfinished.push((name, summary.message));
        } else if let Some(step) = driver_upgrade {
            unfinished.push((name, format!("Its driver upgrade is at {}", step.label())));
        }
    }
    let troubles = cluster.installation.troubles();
    let stopped = troubles.iter().find(|trouble| trouble.state == MigState::Failed);
    if let Some(cause) = stopped.map(|trouble| trouble.cause.clone()).or(stuck) {
        return WaitProgress::Stuck(cause);
    }
    if let Some(trouble) = troubles.into_iter().next() {
        return WaitProgress::Waiting(trouble.cause);
    }
    if cluster.nodes.is_empty() {
        return WaitProgress::Waiting("there is no GPU node".to_owned());
    }
    if let Some((first, message)) = unfinished.first() {
        let names: Vec<_> = unfinished.iter().map(|(name, _)| name).collect();
        return WaitProgress::Waiting(format!(
            "{} of {} nodes are not as declared, such as {}. {first}: {message}",
            names.len(),
            cluster.nodes.len(),
            some_of(&names)
        ));
    }
    let mut faulty = cluster.nodes.iter().filter_map(|(name, node)| Some((name, node.faults()?)));
    match faulty.next().filter(|_| !ignores_faults) {
        Some((name, faults)) => WaitProgress::Failed(format!(
            "node {name} has a fault: {faults}. To wait only for layouts and agents, add --ignore-faults"
        )),
        None => WaitProgress::Done,
    }
}

/// No wait brings a lost GPU back, so it counts as a fault, and not as a change that is unfinished.
fn lacks_only_a_lost_gpu(node: &NodeSnapshot) -> bool {
    let mut findings = node.status.iter().flat_map(|status| &status.findings);
    node.gpus().iter().any(|gpu| gpu.lost)
        && findings.all(|finding| finding.reason == Reason::DriverError.as_str())
}
