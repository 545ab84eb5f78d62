//! The links `nvidia-device-plugin` and `gpu-feature-discovery`, and plugin configs on the command line.

use gpuwright_testbed::{Recorder, Registered, Running};
use serde_json::json;

use super::*;

/// Killed when dropped.
pub struct Daemon(pub Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        drop(self.0.kill().and_then(|()| self.0.wait()));
    }
}

impl Host {
    pub fn link(&self, name: &str, line: &str) -> Command {
        let _ = std::os::unix::fs::symlink(PROGRAM, self.path(name));
        let mut command = self.bare(self.path(name), line);
        for (name, path) in [
            ("DEVICE_PLUGIN_DIR", "plugins"),
            ("POD_RESOURCES_DIR", "none"),
            ("CDI_DIR", "cdi"),
            ("MPS_DIR", "mps"),
        ] {
            command.env(format!("GPUWRIGHT_{name}"), self.path(path));
        }
        command.env("DRIVER_ROOT_CTR_PATH", self.path("root"));
        command
    }

    pub fn start_plugin(&self, line: &str, variables: &[(&str, &str)]) -> (Daemon, Recorder) {
        let recorder = Recorder::listen(&self.path("plugins")).unwrap();
        (
            Daemon(
                self.link("nvidia-device-plugin", line)
                    .envs(variables.iter().copied())
                    .stderr(Stdio::null())
                    .spawn()
                    .unwrap(),
            ),
            recorder,
        )
    }

    pub fn cdi(&self, class: &str) -> Value {
        serde_json::from_str(&self.read(&format!("cdi/k8s.device-plugin.nvidia.com-{class}.json"))).unwrap()
    }

    pub fn touch(&self, paths: &[&str]) {
        for path in paths {
            fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
            self.write(path, "");
        }
    }

    pub fn rename(&self, from: &str, to: &str) {
        fs::create_dir_all(self.path(to).parent().unwrap()).unwrap();
        fs::rename(self.path(from), self.path(to)).unwrap();
    }
}

async fn ids(resource: &mut Registered) -> Vec<String> {
    resource.devices().await.unwrap().into_iter().map(|(id, ..)| id).collect()
}

#[tokio::test]
async fn flags_beat_variables_which_beat_the_file_and_an_edit_goes_down_the_open_stream() {
    let host = Host::new("t4:2").with_driver_root();
    host.touch(&[
        "root/dev/gdrdrv",
        "root/dev/nvidia-caps-imex-channels/channel0",
        "root/dev/infiniband/uverbs0",
    ]);
    let flags = "flags: {gdsEnabled: true, mofedEnabled: false, plugin: {deviceIdStrategy: index, deviceListStrategy: [envvar]}}\nimex: {channelIDs: [0]}";
    host.write("plugin.yaml", flags);
    let variables = [
        ("DEVICE_LIST_STRATEGY", "volume-mounts,cdi-cri"),
        ("MOFED_ENABLED", "true"),
        ("GDRCOPY_ENABLED", "false"),
    ];
    let (_plugin, mut recorder) = host.start_plugin(
        "--config-file plugin.yaml --gdrcopy-enabled --pass-device-specs --driver-root /d",
        &variables,
    );
    let mut gpu = recorder.registration().await.unwrap();
    let listed = ids(&mut gpu).await;
    insta::assert_snapshot!(
        "allocate",
        format!("{:#}", gpu.allocate(vec![listed[1].clone()]).await.unwrap())
    );
    assert_eq!(
        host.cdi("mofed")["devices"][0]["containerEdits"]["deviceNodes"][0]["hostPath"],
        "/d/dev/infiniband/uverbs0"
    );

    host.write("plugin.yaml", format!("{flags}\nsharing: {{timeSlicing: {{failRequestsGreaterThanOne: true, resources: [{{name: gpu, replicas: 3}}]}}}}"));
    let replicas = loop {
        let now: Vec<_> = ids(&mut gpu).await.into_iter().filter(|id| id.contains("::")).collect();
        if !now.is_empty() {
            break now;
        }
    };
    assert!(
        replicas.iter().all(|id| id.starts_with(&listed[0])),
        "the GPU that was just given out stays whole"
    );
    assert!(
        gpu.allocate(replicas[..2].to_vec())
            .await
            .unwrap_err()
            .ends_with("maximum request size for shared resources is 1; found 2")
    );
}

#[tokio::test]
async fn nvlinks_decide_which_gpus_go_together_and_a_deleted_socket_is_replaced() {
    let host = Host::new("a100-pcie-40gb:4").with_driver_root();
    host.machine(|machine| {
        (machine.gpus[1].nvlinks, machine.gpus[2].nvlinks) =
            (vec![gpuwright_model::GpuIndex(2); 4], vec![gpuwright_model::GpuIndex(1); 4])
    });
    let (all, (_plugin, mut recorder)) = (host.devices(), host.start_plugin("", &[]));
    let mut gpu = recorder.registration().await.unwrap();
    ids(&mut gpu).await;
    assert_eq!(gpu.prefer(all.clone(), Vec::new(), 2).await.unwrap(), all[1..3]);
    assert_eq!(
        gpu.prefer(vec![all[0].clone(), all[2].clone(), all[3].clone()], Vec::new(), 2).await.unwrap(),
        all[2..]
    );
    fs::remove_file(&gpu.socket).unwrap();
    assert_eq!(ids(&mut recorder.registration().await.unwrap()).await.len(), 4);
}

#[tokio::test]
async fn without_a_driver_the_plugin_exits_unless_it_is_told_to_wait() {
    let host = Host::new("t4").with_driver_root();
    host.machine(|machine| machine.driver_loaded = false);
    finish(&mut host.link("nvidia-device-plugin", "")).fails(&["FAIL_ON_INIT_ERROR=false"]);

    let mut recorder = Recorder::listen(&host.path("plugins")).unwrap();
    let command = host.link("nvidia-device-plugin", "--fail-on-init-error=false");
    let plugin = Running::spawn(&mut command.into(), &host.path("log")).unwrap();
    plugin.logs("no NVIDIA driver").await.unwrap();
    host.machine(|machine| machine.driver_loaded = true);
    assert_eq!(ids(&mut recorder.registration().await.unwrap()).await, host.devices());
}

#[tokio::test]
async fn the_driver_is_found_in_each_layout_and_named_by_its_paths_on_the_host() {
    let gke = "home/kubernetes/bin/nvidia";
    let layouts: [(&str, &str, &str, &str); 4] = [
        ("run/nvidia/driver/usr/lib64", "run/nvidia/driver/usr/bin", "run/nvidia/driver/dev", ""),
        ("usr/local/glibc/lib", "usr/local/bin", "dev", ""),
        (&format!("{gke}/lib64"), &format!("{gke}/bin"), "dev", ""),
        ("opt/l", "opt/p", "dev", "--driver-library-dir /opt/l --driver-program-dir opt/p"),
    ];
    for (libraries, programs, nodes, flags) in layouts {
        let host = Host::new("t4").with_driver_root();
        for (from, to) in [("usr/lib64", libraries), ("usr/bin", programs), ("dev", nodes)] {
            host.rename(&format!("root/{from}"), &format!("root/{to}"));
        }
        let (_plugin, mut recorder) =
            host.start_plugin(&format!("--device-list-strategy cdi-cri {flags}"), &[]);
        ids(&mut recorder.registration().await.unwrap()).await;
        let spec = host.cdi("gpu").to_string();
        for path in [
            format!("{libraries}/libnvidia-ml.so.580.105.08"),
            format!("{programs}/nvidia-smi"),
            format!("{nodes}/nvidia0"),
        ] {
            assert!(spec.contains(&format!("\"hostPath\":\"/{path}\"")), "no {path} in {spec}");
        }
    }
}

#[test]
fn a_failed_search_lists_the_file_and_the_places_tried() {
    let host = Host::new("t4");
    fs::create_dir(host.path("root")).unwrap();
    finish(&mut host.link("nvidia-device-plugin", "")).fails(&[
        "libnvidia-ml.so.1",
        "usr/local/glibc/lib",
        "root/home/kubernetes/bin/nvidia",
    ]);
    finish(&mut host.link("nvidia-device-plugin", "--mig-strategy both")).fails(&["none, single, mixed"]);
}

#[test]
fn the_agent_takes_every_variable_that_the_operator_passes_on() {
    let help = Host::new(A100).run("agent --help").ok();
    assert_eq!(
        gpuwright_operator::AGENT_VARIABLES.iter().find(|name| !help.contains(&format!(" {name}="))),
        None
    );
}

#[test]
fn feature_discovery_writes_its_file() {
    let host = Host::at("rtx-pro-6000-max-q", "1g.24gb: 4").with_driver_root();
    host.write("machine", "AB1/AB1-2\n");
    host.write("plugin.yaml", "flags: {migStrategy: mixed, gfd: {noTimestamp: true}}\nsharing: {timeSlicing: {resources: [{name: gpu, replicas: 2}]}}");
    let mut command = host.link(
        "gpu-feature-discovery",
        "--oneshot -o features --machine-type-file machine --config-file plugin.yaml",
    );
    finish(command.envs([
        ("MIG_STRATEGY", "none"),
        ("GFD_MIG_STRATEGY", "single"),
        ("USE_NODE_FEATURE_API", "false"),
    ]))
    .ok();
    insta::assert_snapshot!("features", host.read("features"));
}

const CONFIGMAP: &str = "\
apiVersion: v1
kind: ConfigMap
data:
  default: ''
  shared: |
    version: v1
    sharing:
      timeSlicing:
        renameByDefault: true
        resources: [{name: nvidia.com/mig-1g.10gb, replicas: 3}]
  sloppy: |
    migStrategy: single
    flags: {plugin: {passDeviceSpec: true}}
    sharing:
      timeSlicing:
        resources: [{name: gpus, replicas: 1, rename: big, devices: [0]}]
  broken: |
    flags: {migStrategy: both, plugin: {deviceListStrategy: 'envvar,cdi-cri'}}
    sharing:
      mps:
        resources: [{name: gpu, replicas: '3'}]
";

#[test]
fn check_reports_on_each_key_of_a_plugin_configmap() {
    let host = Host::new(H100);
    host.write("map.yaml", CONFIGMAP);
    let ran = host.on_nvml("check map.yaml").fails(&[]);
    let headlines = ran.stderr.lines().filter(|line| {
        ["error", "warning", "  -->", "   = help"].iter().any(|start| line.starts_with(start))
    });
    insta::assert_snapshot!("check_plugin", headlines.collect::<Vec<_>>().join("\n"));
}

#[test]
fn plan_forecasts_a_node_for_people_and_for_autoscalers() {
    let host = Host::new("h100-sxm-80gb:2");
    host.write("map.yaml", CONFIGMAP);
    let line = "plan -c all-balanced --plugin-config map.yaml --plugin-key";
    let plan = host.run(&format!("{line} shared -o json")).json();
    assert_eq!(
        (
            &plan["resources"]["nvidia.com/mig-1g.10gb.shared"],
            &plan["labels"]["nvidia.com/mig-1g.10gb.count"]
        ),
        (&json!(12), &json!("4"))
    );
    host.run(&format!("{line} broken")).fails(&["map.yaml:18"]);
    let both = ["karpenter --instance-type p5.48xlarge", "cluster-autoscaler"]
        .map(|format| host.run(&format!("{line} shared -o {format}")).ok());
    insta::assert_snapshot!("autoscalers", both.join("\n"));
}
