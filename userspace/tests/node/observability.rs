//! Status, logs, metrics, alerts and the dashboard.

use std::fs;

use xtask::rig::clients::without_proxy;

use crate::support::*;

#[test]
fn status_shows_health_bytes_and_the_last_error() -> Result<()> {
    let rig = Rig::new()?;
    expect_text(
        &towline("status", "")?.fails()?,
        &["no towline answers at 127.0.0.1:9731", "add --cluster"],
    )?;
    let _towline = run_for(
        &says(&rig, "12345")?,
        "--route 32000=http://10.99.0.3 --hold-timeout 200ms",
    )?;
    ask(ROUTED, GET_BLOB).and_then(|_| ask("127.0.0.1:32000", GET_BLOB))?;

    let text = towline("status", "")?.run()?;
    expect_text(
        &text,
        &[
            "ready, redirect ebpf",
            "healthy",
            "5 B",
            "--route 31999",
            "10.99.0.3:80 (failing)",
            "last error of 32000",
        ],
    )?;
    let json: Value = serde_json::from_str(&towline("status", "--output json")?.run()?)?;
    assert_eq!(
        (&json["routes"][0]["bytes"], &json["routes"][1]["health"]),
        (&json!(5), &json!("failing"))
    );

    let on_terminal = cmd!("script", "-qc", format!("{BINARY} status"), "/dev/null")
        .env_remove("NO_COLOR")
        .run()?;
    assert!(on_terminal.contains("\x1b[32mhealthy") && !text.contains('\x1b'));
    Ok(())
}

#[test]
fn status_and_pulls_quote_another_server_on_the_admin_address() -> Result<()> {
    let _rig = Rig::new()?;
    let _other = Script::serve(
        std::net::TcpListener::bind("127.0.0.1:9731")?,
        |_, _, conn| conn.reply("200 OK", "It works!"),
    )?;
    for command in ["status", "pulls"] {
        let said = towline(command, "")?.fails()?;
        expect_text(&said, &["It works!", "--admin-listen"])?;
        assert!(!said.contains("--cluster"), "{said}");
    }
    Ok(())
}

#[test]
fn logs_are_json_on_request_and_a_flood_of_failures_is_cut_short() -> Result<()> {
    let rig = Rig::new()?;
    let towline = run_for(
        &rig.script(|_, _, conn| conn.write("\x1b[31m\r\n\r\n"))?,
        "--log-format json --access-log",
    )?;
    for _ in 0..30 {
        ask(ROUTED, "GET /v2/a\"b/tags/list?token=secret")?.expect(502)?;
    }
    // A line is written after its response, by another thread.
    let lines = towline.until(10, "a line for each request", || {
        let log = towline.log();
        let lines: Vec<Value> = log
            .lines()
            .map(serde_json::from_str)
            .collect::<Result<_, _>>()?;
        let is_access =
            |line: &&Value| line["path"] == "/v2/a\"b/tags/list" && line["status"] == 502;
        ensure!(lines.iter().filter(is_access).count() == 30);
        Ok(lines)
    })?;
    assert_eq!(
        lines.iter().filter(|line| line["level"] == "WARN").count(),
        5
    );
    assert!(!towline.log().contains("secret"));
    Ok(())
}

#[test]
fn the_alert_rules_pass_their_tests() -> Result<()> {
    expect_text(
        &cmd!(
            "promtool",
            "test",
            "rules",
            xtask::root().join("deploy/alerts-test.yaml")
        )
        .run()?,
        &["SUCCESS"],
    )
}

#[test]
fn prometheus_accepts_the_metrics_and_answers_every_query() -> Result<()> {
    let (rig, secure) = (Rig::new()?, Secure::new()?);
    // A Service route has `towline_endpoints`, even with no API server to ask.
    // The other route fails, which gives the causes of failures a series.
    let Pair { cert, key } = Pair::authority("cache")?;
    let cache = json!({ "dir": scratch::folder("cache")?, "size": "10Mi", "listen": "127.0.0.1:9733", "peers": ["127.0.0.1:9733"], "tls": { "certFile": cert, "keyFile": key } });
    let service = json!({ "cache": cache, "routes": [
        { "port": 1, "service": { "namespace": "a", "name": "b" } },
        { "port": 2, "upstream": "http://10.99.0.2:1", "holdTimeout": "100ms" },
    ] });
    let flags = format!(
        "{} --config {}",
        secure.flags(),
        scratch::file("config.yaml", service.to_string())?.display()
    );
    let (_registry, towline) = (
        secure.start(&rig)?,
        Towline::spawn(&mut run_command(&flags)?)?,
    );
    eventually(10, "the route", || secure.pull(""))?;
    ask("127.0.0.1:2", "GET /v2/")?.expect(503)?;
    let metrics = towline.admin("/metrics")?;
    assert_eq!(
        cmd!("promtool", "check", "metrics")
            .outcome(metrics.as_bytes())?
            .text(),
        ""
    );
    assert!(
        !metrics.contains("app"),
        "a repository's name became a label"
    );

    let job = json!({ "job_name": "towline", "scrape_interval": "200ms", "static_configs": [{ "targets": ["127.0.0.1:9731"] }] });
    let config = scratch::file(
        "prometheus.yml",
        json!({ "scrape_configs": [job] }).to_string(),
    )?;
    let mut server = cmd!(
        "prometheus",
        "--web.listen-address=127.0.0.1:9090",
        "--config.file",
        config,
        "--storage.tsdb.path",
        scratch::folder("tsdb")?
    );
    let _prometheus = Process::serve(&mut server, "127.0.0.1:9090")?;

    let files = xtask::root().join("deploy/chart/files");
    let dashboard: Value = serde_json::from_slice(&fs::read(files.join("dashboard.json"))?)?;
    let targets = dashboard["panels"]
        .as_array()
        .into_iter()
        .flatten()
        .filter_map(|panel| panel["targets"].as_array())
        .flatten();
    let panels = targets
        .filter_map(|target| target["expr"].as_str())
        .map(|query| {
            query
                .replace("$__rate_interval", "1m")
                .replace("$instance", ".*")
        });
    let alerts = fs::read_to_string(files.join("alerts.yaml"))?;
    let alerted = alerts
        .split(|c: char| !c.is_ascii_lowercase() && c != '_')
        .filter(|word| word.starts_with("towline_"));
    let queries: Vec<_> = panels.chain(alerted.map(str::to_owned)).collect();
    assert!(queries.len() > 20);
    for query in queries {
        let mut promtool = cmd!(
            "promtool",
            "query",
            "instant",
            "http://127.0.0.1:9090",
            query
        );
        eventually(30, &query, || {
            expect_text(&without_proxy(&mut promtool).run()?, &["=>"])
        })?;
    }
    Ok(())
}
