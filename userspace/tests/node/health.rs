//! A route's health is what its clients got.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use crate::{ingress::*, support::*};

/// Expects the failure in the status, the log, the metrics and doctor's report.
fn expect_failing(daemon: &Towline, parts: &[&str]) -> Result<()> {
    daemon.await_log(parts)?;
    expect_text(
        &towline("status", "")?.run()?,
        &[&["failing"], parts].concat(),
    )?;
    ensure!(daemon.metric("failures_total")? > 0 && daemon.metric("route_failing")? == 1);
    expect_text(&towline("doctor", "")?.fails()?, parts)?;
    // doctor's own ping got through, and changes nothing.
    check!(route_status(daemon)?["health"] == "failing")
}

fn expect_healthy(daemon: &Towline) -> Result<()> {
    check!(route_status(daemon)?["health"] == "healthy" && daemon.metric("route_failing")? == 0)
}

#[test]
fn a_registry_that_fails_every_pull_shows_as_failing_until_one_succeeds() -> Result<()> {
    let site = Site::new()?;
    for kind in ["manifests", "blobs"] {
        let is_broken = Arc::new(AtomicBool::new(true));
        let switch = is_broken.clone();
        let (daemon, _) = site.behind(json!({}), move |_, request, conn| {
            if is_for(kind, request) && is_broken.load(Relaxed) {
                return conn.reply("500 Oops", "");
            }
            pass_on(request, conn)
        })?;
        site.clients.fail()?;
        expect_failing(&daemon, &["the registry answered 500", "see its log"])?;
        switch.store(false, Relaxed);
        site.clients.pull()?;
        expect_healthy(&daemon)?;
    }
    Ok(())
}

#[test]
fn a_missing_image_and_a_login_challenge_are_no_failures() -> Result<()> {
    let (rig, mut secure) = (Rig::new()?, Secure::new()?);
    let login = secure.registry.require_password()?;
    let _registry = secure.start(&rig)?;
    let daemon = run(&secure.flags())?;
    assert!(secure.pull("").is_err());
    assert!(
        clients::pull(
            &format!("{ROUTED}/missing:1"),
            &format!("--src-creds {login}")
        )
        .is_err()
    );
    assert_eq!(daemon.metric("failures_total")?, 0);
    check!(route_status(&daemon)?["health"] == "unused" && daemon.metric("route_failing")? == 0)
}

#[test]
fn a_client_that_insists_on_tls_shows_as_failing_and_one_that_falls_back_does_not() -> Result<()> {
    let (rig, secure) = (Rig::new()?, Secure::new()?);
    let _registry = secure.start(&rig)?;
    let daemon = run(&format!(
        "{} --route 32000=https://{REGISTRY}",
        secure.flags()
    ))?;
    // Without verification, skopeo says hello and then speaks plain HTTP, as containerd 2 does.
    secure.pull("")?;
    // With it, skopeo does what CRI-O does. The later route's verdict shows that the first's is in.
    let insist =
        |port| clients::skopeo(&format!("inspect docker://127.0.0.1:{port}/app:1")).fails();
    expect_text(&insist(32000)?, &["HTTP response to HTTPS client"])?;
    daemon.await_log(&["route 32000: a client insists on TLS"])?;
    assert_eq!(route_status(&daemon)?["health"], "healthy");
    daemon.stop()?;

    let daemon = run(&secure.flags())?;
    insist(31999)?;
    expect_failing(
        &daemon,
        &["HTTP response to HTTPS client", "--node-trust-dir"],
    )
}

#[test]
fn a_client_that_does_not_trust_the_nodes_certificate_shows_as_failing() -> Result<()> {
    let (rig, secure) = (Rig::new()?, Secure::new()?);
    let _registry = secure.start(&rig)?;
    let mut command = run_command(&secure.flags())?;
    command
        .arg("--node-trust-dir")
        .arg(scratch::folder("unread")?);
    let daemon = Towline::start(command.arg("--state-dir").arg(scratch::folder("state")?))?;
    clients::skopeo(&format!("inspect docker://{ROUTED}/app:1")).fails()?;
    expect_failing(&daemon, &["gave up its TLS handshake", "--node-trust-dir"])
}
