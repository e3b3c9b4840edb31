//! Five hundred nodes and fifty thousand pods, which are bare objects in the real API server.

use std::{
    net::TcpListener,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use xtask::{
    cluster::{ADDRESS, bare},
    cmd::Run,
    eventually, expect_text,
    rig::scratch,
    tools,
};

use super::{
    images::Images,
    objects,
    output::shown,
    stage::{Stage, ZARF},
};

const NODES: usize = 500;
const PODS: usize = 50_000;

/// The most memory that a cluster command may take, in MiB.
const MEMORY_BOUND: u64 = 300;

/// The most writes in one transaction that etcd takes by default.
const MAX_TRANSACTION: usize = 128;

pub fn run(images: &Images) -> Result<()> {
    let stage = Stage::start(images)?;
    let status = json!({
        "addresses": [{ "type": "InternalIP", "address": ADDRESS }],
        "daemonEndpoints": { "kubeletEndpoint": { "Port": 10250 } },
    });
    bare::set_nodes(&stage.control, NODES, &status)?;
    let said = stage.install(ZARF)?;
    expect_text(&said, &["ready on 500 nodes", "of 500 nodes"])?;
    ensure!(said.lines().count() < 100, "install said too much:\n{said}");

    let upgrade = || {
        stage
            .towline(&format!("{ZARF} --image mirror.invalid/towline:2"))
            .run()
    };
    let (_, at_once) = bare::with_kubelets(&stage.control, upgrade)?;
    ensure!(
        (10..=NODES / 10).contains(&at_once),
        "{at_once} pods started at a time"
    );
    shown(format_args!(
        "an upgrade of {NODES} nodes starts up to {at_once} pods at a time"
    ));

    let most = slow_kubelets(
        stage
            .control
            .net
            .run(|| Ok(TcpListener::bind((ADDRESS, 10250))?))?,
    );
    let outcome = stage
        .towline("doctor --cluster --output json")
        .outcome(&[])?;
    let report: Value = serde_json::from_str(&outcome.stdout)?;
    let findings = report["findings"].as_array().map_or(0, Vec::len);
    ensure!(
        outcome.code == Some(1) && report["nodes"] == NODES && findings < 10,
        "{report:.2000}"
    );
    expect_text(&outcome.stderr, &["Asking 500 nodes", "of 500"])?;
    expect_text(
        &stage.towline("status --cluster").fails()?,
        &["more: its pod cannot be asked"],
    )?;
    let most = most.load(SeqCst);
    ensure!((8..=32).contains(&most), "{most} nodes were asked at once");
    shown(format_args!(
        "doctor and status ask {most} nodes at a time, show progress and group what they find"
    ));
    add_pods(&stage)?;
    peak_memory(&stage, images)
}

/// Copies one pod, as the API server stored it, straight into etcd, which is far quicker than the API.
fn add_pods(stage: &Stage) -> Result<()> {
    let control = &stage.control;
    let names: Vec<_> = (0..30).map(|number| format!("SETTING_{number}")).collect();
    let variables: Vec<_> = names
        .iter()
        .map(|name| (name.as_str(), "a value of ordinary length"))
        .collect();
    let pod = objects::pod("default/app", "bare1", "127.0.0.1:31999/app:1");
    control.apply(&objects::serving(
        pod,
        &variables,
        json!({ "emptyDir": {} }),
    ))?;
    let mut pod = control.get("pod app --show-managed-fields")?;
    pod["metadata"]["resourceVersion"] = Value::Null;
    let mut copy = |number: usize| {
        let name = format!("app-{number}");
        let key = BASE64_STANDARD.encode(format!("/registry/pods/default/{name}"));
        (pod["metadata"]["uid"], pod["metadata"]["name"]) = (json!(name), json!(name));
        pod["spec"]["nodeName"] = format!("bare{}", number % NODES + 1).into();
        json!({ "requestPut": { "key": key, "value": BASE64_STANDARD.encode(pod.to_string()) } })
    };
    for first in (0..PODS).step_by(MAX_TRANSACTION) {
        let writes: Vec<_> = (first..PODS.min(first + MAX_TRANSACTION))
            .map(&mut copy)
            .collect();
        control
            .command(
                "curl".as_ref(),
                "-fsS --data-binary @- http://127.0.0.1:2379/v3/kv/txn",
            )
            .feed(json!({ "success": writes }).to_string().as_bytes())?;
    }
    eventually(600, "the last pod", || {
        control
            .get(&format!(
                "pods --field-selector metadata.name=app-{}",
                PODS - 1
            ))
            .map(drop)
    })
}

fn peak_memory(stage: &Stage, images: &Images) -> Result<()> {
    tools::debian(&[("time", "time")])?;
    for (command, sign) in [
        ("status --cluster", "of 500 nodes pass"),
        ("doctor --cluster", "of 500 nodes pass"),
        ("install --dry-run", "No setting changes"),
        ("uninstall --dry-run", "DaemonSet"),
    ] {
        let record = scratch::file("peak", "")?;
        let mut timed = stage
            .control
            .command("time".as_ref(), "--quiet --format %M --output");
        let outcome = timed
            .arg(&record)
            .arg(&images.dist.binary)
            .words(command)
            .outcome(&[])?;
        expect_text(&outcome.text(), &[sign])?;
        let peak = std::fs::read_to_string(record)?.trim().parse::<u64>()? / 1024;
        ensure!(peak < MEMORY_BOUND, "{command} took {peak} MiB");
        shown(format_args!("with {PODS} pods, {command} takes {peak} MiB"));
    }
    Ok(())
}

/// Takes connections, and hangs up on each after a moment. Returns the most that it had at a time.
fn slow_kubelets(listener: TcpListener) -> Arc<AtomicUsize> {
    let most = Arc::new(AtomicUsize::new(0));
    let record = most.clone();
    let open = Arc::new(AtomicUsize::new(0));
    thread::spawn(move || {
        for mut tcp in listener.incoming().flatten() {
            record.fetch_max(open.fetch_add(1, SeqCst) + 1, SeqCst);
            let open = open.clone();
            thread::spawn(move || {
                thread::sleep(Duration::from_millis(300));
                // Reading the hello makes the end a FIN, so that every node fails in the same words.
                let _ = std::io::Read::read(&mut tcp, &mut [0; 8192]);
                open.fetch_sub(1, SeqCst);
            });
        }
    });
    most
}
