//! Blob redirects to object storage.

use crate::support::*;

/// A registry that redirects every request to `location`.
fn redirecting(rig: &Rig, location: String) -> Result<Script> {
    rig.script(move |number, _, conn| {
        conn.reply(
            &format!(
                "307 Moved\nlocation: {}",
                location.replace('N', &number.to_string())
            ),
            "",
        )
    })
}

/// Real Distribution, which redirects to its own storage as nginx serves it.
fn with_nginx(rig: &Rig, secure: &mut Secure, storage: Option<&Pair>) -> Result<[Process; 2]> {
    let (scheme, tls) = storage.map_or(("http", ";".to_owned()), |Pair { cert, key }| {
        let files = format!(
            "ssl_certificate {}; ssl_certificate_key {};",
            cert.display(),
            key.display()
        );
        let no_identity = "ssl_verify_client optional_no_ca; if ($ssl_client_s_dn) { return 400; }";
        ("https", format!("ssl; {files} {no_identity}"))
    });
    let server = format!(
        "listen 10.99.0.4:9000 {tls} root {}; if ($http_authorization) {{ return 400; }}",
        secure.registry.storage.display()
    );
    let base = format!("{scheme}://10.99.0.4:9000");
    secure.registry.config["middleware"] =
        json!({ "storage": [{ "name": "redirect", "options": { "baseurl": base } }] });
    Ok([
        rig.far
            .run(|| xtask::rig::nginx(&format!("server {{ {server} }}"), 1, "10.99.0.4:9000"))?,
        secure.start(rig)?,
    ])
}

#[test]
fn storage_under_a_system_root_sees_neither_password_nor_certificate() -> Result<()> {
    let (rig, mut secure, public) = (Rig::new()?, Secure::new()?, Pair::authority("Public CA")?);
    let (login, client) = (secure.registry.require_password()?, secure.ca.issue("")?);
    let _servers = with_nginx(&rig, &mut secure, Some(&public.issue(FAR_NAMES)?))?;
    let mut command = run_command(&secure.flags())?;
    command
        .arg("--cert-file")
        .arg(&client.cert)
        .arg("--key-file")
        .arg(&client.key);
    let towline = Towline::start(command.env("SSL_CERT_FILE", &public.cert))?;
    secure.pull(&format!("--src-creds {login}"))?;
    assert!(towline.metric("response_bytes_total")? > secure.image.size());
    Ok(())
}

#[test]
fn storage_under_the_routes_ca_is_trusted() -> Result<()> {
    let (rig, mut secure) = (Rig::new()?, Secure::new()?);
    let pair = secure.ca.issue(FAR_NAMES)?;
    let _servers = with_nginx(&rig, &mut secure, Some(&pair))?;
    let towline = run(&secure.flags())?;
    secure.pull("")?;
    assert!(towline.metric("response_bytes_total")? > secure.image.size());
    Ok(())
}

#[test]
fn storage_with_an_untrusted_certificate_fails_the_pull_and_is_named() -> Result<()> {
    let (rig, mut secure) = (Rig::new()?, Secure::new()?);
    let pair = Pair::authority("Stranger")?.issue(FAR_NAMES)?;
    let _servers = with_nginx(&rig, &mut secure, Some(&pair))?;
    let towline = run(&secure.flags())?;
    assert!(secure.pull("").is_err());
    let said = Containerd::start()?
        .pull(&format!("{ROUTED}/app:1"))
        .fails()?;
    expect_text(
        &said,
        &[
            "10.99.0.4:9000",
            "Stranger",
            "trust.nodeBundle",
            "`proxy`",
            "followRedirects: false",
        ],
    )?;
    assert_eq!(route_status(&towline)?["health"], "failing");
    Ok(())
}

#[test]
fn a_refusal_from_storage_names_it_and_challenges_nobody() -> Result<()> {
    let rig = Rig::new()?;
    let storage = rig.script(|_, _, conn| {
        conn.reply(
            "401 No\nwww-authenticate: Basic realm=s3",
            "<Error>sig=secret</Error>",
        )
    })?;
    let _towline = run_for(
        &redirecting(&rig, format!("{}/x?sig=secret", storage.url()))?,
        "",
    )?;
    let answer = ask(ROUTED, GET_BLOB)?.expect(401)?;
    expect_error(&answer, &[&storage.address, "401"])?;
    expect_text(&answer.line, &[&storage.address])?;
    assert!(answer.header("www-authenticate").is_none() && !answer.text().contains("secret"));
    Ok(())
}

#[test]
fn a_hop_from_https_to_http_needs_consent() -> Result<()> {
    let (rig, mut secure) = (Rig::new()?, Secure::new()?);
    let (_servers, mut route) = (with_nginx(&rig, &mut secure, None)?, secure.route());
    let towline = run_route(route.clone())?;
    let blob = ask(
        ROUTED,
        &format!("GET /v2/app/blobs/{}", secure.image.layers[0].0),
    )?;
    expect_error(&blob.expect(502)?, &["allowHttpRedirects"])?;
    towline.stop()?;
    route["allowHttpRedirects"] = true.into();
    let _towline = run_route(route)?;
    secure.pull("")
}

#[test]
fn a_cut_blob_resumes_by_way_of_the_registry_with_each_url_exact() -> Result<()> {
    let (rig, blob) = (Rig::new()?, noise(1, 2 * MIB));
    let served = blob.clone();
    let storage = rig.script(move |_, request, conn| send_blob(conn, request, &served, MIB))?;
    let registry = redirecting(
        &rig,
        format!("{}/a/../b%2f?sig=secret%2B+|N", storage.url()),
    )?;
    let towline = run_for(&registry, "--access-log --log-level debug")?;
    assert!(
        ask(
            ROUTED,
            &format!("{GET_BLOB}\nauthorization: Bearer x\ncookie: y\nx-api-key: z")
        )?
        .body
            == blob
    );

    let seen = storage.seen();
    let targets: Vec<_> = seen.iter().map(Message::target).collect();
    assert_eq!(
        targets,
        ["/a/../b%2f?sig=secret%2B+|0", "/a/../b%2f?sig=secret%2B+|1"]
    );
    assert!(
        seen.iter()
            .flat_map(|request| &request.headers)
            .all(|(name, _)| name == "host" || name == "range")
    );
    assert_eq!(registry.seen()[1].header("authorization"), Some("Bearer x"));
    expect_text(
        &towline.log(),
        &[
            "DEBUG",
            "following a redirect",
            "broke",
            "asking for bytes=1048576-",
        ],
    )?;
    assert!(!towline.log().contains("secret"));
    Ok(())
}

#[test]
fn a_route_can_leave_redirects_to_the_client() -> Result<()> {
    let rig = Rig::new()?;
    let registry = redirecting(&rig, "http://10.99.0.4:9000/x".into())?;
    let _towline = run_route(json!({ "upstream": registry.url(), "followRedirects": false }))?;
    assert_eq!(
        ask(ROUTED, GET_BLOB)?.expect(307)?.header("location"),
        Some("http://10.99.0.4:9000/x")
    );
    Ok(())
}

#[test]
fn endless_redirects_are_cut_off() -> Result<()> {
    let rig = Rig::new()?;
    let registry = redirecting(&rig, "/again-N".into())?;
    let _towline = run_for(&registry, "")?;
    expect_error(
        &ask(ROUTED, GET_BLOB)?.expect(502)?,
        &["more than 10 times"],
    )?;
    assert_eq!(registry.seen().len(), 11);
    Ok(())
}

#[test]
fn a_name_that_resolves_to_loopback_is_not_followed() -> Result<()> {
    let rig = Rig::new()?;
    let private = Script::serve(
        std::net::TcpListener::bind("127.0.0.1:9000")?,
        |_, _, conn| conn.reply("200 OK", ""),
    )?;
    let registry = redirecting(&rig, "http://storage.test:9000/x?sig=secret".into())?;
    let flags = format!("run --route 31999={}", registry.url());
    let _towline = Towline::start(&mut with_hosts("127.0.0.1 storage.test\n", &flags)?)?;
    let answer = ask(ROUTED, GET_BLOB)?.expect(502)?;
    expect_error(&answer, &["storage.test", "a loopback address"])?;
    assert!(private.seen().is_empty() && !answer.text().contains("secret"));
    Ok(())
}
