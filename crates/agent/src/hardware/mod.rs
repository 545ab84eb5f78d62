//! The loop's knowledge of the GPUs. Looks at them and jobs on them run beside the loop, which never waits for the driver.

mod jobs;
mod moves;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use gpuwright_api::Reason;
use gpuwright_machine::{Call, DriverError, Gpus, HostError, Pci};
use gpuwright_model::{Bus, DeviceId, Gpu, GpuIndex, GpuUuid, Inventory, PciFunction, Xid};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until};

use self::jobs::{Running, Setback};
use crate::clients::Clients;
use crate::report::Finding;
use crate::work::Outcome;

/// The driver sends no word of a process ending.
const WAITING_PERIOD: Duration = Duration::from_secs(1);
const XID_PERIOD: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

enum Done {
    Looked(Option<Result<Bus, HostError>>, Result<Inventory, DriverError>),
    Moved(crate::rebind::Mishaps),
    Worked(GpuUuid, Outcome),
    Heard(Vec<Xid>),
}

pub(crate) struct Hardware {
    gpus: Arc<dyn Gpus>,
    pci: Option<Arc<dyn Pci>>,
    bus: Option<Result<Bus, HostError>>,
    moves: moves::Moves,
    period: Duration,
    clients: Arc<Clients>,
    /// A GPU that has a job, or could not be read this time, stands here as it was before.
    inventory: Option<Inventory>,
    failure: Option<DriverError>,
    tasks: JoinSet<Done>,
    /// Looks are numbered from 1, and one runs at a time.
    looks_begun: u64,
    looks_ended: u64,
    look_wanted: u64,
    looked_at: Instant,
    jobs: BTreeMap<GpuUuid, Running>,
    setbacks: BTreeMap<GpuUuid, Setback>,
    xids: Vec<Xid>,
    /// These are not read, and stand in the inventory as they last were.
    cordoned: BTreeSet<GpuUuid>,
    /// The GPUs that the last look left out.
    unread: BTreeSet<GpuUuid>,
    /// Those that the look under way does.
    skipping: BTreeSet<GpuUuid>,
}

fn backoff(attempts: u32) -> Duration {
    Duration::from_millis(500 << attempts.min(10)).min(LONGEST_BACKOFF)
}

async fn listen(gpus: Arc<dyn Gpus>) -> Done {
    let was_recalled = gpus.is_recalled();
    loop {
        tokio::time::sleep(XID_PERIOD).await;
        let xids = gpus.xids().await;
        if !xids.is_empty() || gpus.is_recalled() != was_recalled {
            return Done::Heard(xids);
        }
    }
}

impl Hardware {
    pub fn new(
        gpus: Arc<dyn Gpus>,
        pci: Option<Arc<dyn Pci>>,
        clients: Arc<Clients>,
        period: Duration,
    ) -> Self {
        let mut tasks = JoinSet::new();
        tasks.spawn(listen(gpus.clone()));
        Self {
            gpus,
            pci,
            bus: None,
            period,
            moves: moves::Moves::default(),
            clients,
            inventory: None,
            failure: None,
            tasks,
            xids: Vec::new(),
            cordoned: BTreeSet::new(),
            unread: BTreeSet::new(),
            skipping: BTreeSet::new(),
            looks_begun: 0,
            looks_ended: 0,
            look_wanted: 1,
            looked_at: Instant::now(),
            jobs: BTreeMap::new(),
            setbacks: BTreeMap::new(),
        }
    }

    pub fn inventory(&self) -> Option<&Inventory> {
        self.inventory.as_ref()
    }

    pub fn bus(&self) -> Option<&Bus> {
        self.bus.as_ref()?.as_ref().ok()
    }

    pub fn bus_failure(&self) -> Option<&HostError> {
        self.bus.as_ref()?.as_ref().err()
    }

    pub fn has_driver(&self) -> bool {
        self.failure.is_none()
    }

    /// The inventory is then the last from before.
    pub fn is_recalled(&self) -> bool {
        self.failure == Some(DriverError::Recalled)
    }

    /// Whether neither the bus nor a driver shows a GPU.
    pub fn is_bare(&self) -> bool {
        self.bus().is_some_and(|bus| bus.gpus().next().is_none())
            && self.inventory.as_ref().is_none_or(|all| all.gpus.is_empty() && all.unreadable.is_empty())
    }

    pub fn take_xids(&mut self) -> Vec<Xid> {
        std::mem::take(&mut self.xids)
    }

    pub fn set_cordoned(&mut self, gpus: &BTreeSet<GpuUuid>) {
        if self.cordoned != *gpus {
            self.cordoned = gpus.clone();
            self.look_again();
        }
    }

    /// Asks for a look that begins after now.
    pub fn look_again(&mut self) {
        self.look_wanted = self.looks_begun + 1;
        self.begin_look_if_wanted();
    }

    /// Whether every look that was asked for has ended.
    pub fn is_current(&self) -> bool {
        self.looks_ended >= self.look_wanted
    }

    pub fn busy(&self) -> BTreeSet<GpuIndex> {
        // A move needs the driver to itself, so it counts for all.
        let moving =
            self.bus().filter(|_| self.is_moving()).into_iter().flat_map(Bus::cards).map(|card| card.index);
        self.jobs.values().map(|running| running.job.gpu.index).chain(moving).collect()
    }

    pub fn is_working(&self) -> bool {
        self.moves.is_running() || self.jobs.values().any(|running| running.ended.is_none())
    }

    /// Whether a job can start on a GPU: it has none, and was read at the last look.
    pub fn is_ready(&self, gpu: &Gpu) -> bool {
        let unreadable = self
            .inventory
            .iter()
            .flat_map(|inventory| &inventory.unreadable)
            .any(|bad| bad.index == gpu.index);
        self.failure.is_none()
            && !self.is_moving()
            && !unreadable
            && !self.unread.contains(&gpu.uuid)
            && !self.jobs.contains_key(&gpu.uuid)
    }

    /// What is wrong with the driver or with reading the GPUs.
    pub fn findings(&self) -> Vec<Finding> {
        match (&self.failure, &self.inventory) {
            (Some(error @ DriverError::NoDriver(_)), _) => vec![Finding::new(Reason::NoDriver, error)],
            (Some(error @ DriverError::Recalled), _) => vec![Finding::new(Reason::WaitingForDriver, error)],
            (Some(error), _) => vec![Finding::new(Reason::DriverError, error)],
            (None, inventory) => {
                let unreadable = inventory.iter().flat_map(|inventory| &inventory.unreadable);
                // A GPU that is being changed is expected to read oddly.
                let at_work =
                    |index| self.jobs.values().any(|run| run.job.gpu.index == index && run.ended.is_none());
                unreadable
                    .filter(|bad| !at_work(bad.index))
                    .map(|bad| Finding::new(Reason::DriverError, bad))
                    .collect()
            }
        }
    }

    /// Completes when a look or a job has ended. `waiting` shortens the time between looks. Safe to cancel.
    pub async fn changed(&mut self, waiting: bool) {
        loop {
            self.begin_look_if_wanted();
            let next_look = self.looked_at
                + if waiting {
                    WAITING_PERIOD
                } else if self.is_bare() {
                    LONGEST_BACKOFF
                } else {
                    self.period
                };
            let is_looking = self.looks_begun > self.looks_ended;
            let done = tokio::select! {
                biased;
                Some(done) = self.tasks.join_next() => done,
                () = sleep_until(next_look), if !is_looking && !self.moves.is_running() => {
                    self.begin_look();
                    continue;
                }
            };
            match done {
                Ok(Done::Looked(bus, result)) => {
                    self.bus = bus;
                    return self.take_look(result);
                }
                Ok(Done::Moved(mishaps)) => {
                    self.moves.end(mishaps, self.looks_begun + 1);
                    self.look_again();
                }
                Ok(Done::Heard(xids)) => {
                    self.xids.extend(xids);
                    self.tasks.spawn(listen(self.gpus.clone()));
                    return self.look_again();
                }
                // The loop hears of it with the look that follows.
                Ok(Done::Worked(gpu, outcome)) => self.take_outcome(gpu, outcome),
                Err(error) => std::panic::resume_unwind(error.into_panic()),
            }
        }
    }

    fn begin_look_if_wanted(&mut self) {
        if self.looks_begun == self.looks_ended && !self.is_current() && !self.moves.is_running() {
            self.begin_look();
        }
    }

    fn begin_look(&mut self) {
        self.looks_begun += 1;
        let (gpus, pci) = (self.gpus.clone(), self.pci.clone());
        let known: BTreeSet<DeviceId> =
            self.inventory.iter().flat_map(|all| &all.gpus).flat_map(Gpu::device_ids).collect();
        let made_by_jobs: BTreeSet<_> = self.jobs.keys().cloned().collect();
        let all = self
            .inventory
            .iter()
            .flat_map(|all| all.gpus.iter().map(move |gpu| (all.driver_index(gpu.index), gpu)));
        let skipped: Vec<_>;
        (skipped, self.skipping) = all
            .filter(|(_, gpu)| !self.jobs.contains_key(&gpu.uuid) && self.cordoned.contains(&gpu.uuid))
            .map(|(index, gpu)| (index, gpu.uuid.clone()))
            .unzip();
        self.tasks.spawn(async move {
            let bus = match pci {
                Some(pci) => Some(pci.bus().await),
                None => None,
            };
            if bus
                .iter()
                .flatten()
                .any(|bus| bus.gpus().next().is_some() && bus.gpus().all(PciFunction::is_on_vfio))
            {
                return Done::Looked(bus, Ok(Inventory::default()));
            }
            gpus.leave_alone(&skipped).await;
            let result =
                gpus.inventory().await.map(|all| bus.iter().flatten().fold(all, Inventory::numbered_by));
            // Instances that someone else made, or that a crash left, may have no device nodes yet.
            for gpu in result
                .iter()
                .flat_map(|inventory| &inventory.gpus)
                .filter(|gpu| !made_by_jobs.contains(&gpu.uuid))
            {
                if gpu.device_ids().skip(1).any(|id| !known.contains(&id))
                    && let Err(error) = gpus.perform(&gpu.uuid, Call::MakeDeviceNodes).await
                {
                    tracing::warn!("GPU {}: {error}", gpu.index);
                }
            }
            Done::Looked(bus, result)
        });
    }

    fn take_look(&mut self, result: Result<Inventory, DriverError>) {
        (self.looks_ended, self.looked_at) = (self.looks_begun, Instant::now());
        self.failure = result.as_ref().err().cloned();
        self.moves.note_look(self.looks_ended);
        if let Some((inventory, Ok(bus))) = self.inventory.as_mut().zip(self.bus.as_ref()) {
            inventory.gpus.retain(|gpu| !bus.function(&gpu.pci_address).is_some_and(PciFunction::is_on_vfio));
        }
        let Ok(mut fresh) = result else { return };
        // One failed query must not take a GPU's devices from its pods.
        let is_obscured = |gpu: &Gpu| fresh.unreadable.iter().any(|bad| bad.index == gpu.index && !bad.lost);
        let looks = self.looks_ended;
        let is_shown = |run: &Running| {
            run.ended.as_ref().is_some_and(|(_, look)| *look <= looks) && !is_obscured(&run.job.gpu)
        };
        for (_, run) in self.jobs.extract_if(.., |_, run| is_shown(run)).collect::<Vec<_>>() {
            self.retire(run);
        }
        let mut stale = self.inventory.take().map(|inventory| inventory.gpus).unwrap_or_default();
        self.unread = self.skipping.clone();
        stale.retain(|gpu| {
            self.unread.contains(&gpu.uuid) || self.jobs.contains_key(&gpu.uuid) || is_obscured(gpu)
        });
        fresh.gpus.retain(|gpu| stale.iter().all(|old| old.uuid != gpu.uuid));
        fresh.gpus.extend(stale);
        fresh.gpus.sort_by_key(|gpu| gpu.index);
        self.inventory = Some(fresh);
    }
}
