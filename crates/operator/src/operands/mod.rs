//! The objects that a policy asks for. Pure.

mod agent;

use std::collections::{BTreeMap, BTreeSet};

pub use agent::AGENT_VARIABLES;
pub(crate) use agent::sweeper;
use serde_json::{Value, json};

use crate::Settings;
use crate::policy::{self, LabelPolicy};
use crate::spec::Spec;

/// On every operand and its pods, with the operand's name.
pub(crate) const OPERAND_LABEL: &str = "gpuwright.dev/operand";

/// Sections whose images are checked, although the agent does their work.
const REPLACED: [&str; 6] =
    ["devicePlugin", "gfd", "migManager", "validator", "vfioManager", "sandboxDevicePlugin"];

/// These are on unless a policy says otherwise, and are left to the host.
const NOT_DEPLOYED: [&str; 4] = ["driver", "toolkit", "dcgm", "dcgmExporter"];

/// What the operands depend on, besides the policy.
pub struct Surroundings<'a> {
    pub settings: &'a Settings,
    /// The keys of each ConfigMap in the namespace.
    pub configmaps: BTreeMap<String, BTreeSet<String>>,
    /// While NVIDIA's operator runs, we serve only the nodes that are handed to us.
    pub only_managed_nodes: bool,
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
    let Draft { spec, mut design, .. } = draft;
    for section in REPLACED
        .into_iter()
        .chain(NOT_DEPLOYED)
        .filter(|section| *spec.peek(&format!("{section}.enabled")) != false)
    {
        design.problems.extend(policy::image(&spec, section).err());
    }
    (design.labels, design.wants_privileged_namespace) =
        (policy::for_labels(&spec), spec.is_on("psa", false));
    let on_by_default = NOT_DEPLOYED
        .into_iter()
        .map(|section| format!("{section}.enabled"))
        .filter(|path| spec.peek(path).is_null());
    let ignored = spec
        .unread()
        .into_iter()
        .chain(on_by_default.map(|path| format!("{path} (true if absent)")))
        .collect();
    Design { errors: spec.errors(), ignored, ..design }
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
                    || (key != "emptyDir" && value.as_object().is_some_and(serde_json::Map::is_empty)))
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

    /// The name at `path`, and a problem if there is no such ConfigMap.
    fn configmap(&mut self, path: &str) -> Option<String> {
        let (name, namespace) = (self.spec.text(path)?, &self.around.settings.namespace);
        let is_missing = !self.around.configmaps.contains_key(&name);
        self.design
            .problems
            .extend(is_missing.then(|| {
                format!("spec.{path} names the ConfigMap {namespace}/{name}, which does not exist")
            }));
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
