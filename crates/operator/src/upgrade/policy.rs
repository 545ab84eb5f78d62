//! `spec.driver.upgradePolicy`.

use gpuwright_model::Budget;
use serde_json::Value;

use crate::spec::Spec;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct UpgradePolicy {
    /// 0 for no limit.
    pub max_parallel: usize,
    pub max_unavailable: Budget,
    /// A label selector for the pods to wait for.
    pub jobs: Option<String>,
    /// In seconds, and 0 for ever.
    pub jobs_timeout: u32,
    pub pod_deletion: Removal,
    /// With a label selector, which may be empty.
    pub drain: Option<(Removal, String)>,
}

/// From a field that takes a number or text.
pub(crate) fn budget(value: &Value) -> Result<Budget, String> {
    value.as_str().map_or_else(|| value.to_string().parse(), str::parse)
}

/// How far an upgrade may go to get pods off a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Removal {
    /// Where it is below `upgradePolicy`.
    pub section: &'static str,
    /// Even pods that nothing would make again.
    pub force: bool,
    pub delete_empty_dir: bool,
    /// In seconds, and 0 for ever.
    pub timeout: u32,
}

impl UpgradePolicy {
    /// `None` if upgrades are left to people. A driver manager's unbinding would hit VMs, so they are with those.
    pub fn read(spec: &Spec) -> Option<Self> {
        let path = |field: &str| format!("driver.upgradePolicy.{field}");
        if *spec.peek("sandboxWorkloads.enabled") == true || !spec.get(&path("autoUpgrade")).unwrap_or(false)
        {
            return None;
        }
        let removal = |section: &'static str| Removal {
            section,
            force: spec.get(&path(&format!("{section}.force"))).unwrap_or(false),
            delete_empty_dir: spec.get(&path(&format!("{section}.deleteEmptyDir"))).unwrap_or(false),
            timeout: spec.get(&path(&format!("{section}.timeoutSeconds"))).unwrap_or(300),
        };
        let max_unavailable = spec.get::<Value>(&path("maxUnavailable")).and_then(|value| {
            budget(&value).map_err(|cause| spec.complain(&path("maxUnavailable"), cause)).ok()
        });
        let drain = (removal("drain"), spec.text(&path("drain.podSelector")).unwrap_or_default());
        Some(Self {
            max_parallel: spec.get(&path("maxParallelUpgrades")).unwrap_or(1),
            max_unavailable: max_unavailable.unwrap_or(Budget::Percent(25)),
            jobs: spec.text(&path("waitForCompletion.podSelector")),
            jobs_timeout: spec.get(&path("waitForCompletion.timeoutSeconds")).unwrap_or(0),
            pod_deletion: removal("podDeletion"),
            drain: spec.get(&path("drain.enable")).unwrap_or(false).then_some(drain),
        })
    }
}
