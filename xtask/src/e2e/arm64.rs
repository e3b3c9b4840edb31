//! The arm64 build, under qemu-user, and an install for a cluster of both architectures.

use std::fs;

use anyhow::{Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use xtask::{
    cluster::bare,
    cmd,
    cmd::Run,
    expect_text,
    rig::{
        Containerd, FAR_NAMES, Pair, REGISTRY, ROUTED, Registry, Rig, Towline, clients, scratch,
    },
    tools,
};

use super::{
    images::Images,
    output::shown,
    stage::{Stage, ZARF},
};

const QEMU: &str = "qemu-aarch64-static";

pub fn run(images: &Images) -> Result<()> {
    tools::debian(&[(QEMU, "qemu-user-static")])?;
    let launched = mixed_cluster(images)?;
    for architecture in ["amd64", "arm64"] {
        let inspect = format!(
            "--override-arch {architecture} inspect oci-archive:{}",
            images.dist.archive.display()
        );
        expect_text(
            &clients::skopeo(&inspect).run()?,
            &[&format!(r#""Architecture": "{architecture}""#)],
        )?;
    }
    shown("the image archive holds both architectures");

    // On a thread of its own, since the rig moves it into a namespace.
    std::thread::scope(|scope| scope.spawn(|| pull(images, &launched)).join())
        .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}

/// Installs for bare nodes of both kinds, and returns what the arm64 launcher makes of its payload.
fn mixed_cluster(images: &Images) -> Result<std::path::PathBuf> {
    let stage = Stage::start(images)?;
    let control = &stage.control;
    bare::set_nodes(control, 2, &json!({}))?;
    for (node, architecture) in [("bare1", "amd64"), ("bare2", "arm64")] {
        control
            .kubectl(&format!(
                "label --overwrite node {node} kubernetes.io/arch={architecture}"
            ))
            .run()?;
        let patch = json!({ "status": { "nodeInfo": { "architecture": architecture } } });
        control
            .kubectl(&format!(
                "patch node {node} --subresource status --patch {patch}"
            ))
            .run()?;
    }
    stage.refuses(&format!("{ZARF} --airgap"), &["bare2 is arm64", "--binary"])?;
    let arm64 = images.dist.binary.with_file_name("towline-arm64");
    let said = stage.install(&format!("{ZARF} --airgap --binary {}", arm64.display()))?;
    expect_text(
        &said,
        &[
            "on all amd64 nodes",
            "on all arm64 nodes",
            "ready on 2 nodes",
        ],
    )?;

    let pods = control.get("-n towline pods --field-selector spec.nodeName=bare2")?;
    ensure!(pods["items"].as_array().map(Vec::len) == Some(1));
    let spec = &pods["items"][0]["spec"];
    let payload = scratch::folder("payload")?;
    let volumes = spec["volumes"].as_array().into_iter().flatten();
    let sources = volumes
        .filter(|volume| volume["name"] == "payload")
        .filter_map(|volume| volume["projected"]["sources"].as_array());
    for name in sources
        .flatten()
        .filter_map(|source| source["configMap"]["name"].as_str())
    {
        let map = control.get(&format!("-n towline configmap {name}"))?;
        for (file, content) in map["binaryData"].as_object().into_iter().flatten() {
            let content = BASE64_STANDARD.decode(content.as_str().unwrap_or_default())?;
            xtask::static_build::write_program(&payload.join(file), &content)?;
        }
    }
    // The launcher's last step fails here, where only qemu can run what it has unpacked.
    let sha256 = spec["containers"][0]["command"]
        .get(1)
        .and_then(Value::as_str)
        .unwrap_or_default();
    let launched = payload.join("towline");
    cmd!(
        QEMU,
        payload.join("launcher"),
        sha256,
        payload,
        launched,
        "--version"
    )
    .outcome(&[])?;
    ensure!(fs::read(arm64)?.starts_with(&fs::read(&launched)?));
    shown(
        "one install serves both architectures, and the arm64 launcher unpacks its node's payload",
    );
    Ok(launched)
}

/// qemu-user has no `bpf()`, so this binds.
fn pull(images: &Images, binary: &std::path::Path) -> Result<()> {
    let rig = Rig::new()?;
    let ca = Pair::authority("Corp CA")?;
    let registry = Registry::new()?.tls(&ca.issue(FAR_NAMES)?);
    registry.store(&[("app:1", &images.app)])?;
    let _registry = registry.start(&rig.far, REGISTRY)?;
    let mut command = cmd!(QEMU, binary, "run", "--ca-file", ca.cert);
    command.words(&format!("--redirect bind --route 31999=https://{REGISTRY}"));
    let towline = Towline::start(Towline::confine(&mut command)?)?;
    expect_text(
        &Containerd::start()?
            .pull(&format!("{ROUTED}/app:1"))
            .run()?,
        &[&images.app.digest],
    )?;
    ensure!(towline.metric("response_bytes_total")? > images.app.size());
    shown("containerd pulls over TLS through the arm64 binary, under qemu-user");
    towline.stop()
}
