//! The device nodes that containers need.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use gpuwright_model::{
    DeviceNode, DisplayNodes, DriverFiles, Gpu, HostFile, Inventory, PluginSettings, Suffix, Symlink,
};

use super::{FilesError, Root, names};
use crate::{Roots, below, device_nodes, driver_nodes};

/// The device nodes without which CUDA cannot start.
const REQUIRED_NODES: [&str; 2] = ["dev/nvidiactl", "dev/nvidia-uvm"];
const OPTIONAL_NODES: [&str; 2] = ["dev/nvidia-uvm-tools", "dev/nvidia-modeset"];

impl Root {
    fn node(&self, path: &str) -> Result<DeviceNode, FilesError> {
        let mounted = below(&self.mounted, path);
        let node =
            fs::metadata(&mounted).map_err(|source| FilesError::NoDeviceNode { path: mounted, source })?;
        let is_device = node.file_type().is_char_device();
        let is_open_to_all = node.mode() & 0o006 == 0o006;
        let number = node.rdev();
        Ok(DeviceNode {
            file: HostFile { path: below(Path::new("/"), path), on_host: below(&self.on_host, path) },
            details: is_device
                .then(|| (rustix::fs::major(number), rustix::fs::minor(number), node.mode() & 0o777)),
            group: (is_device && node.gid() != 0 && !is_open_to_all).then(|| node.gid()),
        })
    }

    /// The nodes in a folder whose names start with one of `prefixes`.
    fn nodes(&self, folder: &str, prefixes: &[&str]) -> Vec<DeviceNode> {
        let is_wanted = |name: &String| prefixes.iter().any(|prefix| name.starts_with(prefix));
        let wanted = self.names(folder).into_iter().filter(is_wanted);
        wanted.filter_map(|name| self.node(&format!("{folder}/{name}")).ok()).collect()
    }
}

pub(super) fn add(
    files: &mut DriverFiles,
    roots: &Roots,
    driver: &Root,
    dev: &Root,
    inventory: &Inventory,
    settings: &PluginSettings,
) -> Result<(), FilesError> {
    let names_nodes = settings.uses_cdi() || settings.pass_device_specs == Some(true);
    // WSL has this one node for everything.
    let is_wsl = dev.node("dev/dxg").is_ok();
    if !is_wsl && (names_nodes || driver_nodes::sees_drivers_dev(roots)) {
        for path in REQUIRED_NODES {
            files.control_nodes.push(dev.node(path)?);
        }
        if driver_nodes::lacks_uvm_module(roots) {
            return Err(FilesError::NoUvmModule);
        }
    }
    files.control_nodes.extend(OPTIONAL_NODES.iter().filter_map(|path| dev.node(path).ok()));

    files.extras = extras(driver, dev);
    let needs_imex = settings.imex_channel == Some(true) && settings.imex_required == Some(true);
    if needs_imex && !files.extras.contains_key("imex-channel") {
        let channel = dev.mounted.join("dev/nvidia-caps-imex-channels/channel0");
        return Err(FilesError::NoImexChannel { path: channel });
    }

    if names_nodes {
        let search = GpuNodes { dev, sys: roots.sys(), table: roots.proc().join(device_nodes::MINORS_TABLE) };
        for gpu in &inventory.gpus {
            if let Err(cause) = search.add(files, gpu) {
                files.unusable.extend(gpu.device_ids().map(|id| (id, format!("GPU {}: {cause}", gpu.index))));
            }
        }
    }
    Ok(())
}

fn extras(driver: &Root, dev: &Root) -> BTreeMap<&'static str, (Vec<DeviceNode>, Vec<HostFile>)> {
    let for_gds = ["run/udev", "etc/cufile.json"].into_iter().filter_map(|path| driver.file(path)).collect();
    let all = [
        ("imex-channel", (dev.nodes("dev/nvidia-caps-imex-channels", &["channel0"]), Vec::new())),
        ("gdrcopy", (dev.nodes("dev", &["gdrdrv"]), Vec::new())),
        ("gds", (dev.nodes("dev", &["nvidia-fs"]), for_gds)),
        ("mofed", (dev.nodes("dev/infiniband", &["uverbs", "rdma_cm"]), Vec::new())),
    ];
    all.into_iter().filter(|(_, (nodes, _))| !nodes.is_empty()).collect()
}

struct GpuNodes<'a> {
    dev: &'a Root,
    sys: PathBuf,
    /// The driver's table of the minor numbers of MIG capabilities.
    table: PathBuf,
}

impl GpuNodes<'_> {
    fn add(&self, files: &mut DriverFiles, gpu: &Gpu) -> Result<(), FilesError> {
        let own = self.dev.node(&format!("dev/nvidia{}", gpu.minor))?;
        let display = self.display_nodes(gpu);
        files.nodes.insert(gpu.uuid.device(), vec![own.clone()]);
        files.display_nodes.insert(gpu.uuid.device(), display.clone());
        if gpu.instances().is_empty() {
            return Ok(());
        }

        let table = fs::read_to_string(&self.table)
            .map_err(|source| FilesError::Read { path: self.table.clone(), source })?;
        let minors = device_nodes::minors(&table, gpu.minor);
        for instance in gpu.instances() {
            for compute in &instance.compute {
                let mut nodes = vec![own.clone()];
                for name in device_nodes::capabilities(gpu, instance, compute) {
                    let Some(minor) = minors.get(name.as_str()) else {
                        return Err(FilesError::NoCapability { table: self.table.clone(), name });
                    };
                    nodes.push(self.dev.node(&format!("dev/nvidia-caps/nvidia-cap{minor}"))?);
                }
                files.nodes.insert(compute.uuid.clone(), nodes);
                if instance.profile.suffix == Suffix::Graphics {
                    files.display_nodes.insert(compute.uuid.clone(), display.clone());
                }
            }
        }
        Ok(())
    }

    fn display_nodes(&self, gpu: &Gpu) -> DisplayNodes {
        let address = &gpu.pci_address;
        let drm = names(&self.sys.join(format!("bus/pci/devices/{address}/drm")));
        let nodes = drm.iter().filter_map(|name| self.dev.node(&format!("dev/dri/{name}")).ok()).collect();
        let by_path = |kind: &str| {
            let path = PathBuf::from(format!("/dev/dri/by-path/pci-{address}-{kind}"));
            let target = fs::read_link(below(&self.dev.mounted, &path)).ok()?;
            drm.iter().any(|name| target.ends_with(name)).then_some(Symlink { path, target })
        };
        DisplayNodes { nodes, links: ["card", "render"].into_iter().filter_map(by_path).collect() }
    }
}
