//! Zarf's proxy mode, replayed: encrypted pulls, Zarf's changes of certificates, ports and mode, and the cases in
//! which towline has to leave the port to socat.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use xtask::{
    check,
    cluster::{Machine, Spec},
    cmd::Run,
    eventually, expect_text,
    rig::Pair,
};

use super::{
    capture::Capture,
    components,
    images::{self, Images},
    output::shown,
    world::{OVN, World},
    zarf_proxy_replay::{self as zarf, LOGIN, Setup, Tls},
};

/// A node under the OVN imitation for CRI-O, and otherwise under nftables.
pub fn node(images: &Images) -> Spec {
    let proxy = if images.runtime.is_cri_o() {
        OVN
    } else {
        "nftables"
    };
    images.bare_node(Machine::Confined, proxy, images::PAUSE)
}

pub fn run(images: &Images) -> Result<()> {
    let mut node = node(images);
    node.images.push(images.injector.clone());
    World::with(images, &[node.clone(), node], |world| {
        (world.pause, world.pull) = (0.2, images.pull_script("127.0.0.1:5000/app:1", LOGIN));
        world.await_images()?;
        world.towline("install --preset zarf --airgap").run()?;
        world.await_routes(&[])?;
        expect_least_permissions(world)?;

        let capture = Capture::start(&world.control)?;
        let first_ca = zarf::init(world, Setup::DEFAULT)?;
        zarf::run_workloads(world, 5000)?;
        expect_served(world)?;
        check_of_getting_started(world)?;
        let ca = rotate(world, Tls::ServerOnly)?;
        capture.expect_encrypted(LOGIN)?;
        replaced_ca_is_refused(world, &first_ca, &ca)?;
        demanded_certificate(world)?;

        if images.runtime.is_cri_o() {
            cri_o_without_the_grant(world)?;
        } else {
            only_socat_reaches_the_registry(world)?;
            without_the_grant(world)?;
        }
        components::run(world)?;
        other_ports_and_mode(world)
    })
}

fn expect_least_permissions(world: &World) -> Result<()> {
    for (request, expected) in [
        ("watch secrets/zarf-registry-client-tls", "yes"),
        ("watch daemonsets/zarf-injector", "yes"),
        ("list secrets", "no"),
        ("list secrets/zarf-state", "no"),
        ("list secrets/zarf-registry-server-tls", "no"),
        ("list daemonsets", "no"),
        ("list pods", "no"),
    ] {
        let question =
            format!("-n zarf auth can-i {request} --as system:serviceaccount:kube-system:towline");
        let answer = world.control.kubectl(&question).outcome(&[])?.stdout;
        ensure!(answer.trim() == expected, "may towline {request}? {answer}");
    }
    shown("of Zarf's Secrets and pods, towline may read one Secret and two DaemonSets");
    Ok(())
}

/// Both ports have been pulled from through towline, and the commands agree that all is well.
pub fn expect_served(world: &World) -> Result<()> {
    world.await_routes(&[5000, 5001])?;
    world.expect_redirect("ebpf")?;
    let statuses: Vec<Value> = world
        .nodes
        .iter()
        .map(World::status)
        .collect::<Result<_>>()?;
    for (index, encryption) in ["tls", "local"].into_iter().enumerate() {
        let mut routes = statuses.iter().map(|status| &status["routes"][index]);
        let has_served = |route: &Value| {
            route["encryption"] == encryption && route["bytes"].as_u64() > Some(1 << 20)
        };
        ensure!(
            routes.any(has_served),
            "no node has pulled over a route whose encryption is {encryption}: {}",
            json!(statuses)
        );
    }
    let report = eventually(60, "green status", || {
        world.towline("status --cluster").run()
    })?;
    expect_text(&report, &["ENCRYPTED", " yes ", "no, stays on the node"])?;
    ensure!(!report.contains("warning"), "{report}");
    world.towline("doctor --cluster").run()?;
    expect_text(
        &world.towline("preload").outcome(&[])?.text(),
        &["No preload is needed", "new pause image", "--cache"],
    )?;
    shown(
        "both ports are served, status and doctor are green, and preload says what it does not protect",
    );
    Ok(())
}

/// The command with which the manual's first page ends, with a pull secret as Zarf makes it.
fn check_of_getting_started(world: &World) -> Result<()> {
    let (user, password) = LOGIN.split_once(':').context("no login")?;
    let create = format!(
        "-n zarf create secret docker-registry private-registry --docker-server 127.0.0.1:5000 \
         --docker-username {user} --docker-password {password}"
    );
    world.control.kubectl(&create).run()?;
    let doctor = "doctor 127.0.0.1:5000/app:1 --cluster --pull-secret zarf/private-registry";
    expect_text(&world.towline(doctor).run()?, &["2 of 2 nodes pass"])?;
    shown("doctor pulls an image on each node, with Zarf's pull secret");
    Ok(())
}

/// Returns the new CA.
fn rotate(world: &mut World, tls: Tls) -> Result<Pair> {
    let mut ca = None;
    world.under_load("a new CA, and then the registry's rollout", |world| {
        let replacements = |world: &World| {
            let logs = "-n kube-system logs --tail -1 -l app.kubernetes.io/name=towline";
            anyhow::Ok(
                world
                    .control
                    .kubectl(logs)
                    .run()?
                    .matches("Zarf has replaced")
                    .count(),
            )
        };
        let expected = replacements(world)? + world.nodes.len();
        ca = Some(zarf::replace_certificates(world)?);
        eventually(30, "each towline to see the new CA", || {
            check!(replacements(world)? >= expected)
        })?;
        // The old pod still serves. socat would too, so a pull alone does not show that towline trusts the pod.
        world.nodes[0].sh("curl -sS -m 2 http://127.0.0.1:5000/v2/")?;
        expect_text(
            &world.await_routes(&[5000, 5001])?["warnings"].to_string(),
            &["[]"],
        )?;
        zarf::roll_registry(world, Setup::DEFAULT, tls)
    })?;
    ca.ok_or_else(|| anyhow::anyhow!("no CA"))
}

/// A pod that starts after the rotation is not trusted under the old CA.
fn replaced_ca_is_refused(world: &World, old: &Pair, current: &Pair) -> Result<()> {
    // socat would accept the old CA until its mounted Secret is renewed.
    world
        .control
        .kubectl("-n zarf delete pods --selector app=zarf-registry-proxy")
        .run()?;
    zarf::apply_certificate(world, old, "server")?;
    zarf::roll_registry(world, Setup::DEFAULT, Tls::ServerOnly)?;
    expect_text(
        &world.towline("doctor --cluster").fails()?,
        &["ca.crt in the Secret zarf/zarf-registry-client-tls"],
    )?;
    ensure!(
        world.nodes[0]
            .sh("curl -sS -m 2 http://127.0.0.1:5000/v2/")
            .is_err()
    );
    zarf::apply_certificate(world, current, "server")?;
    shown("once its endpoints have gone, the replaced CA vouches for nothing");
    zarf::roll_registry(world, Setup::DEFAULT, Tls::ServerOnly)
}

fn demanded_certificate(world: &mut World) -> Result<()> {
    let push = |world: &World| {
        world.nodes[0].sh("curl -sS -X POST http://127.0.0.1:5000/v2/app/blobs/uploads/")
    };
    expect_text(&push(world)?, &["UNAUTHORIZED"])?;
    world.under_load(
        "a registry that starts to demand a client certificate",
        |world| {
            zarf::roll_registry(world, Setup::DEFAULT, Tls::DemandsClientCertificate)?;
            eventually(20, "the certificate to be shared", || {
                expect_text(&push(world)?, &["pull-only"])
            })
        },
    )?;
    rotate(world, Tls::DemandsClientCertificate)?;
    // socat needs the new Secret for what follows.
    world
        .control
        .kubectl("-n zarf delete pods --selector app=zarf-registry-proxy")
        .run()?;
    world
        .control
        .kubectl("-n zarf rollout status --timeout 120s daemonset")
        .run()
        .map(drop)
}

/// The rule drops what node1 itself sends to node2's pods, as a NetworkPolicy would, and not what its pods send.
fn only_socat_reaches_the_registry(world: &mut World) -> Result<()> {
    const RULE: &str = "OUTPUT -d 10.244.2.0/24 -p tcp -j DROP";
    world.under_load(
        "a policy that shuts the node out, and its removal",
        |world| {
            let node = &world.nodes[0];
            node.sh(&format!("iptables -I {RULE}"))?;
            eventually(40, "the port to be left alone", || {
                let status = World::status(node)?;
                expect_text(
                    &status["warnings"].to_string(),
                    &["leaving port 5000 to Zarf's proxy", "NetworkPolicy"],
                )?;
                check!(status["ready"] == true && status["routes"][0]["port"] == 5001)
            })?;
            world.towline("status --cluster").run()?;
            node.sh(&format!("iptables -D {RULE}"))?;
            world.await_routes(&[5000, 5001]).map(drop)
        },
    )
}

/// Takes the grant away, and restarts the pods, which would otherwise notice only at their next watch.
fn revoke(world: &World) -> Result<()> {
    let control = &world.control;
    control
        .kubectl("delete clusterrolebinding towline-kube-system-zarf-proxy")
        .run()?;
    control
        .kubectl("-n kube-system rollout restart daemonset/towline")
        .run()?;
    control
        .kubectl("-n kube-system rollout status --timeout 180s daemonset/towline")
        .run()?;
    let warnings = world.await_routes(&[])?["warnings"].to_string();
    expect_text(
        &warnings,
        &[
            "403 Forbidden for the Secret zarf-registry-client-tls",
            "leaving the port to Zarf",
        ],
    )
}

fn restore(world: &World) -> Result<()> {
    world.towline("install").run()?;
    world.await_routes(&[5000, 5001]).map(drop)
}

fn without_the_grant(world: &mut World) -> Result<()> {
    world.under_load("the loss of the grant, and its return", |world| {
        revoke(world)?;
        expect_text(
            &world.towline("status --cluster").run()?,
            &["may no longer list and watch secrets"],
        )?;
        restore(world)
    })
}

fn cri_o_without_the_grant(world: &World) -> Result<()> {
    revoke(world)?;
    expect_text(
        &world.towline("status --cluster").fails()?,
        &["CRI-O cannot use Zarf's proxy"],
    )?;
    shown("without the grant, status is red under CRI-O");
    restore(world)
}

/// `zarf destroy`, an init with other ports on the host's network, and then a switch to the NodePort mode.
fn other_ports_and_mode(world: &mut World) -> Result<()> {
    world.control.kubectl("delete namespace zarf").run()?;
    world.await_routes(&[])?;
    let setup = Setup {
        registry_port: 6000,
        injector_port: 6001,
        is_ipv6: true,
    };
    zarf::init(world, setup)?;
    let before = world.await_routes(&[6000, 6001])?;
    ensure!(
        before["routes"][1]["upstream"] == "http://[::1]:6001",
        "{before}"
    );
    zarf::run_workloads(world, 6000)?;
    world.nodes[0].sh(&format!(
        "curl -fsS -u {LOGIN} 'http://[::1]:6000/v2/'; curl -fsS 'http://[::1]:6001/v2/'"
    ))?;
    let after = World::status(&world.nodes[0])?;
    for index in [0, 1] {
        let bytes = |status: &Value| status["routes"][index]["bytes"].as_u64();
        ensure!(bytes(&after) > bytes(&before), "{after}");
    }
    shown("after a destroy, towline follows an init with other ports, the host's network and IPv6");

    zarf::switch_to_node_port(world, setup)?;
    ensure!(world.await_routes(&[31999])?["routes"][0]["encryption"] == json!("none"));
    let capture = Capture::start(&world.control)?;
    // The runtime has this layer, and would not ask for it.
    let layer = &world.images.app.layers[0].0;
    world.nodes[0].sh(&format!(
        "curl -fsS -o /dev/null -u {LOGIN} http://127.0.0.1:31999/v2/app/blobs/{layer}"
    ))?;
    ensure!(capture.readable(LOGIN)? == ["plain HTTP", "the login"]);
    shown(
        "it follows a switch to the NodePort mode, in which the same capture does show the login",
    );
    Ok(())
}
