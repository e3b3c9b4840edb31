//! The ways from a client on the node to the registry.

use std::{fs, path::PathBuf};

use anyhow::{Context, Result};
use nix::{
    sched::{CpuSet, sched_getaffinity, sched_setaffinity},
    unistd::Pid,
};
use xtask::{
    cmd,
    cmd::Run,
    rig::{Process, ROUTED, Scratch, Towline, nginx, scratch},
};

use crate::Bench;

pub const PEERS: [&str; 3] = ["socat", "nginx", "HAProxy"];

pub struct Contender {
    pub name: &'static str,
    pub address: String,
    /// `None` for the direct way, where the client itself speaks TLS.
    pub proxy: Option<Proxy>,
}

pub struct Proxy {
    pub process: Process,
    cgroup: PathBuf,
}

impl Contender {
    pub fn start(bench: &Bench, name: &'static str, registry: &str) -> Result<Self> {
        let address = match name {
            "direct" => {
                return Ok(Self {
                    name,
                    address: registry.into(),
                    proxy: None,
                });
            }
            "towline" => ROUTED,
            "socat" => "127.0.0.1:5001",
            "nginx" => "127.0.0.1:5002",
            "HAProxy" => "127.0.0.1:5003",
            _ => "127.0.0.1:5004",
        };
        let ca = bench.ca.cert.display().to_string();
        let fill = |config: &str| {
            config
                .replace("@LISTEN@", address)
                .replace("@REGISTRY@", registry)
                .replace("@CA@", &ca)
        };
        let process = match name {
            "towline" => {
                let flags =
                    format!("--redirect ebpf --route 31999=https://{registry} --ca-file {ca}");
                Towline::start(Towline::command(&bench.binary, "run")?.words(&flags))?.into()
            }
            "nginx" => nginx(&fill(include_str!("../nginx.conf")), 1, address)?,
            "HAProxy" => {
                let config = scratch::file("haproxy.cfg", fill(include_str!("../haproxy.cfg")))?;
                Process::serve(&mut cmd!("haproxy", "-db", "-f", config), address)?
            }
            "socat" => {
                let to = format!("OPENSSL:{registry},cafile={ca},verify=1");
                Process::serve(
                    &mut cmd!("socat", "TCP-LISTEN:5001,fork,reuseaddr", to),
                    address,
                )?
            }
            _ => Process::serve(
                &mut cmd!(std::env::current_exe()?, "--floor", address, ca),
                address,
            )?,
        };
        Ok(Self {
            name,
            address: address.into(),
            proxy: Some(Proxy::account(process)?),
        })
    }

    /// Starts proxies on a core of their own, and moves this thread to another.
    pub fn start_pinned(
        bench: &Bench,
        names: &[&'static str],
        registry: &str,
    ) -> Result<Vec<Self>> {
        pin(Core::Proxy)?;
        let all = names
            .iter()
            .map(|name| Self::start(bench, name, registry))
            .collect();
        pin(Core::Load)?;
        all
    }
}

impl Proxy {
    /// Moves it into a cgroup, which also counts the CPU time of children that have ended.
    pub fn account(process: Process) -> Result<Self> {
        let cgroup = Scratch::get()?.top.join(format!("proxy-{}", process.pid()));
        fs::create_dir(&cgroup)?;
        fs::write(cgroup.join("cgroup.procs"), process.pid().to_string())?;
        for child in process.family() {
            // It may have ended meanwhile.
            let _ = fs::write(cgroup.join("cgroup.procs"), child.to_string());
        }
        Ok(Self { process, cgroup })
    }

    pub fn cpu_seconds(&self) -> Result<f64> {
        let stat = fs::read_to_string(self.cgroup.join("cpu.stat"))?;
        let usage = stat
            .lines()
            .find_map(|line| line.strip_prefix("usage_usec "))
            .context("no CPU accounting")?;
        Ok(usage.parse::<f64>()? / 1e6)
    }

    pub fn mebibytes(&self) -> f64 {
        self.process.memory("Pss:") as f64 / 1024.0
    }
}

#[derive(Clone, Copy)]
pub enum Core {
    /// For the client and the origin.
    Load,
    Proxy,
}

/// Pins this thread, and so whatever it goes on to start.
pub fn pin(core: Core) -> Result<()> {
    let allowed = sched_getaffinity(Pid::this())?;
    let mut cores = (0..CpuSet::count()).filter(|&cpu| allowed.is_set(cpu) == Ok(true));
    let mut set = CpuSet::new();
    set.set(
        match core {
            Core::Load => cores.next(),
            Core::Proxy => cores.next_back(),
        }
        .context("no core to run on")?,
    )?;
    Ok(sched_setaffinity(Pid::from_raw(0), &set)?)
}

/// Calls `measure` for each item in each round, starting each round with another item.
pub fn interleave<T>(
    rounds: usize,
    items: &[T],
    mut measure: impl FnMut(&T) -> Result<()>,
) -> Result<()> {
    for round in 0..rounds {
        items
            .iter()
            .cycle()
            .skip(round)
            .take(items.len())
            .try_for_each(&mut measure)?;
        eprint!(".");
    }
    eprintln!();
    Ok(())
}
