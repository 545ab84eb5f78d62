//! The `/dev/nvidia-caps` nodes through which a container reaches its MIG device.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt};
use std::path::Path;

use gpuwright_model::{ComputeInstance, Gpu, Instance, Minor};
use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};

use crate::{DriverError, Roots};

/// The driver's default for an instance's `access` capability.
const DEFAULT_MODE: u32 = 0o444;

/// The file in `/proc` that lists the minor number of each capability.
pub(crate) const MINORS_TABLE: &str = "driver/nvidia-caps/mig-minors";

pub(crate) fn make(roots: &Roots, gpu: &Gpu) -> Result<(), DriverError> {
    let parts = gpu.instances().iter().flat_map(|gi| gi.compute.iter().map(move |ci| (gi, ci)));
    let capabilities: Vec<_> = parts.flat_map(|(instance, part)| capabilities(gpu, instance, part)).collect();
    if capabilities.is_empty() {
        return Ok(());
    }
    let proc = roots.proc();
    let read = |name: &str| {
        let path = proc.join(name);
        fs::read_to_string(&path)
            .map_err(|error| DriverError::Host(format!("cannot read {}: {error}", path.display())))
    };
    let missing =
        |what: &str, file: &str| DriverError::Host(format!("{} has no {what}", proc.join(file).display()));
    let major = major(&read("devices")?).ok_or_else(|| missing("nvidia-caps", "devices"))?;
    let table = read(MINORS_TABLE)?;
    let minors = minors(&table, gpu.minor);
    let dev = roots.dev();

    for name in capabilities {
        let minor = *minors.get(name.as_str()).ok_or_else(|| missing(&name, MINORS_TABLE))?;
        let settings = read(&format!("driver/nvidia/capabilities/{}", name.replacen('/', "/mig/", 1)));
        let setting = |key| settings.as_deref().ok().and_then(|text| setting(text, key));
        // An administrator who manages the nodes by hand has said so here.
        if setting("DeviceFileModify") == Some(0) {
            continue;
        }
        let path = dev.join(format!("dev/nvidia-caps/nvidia-cap{minor}"));
        ensure(&path, major, minor, setting("DeviceFileMode").unwrap_or(DEFAULT_MODE)).map_err(|error| {
            DriverError::Host(format!(
                "cannot make {}: {error}; run as root with a writable /dev, or set --dev-root",
                path.display()
            ))
        })?;
    }
    Ok(())
}

/// Named by the GPU's minor number, not its index.
pub(crate) fn capabilities(gpu: &Gpu, instance: &Instance, part: &ComputeInstance) -> [String; 2] {
    let instance = format!("gpu{}/gi{}", gpu.minor, instance.id);
    [format!("{instance}/access"), format!("{instance}/ci{}/access", part.id)]
}

fn major(devices: &str) -> Option<u32> {
    devices.lines().find_map(|line| line.trim().strip_suffix(" nvidia-caps")?.parse().ok())
}

/// The minor numbers of one GPU's capabilities. The table has over 4,000 lines, for GPUs that may not exist.
pub(crate) fn minors(table: &str, gpu: Minor) -> BTreeMap<&str, u32> {
    let prefix = format!("gpu{gpu}/");
    table
        .lines()
        .filter(|line| line.starts_with(&prefix))
        .filter_map(|line| line.split_once(' ').and_then(|(name, n)| Some((name, n.trim().parse().ok()?))))
        .collect()
}

pub(crate) fn setting(text: &str, key: &str) -> Option<u32> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':')?.trim().parse().ok())
}

pub(crate) fn ensure(path: &Path, major: u32, minor: u32, mode: u32) -> io::Result<()> {
    let number = makedev(major, minor);
    match fs::symlink_metadata(path) {
        Ok(node) if node.file_type().is_char_device() && node.rdev() == number => return Ok(()),
        // The major number changes when the driver is loaded again.
        Ok(_) => fs::remove_file(path)?,
        Err(_) => path.parent().map_or(Ok(()), fs::create_dir_all)?,
    }
    mknodat(CWD, path, FileType::CharacterDevice, Mode::empty(), number)?;
    fs::set_permissions(path, Permissions::from_mode(mode & 0o777))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_caps_major_is_not_confused_with_the_imex_one() {
        let devices = "Character devices:\n195 nvidia\n234 nvidia-caps-imex-channels\n235 nvidia-caps\n";
        assert_eq!(major(devices), Some(235));
        assert_eq!(major("195 nvidia\n"), None);
    }

    #[test]
    fn minors_and_settings_are_read_from_the_drivers_tables() {
        let minors = minors(
            "config 1\ngpu0/gi0/access 3\n\ngpu1/gi2/ci0/access 157\ngpu10/gi0/access 1353\n",
            Minor(1),
        );
        assert_eq!(minors, [("gpu1/gi2/ci0/access", 157)].into());
        assert_eq!(setting("DeviceFileMinor: 3\nDeviceFileMode: 292\n", "DeviceFileMode"), Some(0o444));
    }
}
