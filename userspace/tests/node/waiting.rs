//! Real clients pull while the registry is slow, busy, away or on the move.

use std::{
    fs,
    net::Ipv4Addr,
    sync::OnceLock,
    thread::{self, sleep},
    time::{Duration, Instant},
};

use xtask::rig::dns::Dns;

use crate::{ingress::*, support::*};

const SECOND: Duration = Duration::from_secs(1);

fn requests_for_the_tag(ingress: &Script) -> usize {
    let seen = ingress.seen();
    seen.iter()
        .filter(|request| request.target().contains("/manifests/1"))
        .count()
}

#[test]
fn a_pull_through_registry_is_asked_once_and_waited_for_past_the_hold() -> Result<()> {
    let site = Site::new()?;
    let (_towline, ingress) = site.behind(json!({ "holdTimeout": "1s" }), |_, request, conn| {
        if request.target().ends_with("/manifests/1") {
            sleep(3 * SECOND);
        }
        pass_on(request, conn)
    })?;
    site.clients.pull()?;
    assert_eq!(requests_for_the_tag(&ingress), 2, "one for each client");
    Ok(())
}

#[test]
fn an_ingress_that_is_busy_for_two_seconds_fails_no_pull() -> Result<()> {
    let site = Site::new()?;
    for head in [
        "503 Away",
        "429 Slow Down\nretry-after: 1",
        "502 Bad",
        "504 Late",
    ] {
        site.clients
            .each(|pull| {
                let began = OnceLock::new();
                let (towline, _) = site.behind(json!({}), move |_, request, conn| {
                    if is_for("manifests", request)
                        && began.get_or_init(Instant::now).elapsed() < 2 * SECOND
                    {
                        return conn.reply(head, "");
                    }
                    pass_on(request, conn)
                })?;
                pull()?;
                check!(
                    towline.metric("held_requests_total")? > 0
                        && towline.metric("failures_total")? == 0
                )
            })
            .context(head)?;
    }
    Ok(())
}

#[test]
fn the_registrys_last_answer_is_delivered_and_containerds_repeats_are_not_held() -> Result<()> {
    let site = Site::new()?;
    let (towline, ingress) =
        site.behind(
            json!({ "holdTimeout": "2s" }),
            |_, request, conn| match request.target() {
                "/later" => conn.reply("429 Slow Down\nretry-after: 3600", "come back later"),
                _ => conn.reply("429 Slow Down", ""),
            },
        )?;
    let said = format!("{:#}", site.clients.with_containerd("").unwrap_err());
    expect_text(&said, &["429 Slow Down"])?;
    assert!(towline.metric(r#"requests_total{route="31999",kind="manifest",status="429"}"#)? > 3);
    assert_eq!(towline.metric("held_requests_total")?, 1);

    let before = ingress.seen().len();
    let answer = ask(ROUTED, "GET /later")?.expect(429)?;
    assert_eq!(
        (answer.header("retry-after"), &*answer.text()),
        (Some("3600"), "come back later")
    );
    assert_eq!(
        (
            ingress.seen().len() - before,
            towline.metric("held_requests_total")?
        ),
        (1, 1)
    );
    Ok(())
}

fn run_by_name(site: &Site, hosts: &str) -> Result<Towline> {
    let flags = config_flag(site.route("registry.test:5000", json!({})))?;
    Towline::start(&mut with_hosts(hosts, &format!("run {flags}"))?)
}

#[test]
fn a_replica_that_answers_only_503_is_avoided() -> Result<()> {
    let site = Site::new()?;
    let broken = site.ingress(REGISTRY, |_, _, conn| conn.reply("503 Away", ""))?;
    let _working = site.faithful("10.99.0.3:5000")?;
    let towline = run_by_name(&site, "10.99.0.2 registry.test\n10.99.0.3 registry.test\n")?;
    site.clients.pull()?;
    assert_eq!(
        (broken.seen().len(), towline.metric("failures_total")?),
        (1, 0)
    );
    assert_eq!(
        route_status(&towline)?["endpoints"][0],
        json!({ "address": REGISTRY, "failing": true })
    );
    Ok(())
}

#[test]
fn an_address_family_that_is_black_holed_holds_up_no_pull() -> Result<()> {
    let site = Site::new()?;
    let _both = [site.faithful(REGISTRY)?, site.faithful("[fd99::2]:5000")?];
    for firewall in ["iptables", "ip6tables"] {
        let rule = "INPUT -p tcp --dport 5000 ! -d 10.99.0.4 -j DROP";
        let rule = if firewall == "iptables" {
            rule
        } else {
            "INPUT -p tcp -j DROP"
        };
        site.rig.far.sh(&format!("{firewall} -A {rule}"))?;
        let _towline = run_by_name(&site, "10.99.0.2 registry.test\nfd99::2 registry.test\n")?;
        within(0.0..2.5, || ask(ROUTED, "GET /v2/")?.expect(200))?;
        site.clients.pull()?;
        site.rig.far.sh(&format!("{firewall} -D {rule}"))?;
    }
    Ok(())
}

#[test]
fn a_request_that_waits_on_a_dead_address_moves_when_the_route_is_fixed() -> Result<()> {
    let site = Site::new()?;
    black_hole(&site.rig, "81")?;
    let silent = site.ingress("10.99.0.2:0", |_, _, conn| stall(conn))?;
    let working = site.faithful("10.99.0.3:0")?;
    let config = |upstream| {
        json!({ "routes": [site.route(upstream, json!({ "port": 31999 }))] }).to_string()
    };
    for dead in ["10.99.0.2:81", &silent.address] {
        site.clients.each(|pull| {
            let file = scratch::file("config.yaml", config(dead))?;
            let towline = run(&format!("--config {}", file.display()))?;
            thread::scope(|scope| {
                let pulling = scope.spawn(pull);
                eventually(10, "a request", || {
                    check!(towline.metric("requests_in_flight")? > 0)
                })?;
                fs::write(&file, config(&working.address))?;
                pulling.join().unwrap()
            })?;
            check!(towline.metric("failures_total")? == 0)
        })?;
    }
    Ok(())
}

#[test]
fn a_blob_that_pauses_on_a_server_without_ranges_is_waited_for() -> Result<()> {
    let site = Site::new()?;
    let (towline, _) = site.behind(json!({ "stallTimeout": "200ms" }), |_, request, conn| {
        let mut request = request.clone();
        request.headers.retain(|(name, _)| name != "range");
        let answer = distribution(&request, request.target())?;
        let body = begin(&answer, conn)?;
        let (before, after) = body.split_at(body.len().min(MIB));
        conn.write(before)?;
        if !after.is_empty() {
            sleep(3 * SECOND);
        }
        conn.write(after)
    })?;
    site.clients.pull()?;
    assert_eq!(towline.metric("failures_total")?, 0);
    Ok(())
}

#[test]
fn a_mirror_that_is_down_costs_containerd_one_hold() -> Result<()> {
    let site = Site::new()?;
    let towline = run("--route 31999=http://10.99.0.2:80 --hold-timeout 2s")?;
    let hosts = scratch::folder("hosts.d")?;
    fs::create_dir(hosts.join(BEHIND))?;
    let config = format!(
        "server = 'http://{BEHIND}'\n[host.'http://{ROUTED}']\ncapabilities = ['pull', 'resolve']\n"
    );
    fs::write(hosts.join(BEHIND).join("hosts.toml"), config)?;
    site.clients
        .containerd
        .pull(&format!("--hosts-dir {} {BEHIND}/app:1", hosts.display()))
        .run()?;
    assert!(
        towline.metric("failures_total")? > 4,
        "each request should have tried the mirror"
    );
    assert_eq!(towline.metric("held_requests_total")?, 1);

    let _back = site
        .rig
        .script_at("10.99.0.2:80", |_, request, conn| pass_on(request, conn))?;
    ask(ROUTED, "GET /v2/?ns=docker.io")?.expect(200).map(drop)
}

#[test]
fn slow_dns_is_asked_once_for_many_requests_and_its_new_answer_counts() -> Result<()> {
    let site = Site::new()?;
    let dns = Dns::start(
        &site.rig.far,
        Ipv4Addr::new(10, 99, 0, 2),
        Duration::from_millis(1300),
    )?;
    let (old, new) = (site.faithful(REGISTRY)?, site.faithful("10.99.0.3:5000")?);
    let flags = format!(
        "run {}",
        config_flag(site.route("registry.test:5000", json!({})))?
    );
    let resolver = format!("nameserver {}\n", Dns::ADDRESS);
    let _towline = Towline::start(&mut with_file("/etc/resolv.conf", &resolver, &flags)?)?;
    let ping = || ask(ROUTED, "GET /v2/")?.expect(200);
    thread::scope(|scope| {
        let pings: Vec<_> = (0..8).map(|_| scope.spawn(ping)).collect();
        pings
            .into_iter()
            .try_for_each(|ping| ping.join().unwrap().map(drop))
    })?;
    assert_eq!((dns.lookups(), old.seen().len()), (1, 8));

    // The name moves while the old address still answers...
    dns.set(Ipv4Addr::new(10, 99, 0, 3));
    eventually(20, "the new address", || {
        ping().and_then(|_| check!(!new.seen().is_empty()))
    })?;
    // ...and back, as the new one goes away.
    dns.set(Ipv4Addr::new(10, 99, 0, 2));
    site.rig
        .far
        .sh("iptables -A INPUT -d 10.99.0.3 -p tcp -j REJECT --reject-with tcp-reset")?;
    site.clients.pull()
}
