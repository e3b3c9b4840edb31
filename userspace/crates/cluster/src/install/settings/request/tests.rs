//! Tests of how flags are laid over stored settings.

use std::fs;

use serde_json::json;

use super::*;
use crate::install::settings::testing::{Files, request};

fn after(files: &Files, runs: &[&str]) -> Result<Settings, ConfigError> {
    let run = |stored: Settings, flags: &&str| {
        Ok(request(files, flags)?
            .lay_over(&stored, towline_base::version::VERSION)?
            .settings)
    };
    runs.iter().try_fold(Settings::default(), run)
}

#[test]
fn repeating_any_of_the_flags_or_none_changes_nothing() {
    let files = Files::new();
    let parts = [
        "preset airgap",
        "config=two-routes.yaml",
        "route=3 ca=a.pem",
        "set=metrics.rules=true",
        "values=route-4.yaml",
        "discover=b",
    ];
    let all = parts.join(" ");
    let first = after(&files, &[&all]).unwrap();
    for again in parts
        .into_iter()
        .chain(["", "route=3", "route=1", "discover=zarf"])
    {
        assert_eq!(after(&files, &[&all, again]).unwrap(), first, "{again}");
    }
    assert_eq!(first.config().unwrap().routes.len(), 4);
    assert_eq!(first.flags(), ["--preset zarf", "--airgap"]);
}

#[test]
fn a_config_file_travels_with_its_files_and_a_key_only_in_the_secret() {
    let files = Files::new();
    let settings = after(&files, &["config=two-routes.yaml"]).unwrap();
    let (certificate, key) = files.pair_a();
    assert_eq!(
        settings.values.get("trust.files"),
        &json!({ "ca-1.crt": certificate })
    );
    assert_eq!(
        settings.values.get("trust.secretFiles"),
        &json!({ "tls-1.crt": certificate, "tls-1.key": key })
    );
    assert!(settings.config().unwrap().routes[0].policy.allow_push);
}

#[test]
fn setting_a_key_of_a_route_that_the_same_run_adds_names_the_order() {
    let (files, set) = (Files::new(), "set=routes[0].readAhead=true");
    for adds in ["config=bare-route.yaml", "route=1"] {
        let error = after(&files, &[&format!("{adds} {set}")]).unwrap_err();
        assert!(error.to_string().contains("in a second run"), "{error}");
        let config = after(&files, &[adds, set]).unwrap().config().unwrap();
        assert!(config.routes[0].policy.read_ahead);
    }
}

#[test]
fn whatever_the_daemon_reads_is_stored_as_the_chart_wants_it() {
    let files = Files::new();
    let typed = json!({ "port": " 1", "upstream": "HTTP://a ", "parallelRanges": "4", "readAhead": "Yes", "allowUsers": ["7"] });
    let clean = json!({ "port": 1, "upstream": "http://a", "parallelRanges": 4, "readAhead": true, "allowUsers": [7] });
    fs::write(
        files.path("typed.yaml"),
        json!({ "routes": [typed], "discover": [{ "namespace": 7, "allowUsers": "all" }] })
            .to_string(),
    )
    .unwrap();
    let settings = after(
        &files,
        &["config=typed.yaml image=m/t:1", "set=log.level=debug"],
    )
    .unwrap();
    assert_eq!(settings.values.get("routes"), &json!([clean]));
    assert_eq!(settings.values.get("discover")[0]["namespace"], "7");

    let stored = Settings {
        values: json!({ "routes": [typed] }).into(),
        ..Settings::default()
    };
    let upgraded = request(&files, "")
        .unwrap()
        .lay_over(&stored, "0.2.0")
        .unwrap();
    assert_eq!(upgraded.settings.values.get("routes"), &json!([clean]));
}

#[test]
fn a_ca_for_a_discovered_namespace_changes_no_other_key_and_stays() {
    let runs = [
        "discover=b",
        "set=discover[0].readAhead=true,discover[0].tls.serverName=c",
        "discover=b ca=a.pem",
        "discover=b",
    ];
    let tls = json!({ "caFile": "ca-1.crt", "serverName": "c" });
    assert_eq!(
        after(&Files::new(), &runs).unwrap().values.get("discover"),
        &json!([{ "namespace": "b", "readAhead": true, "tls": tls }])
    );
}

#[test]
fn a_replaced_file_goes_and_its_successor_keeps_its_name() {
    let files = Files::new();
    let rotated = after(&files, &["route=1 ca=a.pem", "route=1 ca=b.pem"]).unwrap();
    let names: Vec<_> = rotated
        .values
        .get("trust.files")
        .as_object()
        .unwrap()
        .keys()
        .collect();
    assert_eq!(names, ["ca-2.crt"]);
    assert_eq!(
        after(
            &files,
            &["route=1 ca=a.pem", "route=1 ca=b.pem", "route=1 ca=b.pem"]
        )
        .unwrap(),
        rotated
    );
}

#[test]
fn routes_are_removed_by_null_or_an_empty_list() {
    let files = Files::new();
    fs::write(files.path("none.yaml"), "routes: []").unwrap();
    for (flags, expected) in [
        ("set=routes[0]=null", &[2][..]),
        ("set=routes=null route=5", &[5]),
        ("values=none.yaml values=route-4.yaml", &[4]),
    ] {
        let settings = after(&files, &["config=two-routes.yaml", flags]).unwrap();
        let ports: Vec<_> = settings
            .config()
            .unwrap()
            .routes
            .iter()
            .map(|route| route.port)
            .collect();
        assert_eq!(ports, expected, "{flags}");
        assert_eq!(
            settings.values.get("trust.secretFiles") == &json!({}),
            expected != [2],
            "{flags}"
        );
    }
}

#[test]
fn an_image_and_the_air_gap_replace_each_other() {
    let files = Files::new();
    let digest = format!("sha256:{}", "0".repeat(64));
    let settings = after(&files, &["airgap", &format!("image=m:5000/t@{digest}")]).unwrap();
    assert!(!settings.airgap);
    assert_eq!(
        settings.values.overrides()["image"],
        json!({ "repository": "m:5000/t", "tag": "", "digest": digest })
    );
    assert!(after(&files, &["image=m/t:1", "airgap"]).unwrap().airgap);
}

#[test]
fn what_cannot_apply_is_refused_with_the_flag_to_use() {
    let files = Files::new();
    let pinned = format!("image=m/t:1@sha256:{}", "0".repeat(64));
    for (runs, expected) in [
        (&[&*pinned, "set=image.tag=2"][..], "set image.digest too"),
        (&["airgap", "set=image.tag=2"], "pass --image"),
        (&["set=proxy.http=http://<hidden>@a"], "put the secret back"),
        (
            &["route=1 ca=a.pem", r"set=trust.files.ca-1\.crt=null"],
            "ca-1.crt: a route in the values names this file",
        ),
        (&["set=routes=1"], "--set: routes"),
    ] {
        let error = after(&files, runs).unwrap_err().to_string();
        assert!(error.contains(expected), "{runs:?}: {error}");
    }
}

#[test]
fn the_image_of_another_version_is_not_kept() {
    let files = Files::new();
    let upgrade = |stored, flags| {
        request(&files, flags)
            .unwrap()
            .lay_over(&after(&files, &[stored]).unwrap(), "0.0.1")
            .map(drop)
    };
    assert!(
        upgrade("image=m/t:0.0.1", "")
            .unwrap_err()
            .to_string()
            .contains("--image")
    );
    assert_eq!(upgrade("image=m/t:0.0.1", "image=m/t:2"), Ok(()));
    assert_eq!(upgrade("set=image.repository=m/t", ""), Ok(()));
}
