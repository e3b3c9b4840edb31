//! Project automation: `cargo xtask <task>`.

mod demo;
mod ebpf;

use std::{os::unix::process::CommandExt, process::ExitCode};

use anyhow::Result;
use clap::Parser;
use xtask::{
    cmd::{Run, cargo},
    rig::Scratch,
    tools,
};

#[derive(Parser)]
#[command(bin_name = "cargo xtask", about = "Project automation for towline")]
enum Task {
    /// Show a pull that hangs, and the same pull with towline
    Demo,
    /// Run the unit tests and the kernel-level integration tests
    Test {
        /// Run only the tests whose names contain this
        filter: Option<String>,
    },
    /// Measure towline beside its peers
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(allow_hyphen_values = true, trailing_var_arg = true)]
        options: Vec<String>,
    },
    /// Rebuild the committed eBPF object
    Ebpf {
        /// Only fail if it is stale
        #[arg(long)]
        check: bool,
    },
}

fn main() -> ExitCode {
    let outcome = run(Task::parse());
    Scratch::finish();
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Demo => Scratch::finish_on_signal().and_then(|()| demo::run()),
        Task::Test { filter } => test(filter),
        Task::Bench { options } => Err(cargo("run --release --locked --package towline-bench --")
            .args(options)
            .exec()
            .into()),
        Task::Ebpf { check } => ebpf::run(check),
    }
}

fn test(filter: Option<String>) -> Result<()> {
    tools::require_root("test")?;
    tools::debian(tools::RIG)?;
    tools::debian(&[
        ("curl", "curl"),
        ("htpasswd", "apache2-utils"),
        ("nginx", "nginx-light"),
        ("tinyproxy", "tinyproxy-bin"),
        ("bpftool", "bpftool"),
        ("promtool", "prometheus"),
    ])?;
    // Most tests wait on other processes, so more threads than cores pay.
    cargo("test --locked --package towline --package xtask --package towline-bench")
        .args(filter)
        .words("-- --test-threads 4")
        .show()
}
