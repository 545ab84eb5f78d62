//! CDI specs, under the kinds and names of NVIDIA's device plugin, so that its pods can still restart.

use std::collections::BTreeMap;
use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use gpuwright_model::{
    ContainerEdits, DeviceId, DeviceNode, HostFile, IdStrategy, Inventory, Library, MigMode, MigStrategy,
    VISIBLE_PREFIX,
};
use serde_json::{Map, Value, json};

use crate::Handover;
use crate::handover::VENDOR;

const READ_ONLY: [&str; 5] = ["ro", "nosuid", "nodev", "rbind", "rprivate"];
const SOCKET: [&str; 5] = ["nosuid", "nodev", "rbind", "rprivate", "noexec"];

/// The name of the spec file of a class.
pub fn cdi_file(class: &str) -> String {
    format!("{VENDOR}-{class}.json")
}

const CLAIM_VENDOR: &str = "k8s.gpu.nvidia.com";

pub fn claim_cdi_file(uid: &str) -> String {
    format!("{CLAIM_VENDOR}-claim_{uid}.json")
}

pub fn claim_cdi_device(uid: &str, device: &str) -> String {
    format!("{CLAIM_VENDOR}/claim={uid}-{device}")
}

fn node(node: &DeviceNode) -> Value {
    let (major, minor, mode) = node.details.unwrap_or_default();
    let mut value = json!({"path": node.file.path, "hostPath": node.file.on_host, "permissions": "rwm"});
    for (name, number) in [("major", major), ("minor", minor), ("fileMode", mode)]
        .into_iter()
        .filter(|(_, number)| *number != 0)
    {
        value[name] = number.into();
    }
    value
}

fn mount(file: &HostFile, options: [&str; 5]) -> Value {
    json!({"hostPath": file.on_host, "containerPath": file.path, "options": options})
}

fn edits(lists: impl IntoIterator<Item = (&'static str, Vec<Value>)>) -> Value {
    lists
        .into_iter()
        .filter(|(_, items)| !items.is_empty())
        .map(|(name, items)| (name.to_owned(), items.into()))
        .collect::<Map<_, _>>()
        .into()
}

fn node_edits<'a>(nodes: impl Iterator<Item = &'a DeviceNode> + Clone) -> [(&'static str, Vec<Value>); 2] {
    let groups: std::collections::BTreeSet<_> = nodes.clone().filter_map(|node| node.group).collect();
    [
        ("deviceNodes", nodes.map(node).collect()),
        ("additionalGids", groups.into_iter().map(Value::from).collect()),
    ]
}

/// With the lowest version that has every field in use, since runtimes refuse versions that they do not know.
fn spec(class: &str, devices: Vec<Value>, common: Value) -> (String, Value) {
    let has_groups = devices
        .iter()
        .map(|device| &device["containerEdits"])
        .chain([&common])
        .any(|all| all.get("additionalGids").is_some());
    let version = if has_groups { "0.7.0" } else { "0.5.0" };
    (
        cdi_file(class),
        json!({"cdiVersion": version, "kind": format!("{VENDOR}/{class}"), "devices": devices, "containerEdits": common}),
    )
}

impl Handover {
    /// The specs by file name. `is_in_use` says whether a pod may still ask for a device under a name that the
    /// present settings would not give it.
    pub fn cdi_specs(
        &self,
        inventory: &Inventory,
        is_in_use: impl Fn(&DeviceId, &str) -> bool,
    ) -> BTreeMap<String, Value> {
        let (mut devices, current) = (Vec::new(), self.settings.id_strategy.unwrap_or_default());
        for gpu in inventory.gpus.iter().filter(|gpu| !gpu.is_display()) {
            for (position, id) in gpu.device_ids().enumerate() {
                let is_offered = position > 0
                    || gpu.mode() == MigMode::Off
                    || self.settings.scheme().strategy == MigStrategy::None;
                let names = [IdStrategy::Uuid, IdStrategy::Index]
                    .map(|strategy| (strategy, self.name(&id, strategy)));
                for (_, name) in names
                    .into_iter()
                    .filter(|(by, name)| (is_offered && *by == current) || is_in_use(&id, name))
                {
                    let nodes = [&self.files.nodes, &self.files.display_nodes]
                        .into_iter()
                        .filter_map(|all| all.get(&id))
                        .flatten();
                    let mut own = edits(node_edits(nodes));
                    // A simulated GPU has no node, and a runtime refuses a device that changes nothing.
                    if own == json!({}) {
                        own = json!({"env": [format!("GPUWRIGHT_SIM_DEVICE_{}_{position}={id}", gpu.index)]});
                    }
                    devices.push(json!({"name": name, "containerEdits": own}));
                }
            }
        }
        let extras = self.extras().map(|(class, name)| {
            let (nodes, files) = &self.files.extras[class];
            let own = edits(
                node_edits(nodes.iter())
                    .into_iter()
                    .chain([("mounts", files.iter().map(|file| mount(file, READ_ONLY)).collect())]),
            );
            spec(class, vec![json!({"name": name, "containerEdits": own})], json!({}))
        });
        // A spec without devices is invalid, and some runtimes then refuse all others.
        extras
            .chain(
                (!devices.is_empty())
                    .then(|| spec("gpu", devices, self.common_edits(&inventory.driver_version))),
            )
            .collect()
    }

    /// The spec of one claim, whose devices are given by name and UUID. `simulated` is for a simulated node's tools.
    pub fn claim_spec(
        &self,
        uid: &str,
        devices: &BTreeMap<&str, DeviceId>,
        driver_version: &str,
        simulated: &ContainerEdits,
    ) -> Value {
        let device = |(name, id): (&&str, &DeviceId)| {
            let nodes = [&self.files.nodes, &self.files.display_nodes]
                .into_iter()
                .filter_map(|all| all.get(id))
                .flatten();
            let mut own = edits(node_edits(nodes));
            if own == json!({}) {
                own = json!({"env": [format!("{VISIBLE_PREFIX}{}={id}", name.replace('-', "_"))]});
            }
            json!({"name": format!("{uid}-{name}"), "containerEdits": own})
        };
        let mut common = self.common_edits(driver_version);
        let options =
            |file: &HostFile| if simulated.read_only.contains(&file.path) { READ_ONLY } else { SOCKET };
        let env = simulated
            .env
            .iter()
            .map(|(name, value)| Value::from(format!("{name}={value}")))
            .collect::<Vec<_>>();
        for (key, more) in [
            ("env", env),
            ("mounts", simulated.mounts.iter().map(|file| mount(file, options(file))).collect()),
        ] {
            if !more.is_empty() {
                common[key] = common[key].as_array().into_iter().flatten().cloned().chain(more).collect();
            }
        }
        let (_, mut spec) = spec("claim", devices.iter().map(device).collect(), common);
        spec["kind"] = json!(format!("{CLAIM_VENDOR}/claim"));
        spec
    }

    fn common_edits(&self, driver_version: &str) -> Value {
        let files = &self.files;
        let cuda = files
            .libraries
            .iter()
            .find(|library| is_cuda(library))
            .and_then(|library| library.file.path.parent());
        let env = cuda.map(|folder| format!("NVIDIA_CTK_LIBCUDA_DIR={}", folder.display())).into_iter();
        // This stops NVIDIA's runtime from acting on an image's own `all`.
        let env = env.chain(["NVIDIA_VISIBLE_DEVICES=void".to_owned()]).map(Value::from).collect();

        let (hooks, stand_ins) = match &files.hook {
            Some(program) => (self.hooks(program, driver_version), Vec::new()),
            None => (Vec::new(), files.libraries.iter().flat_map(under_link_names).collect()),
        };
        let read_only =
            files.others.iter().chain(files.libraries.iter().map(|library| &library.file)).chain(&stand_ins);
        let mounts = read_only
            .map(|file| mount(file, READ_ONLY))
            .chain(files.sockets.iter().map(|file| mount(file, SOCKET)));
        let mut nodes: Vec<_> = files.control_nodes.iter().collect();
        nodes.sort_by_key(|node| &node.file.path);
        edits(node_edits(nodes.into_iter()).into_iter().chain([
            ("env", env),
            ("hooks", hooks),
            ("mounts", mounts.collect()),
        ]))
    }

    fn hooks(&self, program: &Path, driver_version: &str) -> Vec<Value> {
        let libraries = &self.files.libraries;
        let links = libraries.iter().flat_map(|library| {
            links(library)
                .into_iter()
                .map(move |(target, name)| (target, library.file.path.with_file_name(name)))
        });
        let links =
            links.flat_map(|(target, link)| ["--link".to_owned(), format!("{target}::{}", link.display())]);
        let folders: std::collections::BTreeSet<_> =
            libraries.iter().filter_map(|library| library.file.path.parent()).collect();
        let all = [
            ("create-symlinks", links.collect()),
            ("enable-cuda-compat", vec![format!("--host-driver-version={driver_version}")]),
            (
                "update-ldcache",
                folders
                    .into_iter()
                    .flat_map(|folder| ["--folder".to_owned(), folder.display().to_string()])
                    .collect(),
            ),
            ("disable-device-node-modification", Vec::new()),
            ("update-application-profile", Vec::new()),
        ];
        let is_on = |name: &str| {
            !self.settings.disabled_hooks.iter().flatten().any(|off| off == name || off == "all")
        };
        let opening: &[_] =
            if program.ends_with("nvidia-ctk") { &["nvidia-ctk", "hook"] } else { &["nvidia-cdi-hook"] };
        let hook = |(name, arguments): (&str, Vec<String>)| {
            let args: Vec<_> =
                opening.iter().copied().chain([name]).chain(arguments.iter().map(String::as_str)).collect();
            json!({"hookName": "createContainer", "path": program, "args": args, "env": ["NVIDIA_CTK_DEBUG=false"]})
        };
        all.into_iter().filter(|(name, _)| is_on(name) && !libraries.is_empty()).map(hook).collect()
    }
}

fn file_name(library: &Library) -> String {
    library.file.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

fn is_cuda(library: &Library) -> bool {
    file_name(library).starts_with("libcuda.so.")
}

/// The other names that a library goes by, each with the name that it leads to.
fn links(library: &Library) -> Vec<(String, String)> {
    let own = file_name(library);
    let unversioned =
        ["libcuda.so", "libnvidia-opticalflow.so"].into_iter().find(|name| own.starts_with(name));
    let unversioned = library.soname.clone().zip(unversioned.map(str::to_owned));
    let indirect =
        own.starts_with("libGLX_nvidia.so.").then(|| (own.clone(), "libGLX_indirect.so.0".to_owned()));
    unversioned
        .into_iter()
        .chain(indirect)
        .chain(library.soname.clone().map(|soname| (own, soname)))
        .collect()
}

/// With no hook to make links and refresh the loader's cache, the file is mounted under each of its names, in the
/// folders that Debian's and Red Hat's loaders search by themselves.
fn under_link_names(library: &Library) -> Vec<HostFile> {
    let names: Vec<_> =
        links(library).into_iter().map(|(_, name)| name).chain([file_name(library)]).collect();
    let folders = [PathBuf::from(format!("/usr/lib/{ARCH}-linux-gnu")), "/usr/lib64".into()];
    let paths = folders
        .iter()
        .flat_map(|folder| names.iter().map(|name| folder.join(name)))
        .filter(|path| *path != library.file.path);
    paths.map(|path| HostFile { path, on_host: library.file.on_host.clone() }).collect()
}
