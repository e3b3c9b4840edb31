//! What crosses the forwarder unchanged, and what does not cross it.

use std::io::Read;

use crate::support::*;

#[test]
fn a_tls_hello_gets_a_400_and_a_clean_close() -> Result<()> {
    let rig = Rig::new()?;
    let _towline = run_for(&says(&rig, "far")?, "")?;
    let (mut conn, mut answer) = (Conn::open(ROUTED)?, String::new());
    conn.write([&[0x16, 3, 1, 7, 0][..], &[0; 0x700]].concat())?;
    conn.0.read_to_string(&mut answer)?;
    assert!(answer.starts_with("HTTP/1.1 400 "), "{answer}");
    Ok(())
}

#[test]
fn requests_and_responses_pass_unchanged() -> Result<()> {
    let rig = Rig::new()?;
    let script = rig.script(|_, request, conn| match request.line.split(' ').next() {
        Some("HEAD") => conn.begin("200 OK\ncontent-length: 12345"),
        _ => conn.reply(
            "418 Teapot\nx-a: 1\nx-a: 2\ncontent-encoding: gzip\nconnection: x-hop\nx-hop: 1",
            "not gzip",
        ),
    })?;
    let _towline = run_for(&script, "")?;
    let mut conn = Conn::open(ROUTED)?;
    let target = "/v2/a//../b%2Fc/tags/list?n=1&n=%2b+&ns=docker.io";
    for method in [
        "GET", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "PROPFIND",
    ] {
        let headers = "accept: a\naccept: b\nrange: bytes=1-2,5-\nforwarded: host=evil\nx-forwarded-host: evil\n\
                       connection: x-mine\nx-mine: 1\nproxy-authorization: x\nupgrade: h2c";
        let answer = conn
            .ask(&format!("{method} {target}\n{headers}"))?
            .expect(418)?;
        assert_eq!(
            (answer.all("x-a"), answer.header("x-hop")),
            (vec!["1", "2"], None)
        );
        assert_eq!(
            (answer.header("content-encoding"), &*answer.text()),
            (Some("gzip"), "not gzip")
        );

        let seen = script.seen().pop().context("nothing came")?;
        assert_eq!(seen.line, format!("{method} {target} HTTP/1.1"));
        let mut headers: Vec<_> = seen
            .headers
            .iter()
            .map(|(name, value)| format!("{name}: {value}"))
            .collect();
        headers.retain(|header| header != "content-length: 0");
        headers.sort_by_key(|header| header.bytes().next());
        assert_eq!(
            headers,
            [
                "accept: a",
                "accept: b",
                &format!("host: {}", script.address),
                "range: bytes=1-2,5-"
            ]
        );
    }
    assert_eq!(
        conn.ask("HEAD /v2/a/blobs/x")?.header("content-length"),
        Some("12345")
    );
    Ok(())
}

#[test]
fn connections_are_pooled() -> Result<()> {
    let rig = Rig::new()?;
    let _towline = run_for(
        &rig.script(|_, _, conn| conn.reply("200 OK", conn.tcp().peer_addr()?.to_string()))?,
        "",
    )?;
    let mut conn = Conn::open(ROUTED)?;
    assert_eq!(conn.ask("GET /v2/")?.text(), conn.ask(GET_BLOB)?.text());
    Ok(())
}

#[test]
fn bodies_without_a_length_arrive_whole() -> Result<()> {
    let rig = Rig::new()?;
    let script = rig.script(|number, _, conn| {
        if number == 0 {
            conn.begin("200 OK\ntransfer-encoding: chunked")?;
            return conn.write("3;x=y\r\nabc\r\n1\r\nd\r\n0\r\ntrailer: 1\r\n\r\n");
        }
        conn.begin("200 OK")?;
        conn.write("abcd")?;
        bail!("the end of the connection ends the body")
    })?;
    let _towline = run_for(&script, "")?;
    expect_blob(b"abcd").and_then(|()| expect_blob(b"abcd"))
}

#[test]
fn distribution_takes_a_chunked_upload_after_100_continue() -> Result<()> {
    let (rig, secure, blob) = (Rig::new()?, Secure::new()?, noise(1, 3 * MIB));
    let (_registry, _towline) = (secure.start(&rig)?, run(&secure.flags())?);
    let next = |answer: Message| {
        let location = answer
            .expect(202)?
            .header("location")
            .context("no Location")?
            .to_owned();
        location
            .strip_prefix("http://127.0.0.1:31999")
            .map(str::to_owned)
            .context(location)
    };
    let mut conn = Conn::open(ROUTED)?;
    let location = next(conn.ask("POST /v2/up/blobs/uploads/")?)?;
    conn.ask(&format!(
        "PATCH {location}\nexpect: 100-continue\ntransfer-encoding: chunked"
    ))?
    .expect(100)?;
    for chunk in blob.chunks(100_000).chain([&[][..]]) {
        conn.write([format!("{:x}\r\n", chunk.len()).as_bytes(), chunk, b"\r\n"].concat())?;
    }
    let (location, digest) = (next(conn.receive()?)?, xtask::sha256(&blob));
    conn.ask(&format!("PUT {location}&digest=sha256:{digest}"))?
        .expect(201)?;
    let part = conn
        .ask(&format!(
            "GET /v2/up/blobs/sha256:{digest}\nrange: bytes=10-19"
        ))?
        .expect(206)?;
    assert_eq!(part.body, blob[10..20]);
    Ok(())
}

#[test]
fn a_refused_upload_is_never_asked_for_its_body() -> Result<()> {
    let rig = Rig::new()?;
    let _towline = run_for(&rig.script(|_, _, conn| conn.reply("401 No", ""))?, "")?;
    ask(
        ROUTED,
        "PATCH /v2/a/blobs/uploads/1\nexpect: 100-continue\ncontent-length: 9",
    )?
    .expect(401)
    .map(drop)
}

#[test]
fn an_upload_stays_on_one_replica_across_an_upgrade() -> Result<()> {
    let (rig, registry) = (Rig::new()?, Registry::new()?);
    // Each replica makes up its own secret, so it rejects the other's upload state.
    let _replicas = [
        registry.start(&rig.far, "10.99.0.2:5000")?,
        registry.start(&rig.far, "10.99.0.3:5000")?,
    ];
    let start = |hosts| {
        Towline::start(&mut with_hosts(
            hosts,
            "run --route 31999=http://registry.test:5000",
        )?)
    };
    let mut towline = start("10.99.0.2 registry.test\n10.99.0.3 registry.test\n")?;
    let mut answer = ask(ROUTED, "POST /v2/up/blobs/uploads/")?.expect(202)?;
    for step in 0..6 {
        if step == 3 {
            std::mem::replace(
                &mut towline,
                start("10.99.0.3 registry.test\n10.99.0.2 registry.test\n")?,
            )
            .stop()?;
        }
        let location = answer
            .header("location")
            .context("no Location")?
            .replace("http://127.0.0.1:31999", "");
        answer = ask(ROUTED, &format!("PATCH {location}"))?.expect(202)?;
    }
    assert_eq!(
        towline.status()?["routes"][0]["endpoints"]
            .as_array()
            .map(Vec::len),
        Some(2)
    );
    Ok(())
}

#[test]
fn the_registrys_own_urls_lead_back_to_what_was_dialled() -> Result<()> {
    let rig = Rig::new()?;
    let script = rig.script_at(REGISTRY, |_, request, conn| match request.target() {
        "/token?scope=x" => conn.reply("200 OK", "granted"),
        _ => conn.reply(
            &format!(
                "401 No\nwww-authenticate: Bearer realm=\"http://{REGISTRY}/token\"\n\
                 link: <http://{REGISTRY}/next>; rel=next\nlocation: http://{REGISTRY}/moved"
            ),
            "",
        ),
    })?;
    let _towline = run_for(&script, "")?;
    let answer = ask("[::1]:31999", "GET /v2/")?;
    assert_eq!(
        answer.header("www-authenticate"),
        Some(r#"Bearer realm="http://[::1]:31999/token""#)
    );
    assert_eq!(
        answer.header("link"),
        Some("<http://[::1]:31999/next>; rel=next")
    );
    assert_eq!(answer.header("location"), Some("http://[::1]:31999/moved"));
    assert_eq!(ask("[::1]:31999", "GET /token?scope=x")?.text(), "granted");
    Ok(())
}

#[test]
fn nothing_a_client_sends_chooses_the_destination() -> Result<()> {
    let rig = Rig::new()?;
    let (registry, other) = (says(&rig, "registry")?, says(&rig, "other")?);
    let (_towline, at) = (run_for(&registry, "")?, &other.address);
    for request in [
        format!("GET http://{at}/v2/"),
        format!("GET /v2/\nhost: {at}"),
        format!("GET /v2/?ns={at}"),
        format!("GET //{at}/"),
    ] {
        assert_eq!(ask(ROUTED, &request)?.text(), "registry", "{request}");
    }
    expect_error(
        &ask(ROUTED, &format!("CONNECT {at}"))?.expect(405)?,
        &["not a proxy"],
    )?;
    assert!(other.seen().is_empty());
    Ok(())
}

#[test]
fn a_pull_only_realm_takes_a_post_for_tokens_alone() -> Result<()> {
    let (rig, client) = (Rig::new()?, Pair::authority("client")?);
    let registry = rig.script(|_, _, conn| {
        conn.reply(
            "401 No\nwww-authenticate: Bearer realm=\"https://core/token\"",
            "",
        )
    })?;
    let _core = Registry::new()?
        .tls(&client.issue(FAR_NAMES)?)
        .start(&rig.far, REGISTRY)?;
    let tls = json!({ "caFile": client.cert, "certFile": client.cert, "keyFile": client.key });
    let _towline = run_route(
        json!({ "upstream": registry.url(), "realm": { "upstream": format!("https://{REGISTRY}"), "tls": tls } }),
    )?;
    ask(ROUTED, "GET /v2/")?;
    ask(ROUTED, "POST /.towline/realm/token")?.expect(404)?;
    ask(ROUTED, "POST /.towline/realm/v2/a/blobs/uploads/")?
        .expect(403)
        .map(drop)
}

#[test]
fn the_registrys_reason_phrase_reaches_the_runtime() -> Result<()> {
    let (rig, containerd) = (Rig::new()?, Containerd::start()?);
    let held_back = "403 Held back by the scanner";
    let _towline = run_for(
        &rig.script(move |_, _, conn| conn.reply(held_back, ""))?,
        "",
    )?;
    expect_text(
        &containerd.pull(&format!("{ROUTED}/app:1")).fails()?,
        &[held_back],
    )
}

/// The bytes that a process has copied out of its memory with `write` and its like.
fn copied_out(towline: &Towline) -> Result<usize> {
    let counts = std::fs::read_to_string(format!("/proc/{}/io", towline.pid()))?;
    let written = counts.lines().find_map(|line| line.strip_prefix("wchar: "));
    Ok(written.context("no I/O accounting")?.parse()?)
}

#[test]
fn plain_blobs_are_spliced_counted_and_leave_the_connection_usable() -> Result<()> {
    let (rig, blob) = (Rig::new()?, noise(1, 32 * MIB + 7));
    let served = blob.clone();
    let towline = run_for(
        &rig.script(move |_, request, conn| send_blob(conn, request, &served, 20 * MIB))?,
        "",
    )?;
    let mut conn = Conn::open(ROUTED)?;
    // The second request waits behind the first one's body.
    conn.send(GET_BLOB).and_then(|()| conn.send(GET_BLOB))?;
    for _ in 0..2 {
        ensure!(conn.receive()?.body == blob);
    }
    assert_eq!(
        (
            towline.metric("response_bytes_total")?,
            towline.metric("resumes_total")?
        ),
        (2 * blob.len() as u64, 2)
    );
    check!(copied_out(&towline)? < blob.len() / 2)
}

#[test]
fn a_clients_connection_is_not_paced_whatever_the_default() -> Result<()> {
    let rig = Rig::new()?;
    let _towline = run_for(&says(&rig, "ok")?, "")?;
    let mut conn = Conn::open(ROUTED)?;
    conn.ask("GET /v2/")?.expect(200)?;
    let on_loopback = cmd!("ss", "-HOtip", "dst", "127.0.0.1").run()?;
    let accepted = on_loopback
        .lines()
        .find(|line| line.contains("\"towline\""));
    expect_text(accepted.context("no accepted socket")?, &[" reno "])
}
