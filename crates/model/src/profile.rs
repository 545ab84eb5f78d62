//! MIG profiles and their names.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::{ProfileId, ProfileIndex};

/// The name of a kind of MIG device: `3g.40gb`, `1c.3g.40gb`, `1g.24gb+me.all`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct ProfileName {
    /// Compute slices of the GPU instance.
    pub slices: u32,
    pub memory_gb: u32,
    pub suffix: Suffix,
    /// Compute slices of the compute instance: equal to `slices` unless the name starts with `Nc.`.
    pub compute: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Suffix {
    None,
    /// `+me`: at least one of each media engine.
    Media,
    /// `+me.all`: every media engine.
    AllMedia,
    /// `-me`: no media engines.
    NoMedia,
    /// `+gfx`: can run graphics.
    Graphics,
    /// Well-formed but unknown today, with its sign. A future driver may offer it.
    Other(Box<str>),
}

impl Suffix {
    /// The suffix of an `NVML_GPU_INSTANCE_PROFILE_*` constant, if it is one that we know.
    pub fn of(index: ProfileIndex) -> Option<Self> {
        Some(match index.0 {
            0..=6 | 9 => Self::None,
            7 | 8 => Self::Media,
            10..=12 | 17 => Self::Graphics,
            13 | 14 => Self::NoMedia,
            15 | 16 => Self::AllMedia,
            _ => return None,
        })
    }

    fn as_str(&self) -> &str {
        match self {
            Self::None => "",
            Self::Media => "+me",
            Self::AllMedia => "+me.all",
            Self::NoMedia => "-me",
            Self::Graphics => "+gfx",
            Self::Other(text) => text,
        }
    }

    fn parse(text: &str) -> Option<Self> {
        let known = [Self::None, Self::Media, Self::AllMedia, Self::NoMedia, Self::Graphics];
        if let Some(suffix) = known.into_iter().find(|suffix| suffix.as_str() == text) {
            return Some(suffix);
        }
        let (sign, list) = text.split_at_checked(1).filter(|(sign, _)| matches!(*sign, "+" | "-"))?;
        let mut attributes: Vec<_> = list.split(',').collect();
        attributes.sort_unstable();
        let well_formed = |attribute: &&str| {
            attribute.starts_with(|c: char| c.is_ascii_alphabetic())
                && !attribute.ends_with('.')
                && attribute.chars().all(|c| c.is_ascii_alphanumeric() || c == '.')
        };
        (attributes.iter().all(well_formed) && attributes.windows(2).all(|pair| pair[0] != pair[1]))
            .then(|| Self::Other(format!("{sign}{}", attributes.join(",")).into()))
    }
}

impl ProfileName {
    /// Names a profile by the rule that NVIDIA's tools use, and so users' files and pods: its share of the
    /// GPU's memory, rounded up to eighths, of the total rounded up to whole GiB.
    pub fn from_sizes(slices: u32, profile_mib: u64, total_mib: u64, suffix: Suffix) -> Self {
        let eighths = if total_mib == 0 { 0 } else { profile_mib.saturating_mul(8).div_ceil(total_mib) };
        let memory_gb = eighths.saturating_mul(total_mib.div_ceil(1024)).saturating_add(4) / 8;
        Self { slices, memory_gb: u32::try_from(memory_gb).unwrap_or(u32::MAX), suffix, compute: slices }
    }

    /// The GPU instance that holds a device of this name.
    pub fn instance(&self) -> Self {
        self.with_compute(self.slices)
    }

    pub fn with_compute(&self, compute: u32) -> Self {
        Self { compute, ..self.clone() }
    }

    /// The spelling in resource and config names, where `+` is not allowed.
    pub fn dotted(&self) -> String {
        self.to_string().replace('+', ".")
    }

    /// The reverse of [`dotted`](Self::dotted).
    pub fn from_dotted(text: &str) -> Option<Self> {
        text.replacen("gb.", "gb+", 1).parse().ok()
    }
}

impl fmt::Display for ProfileName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.compute != self.slices {
            write!(f, "{}c.", self.compute)?;
        }
        write!(f, "{}g.{}gb{}", self.slices, self.memory_gb, self.suffix.as_str())
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:?} is not a MIG profile name such as 1g.10gb, 1c.3g.40gb or 1g.10gb+me")]
pub struct InvalidProfileName(String);

impl FromStr for ProfileName {
    type Err = InvalidProfileName;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        fn number<'a>(text: &'a str, unit: &str) -> Option<(u32, &'a str)> {
            let (digits, rest) = text.split_at(text.find(|c: char| !c.is_ascii_digit())?);
            Some((digits.parse().ok()?, rest.strip_prefix(unit)?))
        }
        let parse = || {
            let (compute, rest) = number(text, "c.").map_or((None, text), |(c, rest)| (Some(c), rest));
            let (slices, rest) = number(rest, "g.")?;
            let (memory_gb, rest) = number(rest, "gb")?;
            Some(Self { slices, memory_gb, suffix: Suffix::parse(rest)?, compute: compute.unwrap_or(slices) })
        };
        parse().ok_or_else(|| InvalidProfileName(text.to_owned()))
    }
}

impl TryFrom<String> for ProfileName {
    type Error = InvalidProfileName;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<ProfileName> for String {
    fn from(name: ProfileName) -> Self {
        name.to_string()
    }
}

/// Where a GPU instance sits, in the driver's memory units: 4, 8 or 12 to a GPU, depending on the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Placement {
    pub start: u32,
    pub size: u32,
}

impl Placement {
    pub fn end(self) -> u32 {
        self.start.saturating_add(self.size)
    }
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.start, self.size)
    }
}

/// The engines that a GPU instance takes for itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Engines {
    pub copy: u32,
    pub decoders: u32,
    pub encoders: u32,
    pub jpeg: u32,
    pub ofa: u32,
}

/// A kind of GPU instance, as the driver describes it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Profile {
    pub name: ProfileName,
    pub index: ProfileIndex,
    pub id: ProfileId,
    pub max_instances: u32,
    pub memory_mib: u64,
    pub multiprocessors: u32,
    pub engines: Engines,
    /// Every placement, free or not.
    pub placements: Vec<Placement>,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn respell(text: &str) -> Option<String> {
        text.parse::<ProfileName>().ok().map(|name| name.to_string())
    }

    #[test]
    fn names_print_as_they_are_written() {
        for name in ["1g.5gb", "1c.3g.40gb", "1g.5gb+me", "1g.24gb-me", "2g.48gb+me.all", "1g.0gb+gfx"] {
            assert_eq!(respell(name).as_deref(), Some(name));
            let parsed: ProfileName = name.parse().unwrap();
            assert_eq!(ProfileName::from_dotted(&parsed.dotted()), Some(parsed));
        }
    }

    #[test]
    fn spellings_of_one_profile_are_equal() {
        assert_eq!(respell("7c.7g.80gb").as_deref(), Some("7g.80gb"));
        assert_eq!(respell("1g.5gb+me,gfx"), respell("1g.5gb+gfx,me"));
    }

    #[test]
    fn malformed_names_are_refused() {
        let names = "|19|1g|1G.5GB|MIG 1g.5gb|1g.5gb.me|1g.5gb+|1g.5gb+me+gfx|1g.5gb+gfx-me|1g.5gb+me,me|\
                     1g.5gb+1me|1g.5gb+me.|1g.5gbé|-1g.5gb|99999999999g.5gb";
        for name in names.split('|') {
            assert_eq!(respell(name), None, "{name}");
        }
    }

    #[test]
    fn memory_is_named_by_eighths_of_the_rounded_total() {
        let name = |slices, mib, total| ProfileName::from_sizes(slices, mib, total, Suffix::None).to_string();
        assert_eq!(name(3, 20096, 40960), "3g.20gb");
        assert_eq!(name(1, 16384, 143_771), "1g.18gb");
        assert_eq!(name(3, 71168, 143_771), "3g.71gb");
        assert_eq!(name(1, 0, 0), "1g.0gb");
    }
}
