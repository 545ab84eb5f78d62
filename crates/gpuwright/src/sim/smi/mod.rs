//! `nvidia-smi` for a simulated machine: the uses that people and node components make of it.

mod report;

use anyhow::Result;
use gpuwright_machine::Code;
use gpuwright_model::GpuIndex;
use gpuwright_sim::{Effect, Machine, Operation, SimGpu, Simulator, visible_devices};

use crate::output::{self, Exit};

pub const LINK: &str = "nvidia-smi";
const USAGE: &str = "This nvidia-smi is simulated. It knows -L, -q, --query-gpu=FIELD,… --format=csv[,noheader][,nounits], -l SECONDS, -r, -c MODE and -pm 0|1, each with -i GPU,….";

#[derive(Default, PartialEq)]
enum Task<'a> {
    #[default]
    Table,
    List,
    Details,
    Query(&'a str),
    Reset,
    Exclusive(bool),
    Persistent(bool),
}

#[derive(Default)]
struct Request<'a> {
    task: Task<'a>,
    ids: Option<&'a str>,
    format: Option<&'a str>,
    repeat: Option<u16>,
}

fn parse(arguments: &[String]) -> Option<Request<'_>> {
    let (mut request, mut words) = (Request::default(), arguments.iter().map(String::as_str).peekable());
    while let Some(word) = words.next() {
        let (flag, attached) = word.split_once('=').map_or((word, None), |(flag, value)| (flag, Some(value)));
        let mut value = || attached.or_else(|| words.next_if(|next| !next.starts_with('-')));
        match flag {
            "-L" | "--list-gpus" => request.task = Task::List,
            "-q" | "--query" => request.task = Task::Details,
            "-d" | "--display" => drop(value()?),
            "--query-gpu" => request.task = Task::Query(value()?),
            "-r" | "--gpu-reset" => request.task = Task::Reset,
            "-c" | "--compute-mode" => {
                request.task = Task::Exclusive(
                    value().filter(|mode| ["EXCLUSIVE_PROCESS", "DEFAULT"].contains(mode))? != "DEFAULT",
                )
            }
            "-pm" | "--persistence-mode" => {
                request.task = Task::Persistent(value().filter(|mode| ["0", "1"].contains(mode))? == "1")
            }
            "-i" | "--id" => request.ids = Some(value()?),
            "--format" => request.format = Some(value()?),
            "-l" | "--loop" => request.repeat = Some(value().map_or(Ok(5), str::parse).ok()?),
            _ => return None,
        }
    }
    Some(request)
}

/// The exit codes are those of NVIDIA's program.
fn refuse<T>(status: u8, text: &str) -> Result<T> {
    output::say(text).and(Err(Exit(status).into()))
}

/// For when a container has this program as its `nvidia-smi`.
pub fn run_as_link(arguments: &[String]) -> Result<()> {
    let Some(folder) = std::env::var_os("GPUWRIGHT_SIM_DIR") else {
        return refuse(
            9,
            "NVIDIA-SMI has failed because GPUWRIGHT_SIM_DIR is not set; this container's GPUs are simulated.",
        );
    };
    run(arguments, &Simulator::in_folder(folder.as_ref(), None)?)
}

pub fn run(arguments: &[String], simulator: &Simulator) -> Result<()> {
    if matches!(arguments, [only] if only == "-h" || only == "--help") {
        return output::say(USAGE);
    }
    let Some(request) = parse(arguments) else { return refuse(2, USAGE) };
    loop {
        answer(&request, simulator)?;
        let Some(seconds) = request.repeat else { return Ok(()) };
        std::thread::sleep(std::time::Duration::from_secs(seconds.max(1).into()));
    }
}

fn answer(request: &Request, simulator: &Simulator) -> Result<()> {
    let (mut machine, visible) = (simulator.snapshot()?, visible_devices());
    visible.as_ref().inspect(|devices| machine.keep_only(devices));
    if !machine.driver_loaded {
        return refuse(9, "NVIDIA-SMI has failed because it couldn't communicate with the NVIDIA driver.");
    }
    let named = request.ids.map_or(Some(machine.indices().collect()), |names| {
        names.split(',').map(|name| find(&machine, name)).collect::<Option<Vec<_>>>()
    });
    let Some(targets) = named.filter(|targets| !targets.is_empty()) else {
        return refuse(6, "No devices were found");
    };
    let (lost, gpus): (Vec<_>, Vec<_>) = machine
        .indices()
        .zip(&machine.gpus)
        .filter(|(index, _)| targets.contains(index))
        .partition(|(_, gpu)| gpu.lost);
    let set = |change: &dyn Fn(&mut SimGpu)| {
        let changed = simulator
            .with(|machine| targets.iter().try_for_each(|index| machine.gpu_mut(*index).map(change)))?;
        changed.or_else(|code| refuse(255, &code.to_string()))
    };
    let text = match request.task {
        Task::Table => report::table(&machine, &gpus),
        Task::List => report::list(&gpus),
        Task::Details => report::details(&machine, &gpus),
        Task::Query(fields) => report::query(&machine, &gpus, fields, request.format)
            .or_else(|complaint| refuse(2, &complaint))?,
        _ if visible.is_some() => return refuse(4, "Insufficient Permissions"),
        Task::Reset => return targets.into_iter().try_for_each(|index| reset(simulator, index)),
        Task::Exclusive(on) => return set(&|gpu| gpu.exclusive = on),
        Task::Persistent(on) => return set(&|gpu| gpu.persistent = on),
    };
    output::print(text)?;
    lost.first().map_or(Ok(()), |(index, gpu)| {
        refuse(
            15,
            &format!(
                "Unable to determine the device handle for GPU{index}: {}: GPU is lost",
                gpu.pci_address
            ),
        )
    })
}

fn reset(simulator: &Simulator, index: GpuIndex) -> Result<()> {
    let suffered =
        simulator.with(|machine| machine.begin(Operation::Reset, index))?.map_or(Ok(()), Effect::suffer);
    match suffered.map_or_else(|code| Ok(Err(code)), |()| simulator.with(|machine| machine.reset(index)))? {
        Ok(()) => output::say(format_args!("GPU {index} was successfully reset.")),
        Err(Code::NOT_SUPPORTED) => refuse(3, &format!("Resetting GPU {index} is not supported.")),
        Err(Code::NO_PERMISSION) => refuse(4, "Insufficient Permissions"),
        Err(Code::IN_USE) => refuse(255, &format!("GPU {index} is currently in use by another process.")),
        Err(code) => refuse(255, &format!("GPU {index} could not be reset: {code}")),
    }
}

fn find(machine: &Machine, name: &str) -> Option<GpuIndex> {
    let mut gpus = machine.indices().zip(&machine.gpus);
    gpus.find(|(index, gpu)| index.to_string() == name || gpu.uuid.as_str() == name || gpu.is_at(name))
        .map(|(index, _)| index)
}
