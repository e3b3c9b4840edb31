//! What one request pays for the streams beside it.

use std::{
    net::TcpStream,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread::{self, sleep},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use socket2::SockRef;
use xtask::rig::Delayed;

use crate::{
    client::Client,
    contender::{Contender, interleave},
    context::Bench,
    quota::Quota,
    report::Report,
    setup::{Setup, Sides, Tuning},
    streams::transfer,
    table::{Table, Target, quantile},
    units::GIB,
};

pub fn measure(bench: &Bench, report: &mut Report) -> Result<()> {
    for millicores in [200, 30] {
        beside_fast_streams(bench, report, millicores)?;
    }
    beside_slow_clients(bench, report)
}

fn beside_fast_streams(bench: &Bench, report: &mut Report, millicores: u32) -> Result<()> {
    // Small buffers are nginx's best setting for this.
    let setup = Setup::new(Sides::TLS_REGISTRY, Tuning::Latency);
    let contenders = Contender::start_pinned(bench, &["nginx", "towline"], setup)?;
    let title = format!("Manifest latency p50, beside 10 fast streams at {millicores}m of CPU");
    let mut table = Table::start(title, "ms");
    interleave(bench.pick(1, 3), &contenders, |contender| {
        let proxy = contender.proxy.as_ref().context("no proxy")?;
        let _quota = Quota::apply(&proxy.process, millicores)?;
        let request = |_| {
            // A client's requests do not keep step with the quota's period.
            sleep(Duration::from_millis(fastrand::u64(..100)));
            let start = Instant::now();
            Client::through(contender)?.manifest()?;
            Ok(start.elapsed().as_secs_f64() * 1e3)
        };
        let times = beside_streams(contender, 10, Duration::ZERO, || {
            (0..15).map(request).collect::<Result<Vec<_>>>()
        })?;
        table.add(contender.name, quantile(&times, 0.5));
        Ok(())
    })?;
    report.add(table, &[Target::at_most("towline", 1.25, "nginx")]);
    Ok(())
}

fn beside_slow_clients(bench: &Bench, report: &mut Report) -> Result<()> {
    let _link = Delayed::new(&bench.rig, Duration::from_millis(50))?;
    let setup = Setup::new(Sides::TLS_REGISTRY, Tuning::Cpu);
    let contenders = Contender::start_pinned(bench, &["direct", "towline"], setup)?;
    let title = "128 MiB beside 6 slow clients, 50 ms round trip";
    let mut table = Table::start(title.into(), "s");
    interleave(bench.pick(1, 3), &contenders, |contender| {
        let seconds = beside_streams(contender, 6, Duration::from_millis(50), || {
            // Their buffers have this long to grow.
            sleep(Duration::from_secs(8));
            transfer(contender, 1, GIB / 8)
        })?;
        table.add(contender.name, seconds);
        Ok(())
    })?;
    report.add(table, &[Target::at_most("towline", 1.25, "direct")]);
    Ok(())
}

/// Calls `measure` while `count` clients download, each with this `pause` after a read of up to 256 KiB.
fn beside_streams<T>(
    contender: &Contender,
    count: usize,
    pause: Duration,
    measure: impl FnOnce() -> Result<T>,
) -> Result<T> {
    let mut buffer = vec![0; 256 << 10];
    let mut clients = Vec::new();
    for _ in 0..count {
        let tcp = TcpStream::connect(&contender.address)?;
        SockRef::from(&tcp).set_recv_buffer_size(256 << 10)?;
        let client = clients.push_mut(Client::over(tcp, contender)?);
        client.request("live/blobs", 1000 * GIB)?;
    }
    for client in &mut clients {
        client.read(&mut buffer)?;
    }
    let is_over = AtomicBool::new(false);
    let download = |mut client: Client| {
        let mut buffer = buffer.clone();
        while !is_over.load(Relaxed) {
            client.read(&mut buffer)?;
            sleep(pause);
        }
        anyhow::Ok(())
    };
    thread::scope(|scope| {
        let spawn = |client| scope.spawn(|| download(client));
        let readers: Vec<_> = clients.into_iter().map(spawn).collect();
        let result = measure();
        is_over.store(true, Relaxed);
        for reader in readers {
            reader.join().map_err(|_| anyhow!("a client panicked"))??;
        }
        result
    })
}
