//! Runs hooks as nvidia-mig-parted does: in order, with no shell and no inherited environment.

use std::ffi::OsString;
use std::io::{Read, Seek};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use gpuwright_formats::{Hook, HooksFile, Invalid, Source, Stage};
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::process::Command;

use super::args::ChangeArgs;
use crate::output;

/// How much of a failed hook's output is shown.
const TAIL_BYTES: u64 = 2000;

pub struct Hooks {
    file: HooksFile,
    variables: Vec<(String, OsString)>,
    deadline: Duration,
    show_output: bool,
}

impl Hooks {
    /// `variables` are the subcommand's own, less their prefix.
    pub fn load(
        args: &ChangeArgs,
        variables: impl IntoIterator<Item = (&'static str, OsString)>,
        debug: bool,
    ) -> Result<Self> {
        let parse =
            |path| Source::read(path).map_err(Invalid::from).and_then(|source| HooksFile::parse(&source));
        let file = args
            .hooks_file
            .as_deref()
            .map(parse)
            .transpose()
            .context("Error parsing hooks file")?
            .unwrap_or_default();
        output::show(&file.warnings);
        let common = [
            ("HOOKS_FILE", args.hooks_file.clone().unwrap_or_default().into()),
            ("MODE_CHANGE_ONLY", args.mode_only.to_string().into()),
        ];
        let variables =
            variables.into_iter().chain(common).map(|(name, value)| (format!("MIG_PARTED_{name}"), value));
        Ok(Self { file, variables: variables.collect(), deadline: args.hook_timeout, show_output: debug })
    }

    pub fn has(&self, stage: Stage) -> bool {
        !self.file.at(stage).is_empty()
    }

    pub async fn run(&self, stage: Stage) -> Result<()> {
        for hook in self.file.at(stage) {
            tracing::debug!("running the {} hook {:?}", stage.name(), hook.command);
            self.run_one(hook)
                .await
                .with_context(|| format!("the {} hook {:?} failed", stage.name(), hook.command))?;
        }
        Ok(())
    }

    async fn run_one(&self, hook: &Hook) -> Result<()> {
        let mut command = Command::new(locate(&hook.command));
        command
            .arg0(&hook.command)
            .args(&hook.args)
            .env_clear()
            .envs(&hook.envs)
            .envs(self.variables.iter().cloned());
        hook.workdir.iter().for_each(|folder| _ = command.current_dir(folder));
        // A file, not a pipe: a daemon that the hook starts would keep a pipe open, or die of its closing.
        let mut said = tempfile::tempfile().ok().filter(|_| !self.show_output);
        if !self.show_output {
            let sink =
                || said.as_ref().and_then(|file| file.try_clone().ok()).map_or(Stdio::null(), Stdio::from);
            command.stdout(sink()).stderr(sink());
        }
        let mut child = command.stdin(Stdio::null()).process_group(0).spawn().with_context(|| {
            format!(
                "cannot start it{}",
                hook.workdir.as_ref().map_or(String::new(), |folder| format!(" in {folder}"))
            )
        })?;
        let cause = match tokio::time::timeout(self.deadline, child.wait()).await {
            Ok(status) if status.as_ref().is_ok_and(|status| status.success()) => return Ok(()),
            Ok(status) => status?.to_string(),
            Err(_) => {
                let group = child.id().and_then(|pid| Pid::from_raw(pid.try_into().ok()?));
                group.map(|group| kill_process_group(group, Signal::KILL)).transpose()?;
                format!("it did not end within {:?}; raise --hook-timeout if it needs longer", self.deadline)
            }
        };
        let mut tail = Vec::new();
        if let Some(file) = &mut said {
            file.seek(std::io::SeekFrom::Start(file.metadata()?.len().saturating_sub(TAIL_BYTES)))?;
            file.take(TAIL_BYTES).read_to_end(&mut tail)?;
        }
        bail!(
            "{cause}{}",
            String::from_utf8_lossy(&tail).lines().map(|line| format!("\n  | {line}")).collect::<String>()
        )
    }
}

/// By our own `PATH`, which the hook does not get.
fn locate(command: &str) -> PathBuf {
    let path = std::env::var_os("PATH").filter(|_| !command.contains('/')).unwrap_or_default();
    let folders = std::env::split_paths(&path).filter(|folder| folder.is_absolute());
    folders.map(|folder| folder.join(command)).find(|program| program.is_file()).unwrap_or(command.into())
}
