//! Finds the kubelet's allocations whose pod has ended, by what the API server says.
//!
//! Older kubelets, such as 1.30, keep the devices of the pod that they admitted last until they admit another, even
//! after that pod has ended or been deleted. A change that believed them would wait for ever.

use std::collections::BTreeSet;

use gpuwright_kubelet::Allocation;
use gpuwright_model::PodName;

use crate::{Phase, PodView};

#[derive(Default)]
pub(crate) struct EndedPods {
    /// The UIDs of pods that the API server has listed. Only those count as deleted when it no longer does, since a
    /// static pod, or one that our watch has not brought yet, is not listed either.
    seen: BTreeSet<String>,
}

impl EndedPods {
    /// Remembers each pod for as long as the API server or the kubelet's checkpoint has it.
    pub fn observe(&mut self, pods: &[PodView], checkpoint: &[Allocation<String>]) {
        self.seen.retain(|uid| checkpoint.iter().any(|entry| entry.pod == *uid));
        self.seen.extend(pods.iter().map(|pod| pod.uid.clone()));
    }

    /// Whether the pod with this UID has succeeded, failed or been deleted.
    pub fn contains(&self, uid: &str, pods: &[PodView]) -> bool {
        match pods.iter().find(|pod| pod.uid == uid) {
            Some(pod) => pod.phase == Phase::Ended,
            None => self.seen.contains(uid),
        }
    }
}

/// Whether an entry of the kubelet's pod list belongs to a pod that has succeeded or failed.
///
/// That list gives only names, and a new pod may have the name of an old one. So the checkpoint must confirm the UID.
pub(crate) fn has_ended(
    listed: &Allocation<PodName>,
    pods: &[PodView],
    checkpoint: &[Allocation<String>],
) -> bool {
    let Some(pod) = pods.iter().find(|pod| pod.name == listed.pod && pod.phase == Phase::Ended) else {
        return false;
    };
    let mut entries = checkpoint.iter().filter(|entry| entry.device == listed.device).peekable();
    entries.peek().is_some() && entries.all(|entry| entry.pod == pod.uid)
}

#[cfg(test)]
mod tests {
    use gpuwright_model::{DeviceId, ResourceName};
    use serde_json::json;

    use super::*;

    fn pod(uid: &str, phase: &str) -> PodView {
        let pod =
            json!({"metadata": {"namespace": "a", "name": "b", "uid": uid}, "status": {"phase": phase}});
        crate::kubernetes::pod_view(&serde_json::from_value(pod).unwrap())
    }

    fn allocation<Pod>(pod: Pod) -> Allocation<Pod> {
        Allocation {
            pod,
            container: String::new(),
            resource: ResourceName::gpu(),
            device: DeviceId::new("GPU-0"),
        }
    }

    #[test]
    fn a_pod_that_the_api_server_never_listed_has_not_ended() {
        let checkpoint = [allocation("deleted".to_owned()), allocation("static".to_owned())];
        let mut ended = EndedPods::default();
        ended.observe(&[pod("deleted", "Running")], &checkpoint);
        ended.observe(&[], &checkpoint);
        assert!(ended.contains("deleted", &[]));
        assert!(!ended.contains("static", &[]));
    }

    #[test]
    fn a_new_pod_is_not_taken_for_an_ended_one_of_the_same_name() {
        let pods = [pod("old", "Succeeded")];
        let listed = allocation(pods[0].name.clone());
        assert!(has_ended(&listed, &pods, &[allocation("old".to_owned())]));
        assert!(!has_ended(&listed, &pods, &[allocation("new".to_owned())]));
        assert!(!has_ended(&listed, &pods, &[]));
    }
}
