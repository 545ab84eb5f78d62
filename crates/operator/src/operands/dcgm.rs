//! DCGM's host engine and its exporter, with their Services and the ServiceMonitor.

use std::collections::BTreeMap;

use gpuwright_api::{DCGM_APP, EXPORTER_APP};
use serde_json::{Value, json};

use super::parts::Access::Read;
use super::parts::{Env, OR_CREATE, host_path, items, mount, mount_key};
use super::{Draft, extend};

const ENGINE_PORT: u16 = 5555;
const METRICS_PORT: u16 = 9400;
const METRICS_FILE: &str = "dcgm-metrics.csv";
/// With simulated pools, the chart has given the usual name to their metrics.
const BESIDE_POOLS: &str = "nvidia-dcgm-exporter-real";

fn service(name: &str, app: &str, port_name: &str, port: u16) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": {"name": name, "labels": {"app": app}},
        "spec": {"selector": {"app": app}, "ports": [{"name": port_name, "port": port, "targetPort": port, "protocol": "TCP"}]},
    })
}

impl Draft<'_> {
    pub(super) fn add_dcgm(&mut self) {
        let has_engine = self.spec.is_on("dcgm", true);
        if has_engine {
            self.deploy(&[DCGM_APP], self.engine());
        }
        if self.spec.is_on("dcgmExporter", true) {
            self.deploy(&[EXPORTER_APP, BESIDE_POOLS], self.exporter(has_engine));
        }
    }

    /// A DaemonSet whose one container gets all GPUs from the toolkit.
    fn monitor(&self, name: &str, section: &str, mut container: Value) -> Value {
        let mut pod = self.pod_after(&["wait"], name.trim_start_matches("nvidia-"), &[section]);
        let for_nri =
            format!("nvidia.cdi.k8s.io/container.{}", container["name"].as_str().unwrap_or_default());
        container["args"] = json!(self.arguments(section));
        (pod["containers"], pod["runtimeClassName"]) = (json!([container]), json!(self.runtime_class()));
        let mut daemonset = self.daemonset(name, pod, true);
        daemonset["spec"]["template"]["metadata"]["annotations"][for_nri] =
            json!(self.uses_nri().then_some("management.nvidia.com/gpu=all"));
        daemonset
    }

    fn engine(&self) -> Result<Vec<Value>, String> {
        let image = self.image("dcgm", "DCGM_IMAGE");
        let mut container =
            self.container("nvidia-dcgm-ctr", "dcgm", "dcgm", image.as_deref().unwrap_or_default());
        container["env"] = json!(Env::default().users(self, "dcgm").0);
        container["ports"] = json!([{"name": "dcgm", "containerPort": ENGINE_PORT}]);
        container["livenessProbe"] = json!({"tcpSocket": {"port": ENGINE_PORT}, "initialDelaySeconds": 15});
        container["readinessProbe"] = json!({"tcpSocket": {"port": ENGINE_PORT}});
        let mut service = service(DCGM_APP, DCGM_APP, "dcgm", ENGINE_PORT);
        service["spec"]["internalTrafficPolicy"] = json!("Local");
        let daemonset = self.monitor(DCGM_APP, "dcgm", container);
        image.map(|_| vec![daemonset, service])
    }

    fn exporter(&self, has_engine: bool) -> Result<Vec<Value>, String> {
        const POD_LABELS: &str = "DCGM_EXPORTER_KUBERNETES_ENABLE_POD_LABELS";
        const POD_UID: &str = "DCGM_EXPORTER_KUBERNETES_ENABLE_POD_UID";
        let (spec, image) = (&self.spec, self.image("dcgmExporter", "DCGM_EXPORTER_IMAGE"));
        let is_set = |field: &str| spec.get(&format!("dcgmExporter.{field}")).unwrap_or(false);
        let kubelet = spec.path("hostPaths.kubeletRootDir", "/var/lib/kubelet");
        let mut volumes = vec![host_path(
            "pod-gpu-resources",
            &format!("{}/pod-resources", kubelet.trim_end_matches('/')),
            "",
        )];
        let mut mounts = vec![mount("pod-gpu-resources", "/var/lib/kubelet/pod-resources", Read)];
        let mut env = Env::default();
        env.set("DCGM_EXPORTER_LISTEN", &format!(":{METRICS_PORT}")).set("DCGM_EXPORTER_KUBERNETES", "true");
        env.set("DCGM_EXPORTER_COLLECTORS", "/etc/dcgm-exporter/dcp-metrics-included.csv")
            .field("NODE_NAME", "spec.nodeName");
        if has_engine {
            env.set("DCGM_REMOTE_HOSTENGINE_INFO", &format!("{DCGM_APP}:{ENGINE_PORT}"));
        }
        if is_set("hpcJobMapping.enabled") {
            let folder =
                spec.path("dcgmExporter.hpcJobMapping.directory", "/var/lib/dcgm-exporter/job-mapping");
            env.set("DCGM_HPC_JOB_MAPPING_DIR", &folder);
            volumes.push(host_path("hpc-job-mapping", &folder, OR_CREATE));
            mounts.push(mount("hpc-job-mapping", &folder, Read));
        }
        env.flag(POD_LABELS, is_set("enablePodLabels")).flag(POD_UID, is_set("enablePodUID"));
        if let Some(patterns) =
            spec.get::<Vec<String>>("dcgmExporter.podLabelAllowlistRegex").filter(|all| !all.is_empty())
        {
            env.set("DCGM_EXPORTER_KUBERNETES_POD_LABEL_ALLOWLIST_REGEX", &patterns.join(","));
        }
        let mut has_list = Ok(());
        if let Some(name) = spec.text("dcgmExporter.config.name") {
            let (path, lacking) = (
                format!("/etc/dcgm-exporter/{METRICS_FILE}"),
                format!(
                    "The ConfigMap {name}, which spec.dcgmExporter.config.name names, has no key {METRICS_FILE}"
                ),
            );
            has_list = self
                .keys_of("dcgmExporter.config.name", &name)
                .and_then(|keys| keys.contains(METRICS_FILE).then_some(()).ok_or(lacking));
            env.set("DCGM_EXPORTER_COLLECTORS", &path);
            volumes.push(json!({"name": "metrics-config", "configMap": {"name": name, "items": items([METRICS_FILE])}}));
            mounts.push(mount_key("metrics-config", METRICS_FILE, &path));
        }
        env.users(self, "dcgmExporter");
        let needs_api = [POD_LABELS, POD_UID]
            .iter()
            .any(|name| env.get(name).is_some_and(|value| value.eq_ignore_ascii_case("true")))
            || env.get("DCGM_EXPORTER_CONFIGMAP_DATA").is_some_and(|value| value != "none");

        let mut container = self.container(
            EXPORTER_APP,
            "dcgmExporter",
            "dcgmExporter",
            image.as_deref().unwrap_or_default(),
        );
        let health = json!({"port": METRICS_PORT, "path": "/health"});
        (container["env"], container["volumeMounts"]) = (json!(env.0), json!(mounts));
        container["ports"] = json!([{"name": "metrics", "containerPort": METRICS_PORT}]);
        container["livenessProbe"] =
            json!({"httpGet": health, "initialDelaySeconds": 45, "periodSeconds": 5});
        container["readinessProbe"] = json!({"httpGet": health});
        let mut daemonset = self.monitor(EXPORTER_APP, "dcgmExporter", container);
        let template = &mut daemonset["spec"]["template"];
        for (key, value) in
            spec.get::<BTreeMap<String, String>>("dcgmExporter.annotations").unwrap_or_default()
        {
            template["metadata"]["annotations"][key] = json!(value);
        }
        let pod = &mut template["spec"];
        extend(&mut pod["volumes"], volumes);
        (pod["hostPID"], pod["automountServiceAccountToken"]) =
            (json!(is_set("hostPID").then_some(true)), json!(needs_api));
        pod["serviceAccountName"] = json!(needs_api.then_some("gpuwright-dcgm-exporter"));

        let name = if self.around.settings.agent.pool_label.is_some() { BESIDE_POOLS } else { EXPORTER_APP };
        let mut service = service(name, EXPORTER_APP, "gpu-metrics", METRICS_PORT);
        service["metadata"]["annotations"] = json!({"prometheus.io/scrape": "true"});
        for field in ["type", "internalTrafficPolicy"] {
            service["spec"][field] = json!(spec.text(&format!("dcgmExporter.service.{field}")));
        }
        let objects = [daemonset, service].into_iter().chain(self.service_monitor()).collect();
        image.and(has_list).map(|()| objects)
    }

    fn service_monitor(&self) -> Option<Value> {
        let get = |field: &str| self.spec.get::<Value>(&format!("dcgmExporter.serviceMonitor.{field}"));
        self.spec.is_on("dcgmExporter.serviceMonitor", false).then(|| {
            let mut labels: BTreeMap<String, String> =
                self.spec.get("dcgmExporter.serviceMonitor.additionalLabels").unwrap_or_default();
            labels.entry("app".to_owned()).or_insert(EXPORTER_APP.to_owned());
            let mut endpoint = json!({"port": "gpu-metrics", "path": "/metrics"});
            for field in ["interval", "scrapeTimeout", "honorLabels", "relabelings"] {
                endpoint[field] = json!(get(field));
            }
            json!({
                "apiVersion": "monitoring.coreos.com/v1",
                "kind": "ServiceMonitor",
                "metadata": {"name": EXPORTER_APP, "labels": labels},
                "spec": {
                    "endpoints": [endpoint],
                    "jobLabel": "app",
                    "namespaceSelector": {"matchNames": [self.around.settings.namespace]},
                    "selector": {"matchLabels": {"app": EXPORTER_APP}},
                },
            })
        })
    }
}
