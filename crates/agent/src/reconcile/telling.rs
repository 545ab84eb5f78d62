//! The steps of a pass that say how things stand.

use std::collections::BTreeSet;

use gpuwright_api::{FENCE_TAINT, MIG_CONFIG_LABEL, MigState, NOT_READY_TAINT, Reason};
use gpuwright_model::{Fabric, Plan, join};
use tokio::time::Instant;

use super::{Agent, Assessment};
use crate::plugin::Acknowledgement;
use crate::publish::counts;
use crate::report::{Finding, Report};
use crate::{Duty, NodeView, fence};

impl Agent {
    pub(super) fn report(&mut self, now: &Assessment, seen: &Acknowledgement) -> Report {
        let Assessment { decision, offer, holds, inventory, offering, .. } = now;
        let mut findings = [decision.findings.clone(), self.hardware.findings()].concat();
        findings.extend(self.reboot.finding(&now.inventory, holds));
        findings.extend(self.comeback.advance(!self.hardware.is_working()));
        if self.plugin.is_some() {
            findings.extend(offering.finding.clone());
            let starting = inventory.gpus.iter().filter(|gpu| gpu.fabric == Some(Fabric::Starting));
            findings.extend(starting.map(|gpu| {
                Finding::on(
                    gpu.index,
                    Reason::WaitingForFabric,
                    "it is still joining its NVLink fabric; check the fabric manager",
                )
            }));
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
            let is_cordoned = |index| {
                inventory
                    .gpus
                    .iter()
                    .any(|gpu| gpu.index == index && self.health.cordoned().contains(&gpu.uuid))
            };
            let outgoing = offer
                .resources
                .values()
                .flatten()
                .filter(|device| device.outgoing && !is_cordoned(device.gpu));
            let holders: BTreeSet<_> =
                outgoing.flat_map(|device| holds.holders(&device.id.physical())).collect();
            let text =
                format!("Some devices are offered in their new way after the end of {}", join(&holders));
            findings.extend((!holders.is_empty()).then(|| Finding::new(Reason::WaitingForHolder, text)));
        }
        let mut notes =
            [decision.notes.clone(), self.evictions.notes(&decision.plan, &self.pods.borrow())].concat();
        notes.extend(self.clients.note());
        notes.extend(offering.notes.clone());
        // A GPU that has a job stands in the inventory as it was before.
        let features = (self.plugin.is_some()
            && self.settings.feature_labels
            && self.hardware.busy().is_empty())
        .then(|| {
            let machine = self.seams.installation.machine_name(&offering.settings);
            gpuwright_planner::labels(
                inventory,
                &Plan::default(),
                &offering.settings.scheme(),
                machine.as_deref(),
            )
        });
        let health = self.plugin.as_ref().map(|_| self.health.condition(inventory, holds));
        Report {
            config: now.node.as_ref().and_then(NodeView::config).map(str::to_owned),
            findings,
            notes,
            features,
            health,
        }
    }

    /// Lifts the start-up taint once there is something for pods to have.
    pub(super) async fn welcome_pods(&mut self) {
        let is_due = |node: &NodeView| {
            node.taints.contains(NOT_READY_TAINT) && node.allocatable.values().any(|count| *count > 0)
        };
        if self.node.borrow().as_ref().is_some_and(is_due) {
            let lifted = self.seams.cluster.set_taint(NOT_READY_TAINT, false).await;
            self.publisher.succeeded(lifted);
        }
    }

    /// Patches the status, and only then lifts the fence, an earlier agent's included.
    pub(super) async fn publish(&mut self, seen: &Acknowledgement, report: Option<&Report>) -> bool {
        let node = self.node.borrow().clone().unwrap_or_default();
        let change =
            self.plugin.as_ref().map(|plugin| counts(&plugin.ledger(), seen, &node)).unwrap_or_default();
        report.inspect(|report| self.seams.vitals.note_reason(report.reason()));
        let mut written = true;
        let mut change = Some(change);
        if node.is_fenced() {
            written = self.publisher.status(change.take().unwrap_or_default(), None).await;
            if written || self.fenced_at.get_or_insert_with(Instant::now).elapsed() >= fence::LONGEST {
                let lifted = self.seams.cluster.set_taint(FENCE_TAINT, false).await;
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
        let cause = findings
            .first()
            .map_or("the Node, its configs or the GPUs have not been read yet", |finding| &finding.text);
        self.seams.vitals.beat(Some(cause.to_owned()), None);
        let Some(node) = node.filter(|_| !findings.is_empty()) else { return false };
        findings.extend(self.comeback.advance(true));
        let report = Report { config: node.config().map(str::to_owned), findings, ..Report::default() };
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
