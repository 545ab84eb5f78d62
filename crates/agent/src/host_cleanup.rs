//! Removes what an uninstalled agent left on its host: VFIO bindings, validation files, CDI specs and saved state.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use gpuwright_kubelet::Kubelet;
use gpuwright_machine::{FileError, Pci, ValidationError, Validator};

use crate::kubernetes::OUTAGE_FILE;
use crate::{FileStore, UninstallError, restore_cards};

pub struct HostCleanup {
    pub state_dir: PathBuf,
    pub cdi_dir: PathBuf,
    pub validations_dir: PathBuf,
    /// Where the host's root folder is mounted.
    pub host_root: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum HostCleanupOutcome {
    Done,
    /// The CDI specs and the state are kept, because a pod needs its spec when it restarts.
    DevicesInUse,
}

#[derive(Debug, thiserror::Error)]
pub enum HostCleanupError {
    #[error("cannot give the GPUs back to their earlier drivers")]
    Rebind(#[from] UninstallError),
    #[error("cannot remove the validation files")]
    Validations(#[from] ValidationError),
    #[error(transparent)]
    File(#[from] FileError),
}

impl HostCleanup {
    /// This file exists on every host where an agent has left something.
    pub fn state_file(&self) -> PathBuf {
        self.state_dir.join("state.json")
    }

    /// Holds the machine of a node in a simulated pool.
    pub fn pool_dir(&self) -> PathBuf {
        self.state_dir.join("pool")
    }

    /// `progress` gets one line for each step.
    pub async fn run(
        &self,
        pci: &dyn Pci,
        kubelet: &dyn Kubelet,
        progress: &dyn Fn(&str),
    ) -> Result<HostCleanupOutcome, HostCleanupError> {
        let store = Arc::new(FileStore::new(&self.state_dir));
        let is_in_use = restore_cards(store, pci, kubelet, progress).await?;
        let validator = Validator {
            folder: self.validations_dir.clone(),
            host: self.host_root.clone(),
            roots: None,
            makes_links: false,
        };
        validator.remove_validation_files()?;
        if is_in_use {
            return Ok(HostCleanupOutcome::DevicesInUse);
        }

        let pool = self.pool_dir();
        if pool.exists() {
            fs::remove_dir_all(&pool).map_err(FileError::of("remove", &pool))?;
        }
        let mut files = own_cdi_specs(&self.cdi_dir).map_err(FileError::of("list", &self.cdi_dir))?;
        files.extend(Some(self.state_dir.join(OUTAGE_FILE)).filter(|path| path.exists()));
        // The state goes last, so that a run that fails can be repeated.
        files.push(self.state_file());
        for path in files {
            progress(&format!("Removing {}", path.display()));
            fs::remove_file(&path).map_err(FileError::of("remove", &path))?;
        }
        Ok(HostCleanupOutcome::Done)
    }
}

fn own_cdi_specs(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(folder) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let unnamed_spec = gpuwright_planner::cdi_file("");
    let prefixes = ["gpuwright-", unnamed_spec.trim_end_matches(".json")];
    let mut specs = Vec::new();
    for entry in entries {
        let entry = entry?;
        if prefixes.iter().any(|prefix| entry.file_name().to_string_lossy().starts_with(prefix)) {
            specs.push(entry.path());
        }
    }
    Ok(specs)
}
