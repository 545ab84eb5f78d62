//! What Helm renders from values. These tests need the test cluster's `helm`, and start no cluster.

mod generated;
mod nvidias_chart;

use std::fs;
use std::process::Command;

use gpuwright_check::check_source;
use gpuwright_formats::{Severity, Source};
use gpuwright_testbed::{chart, repository, tools};
use serde_json::Value;

use super::*;

struct Manifest(Vec<Value>);

/// The error is Helm's message.
fn render_chart(chart: &str, values: &str, flags: &str) -> Result<Manifest, String> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("values.yaml"), values).unwrap();
    let mut helm = Command::new(tools().join("bin/helm"));
    helm.env_clear().env("HOME", folder.path()).current_dir(folder.path());
    let output = helm
        .args(["template", "g", chart, "-f", "values.yaml"])
        .args(flags.split_whitespace())
        .output()
        .unwrap();
    if !output.status.success() {
        return Err(String::from_utf8_lossy(&output.stderr).into_owned());
    }
    Ok(Manifest(serde_saphyr::from_multiple(&String::from_utf8_lossy(&output.stdout)).unwrap()))
}

fn render(values: &str) -> Manifest {
    render_chart(&chart(), values, "").unwrap()
}

impl Manifest {
    fn all<'a>(&'a self, kind: &'a str) -> impl Iterator<Item = &'a Value> {
        self.0.iter().filter(move |object| object["kind"] == kind)
    }

    /// The first object of a kind, or null.
    fn first<'a>(&'a self, kind: &'a str) -> &'a Value {
        self.all(kind).next().unwrap_or(&Value::Null)
    }

    fn spec(&self) -> &Value {
        &self.first("ClusterPolicy")["spec"]
    }

    /// The pod of the operator, or with `agentOnly` of the agent.
    fn pod(&self) -> &Value {
        let workload = self.all("Deployment").chain(self.all("DaemonSet")).next().unwrap();
        &workload["spec"]["template"]["spec"]
    }

    /// What the operator is told about the agent's pod.
    fn agent_pod(&self) -> Value {
        let variable = named(&self.pod()["containers"][0]["env"], "GPUWRIGHT_AGENT_POD");
        serde_json::from_str(variable["value"].as_str().unwrap()).unwrap()
    }
}

fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|item| item["name"] == name).unwrap_or(&Value::Null)
}

/// The most severe of what `check` finds.
fn severity(values: &str) -> Option<Severity> {
    let diagnostics = check_source(&Source::decode("values", values.as_bytes()).unwrap(), None);
    diagnostics.iter().map(|diagnostic| diagnostic.severity).max()
}

#[test]
#[ignore = "needs the test cluster"]
fn values_mean_what_they_mean_to_nvidias_chart() {
    for (values, pointer, expected) in [
        ("driver: {enabled: 'false'}", "/driver/enabled", json!(false)),
        ("driver: {usePrecompiled: 'true'}", "/driver/usePrecompiled", json!(true)),
        (
            "driver: {upgradePolicy: {maxParallelUpgrades: '2'}}",
            "/driver/upgradePolicy/maxParallelUpgrades",
            json!(2),
        ),
        ("driver: {version: 580}", "/driver/version", json!("580")),
        ("driver: {env: [{name: A, value: }]}", "/driver/env/0/value", json!("")),
        ("driver: {env: [{name: A, value: 3600000}]}", "/driver/env/0/value", json!("3600000")),
        ("driver:\n  upgradePolicy:\n    # autoUpgrade: false", "/driver/upgradePolicy", Value::Null),
        ("dcgm:\n  # enabled: true", "/dcgm/enabled", json!(false)),
        ("mig: {strategy: null}", "/mig", Value::Null),
        ("daemonsets: {labels: {a: 1}}", "/daemonsets/labels/a", json!("1")),
        ("global: {a: b}\ngpu-operator: {driver: {enabled: false}}", "/driver/enabled", json!(false)),
        ("gpu-operator: {gpu-operator: {toolkit: {enabled: false}}}", "/toolkit/enabled", json!(false)),
    ] {
        assert_eq!(render(values).spec().pointer(pointer).unwrap_or(&Value::Null), &expected, "{values}");
    }
    let without_data =
        "dcgmExporter: {config: {create: true, name: a}}\nmigManager: {config: {create: true, name: b}}";
    assert_eq!(render(without_data).first("ConfigMap"), &Value::Null);
    assert!(
        !render("driver: {enabled: 'false'}")
            .0
            .iter()
            .any(|object| object["metadata"]["name"] == "gpuwright-driver")
    );
    assert_eq!(
        render("image: {tag: 20260101}").pod()["containers"][0]["image"],
        "localhost/gpuwright:20260101"
    );
}

#[test]
#[ignore = "needs the test cluster"]
fn what_confined_or_connected_nvidias_pods_reaches_ours() {
    let terms = json!([{"matchExpressions": [{"key": "zone", "operator": "Exists"}]}]);
    let affinity = json!({"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}});
    let address = json!({"name": "KUBERNETES_SERVICE_HOST", "value": "api.example"});
    let mut values = json!({
        "node-feature-discovery": {"worker": {"nodeSelector": {"stack": true}, "affinity": affinity}},
        "operator": {"imagePullSecrets": ["regcred"], "env": [address]},
    });
    let manifest = render(&values.to_string());
    let agent = manifest.agent_pod();
    assert_eq!(agent["nodeSelector"], json!({"stack": "true"}));
    assert_eq!(agent["nodeSelectorTerms"], terms);
    assert_eq!(
        [&agent["imagePullSecrets"], &manifest.pod()["imagePullSecrets"]],
        [&json!([{"name": "regcred"}]); 2]
    );
    assert_eq!(named(&manifest.pod()["containers"][0]["env"], "KUBERNETES_SERVICE_HOST"), &address);
    values["nfd"]["enabled"] = json!(false);
    assert_eq!(render(&values.to_string()).agent_pod()["nodeSelector"], json!({}));
}

#[test]
#[ignore = "needs the test cluster"]
fn the_plugins_values_install_our_agent_alone() {
    let image = format!("localhost/gpuwright:{}", env!("CARGO_PKG_VERSION"));
    for values in [
        "gfd: {enabled: true}\nnfd: {enabled: true}",
        "image: {repository: nvcr.io/nvidia/k8s-device-plugin, tag: v0.17.0}",
        "image: {tag: v0.17.0-ubi9}\nruntimeClassName: nvidia",
        "nvidia-device-plugin: {image: {tag: latest}}",
    ] {
        let manifest = render(values);
        assert_eq!(manifest.spec(), &Value::Null, "{values}");
        assert_eq!(manifest.pod()["containers"][0]["image"], image, "{values}");
    }
    assert_eq!(render("agentOnly: false\ngfd: {enabled: true}").spec()["driver"]["enabled"], true);

    let manifest = render("migStrategy: single\nhostPaths: {kubeletRootDir: /var/lib/k0s/kubelet/}");
    let paths = ["pod-resources", "plugin-registry", "device-plugins"]
        .map(|name| named(&manifest.pod()["volumes"], name)["hostPath"]["path"].clone());
    assert_eq!(
        paths,
        [
            "/var/lib/k0s/kubelet/pod-resources",
            "/var/lib/k0s/kubelet/plugins_registry",
            "/var/lib/kubelet/device-plugins"
        ]
    );
}

#[test]
#[ignore = "needs the test cluster"]
fn gke_gets_a_quota_openshift_its_constraints_and_kai_what_it_reads() {
    let plain = render("");
    assert_eq!([plain.first("ResourceQuota"), plain.first("SecurityContextConstraints")], [&Value::Null; 2]);
    assert_eq!(plain.first("ClusterPolicy")["metadata"]["labels"]["app.kubernetes.io/version"], "v26.7.0");
    assert_eq!(plain.spec()["cdi"]["enabled"], true);

    for flags in
        ["--kube-version v1.33.1-gke.100", "--api-versions networking.gke.io/v1", "--set platform.gke=true"]
    {
        let manifest = render_chart(&chart(), "", flags).unwrap();
        let classes =
            &manifest.first("ResourceQuota")["spec"]["scopeSelector"]["matchExpressions"][0]["values"];
        let used =
            [&manifest.spec()["daemonsets"]["priorityClassName"], &manifest.pod()["priorityClassName"]];
        assert_eq!(classes, &json!(used), "{flags}");
    }
    let openshift = render_chart(&chart(), "", "--api-versions security.openshift.io/v1").unwrap();
    let users = openshift.first("SecurityContextConstraints")["users"].as_array().unwrap();
    assert!(users.contains(&json!("system:serviceaccount:default:gpuwright-agent")));
    assert!(openshift.0.iter().all(|object| !object.to_string().contains("65532")));
}

#[test]
#[ignore = "needs the test cluster"]
fn each_platforms_values_render_pass_a_strict_check_and_are_in_the_manual() {
    let page = fs::read_to_string(repository().join("docs/guides/installing.md")).unwrap();
    for file in fs::read_dir(repository().join("examples/platforms")).unwrap() {
        let path = file.unwrap().path();
        let values = fs::read_to_string(&path).unwrap();
        assert!(render(&values).spec().is_object(), "{values}");
        assert!(severity(&values) < Some(Severity::Warning), "{values}");
        assert!(page.contains(&format!("platforms/{}", path.file_name().unwrap().display())), "{values}");
    }
}
