//! Follows symbolic links as a process would whose root folder is another than ours.
//!
//! Below a mount such as `/host`, the kernel takes an absolute link to mean our own root, where it leads nowhere.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::path::{Component, Path, PathBuf};

/// The kernel's own limit.
const MAX_LINKS: usize = 40;

#[derive(Debug, thiserror::Error)]
#[error("{}: {source}", .stopped_at.display())]
pub struct ResolveError {
    /// The first file or folder on the way that could not be read, as we see it.
    pub stopped_at: PathBuf,
    pub source: io::Error,
}

/// Returns the file that `path` names inside `root`, as we see it: `root`, followed by a path without links.
///
/// `path` starts at `root`, with or without a leading slash. Neither a link nor `..` leads out of `root`.
pub fn resolve_in_root(root: &Path, path: impl AsRef<Path>) -> Result<PathBuf, ResolveError> {
    let mut resolved = PathBuf::new();
    let mut remaining = names_in_reverse(path.as_ref());
    let mut links_followed = 0;
    while let Some(name) = remaining.pop() {
        if name == ".." {
            resolved.pop();
            continue;
        }
        let next = root.join(&resolved).join(&name);
        let failed = |source| ResolveError { stopped_at: next.clone(), source };
        if !fs::symlink_metadata(&next).map_err(failed)?.is_symlink() {
            resolved.push(name);
            continue;
        }
        links_followed += 1;
        if links_followed > MAX_LINKS {
            return Err(failed(rustix::io::Errno::LOOP.into()));
        }
        let target = fs::read_link(&next).map_err(failed)?;
        if target.is_absolute() {
            resolved.clear();
        }
        remaining.extend(names_in_reverse(&target));
    }
    Ok(crate::below(root, resolved))
}

fn names_in_reverse(path: &Path) -> Vec<OsString> {
    path.components()
        .filter(|part| matches!(part, Component::Normal(_) | Component::ParentDir))
        .map(|part| part.as_os_str().to_owned())
        .rev()
        .collect()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn root_with(links: &[(&str, &str)]) -> tempfile::TempDir {
        let root = tempfile::tempdir().unwrap();
        fs::create_dir_all(root.path().join("usr/lib")).unwrap();
        fs::write(root.path().join("usr/lib/file"), "").unwrap();
        for (link, target) in links {
            symlink(target, root.path().join(link)).unwrap();
        }
        root
    }

    #[test]
    fn absolute_and_relative_links_to_files_and_folders_are_followed_inside_the_root() {
        let root =
            root_with(&[("lib", "/usr/lib"), ("usr/lib/first", "../../second"), ("second", "/lib/file")]);
        let file = root.path().join("usr/lib/file");
        assert_eq!(resolve_in_root(root.path(), "/lib/first").unwrap(), file);
        assert_eq!(resolve_in_root(root.path(), "lib/../lib/./file").unwrap(), file);
    }

    #[test]
    fn no_link_leads_out_of_the_root() {
        let root = root_with(&[("up", "../../../../../../usr/lib/file"), ("ours", "/proc/self")]);
        assert_eq!(resolve_in_root(root.path(), "up").unwrap(), root.path().join("usr/lib/file"));
        assert_eq!(resolve_in_root(root.path(), "ours").unwrap_err().stopped_at, root.path().join("proc"));
    }

    #[test]
    fn a_loop_of_links_is_an_error() {
        let root = root_with(&[("a", "/b"), ("b", "a")]);
        let error = resolve_in_root(root.path(), "a").unwrap_err();
        assert_eq!(error.source.raw_os_error(), Some(rustix::io::Errno::LOOP.raw_os_error()));
    }
}
