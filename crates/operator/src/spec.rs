//! A policy's spec that remembers what was read from it, so that no field can be dropped in silence.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::str::FromStr;

use gpuwright_model::join;
use serde::de::DeserializeOwned;
use serde_json::Value;

pub(crate) struct Spec<'a> {
    root: &'a Value,
    /// Dotted paths. A variable is `<path of its list>.<name>`.
    read: RefCell<BTreeSet<String>>,
    errors: RefCell<BTreeSet<String>>,
}

fn says_nothing(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => true,
        Value::String(text) => text.is_empty(),
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => {
            fields.values().all(says_nothing) || fields.get("enabled") == Some(&Value::Bool(false))
        }
        _ => false,
    }
}

impl<'a> Spec<'a> {
    pub fn new(root: &'a Value) -> Self {
        Self { root, read: RefCell::default(), errors: RefCell::default() }
    }

    /// Looks without counting the field as acted on.
    pub fn peek(&self, path: &str) -> &'a Value {
        path.split('.').fold(self.root, |value, key| &value[key])
    }

    pub fn complain(&self, path: &str, cause: impl std::fmt::Display) {
        self.errors.borrow_mut().insert(format!("spec.{path}: {cause}"));
    }

    /// `None` if it is absent or empty, or of the wrong type, which is then an error.
    pub fn get<T: DeserializeOwned>(&self, path: &str) -> Option<T> {
        self.read.borrow_mut().insert(path.to_owned());
        let mut sections = path.match_indices('.').map(|(end, _)| &path[..end]);
        sections
            .find(|section| !self.peek(section).is_object() && !self.peek(section).is_null())
            .inspect(|section| self.complain(section, "this must be a section with fields"));
        let value = Some(self.peek(path)).filter(|value| !value.is_null() && *value != "")?;
        T::deserialize(value).inspect_err(|error| self.complain(path, error)).ok()
    }

    pub fn text(&self, path: &str) -> Option<String> {
        self.get(path)
    }

    pub fn keyword<T: FromStr<Err = String>>(&self, path: &str) -> Option<T> {
        self.text(path)?.parse().inspect_err(|cause| self.complain(path, cause)).ok()
    }

    /// An absolute path on the host.
    pub fn path(&self, path: &str, default: &str) -> String {
        let text = self.text(path).unwrap_or(default.to_owned());
        if !text.starts_with('/') {
            self.complain(path, format!("{text:?} is not an absolute path"));
        }
        text
    }

    pub fn is_on(&self, section: &str, if_absent: bool) -> bool {
        self.get(&format!("{section}.enabled")).unwrap_or(if_absent)
    }

    /// The variables of a section that `is_taken` accepts.
    pub fn variables(&self, section: &str, is_taken: impl Fn(&str) -> bool) -> BTreeMap<String, String> {
        let list = format!("{section}.env");
        let variable = |entry: &Value| {
            let name =
                entry["name"].as_str().filter(|name| is_taken(name) && entry["valueFrom"].is_null())?;
            self.read.borrow_mut().insert(format!("{list}.{name}"));
            let value = &entry["value"];
            Some((
                name.to_owned(),
                value.as_str().map_or_else(
                    || if value.is_null() { String::new() } else { value.to_string() },
                    str::to_owned,
                ),
            ))
        };
        self.peek(&list).as_array().into_iter().flatten().filter_map(variable).collect()
    }

    pub fn errors(&self) -> Vec<String> {
        self.errors.borrow().iter().cloned().collect()
    }

    /// The fields that say something and were not read, such as `gfd.{image, version}`.
    pub fn unread(&self) -> Vec<String> {
        self.unread_below("", self.root)
    }

    fn unread_below(&self, prefix: &str, value: &Value) -> Vec<String> {
        let read = self.read.borrow();
        let has_read_below = |path: &str| {
            read.range(format!("{path}.")..).next().is_some_and(|next| next.starts_with(&format!("{path}.")))
        };
        let fields = value.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value));
        let variables = value
            .as_array()
            .into_iter()
            .flatten()
            .map(|entry| (entry["name"].as_str().unwrap_or("?"), entry));
        let describe = |(key, value): (&str, &Value)| {
            let path = format!("{prefix}{key}");
            if read.contains(&path) || says_nothing(value) {
                return None;
            }
            if !has_read_below(&path) && key != "env" {
                return Some(key.to_owned());
            }
            match &self.unread_below(&format!("{path}."), value)[..] {
                [] if value.is_object() || value.is_array() => None,
                [] => Some(key.to_owned()),
                [one] => Some(format!("{key}.{one}")),
                several => Some(format!("{key}.{{{}}}", join(several))),
            }
        };
        fields.chain(variables).filter_map(describe).collect()
    }
}
