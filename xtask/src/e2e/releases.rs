//! Upgrades in place from the earlier releases, while pulls go on.

use std::{fs, net::TcpListener, path::PathBuf};

use anyhow::{Context, Result, ensure};
use serde_json::json;
use xtask::{
    cluster::Machine,
    cmd,
    cmd::Run,
    expect_text,
    rig::{http::Script, scratch},
    static_build, tools,
};

use super::{
    images::{self, Images},
    objects,
    output::shown,
    world::World,
};
use crate::dist;

/// The commits that stored format 1 and format 2.
const FORMAT_1: &str = "a20579b";
const FORMAT_2: &str = "3d31485";

pub fn run(images: &Images) -> Result<()> {
    let node = images.node(Machine::Confined, "nftables", true);
    for (commit, flags) in [
        (FORMAT_2, "--redirect ebpf"),
        (FORMAT_2, "--redirect bind"),
        (FORMAT_1, ""),
    ] {
        let old = release(commit)?;
        World::with(images, &[node.clone(), node.clone()], |world| {
            world.deploy_registry()?;
            world.await_images()?;
            let install = format!("{} {flags}", old_flags(world, commit)?);
            world.control.command(&old, &install).run()?;
            if commit == FORMAT_2 {
                world.towline("status --cluster").run()?;
                world.towline("doctor --cluster").run()?;
                refuse_fewer_flags(world)?;
            }
            upgrade(
                world,
                &install,
                &format!("an upgrade from {commit} {flags}"),
            )
        })?;
    }
    World::with(images, &[node], refuse_to_stop_a_route)
}

/// The last release sent logins to a TLS registry's token service in the clear, if that was advertised so.
fn refuse_to_stop_a_route(world: &mut World) -> Result<()> {
    let listener = world
        .control
        .net
        .run(|| Ok(TcpListener::bind("10.77.0.1:5001")?))?;
    let _tokens = Script::serve(listener, |_, _, conn| {
        conn.reply("200 OK", r#"{"token":"t"}"#)
    })?;
    world.deploy_registry()?;
    world
        .control
        .kubectl("-n registry delete pod registry")
        .run()?;
    let variables = [
        ("REGISTRY_HTTP_TLS_CERTIFICATE", "/volume/crt"),
        ("REGISTRY_HTTP_TLS_KEY", "/volume/key"),
        ("REGISTRY_AUTH_SILLY_REALM", "http://10.77.0.1:5001/token"),
        ("REGISTRY_AUTH_SILLY_SERVICE", "registry"),
    ];
    let registry = objects::pod("registry/registry", "node1", images::REGISTRY);
    world.start(&objects::serving(
        registry,
        &variables,
        json!({ "secret": { "secretName": "tls" } }),
    ))?;
    world.await_images()?;
    let install = format!("install --airgap {}", world.config_flag()?);
    world.control.command(&release(FORMAT_2)?, &install).run()?;
    world.under_load("a refused upgrade", |world| {
        expect_text(
            &world.towline(&install).fails()?,
            &[
                "route 31999 works on node1 now, and would stop",
                "allowHttpRedirects",
            ],
        )
    })?;
    let mut values = world.values()?;
    values["routes"][0]["allowHttpRedirects"] = true.into();
    let values = scratch::file("values.json", values.to_string())?;
    let allowed = format!("install --airgap --values {}", values.display());
    world.under_load("the upgrade with the setting that it names", |world| {
        world.towline(&allowed).run()?;
        world.await_single_pods()
    })
}

/// An install with a CA, node trust and a proxy's password, and from format 2 on with a policy.
fn old_flags(world: &World, commit: &str) -> Result<String> {
    let mut routes = world.values()?["routes"].take();
    routes[0]["tls"]["caFile"] = json!(world.ca.cert);
    let with_password =
        json!({ "namespace": "default", "proxy": "http://ann:hunter2@proxy.invalid" });
    let config = scratch::file(
        "config.yaml",
        json!({ "routes": routes, "discover": [with_password] }).to_string(),
    )?;
    let install = format!(
        "install --airgap --node-trust-dir /etc/containers/certs.d --config {}",
        config.display()
    );
    if commit == FORMAT_1 {
        return Ok(install);
    }
    let policy = json!({ "networkPolicy": { "enabled": true, "namespace": "registry", "nodeCIDRs": ["10.77.0.0/24"] } });
    Ok(format!(
        "{install} --values {}",
        scratch::file("values.yaml", policy.to_string())?.display()
    ))
}

fn refuse_fewer_flags(world: &World) -> Result<()> {
    for install in ["install", "install --preset zarf --airgap"] {
        expect_text(
            &world.towline(install).fails()?,
            &[
                "would be lost",
                "routes[31999]",
                "networkPolicy",
                "all of its flags once more",
            ],
        )?;
    }
    shown(
        "with fewer flags than the old install had, the upgrade is refused with a list of what would go",
    );
    Ok(())
}

fn upgrade(world: &mut World, install: &str, what: &str) -> Result<()> {
    let identity = |world: &World| {
        let certificate =
            world.nodes[0].sh("cat /etc/containers/certs.d/127.0.0.1:31999/towline.crt")?;
        anyhow::Ok((
            certificate,
            world.control.get("-n towline daemonset towline")?["metadata"]["uid"].take(),
        ))
    };
    let before = identity(world)?;
    world.under_load(what, |world| {
        world.towline(install).run()?;
        world.await_single_pods()
    })?;
    ensure!(
        identity(world)? == before,
        "the DaemonSet or the node's certificate was replaced"
    );
    let public = world.control.get("-n towline configmaps")?.to_string();
    ensure!(
        !public.contains("hunter2"),
        "the proxy's password is in a ConfigMap"
    );
    world.towline("doctor --cluster").run()?;
    expect_text(
        &world.towline("install").outcome(&[])?.text(),
        &["No setting changes", "ready on 2 nodes"],
    )?;
    shown("it upgraded in place, kept the node's certificate, and stored the settings");
    Ok(())
}

/// A release's static binary, built from this repository's history.
fn release(commit: &str) -> Result<PathBuf> {
    let binary = tools::cache()?.join(format!("towline-{commit}"));
    if !binary.exists() {
        let source = scratch::folder("release")?;
        let archive = source.with_extension("tar");
        let mut export = cmd!("git", "archive", "--output", archive, commit);
        export
            .current_dir(xtask::root())
            .run()
            .context("this scenario needs the repository's history")?;
        cmd!("tar", "-xf", archive, "-C", source).run()?;
        static_build::write_program(&binary, &dist::binary::released(&source)?)?;
        fs::remove_dir_all(source)?;
    }
    Ok(binary)
}
