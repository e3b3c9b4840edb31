//! What writes cost.

use std::{process::Command, time::Instant};

use anyhow::{Context, Result, ensure};
use xtask::{
    cmd,
    cmd::Run,
    noise,
    rig::{REGISTRY, Registry, clients, scratch},
    sha256,
};

use crate::{
    client::Client,
    contender::{Contender, PEERS, interleave},
    context::Bench,
    report::Report,
    setup::{Setup, Sides, Tuning},
    table::{Table, Target},
    units::GIB,
};

pub fn measure(bench: &Bench, report: &mut Report) -> Result<()> {
    small_requests(bench, report)?;
    for (sides, registry) in [(Sides::PLAIN, "plain"), (Sides::TLS_REGISTRY, "TLS")] {
        let names = ["socat", "nginx", "HAProxy", "towline"];
        let contenders = Contender::start_pinned(bench, &names, Setup::new(sides, Tuning::Cpu))?;
        let mut cpu = Table::start(
            format!("CPU, a large push, to a {registry} registry"),
            "s/GiB",
        );
        interleave(bench.pick(3, 7), &contenders, |contender| {
            let before = contender.cpu_seconds()?;
            Client::through(contender)?.push(GIB / 2)?;
            cpu.add(contender.name, 2.0 * (contender.cpu_seconds()? - before));
            Ok(())
        })?;
        let best = cpu.lowest(&PEERS);
        report.add(cpu, &[Target::at_most("towline", 1.0, best)]);
    }
    Ok(())
}

/// curl writes a manifest to Distribution and reads it back, over and over on one connection.
fn small_requests(bench: &Bench, report: &mut Report) -> Result<()> {
    const PAIRS: usize = 200;
    let _registry = Registry::new()?
        .tls(&bench.server)
        .start(&bench.rig.far, REGISTRY)?;
    let setup = Setup {
        registry: REGISTRY,
        ..Setup::new(Sides::TLS_REGISTRY, Tuning::Latency)
    };
    let start = |name| Contender::start(bench, name, setup);
    let contenders = [start("direct")?, start("nginx")?, start("towline")?];
    let manifest = scratch::file("manifest.json", store_config(bench)?)?;
    let mut time = Table::start(
        format!("{PAIRS} small writes and reads on one connection"),
        "s",
    );
    interleave(bench.pick(3, 9), &contenders, |contender| {
        let scheme = if contender.ca.is_some() {
            "https"
        } else {
            "http"
        };
        let read = format!(
            "url = {scheme}://{}/v2/app/manifests/1\ncacert = {}\nhttp1.1\nfail\nsilent\nheader = \"accept: {MEDIA_TYPE}\"",
            contender.address,
            bench.ca.cert.display(),
        );
        let write = format!(
            "{read}\nrequest = PUT\ndata-binary = @{}\nheader = \"content-type: {MEDIA_TYPE}\"",
            manifest.display()
        );
        let requests = scratch::file(
            "requests",
            [write.as_str(), &read].repeat(PAIRS).join("\nnext\n"),
        )?;
        let began = Instant::now();
        let answers = curl(bench).arg("--config").arg(requests).run()?;
        time.add(contender.name, began.elapsed().as_secs_f64());
        ensure!(answers.matches("schemaVersion").count() == PAIRS);
        Ok(())
    })?;
    report.add(time, &[Target::at_most("towline", 1.15, "direct")]);
    Ok(())
}

const MEDIA_TYPE: &str = "application/vnd.oci.image.manifest.v1+json";

fn curl(bench: &Bench) -> Command {
    let mut curl = cmd!("curl", "-fsS", "--fail-early", "--cacert", bench.ca.cert);
    clients::without_proxy(&mut curl);
    curl
}

/// Stores a blob, and returns a manifest that has it as its config.
fn store_config(bench: &Bench) -> Result<String> {
    let config = noise(1, 100);
    let digest = format!("sha256:{}", sha256(&config));
    let head = curl(bench)
        .words(&format!(
            "-i -X POST https://{REGISTRY}/v2/app/blobs/uploads/"
        ))
        .run()?;
    let location = head
        .lines()
        .find_map(|line| line.strip_prefix("location: "))
        .context("no upload")?;
    curl(bench)
        .arg("-T")
        .arg(scratch::file("config", &config)?)
        .arg(format!("{location}&digest={digest}"))
        .run()?;
    let config = serde_json::json!({ "mediaType": "application/vnd.oci.image.config.v1+json", "digest": digest, "size": 100 });
    Ok(serde_json::json!({ "schemaVersion": 2, "mediaType": MEDIA_TYPE, "config": config, "layers": [] }).to_string())
}
