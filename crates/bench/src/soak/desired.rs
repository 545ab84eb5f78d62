//! What a node can be asked for, and what it should then offer.

use std::collections::BTreeMap;

use fastrand::Rng;
use gpuwright_agent::NodeView;
use gpuwright_api::{LAYOUT_LABEL, MIG_CONFIG_LABEL};
use gpuwright_testbed::NodeSummary;
use serde_json::{Value, json};

/// Each layout's name and spec.
pub const LAYOUTS: [(&str, &str); 2] = [
    (SPLIT, "{gpus: [{select: {index: [0]}, mig: {3g.40gb: 2}}, {}]}"),
    (DYNAMIC, "{gpus: [{dynamicMig: {}}]}"),
];
const SPLIT: &str = "split";
const DYNAMIC: &str = "dynamic";
pub const FOR_VMS: &str = "GH100_H100_SXM5_80GB";
const SHARED: [&str; 2] = ["gpu", "mig-1g.10gb"];

/// The MIG configs, each with what it makes two H100s offer.
const CONFIGS: [(&str, &[(&str, u32)]); 4] = [
    ("all-disabled", &[("gpu", 2)]),
    ("all-1g.10gb", &[("mig-1g.10gb", 14)]),
    ("all-3g.40gb", &[("mig-3g.40gb", 4)]),
    ("all-balanced", &[("mig-1g.10gb", 4), ("mig-2g.20gb", 2), ("mig-3g.40gb", 2)]),
];

pub fn values() -> Value {
    let resources = SHARED.map(|name| json!({"name": format!("nvidia.com/{name}"), "replicas": 2}));
    let shared = json!({"version": "v1", "sharing": {"timeSlicing": {"renameByDefault": true, "resources": resources}}});
    json!({
        "agent": {"sim": "h100-sxm-80gb:2", "heal": "evict"},
        // Every node has faults, which would otherwise stop healing.
        "rollout": {"maxUnavailable": "100%", "maxFailing": "100%"},
        "sandboxWorkloads": {"enabled": true},
        "driver": {"enabled": false},
        "mig": {"strategy": "mixed"},
        "devicePlugin": {"config": {"create": true, "name": "plugin", "data": {"default": "version: v1", "shared": shared.to_string()}}},
    })
}

#[derive(Debug, Default)]
pub struct DesiredState {
    config: usize,
    is_shared: bool,
    layout: Option<&'static str>,
    pub is_for_vms: bool,
}

impl DesiredState {
    /// Returns the kind of change.
    pub fn change(&mut self, random: &mut Rng) -> &'static str {
        match random.u8(..10) {
            choice if self.is_for_vms || (choice == 0 && self.layout.is_none()) => {
                self.is_for_vms ^= true;
                "workload switches"
            }
            _ if self.layout.is_some() => {
                self.layout = None;
                "layouts removed"
            }
            1 => {
                self.layout = Some(SPLIT);
                "fixed layouts"
            }
            2 | 3 => {
                self.layout = Some(DYNAMIC);
                "dynamic layouts"
            }
            4 | 5 => {
                self.is_shared ^= true;
                "sharing changes"
            }
            _ => {
                self.config = (self.config + random.usize(1..CONFIGS.len())) % CONFIGS.len();
                "MIG config changes"
            }
        }
    }

    pub fn labels(&self) -> Value {
        json!({
            MIG_CONFIG_LABEL: CONFIGS[self.config].0,
            LAYOUT_LABEL: self.layout,
            "nvidia.com/device-plugin.config": self.is_shared.then_some("shared"),
            "nvidia.com/gpu.workload.config": if self.is_for_vms { "vm-passthrough" } else { "container" },
        })
    }

    pub fn is_dynamic(&self) -> bool {
        self.layout == Some(DYNAMIC)
    }

    pub fn is_reached(&self, node: &NodeView) -> bool {
        let has_offer = if self.is_dynamic() {
            node.label("gpuwright.dev/dynamic-mig") == Some("true")
        } else {
            node.offer() == self.offer()
        };
        has_offer && [&node.condition, &node.health].iter().all(|it| it.as_ref().is_some_and(|it| it.ok))
    }

    /// What a node that is not dynamic should offer, such as `gpu=1 mig-3g.40gb=2`.
    fn offer(&self) -> String {
        let (counts, is_shared) = match self {
            Self { is_for_vms: true, .. } => (&[(FOR_VMS, 2)][..], false),
            Self { layout: Some(_), .. } => (&[("gpu", 1), ("mig-3g.40gb", 2)][..], false),
            _ => (CONFIGS[self.config].1, self.is_shared),
        };
        let offered = |&(name, count): &(&str, u32)| match is_shared && SHARED.contains(&name) {
            true => (format!("{name}.shared"), 2 * count),
            false => (name.to_owned(), count),
        };
        let all: BTreeMap<_, _> = counts.iter().map(offered).collect();
        all.iter().map(|(name, count)| format!("{name}={count}")).collect::<Vec<_>>().join(" ")
    }
}
