//! The pod that NVIDIA's driver images expect.

use serde_json::{Value, json};

use super::parts::Access::{Follow, Read, ReadAndFollow, Share, Write};
use super::parts::{Env, OR_CREATE, for_selinux, host_path, items, mount, mount_key, shell};
use super::{Draft, extend};
use crate::apply::digest;
use crate::policy::check_reference;
use crate::{Platform, Runtime};

/// The chart makes it, with the rights that NVIDIA's driver manager needs.
pub(crate) const DRIVER_ACCOUNT: &str = "gpuwright-driver";

const PROBE: &str = r#"cd /run/nvidia && mkdir -p validations && cd validations || exit
[ -e /sys/module/nvidia/refcnt ] || { echo "the nvidia module is not loaded"; exit 1; }
[ ! -e .driver-daemons-status ] || [ "$(cat .driver-daemons-status)" = Ready ] || { echo "the driver's daemons are not ready"; exit 1; }
nvidia-smi || exit
printf 'GDRCOPY_ENABLED: %s\nGDS_ENABLED: %s\nGPU_DIRECT_RDMA_ENABLED: %s\n' "${GDRCOPY_ENABLED:-false}" "${GDS_ENABLED:-false}" \
  "${GPU_DIRECT_RDMA_ENABLED:-false}" >.driver-ctr-ready.new && mv .driver-ctr-ready.new .driver-ctr-ready"#;
const BEFORE_STOP: &str = "cd /run/nvidia/validations && rm -f .driver-ctr-ready .driver-daemons-status";
/// A container that restarts runs no init container, and has to unload the driver too.
const AFTER_START: &str = "rm -f /run/nvidia/validations/.driver-ctr-ready";

/// Where a distribution keeps its package sources, and its trusted certificates.
fn system_folders(distribution: &str) -> Option<[&'static str; 2]> {
    match distribution {
        "ubuntu" | "debian" => Some(["/etc/apt/sources.list.d", "/usr/local/share/ca-certificates"]),
        "rhel" | "rhcos" | "centos" | "rocky" | "ol" => {
            Some(["/etc/yum.repos.d", "/etc/pki/ca-trust/extracted/pem"])
        }
        "sles" | "sl-micro" => Some(["/etc/zypp/repos.d", "/etc/pki/trust/anchors"]),
        _ => None,
    }
}

fn probe(script: &str, delay: u32, period: u32, failures: u32) -> Value {
    json!({"exec": shell(script), "initialDelaySeconds": delay, "periodSeconds": period, "timeoutSeconds": 10, "failureThreshold": failures})
}

/// One driver pod in the making. Every field is read whatever goes wrong, and the first problem counts.
struct Builder<'a> {
    draft: &'a Draft<'a>,
    platform: &'a Platform,
    volumes: Vec<Value>,
    problem: Option<String>,
}

impl Draft<'_> {
    pub(super) fn driver_pod(&self, platform: &Platform) -> Result<Value, String> {
        let mut builder = Builder { draft: self, platform, volumes: Vec::new(), problem: None };
        let pod = builder.pod();
        builder.problem.map_or(Ok(pod), Err)
    }
}

impl Builder<'_> {
    fn or_note<T: Default>(&mut self, outcome: Result<T, String>) -> T {
        outcome.map_err(|problem| _ = self.problem.get_or_insert(problem)).unwrap_or_default()
    }

    fn image(&mut self, section: &str, variable: &str) -> String {
        let for_platform = |image: String| {
            let image =
                if image.contains("sha256:") { image } else { format!("{image}-{}", self.platform.tag()) };
            check_reference(&image).map(|()| image).map_err(|cause| format!("spec.{section}: {cause}"))
        };
        let image = self.draft.image(section, variable).and_then(for_platform);
        self.or_note(image)
    }

    /// A mount for each key of the ConfigMap that `path` names.
    fn files(&mut self, path: &str, volume: &str, folder: Option<&str>) -> Vec<Value> {
        let Some(name) = self.draft.spec.text(path) else { return Vec::new() };
        let (keys, os) = (self.draft.keys_of(path, &name), &self.platform.os);
        let folder =
            folder.ok_or_else(|| format!("spec.{path} cannot be used on {os}, whose folders are not known"));
        let (keys, folder) = (self.or_note(keys), self.or_note(folder));
        self.volumes.push(json!({"name": volume, "configMap": {"name": name, "items": items(keys.iter().map(String::as_str))}}));
        keys.iter().map(|key| mount_key(volume, key, &format!("{folder}/{key}"))).collect()
    }

    fn host(&mut self, name: &str, path: &str, kind: &str) -> String {
        self.volumes.push(host_path(name, path, kind));
        name.to_owned()
    }

    fn licences(&mut self) -> Vec<Value> {
        const TOKEN: &str = "client_configuration_token.tok";
        let spec = &self.draft.spec;
        let has_token = spec.get("driver.licensingConfig.nlsEnabled").unwrap_or(false);
        let files = [("gridd.conf", "/drivers"), (TOKEN, "/drivers/ClientConfigToken")];
        let files = &files[..=usize::from(has_token)];
        let keys = items(files.iter().map(|(key, _)| *key));
        let volume = match ["secretName", "configMapName"]
            .map(|field| spec.text(&format!("driver.licensingConfig.{field}")))
        {
            [Some(secret), _] => {
                json!({"name": "licensing-config", "secret": {"secretName": secret, "items": keys}})
            }
            [_, Some(map)] => json!({"name": "licensing-config", "configMap": {"name": map, "items": keys}}),
            _ => return Vec::new(),
        };
        self.volumes.push(volume);
        files
            .iter()
            .map(|(key, folder)| mount_key("licensing-config", key, &format!("{folder}/{key}")))
            .collect()
    }

    /// What the driver's build needs from the host in order to fetch the kernel's packages.
    fn subscriptions(&mut self, has_own_sources: bool) -> Vec<Value> {
        let is_given_by_runtime = self.draft.around.landscape.runtime() == Runtime::Crio;
        let files: &[_] = match (self.platform.distribution.as_str(), self.platform.kernel.is_some()) {
            ("sles" | "sl-micro", true) => {
                return vec![mount(
                    &self.host("lib-modules", "/lib/modules", "Directory"),
                    "/run/host/lib/modules",
                    Read,
                )];
            }
            ("sles" | "sl-micro", false) => &[
                ("/etc/SUSEConnect", "FileOrCreate", "/etc/SUSEConnect"),
                ("/etc/zypp/credentials.d", "Directory", "/etc/zypp/credentials.d"),
            ],
            ("rhel", false) if !has_own_sources && !is_given_by_runtime => &[
                ("/etc/pki/entitlement", "Directory", "/run/secrets/etc-pki-entitlement"),
                ("/etc/yum.repos.d/redhat.repo", "File", "/run/secrets/redhat.repo"),
                ("/etc/rhsm", "Directory", "/run/secrets/rhsm"),
            ],
            _ => &[],
        };
        let numbered = files.iter().enumerate();
        numbered
            .map(|(number, (path, kind, at))| {
                mount(&self.host(&format!("subscription-config-{number}"), path, kind), at, Read)
            })
            .collect()
    }

    fn pod(&mut self) -> Value {
        let (draft, spec) = (self.draft, &self.draft.spec);
        let (rdma, gds, gdrcopy) =
            (spec.is_on("driver.rdma", false), spec.is_on("gds", false), spec.is_on("gdrcopy", false));
        let host_mofed = rdma && spec.get("driver.rdma.useHostMofed").unwrap_or(false);
        let [sources, certificates] =
            system_folders(&self.platform.distribution).map_or([None; 2], |all| all.map(Some));
        // A precompiled driver fetches nothing.
        let (mut for_builds, mut secrets, mut has_own_sources) = (Vec::new(), Value::Null, false);
        if self.platform.kernel.is_none() {
            for_builds = self.files("driver.repoConfig.configMapName", "repo-config", sources);
            has_own_sources = !for_builds.is_empty();
            for_builds.extend(self.files("driver.certConfig.name", "cert-config", certificates));
            secrets = json!(spec.text("driver.secretEnv").map(|name| [json!({"secretRef": {"name": name}})]));
        }
        let parameters =
            self.files("driver.kernelModuleConfig.name", "kernel-module-config", Some("/drivers"));
        let mut extras =
            [self.licences(), parameters.clone(), for_builds.clone(), self.subscriptions(has_own_sources)]
                .concat();
        if let Some(name) = spec.text("driver.virtualTopology.config") {
            const FILE: &str = "nvidia-topologyd.conf";
            self.volumes.push(
                json!({"name": "topology-config", "configMap": {"name": name, "items": items([FILE])}}),
            );
            extras.push(mount_key("topology-config", FILE, &format!("/etc/nvidia/{FILE}")));
        }

        let mut containers = vec![self.driver(extras, host_mofed)];
        let mut env = Env::default();
        env.field("NODE_NAME", "spec.nodeName").field("NODE_IP", "status.hostIP");
        if let Some(kind) = spec.text("driver.kernelModuleType") {
            if !["auto", "open", "proprietary"].contains(&kind.as_str()) {
                spec.complain(
                    "driver.kernelModuleType",
                    format!("{kind:?} is not auto, open or proprietary"),
                );
            }
            env.set("KERNEL_MODULE_TYPE", &kind).flag("OPEN_KERNEL_MODULES_ENABLED", kind == "open");
        }
        env.flag("GDRCOPY_ENABLED", gdrcopy).flag("GDS_ENABLED", gds).flag("GPU_DIRECT_RDMA_ENABLED", rdma);
        containers[0]["env"] =
            json!(self.with_host_root(env.flag("USE_HOST_MOFED", host_mofed)).users(draft, "driver").0);
        containers[0]["envFrom"] = secrets.clone();
        if rdma {
            containers.push(self.peer_memory(&containers[0], parameters, host_mofed));
        }
        if gds && self.platform.kernel.is_some() {
            self.problem.get_or_insert(
                "spec.gds does not work with spec.driver.usePrecompiled; turn one of them off".to_owned(),
            );
        }
        for (_, section, name, module) in
            [(gds, "gds", "nvidia-fs-ctr", "nvidia_fs"), (gdrcopy, "gdrcopy", "nvidia-gdrcopy-ctr", "gdrdrv")]
                .into_iter()
                .filter(|it| it.0)
        {
            let mut container = self.module(section, name, module);
            extend(&mut container["volumeMounts"], for_builds.clone());
            container["envFrom"] = secrets.clone();
            containers.push(container);
        }

        let mut manager = self.manager(rdma, host_mofed);
        let installs =
            |it: &Value| json!([it["image"], it["args"], it["env"], it["envFrom"], it["volumeMounts"]]);
        let config = digest(&json!([containers.iter().map(installs).collect::<Value>(), self.volumes]));
        for container in [&mut manager, &mut containers[0]] {
            extend(&mut container["env"], [json!({"name": "DRIVER_CONFIG_DIGEST", "value": config})]);
        }
        let sections = [("driver", true), ("driver.manager", true), ("gds", gds), ("gdrcopy", gdrcopy)];
        let sections: Vec<_> =
            sections.into_iter().filter_map(|(name, is_on)| is_on.then_some(name)).collect();
        let mut pod = draft.pod_after(&["recall"], "driver", &sections);
        extend(&mut pod["initContainers"], [manager]);
        extend(&mut pod["volumes"], std::mem::take(&mut self.volumes));
        (pod["containers"], pod["hostPID"]) = (json!(containers), json!(true));
        (pod["serviceAccountName"], pod["automountServiceAccountToken"]) =
            (json!(DRIVER_ACCOUNT), Value::Null);
        let drivers = json!({"matchExpressions": [{"key": "app.kubernetes.io/component", "operator": "In", "values": ["nvidia-driver"]}]});
        // In any namespace, since NVIDIA's operator may have its own.
        pod["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] = json!([{"labelSelector": drivers, "namespaceSelector": {}, "topologyKey": "kubernetes.io/hostname"}]);
        pod
    }

    fn with_host_root<'e>(&self, env: &'e mut Env) -> &'e mut Env {
        let root = self.draft.spec.path("hostPaths.rootFS", "/");
        if root == "/" { env } else { env.set("HOST_ROOT", &root) }
    }

    fn manager(&mut self, rdma: bool, host_mofed: bool) -> Value {
        let image = self.or_note(self.draft.image("driver.manager", "DRIVER_MANAGER_IMAGE"));
        let mut env = Env::default();
        env.field("NODE_NAME", "spec.nodeName").field("OPERATOR_NAMESPACE", "metadata.namespace");
        env.set("NVIDIA_VISIBLE_DEVICES", "void")
            .set("ENABLE_GPU_POD_EVICTION", "true")
            .set("ENABLE_AUTO_DRAIN", "false");
        env.set("DRAIN_USE_FORCE", "false")
            .set("DRAIN_POD_SELECTOR_LABEL", "")
            .set("DRAIN_TIMEOUT_SECONDS", "0s");
        env.set("DRAIN_DELETE_EMPTYDIR_DATA", "false")
            .flag("GPU_DIRECT_RDMA_ENABLED", rdma)
            .flag("USE_HOST_MOFED", host_mofed);
        let mut container = self.draft.container("k8s-driver-manager", "driver.manager", "driver", &image);
        (container["command"], container["args"]) = (json!(["driver-manager"]), json!(["uninstall_driver"]));
        container["env"] = json!(self.with_host_root(&mut env).users(self.draft, "driver.manager").0);
        container["volumeMounts"] = json!([
            mount("run-nvidia", "/run/nvidia", Share),
            mount("host-root", "/host", ReadAndFollow),
            mount(&self.host("host-sys", "/sys", "Directory"), "/sys", Write),
            mount("run-mellanox-drivers", "/run/mellanox/drivers", Follow),
        ]);
        container
    }

    fn driver(&mut self, extras: Vec<Value>, host_mofed: bool) -> Value {
        const MOFED_SOURCES: &str = "/run/mellanox/drivers/usr/src";
        const FIRMWARE_PATH: &str = "/sys/module/firmware_class/parameters/path";
        let (draft, image) = (self.draft, self.image("driver", "DRIVER_IMAGE"));
        let mut container = draft.container("nvidia-driver-ctr", "driver", "driver", &image);
        container["command"] = json!(["nvidia-driver"]);
        container["args"] = json!(draft.arguments("driver").unwrap_or(vec!["init".to_owned()]));
        container["securityContext"] = for_selinux();
        container["lifecycle"] =
            json!({"postStart": {"exec": shell(AFTER_START)}, "preStop": {"exec": shell(BEFORE_STOP)}});
        container["startupProbe"] = probe(PROBE, 60, 10, 120);
        container["startupProbe"]["timeoutSeconds"] = json!(60);
        for field in
            ["initialDelaySeconds", "timeoutSeconds", "periodSeconds", "successThreshold", "failureThreshold"]
        {
            if let Some(number) =
                draft.spec.get::<u32>(&format!("driver.startupProbe.{field}")).filter(|number| *number > 0)
            {
                container["startupProbe"][field] = json!(number);
            }
        }
        let from_host = [
            ("run-nvidia-fabricmanager", "/run/nvidia-fabricmanager", OR_CREATE, None, Write),
            ("run-nvidia-topologyd", "/run/nvidia-topologyd", OR_CREATE, None, Write),
            ("var-log", "/var/log", "", None, Write),
            ("dev-log", "/dev/log", "", None, Write),
            ("host-os-release", "/etc/os-release", "", Some("/host-etc/os-release"), Read),
            (
                "mlnx-ofed-usr-src",
                if host_mofed { "/usr/src" } else { MOFED_SOURCES },
                OR_CREATE,
                Some(MOFED_SOURCES),
                Follow,
            ),
            ("run-mellanox-drivers", "/run/mellanox/drivers", OR_CREATE, None, Follow),
            ("host-sys-devices-system", "/sys/devices/system", "Directory", None, Write),
            ("firmware-search-path", FIRMWARE_PATH, "", None, Write),
            ("nv-firmware", "/run/nvidia/driver/lib/firmware", OR_CREATE, Some("/lib/firmware"), Write),
        ];
        let mounts = from_host.map(|(name, path, kind, at, access)| {
            mount(&self.host(name, path, kind), at.unwrap_or(path), access)
        });
        container["volumeMounts"] =
            [mount("run-nvidia", "/run/nvidia", Share)].into_iter().chain(mounts).chain(extras).collect();
        container
    }

    fn peer_memory(&self, driver: &Value, parameters: Vec<Value>, host_mofed: bool) -> Value {
        const IS_LOADED: &str = "nvidia-driver probe_nvidia_peermem";
        let mut container = self.draft.container(
            "nvidia-peermem-ctr",
            "driver",
            "driver",
            driver["image"].as_str().unwrap_or_default(),
        );
        (container["command"], container["args"]) =
            (json!(["nvidia-driver"]), json!(["reload_nvidia_peermem"]));
        container["env"] =
            json!(self.with_host_root(&mut Env::default()).flag("USE_HOST_MOFED", host_mofed).0);
        container["securityContext"] = for_selinux();
        (container["startupProbe"], container["livenessProbe"]) =
            (probe(IS_LOADED, 10, 10, 120), probe(IS_LOADED, 30, 30, 1));
        let mounts = [
            mount("run-nvidia", "/run/nvidia", Share),
            mount("var-log", "/var/log", Write),
            mount("dev-log", "/dev/log", Read),
            mount("run-mellanox-drivers", "/run/mellanox/drivers", Follow),
        ];
        container["volumeMounts"] = mounts.into_iter().chain(parameters).collect();
        container
    }

    /// Builds and loads one more kernel module, once the driver's own sources are there.
    fn module(&mut self, section: &str, name: &str, module: &str) -> Value {
        let image = self.image(section, &format!("{}_IMAGE", section.to_uppercase()));
        let mut container = self.draft.container(name, section, "driver", &image);
        let script = format!(
            "while [ ! -d /run/nvidia/driver/usr/src ] || [ ! -e /sys/module/nvidia/refcnt ]; do sleep 5; done; exec nvidia-{section}-driver install"
        );
        (container["command"], container["args"]) = (json!(["bash", "-c"]), json!([script]));
        container["env"] = json!(self.with_host_root(&mut Env::default()).users(self.draft, section).0);
        container["securityContext"] = for_selinux();
        container["startupProbe"] = probe(&format!("test -e /sys/module/{module}/refcnt"), 10, 10, 120);
        container["volumeMounts"] = json!([
            mount("run-nvidia", "/run/nvidia", Follow),
            mount("var-log", "/var/log", Write),
            mount("dev-log", "/dev/log", Read)
        ]);
        container
    }
}
