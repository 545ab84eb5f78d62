//! The GPU models that can be simulated. `docs/reference/simulator.md` says where the figures come from.

use std::sync::{Arc, LazyLock};

use gpuwright_model::{Engines, PciId, Placement, Profile, ProfileId, ProfileIndex, ProfileName};
use serde::{Deserialize, Serialize};

/// Far more than any real machine has.
pub(crate) const MAX_GPUS: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Model {
    pub key: String,
    pub product: String,
    /// Every ID that the model is sold under. A simulated GPU has the first.
    pub pci_ids: Vec<PciId>,
    pub compute_capability: (u32, u32),
    pub memory_mib: Option<u64>,
    /// Drivers before this one report no MIG support.
    #[serde(default)]
    pub min_driver: Option<String>,
    /// Whether the model reports no MIG support while in graphics display mode.
    #[serde(default)]
    pub has_display_modes: bool,
    #[serde(default)]
    pub vbios: Option<String>,
    /// The fields that were copied from a sibling or worked out, rather than seen on this model.
    #[serde(default)]
    pub guessed: Vec<String>,
    /// Empty for a GPU without MIG.
    #[serde(default)]
    pub mig_profiles: Vec<Profile>,
}

#[derive(Deserialize)]
struct Entry {
    #[serde(flatten)]
    model: Model,
    #[serde(default)]
    profiles: Vec<Row>,
    profiles_like: Option<String>,
}

#[derive(Deserialize)]
struct Row {
    name: ProfileName,
    index: ProfileIndex,
    id: ProfileId,
    max: u32,
    mib: u64,
    sms: u32,
    /// Copy, decode, encode, JPEG and optical flow.
    engines: [u32; 5],
    size: u32,
    starts: Vec<u32>,
}

impl Row {
    fn profile(&self) -> Profile {
        let [copy, decoders, encoders, jpeg, ofa] = self.engines;
        Profile {
            name: self.name.clone(),
            index: self.index,
            id: self.id,
            max_instances: self.max,
            memory_mib: self.mib,
            multiprocessors: self.sms,
            engines: Engines { copy, decoders, encoders, jpeg, ofa },
            placements: self.starts.iter().map(|&start| Placement { start, size: self.size }).collect(),
        }
    }
}

pub fn catalogue() -> &'static [Arc<Model>] {
    static MODELS: LazyLock<Vec<Arc<Model>>> = LazyLock::new(|| {
        let entries: Vec<Entry> =
            serde_json::from_str(include_str!("catalogue.json")).expect("the built-in catalogue is tested");
        let model = |entry: &Entry| {
            let source = entries.iter().find(|other| Some(&other.model.key) == entry.profiles_like.as_ref());
            let mut mig_profiles: Vec<_> =
                source.unwrap_or(entry).profiles.iter().map(Row::profile).collect();
            mig_profiles.sort_by_key(|profile| profile.index);
            Arc::new(Model { mig_profiles, ..entry.model.clone() })
        };
        entries.iter().map(model).collect()
    });
    &MODELS
}

#[derive(Debug, thiserror::Error)]
pub enum SpecError {
    #[error("there is no simulated model {name:?}; choose one of {choices}")]
    UnknownModel { name: String, choices: String },
    #[error("{0:?} is not a number of GPUs; write MODEL[:COUNT], with 1 to {MAX_GPUS} GPUs in all")]
    BadCount(String),
}

/// Reads `MODEL[:COUNT][,MODEL[:COUNT]…]` into one model for each GPU.
pub fn parse_spec(spec: &str) -> Result<Vec<Arc<Model>>, SpecError> {
    let mut models = Vec::new();
    for item in spec.split(',') {
        let (name, count) = item.rsplit_once(':').unwrap_or((item, "1"));
        let room = 1..=MAX_GPUS - models.len();
        let number = count.trim().parse().ok().filter(|number| room.contains(number));
        models.extend(std::iter::repeat_n(
            find_model(name)?,
            number.ok_or_else(|| SpecError::BadCount(count.to_owned()))?,
        ));
    }
    Ok(models)
}

/// Finds a model by key, or by product name as the driver or a node label spells it.
pub fn find_model(name: &str) -> Result<Arc<Model>, SpecError> {
    let plain = |text: &str| {
        text.trim()
            .to_lowercase()
            .replace(' ', "-")
            .trim_start_matches("nvidia-")
            .trim_start_matches("geforce-")
            .trim_start_matches("tesla-")
            .to_owned()
    };
    let wanted = plain(name);
    let found = catalogue().iter().find(|model| model.key == wanted || plain(&model.product) == wanted);
    found.cloned().ok_or_else(|| {
        let keys = || catalogue().iter().map(|model| model.key.as_str());
        let mut choices: Vec<_> = keys().filter(|key| key.contains(&wanted)).collect();
        if choices.is_empty() {
            choices.extend(keys());
        }
        SpecError::UnknownModel { name: name.to_owned(), choices: choices.join(", ") }
    })
}

#[cfg(test)]
mod tests {
    use gpuwright_model::Suffix;

    use super::*;

    #[test]
    fn every_profile_has_the_name_that_the_real_backend_would_derive() {
        for model in catalogue() {
            for profile in &model.mig_profiles {
                let total = model.memory_mib.unwrap();
                let suffix = Suffix::of(profile.index).unwrap();
                let derived = ProfileName::from_sizes(profile.name.slices, profile.memory_mib, total, suffix);
                assert_eq!(derived, profile.name, "{}", model.key);
            }
        }
    }

    #[test]
    fn models_are_found_by_key_product_name_or_label() {
        let models = parse_spec("a30:2, NVIDIA H100 80GB HBM3,NVIDIA-A100-SXM4-40GB:1,Tesla T4").unwrap();
        let keys: Vec<_> = models.iter().map(|model| model.key.as_str()).collect();
        assert_eq!(keys, ["a30", "a30", "h100-sxm-80gb", "a100-sxm4-40gb", "t4"]);
    }

    #[test]
    fn common_cards_without_mig_are_found_as_people_name_them() {
        let models = parse_spec("RTX 3090,RTX A6000,L40,V100-PCIE-32GB,NVIDIA-GeForce-RTX-3060").unwrap();
        let memory: Vec<_> = models.iter().filter_map(|model| model.memory_mib).collect();
        assert_eq!(memory, [24_576, 49_140, 46_068, 32_768, 12_288]);
    }

    #[test]
    fn a_bad_spec_is_answered_with_the_choices() {
        let error = |spec| parse_spec(spec).unwrap_err().to_string();
        assert!(error("h100").ends_with("choose one of h100-sxm-80gb, h100-pcie-80gb, h100-nvl"));
        for spec in ["a30:0", "a30:-1", "a30:x", "a30:100,a30:100", "a30:128,t4"] {
            assert!(error(spec).contains("not a number of GPUs"), "{spec}");
        }
    }
}
