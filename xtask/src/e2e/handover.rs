//! From `towline install` to Helm, while pulls go on.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use xtask::{cluster::Machine, cmd::Run, expect_text, rig::scratch};

use super::{chart, images::Images, objects, output::shown, world::World};

pub fn to_helm(images: &Images) -> Result<()> {
    let node = images.node(Machine::Confined, "nftables", false);
    World::with(images, &[node.clone(), node], |world| {
        world.deploy_registry()?;
        world.await_images()?;
        install_with_everything(world)?;
        let control = &world.control;
        world.start(&objects::pod(
            "default/user",
            "node1",
            "127.0.0.1:31999/app:1",
        ))?;

        let values = scratch::file("values.json", world.values()?.to_string())?;
        let chart = xtask::root().join("deploy/chart");
        let helm_install = |release: &str| {
            format!(
                "install {release} {} --namespace towline --values {}",
                chart.display(),
                values.display()
            )
        };
        for flags in ["", "--take-ownership"] {
            let said = control
                .helm(&format!("{} {flags}", helm_install("towline")))
                .fails()?;
            expect_text(&said, &["another release name"])?;
        }
        expect_text(
            &control
                .helm("uninstall towline --namespace towline")
                .fails()?,
            &["not found"],
        )?;
        expect_text(&world.towline("uninstall").fails()?, &["--force"])?;
        shown(
            "Helm refuses to take install's DaemonSet, names the way, and so has nothing to delete",
        );

        world.under_load("from `towline install` to Helm", |world| {
            world
                .control
                .helm(&format!("{} --wait", helm_install("towline-helm")))
                .run()?;
            world
                .control
                .kubectl("-n towline rollout status daemonset/towline-helm")
                .run()?;
            expect_text(
                &world.towline("uninstall").outcome(&[])?.text(),
                &["towline/towline-helm takes over", "kept Namespace"],
            )?;
            world.await_single_pods()
        })?;
        let left = world.control.kubectl("get -A -o name --selector towline/installation daemonsets,secrets,configmaps,networkpolicies,prometheusrules").run()?;
        ensure!(left.is_empty(), "{left}");
        world.towline("status --cluster").run().map(drop)
    })
}

/// An air-gapped install with what once needed Helm.
fn install_with_everything(world: &World) -> Result<()> {
    let control = &world.control;
    chart::define_monitoring(control)?;
    let client = world.ca.issue("")?;
    let mut routes = world.values()?["routes"].take();
    routes[0]["tls"] =
        json!({ "caFile": world.ca.cert, "certFile": client.cert, "keyFile": client.key });
    let behind_proxy = json!({ "port": 32000, "upstream": "https://registry.invalid", "proxy": "http://ann:hunter2@proxy.invalid" });
    routes
        .as_array_mut()
        .context("no routes")?
        .push(behind_proxy);
    let values = json!({
        "metrics": { "podMonitor": true, "rules": true, "dashboard": true },
        "networkPolicy": { "enabled": true, "namespace": "registry", "nodeCIDRs": ["10.77.0.0/24"] },
        "proxy": { "http": "http://ann:hunter2@proxy.invalid" },
    });
    let mut install = world
        .towline("install --airgap --set resources.limits.memory=300Mi --set seLinuxType=own_t");
    install.arg("--config").arg(scratch::file(
        "config.yaml",
        json!({ "routes": routes }).to_string(),
    )?);
    install
        .arg("--values")
        .arg(scratch::file("values.yaml", values.to_string())?)
        .run()?;

    let public = control.get("-A --selector towline/installation daemonsets,podmonitors,prometheusrules,networkpolicies")?.to_string();
    expect_text(
        &public,
        &[
            "300Mi",
            "own_t",
            "PodMonitor",
            "TowlineDown",
            "10.77.0.0/24",
        ],
    )?;
    let public = public + &control.get("-n towline configmaps")?.to_string();
    ensure!(
        !public.contains("hunter2") && !public.contains("PRIVATE KEY"),
        "a secret is in the open"
    );
    let metrics = world.nodes[1].sh("curl -fsS http://10.77.0.11:9732/metrics")?;
    expect_text(
        &metrics,
        &[r#"route="31999",role="client""#, r#"route="32000""#],
    )?;
    world.expect_pulls(31999, "after an air-gapped install with metrics, alerts, a policy, a client certificate and a proxy's password")
}
