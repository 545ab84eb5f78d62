//! What the chart's admission policies refuse.

use super::driver::DRIVER_PODS;
use super::*;

/// Checks what the admission policy refuses to a token like that of the agent's pod on the first node.
pub async fn check_agents_token(cluster: &Cluster) -> Result<()> {
    let pod = cluster
        .kubectl(
            "-n gpuwright get pods -l app=gpuwright-agent --field-selector spec.nodeName=node-1 -o \
             jsonpath={.items[0].metadata.name}",
        )
        .await?;
    cluster
        .sign_in("gpuwright", &format!("gpuwright-agent --bound-object-kind Pod --bound-object-name {pod}"))
        .await?;
    // kubectl reads before it patches.
    cluster.kubectl("create clusterrole read-status --verb get --resource nodes/status").await?;
    cluster
        .kubectl(
            "create clusterrolebinding read-status --clusterrole read-status --serviceaccount \
             gpuwright:gpuwright-agent",
        )
        .await?;
    let as_agent = async |line: &str| {
        cluster.kubectl(&format!("--kubeconfig {} {line}", cluster.path("agent.kubeconfig").display())).await
    };
    let evict = async |name: &str| {
        std::fs::write(
            cluster.path("eviction"),
            json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}).to_string(),
        )?;
        as_agent(&format!(
            "create --raw /api/v1/namespaces/default/pods/{name}/eviction?dryRun=All -f {}",
            cluster.path("eviction").display()
        ))
        .await
    };
    as_agent("label node node-1 --overwrite nvidia.com/gpu.count=9 --dry-run=server").await?;
    // How an agent of 0.1.0 keeps pods away while an upgrade stops it.
    as_agent("taint node node-1 gpuwright.dev/changing:NoSchedule --dry-run=server").await?;
    // What it puts back on a Node that has registered again.
    as_agent("label node node-1 gpuwright.dev/layout=a --dry-run=server").await?;
    as_agent("annotate node node-1 gpuwright.dev/cordon=GPU-a --dry-run=server").await?;
    let own_deletion = as_agent(&format!("-n gpuwright delete pod {pod} --dry-run=server")).await;
    assert!(own_deletion.is_err_and(|refusal| refusal.to_string().contains("only DCGM's pods")));
    evict("train").await?;
    assert!(
        evict("vm").await.is_err_and(|refusal| refusal.to_string().contains("only the pods of its own node"))
    );
    let many_classes: Vec<_> =
        (0..49).map(|number| format!("gpuwright.dev/dra.mig-1g.{number}gb=true")).collect();
    let many_classes = format!("label node node-1 {}", many_classes.join(" "));
    let create_slice = |name: &str, pool: &str| {
        let pool_spec = json!({"name": pool, "generation": 1, "resourceSliceCount": 1});
        let spec = json!({"driver": "gpu.nvidia.com", "nodeName": "node-1", "pool": pool_spec});
        let slice = json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceSlice", "metadata": {"name": name}, "spec": spec});
        let path = cluster.path(&format!("{name}.{pool}"));
        std::fs::write(&path, slice.to_string())?;
        anyhow::Ok(format!("create --dry-run=server --validate=false -f {}", path.display()))
    };
    // Kubernetes 1.30 has no ResourceSlices.
    if cluster.kubectl("get resourceslices").await.is_ok() {
        as_agent(&create_slice("node-1-gpuwright-007", "node-1")?).await?;
        for (name, pool) in [("node-2-gpuwright-000", "node-1"), ("node-1-gpuwright-007", "node-2")] {
            let outcome = as_agent(&create_slice(name, pool)?).await;
            assert!(outcome.is_err_and(|refusal| refusal.to_string().contains("own node's pool")));
        }
    }
    for (line, cause) in [
        (many_classes.as_str(), "at most 48 DeviceClasses"),
        ("label node node-2 --overwrite nvidia.com/gpu.count=9", "only the Node that its pod runs on"),
        ("label node node-1 node-role.kubernetes.io/control-plane=", "the label node-role"),
        ("label node node-1 --overwrite nvidia.com/mig.config=other", "the label nvidia.com/mig.config"),
        ("label node node-1 kubernetes.io/os-", "the label kubernetes.io/os"),
        ("taint node node-1 other:NoSchedule", "only its own taints"),
        ("taint node node-1 gpuwright.dev/changing:NoExecute", "only its own taints"),
        ("annotate node node-1 --overwrite gpuwright.dev/evict=true", "only labels, taints and the status"),
        ("annotate node node-1 other=x", "only labels, taints and the status"),
        (r#"patch node node-1 -p {"spec":{"unschedulable":true}}"#, "only labels, taints and the status"),
        (
            r#"patch node node-1 --subresource status -p {"status":{"allocatable":{"cpu":"99"}}}"#,
            "only its own conditions",
        ),
        (
            r#"patch node node-1 --subresource status -p {"status":{"conditions":[{"type":"Ready","status":"False"}]}}"#,
            "only its own conditions",
        ),
    ] {
        let outcome = as_agent(line).await;
        assert!(
            outcome.as_ref().is_err_and(|refusal| refusal.to_string().contains(cause)),
            "{line}: {outcome:?}"
        );
    }
    Ok(())
}

/// Checks what the admission policy refuses to the tokens of the first node's driver pod and of the operator.
pub async fn check_driver_and_operator_tokens(cluster: &Cluster) -> Result<()> {
    cluster.add_nodes(["other".to_owned()], &json!({"metadata": {}})).await?;
    let pod =
        cluster.kubectl(&format!("get pods {DRIVER_PODS} -o jsonpath={{.items[0].metadata.name}}")).await?;
    cluster.kubectl("create clusterrole read-nodes --verb get --resource nodes").await?;
    cluster
        .kubectl(
            "create clusterrolebinding read-nodes --clusterrole read-nodes --group system:serviceaccounts",
        )
        .await?;
    let driver = format!("gpuwright-driver --bound-object-kind Pod --bound-object-name {pod}");
    let cordon = |node: &str| format!(r#"patch node {node} -p {{"spec":{{"unschedulable":true}}}}"#);
    for (account, line, refusal) in [
        (driver.as_str(), "label node node-1 --overwrite nvidia.com/gpu.deploy.dcgm=paused", None),
        (&driver, &cordon("node-1"), None),
        (&driver, &cordon("other"), Some("only the Node that it runs on")),
        (&driver, "label node node-1 node-role.kubernetes.io/control-plane=", Some("only its own labels")),
        (&driver, "taint node node-1 other:NoExecute", Some("only its own labels and annotations")),
        ("gpuwright-operator", &cordon("other"), None),
        (
            "gpuwright-operator",
            "label node other node-role.kubernetes.io/control-plane=",
            Some("only its own labels"),
        ),
    ] {
        cluster.sign_in("gpuwright", account).await?;
        let kubeconfig = cluster.path("agent.kubeconfig");
        let outcome =
            cluster.kubectl(&format!("--kubeconfig {} {line} --dry-run=server", kubeconfig.display())).await;
        match (outcome, refusal) {
            (Ok(_), None) => {}
            (Err(error), Some(cause)) if error.to_string().contains(cause) => {}
            (outcome, _) => panic!("{account}: {line}: {outcome:?}"),
        }
    }
    cluster.kubectl("delete node other").await?;
    Ok(())
}
