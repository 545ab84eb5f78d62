//! The cluster as a reader of the manual has it: a shell with `kubectl`, `helm` and `gpuwright`.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::time::timeout;

use super::{Cluster, repository, script};
use crate::manual::Example;

/// The image that the manual's pods name.
const BUSYBOX: &str = "docker.io/library/busybox:1.37";
/// The commands themselves may wait for much longer, as suits a large cluster.
const EXAMPLE_TIMEOUT: Duration = Duration::from_secs(600);

impl Cluster {
    /// Gives the first node the images that the manual uses.
    pub async fn load_manual_images(&self, library: &Path) -> Result<()> {
        self.load_image(library).await?;
        self.on_node(&format!("ctr -n k8s.io images tag localhost/busybox:1 {BUSYBOX}")).await.map(drop)
    }

    /// Bash on the cluster's network and as its administrator, in a new folder that has links to the chart and the examples.
    pub fn shell(&self) -> Result<Command> {
        let programs = self.path("bin");
        let workspace = self.path("workspace");
        if !programs.exists() {
            fs::create_dir(&programs)?;
            fs::create_dir(&workspace)?;
            for name in ["gpuwright", "kubectl-gpuwright"] {
                symlink(&self.program, programs.join(name))?;
            }
            for name in ["charts", "examples"] {
                symlink(repository().join(name), workspace.join(name))?;
            }
        }
        let path = std::env::var("PATH").context("PATH is not set")?;
        let mut command = script(&["exec", "bash", "--norc"], &self.folder);
        command.current_dir(workspace).env("PATH", format!("{}:{path}", programs.display()));
        Ok(command)
    }

    /// Runs an example as it is printed, and compares its output with the manual's.
    pub async fn follow(&self, example: &Example) -> Result<()> {
        let mut command = tokio::process::Command::from(self.shell()?);
        command.args(["-e", "-o", "pipefail", "-c", &format!("exec 2>&1\n{}", example.script)]);
        let ended = timeout(EXAMPLE_TIMEOUT, command.stdin(Stdio::null()).kill_on_drop(true).output()).await;
        let output = ended.with_context(|| format!("these commands did not end:\n{}", example.script))??;
        let printed = String::from_utf8_lossy(&output.stdout);
        eprintln!("{}{printed}", example.script);
        ensure!(output.status.success(), "these commands failed:\n{}{printed}", example.script);
        example.check(&printed)
    }
}
