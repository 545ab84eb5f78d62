//! Finds what has a GPU open. The driver lists only the processes that run work on it.

use std::fs;
use std::path::Path;

use gpuwright_model::Minor;

pub(crate) fn process_name(proc: &Path, pid: u32) -> Option<String> {
    Some(fs::read_to_string(proc.join(format!("{pid}/comm"))).ok()?.trim_end().to_owned())
}

/// Sees the host's processes only from the host's PID namespace, and other users' only as root.
pub(crate) fn find(proc: &Path, minor: Minor, ours: Option<u32>) -> Vec<String> {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten();
    let node = format!("dev/nvidia{minor}");
    let mut pids: Vec<u32> =
        entries(proc).filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect();
    pids.sort_unstable();
    pids.retain(|pid| {
        let mut open =
            entries(&proc.join(format!("{pid}/fd"))).filter_map(|fd| fs::read_link(fd.path()).ok());
        Some(*pid) != ours && open.any(|file| file.ends_with(&node))
    });
    let holder = |pid| gpuwright_model::Holder::Process { pid, name: process_name(proc, pid) }.to_string();
    let mut clients: Vec<_> = pids.into_iter().map(holder).collect();
    if fs::read_to_string(proc.join("modules"))
        .is_ok_and(|all| all.lines().any(|m| m.starts_with("nvidia_drm ")))
    {
        clients.push("the kernel module nvidia_drm".to_owned());
    }
    clients
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn others_with_this_gpu_open_are_named() {
        let proc = tempfile::tempdir().unwrap();
        for (pid, name, file) in
            [(7, "nvsm", "/dev/nvidia1"), (8, "other", "/dev/nvidia11"), (9, "us", "/dev/nvidia1")]
        {
            let folder = proc.path().join(pid.to_string());
            fs::create_dir_all(folder.join("fd")).unwrap();
            fs::write(folder.join("comm"), format!("{name}\n")).unwrap();
            std::os::unix::fs::symlink(file, folder.join("fd/3")).unwrap();
        }
        fs::write(proc.path().join("modules"), "nvidia_drm 1 0 - Live\nnvidia 2 1 - Live\n").unwrap();
        assert_eq!(
            find(proc.path(), Minor(1), Some(9)),
            ["process 7 (nvsm)", "the kernel module nvidia_drm"]
        );
    }
}
