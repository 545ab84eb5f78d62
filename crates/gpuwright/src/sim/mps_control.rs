//! A stand-in for `nvidia-cuda-mps-control`: its command line, its socket and its daemon's loop. It shares nothing.

mod daemon;

use std::fs::{self, File};
use std::io::BufRead;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use gpuwright_sim::Simulator;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use self::daemon::Daemon;
use crate::output;

const SOCKET: &str = "control";
const DEADLINE: Duration = Duration::from_secs(10);

pub async fn run(arguments: &[String], simulator: Option<Simulator>) -> Result<()> {
    let folder = |name| std::env::var_os(name).map(PathBuf::from).with_context(|| format!("set {name}"));
    let pipe = folder("CUDA_MPS_PIPE_DIRECTORY")?;
    let log = std::path::absolute(folder("CUDA_MPS_LOG_DIRECTORY")?)?;
    // The daemon changes its working directory.
    let simulator = simulator
        .and_then(|simulator| Simulator::in_folder(&simulator.folder()?.canonicalize().ok()?, None).ok());
    let [flag] = arguments else { return converse(&pipe).await };
    match flag.as_str() {
        "-d" => start_in_background(simulator).await,
        "-f" => serve(&pipe, &log, simulator).await,
        _ => bail!("this nvidia-cuda-mps-control is simulated, and knows only -d and -f"),
    }
}

async fn start_in_background(simulator: Option<Simulator>) -> Result<()> {
    let mut command = tokio::process::Command::new("/proc/self/exe");
    command.arg0("gpuwright").args(["sim", "mps-control", "--", "-f"]);
    if let Some(folder) = simulator.as_ref().and_then(Simulator::folder) {
        command.env("GPUWRIGHT_SIM_DIR", folder);
    }
    let mut daemon =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0).spawn()?;
    let mut said = BufReader::new(daemon.stdout.take().context("no pipe")?).lines();
    let first_line = timeout(DEADLINE, said.next_line()).await??;
    first_line.map(drop).context("the daemon could not start, or an instance of it is already running")
}

/// Ends with success whatever the daemon makes of the commands, as NVIDIA's program does.
async fn converse(pipe: &Path) -> Result<()> {
    // The socket is named from within its folder, since a socket's path has at most 107 bytes.
    const NO_DAEMON: &str = "Cannot find MPS control daemon process";
    std::env::set_current_dir(pipe).context(NO_DAEMON)?;
    for line in std::io::stdin().lock().lines() {
        let mut stream = UnixStream::connect(SOCKET).await.context(NO_DAEMON)?;
        stream.write_all(format!("{}\n", line?).as_bytes()).await?;
        if let Some(answer) = timeout(DEADLINE, BufReader::new(stream).lines().next_line()).await?? {
            output::say(answer)?;
        }
    }
    Ok(())
}

async fn serve(pipe: &Path, log: &Path, simulator: Option<Simulator>) -> Result<()> {
    std::env::set_current_dir(pipe)?;
    let lock = File::create("control_lock")?;
    lock.try_lock().context("An instance of this daemon is already running")?;
    drop(fs::remove_file(SOCKET));
    let listener = UnixListener::bind(SOCKET)?;
    fs::write("nvidia-cuda-mps-control.pid", std::process::id().to_string())?;
    let mut daemon = Daemon::start(log, simulator)?;
    output::say("ready")?;
    // It ends with its folder, so that a test leaves nothing behind.
    while Path::new(SOCKET).exists() {
        let Ok(Ok((mut stream, _))) = timeout(Duration::from_secs(1), listener.accept()).await else {
            continue;
        };
        let Ok(Ok(Some(line))) = timeout(DEADLINE, BufReader::new(&mut stream).lines().next_line()).await
        else {
            continue;
        };
        if let Some(answer) = daemon.obey(&line)? {
            drop(stream.write_all(format!("{answer}\n").as_bytes()).await);
        }
        if line == "quit" {
            fs::remove_file(SOCKET)?;
            // The next daemon may start as soon as the connection has closed.
            lock.unlock()?;
            break;
        }
    }
    Ok(())
}
