//! towline beside its peers: `cargo xtask bench`. `docs/performance.md` explains the method.

#![expect(
    clippy::cast_precision_loss,
    reason = "counts of bytes stay far below 2^52"
)]

mod chart;
mod client;
mod contender;
mod floor;
mod footprint;
mod latency;
mod origin;
mod pulls;
mod report;
mod streams;

use std::{path::PathBuf, process::ExitCode};

use anyhow::Result;
use clap::{Parser, ValueEnum};
use report::Report;
use xtask::{
    rig::{FAR_NAMES, Pair, Rig, Scratch, Towline},
    tools,
};

/// Measures towline beside its peers
#[derive(Parser)]
#[command(bin_name = "cargo xtask bench")]
struct Options {
    /// Fewer and shorter rounds, in under two minutes
    #[arg(long)]
    quick: bool,
    /// Run only these parts
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// Where the JSON, the table and the chart go [default: target/bench]
    #[arg(long, value_name = "DIR")]
    out: Option<PathBuf>,
    /// The towline to measure [default: a release build]
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    #[command(flatten)]
    own: pulls::Own,
    /// Be the floor: listen here, and trust this CA
    #[arg(long, hide = true, num_args = 2)]
    floor: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    Streams,
    Latency,
    Connect,
    Memory,
    Scale,
    Pulls,
    Parallel,
}

/// What all parts share.
pub struct Bench {
    pub rig: Rig,
    pub ca: Pair,
    pub server: Pair,
    pub binary: PathBuf,
    pub quick: bool,
}

impl Bench {
    /// The first value in a quick run, and otherwise the second.
    pub fn pick<T>(&self, quick: T, full: T) -> T {
        if self.quick { quick } else { full }
    }
}

fn main() -> ExitCode {
    Scratch::conclude(run(Options::parse()))
}

fn run(options: Options) -> Result<()> {
    if let [listen, ca] = &options.floor[..] {
        return floor::serve(listen, ca.as_ref());
    }
    tools::require_root("bench")?;
    tools::debian(tools::RIG)?;
    tools::debian(&[
        ("nginx", "nginx-light"),
        ("haproxy", "haproxy"),
        ("socat", "socat"),
    ])?;
    let binary = options.binary.map_or_else(Towline::build, Ok)?;
    Scratch::finish_on_signal()?;

    let mut report = Report::new(options.quick)?;
    if options.own.is_given() {
        pulls::own(&options.own, &binary, &mut report)?;
    } else {
        let ca = Pair::authority("Bench CA")?;
        let bench = Bench {
            rig: Rig::new()?,
            server: ca.issue(FAR_NAMES)?,
            ca,
            binary,
            quick: options.quick,
        };
        origin::start(&bench)?;
        for part in Part::value_variants()
            .iter()
            .filter(|part| options.only.is_empty() || options.only.contains(part))
        {
            let measure = match part {
                Part::Streams => streams::measure,
                Part::Latency => latency::manifests,
                Part::Connect => latency::unrelated_connect,
                Part::Memory => footprint::memory,
                Part::Scale => footprint::scale,
                Part::Pulls => pulls::images,
                Part::Parallel => pulls::parallel,
            };
            // A thread of its own, so that the part may pin itself to a core.
            bench.rig.node.run(|| measure(&bench, &mut report))?;
        }
    }
    report.write(
        &options
            .out
            .unwrap_or_else(|| xtask::target_dir().join("bench")),
    )
}
