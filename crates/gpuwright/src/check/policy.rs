//! What gpuwright would make of a ClusterPolicy, or of Helm values.

use gpuwright_formats::{Diagnostic, Document, Kind, Severity, Source, documents};
use gpuwright_operator::{CHART_FILES, Remark, Weight, is_values, review_policy, review_values};
use serde_json::Value;

use super::{Machine, check_document};

/// Where values hold the files of a ConfigMap.
const FILES: [(&str, Kind); 3] = [
    ("migManager.config.data", Kind::MigConfigs),
    ("devicePlugin.config.data", Kind::PluginConfig),
    ("config.map", Kind::PluginConfig),
];

fn diagnostics(document: &Document, prefix: &str, remarks: Vec<Remark>) -> Vec<Diagnostic> {
    let diagnostic = |Remark { path, weight, text }| {
        let (severity, text) = match weight {
            Weight::Refused => (Severity::Error, text),
            Weight::Ignored => (Severity::Warning, text),
            Weight::Different => {
                return Diagnostic {
                    severity: Severity::Note,
                    ..Diagnostic::error(format!("with gpuwright, {text}"))
                };
            }
        };
        Diagnostic { severity, ..Diagnostic::error(text) }
            .at(document.location_of(&format!("{prefix}{path}")))
    };
    remarks.into_iter().map(diagnostic).collect()
}

pub fn check_policy(document: &Document) -> Vec<Diagnostic> {
    diagnostics(document, "spec.", review_policy(&document.json()["spec"]))
}

/// `None` if the document is no Helm values.
pub fn check_values(document: &Document, machine: Machine) -> Option<Vec<Diagnostic>> {
    if document.key.is_some() || document.kind.is_some_and(|kind| kind != Kind::PluginConfig) {
        return None;
    }
    let read = |text: &str| Some(documents(&Source::decode("chart", text.as_bytes()).ok()?).first()?.json());
    let (values, chart) = (document.json(), CHART_FILES.map(|text| read(text).unwrap_or(Value::Null)));
    is_values(&values, &chart[0]).then(|| {
        let pools = ["topology", "cluster"].into_iter().filter(|key| values[key]["nodePools"].is_object());
        let files = FILES.iter().flat_map(|(path, kind)| document.files_at(path, *kind));
        let files = files.chain(pools.filter_map(|key| document.section(key, Kind::Topology)));
        let inner = files.flat_map(|file| check_document(&file, machine));
        diagnostics(document, "", review_values(&values, &chart)).into_iter().chain(inner).collect()
    })
}
