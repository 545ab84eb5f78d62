//! Captures and the `sim` commands.

use super::*;

/// An inventory without what a capture leaves out.
pub fn anonymous(mut inventory: Value) -> Value {
    for gpu in inventory["gpus"].as_array_mut().unwrap() {
        gpu["uuid"] = Value::Null;
        gpu["processes"] = Value::Null;
        for instance in gpu["instances"].as_array_mut().unwrap() {
            instance["uuid"] = Value::Null;
        }
    }
    inventory["gpus"].take()
}

#[test]
fn a_capture_holds_no_identity_changes_nothing_and_simulates_the_same_machine() {
    let host = Host::with_layout("h100-sxm-80gb,t4,gb10", "1g.20gb: 1, 1c.3g.40gb: 2").with_driver_root();
    host.run(&format!("sim hold {} --name secret", host.devices()[0])).ok();
    let before = host.machine(|machine| machine.clone());
    let capture = host.on_nvml("sim capture").ok();
    assert_eq!(host.machine(|machine| machine.clone()), before);
    assert!(!["GPU-", "MIG-", "secret"].iter().any(|identity| capture.contains(identity)), "{capture}");
    host.write("capture.json", capture);
    assert_eq!(
        anonymous(host.on_nvml("inspect -o json --sim capture.json").json()),
        anonymous(host.run("inspect -o json").json())
    );
}

#[test]
fn a_damaged_capture_is_refused() {
    let host = Host::with_layout(A100, "3g.20gb: 2");
    let capture = host.run("sim capture").ok();
    for (damaged, cause) in [
        (capture[..200].to_owned(), "not a capture"),
        (capture.replace("\"format\": 1", "\"format\": 2"), "upgrade gpuwright"),
        (capture.replace("0000:1a:00.0", "../../../../x"), "impossible"),
        (capture.replace("\"mode\": \"on\"", "\"mode\": \"off\""), "impossible"),
    ] {
        host.write("capture.json", damaged);
        host.on_nvml("inspect --sim capture.json").fails(&[cause]);
    }
}

#[test]
fn a_profile_newer_than_nvidias_tools_is_usable() {
    let host = Host::new(H100).with_driver_root();
    host.machine(|machine| {
        let profiles = &mut std::sync::Arc::make_mut(&mut machine.gpus[0].model).mig_profiles;
        let mut graphics = profiles[2].clone();
        graphics.name = "3g.40gb+gfx".parse().unwrap();
        graphics.index.0 = 17;
        graphics.id.0 = 60;
        let mut future = graphics.clone();
        future.name = "3g.40gb+new".parse().unwrap();
        future.index.0 = 21;
        future.id.0 = 61;
        profiles.extend([graphics, future]);
    });
    assert!(host.on_nvml("mig generate-config").ok().contains("3g.40gb+gfx: 2"));
    host.config(&[on("all", "3g.40gb+gfx: 1, 3g.40gb+new: 1")]);
    host.on_nvml("mig apply -f config.yaml").ok();
    assert_eq!(host.layouts(), ["1 × 3g.40gb+gfx, 1 × 3g.40gb+new"]);
}

#[test]
fn a_machine_in_a_folder_is_made_on_first_use_and_never_replaced() {
    let host = Host::new(A100);
    host.on_nvml("inspect --sim-dir new").fails(&["holds no simulated machine"]);
    host.on_nvml("mig apply --sim-dir new --sim a30:2 -c all-1g.6gb").ok();
    host.on_nvml("mig assert --sim-dir new --sim a30:2 -c all-1g.6gb").ok();
    host.on_nvml("inspect --sim-dir new --sim t4").fails(&["holds other GPUs"]);
    host.on_nvml("sim reboot --sim t4").fails(&["--sim-dir"]);
    host.run("sim hold MIG-none").fails(&[&host.devices()[0]]);
    assert!(host.run("sim models").ok().contains("rtx-pro-6000-max-q"));
}

#[test]
fn the_cause_of_an_error_is_printed_once() {
    let host = Host::new(A100);
    host.write("file", "");
    let stderr = host.on_nvml("inspect --sim t4 --sim-dir file/sim").fails(&["cannot use file/sim"]).stderr;
    assert_eq!(stderr.matches("os error").count(), 1, "{stderr}");
}
