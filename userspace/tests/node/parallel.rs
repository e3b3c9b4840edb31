//! `parallelRanges`. The fault tests cover it too.

use std::sync::Arc;

use crate::support::*;

#[test]
fn a_large_blob_comes_in_order_from_every_endpoint() -> Result<()> {
    let (rig, blob) = (Rig::new()?, Arc::new(noise(1, 41 * MIB + 3)));
    let replica = |address| {
        let served = blob.clone();
        rig.script_at(address, move |_, request, conn| {
            send_blob(conn, request, &served, usize::MAX)
        })
    };
    let replicas = [replica("10.99.0.2:80")?, replica("10.99.0.3:80")?];
    let flags = format!(
        "run {}",
        config_flag(json!({ "upstream": "http://registry.test", "parallelRanges": 4 }))?
    );
    let _towline = Towline::start(&mut with_hosts(
        "10.99.0.2 registry.test\n10.99.0.3 registry.test\n",
        &flags,
    )?)?;
    expect_blob(&blob)?;
    assert!(replicas.iter().all(|replica| {
        replica
            .seen()
            .iter()
            .any(|request| request.header("range").is_some())
    }));
    Ok(())
}

#[test]
fn a_registry_without_ranges_is_asked_once_and_streams_on() -> Result<()> {
    let (rig, blob) = (Rig::new()?, Arc::new(noise(1, 30 * MIB)));
    for refusal in [None, Some("416 No")] {
        let served = blob.clone();
        let script =
            rig.script(
                move |_, request, conn| match request.header("range").and(refusal) {
                    Some(status) => conn.reply(status, ""),
                    None => conn.reply("200 OK", &*served),
                },
            )?;
        let _towline = run_route(json!({ "upstream": script.url(), "parallelRanges": 4 }))?;
        expect_blob(&blob)?;
        assert_eq!(script.seen().len(), 2);
    }
    Ok(())
}

#[test]
fn containerd_pulls_ranges_from_distribution() -> Result<()> {
    let (rig, secure) = (Rig::new()?, Secure::new()?);
    secure.registry.store(&[(
        "big:1",
        &Image::random(&scratch::folder("image")?, 2, &[50 * MIB])?,
    )])?;
    let (registry, mut route) = (secure.start(&rig)?, secure.route());
    route["parallelRanges"] = 4.into();
    let towline = run_route(route)?;
    Containerd::start()?
        .pull(&format!("{ROUTED}/big:1"))
        .run()?;
    // Distribution logs each request. The first of the 13 parts comes with the 200.
    eventually(5, "twelve ranges", || {
        check!(registry.log().matches("HTTP/1.1\" 206 ").count() == 12)
    })?;
    assert_eq!(
        (
            towline.metric("resumes_total")?,
            towline.metric("failures_total")?
        ),
        (0, 0)
    );
    Ok(())
}

#[test]
fn parts_from_storage_outlive_the_clients_token() -> Result<()> {
    let (rig, blob) = (Rig::new()?, Arc::new(noise(1, 30 * MIB)));
    let served = blob.clone();
    let storage =
        rig.script(move |_, request, conn| send_blob(conn, request, &served, usize::MAX))?;
    let moved = format!("307 Moved\nlocation: {}/signed", storage.url());
    let registry = rig.script(move |number, _, conn| {
        conn.reply(if number == 0 { &moved } else { "401 Expired" }, "")
    })?;
    let _towline = run_route(json!({ "upstream": registry.url(), "parallelRanges": 4 }))?;
    expect_blob(&blob)?;
    assert_eq!((registry.seen().len(), storage.seen().len()), (1, 8));
    Ok(())
}

#[test]
fn a_request_that_brings_its_own_range_is_not_split() -> Result<()> {
    let (rig, blob) = (Rig::new()?, Arc::new(noise(1, 30 * MIB)));
    let served = blob.clone();
    let script =
        rig.script(move |_, request, conn| send_blob(conn, request, &served, usize::MAX))?;
    let _towline = run_route(json!({ "upstream": script.url(), "parallelRanges": 4 }))?;
    let answer = ask(ROUTED, &format!("{GET_BLOB}\nrange: bytes=0-"))?.expect(206)?;
    assert!(answer.body == *blob && script.seen().len() == 1);
    Ok(())
}
