//! Memory, and how cost grows with load.

use std::{fs, net::TcpStream, time::Duration};

use anyhow::{Context, Result};
use serde_json::json;
use xtask::{
    cluster::{ControlPlane, Options},
    cmd,
    cmd::Run,
    rig::{Towline, scratch},
};

use crate::{
    Bench,
    client::Client,
    contender::{Contender, Proxy, interleave},
    origin,
    report::{Report, Table, Target},
};

pub fn memory(bench: &Bench, report: &mut Report) -> Result<()> {
    if !bench.quick {
        idle(bench, report)?;
        blob_sizes(bench, report)?;
    }
    // By default a thousand stalled streams use up the TCP memory of the whole machine, whoever
    // forwards them. These settings are the throwaway namespace's own.
    let buffers = ["/proc/sys/net/ipv4/tcp_rmem", "/proc/sys/net/ipv4/tcp_wmem"];
    let defaults = buffers.map(fs::read);
    buffers
        .iter()
        .try_for_each(|setting| fs::write(setting, "4096 65536 524288"))?;
    slow_streams(bench, report)?;
    buffers
        .iter()
        .zip(defaults)
        .try_for_each(|(setting, default)| Ok(fs::write(setting, default?)?))
}

fn slow_streams(bench: &Bench, report: &mut Report) -> Result<()> {
    let mut pss = Table::start("Memory (PSS), 1,000 slow streams".into(), "MiB");
    let mut sockets = Table::new("Socket buffers, 1,000 slow streams".into(), "MiB");
    interleave(
        1,
        bench.pick(
            &["nginx", "towline"][..],
            &["socat", "nginx", "HAProxy", "towline"],
        ),
        |name| {
            let contender = Contender::start(bench, name, origin::ADDRESS)?;
            let mut clients = Vec::new();
            for _ in 0..1000 {
                let client = clients.push_mut(Client::through(bench, &contender)?);
                client.request("live/blobs", 1 << 30)?;
                client.read(&mut [0; 4096])?;
            }
            let mut peak = 0.0_f64;
            for _ in 0..bench.pick(4, 20) {
                clients
                    .iter_mut()
                    .try_for_each(|client| client.read(&mut [0; 16 << 10]).map(drop))?;
                std::thread::sleep(Duration::from_millis(250));
                peak = peak.max(contender.proxy.as_ref().map_or(0.0, Proxy::mebibytes));
            }
            pss.add(name, peak);
            sockets.add(name, socket_mebibytes(&contender)?);
            Ok(())
        },
    )?;
    report.add(pss, &[Target::below("towline", 64.0)]);
    report.add(sockets, &[]);
    Ok(())
}

fn blob_sizes(bench: &Bench, report: &mut Report) -> Result<()> {
    let mut table = Table::start("Memory (PSS), one blob".into(), "MiB");
    interleave(3, &[("1 GiB", 1), ("10 GiB", 10)], |&(name, size)| {
        let towline = Contender::start(bench, "towline", origin::ADDRESS)?;
        let (mut client, mut peak) = (Client::through(bench, &towline)?, 0.0_f64);
        client.request("live/blobs", size << 30)?;
        for eighth in 1..=8 {
            client.finish((size << 27) * eighth)?;
            peak = peak.max(towline.proxy.as_ref().map_or(0.0, Proxy::mebibytes));
        }
        table.add(name, peak);
        Ok(())
    })?;
    report.add(table, &[Target::at_most("10 GiB", 1.05, "1 GiB")]);
    Ok(())
}

fn idle(bench: &Bench, report: &mut Report) -> Result<()> {
    let mut table = Table::start("Memory (PSS), idle with discovery".into(), "MiB");
    let control = ControlPlane::start(&Options::default())?;
    control
        .kubectl("create service nodeport registry --tcp 5000")
        .run()?;
    interleave(3, &["towline"], |name| {
        let mut command = Towline::command(&bench.binary, "run")?;
        command
            .words("--redirect ebpf --discover default")
            .env("KUBECONFIG", &control.admin);
        let towline = Proxy::account(control.net.run(|| Towline::start(&mut command))?.into())?;
        std::thread::sleep(Duration::from_secs(2));
        table.add(name, towline.mebibytes());
        Ok(())
    })?;
    report.add(table, &[Target::below("towline", 12.0)]);
    Ok(())
}

/// What the kernel holds in the proxy's receive and send queues.
fn socket_mebibytes(contender: &Contender) -> Result<f64> {
    let port = contender.address.rsplit(':').next().context("no port")?;
    // The clients' sockets are those that the proxy's listener is the peer of.
    let private = cmd!(
        "ss",
        "-Htln",
        "src",
        "127.0.0.1",
        "and",
        "not",
        "sport",
        "9731"
    )
    .run()?;
    let port = private
        .split_whitespace()
        .nth(3)
        .and_then(|local| local.rsplit(':').next())
        .unwrap_or(port);
    let list = cmd!("ss", "-Htm", "not", "dport", port).run()?;
    let fields = list
        .split("skmem:(")
        .skip(1)
        .flat_map(|memory| memory.split(','));
    Ok(fields
        .filter_map(|field| field.strip_prefix(['r', 'w'])?.parse::<f64>().ok())
        .sum::<f64>()
        / 1_048_576.0)
}

/// Starts with so many routes, and serves a request on each of ten times as many open connections.
pub fn scale(bench: &Bench, report: &mut Report) -> Result<()> {
    const LOADS: [(&str, u16); 2] = [
        ("100 routes, 1,000 connections", 100),
        ("1,000 routes, 10,000 connections", 1000),
    ];
    let mut cpu = Table::start("CPU under ten times the load".into(), "s");
    let mut pss = Table::new("Memory (PSS) under ten times the load".into(), "MiB");
    interleave(bench.pick(1, 5), &LOADS, |&(name, count)| {
        let (ports, upstream) = (
            20_000..20_000 + count,
            format!("https://{}", origin::ADDRESS),
        );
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
        let clock =
            nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(towline.pid().try_into()?))?;
        cpu.add(name, Duration::from(clock.now()?).as_secs_f64());
        pss.add(name, towline.memory("Pss:") as f64 / 1024.0);
        Ok(())
    })?;
    for table in [cpu, pss] {
        report.add(table, &[Target::at_most(LOADS[1].0, 10.0, LOADS[0].0)]);
    }
    Ok(())
}
