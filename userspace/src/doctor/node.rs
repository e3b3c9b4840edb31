//! The steps that concern the node: kernel, capabilities and cgroups.

use std::{
    fs::{self, File},
    path::{Path, PathBuf},
};

use super::step::{Step, StepVerdict};
use crate::{
    daemon::Settings,
    problem::Problem,
    redirect::{
        Choice,
        cgroup::{self, Placement},
        ebpf::{self, Programs},
    },
    status::Status,
    sys,
};

/// The processes that pull. Embedded runtimes run under the same names.
const RUNTIMES: [&str; 3] = ["containerd", "crio", "dockerd"];

/// Their cgroups, for a pod, which sees no process but its own.
const RUNTIME_CGROUPS: [&str; 10] = [
    "system.slice/containerd.service",
    "system.slice/crio.service",
    "system.slice/docker.service",
    "system.slice/k3s.service",
    "system.slice/k3s-agent.service",
    "system.slice/rke2-server.service",
    "system.slice/rke2-agent.service",
    "system.slice/snap.microk8s.daemon-containerd.service",
    "podruntime/runtime",
    "runtime",
];

pub struct Node {
    /// Whether towline redirects by eBPF here, or would.
    pub ebpf: bool,
    /// Whether this process's own connections reach the daemon.
    pub redirects_us: bool,
}

pub fn examine(
    settings: &Settings,
    daemon: Option<&Status>,
    report: &mut impl FnMut(Step),
) -> Node {
    if settings.redirect == Choice::Bind {
        report(Step::ok(
            "kernel",
            "--redirect bind needs no eBPF, capability or cgroup",
        ));
        return Node {
            ebpf: false,
            redirects_us: true,
        };
    }
    let running = daemon.map(|status| status.redirect == "ebpf");
    // `auto` falls back, and what doctor itself lacks does not harm a daemon that has it.
    let needed = settings.redirect == Choice::Ebpf && running != Some(true);
    let mut passes = |step, outcome: anyhow::Result<String>| {
        let verdict = if needed {
            StepVerdict::Fail
        } else {
            StepVerdict::Warn
        };
        let passed = outcome.is_ok();
        report(outcome.map_or_else(
            |error| {
                Step::new(
                    verdict,
                    step,
                    Problem::of(&error).or_remedy("use --redirect bind"),
                )
            },
            |detail| Step::ok(step, detail),
        ));
        passed
    };

    let capable = ebpf::check_capabilities();
    let (kernel, release) = (ebpf::check_kernel(), sys::kernel_release());
    let accepts = format!("Linux {release} accepts the eBPF programs");
    let loads = match capable {
        // A second copy might not fit in the locked memory that old kernels allow.
        _ if running == Some(true) => Ok(accepts),
        Ok(()) => Programs::load(false).map(|_| accepts),
        Err(_) => kernel.map(|()| format!("Linux {release} is recent enough")),
    };
    let mut usable = passes("kernel", loads);
    usable &= passes(
        "capabilities",
        capable.map(|()| "BPF and NET_ADMIN are there".into()),
    );
    let cgroups = match daemon.filter(|_| running == Some(true)) {
        Some(status) => Ok(status.cgroups.iter().map(PathBuf::from).collect()),
        None => Placement::find(&settings.cgroups).and_then(|placement| Ok(placement.cgroups()?)),
    };
    let covered: Vec<PathBuf> = cgroups.as_ref().map_or_else(|_| Vec::new(), Clone::clone);
    usable &= passes(
        "cgroup",
        cgroups.map(|all| format!("cgroup v2, covering {}", list(&all))),
    );

    let ebpf = running.unwrap_or(usable);
    if ebpf {
        report(runtime(&covered));
        report(neighbours(&covered, running == Some(true)));
    }
    Node {
        ebpf,
        redirects_us: !ebpf
            || covered
                .iter()
                .any(|cgroup| contains(cgroup, std::process::id())),
    }
}

fn list(cgroups: &[PathBuf]) -> String {
    let more = cgroups
        .len()
        .checked_sub(2)
        .filter(|&more| more > 0)
        .map(|more| format!("{more} more"));
    cgroups
        .iter()
        .take(2)
        .map(|path| path.display().to_string())
        .chain(more)
        .collect::<Vec<_>>()
        .join(", ")
}

fn contains(cgroup: &Path, pid: u32) -> bool {
    cgroup::holds(cgroup, pid)
        || cgroup::children(cgroup)
            .iter()
            .flatten()
            .any(|child| contains(child, pid))
}

fn runtime(covered: &[PathBuf]) -> Step {
    let own_network = fs::read_link("/proc/self/ns/net").ok();
    let processes = fs::read_dir("/proc")
        .into_iter()
        .flatten()
        .flatten()
        .filter_map(|entry| {
            let (pid, name) = (
                entry.file_name().to_str()?.parse().ok()?,
                fs::read_to_string(entry.path().join("comm")).ok()?,
            );
            let ours = RUNTIMES.contains(&name.trim())
                && fs::read_link(entry.path().join("ns/net")).ok() == own_network;
            ours.then(|| {
                (
                    format!("{} (process {pid})", name.trim()),
                    covered.iter().any(|cgroup| contains(cgroup, pid)),
                )
            })
        });
    let mut found: Vec<_> = processes.collect();
    if found.is_empty()
        && let Some(root) = cgroup::root()
    {
        let named = RUNTIME_CGROUPS
            .iter()
            .map(|name| (name, root.join(name)))
            .filter(|(_, path)| path.is_dir());
        found.extend(named.map(|(name, path)| {
            (
                format!("the cgroup {name}"),
                covered.iter().any(|cgroup| path.starts_with(cgroup)),
            )
        }));
    }
    match found.iter().min_by_key(|(_, covered)| *covered) {
        Some((name, true)) => Step::ok("runtime", format!("{name} is covered")),
        Some((name, false)) => Step::fail(
            "runtime",
            format!("{name} is outside the covered cgroups"),
            "leave out --cgroup, or add the runtime's",
        ),
        None => Step::warn(
            "runtime",
            "no container runtime is in sight",
            "make sure that it runs in a covered cgroup",
        ),
    }
}

fn neighbours(covered: &[PathBuf], attached: bool) -> Step {
    let count = |path: &PathBuf| sys::count_connect_programs(&File::open(path)?);
    match covered
        .iter()
        .map(count)
        .try_fold(0, |most, count| count.map(|count| count.max(most)))
    {
        Ok(count) => Step::ok(
            "hook",
            format!(
                "other programs on the connect hook: {}",
                count.saturating_sub(attached.into())
            ),
        ),
        Err(error) => Step::warn(
            "hook",
            format!("cannot count its programs: {error}"),
            "run doctor with CAP_NET_ADMIN",
        ),
    }
}
