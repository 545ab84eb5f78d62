//! The folder of `cargo xtask gpu`, which runs `gpuwright report` on a machine that has nothing but a driver.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};

use crate::image::{Entry, Files, read, unpack};
use crate::package::glibc;

/// Replaces `folder`, and returns its size in bytes. `simulated` is the simulated NVML library.
pub fn write_folder(program: &Path, simulated: &Path, folder: &Path) -> Result<u64> {
    let readme = include_str!("../gpu/README.txt").replace("@GLIBC@", &glibc([program, simulated])?);
    let files = Files::from([
        ("gpuwright".into(), read(program)?),
        ("libnvidia_ml_sim.so".into(), read(simulated)?),
        ("run.sh".into(), Entry::Program(include_bytes!("../gpu/run.sh").into())),
        ("README.txt".into(), Entry::File(readme.into())),
        ("LICENSE".into(), Entry::File(include_bytes!("../../LICENSE").into())),
    ]);
    if folder.exists() {
        fs::remove_dir_all(folder).with_context(|| format!("cannot remove {}", folder.display()))?;
    }
    unpack(&files, folder)?;
    files.keys().map(|name| Ok(fs::metadata(folder.join(name))?.len())).sum()
}
