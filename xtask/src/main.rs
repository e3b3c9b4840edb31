//! Project automation: `cargo xtask <task>`.

mod demo;
mod dist;
mod e2e;
mod ebpf;
mod manifests;
mod sbom;
mod zarf;

use std::{os::unix::process::CommandExt, path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::Parser;
use xtask::{
    cmd::{Run, cargo},
    rig::{Scratch, proxies},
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
        /// A folder with the containerd and ctr to test with [default: Debian's]
        #[arg(long, value_name = "DIR")]
        runtime: Option<PathBuf>,
    },
    /// Prove it on real Kubernetes
    E2e(e2e::Options),
    /// Build the static binary, its image, a Zarf component, an SBOM and checksums into target/dist
    Dist {
        /// Build for this target too, such as aarch64-unknown-linux-gnu
        #[arg(long)]
        target: Vec<String>,
    },
    /// Render deploy/manifests from the chart
    Manifests {
        /// Only fail if they are stale
        #[arg(long)]
        check: bool,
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
    Scratch::conclude(run(Task::parse()))
}

fn run(task: Task) -> Result<()> {
    match task {
        Task::Demo => Scratch::finish_on_signal().and_then(|()| demo::run()),
        Task::Test { filter, runtime } => test(filter, runtime),
        Task::Bench { options } => Err(cargo(
            "run --profile measure --locked --package towline-bench --",
        )
        .args(options)
        .exec()
        .into()),
        Task::E2e(options) => Scratch::finish_on_signal().and_then(|()| e2e::run(&options)),
        Task::Dist { target } => dist::build(&target).map(drop),
        Task::Manifests { check } => manifests::run(check),
        Task::Ebpf { check } => ebpf::run(check),
    }
}

fn test(filter: Option<String>, runtime: Option<PathBuf>) -> Result<()> {
    tools::require_root("test")?;
    tools::debian(tools::RIG)?;
    tools::debian(proxies::NEEDS)?;
    tools::debian(&[
        ("curl", "curl"),
        ("script", "bsdutils"),
        ("htpasswd", "apache2-utils"),
        ("nginx", "nginx-light"),
        ("bpftool", "bpftool"),
        ("promtool", "prometheus"),
    ])?;
    tools::current_skopeo()?;
    let mut search_path: Vec<_> =
        std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
    if let Some(folder) = runtime {
        let has_both = folder.join("containerd").is_file() && folder.join("ctr").is_file();
        anyhow::ensure!(
            has_both,
            "--runtime: {} lacks containerd or ctr",
            folder.display()
        );
        search_path.insert(0, folder.canonicalize()?);
    }
    // Most tests wait on other processes, so more threads than cores pay.
    cargo("test --locked --package towline --package xtask --package towline-bench --package towline-launcher")
        .env("PATH", std::env::join_paths(search_path)?)
        .args(filter)
        .words("-- --test-threads 4")
        .show()
}
