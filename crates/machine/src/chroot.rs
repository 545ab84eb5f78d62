//! Runs the host's own programs. The image has no shell and no `chroot`.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::Stdio;

use tokio::process::Command;

/// A command for a program that is looked up, and runs, with `root` as its root folder.
pub fn in_root(root: &Path, program: &str) -> Command {
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/sbin:/usr/local/bin")
        .stdin(Stdio::null())
        .kill_on_drop(true);
    if root != Path::new("/") {
        let root = CString::new(root.as_os_str().as_bytes()).unwrap_or_default();
        let enter =
            move || Ok(rustix::process::chroot(root.as_c_str()).and_then(|()| rustix::process::chdir(c"/"))?);
        // SAFETY: between fork and exec this makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(enter) };
    }
    command
}
