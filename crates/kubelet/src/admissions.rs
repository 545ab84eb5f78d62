//! Keeps our listings of the pods' devices apart from the kubelet's admission of a pod.
//!
//! A listing makes the kubelet count its allocated devices anew. If a pod has ended since an admission began, that
//! count comes out too low for the admission. The kubelet may then give out a device twice, or reject the new pod
//! where the Node's allocatable count is low too, as it is behind the fence.

use std::time::Duration;

use tokio::sync::{Mutex, MutexGuard, watch};
use tokio::time::{Instant, sleep_until, timeout};

/// How long an admission is taken to go on after a call to the plugin. The kubelet writes its checkpoint in that time.
const REST_OF_ADMISSION: Duration = Duration::from_millis(50);
/// A listing waits no longer than this, so that a stream of pods cannot keep it from happening.
const MAX_LISTING_DELAY: Duration = Duration::from_millis(250);
/// An admission waits no longer than this for a listing to end.
const MAX_ADMISSION_DELAY: Duration = Duration::from_millis(100);

pub(crate) struct Admissions {
    /// When the latest admission is taken to have ended.
    end: watch::Sender<Instant>,
    /// Held during a listing.
    listing: Mutex<()>,
}

impl Admissions {
    pub fn new() -> Self {
        Self { end: watch::Sender::new(Instant::now()), listing: Mutex::new(()) }
    }

    /// For the first call of an admission, which comes before the kubelet reserves any device. Waits for a listing
    /// that is under way.
    pub async fn begin(&self) {
        self.extend();
        // After the timeout the admission goes on beside the listing.
        timeout(MAX_ADMISSION_DELAY, self.listing.lock()).await.ok();
        self.extend();
    }

    /// For each later call of an admission.
    pub fn extend(&self) {
        self.end.send_replace(Instant::now() + REST_OF_ADMISSION);
    }

    /// Waits until no admission is under way. The next one waits until the guard is dropped.
    pub async fn pause(&self) -> MutexGuard<'_, ()> {
        let deadline = Instant::now() + MAX_LISTING_DELAY;
        loop {
            let guard = self.listing.lock().await;
            let start = deadline.min(*self.end.borrow());
            if start <= Instant::now() {
                return guard;
            }
            drop(guard);
            sleep_until(start).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;

    const STEP: Duration = Duration::from_millis(10);

    async fn time_of<T>(action: impl Future<Output = T>) -> Duration {
        let started = Instant::now();
        action.await;
        started.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn a_listing_waits_only_while_an_admission_is_under_way() {
        let admissions = Admissions::new();
        assert_eq!(time_of(admissions.pause()).await, Duration::ZERO);

        admissions.begin().await;
        let allocate = async {
            sleep(STEP).await;
            admissions.extend();
        };
        let (waited, ()) = tokio::join!(time_of(admissions.pause()), allocate);
        assert_eq!(waited, STEP + REST_OF_ADMISSION);
    }

    #[tokio::test(start_paused = true)]
    async fn a_stream_of_admissions_does_not_keep_a_listing_from_happening() {
        let admissions = Admissions::new();
        let stream = async {
            for _ in 0..100 {
                admissions.begin().await;
                sleep(STEP).await;
            }
        };
        let ((), waited) = tokio::join!(biased; stream, time_of(admissions.pause()));
        assert_eq!(waited, MAX_LISTING_DELAY);
    }

    #[tokio::test(start_paused = true)]
    async fn an_admission_waits_for_a_listing_to_end_but_not_for_one_that_hangs() {
        for (length, expected) in [(STEP, STEP), (Duration::from_secs(2), MAX_ADMISSION_DELAY)] {
            let admissions = Admissions::new();
            let guard = admissions.pause().await;
            let listing = async move {
                sleep(length).await;
                drop(guard);
            };
            let (waited, ()) = tokio::join!(time_of(admissions.begin()), listing);
            assert_eq!(waited, expected);
        }
    }
}
