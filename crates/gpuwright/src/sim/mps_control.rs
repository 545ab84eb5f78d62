//! A stand-in for `nvidia-cuda-mps-control`. It keeps its settings and a log, and shares nothing.

use std::fs;
use std::io::{BufRead, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use gpuwright_sim::Simulator;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::timeout;

use crate::output;

const SOCKET: &str = "control";
const SERVER: &str = "nvidia-cuda-mps-server";
const DEADLINE: Duration = Duration::from_secs(10);

pub async fn run(arguments: &[String], simulator: Option<Simulator>) -> Result<()> {
    let folder = |name| std::env::var_os(name).map(PathBuf::from).with_context(|| format!("set {name}"));
    let (pipe, log) =
        (folder("CUDA_MPS_PIPE_DIRECTORY")?, std::path::absolute(folder("CUDA_MPS_LOG_DIRECTORY")?)?);
    let simulator = simulator
        .and_then(|simulator| Simulator::in_folder(&simulator.folder()?.canonicalize().ok()?, None).ok());
    let [flag] = arguments else { return converse(&pipe).await };
    match flag.as_str() {
        "-d" => {
            let mut daemon = tokio::process::Command::new("/proc/self/exe");
            daemon
                .arg0("gpuwright")
                .args(["sim", "mps-control", "--", "-f"])
                .envs(simulator.iter().filter_map(|it| Some(("GPUWRIGHT_SIM_DIR", it.folder()?))));
            let mut daemon = daemon
                .stdin(Stdio::null())
                .stdout(Stdio::piped())
                .stderr(Stdio::null())
                .process_group(0)
                .spawn()?;
            let mut said = BufReader::new(daemon.stdout.take().context("no pipe")?).lines();
            timeout(DEADLINE, said.next_line()).await??.map(drop).context("the daemon could not start")
        }
        "-f" => serve(&pipe, &log, simulator).await,
        _ => bail!("this nvidia-cuda-mps-control is simulated, and knows only -d and -f"),
    }
}

/// Sockets are named from within their folder, since a socket's path has at most 107 bytes.
async fn converse(pipe: &Path) -> Result<()> {
    for line in std::io::stdin().lock().lines() {
        let connect = async { std::env::set_current_dir(pipe).and(UnixStream::connect(SOCKET).await) };
        let mut stream = connect.await.context("Cannot find MPS control daemon process")?;
        stream.write_all(format!("{}\n", line?).as_bytes()).await?;
        timeout(DEADLINE, BufReader::new(stream).lines().next_line()).await??.map(output::say).transpose()?;
    }
    Ok(())
}

async fn serve(pipe: &Path, log: &Path, simulator: Option<Simulator>) -> Result<()> {
    std::env::set_current_dir(pipe)?;
    drop(fs::remove_file(SOCKET));
    let (listener, mut log) = (
        UnixListener::bind(SOCKET)?,
        fs::File::options().create(true).append(true).open(log.join("control.log"))?,
    );
    fs::write("nvidia-cuda-mps-control.pid", std::process::id().to_string())?;
    let visible = std::env::var("CUDA_VISIBLE_DEVICES").ok();
    let sees =
        |gpu: &gpuwright_sim::SimGpu| visible.as_ref().is_none_or(|list| list.contains(gpu.uuid.as_str()));
    let set_server = |is_running: bool| {
        let change = |machine: &mut gpuwright_sim::Machine| {
            machine
                .gpus
                .iter_mut()
                .filter(|gpu| sees(gpu))
                .for_each(|gpu| gpu.processes.retain(|process| process.name.as_deref() != Some(SERVER)));
            let served: Vec<_> = machine
                .gpus
                .iter()
                .filter(|gpu| sees(gpu) && gpu.exclusive && is_running)
                .map(|gpu| gpu.uuid.device())
                .collect();
            served.iter().for_each(|gpu| drop(machine.hold(gpu, SERVER)));
        };
        simulator.iter().try_for_each(|simulator| simulator.with(change))
    };
    set_server(true)?;
    output::say("ready")?;
    let mut percentage = "100".to_owned();
    // It ends with its folder, so that a test leaves nothing behind.
    while Path::new(SOCKET).exists() {
        let Ok(Ok((mut stream, _))) = timeout(Duration::from_secs(1), listener.accept()).await else {
            continue;
        };
        let Ok(Ok(Some(line))) = timeout(DEADLINE, BufReader::new(&mut stream).lines().next_line()).await
        else {
            continue;
        };
        if line == "get_default_active_thread_percentage" {
            drop(stream.write_all(format!("{percentage}.0\n").as_bytes()).await);
            continue;
        }
        writeln!(log, "{line}")?;
        percentage =
            line.strip_prefix("set_default_active_thread_percentage ").map_or(percentage, str::to_owned);
        if line == "quit" {
            set_server(false)?;
            fs::remove_file(SOCKET)?;
        }
    }
    Ok(())
}
