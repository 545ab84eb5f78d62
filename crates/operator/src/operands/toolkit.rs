//! The container toolkit's DaemonSet, and the RuntimeClasses for the handlers that it adds.

use std::path::Path;

use gpuwright_api::TOOLKIT_APP;
use serde_json::{Value, json};

use super::parts::Access::{Follow, ReadAndFollow, Write};
use super::parts::{Env, OR_CREATE, for_selinux, host_path, label, mount, shell};
use super::{Draft, LASTING_LABEL, extend};
use crate::Runtime;
use crate::policy::USUAL_TOOLKIT;

const HOOKS: &str = "/usr/share/containers/oci/hooks.d";
/// For when the usual name is taken by a class with another handler, as on a cluster with simulated nodes.
const OWN_CLASS: &str = "gpuwright-nvidia";

/// The toolkit restarts containerd, which loses track of a container that has only just started.
const START: &str = "read -r now rest </proc/uptime; echo ${now%.*} >/gpuwright/started
set -a && . /gpuwright/driver-ready && sleep 5 && exec nvidia-toolkit";
/// Ready once this run of the container has installed the toolkit, has named it in the runtime's config or in a hook,
/// and has restarted the runtime, which makes its socket anew. Files from an earlier run count for nothing.
///
/// A set-up that shows in none of these must not keep the GPUs from pods for good, so 30 seconds after the
/// installation count too. The image has little but a shell.
const PROBE: &str = r#"is_new() { [ -e /gpuwright/started ] && [ "$1" -nt /gpuwright/started ]; }
is_new "${ROOT%/}/toolkit" || exit 1
if [ -z "$RUNTIME_SOCKET" ] || is_new "$RUNTIME_SOCKET"; then
  for file in "$RUNTIME_DROP_IN_CONFIG" "$RUNTIME_CONFIG" /usr/share/containers/oci/hooks.d/*; do
    [ -f "$file" ] && is_new "$file" || continue
    while read -r line || [ -n "$line" ]; do case $line in *"${ROOT%/}/toolkit/"*) exit 0; esac; done <"$file"
  done
fi
read -r now rest </proc/uptime
is_new /gpuwright/installed || echo "${now%.*}" >/gpuwright/installed
read -r installed </gpuwright/installed && [ $((${now%.*} - installed)) -ge 30 ]"#;

/// The toolkit's variables, and the host's folders that they lead into.
struct Setup {
    env: Env,
    volumes: Vec<Value>,
    mounts: Vec<Value>,
}

impl Setup {
    /// Mounts the folder of the host's file that the first of `variables` names, and points all of them there.
    fn reach(
        &mut self,
        variables: &[&str],
        usual: &str,
        volume: &str,
        kind: &str,
        at: &str,
    ) -> Result<String, String> {
        let on_host = variables.iter().find_map(|name| self.env.get(name)).unwrap_or(usual).to_owned();
        let path = Path::new(&on_host);
        let (folder, file) = path.parent().zip(path.file_name()).filter(|_| path.is_absolute()).ok_or_else(|| {
            format!("spec.toolkit.env: {} is {on_host:?}, which is not the absolute path of a file on the host", variables[0])
        })?;
        self.volumes.push(host_path(volume, &folder.to_string_lossy(), kind));
        self.mounts.push(mount(volume, at, Write));
        for name in variables {
            self.env.set(name, &format!("{at}{}", file.display()));
        }
        Ok(on_host)
    }

    fn reach_runtime(&mut self, runtime: Runtime) -> Result<(), String> {
        let (config, drop_in, socket) = match runtime {
            Runtime::Containerd => (
                "/etc/containerd/config.toml",
                Some("/etc/containerd/conf.d/99-nvidia.toml"),
                Some("/run/containerd/containerd.sock"),
            ),
            Runtime::Crio => ("/etc/crio/config.toml", Some("/etc/crio/crio.conf.d/99-nvidia.conf"), None),
            Runtime::Docker => ("/etc/docker/daemon.json", None, Some("/var/run/docker.sock")),
        };
        let (name, prefix) = (runtime.name(), runtime.name().to_uppercase());
        self.reach(
            &[&format!("{prefix}_CONFIG"), "RUNTIME_CONFIG"],
            config,
            &format!("{name}-config"),
            OR_CREATE,
            "/runtime/config-dir/",
        )?;
        if let Some(usual) = drop_in {
            let on_host = self.reach(
                &["RUNTIME_DROP_IN_CONFIG"],
                usual,
                &format!("{name}-drop-in-config"),
                OR_CREATE,
                "/runtime/config-dir.d/",
            )?;
            self.env.set("RUNTIME_DROP_IN_CONFIG_HOST_PATH", &on_host);
        }
        if let Some(usual) = socket {
            self.reach(
                &[&format!("{prefix}_SOCKET"), "RUNTIME_SOCKET"],
                usual,
                &format!("{name}-socket"),
                "",
                "/runtime/sock-dir/",
            )?;
        }
        if let Some(sources) = self.env.get("RUNTIME_CONFIG_SOURCE") {
            let inside = |source: &str| {
                source
                    .strip_prefix("file=")
                    .map_or(source.to_owned(), |path| format!("file=/host/{}", path.trim_start_matches('/')))
            };
            let sources = sources.split(',').map(inside).collect::<Vec<_>>().join(",");
            self.env.set("RUNTIME_CONFIG_SOURCE", &sources);
        }
        Ok(())
    }
}

impl Draft<'_> {
    fn handler(&self) -> String {
        self.spec.text("operator.runtimeClass").unwrap_or("nvidia".to_owned())
    }

    pub(super) fn uses_nri(&self) -> bool {
        self.spec.get("cdi.nriPluginEnabled").unwrap_or(false)
    }

    fn class_name(&self) -> String {
        let handler = self.handler();
        let is_taken =
            self.around.landscape.foreign_classes.get(&handler).is_some_and(|other| *other != handler);
        if is_taken { OWN_CLASS.to_owned() } else { handler }
    }

    /// The one that DCGM runs under, unless it gets its GPUs through a hook or NRI.
    pub(super) fn runtime_class(&self) -> Option<String> {
        let uses_hook = !self.spec.is_on("cdi", true) && self.around.landscape.runtime() == Runtime::Crio;
        (!uses_hook && !self.uses_nri()).then(|| self.class_name())
    }

    pub(super) fn add_toolkit(&mut self) {
        let (is_on, uses_cdi) = (self.spec.is_on("toolkit", true), self.spec.is_on("cdi", true));
        if self.uses_nri() && !(is_on && uses_cdi) {
            self.spec.complain("cdi.nriPluginEnabled", "this needs spec.cdi and spec.toolkit to be enabled");
        }
        let own = (self.class_name(), self.handler());
        let for_cdi = ["nvidia-cdi", "nvidia-legacy"].map(|name| (name.to_owned(), name.to_owned()));
        let mut classes: Vec<_> = [own].into_iter().chain(for_cdi.into_iter().filter(|_| uses_cdi)).collect();
        classes.retain(|(name, _)| {
            !self.uses_nri() && !self.around.landscape.foreign_classes.contains_key(name)
        });
        let class = |(name, handler): &(String, String)| json!({"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass", "metadata": {"name": name, "labels": {LASTING_LABEL: "true"}}, "handler": handler});
        self.deploy(
            &classes.iter().map(|(name, _)| name.as_str()).collect::<Vec<_>>(),
            Ok(classes.iter().map(class).collect()),
        );
        if !is_on {
            return;
        }
        let landscape = &self.around.landscape;
        self.design.problems.extend(landscape.runtimes.iter().skip(1).map(|(runtime, node)| {
            format!(
                "Node {node} runs {}, and the toolkit is set up for {}; label such nodes nvidia.com/gpu.deploy.container-toolkit=false, and install their own",
                runtime.name(),
                landscape.runtime().name()
            )
        }));
        self.deploy(&[TOOLKIT_APP], self.toolkit(uses_cdi).map(|daemonset| vec![daemonset]));
    }

    fn toolkit(&self, uses_cdi: bool) -> Result<Value, String> {
        let (spec, runtime) = (&self.spec, self.around.landscape.runtime());
        let (folder, root) =
            (spec.path("toolkit.installDir", USUAL_TOOLKIT), spec.path("hostPaths.rootFS", "/"));
        let mut env = Env::default();
        env.set("ROOT", &folder)
            .set("NVIDIA_CONTAINER_RUNTIME_MODES_CDI_DEFAULT_KIND", "management.nvidia.com/gpu");
        env.set("NVIDIA_VISIBLE_DEVICES", "void").set("TOOLKIT_PID_FILE", "/run/nvidia/toolkit/toolkit.pid");
        env.field("NRI_NAMESPACE", "metadata.namespace");
        if root != "/" {
            env.set("HOST_ROOT", &root);
        }
        if uses_cdi {
            // The toolkit reads the general variable first, so that has to follow the user's.
            let asked = spec.variables("toolkit", |name| {
                name == format!("{}_SET_AS_DEFAULT", runtime.name().to_uppercase())
            });
            env.set("CDI_ENABLED", "true")
                .set("NVIDIA_RUNTIME_SET_AS_DEFAULT", asked.values().next().map_or("false", String::as_str));
            env.set("NVIDIA_CONTAINER_RUNTIME_MODE", "cdi")
                .set("CRIO_CONFIG_MODE", "config")
                .flag("ENABLE_NRI_PLUGIN", self.uses_nri());
        } else if runtime == Runtime::Crio {
            env.set("CRIO_CONFIG_MODE", "hook");
        }
        env.users(self, "toolkit").set("RUNTIME", runtime.name());
        if runtime == Runtime::Containerd && !self.uses_nri() {
            env.set("CONTAINERD_RUNTIME_CLASS", &self.handler());
        }
        let from_host = [
            ("toolkit-root", "/run/nvidia/toolkit", OR_CREATE, None, Write),
            ("run-nvidia-validations", "/run/nvidia/validations", OR_CREATE, None, Write),
            ("toolkit-install-dir", &folder, "", None, Write),
            (
                "crio-hooks",
                if runtime == Runtime::Crio { HOOKS } else { "/run/containers/oci/hooks.d" },
                "",
                Some(HOOKS),
                Write,
            ),
            (
                "driver-install-dir",
                &spec.path("hostPaths.driverInstallDir", "/run/nvidia/driver"),
                OR_CREATE,
                Some("/driver-root"),
                Follow,
            ),
            ("cdi-root", "/var/run/cdi", OR_CREATE, None, Write),
        ];
        let (volumes, mounts) = from_host
            .into_iter()
            .map(|(name, path, kind, at, access)| {
                (host_path(name, path, kind), mount(name, at.unwrap_or(path), access))
            })
            .unzip();
        let mut setup = Setup { env, volumes, mounts };
        let reached = if self.uses_nri() {
            setup
                .reach(
                    &["NRI_SOCKET"],
                    "/var/run/nri/nri.sock",
                    "nri-socket",
                    OR_CREATE,
                    "/runtime/nri-sock-dir/",
                )
                .map(drop)
        } else {
            setup.reach_runtime(runtime)
        };
        let image = self.image("toolkit", "CONTAINER_TOOLKIT_IMAGE");
        let mut container = self.container(
            "nvidia-container-toolkit-ctr",
            "toolkit",
            "toolkit",
            image.as_deref().unwrap_or_default(),
        );
        (container["command"], container["args"]) = (json!(["/bin/sh", "-c"]), json!([START]));
        (container["env"], container["securityContext"]) = (json!(setup.env.0), for_selinux());
        container["readinessProbe"] = json!({"exec": shell(PROBE), "periodSeconds": 5, "timeoutSeconds": 5});
        setup
            .mounts
            .extend([mount("host-root", "/host", ReadAndFollow), mount("gpuwright", "/gpuwright", Write)]);
        container["volumeMounts"] = json!(setup.mounts);

        let mut pod = self.pod_after(
            &["wait", "--env-file=/gpuwright/driver-ready"],
            "container-toolkit",
            &["toolkit"],
        );
        extend(&mut pod["initContainers"][0]["volumeMounts"], [mount("gpuwright", "/gpuwright", Write)]);
        extend(
            &mut pod["volumes"],
            setup.volumes.into_iter().chain([json!({"name": "gpuwright", "emptyDir": {}})]),
        );
        (pod["containers"], pod["hostPID"]) = (json!([container]), json!(true));
        let mut daemonset = self.daemonset(TOOLKIT_APP, pod, true);
        label(&mut daemonset, &[(LASTING_LABEL, true.to_string())].into());
        image.and(reached).map(|()| daemonset)
    }
}
