//! Reads the command line as the Go programs that gpuwright stands in for do.

use std::ffi::OsString;
use std::path::Path;

use clap::{Arg, ArgAction, Command, Parser};

use crate::output::Exit;

/// The value name that makes an `Option<bool>` a switch, which may also be left unset.
pub const SWITCH: &str = "true|false";

pub fn parse<T: Parser>() -> Result<T, clap::Error> {
    let is_plugin =
        std::env::args_os().next().is_some_and(|name| Path::new(&name).ends_with("kubectl-gpuwright"));
    let command = lenient(if is_plugin { T::command().bin_name("kubectl gpuwright") } else { T::command() });
    let arguments: Vec<_> = std::env::args_os().map(|argument| with_two_dashes(&command, argument)).collect();
    T::from_arg_matches(&command.try_get_matches_from(arguments)?)
}

/// Prints help, the version, or a complaint. As with NVIDIA's programs, a complaint is exit 1.
pub fn usage(error: clap::Error) -> anyhow::Error {
    let _ = error.print();
    Exit(error.use_stderr().into()).into()
}

fn lenient(command: Command) -> Command {
    let adapt = |mut argument: Arg| {
        // Manifests often set a variable to "" to mean that it is not set.
        if argument.get_env().and_then(std::env::var_os).is_some_and(|value| value.is_empty()) {
            argument = argument.env(None);
        }
        if matches!(argument.get_action(), ArgAction::SetTrue) {
            let default = argument.get_default_values().first().cloned().unwrap_or("false".into());
            argument = argument
                .action(ArgAction::Set)
                .value_name(SWITCH)
                .hide_default_value(default == "false")
                .default_value(default);
        }
        if argument.get_value_names().is_some_and(|names| names == [SWITCH]) {
            argument = argument
                .num_args(0..=1)
                .require_equals(true)
                .value_parser(go_bool)
                .default_missing_value("true");
        }
        argument
    };
    command.args_override_self(true).mut_args(adapt).mut_subcommands(lenient)
}

fn go_bool(text: &str) -> Result<bool, &'static str> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Ok(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Ok(false),
        _ => Err("write true or false"),
    }
}

/// Go takes `-config-file` for `--config-file`.
fn with_two_dashes(command: &Command, argument: OsString) -> OsString {
    fn knows(command: &Command, name: &str) -> bool {
        command.get_arguments().any(|known| known.get_long() == Some(name))
            || command.get_subcommands().any(|inner| knows(inner, name))
    }
    match argument.to_str() {
        Some(text)
            if text
                .strip_prefix('-')
                .and_then(|rest| rest.split('=').next())
                .is_some_and(|name| knows(command, name)) =>
        {
            format!("-{text}").into()
        }
        _ => argument,
    }
}
