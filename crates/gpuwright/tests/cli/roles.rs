//! `check` and `plan` on GpuLayouts, policies and values, and `doctor` on a machine.

use serde_json::json;

use super::*;

fn layout(entries: &str) -> String {
    format!(
        "apiVersion: gpuwright.dev/v1alpha1\nkind: GpuLayout\nmetadata: {{name: a}}\nspec:\n  gpus:\n{entries}"
    )
}

fn check(text: &str, flags: &str) -> Ran {
    let host = Host::new(A100);
    host.write("file.yaml", text);
    host.on_nvml(&format!("check {flags} file.yaml"))
}

#[test]
fn the_example_layout_is_sound_and_its_plan_has_every_role() {
    let host = Host::new("h100-sxm-80gb:7,l4");
    host.write("layout.yaml", include_str!("../../../../examples/layout.yaml"));
    host.on_nvml("check --strict layout.yaml").ok();
    host.run("check --strict layout.yaml").ok();
    insta::assert_snapshot!("plan_layout", host.run("plan -f layout.yaml --mig-strategy single").ok());
    let plan = host.run("plan -f layout.yaml -o json").json();
    assert_eq!(
        (&plan["gpus"][5]["outlet"], &plan["resources"]["nvidia.com/gpu.small"]),
        (&json!("passthrough"), &json!(4))
    );
    assert!(host.run("plan -f layout.yaml -o karpenter").ok().contains(r#"gpuwright.dev/layout"#));
    host.run("plan -f layout.yaml --layout other").fails(&["research"]);
    assert_eq!(host.calls(), (0, 0));
}

#[test]
fn every_fault_of_a_layout_is_reported_at_its_line() {
    let entries = "\
\x20 - {passthrough: true, mig: {1g.5gb: 1}}
  - {mig: {1G.5GB: 1}, share: {mps: 2}}
  - {share: {timeslicing: 4}, resource: gpu.small}
  - select: {index: [-1], pci: [1a:00], uuid: []}
    hidden: 'true'
";
    let ran = check(&layout(entries), "").fails(&[]);
    insta::assert_snapshot!("check_layout", ran.stderr + &ran.stdout);
}

#[test]
fn a_misspelt_or_missing_kind_is_named_as_the_cause() {
    let host = Host::new(A100);
    for (line, cause) in [("kind: gpulayout\n", "the kind \"gpulayout\""), ("", "has no kind")] {
        host.write("layout.yaml", layout("  - hidden: true").replace("kind: GpuLayout\n", line));
        host.run("plan -f layout.yaml").fails(&[cause, "should be GpuLayout"]);
    }
}

#[test]
fn a_layout_is_judged_on_the_models_that_it_implies_or_on_a_machine() {
    check(&layout("  - mig: {1g.10gb: 8}"), "").fails(&["needs 8", "file.yaml:6"]);
    check(&layout("  - {select: {product: '*L4'}, mig: {1g.10gb: 1}}"), "").fails(&["no MIG support"]);
    check(&layout("  - {}\n  - hidden: true"), "").says(&["has no effect", "file.yaml:7"]).ok();
    let on_two = |entries| check(&layout(entries), "--sim t4:2");
    on_two("  - {select: {index: [2]}, hidden: true}").says(&["matches no GPU"]).ok();
    on_two("  - {select: {index: [1, 2]}, hidden: true}").says(&["names GPU 2"]).ok();
    on_two("  - {select: {pci: ['00000000:1A:00.0']}, share: {timeSlicing: 2}}")
        .says(&["may get a shared device"])
        .ok();
    on_two("  - {select: {index: [0]}, share: {mps: 2}}").fails(&["a resource of its own"]);
}

#[test]
fn a_policy_or_values_are_told_what_would_be_refused_ignored_or_different() {
    let policy = |spec: &str| {
        format!(
            "apiVersion: nvidia.com/v1\nkind: ClusterPolicy\nspec:\n  driver: {{enabled: false}}\n  toolkit: {{enabled: false}}\n  dcgm: {{enabled: false}}\n  dcgmExporter: {{enabled: false}}\n{spec}"
        )
    };
    check(&policy("  migManager: {config: {name: elsewhere}}"), "--strict").says(&["one agent pod"]).ok();
    check(&policy("  vgpuManager: {enabled: true}"), "")
        .says(&["would ignore vgpuManager", "file.yaml:8"])
        .ok();
    check(&policy("  mig: {strategy: singel}"), "")
        .fails(&["\"singel\" is not a MIG strategy", "file.yaml:8"]);
    check("apiVersion: kyverno.io/v1\nkind: ClusterPolicy", "").fails(&["nothing that gpuwright reads"]);

    check(include_str!("../../../../charts/gpuwright/values.yaml"), "--strict").ok();
    check("driver: {version: 580, nvidiaDriverCRD: {enabled: true}}", "")
        .fails(&["useNvidiaDriverCRD is not supported"]);
    check("toolkit: {enable: false}\nccManager: {enabled: true}", "")
        .says(&["ignore toolkit.enable", "ignore ccManager"])
        .ok();
    check("migStrategy: mixed\nruntimeClassName: nvidia", "")
        .says(&["agentOnly=true", "ignore runtimeClassName"])
        .ok();
    let nested = "migManager:\n  config:\n    data:\n      config.yaml: |\n        version: v1\n        mig-configs: {a: []}";
    check(nested, "").fails(&["has no entries", "file.yaml:6"]);
}

#[test]
fn on_a_machine_the_doctor_names_each_cause_with_its_fix() {
    let host = Host::new("rtx-pro-6000-max-q");
    let line = "doctor --local --host-root-mount host --device-plugin-dir plugins --pod-resources-dir pods";
    let said = |ran: Ran, parts: &[&str]| {
        let ran = ran.fails(&[]);
        parts.iter().for_each(|part| assert!(ran.stdout.contains(part), "no {part:?} in: {}", ran.stdout));
        ran.stdout
    };
    said(
        host.on_nvml(line),
        &["(driver)", "fix: install NVIDIA's driver", "plugins/kubelet.sock", "--root-dir"],
    );

    ["plugins", "host/etc/containerd/conf.d", "host/etc/nvidia-container-runtime"]
        .iter()
        .for_each(|it| fs::create_dir_all(host.path(it)).unwrap());
    let _rival = std::os::unix::net::UnixListener::bind(host.path("plugins/nvidia-gpu.sock")).unwrap();
    host.machine(|machine| machine.gpus[0].graphics_display_mode = true);
    host.write("host/etc/containerd/config.toml", "default_runtime_name = 'runc'");
    host.write(
        "host/etc/containerd/conf.d/99-nvidia.toml",
        "default_runtime_name = \"nvidia\"\n[plugins.\"cri\".containerd.runtimes.nvidia]",
    );
    let toolkit = |text| host.write("host/etc/nvidia-container-runtime/config.toml", text);
    toolkit("#accept-nvidia-visible-devices-envvar-when-unprivileged = false");
    said(
        host.run(line),
        &["display mode", "listens on nvidia-gpu.sock", "Any pod can reach GPUs that it did not request"],
    );
    toolkit("accept-nvidia-visible-devices-envvar-when-unprivileged = false");
    assert!(!said(host.run(line), &[]).contains("isolation"));
}
