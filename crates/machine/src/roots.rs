//! Where the driver's files are.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roots {
    /// Holds the driver's libraries and programs: `/`, or a driver container's root.
    pub driver: PathBuf,
    /// Holds the driver's `dev` folder.
    pub dev: PathBuf,
}

impl Roots {
    pub(crate) const LIBRARY: &str = "libnvidia-ml.so.1";

    pub(crate) fn is_system(&self) -> bool {
        self.driver == Path::new("/")
    }

    pub(crate) fn library_folders(&self) -> Vec<PathBuf> {
        let multiarch = format!("lib/{ARCH}-linux-gnu");
        let folders = [
            "usr/lib64",
            &format!("usr/{multiarch}"),
            "lib64",
            &multiarch,
            "usr/local/glibc/lib",
            "usr/local/lib",
        ];
        folders.iter().map(|folder| self.driver.join(folder)).collect()
    }

    /// NVML, if it is in one of the usual folders.
    pub fn library(&self) -> Option<PathBuf> {
        self.library_folders().into_iter().map(|folder| folder.join(Self::LIBRARY)).find(|path| path.exists())
    }

    /// One of the driver's programs. For a driver installed in `/`, the `PATH` is the last resort.
    pub(crate) fn program(&self, name: &str) -> Option<PathBuf> {
        let paths =
            ["usr/bin", "usr/sbin", "bin", "usr/local/bin"].map(|folder| self.driver.join(folder).join(name));
        paths.into_iter().find(|path| path.exists()).or_else(|| self.is_system().then(|| name.into()))
    }

    /// The driver root's own `/proc` if it has one that shows the driver, as a simulated root does.
    pub fn proc(&self) -> PathBuf {
        self.own_or_system("proc", "driver/nvidia")
    }

    pub fn sys(&self) -> PathBuf {
        self.own_or_system("sys", "bus/pci")
    }

    fn own_or_system(&self, folder: &str, proof: &str) -> PathBuf {
        let own = self.driver.join(folder);
        if own.join(proof).exists() { own } else { Path::new("/").join(folder) }
    }
}
