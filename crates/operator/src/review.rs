//! What gpuwright would refuse, ignore or do differently in a ClusterPolicy or in Helm values, with no cluster. Pure.

use serde_json::{Map, Value, json};

use crate::{Landscape, Platform, Runtime, Settings, Surroundings, design};

/// The chart sorts values by the first, over the second.
pub const CHART_FILES: [&str; 2] = [
    include_str!("../../../charts/gpuwright/files/fields.yaml"),
    include_str!("../../../charts/gpuwright/files/defaults.yaml"),
];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Remark {
    /// Dotted, below the spec or the top of the values.
    pub path: String,
    pub weight: Weight,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Weight {
    Refused,
    Ignored,
    Different,
}

/// Each holds unless the field is `false`, or with the flag, once the field is set.
const DIFFERENCES: [(&str, bool, &str); 7] = [
    (
        "devicePlugin.enabled",
        false,
        "one agent pod does the work of the device plugin, feature discovery, the MIG manager and the validator",
    ),
    (
        "migManager.enabled",
        false,
        "an edit to the selected MIG config is applied, and a change waits for the pods in its way",
    ),
    ("migManager.config.default", true, "all-disabled is not put on a node that has MIG instances"),
    ("daemonsets.tolerations", true, "the tolerations for gpuwright's own taints stay beside these"),
    (
        "driver.enabled",
        false,
        "each OS gets a driver DaemonSet, which stays when the policy is deleted; moving over reloads the driver once",
    ),
    ("toolkit.enabled", false, "the files toolkit-ready and cuda-ready are not written"),
    (
        "sandboxWorkloads.enabled",
        true,
        "passthrough binds whole cards and gives them back to their drivers; vm-vgpu is not supported",
    ),
];

fn path_in(text: &str) -> String {
    let rest = text.strip_prefix("spec.").unwrap_or_default();
    rest.split([':', ' ', ',']).next().unwrap_or_default().to_owned()
}

pub fn review_policy(spec: &Value) -> Vec<Remark> {
    let settings = Settings { image: "gpuwright".to_owned(), ..Settings::default() };
    let landscape = Landscape {
        platforms: [(Platform::example(spec["driver"]["usePrecompiled"] == true), 1)].into(),
        has_real_gpus: true,
        runtimes: [(Runtime::default(), String::new())].into(),
        ..Landscape::default()
    };
    let around = Surroundings {
        settings: &settings,
        configmaps: Default::default(),
        only_managed_nodes: false,
        landscape,
    };
    let design = design(spec, &around);
    // Whether a ConfigMap exists is for the cluster to say.
    let problems = design.problems.into_iter().filter(|text| !text.ends_with("which does not exist"));
    let refused = design.errors.into_iter().chain(problems).map(|text| Remark {
        path: path_in(&text),
        weight: Weight::Refused,
        text,
    });
    let ignored = design.ignored.into_iter().map(|fields| Remark {
        path: fields.split(".{").next().unwrap_or_default().to_owned(),
        weight: Weight::Ignored,
        text: format!("gpuwright would ignore {fields}"),
    });
    let different = DIFFERENCES.into_iter().filter(|(path, needs_field, _)| {
        let value = path.split('.').fold(spec, |value, key| &value[key]);
        *value != false && *value != "" && !(*needs_field && value.is_null())
    });
    let different = different.map(|(path, _, text)| Remark {
        path: path.to_owned(),
        weight: Weight::Different,
        text: text.to_owned(),
    });
    refused.chain(ignored).chain(different).collect()
}

/// The lists of `fields.yaml` that apply to some values.
struct Sorter<'a> {
    policy: &'a Value,
    chart: [&'a Value; 2],
    unknown: Vec<String>,
}

fn has(list: &Value, key: &str) -> bool {
    let expanded = |word| match word {
        "IMAGE" => "image imagePullPolicy imagePullSecrets repository version",
        "POD" => "args enabled env hostNetwork resources",
        word => word,
    };
    list.as_str()
        .unwrap_or_default()
        .split_whitespace()
        .flat_map(|word| expanded(word).split(' '))
        .any(|word| word == key)
}

impl Sorter<'_> {
    /// As the chart's template `gpuwright.sort` does. Returns the part that goes into the policy.
    fn sort(&mut self, path: &str, values: &Map<String, Value>) -> Map<String, Value> {
        let mut spec = Map::new();
        for (key, value) in values.iter().filter(|(_, value)| !value.is_null()) {
            let below = if path == "_" { key.clone() } else { format!("{path}.{key}") };
            let is_charts = self.chart.iter().any(|lists| has(&lists[path], key));
            let is_field =
                has(&self.policy[path], key) && !is_charts && !(key == "image" && value.is_object());
            let is_sorted = self.chart.iter().chain([&self.policy]).any(|lists| !lists[&below].is_null());
            let value = match value {
                _ if !is_field && !is_charts => {
                    self.unknown.push(below);
                    continue;
                }
                Value::Object(inner) if is_sorted => self.sort(&below, inner).into(),
                Value::Number(number) if key == "version" => number.to_string().into(),
                value => value.clone(),
            };
            spec.extend(is_field.then(|| (key.clone(), value)));
        }
        spec
    }
}

fn fill_in(given: &mut Value, usual: &Value) {
    match (given, usual) {
        (Value::Object(given), Value::Object(usual)) => {
            usual.iter().for_each(|(key, value)| fill_in(given.entry(key).or_insert(Value::Null), value));
        }
        (given @ Value::Null, usual) => *given = usual.clone(),
        _ => {}
    }
}

fn complete_image(section: &mut Value, usual: &Value) {
    let is_whole = section["image"].as_str().is_some_and(|image| image.contains('/'));
    if !is_whole || !section["repository"].is_null() || !section["version"].is_null() {
        fill_in(section, usual);
    }
}

fn knows(lists: &Value, values: &Value) -> usize {
    values.as_object().into_iter().flatten().filter(|(key, _)| has(&lists["_"], key)).count()
}

/// `fields` is the first of [`CHART_FILES`].
pub fn is_values(values: &Value, fields: &Value) -> bool {
    let is_a_plugin_config = ["version", "flags", "sharing"].iter().any(|key| !values[key].is_null());
    !is_a_plugin_config
        && ["policy", "both", "operator", "agentOnly"].iter().any(|mode| knows(&fields[mode], values) > 0)
}

/// Takes the values, and [`CHART_FILES`] as JSON.
pub fn review_values(values: &Value, [fields, defaults]: &[Value; 2]) -> Vec<Remark> {
    let is_for_plugin = knows(&fields["agentOnly"], values) > knows(&fields["policy"], values);
    let is_agent_only = values["agentOnly"].as_bool().unwrap_or(is_for_plugin);
    let (mode, policy) =
        if is_agent_only { ("agentOnly", &Value::Null) } else { ("operator", &fields["policy"]) };
    let (mut sorter, mut values_in_full) =
        (Sorter { policy, chart: [&fields["both"], &fields[mode]], unknown: Vec::new() }, values.clone());
    fill_in(&mut values_in_full, &defaults[mode]);
    let mut spec = Value::from(sorter.sort("_", values_in_full.as_object().unwrap_or(&Map::new())));
    let unknown = sorter.unknown.into_iter().map(|path| Remark {
        text: format!("gpuwright would ignore {path}"),
        weight: Weight::Ignored,
        path,
    });
    if is_agent_only {
        let text = "these are values of the device plugin's chart, so install with agentOnly=true".to_owned();
        let hint = Remark { path: String::new(), weight: Weight::Different, text };
        return unknown.chain(values["agentOnly"].is_null().then_some(hint)).collect();
    }
    let sections = |kind: &str| defaults[kind].as_object().into_iter().flatten();
    for (name, usual) in sections("deployed").filter(|(name, _)| values_in_full[name]["enabled"] == true) {
        complete_image(&mut spec[name], usual);
    }
    let names_image =
        |name: &str| ["repository", "image", "version"].iter().any(|key| values[name][key].is_string());
    for (name, usual) in sections("replaced").filter(|(name, _)| names_image(name)) {
        complete_image(&mut spec[name], usual);
    }
    if let Some(driver) =
        spec["driver"].as_object_mut().filter(|driver| driver.get("enabled") == Some(&json!(true)))
    {
        complete_image(driver.entry("manager").or_insert(json!({})), &defaults["driverManager"]);
        let is_by_crd = values["driver"]["nvidiaDriverCRD"]["enabled"] == true;
        driver.extend(is_by_crd.then(|| ("useNvidiaDriverCRD".to_owned(), json!(true))));
    }
    unknown.chain(review_policy(&spec)).collect()
}
