//! `gpuwright status`.

mod draw;
mod fleet;

use std::io::IsTerminal;
use std::time::Duration;

use anyhow::{Result, anyhow};
use gpuwright_status::{Trouble, WaitProgress, wait_progress};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

pub use self::draw::cluster as as_wide_text;
use crate::output::{self, Format};
use crate::remote::{ClusterSnapshot, NodeArgs, RemoteArgs, warn_of_unread};
use crate::values::duration;

const MIN_POLL_PAUSE: Duration = Duration::from_millis(250);
const PAUSE_AFTER_ERROR: Duration = Duration::from_secs(2);
/// How long a missing agent or a stopped operator has to last before it ends a wait.
const STUCK_TIMEOUT: Duration = Duration::from_secs(10);
/// With more nodes than this, the bars are drawn only on request.
const MAX_DRAWN_NODES: usize = 4;
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    nodes: NodeArgs,
    /// Draw it again whenever it changes
    #[arg(short, long)]
    watch: bool,
    /// End when every node is as declared, has its current agent and has no fault. Fail if that needs a person
    #[arg(long)]
    wait: bool,
    /// Let --wait succeed although a GPU has a fault
    #[arg(long)]
    ignore_faults: bool,
    /// How long to wait
    #[arg(long, value_name = "DURATION", default_value = "10m", value_parser = duration)]
    timeout: Duration,
    #[arg(short, long, value_enum, default_value = "text")]
    output: Format,
    #[command(flatten)]
    remote: RemoteArgs,
}

pub async fn run(args: &Args) -> Result<()> {
    let client = args.remote.connect().await?;
    let started = Instant::now();
    let is_timed_out = || args.wait && started.elapsed() >= args.timeout;
    let mut previous_text = None;
    let mut stuck_since = None;
    let shows_cause = !args.watch && std::io::stderr().is_terminal();
    let mut shown_cause = String::new();
    loop {
        let read_started = Instant::now();
        let cluster = match ClusterSnapshot::read(&client, args.nodes.scope()).await {
            Ok(cluster) => cluster,
            // After the first read, a short outage of the API server ends no watch and no wait.
            Err(error) if previous_text.is_some() && !is_timed_out() => {
                output::eprint_line(format_args!("warning: {error}"));
                sleep(PAUSE_AFTER_ERROR).await;
                continue;
            }
            Err(error) => return Err(error.into()),
        };
        if previous_text.is_none() {
            warn_of_unread_objects(&cluster);
        }

        let outcome = if args.wait {
            let progress = wait_progress(&cluster, args.ignore_faults);
            if shows_cause {
                show_new_cause(&progress, &mut shown_cause);
            }
            outcome_of_wait(progress, args.timeout, is_timed_out(), &mut stuck_since)
        } else if args.watch {
            None
        } else {
            Some(Ok(()))
        };
        let text = args.output.render(|| as_json(&cluster), || as_text(args, &cluster))?;
        if args.watch {
            redraw(&text, previous_text.as_deref(), args.output)?;
        } else if outcome.is_some() {
            output::print(&text)?;
        }
        if let Some(outcome) = outcome {
            return outcome;
        }
        previous_text = Some(text);
        // A large cluster is asked less often.
        sleep(MIN_POLL_PAUSE.max(read_started.elapsed() * 4)).await;
    }
}

fn as_text(args: &Args, cluster: &ClusterSnapshot) -> String {
    let scope = args.nodes.scope();
    if cluster.nodes.is_empty()
        && let Some(selector) = scope.selector
    {
        return format!("No GPU node matches the selector {selector}\n");
    }
    if args.output == Format::Wide || !scope.names.is_empty() || cluster.nodes.len() <= MAX_DRAWN_NODES {
        as_wide_text(cluster)
    } else {
        fleet::cluster(cluster)
    }
}

fn show_new_cause(progress: &WaitProgress, shown: &mut String) {
    if let WaitProgress::Waiting(cause) | WaitProgress::Stuck(cause) = progress
        && cause != shown
    {
        output::eprint_line(format_args!("waiting: {cause}"));
        shown.clone_from(cause);
    }
}

/// `None` while the wait is to go on.
fn outcome_of_wait(
    progress: WaitProgress,
    timeout: Duration,
    is_timed_out: bool,
    stuck_since: &mut Option<Instant>,
) -> Option<Result<()>> {
    *stuck_since =
        matches!(progress, WaitProgress::Stuck(_)).then(|| stuck_since.unwrap_or_else(Instant::now));
    let has_stayed_stuck = stuck_since.is_some_and(|since| since.elapsed() >= STUCK_TIMEOUT);
    match progress {
        WaitProgress::Done => Some(Ok(())),
        WaitProgress::Failed(cause) => Some(Err(anyhow!(cause))),
        WaitProgress::Stuck(cause) if has_stayed_stuck || is_timed_out => Some(Err(anyhow!(cause))),
        WaitProgress::Waiting(cause) if is_timed_out => Some(Err(anyhow!("after {timeout:?}, {cause}"))),
        WaitProgress::Stuck(_) | WaitProgress::Waiting(_) => None,
    }
}

fn warn_of_unread_objects(cluster: &ClusterSnapshot) {
    warn_of_unread(cluster.list_errors());
    for (name, error) in &cluster.unparsed_statuses {
        output::eprint_line(format_args!(
            "warning: GpuNode {name} cannot be read: {error}; run \"gpuwright doctor\""
        ));
    }
}

fn redraw(text: &str, previous: Option<&str>, format: Format) -> Result<()> {
    if previous == Some(text) {
        return Ok(());
    }
    if format.is_for_people() && std::io::stdout().is_terminal() {
        return output::print(format_args!("{CLEAR_SCREEN}{text}"));
    }
    let separator = if previous.is_some() { "\n" } else { "" };
    output::print(format_args!("{separator}{text}"))
}

fn as_json(cluster: &ClusterSnapshot) -> Value {
    let mut nodes = Vec::new();
    for (name, node) in &cluster.nodes {
        let summary = cluster.summary(name, node);
        let mut entry = json!(node.status.clone().unwrap_or_default());
        entry["name"] = json!(name);
        entry["state"] = json!(summary.state.as_str());
        entry["reason"] = json!(summary.reason);
        entry["message"] = json!(summary.message);
        nodes.push(entry);
    }
    let layouts: Vec<_> = cluster
        .layouts
        .iter()
        .map(|(name, layout)| json!({"name": name, "status": layout.data["status"]}))
        .collect();
    let troubles = cluster.installation.troubles();
    let problem = |trouble: &Trouble| json!({"state": trouble.state.as_str(), "message": trouble.cause});
    json!({"nodes": nodes, "layouts": layouts, "installation": troubles.iter().map(problem).collect::<Value>()})
}
