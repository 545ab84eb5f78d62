//! The operands of NVIDIA's images, on a real API server.

use std::collections::BTreeMap;

use gpuwright_api::{DRIVER_APP, DRIVER_LABEL, UPGRADE_STATE_LABEL};
use serde_json::Value;

use super::operator::{POLICY, add_node, has_event, with_operator_role};
use super::*;

const NFD: &str = "feature.node.kubernetes.io";

pub fn os(id: &str, version: &str) -> Value {
    json!({
        format!("{NFD}/system-os_release.ID"): id,
        format!("{NFD}/system-os_release.VERSION_ID"): version,
        format!("{NFD}/kernel-version.full"): "6.8.0-1-generic",
    })
}

async fn chart_spec(cluster: &Cluster, values: &Value) -> Result<Value> {
    let manifest = cluster
        .helm(&format!("template g CHART -s templates/policy.yaml {}", chart::values(cluster, values)?))
        .await?;
    std::fs::write(cluster.path("policy.yaml"), manifest)?;
    let spec = cluster
        .kubectl(&format!(
            "create --dry-run=client -o jsonpath={{.spec}} -f {}",
            cluster.path("policy.yaml").display()
        ))
        .await?;
    Ok(serde_json::from_str(&spec)?)
}

async fn objects(cluster: &Cluster, kinds: &str) -> Result<BTreeMap<String, Value>> {
    let list: Value =
        serde_json::from_str(&cluster.kubectl(&format!("-n gpuwright get {kinds} -o json")).await?)?;
    let named = |object: &Value| {
        (format!("{}/{}", object["kind"], object["metadata"]["name"]).replace('"', ""), object.clone())
    };
    Ok(list["items"].as_array().unwrap().iter().map(named).collect())
}

/// Waits until the driver DaemonSets are these, each as `ending of its name=its tag`.
async fn has_drivers(cluster: &Cluster, expected: &str) -> Result<()> {
    let mut seen = String::new();
    let check = async || {
        let all = objects(cluster, "daemonsets -l app=nvidia-driver-daemonset").await?;
        let describe = |(name, daemonset): (&String, &Value)| {
            let image = daemonset["spec"]["template"]["spec"]["containers"][0]["image"].as_str().unwrap();
            format!(
                "{}={}",
                &name["DaemonSet/".len() + DRIVER_APP.len()..],
                image.rsplit(':').next().unwrap()
            )
        };
        seen = all.iter().map(describe).collect::<Vec<_>>().join(" ");
        Ok((seen == expected).then_some(()))
    };
    cluster.until(expected, check).await.map_err(|error| error.context(seen))
}

#[test]
#[ignore = "needs the test cluster"]
fn each_os_keeps_its_own_image_and_a_node_or_a_field_that_cannot_be_served_holds_up_nothing_else()
-> Result<()> {
    with_operator_role(async |cluster| {
        let mut pooled = os("sles", "15.6");
        pooled["run.ai/simulated-gpu-node-pool"] = json!("default");
        for (name, labels) in [
            ("a", os("ubuntu", "24.04")),
            ("b", os("ubuntu", "24.04")),
            ("c", os("rhel", "9.4")),
            ("blank", json!({})),
            ("pooled", pooled),
        ] {
            add_node(cluster, name, labels).await?;
            cluster.relabel(name, json!({"nvidia.com/gpu.deploy.driver": "true"})).await?;
        }
        let mut spec = chart_spec(cluster, &json!({"driver": {"version": 580}})).await?;
        cluster.set_policy(POLICY, spec.clone()).await?;
        let mut operator = cluster.start_operator("one")?;
        has_drivers(cluster, "=580-ubuntu24.04 -rhel9=580-rhel9").await?;
        has_event(cluster, "Node blank: it gets no driver without the label").await?;
        cluster
            .wait_for_node("c", "its DaemonSet", |node| {
                node.label(DRIVER_LABEL) == Some("nvidia-driver-daemonset-rhel9")
            })
            .await?;
        assert_eq!(cluster.view_of("pooled").await?.label(DRIVER_LABEL), None);

        // The majority changes, a node's facts go missing, and the operator restarts.
        let written = cluster.writes(&["daemonsets", "services", "runtimeclasses"]).await?;
        cluster.relabel("c", json!({format!("{NFD}/system-os_release.ID"): null})).await?;
        for name in ["d", "e", "f"] {
            add_node(cluster, name, os("rhel", "9.6")).await?;
            operator.kill().await?;
            operator = cluster.start_operator("one")?;
            cluster.wait_for_node(name, "its DaemonSet", |node| node.label(DRIVER_LABEL).is_some()).await?;
        }
        assert_eq!(
            cluster.view_of("c").await?.label(DRIVER_LABEL),
            cluster.view_of("f").await?.label(DRIVER_LABEL)
        );
        assert_eq!(cluster.writes(&["daemonsets", "services", "runtimeclasses"]).await?, written);

        cluster.kubectl("delete nodes c d e f").await?;
        for (is_precompiled, expected) in [
            (true, "-6.8.0-1-generic-ubuntu24.04=580-6.8.0-1-generic-ubuntu24.04"),
            (false, "=580-ubuntu24.04"),
        ] {
            spec["driver"]["usePrecompiled"] = json!(is_precompiled);
            cluster.set_policy(POLICY, spec.clone()).await?;
            has_drivers(cluster, expected).await?;
        }
        spec["operator"]["use_ocp_driver_toolkit"] = json!(true);
        spec["driver"]["version"] = json!("595");
        cluster.set_policy(POLICY, spec).await?;
        cluster.wait_for_policy(POLICY, "notReady", &["use_ocp_driver_toolkit is not supported"]).await?;
        has_drivers(cluster, "=580-ubuntu24.04").await?;

        cluster.apply(&service_monitor_crd()).await?;
        let check = async || {
            Ok(cluster
                .kubectl("-n gpuwright get servicemonitor nvidia-dcgm-exporter -o jsonpath={..interval}")
                .await
                .ok())
        };
        assert_eq!(cluster.until("a ServiceMonitor", check).await?, "15s");
        Ok(())
    })
}

fn service_monitor_crd() -> String {
    let schema = json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    let spec = json!({
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
        "versions": [{"name": "v1", "served": true, "storage": true, "schema": schema}],
    });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": "servicemonitors.monitoring.coreos.com"},
        "spec": spec,
    })
    .to_string()
}

#[test]
#[ignore = "needs the test cluster"]
fn nvidias_daemonset_is_taken_over_with_its_pods_running_and_each_is_replaced_only_in_its_upgrade_slot()
-> Result<()> {
    on_nodes(2, async |cluster| {
        cluster.prepare_for_operator().await?;
        // In the second node's OS its one image would be wrong, so that node has to change DaemonSets too.
        for (node, mut labels) in [("node-1", os("ubuntu", "24.04")), ("node-2", os("rhel", "9.4"))] {
            labels[gpuwright_testbed::NFD_GPU] = json!("true");
            labels["nvidia.com/gpu.deploy.driver"] = json!("true");
            cluster.relabel(node, labels).await?;
        }
        let labels = json!({"app": DRIVER_APP, "app.kubernetes.io/component": "nvidia-driver"});
        let pod = json!({
            "terminationGracePeriodSeconds": 1,
            "nodeSelector": {"nvidia.com/gpu.deploy.driver": "true"},
            "containers": [{"name": "c", "image": "localhost/busybox:1"}],
        });
        let spec = json!({
            "selector": {"matchLabels": {"app": DRIVER_APP}},
            "template": {"metadata": {"labels": labels}, "spec": pod},
        });
        let manifest = json!({
            "apiVersion": "apps/v1",
            "kind": "DaemonSet",
            "metadata": {"name": DRIVER_APP, "namespace": "gpuwright"},
            "spec": spec,
        });
        cluster.apply(&manifest.to_string()).await?;
        cluster
            .kubectl("-n gpuwright rollout status daemonset/nvidia-driver-daemonset --timeout 90s")
            .await?;
        let theirs = async || {
            cluster
                .kubectl(
                    "-n gpuwright get pods -l app=nvidia-driver-daemonset,!gpuwright.dev/operand -o \
                     jsonpath={..nodeName}{..deletionTimestamp}",
                )
                .await
        };
        let both = theirs().await?;

        let mut spec =
            chart_spec(cluster, &json!({"toolkit": {"enabled": false}, "dcgmExporter": {"enabled": false}}))
                .await?;
        spec["driver"]["upgradePolicy"]["autoUpgrade"] = json!(false);
        cluster.set_policy(POLICY, spec.clone()).await?;
        let _operator = cluster.start_operator("one")?;
        cluster
            .wait_for_policy(
                POLICY,
                "notReady",
                &["Node node-1: its driver pod is outdated", "Node node-2: its driver pod is outdated"],
            )
            .await?;
        assert_eq!(theirs().await?, both);

        // No image can be pulled here, so each node keeps its slot for good.
        for (allowed, node, left) in [(1, "node-1", "node-2"), (2, "node-2", "")] {
            spec["driver"]["upgradePolicy"] =
                json!({"autoUpgrade": true, "maxParallelUpgrades": allowed, "maxUnavailable": "100%"});
            cluster.set_policy(POLICY, spec.clone()).await?;
            cluster
                .wait_for_policy(
                    POLICY,
                    "notReady",
                    &[&format!(
                        "Node {node}: its driver upgrade is in pod-restart-required: the driver's pod"
                    )],
                )
                .await?;
            cluster.until("its old pod to go", async || Ok((theirs().await? == left).then_some(()))).await?;
        }
        let assigned = cluster.kubectl("get nodes -o jsonpath={..labels.gpuwright\\.dev/driver}").await?;
        assert_eq!(assigned, "nvidia-driver-daemonset nvidia-driver-daemonset-rhel9");

        spec["driver"]["upgradePolicy"]["autoUpgrade"] = json!(false);
        cluster.set_policy(POLICY, spec).await?;
        for node in ["node-1", "node-2"] {
            cluster
                .wait_for_node(node, "the end of its upgrade", |node| {
                    node.label(UPGRADE_STATE_LABEL).is_none()
                })
                .await?;
        }
        assert_eq!(cluster.kubectl("get nodes -o jsonpath={..unschedulable}").await?, "");
        Ok(())
    })
}

/// Each leaf by its path. Items go by name or by mount path, and a mount's volume stands in for its name.
fn leaves(path: String, value: &Value, volumes: &Value, all: &mut BTreeMap<String, Value>) {
    match value {
        Value::Object(fields) => {
            let volumes = fields.get("volumes").unwrap_or(volumes);
            for (key, value) in fields.iter().filter(|(key, _)| *key != "volumes") {
                let is_mount = key == "name" && fields.contains_key("mountPath");
                let volume = volumes.as_array().into_iter().flatten().find(|volume| volume["name"] == *value);
                if is_mount && let Some(Value::Object(volume)) = volume {
                    for (key, value) in volume.iter().filter(|(key, _)| *key != "name") {
                        leaves(format!("{path}.{key}"), value, volumes, all);
                    }
                } else {
                    leaves(format!("{path}.{key}"), value, volumes, all);
                }
            }
        }
        Value::Array(items) if items.iter().all(|item| item["name"].is_string()) => {
            for item in items {
                let key = item["mountPath"].as_str().or(item["name"].as_str()).unwrap();
                leaves(format!("{path}[{key}]"), item, volumes, all);
            }
        }
        _ => {
            all.insert(path, value.clone());
        }
    }
}

/// Parts of the paths at which we differ on purpose. docs/reference/driver.md says why.
const DELIBERATE: [&str; 21] = [
    "initContainers[gpuwright-",
    "-validation]",
    "metadata.labels.gpuwright.dev/",
    "nodeSelector.gpuwright.dev/driver",
    "nodeSelector.feature.node.kubernetes.io/kernel-version.full",
    ".affinity.",
    ".tolerations",
    ".serviceAccount",
    ".automountServiceAccountToken",
    "env[DRIVER_CONFIG_DIGEST].value",
    "env[NVIDIA_RUNTIME_SET_AS_DEFAULT].value",
    ".exec.command",
    ".readinessProbe.",
    "toolkit-ctr].args",
    "nvidia-fs-ctr].args",
    "nvidia-fs-ctr].command",
    "gdrcopy-ctr].args",
    "gdrcopy-ctr].command",
    "volumeMounts[/gpuwright]",
    "volumeMounts[/bin/entrypoint.sh]",
    "volumeMounts[/usr/local/bin/startup-probe.sh]",
];

#[test]
#[ignore = "needs the test cluster, NVIDIA_GPU_OPERATOR and NVIDIA_POLICY_CRD"]
fn optional_nvidias_operator_renders_the_same_pods_and_either_takes_over_from_the_other() -> Result<()> {
    const KINDS: &str = "daemonsets,services,servicemonitors,runtimeclasses";
    let everything = json!({
        "hostPaths": {
            "rootFS": "/sysroot",
            "driverInstallDir": "/opt/driver",
            "kubeletRootDir": "/data/kubelet",
        },
        "daemonsets": {
            "labels": {"team": "ml"},
            "annotations": {"a": "b"},
            "priorityClassName": "high",
            "rollingUpdate": {"maxUnavailable": "2"},
        },
        "driver": {
            "kernelModuleType": "open",
            "rdma": {"enabled": true, "useHostMofed": true},
            "kernelModuleConfig": {"name": "one"},
            "repoConfig": {"configMapName": "two"},
            "certConfig": {"name": "three"},
            "licensingConfig": {"secretName": "secret"},
            "virtualTopology": {"config": "four"},
            "secretEnv": "secret",
            "env": [{"name": "A", "value": "b"}],
            "args": ["init", "-a"],
            "resources": {"limits": {"memory": "4Gi"}},
            "imagePullSecrets": ["secret"],
            "startupProbe": {"periodSeconds": 3},
            "manager": {"env": [{"name": "ENABLE_AUTO_DRAIN", "value": "true"}]},
        },
        "gds": {"enabled": true}, "gdrcopy": {"enabled": true, "env": [{"name": "C", "value": "d"}]},
        "toolkit": {"installDir": "/opt/toolkit", "env": [
            {"name": "CONTAINERD_CONFIG", "value": "/var/lib/rancher/k3s/agent/etc/containerd/config.toml"},
            {"name": "CONTAINERD_SOCKET", "value": "/run/k3s/containerd/containerd.sock"},
            {"name": "RUNTIME_CONFIG_SOURCE", "value": "command,file=/etc/x.toml"},
        ]},
        "dcgm": {"enabled": true, "args": ["-n"]},
        "dcgmExporter": {
            "config": {"name": "four"},
            "enablePodLabels": true,
            "enablePodUID": true,
            "podLabelAllowlistRegex": ["^a", "^b"],
            "hostPID": true,
            "hostNetwork": true,
            "hpcJobMapping": {"enabled": true},
            "annotations": {"e": "f"},
            "service": {"internalTrafficPolicy": "Local"},
            "serviceMonitor": {"honorLabels": true, "additionalLabels": {"release": "p"}},
        },
    });
    let cases = [
        (("ubuntu", "24.04"), "containerd", json!({})),
        (("ubuntu", "22.04"), "containerd", everything),
        (
            ("rhel", "9.4"),
            "containerd",
            json!({"cdi": {"enabled": false}, "operator": {"runtimeClass": "gpu"}}),
        ),
        (("rhel", "9.4"), "cri-o", json!({"cdi": {"enabled": false}})),
        (("sles", "15.6"), "cri-o", json!({})),
        (
            ("sles", "15.6"),
            "containerd",
            json!({"driver": {"usePrecompiled": true, "version": 580}, "cdi": {"nriPluginEnabled": true}}),
        ),
    ];
    let program = std::env::var("NVIDIA_GPU_OPERATOR")?;
    let crds = std::path::PathBuf::from(std::env::var("NVIDIA_POLICY_CRD")?);
    with_operator_role(async |cluster| {
        cluster
            .kubectl(&format!(
                "apply --server-side --force-conflicts -f {}",
                crds.parent().unwrap().display()
            ))
            .await?;
        cluster.apply(&service_monitor_crd()).await?;
        cluster.kubectl("-n gpuwright create secret generic secret").await?;
        for name in ["one", "two", "three", "four"] {
            cluster
                .kubectl(&format!(
                    "-n gpuwright create configmap {name} --from-literal {name}=1 --from-literal \
                     dcgm-metrics.csv=2"
                ))
                .await?;
        }
        let mut compared = 0;
        let mut differences = Vec::new();
        for (number, ((id, version), runtime, mut values)) in cases.into_iter().enumerate() {
            cluster.kubectl(&format!("-n gpuwright delete nodes,clusterpolicies,{KINDS} --all")).await?;
            add_node(cluster, "gpu", os(id, version)).await?;
            cluster.kubectl(&format!(r#"patch node gpu --subresource status -p {{"status":{{"nodeInfo":{{"containerRuntimeVersion":"{runtime}://1"}}}}}}"#)).await?;
            for section in ["devicePlugin", "gfd", "migManager", "validator"] {
                values[section]["version"] = json!("1");
            }
            cluster.set_policy(POLICY, chart_spec(cluster, &values).await?).await?;
            let run_theirs = async || {
                let mut command = tokio::process::Command::new(&program);
                command
                    .env("KUBECONFIG", cluster.path("kubeconfig"))
                    .env("OPERATOR_NAMESPACE", "gpuwright")
                    .kill_on_drop(true);
                cluster.kubectl(r#"patch clusterpolicy cluster-policy --subresource status --type merge -p {"status":{"state":"ignored","conditions":null}}"#).await?;
                let mut operator = command
                    .stderr(std::fs::File::create(cluster.path("log/gpuwright-theirs.log"))?)
                    .spawn()?;
                let check = async || {
                    let status = cluster.policies().get(POLICY).await?.data["status"].to_string();
                    Ok((status.contains("Reconciled") || status.contains("OperandNotReady")).then_some(()))
                };
                cluster.until("NVIDIA's operator", check).await?;
                operator.kill().await?;
                objects(cluster, KINDS).await
            };
            let theirs = run_theirs().await?;
            let operator = cluster.start_operator("one")?;
            cluster.wait_for_policy(POLICY, "notReady", &["OperandNotReady", "gpuwright-agent"]).await?;
            operator.terminate().await?;
            // As its controller would. NVIDIA's operator deletes one for a kernel if it wants no pod.
            let wants_one = r#"--subresource status --type merge -p {"status":{"desiredNumberScheduled":1}}"#;
            for name in objects(cluster, "daemonsets -l app=nvidia-driver-daemonset").await?.keys() {
                cluster.kubectl(&format!("-n gpuwright patch {name} {wants_one}")).await?;
            }
            let ours = objects(cluster, &format!("{KINDS} -l gpuwright.dev/operand")).await?;
            let theirs_again = run_theirs().await?;
            for (name, object) in ours.iter().filter(|(name, _)| !name.contains("gpuwright")) {
                assert_eq!(
                    [&theirs, &theirs_again].map(|all| &all[name]["metadata"]["uid"]),
                    [&object["metadata"]["uid"]; 2],
                    "{name}"
                );
                assert_eq!(
                    theirs_again[name]["spec"]["template"], theirs[name]["spec"]["template"],
                    "{name}"
                );
                let [left, right] = [&theirs[name], object].map(|object| {
                    let mut all = BTreeMap::new();
                    leaves(name.clone(), &object["spec"], &Value::Null, &mut all);
                    all
                });
                let paths: std::collections::BTreeSet<_> = left.keys().chain(right.keys()).collect();
                for path in
                    paths.into_iter().filter(|path| !DELIBERATE.iter().any(|part| path.contains(part)))
                {
                    compared += 1;
                    let theirs = left.get(path);
                    let ours = right.get(path);
                    if theirs != ours {
                        differences.push(format!("{number} {path}: theirs {theirs:?}, ours {ours:?}"));
                    }
                }
            }
        }
        println!("{compared} fields compared");
        assert!(differences.is_empty() && compared > 1000, "{}", differences.join("\n"));
        Ok(())
    })
}
