//! The device plugin: one lasting registration for each resource in the ledger, and the kubelet's acknowledgement.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use gpuwright_kubelet::{Allocator, Endpoint, Kubelet, KubeletError, ListedDevice};
use gpuwright_model::{ContainerEdits, DeviceId, ResourceName};
use tokio::sync::{Notify, watch};
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout};

use crate::ledger::Ledger;
use crate::lock;

/// The kubelet can accept a registration and then never open a stream.
const STREAM_DEADLINE: Duration = Duration::from_secs(1);
/// Short, since a restarted kubelet kills pods whose devices are not back within a second.
const REGISTER_PAUSE: Duration = Duration::from_millis(25);
/// The kubelet shows a new list after 2 to 13 ms.
const ACKNOWLEDGE_DEADLINE: Duration = Duration::from_millis(500);

#[derive(Default)]
struct Shared {
    ledger: Mutex<Ledger>,
    /// The resources that have a stream open, and for the others the last failure.
    links: Mutex<BTreeMap<ResourceName, Result<(), KubeletError>>>,
    stirred: Notify,
}

impl Allocator for Shared {
    fn prefer(
        &self,
        resource: &ResourceName,
        available: &[DeviceId],
        required: &[DeviceId],
        size: usize,
    ) -> Vec<DeviceId> {
        lock(&self.ledger).prefer(resource, available, required, size)
    }

    fn allocate(&self, resource: &ResourceName, devices: &[DeviceId]) -> Result<ContainerEdits, String> {
        self.stirred.notify_one();
        lock(&self.ledger).allocate(resource, devices).inspect_err(|refusal| tracing::warn!("{refusal}"))
    }
}

impl Shared {
    fn set_link(&self, resource: &ResourceName, link: Result<(), KubeletError>) {
        if lock(&self.links).insert(resource.clone(), link.clone()).as_ref() == Some(&link) {
            return;
        }
        match link {
            Ok(()) => {
                tracing::info!("{resource} is registered with the kubelet");
                lock(&self.ledger).stirred = Some(Instant::now());
            }
            Err(error) => tracing::warn!("{resource} is not registered: {error}"),
        }
        self.stirred.notify_one();
    }
}

/// How the kubelet's view compares with the ledger.
#[derive(Default)]
pub(crate) struct Acknowledgement {
    /// The resources with an open stream.
    pub streaming: BTreeSet<ResourceName>,
    /// Those of them whose Healthy devices the kubelet has exactly.
    pub current: BTreeSet<ResourceName>,
    /// The hardware that the kubelet would still hand out, under any name. `None` if it does not answer.
    pub on_offer: Option<BTreeSet<DeviceId>>,
    /// Why some resource is not current.
    pub problem: Option<String>,
    /// The resources of which the kubelet has no Healthy device, although an open stream lists some.
    pub forsaken: Vec<ResourceName>,
}

struct Registration {
    task: AbortHandle,
    /// Makes it start over, if its stream is open.
    renew: Arc<Notify>,
}

pub(crate) struct Plugin {
    pub kubelet: Arc<dyn Kubelet>,
    shared: Arc<Shared>,
    registered: BTreeMap<ResourceName, Registration>,
    registrations: JoinSet<()>,
}

impl Plugin {
    pub fn new(kubelet: Arc<dyn Kubelet>) -> Self {
        Self { kubelet, shared: Arc::default(), registered: BTreeMap::new(), registrations: JoinSet::new() }
    }

    pub fn ledger(&self) -> MutexGuard<'_, Ledger> {
        lock(&self.shared.ledger)
    }

    /// Completes after an `Allocate`, or when a stream opens or closes.
    pub async fn stirred(&self) {
        self.shared.stirred.notified().await;
    }

    pub fn has_unregistered(&self) -> bool {
        self.ledger().resources.len() > self.registered.len()
    }

    pub fn register_new(&mut self) {
        let mut ledger = lock(&self.shared.ledger);
        let before = self.registered.len();
        for (name, resource) in &ledger.resources {
            if !self.registered.contains_key(name) {
                let renew = Arc::new(Notify::new());
                let task = stay_registered(
                    self.kubelet.clone(),
                    self.shared.clone(),
                    name.clone(),
                    resource.subscribe(),
                    renew.clone(),
                );
                self.registered
                    .insert(name.clone(), Registration { task: self.registrations.spawn(task), renew });
            }
        }
        if self.registered.len() > before {
            ledger.stirred = Some(Instant::now());
        }
    }

    /// Ends the registration of a resource, if it has no devices.
    pub fn give_up(&mut self, name: &ResourceName) {
        let mut ledger = lock(&self.shared.ledger);
        if ledger.resources.get(name).is_some_and(|resource| resource.capacity() == 0) {
            ledger.resources.remove(name);
            self.registered.remove(name).inspect(|registration| registration.task.abort());
            lock(&self.shared.links).remove(name);
        }
        while self.registrations.try_join_next().is_some() {}
    }

    pub async fn close(&mut self) {
        self.registrations.shutdown().await;
        lock(&self.shared.links).clear();
    }

    /// Waits, briefly and only if a list has just changed, until the kubelet has every list.
    pub async fn acknowledgement(&self) -> Acknowledgement {
        let mut pause = Duration::from_millis(2);
        loop {
            let (asked, seen) = (Instant::now(), self.compare().await);
            let is_fresh = self.ledger().stirred.is_some_and(|at| asked < at + ACKNOWLEDGE_DEADLINE);
            if seen.problem.is_none() || !is_fresh {
                // When a plugin that registered after us leaves, the kubelet drops the resource and keeps our stream
                // open. One that still offers devices is left alone, or the two would take turns for ever.
                let forsaken = seen.forsaken.iter().filter_map(|name| self.registered.get(name));
                forsaken.for_each(|registration| registration.renew.notify_waiters());
                return seen;
            }
            sleep(pause).await;
            pause = (pause * 2).min(Duration::from_millis(40));
        }
    }

    async fn compare(&self) -> Acknowledgement {
        let answer = self.kubelet.allocatable().await;
        let mut seen = Acknowledgement {
            on_offer: answer.as_ref().ok().map(|all| {
                all.iter()
                    .filter(|(name, _)| name.is_nvidias())
                    .flat_map(|(_, ids)| ids)
                    .map(DeviceId::physical)
                    .collect()
            }),
            problem: answer.as_ref().err().map(KubeletError::to_string),
            ..Acknowledgement::default()
        };
        let (links, none) = (lock(&self.shared.links).clone(), BTreeSet::new());
        for (name, resource) in &self.ledger().resources {
            let taken = answer.as_ref().ok().map(|all| all.get(name).unwrap_or(&none));
            let problem = match links.get(name) {
                Some(Err(error)) => error.to_string(),
                None => format!("the kubelet has not yet opened the stream of {name}"),
                Some(Ok(())) => {
                    seen.streaming.insert(name.clone());
                    if taken == Some(&resource.healthy()) {
                        seen.current.insert(name.clone());
                        continue;
                    } else if taken == Some(&none) && !self.kubelet.has_only_checkpoint() {
                        seen.forsaken.push(name.clone());
                    }
                    format!(
                        "the kubelet has not taken our list of {name}; another device plugin may be offering it"
                    )
                }
            };
            seen.problem.get_or_insert(problem);
        }
        seen
    }
}

/// Registers again whenever no stream is open. That alone repairs a kubelet restart, a late kubelet, and the race
/// in which the kubelet closes a new registration in place of the old one.
async fn stay_registered(
    kubelet: Arc<dyn Kubelet>,
    shared: Arc<Shared>,
    resource: ResourceName,
    devices: watch::Receiver<Vec<ListedDevice>>,
    renew: Arc<Notify>,
) {
    loop {
        let (streams, mut open) = watch::channel(0);
        let endpoint = Endpoint {
            resource: resource.clone(),
            allocator: shared.clone(),
            devices: devices.clone(),
            streams,
        };
        let follow_stream = async {
            if !timeout(STREAM_DEADLINE, open.wait_for(|count| *count > 0))
                .await
                .is_ok_and(|opened| opened.is_ok())
            {
                return KubeletError("the kubelet did not open a stream".to_owned());
            }
            shared.set_link(&resource, Ok(()));
            let cause = tokio::select! {
                biased;
                _ = open.wait_for(|count| *count == 0) => "the kubelet closed the stream",
                () = renew.notified() => "the kubelet dropped its devices, as when another plugin for it leaves",
            };
            KubeletError(cause.to_owned())
        };
        let failure = tokio::select! {
            biased;
            failure = kubelet.serve(endpoint) => failure,
            failure = follow_stream => failure,
        };
        shared.set_link(&resource, Err(failure));
        sleep(REGISTER_PAUSE).await;
    }
}
