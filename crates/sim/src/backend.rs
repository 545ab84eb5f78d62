//! The simulator behind the trait that the real driver is behind.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use async_trait::async_trait;
use gpuwright_machine::{Call, Code, DriverError, Gpus, HostError, Lock, LockFile, Power, Reply, within};
use gpuwright_model::{Gpu, GpuIndex, GpuUuid, Inventory, UnreadableGpu, Xid};

use crate::{Effect, Machine, Operation, Simulator};

pub struct SimGpus {
    simulator: Simulator,
    deadline: Duration,
    lock: Option<LockFile>,
    notes: Mutex<Notes>,
}

#[derive(Default)]
struct Notes {
    /// How many of the machine's Xids are behind us, once we listen.
    xids_seen: Option<usize>,
    untouched: Vec<GpuIndex>,
}

impl SimGpus {
    fn notes(&self) -> MutexGuard<'_, Notes> {
        self.notes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn new(simulator: Simulator, deadline: Duration) -> Self {
        let lock = simulator.folder().map(|folder| LockFile::new(folder.join("mig.lock")));
        Self { simulator, deadline, lock, notes: Mutex::default() }
    }

    fn with<T>(
        &self,
        doing: &str,
        act: impl FnOnce(&mut Machine) -> Result<T, Code>,
    ) -> Result<T, DriverError> {
        let loaded = |machine: &mut Machine| {
            if machine.driver_loaded { act(machine) } else { Err(Code::DRIVER_NOT_LOADED) }
        };
        match self.simulator.with(loaded).map_err(|error| DriverError::Host(error.to_string()))? {
            Err(code @ Code::DRIVER_NOT_LOADED) => {
                Err(DriverError::NoDriver(DriverError::refused(doing, code).to_string()))
            }
            result => result.map_err(|code| DriverError::refused(doing, code)),
        }
    }

    /// Plays out the fault, if any, that strikes a call.
    async fn begin(&self, doing: &str, operation: Operation, gpu: GpuIndex) -> Result<(), DriverError> {
        let suffer = async {
            match self.with(doing, |machine| Ok(machine.begin(operation, gpu)))? {
                None => {}
                Some(Effect::Fail(code)) => return Err(DriverError::refused(doing, code)),
                Some(Effect::Delay(delay)) => tokio::time::sleep(delay).await,
                Some(Effect::Hang) => std::future::pending().await,
            }
            Ok(())
        };
        within(self.deadline, doing, suffer).await
    }

    async fn read(&self, index: GpuIndex) -> Result<Gpu, DriverError> {
        self.begin(READING, Operation::Read, index).await?;
        self.with(READING, |machine| machine.describe(index))
    }
}

const READING: &str = "reading the GPU";

#[async_trait]
impl Gpus for SimGpus {
    async fn inventory(&self) -> Result<Inventory, DriverError> {
        let (mut inventory, indices) = self.with("listing the GPUs", |machine| {
            let mut notes = self.notes();
            notes.xids_seen.get_or_insert(machine.xids.len());
            let indices: Vec<_> =
                machine.indices().filter(|index| !notes.untouched.contains(index)).collect();
            let pairs =
                indices.iter().flat_map(|a| indices.iter().filter(move |b| a < *b).map(move |b| [*a, *b]));
            let links = pairs.filter_map(|pair| machine.link(pair).ok()).collect();
            let (driver_version, cuda_version) =
                (machine.driver_version.clone(), Some(machine.cuda_version()));
            Ok((Inventory { driver_version, cuda_version, links, ..Inventory::default() }, indices))
        })?;
        for index in indices {
            match self.read(index).await {
                Ok(gpu) => inventory.gpus.push(gpu),
                Err(error @ DriverError::Refused { code, .. }) => {
                    let lost = code == Code::GPU_IS_LOST;
                    inventory.unreadable.push(UnreadableGpu { index, cause: error.to_string(), lost });
                }
                Err(error) => return Err(error),
            }
        }
        Ok(inventory)
    }

    async fn gpu(&self, uuid: &GpuUuid) -> Result<Gpu, DriverError> {
        self.read(self.with(READING, |machine| machine.index_of(uuid))?).await
    }

    async fn perform(&self, gpu: &GpuUuid, call: Call) -> Result<Reply, DriverError> {
        let doing = call.to_string();
        let index = self.with(&doing, |machine| machine.index_of(gpu))?;
        let operation = match call {
            Call::SetMode(_) => Operation::SetMode,
            Call::CreateInstance { .. } => Operation::CreateInstance,
            Call::CreateCompute { .. } => Operation::CreateCompute,
            Call::DestroyCompute { .. } => Operation::DestroyCompute,
            Call::DestroyInstance { .. } => Operation::DestroyInstance,
            Call::MakeDeviceNodes => Operation::Read,
            Call::Reset => Operation::Reset,
        };
        self.begin(&doing, operation, index).await?;
        self.with(&doing, |machine| machine.perform(index, call))
    }

    async fn clients(&self, gpu: &Gpu) -> Vec<String> {
        let names = |machine: &mut Machine| {
            let clients =
                machine.gpu(machine.index_of(&gpu.uuid)?)?.clients.iter().map(|client| client.name.clone());
            Ok(clients
                .chain(
                    machine
                        .attached
                        .iter()
                        .filter(|(_, index)| *index == gpu.index)
                        .map(|(pid, _)| format!("process {pid}")),
                )
                .collect())
        };
        self.with(READING, names).unwrap_or_default()
    }

    async fn xids(&self) -> Vec<Xid> {
        let news = |machine: &mut Machine| {
            let seen = self
                .notes()
                .xids_seen
                .as_mut()
                .map_or(usize::MAX, |seen| std::mem::replace(seen, machine.xids.len()));
            let xid = |xid: &crate::Xid| {
                Some(Xid {
                    gpu: machine.gpus.get(xid.gpu.0 as usize)?.uuid.clone(),
                    code: xid.code,
                    instance: xid.instance,
                })
            };
            Ok(machine.xids.iter().skip(seen).filter_map(xid).collect())
        };
        self.with(READING, news).unwrap_or_default()
    }

    async fn leave_alone(&self, gpus: &[GpuIndex]) {
        self.notes().untouched = gpus.to_vec();
    }

    async fn let_go(&self, gpus: &[GpuUuid]) {
        drop(self.simulator.with(|machine| {
            machine.gpus.iter_mut().for_each(|gpu| gpu.persistent &= !gpus.contains(&gpu.uuid))
        }));
    }

    fn try_lock(&self) -> Result<Option<Lock>, DriverError> {
        self.lock.as_ref().map_or(Ok(Some(Lock::default())), LockFile::try_lock)
    }
}

#[async_trait]
impl Power for Simulator {
    fn boot_id(&self) -> String {
        self.with(|machine| format!("simulated-{}", machine.boot)).unwrap_or_default()
    }

    async fn reboot(&self) -> Result<(), HostError> {
        self.with(Machine::reboot).map_err(|error| HostError(error.to_string()))
    }
}
