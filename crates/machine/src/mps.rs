//! The folder that the agent, the MPS supervisor and NVIDIA's control daemon share.

use std::fs;
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use gpuwright_model::{MpsDaemons, ResourceName};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::{Roots, replace_file};

pub const MPS_CONTROL: &str = "nvidia-cuda-mps-control";
pub const MPS_SERVER: &str = "nvidia-cuda-mps-server";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    daemons: T,
}

pub struct MpsFolder {
    pub path: PathBuf,
    /// `None` for a simulated machine that has no driver root, whose daemon is this program's stand-in.
    pub roots: Option<Roots>,
}

impl MpsFolder {
    /// Written by the agent.
    pub const WANTED: &str = "gpuwright-wanted.json";
    /// Written by the supervisor.
    pub const APPLIED: &str = "gpuwright-applied.json";

    pub fn read(&self, name: &str) -> Option<MpsDaemons> {
        let stored: Stored<MpsDaemons> =
            serde_json::from_slice(&fs::read(self.path.join(name)).ok()?).ok()?;
        // The names become paths.
        let is_sound = |name: &ResourceName| ResourceName::chosen(name.as_str()).is_ok();
        (stored.format == FORMAT && stored.daemons.keys().all(is_sound)).then_some(stored.daemons)
    }

    pub fn write(&self, name: &str, daemons: &MpsDaemons) -> Result<(), String> {
        let path = self.path.join(name);
        if self.read(name).as_ref() == Some(daemons) {
            return Ok(());
        }
        let write = || {
            fs::create_dir_all(&self.path)
                .and_then(|()| replace_file(&path, &serde_json::to_vec(&Stored { format: FORMAT, daemons })?))
        };
        write().map_err(|error| {
            format!(
                "cannot write {}: {error}; mount the host's MPS folder, and name it with --mps-dir",
                path.display()
            )
        })
    }

    pub fn of(&self, resource: &ResourceName, name: &str) -> PathBuf {
        self.path.join(resource.as_str()).join(name)
    }

    /// The control program, set to the daemon of `resource`.
    pub fn control(&self, resource: &ResourceName) -> Result<Command, String> {
        let mut command = match &self.roots {
            Some(roots) => roots.command(MPS_CONTROL)?,
            None => {
                let mut command = Command::new("/proc/self/exe");
                command.arg0("gpuwright").args(["sim", "mps-control", "--"]).kill_on_drop(true);
                command
            }
        };
        command
            .env("CUDA_MPS_PIPE_DIRECTORY", self.of(resource, "pipe"))
            .env("CUDA_MPS_LOG_DIRECTORY", self.of(resource, "log"));
        Ok(command)
    }

    pub async fn tell(&self, resource: &ResourceName, line: &str, deadline: Duration) -> Result<(), String> {
        let mut command = self.control(resource)?;
        let talk = async {
            let mut child =
                command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
            if let Some(mut input) = child.stdin.take() {
                // If it has ended already, its status says why.
                drop(input.write_all(format!("{line}\n").as_bytes()).await);
            }
            child.wait().await
        };
        let pipe = self.of(resource, "pipe");
        match tokio::time::timeout(deadline, talk).await {
            Ok(Ok(status)) if status.success() => Ok(()),
            Ok(Err(error)) => Err(format!("cannot run {MPS_CONTROL}: {error}")),
            Ok(Ok(_)) | Err(_) => Err(format!(
                "no MPS control daemon answers in {}; run \"gpuwright mps\" on this node",
                pipe.display()
            )),
        }
    }

    pub async fn probe(&self, resource: &ResourceName) -> Result<(), String> {
        self.tell(resource, "get_default_active_thread_percentage", Duration::from_secs(3)).await
    }
}
