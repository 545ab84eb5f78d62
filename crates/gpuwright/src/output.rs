//! Results go to standard output; logs and complaints to standard error.

use std::fmt::{self, Display};
use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::{Context, Result};
use gpuwright_formats::{Diagnostic, Invalid};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Ends the program with this status, when all has been said.
#[derive(Debug)]
pub struct Exit(pub u8);

impl Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "exit status {}", self.0)
    }
}

impl std::error::Error for Exit {}

pub fn fail_if(failed: bool) -> Result<()> {
    if failed { Err(Exit(1).into()) } else { Ok(()) }
}

/// A reader that has had enough, such as `head`, is no error.
pub fn print(text: impl Display) -> Result<()> {
    let mut stdout = anstream::stdout().lock();
    match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

pub fn say(line: impl Display) -> Result<()> {
    print(format_args!("{line}\n"))
}

pub fn json(value: &impl serde::Serialize) -> Result<()> {
    say(serde_json::to_string_pretty(value)?)
}

/// To standard error, about whose failure there is nobody left to tell.
pub fn remark(line: impl Display) {
    let _ = writeln!(anstream::stderr().lock(), "{line}");
}

pub fn show<'a>(diagnostics: impl IntoIterator<Item = &'a Diagnostic>) {
    diagnostics.into_iter().for_each(|diagnostic| remark(format_args!("{}\n", diagnostic.render())));
}

pub fn report(error: anyhow::Error) -> ExitCode {
    if let Some(Exit(status)) = error.downcast_ref() {
        return ExitCode::from(*status);
    }
    let invalid =
        error.downcast_ref::<Invalid>().filter(|invalid| invalid.0.iter().any(|one| one.location.is_some()));
    show(invalid.iter().flat_map(|invalid| &invalid.0));
    let text = format!("{error:#}");
    // Messages that start with a capital are those of NVIDIA's programs, which scripts look for.
    let is_verbatim = ["Error ", "Assertion ", "Missing "].iter().any(|opening| text.starts_with(opening));
    if is_verbatim {
        remark(text);
    } else if invalid.is_none() {
        remark(format_args!("error: {text}"));
    }
    ExitCode::FAILURE
}

/// A daemon's lines carry the time; a command's do not.
pub enum Logs {
    Daemon,
    Command,
    /// A daemon's, for one whose ordinary lines would be too many.
    Warnings,
}

pub fn start_logs(kind: Logs, debug: bool) {
    let level = if debug {
        Level::DEBUG
    } else if matches!(kind, Logs::Warnings) {
        Level::WARN
    } else {
        Level::INFO
    };
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_target(false)
        .log_internal_errors(false);
    let lines = match kind {
        Logs::Daemon | Logs::Warnings => lines.boxed(),
        Logs::Command => lines.without_time().boxed(),
    };
    tracing_subscriber::registry().with(lines).with(Targets::new().with_target("gpuwright", level)).init();
}
