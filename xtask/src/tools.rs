//! Installs what the tests need into `target/tools`.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Context, Result, ensure};

use crate::run;

pub struct Tools {
    folder: PathBuf,
    is_ci: bool,
}

pub struct Python {
    pub interpreter: PathBuf,
    pub ruff: PathBuf,
    pub header: PathBuf,
}

fn find(program: &str) -> Option<PathBuf> {
    let folders =
        std::env::split_paths(&std::env::var_os("PATH")?).chain(["/usr/sbin".into()]).collect::<Vec<_>>();
    folders.into_iter().map(|folder| folder.join(program)).find(|path| path.is_file())
}

fn need(program: &str) -> Result<Command> {
    find(program).map(Command::new).with_context(|| format!("{program} is not installed"))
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
            run(need("apt-get")?.args(["update", "-qq"]))?;
            run(need("apt-get")?.args(["install", "-qq", "--no-install-recommends", package]))?;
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
        run(need("micromamba")?
            .args(["create", "-qy", "-c", "conda-forge", "--override-channels", package, "-p"])
            .arg(prefix))?;
        Ok(own)
    }

    pub fn python(&self) -> Result<Python> {
        const REQUIREMENTS: &str = "xtask/requirements.txt";
        let folder = self.folder.join("python");
        let (interpreter, stamp, wanted) =
            (folder.join("bin/python"), folder.join("installed.txt"), fs::read(REQUIREMENTS)?);
        if fs::read(&stamp).ok().as_ref() != Some(&wanted) {
            run(need("python3")?.args(["-m", "venv", "--clear"]).arg(&folder))?;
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

    /// Starts a cluster once, to know that this machine can.
    pub fn cluster(&self) -> Result<()> {
        ensure!(cfg!(target_os = "linux") && rustix::process::geteuid().is_root(), "it needs root on Linux");
        ["apt-get", "micromamba"].into_iter().try_for_each(|program| need(program).map(drop))?;
        for (program, package) in
            [("ip", "iproute2"), ("openssl", "openssl"), ("pgrep", "procps"), ("nsenter", "util-linux")]
        {
            self.system(program, package)?;
        }
        let trial = format!("/tmp/gpuwright-trial-{}", std::process::id());
        let tools = std::env::var_os("CLUSTER_TOOLS").map_or(self.folder.join("cluster"), PathBuf::from);
        let script = |verb: &str| {
            run(Command::new("xtask/cluster.sh")
                .args([verb, &trial])
                .env("CLUSTER_TOOLS", &tools)
                .stdout(std::process::Stdio::null()))
        };
        // The script takes its mirror from apt's lists, which a fresh machine does not have.
        script("tools")
            .or_else(|_| run(need("apt-get")?.args(["update", "-qq"])).and_then(|()| script("tools")))?;
        let proof = tools.join("has-run");
        if !proof.exists() {
            script("up").and_then(|()| script("down"))?;
            fs::remove_dir_all(&trial)?;
            fs::write(proof, "")?;
        }
        Ok(())
    }
}
