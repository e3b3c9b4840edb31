//! Memory: of the process and of its sockets' buffers.

use std::{fs, io::Write, net::TcpStream, thread::sleep, time::Duration};

use anyhow::{Context, Result};
use socket2::SockRef;
use xtask::{
    cluster::{ControlPlane, Options},
    cmd::Run,
    rig::Towline,
};

use crate::{
    client::{Client, upload_head},
    contender::{Contender, Proxy, interleave},
    context::Bench,
    origin,
    report::Report,
    setup::{Setup, Sides, Tuning},
    streams::transfer,
    table::{Table, Target},
    units::GIB,
};

const STREAMS: usize = 1000;

/// How much each stream moves at full speed before it stalls, by which its buffers grow.
const RUN_UP: usize = 2 << 20;

pub fn measure(bench: &Bench, report: &mut Report) -> Result<()> {
    if !bench.quick {
        idle(bench, report)?;
        blob_sizes(bench, report)?;
    }
    burst(bench, report)?;
    stalled(bench, report, "downloads", stall_downloads)?;
    stalled(bench, report, "uploads", stall_uploads)?;
    with_large_receive_buffers(bench, report)?;
    beside_stalled(bench, report)
}

/// Tuning guides for fast links make every socket start with a large buffer.
fn with_large_receive_buffers(bench: &Bench, report: &mut Report) -> Result<()> {
    // This thread is in the node's network namespace.
    const TCP_RMEM: &str = "/proc/sys/net/ipv4/tcp_rmem";
    let default = fs::read_to_string(TCP_RMEM)?;
    fs::write(TCP_RMEM, "4096 12582912 16777216")?;
    let mut total = Table::start(
        "Memory in all, 1,000 stalled downloads, `tcp_rmem` at 12 MiB".into(),
        "MiB",
    );
    interleave(1, &["towline"], |name| {
        let contender = start(bench, name)?;
        let proxy = contender.proxy.as_ref().context("no proxy")?;
        let _clients = stall_downloads(&contender)?;
        sleep(Duration::from_secs(2));
        total.add(name, proxy.mebibytes() + proxy.socket_mebibytes()?);
        Ok(())
    })?;
    report.add(total, &[Target::below("towline", 384.0)]);
    Ok(fs::write(TCP_RMEM, default)?)
}

fn start(bench: &Bench, name: &'static str) -> Result<Contender> {
    Contender::start(bench, name, Setup::new(Sides::TLS_REGISTRY, Tuning::Memory))
}

fn stall_downloads(contender: &Contender) -> Result<Vec<Client>> {
    let stall = |_| {
        let tcp = TcpStream::connect(&contender.address)?;
        // The clients' own buffers must not use up the machine's memory for TCP.
        SockRef::from(&tcp).set_recv_buffer_size(64 << 10)?;
        let mut client = Client::plain(tcp)?;
        client.request("live/blobs", GIB)?;
        while client.read(&mut [0; 16 << 10])? < RUN_UP {}
        Ok(client)
    };
    (0..STREAMS).map(stall).collect()
}

fn stall_uploads(contender: &Contender) -> Result<Vec<TcpStream>> {
    let begin = |_| {
        let mut tcp = TcpStream::connect(&contender.address)?;
        SockRef::from(&tcp).set_tcp_notsent_lowat(64 << 10)?;
        tcp.write_all(upload_head("unread", GIB).as_bytes())?;
        tcp.set_nonblocking(true)?;
        Ok(tcp)
    };
    let mut uploads = (0..STREAMS).map(begin).collect::<Result<Vec<_>>>()?;
    let piece = origin::pattern(GIB).next().context("no pattern")?;
    for _ in 0..200 {
        sleep(Duration::from_millis(100));
        let taken: usize = uploads
            .iter_mut()
            .filter_map(|tcp| tcp.write(piece).ok())
            .sum();
        if taken == 0 {
            break;
        }
    }
    Ok(uploads)
}

fn stalled<T>(
    bench: &Bench,
    report: &mut Report,
    streams: &str,
    stall: fn(&Contender) -> Result<T>,
) -> Result<()> {
    let mut total = Table::start(format!("Memory in all, 1,000 stalled {streams}"), "MiB");
    let mut own = Table::new(
        format!("Memory without sockets, 1,000 stalled {streams}"),
        "MiB",
    );
    interleave(
        1,
        bench.pick(&["towline"][..], &["socat", "nginx", "HAProxy", "towline"]),
        |name| {
            let contender = start(bench, name)?;
            let proxy = contender.proxy.as_ref().context("no proxy")?;
            let _clients = stall(&contender)?;
            sleep(Duration::from_secs(2));
            own.add(name, proxy.mebibytes());
            total.add(name, proxy.mebibytes() + proxy.socket_mebibytes()?);
            origin::reset_unread();
            Ok(())
        },
    )?;
    report.add(total, &[Target::below("towline", 384.0)]);
    report.add(own, &[]);
    Ok(())
}

fn beside_stalled(bench: &Bench, report: &mut Report) -> Result<()> {
    let setup = Setup::new(Sides::TLS_REGISTRY, Tuning::Memory);
    let both = Contender::start_pinned(bench, &["alone", "towline"], setup)?;
    let _stalled = stall_downloads(&both[1])?;
    let mut speed = Table::start("Throughput beside 1,000 stalled downloads".into(), "GiB/s");
    interleave(bench.pick(3, 9), &both, |contender| {
        speed.add(contender.name, 0.5 / transfer(contender, 1, GIB / 2)?);
        Ok(())
    })?;
    report.add(speed, &[Target::at_least("towline", 0.9, "alone")]);
    Ok(())
}

fn burst(bench: &Bench, report: &mut Report) -> Result<()> {
    let mut table = Table::start("Memory, a burst of 6,000 connections".into(), "MiB");
    interleave(bench.pick(1, 3), &["towline"], |name| {
        let towline = start(bench, name)?;
        let mebibytes = || towline.proxy.as_ref().map_or(0.0, Proxy::mebibytes);
        Client::through(&towline)?.manifest()?;
        table.add("before", mebibytes());
        let mut clients = Vec::new();
        for _ in 0..6000 {
            clients.push_mut(Client::through(&towline)?).manifest()?;
        }
        table.add("during", mebibytes());
        drop(clients);
        sleep(Duration::from_secs(4));
        table.add("after", mebibytes());
        Ok(())
    })?;
    report.add(table, &[Target::at_most("after", 1.5, "before")]);
    Ok(())
}

fn blob_sizes(bench: &Bench, report: &mut Report) -> Result<()> {
    let mut table = Table::start("Memory, one blob".into(), "MiB");
    interleave(3, &[("1 GiB", 1), ("10 GiB", 10)], |&(name, size)| {
        let towline = start(bench, "towline")?;
        let (mut client, mut peak) = (Client::through(&towline)?, 0.0_f64);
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
    let mut table = Table::start("Anonymous memory, idle with discovery".into(), "MiB");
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
        sleep(Duration::from_secs(2));
        table.add("with code", towline.mebibytes());
        // The kernel may drop code and read it again, so only the rest is bounded.
        let anonymous = towline.process.memory("Anonymous:");
        table.add(name, anonymous as f64 / 1024.0);
        Ok(())
    })?;
    report.add(table, &[Target::below("towline", 4.0)]);
    Ok(())
}
