//! Where the driver's files are.

use std::env::consts::ARCH;
use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::driver_check::library_version;
use crate::files::names;
use crate::resolve_in_root;

/// Where a driver container puts its root, below the host's.
const CONTAINER_ROOT: &str = "run/nvidia/driver";
const GKE_ROOT: &str = "home/kubernetes/bin/nvidia";

/// `ARCH` stands for the processor's architecture.
const LIBRARY_FOLDERS: [&str; 12] = [
    // RHEL, SUSE, Ubuntu and GKE.
    "usr/lib64",
    "usr/lib/ARCH-linux-gnu",
    "lib64",
    "lib/ARCH-linux-gnu",
    // Debian, which also links to these files through /etc/alternatives.
    "usr/lib/ARCH-linux-gnu/nvidia/current",
    "lib/ARCH-linux-gnu/nvidia/current",
    // Talos, in its various releases.
    "usr/local/glibc/lib",
    "usr/local/glibc/usr/lib",
    "usr/local/lib",
    // Bottlerocket, new and old.
    "usr/lib",
    "usr/lib/nvidia/tesla",
    "usr/lib/wsl/lib",
];

const PROGRAM_FOLDERS: [&str; 10] = [
    "usr/bin",
    "usr/sbin",
    "bin",
    "sbin",
    "usr/local/bin",
    "usr/local/sbin",
    // Flatcar.
    "opt/bin",
    // Debian.
    "usr/lib/nvidia/current",
    OLD_BOTTLEROCKET_PROGRAMS,
    "usr/lib/wsl/lib",
];

/// The oldest releases have a folder for each driver version in this one.
const OLD_BOTTLEROCKET_PROGRAMS: &str = "usr/libexec/nvidia/tesla/bin";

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
    pub(crate) const CUDA_LIBRARY: &str = "libcuda.so.1";
    pub(crate) const SMI: &str = "nvidia-smi";

    pub fn at(base: impl Into<PathBuf>) -> Self {
        Self { base: base.into(), ..Self::default() }
    }

    /// The folders below the driver's root in which libraries are looked for, in order.
    pub(crate) fn library_folders(&self) -> Vec<PathBuf> {
        self.library_folders_in(&self.driver())
    }

    fn known_library_folders(&self) -> impl Iterator<Item = PathBuf> {
        let usual = LIBRARY_FOLDERS.into_iter().map(|folder| PathBuf::from(folder.replace("ARCH", ARCH)));
        self.libraries.iter().cloned().chain(usual)
    }

    pub(crate) fn library_folders_in(&self, root: &Path) -> Vec<PathBuf> {
        let mut folders: Vec<_> = self.known_library_folders().collect();
        for folder in loader_folders(root) {
            if !folders.contains(&folder) {
                folders.push(folder);
            }
        }
        folders
    }

    pub(crate) fn program_folders(&self, root: &Path) -> Vec<PathBuf> {
        let mut folders: Vec<_> = self.programs.iter().cloned().collect();
        folders.extend(PROGRAM_FOLDERS.map(PathBuf::from));
        let library = self.library_in(root, Self::LIBRARY);
        if let Some(version) = library.as_deref().and_then(library_version) {
            folders.push(Path::new(OLD_BOTTLEROCKET_PROGRAMS).join(version));
        }
        folders
    }

    /// The folders that may be the driver's root.
    pub(crate) fn places(&self) -> impl Iterator<Item = PathBuf> {
        let mut places = vec![self.base.clone()];
        let usual = [Path::new(CONTAINER_ROOT), Path::new(GKE_ROOT)];
        for folder in self.install_dir.as_deref().into_iter().chain(usual) {
            let place = self.below_base(folder);
            if !places.contains(&place) {
                places.push(place);
            }
        }
        places.into_iter()
    }

    fn below_base(&self, folder: impl AsRef<Path>) -> PathBuf {
        resolve_in_root(&self.base, &folder).unwrap_or_else(|_| below(&self.base, folder))
    }

    /// The file that a library's name leads to in `root`.
    pub(crate) fn library_in(&self, root: &Path, name: &str) -> Option<PathBuf> {
        let find = |folder: PathBuf| resolve_in_root(root, folder.join(name)).ok();
        let in_known_folder = self.known_library_folders().find_map(find);
        in_known_folder.or_else(|| loader_folders(root).into_iter().find_map(find))
    }

    /// A program's path below `root`, which may be a link.
    pub(crate) fn program_in(&self, root: &Path, name: &str) -> Option<PathBuf> {
        let mut candidates = self.program_folders(root).into_iter().map(|folder| folder.join(name));
        candidates.find(|path| resolve_in_root(root, path).is_ok_and(|file| file.is_file()))
    }

    /// The driver's root. It is looked for each time, since a driver may come late or be replaced.
    /// Of several roots, a working one comes first. Then a driver container's comes before the host's: the container
    /// only gets as far as showing its files where the host has no working driver, so the host's are leftovers.
    pub fn driver(&self) -> PathBuf {
        let mut installed: Vec<_> = self.places().filter(|root| root.exists()).collect();
        // Every path to a file of the driver's is found through this, so the usual case takes no search.
        if installed == [self.base.as_path()] {
            return self.base.clone();
        }
        installed.retain(|root| self.library_in(root, Self::LIBRARY).is_some());
        if installed.len() > 1 {
            let container = self.below_base(CONTAINER_ROOT);
            installed.sort_by_cached_key(|root| (self.check_root(root).is_err(), *root != container));
        }
        let half_installed = || self.places().find(|root| self.check_root(root).is_err());
        installed.into_iter().next().or_else(half_installed).unwrap_or_else(|| self.base.clone())
    }

    pub(crate) fn is_from_container(&self) -> bool {
        self.driver() == self.below_base(CONTAINER_ROOT)
    }

    /// Converts a path in this process to its path on the host, whose root is mounted at `host`.
    pub(crate) fn on_host(host: &Path, path: &Path) -> PathBuf {
        below(Path::new("/"), path.strip_prefix(host).unwrap_or(path))
    }

    pub(crate) fn is_system(&self) -> bool {
        self.driver() == Path::new("/")
    }

    /// NVML's own file, with every link to it followed.
    pub fn library(&self) -> Option<PathBuf> {
        self.find_library(Self::LIBRARY)
    }

    pub(crate) fn find_library(&self, name: &str) -> Option<PathBuf> {
        self.library_in(&self.driver(), name)
    }

    /// The folder whose `dev` has the driver's nodes, or will have them once they are made.
    pub fn dev(&self) -> PathBuf {
        if let Some(root) = &self.dev {
            return root.clone();
        }
        let candidates = [self.driver(), self.base.clone()];
        let with_nodes = candidates.iter().find(|root| root.join("dev/nvidiactl").exists());
        let can_get_nodes =
            |root: &&PathBuf| Self::has_whole_dev(root) || root.join(crate::MACHINE_LINK).is_symlink();
        let found = with_nodes.or_else(|| candidates.iter().find(can_get_nodes));
        found.cloned().unwrap_or_else(|| "/".into())
    }

    /// Whether `root` has the `/dev` of a running system, and not only a folder of that name.
    pub(crate) fn has_whole_dev(root: &Path) -> bool {
        fs::metadata(root.join("dev/null")).is_ok_and(|node| node.file_type().is_char_device())
    }

    /// A program under the name that it is installed by. This may be a link that only works inside the driver's root.
    pub(crate) fn installed_program(&self, name: &str) -> Option<PathBuf> {
        let root = self.driver();
        self.program_in(&root, name).map(|path| below(&root, path))
    }

    /// A program's own file, with every link to it followed.
    pub(crate) fn program(&self, name: &str) -> Option<PathBuf> {
        let root = self.driver();
        resolve_in_root(&root, self.program_in(&root, name)?).ok()
    }

    /// The driver root's own `/proc` if it has one that shows the driver, as a simulated root does.
    pub fn proc(&self) -> PathBuf {
        self.own_or_system("proc", "driver/nvidia")
    }

    pub fn sys(&self) -> PathBuf {
        self.own_or_system("sys", "bus/pci")
    }

    fn own_or_system(&self, folder: &str, marker: &str) -> PathBuf {
        let own = self.driver().join(folder);
        if own.join(marker).exists() { own } else { Path::new("/").join(folder) }
    }
}

/// The library folders that packages have added to the dynamic loader's search in `root`.
fn loader_folders(root: &Path) -> Vec<PathBuf> {
    let settings = Path::new("etc/ld.so.conf.d");
    let files = resolve_in_root(root, settings).map(|folder| names(&folder)).unwrap_or_default();
    let mut folders = Vec::new();
    for name in files.iter().filter(|name| name.ends_with(".conf")) {
        let Ok(file) = resolve_in_root(root, settings.join(name)) else { continue };
        for line in fs::read_to_string(file).unwrap_or_default().lines() {
            let without_comment = line.split('#').next().unwrap_or_default();
            folders.extend(without_comment.trim().strip_prefix('/').map(PathBuf::from));
        }
    }
    folders
}
