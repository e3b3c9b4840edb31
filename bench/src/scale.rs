//! How cost grows with load.

use std::{net::TcpStream, time::Duration};

use anyhow::Result;
use serde_json::json;
use xtask::{
    check,
    cluster::{ControlPlane, Options},
    cmd::Run,
    eventually,
    rig::{Towline, scratch},
};

use crate::{
    client::Client,
    contender::interleave,
    context::Bench,
    origin,
    report::Report,
    table::{Table, Target},
};

pub fn measure(bench: &Bench, report: &mut Report) -> Result<()> {
    connections(bench, report)?;
    if bench.quick {
        Ok(())
    } else {
        changes(bench, report)
    }
}

fn cpu_seconds(towline: &Towline) -> Result<f64> {
    let clock =
        nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(towline.pid().try_into()?))?;
    Ok(Duration::from(clock.now()?).as_secs_f64())
}

/// Changes each of so many Services once, in a real API server.
fn changes(bench: &Bench, report: &mut Report) -> Result<()> {
    const LOADS: [(&str, u16); 2] = [("100 routes", 100), ("1,000 routes", 1000)];
    let mut cpu = Table::start("CPU for one change to each Service".into(), "s");
    let control = ControlPlane::start(&Options::default())?;
    let send = |verb: &str, count: u16, port: u16| {
        let service = |number| {
            // An address of its own, which a replacement has to repeat.
            let offset = count / 100 * 256 + number;
            let spec = json!({
                "type": "NodePort",
                "clusterIP": format!("10.96.{}.{}", offset / 256, offset % 256),
                "ports": [{ "port": port, "nodePort": 30_000 + count + number }],
            });
            json!({ "apiVersion": "v1", "kind": "Service", "metadata": { "name": format!("s{number}") }, "spec": spec })
        };
        let list = json!({ "apiVersion": "v1", "kind": "List", "items": (0..count).map(service).collect::<Vec<_>>() });
        control
            .kubectl(&format!("-n n{count} {verb} --validate=false -f -"))
            .feed(list.to_string().as_bytes())
    };
    for (_, count) in LOADS {
        control.namespace(&format!("n{count}"))?;
        send("create", count, 5000)?;
    }
    let mut port = 5000;
    interleave(3, &LOADS, |&(name, count)| {
        let mut command = Towline::command(&bench.binary, "run")?;
        command
            .words(&format!("--redirect ebpf --discover n{count}"))
            .env("KUBECONFIG", &control.admin);
        let towline = control.net.run(|| Towline::start(&mut command))?;
        let before = cpu_seconds(&towline)?;
        port += 1;
        send("replace", count, port)?;
        std::thread::sleep(Duration::from_millis(100));
        cpu.add(name, cpu_seconds(&towline)? - before);
        eventually(1, "all changes", || {
            check!(
                towline
                    .admin("/status")?
                    .matches(&format!(".svc:{port}"))
                    .count()
                    == usize::from(count)
            )
        })
    })?;
    report.add(cpu, &[Target::at_most(LOADS[1].0, 12.0, LOADS[0].0)]);
    Ok(())
}

/// Starts with so many routes, and serves a request on each of ten times as many open connections.
fn connections(bench: &Bench, report: &mut Report) -> Result<()> {
    const LOADS: [(&str, u16); 2] = [
        ("100 routes, 1,000 connections", 100),
        ("1,000 routes, 10,000 connections", 1000),
    ];
    let mut cpu = Table::start("CPU under ten times the load".into(), "s");
    let mut pss = Table::new("Memory under ten times the load".into(), "MiB");
    interleave(bench.pick(1, 5), &LOADS, |&(name, count)| {
        let (ports, upstream) = (20_000..20_000 + count, format!("https://{}", origin::TLS));
        let route = |port| json!({ "port": port, "upstream": upstream, "tls": { "caFile": bench.ca.cert } });
        let config = scratch::file(
            "config.yaml",
            json!({ "routes": ports.clone().map(route).collect::<Vec<_>>() }).to_string(),
        )?;
        let towline = Towline::start(
            Towline::command(&bench.binary, "run")?
                .words("--redirect ebpf --config")
                .arg(config),
        )?;
        let mut clients = Vec::new();
        for port in ports.cycle().take(usize::from(count) * 10) {
            clients
                .push_mut(Client::plain(TcpStream::connect(("127.0.0.1", port))?)?)
                .manifest()?;
        }
        cpu.add(name, cpu_seconds(&towline)?);
        pss.add(name, towline.memory("Pss:") as f64 / 1024.0);
        Ok(())
    })?;
    for table in [cpu, pss] {
        report.add(table, &[Target::at_most(LOADS[1].0, 10.0, LOADS[0].0)]);
    }
    Ok(())
}
