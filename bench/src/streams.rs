//! CPU per GiB and throughput, on large blobs.

use std::time::Instant;

use anyhow::{Result, anyhow};

use crate::{
    Bench,
    client::Client,
    contender::{Contender, PEERS, Proxy, interleave},
    origin,
    report::{Report, Table, Target},
};

const GIB: usize = 1 << 30;

pub fn measure(bench: &Bench, report: &mut Report) -> Result<()> {
    let names = ["direct", "socat", "nginx", "HAProxy", "towline", "floor"];
    let contenders = Contender::start_pinned(bench, &names, origin::ADDRESS)?;
    for (link, total, rounds) in [
        ("saturated", bench.pick(GIB / 4, GIB), bench.pick(3, 9)),
        (
            "at 1 Gbit/s",
            bench.pick(GIB / 32, GIB / 4),
            bench.pick(2, 5),
        ),
    ] {
        let _shaped = (link != "saturated")
            .then(|| bench.rig.shape("1gbit"))
            .transpose()?;
        for (count, streams) in [(1, "1 stream"), (8, "8 streams")] {
            let mut cpu = Table::start(format!("CPU, {streams}, {link}"), "s/GiB");
            let mut speed = Table::new(format!("Throughput, {streams}, {link}"), "GiB/s");
            let gibibytes = total as f64 / GIB as f64;
            interleave(rounds, &contenders, |contender| {
                let (seconds, cpu_seconds) = transfer(bench, contender, count, total / count)?;
                speed.add(contender.name, gibibytes / seconds);
                cpu_seconds.inspect(|seconds| cpu.add(contender.name, seconds / gibibytes));
                Ok(())
            })?;
            let best = cpu.lowest(&PEERS);
            report.add(
                cpu,
                &[
                    Target::at_most("towline", 0.65, best),
                    Target::at_most("towline", 1.25, "floor"),
                ],
            );
            if link == "saturated" && count == 1 {
                let best = speed.highest(&PEERS);
                report.add(
                    speed,
                    &[
                        Target::at_least("towline", 1.0, best),
                        Target::at_least("towline", 0.9, "floor"),
                    ],
                );
            }
        }
    }
    Ok(())
}

/// The time from the first byte to the last, and the proxy's CPU time from the connection on.
fn transfer(
    bench: &Bench,
    contender: &Contender,
    streams: usize,
    size: usize,
) -> Result<(f64, Option<f64>)> {
    let cpu = || contender.proxy.as_ref().map(Proxy::cpu_seconds).transpose();
    let (before, ready) = (cpu()?, origin::expect(streams));
    let mut clients = Vec::new();
    for _ in 0..streams {
        clients
            .push_mut(Client::through(bench, contender)?)
            .request("prepared/blobs", size)?;
    }
    ready.wait();
    let start = Instant::now();
    std::thread::scope(|scope| {
        let readers: Vec<_> = clients
            .iter_mut()
            .map(|client| scope.spawn(|| client.finish(size)))
            .collect();
        readers
            .into_iter()
            .try_for_each(|reader| reader.join().map_err(|_| anyhow!("a client panicked"))?)
    })?;
    Ok((
        start.elapsed().as_secs_f64(),
        cpu()?.zip(before).map(|(after, before)| after - before),
    ))
}
