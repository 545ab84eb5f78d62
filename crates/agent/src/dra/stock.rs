//! What goes into the slices. Pure.

use std::collections::{BTreeMap, BTreeSet};

use gpuwright_model::{Gpu, GpuUuid, Inventory, Part, ResourceName};
use gpuwright_planner::dra::{Shelf, Ware, assortment, dra_resources, foreign_slots};

use super::{Book, Tenure};
use crate::health::Health;

/// Those of the GPUs that DRA has, and is to keep on the same terms.
pub(crate) fn shelves(
    book: &Book,
    wished: &BTreeMap<GpuUuid, Tenure>,
    inventory: &Inventory,
    health: &Health,
) -> Vec<Shelf> {
    let shelf = |gpu: &Gpu| {
        let outlet = book.gpus.get(&gpu.uuid).filter(|tenure| wished.get(&gpu.uuid) == Some(tenure))?.outlet;
        let ware = |part: Option<Part>| Ware { taint: health.taint(gpu, part.as_ref()), part };
        let beside = outlet.is_on_demand().then(|| foreign_slots(gpu, &book.made_on(&gpu.uuid)));
        let wares = assortment(gpu, outlet).into_iter().map(ware).collect();
        Some(Shelf { gpu: Gpu { processes: Vec::new(), ..gpu.clone() }, wares, beside })
    };
    inventory.gpus.iter().filter_map(shelf).collect()
}

pub(crate) fn offered_names(book: &Book, inventory: &Inventory) -> BTreeSet<ResourceName> {
    let all = book
        .gpus
        .iter()
        .filter_map(|(gpu, it)| Some(dra_resources(inventory.gpu(gpu)?, it.outlet, &it.role)));
    all.flatten().collect()
}
