//! A registry with a login, and towline's reading of pull secrets against that of the real kubelet.

use std::{collections::BTreeSet, thread::sleep, time::Duration};

use anyhow::{Result, bail, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use xtask::{cmd, cmd::Run, eventually};

use super::{
    objects::{self, object},
    output::shown,
    world::World,
};

pub const HOST: &str = "127.0.0.1:31999";

/// So long that `base64` wraps the login.
pub const PASSWORD: &str = "PLANTED-pull-secret-that-goes-on-for-long-enough-to-be-wrapped";

/// Starts a registry on node2 that wants the login `ann`, which the Secret `default/pull` has.
pub fn deploy_registry(world: &World) -> Result<()> {
    let control = &world.control;
    world.deploy_registry()?;
    let users =
        json!({ "stringData": { "htpasswd": cmd!("htpasswd", "-nbB", "ann", PASSWORD).run()? } });
    control
        .kubectl("-n registry patch secret tls --patch")
        .arg(users.to_string())
        .run()?;
    restart_registry(world, "/stored")?;
    control.apply(&secret("default/pull", &json!({ HOST: login(PASSWORD) })))
}

/// Starts that registry anew, with its content in `folder`.
pub fn restart_registry(world: &World, folder: &str) -> Result<()> {
    let variables = [
        ("REGISTRY_AUTH_HTPASSWD_REALM", "registry"),
        ("REGISTRY_AUTH_HTPASSWD_PATH", "/volume/htpasswd"),
        ("REGISTRY_STORAGE_FILESYSTEM_ROOTDIRECTORY", folder),
    ];
    world.restart_registry("node2", &variables)
}

pub fn login(password: &str) -> Value {
    json!({ "username": "ann", "password": password })
}

pub fn secret(name: &str, auths: &Value) -> Value {
    secret_of_type(
        name,
        "kubernetes.io/dockerconfigjson",
        ".dockerconfigjson",
        &json!({ "auths": auths }),
    )
}

fn secret_of_type(name: &str, kind: &str, file: &str, content: &Value) -> Value {
    object(
        "v1",
        "Secret",
        name,
        json!({ "type": kind, "stringData": { file: content.to_string() } }),
    )
}

/// A pod on this node that pulls `image` from the registry with these Secrets.
pub fn pod(name: &str, node: &str, image: &str, secrets: &[&str]) -> Value {
    let mut pod = objects::pod(name, node, &format!("{HOST}/{image}"));
    pod["spec"]["imagePullSecrets"] = secrets.iter().map(|name| json!({ "name": name })).collect();
    pod
}

/// Waits for the kubelet's first pull of a pod's image, and returns whether that has worked.
pub fn has_pulled(world: &World, name: &str) -> Result<bool> {
    let (namespace, name) = name.split_once('/').unwrap_or(("default", name));
    eventually(120, name, || {
        let pod = world.control.get(&format!("-n {namespace} pod {name}"))?;
        let status = &pod["status"]["containerStatuses"][0];
        let waiting = &status["state"]["waiting"];
        let has_failed = waiting["message"]
            .as_str()
            .is_some_and(|message| !message.contains("QPS"));
        match status["imageID"].as_str() {
            Some(id) if !id.is_empty() => Ok(true),
            _ if has_failed => Ok(false),
            _ => bail!("{status}"),
        }
    })
}

/// Each row has a pod's name, whether it can pull, and its Secrets. A null stands for one that does not exist.
fn rows() -> Vec<(&'static str, bool, Vec<Value>)> {
    let (good, stale) = (login(PASSWORD), login("stale"));
    let auth = BASE64_STANDARD.encode(format!("ann:{PASSWORD}"));
    let with = |auths: Value| secret("", &auths);
    let under = |key: &str| vec![with(json!({ key: good }))];
    let with_auth = |auth: String| vec![with(json!({ HOST: { "auth": auth } }))];
    let typed =
        |kind: &str, file: &str, content: Value| vec![secret_of_type("", kind, file, &content)];
    let config = json!({ "auths": { HOST: good } });
    vec![
        ("plain", true, under(HOST)),
        (
            "wrapped",
            true,
            with_auth(format!("{}\r\n{}\n", &auth[..76], &auth[76..])),
        ),
        ("spaced", false, with_auth(format!("{auth} "))),
        ("no-colon", false, with_auth(BASE64_STANDARD.encode("ann"))),
        (
            "auth-first",
            true,
            vec![with(
                json!({ HOST: { "auth": auth, "username": "ann", "password": "stale" } }),
            )],
        ),
        (
            "capitals",
            true,
            typed(
                "kubernetes.io/dockerconfigjson",
                ".dockerconfigjson",
                json!({ "Auths": { HOST: { "AUTH": auth, "email": null } } }),
            ),
        ),
        (
            "dockercfg",
            true,
            typed(
                "kubernetes.io/dockercfg",
                ".dockercfg",
                json!({ HOST: good }),
            ),
        ),
        (
            "opaque",
            false,
            typed("Opaque", ".dockerconfigjson", config),
        ),
        ("url", true, under("https://bo@127.0.0.1:31999/v1/?a=b")),
        ("other-scheme", false, under("docker://127.0.0.1:31999")),
        ("wildcard", true, under("*.0.*.1*:31999")),
        ("one-wildcard", false, under("*:31999")),
        ("any-port", false, under("127.0.0.1:*")),
        ("no-port", false, under("127.0.0.1")),
        ("localhost", false, under("localhost:31999")),
        ("start-of-path", true, under("127.0.0.1:31999/v2/ap")),
        ("with-tag", false, under("127.0.0.1:31999/app:1")),
        ("stale", false, vec![with(json!({ HOST: stale }))]),
        (
            "stale-entry",
            true,
            vec![with(json!({ "127.0.0.1:31999/app": stale, HOST: good }))],
        ),
        (
            "stale-secret",
            true,
            vec![with(json!({ HOST: stale })), with(json!({ HOST: good }))],
        ),
        (
            "missing-secret",
            true,
            vec![Value::Null, with(json!({ HOST: good }))],
        ),
        (
            "broken-entry",
            false,
            vec![with(
                json!({ "other.invalid": { "auth": "!" }, HOST: good }),
            )],
        ),
        (
            "broken-secret",
            false,
            vec![
                with(json!({ HOST: good })),
                with(json!({ HOST: { "password": 1 } })),
            ],
        ),
        ("none", false, vec![]),
    ]
}

/// `images`, `status`, `doctor --pod` and `--pull-secret` have to say of each pod's Secrets what the kubelet does.
pub fn compare_with_kubelet(world: &World) -> Result<()> {
    let (control, rows) = (&world.control, rows());
    control.namespace("secrets")?;
    // A node may read a Secret only a moment after its pod has been created, and a kubelet that is early pulls without it.
    for grant in [
        "role nodes --verb get,list,watch --resource secrets",
        "rolebinding nodes --role nodes --group system:nodes",
    ] {
        control
            .kubectl(&format!("-n secrets create {grant}"))
            .run()?;
    }
    let mut pods = Vec::new();
    for ((name, _, secrets), node) in rows.iter().zip(world.nodes.iter().cycle()) {
        let names: Vec<_> = (0..secrets.len())
            .map(|number| format!("{name}-{number}"))
            .collect();
        for (name, mut secret) in names
            .iter()
            .zip(secrets.clone())
            .filter(|(_, secret)| !secret.is_null())
        {
            secret["metadata"] = json!({ "namespace": "secrets", "name": name });
            control.apply(&secret)?;
        }
        let names: Vec<_> = names.iter().map(String::as_str).collect();
        pods.push(pod(&format!("secrets/{name}"), &node.name, "app:1", &names));
    }
    for pod in &pods {
        control.apply(pod)?;
        // A kubelet starts five pulls a second, and fails the others.
        sleep(Duration::from_millis(200));
    }
    let report: Value =
        serde_json::from_str(&world.towline("images --output json").outcome(&[])?.stdout)?;
    let errors = report["images"][0]["errors"]
        .as_array()
        .into_iter()
        .flatten();
    let refused: BTreeSet<_> = errors
        .filter_map(|error| error["users"].as_array())
        .flatten()
        .filter_map(Value::as_str)
        .collect();
    let mut differences = Vec::new();
    for (name, expected, secrets) in &rows {
        let pod = format!("secrets/{name}");
        let mut verdicts = vec![
            ("the kubelet", has_pulled(world, &pod)?),
            ("images", !refused.contains(&*pod)),
        ];
        let doctor = world
            .towline(&format!("doctor --pod {pod}"))
            .outcome(&[])?
            .stdout;
        ensure!(
            doctor.contains("FAIL  secret") != doctor.contains("ok    blob"),
            "{doctor}"
        );
        verdicts.push(("doctor --pod", doctor.contains("ok    blob")));
        if secrets.len() == 1 {
            let bench = format!(
                "bench {HOST}/app:1 --cluster --node node1 --rounds 1 --pull-secret {pod}-0"
            );
            verdicts.push(("bench", world.towline(&bench).run().is_ok()));
        }
        if verdicts.iter().any(|(_, works)| works != expected) {
            differences.push(format!("{name}: {verdicts:?}"));
        }
    }
    ensure!(differences.is_empty(), "{differences:#?}");
    let status = world.towline("status --cluster").fails()?;
    for (name, works, _) in &rows {
        ensure!(
            status.contains(&format!("secrets/{name} on")) != *works,
            "{name}: {status}"
        );
    }
    control
        .kubectl("-n secrets delete pods --all --wait=false")
        .run()?;
    shown(format_args!(
        "towline and the kubelet agree on {} ways to write pull secrets",
        rows.len()
    ));
    Ok(())
}
