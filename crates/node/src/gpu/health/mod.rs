//! Which devices are faulty, and what brings them back. `docs/reference/health.md` has the rules.

mod application_errors;
mod checks;
mod condition;

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use gpuwright_api::{CORDON_ANNOTATION, Reason};
use gpuwright_model::{
    DeviceId, Fabric, Gpu, GpuIdentity, GpuIndex, GpuUuid, HealthReading, Inventory, KnownGpus, Part,
    RecoveryAction, Remedy, UnreadableGpu, Withheld, Xid, join,
};
use gpuwright_planner::dra::Taint;
use gpuwright_planner::{XidAction, reported_faults};
use serde::{Deserialize, Serialize};

use self::application_errors::ApplicationErrors;
pub use self::checks::HealthChecks;
pub use self::condition::HealthStatus;
pub(crate) use self::condition::vanished_devices;
use super::{Context, Output};
use crate::{Action, Finding};

/// An Xid is forgotten once its device has been back in service for this long.
const FORGET_AFTER: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum XidState {
    Out,
    /// Out, and the GPU has since shown the fault in a way that a reset ends. So its end shows a reset.
    #[serde(rename = "down")]
    Confirmed,
    Back,
    /// It came after an earlier Xid, and only a person clears it.
    Repeated,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct XidRecord {
    gpu: GpuUuid,
    xid: u32,
    #[serde(rename = "standing")]
    state: XidState,
    boot_id: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct SavedReading {
    reading: HealthReading,
    boot_id: String,
}

/// What is saved about health.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct HealthRecord {
    /// By the MIG device, or for the whole GPU by its own ID.
    #[serde(rename = "strikes")]
    xids: BTreeMap<DeviceId, XidRecord>,
    cordoned: BTreeSet<GpuUuid>,
    pub known: KnownGpus,
    /// The last answers to the health queries, for each GPU that has a fault. A failed query must not clear one.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    readings: BTreeMap<GpuUuid, SavedReading>,
}

impl HealthRecord {
    pub(crate) fn forget_xids(&mut self, gpu: &GpuUuid) {
        self.xids.retain(|_, record| record.gpu != *gpu);
    }
}

/// What is kept in memory only.
#[derive(Clone, Debug, Default)]
pub(crate) struct HealthState {
    /// The Xids that have come since the last review.
    new_xids: Vec<Xid>,
    /// When each Xid record last changed. A restart of the agent starts these again.
    changed_at: BTreeMap<DeviceId, Instant>,
    /// The GPUs that the agent was last told not to read.
    closed: BTreeSet<GpuUuid>,
    application_errors: ApplicationErrors,
}

impl HealthState {
    pub fn add_xid(&mut self, xid: Xid) {
        self.new_xids.push(xid);
    }
}

struct HealthInputs<'a> {
    inventory: &'a Inventory,
    known: &'a KnownGpus,
    boot_id: &'a str,
    now: Instant,
}

pub(crate) struct Fault {
    /// `None` for a fault of the whole GPU.
    pub mig_device: Option<DeviceId>,
    pub xid: Option<u32>,
    /// The fault, and what ends it.
    pub cause: String,
    /// `None` for a fault that ends by itself.
    pub remedy: Option<Remedy>,
}

/// The health of the node's GPUs at one moment.
pub(crate) struct Health<'a> {
    record: HealthRecord,
    checks: &'a HealthChecks,
    probation: Duration,
    changed_at: BTreeMap<DeviceId, Instant>,
    out_of_service: &'a [UnreadableGpu],
}

impl<'a> Health<'a> {
    /// Takes in the new Xids, the latest readings and the cordon annotation. A GPU in `to_reset` is read even if it is
    /// cordoned.
    pub fn review(
        context: &Context<'a>,
        record: &mut HealthRecord,
        state: &mut HealthState,
        to_reset: &BTreeSet<GpuUuid>,
        output: &mut Output,
    ) -> Self {
        let observed = context.observed;
        let inputs = HealthInputs {
            inventory: &context.machine.inventory,
            known: &observed.gpus.known,
            boot_id: &observed.host.boot_id,
            now: context.now,
        };
        let mut health = Self {
            record: HealthRecord { known: inputs.known.clone(), ..record.clone() },
            checks: &observed.settings.health_checks,
            probation: observed.settings.probation,
            changed_at: state.changed_at.clone(),
            out_of_service: &observed.gpus.out_of_service,
        };
        if let Some(node) = &context.desired.node {
            let unknown = health.follow_cordon(&node.cordon, &context.machine.identities);
            output.findings.extend(unknown_cordon_finding(&unknown));
        }
        health.remember_readings(&inputs);
        health.forget_xids_before_reboot(&observed.records, inputs.boot_id);
        for xid in std::mem::take(&mut state.new_xids) {
            state.application_errors.warn_pods(context, &xid, output);
            health.record_xid(&xid, &inputs);
        }
        health.advance_records(&inputs);

        let mut closed = health.record.cordoned.clone();
        closed.retain(|gpu| !to_reset.contains(gpu) || inputs.inventory.gpu(gpu).is_none());
        if state.closed != closed {
            state.closed = closed;
            output.actions.push(Action::SetCordoned(state.closed.clone()));
        }
        record.clone_from(&health.record);
        state.changed_at.clone_from(&health.changed_at);
        health
    }

    pub fn cordoned(&self) -> &BTreeSet<GpuUuid> {
        &self.record.cordoned
    }

    /// After a reboot for a GPU, its history of repairs decides what another Xid means.
    fn forget_xids_before_reboot(&mut self, records: &crate::Records, boot_id: &str) {
        let was_rebooted_for = |gpu: &GpuUuid| {
            let last = records.repairs.get(gpu).and_then(|repairs| repairs.last());
            last.is_some_and(|repair| repair.action == Remedy::Reboot && repair.outcome.is_none())
        };
        self.record.xids.retain(|_, record| record.boot_id == boot_id || !was_rebooted_for(&record.gpu));
    }

    /// Returns the names that no GPU has.
    fn follow_cordon<'n>(&mut self, names: &'n BTreeSet<String>, present: &[GpuIdentity]) -> Vec<&'n String> {
        let mut cordoned = BTreeSet::new();
        let mut unknown = Vec::new();
        for name in names {
            let found = GpuIdentity::find(present, name).and_then(|gpu| gpu.identity.as_ref());
            // A GPU that has left the bus has only its UUID.
            let remembered =
                || self.record.known.values().map(|(uuid, _)| uuid).find(|uuid| uuid.as_str() == name);
            match found.map(|(uuid, _)| uuid).or_else(remembered) {
                Some(uuid) => _ = cordoned.insert(uuid.clone()),
                None => unknown.push(name),
            }
        }
        for uncordoned in &self.record.cordoned - &cordoned {
            self.record.forget_xids(&uncordoned);
        }
        self.record.cordoned = cordoned;
        unknown
    }

    /// Why a GPU cannot be read, once that has lasted.
    pub fn unreadable(&self, index: GpuIndex) -> Option<&UnreadableGpu> {
        self.out_of_service.iter().find(|gpu| gpu.index == index)
    }

    /// The GPUs that cannot be read, with the UUID and address that each last had.
    pub fn unreadable_identities(&self) -> impl Iterator<Item = GpuIdentity> {
        self.out_of_service.iter().filter_map(|gpu| {
            let (uuid, address) = self.record.known.get(&gpu.index)?.clone();
            Some(GpuIdentity { index: gpu.index, address, identity: Some((uuid, String::new())) })
        })
    }

    fn remember_readings(&mut self, inputs: &HealthInputs) {
        let HealthRecord { readings, known, .. } = &mut self.record;
        readings.retain(|gpu, _| known.values().any(|(uuid, _)| uuid == gpu));
        for gpu in &inputs.inventory.gpus {
            let earlier = match readings.remove(&gpu.uuid) {
                Some(saved) if saved.boot_id == inputs.boot_id => saved.reading,
                // Only a failed row remap outlasts a reboot.
                Some(saved) => {
                    HealthReading { row_remap_failed: saved.reading.row_remap_failed, ..Default::default() }
                }
                None => HealthReading::default(),
            };
            let reading = gpu.health.or(earlier);
            if reading.has_ecc_errors() || !reported_faults(gpu, &reading).is_empty() {
                readings
                    .insert(gpu.uuid.clone(), SavedReading { reading, boot_id: inputs.boot_id.to_owned() });
            }
        }
    }

    /// A GPU's answers to the health queries, with the remembered ones for those that failed.
    fn reading(&self, gpu: &Gpu) -> HealthReading {
        self.record.readings.get(&gpu.uuid).map_or(gpu.health, |saved| saved.reading)
    }

    fn record_xid(&mut self, xid: &Xid, inputs: &HealthInputs) {
        let action = self.checks.action(xid.code);
        let device = match action {
            XidAction::Ignore | XidAction::RestartApplication => return,
            XidAction::Probation => device_named_by(xid, inputs.inventory),
            // Only a reset of the whole GPU ends it, whichever MIG device it happened on.
            XidAction::Reset | XidAction::Reboot => xid.gpu.device(),
        };
        let mut record = XidRecord {
            gpu: xid.gpu.clone(),
            xid: xid.code,
            state: XidState::Out,
            boot_id: inputs.boot_id.to_owned(),
        };
        match self.record.xids.get(&device) {
            None => {}
            Some(earlier) if earlier.state == XidState::Back => record.state = XidState::Repeated,
            Some(earlier) if self.checks.action(earlier.xid) > action => record = earlier.clone(),
            Some(earlier) => record.state = earlier.state,
        }
        self.record.xids.insert(device.clone(), record);
        self.changed_at.insert(device, inputs.now);
    }

    fn advance_records(&mut self, inputs: &HealthInputs) {
        let mut earlier_changes = std::mem::take(&mut self.changed_at);
        for (device, mut record) in std::mem::take(&mut self.record.xids) {
            let mut changed_at = earlier_changes.remove(&device).unwrap_or(inputs.now);
            let state = self.next_state(&record, inputs.now - changed_at, inputs);
            if state != record.state {
                record.state = state;
                changed_at = inputs.now;
            }
            let is_forgotten = state == XidState::Back && inputs.now - changed_at >= FORGET_AFTER;
            // The health checks may have changed since the Xid was recorded.
            if !is_forgotten && self.checks.action(record.xid) >= XidAction::Probation {
                self.changed_at.insert(device.clone(), changed_at);
                self.record.xids.insert(device, record);
            }
        }
    }

    fn next_state(&self, record: &XidRecord, age: Duration, inputs: &HealthInputs) -> XidState {
        if matches!(record.state, XidState::Back | XidState::Repeated) {
            return record.state;
        }
        let index = inputs.known.iter().find(|(_, (uuid, _))| *uuid == record.gpu).map(|(index, _)| *index);
        let unreadable = inputs.inventory.unreadable.iter().find(|gpu| Some(gpu.index) == index);
        let gpu = match (inputs.inventory.gpu(&record.gpu), unreadable) {
            (_, Some(unreadable)) if unreadable.is_lost() => return XidState::Confirmed,
            (Some(gpu), None) => gpu,
            _ => return record.state,
        };
        if record.boot_id != inputs.boot_id {
            return XidState::Back;
        }
        let action = self.effective_action(record.xid, gpu);
        let reading = self.reading(gpu);
        let shows_fault = match reading.recovery_action {
            Some(recovery) => recovery.makes_gpu_unusable(),
            None => action >= XidAction::Reset && reading.has_ecc_errors(),
        };
        match record.state {
            _ if shows_fault => XidState::Confirmed,
            XidState::Confirmed if action != XidAction::Reboot => XidState::Back,
            XidState::Out if action == XidAction::Probation && age >= self.probation => XidState::Back,
            state => state,
        }
    }

    /// The driver's verdict outranks the catalogue. It may come a moment after the Xid, so a probation remains.
    fn effective_action(&self, xid: u32, gpu: &Gpu) -> XidAction {
        match gpu.health.recovery_action {
            Some(RecoveryAction::NotNeeded) => XidAction::Probation,
            _ => self.checks.action(xid),
        }
    }

    pub fn faults(&self, gpu: &Gpu) -> Vec<Fault> {
        let mut faults = Vec::new();
        for (device, record) in self.record.xids.iter().filter(|(_, record)| record.gpu == gpu.uuid) {
            let Some(cause) = self.describe(record, gpu) else { continue };
            // If the MIG device has been destroyed, it is not known which of the new ones has its hardware.
            let is_confined = self.checks.action(record.xid) == XidAction::Probation
                && gpu.device_ids().skip(1).any(|existing| existing == *device);
            faults.push(Fault {
                mig_device: is_confined.then(|| device.clone()),
                xid: Some(record.xid),
                cause,
                remedy: self.remedy_for_xid(record, gpu),
            });
        }
        if self.checks.uses_readings() {
            let of_gpu = |cause, remedy| Fault { mig_device: None, xid: None, cause, remedy: Some(remedy) };
            let reported = reported_faults(gpu, &self.reading(gpu));
            faults.extend(reported.into_iter().map(|fault| of_gpu(fault.to_string(), fault.remedy())));
            if gpu.fabric == Some(Fabric::Failed) {
                let cause = "it could not join the NVLink fabric; see the fabric manager's log";
                faults.push(of_gpu(cause.to_owned(), Remedy::Inspection));
            }
        }
        faults
    }

    /// An application may be able to cause an Xid that is only on probation, so such a one never leads to a reset.
    fn remedy_for_xid(&self, record: &XidRecord, gpu: &Gpu) -> Option<Remedy> {
        match self.effective_action(record.xid, gpu) {
            XidAction::Reboot => Some(Remedy::Reboot),
            XidAction::Reset => Some(Remedy::Reset),
            _ => (record.state == XidState::Repeated).then_some(Remedy::Inspection),
        }
    }

    /// What would end all of a GPU's lasting faults, with the name of the first. `gpu` is `None` for one that has no reading.
    pub fn remedy(&self, index: GpuIndex, gpu: Option<&Gpu>) -> Option<(Remedy, String)> {
        let mut lasting = Vec::new();
        for fault in gpu.map(|gpu| self.faults(gpu)).unwrap_or_default() {
            let name = fault.xid.map_or(fault.cause, |xid| format!("Xid {xid}"));
            lasting.extend(fault.remedy.map(|remedy| (remedy, name)));
        }
        match self.unreadable(index) {
            Some(gpu) if gpu.is_lost() => {
                lasting.push((Remedy::Reboot, "it has fallen off the bus".to_owned()))
            }
            Some(gpu) => lasting.push((Remedy::Inspection, gpu.cause.clone())),
            None => {}
        }
        let remedy = lasting.iter().map(|(remedy, _)| *remedy).max()?;
        Some((remedy, lasting.swap_remove(0).1))
    }

    /// `None` if the Xid no longer keeps its device out.
    fn describe(&self, record: &XidRecord, gpu: &Gpu) -> Option<String> {
        let xid = record.xid;
        let reset = "reset the GPU with \"gpuwright reset\"";
        Some(match (record.state, self.effective_action(xid, gpu)) {
            (XidState::Back, _) => return None,
            (XidState::Repeated, _) => format!("Xid {xid}, after an earlier fault; {reset}"),
            (_, XidAction::Reboot) => format!("Xid {xid}; reboot the node"),
            (_, XidAction::Reset) => format!("Xid {xid}; reboot the node, or {reset}"),
            (XidState::Confirmed, _) => format!("Xid {xid}"),
            (XidState::Out, _) => format!("Xid {xid}; it returns after {:?} without another", self.probation),
        })
    }

    /// Why a GPU gets no new pods although no fault is known. Its held devices stay Healthy, because a kubelet that
    /// restarts kills the pods of any other.
    pub fn withheld(&self, gpu: &Gpu) -> Option<Withheld> {
        if self.unreadable(gpu.index).is_some() {
            Some(Withheld::Unreadable)
        } else if self.cordoned().contains(&gpu.uuid) {
            Some(Withheld::Cordoned)
        } else if gpu.fabric == Some(Fabric::Starting) {
            Some(Withheld::FabricStarting)
        } else {
            None
        }
    }

    /// The DRA taint for the fault of one MIG device, or with `None` of the whole GPU.
    pub fn fault_taint(&self, gpu: &Gpu, part: Option<&Part>) -> Option<Taint> {
        let applies = |fault: &Fault| {
            fault.mig_device.is_none() || part.is_none() || fault.mig_device == gpu.device_of(part)
        };
        let fault = self.faults(gpu).into_iter().find(applies)?;
        Some(fault.xid.map_or(Taint::Fault, Taint::Xid))
    }
}

fn unknown_cordon_finding(names: &[&String]) -> Option<Finding> {
    if names.is_empty() {
        return None;
    }
    let names = join(names.iter().map(|name| format!("{name:?}")));
    let text = format!(
        "{CORDON_ANNOTATION} names {names}, which is no GPU of this node; write an index, a UUID or a PCI address"
    );
    Some(Finding::new(Reason::InvalidCordon, text))
}

/// Names the GPUs that are still joining their NVLink fabric.
pub(crate) fn fabric_findings(inventory: &Inventory) -> impl Iterator<Item = Finding> {
    inventory.gpus.iter().filter(|gpu| gpu.fabric == Some(Fabric::Starting)).map(|gpu| {
        let text = if gpu.instances().is_empty() {
            "it is still joining its NVLink fabric; check the fabric manager"
        } else {
            "it cannot join its NVLink fabric while it has MIG instances; remove them, as with the MIG config \
             all-disabled"
        };
        Finding::on(gpu.index, Reason::WaitingForFabric, text)
    })
}

/// The MIG device that an Xid happened on, or else its GPU.
fn device_named_by(xid: &Xid, inventory: &Inventory) -> DeviceId {
    let mig_device = || {
        let (instance_id, compute_id) = xid.instance?;
        let instance =
            inventory.gpu(&xid.gpu)?.instances().iter().find(|instance| instance.id == instance_id)?;
        instance.compute.iter().find(|compute| compute.id == compute_id).map(|compute| compute.uuid.clone())
    };
    mig_device().unwrap_or_else(|| xid.gpu.device())
}
