//! The jobs that change GPUs, and when one that has failed is tried again.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use gpuwright_api::Reason;
use gpuwright_machine::{Job, Progress};
use gpuwright_model::{GpuUuid, MigMode, ReadFailure, Role, UnreadableGpu, Verdict};
use tokio::sync::watch;
use tokio::time::Instant;

use super::{Done, Hardware, backoff};
use crate::PodView;
use crate::decide::{Decision, progress};
use crate::report::Finding;
use crate::work::{Outcome, Remedy, Trouble, work};

/// For a failure that time alone is not expected to mend.
const LAST_RESORT: Duration = Duration::from_secs(3600);

pub(super) struct Running {
    pub job: Job,
    superseded: watch::Sender<bool>,
    progress: Arc<Progress>,
    /// Once it has ended: how, and the first look that shows what it left. The loop hears of both together.
    pub ended: Option<(Outcome, u64)>,
}

pub(super) struct Setback {
    role: Role,
    trouble: Trouble,
    attempts: u32,
    retry_at: Instant,
    /// The GPU's current mode. A change in it, as after a reboot, is a reason to try at once.
    mode: MigMode,
}

impl Hardware {
    /// The GPUs whose mode change only a reboot can complete.
    pub fn awaiting_reboot(&self) -> BTreeSet<GpuUuid> {
        let waits = self.setbacks.iter().filter(|(_, setback)| setback.trouble.remedy == Remedy::Reboot);
        waits.map(|(gpu, _)| gpu.clone()).collect()
    }

    pub fn start(&mut self, job: Job) {
        let (change, uuid) = (&job.change, job.gpu.uuid.clone());
        let (keep, destroy, create) = (change.keep.len(), change.destroy.len(), change.create.len());
        tracing::info!(
            "GPU {}: MIG {}, keeping {keep}, destroying {destroy}, creating {create}",
            job.gpu.index,
            change.mode
        );
        let (superseded, watcher) = watch::channel(false);
        let progress = Arc::new(Progress::default());
        let work = work(self.gpus.clone(), self.clients.clone(), job.clone(), watcher, progress.clone());
        self.jobs.insert(uuid.clone(), Running { job, superseded, progress, ended: None });
        self.tasks.spawn(async move { Done::Worked(uuid, work.await) });
    }

    pub(super) fn hung_jobs(&self) -> impl Iterator<Item = UnreadableGpu> {
        self.jobs.values().filter(|running| running.ended.is_none()).filter_map(|running| {
            let gpu = &running.job.gpu;
            let cause = running.progress.hung_call()?;
            Some(UnreadableGpu {
                index: gpu.index,
                address: Some(gpu.pci_address.clone()),
                failure: ReadFailure::Hung,
                cause,
            })
        })
    }

    /// Ends the waiting of every job.
    pub fn wind_down(&self) {
        for running in self.jobs.values() {
            running.superseded.send_replace(true);
        }
    }

    /// Brings a decision in line with the jobs under way and the failures so far, and adds what there is to say.
    /// The GPUs in `rebooting` keep their verdict although they have failed, so that they are not offered.
    pub fn temper(&mut self, decision: &mut Decision, pods: &[PodView], rebooting: &BTreeSet<GpuUuid>) {
        let Some(inventory) = self.readings.inventory() else { return };
        self.setbacks.retain(|gpu, _| inventory.gpu(gpu).is_some());
        for (plan, gpu) in decision.plan.gpus.iter_mut().zip(&inventory.gpus) {
            let role = decision.intent.role(&gpu.uuid);
            let is_moot = |setback: &Setback| setback.role != *role || plan.verdict.change().is_none();
            if self.setbacks.get(&gpu.uuid).is_some_and(is_moot) {
                self.setbacks.remove(&gpu.uuid);
            }
            let running = self.jobs.get(&gpu.uuid);
            if let Some(Running { job, superseded, .. }) = running {
                superseded.send_if_modified(|flag| job.role != *role && !std::mem::replace(flag, true));
                plan.verdict = Verdict::Ready(job.change.clone());
            }
            if running.is_none() && self.cordoned.contains(&gpu.uuid) && plan.verdict.change().is_some() {
                plan.verdict = Verdict::Postponed;
                decision.findings.push(Finding::new(
                    Reason::Cordoned,
                    format!("GPU {} changes once it is no longer cordoned", gpu.index),
                ));
                continue;
            }
            let waits_for_fabric = |change| gpuwright_planner::waits_for_fabric(gpu, change);
            if running.is_none() && plan.verdict.change().is_some_and(waits_for_fabric) {
                plan.verdict = Verdict::Postponed;
                let text = "its MIG instances are made once it has joined its NVLink fabric";
                decision.findings.push(Finding::on(gpu.index, Reason::WaitingForFabric, text));
                continue;
            }
            let Some(setback) = self.setbacks.get_mut(&gpu.uuid) else {
                let is_routine =
                    |it: &Finding| it.reason == Reason::Changing && decision.on_demand.contains(&gpu.uuid);
                decision.findings.extend(progress(plan).filter(|finding| !is_routine(finding)));
                continue;
            };
            let pod_has_gone = matches!(&setback.trouble.remedy, Remedy::PodGone(uid) if pods.iter().all(|pod| pod.uid != *uid));
            if running.is_none() && (pod_has_gone || setback.mode != gpu.mode()) {
                (setback.retry_at, setback.trouble.remedy) = (Instant::now(), Remedy::Time);
            }
            if rebooting.contains(&gpu.uuid) {
                continue;
            }
            // The failure stays on show through the retries, so that the state does not flap.
            decision.findings.push(setback.trouble.finding.clone());
            if running.is_none() && Instant::now() < setback.retry_at {
                plan.verdict = Verdict::Postponed;
            } else if matches!(plan.verdict, Verdict::Blocked(..)) {
                decision.findings.extend(progress(plan));
            }
        }
    }

    pub(super) fn take_outcome(&mut self, gpu: GpuUuid, outcome: Outcome) {
        if let Outcome::Failed(trouble) = &outcome {
            tracing::warn!("{}", trouble.finding.text);
        }
        if let Some((running, inventory)) = self.jobs.get_mut(&gpu).zip(self.readings.inventory()) {
            self.changed.push(inventory.driver_index(running.job.gpu.index));
            running.ended = Some((outcome, self.looks_begun + 1));
        }
        self.look_again();
    }

    pub(super) fn retire(&mut self, Running { job, ended, .. }: Running) {
        let Job { gpu, role, .. } = job;
        match ended {
            Some((Outcome::Done, _)) => drop(self.setbacks.remove(&gpu.uuid)),
            Some((Outcome::Failed(trouble), _)) => {
                let attempts =
                    self.setbacks.get(&gpu.uuid).map_or(1, |earlier| earlier.attempts.saturating_add(1));
                let pause = match trouble.remedy {
                    Remedy::Time => backoff(attempts),
                    _ => LAST_RESORT,
                };
                let setback =
                    Setback { role, trouble, attempts, retry_at: Instant::now() + pause, mode: gpu.mode() };
                self.setbacks.insert(gpu.uuid, setback);
            }
            Some((Outcome::Abandoned, _)) | None => {}
        }
    }
}
