//! The command line.

mod logging;
mod paint;
mod run;
mod status;

use std::{io::Write, process::ExitCode};

use clap::{CommandFactory, Parser, Subcommand, ValueEnum};
use run::{AdminArgs, RunArgs};

use crate::{config::ConfigError, daemon, text, trust};

/// Makes 127.0.0.1:<nodePort> reach an in-cluster registry, on every Kubernetes node
#[derive(Parser)]
#[command(name = "towline", version, propagate_version = true, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EXAMPLES: &str = "\
Examples:
  towline run --route 31999=https://registry.example.com:5000 --ca-file ca.crt
  towline status

Every flag also has a TOWLINE_* variable. Exit codes: 0 fine, 1 failed, 2 bad usage or config.";

const RUN_EXAMPLES: &str = "\
Examples:
  towline run --route 31999=https://registry.example.com:5000 --ca-file ca.crt
  towline run --discover zarf --redirect bind
  towline run --config /etc/towline/config.yaml --log-format json";

#[derive(Subcommand)]
enum Command {
    /// Serve routes on this node
    #[command(after_help = RUN_EXAMPLES)]
    Run(RunArgs),
    /// Show what a running towline is doing
    Status {
        #[command(flatten)]
        admin: AdminArgs,
        #[command(flatten)]
        output: OutputArgs,
    },
    /// Print a completion script for a shell
    #[command(after_help = "Example:\n  towline completions bash > /etc/bash_completion.d/towline")]
    Completions { shell: clap_complete::Shell },
    /// Exit 0 if the daemon is alive or ready; for Kubernetes's exec probes
    Probe {
        check: Probe,
        #[command(flatten)]
        admin: AdminArgs,
    },
}

#[derive(clap::Args)]
struct OutputArgs {
    /// The format of the result
    #[arg(long, short, env = "TOWLINE_OUTPUT", value_enum, default_value = "text")]
    output: Output,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Output {
    Text,
    Json,
}

#[derive(Clone, Copy, ValueEnum)]
enum Probe {
    Live,
    Ready,
}

pub fn main() -> ExitCode {
    let _ = trust::provider().as_ref().clone().install_default();
    match execute(Cli::parse().command) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            let _ = writeln!(std::io::stderr(), "error: {}", text::explain(error.as_ref()));
            ExitCode::from(if error.is::<ConfigError>() { 2 } else { 1 })
        }
    }
}

/// Returns whether all is well.
fn execute(command: Command) -> anyhow::Result<bool> {
    match command {
        Command::Run(args) if args.routes.is_empty() => {
            Err(ConfigError::new("no routes", "give --route, --discover or --config").into())
        }
        Command::Run(args) => {
            args.log.start();
            daemon::run(args.settings()?).map(|()| true)
        }
        Command::Status { admin, output } => status::show(&admin.address(), output.output),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "towline", &mut script);
            paint::print(String::from_utf8_lossy(&script).trim_end());
            Ok(true)
        }
        Command::Probe { check, admin } => {
            let (passed, body) = admin.address().get(match check {
                Probe::Live => "/healthz",
                Probe::Ready => "/readyz",
            })?;
            paint::print(body.trim_end());
            Ok(passed)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_flag_has_its_variable() {
        let mut cli = Cli::command();
        cli.build();
        for flag in cli.get_subcommands().flat_map(clap::Command::get_arguments) {
            if let Some(long) = flag.get_long().filter(|long| !["help", "version"].contains(long)) {
                let expected = format!("TOWLINE_{}", long.to_uppercase().replace('-', "_"));
                assert_eq!(flag.get_env(), Some(expected.as_ref()));
            }
        }
    }
}
