//! When the API server was last away.
//!
//! The scheduler's watches come back later than ours. Until then it binds pods by an old view of the Node, and sees no fence.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

/// An empty file in the state folder, so that it fits on a full disk. Its modification time is that of the last failure.
pub(crate) const OUTAGE_FILE: &str = "api-outage";

/// The longest pause of the scheduler's watches. A short outage can cause it too, if it follows another.
const SCHEDULER_BACKOFF: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(super) struct Outage {
    /// When the scheduler is sure to have caught up.
    caught_up_at: Option<Instant>,
    file: Option<PathBuf>,
}

impl Outage {
    /// Takes over the outage that an earlier agent saw, and leaves later ones for the next.
    pub fn remember_in(&mut self, state_folder: &Path) {
        let file = state_folder.join(OUTAGE_FILE);
        if let Ok(failed_at) = fs::metadata(&file).and_then(|metadata| metadata.modified()) {
            // A clock that was set back gives no age.
            let age = failed_at.elapsed().unwrap_or_default();
            let caught_up_at = Instant::now() + SCHEDULER_BACKOFF.saturating_sub(age);
            self.caught_up_at = self.caught_up_at.max(Some(caught_up_at));
        }
        self.file = Some(file);
    }

    pub fn note_failure(&mut self) {
        self.caught_up_at = Some(Instant::now() + SCHEDULER_BACKOFF);
        let Some(path) = &self.file else { return };
        if let Err(error) = File::create(path).and_then(|file| file.set_modified(SystemTime::now())) {
            tracing::debug!("cannot record the outage in {}: {error}", path.display());
        }
    }

    pub fn may_blind_scheduler(&self) -> bool {
        self.caught_up_at.is_some_and(|time| Instant::now() < time)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    fn restarted_in(folder: &Path) -> Outage {
        let mut outage = Outage::default();
        outage.remember_in(folder);
        outage
    }

    #[tokio::test(start_paused = true)]
    async fn the_scheduler_is_doubted_for_a_minute_after_an_outage_of_any_length() {
        let mut outage = Outage::default();
        for length in [0, 2, 100] {
            assert!(!outage.may_blind_scheduler());
            outage.note_failure();
            for _ in 0..length {
                sleep(Duration::from_secs(1)).await;
                outage.note_failure();
            }
            sleep(Duration::from_secs(59)).await;
            assert!(outage.may_blind_scheduler(), "after {length} s");
            sleep(Duration::from_secs(1)).await;
        }
        assert!(!outage.may_blind_scheduler());
    }

    #[tokio::test(start_paused = true)]
    async fn an_agent_that_starts_after_an_outage_waits_for_the_rest_of_the_minute() {
        let folder = tempfile::tempdir().unwrap();
        let mut first = restarted_in(folder.path());
        assert!(!first.may_blind_scheduler());
        first.note_failure();
        assert!(restarted_in(folder.path()).may_blind_scheduler());

        let now = SystemTime::now();
        let seconds = Duration::from_secs;
        for (failed_at, wait) in [(now - seconds(20), 40), (now + seconds(3600), 60)] {
            File::open(folder.path().join(OUTAGE_FILE)).unwrap().set_modified(failed_at).unwrap();
            let next = restarted_in(folder.path());
            sleep(seconds(wait / 2)).await;
            assert!(next.may_blind_scheduler());
            sleep(seconds(wait / 2)).await;
            assert!(!next.may_blind_scheduler());
        }
    }
}
