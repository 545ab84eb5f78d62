//! `gpuwright doctor`. From outside it goes by what the agents say, and on a node it looks for itself.

mod cluster;
mod machine;
mod node;

use anstyle::AnsiColor;
use anyhow::Result;
use gpuwright_model::join;
use serde::Serialize;
use serde_json::json;

use crate::bars::BOLD;
use crate::hardware::HardwareArgs;
use crate::node::object_name;
use crate::output::{self, Format};
use crate::remote::RemoteArgs;

#[derive(clap::Args)]
pub struct Args {
    /// [default: every GPU node]
    #[arg(value_parser = object_name)]
    node: Option<String>,
    /// Look at this machine, and ask no cluster. This is the default with --sim, or where there is no kubeconfig
    #[arg(long, conflicts_with = "node")]
    local: bool,
    /// Fail on warnings too
    #[arg(long)]
    strict: bool,
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
    #[command(flatten)]
    remote: RemoteArgs,
    #[command(flatten)]
    machine: machine::Args,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
enum Topic {
    Agent,
    Driver,
    Gpu,
    Runtime,
    Kubelet,
    Rbac,
    Labels,
    Config,
    Rivals,
    Isolation,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
struct Finding {
    /// A warning otherwise.
    is_problem: bool,
    topic: Topic,
    cause: String,
    fix: String,
}

impl Topic {
    fn problem(self, cause: impl ToString, fix: impl ToString) -> Finding {
        Finding { is_problem: true, topic: self, cause: cause.to_string(), fix: fix.to_string() }
    }

    fn warning(self, cause: impl ToString, fix: impl ToString) -> Finding {
        Finding { is_problem: false, ..self.problem(cause, fix) }
    }
}

/// What was looked at, and each finding with the nodes that have it.
struct Examination {
    subject: String,
    findings: std::collections::BTreeMap<Finding, Vec<String>>,
}

pub async fn run(args: &Args, hardware: &HardwareArgs) -> Result<()> {
    let needs_cluster = args.node.is_some() || args.remote.is_given();
    let Examination { subject, findings } = match args.remote.connect().await {
        client if needs_cluster => cluster::examine(&client?, args.node.as_deref()).await?,
        Ok(client) if !args.local && !hardware.backend.is_simulated() => {
            cluster::examine(&client, None).await?
        }
        _ => machine::examine(&args.machine, hardware).await,
    };
    let (problems, warnings): (Vec<_>, Vec<_>) = findings.iter().partition(|(finding, _)| finding.is_problem);
    let severity = |finding: &Finding| if finding.is_problem { "problem" } else { "warning" };
    if args.output == Format::Json {
        let all = problems.iter().chain(&warnings).map(|(it, nodes)| {
            json!({"severity": severity(it), "topic": it.topic, "nodes": nodes, "cause": it.cause, "fix": it.fix})
        });
        output::json(&json!({"subject": subject, "findings": all.collect::<Vec<_>>()}))?;
    } else {
        for (finding, nodes) in problems.iter().chain(&warnings) {
            let color =
                if finding.is_problem { AnsiColor::Red } else { AnsiColor::Yellow }.on_default().bold();
            let place = match nodes.len() {
                0 => String::new(),
                1..=3 => format!(" on {}", join(*nodes)),
                count => format!(" on {} and {} more", nodes[0], count - 1),
            };
            let (topic, Finding { cause, fix, .. }) =
                (format!("{:?}", finding.topic).to_lowercase(), finding);
            output::say(format_args!(
                "{color}{}{color:#}{place} ({topic}): {cause}\n  {BOLD}fix{BOLD:#}: {fix}\n",
                severity(finding)
            ))?;
        }
        let count = |count: usize, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        output::say(format_args!(
            "Looked at {subject}: {}, {}",
            count(problems.len(), "problem"),
            count(warnings.len(), "warning")
        ))?;
    }
    output::fail_if(!problems.is_empty() || (args.strict && !warnings.is_empty()))
}
