//! Stand-ins for the container toolkit's hook program, in its various releases.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

/// The hooks in the order in which releases added them.
const HOOKS: [&str; 6] = [
    "create-symlinks",
    "update-ldcache",
    "enable-cuda-compat",
    "disable-device-node-modification",
    "update-application-profile",
    "apply-cuda-memory-limits",
];

#[derive(Clone, Copy, Debug)]
pub enum Toolkit {
    V1_17_0,
    V1_17_8,
    V1_20_0,
    V1_20_1,
}

impl Toolkit {
    pub fn hooks(self) -> &'static [&'static str] {
        match self {
            Self::V1_17_0 => &HOOKS[..2],
            Self::V1_17_8 => &HOOKS[..3],
            Self::V1_20_0 => &HOOKS[..5],
            Self::V1_20_1 => &HOOKS,
        }
    }

    /// Writes a script that lists its hooks as the real program does, and fails on any other as those before 1.18 do.
    /// Its hooks do nothing.
    pub fn install_hook(self, path: &Path) -> io::Result<()> {
        let listing: String = self.hooks().iter().map(|name| format!("   {name}  Runs {name}\n")).collect();
        let script = format!(
            "#!/bin/sh\n\
             case $0 in *nvidia-ctk) [ \"$1\" = hook ] || exit 3; shift ;; esac\n\
             case $1 in\n\
             --help) echo 'NAME:\n   A stand-in\n\nCOMMANDS:\n{listing}   help, h  Shows help\n' ;;\n\
             {}) ;;\n\
             *) echo \"No help topic for '$1'\" >&2; exit 3 ;;\n\
             esac\n",
            self.hooks().join("|")
        );
        if let Some(folder) = path.parent() {
            fs::create_dir_all(folder)?;
        }
        fs::write(path, script)?;
        fs::set_permissions(path, Permissions::from_mode(0o755))
    }
}
