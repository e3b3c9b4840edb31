//! `cargo xtask e2e`: towline on real Kubernetes.

mod airgap;
mod chart;
mod dataplanes;
mod diagnose;
mod discovery;
mod images;
mod install;
mod node_trust;
mod objects;
mod upgrade;
mod world;
mod zarf;

use std::time::Instant;

use anyhow::{Context, Result};
use clap::ValueEnum;
use images::Images;
use xtask::{cluster::Kernel, tools};

#[derive(clap::Args)]
pub struct Options {
    /// The scenarios to run [default: all]
    scenario: Vec<Scenario>,
    /// The kernels for `ipvs` [default: all]
    #[arg(long, value_delimiter = ',')]
    kernel: Vec<Kernel>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Scenario {
    /// Services, RBAC, outages and rotation, against the API server alone
    Discovery,
    /// The chart's values, and what blocks an install, against the API server alone
    Install,
    /// kube-proxy's iptables mode, where towline must do no harm
    Iptables,
    /// kube-proxy's nftables mode, with eBPF and with bind
    Nftables,
    /// An imitation of OpenShift's network
    Ovn,
    /// Real IPVS, in QEMU
    Ipvs,
    /// Rolling upgrades and an API server outage, under continuous pulls
    Upgrade,
    /// `doctor` and `status --cluster`
    Diagnose,
    /// TLS toward skopeo and podman
    NodeTrust,
    /// A replay of `zarf init` after an air-gapped install, on IPVS in QEMU and on the imitation
    Zarf,
    /// Reboot, garbage collection, a joining node and damage, after an air-gapped install, in QEMU
    AirgapLifecycle,
}

pub fn run(options: &Options) -> Result<()> {
    tools::require_root("e2e")?;
    tools::debian(tools::RIG)?;
    tools::debian(&[("htpasswd", "apache2-utils")])?;
    let images = Images::build(crate::dist::build()?)?;
    let kernels = if options.kernel.is_empty() {
        Kernel::value_variants()
    } else {
        &options.kernel
    };
    for scenario in if options.scenario.is_empty() {
        Scenario::value_variants()
    } else {
        &options.scenario
    } {
        let (start, name) = (
            Instant::now(),
            scenario.to_possible_value().context("no name")?,
        );
        println!("== {}", name.get_name());
        let outcome = match scenario {
            Scenario::Discovery => discovery::run(&images),
            Scenario::Install => install::run(&images),
            Scenario::Iptables => dataplanes::iptables(&images),
            Scenario::Nftables => dataplanes::nftables(&images),
            Scenario::Ovn => dataplanes::ovn(&images),
            Scenario::Ipvs => kernels
                .iter()
                .try_for_each(|&kernel| dataplanes::ipvs(&images, kernel)),
            Scenario::Upgrade => upgrade::run(&images),
            Scenario::Diagnose => diagnose::run(&images),
            Scenario::NodeTrust => node_trust::run(&images),
            Scenario::Zarf => zarf::run(&images),
            Scenario::AirgapLifecycle => airgap::run(&images),
        };
        outcome.with_context(|| format!("the scenario {} failed", name.get_name()))?;
        println!(
            "== {} passed in {} s",
            name.get_name(),
            start.elapsed().as_secs()
        );
    }
    Ok(())
}

/// Reports what has just been shown.
fn shown(what: impl std::fmt::Display) {
    println!("   ok: {what}");
}
