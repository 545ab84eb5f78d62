//! The links to the driver's libraries that a container needs, and the mounts that replace them where no hook can.

use std::collections::BTreeSet;
use std::env::consts::ARCH;
use std::path::{Path, PathBuf};

use gpuwright_model::{DriverFiles, HostFile, Library, Symlink};

/// Programs load these by the name that ends in `.so`, which not every package makes.
const LOADED_BY_LINKER_NAME: [&str; 3] = ["libcuda", "libnvidia-opticalflow", "libnvidia-vulkan-producer"];
const GLX_SERVER: &str = "libglxserver_nvidia.so";

fn file_name(file: &HostFile) -> String {
    file.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// The name before `.so`.
pub(crate) fn stem(library: &Library) -> String {
    file_name(&library.file).split(".so").next().unwrap_or_default().to_owned()
}

/// The other names that a library goes by, each with the name that it leads to. Both are relative to its folder.
fn other_names(library: &Library) -> Vec<(String, String)> {
    let own = file_name(&library.file);
    let stem = stem(library);
    let soname = library.soname.clone().unwrap_or_else(|| own.clone());
    let mut names = Vec::new();
    if library.has_linker_name || LOADED_BY_LINKER_NAME.contains(&stem.as_str()) {
        names.push((format!("{stem}.so"), soname.clone()));
    }
    if stem == "libGLX_nvidia" {
        names.push(("libGLX_indirect.so.0".to_owned(), own.clone()));
    }
    if stem == "libnvidia-allocator" {
        names.push(("gbm/nvidia-drm_gbm.so".to_owned(), format!("../{soname}")));
    }
    if soname != own {
        names.push((soname, own));
    }
    names
}

fn glx_server_link(files: &DriverFiles) -> Option<Symlink> {
    let module = files.glx_server.as_ref().filter(|module| !module.path.ends_with(GLX_SERVER))?;
    Some(Symlink { path: module.path.with_file_name(GLX_SERVER), target: file_name(module).into() })
}

/// The links for a hook to make. `ldconfig` makes those of the EGL platform libraries.
pub(crate) fn library_links(files: &DriverFiles) -> Vec<Symlink> {
    let mut links = Vec::new();
    for library in &files.libraries {
        for (name, target) in other_names(library) {
            links.push(Symlink { path: library.file.path.with_file_name(name), target: target.into() });
        }
    }
    links.extend(glx_server_link(files));
    links
}

/// With no hook to make links and refresh the loader's cache, each file is mounted under each of its names, in the
/// folders that Debian's and Red Hat's loaders search by themselves.
pub(crate) fn mounts_in_place_of_links(files: &DriverFiles) -> Vec<HostFile> {
    let folders = [PathBuf::from(format!("/usr/lib/{ARCH}-linux-gnu")), "/usr/lib64".into()];
    let libraries = || files.libraries.iter().chain(&files.platform_libraries);
    let mut taken: BTreeSet<_> = libraries().map(|library| library.file.path.clone()).collect();
    let mut mounts = Vec::new();
    for library in libraries() {
        let mut names: Vec<_> = other_names(library).into_iter().map(|(name, _)| name).collect();
        names.push(file_name(&library.file));
        for path in folders.iter().flat_map(|folder| names.iter().map(|name| Path::join(folder, name))) {
            if taken.insert(path.clone()) {
                mounts.push(HostFile { path, on_host: library.file.on_host.clone() });
            }
        }
    }
    if let Some((link, module)) = glx_server_link(files).zip(files.glx_server.as_ref()) {
        mounts.push(HostFile { path: link.path, on_host: module.on_host.clone() });
    }
    mounts
}
