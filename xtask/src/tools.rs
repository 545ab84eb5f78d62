//! Installs what the tests need into `target/tools`.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

use crate::{cargo, run};

/// The version that users upgrade from, and its commit.
const PREVIOUS_RELEASE: (&str, &str) = ("0.1.0", "337ef17");

pub struct Tools {
    folder: PathBuf,
    is_ci: bool,
}

pub struct Python {
    pub interpreter: PathBuf,
    pub ruff: PathBuf,
    pub header: PathBuf,
}

/// Which programs a cluster is made of.
#[derive(Clone, Copy)]
pub enum ClusterVersions {
    Default,
    Containerd2,
    Kubernetes130,
}

fn find(program: &str) -> Option<PathBuf> {
    let folders =
        std::env::split_paths(&std::env::var_os("PATH")?).chain(["/usr/sbin".into()]).collect::<Vec<_>>();
    folders.into_iter().map(|folder| folder.join(program)).find(|path| path.is_file())
}

fn require(program: &str) -> Result<Command> {
    find(program).map(Command::new).with_context(|| format!("{program} is not installed"))
}

/// Runs a script that installs from Debian. It takes its mirror from apt's lists, which a fresh machine does not have.
fn install_from_debian(script: &mut Command) -> Result<()> {
    let mut update = require("apt-get")?;
    if run(script).is_err() {
        run(update.args(["update", "-qq"]))?;
        run(script)?;
    }
    Ok(())
}

/// Starts a cluster and a pod on it. The error is what `cluster.sh` gave as the cause.
fn try_cluster(tools: &Path) -> Result<()> {
    let folder = format!("/tmp/gpuwright-trial-{}", std::process::id());
    let script = |verb: &str| {
        let output = Command::new("xtask/cluster.sh")
            .args([verb, &folder])
            .env("CLUSTER_TOOLS", tools)
            .output()
            .context("cannot run xtask/cluster.sh")?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(())
    };
    let outcome = script("up").and_then(|()| script("check"));
    let stopped = script("down");
    // After a failure the folder stays, for its logs.
    outcome.and(stopped)?;
    Ok(fs::remove_dir_all(&folder)?)
}

impl Tools {
    pub fn new() -> Result<Self> {
        Ok(Self {
            folder: std::env::current_dir()?.join("target/tools"),
            is_ci: std::env::var("CI").is_ok_and(|value| value == "true"),
        })
    }

    /// In CI nothing is optional.
    pub fn optional<T>(&self, what: &str, install: impl FnOnce(&Self) -> Result<T>) -> Result<Option<T>> {
        match install(self) {
            Err(error) if !self.is_ci => {
                eprintln!("Going on without {what}: {error:#}");
                Ok(None)
            }
            installed => installed.map(Some).with_context(|| format!("CI cannot do without {what}")),
        }
    }

    /// Only CI installs system packages: a developer's machine is theirs.
    pub fn system(&self, program: &str, package: &str) -> Result<()> {
        if self.is_ci && find(program).is_none() {
            run(require("apt-get")?.args(["update", "-qq"]))?;
            run(require("apt-get")?.args(["install", "-qq", "--no-install-recommends", package]))?;
        }
        find(program)
            .map(drop)
            .with_context(|| format!("{program} is missing; install the package {package}"))
    }

    pub fn conda(&self, program: &str, package: &str) -> Result<PathBuf> {
        let prefix = self.folder.join(program);
        let own = prefix.join("bin").join(program);
        if let Some(found) = find(program).or(own.exists().then(|| own.clone())) {
            return Ok(found);
        }
        run(require("micromamba")?
            .args(["create", "-qy", "-c", "conda-forge", "--override-channels", package, "-p"])
            .arg(prefix))?;
        Ok(own)
    }

    pub fn python(&self) -> Result<Python> {
        const REQUIREMENTS: &str = "xtask/requirements.txt";
        let folder = self.folder.join("python");
        let interpreter = folder.join("bin/python");
        let stamp = folder.join("installed.txt");
        let wanted = fs::read(REQUIREMENTS)?;
        if fs::read(&stamp).ok().as_ref() != Some(&wanted) {
            run(require("python3")?.args(["-m", "venv", "--clear"]).arg(&folder))?;
            run(Command::new(&interpreter).args([
                "-m",
                "pip",
                "install",
                "-q",
                "--disable-pip-version-check",
                "-r",
                REQUIREMENTS,
            ]))?;
            fs::write(stamp, wanted)?;
        }
        let mut headers = fs::read_dir(folder.join("lib"))?
            .flatten()
            .map(|lib| lib.path().join("site-packages/nvidia/cu13/include/nvml.h"));
        Ok(Python {
            header: headers.find(|path| path.exists()).context("nvml.h was not installed")?,
            ruff: folder.join("bin/ruff"),
            interpreter,
        })
    }

    /// Unpacks NVIDIA's user space, and returns the folder of the driver roots. Their tests make mounts.
    pub fn nvidia_drivers(&self) -> Result<PathBuf> {
        ensure!(cfg!(target_os = "linux") && rustix::process::geteuid().is_root(), "it needs root on Linux");
        self.system("setpriv", "util-linux")?;
        let folder = self.folder.join("nvidia");
        install_from_debian(Command::new("xtask/nvidia-drivers.sh").arg(&folder))?;
        Ok(folder)
    }

    /// Installs the default cluster, and makes sure that this machine can run a pod on it.
    pub fn cluster(&self) -> Result<()> {
        self.cluster_with(ClusterVersions::Default).map(drop)
    }

    /// Installs a cluster, makes sure that this machine can run a pod on it, and returns the folder of its programs.
    pub fn cluster_with(&self, versions: ClusterVersions) -> Result<PathBuf> {
        ensure!(cfg!(target_os = "linux") && rustix::process::geteuid().is_root(), "it needs root on Linux");
        let folder = self.install_cluster(versions)?;
        // The cgroups may be set up differently after a reboot, so the check holds for one boot.
        let marker = folder.join("has-run-a-pod");
        let boot_id = fs::read("/proc/sys/kernel/random/boot_id")?;
        if fs::read(&marker).ok().as_ref() != Some(&boot_id) {
            try_cluster(&folder)?;
            fs::write(marker, boot_id)?;
        }
        Ok(folder)
    }

    /// Returns the folder of the cluster's programs.
    pub fn install_cluster(&self, versions: ClusterVersions) -> Result<PathBuf> {
        require("micromamba")?;
        for (program, package) in
            [("ip", "iproute2"), ("openssl", "openssl"), ("pgrep", "procps"), ("nsenter", "util-linux")]
        {
            self.system(program, package)?;
        }
        let mut script = Command::new("xtask/cluster.sh");
        let folder = match versions {
            ClusterVersions::Default => {
                std::env::var_os("CLUSTER_TOOLS").map_or(self.folder.join("cluster"), PathBuf::from)
            }
            ClusterVersions::Containerd2 => {
                script.env("CONTAINERD_SUITE", "sid");
                self.folder.join("cluster-containerd-2")
            }
            ClusterVersions::Kubernetes130 => {
                script.env("KUBERNETES_VERSION", "1.30.3");
                self.folder.join("cluster-kubernetes-1.30")
            }
        };
        install_from_debian(
            script.arg("tools").arg(&folder).env("CLUSTER_TOOLS", &folder).stdout(Stdio::null()),
        )?;
        if let ClusterVersions::Containerd2 = versions {
            // Debian's unstable suite moves on, so the version is not ours to choose.
            let output = Command::new(folder.join("bin/containerd")).arg("--version").output()?;
            let version_text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            let version = version_text.split_whitespace().nth(2).unwrap_or_default().trim_start_matches('v');
            ensure!(
                version.starts_with("2."),
                "Debian sid's containerd does not run as version 2 here: {version_text}"
            );
        }
        Ok(folder)
    }

    /// Builds the previous release from this repository's history. Returns the root of its source.
    pub fn previous_release(&self) -> Result<PathBuf> {
        let (version, commit) = PREVIOUS_RELEASE;
        let folder = self.folder.join(format!("release-{version}"));
        let archive = require("git")?.args(["archive", commit]).stderr(Stdio::inherit()).output()?;
        ensure!(archive.status.success(), "this clone lacks commit {commit}; run \"git fetch --unshallow\"");
        tar::Archive::new(archive.stdout.as_slice()).unpack(&folder)?;
        let mut build = cargo("build --locked --package gpuwright --package gpuwright-sim-nvml");
        build.current_dir(&folder).env("CARGO_TARGET_DIR", folder.join("target"));
        run(build.env("CARGO_INCREMENTAL", "0").env("CARGO_PROFILE_DEV_DEBUG", "false"))?;
        Ok(folder)
    }

    /// Returns the folder with QEMU and the guest's kernel.
    pub fn guest(&self) -> Result<PathBuf> {
        let folder = self.folder.join("guest");
        install_from_debian(Command::new("xtask/guest.sh").arg("tools").arg(&folder).stdout(Stdio::null()))?;
        Ok(folder)
    }
}
