//! `cargo xtask e2e`: towline on real Kubernetes.

mod admission;
mod airgap;
mod always_pull;
mod api_proxies;
mod arm64;
mod bench_and_bundle;
mod cache_setups;
mod capture;
mod chart;
mod components;
mod dataplanes;
mod diagnose;
mod discovery;
mod faults;
mod fips;
mod first_build;
mod getting_started;
mod handover;
mod hardened;
mod images;
mod install;
mod large;
mod manual;
mod many_pods;
mod memory;
mod node_trust;
mod objects;
mod output;
mod proxy_mode;
mod pull_secrets;
mod real_zarf;
mod registry_loss;
mod release_files;
mod releases;
mod replacement;
mod sandbox_upgrade;
mod selinux;
mod stage;
mod stuck_pods;
mod systemd;
mod upgrade;
mod world;
mod zarf;
mod zarf_proxy;
mod zarf_proxy_replay;

use std::{path::PathBuf, time::Instant};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use images::Images;
use releases::Release;
use xtask::{
    cluster::{Kernel, Runtime, SecurityModule},
    rig::scratch,
    static_build::{Profile, Variant},
    tools,
};

use crate::dist::{Dist, binary};

#[derive(clap::Args)]
pub struct Options {
    /// The scenarios to run [default: all]
    scenario: Vec<Scenario>,
    /// Only print the scenarios' names
    #[arg(long)]
    list: bool,
    /// Test the binary that is released, which takes minutes to link [default: a build without LTO]
    #[arg(long)]
    release: bool,
    /// The releases for `release-upgrade` [default: all]
    #[arg(long, value_delimiter = ',')]
    from: Vec<Release>,
    /// The kernels for `ipvs` [default: all]
    #[arg(long, value_delimiter = ',')]
    kernel: Vec<Kernel>,
    /// The seeds of the sequences for `install-faults`
    #[arg(long, value_delimiter = ',', default_value = "1,2")]
    seed: Vec<u64>,
    /// A folder with the binaries of containerd 2 or of CRI-O, for `node-trust`, `stuck-pods` and the scenarios that take --zarf
    #[arg(long, value_name = "DIR")]
    runtime: Option<PathBuf>,
    /// A folder with `zarf` and its init package, with which `zarf`, `zarf-proxy`, `registry-loss` and `sandbox-upgrade` are no replays
    #[arg(long, value_name = "DIR")]
    zarf: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Scenario {
    /// The manual's commands and examples, as far as they need no cluster
    Manual,
    /// A first install without Zarf, with a newcomer's slips
    GettingStarted,
    /// Services, RBAC, outages and rotation, against the API server alone
    Discovery,
    /// The chart's values, platforms, and what blocks an install, against the API server alone
    Install,
    /// Seeded sequences of wrong flags, killed installs, crashing pods and new nodes
    InstallFaults,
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
    /// `bench --cluster` and `doctor --cluster --bundle`, with a login and with planted credentials
    BenchAndBundle,
    /// `doctor --pod`, `images`, and what `status --cluster` says of pods; pull secrets, against the kubelet
    StuckPods,
    /// TLS toward skopeo and podman
    NodeTrust,
    /// A replay of `zarf init` after an air-gapped install, on IPVS in QEMU and on the imitation
    Zarf,
    /// A replay of Zarf's proxy mode: its certificates, its ports, a capture between the nodes, and the components
    ZarfProxy,
    /// Imitations of the admission policies that follow Zarf, and the move to kube-system
    Admission,
    /// Nodes that boot systemd, with the DaemonSet and with the shipped unit, in QEMU
    Systemd,
    /// Reboot, garbage collection, a joining node and damage, after an air-gapped install, in QEMU
    AirgapLifecycle,
    /// A self-hosted registry is drained, and every node is replaced
    NodeReplacement,
    /// The cache: the registry and two of five nodes are lost, and a self-hosted registry restarts under `AlwaysPullImages`
    RegistryLoss,
    /// The cache: under Zarf's proxy mode, every node is replaced by one with a new pause image
    SandboxUpgrade,
    /// The cache through Helm, with the operator's own Secret, and in bind mode
    CacheSetups,
    /// The `AlwaysPullImages` admission plugin
    AlwaysPull,
    /// seccomp that denies `bpf()`, a noexec folder, and an awkward image to borrow
    Hardened,
    /// An air-gapped install with node trust and the cache under enforcing SELinux, in QEMU
    Selinux,
    /// The same under AppArmor
    Apparmor,
    /// An air-gapped install with the chart's features, and the move from it to Helm
    Handover,
    /// Upgrades in place from the earlier releases, which are built for this
    ReleaseUpgrade,
    /// Install, `status` and `doctor` on 500 bare nodes
    LargeCluster,
    /// The memory of the cluster commands, with 50,000 pods
    ManyPods,
    /// A thousand stalled streams under the chart's memory limit, in QEMU
    Memory,
    /// The arm64 build under qemu-user, and a cluster of both architectures
    Arm64,
    /// An air-gapped install of the FIPS build, on a kernel in FIPS mode in QEMU
    Fips,
    /// The README's build as a user without root, in a fresh clone, and an install with it through kubectl
    FirstBuild,
    /// What `dist` writes: its chart on a cluster, what Syft sees, and a second build from another folder
    ReleaseFiles,
}

const WITH_ANY_RUNTIME: [Scenario; 6] = [
    Scenario::Zarf,
    Scenario::ZarfProxy,
    Scenario::NodeTrust,
    Scenario::StuckPods,
    Scenario::RegistryLoss,
    Scenario::SandboxUpgrade,
];

/// The `chosen` values of an option, or all if none was.
fn all_or<T: ValueEnum>(chosen: &[T]) -> &[T] {
    if chosen.is_empty() {
        T::value_variants()
    } else {
        chosen
    }
}

pub fn run(options: &Options) -> Result<()> {
    if options.list {
        let names = Scenario::value_variants()
            .iter()
            .filter_map(Scenario::to_possible_value);
        names.for_each(|name| println!("{}", name.get_name()));
        return Ok(());
    }
    tools::require_root("e2e")?;
    tools::debian(tools::RIG)?;
    tools::debian(&[("htpasswd", "apache2-utils")])?;
    let scenarios = match (&options.scenario[..], &options.runtime) {
        ([], None) => Scenario::value_variants(),
        ([], Some(_)) => &WITH_ANY_RUNTIME,
        (named, _) => named,
    };
    ensure!(
        options.runtime.is_none()
            || scenarios
                .iter()
                .all(|scenario| WITH_ANY_RUNTIME.contains(scenario)),
        "--runtime works with the scenarios zarf, zarf-proxy, node-trust, stuck-pods, registry-loss and sandbox-upgrade"
    );
    let runtime = options
        .runtime
        .as_deref()
        .map(Runtime::in_folder)
        .transpose()?;
    let targets = Vec::from_iter(
        scenarios
            .contains(&Scenario::Arm64)
            .then(|| binary::ARM64.into()),
    );
    let profile = if options.release {
        Profile::Release
    } else {
        Profile::Scenario
    };
    let dist = Dist::build(
        &scratch::folder("dist")?,
        Variant::Standard,
        profile,
        &targets,
    )?;
    let images = Images::build(dist, runtime.unwrap_or_default())?;
    for scenario in scenarios {
        let (start, name) = (
            Instant::now(),
            scenario.to_possible_value().context("no name")?,
        );
        println!("== {}", name.get_name());
        let outcome = run_one(*scenario, &images, options);
        outcome.with_context(|| format!("the scenario {} failed", name.get_name()))?;
        println!(
            "== {} passed in {} s",
            name.get_name(),
            start.elapsed().as_secs()
        );
    }
    Ok(())
}

fn run_one(scenario: Scenario, images: &Images, options: &Options) -> Result<()> {
    let zarf = options
        .zarf
        .as_deref()
        .map(real_zarf::Zarf::in_folder)
        .transpose()?;
    let zarf = zarf.as_ref();
    match scenario {
        Scenario::Manual => manual::run(images),
        Scenario::GettingStarted => getting_started::run(images),
        Scenario::FirstBuild => first_build::run(images),
        Scenario::Discovery => discovery::run(images),
        Scenario::Install => install::run(images),
        Scenario::InstallFaults => options
            .seed
            .iter()
            .try_for_each(|&seed| faults::run(images, seed)),
        Scenario::Iptables => dataplanes::iptables(images),
        Scenario::Nftables => dataplanes::nftables(images),
        Scenario::Ovn => dataplanes::ovn(images),
        Scenario::Ipvs => all_or(&options.kernel)
            .iter()
            .try_for_each(|&kernel| dataplanes::ipvs(images, kernel)),
        Scenario::Upgrade => upgrade::run(images),
        Scenario::Diagnose => diagnose::run(images),
        Scenario::BenchAndBundle => bench_and_bundle::run(images),
        Scenario::StuckPods => stuck_pods::run(images),
        Scenario::NodeTrust => node_trust::run(images),
        Scenario::Zarf => match zarf {
            Some(zarf) => real_zarf::run(images, zarf),
            None => zarf::run(images),
        },
        Scenario::ZarfProxy => match zarf {
            Some(zarf) => real_zarf::run_in_proxy_mode(images, zarf),
            None => zarf_proxy::run(images),
        },
        Scenario::Admission => admission::run(images),
        Scenario::Systemd => systemd::run(images),
        Scenario::AirgapLifecycle => airgap::run(images),
        Scenario::NodeReplacement => replacement::run(images),
        Scenario::RegistryLoss => registry_loss::run(images, zarf),
        Scenario::SandboxUpgrade => sandbox_upgrade::run(images, zarf),
        Scenario::CacheSetups => cache_setups::run(images),
        Scenario::AlwaysPull => always_pull::run(images),
        Scenario::Hardened => hardened::run(images),
        Scenario::Selinux => selinux::run(images, SecurityModule::SeLinux),
        Scenario::Apparmor => selinux::run(images, SecurityModule::AppArmor),
        Scenario::Handover => handover::to_helm(images),
        Scenario::ReleaseUpgrade => all_or(&options.from)
            .iter()
            .try_for_each(|&release| releases::run(images, release)),
        Scenario::LargeCluster => large::run(images),
        Scenario::ManyPods => many_pods::run(images),
        Scenario::Memory => memory::run(images),
        Scenario::Arm64 => arm64::run(images),
        Scenario::Fips => fips::run(images),
        Scenario::ReleaseFiles => release_files::run(images),
    }
}
