//! Finds the driver's files that containers need, and their paths on the host.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use gpuwright_model::{
    DeviceNode, DriverFiles, Gpu, HostFile, Inventory, Library, PluginSettings, Suffix, join,
};

use crate::roots::below;
use crate::{Roots, device_nodes};

/// The link in a simulated driver root by which its library finds the machine's folder.
pub const MACHINE_LINK: &str = "simulated-machine";

const PROGRAMS: [&str; 7] =
    ["smi", "debugdump", "persistenced", "cuda-mps-control", "cuda-mps-server", "imex", "imex-ctl"];
/// These have versions of their own.
const OTHER_LIBRARIES: [&str; 3] =
    ["libnvidia-nvvm70.so.", "libnvidia-egl-gbm.so.", "libnvidia-egl-wayland.so."];
const SETTINGS: [&str; 8] = [
    "glvnd/egl_vendor.d/10_nvidia.json",
    "egl/egl_external_platform.d/10_nvidia_wayland.json",
    "egl/egl_external_platform.d/15_nvidia_gbm.json",
    "vulkan/icd.d/nvidia_icd.json",
    "vulkan/icd.d/nvidia_layers.json",
    "vulkan/implicit_layer.d/nvidia_layers.json",
    "OpenCL/vendors/nvidia.icd",
    "nvidia/nvoptix.bin",
];
const SOCKETS: [&str; 3] =
    ["run/nvidia-persistenced/socket", "run/nvidia-fabricmanager/socket", "tmp/nvidia-mps"];
const HOOKS: [&str; 4] = [
    "/usr/bin/nvidia-ctk",
    "/usr/bin/nvidia-cdi-hook",
    "/usr/local/nvidia/toolkit/nvidia-cdi-hook",
    "/usr/local/bin/nvidia-cdi-hook",
];

/// A folder as we see it, and as the host does.
struct Place(PathBuf, PathBuf);

impl Place {
    fn file(&self, path: impl AsRef<Path>) -> HostFile {
        let path = path.as_ref().strip_prefix(&self.0).unwrap_or(path.as_ref());
        HostFile { path: below(Path::new("/"), path), on_host: below(&self.1, path) }
    }

    fn existing(&self, path: &str) -> Option<HostFile> {
        below(&self.0, path).exists().then(|| self.file(path))
    }

    fn node(&self, path: &str) -> DeviceNode {
        let node = fs::metadata(below(&self.0, path)).ok().filter(|node| node.file_type().is_char_device());
        DeviceNode {
            file: self.file(path),
            details: node.as_ref().map(|node| {
                (rustix::fs::major(node.rdev()), rustix::fs::minor(node.rdev()), node.mode() & 0o777)
            }),
            group: node.filter(|node| node.gid() != 0 && node.mode() & 0o006 != 0o006).map(|node| node.gid()),
        }
    }

    /// The nodes in a folder of `dev` whose names start with one of `prefixes`.
    fn nodes(&self, folder: &str, prefixes: &[&str]) -> Vec<DeviceNode> {
        let matching = names(&below(&self.0, folder))
            .into_iter()
            .filter(|name| prefixes.iter().any(|prefix| name.starts_with(prefix)));
        matching.map(|name| self.node(&format!("{folder}/{name}"))).collect()
    }
}

pub(crate) fn names(folder: &Path) -> Vec<String> {
    let mut names: Vec<_> = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| entry.file_name().into_string().ok())
        .collect();
    names.sort();
    names
}

/// `host` is where the host's root is mounted, if it is.
pub(crate) fn find(
    roots: &Roots,
    host: Option<&Path>,
    inventory: &Inventory,
    settings: &PluginSettings,
) -> Result<DriverFiles, String> {
    let as_mounted = || {
        below(
            Path::new("/"),
            host.map_or(Path::new(""), |host| roots.base.strip_prefix(host).unwrap_or(&roots.base)),
        )
    };
    let base = Place(roots.base.clone(), settings.driver_root.clone().unwrap_or_else(as_mounted));
    let on_host =
        |root: &Path| if root.starts_with(&base.0) { base.file(root).on_host } else { root.to_owned() };
    let driver = Place(roots.driver(), on_host(&roots.driver()));
    let dev = Place(roots.dev(), settings.dev_root.clone().unwrap_or_else(|| on_host(&roots.dev())));

    let control =
        ["nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset"].map(|name| format!("dev/{name}"));
    let mut files = DriverFiles {
        control_nodes: control
            .iter()
            .filter(|path| dev.existing(path).is_some())
            .map(|path| dev.node(path))
            .collect(),
        extras: extras(&driver, &dev),
        ..DriverFiles::default()
    };
    if settings.imex_channel.zip(settings.imex_required) == Some((true, true))
        && !files.extras.contains_key("imex-channel")
    {
        return Err(format!(
            "IMEX channel 0 is required, and there is no {}",
            dev.0.join("dev/nvidia-caps-imex-channels/channel0").display()
        ));
    }
    if settings.uses_cdi() || settings.pass_device_specs == Some(true) {
        inventory.gpus.iter().try_for_each(|gpu| add_nodes(&mut files, roots, &dev, gpu))?;
    }
    if settings.uses_cdi() {
        add_driver(&mut files, roots, &driver, &inventory.driver_version)?;
        let candidates =
            settings.hook_path.clone().map_or(HOOKS.map(PathBuf::from).into(), |path| vec![path]);
        // With no view of the host, the program is taken on trust, as NVIDIA's plugin takes it.
        files.hook = candidates
            .into_iter()
            .find(|path| host.is_none_or(|host| below(host, path).symlink_metadata().is_ok()));
    }
    Ok(files)
}

fn extras(driver: &Place, dev: &Place) -> BTreeMap<&'static str, (Vec<DeviceNode>, Vec<HostFile>)> {
    let for_gds =
        ["run/udev", "etc/cufile.json"].into_iter().filter_map(|path| driver.existing(path)).collect();
    let all = [
        ("imex-channel", (dev.nodes("dev/nvidia-caps-imex-channels", &["channel0"]), Vec::new())),
        ("gdrcopy", (dev.nodes("dev", &["gdrdrv"]), Vec::new())),
        ("gds", (dev.nodes("dev", &["nvidia-fs"]), for_gds)),
        ("mofed", (dev.nodes("dev/infiniband", &["uverbs", "rdma_cm"]), Vec::new())),
    ];
    all.into_iter().filter(|(_, (nodes, _))| !nodes.is_empty()).collect()
}

fn add_nodes(files: &mut DriverFiles, roots: &Roots, dev: &Place, gpu: &Gpu) -> Result<(), String> {
    let own = dev.node(&format!("dev/nvidia{}", gpu.minor));
    let drm = names(&roots.sys().join(format!("bus/pci/devices/{}/drm", gpu.pci_address)))
        .into_iter()
        .map(|name| format!("dev/dri/{name}"));
    let drm: Vec<_> = drm.filter(|path| dev.existing(path).is_some()).map(|path| dev.node(&path)).collect();
    files.nodes.insert(gpu.uuid.device(), vec![own.clone()]);
    files.display_nodes.insert(gpu.uuid.device(), drm.clone());
    if gpu.instances().is_empty() {
        return Ok(());
    }
    let path = roots.proc().join("driver/nvidia-caps/mig-minors");
    let table =
        fs::read_to_string(&path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
    let minors = device_nodes::minors(&table);
    for (instance, part) in gpu.instances().iter().flat_map(|gi| gi.compute.iter().map(move |ci| (gi, ci))) {
        let mut nodes = vec![own.clone()];
        for name in device_nodes::capabilities(gpu, instance, part) {
            let minor =
                minors.get(name.as_str()).ok_or_else(|| format!("{} has no {name}", path.display()))?;
            nodes.push(dev.node(&format!("dev/nvidia-caps/nvidia-cap{minor}")));
        }
        files.nodes.insert(part.uuid.clone(), nodes);
        if instance.profile.suffix == Suffix::Graphics {
            files.display_nodes.insert(part.uuid.clone(), drm.clone());
        }
    }
    Ok(())
}

fn add_driver(files: &mut DriverFiles, roots: &Roots, driver: &Place, version: &str) -> Result<(), String> {
    let folders: Vec<_> =
        roots.library_folders().into_iter().map(|folder| below(&driver.0, folder)).collect();
    let wanted = format!("libnvidia-ml.so.{version}");
    let folder = folders.iter().find(|folder| folder.join(&wanted).exists()).ok_or_else(|| {
        format!(
            "{wanted} is not in {}; set --driver-root or --driver-library-dir",
            join(folders.iter().map(|folder| folder.display()))
        )
    })?;
    for folder in [folder.clone(), folder.join("vdpau")] {
        let all = names(&folder);
        let is_wanted = |name: &&String| {
            name.ends_with(&format!(".so.{version}"))
                || OTHER_LIBRARIES.iter().any(|stem| name.starts_with(stem))
        };
        for name in all.iter().filter(is_wanted).filter(|name| !folder.join(name).is_symlink()) {
            // ldconfig has made a link under the SONAME, which ends in a number.
            let leads_here =
                |link: &&String| fs::read_link(folder.join(link)).is_ok_and(|target| target.ends_with(name));
            let stem = name.split(".so").next().unwrap_or_default();
            let soname =
                all.iter().filter(|link| link.starts_with(&format!("{stem}.so."))).find(leads_here).cloned();
            files.libraries.push(Library { file: driver.file(folder.join(name)), soname });
        }
    }
    files.others.extend(
        PROGRAMS
            .iter()
            .filter_map(|name| roots.installed_program(&format!("nvidia-{name}")))
            .map(|path| driver.file(path)),
    );
    let firmware = format!("lib/firmware/nvidia/{version}");
    files.others.extend(
        names(&driver.0.join(&firmware))
            .iter()
            .filter(|name| name.starts_with("gsp"))
            .map(|name| driver.file(format!("{firmware}/{name}"))),
    );
    let in_either = |path: &&str| {
        ["etc", "usr/share"].iter().find_map(|folder| driver.existing(&format!("{folder}/{path}")))
    };
    files.others.extend(SETTINGS.iter().filter_map(in_either).chain(driver.existing(MACHINE_LINK)));
    files.sockets.extend(SOCKETS.iter().filter_map(|path| driver.existing(path)));
    Ok(())
}
