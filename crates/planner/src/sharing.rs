//! Whether a way of sharing can work on a node, and which GPUs MPS should serve.

use gpuwright_model::{
    Holds, Inventory, MigMode, MpsDaemon, MpsDaemons, MpsGpu, Offer, Plan, ResourceName, Scheme,
    SharingMethod,
};

use crate::resources_after;

/// The kubelet drops a stream on which a larger message arrives.
const MOST_LIST_BYTES: u64 = 4 << 20;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SharingRefusal {
    #[error(
        "{replicas} replicas of {resource} make a device list larger than the kubelet's limit of 4 MiB; this node can have at most {most}"
    )]
    ListTooLarge { resource: ResourceName, replicas: u32, most: u32 },
    #[error("MPS cannot share MIG devices; use time-slicing, or turn MIG off")]
    MpsWithMig,
    #[error("MPS serves at most {most} clients on the {product}, not {replicas}")]
    TooManyClients { product: String, replicas: u32, most: u32 },
}

/// The most replicas that each of `devices` can have, with every entry at its longest: Unhealthy, with a NUMA node.
fn most_replicas(devices: u32, uuid_bytes: usize) -> u32 {
    // Tag and length for the entry, its ID and its health, then `::`, the word, and the topology.
    let entry = 3 * 2 + uuid_bytes as u64 + 2 + "Unhealthy".len() as u64 + 6;
    let sizes = (0u32..).map(|replica| u64::from(devices) * (entry + u64::from(replica.max(1).ilog10() + 1)));
    let mut total = 0;
    let fitting = sizes.take_while(|size| {
        total += size;
        total <= MOST_LIST_BYTES
    });
    u32::try_from(fitting.count()).unwrap_or(u32::MAX)
}

/// Judges the node both as it is and as the plan leaves it, since each gets listed.
pub fn check_sharing(inventory: &Inventory, plan: &Plan, scheme: &Scheme) -> Result<(), SharingRefusal> {
    const UUID_BYTES: usize = 40;
    let longest = inventory
        .gpus
        .iter()
        .flat_map(|gpu| gpu.device_ids())
        .map(|id| id.as_str().len())
        .fold(UUID_BYTES, usize::max);
    for plan in [plan, &Plan::default()].into_iter().filter(|_| !scheme.sharing.replicas.is_empty()) {
        for (resource, devices) in resources_after(inventory, plan, &scheme.strategy.into()) {
            let Some(&replicas) = scheme.sharing.replicas.get(&resource) else { continue };
            let most = most_replicas(devices, longest);
            if replicas > most {
                return Err(SharingRefusal::ListTooLarge { resource, replicas, most });
            }
        }
    }
    if scheme.sharing.method == SharingMethod::Mps
        && scheme.sharing.replicas.keys().any(|name| *name != ResourceName::gpu())
    {
        return Err(SharingRefusal::MpsWithMig);
    }
    let Some((_, replicas)) = scheme.mps() else { return Ok(()) };
    inventory.gpus.iter().filter(|gpu| !gpu.is_display()).try_for_each(|gpu| {
        let most = if gpu.compute_capability.0 >= 7 { 48 } else { 16 };
        match plan.verdict(&gpu.uuid).change().map_or(gpu.mode(), |change| change.mode) {
            MigMode::On => Err(SharingRefusal::MpsWithMig),
            MigMode::Off if replicas > most => {
                Err(SharingRefusal::TooManyClients { product: gpu.product.clone(), replicas, most })
            }
            MigMode::Off => Ok(()),
        }
    })
}

/// The daemons that should run now, given those that should have until now.
///
/// A GPU joins or leaves MPS only while no pod has it, since either changes what its holders may do. Until then
/// its devices are marked as outgoing, so that it drains.
pub fn mps_daemons(
    inventory: &Inventory,
    scheme: &Scheme,
    holds: &Holds,
    before: &MpsDaemons,
    offer: &mut Offer,
) -> MpsDaemons {
    let mut daemons = MpsDaemons::new();
    for gpu in inventory.gpus.iter().filter(|gpu| gpu.mode() == MigMode::Off && !gpu.is_display()) {
        let whole = gpu.uuid.device();
        let mut devices: Vec<_> =
            offer.resources.values_mut().flatten().filter(|device| device.gpu == gpu.index).collect();
        let earlier = before
            .iter()
            .find_map(|(name, daemon)| Some((name, daemon.thread_percentage, *daemon.gpus.get(&gpu.uuid)?)));
        let wanted = scheme.mps().filter(|_| devices.iter().any(|device| !device.outgoing));
        let is_moving = earlier.map(|(name, ..)| name) != wanted.as_ref().map(|(name, _)| name);
        let member = if is_moving && holds.claims().any(|(_, id)| id.physical() == whole) {
            devices.iter_mut().for_each(|device| device.outgoing = true);
            earlier.map(|(name, percentage, member)| (name.clone(), percentage, member))
        } else {
            wanted.map(|(name, replicas)| {
                (
                    name,
                    100 / replicas,
                    MpsGpu {
                        index: gpu.index,
                        memory_limit_mib: gpu.memory_mib.map(|mib| mib / u64::from(replicas)),
                    },
                )
            })
        };
        if let Some((name, thread_percentage, member)) = member {
            daemons
                .entry(name)
                .or_insert(MpsDaemon { thread_percentage, ..MpsDaemon::default() })
                .gpus
                .insert(gpu.uuid.clone(), member);
        }
    }
    daemons
}
