//! The fence that keeps pods off the node for the moment in which free devices are withdrawn.
//!
//! A pod that is bound for a device which then turns Unhealthy fails for good. Lowering the Node's allocatable
//! count is no protection, since the kubelet's next status tick undoes that. A taint holds.

use std::collections::BTreeSet;
use std::time::Duration;

use gpuwright_kubelet::Kubelet;
use gpuwright_model::ResourceName;
use tokio::time::{Instant, sleep};

use crate::holders::Survey;
use crate::{Cluster, Phase, PodView};

/// For the scheduler to see the taint and finish the bindings that it had begun.
pub(crate) const SCHEDULER_LAG: Duration = Duration::from_millis(100);
/// The taint stops every pod, so it never stays longer than this.
pub(crate) const LONGEST: Duration = Duration::from_secs(3);

/// Waits until each pod that is bound here, and asks for one of `resources`, has its devices or has ended.
pub(crate) async fn settle(
    cluster: &dyn Cluster,
    kubelet: &dyn Kubelet,
    survey: &mut Survey,
    resources: &BTreeSet<ResourceName>,
    deadline: Instant,
) -> Result<(), String> {
    let mut pause = Duration::from_millis(10);
    loop {
        let pods = cluster.list_pods().await.map_err(|error| error.to_string())?;
        survey.take(kubelet).await;
        if let Some(error) = &survey.blind {
            return Err(error.to_string());
        }
        let is_arriving = |pod: &&PodView| {
            pod.phase == Phase::Pending
                && !pod.deleting
                && !pod.requests.is_disjoint(resources)
                && !survey.has_devices(pod, resources)
        };
        let Some(pod) = pods.iter().find(is_arriving) else { return Ok(()) };
        if Instant::now() + pause > deadline {
            return Err(format!(
                "pod {} is bound to this node, and the kubelet has not admitted it",
                pod.name
            ));
        }
        sleep(pause).await;
        pause = (pause * 2).min(Duration::from_millis(200));
    }
}
