//! Our chart beside NVIDIA's, on other people's values.

use gpuwright_formats::helm::{Chart, Mode};
use gpuwright_formats::{Kind, documents};
use gpuwright_operator::{ClusterFacts, Operand, Platform, Policy, RenderInputs, Runtime, Settings};

use super::*;

/// The path and the value of each field that holds no others.
fn leaves(path: &str, value: &Value) -> Vec<(String, Value)> {
    match value {
        Value::Object(fields) => {
            fields.iter().flat_map(|(key, inner)| leaves(&format!("{path}/{key}"), inner)).collect()
        }
        leaf => vec![(path.to_owned(), leaf.clone())],
    }
}

/// The objects that our operator makes of a policy.
fn operands(spec: &Value) -> Vec<Value> {
    let mut spec = spec.clone();
    // NVIDIA's chart names itself in these.
    if let Some(Value::Object(labels)) = spec.pointer_mut("/daemonsets/labels") {
        labels.retain(|key, _| !["helm.sh/chart", "app.kubernetes.io/managed-by"].contains(&key.as_str()));
    }
    let settings = Settings { image: "gpuwright:1".to_owned(), ..Settings::default() };
    let kernel = (spec["driver"]["usePrecompiled"] == true).then(|| "6.8".to_owned());
    let mut facts = ClusterFacts::default();
    facts.has_real_gpus = true;
    facts.runtimes.insert(Runtime::Containerd, String::new());
    facts
        .platforms
        .insert(Platform { distribution: "ubuntu".to_owned(), os: "ubuntu24.04".to_owned(), kernel }, 1);
    let inputs = RenderInputs { settings: &settings, facts, only_managed_nodes: false };
    gpuwright_operator::render(&Policy::read(&spec, &settings), &inputs)
        .objects
        .iter()
        .map(Operand::to_json)
        .collect()
}

/// NVIDIA's policy without the differences that docs/reference/differences.md lists.
fn without_known_differences(value: &mut Value) {
    let Value::Object(fields) = value else { return };
    if let Some(Value::Object(validator)) = fields.get_mut("validator") {
        validator.remove("version");
    }
    for variable in fields.get_mut("env").and_then(Value::as_array_mut).into_iter().flatten() {
        match variable.get_mut("value") {
            Some(value @ Value::Null) => *value = json!(""),
            Some(value) if !value.is_string() => *value = value.to_string().into(),
            _ => {}
        }
    }
    fields.values_mut().for_each(without_known_differences);
}

fn differences(ours: &Value, theirs: &Value) -> Vec<String> {
    let theirs = &mut theirs.clone();
    without_known_differences(theirs);
    let theirs = &*theirs;
    let mut found = Vec::new();
    // No operand shows these.
    for (path, other) in leaves("/driver/upgradePolicy", &theirs["driver"]["upgradePolicy"]) {
        let usual = if path.ends_with("waitForCompletion/timeoutSeconds") { json!(0) } else { json!(300) };
        if ours.pointer(&path).is_none() && ![Value::Null, json!(false), usual].contains(&other) {
            found.push(format!("{path} is absent, not {other}"));
        }
    }
    for (path, own) in leaves("", ours) {
        // A field that NVIDIA's chart drops shows in the operands, if it matters.
        if let Some(other) = theirs.pointer(&path).filter(|other| **other != own && !other.is_null()) {
            found.push(format!("{path} is {own}, not {other}"));
        }
    }
    let [ours, theirs] = [ours, theirs].map(|spec| {
        leaves(
            "",
            &operands(spec)
                .into_iter()
                .enumerate()
                .map(|(index, object)| (index.to_string(), object))
                .collect(),
        )
    });
    found.extend(
        ours.iter().filter(|leaf| !theirs.contains(leaf)).map(|(path, _)| format!("only our operand {path}")),
    );
    found.extend(
        theirs
            .iter()
            .filter(|leaf| !ours.contains(leaf))
            .map(|(path, _)| format!("only their operand {path}")),
    );
    found
}

#[test]
#[ignore = "needs NVIDIA_CHART and NVIDIA_VALUES"]
fn optional_both_charts_render_the_same_policy_and_nvidias_defaults_pass_a_strict_check() {
    let [nvidias, folder] = ["NVIDIA_CHART", "NVIDIA_VALUES"].map(|name| std::env::var(name).expect(name));
    let defaults = Path::new(&nvidias).join("values.yaml");
    assert!(severity(&fs::read_to_string(&defaults).unwrap()) < Some(Severity::Warning));

    let mut compared = 0;
    let mut failures = Vec::new();
    for path in fs::read_dir(folder).unwrap().map(|file| file.unwrap().path()).chain([defaults]) {
        for document in documents(&Source::read(&path).unwrap()) {
            let Some(Kind::Values(origin)) = document.kind else { continue };
            let values = document.json();
            if origin.chart.unwrap_or_else(|| Chart::get().infer_mode(&values)) != Mode::Operator {
                continue;
            }
            let Ok(theirs) = render_chart(&nvidias, &values.to_string(), "") else { continue };
            let found = match render_chart(&chart(), &values.to_string(), "--set agentOnly=false") {
                Ok(ours) => differences(ours.spec(), theirs.spec()),
                Err(error) => vec![error],
            };
            failures.extend(found.into_iter().map(|text| format!("{}: {text}", path.display())));
            compared += 1;
        }
    }
    assert!(failures.is_empty() && compared > 1, "{}", failures.join("\n"));
    eprintln!("compared {compared} sets of values");
}
