//! The decision of a node that has GPUs and is ours. Each step has a file of its own.

mod conclude;
mod describe;
mod offer;
mod plan;
mod start_changes;

use self::conclude::conclude;
use self::describe::describe;
use self::offer::offer;
use self::plan::{Planned, plan};
use self::start_changes::start_changes;
use crate::desired::ChangeLimit;
use crate::desired::layout::Following;
use crate::gpu::health::Health;
use crate::gpu::{Context, Output, repair};
use crate::{Decision, NodeState, StateOrigin};

pub(super) fn decide(context: &Context, next: &mut NodeState, output: &mut Output) -> Decision {
    let resets = repair::requests(context, output);
    let to_reset = resets.keys().cloned().collect();
    let health = Health::review(context, &mut next.last_good.health, &mut next.health, &to_reset, output);
    let repairs = next.repairs.review(context, &health, &resets, &mut next.last_good, output);
    let mut planned = plan(context, &health, repairs, next, output);
    let offered = offer(context, &health, &mut planned, next, output);
    if !output.prerequisites.is_empty() {
        return Decision::default();
    }
    start_changes(context, &health, &planned, &offered, next, output);
    let status = describe(context, &health, &planned, &offered, next, output);
    remember(context, &planned, next);
    conclude(context, planned, offered, status, next, output)
}

fn remember(context: &Context, planned: &Planned, next: &mut NodeState) {
    let identities = &context.machine.identities;
    if !identities.is_empty() {
        let known = identities.iter().filter_map(|gpu| Some((gpu.address.clone(), gpu.identity.clone()?)));
        next.last_good.identities = known.collect();
    }
    if context.desired.node.is_some() && planned.layout.following != Following::Nothing {
        next.last_good.layout.clone_from(&planned.layout.layout);
        next.last_good.has_served = true;
        if planned.mig_config.limit == ChangeLimit::Unlimited {
            next.origin = StateOrigin::Current;
        }
    }
}
