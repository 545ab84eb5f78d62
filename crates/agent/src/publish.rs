//! Writes to the Node, and only what differs.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::UNIX_EPOCH;

use gpuwright_api::{
    LAYOUT_STATE_LABEL, MIG_CONFIG_LABEL, MIG_STATE_LABEL, MigState, Reason, SIMULATED_LABEL,
};
use gpuwright_planner::{TIMESTAMP_LABEL, is_feature_label};
use tokio::task::JoinSet;

use crate::ledger::Ledger;
use crate::plugin::Acknowledgement;
use crate::report::{Report, StateLabel};
use crate::{Cluster, ClusterError, Condition, LabelChanges, Labels, NodeView, PodView, StatusChange};

/// The counts that the Node should have and does not.
///
/// A count may fall at any time, but rises only after the kubelet has the list: a pod that is bound earlier
/// fails, or even runs without its device.
pub(crate) fn counts(ledger: &Ledger, seen: &Acknowledgement, node: &NodeView) -> StatusChange {
    let mut change = StatusChange::default();
    for name in node
        .allocatable
        .keys()
        .filter(|name| name.is_usual() || ledger.earlier.contains(name))
        .chain(ledger.resources.keys())
    {
        let published = node.allocatable.get(name).copied();
        let allocatable = match ledger.resources.get(name) {
            Some(resource) if seen.current.contains(name) => {
                change.capacity.insert(name.clone(), resource.capacity());
                resource.allocatable()
            }
            Some(resource) if seen.streaming.contains(name) => {
                resource.allocatable().min(published.unwrap_or(0))
            }
            _ => 0,
        };
        change.allocatable.insert(name.clone(), allocatable);
    }
    // Our view of the Node may be from before a kubelet tick, and lifting the fence on stale counts loses pods.
    if node.is_fenced() {
        return change;
    }
    let differs =
        |now: &BTreeMap<_, usize>, name: &_, count: &mut usize| now.get(name).copied().unwrap_or(0) != *count;
    change.capacity.retain(|name, count| differs(&node.capacity, name, count));
    change.allocatable.retain(|name, count| differs(&node.allocatable, name, count));
    change
}

/// The timestamp moves only with another label, so that a restart writes nothing.
fn feature_changes(features: &Labels, node: &NodeView) -> LabelChanges {
    let stale = node
        .labels
        .keys()
        .filter(|key| is_feature_label(key) && !features.contains_key(*key))
        .map(|key| (key.clone(), None));
    let differing = features.iter().filter(|(key, value)| node.label(key) != Some(value));
    let mut changes: LabelChanges =
        differing.map(|(key, value)| (key.clone(), Some(value.clone()))).chain(stale).collect();
    if features.is_empty() {
        changes.insert(TIMESTAMP_LABEL.to_owned(), None);
    } else if !changes.is_empty() || node.label(TIMESTAMP_LABEL).is_none() {
        changes.insert(
            TIMESTAMP_LABEL.to_owned(),
            Some(UNIX_EPOCH.elapsed().unwrap_or_default().as_secs().to_string()),
        );
    }
    changes
}

pub(crate) struct Publisher {
    cluster: Arc<dyn Cluster>,
    simulated: bool,
    /// As NVIDIA's MIG manager, we may have a role that covers the Node but not its status.
    status_is_optional: bool,
    status_is_forbidden: bool,
    /// The last report that was logged.
    announced: Option<Report>,
    announced_health: Option<String>,
    last_error: Option<ClusterError>,
    events: JoinSet<()>,
}

impl Publisher {
    pub fn new(cluster: Arc<dyn Cluster>, simulated: bool, status_is_optional: bool) -> Self {
        let (announced, announced_health, last_error, events) = Default::default();
        Self {
            cluster,
            simulated,
            status_is_optional,
            status_is_forbidden: false,
            announced,
            announced_health,
            last_error,
            events,
        }
    }

    fn node(&self) -> NodeView {
        self.cluster.node().borrow().clone().unwrap_or_default()
    }

    /// Logs an error once, however often it repeats.
    pub fn succeeded(&mut self, result: Result<(), ClusterError>) -> bool {
        let Err(error) = result else { return true };
        if self.last_error.as_ref() != Some(&error) {
            tracing::warn!("{error}");
        }
        self.last_error = Some(error);
        false
    }

    /// Writes the counts, and the condition if there is a report, in one patch.
    pub async fn status(&mut self, mut change: StatusChange, report: Option<&Report>) -> bool {
        let NodeView { condition: published, health, .. } = self.node();
        let wanted = report
            .and_then(|report| report.health.as_ref())
            .filter(|(condition, _)| Some(condition) != health.as_ref());
        change.health = wanted.map(|(condition, _)| condition.clone());
        change.condition =
            report.map(Report::condition).filter(|condition| Some(condition) != published.as_ref());
        if change == StatusChange::default() {
            return true;
        }
        if !self.status_is_forbidden {
            let result = self.cluster.set_status(&change).await;
            self.status_is_forbidden =
                self.status_is_optional && result.as_ref().is_err_and(ClusterError::is_forbidden);
            if !self.succeeded(result) && !self.status_is_forbidden {
                return false;
            }
        }
        if let Some((condition, report)) = change.condition.zip(report) {
            self.announce(condition, report);
        }
        // That a new node is healthy is no news.
        if let Some((condition, gist)) = wanted.filter(|(condition, _)| health.is_some() || !condition.ok)
            && self.announced_health.replace(gist.clone()).as_ref() != Some(gist)
        {
            tracing::info!("{}: {}", condition.reason, condition.message);
            self.send_event(condition.clone(), !condition.ok, None);
        }
        true
    }

    fn announce(&mut self, condition: Condition, report: &Report) {
        let before = self.announced.replace(report.clone());
        if before.as_ref().is_some_and(|before| before.condition() == condition) {
            return;
        }
        tracing::info!("{}: {}", condition.reason, condition.message);
        if before.is_some_and(|before| !report.is_transition_from(&before)) {
            return;
        }
        self.send_event(condition, report.state() == MigState::Failed, None);
    }

    pub fn send_pod_event(&mut self, pod: PodView, condition: Condition) {
        self.send_event(condition, true, Some(pod));
    }

    fn send_event(&mut self, condition: Condition, warning: bool, pod: Option<PodView>) {
        while self.events.try_join_next().is_some() {}
        let cluster = self.cluster.clone();
        self.events.spawn(async move {
            if let Err(error) = cluster.publish_event(&condition, warning, pod.as_ref()).await {
                tracing::debug!("{error}");
            }
        });
    }

    pub async fn labels(&mut self, report: &Report) -> bool {
        let node = self.node();
        let mut labels = Labels::new();
        if report.state_label == StateLabel::Write
            && (report.config.is_some() || node.state().is_some() || report.reason() == Reason::InvalidPool)
        {
            labels.insert(MIG_STATE_LABEL.to_owned(), report.state().as_str().to_owned());
        }
        if self.simulated || node.label(SIMULATED_LABEL).is_some() {
            labels.insert(SIMULATED_LABEL.to_owned(), self.simulated.to_string());
        }
        let mut labels: LabelChanges = labels.into_iter().map(|(key, value)| (key, Some(value))).collect();
        labels.extend((report.state_label == StateLabel::Remove).then(|| (MIG_STATE_LABEL.to_owned(), None)));
        labels.extend(report.own.clone());
        labels.extend(report.layout_labels());
        labels.extend(report.features.iter().flat_map(|features| feature_changes(features, &node)));
        labels.retain(|key, value| node.label(key) != value.as_deref());
        let mut annotations = report.annotations.clone();
        annotations.retain(|key, value| node.annotations.get(key) != value.as_ref());
        if labels.is_empty() && annotations.is_empty() {
            return true;
        }
        // Someone may have chosen another config this very moment, and must not read our `success` as theirs.
        let about = report.config.as_deref().or(node.label(MIG_CONFIG_LABEL).filter(|name| name.is_empty()));
        let provided = (report.state() == MigState::Success
            && report.state_label == StateLabel::Write
            && !report.is_overlaid)
            .then_some((MIG_CONFIG_LABEL, about));
        let result = self.cluster.set_labels(&labels, &annotations, provided.as_slice()).await;
        let is_overtaken =
            provided.is_some() && result.as_ref().is_err_and(|error| error.status == Some(422));
        !is_overtaken && self.succeeded(result)
    }

    /// `success` is the last thing written and the first thing taken back. Returns whether all was written.
    pub async fn report(&mut self, counts: StatusChange, report: &Report) -> bool {
        let (is_success, node) = (report.state() == MigState::Success, self.node());
        let retracted = is_success
            || [MIG_STATE_LABEL, LAYOUT_STATE_LABEL]
                .iter()
                .all(|key| node.label(key) != Some(MigState::Success.as_str()))
            || self.labels(report).await;
        let written = self.status(counts, Some(report)).await;
        let labelled = (written || !is_success) && retracted && self.labels(report).await;
        labelled && written
    }
}
