//! `towline bench`, and `towline doctor` with an image. The token tests cover their logins too.

use std::{process::Command, thread::sleep, time::Duration};

use crate::{ingress::*, support::*};

const IMAGE: &str = "127.0.0.1:31999/app:1";

/// The JSON that a command prints, after checking its exit code.
fn report(command: &mut Command, code: i32) -> Result<Value> {
    let outcome = command.words("--output json").outcome(&[])?;
    ensure!(outcome.code == Some(code), "{}", outcome.text());
    ensure!(!outcome.text().contains("hunter"), "{}", outcome.text());
    serde_json::from_str(&outcome.stdout).context(outcome.stderr)
}

fn seconds(value: &Value) -> f64 {
    value.as_f64().unwrap_or(f64::NAN)
}

#[test]
fn an_index_behind_a_login_is_pulled_both_ways_and_each_phase_is_timed() -> Result<()> {
    let (rig, mut secure) = (Rig::new()?, Secure::new()?);
    let image = Image::random_index(&scratch::folder("image")?, &[2 * MIB, 1000])?;
    secure.registry.store(&[("multi:1", &image)])?;
    let login = secure.registry.require_password()?;
    let (_registry, daemon) = (secure.start(&rig)?, run(&secure.flags())?);
    let bench = |login: &str, flags: &str| {
        let mut bench = towline("bench", &format!("multi:1 {flags} {}", secure.flags()))?;
        bench.env("REGISTRY_LOGIN", login);
        anyhow::Ok(bench)
    };

    let result = report(&mut bench(login, "--rounds 3")?, 0)?;
    assert_eq!(
        (&result["rounds"], &result["layers"]),
        (&json!(3), &json!(2))
    );
    for way in ["towline", "direct"] {
        for phase in ["total", "login", "tag", "index", "manifest", "layers"] {
            let [median, worst] =
                ["median", "worst"].map(|kind| seconds(&result[way][kind][phase]));
            assert!(0.0 < median && median <= worst, "{way} {phase}: {result:#}");
        }
    }
    // Only the pulls through towline have passed the daemon.
    let sent = route_status(&daemon)?["bytes"]
        .as_u64()
        .context("no bytes")?;
    assert_eq!(sent / image.size(), 3);

    let outcome = bench(login, "--rounds 1")?.outcome(&[])?;
    expect_text(
        &outcome.stdout,
        &[
            "direct, worst",
            "MANIFEST",
            "Unpacking is not included",
            "The limit is",
        ],
    )?;
    expect_text(&outcome.stderr, &["round 1 of 1, through towline"])?;

    for (login, words) in [("", "REGISTRY_LOGIN"), ("ann:hunter3", "refuses the login")] {
        expect_text(
            &report(&mut bench(login, "")?, 1)?["problem"].to_string(),
            &[words],
        )?;
    }
    check!(bench("hunter2", "")?.outcome(&[])?.code == Some(2))
}

#[test]
fn a_pull_that_a_runtime_would_refuse_fails_bench_and_doctor() -> Result<()> {
    let site = Site::new()?;
    for (damaged, step, words) in [
        ("manifests", "manifest", "does not match its digest"),
        ("blobs", "blob", "does not match its digest"),
        ("missing", "blob", "404"),
    ] {
        let ingress = site.ingress("10.99.0.2:0", move |_, request, conn| {
            let mut answer = distribution(request, request.target())?;
            // The daemon hashes no blob of this size itself.
            let is_layer = answer.body.len() > MIB;
            if damaged == "missing" && is_layer {
                return conn.reply("404 Not Found", "");
            } else if is_for(damaged, request) && (is_layer || damaged == "manifests") {
                // One digit for another keeps a manifest valid JSON.
                if let Some(digit) = answer.body.iter_mut().rfind(|byte| byte.is_ascii_digit()) {
                    *digit ^= 1;
                }
            }
            let body = begin(&answer, conn)?;
            conn.write(body)
        })?;
        let flags = config_flag(site.route(&ingress.address, json!({})))?;
        let _daemon = run(&flags)?;
        towline("doctor", &flags)?.run()?;
        let flags = format!("{IMAGE} {flags}");
        expect_text(
            &report(&mut towline("bench", &flags)?, 1)?["problem"].to_string(),
            &["through towline", words],
        )?;
        let steps = report(&mut towline("doctor", &flags)?, 1)?["steps"].take();
        let last = steps
            .as_array()
            .and_then(|steps| steps.last())
            .context("no steps")?;
        assert_eq!(
            (&last["step"], &last["verdict"]),
            (&json!(step), &json!("fail"))
        );
        expect_text(&last.to_string(), &[words])?;
    }
    Ok(())
}

#[test]
fn doctor_tries_an_image_without_a_daemon_and_bench_needs_one() -> Result<()> {
    let (rig, secure) = (Rig::new()?, Secure::new()?);
    let (_registry, flags) = (secure.start(&rig)?, format!("{IMAGE} {}", secure.flags()));
    expect_text(
        &towline("doctor", &flags)?.run()?,
        &["ok    manifest", "ok    blob"],
    )?;
    expect_text(
        &towline("bench", &flags)?.fails()?,
        &["do not reach towline"],
    )?;

    let _daemon = run(&secure.flags())?;
    expect_text(
        &towline("bench", IMAGE)?.run()?,
        &["towline, median", "give the flags of `towline run`"],
    )?;
    expect_text(
        &towline("bench", "127.0.0.1:31999/app:2")?.fails()?,
        &["404", "name and tag"],
    )
}

#[test]
fn storage_that_the_route_leaves_to_the_client_is_verified_and_gets_no_login() -> Result<()> {
    let site = Site::new()?;
    let untrusted = Pair::authority("Other CA")?.issue(FAR_NAMES)?;
    let impostor = site
        .rig
        .script_with("10.99.0.3:0", Some(&untrusted), |_, request, conn| {
            pass_on(request, conn)
        })?;
    for (storage, code) in [(site.faithful("10.99.0.3:0")?, 0), (impostor, 1)] {
        let address = storage.address.clone();
        let ingress = site.ingress("10.99.0.2:0", move |_, request, conn| {
            if request.header("authorization").is_none() {
                conn.reply("401 No\nwww-authenticate: Basic realm=\"r\"", "")
            } else if is_for("blobs", request) {
                conn.reply(
                    &format!("307 Moved\nlocation: https://{address}{}", request.target()),
                    "",
                )
            } else {
                pass_on(request, conn)
            }
        })?;
        let flags = config_flag(site.route(&ingress.address, json!({ "followRedirects": false })))?;
        let _daemon = run(&flags)?;
        let mut bench = towline("bench", &format!("{IMAGE} --rounds 1 {flags}"))?;
        report(bench.env("REGISTRY_LOGIN", "ann:hunter2"), code)?;
        let seen = storage.seen();
        assert_eq!(seen.is_empty(), code == 1);
        assert!(
            seen.iter()
                .all(|request| request.header("authorization").is_none())
        );
    }
    Ok(())
}

/// Benchmarks an image with these layers behind a slow ingress. Returns the limit.
fn limit_behind(layers: &[usize], ingress: impl xtask::rig::http::Answer) -> Result<Value> {
    let (rig, registry) = (Rig::new()?, Registry::new()?);
    registry.store(&[(
        "app:1",
        &Image::random(&scratch::folder("image")?, 1, layers)?,
    )])?;
    let (_registry, ingress) = (registry.start(&rig.far, BEHIND)?, rig.script(ingress)?);
    let flags = format!("--route 31999={}", ingress.url());
    let _daemon = run(&flags)?;
    Ok(report(
        &mut towline("bench", &format!("{IMAGE} --rounds 3 {flags}"))?,
        0,
    )?["limit"]
        .take())
}

#[test]
fn a_registry_that_is_slow_to_answer_calls_for_read_ahead() -> Result<()> {
    let limit = limit_behind(&[1000; 12], |_, request, conn| {
        sleep(Duration::from_millis(400));
        pass_on(request, conn)
    })?;
    check!(
        limit["kind"] == "requests" && limit["setting"] == "readAhead: true",
        "{limit}"
    )
}

#[test]
fn a_limit_on_each_connection_calls_for_parallel_ranges() -> Result<()> {
    let limit = limit_behind(&[15 * MIB], |_, request, conn| {
        let answer = distribution(request, request.target())?;
        begin(&answer, conn)?
            .chunks(MIB / 4)
            .try_for_each(|piece| conn.write(piece).map(|()| sleep(Duration::from_millis(60))))
    })?;
    check!(
        limit["kind"] == "transfer" && limit["setting"] == "parallelRanges: 4",
        "{limit}"
    )
}

#[test]
fn three_layers_are_fetched_at_a_time_and_the_timeout_ends_a_pull() -> Result<()> {
    let (rig, registry) = (Rig::new()?, Registry::new()?);
    let image = Image::random(&scratch::folder("image")?, 1, &[1000; 5])?;
    registry.store(&[("app:1", &image)])?;
    let _registry = registry.start(&rig.far, BEHIND)?;
    let is_layer = move |request: &Message| {
        image
            .layers
            .iter()
            .any(|(digest, _)| request.target().ends_with(digest))
    };
    let hangs = is_layer.clone();
    let ingress = rig.script(move |_, request, conn| {
        if hangs(request) {
            stall(conn)
        } else {
            pass_on(request, conn)
        }
    })?;
    let _daemon = run_for(&ingress, "")?;
    let output = within(4.0..25.0, || {
        towline("bench", &format!("{IMAGE} --timeout 4s"))?.fails()
    })?;
    expect_text(&output, &["had not ended after 4s", "--timeout"])?;
    check!(ingress.seen().into_iter().filter(is_layer).count() == 3)
}

#[test]
fn answers_that_containerd_takes_are_taken() -> Result<()> {
    let site = Site::new()?;
    let (_daemon, _ingress) =
        site.behind(json!({ "followRedirects": false }), |_, request, conn| {
            let path = request.target();
            if path.starts_with("/token") {
                conn.reply("200 OK", r#"{"token":"t","access_token":""}"#)
            } else if request.header("authorization") != Some("Bearer t") {
                conn.reply(
                    "401 No\nwww-authenticate: Bearer realm=\"http://127.0.0.1:31999/token\"",
                    "",
                )
            } else if request.line.starts_with("HEAD") {
                conn.reply("405 No", "")
            } else if let Some((_, digest)) = path.split_once("/blobs/") {
                conn.reply(&format!("307 Moved\nlocation: ../data/{digest}"), "")
            } else {
                pass_on_to(&path.replace("/data/", "/blobs/"), request, conn)
            }
        })?;
    report(&mut towline("bench", &format!("{IMAGE} --rounds 1"))?, 0).map(drop)
}
