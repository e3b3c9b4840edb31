//! Real clients and real Distribution.

use std::net::TcpListener;

use base64::{Engine, prelude::BASE64_STANDARD};

use crate::support::*;

#[test]
fn containerd_pulls_where_the_port_is_black_holed() -> Result<()> {
    let (rig, secure) = (Rig::new()?, Secure::new()?);
    let (_registry, _held, containerd) = (
        secure.start(&rig)?,
        rig.imitate_ovn()?,
        Containerd::start()?,
    );
    let image = format!("{ROUTED}/app:1");
    assert!(
        Process::start(&mut containerd.pull(&image))?
            .wait(2)
            .is_err(),
        "it should hang"
    );

    let towline = run(&secure.flags())?;
    containerd.pull(&image).run()?;
    expect_text(&containerd.ctr("images ls").run()?, &[&secure.image.digest])?;
    assert!(towline.metric("response_bytes_total")? > secure.image.size());
    assert!(!towline.log().contains("WARN"), "{}", towline.log());
    towline.stop()
}

#[test]
fn skopeo_pushes_and_pulls_in_both_redirect_modes() -> Result<()> {
    let (rig, secure) = (Rig::new()?, Secure::new()?);
    let _registry = secure.start(&rig)?;
    for (seed, mode) in [(2, "ebpf"), (3, "bind")] {
        let towline = run(&format!("{} --redirect {mode}", secure.flags()))?;
        let image = Image::random(&scratch::folder("image")?, seed, &[5 * MIB, 100])?;
        clients::push(&image, &format!("{ROUTED}/team/{mode}:1")).run()?;
        assert_eq!(
            clients::pull(&format!("localhost:31999/team/{mode}:1"), "")?,
            image.digest
        );
        assert!(towline.metric("request_bytes_total")? > image.size());
        towline.stop()?;
    }
    Ok(())
}

#[test]
fn a_password_passes_through_and_stays_out_of_sight() -> Result<()> {
    let (rig, mut secure) = (Rig::new()?, Secure::new()?);
    let login = secure.registry.require_password()?;
    let _registry = secure.start(&rig)?;
    let towline = run(&format!(
        "{} --access-log --log-level debug",
        secure.flags()
    ))?;
    expect_text(
        &format!("{:#}", secure.pull("").unwrap_err()),
        &["authentication required"],
    )?;
    secure.pull(&format!("--src-creds {login}"))?;
    Containerd::start()?
        .ctr(&format!(
            "images pull --plain-http --user {login} {ROUTED}/app:1"
        ))
        .run()?;

    let shown = towline.log() + &towline.admin("/metrics")? + &towline.admin("/status")?;
    expect_text(&shown, &["/v2/app/manifests/1"])?;
    assert!(!shown.contains("hunter2") && !shown.contains(&BASE64_STANDARD.encode(login)));
    Ok(())
}

#[test]
fn a_client_certificate_pulls_and_pushes_only_by_consent() -> Result<()> {
    let (rig, mut secure) = (Rig::new()?, Secure::new()?);
    secure.registry.config["http"]["tls"]["clientcas"] = json!([secure.ca.cert]);
    let (_registry, client) = (secure.start(&rig)?, secure.ca.issue("")?);
    let (mut route, target) = (secure.route(), format!("{ROUTED}/pushed:1"));

    let towline = run_route(route.clone())?;
    expect_failure(502, &["requires a client certificate"])?;
    towline.stop()?;

    route["tls"] =
        json!({ "caFile": secure.ca.cert, "certFile": client.cert, "keyFile": client.key });
    let towline = run_route(route.clone())?;
    secure.pull("")?;
    expect_text(
        &clients::push(&secure.image, &target).fails()?,
        &["pull-only", "allowPush"],
    )?;
    ask(
        ROUTED,
        &format!("DELETE /v2/app/manifests/{}", secure.image.digest),
    )?
    .expect(403)?;
    towline.stop()?;

    route["allowPush"] = true.into();
    let _towline = run_route(route)?;
    clients::push(&secure.image, &target).run().map(drop)
}

#[test]
fn a_registry_on_ipv6_or_on_the_node_itself_is_reached() -> Result<()> {
    let (rig, secure) = (Rig::new()?, Secure::new()?);
    let _held = TcpListener::bind(ROUTED)?;
    let _registry = secure.registry.start(&rig.far, "[fd99::2]:5000")?;
    let towline = run(&secure.flags().replace(REGISTRY, "[fd99::2]:5000/"))?;
    secure.pull("")?;
    towline.stop()?;

    let _registry = secure.registry.start(&rig.node, "127.0.0.1:5000")?;
    let _towline = run(
        &(secure.flags().replace(REGISTRY, "localhost:5000") + " --server-name registry.test")
    )?;
    secure.pull("")
}
