//! When the free devices of one resource may be withdrawn. Pure.
//!
//! A pod that is bound for a device which then turns Unhealthy fails for good. So the Node's allocatable count is
//! lowered first, and has to stay low until every scheduler has seen that and has finished the bindings that it had
//! begun. That lowered count is the fence. The kubelet's status update undoes it, and the wait then starts again.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

/// For a scheduler that is keeping up to see the count, and to finish its bindings.
pub(super) const SCHEDULER_LAG: Duration = Duration::from_millis(100);

/// How much reason there is to expect a pod for a resource, from the least.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Demand {
    #[default]
    Quiet,
    /// A pod on this node has been given the resource in the last minutes. A scheduler may be stalling.
    Recent,
    /// A pod that is not bound asks for it. A scheduler may have chosen this node, and be slow to bind.
    Unbound,
}

impl Demand {
    fn wait(self) -> Duration {
        match self {
            Self::Quiet => SCHEDULER_LAG,
            Self::Recent => Duration::from_secs(1),
            Self::Unbound => Duration::from_secs(3),
        }
    }

    /// How long the Node's count is watched after a withdrawal, in case the kubelet is still writing an earlier one.
    pub fn watch_time(self) -> Option<Duration> {
        match self {
            Self::Quiet => None,
            Self::Recent => Some(SCHEDULER_LAG),
            Self::Unbound => Some(Duration::from_secs(1)),
        }
    }
}

/// The values that one resource's allocatable count on the Node has had.
pub(super) struct CountHistory {
    current: usize,
    /// Earlier counts with the times at which they ended. Each is lower, and ended later, than the one before it.
    earlier: Vec<(usize, Instant)>,
    /// The count that we last set out to write.
    written: Option<usize>,
    /// The last times at which the kubelet raised the count above ours.
    raises: VecDeque<Instant>,
}

impl CountHistory {
    /// What the count was before now is unknown, so it may have been anything.
    pub fn new(count: usize, now: Instant) -> Self {
        Self { current: count, earlier: vec![(usize::MAX, now)], written: None, raises: VecDeque::new() }
    }

    /// By the time that we see our own write, we may want a lower count. It must not be taken for the kubelet's.
    pub fn note_write(&mut self, count: usize) {
        self.written = Some(count);
    }

    /// `desired` is the count that we would write.
    pub fn observe(&mut self, count: usize, desired: usize, now: Instant) {
        const RAISES_KEPT: usize = 3;
        if count == self.current {
            return;
        }
        if count > self.current.max(desired) && Some(count) != self.written {
            self.raises.push_back(now);
            if self.raises.len() > RAISES_KEPT {
                self.raises.pop_front();
            }
        }
        self.earlier.retain(|(earlier, _)| *earlier > self.current);
        self.earlier.push((self.current, now));
        self.current = count;
    }

    /// When the Healthy devices may be reduced to `remaining`. `None` while the Node counts more than that.
    pub fn withdrawal_time(&self, remaining: usize, demand: Demand) -> Option<Instant> {
        if self.current > remaining {
            return None;
        }
        let (_, lowered_at) = self.earlier.iter().rfind(|(count, _)| *count > remaining)?;
        Some(*lowered_at + self.shortened(demand.wait(), *lowered_at))
    }

    /// A kubelet that updates its status more often than `wait` would keep the change from ever happening.
    fn shortened(&self, wait: Duration, lowered_at: Instant) -> Duration {
        const MARGIN: Duration = Duration::from_millis(500);
        let [first, second, third] = Vec::from(self.raises.clone())[..] else { return wait };
        let period = (second - first).max(third - second).max(lowered_at.saturating_duration_since(third));
        if period < wait + MARGIN { (period / 2).clamp(SCHEDULER_LAG, wait) } else { wait }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The time of the withdrawal from seven devices to four, after the Node has had these counts at these times.
    fn withdrawal_ms(counts: &[(u64, usize)], demand: Demand) -> Option<u128> {
        let start = Instant::now();
        let mut history = CountHistory::new(7, start);
        for (ms, count) in counts {
            history.observe(*count, 4, start + Duration::from_millis(*ms));
        }
        history.withdrawal_time(4, demand).map(|time| (time - start).as_millis())
    }

    #[test]
    fn the_wait_runs_from_when_the_count_was_last_too_high() {
        let every_ten_seconds =
            [(0, 4), (900, 7), (910, 4), (10_900, 7), (10_910, 4), (20_900, 7), (20_910, 4)];
        let every_second = [(0, 4), (900, 7), (910, 4), (1900, 7), (1910, 4), (2900, 7), (2910, 4)];
        let table: [(&[_], _, _); 9] = [
            (&[], Demand::Quiet, None),
            (&[(50, 4)], Demand::Quiet, Some(150)),
            (&[(50, 4)], Demand::Recent, Some(1050)),
            (&[(50, 4)], Demand::Unbound, Some(3050)),
            (&[(50, 4), (60, 2), (70, 4)], Demand::Unbound, Some(3050)),
            (&[(50, 5), (500, 4)], Demand::Quiet, Some(600)),
            (&[(50, 4), (900, 7)], Demand::Quiet, None),
            (&every_ten_seconds, Demand::Unbound, Some(23_910)),
            (&every_second, Demand::Unbound, Some(3410)),
        ];
        for (counts, demand, expected) in table {
            assert_eq!(withdrawal_ms(counts, demand), expected, "{counts:?} with {demand:?}");
        }
    }

    #[test]
    fn our_own_writes_do_not_shorten_the_wait() {
        let start = Instant::now();
        let at = |ms| start + Duration::from_millis(ms);
        let mut history = CountHistory::new(7, start);
        for (ms, count) in [(0, 4), (900, 6), (910, 4), (1900, 7), (1910, 4), (2900, 5), (2910, 4)] {
            history.note_write(count);
            history.observe(count, 4, at(ms));
        }
        assert_eq!(history.withdrawal_time(4, Demand::Unbound), Some(at(5910)));
    }
}
