//! The pretend work of pods, and the part of a machine that one container sees.

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};

use gpuwright_model::{DeviceId, VISIBLE_PREFIX};
use serde::{Deserialize, Serialize};

use crate::{Machine, SimGpu};

/// A utilisation that is a range is drawn again this often.
const SECONDS: u64 = 10;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Load {
    pub device: DeviceId,
    pub namespace: String,
    pub pod: String,
    pub uid: String,
    pub container: String,
    /// In per cent, from the first up to but without the second; or the first, if they are equal.
    pub utilization: (u32, u32),
    pub memory_mib: u64,
}

impl Load {
    /// The same in every process at one moment, so that `nvidia-smi` agrees with the metrics.
    pub fn percent(&self, unix_seconds: u64) -> u32 {
        let (mut draw, (least, bound)) = (DefaultHasher::new(), self.utilization);
        (&self.uid, &self.device, unix_seconds / SECONDS).hash(&mut draw);
        least.saturating_add(
            u32::try_from(draw.finish() % u64::from(bound.saturating_sub(least).max(1))).unwrap_or(0),
        )
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    pub percent: u32,
    pub used_mib: u64,
    pub total_mib: u64,
}

impl Usage {
    pub fn free_mib(self) -> u64 {
        self.total_mib - self.used_mib
    }

    pub fn celsius(self) -> u32 {
        33 + self.percent * 2 / 5
    }

    pub fn watts(self) -> u32 {
        50 + self.percent * 3
    }
}

impl SimGpu {
    /// Of the GPU itself, or of one of its MIG devices.
    pub fn memory_mib(&self, device: &DeviceId) -> u64 {
        let instance = self.instances.iter().find(|gi| gi.compute.iter().any(|ci| ci.uuid == *device));
        instance
            .and_then(|instance| self.profile_of(instance).ok())
            .map_or(self.model.memory_mib.unwrap_or(0), |profile| profile.memory_mib)
    }
}

pub fn unix_seconds() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

/// The devices that this process was given, if it is in a container on a simulated node.
pub fn visible_devices() -> Option<BTreeSet<DeviceId>> {
    let lists: Vec<_> = std::env::vars_os()
        .filter(|(name, _)| name.to_string_lossy().starts_with(VISIBLE_PREFIX))
        .filter_map(|(_, list)| list.into_string().ok())
        .collect();
    (!lists.is_empty()).then(|| lists.iter().flat_map(|list| list.split(',')).map(DeviceId::new).collect())
}

impl Machine {
    /// Pods add up, as far as the device goes. A GPU's own figures include those of its MIG devices.
    pub fn usage(&self, gpu: &SimGpu, device: &DeviceId, unix_seconds: u64) -> Usage {
        let devices = if *device == gpu.uuid.device() {
            [gpu.devices(), vec![device.clone()]].concat()
        } else {
            vec![device.clone()]
        };
        let (loads, total_mib) =
            (self.loads.iter().filter(|load| devices.contains(&load.device)), gpu.memory_mib(device));
        Usage {
            percent: loads
                .clone()
                .map(|load| load.percent(unix_seconds))
                .fold(0, u32::saturating_add)
                .min(100),
            used_mib: loads.map(|load| load.memory_mib).fold(0, u64::saturating_add).min(total_mib),
            total_mib,
        }
    }

    /// As with the real driver, a container sees its own GPUs, numbered from 0, and of those its own instances.
    pub fn keep_only(&mut self, devices: &BTreeSet<DeviceId>) {
        for gpu in self.gpus.iter_mut().filter(|gpu| !devices.contains(&gpu.uuid.device())) {
            gpu.instances
                .iter_mut()
                .for_each(|instance| instance.compute.retain(|part| devices.contains(&part.uuid)));
            gpu.instances.retain(|instance| !instance.compute.is_empty());
        }
        self.gpus.retain(|gpu| devices.contains(&gpu.uuid.device()) || !gpu.instances.is_empty());
        self.gpus.iter_mut().for_each(|gpu| gpu.nvlinks.clear());
        self.loads.retain(|load| devices.contains(&load.device));
        (self.faults, self.xids) = Default::default();
    }
}
