//! `spec.driver.upgradePolicy`.

use serde_json::Value;

use crate::spec::Spec;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct UpgradePolicy {
    /// 0 for no limit.
    pub max_parallel: usize,
    pub max_unavailable: Limit,
    /// A label selector for the pods to wait for.
    pub jobs: Option<String>,
    /// In seconds, and 0 for ever.
    pub jobs_timeout: u32,
    pub pod_deletion: Removal,
    /// With a label selector, which may be empty.
    pub drain: Option<(Removal, String)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Limit {
    Count(usize),
    Percent(usize),
}

impl Limit {
    fn parse(value: &Value) -> Option<Self> {
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        match text.strip_suffix('%') {
            Some(digits) => digits.parse().ok().filter(|percent| *percent <= 100).map(Self::Percent),
            None => text.parse().ok().map(Self::Count),
        }
    }

    pub fn of(self, total: usize) -> usize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => (total * percent).div_ceil(100),
        }
    }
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
            let complain = || {
                spec.complain(
                    &path("maxUnavailable"),
                    format!("{value} is not a number of nodes, or a share such as 25%"),
                )
            };
            Limit::parse(&value).ok_or_else(complain).ok()
        });
        let drain = (removal("drain"), spec.text(&path("drain.podSelector")).unwrap_or_default());
        Some(Self {
            max_parallel: spec.get(&path("maxParallelUpgrades")).unwrap_or(1),
            max_unavailable: max_unavailable.unwrap_or(Limit::Percent(25)),
            jobs: spec.text(&path("waitForCompletion.podSelector")),
            jobs_timeout: spec.get(&path("waitForCompletion.timeoutSeconds")).unwrap_or(0),
            pod_deletion: removal("podDeletion"),
            drain: spec.get(&path("drain.enable")).unwrap_or(false).then_some(drain),
        })
    }
}
