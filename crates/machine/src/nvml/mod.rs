//! The GPUs as NVML shows them. Every call blocks, so this runs only in the worker process.

mod change;
#[allow(unsafe_code)]
mod ffi;
mod read;

use crate::{Code, DriverError, Roots};

pub(crate) struct Nvml {
    library: ffi::Library,
    roots: Roots,
}

impl Nvml {
    pub(crate) fn open(roots: Roots) -> Result<Self, DriverError> {
        let not_found = |detail: String| {
            let folders =
                gpuwright_model::join(roots.library_folders().iter().map(|folder| folder.display()));
            DriverError::NoDriver(format!(
                "{} is not in {folders}{detail}. Install the driver, name its folder with --driver-root, \
                 or simulate GPUs with --sim",
                Roots::LIBRARY
            ))
        };
        let library = match roots.library() {
            Some(path) => ffi::Library::load(&path)
                .map_err(|error| DriverError::NoDriver(format!("cannot load {}: {error}", path.display())))?,
            None if roots.is_system() => ffi::Library::load(Roots::LIBRARY.as_ref())
                .map_err(|_| not_found(", and the dynamic loader does not find it".to_owned()))?,
            None => return Err(not_found(String::new())),
        };
        match library.init() {
            Ok(()) => Ok(Self { library, roots }),
            Err(error) if error.code() == Some(Code::DRIVER_NOT_LOADED) => {
                Err(DriverError::NoDriver(error.to_string()))
            }
            Err(error) => Err(error),
        }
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
