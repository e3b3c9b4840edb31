//! `parallelRanges`, against an origin that limits each connection.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    time::{Duration, Instant},
};

use anyhow::Result;
use serde_json::json;
use xtask::rig::{REGISTRY, ROUTED, Registry};

use crate::{
    context::Bench,
    pulls::{route, store, time},
    report::Report,
    table::{Table, Target},
    units::MIB,
};

/// The limit on one connection in MB/s, as of an object store.
const RATE: f64 = 50.0;

pub fn measure(bench: &Bench, report: &mut Report) -> Result<()> {
    let (registry, size) = (Registry::new()?.tls(&bench.server), bench.pick(96, 1024));
    let images = store(&registry, 3, 1, &[size * MIB])?;
    let _registry = registry.start(&bench.rig.far, REGISTRY)?;
    let listener = bench
        .rig
        .far
        .run(|| Ok(TcpListener::bind("10.99.0.4:0")?))?;
    let limited = listener.local_addr()?.to_string();
    let relay = move || {
        listener
            .incoming()
            .flatten()
            .try_for_each(|tcp| throttle(tcp, RATE))
    };
    bench.rig.far.run(|| Ok(std::thread::spawn(relay)))?;
    let entry = json!({ "upstream": format!("https://{limited}"), "tls": { "caFile": bench.ca.cert }, "parallelRanges": 4 });
    let _towline = route(&bench.binary, entry)?;

    let mut table = Table::start(
        format!("parallelRanges: 4, {size} MiB at {RATE} MB/s each"),
        "s",
    );
    let tls = format!("--tlscacert {}", bench.ca.cert.display());
    // Without the limit, a pull takes as long as containerd needs to hash, store and unpack.
    let ways = [
        ("direct", &*limited, &*tls),
        ("towline", ROUTED, "--plain-http"),
        ("unlimited", REGISTRY, &*tls),
    ];
    time(&mut table, bench.pick(1, 3), &ways, &images)?;
    report.add(
        table,
        &[
            Target::at_most("towline", 1.1, "unlimited"),
            Target::ratio("towline", "direct"),
        ],
    );
    Ok(())
}

/// Relays a connection to the registry at `rate` MB/s. An idle one saves up 10 ms at most.
fn throttle(mut client: TcpStream, rate: f64) -> Result<()> {
    let mut server = TcpStream::connect(REGISTRY)?;
    client.set_nodelay(true).and(server.set_nodelay(true))?;
    let (mut from_client, mut to_server) = (client.try_clone()?, server.try_clone()?);
    std::thread::spawn(move || {
        let _ = std::io::copy(&mut from_client, &mut to_server);
        to_server.shutdown(Shutdown::Both)
    });
    std::thread::spawn(move || -> Result<()> {
        let (mut buffer, mut due) = (vec![0; 128 << 10], Instant::now());
        while let len @ 1.. = server.read(&mut buffer)? {
            let earliest = Instant::now()
                .checked_sub(Duration::from_millis(10))
                .unwrap_or(due);
            due = due.max(earliest) + Duration::from_secs_f64(len as f64 / (rate * 1e6));
            std::thread::sleep(due.saturating_duration_since(Instant::now()));
            client.write_all(&buffer[..len])?;
        }
        Ok(client.shutdown(Shutdown::Both)?)
    });
    Ok(())
}
