//! Where the driver's files are.

use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// Where a driver is installed below a host's root by a driver container, and on GKE.
const LAYOUTS: [&str; 2] = ["run/nvidia/driver", "home/kubernetes/bin/nvidia"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roots {
    /// The driver's root, or a host's root with the driver in one of the usual places below it.
    pub base: PathBuf,
    /// Holds the driver's `dev` folder, if that is not to be looked for.
    pub dev: Option<PathBuf>,
    /// A place below `base` that is tried after `base` itself.
    pub install_dir: Option<PathBuf>,
    /// Folders below the driver's root that are tried first.
    pub libraries: Option<PathBuf>,
    pub programs: Option<PathBuf>,
}

/// Joins a path below a root, also one that starts with a slash.
pub fn below(root: &Path, path: impl AsRef<Path>) -> PathBuf {
    root.join(path.as_ref().strip_prefix("/").unwrap_or(path.as_ref())).components().collect()
}

impl Roots {
    pub(crate) const LIBRARY: &str = "libnvidia-ml.so.1";

    pub fn at(base: impl Into<PathBuf>) -> Self {
        Self { base: base.into(), ..Self::default() }
    }

    pub(crate) fn library_folders(&self) -> Vec<PathBuf> {
        let multiarch = format!("lib/{ARCH}-linux-gnu");
        let usual = [
            "usr/lib64",
            &format!("usr/{multiarch}"),
            "lib64",
            &multiarch,
            "usr/local/glibc/lib",
            "usr/local/glibc/usr/lib",
            "usr/local/lib",
            "usr/lib",
        ];
        self.libraries.iter().cloned().chain(usual.map(PathBuf::from)).collect()
    }

    pub(crate) fn places(&self) -> impl Iterator<Item = PathBuf> {
        [self.base.clone()].into_iter().chain(
            self.install_dir
                .clone()
                .into_iter()
                .chain(LAYOUTS.map(PathBuf::from))
                .map(|layout| below(&self.base, layout)),
        )
    }

    fn library_in(&self, root: &Path) -> Option<PathBuf> {
        self.library_folders()
            .into_iter()
            .map(|folder| below(root, folder).join(Self::LIBRARY))
            .find(|path| path.exists())
    }

    /// The driver's root. It is looked for each time, since a driver may come late.
    pub fn driver(&self) -> PathBuf {
        self.places().find(|root| self.library_in(root).is_some()).unwrap_or(self.base.clone())
    }

    pub(crate) fn is_from_container(&self) -> bool {
        self.driver() == below(&self.base, LAYOUTS[0])
    }

    /// A path that we see, as a host whose root is at `host` does.
    pub(crate) fn on_host(host: &Path, path: &Path) -> PathBuf {
        below(Path::new("/"), path.strip_prefix(host).unwrap_or(path))
    }

    pub(crate) fn is_system(&self) -> bool {
        self.driver() == Path::new("/")
    }

    /// NVML, if it is in one of the usual folders.
    pub fn library(&self) -> Option<PathBuf> {
        self.library_in(&self.driver())
    }

    /// The folder whose `dev` has the driver's nodes.
    pub fn dev(&self) -> PathBuf {
        let found = || {
            [self.driver(), self.base.clone()].into_iter().find(|root| root.join("dev/nvidiactl").exists())
        };
        self.dev.clone().or_else(found).unwrap_or("/".into())
    }

    pub(crate) fn installed_program(&self, name: &str) -> Option<PathBuf> {
        let (root, usual) =
            (self.driver(), ["usr/bin", "usr/sbin", "bin", "sbin", "usr/local/bin"].map(PathBuf::from));
        self.programs
            .iter()
            .chain(&usual)
            .map(|folder| below(&root, folder).join(name))
            .find(|path| path.exists())
    }

    /// A command for one of the driver's programs. For a driver installed in `/`, the `PATH` is the last resort.
    pub fn command(&self, name: &str) -> Result<tokio::process::Command, String> {
        let program = self.installed_program(name).or_else(|| self.is_system().then(|| name.into()));
        let missing = || {
            format!(
                "there is no {name} under {}; name its folder with --driver-program-dir",
                self.driver().display()
            )
        };
        let mut command = tokio::process::Command::new(program.ok_or_else(missing)?);
        if let Some(library) = self.library().filter(|_| !self.is_system()) {
            command.env("LD_PRELOAD", library);
        }
        command.stdin(std::process::Stdio::null()).kill_on_drop(true);
        Ok(command)
    }

    /// The driver root's own `/proc` if it has one that shows the driver, as a simulated root does.
    pub fn proc(&self) -> PathBuf {
        self.own_or_system("proc", "driver/nvidia")
    }

    pub fn sys(&self) -> PathBuf {
        self.own_or_system("sys", "bus/pci")
    }

    fn own_or_system(&self, folder: &str, proof: &str) -> PathBuf {
        let own = self.driver().join(folder);
        if own.join(proof).exists() { own } else { Path::new("/").join(folder) }
    }
}
