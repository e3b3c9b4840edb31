//! Pushes to replicas that share nothing, and pushes that are refused early.

use std::path::PathBuf;

use crate::support::*;

const REPLICAS: [&str; 3] = ["10.99.0.2", "10.99.0.3", "10.99.0.4"];

/// Distribution three times, each with its own storage, and towline with a name for some of them.
struct Replicas {
    hosts: PathBuf,
    towline: Towline,
    _running: Vec<Process>,
}

impl Replicas {
    fn start(rig: &Rig, named: usize) -> Result<Self> {
        let start = |ip| Registry::new()?.start(&rig.far, &format!("{ip}:5000"));
        let hosts = scratch::file("hosts", Self::records(named))?;
        let mount = format!("mount --bind {} /etc/hosts", hosts.display());
        let mut command = xtask::rig::process::with_mounts(&mount, BINARY);
        Towline::confine(command.words("run --route 31999=http://registry.test:5000"))?;
        Ok(Self {
            _running: REPLICAS.into_iter().map(start).collect::<Result<_>>()?,
            towline: Towline::start(&mut command)?,
            hosts,
        })
    }

    fn records(count: usize) -> String {
        let lines = REPLICAS[..count]
            .iter()
            .map(|ip| format!("{ip} registry.test\n"));
        lines.collect::<Vec<_>>().concat()
    }
}

#[test]
fn each_push_lands_whole_on_one_of_two_replicas() -> Result<()> {
    let rig = Rig::new()?;
    let _replicas = Replicas::start(&rig, 2)?;
    let image = Image::random(&scratch::folder("image")?, 1, &[70_000, 2, 1])?;
    let mut homes = Vec::new();
    for number in 0..10 {
        let name = format!("team/app{number}");
        clients::push(&image, &format!("{ROUTED}/{name}:1")).run()?;
        let has_it = |ip: &&str| clients::pull(&format!("{ip}:5000/{name}:1"), "").is_ok();
        homes.extend(REPLICAS[..2].iter().copied().filter(has_it));
    }
    assert_eq!(homes.len(), 10);
    assert!(
        REPLICAS[..2].iter().all(|ip| homes.contains(ip)),
        "{homes:?}"
    );
    Ok(())
}

#[test]
fn a_replica_that_is_added_midway_takes_over_no_push() -> Result<()> {
    let rig = Rig::new()?;
    let replicas = Replicas::start(&rig, 1)?;
    let begin = |number| {
        let answer = ask(ROUTED, &format!("POST /v2/app{number}/blobs/uploads/"))?.expect(202)?;
        let location = answer.header("location").context("no Location")?;
        Ok(location.replace("http://127.0.0.1:31999", ""))
    };
    let uploads = (0..8).map(begin).collect::<Result<Vec<_>>>()?;
    std::fs::write(&replicas.hosts, Replicas::records(3))?;
    eventually(30, "the new replicas", || {
        ask(ROUTED, "GET /v2/")?;
        check!(
            route_status(&replicas.towline)?["endpoints"]
                .as_array()
                .map(Vec::len)
                == Some(3)
        )
    })?;
    let digest = format!("sha256:{}", xtask::sha256(b""));
    for (number, upload) in uploads.iter().enumerate() {
        ask(ROUTED, &format!("PUT {upload}&digest={digest}"))?.expect(201)?;
        ask(ROUTED, &format!("HEAD /v2/app{number}/blobs/{digest}"))?.expect(200)?;
    }
    Ok(())
}

#[test]
fn an_early_refusal_is_read_and_the_connection_lives_or_says_that_it_ends() -> Result<()> {
    let rig = Rig::new()?;
    let mut registry = Registry::new()?;
    registry.require_password()?;
    let _registry = registry.start(&rig.far, REGISTRY)?;
    let small = "server { listen 10.99.0.3:80; client_max_body_size 1k; location / { proxy_pass http://10.99.0.2:5000; } }";
    let _ingress = rig
        .far
        .run(|| xtask::rig::nginx(small, 1, "10.99.0.3:80"))?;
    let body = vec![0; 4 * MIB];
    for (upstream, status) in [(REGISTRY, 401), ("10.99.0.3:80", 413)] {
        let _towline = run(&format!("--route 31999=http://{upstream}"))?;
        let mut conn = Conn::open(ROUTED)?;
        for round in 0..150 {
            let size = if round % 3 == 0 { 2000 } else { body.len() };
            conn.send(&format!(
                "PUT /v2/app/blobs/uploads/1\ncontent-length: {size}"
            ))?;
            conn.write(&body[..size])?;
            let answer = conn.receive()?.expect(status)?;
            if answer.header("connection") == Some("close") {
                conn = Conn::open(ROUTED)?;
            }
        }
    }
    Ok(())
}

#[test]
fn an_upload_that_was_read_whole_keeps_its_connection() -> Result<()> {
    let rig = Rig::new()?;
    let script = rig.script(|_, request, conn| {
        conn.body(&mut request.clone())?;
        conn.reply("201 Created", "")
    })?;
    let _towline = run_for(&script, "")?;
    let mut conn = Conn::open(ROUTED)?;
    for (framing, body) in [
        ("content-length: 2", "ab"),
        ("transfer-encoding: chunked", "2\r\nab\r\n0\r\n\r\n"),
        ("content-length: 0", ""),
    ] {
        conn.send(&format!("PUT /v2/app/manifests/1\n{framing}"))?;
        conn.write(body)?;
        assert_eq!(
            conn.receive()?.expect(201)?.header("connection"),
            None,
            "{framing}"
        );
    }
    Ok(())
}

#[test]
fn a_write_takes_a_connection_that_has_just_been_used_but_no_older_one() -> Result<()> {
    let rig = Rig::new()?;
    let script = rig.script(|_, request, conn| {
        conn.body(&mut request.clone())?;
        conn.reply("201 Created", conn.tcp().peer_addr()?.to_string())
    })?;
    let (_towline, mut conn) = (run_for(&script, "")?, Conn::open(ROUTED)?);
    let mut write = || {
        conn.send("PUT /v2/app/manifests/1\ncontent-length: 2")?;
        conn.write("{}")?;
        anyhow::Ok(conn.receive()?.expect(201)?.text())
    };
    let used = (0..20)
        .map(|_| write())
        .collect::<Result<std::collections::HashSet<_>>>()?;
    ensure!(used.len() < 5, "{used:?}");
    std::thread::sleep(std::time::Duration::from_secs(1));
    check!(!used.contains(&write()?))
}

#[test]
fn a_long_upload_arrives_exactly_or_visibly_short() -> Result<()> {
    let (rig, ca, blob) = (
        Rig::new()?,
        Pair::authority("Corp CA")?,
        noise(1, 40 * MIB + 3),
    );
    let head = format!(
        "PUT /v2/app/blobs/uploads/1\ncontent-length: {}",
        blob.len()
    );
    for pair in [None, Some(ca.issue(FAR_NAMES)?)] {
        let script = rig.script_with("10.99.0.2:0", pair.as_ref(), |_, request, conn| {
            let mut request = request.clone();
            conn.body(&mut request)?;
            conn.reply("201 Created", xtask::sha256(&request.body))
        })?;
        let flags = pair.map(|_| format!("--ca-file {}", ca.cert.display()));
        let towline = run_for(&script, &flags.unwrap_or_default())?;
        let mut conn = Conn::open(ROUTED)?;
        conn.send(&head).and_then(|()| conn.write(&blob))?;
        let answer = conn.receive()?.expect(201)?;
        assert_eq!(
            (answer.text(), answer.header("connection")),
            (xtask::sha256(&blob), Some("close"))
        );
        assert_eq!(towline.metric("request_bytes_total")?, blob.len() as u64);

        let mut conn = Conn::open(ROUTED)?;
        conn.send(&head)
            .and_then(|()| conn.write(&blob[..30 * MIB]))?;
        conn.tcp().shutdown(std::net::Shutdown::Write)?;
        expect_error(&conn.receive()?.expect(400)?, &["ended early"])?;
    }
    Ok(())
}
