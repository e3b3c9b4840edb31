//! `mode: direct`.

use std::fs;

use crate::support::*;

#[test]
fn a_pull_passes_towline_by_and_is_counted() -> Result<()> {
    let (rig, mut secure) = (Rig::new()?, Secure::new()?);
    secure.registry.config["http"] = json!({});
    let (_registry, _held) = (secure.start(&rig)?, rig.imitate_ovn()?);
    let towline = run_route(json!({ "upstream": format!("http://{REGISTRY}"), "mode": "direct" }))?;
    Containerd::start()?
        .pull(&format!("{ROUTED}/app:1"))
        .run()?;
    for address in [ROUTED, "[::ffff:127.0.0.1]:31999"] {
        assert_eq!(Conn::open(address)?.tcp().peer_addr()?, address.parse()?);
    }
    assert_eq!(towline.metric("response_bytes_total")?, 0);
    assert!(towline.metric(r#"kernel_redirects_total{route="31999",mode="direct"}"#)? > 2);

    // The registry has no IPv6 address, so this one goes to the forwarder.
    ask("[::1]:31999", "GET /v2/")?.expect(200)?;
    assert_eq!(towline.metric("requests_total")?, 1);
    Ok(())
}

#[test]
fn a_socket_keeps_its_dialled_address_when_the_endpoint_changes() -> Result<()> {
    let rig = Rig::new()?;
    let (one, two) = (
        says(&rig, "one")?,
        rig.script_at("[fd99::2]:80", |_, _, conn| conn.reply("200 OK", "two"))?,
    );
    let config = |to: &Script| {
        format!(
            "routes: [{{port: 31999, upstream: '{}', mode: direct}}]",
            to.url()
        )
    };
    let file = scratch::file("config.yaml", config(&one))?;
    let towline = run(&format!("--config {}", file.display()))?;
    let (mut early, plain) = (Conn::open(ROUTED)?, Conn::open(&one.address)?);
    assert_eq!(plain.tcp().peer_addr()?.to_string(), one.address);

    fs::write(&file, config(&two))?;
    eventually(5, "the new endpoint", || {
        expect_text(&ask(ROUTED, "GET /")?.text(), &["two"])
    })?;
    assert_eq!(
        (early.ask("GET /")?.text(), early.tcp().peer_addr()?),
        ("one".into(), ROUTED.parse()?)
    );
    let forwarded = towline.metric("requests_total")?;
    assert_eq!(
        (
            ask("[::1]:31999", "GET /")?.text(),
            towline.metric("requests_total")?
        ),
        ("two".into(), forwarded)
    );
    Ok(())
}

#[test]
fn past_the_limit_on_direct_endpoints_the_forwarder_serves() -> Result<()> {
    let rig = Rig::new()?;
    rig.far
        .sh("for host in $(seq 101 116); do ip addr add 10.99.0.$host/24 dev eth0; done")?;
    rig.script_at("0.0.0.0:80", |_, _, conn| conn.reply("200 OK", "far"))?;
    let hosts: Vec<_> = (101..=116)
        .map(|host| format!("10.99.0.{host} registry.test\n"))
        .collect();
    let config = |count| {
        let route =
            |port| json!({ "port": port, "upstream": "http://registry.test", "mode": "direct" });
        json!({ "routes": (20_000..).take(count).map(route).collect::<Vec<_>>() }).to_string()
    };
    let file = scratch::file("config.yaml", config(1024))?;
    let flags = format!("run --redirect ebpf --config {}", file.display());
    let towline = Towline::start(&mut with_hosts(&hosts.concat(), &flags)?)?;
    assert_eq!(towline.status()?["warnings"], json!([]));

    fs::write(&file, config(1025))?;
    await_warning(
        &towline,
        &["route 21024", "16384", "the forwarder serves it"],
    )?;
    for address in ["127.0.0.1:21023", "127.0.0.1:21024"] {
        ask(address, "GET /v2/")?.expect(200)?;
    }
    assert_eq!(towline.metric("requests_total")?, 1);
    eventually(5, "readiness", || towline.admin("/readyz").map(drop))
}
