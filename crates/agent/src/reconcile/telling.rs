//! The steps of a pass that say how things stand.

use std::collections::BTreeSet;

use gpuwright_api::{MIG_CONFIG_LABEL, MigState, Reason};
use gpuwright_model::join;
use tokio::time::Instant;

use super::{Agent, Assessment};
use crate::plugin::Acknowledgement;
use crate::publish::counts;
use crate::report::{Finding, Report};
use crate::{Duty, NodeView, fence};

impl Agent {
    pub(super) fn report(&mut self, now: &Assessment, seen: &Acknowledgement) -> Report {
        let Assessment { decision, offer, holds, .. } = now;
        let mut findings = [decision.findings.clone(), self.hardware.findings()].concat();
        findings.extend(self.reboot.finding(&now.inventory, holds));
        findings.extend(self.comeback.advance(!self.hardware.is_working()));
        if self.plugin.is_some() {
            findings.extend(
                offer.mismatch.iter().map(|mismatch| Finding::new(Reason::StrategyMismatch, mismatch)),
            );
            let problem =
                self.survey.blind.as_ref().map(ToString::to_string).or_else(|| seen.problem.clone());
            findings.extend(problem.map(|problem| Finding::new(Reason::WaitingForKubelet, problem)));
            let unfenced = self
                .fence_failure
                .iter()
                .map(|(cause, _)| format!("Devices cannot be withdrawn yet: {cause}"));
            findings.extend(unfenced.map(|text| Finding::new(Reason::WaitingForKubelet, text)));
        }
        if self.plugin.is_some() && findings.is_empty() {
            // All that can be left is hardware that a pod holds under an earlier name.
            let outgoing = offer.resources.values().flatten().filter(|device| device.outgoing);
            let holders: BTreeSet<_> =
                outgoing.flat_map(|device| holds.holders(&device.id.physical())).collect();
            let text =
                format!("Some devices get their new resource name after the end of {}", join(&holders));
            findings.extend((!holders.is_empty()).then(|| Finding::new(Reason::WaitingForHolder, text)));
        }
        let mut notes =
            [decision.notes.clone(), self.evictions.notes(&decision.plan, &self.pods.borrow())].concat();
        notes.extend(self.clients.note());
        Report { config: now.node.as_ref().and_then(NodeView::config).map(str::to_owned), findings, notes }
    }

    /// Patches the status, and only then lifts the fence, an earlier agent's included.
    pub(super) async fn publish(&mut self, seen: &Acknowledgement, report: Option<&Report>) -> bool {
        let node = self.node.borrow().clone().unwrap_or_default();
        let change =
            self.plugin.as_ref().map(|plugin| counts(&plugin.ledger(), seen, &node)).unwrap_or_default();
        let mut written = true;
        let mut change = Some(change);
        if node.fenced {
            written = self.publisher.status(change.take().unwrap_or_default(), None).await;
            if written || self.fenced_at.get_or_insert_with(Instant::now).elapsed() >= fence::LONGEST {
                let lifted = self.seams.cluster.set_fence(false).await;
                written &= self.publisher.succeeded(lifted);
            }
        } else {
            self.fenced_at = None;
        }
        match report.filter(|report| written || report.state() != MigState::Success) {
            Some(report) => self.publisher.report(change.unwrap_or_default(), report).await && written,
            None => self.publisher.status(change.unwrap_or_default(), None).await && written,
        }
    }

    pub(super) async fn report_without_gpus(&mut self) -> bool {
        let (node, mut findings) = (self.node.borrow().clone(), self.hardware.findings());
        let Some(node) = node.filter(|_| !findings.is_empty()) else { return false };
        findings.extend(self.comeback.advance(true));
        let report = Report { config: node.config().map(str::to_owned), findings, notes: Vec::new() };
        self.publish(&Acknowledgement::default(), Some(&report)).await;
        false
    }

    pub(super) async fn persist(&self, config: Option<&str>) {
        if let (Duty::MigManager(chores), Some(name)) = (&self.seams.duty, config) {
            chores.persist(name).await;
        }
    }

    /// NVIDIA's MIG manager logs these lines, and people's scripts wait for them.
    pub(super) async fn celebrate(&mut self, config: Option<String>) {
        let Some(name) = config.filter(|name| self.reached.as_ref() != Some(name)) else { return };
        self.persist(Some(&name)).await;
        tracing::info!("Successfully updated to MIG config: {name}");
        tracing::info!("Waiting for change to '{MIG_CONFIG_LABEL}' label");
        self.reached = Some(name);
    }
}
