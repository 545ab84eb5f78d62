//! The GPUs as NVML shows them. Every call blocks, so this runs only in the worker process.

mod change;
#[allow(unsafe_code)]
mod ffi;
mod read;
mod vitals;

use std::sync::OnceLock;

use gpuwright_model::{GpuIndex, GpuUuid, Link, join};

use crate::{Code, DriverError, Roots};

pub(crate) struct Nvml {
    library: ffi::Library,
    roots: Roots,
    /// The GPUs that must not be opened.
    untouched: Vec<GpuIndex>,
    /// Hundreds of calls, whose answers do not change.
    links: OnceLock<Vec<Link>>,
}

impl Nvml {
    pub(crate) fn open(roots: Roots, untouched: Vec<GpuIndex>) -> Result<Self, DriverError> {
        let not_found = |detail: &str| {
            let list = |paths: Vec<std::path::PathBuf>| join(paths.iter().map(|path| path.display()));
            let (folders, places) = (list(roots.library_folders()), list(roots.places().collect()));
            DriverError::NoDriver(format!(
                "{} is in none of {folders} under {places}{detail}. Install the driver, name its folder with --driver-root, \
                 or simulate GPUs with --sim",
                Roots::LIBRARY
            ))
        };
        roots.check().map_err(|problem| DriverError::NoDriver(problem.to_string()))?;
        let library = match roots.library() {
            Some(path) => ffi::Library::load(&path)
                .map_err(|error| DriverError::NoDriver(format!("cannot load {}: {error}", path.display())))?,
            None if roots.is_system() => ffi::Library::load(Roots::LIBRARY.as_ref())
                .map_err(|_| not_found(", and the dynamic loader does not find it"))?,
            None => return Err(not_found("")),
        };
        match if untouched.is_empty() { library.init() } else { library.init_without_gpus() } {
            Ok(()) => Ok(Self { library, roots, untouched, links: OnceLock::new() }).inspect(Self::listen),
            Err(error) if error.code() == Some(Code::DRIVER_NOT_LOADED) => {
                Err(DriverError::NoDriver(error.to_string()))
            }
            Err(error) => Err(error),
        }
    }

    fn indices(&self) -> Result<Vec<u32>, DriverError> {
        Ok((0..self.library.device_count()?)
            .filter(|index| !self.untouched.contains(&GpuIndex(*index)))
            .collect())
    }

    fn device(&self, uuid: &GpuUuid) -> Result<ffi::Device<'_>, DriverError> {
        if self.untouched.is_empty() {
            return self.library.device_by_uuid(uuid.as_str());
        }
        // NVML's own search would open every GPU on its way.
        let mut devices = self.indices()?.into_iter().filter_map(|index| self.library.device(index).ok());
        let found = devices.find(|device| device.uuid().is_ok_and(|other| other == uuid.as_str()));
        found.ok_or_else(|| DriverError::refused("finding the GPU", Code::NOT_FOUND))
    }
}

/// Turns the given codes, which mean "there is none", into `None`.
fn unless<T>(codes: &[Code], result: Result<T, DriverError>) -> Result<Option<T>, DriverError> {
    match result {
        Err(error) if error.code().is_some_and(|code| codes.contains(&code)) => Ok(None),
        other => other.map(Some),
    }
}

/// Asks for each profile constant in turn, so that ones newer than this program are found too.
/// `NOT_SUPPORTED` is a gap and `INVALID_ARGUMENT` the end.
fn enumerate<T>(ask: impl Fn(u32) -> Result<T, DriverError>) -> Result<Vec<(u32, T)>, DriverError> {
    /// Far beyond any header, for a library that never says that the list has ended.
    const LIMIT: u32 = 128;
    let mut found = Vec::new();
    for index in 0..LIMIT {
        match ask(index) {
            Ok(info) => found.push((index, info)),
            Err(error) if error.code() == Some(Code::NOT_SUPPORTED) => {}
            Err(error) if error.code() == Some(Code::INVALID_ARGUMENT) => break,
            Err(error) => return Err(error),
        }
    }
    Ok(found)
}
