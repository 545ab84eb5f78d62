//! What a plan means for a GPU beyond its instances: how it is offered, and whether it changes its driver.

use std::collections::BTreeSet;

use gpuwright_model::{Gpu, Intent, Outlet, ResourceName, Scheme, Seat, join};

use super::subject::Subject;

pub struct Part<'a> {
    pub seat: &'a Seat,
    /// `None` while NVIDIA's driver does not have it.
    pub gpu: Option<&'a Gpu>,
    pub outlet: Outlet,
    /// What to say about its terms, if those are not the plain ones.
    pub terms: Option<String>,
    /// The holders that keep it from changing hands.
    pub waits_for: Vec<String>,
}

pub fn parts<'a>(subject: &'a Subject, intent: &Intent, scheme: &Scheme) -> Vec<Part<'a>> {
    let part = |seat: &'a Seat| {
        let gpu = subject.inventory.gpus.iter().find(|gpu| gpu.pci_address == seat.address);
        let own =
            seat.identity.as_ref().and_then(|(uuid, _)| scheme.terms.get(uuid)).cloned().unwrap_or_default();
        let outlet =
            if intent.passthrough.contains(&seat.address) { Outlet::Passthrough } else { own.outlet };
        let guests = subject.on_vfio.iter().find(|(address, _)| *address == seat.address).map(|(_, all)| all);
        let terms = match (outlet, guests) {
            (Outlet::Passthrough, Some(_)) => Some("stays with the VMs".to_owned()),
            (Outlet::Passthrough, None) => Some("goes to VMs".to_owned()),
            (_, Some(_)) => {
                Some("comes back from VFIO if gpuwright put it there, and is planned then".to_owned())
            }
            (Outlet::Dra, _) => Some("offered through DRA".to_owned()),
            (Outlet::OnDemand | Outlet::OnDemandOrWhole, _) => Some("cut on demand, through DRA".to_owned()),
            (Outlet::Hidden, _) => Some("is not offered".to_owned()),
            (Outlet::Plugin, _) => {
                let name = own.resource.as_ref().map(|name| format!("offered as {name}"));
                Some(join(own.share.map(|share| format!("shared by {share}")).into_iter().chain(name)))
                    .filter(|it| !it.is_empty())
            }
        };
        let holders = || {
            gpu.iter()
                .flat_map(|gpu| gpu.device_ids())
                .flat_map(|id| subject.holds.holders(&id).collect::<Vec<_>>())
        };
        let is_renamed = gpu.zip(subject.offered.get(&seat.address)).is_some_and(|(gpu, (names, share))| {
            let usual = gpu.mig_devices().into_iter().map(|part| ResourceName::mig(&part.profile));
            let (name, wanted) = scheme.share(&gpu.uuid, &usual.min().unwrap_or(ResourceName::gpu()));
            intent.terms.is_some() && (!names.contains(&name) || wanted.map(|it| it.method) != *share)
        });
        let waits_for = match guests {
            Some(guests) if outlet != Outlet::Passthrough => guests.clone(),
            _ if outlet.is_dra() && subject.by_dra.get(&seat.address) == Some(&outlet.is_on_demand()) => {
                Vec::new()
            }
            _ if outlet != Outlet::Plugin || is_renamed => {
                holders().collect::<BTreeSet<_>>().iter().map(ToString::to_string).collect()
            }
            _ => Vec::new(),
        };
        Part { seat, gpu, outlet, terms, waits_for }
    };
    subject.seats.iter().map(part).collect()
}
