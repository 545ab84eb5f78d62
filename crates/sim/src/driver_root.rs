//! The files that go with a driver: its library, `nvidia-smi`, and what it shows in `/proc`, `/sys` and `/dev`.

use std::fmt::Write;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use gpuwright_machine::{MACHINE_LINK, MPS_CONTROL};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use crate::{Machine, SimGpu};

const GPU_INSTANCES: u32 = 15;
const COMPUTE_INSTANCES: u32 = 8;

/// The minor number of a compute instance's capability node.
pub fn capability_minor(gpu: u32, instance: u32, compute: u32) -> u32 {
    3 + (gpu * GPU_INSTANCES + instance) * (COMPUTE_INSTANCES + 1) + 1 + compute
}

/// Fills `root` for the machine kept in `folder`. `library` is copied in, and `nvidia-smi` runs `program`.
pub fn lay_out_driver_root(
    root: &Path,
    machine: &Machine,
    folder: &Path,
    library: &Path,
    program: &Path,
) -> io::Result<()> {
    let is_ours = root.join(MACHINE_LINK).is_symlink();
    if !is_ours && fs::read_dir(root).is_ok_and(|mut entries| entries.next().is_some()) {
        return Err(io::Error::other("it holds other files; name a new folder"));
    }
    let (root, folder) = (Root(root), folder.canonicalize()?);
    // Relative, so that it holds wherever the two folders are mounted together.
    let here = fs::create_dir_all(root.0).and_then(|()| root.0.canonicalize())?;
    let (steps, rest) = here
        .ancestors()
        .enumerate()
        .find_map(|(steps, above)| Some((steps, folder.strip_prefix(above).ok()?)))
        .unwrap_or((0, &folder));
    root.link(MACHINE_LINK, &Path::new(&"../".repeat(steps)).join(rest))?;

    let version: String =
        machine.driver_version.chars().filter(|c| c.is_ascii_digit() || *c == '.').collect();
    let versioned = format!("libnvidia-ml.so.{version}");
    root.write(&format!("usr/lib64/{versioned}"), fs::read(library)?)?;
    root.link("usr/lib64/libnvidia-ml.so.1", Path::new(&versioned))?;
    root.link("usr/lib64/libnvidia-ml.so", Path::new("libnvidia-ml.so.1"))?;

    let quoted = |path: &Path| format!("'{}'", path.display().to_string().replace('\'', r"'\''"));
    for (name, command) in [("nvidia-smi", "nvidia-smi"), (MPS_CONTROL, "mps-control")] {
        let script = format!(
            "#!/bin/sh\nexec {} sim {command} --sim-dir {} -- \"$@\"\n",
            quoted(program),
            quoted(&folder)
        );
        root.write(&format!("usr/bin/{name}"), script)?;
        fs::set_permissions(root.0.join("usr/bin").join(name), Permissions::from_mode(0o755))?;
    }

    root.write("proc/modules", "nvidia_uvm 1601536 0 - Live 0x0\nnvidia 56823808 1 nvidia_uvm, Live 0x0\n")?;
    // These majors are set aside for local use, so the nodes made from them lead to no real device.
    root.write(
        "proc/devices",
        "Character devices:\n 60 nvidia\n 60 nvidiactl\n 61 nvidia-caps\n 62 nvidia-uvm\n\nBlock devices:\n",
    )?;
    root.write(
        "proc/driver/nvidia/version",
        format!("NVRM version: NVIDIA UNIX Kernel Module  {version}  (simulated)\n"),
    )?;
    for (name, major, minor) in [
        ("nvidiactl", 60, 255),
        ("nvidia-modeset", 60, 254),
        ("nvidia-uvm", 62, 0),
        ("nvidia-uvm-tools", 62, 1),
    ] {
        root.node(name, major, minor)?;
    }
    root.capabilities(machine)?;
    machine.gpus.iter().try_for_each(|gpu| root.gpu(gpu))
}

struct Root<'a>(&'a Path);

impl Root<'_> {
    /// Unlinks first, since a running program may have the old library mapped.
    fn clear(&self, name: &str) -> io::Result<std::path::PathBuf> {
        let path = self.0.join(name);
        path.parent().map(fs::create_dir_all).transpose()?;
        fs::remove_file(&path)
            .or_else(|error| if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) })?;
        Ok(path)
    }

    fn write(&self, name: &str, content: impl AsRef<[u8]>) -> io::Result<()> {
        fs::write(self.clear(name)?, content)
    }

    /// Only root can make a device node. For others a plain file stands in.
    fn node(&self, name: &str, major: u32, minor: u32) -> io::Result<()> {
        let path = self.clear(&format!("dev/{name}"))?;
        mknodat(CWD, &path, FileType::CharacterDevice, Mode::empty(), makedev(major, minor))
            .or_else(|_| fs::write(&path, ""))?;
        fs::set_permissions(path, Permissions::from_mode(0o666))
    }

    fn link(&self, name: &str, target: &Path) -> io::Result<()> {
        symlink(target, self.clear(name)?)
    }

    fn gpu(&self, gpu: &SimGpu) -> io::Result<()> {
        let SimGpu { pci_address, pci_id, pci_subsystem, minor, uuid, .. } = gpu;
        self.node(&format!("nvidia{minor}"), 60, minor.0)?;
        let product = &gpu.model.product;
        let information = format!(
            "Model: \t\t {product}\nGPU UUID: \t {uuid}\nBus Location: \t {pci_address}\nDevice Minor: \t {minor}\n"
        );
        self.write(&format!("proc/driver/nvidia/gpus/{pci_address}/information"), information)?;
        let attributes = [
            ("vendor", format!("{:#06x}", pci_id.vendor())),
            ("device", format!("{:#06x}", pci_id.device())),
            ("subsystem_vendor", format!("{:#06x}", pci_subsystem.vendor())),
            ("subsystem_device", format!("{:#06x}", pci_subsystem.device())),
            ("class", "0x030200".to_owned()),
            ("numa_node", gpu.numa_node.map_or(-1, i64::from).to_string()),
            ("resource", "0x00000000c2000000 0x00000000c2ffffff 0x0000000000040200".to_owned()),
        ];
        for (name, value) in attributes.into_iter().chain(gpu.resettable.then(|| ("reset", String::new()))) {
            self.write(&format!("sys/bus/pci/devices/{pci_address}/{name}"), value + "\n")?;
        }
        Ok(())
    }

    /// The driver's table of minor numbers is fixed. Its `access` files come and go with the instances; here all exist.
    fn capabilities(&self, machine: &Machine) -> io::Result<()> {
        let access = |name: &str, minor: u32, mode: u32| {
            let settings = format!("DeviceFileMinor: {minor}\nDeviceFileMode: {mode}\nDeviceFileModify: 1\n");
            self.write(&format!("proc/driver/nvidia/capabilities/{name}"), settings)
        };
        access("mig/config", 1, 0o400)?;
        access("mig/monitor", 2, 0o444)?;
        let (mut table, mut minor) = ("config 1\nmonitor 2\n".to_owned(), 3);
        for number in 0..machine.gpus.iter().map(|gpu| gpu.minor.0.min(255) + 1).fold(32, u32::max) {
            let has_mig =
                machine.gpus.iter().any(|gpu| gpu.minor.0 == number && !gpu.model.mig_profiles.is_empty());
            for instance in 0..GPU_INSTANCES {
                for part in
                    [String::new()].into_iter().chain((0..COMPUTE_INSTANCES).map(|id| format!("/ci{id}")))
                {
                    writeln!(table, "gpu{number}/gi{instance}{part}/access {minor}")
                        .map_err(io::Error::other)?;
                    if has_mig {
                        access(&format!("gpu{number}/mig/gi{instance}{part}/access"), minor, 0o444)?;
                    }
                    minor += 1;
                }
            }
        }
        self.write("proc/driver/nvidia-caps/mig-minors", table)
    }
}
