//! The operands that run NVIDIA's images.
#![cfg(test)]

use gpuwright_operator::{Design, Landscape, Platform, Runtime, Settings, Surroundings, design};
use serde_json::{Value, json};

const VARIABLES: [&str; 7] =
    ["DRIVER", "DRIVER_MANAGER", "GDS", "GDRCOPY", "CONTAINER_TOOLKIT", "DCGM", "DCGM_EXPORTER"];

fn designed_by(image: &str, distribution: &str, runtime: Runtime, spec: Value) -> Design {
    let fallback_images =
        VARIABLES.map(|name| (format!("{name}_IMAGE"), format!("r.io/{}:1", name.to_lowercase()))).into();
    let settings = Settings {
        namespace: "gpu".to_owned(),
        image: image.to_owned(),
        fallback_images,
        ..Settings::default()
    };
    let kernel = (spec["driver"]["usePrecompiled"] == true).then(|| "6.8".to_owned());
    let mut landscape = Landscape::default();
    landscape.has_real_gpus = true;
    landscape.platforms.insert(
        Platform { distribution: distribution.to_owned(), os: format!("{distribution}9"), kernel },
        1,
    );
    landscape.runtimes.insert(runtime, "node".to_owned());
    let configmaps = [("files".to_owned(), ["a.conf".to_owned()].into())].into();
    design(&spec, &Surroundings { settings: &settings, configmaps, only_managed_nodes: false, landscape })
}

fn designed(spec: Value) -> Design {
    designed_by("gpuwright:1", "rhel", Runtime::Containerd, spec)
}

fn template<'a>(design: &'a Design, name: &str) -> &'a Value {
    let found = design
        .objects
        .iter()
        .find(|object| object["kind"] == "DaemonSet" && object["metadata"]["name"] == name);
    found.map_or(&Value::Null, |daemonset| &daemonset["spec"]["template"])
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

/// Each container with its variables, and each of its mounts with where that comes from.
fn outline(design: &Design, name: &str) -> String {
    let (pod, mut lines) = (&template(design, name)["spec"], Vec::new());
    for container in items(&pod["initContainers"]).chain(items(&pod["containers"])) {
        lines.push(format!("{} {}", container["name"], container["image"]));
        lines.extend(
            items(&container["env"])
                .map(|it| format!("  {}={}", it["name"], it.get("value").unwrap_or(&it["valueFrom"]))),
        );
        for mount in items(&container["volumeMounts"]) {
            let mut volume =
                items(&pod["volumes"]).find(|volume| volume["name"] == mount["name"]).unwrap().clone();
            volume.as_object_mut().unwrap().remove("name");
            lines.push(format!(
                "  {} {volume} {}",
                mount["mountPath"],
                mount["mountPropagation"].as_str().unwrap_or_default()
            ));
        }
    }
    lines.iter().map(|line| line.trim_end().replace('"', "") + "\n").collect()
}

#[test]
fn every_option_reaches_the_containers_that_need_it() {
    let design = designed(json!({
        "driver": {
            "kernelModuleType": "open", "rdma": {"enabled": true, "useHostMofed": true}, "kernelModuleConfig": {"name": "files"},
            "certConfig": {"name": "files"}, "licensingConfig": {"secretName": "licence", "nlsEnabled": true}, "secretEnv": "proxy",
        },
        "gds": {"enabled": true},
        "gdrcopy": {"enabled": true},
        "toolkit": {"env": [
            {"name": "CONTAINERD_CONFIG", "value": "/var/lib/rancher/k3s/agent/etc/containerd/config.toml"},
            {"name": "CONTAINERD_SOCKET", "value": "/run/k3s/containerd/containerd.sock"},
        ]},
        "dcgmExporter": {"enablePodLabels": true},
    }));
    assert_eq!([&design.errors, &design.problems, &design.ignored].map(Vec::len), [0; 3], "{design:?}");
    let names = [
        "nvidia-driver-daemonset",
        "nvidia-container-toolkit-daemonset",
        "nvidia-dcgm",
        "nvidia-dcgm-exporter",
    ];
    insta::assert_snapshot!("containers", names.map(|name| outline(&design, name)).join("\n"));
}

#[test]
fn each_runtime_and_mode_has_its_own_setup_and_classes() {
    let as_default = json!({"toolkit": {"env": [{"name": "CONTAINERD_SET_AS_DEFAULT", "value": "true"}]}});
    for (runtime, spec, has, lacks, classes) in [
        (Runtime::Containerd, json!({}), "NVIDIA_RUNTIME_SET_AS_DEFAULT=false", "/etc/crio", 3),
        (Runtime::Containerd, as_default, "NVIDIA_RUNTIME_SET_AS_DEFAULT=true", "/etc/crio", 3),
        (
            Runtime::Containerd,
            json!({"cdi": {"enabled": false}}),
            "RUNTIME_SOCKET=/runtime/sock-dir/containerd.sock",
            "CDI_ENABLED",
            1,
        ),
        (
            Runtime::Containerd,
            json!({"cdi": {"nriPluginEnabled": true}}),
            "path:/var/run/nri",
            "RUNTIME_CONFIG",
            0,
        ),
        (Runtime::Crio, json!({}), "path:/etc/crio/crio.conf.d", "SOCKET", 3),
        (Runtime::Crio, json!({"cdi": {"enabled": false}}), "CRIO_CONFIG_MODE=hook", "CDI_ENABLED", 1),
    ] {
        let design = designed_by("gpuwright:1", "ubuntu", runtime, spec);
        let toolkit = outline(&design, "nvidia-container-toolkit-daemonset");
        assert!(toolkit.contains(has) && !toolkit.contains(lacks), "{has}, {lacks}: {toolkit}");
        assert_eq!(
            design.objects.iter().filter(|object| object["kind"] == "RuntimeClass").count(),
            classes,
            "{has}"
        );
        let needs_no_class = classes == 0 || has.ends_with("hook");
        assert_eq!(
            template(&design, "nvidia-dcgm")["spec"]["runtimeClassName"].is_null(),
            needs_no_class,
            "{has}"
        );
    }
}

#[test]
fn a_new_gpuwright_replaces_no_driver_pod_and_only_what_is_installed_reloads_the_driver() {
    let digests = |design: &Design| {
        ["revision", "driver-config"].map(|name| {
            template(design, "nvidia-driver-daemonset")["metadata"]["labels"][format!("gpuwright.dev/{name}")]
                .to_string()
        })
    };
    let before = digests(&designed(json!({})));
    for (design, changes) in [
        (
            designed_by("gpuwright:2", "rhel", Runtime::Containerd, json!({"mig": {"strategy": "mixed"}})),
            [false, false],
        ),
        (designed(json!({"daemonsets": {"labels": {"team": "ml"}}})), [true, false]),
        (designed(json!({"driver": {"resources": {"limits": {"memory": "4Gi"}}}})), [true, false]),
        (designed(json!({"driver": {"image": "r.io/driver:2"}})), [true, true]),
        (designed(json!({"driver": {"kernelModuleConfig": {"name": "files"}}})), [true, true]),
        (
            designed(json!({"driver": {"manager": {"env": [{"name": "FORCE_REINSTALL", "value": "true"}]}}})),
            [true, true],
        ),
    ] {
        let after = digests(&design);
        assert_eq!([0, 1].map(|part| after[part] != before[part]), changes);
    }
}

#[test]
fn a_problem_holds_back_only_its_own_daemonset() {
    for (distribution, spec, held, cause) in [
        (
            "rhel",
            json!({"driver": {"repoConfig": {"configMapName": "gone"}}}),
            "driver",
            "gpu/gone, which does not exist",
        ),
        ("arch", json!({"driver": {"certConfig": {"name": "files"}}}), "driver", "cannot be used on arch9"),
        ("rhel", json!({"driver": {"version": "580"}}), "driver", "only in part"),
        (
            "rhel",
            json!({"driver": {"usePrecompiled": true}, "gds": {"enabled": true}}),
            "driver",
            "turn one of them off",
        ),
        ("rhel", json!({"driver": {"useNvidiaDriverCRD": true}}), "driver", "not supported"),
        (
            "rhel",
            json!({"toolkit": {"env": [{"name": "CONTAINERD_SOCKET", "value": "here"}]}}),
            "toolkit",
            "not the absolute path",
        ),
        (
            "rhel",
            json!({"dcgmExporter": {"config": {"name": "files"}}}),
            "exporter",
            "no key dcgm-metrics.csv",
        ),
    ] {
        let design = designed_by("gpuwright:1", distribution, Runtime::Containerd, spec);
        let daemonsets = design.objects.iter().filter(|object| object["kind"] == "DaemonSet");
        let names: Vec<_> = daemonsets.map(|daemonset| daemonset["metadata"]["name"].to_string()).collect();
        assert!(design.problems.len() == 1 && design.problems[0].contains(cause), "{:?}", design.problems);
        assert!(names.len() == 5 && !names.concat().contains(held), "{cause}: {names:?}");
    }
}
