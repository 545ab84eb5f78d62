//! What the systemd unit runs: apply the selected config, and reboot at most once for it.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpuwright_machine::{Gpus, Power};
use tokio::process::Command;

use super::args::BootArgs;
use super::change::Setbacks;
use crate::hardware::{Hardware, HardwareArgs};
use crate::output;

const MARKER: &str = "reboot_attempted";

pub async fn run(mut args: BootArgs, hardware: &HardwareArgs, debug: bool) -> Result<()> {
    let (selection, hooks) = (&mut args.apply.selection, &mut args.apply.change.hooks_file);
    if selection.selected_config.is_none() && selection.config_file.is_none() {
        return output::say(
            "No MIG config is selected, so the GPUs stay as they are; \"mig apply --persist\" selects one",
        );
    }
    *hooks = hooks.take().or(Some(args.config_dir.join("hooks.yaml")).filter(|path| path.exists()));
    let Hardware { gpus, simulator, .. } = hardware.open()?;
    let generated = args.config_dir.join("config.yaml");
    // A simulated machine's configs must not replace those of the real one.
    let is_real_folder = simulator.is_some() && args.config_dir.starts_with("/etc");
    if !is_real_folder && let Err(error) = regenerate(&generated, gpus.as_ref()).await {
        output::remark(format_args!("warning: {} is not regenerated: {error:#}", generated.display()));
    }
    // The same configs are at hand without the file, also where the driver hides its profiles.
    selection.config_file.take_if(|path| *path == generated);
    let configs =
        super::load_configs(selection.config_file.as_deref(), selection.selected_config.as_deref())?;

    let usual = if simulator.is_some() {
        hardware.backend.sim_dir.clone()
    } else {
        Some("/var/lib/nvidia-mig-manager".into())
    };
    let folder =
        args.state_dir.or(usual).context("a reboot needs a simulated machine that lasts; add --sim-dir")?;
    let marker = folder.join(MARKER);
    let error = match super::apply(&args.apply, &configs, gpus.as_ref(), debug).await {
        Ok(()) if marker.exists() => {
            return std::fs::remove_file(&marker)
                .with_context(|| format!("cannot remove {}", marker.display()));
        }
        Err(error) if error.downcast_ref().is_some_and(Setbacks::want_reboot) => error,
        outcome => return outcome,
    };
    output::remark(format_args!("{error:#}"));
    ensure!(
        !marker.exists(),
        "the machine was rebooted for this once, to no effect; remove {} to allow another",
        marker.display()
    );
    let is_idle = gpus.inventory().await?.gpus.iter().all(|gpu| gpu.processes.is_empty());
    ensure!(
        is_idle,
        "processes are using the GPUs, so the machine is not rebooted; reboot it when they are done"
    );
    std::fs::create_dir_all(&folder).with_context(|| format!("cannot make {}", folder.display()))?;
    super::write(&marker, "")?;
    output::say("Rebooting to complete the MIG mode change")?;
    let rebooted = match simulator {
        Some(simulator) => simulator.reboot().await.map_err(Into::into),
        None => reboot().await,
    };
    rebooted.inspect_err(|_| drop(std::fs::remove_file(&marker)))
}

/// For the scripts that name this file.
async fn regenerate(path: &Path, gpus: &dyn Gpus) -> Result<()> {
    let configs = gpuwright_formats::mig::generate(&gpus.inventory().await?)?;
    path.parent().map(std::fs::create_dir_all).transpose()?;
    let text = format!(
        "# Generated at each boot. Keep your own configs elsewhere, and set MIG_PARTED_CONFIG_FILE.\n{}",
        configs.yaml()
    );
    // Replaces a link rather than following it: older packages made this one to config-default.yaml.
    Ok(gpuwright_machine::replace_file(path, text.as_bytes())?)
}

/// `systemctl` reaches systemd this early in the boot, when the system bus may not be up.
async fn reboot() -> Result<()> {
    let status = Command::new("systemctl").args(["--no-block", "reboot"]).kill_on_drop(true).status();
    let status = tokio::time::timeout(Duration::from_secs(30), status)
        .await
        .context("systemctl reboot got no answer")?;
    ensure!(
        status.context("cannot run systemctl")?.success(),
        "systemctl could not reboot the machine; reboot it by hand"
    );
    Ok(())
}
