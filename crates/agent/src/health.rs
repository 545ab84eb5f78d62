//! Which devices are faulty, and what brings them back. `docs/health.md` has the rules.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gpuwright_api::{CORDON_ANNOTATION, HealthReason};
use gpuwright_model::{
    DeviceId, Fabric, Gpu, GpuIndex, GpuUuid, Holds, Inventory, Offer, Part, PciAddress, Xid, join,
};
use gpuwright_planner::dra::Taint;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::Condition;
use crate::report::{MOST_MESSAGE_BYTES, shorten};

/// Faults of the application, not of the GPU.
const IGNORED: [u32; 6] = [13, 31, 43, 45, 68, 109];
/// After these a GPU may answer queries and still be unusable: ECC, NVLink, the bus, and the GSP.
const NEED_RESET: [u32; 8] = [48, 64, 74, 79, 95, 119, 120, 140];
/// A device that has been back this long starts afresh.
const MEMORY: Duration = Duration::from_secs(24 * 3600);

/// Which errors count, by NVIDIA's two variables.
#[derive(Clone, Debug, Default)]
pub struct HealthChecks {
    /// `DP_DISABLE_HEALTHCHECKS`.
    pub disabled: String,
    /// `DP_ENABLE_HEALTHCHECKS`, which wins.
    pub enabled: String,
}

impl HealthChecks {
    fn lists(list: &str, xid: Option<u32>) -> bool {
        list.split(',').map(str::trim).any(|item| {
            ["all", "xids"].iter().any(|all| item.eq_ignore_ascii_case(all))
                || (xid.is_some() && item.parse().ok() == xid)
        })
    }

    fn counts(&self, xid: u32) -> bool {
        Self::lists(&self.enabled, Some(xid))
            || !(IGNORED.contains(&xid) || Self::lists(&self.disabled, Some(xid)))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum Standing {
    Out,
    /// Out, and since seen lost or with a memory fault. The end of that shows that it was reset.
    Down,
    Back,
    Repeated,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Strike {
    gpu: GpuUuid,
    xid: u32,
    standing: Standing,
    boot_id: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct HealthRecord {
    strikes: BTreeMap<DeviceId, Strike>,
    cordoned: BTreeSet<GpuUuid>,
    /// A lost GPU no longer says who it is.
    known: BTreeMap<GpuIndex, (GpuUuid, PciAddress)>,
}

pub(crate) struct Health {
    pub record: HealthRecord,
    checks: HealthChecks,
    probation: Duration,
    /// When each strike last changed. A restart starts these again.
    since: BTreeMap<DeviceId, Instant>,
    /// Names in the annotation that no GPU has.
    strangers: Vec<String>,
}

impl Health {
    pub fn new(record: HealthRecord, checks: HealthChecks, probation: Duration) -> Self {
        Self { record, checks, probation, since: BTreeMap::new(), strangers: Vec::new() }
    }

    pub fn cordoned(&self) -> &BTreeSet<GpuUuid> {
        &self.record.cordoned
    }

    pub fn pardon(&mut self, gpu: &GpuUuid) {
        self.record.strikes.retain(|_, strike| strike.gpu != *gpu);
    }

    /// `cordon` is `None` while the Node is unknown.
    pub fn review(
        &mut self,
        inventory: &Inventory,
        xids: &[Xid],
        cordon: Option<&BTreeSet<String>>,
        boot_id: &str,
    ) {
        let HealthRecord { strikes, cordoned, known } = &mut self.record;
        known.extend(
            inventory.gpus.iter().map(|gpu| (gpu.index, (gpu.uuid.clone(), gpu.pci_address.clone()))),
        );
        if let Some(names) = cordon {
            let (now, strangers): (BTreeSet<_>, _) =
                names.iter().map(GpuUuid::new).partition(|name| known.values().any(|(uuid, _)| uuid == name));
            strikes.retain(|_, strike| now.contains(&strike.gpu) || !cordoned.contains(&strike.gpu));
            (*cordoned, self.strangers) =
                (now, strangers.iter().map(|name| format!("{:?}", name.as_str())).collect());
        }
        for Xid { gpu, code, instance } in xids.iter().filter(|xid| self.checks.counts(xid.code)) {
            let mut parts = inventory
                .gpu(gpu)
                .into_iter()
                .flat_map(Gpu::instances)
                .flat_map(|gi| gi.compute.iter().map(move |ci| (gi.id, ci)));
            let device = parts
                .find(|(gi, ci)| Some((*gi, ci.id)) == *instance)
                .map_or(gpu.device(), |(_, ci)| ci.uuid.clone());
            let fresh =
                Strike { gpu: gpu.clone(), xid: *code, standing: Standing::Out, boot_id: boot_id.to_owned() };
            let strike = strikes.entry(device.clone()).or_insert(fresh);
            if strike.standing == Standing::Back || !NEED_RESET.contains(&strike.xid) {
                strike.xid = *code;
            }
            if strike.standing == Standing::Back {
                strike.standing = Standing::Repeated;
            }
            self.since.insert(device, Instant::now());
        }
        for (device, strike) in strikes.iter_mut() {
            let since = self.since.entry(device.clone()).or_insert_with(Instant::now);
            let is_sound = inventory.gpu(&strike.gpu).is_some_and(|gpu| gpu.memory_fault.is_none());
            let has_served_time = !NEED_RESET.contains(&strike.xid) && since.elapsed() >= self.probation;
            match strike.standing {
                Standing::Out if !is_sound => strike.standing = Standing::Down,
                Standing::Out if !has_served_time && strike.boot_id == boot_id => {}
                Standing::Out | Standing::Down if is_sound => {
                    (strike.standing, *since) = (Standing::Back, Instant::now())
                }
                _ => {}
            }
        }
        strikes.retain(|device, strike| {
            strike.standing != Standing::Back || self.since[device].elapsed() < MEMORY
        });
    }

    /// The faulty devices of a GPU, with the cause and the way back. The GPU's own ID stands for all of them.
    pub fn faults(&self, gpu: &Gpu) -> Vec<(DeviceId, String)> {
        let by_hand = format!(
            "add its GPU to the Node annotation {CORDON_ANNOTATION}, reset it, and take it out again"
        );
        let struck = gpu.device_ids().filter_map(|device| {
            let Strike { xid, standing, .. } = self.record.strikes.get(&device)?;
            let cause = match standing {
                Standing::Back => return None,
                Standing::Repeated => format!("Xid {xid}, after an earlier fault; {by_hand}"),
                _ if NEED_RESET.contains(xid) => format!("Xid {xid}; reboot, or {by_hand}"),
                _ => format!("Xid {xid}; it returns after {:?} without another", self.probation),
            };
            Some((device, cause))
        });
        let fabric = (gpu.fabric == Some(Fabric::Failed))
            .then(|| "it could not join the NVLink fabric; see the fabric manager's log".to_owned());
        let shown = gpu
            .memory_fault
            .clone()
            .into_iter()
            .chain(fabric)
            .filter(|_| !HealthChecks::lists(&self.checks.disabled, None));
        struck.chain(shown.map(|cause| (gpu.uuid.device(), cause))).collect()
    }

    /// For a part of a GPU, or with `None` for all of it.
    pub fn taint(&self, gpu: &Gpu, part: Option<&Part>) -> Option<Taint> {
        let is_struck = |id: &DeviceId| {
            *id == gpu.uuid.device() || part.is_none() || Some(id) == gpu.device_of(part).as_ref()
        };
        let fault = self.faults(gpu).into_iter().map(|(id, _)| id).find(is_struck);
        let strike = |id| self.record.strikes.get(&id).filter(|strike| strike.standing != Standing::Back);
        let is_closed = self.cordoned().contains(&gpu.uuid) || gpu.fabric == Some(Fabric::Starting);
        fault
            .map(|id| strike(id).map_or(Taint::Fault, |strike| Taint::Xid(strike.xid)))
            .or(is_closed.then_some(Taint::Cordon))
    }

    pub fn mark(&self, offer: &mut Offer, inventory: &Inventory) {
        for gpu in &inventory.gpus {
            let (faults, is_closed) = (
                self.faults(gpu),
                self.cordoned().contains(&gpu.uuid) || gpu.fabric == Some(Fabric::Starting),
            );
            for device in offer.resources.values_mut().flatten().filter(|device| device.gpu == gpu.index) {
                let is_struck = |id: &DeviceId| {
                    !device.is_mig || id.as_str() == gpu.uuid.as_str() || id.as_str() == device.id.uuid()
                };
                device.faulty = faults.iter().any(|(id, _)| is_struck(id));
                device.outgoing |= is_closed;
            }
        }
    }

    /// The condition, and the same without the pods, whose coming and going is no news.
    pub fn condition(&self, inventory: &Inventory, holds: &Holds) -> (Condition, String) {
        let pods = |devices: Vec<DeviceId>| {
            join(devices.iter().flat_map(|device| holds.holders(device)).collect::<BTreeSet<_>>())
        };
        let mut entries = Vec::new();
        for lost in inventory.unreadable.iter().filter(|gpu| gpu.lost) {
            let name = self
                .record
                .known
                .get(&lost.index)
                .map_or(String::new(), |(uuid, address)| format!(" ({uuid}, {address})"));
            let claimed =
                holds.claims().filter(|(name, id)| name.is_ours_with(id)).map(|(_, id)| id.physical());
            let orphans = claimed
                .filter(|id| !inventory.gpus.iter().flat_map(Gpu::device_ids).any(|known| known == *id));
            entries.push((
                HealthReason::GpuLost,
                format!("GPU {}{name} has fallen off the bus; reboot", lost.index),
                pods(orphans.collect()),
            ));
        }
        for gpu in &inventory.gpus {
            let title = format!("GPU {} ({}, {})", gpu.index, gpu.uuid, gpu.pci_address);
            for (device, cause) in self.faults(gpu) {
                let (part, devices) = if device == gpu.uuid.device() {
                    (String::new(), gpu.device_ids().collect())
                } else {
                    (format!(", device {device}"), vec![device])
                };
                entries.push((HealthReason::GpuFault, format!("{title}{part}: {cause}"), pods(devices)));
            }
            let cordon = self.cordoned().contains(&gpu.uuid).then(|| format!("{title} is cordoned"));
            entries
                .extend(cordon.map(|text| (HealthReason::Healthy, text, pods(gpu.device_ids().collect()))));
        }
        let strangers = (!self.strangers.is_empty()).then(|| {
            format!("{CORDON_ANNOTATION} names {}, which is no GPU of this node", join(&self.strangers))
        });
        entries.extend(strangers.map(|text| (HealthReason::Healthy, text, String::new())));
        let reason = entries.iter().map(|(reason, ..)| *reason).max().unwrap_or(HealthReason::Healthy);
        if reason == HealthReason::Healthy {
            entries.insert(0, (reason, "No GPU has a fault".to_owned(), String::new()));
        }
        let gist = join(entries.iter().map(|(_, text, _)| text));
        let texts: Vec<_> = entries
            .into_iter()
            .map(
                |(_, text, pods)| {
                    if pods.is_empty() { text } else { format!("{text}. It is used by {pods}") }
                },
            )
            .collect();
        let message = shorten(texts.join(". "), MOST_MESSAGE_BYTES);
        (Condition { ok: reason == HealthReason::Healthy, reason: reason.as_str().to_owned(), message }, gist)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn enabling_an_xid_wins_over_every_way_of_ignoring_it() {
        let counted = |disabled: &str, enabled: &str| {
            let checks = HealthChecks { disabled: disabled.to_owned(), enabled: enabled.to_owned() };
            [13, 48, 79].into_iter().filter(|xid| checks.counts(*xid)).collect::<Vec<_>>()
        };
        assert_eq!(counted("", ""), [48, 79]);
        assert_eq!(counted("x, 48", "13"), [13, 79]);
        assert_eq!(counted("ALL", "79"), [79]);
        assert_eq!(counted("xids", "all"), [13, 48, 79]);
    }
}
