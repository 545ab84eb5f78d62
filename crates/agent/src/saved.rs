//! What the agent remembers across restarts. None of it is ever evidence about the hardware.

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use async_trait::async_trait;
use gpuwright_model::{Gpu, GpuUuid, MigMode, MpsDaemons, PluginSettings, Role, Slot};
use serde::{Deserialize, Serialize};

use crate::health::HealthRecord;
use crate::lock;

const FORMAT: u32 = 1;

/// Keeps one small document.
#[async_trait]
pub trait Store: Send + Sync {
    async fn load(&self) -> Result<Option<Vec<u8>>, String>;

    /// The document must survive a power cut once this returns.
    async fn save(&self, document: Vec<u8>) -> Result<(), String>;

    /// Moves an unreadable document out of the way, and says where to.
    async fn set_aside(&self) -> Result<String, String>;
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Saved {
    /// 0 until the first write.
    pub format: u32,
    /// Whether the Node was ever read and acted on, without which there is nothing to serve from.
    pub has_served: bool,
    /// The last config that every GPU could have, as it read then.
    pub selected: Option<Selected>,
    /// Each GPU as it was when it last had its role.
    pub reached: BTreeMap<GpuUuid, Reached>,
    /// Written before each unit is stopped.
    pub stopped_units: Vec<String>,
    pub chores_due: bool,
    pub reboot: Option<RebootMarker>,
    pub has_reboot_turn: bool,
    /// The last plugin config that worked, as it read then.
    pub plugin: Option<PluginChoice>,
    pub mps: MpsDaemons,
    pub health: HealthRecord,
    pub orders: Option<crate::orders::Orders>,
    /// Written before each function is given to VFIO.
    pub earlier_drivers: gpuwright_model::EarlierDrivers,
    /// The last GpuLayout that could work, as it read then.
    pub layout: Option<gpuwright_formats::layout::GpuLayout>,
    pub identities: gpuwright_model::Identities,
    pub dra: crate::dra::Book,
    /// The resources of ours that do not have a usual name. Written before the Node counts them.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub names: BTreeSet<gpuwright_model::ResourceName>,
    /// The GPUs whose pending MIG mode is ours to take back. Written before the mode is set.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub pending_modes: BTreeSet<GpuUuid>,
    /// The GPUs that are to get persistence mode back. Written before it is turned off.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub persistent: BTreeSet<GpuUuid>,
}

impl Saved {
    /// For a mode change that takes a reset, and so may stay pending or need persistence mode off.
    pub fn note_mode_change(&mut self, gpu: &Gpu) {
        self.pending_modes.insert(gpu.uuid.clone());
        self.note_persistence(gpu);
    }

    pub fn note_persistence(&mut self, gpu: &Gpu) {
        if gpu.persistence == Some(true) {
            self.persistent.insert(gpu.uuid.clone());
        }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PluginChoice {
    pub key: Option<String>,
    pub settings: PluginSettings,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Selected {
    pub name: String,
    pub roles: BTreeMap<GpuUuid, Role>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Reached {
    pub mode: MigMode,
    pub slots: Vec<Slot>,
    pub boot_id: String,
}

/// The one reboot that a wish gets.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct RebootMarker {
    pub roles: BTreeMap<GpuUuid, Role>,
    /// The boot in which it was asked for.
    pub boot_id: String,
}

/// The saved state, shared by the loop and its jobs.
pub(crate) struct Journal {
    store: Arc<dyn Store>,
    saved: Mutex<Arc<Saved>>,
    writing: tokio::sync::Mutex<()>,
}

impl Journal {
    pub async fn open(store: Arc<dyn Store>) -> Self {
        let parse = |document: Vec<u8>| match serde_json::from_slice::<Saved>(&document) {
            Ok(saved) if saved.format == FORMAT => Ok(saved),
            Ok(saved) => {
                Err(format!("it has format {}, and this gpuwright reads format {FORMAT}", saved.format))
            }
            Err(error) => Err(error.to_string()),
        };
        let saved = match store.load().await.and_then(|document| document.map(parse).transpose()) {
            Ok(saved) => saved.unwrap_or_default(),
            Err(cause) => {
                let outcome =
                    store.set_aside().await.map_or_else(|error| error, |place| format!("it is now {place}"));
                tracing::warn!("starting without the saved state, which cannot be read: {cause}; {outcome}");
                Saved::default()
            }
        };
        Self { store, saved: Mutex::new(Arc::new(saved)), writing: tokio::sync::Mutex::default() }
    }

    pub fn get(&self) -> Arc<Saved> {
        lock(&self.saved).clone()
    }

    pub fn selected(&self) -> Option<String> {
        lock(&self.saved).selected.as_ref().map(|selected| selected.name.clone())
    }

    /// Writes only if something changed. A change that could not be written is not remembered either.
    pub async fn update(&self, change: impl FnOnce(&mut Saved)) -> Result<(), String> {
        let _one_writer = self.writing.lock().await;
        let mut next = Saved { format: FORMAT, ..Saved::clone(&self.get()) };
        change(&mut next);
        if next != *self.get() {
            self.store.save(serde_json::to_vec(&next).map_err(|error| error.to_string())?).await?;
            *lock(&self.saved) = Arc::new(next);
        }
        Ok(())
    }
}

pub struct FileStore {
    folder: PathBuf,
    path: PathBuf,
}

impl FileStore {
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.to_owned(), path: folder.join("state.json") }
    }
}

#[async_trait]
impl Store for FileStore {
    async fn load(&self) -> Result<Option<Vec<u8>>, String> {
        match std::fs::read(&self.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            read => read.map(Some).map_err(|error| format!("{}: {error}", self.path.display())),
        }
    }

    async fn save(&self, document: Vec<u8>) -> Result<(), String> {
        let (folder, path) = (self.folder.clone(), self.path.clone());
        let write = move || {
            std::fs::create_dir_all(folder).and_then(|()| gpuwright_machine::replace_file(&path, &document))
        };
        let written = tokio::task::spawn_blocking(write).await.unwrap_or_else(|error| Err(error.into()));
        written.map_err(|error| {
            format!("cannot write {}: {error}; set --state-dir to a writable folder", self.path.display())
        })
    }

    async fn set_aside(&self) -> Result<String, String> {
        let aside = self.path.with_extension("json.damaged");
        std::fs::rename(&self.path, &aside).map_err(|error| format!("it cannot be moved either: {error}"))?;
        Ok(aside.display().to_string())
    }
}

/// For a simulated machine that does not outlive the process either.
#[derive(Default)]
pub struct MemoryStore(Mutex<Option<Vec<u8>>>);

#[async_trait]
impl Store for MemoryStore {
    async fn load(&self) -> Result<Option<Vec<u8>>, String> {
        Ok(lock(&self.0).clone())
    }

    async fn save(&self, document: Vec<u8>) -> Result<(), String> {
        *lock(&self.0) = Some(document);
        Ok(())
    }

    async fn set_aside(&self) -> Result<String, String> {
        lock(&self.0).take();
        Ok("forgotten".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_damaged_or_newer_file_is_set_aside_whole() {
        for content in ["{\"format\": 1, \"reach", "{\"format\": 2}", "[]x"] {
            let folder = tempfile::tempdir().unwrap();
            std::fs::write(folder.path().join("state.json"), content).unwrap();
            let journal = Journal::open(Arc::new(FileStore::new(folder.path()))).await;
            assert_eq!(*journal.get(), Saved::default());
            journal.update(|saved| saved.chores_due = true).await.unwrap();
            assert_eq!(std::fs::read_to_string(folder.path().join("state.json.damaged")).unwrap(), content);
        }
    }

    /// That file stays as it is. A new format adds a test of its own.
    #[tokio::test]
    async fn format_1_opens_whole() {
        let stored: serde_json::Value =
            serde_json::from_str(include_str!("../tests/stored/state-1.json")).unwrap();
        let store = Arc::new(MemoryStore(Mutex::new(Some(stored.to_string().into_bytes()))));
        assert_eq!(serde_json::to_value(Journal::open(store).await.get()).unwrap(), stored);
    }
}
