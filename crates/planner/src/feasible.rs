//! Whether all of an intent can work on a machine, whoever lets go.

use gpuwright_model::{Bus, EarlierDrivers, Holds, Intent, Inventory, Scheme, Verdict};

use crate::{check_sharing, partly_shared, plan, rebindings};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Obstacles {
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
}

pub fn obstacles(inventory: &Inventory, bus: &Bus, intent: &Intent, scheme: &Scheme) -> Obstacles {
    let plan = plan(inventory, intent, &Holds::default());
    let refused = plan.gpus.iter().filter_map(|gpu| match &gpu.verdict {
        Verdict::Refused(refusal) => Some(format!("GPU {}: {refusal}", gpu.index)),
        _ => None,
    });
    let cards = bus.cards().into_iter().filter(|card| intent.passthrough.contains(&card.main.address));
    let stuck = cards.filter_map(|card| {
        let refusal = rebindings(bus, &card, true, &EarlierDrivers::new()).err()?;
        Some(format!("{card} cannot go to a VM: {refusal}"))
    });
    let sharing = check_sharing(inventory, &plan, scheme).err().map(|refusal| refusal.to_string());
    let lottery = |name| {
        format!(
            "A pod that asks for {name} may get a shared device or one of its own; give the shared ones a resource"
        )
    };
    Obstacles {
        errors: refused.chain(stuck).chain(sharing).collect(),
        warnings: partly_shared(inventory, &plan, scheme).into_iter().map(lottery).collect(),
    }
}
