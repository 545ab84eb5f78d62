//! The operator on a real API server, under the chart's role. Its nodes have no kubelet, and no controller runs.

use std::cell::RefCell;

use futures::StreamExt;
use gpuwright_testbed::{NFD_GPU, on_host_driver};
use kube::ResourceExt;
use kube::api::{DeleteParams, Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use serde_json::Value;

use super::*;

pub const POLICY: &str = "cluster-policy";
const PLUGIN: &str = "nvidia.com/gpu.deploy.device-plugin";
const VFIO: &str = "nvidia.com/gpu.deploy.vfio-manager";
const WRITTEN: [&str; 4] = ["events", "daemonsets", "configmaps", "clusterpolicies"];

pub fn with_operator_role(test: impl AsyncFnOnce(&Cluster) -> Result<()> + Send) -> Result<()> {
    on_nodes(0, async |cluster| {
        cluster.prepare_for_operator().await?;
        test(cluster).await
    })
}

pub async fn add_node(cluster: &Cluster, name: &str, mut labels: Value) -> Result<()> {
    labels[NFD_GPU] = json!("true");
    cluster.add_nodes([name.to_owned()], &json!({"metadata": {"labels": labels}})).await
}

async fn has(cluster: &Cluster, node: &str, label: &str) -> Result<gpuwright_agent::NodeView> {
    cluster.wait_for_node(node, label, |view| view.label(label) == Some("true")).await
}

/// Returns once a new operator has read the cluster and acted on it.
async fn wait_for_label_repair(cluster: &Cluster, node: &str) -> Result<()> {
    const CLIENT: &str = "nvidia.com/gpu.deploy.client";
    cluster.relabel(node, json!({CLIENT: null})).await?;
    has(cluster, node, CLIENT).await?;
    Ok(())
}

async fn writes_by_resource(cluster: &Cluster) -> Result<Vec<(&'static str, u64)>> {
    let mut counts = Vec::new();
    for resource in WRITTEN {
        counts.push((resource, cluster.writes(&[resource]).await?));
    }
    Ok(counts)
}

pub async fn has_event(cluster: &Cluster, text: &str) -> Result<()> {
    cluster
        .until(text, async || {
            Ok(cluster
                .kubectl("get events -o jsonpath={.items[*].message}")
                .await?
                .contains(text)
                .then_some(()))
        })
        .await
}

/// Marks the DaemonSets as rolled out, as the DaemonSet controller would.
async fn settle_daemonsets(cluster: &Cluster) -> Result<()> {
    for name in ["gpuwright-agent", "gpuwright-mps"] {
        let patch = r#"{"status":{"observedGeneration":99,"desiredNumberScheduled":1,"numberAvailable":1,"updatedNumberScheduled":1}}"#;
        let line =
            format!("-n gpuwright patch daemonset {name} --subresource status --type merge -p {patch}");
        cluster.until(name, async || Ok(cluster.kubectl(&line).await.ok())).await?;
    }
    Ok(())
}

#[test]
#[ignore = "needs the test cluster"]
fn the_default_workload_is_never_lost_whatever_comes_first_and_across_restarts() -> Result<()> {
    with_operator_role(async |cluster| {
        let wrong = RefCell::new(Vec::new());
        let watch =
            watcher(cluster.nodes(), watcher::Config::default()).applied_objects().for_each(async |node| {
                let node = node.unwrap();
                wrong.borrow_mut().extend(
                    node.labels()
                        .keys()
                        .filter(|key| key.ends_with(".driver") || *key == PLUGIN)
                        .map(|key| format!("{key} on {}", node.name_any())),
                );
            });
        let spec = on_host_driver(
            json!({"sandboxWorkloads": {"enabled": true, "defaultWorkload": "vm-passthrough"}}),
        );
        let scenario = async {
            for order in ["pno", "pon", "npo", "nop", "opn", "onp"] {
                let mut operator = None;
                cluster.kubectl(&format!("delete clusterpolicy {POLICY} --ignore-not-found")).await?;
                for step in order.chars() {
                    match step {
                        'p' => cluster.set_policy(POLICY, spec.clone()).await?,
                        'n' => add_node(cluster, order, json!({})).await?,
                        _ => operator.insert(cluster.start_operator("one")?).logs("now leads").await?,
                    }
                }
                has(cluster, order, VFIO).await?;
            }
            let mut operator = cluster.start_operator("one")?;
            settle_daemonsets(cluster).await?;
            cluster.wait_for_policy(POLICY, "ready", &["Reconciled", "all 6 GPU nodes"]).await?;
            // The status is not the last write of a pass.
            wait_for_label_repair(cluster, "pno").await?;
            let before = (writes_by_resource(cluster).await?, cluster.writes(&["nodes"]).await? + 2 * 30);
            for round in 0..30 {
                if round % 2 == 0 {
                    operator.kill().await?
                } else {
                    operator.terminate().await?
                };
                operator = cluster.start_operator("one")?;
                wait_for_label_repair(cluster, "pno").await?;
            }
            assert_eq!((writes_by_resource(cluster).await?, cluster.writes(&["nodes"]).await?), before);
            assert_eq!(*wrong.borrow(), [""; 0]);

            // The watch does catch a label that is held for a moment.
            cluster.relabel("pno", json!({PLUGIN: "true"})).await?;
            cluster.until("the watch to notice", async || Ok(wrong.borrow().first().cloned())).await?;
            Ok(())
        };
        tokio::select! {
            () = watch => anyhow::bail!("the watch ended"),
            outcome = scenario => outcome,
        }
    })
}

#[test]
#[ignore = "needs the test cluster"]
fn others_writes_and_opt_outs_survive_drift_is_repaired_and_deleted_nodes_leave_nothing() -> Result<()> {
    with_operator_role(async |cluster| {
        let _operator = cluster.start_operator("one")?;
        add_node(cluster, "busy", json!({PLUGIN: "false"})).await?;
        let annotate = async {
            for number in 0..100 {
                let patch =
                    Patch::Merge(json!({"metadata": {"annotations": {format!("other/{number}"): "x"}}}));
                cluster.nodes().patch("busy", &PatchParams::default(), &patch).await?;
            }
            Ok(())
        };
        tokio::try_join!(annotate, cluster.set_policy(POLICY, on_host_driver(json!({}))))?;
        let settled = has(cluster, "busy", "nvidia.com/gpu.deploy.driver").await?.labels;
        assert_eq!(
            cluster
                .nodes()
                .get("busy")
                .await?
                .annotations()
                .keys()
                .filter(|key| key.starts_with("other/"))
                .count(),
            100
        );

        cluster.relabel("busy", json!({NFD_GPU: null})).await?;
        wait_for_label_repair(cluster, "busy").await?;
        cluster.relabel("busy", json!({NFD_GPU: "true"})).await?;
        assert_eq!(settled[PLUGIN].as_str(), "false");
        assert_eq!(cluster.view_of("busy").await?.labels, settled);

        settle_daemonsets(cluster).await?;
        let pod = async || {
            cluster
                .kubectl(
                    "-n gpuwright get daemonset gpuwright-agent --ignore-not-found -o \
                     jsonpath={.spec.template.spec}",
                )
                .await
        };
        let original = pod().await?;
        for damage in [
            "set image daemonset/gpuwright-agent agent=other",
            r#"patch daemonset gpuwright-agent -p {"spec":{"template":{"spec":{"runtimeClassName":"nvidia"}}}}"#,
            r#"patch daemonset gpuwright-agent -p {"spec":{"template":{"spec":{"hostPID":null}}}}"#,
            "delete daemonset gpuwright-agent",
        ] {
            cluster.kubectl(&format!("-n gpuwright {damage}")).await?;
            cluster.until(damage, async || Ok((pod().await? == original).then_some(()))).await?;
        }
        cluster.kubectl("-n gpuwright rollout restart daemonset/gpuwright-agent").await?;

        let names = || (0..200).map(|number| format!("spot-{number}"));
        cluster.add_nodes(names(), &json!({"metadata": {"labels": {NFD_GPU: "true"}}})).await?;
        settle_daemonsets(cluster).await?;
        cluster.wait_for_policy(POLICY, "ready", &["all 201 GPU nodes"]).await?;
        for name in names() {
            cluster.nodes().delete(&name, &DeleteParams::default()).await?;
        }
        cluster.wait_for_policy(POLICY, "ready", &["all 1 GPU nodes"]).await?;
        assert!(
            cluster
                .kubectl("-n gpuwright get daemonset gpuwright-agent -o json")
                .await?
                .contains("restartedAt")
        );
        Ok(())
    })
}

#[test]
#[ignore = "needs the test cluster"]
fn each_mistake_shows_in_the_status_and_as_an_event_while_the_other_nodes_carry_on() -> Result<()> {
    with_operator_role(async |cluster| {
        let _operator = cluster.start_operator("one")?;
        let mut spec =
            on_host_driver(json!({"sandboxWorkloads": {"enabled": true}, "psp": {"enabled": true}}));
        cluster.set_policy(POLICY, spec.clone()).await?;
        settle_daemonsets(cluster).await?;
        cluster.wait_for_policy(POLICY, "ready", &["NFDLabelsMissing", "no effect: psp"]).await?;

        spec["devicePlugin"] = json!({"config": {"name": "absent"}});
        spec["gfd"] = json!({"image": "not an image"});
        cluster.set_policy(POLICY, spec).await?;
        cluster
            .set_policy(
                "second",
                json!({"sandboxWorkloads": {"enabled": true, "defaultWorkload": "vm-vgpu"}}),
            )
            .await?;
        let rule = json!({
            "apiGroups": [""],
            "apiVersions": ["v1"],
            "operations": ["UPDATE"],
            "resources": ["nodes"],
            "resourceNames": ["locked"],
        });
        for (kind, spec) in [
            (
                "ValidatingAdmissionPolicy",
                json!({
                    "matchConstraints": {"resourceRules": [rule]},
                    "validations": [{"expression": "false"}],
                }),
            ),
            (
                "ValidatingAdmissionPolicyBinding",
                json!({"policyName": "lock", "validationActions": ["Deny"]}),
            ),
        ] {
            let manifest = json!({
                "apiVersion": "admissionregistration.k8s.io/v1",
                "kind": kind,
                "metadata": {"name": "lock"},
                "spec": spec,
            });
            cluster.apply(&manifest.to_string()).await?;
        }
        let is_locked = async || {
            cluster.kubectl("delete node locked --ignore-not-found").await?;
            add_node(cluster, "locked", json!({})).await?;
            let is_refused = cluster.relabel("locked", json!({"a": "b"})).await.is_err();
            let is_unlabelled = cluster.view_of("locked").await?.label(PLUGIN).is_none();
            Ok((is_refused && is_unlabelled).then_some(()))
        };
        cluster.until("the lock", is_locked).await?;
        add_node(cluster, "misspelt", json!({"nvidia.com/gpu.workload.config": "vm-pasthrough"})).await?;
        add_node(cluster, "valid", json!({})).await?;
        let condition = r#"{"status":{"conditions":[{"type":"GPUsConfigured","status":"False","reason":"NoDriver","message":"none"}]}}"#;
        cluster.kubectl(&format!("patch node valid --subresource status -p {condition}")).await?;
        let causes = [
            "gpuwright/absent",
            "not an image",
            "of node locked failed",
            "Node misspelt: the label",
            "Node valid: NoDriver: none",
        ];
        cluster.wait_for_policy(POLICY, "notReady", &causes).await?;
        cluster.wait_for_policy("second", "ignored", &[POLICY]).await?;
        for cause in causes.into_iter().chain(["This policy is ignored"]) {
            has_event(cluster, cause).await?;
        }
        let valid = has(cluster, "valid", PLUGIN).await?.labels;
        assert!(!cluster.view_of("misspelt").await?.labels.keys().any(|key| key.contains("deploy")));

        cluster
            .set_policy(POLICY, json!({"sandboxWorkloads": {"enabled": true, "defaultWorkload": "vm"}}))
            .await?;
        cluster.wait_for_policy(POLICY, "notReady", &["ReconcileFailed", "Nothing is changed"]).await?;
        assert_eq!(cluster.view_of("valid").await?.labels, valid);
        Ok(())
    })
}

#[test]
#[ignore = "needs the test cluster"]
fn one_operator_leads_and_none_labels_while_nvidias_holds_its_lease() -> Result<()> {
    with_operator_role(async |cluster| {
        let spec = json!({
            "holderIdentity": "theirs",
            "leaseDurationSeconds": 15,
            "renewTime": "2999-01-01T00:00:00.000000Z",
        });
        let manifest = json!({
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": "53822513.nvidia.com"},
            "spec": spec,
        });
        cluster.apply(&manifest.to_string()).await?;
        cluster.set_policy(POLICY, on_host_driver(json!({}))).await?;
        add_node(cluster, "gpu", json!({})).await?;
        let first = cluster.start_operator("first")?;
        has_event(cluster, "NVIDIA's operator (theirs)").await?;
        let second = cluster.start_operator("second")?;
        let selector = async || {
            cluster
                .kubectl(
                    "-n gpuwright get daemonset gpuwright-agent --ignore-not-found -o \
                     jsonpath={.spec.template.spec.nodeSelector}",
                )
                .await
        };
        assert_eq!(selector().await?, "");

        cluster.relabel("gpu", json!({"gpuwright.dev/managed": "true"})).await?;
        cluster
            .until("an agent for that node", async || {
                Ok(selector().await?.contains("gpuwright.dev/managed").then_some(()))
            })
            .await?;
        assert_eq!(cluster.view_of("gpu").await?.label(PLUGIN), None);
        assert_eq!(cluster.policies().get(POLICY).await?.data["status"], Value::Null);

        cluster.kubectl("delete lease 53822513.nvidia.com").await?;
        has(cluster, "gpu", PLUGIN).await?;
        assert!(!second.log().contains("now leads"));
        first.terminate().await?;
        wait_for_label_repair(cluster, "gpu").await?;
        assert!(!selector().await?.contains("managed"));
        Ok(())
    })
}

#[test]
#[ignore = "needs the test cluster and NVIDIA_CLUSTER_POLICIES"]
fn optional_every_published_policy_is_accepted_under_nvidias_crd_and_ours() -> Result<()> {
    with_operator_role(async |cluster| {
        let _operator = cluster.start_operator("one")?;
        let mut count = 0;
        add_node(cluster, "gpu", operands::os("ubuntu", "24.04")).await?;
        for crd in [format!("{}/crds", gpuwright_testbed::chart()), std::env::var("NVIDIA_POLICY_CRD")?] {
            cluster.kubectl(&format!("replace -f {crd}")).await?;
            for path in std::fs::read_dir(std::env::var("NVIDIA_CLUSTER_POLICIES")?)?
                .map(|entry| entry.unwrap().path().display().to_string())
            {
                let manifest =
                    match path {
                        _ if path.ends_with(".values.yaml") => cluster
                            .helm(&format!(
                                "template g CHART -f {path} --set driver.unknown=1 -s templates/policy.yaml"
                            ))
                            .await?,
                        _ if path.ends_with(".yaml") => std::fs::read_to_string(&path)?,
                        _ => continue,
                    };
                cluster.kubectl("delete clusterpolicies --all").await?;
                cluster.apply(&manifest).await?;
                let status = cluster.wait_for_policy(POLICY, "notReady", &["OperandNotReady"]).await?;
                println!("{path}: {}", status["conditions"][2]["message"]);
                count += 1;
            }
        }
        assert!(count >= 8);
        Ok(())
    })
}

#[test]
#[ignore = "needs the test cluster"]
fn a_node_with_device_ids_in_its_nfd_label_is_served_and_a_denied_label_holds_up_no_other() -> Result<()> {
    const DENIED: &str = "nvidia.com/gpu.deploy.dcgm";
    with_operator_role(async |cluster| {
        let rule = json!({"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["nodes"]});
        let validations = [json!({"expression": format!("!('{DENIED}' in object.metadata.labels)")})];
        for (kind, spec) in [
            (
                "ValidatingAdmissionPolicy",
                json!({"matchConstraints": {"resourceRules": [rule]}, "validations": validations}),
            ),
            (
                "ValidatingAdmissionPolicyBinding",
                json!({"policyName": "pool", "validationActions": ["Deny"]}),
            ),
        ] {
            let object = json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": {"name": "pool"}, "spec": spec});
            cluster.apply(&object.to_string()).await?;
        }
        let labels = json!({"feature.node.kubernetes.io/pci-10de_2330.present": "true"});
        cluster.add_nodes(["a".to_owned()], &json!({"metadata": {"labels": labels}})).await?;
        let attempt = format!("label node a {DENIED}=true --dry-run=server");
        cluster.until("the admission policy", async || Ok(cluster.kubectl(&attempt).await.err())).await?;

        cluster.set_policy(POLICY, on_host_driver(json!({}))).await?;
        let _operator = cluster.start_operator("one")?;
        has(cluster, "a", "nvidia.com/gpu.present").await?;
        has(cluster, "a", PLUGIN).await?;
        cluster.wait_for_policy(POLICY, "notReady", &[DENIED, "denied request"]).await?;
        Ok(())
    })
}
