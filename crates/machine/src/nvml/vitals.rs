//! What NVML says about links, fabric and faults. A question that fails here costs only its answer, never the GPU.

use std::fs;

use gpuwright_model::{ComputeId, Fabric, Gpu, GpuUuid, InstanceId, Link, PciAddress, Xid};

use super::Nvml;
use super::ffi::{self, Device};
use super::read::sysfs_address;

const MOST_NVLINKS: u32 = 18;

pub(super) fn fabric(device: Device) -> Option<Fabric> {
    let info = device.fabric().ok()?;
    let hex = |range: std::ops::Range<usize>| {
        info.clusterUuid[range].iter().map(|byte| format!("{byte:02x}")).collect::<String>()
    };
    let clique = format!("{}.{}", [0..4, 4..6, 6..8, 8..10, 10..16].map(hex).join("-"), info.cliqueId);
    match (info.state, info.status) {
        (1 | 2, _) => Some(Fabric::Starting),
        (3, 0) => Some(Fabric::Ready { clique: (info.clusterUuid != [0; 16]).then_some(clique) }),
        (3, _) => Some(Fabric::Failed),
        _ => None,
    }
}

pub(super) fn memory_fault(device: Device) -> Option<String> {
    let (pending, failed) = device.remapped_rows().unwrap_or_default();
    crate::memory_fault(pending, failed, device.uncorrected_errors().unwrap_or(0))
}

/// The host driver's version and branch, which a vGPU shows in a vendor capability of its PCI configuration.
pub(super) fn vgpu_host(config: &[u8]) -> Option<(String, String)> {
    let capabilities =
        std::iter::successors(config.get(0x34).copied(), |at| config.get(usize::from(*at) + 1).copied());
    let start = capabilities
        .take(48)
        .take_while(|at| *at != 0)
        .map(usize::from)
        .find(|at| matches!(config.get(*at..*at + 5), Some([0x09, _, _, b'V', b'F'])))?;
    let mut records =
        std::iter::successors(Some(start + 5), |at| Some(at + usize::from(*config.get(at + 1)?))).take(64);
    let record = records
        .find(|at| config.get(*at) == Some(&0))
        .and_then(|at| config.get(at + 2..at + 22))
        .unwrap_or(&[0; 20]);
    let text = |bytes| String::from_utf8_lossy(bytes).trim_matches('\0').to_owned();
    Some((text(&record[..10]), text(&record[10..])))
}

impl Nvml {
    pub(super) fn sysfs(&self, address: &PciAddress, name: &str) -> Option<Vec<u8>> {
        fs::read(self.roots.sys().join(format!("bus/pci/devices/{address}/{name}"))).ok()
    }

    pub(super) fn pcie_root(&self, address: &PciAddress) -> Option<String> {
        let place = fs::read_link(self.roots.sys().join(format!("bus/pci/devices/{address}"))).ok()?;
        place
            .iter()
            .filter_map(|part| part.to_str())
            .find(|part| part.starts_with("pci") && part.contains(':'))
            .map(str::to_owned)
    }

    /// Links that end at an NVSwitch join all GPUs alike, and are left out.
    pub(super) fn links(&self, gpus: &[Gpu]) -> Vec<Link> {
        let devices: Vec<_> =
            gpus.iter().filter_map(|gpu| Some((gpu, self.device(&gpu.uuid).ok()?))).collect();
        let mut links = Vec::new();
        for (position, (gpu, device)) in devices.iter().enumerate() {
            let peers = (0..MOST_NVLINKS).filter_map(|link| device.nvlink_peer(link).ok().flatten());
            let peers: Vec<_> = peers.map(|pci| sysfs_address(&ffi::text(&pci.busId))).collect();
            for (other, handle) in &devices[position + 1..] {
                links.push(Link {
                    gpus: [gpu.index, other.index],
                    closeness: device
                        .common_ancestor(*handle)
                        .map_or(0, |level| 6u32.saturating_sub(level / 10)),
                    nvlinks: peers.iter().map(|peer| u32::from(*peer == other.pci_address)).sum(),
                });
            }
        }
        links
    }

    /// Subscribes to the Xid errors of every GPU that can be reached.
    pub(super) fn listen(&self) {
        for device in self.indices().into_iter().flatten().filter_map(|index| self.library.device(index).ok())
        {
            drop(self.library.listen(device));
        }
    }

    /// The errors since the last call.
    pub(crate) fn xids(&self) -> Vec<Xid> {
        const MOST_AT_ONCE: usize = 256;
        let events = std::iter::from_fn(|| self.library.next_xid().ok()).take(MOST_AT_ONCE);
        let xid = |(device, code, ids): (Device, u64, [u32; 2])| {
            let instance = (!ids.contains(&u32::MAX)).then_some((InstanceId(ids[0]), ComputeId(ids[1])));
            Some(Xid { gpu: GpuUuid::new(device.uuid().ok()?), code: code.try_into().ok()?, instance })
        };
        events.filter_map(xid).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_vgpu_is_known_by_its_vendor_capability() {
        let mut config = [0; 256];
        (config[0x34], config[0x40], config[0x41]) = (0x40, 0x05, 0x60);
        assert_eq!(vgpu_host(&config), None);
        let capability = b"\x09\x00\x20VF\x01\x03x\x00\x16550.90.05\0r550_00\0\0\0";
        config[0x60..0x60 + capability.len()].copy_from_slice(capability);
        assert_eq!(vgpu_host(&config), Some(("550.90.05".to_owned(), "r550_00".to_owned())));
        assert_eq!(vgpu_host(&config[..64]), None, "only root can read more");
    }
}
