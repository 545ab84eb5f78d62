//! Which free devices a pod should get.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use gpuwright_model::{DeviceId, GpuIndex, OfferedDevice};

/// Picks `size` devices, or all there are: first `required`, then from `available`.
///
/// Pods are packed onto the busiest GPU, lowest slice first, so that the other GPUs and the far end of this one
/// stay free to change. Outgoing devices come last. `busy` counts the held devices of each GPU.
pub fn preferred(
    available: &[&OfferedDevice],
    required: &[&OfferedDevice],
    size: usize,
    busy: &BTreeMap<GpuIndex, usize>,
) -> Vec<DeviceId> {
    let load = |gpu| {
        let shares_with_required = required.iter().any(|device| device.gpu == gpu);
        (shares_with_required, busy.get(&gpu).copied().unwrap_or(0))
    };
    let mut rest: Vec<_> =
        available.iter().filter(|device| required.iter().all(|r| r.id != device.id)).collect();
    rest.sort_by_key(|device| {
        (device.outgoing, Reverse(load(device.gpu)), device.gpu, device.start, &device.id)
    });
    required.iter().chain(rest).take(size.max(required.len())).map(|device| device.id.clone()).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Devices are written `gpu.start`, with a `!` behind outgoing ones.
    fn pick(available: &str, required: &str, size: usize, busy: &[(u32, usize)]) -> String {
        let devices = |list: &str| -> Vec<OfferedDevice> {
            let digit = |id: &str, at: usize| id[at..=at].parse().unwrap();
            let device = |id| OfferedDevice {
                id: DeviceId::new(id),
                gpu: GpuIndex(digit(id, 0)),
                start: digit(id, 2),
                numa_node: None,
                outgoing: id.ends_with('!'),
            };
            list.split_whitespace().map(device).collect()
        };
        let (available, required) = (devices(available), devices(required));
        let busy = busy.iter().map(|&(gpu, held)| (GpuIndex(gpu), held)).collect();
        gpuwright_model::join(preferred(&Vec::from_iter(&available), &Vec::from_iter(&required), size, &busy))
    }

    #[test]
    fn an_idle_node_fills_from_the_lowest_slice_of_the_first_gpu() {
        assert_eq!(pick("1.0 0.6 0.2 1.1", "", 3, &[]), "0.2, 0.6, 1.0");
    }

    #[test]
    fn the_busiest_gpu_fills_first() {
        assert_eq!(pick("0.0 1.5 1.3 2.0", "", 3, &[(1, 2), (2, 1)]), "1.3, 1.5, 2.0");
    }

    #[test]
    fn outgoing_devices_come_last_even_on_the_busiest_gpu() {
        assert_eq!(pick("0.0! 1.4", "", 1, &[(0, 6)]), "1.4");
    }

    #[test]
    fn required_devices_come_first_and_draw_the_rest_to_their_gpu() {
        assert_eq!(pick("0.0 1.0 1.1", "1.1", 2, &[(0, 3)]), "1.1, 1.0");
    }
}
