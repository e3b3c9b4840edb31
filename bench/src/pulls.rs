//! How long real containerd takes to pull from real Distribution.

use std::{
    io::{Read, Write},
    net::{Shutdown, TcpListener, TcpStream},
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};
use xtask::{
    cmd::Run,
    oci::Image,
    rig::{Containerd, REGISTRY, ROUTED, Registry, Towline, scratch},
};

use crate::{
    Bench,
    contender::{Contender, interleave},
    report::{Report, Table, Target},
};

const MIB: usize = 1 << 20;

/// Limits on one connection in MB/s, standing for a near object store and a far one.
const CONNECTION_RATES: [f64; 2] = [50.0, 20.0];

#[derive(clap::Args)]
pub struct Own {
    /// Time only pulls, from your own registry at this URL
    #[arg(long, value_name = "URL", requires = "image")]
    registry: Option<String>,
    /// The image to pull from it, such as team/app:1
    #[arg(long, value_name = "NAME", requires = "registry")]
    image: Option<String>,
    /// Its CA
    #[arg(long, value_name = "FILE", requires = "registry")]
    ca_file: Option<PathBuf>,
    /// Its login, as user:password
    #[arg(long, env = "REGISTRY_LOGIN", hide_env_values = true)]
    login: Option<String>,
    /// The route's parallelRanges
    #[arg(long, value_name = "N", default_value = "1")]
    parallel_ranges: u16,
}

impl Own {
    pub fn is_given(&self) -> bool {
        self.registry.is_some()
    }
}

/// A name, the registry's address, and the options that `ctr` needs for it.
type Way<'a> = (&'static str, &'a str, &'a str);

/// Times pulls of all `images` at once, each from an empty store.
fn time(table: &mut Table, rounds: usize, ways: &[Way], images: &[String]) -> Result<()> {
    let containerd = Containerd::start()?;
    interleave(rounds, ways, |&(name, address, options)| {
        let references: Vec<_> = images
            .iter()
            .map(|image| format!("{address}/{image}"))
            .collect();
        let pull = |reference: &String| {
            // `--debug` turns off the progress display, whose 100 ms ticks would round times up.
            let arguments = format!("--debug images pull {options} {reference}");
            let outcome = containerd.ctr(&arguments).outcome(&[])?;
            // The command line may hold a password.
            (outcome.code == Some(0))
                .then_some(())
                .with_context(|| format!("{name}: {}", outcome.stderr.lines().last().unwrap_or("")))
        };
        let start = Instant::now();
        std::thread::scope(|scope| {
            let pulls: Vec<_> = references
                .iter()
                .map(|reference| scope.spawn(|| pull(reference)))
                .collect();
            pulls
                .into_iter()
                .try_for_each(|pull| pull.join().map_err(|_| anyhow!("a pull panicked"))?)
        })?;
        table.add(name, start.elapsed().as_secs_f64());
        containerd.forget(&references.join(" "))
    })
}

fn route(binary: &Path, mut route: Value) -> Result<Towline> {
    route["port"] = 31999.into();
    let config = scratch::file("config.yaml", json!({ "routes": [route] }).to_string())?;
    Towline::start(
        Towline::command(binary, "run")?
            .words("--redirect ebpf --admin-listen 127.0.0.1:0 --config")
            .arg(config),
    )
}

/// Stores `count` images with layers of these sizes, and returns their names.
fn store(registry: &Registry, seed: u64, count: u64, sizes: &[usize]) -> Result<Vec<String>> {
    let store = |seed| {
        let (name, image) = (
            format!("bench:{seed}"),
            Image::random(&scratch::folder("image")?, seed, sizes)?,
        );
        registry.store(&[(&name, &image)])?;
        std::fs::remove_dir_all(image.folder)?;
        Ok(name)
    };
    (seed..seed + count).map(store).collect()
}

pub fn images(bench: &Bench, report: &mut Report) -> Result<()> {
    let registry = Registry::new()?;
    let mut loads = vec![(
        "5 MiB",
        store(&registry, 1, 1, &[5 * MIB])?,
        bench.pick(5, 15),
    )];
    if !bench.quick {
        loads.push((
            "500 MiB in 8 layers",
            store(&registry, 2, 1, &[500 * MIB / 8; 8])?,
            5,
        ));
        loads.push(("one 1 GiB layer", store(&registry, 3, 1, &[1024 * MIB])?, 5));
        loads.push((
            "20 of 10 MiB at once",
            store(&registry, 4, 20, &[10 * MIB])?,
            5,
        ));
    }
    let _secure = registry
        .clone()
        .tls(&bench.server)
        .start(&bench.rig.far, REGISTRY)?;
    let proxies = [
        Contender::start(bench, "nginx", REGISTRY)?,
        Contender::start(bench, "towline", REGISTRY)?,
    ];
    let tls = format!("--tlscacert {}", bench.ca.cert.display());
    let ways = [
        ("direct", REGISTRY, &*tls),
        ("nginx", &proxies[0].address, "--plain-http"),
        ("towline", ROUTED, "--plain-http"),
    ];
    for (link, shaped) in [("fast link", false), ("1 Gbit/s", true)] {
        let _shaped = shaped.then(|| bench.rig.shape("1gbit")).transpose()?;
        for (load, images, rounds) in &loads {
            let mut table = Table::start(format!("Pull, {load}, {link}"), "s");
            time(
                &mut table,
                if shaped { rounds * 3 / 5 } else { *rounds },
                &ways,
                images,
            )?;
            let target = Target::at_most("towline", table.spread("direct"), "direct");
            report.add(table, &[if shaped { target.unbounded() } else { target }]);
        }
    }
    drop(proxies);

    let (address, (load, images, rounds)) = ("10.99.0.2:5001", &loads[bench.pick(0, 1)]);
    let _plain = registry.start(&bench.rig.far, address)?;
    let _towline = route(
        &bench.binary,
        json!({ "upstream": format!("http://{address}"), "mode": "direct" }),
    )?;
    let mut table = Table::start(format!("Pull, {load}, plain HTTP, mode: direct"), "s");
    time(
        &mut table,
        *rounds,
        &[
            ("direct", address, "--plain-http"),
            ("towline", ROUTED, "--plain-http"),
        ],
        images,
    )?;
    let target = Target::at_most("towline", table.spread("direct"), "direct");
    report.add(table, &[target]);
    Ok(())
}

pub fn parallel(bench: &Bench, report: &mut Report) -> Result<()> {
    let (registry, size) = (Registry::new()?.tls(&bench.server), bench.pick(96, 1024));
    let images = store(&registry, 3, 1, &[size * MIB])?;
    let _registry = registry.start(&bench.rig.far, REGISTRY)?;
    let tls = format!("--tlscacert {}", bench.ca.cert.display());
    for &rate in &CONNECTION_RATES[bench.pick(1, 0)..] {
        let listener = bench
            .rig
            .far
            .run(|| Ok(TcpListener::bind("10.99.0.4:0")?))?;
        let limited = listener.local_addr()?.to_string();
        let relay = move || {
            listener
                .incoming()
                .flatten()
                .try_for_each(|tcp| throttle(tcp, rate))
        };
        bench.rig.far.run(|| Ok(std::thread::spawn(relay)))?;
        let upstream = format!("https://{limited}");
        let _towline = route(
            &bench.binary,
            json!({ "upstream": upstream, "tls": { "caFile": bench.ca.cert }, "parallelRanges": 4 }),
        )?;
        let mut table = Table::start(
            format!("Pull, one {size} MiB layer, {rate} MB/s per connection, parallelRanges: 4"),
            "s",
        );
        // Without the limit, a pull takes as long as containerd needs to hash, store and unpack.
        let ways = [
            ("direct", &*limited, &*tls),
            ("towline", ROUTED, "--plain-http"),
            ("unlimited", REGISTRY, &*tls),
        ];
        time(&mut table, bench.pick(1, 3), &ways, &images)?;
        report.add(table, &[Target::at_most("towline", 0.35, "direct")]);
    }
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

/// This stays in the machine's network, to reach the registry. Only its own processes are redirected.
pub fn own(own: &Own, binary: &Path, report: &mut Report) -> Result<()> {
    let (url, image) = own
        .registry
        .as_ref()
        .zip(own.image.as_ref())
        .context("give --registry and --image")?;
    let (scheme, address) = url
        .trim_end_matches('/')
        .split_once("://")
        .context("--registry must start with https:// or http://")?;
    let mut entry = json!({ "upstream": url, "parallelRanges": own.parallel_ranges });
    let login = own
        .login
        .as_ref()
        .map(|login| format!("--user {login}"))
        .unwrap_or_default();
    let plain = format!("{login} --plain-http");
    let mut direct = if scheme == "http" {
        plain.clone()
    } else {
        login
    };
    if let Some(ca) = &own.ca_file {
        entry["tls"] = json!({ "caFile": std::path::absolute(ca)? });
        direct = format!("{direct} --tlscacert {}", ca.display());
    }
    let _towline = route(binary, entry)?;
    let mut table = Table::start(format!("Pull, {image}"), "s");
    time(
        &mut table,
        5,
        &[("direct", address, &direct), ("towline", ROUTED, &plain)],
        std::slice::from_ref(image),
    )?;
    let target = Target::at_most("towline", table.spread("direct"), "direct");
    report.add(table, &[target]);
    Ok(())
}
