//! What a failed test prints and keeps of its cluster.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::{repository, script};

const MAX_FILES: usize = 8;
const MAX_LINES: usize = 12;

/// The entries of a folder, or none if it cannot be read.
fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// The files that a node's container logs link to. The links are absolute within the node's root.
fn container_logs(node: &Path) -> impl Iterator<Item = PathBuf> {
    let resolve = |link: PathBuf| Some(node.join(fs::read_link(link).ok()?.strip_prefix("/").ok()?));
    entries(&node.join("var/log/containers")).filter_map(resolve)
}

fn tail(path: &Path) -> String {
    let text = fs::read_to_string(path).unwrap_or_default();
    let lines: Vec<_> = text.lines().collect();
    format!("{}\n{}\n", path.display(), lines[lines.len().saturating_sub(MAX_LINES)..].join("\n"))
}

/// The ends of the last logs of gpuwright's processes and containers in a cluster's folder.
fn last_logs(folder: &Path) -> String {
    let mut logs: Vec<_> = entries(&folder.join("log")).collect();
    for node in entries(folder) {
        logs.extend(container_logs(&node));
    }
    logs.retain(|path| path.to_string_lossy().contains("gpuwright-"));
    logs.sort();
    logs[logs.len().saturating_sub(MAX_FILES)..].iter().map(|path| tail(path)).collect()
}

/// What `kubectl` prints, errors included. The arguments are split at spaces.
fn kubectl(folder: &Path, arguments: &str) -> Result<String> {
    let output =
        script(&["exec", "kubectl", "--request-timeout=10s"], folder).args(arguments.split(' ')).output()?;
    Ok(String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned())
}

/// Copies every log and the main objects to a folder that outlasts the cluster, and returns that folder.
fn keep(folder: &Path) -> Result<PathBuf> {
    let name = folder.file_name().context("the cluster's folder has no name")?;
    let kept = repository().canonicalize()?.join("target/tmp/failed-clusters").join(name);
    fs::create_dir_all(&kept)?;
    let mut logs: Vec<_> = entries(&folder.join("log")).collect();
    for node in entries(folder) {
        logs.extend(
            entries(&node.join("var/log/pods"))
                .flat_map(|pod| entries(&pod))
                .flat_map(|container| entries(&container)),
        );
    }
    for log in logs {
        let copy = kept.join(log.strip_prefix(folder)?);
        fs::create_dir_all(copy.parent().context("a log has no folder")?)?;
        fs::copy(&log, copy)?;
    }
    fs::write(kept.join("objects.yaml"), kubectl(folder, "get nodes,pods,daemonsets,events -A -o yaml")?)?;
    Ok(kept)
}

/// Prints why a test may have failed, while its cluster still runs.
pub(super) fn report_failure(folder: &Path) -> Result<()> {
    eprintln!("{}", kubectl(folder, "get pods -A -o wide")?);
    eprintln!("{}", last_logs(folder));
    eprintln!("All logs and objects are in {}", keep(folder)?.display());
    Ok(())
}
