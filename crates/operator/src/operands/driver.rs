//! The driver's DaemonSets: which there are, and what they are called.

use std::collections::BTreeMap;

use gpuwright_api::{DRIVER_APP, DRIVER_LABEL};
use serde_json::{Value, json};

use super::parts::label;
use super::{CONFIG_LABEL, Draft, LASTING_LABEL, OPERAND_LABEL, PLATFORM_ANNOTATION, REVISION_LABEL};
use crate::apply::digest;
use crate::drivers::DriverPolicy;
use crate::upgrade::UpgradePolicy;
use crate::{Landscape, Platform};

/// The one OS whose DaemonSet has the name that NVIDIA's has, so that either operator takes it over from the other
/// without ending a pod. It never passes from one OS to another while it exists.
fn has_plain_name(landscape: &Landscape) -> Option<&Platform> {
    let live = landscape.drivers.get(DRIVER_APP);
    let mut free = landscape.platforms.iter().filter(|(platform, _)| {
        platform.kernel.is_none() && !landscape.drivers.contains_key(&platform.daemonset())
    });
    let chosen = match live.and_then(|live| live.platform.as_ref()) {
        Some(tag) => free.find(|(platform, _)| platform.tag() == *tag),
        None => free.max_by_key(|(platform, nodes)| {
            (live.is_some_and(|live| live.image.ends_with(&platform.os)), **nodes)
        }),
    };
    chosen.map(|(platform, _)| platform)
}

impl Draft<'_> {
    pub(super) fn add_drivers(&mut self) {
        let (spec, landscape) = (&self.spec, &self.around.landscape);
        if !spec.is_on("driver", true) {
            self.design.drivers = Some(DriverPolicy::default()).filter(|_| !self.around.only_managed_nodes);
            return;
        }
        let is_precompiled = spec.get("driver.usePrecompiled").unwrap_or(false);
        let upgrade = UpgradePolicy::read(spec);
        // So that the fields count as read, and are checked, before there is a node.
        drop(self.driver_pod(&Platform::example(is_precompiled)));

        let unsupported = ["driver.useNvidiaDriverCRD", "operator.use_ocp_driver_toolkit"].map(|path| {
            (spec.get(path) == Some(true))
                .then(|| format!("spec.{path} is not supported, so no driver pod is touched"))
        });
        if unsupported.iter().any(Option::is_some) || self.around.only_managed_nodes {
            self.design.problems.extend(unsupported.into_iter().flatten());
            return self.design.untouched.extend(landscape.drivers.keys().cloned());
        }
        let (plain, mut daemonsets) = (has_plain_name(landscape), BTreeMap::new());
        for platform in landscape.platforms.keys() {
            let name = if plain == Some(platform) { DRIVER_APP.to_owned() } else { platform.daemonset() };
            match self.driver_pod(platform) {
                Ok(pod) => self.add(self.driver_daemonset(&name, platform, pod)),
                Err(problem) => {
                    self.design.problems.push(problem);
                    self.design.untouched.insert(name.clone());
                }
            }
            daemonsets.insert(platform.clone(), name);
        }
        // A node leaves its DaemonSet only at its turn in the upgrade.
        self.design.untouched.extend(landscape.assigned.iter().chain(&landscape.inherited).cloned());
        self.design.drivers =
            Some(DriverPolicy { is_on: landscape.has_real_gpus, is_precompiled, daemonsets, upgrade });
    }

    fn driver_daemonset(&self, name: &str, platform: &Platform, pod: Value) -> Value {
        let config = pod["containers"][0]["env"]
            .as_array()
            .and_then(|env| env.last())
            .map(|entry| entry["value"].clone());
        let always_reloads = self
            .spec
            .variables("driver.manager", |name| name == "FORCE_REINSTALL")
            .values()
            .any(|value| value == "true");
        let mut daemonset = self.daemonset(name, pod, false);
        let labels = [
            ("app", DRIVER_APP.to_owned()),
            ("app.kubernetes.io/component", "nvidia-driver".to_owned()),
            ("nvidia.com/precompiled", platform.kernel.is_some().to_string()),
            (LASTING_LABEL, true.to_string()),
        ];
        label(&mut daemonset, &labels.into());
        daemonset["metadata"]["annotations"][PLATFORM_ANNOTATION] = json!(platform.tag());
        // A selector cannot be changed, so those that NVIDIA's operator also makes have its.
        let is_only_ours = platform.kernel.is_none() && name != DRIVER_APP;
        daemonset["spec"]["selector"]["matchLabels"] =
            json!({"app": DRIVER_APP, OPERAND_LABEL: is_only_ours.then_some(name)});

        let template = &mut daemonset["spec"]["template"];
        template["metadata"]["annotations"]["kubectl.kubernetes.io/default-container"] =
            json!("nvidia-driver-ctr");
        // A new gpuwright is no reason to replace a driver.
        let mut essence = template.clone();
        (essence["spec"]["initContainers"][0], essence["spec"]["affinity"]) = (Value::Null, Value::Null);
        template["metadata"]["labels"][REVISION_LABEL] = json!(digest(&essence));
        template["metadata"]["labels"][CONFIG_LABEL] = json!(config.filter(|_| !always_reloads));

        if self.around.landscape.inherited.contains(name) {
            // Its nodes may not all be assigned yet, and must not lose their pods for that.
            let (assigned, unassigned) = (
                json!({"key": DRIVER_LABEL, "operator": "In", "values": [name]}),
                json!({"key": DRIVER_LABEL, "operator": "DoesNotExist"}),
            );
            template["spec"]["affinity"]["nodeAffinity"] = self.on_real_nodes(&[assigned, unassigned]);
        } else {
            template["spec"]["nodeSelector"][DRIVER_LABEL] = json!(name);
        }
        daemonset
    }
}
