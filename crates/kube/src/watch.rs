//! Watches that never end, and that spare an API server which is down or overloaded.

use std::fmt::Debug;
use std::time::Duration;

use futures::StreamExt;
use gpuwright_model::Backoff;
use kube::core::Status;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use crate::client::with_causes;
use crate::retry::random_seed;

/// For about the first minute of an outage. It is short, because a label that is set during a pause waits for its end.
const SHORT_OUTAGE: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(2));
const SHORT_OUTAGE_FAILURES: u32 = 45;
const LONG_OUTAGE: Backoff = Backoff::new(Duration::from_secs(4), Duration::from_secs(30));

/// For a kind that the cluster does not serve, or that our role may list but not watch.
const POLL: Backoff = Backoff::new(Duration::from_secs(15), Duration::from_secs(15));
/// A CRD that was installed together with us is served within this many attempts.
const UNSERVED_FAILURES: u32 = 5;

/// A wrong `Retry-After` from a proxy must not stop a watch for hours.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(300);
/// A watch that lasted this long had recovered, even if it brought no event.
const HEALTHY_AFTER: Duration = Duration::from_secs(60);

/// Calls `handle` with each event and each error, and never ends.
pub async fn follow<K>(
    api: Api<K>,
    config: watcher::Config,
    mut handle: impl FnMut(Result<Event<K>, &watcher::Error>),
) where
    K: Resource + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let start = |config: watcher::Config| watcher::watcher(api.clone(), config).boxed();
    let mut events = start(config.clone());
    let mut backoff = WatchBackoff::new(random_seed());
    let mut is_polling = false;
    let mut logged_error = None;
    loop {
        let started = Instant::now();
        let Some(event) = events.next().await else { return };
        match event {
            // `Init` comes before the request is made, so it is no sign of health.
            Ok(Event::Init) => handle(Ok(Event::Init)),
            Ok(event) => {
                backoff.reset();
                logged_error = None;
                handle(Ok(event));
            }
            Err(error) if is_watch_forbidden(&error) => {
                if !is_polling {
                    let url = api.resource_url();
                    tracing::info!(
                        "our role does not allow watching {url}, so they are listed at least every {:?}",
                        POLL.max
                    );
                }
                is_polling = true;
                sleep(POLL.pause(1, random_seed())).await;
                events = start(config.clone().any_semantic());
            }
            Err(error) => {
                let message = describe(&error);
                if logged_error.as_ref() != Some(&message) {
                    tracing::warn!("cannot watch {}: {message}", api.resource_url());
                }
                logged_error = Some(message);
                handle(Err(&error));
                sleep(backoff.fail(&error, started.elapsed())).await;
            }
        }
    }
}

/// The config for a watch of the objects that a field selector picks.
pub fn with_field(field: &str, value: &str) -> watcher::Config {
    watcher::Config::default().fields(&format!("{field}={value}"))
}

/// The role of NVIDIA's MIG manager may list pods but not watch them.
fn is_watch_forbidden(error: &watcher::Error) -> bool {
    let is_list = matches!(error, watcher::Error::InitialListFailed(_));
    !is_list && api_status(error).is_some_and(|status| status.code == 403)
}

/// kube's own text for an answer of the API server has every field of that answer.
fn describe(error: &watcher::Error) -> String {
    match api_status(error) {
        Some(status) if status.code == 404 => {
            "the cluster does not serve this kind, as when its CRD is not installed".to_owned()
        }
        Some(status) => format!("{} (status {})", status.message.trim_end(), status.code),
        None => with_causes(error),
    }
}

/// The API server's answer, if it gave one.
fn api_status(error: &watcher::Error) -> Option<&Status> {
    match error {
        watcher::Error::InitialListFailed(kube::Error::Api(status))
        | watcher::Error::WatchStartFailed(kube::Error::Api(status))
        | watcher::Error::WatchFailed(kube::Error::Api(status))
        | watcher::Error::WatchError(status) => Some(status),
        _ => None,
    }
}

/// The pauses of one watch.
struct WatchBackoff {
    seed: u64,
    failures: u32,
}

impl WatchBackoff {
    fn new(seed: u64) -> Self {
        Self { seed, failures: 0 }
    }

    fn reset(&mut self) {
        self.failures = 0;
    }

    /// Counts the failure of an attempt that `lasted` so long, and returns the pause before the next attempt.
    fn fail(&mut self, error: &watcher::Error, lasted: Duration) -> Duration {
        if lasted >= HEALTHY_AFTER {
            self.reset();
        }
        self.failures = self.failures.saturating_add(1);
        let status = api_status(error);
        let is_unserved = status.is_some_and(|status| status.code == 404);
        let own_pause = if is_unserved && self.failures > UNSERVED_FAILURES {
            POLL.pause(self.failures, self.seed)
        } else if self.failures > SHORT_OUTAGE_FAILURES {
            LONG_OUTAGE.pause(self.failures - SHORT_OUTAGE_FAILURES, self.seed)
        } else {
            SHORT_OUTAGE.pause(self.failures, self.seed)
        };
        let details = status.and_then(|status| status.details.as_ref());
        let requested = Duration::from_secs(details.map_or(0, |details| details.retry_after_seconds.into()));
        // The sum keeps the jitter, where the server has asked all its clients for one and the same pause.
        requested.min(MAX_RETRY_AFTER) + own_pause
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn failure(code: u16) -> watcher::Error {
        watcher::Error::InitialListFailed(kube::Error::Api(Status::failure("", "").with_code(code).boxed()))
    }

    /// The pause that is running when an outage of this length ends.
    fn last_pause(backoff: &mut WatchBackoff, code: u16, outage: Duration) -> Duration {
        let mut elapsed = Duration::ZERO;
        loop {
            let pause = backoff.fail(&failure(code), Duration::ZERO);
            elapsed += pause;
            if elapsed >= outage {
                return pause;
            }
        }
    }

    #[test]
    fn a_short_outage_ends_within_two_seconds_and_a_long_one_costs_few_requests() {
        for (code, outage, shortest, longest) in
            [(503, 1, 0, 2), (503, 40, 1, 2), (503, 300, 15, 30), (404, 10, 7, 15)]
        {
            for seed in 0..100 {
                let pause = last_pause(&mut WatchBackoff::new(seed), code, Duration::from_secs(outage));
                let expected = Duration::from_secs(shortest)..=Duration::from_secs(longest);
                assert!(expected.contains(&pause), "{code} for {outage} s, seed {seed}: {pause:?}");
            }
        }
    }

    #[test]
    fn an_answer_of_the_api_server_is_logged_as_a_sentence() {
        assert!(describe(&failure(404)).contains("CRD is not installed"));
        let refusal = Status::failure("nodes is forbidden", "Forbidden").with_code(403);
        let error = watcher::Error::WatchError(refusal.boxed());
        assert_eq!(describe(&error), "nodes is forbidden (status 403)");
    }

    #[test]
    fn a_watch_that_recovered_without_an_event_starts_the_next_outage_with_short_pauses() {
        let mut backoff = WatchBackoff::new(0);
        last_pause(&mut backoff, 503, Duration::from_secs(600));
        assert!(backoff.fail(&failure(503), Duration::from_secs(120)) <= Duration::from_millis(100));
    }
}
