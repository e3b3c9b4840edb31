//! Many nodes pull from one registry at once, each in a network namespace with a towline of its own.

use std::{sync::Barrier, thread, time::Instant};

use anyhow::{Result, anyhow};
use xtask::{
    cmd::Run,
    oci::Image,
    rig::{Net, ROUTED, Registry, Towline, clients, scratch},
};

use crate::{
    contender::interleave,
    context::Bench,
    report::Report,
    table::{Table, Target},
    units::MIB,
};

/// The registry's address on the nodes' bridge.
const REGISTRY: &str = "10.98.0.1:5000";

struct Node {
    net: Net,
    _towline: Towline,
}

pub fn measure(bench: &Bench, report: &mut Report) -> Result<()> {
    let mut registry = Registry::new()?.tls(&bench.ca.issue("IP:10.98.0.1")?);
    registry.store(&[(
        "app:1",
        &Image::random(&scratch::folder("image")?, 1, &[2 * MIB; 3])?,
    )])?;
    let login = registry.require_password_as_zarf_does()?;
    let hub = Net::new()?;
    hub.sh("ip link add br0 address 02:98:00:00:00:fe up type bridge; ip addr add 10.98.0.1/24 dev br0")?;
    let registry = registry.start(&hub, REGISTRY)?;
    // Distribution logs a line for each request.
    let requests = || registry.log().matches(" HTTP/1.1\" ").count();

    let mut nodes = Vec::new();
    for (count, rounds) in [(10, bench.pick(1, 7)), (100, bench.pick(0, 3))] {
        while rounds > 0 && nodes.len() < count {
            nodes.push(Node::start(bench, &hub, nodes.len() + 2)?);
        }
        let mut slowest = Table::start(format!("{count} nodes at once, the slowest pull"), "s");
        let mut asked = Table::new(
            format!("{count} nodes at once, requests to the registry"),
            "count",
        );
        let mut failed = Table::new(format!("{count} nodes at once, failed pulls"), "count");
        let mut failures = [("direct", 0), ("towline", 0)];
        interleave(rounds, &[(0, REGISTRY), (1, ROUTED)], |&(way, address)| {
            let (before, (name, failures)) = (requests(), &mut failures[way]);
            let times = pull_together(&nodes, address, login)?;
            *failures += nodes.len() - times.len();
            slowest.add(name, times.into_iter().fold(0.0, f64::max));
            asked.add(name, (requests() - before) as f64);
            Ok(())
        })?;
        if rounds > 0 {
            for (name, failures) in failures {
                failed.add(name, failures as f64);
            }
            report.add(slowest, &[Target::at_most("towline", 1.1, "direct")]);
            report.add(asked, &[Target::at_most("towline", 1.0, "direct")]);
            report.add(failed, &[Target::below("towline", 0.0)]);
        }
    }
    Ok(())
}

impl Node {
    /// One cgroup takes only 64 programs on a hook, so these towlines bind their port.
    fn start(bench: &Bench, hub: &Net, host: usize) -> Result<Self> {
        let net = Net::new()?;
        hub.sh(&format!(
            "ip link add node{host} master br0 up type veth peer name eth0 netns {}",
            net.path()
        ))?;
        net.sh(&format!(
            "ip addr add 10.98.0.{host}/24 dev eth0; ip link set eth0 up"
        ))?;
        let mut command = Towline::command(&bench.binary, "run")?;
        command
            .words(&format!(
                "--redirect bind --route 31999=https://{REGISTRY} --ca-file"
            ))
            .arg(&bench.ca.cert);
        Ok(Self {
            _towline: net.run(|| Towline::start(&mut command))?,
            net,
        })
    }
}

/// The seconds of each pull that succeeded.
fn pull_together(nodes: &[Node], address: &str, login: &str) -> Result<Vec<f64>> {
    let barrier = Barrier::new(nodes.len());
    let pull = |node: &Node| {
        let entered = node.net.enter();
        barrier.wait();
        let start = Instant::now();
        let pulled = entered.and_then(|()| {
            clients::pull(&format!("{address}/app:1"), &format!("--src-creds {login}"))
        });
        pulled
            .inspect_err(|error| eprintln!("{error:#}"))
            .ok()
            .map(|_| start.elapsed().as_secs_f64())
    };
    thread::scope(|scope| {
        let pulls: Vec<_> = nodes
            .iter()
            .map(|node| scope.spawn(|| pull(node)))
            .collect();
        let times = pulls
            .into_iter()
            .map(|pull| pull.join().map_err(|_| anyhow!("a pull panicked")));
        times.filter_map(Result::transpose).collect()
    })
}
