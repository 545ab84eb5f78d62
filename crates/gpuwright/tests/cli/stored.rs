//! What earlier releases have stored opens whole. The agent's state and the upgrade annotation are tested in their crates.

use gpuwright_api::POLICY_KEY;
use gpuwright_api::gpu_node::NodeStatus;
use gpuwright_machine::MpsFolder;
use gpuwright_model::NodePolicy;
use serde_json::json;

use super::simulator::anonymous;
use super::*;

/// Written by the first release. These files stay as they are; a new format adds its own.
fn stored(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored").join(name)
}

fn stored_json(name: &str) -> Value {
    serde_json::from_slice(&fs::read(stored(name)).unwrap()).unwrap()
}

/// Fails unless `read` has all that `stored` has. It may have more fields.
fn assert_keeps(path: &str, stored: &Value, read: &Value) {
    match (stored, read) {
        (Value::Object(fields), _) => {
            for (key, field) in fields {
                assert_keeps(&format!("{path}.{key}"), field, &read[key]);
            }
        }
        (Value::Array(stored), Value::Array(read)) if stored.len() == read.len() => {
            for (stored, read) in stored.iter().zip(read) {
                assert_keeps(&format!("{path}[]"), stored, read);
            }
        }
        _ => assert_eq!(stored, read, "{path}"),
    }
}

#[test]
fn a_simulated_machine_and_a_capture_load() {
    let host = Host::new(A100);
    fs::copy(stored("machine-1.json"), host.path("sim/machine.json")).unwrap();
    let file: Value = serde_json::from_str(&host.read("sim/machine.json")).unwrap();
    assert_eq!(host.machine(|machine| serde_json::to_value(machine).unwrap()), file["machine"]);
    fs::copy(stored("capture-1.json"), host.path("capture.json")).unwrap();
    assert_eq!(
        anonymous(host.on_nvml("inspect -o json --sim capture.json").json()),
        anonymous(host.run("inspect -o json").json())
    );
}

#[test]
fn the_mps_files_keep_their_daemons() {
    let folder = MpsFolder { path: stored(""), roots: None };
    for name in ["mps-wanted-1.json", "mps-applied-1.json"] {
        assert_eq!(json!(folder.read(name).unwrap()), stored_json(name)["daemons"]);
    }
}

#[test]
fn the_policy_configmap_keeps_its_settings() {
    let configmap = stored_json("policy-1.json");
    let text = configmap["data"][POLICY_KEY].as_str().unwrap();
    let policy: NodePolicy = serde_json::from_str(text).unwrap();
    assert_eq!(policy.format, NodePolicy::FORMAT);
    assert_keeps("policy", &serde_json::from_str(text).unwrap(), &json!(policy));
}

#[test]
fn a_gpu_node_keeps_its_status() {
    let status = &stored_json("gpunode-v1alpha1.json")["status"];
    let read: NodeStatus = serde_json::from_value(status.clone()).unwrap();
    assert_keeps("status", status, &json!(read));
}

#[test]
fn a_gpu_layout_gives_each_gpu_the_role_that_it_gave() {
    let host = Host::new("h100-sxm-80gb:7");
    fs::copy(stored("gpulayout-v1alpha1.json"), host.path("layout.json")).unwrap();
    let offer =
        ["GH100_H100_SXM5_80GB: 1", "gpu: 1", "gpu.mps: 4", "gpu.shared: 4", "mig.edited: 7", "mig.fixed: 2"];
    let expected = offer.map(|line| format!("  nvidia.com/{line}\n")).concat();
    let plan = host.run("plan -f layout.json").ok();
    assert!(plan.contains(&expected), "{plan}");
}

#[test]
fn a_checkpoint_restores_every_placement() {
    let host = Host::new(A100);
    fs::copy(stored("checkpoint-v1.json"), host.path("old.json")).unwrap();
    host.on_nvml("mig restore --sim a100-sxm4-40gb:2 --sim-dir new -f old.json").ok();
    host.on_nvml("mig checkpoint --sim-dir new -f new.json").ok();
    assert_eq!(host.read("new.json"), host.read("old.json"));
}
