//! Cuts the slices that the operator asks for. `docs/reference/mig-on-demand.md` has the rules.
//!
//! A request only sets a GPU's role. So its change goes behind the fence, and around holders, as any other does.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, Instant};

use gpuwright_api::gpu_node::{DynamicStatus, GpuStatus};
use gpuwright_api::usage::Usage;
use gpuwright_api::{DYNAMIC_MIG_LABEL, SLICE_REQUESTS_ANNOTATION, shorten};
use gpuwright_model::{
    DeviceId, DynamicMig, Gpu, GpuIndex, GpuUuid, Intent, Offer, OfferedDevice, Plan, SliceRequest,
    SliceRequests, SliceSize, Verdict, Withheld,
};
use gpuwright_planner::dynamic::{self, Arrangement, Demand};

use super::health::Health;
use super::mig::MigPlan;
use super::{Context, Output};
use crate::LabelChanges;

/// The operator writes its requests again within half of this.
const REQUEST_LIFETIME: Duration = Duration::from_secs(60);
/// In seconds. A new agent knows the age of a request only by its timestamp, and two machines' clocks may differ.
const MAX_CLOCK_DIFFERENCE: u64 = 600;
/// How long after the last request a GPU's free slices are left alone.
const QUIET_TIME: Duration = Duration::from_secs(30);
/// A namespace, a slash and a name.
const MAX_POD_NAME_BYTES: usize = 317;

#[derive(Clone, Debug, Default)]
pub(crate) struct DynamicState {
    /// The annotation's value, and when it was first seen.
    seen: Option<(String, Instant)>,
    last_request: BTreeMap<GpuIndex, Instant>,
    /// The settings with which each GPU has once needed no change. From then on, its changes are routine.
    reached: BTreeMap<GpuUuid, DynamicMig>,
}

struct DynamicGpu {
    index: GpuIndex,
    sizes: BTreeSet<SliceSize>,
    arrangement: Arrangement,
    /// Whether it takes requests.
    is_open: bool,
    is_routine: bool,
}

/// The node's dynamic GPUs at one moment.
#[derive(Default)]
pub(crate) struct DynamicGpus {
    gpus: BTreeMap<GpuUuid, DynamicGpu>,
    has_requests: bool,
}

impl DynamicState {
    /// Gives each dynamic GPU its role in `intent`.
    pub fn review(
        &mut self,
        context: &Context,
        health: &Health,
        resetting: &BTreeSet<GpuUuid>,
        intent: &mut Intent,
        output: &mut Output,
    ) -> DynamicGpus {
        let Context { machine, now, .. } = context;
        let requests =
            if intent.dynamic.is_empty() { Vec::new() } else { self.live_requests(context, output) };
        self.last_request.retain(|_, at| *now - *at < QUIET_TIME);
        self.last_request
            .extend(requests.iter().flat_map(|request| &request.cuts).map(|cut| (cut.gpu, *now)));
        self.reached.retain(|gpu, settings| intent.dynamic.get(gpu) == Some(settings));

        let mut gpus = BTreeMap::new();
        for (gpu, settings) in dynamic::dynamic_gpus(&machine.inventory, intent) {
            let is_in_service = health.withheld(gpu).is_none()
                && health.faults(gpu).is_empty()
                && !resetting.contains(&gpu.uuid);
            let sizes = settings.sizes(gpu);
            let arrangement = if is_in_service {
                let demand =
                    Demand { requests: &requests, is_quiet: !self.last_request.contains_key(&gpu.index) };
                dynamic::arrange(gpu, settings, &machine.holds, &demand)
            } else {
                let without_ready = DynamicMig { profiles: Some(sizes.clone()), ..DynamicMig::default() };
                dynamic::arrange(
                    gpu,
                    &without_ready,
                    &machine.holds,
                    &Demand { requests: &[], is_quiet: false },
                )
            };
            let is_open = is_in_service && arrangement.is_conforming;
            let is_routine = is_open && self.reached.contains_key(&gpu.uuid);
            gpus.insert(
                gpu.uuid.clone(),
                DynamicGpu { index: gpu.index, sizes, arrangement, is_open, is_routine },
            );
        }
        for (uuid, gpu) in &gpus {
            intent.roles.insert(uuid.clone(), gpu.arrangement.role.clone());
            output.notes.extend(gpu.note());
        }
        DynamicGpus { gpus, has_requests: !requests.is_empty() }
    }

    fn live_requests(&mut self, context: &Context, output: &mut Output) -> Vec<SliceRequest> {
        let Some(text) = context.desired.node.as_ref().and_then(|node| node.slice_requests.as_ref()) else {
            return Vec::new();
        };
        self.seen.take_if(|(seen, _)| seen != text);
        let (_, first_seen) = self.seen.get_or_insert_with(|| (text.clone(), context.now));
        let has_expired = context.now - *first_seen >= REQUEST_LIFETIME;
        let problem = match serde_json::from_str::<SliceRequests>(text) {
            Ok(requests) if context.observed.host.unix_time.abs_diff(requests.at) <= MAX_CLOCK_DIFFERENCE => {
                return if has_expired { Vec::new() } else { requests.pods };
            }
            Ok(_) => "its time is far from this node's; check that the operator runs, and the clocks",
            Err(_) => "it is not as the operator writes it; remove it",
        };
        output
            .notes
            .push(format!("The annotation {SLICE_REQUESTS_ANNOTATION} is ignored, because {problem}"));
        Vec::new()
    }

    /// Notes which GPUs need no change, and closes those whose change has to wait.
    pub fn follow_plan(&mut self, dynamic: &mut DynamicGpus, intent: &Intent, mig: &MigPlan) {
        for (uuid, gpu) in &mut dynamic.gpus {
            let is_followed = *mig.intent.role(uuid) == gpu.arrangement.role;
            match (mig.plan.verdict(uuid), intent.dynamic.get(uuid)) {
                _ if !is_followed => gpu.is_open = false,
                _ if !gpu.is_open => _ = self.reached.remove(uuid),
                (Verdict::Unchanged, Some(settings)) => {
                    _ = self.reached.insert(uuid.clone(), settings.clone())
                }
                (Verdict::Ready(_), _) => {}
                _ => gpu.is_open = false,
            }
        }
    }
}

impl DynamicGpu {
    fn emptying_for(&self) -> Vec<String> {
        self.arrangement.emptying_for.iter().map(|pod| shorten(pod.clone(), MAX_POD_NAME_BYTES)).collect()
    }

    fn note(&self) -> Option<String> {
        let pods = self.emptying_for();
        let more = if pods.len() > 1 { format!(" and {} more", pods.len() - 1) } else { String::new() };
        Some(format!("GPU {} is emptying for pod {}{more}", self.index, pods.first()?))
    }
}

impl DynamicGpus {
    /// The GPUs whose changes are no news, since they follow demand.
    pub fn routine(&self) -> BTreeSet<GpuUuid> {
        self.gpus.iter().filter(|(_, gpu)| gpu.is_routine).map(|(uuid, _)| uuid.clone()).collect()
    }

    /// Closes the GPUs for which `is_closed` holds.
    pub fn close(&mut self, context: &Context, is_closed: impl Fn(&Gpu) -> bool) {
        for (uuid, gpu) in &mut self.gpus {
            gpu.is_open &= !context.machine.inventory.gpu(uuid).is_none_or(&is_closed);
        }
    }

    pub fn withheld(&self) -> BTreeSet<DeviceId> {
        self.gpus.values().flat_map(|gpu| gpu.arrangement.withheld.iter().cloned()).collect()
    }

    pub fn has_open_gpu(&self) -> bool {
        self.gpus.values().any(|gpu| gpu.is_open)
    }

    /// Whether a request or a change is under way, whose end nobody announces.
    pub fn has_work(&self, plan: &Plan) -> bool {
        self.has_requests || self.gpus.keys().any(|gpu| plan.verdict(gpu).change().is_some())
    }

    pub fn withheld_for_demand(&self, offer: &Offer) -> BTreeSet<DeviceId> {
        let is_for_demand = |device: &&OfferedDevice| {
            matches!(device.withheld, Some(Withheld::Repartition | Withheld::Emptying))
                && self.gpus.values().any(|gpu| gpu.index == device.gpu && gpu.is_routine)
        };
        offer.devices().filter(is_for_demand).map(|device| device.id.clone()).collect()
    }

    pub fn add_to(&self, uuid: &GpuUuid, status: &mut GpuStatus) {
        let Some(gpu) = self.gpus.get(uuid) else { return };
        "dynamic".clone_into(&mut status.role);
        let emptying_for = gpu.emptying_for();
        status.dynamic = Some(DynamicStatus { sizes: gpu.sizes.clone(), is_open: gpu.is_open, emptying_for });
    }

    /// Adds what could be cut. The slices that exist are counted as any other device.
    pub fn add_usage(&self, context: &Context, intent: &Intent, offer: &Offer, usage: &mut Usage) {
        for (resource, limit) in dynamic::limits(&context.machine.inventory, intent) {
            let devices = offer.resources.get(&resource).into_iter().flatten();
            let existing =
                devices.filter(|device| self.gpus.values().any(|gpu| gpu.index == device.gpu)).count();
            let uncut = limit.saturating_sub(existing.try_into().unwrap_or(u32::MAX));
            usage.entry(resource).or_default().uncut = Some(uncut);
        }
        for (size, count) in
            self.gpus.values().filter(|gpu| gpu.is_open).flat_map(|gpu| &gpu.arrangement.room)
        {
            usage.entry(size.resource()).or_default().on_demand += count;
        }
    }
}

/// One label for the operator, and one with the limit of each resource.
pub(crate) fn labels(context: &Context, intent: &Intent) -> LabelChanges {
    let present = context.desired.node.iter().flat_map(|node| node.labels.keys());
    let mut labels: LabelChanges =
        present.filter(|key| key.starts_with(DYNAMIC_MIG_LABEL)).map(|key| (key.clone(), None)).collect();
    for (resource, limit) in dynamic::limits(&context.machine.inventory, intent) {
        let name = resource.as_str().trim_start_matches("nvidia.com/").trim_start_matches("mig-");
        labels.insert(format!("{DYNAMIC_MIG_LABEL}.{name}"), Some(limit.to_string()));
        labels.insert(DYNAMIC_MIG_LABEL.to_owned(), Some(true.to_string()));
    }
    labels
}
