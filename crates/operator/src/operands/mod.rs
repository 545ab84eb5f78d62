//! The objects that a policy asks for. Pure.

mod agent;
mod dcgm;
mod driver;
mod driver_pod;
mod parts;
mod toolkit;

use std::collections::{BTreeMap, BTreeSet};

pub use agent::AGENT_VARIABLES;
pub(crate) use agent::sweeper;
pub(crate) use driver_pod::DRIVER_ACCOUNT;
use serde_json::{Value, json};

use crate::drivers::DriverPolicy;
use crate::policy::{self, LabelPolicy};
use crate::spec::Spec;
use crate::{Landscape, Settings};

/// On every operand and its pods, with the operand's name.
pub(crate) const OPERAND_LABEL: &str = "gpuwright.dev/operand";

/// On those that running pods depend on. They have no owner, so that they outlast the policy and the chart.
pub(crate) const LASTING_LABEL: &str = "gpuwright.dev/lasting";

/// On a driver DaemonSet, its platform. On its pods, the parts of their [`Revision`](crate::pod::Revision).
pub(crate) const PLATFORM_ANNOTATION: &str = "gpuwright.dev/platform";
pub(crate) const REVISION_LABEL: &str = "gpuwright.dev/revision";
pub(crate) const CONFIG_LABEL: &str = "gpuwright.dev/driver-config";

/// Sections whose images are checked, although the agent does their work.
const REPLACED: [&str; 6] =
    ["devicePlugin", "gfd", "migManager", "validator", "vfioManager", "sandboxDevicePlugin"];

/// What the operands depend on, besides the policy.
pub struct Surroundings<'a> {
    pub settings: &'a Settings,
    /// The keys of each ConfigMap in the namespace.
    pub configmaps: BTreeMap<String, BTreeSet<String>>,
    /// While NVIDIA's operator runs, we serve only the nodes that are handed to us.
    pub only_managed_nodes: bool,
    pub landscape: Landscape,
}

#[derive(Debug, Default)]
pub struct Design {
    pub objects: Vec<Value>,
    /// With any of these, the policy cannot be understood, and nothing may be changed.
    pub errors: Vec<String>,
    /// These hold up only a part.
    pub problems: Vec<String>,
    /// The fields that have no effect.
    pub ignored: Vec<String>,
    /// The operands that a problem keeps from being designed. If they exist, they stay.
    pub(crate) untouched: BTreeSet<String>,
    pub(crate) labels: LabelPolicy,
    /// `None` where the drivers are not ours to touch.
    pub(crate) drivers: Option<DriverPolicy>,
    pub(crate) wants_privileged_namespace: bool,
}

/// A design in the making.
struct Draft<'a> {
    spec: Spec<'a>,
    around: &'a Surroundings<'a>,
    design: Design,
}

pub fn design(spec: &Value, around: &Surroundings) -> Design {
    let mut draft = Draft { spec: Spec::new(spec), around, design: Design::default() };
    draft.add_agent();
    draft.add_drivers();
    draft.add_toolkit();
    draft.add_dcgm();
    let Draft { spec, mut design, .. } = draft;
    let is_on = |section: &&str| *spec.peek(&format!("{section}.enabled")) != false;
    design
        .problems
        .extend(REPLACED.into_iter().filter(is_on).filter_map(|section| policy::image(&spec, section).err()));
    design.problems.dedup();
    if let Err(cause) = policy::check_reference(&around.settings.image) {
        design
            .problems
            .push(format!("gpuwright's own image is wrong, so the DaemonSets stay as they are: {cause}"));
        let daemonsets = design.objects.extract_if(.., |object| object["kind"] == "DaemonSet");
        design
            .untouched
            .extend(daemonsets.filter_map(|it| it["metadata"]["name"].as_str().map(str::to_owned)));
    }
    (design.labels, design.wants_privileged_namespace) =
        (policy::for_labels(&spec), spec.is_on("psa", false));
    Design { errors: spec.errors(), ignored: spec.unread(), ..design }
}

fn env(variables: BTreeMap<String, String>) -> Vec<Value> {
    variables.into_iter().map(|(name, value)| json!({"name": name, "value": value})).collect()
}

fn extend(list: &mut Value, more: impl IntoIterator<Item = Value>) {
    *list = list.as_array().into_iter().flatten().cloned().chain(more).collect();
}

/// Takes out what says nothing, since the API server would.
fn tidy(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(tidy),
        Value::Object(fields) => {
            fields.values_mut().for_each(tidy);
            fields.retain(|key, value| {
                !(value.is_null()
                    || value.as_array().is_some_and(Vec::is_empty)
                    || (!["emptyDir", "namespaceSelector"].contains(&key.as_str())
                        && value.as_object().is_some_and(serde_json::Map::is_empty)))
            });
        }
        _ => {}
    }
}

impl Draft<'_> {
    fn add(&mut self, mut object: Value) {
        object["metadata"]["labels"][OPERAND_LABEL] = object["metadata"]["name"].clone();
        tidy(&mut object);
        self.design.objects.push(object);
    }

    /// The keys of the ConfigMap that the field at `path` names.
    fn keys_of(&self, path: &str, name: &str) -> Result<BTreeSet<String>, String> {
        let namespace = &self.around.settings.namespace;
        let missing = || format!("spec.{path} names the ConfigMap {namespace}/{name}, which does not exist");
        self.around.configmaps.get(name).cloned().ok_or_else(missing)
    }

    /// The name at `path`, and a problem if there is no such ConfigMap.
    fn configmap(&mut self, path: &str) -> Option<String> {
        let name = self.spec.text(path)?;
        self.design.problems.extend(self.keys_of(path, &name).err());
        Some(name)
    }

    /// With the settings of `spec.daemonsets`. The pod's own tolerations stay beside the user's.
    fn daemonset(&self, name: &str, mut pod: Value, rolls: bool) -> Value {
        let spec = &self.spec;
        let [mut labels, annotations] = ["labels", "annotations"].map(|field| {
            spec.get::<BTreeMap<String, String>>(&format!("daemonsets.{field}")).unwrap_or_default()
        });
        labels.extend(
            [("app", name), (OPERAND_LABEL, name)].map(|(key, value)| (key.to_owned(), value.to_owned())),
        );
        let tolerations = spec.get::<Vec<Value>>("daemonsets.tolerations").filter(|list| !list.is_empty());
        extend(
            &mut pod["tolerations"],
            tolerations.unwrap_or(vec![
                json!({"key": "nvidia.com/gpu", "operator": "Exists", "effect": "NoSchedule"}),
            ]),
        );
        pod["priorityClassName"] =
            json!(spec.text("daemonsets.priorityClassName").as_deref().unwrap_or("system-node-critical"));
        pod["securityContext"] = json!(spec.get::<Value>("daemonsets.podSecurityContext"));

        let unavailable = spec.get::<Value>("daemonsets.rollingUpdate.maxUnavailable").unwrap_or(json!(1));
        let unavailable =
            unavailable.as_str().and_then(|text| text.parse::<u32>().ok()).map_or(unavailable, Value::from);
        let strategy = match spec.text("daemonsets.updateStrategy").as_deref() {
            None | Some("RollingUpdate") if rolls => {
                json!({"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": unavailable}})
            }
            other => {
                other.filter(|other| !["RollingUpdate", "OnDelete"].contains(other)).inspect(|other| {
                    spec.complain(
                        "daemonsets.updateStrategy",
                        format!("{other:?} is not RollingUpdate or OnDelete"),
                    )
                });
                json!({"type": "OnDelete"})
            }
        };
        json!({
            "apiVersion": "apps/v1",
            "kind": "DaemonSet",
            "metadata": {"name": name, "labels": labels, "annotations": annotations},
            "spec": {
                "selector": {"matchLabels": {"app": name}},
                "updateStrategy": strategy,
                "template": {"metadata": {"labels": labels, "annotations": annotations}, "spec": pod},
            },
        })
    }
}
