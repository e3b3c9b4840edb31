//! CPU per GiB and throughput, on large blobs, for each of the four paths.

use std::time::Instant;

use anyhow::{Result, anyhow};

use crate::{
    Bench, cipher,
    client::Client,
    contender::{Contender, PEERS, interleave},
    floor::SPLICE_LOOP,
    origin,
    report::{Report, Table, Target},
    setup::{Setup, Sides, Tuning},
};

pub const GIB: usize = 1 << 30;

struct Load {
    name: &'static str,
    streams: usize,
    total: usize,
    rounds: usize,
    /// `None` if the link is as fast as the machine.
    rate: Option<&'static str>,
}

pub fn measure(bench: &Bench, report: &mut Report) -> Result<()> {
    let mut ciphers = Table::start("Cipher alone, AES-128-GCM".into(), "s/GiB");
    interleave(bench.pick(1, 3), &[()], |()| {
        ciphers.add("ring", cipher::ring()?);
        ciphers.add("OpenSSL", cipher::openssl()?);
        Ok(())
    })?;
    report.add(ciphers, &[Target::ratio("ring", "OpenSSL")]);

    let loads = [
        Load {
            name: "1 stream",
            streams: 1,
            total: bench.pick(GIB / 4, GIB / 2),
            rounds: bench.pick(3, 9),
            rate: None,
        },
        Load {
            name: "8 streams at 1 Gbit/s",
            streams: 8,
            total: GIB / 8,
            rounds: 3,
            rate: Some("1gbit"),
        },
    ];
    for sides in Sides::ALL {
        let names = ["socat", "nginx", "HAProxy", "towline", SPLICE_LOOP];
        let mut contenders =
            Contender::start_pinned(bench, &names[..4], Setup::new(sides, Tuning::Cpu))?;
        contenders.extend(Contender::start_pinned(
            bench,
            &names[4..],
            Setup::new(Sides::PLAIN, Tuning::Cpu),
        )?);
        for load in &loads[..bench.pick(1, 2)] {
            compare(bench, report, &contenders, sides, load)?;
        }
    }
    Ok(())
}

fn compare(
    bench: &Bench,
    report: &mut Report,
    contenders: &[Contender],
    sides: Sides,
    load: &Load,
) -> Result<()> {
    let _shaped = load.rate.map(|rate| bench.rig.shape(rate)).transpose()?;
    let case = format!("{}, {}", sides.name(), load.name);
    let mut cpu = Table::start(format!("CPU, {case}"), "s/GiB");
    let mut speed = Table::new(format!("Throughput, {case}"), "GiB/s");
    let gibibytes = load.total as f64 / GIB as f64;
    let ciphers = f64::from(u8::from(sides.registry_tls) + u8::from(sides.runtime_tls));
    interleave(load.rounds, contenders, |contender| {
        let before = contender.cpu_seconds()?;
        let seconds = transfer(contender, load.streams, load.total / load.streams)?;
        let cost = (contender.cpu_seconds()? - before) / gibibytes;
        if contender.name == SPLICE_LOOP {
            cpu.add("floor", cost + ciphers * cipher::ring()?);
        } else {
            cpu.add(contender.name, cost);
            speed.add(contender.name, gibibytes / seconds);
        }
        Ok(())
    })?;
    let bound = if sides == Sides::PLAIN { 0.9 } else { 0.5 };
    let best = cpu.lowest(&PEERS);
    report.add(
        cpu,
        &[
            Target::at_most("towline", bound, best),
            Target::at_most("towline", 1.25, "floor"),
        ],
    );
    if load.rate.is_none() {
        let best = speed.highest(&PEERS);
        report.add(speed, &[Target::at_least("towline", 1.0, best)]);
    }
    Ok(())
}

/// The seconds from the first byte to the last.
pub fn transfer(contender: &Contender, streams: usize, size: usize) -> Result<f64> {
    let ready = origin::expect(streams);
    let mut clients = Vec::new();
    for _ in 0..streams {
        clients
            .push_mut(Client::through(contender)?)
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
    Ok(start.elapsed().as_secs_f64())
}
