//! From NVML's answers to an [`Inventory`].

use std::collections::BTreeMap;

use gpuwright_model::{
    ComputeId, ComputeInstance, ComputeProfileIndex, DeviceId, Engines, Gpu, GpuIndex, GpuUuid, Instance,
    InstanceId, Inventory, Mig, MigMode, Minor, PciAddress, PciId, Placement, Process, Profile, ProfileId,
    ProfileIndex, ProfileName, Suffix, UnreadableGpu,
};

use super::ffi::{self, Device, GpuInstance};
use super::{Nvml, enumerate, unless, vitals};
use crate::{Code, DriverError, clients};

/// The MIG devices of a GPU, by the IDs of their GPU instance and compute instance, each with its slot.
type MigDevices<'a> = BTreeMap<(u32, u32), (DeviceId, Device<'a>, u32)>;

impl Nvml {
    pub(crate) fn inventory(&self) -> Result<Inventory, DriverError> {
        let mut inventory =
            Inventory { driver_version: self.library.driver_version()?, ..Inventory::default() };
        inventory.cuda_version =
            self.library.cuda_version().ok().map(|number| (number / 1000, number % 1000 / 10));
        for index in self.indices()? {
            match self.library.device(index).and_then(|device| self.describe(device, GpuIndex(index))) {
                Ok(gpu) => inventory.gpus.push(gpu),
                Err(error) => {
                    let lost = error.code() == Some(Code::GPU_IS_LOST);
                    inventory.unreadable.push(UnreadableGpu {
                        index: GpuIndex(index),
                        cause: error.to_string(),
                        lost,
                    });
                }
            }
        }
        // NVML usually counts in PCI order but does not promise to, and config files depend on it.
        let indices: Vec<_> = inventory.gpus.iter().map(|gpu| gpu.index).collect();
        inventory.gpus.sort_by_key(|gpu| (gpu.pci_address.as_str().len(), gpu.pci_address.clone()));
        inventory.gpus.iter_mut().zip(indices).for_each(|(gpu, index)| gpu.index = index);
        inventory.links = self.links.get_or_init(|| self.links(&inventory.gpus)).clone();
        Ok(inventory)
    }

    pub(crate) fn gpu(&self, uuid: &GpuUuid) -> Result<Gpu, DriverError> {
        let device = self.device(uuid)?;
        self.describe(device, GpuIndex(device.index()?))
    }

    fn describe(&self, device: Device, index: GpuIndex) -> Result<Gpu, DriverError> {
        let uuid = GpuUuid::new(device.uuid()?);
        let pci = device.pci()?;
        let pci_address = sysfs_address(&ffi::text(&pci.busId));
        let attribute = |name| {
            self.sysfs(&pci_address, name).map(|bytes| String::from_utf8_lossy(&bytes).trim().to_owned())
        };
        let (numa_node, class) = (attribute("numa_node"), attribute("class"));
        let vgpu_host = self.sysfs(&pci_address, "config").and_then(|config| vitals::vgpu_host(&config));
        let memory_mib = unless(&[Code::NOT_SUPPORTED], device.memory())?.map(|memory| memory.total >> 20);

        let (mig, devices) = match modes(device)? {
            None => (None, MigDevices::new()),
            Some((current, pending)) => {
                let (mut profiles, mut instances, mut devices) = Default::default();
                if current == MigMode::On {
                    profiles = self::profiles(device, memory_mib)?;
                    devices = mig_devices(device)?;
                    instances = self::instances(device, &profiles, &devices)?;
                } else if let Some(listed) =
                    unless(&[Code::NO_PERMISSION], self::profiles(device, memory_mib))?
                {
                    profiles = listed;
                }
                (Some(Mig { current, pending, profiles, instances }), devices)
            }
        };
        let mut processes = Vec::new();
        let whole =
            mig.as_ref().is_none_or(|mig| mig.current == MigMode::Off).then(|| (uuid.device(), device));
        for (id, handle) in whole.into_iter().chain(devices.into_values().map(|(id, handle, _)| (id, handle)))
        {
            let name = |pid| clients::process_name(&self.roots.proc(), pid);
            processes.extend(pids(handle)?.into_iter().map(|pid| Process {
                pid,
                name: name(pid),
                device: id.clone(),
            }));
        }
        Ok(Gpu {
            index,
            uuid,
            product: device.name()?,
            brand: device.brand().ok(),
            pcie_root: self.pcie_root(&pci_address),
            pci_address,
            pci_id: PciId(pci.pciDeviceId),
            pci_subsystem: PciId(pci.pciSubSystemId),
            minor: Minor(device.minor()?),
            // The kernel writes -1 where there is none.
            numa_node: numa_node.and_then(|text| text.parse().ok()),
            memory_mib,
            compute_capability: device.compute_capability()?,
            vbios: device.vbios().ok().filter(|version| !version.is_empty()),
            mig,
            processes,
            pci_class: class.and_then(|text| u32::from_str_radix(text.trim_start_matches("0x"), 16).ok()),
            vgpu_host,
            fabric: vitals::fabric(device),
            memory_fault: vitals::memory_fault(device),
        })
    }
}

/// NVML writes `00000000:1B:00.0` for what sysfs calls `0000:1b:00.0`.
pub(super) fn sysfs_address(bus_id: &str) -> PciAddress {
    let bus_id = bus_id.to_ascii_lowercase();
    PciAddress::new(match bus_id.split_once(':') {
        Some((domain, rest)) => format!("{:0>4}:{rest}", domain.trim_start_matches('0')),
        None => bus_id,
    })
}

fn modes(device: Device) -> Result<Option<(MigMode, MigMode)>, DriverError> {
    let mode = |raw| if raw == 0 { MigMode::Off } else { MigMode::On };
    match device.mig_mode() {
        // A driver from before MIG can still serve whole GPUs.
        Err(DriverError::TooOld(_)) => Ok(None),
        answer => {
            Ok(unless(&[Code::NOT_SUPPORTED], answer)?
                .map(|(current, pending)| (mode(current), mode(pending))))
        }
    }
}

fn profiles(device: Device, total_mib: Option<u64>) -> Result<Vec<Profile>, DriverError> {
    let mut profiles = Vec::new();
    for (index, info) in enumerate(|index| device.profile(index))? {
        // Some drivers list profiles with MIG off but not their placements, which is as good as hiding them.
        let Some(placements) = unless(&[Code::NOT_SUPPORTED], device.placements(info.id))? else { continue };
        let suffix = Suffix::of(ProfileIndex(index)).unwrap_or_else(|| {
            let name = device
                .profile_name(index)
                .unwrap_or_default()
                .trim_start_matches("MIG ")
                .parse::<ProfileName>();
            name.map_or_else(|_| Suffix::Other(format!("+profile{index}").into()), |name| name.suffix)
        });
        profiles.push(Profile {
            name: ProfileName::from_sizes(info.sliceCount, info.memorySizeMB, total_mib.unwrap_or(0), suffix),
            index: ProfileIndex(index),
            id: ProfileId(info.id),
            max_instances: info.instanceCount,
            memory_mib: info.memorySizeMB,
            multiprocessors: info.multiprocessorCount,
            engines: Engines {
                copy: info.copyEngineCount,
                decoders: info.decoderCount,
                encoders: info.encoderCount,
                jpeg: info.jpegCount,
                ofa: info.ofaCount,
            },
            placements: placements.iter().map(|at| Placement { start: at.start, size: at.size }).collect(),
        });
    }
    Ok(profiles)
}

fn mig_devices(gpu: Device) -> Result<MigDevices, DriverError> {
    let mut devices = MigDevices::new();
    for slot in 0..gpu.mig_device_slots()? {
        // An empty slot is not the end.
        if let Some(device) = unless(&[Code::NOT_FOUND], gpu.mig_device(slot))? {
            devices.insert(device.instance_ids()?, (DeviceId::new(device.uuid()?), device, slot));
        }
    }
    Ok(devices)
}

fn instances(
    device: Device,
    profiles: &[Profile],
    devices: &MigDevices,
) -> Result<Vec<Instance>, DriverError> {
    let mut instances = Vec::new();
    for profile in profiles {
        for handle in device.instances(profile.id.0, profile.max_instances)? {
            let info = handle.info()?;
            instances.push(Instance {
                id: InstanceId(info.id),
                profile: profile.name.clone(),
                placement: Placement { start: info.placement.start, size: info.placement.size },
                compute: compute_instances(handle, info.id, devices)?,
            });
        }
    }
    instances.sort_by_key(|instance| instance.placement);
    Ok(instances)
}

fn compute_instances(
    instance: GpuInstance,
    id: u32,
    devices: &MigDevices,
) -> Result<Vec<ComputeInstance>, DriverError> {
    let mut found = Vec::new();
    for (index, profile) in enumerate(|index| instance.compute_profile(index))? {
        for handle in instance.compute_instances(profile.id, profile.instanceCount)? {
            let info = handle.info()?;
            let (uuid, _, slot) = devices.get(&(id, info.id)).ok_or_else(|| {
                DriverError::Host(format!(
                    "compute instance {} of GPU instance {id} has no MIG device; another program is changing \
                     the GPU, or this container may not see all of it",
                    info.id
                ))
            })?;
            found.push(ComputeInstance {
                id: ComputeId(info.id),
                profile: ComputeProfileIndex(index),
                start: info.placement.start,
                slices: profile.sliceCount,
                multiprocessors: profile.multiprocessorCount,
                slot: *slot,
                uuid: uuid.clone(),
            });
        }
    }
    found.sort_by_key(|compute| compute.id);
    Ok(found)
}

fn pids(device: Device) -> Result<Vec<u32>, DriverError> {
    let mut pids = Vec::new();
    for answer in [device.compute_processes(), device.graphics_processes()] {
        pids.extend(unless(&[Code::NOT_SUPPORTED], answer)?.unwrap_or_default());
    }
    pids.sort_unstable();
    pids.dedup();
    Ok(pids)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bus_ids_are_respelled_as_sysfs_has_them() {
        assert_eq!(sysfs_address("00000000:1B:00.0").as_str(), "0000:1b:00.0");
        assert_eq!(sysfs_address("0000000F:01:00.0").as_str(), "000f:01:00.0");
        assert_eq!(sysfs_address("00010000:01:00.0").as_str(), "10000:01:00.0");
    }
}
