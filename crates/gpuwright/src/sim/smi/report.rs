//! What `nvidia-smi` prints. Pure, but for the clock.

use gpuwright_model::{ComputeInstance, GpuIndex, Instance, MigMode, join};
use gpuwright_sim::{Machine, SimGpu, Usage, unix_seconds};

type Gpus<'a> = [(GpuIndex, &'a SimGpu)];

const POWER_LIMIT: u32 = 400;
const UNKNOWN: &str = "[N/A]";

struct Subject<'a> {
    machine: &'a Machine,
    index: GpuIndex,
    gpu: &'a SimGpu,
    usage: Usage,
}

fn subjects<'a>(machine: &'a Machine, gpus: &'a Gpus) -> impl Iterator<Item = Subject<'a>> {
    gpus.iter().map(|&(index, gpu)| Subject {
        machine,
        index,
        gpu,
        usage: machine.usage(gpu, &gpu.uuid.device(), unix_seconds()),
    })
}

fn parts(gpu: &SimGpu) -> impl Iterator<Item = (usize, (&Instance, &ComputeInstance))> {
    gpu.instances.iter().flat_map(|gi| gi.compute.iter().map(move |ci| (gi, ci))).enumerate()
}

fn switch(on: bool) -> String {
    if on { "Enabled" } else { "Disabled" }.to_owned()
}

impl Subject<'_> {
    fn mig(&self, mode: MigMode) -> String {
        if self.gpu.model.mig_profiles.is_empty() { UNKNOWN.to_owned() } else { switch(mode == MigMode::On) }
    }

    fn get(&self, name: &str) -> String {
        field(name)
            .map_or(String::new(), |(_, unit, read)| with_unit(read(self), unit))
            .replace(UNKNOWN, "N/A")
    }
}

/// Each has its names, of which the first is shown, its unit, and its value.
type Field = (&'static [&'static str], &'static str, fn(&Subject) -> String);

const FIELDS: &[Field] = &[
    (&["index"], "", |it| it.index.to_string()),
    (&["count"], "", |it| it.machine.gpus.len().to_string()),
    (&["timestamp"], "", |_| {
        humantime::format_rfc3339_millis(std::time::SystemTime::now())
            .to_string()
            .replace('-', "/")
            .replace('T', " ")
            .replace('Z', "")
    }),
    (&["name", "gpu_name"], "", |it| it.gpu.model.product.clone()),
    (&["uuid", "gpu_uuid"], "", |it| it.gpu.uuid.to_string()),
    (&["serial", "gpu_serial"], "", |_| UNKNOWN.to_owned()),
    (&["pci.bus_id", "gpu_bus_id"], "", |it| format!("0000{}", it.gpu.pci_address.as_str().to_uppercase())),
    (&["pci.device_id"], "", |it| it.gpu.pci_id.to_string()),
    (&["driver_version"], "", |it| it.machine.driver_version.clone()),
    (&["vbios_version"], "", |it| it.gpu.model.vbios.clone().unwrap_or(UNKNOWN.to_owned())),
    (&["compute_cap"], "", |it| {
        format!("{}.{}", it.gpu.model.compute_capability.0, it.gpu.model.compute_capability.1)
    }),
    (&["compute_mode"], "", |it| if it.gpu.exclusive { "Exclusive_Process" } else { "Default" }.to_owned()),
    (&["persistence_mode"], "", |it| switch(it.gpu.persistent)),
    (&["pstate"], "", |_| "P0".to_owned()),
    (&["fan.speed"], "%", |_| UNKNOWN.to_owned()),
    (&["mig.mode.current"], "", |it| it.mig(it.gpu.mode)),
    (&["mig.mode.pending"], "", |it| it.mig(it.gpu.pending_mode)),
    (&["memory.total"], "MiB", |it| it.usage.total_mib.to_string()),
    (&["memory.reserved"], "MiB", |_| 0.to_string()),
    (&["memory.used"], "MiB", |it| it.usage.used_mib.to_string()),
    (&["memory.free"], "MiB", |it| it.usage.free_mib().to_string()),
    (&["utilization.gpu"], "%", |it| {
        if it.gpu.mode == MigMode::On { UNKNOWN.to_owned() } else { it.usage.percent.to_string() }
    }),
    (&["utilization.memory"], "%", |it| {
        if it.gpu.mode == MigMode::On { UNKNOWN.to_owned() } else { (it.usage.percent / 2).to_string() }
    }),
    (&["temperature.gpu"], "", |it| it.usage.celsius().to_string()),
    (&["power.draw"], "W", |it| format!("{}.00", it.usage.watts())),
    (&["power.limit", "enforced.power.limit"], "W", |_| format!("{POWER_LIMIT}.00")),
    (&["ecc.errors.uncorrected.volatile.total"], "", |it| it.gpu.ecc_errors.to_string()),
];

fn field(name: &str) -> Option<&'static Field> {
    FIELDS.iter().find(|(names, ..)| names.contains(&name))
}

fn with_unit(value: String, unit: &str) -> String {
    if unit.is_empty() || value == UNKNOWN { value } else { format!("{value} {unit}") }
}

pub fn query(machine: &Machine, gpus: &Gpus, names: &str, format: Option<&str>) -> Result<String, String> {
    let options: Vec<_> = format.unwrap_or_default().split(',').map(str::trim).collect();
    if !options.contains(&"csv")
        || options.iter().any(|option| !["csv", "noheader", "nounits"].contains(option))
    {
        return Err("--query-gpu needs --format=csv, to which noheader and nounits may be added.".to_owned());
    }
    let unknown = |name: &str| {
        format!(
            "Field \"{name}\" is not a valid field to query. The simulated ones are {}.",
            join(FIELDS.iter().map(|(names, ..)| names[0]))
        )
    };
    let fields: Vec<_> = names
        .split(',')
        .map(|name| field(name.trim()).ok_or_else(|| unknown(name)))
        .collect::<Result<_, _>>()?;
    let header = join(fields.iter().map(|(names, unit, _)| {
        if unit.is_empty() { names[0].to_owned() } else { format!("{} [{unit}]", names[0]) }
    }));
    let row = |it: Subject| {
        join(fields.iter().map(|(_, unit, read)| {
            with_unit(read(&it), if options.contains(&"nounits") { "" } else { unit })
        }))
    };
    Ok((!options.contains(&"noheader"))
        .then_some(header)
        .into_iter()
        .chain(subjects(machine, gpus).map(row))
        .map(|line| line + "\n")
        .collect())
}

pub fn list(gpus: &Gpus) -> String {
    let mut text = String::new();
    for (index, gpu) in gpus {
        text += &format!("GPU {index}: {} (UUID: {})\n", gpu.model.product, gpu.uuid);
        for (slot, (instance, part)) in parts(gpu) {
            text += &format!(
                "  MIG {:<11} Device {slot:>2}: (UUID: {})\n",
                instance.device(part).profile.to_string(),
                part.uuid
            );
        }
    }
    text
}

fn cuda(machine: &Machine) -> String {
    format!("{}.{}", machine.cuda_version().0, machine.cuda_version().1)
}

pub fn details(machine: &Machine, gpus: &Gpus) -> String {
    const LINES: [(usize, &str, &str); 27] = [
        (1, "Product Name", "name"),
        (1, "Persistence Mode", "persistence_mode"),
        (1, "MIG Mode", ""),
        (2, "Current", "mig.mode.current"),
        (2, "Pending", "mig.mode.pending"),
        (1, "Serial Number", "serial"),
        (1, "GPU UUID", "uuid"),
        (1, "VBIOS Version", "vbios_version"),
        (1, "PCI", ""),
        (2, "Device Id", "pci.device_id"),
        (2, "Bus Id", "pci.bus_id"),
        (1, "Fan Speed", "fan.speed"),
        (1, "Performance State", "pstate"),
        (1, "FB Memory Usage", ""),
        (2, "Total", "memory.total"),
        (2, "Reserved", "memory.reserved"),
        (2, "Used", "memory.used"),
        (2, "Free", "memory.free"),
        (1, "Compute Mode", "compute_mode"),
        (1, "Utilization", ""),
        (2, "GPU", "utilization.gpu"),
        (2, "Memory", "utilization.memory"),
        (1, "Temperature", ""),
        (2, "GPU Current Temp", "temperature.gpu"),
        (1, "GPU Power Readings", ""),
        (2, "Average Power Draw", "power.draw"),
        (2, "Current Power Limit", "power.limit"),
    ];
    let line = |depth: usize, title: &str, value: &str| match "    ".repeat(depth) + title {
        title if value.is_empty() => title + "\n",
        title => format!("{title:<42}: {value}\n"),
    };
    let mut text = "\n==============NVSMI LOG==============\n\n".to_owned();
    text += &[
        line(0, "Driver Version", &machine.driver_version),
        line(0, "CUDA Version", &cuda(machine)),
        "\n".to_owned(),
        line(0, "Attached GPUs", &machine.gpus.len().to_string()),
    ]
    .concat();
    for it in subjects(machine, gpus) {
        text +=
            &format!("GPU {}\n{}", it.get("pci.bus_id"), line(1, "Minor Number", &it.gpu.minor.to_string()));
        text.extend(LINES.map(|(depth, title, name)| {
            line(depth, title, &(it.get(name) + if name == "temperature.gpu" { " C" } else { "" }))
        }));
        for (slot, (instance, part)) in parts(it.gpu) {
            let usage = machine.usage(it.gpu, &part.uuid, unix_seconds());
            text += &line(1, "MIG Device", "");
            let facts = [
                ("Index", slot.to_string()),
                ("GPU Instance ID", instance.id.to_string()),
                ("Compute Instance ID", part.id.to_string()),
            ];
            text.extend(facts.map(|(title, value)| line(2, title, &value)));
            text += &line(2, "FB Memory Usage", "");
            text.extend(
                [("Total", usage.total_mib), ("Used", usage.used_mib), ("Free", usage.free_mib())]
                    .map(|(title, mib)| line(3, title, &format!("{mib} MiB"))),
            );
        }
        text += "\n";
    }
    text
}

pub fn table(machine: &Machine, gpus: &Gpus) -> String {
    let rule = |ends: char, fill: &str, joint: &str| {
        format!("{ends}{}{ends}\n", [41, 24, 22].map(|width| fill.repeat(width)).join(joint))
    };
    let wide = |text: &str| format!("| {text:<87.87} |\n");
    let row =
        |left: &str, middle: &str, right: &str| format!("| {left:<39.39} | {middle:>22} | {right:>20} |\n");
    let memory = |usage: Usage| format!("{}MiB / {:>6}MiB", usage.used_mib, usage.total_mib);
    let version = &machine.driver_version;

    let mut text = rule('+', "-", "-")
        + &wide(&format!(
            "NVIDIA-SMI {version:<22} Driver Version: {version:<14} CUDA Version: {}",
            cuda(machine)
        ))
        + &rule('+', "-", "+");
    text += &row("GPU  Name                 Persistence-M", "Bus-Id          Disp.A", "Volatile Uncorr. ECC");
    text += &row("Fan  Temp   Perf          Pwr:Usage/Cap", "Memory-Usage", "GPU-Util  Compute M.");
    text += &(row("", "", "MIG M.") + &rule('|', "=", "+"));
    for it in subjects(machine, gpus) {
        let Subject { index, gpu, usage, .. } = it;
        let persistence = if gpu.persistent { "On" } else { "Off" };
        text += &row(
            &format!("{:>3}  {:<30.30} {persistence:<3}", index.0, gpu.model.product),
            &format!("{} Off", it.get("pci.bus_id")),
            &gpu.ecc_errors.to_string(),
        );
        let load = format!(
            "{} {:>12}",
            it.get("utilization.gpu").replace(' ', ""),
            if gpu.exclusive { "E. Process" } else { "Default" }
        );
        text += &row(
            &format!("N/A  {:>3}C    P0 {:>14}W / {POWER_LIMIT:>4}W", usage.celsius(), usage.watts()),
            &memory(usage),
            &load,
        );
        text += &(row("", "", &it.get("mig.mode.current")) + &rule('+', "-", "+"));
    }
    if gpus.iter().any(|(_, gpu)| gpu.mode == MigMode::On) {
        text += &[
            "\n".to_owned(),
            rule('+', "-", "-"),
            wide("MIG devices:"),
            row("GPU  GI ID  CI ID  MIG Dev  Profile", "Memory-Usage", "SM"),
            rule('|', "=", "+"),
        ]
        .concat();
        for (index, gpu) in gpus {
            for (slot, (instance, part)) in parts(gpu) {
                let place = format!(
                    "{:>3} {:>6} {:>6} {slot:>8}  {}",
                    index.0,
                    instance.id.0,
                    part.id.0,
                    instance.device(part).profile
                );
                text += &row(
                    &place,
                    &memory(machine.usage(gpu, &part.uuid, unix_seconds())),
                    &part.multiprocessors.to_string(),
                );
            }
        }
        text += &rule('+', "-", "+");
    }
    let process = |gpu: &str, pid: &str, kind: &str, name: &str, memory: &str| {
        wide(&format!("{gpu:>4} {pid:>10} {kind:>6}   {name:<49.49} {memory:>12}"))
    };
    text += &[
        "\n".to_owned(),
        rule('+', "-", "-"),
        wide("Processes:"),
        process("GPU", "PID", "Type", "Process name", "GPU Memory"),
        rule('|', "=", "="),
    ]
    .concat();
    let mut rows = Vec::new();
    for (index, gpu) in gpus {
        let loads = machine.loads.iter().filter(|load| gpu.devices().contains(&load.device));
        rows.extend(loads.map(|load| {
            process(&index.to_string(), "1", "C", &load.pod, &format!("{}MiB", load.memory_mib))
        }));
        rows.extend(gpu.processes.iter().map(|it| {
            process(
                &index.to_string(),
                &it.pid.to_string(),
                "C",
                it.name.as_deref().unwrap_or_default(),
                "0MiB",
            )
        }));
    }
    text + &if rows.is_empty() { wide(" No running processes found") } else { rows.concat() }
        + &rule('+', "-", "-")
}
