//! What the cache costs a first pull, and how fast and how cheaply it serves.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::Result;
use serde_json::{Value, json};
use xtask::{
    check, cmd,
    cmd::Run,
    oci::Image,
    rig::{Containerd, Pair, REGISTRY, Registry, Towline, clients, http::ask, scratch},
    sha256,
};

use crate::{
    contender::{Proxy, interleave},
    context::Bench,
    pulls,
    report::Report,
    table::{Table, Target},
    units::MIB,
};

/// A second replica, which is stopped for the outage, and one without TLS.
const LOST: &str = "10.99.0.2:5002";
const PLAIN: &str = "10.99.0.2:5001";
const OCI: &str = "accept: application/vnd.oci.image.manifest.v1+json";

struct Nodes<'a> {
    bench: &'a Bench,
    certificate: Pair,
}

impl Nodes<'_> {
    /// Starts a towline whose route has this `port`. A `cache` is its folder, its size and the ports of its peers' routes.
    fn start(
        &self,
        port: u16,
        upstream: &str,
        cache: Option<(&Path, &str, &[u16])>,
    ) -> Result<Towline> {
        let mut config =
            json!({ "routes": [{ "port": port, "upstream": upstream, "holdTimeout": "1s" }] });
        if let Some((dir, size, peers)) = cache {
            let address = |port: &u16| format!("10.99.0.1:{}", port - 20_000);
            let (peers, Pair { cert, key }): (Vec<_>, _) = (
                peers.iter().chain([&port]).map(address).collect(),
                &self.certificate,
            );
            config["cache"] = json!({ "dir": dir, "size": size, "listen": address(&port), "peers": peers, "tls": { "certFile": cert, "keyFile": key } });
        }
        let mut command = Towline::command(&self.bench.binary, "run")?;
        command
            .words("--redirect ebpf --admin-listen 127.0.0.1:0 --config")
            .arg(scratch::file("config.yaml", config.to_string())?);
        let towline = Towline::start(command.env("SSL_CERT_FILE", &self.bench.ca.cert))?;
        if let Some((dir, ..)) = cache {
            towline.until(20, "the cache's folder", || {
                check!(dir.join("v1/objects").exists())
            })?;
        }
        Ok(towline)
    }
}

pub fn measure(bench: &Bench, report: &mut Report) -> Result<()> {
    let nodes = Nodes {
        bench,
        certificate: Pair::authority("cache")?,
    };
    let (registry, image) = (
        Registry::new()?,
        Image::random(&scratch::folder("image")?, 1, &[250 * MIB / 8; 8])?,
    );
    registry.store(&[("bench:1", &image)])?;
    let secure = registry.clone().tls(&bench.server);
    let _replicas = [
        secure.start(&bench.rig.far, REGISTRY)?,
        registry.start(&bench.rig.far, PLAIN)?,
    ];
    let (containerd, rounds, upstream) = (
        Containerd::start()?,
        bench.pick(3, 11),
        format!("https://{REGISTRY}"),
    );
    let pull = |port: u16| {
        pulls::time_once(
            &containerd,
            &format!("127.0.0.1:{port}"),
            "--plain-http",
            &["bench:1".into()],
        )
    };
    let without = nodes.start(31000, &upstream, None)?;

    // A peer without room copies nothing, and so takes none of the two cores.
    let peer_cache = (&*scratch::folder("cache")?, "1M", &[31001][..]);
    let peer = nodes.start(31002, &upstream, Some(peer_cache))?;
    let mut table = Table::start("A first pull of 250 MiB in 8 layers".into(), "s");
    interleave(rounds, &["without", "with the cache"], |&name| {
        let folder = scratch::folder("cache")?;
        let cold = (name != "without")
            .then(|| nodes.start(31001, &upstream, Some((&folder, "1Gi", &[31002]))))
            .transpose()?;
        table.add(name, pull(if cold.is_some() { 31001 } else { 31000 })?);
        if let Some(cold) = cold {
            await_copy(&cold, &image)?;
        }
        Ok(fs::remove_dir_all(folder)?)
    })?;
    report.add(table, &[Target::at_most("with the cache", 1.1, "without")]);
    drop(peer);

    // The second node has no room, and so takes all from the first.
    let (lost, folder) = (
        secure.start(&bench.rig.far, LOST)?,
        scratch::folder("cache")?,
    );
    let keeper = nodes.start(
        31001,
        &format!("https://{LOST}"),
        Some((&folder, "1Gi", &[31002])),
    )?;
    let newcomer = nodes.start(
        31002,
        &format!("https://{LOST}"),
        Some((&scratch::folder("cache")?, "1M", &[31001])),
    )?;
    pull(31001)?;
    await_copy(&keeper, &image)?;
    let plain = nodes.start(31003, &format!("http://{PLAIN}"), None)?;
    let _running = cpu(
        report,
        rounds,
        &image,
        [
            ("own disk", keeper, 31001),
            ("TLS registry", without, 31000),
            ("plain registry", plain, 31003),
        ],
    )?;

    drop(lost);
    pull(31002)?;
    let mut table = Table::start("The same pull in an outage, after the hold".into(), "s");
    interleave(
        rounds,
        &[("healthy", 31000), ("from a peer", 31002)],
        |&(name, port)| {
            table.add(name, pull(port)?);
            Ok(())
        },
    )?;
    anyhow::ensure!(
        newcomer.metric("cache_bytes_total")? > image.size(),
        "the pull did not come from the peer"
    );
    report.add(table, &[Target::at_most("from a peer", 1.25, "healthy")]);
    memory(&nodes, report)
}

/// Fails with the daemon's warnings, as when less than a fifth of the disk is free and the cache keeps nothing.
fn await_copy(towline: &Towline, image: &Image) -> Result<()> {
    towline.until(60, "the cache to hold the image", || {
        let status = towline.status()?;
        check!(
            status["cache"]["used"].as_u64() > Some(image.size()),
            "warnings: {}",
            status["warnings"]
        )
    })
}

/// Returns the daemons, which have moved into cgroups of their own.
fn cpu(
    report: &mut Report,
    rounds: usize,
    image: &Image,
    daemons: [(&'static str, Towline, u16); 3],
) -> Result<Vec<Proxy>> {
    let account = |(name, towline, port): (_, Towline, _)| {
        anyhow::Ok((name, Proxy::account(towline.into())?, port))
    };
    let daemons = daemons
        .into_iter()
        .map(account)
        .collect::<Result<Vec<_>>>()?;
    let mut table = Table::start("CPU for a blob".into(), "s/GiB");
    interleave(rounds, &daemons, |(name, proxy, port)| {
        ask(
            &format!("127.0.0.1:{port}"),
            &format!("HEAD /v2/bench/manifests/1\n{OCI}"),
        )?
        .expect(200)?;
        let mut curl = cmd::words("curl -fsS");
        for (digest, _) in (0..4).flat_map(|_| &image.layers) {
            curl.words(&format!(
                "-o /dev/null http://127.0.0.1:{port}/v2/bench/blobs/{digest}"
            ));
        }
        let before = proxy.cpu_seconds()?;
        clients::without_proxy(&mut curl).run()?;
        table.add(
            name,
            (proxy.cpu_seconds()? - before) / (4 * image.size()) as f64 * (1024 * MIB) as f64,
        );
        Ok(())
    })?;
    report.add(
        table,
        &["TLS registry", "plain registry"].map(|peer| Target::at_most("own disk", 1.0, peer)),
    );
    Ok(daemons.into_iter().map(|(_, proxy, _)| proxy).collect())
}

fn memory(nodes: &Nodes, report: &mut Report) -> Result<()> {
    let mut table = Table::start("Peak memory with the cache".into(), "MiB");
    for (name, count) in [("empty", 0), ("10,000 images", 10_000)] {
        let folder = stocked_folder(count)?;
        let towline = nodes.start(
            31004,
            &format!("http://{PLAIN}"),
            Some((&folder, "10Gi", &[])),
        )?;
        towline.until(120, "the records and the files", || {
            let cache = towline.status()?["cache"].take();
            check!(
                cache["images"] == count && cache["used"].as_u64() >= Some(count * 16 * 8192),
                "{cache}"
            )
        })?;
        // The first plan follows within a second.
        std::thread::sleep(std::time::Duration::from_secs(3));
        let status = fs::read_to_string(format!("/proc/{}/status", towline.pid()))?;
        let peak = status.lines().find_map(|line| {
            line.strip_prefix("VmHWM:")?
                .trim_end_matches("kB")
                .trim()
                .parse::<f64>()
                .ok()
        });
        table.add(name, peak.unwrap_or(f64::NAN) / 1024.0);
        drop(towline);
        fs::remove_dir_all(folder)?;
    }
    report.add(table, &[]);
    Ok(())
}

/// A cache's folder with the records of `count` tagged images of 15 blobs each, and an empty file for each object.
fn stocked_folder(count: u64) -> Result<PathBuf> {
    let (folder, mut buckets) = (
        scratch::folder("cache")?,
        BTreeMap::<String, Vec<Value>>::new(),
    );
    let (objects, records) = (folder.join("v1/objects"), folder.join("v1/records"));
    [&objects, &records]
        .into_iter()
        .try_for_each(fs::create_dir_all)?;
    for number in 0..count {
        let digests: Vec<_> = (0..16)
            .map(|part| sha256(format!("{number} {part}").as_bytes()))
            .collect();
        let listed: Vec<_> = digests
            .iter()
            .map(|digest| json!({ "digest": digest, "size": 0 }))
            .collect();
        let image = json!({ "repository": digests[0], "manifest": listed[0], "mediaType": "ociManifest", "listed": { "blobs": listed[1..] } });
        let own = [
            ("manifest", &digests[0], json!({ "manifest": image })),
            ("tag", &digests[0], json!({ "means": digests[0] })),
        ];
        for (kind, id, fact) in digests[1..]
            .iter()
            .map(|id| ("blob", id, json!("served")))
            .chain(own)
        {
            let record =
                json!({ "kind": kind, "id": id, "counter": 1, "used": number, "fact": fact });
            buckets.entry(id[..2].into()).or_default().push(record);
        }
        digests
            .iter()
            .try_for_each(|digest| fs::write(objects.join(digest), ""))?;
    }
    for (bucket, list) in buckets {
        fs::write(
            records.join(format!("{bucket}.json")),
            json!(list).to_string(),
        )?;
    }
    Ok(folder)
}
