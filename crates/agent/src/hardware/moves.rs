//! The moves under way, and those that failed.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gpuwright_api::Reason;
use gpuwright_model::{Binding, DeviceId, EarlierDrivers, GpuIndex, Offer, PciAddress, ReadFailure};
use tokio::time::Instant;

use super::{Done, Hardware, backoff};
use crate::passthrough::Move;
use crate::rebind::{Mishaps, Movers};
use crate::report::Finding;

#[derive(Default)]
pub(super) struct Moves {
    under_way: Vec<Move>,
    /// Once they have ended, the first look that shows what they left.
    shown_by: Option<u64>,
    failed: BTreeMap<PciAddress, Failed>,
}

struct Failed {
    to_vfio: bool,
    finding: Finding,
    attempts: u32,
    retry_at: Instant,
}

impl Moves {
    pub fn is_running(&self) -> bool {
        !self.under_way.is_empty() && self.shown_by.is_none()
    }

    pub fn end(&mut self, mut mishaps: Mishaps, shown_by: u64) {
        self.shown_by = Some(shown_by);
        for one in &self.under_way {
            let address = &one.card.main.address;
            let attempts =
                self.failed.remove(address).map_or(1, |earlier| earlier.attempts.saturating_add(1));
            if let Some(finding) = mishaps.remove(address) {
                let pause = if finding.reason == Reason::WaitingForHolder {
                    Duration::from_secs(1)
                } else {
                    backoff(attempts)
                };
                self.failed.insert(
                    address.clone(),
                    Failed { to_vfio: one.is_to_vfio(), finding, attempts, retry_at: Instant::now() + pause },
                );
            }
        }
    }

    pub fn note_look(&mut self, number: u64) {
        if self.shown_by.take_if(|look| *look <= number).is_some() {
            self.under_way.clear();
        }
    }
}

impl Hardware {
    /// From the start of a move until its result has been read.
    pub fn is_moving(&self) -> bool {
        !self.moves.under_way.is_empty()
    }

    /// The earlier drivers of the functions that are on VFIO as far as the last reading of the bus shows.
    ///
    /// A function leaves `saved` as soon as it is back with its driver, but the bus is read again only after all
    /// moves have ended. Until then, `saved` alone would make it look as if someone else had bound it to VFIO.
    pub fn earlier_drivers(&self, saved: &EarlierDrivers) -> EarlierDrivers {
        let mut drivers = saved.clone();
        for (address, binding) in self.moves.under_way.iter().flat_map(|one| &one.steps) {
            if let Binding::Host(driver) = binding {
                drivers.insert(address.clone(), driver.clone());
            }
        }
        drivers
    }

    /// A card that is on its way to another driver is not offered, under any name, even if it is wanted back already.
    pub fn withhold_moving(&self, offer: &mut Offer) {
        let is_moving = |id: DeviceId| self.moves.under_way.iter().any(|one| one.devices.contains(&id));
        offer
            .resources
            .values_mut()
            .flatten()
            .for_each(|device| device.outgoing |= is_moving(device.id.physical()));
    }

    /// Keeps the moves that may start now, and says how all of them stand.
    pub fn temper_moves(&mut self, moves: &mut Vec<Move>) -> Vec<Finding> {
        let Moves { under_way, failed, .. } = &mut self.moves;
        failed.retain(|address, failed| {
            moves.iter().any(|one| one.card.main.address == *address && one.is_to_vfio() == failed.to_vfio)
        });
        let finding = |one: &Move| match failed.get(&one.card.main.address) {
            Some(failed) => failed.finding.clone(),
            None => Finding::new(Reason::Changing, format!("{} is changing its driver", one.card)),
        };
        let findings = if moves.is_empty() { &*under_way } else { &*moves }.iter().map(finding).collect();
        moves.retain(|one| {
            failed.get(&one.card.main.address).is_none_or(|failed| failed.retry_at <= Instant::now())
        });
        findings
    }

    /// Moves need the driver to themselves.
    pub fn can_move(&self) -> bool {
        !self.is_moving() && self.is_steady() && self.looks_begun == self.looks_ended
    }

    /// The cards that must not be moved now. Letting go of a hung GPU would hang too, and hold up the other moves.
    pub fn unmovable(&self) -> BTreeSet<GpuIndex> {
        let hung = self.out_of_service().into_iter().filter(|gpu| gpu.failure == ReadFailure::Hung);
        hung.map(|gpu| gpu.index).chain(self.busy()).collect()
    }

    pub fn start_moves(&mut self, movers: Movers, moves: Vec<Move>) {
        self.moves.under_way = moves.clone();
        self.tasks.spawn(async move { Done::Moved(movers.run(moves).await) });
    }
}
