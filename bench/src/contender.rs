//! The ways from a client on the node to the registry.

use std::{fs, net::TcpListener, path::PathBuf};

use anyhow::{Context, Result};
use xtask::{
    cmd,
    cmd::Run,
    rig::{Process, Scratch, scratch},
};

use crate::{
    context::{BASELINE, Bench},
    cores::{Core, pin},
    floor,
    setup::{Setup, start_haproxy, start_nginx, start_socat, start_towline},
};

pub const PEERS: [&str; 3] = ["socat", "nginx", "HAProxy"];

pub struct Contender {
    pub name: &'static str,
    pub address: String,
    /// What its client trusts, if that speaks TLS.
    pub ca: Option<PathBuf>,
    /// `None` for the direct way.
    pub proxy: Option<Proxy>,
}

pub struct Proxy {
    pub process: Process,
    cgroup: PathBuf,
}

impl Contender {
    pub fn start(bench: &Bench, name: &'static str, setup: Setup) -> Result<Self> {
        let mut ca = setup.sides.runtime_tls.then(|| bench.ca.cert.clone());
        // Any free port.
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
        let process = match name {
            "direct" => {
                let ca = setup.sides.registry_tls.then(|| bench.ca.cert.clone());
                return Ok(Self {
                    name,
                    address: setup.registry.into(),
                    ca,
                    proxy: None,
                });
            }
            "nginx" => start_nginx(bench, setup, &address)?,
            "HAProxy" => start_haproxy(bench, setup, &address)?,
            "socat" => start_socat(bench, setup, &address)?,
            floor::SPLICE_LOOP | floor::COPY_LOOP => {
                let mut relay = cmd!(std::env::current_exe()?, "--floor", address);
                relay.args((name == floor::COPY_LOOP).then_some("--copy"));
                Process::serve(&mut relay, &address)?
            }
            _ => {
                let certs = scratch::folder("certs.d")?;
                ca = ca.map(|_| certs.join(&address).join("towline.crt"));
                let baseline = bench.baseline.as_ref().filter(|_| name == BASELINE);
                start_towline(
                    bench,
                    baseline.unwrap_or(&bench.binary),
                    setup,
                    &address,
                    &certs,
                )?
            }
        };
        Ok(Self {
            name,
            address,
            ca,
            proxy: Some(Proxy::account(process)?),
        })
    }

    pub fn cpu_seconds(&self) -> Result<f64> {
        self.proxy.as_ref().map_or(Ok(0.0), Proxy::cpu_seconds)
    }

    /// Starts proxies on a core of their own, and moves this thread to another.
    pub fn start_pinned(bench: &Bench, names: &[&'static str], setup: Setup) -> Result<Vec<Self>> {
        pin(Core::Proxy)?;
        let all = names
            .iter()
            .map(|name| Self::start(bench, name, setup))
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

    /// What the kernel charges for its sockets: the queues both ways, and what it has set aside.
    pub fn socket_mebibytes(&self) -> Result<f64> {
        let family: std::collections::HashSet<_> = self.process.family().into_iter().collect();
        let is_own = |line: &&str| {
            let mut owners = line.split("pid=").skip(1);
            owners.any(|rest| {
                rest.split(',')
                    .next()
                    .and_then(|pid| pid.parse().ok())
                    .is_some_and(|pid| family.contains(&pid))
            })
        };
        let listing = cmd!("ss", "-HOtmp").run()?;
        let memories = listing
            .lines()
            .filter(is_own)
            .filter_map(|line| line.split("skmem:(").nth(1));
        let fields = memories.flat_map(|memory| memory.split(','));
        let bytes =
            fields.filter_map(|field| field.strip_prefix(['r', 'w', 'f'])?.parse::<f64>().ok());
        Ok(bytes.sum::<f64>() / 1_048_576.0)
    }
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
