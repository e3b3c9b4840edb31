//! The chart's values, judged by its schema and by the API server.

use std::fs;

use anyhow::{Context, Result, ensure};
use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::{Value, json};
use xtask::{cluster::ControlPlane, cmd::Run, expect_text, rig::scratch};

use super::{objects::object, output::shown, stage::Stage};

/// Teaches the API server a kind that an operator or OpenShift would bring.
pub fn define(
    control: &ControlPlane,
    api_version: &str,
    kind: &str,
    plural: &str,
    scope: &str,
) -> Result<()> {
    let (group, version) = api_version.split_once('/').context("no group")?;
    let schema = json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
    let versions = json!([{ "name": version, "served": true, "storage": true, "schema": schema }]);
    let spec = json!({ "group": group, "scope": scope, "names": { "kind": kind, "plural": plural }, "versions": versions });
    control.apply(&object(
        "apiextensions.k8s.io/v1",
        "CustomResourceDefinition",
        &format!("{plural}.{group}"),
        json!({ "spec": spec }),
    ))?;
    xtask::eventually(20, kind, || {
        control.get(&format!("{plural}.{group}")).map(drop)
    })
}

/// Rendered YAML as objects, in the order of their kinds and names.
pub fn parse(control: &ControlPlane, yaml: &str) -> Result<Vec<Value>> {
    let json = control
        .kubectl("create --dry-run=client --validate=false -o json -f -")
        .feed(yaml.as_bytes())?;
    let mut objects = serde_json::Deserializer::from_str(&json)
        .into_iter()
        .collect::<Result<Vec<Value>, _>>()?;
    objects.sort_by_key(|object| json!([object["kind"], object["metadata"]["name"]]).to_string());
    Ok(objects)
}

pub fn define_monitoring(control: &ControlPlane) -> Result<()> {
    for (kind, plural) in [
        ("PodMonitor", "podmonitors"),
        ("PrometheusRule", "prometheusrules"),
    ] {
        define(
            control,
            "monitoring.coreos.com/v1",
            kind,
            plural,
            "Namespaced",
        )?;
    }
    Ok(())
}

/// Gives the objects that install names after their content the chart's names.
fn restore_names(value: &mut Value) {
    match value {
        Value::String(name) if name.starts_with("towline-config-") => *name = "towline".into(),
        Value::String(name) if name.starts_with("towline-proxy-") => *name = "towline-proxy".into(),
        Value::Array(items) => items.iter_mut().for_each(restore_names),
        Value::Object(map) => map.values_mut().for_each(restore_names),
        _ => {}
    }
}

/// An object without install's own marks, and with its config file as data.
pub fn essence(mut object: Value) -> Result<Value> {
    restore_names(&mut object);
    if let Some(labels) = object["metadata"]["labels"].as_object_mut() {
        labels.remove("towline/installation");
    }
    if let Some(Value::Object(annotations)) =
        object.pointer_mut("/spec/template/metadata/annotations")
    {
        annotations.retain(|key, _| !key.ends_with("revision"));
    }
    if let Some(Value::Object(metadata)) = object.pointer_mut("/spec/template/metadata") {
        metadata.retain(|_, value| *value != json!({}));
    }
    let is_secret = object["kind"] == "Secret";
    if let Some(file) = object.pointer_mut("/data/config.yaml") {
        let text = file.as_str().unwrap_or_default();
        let yaml = if is_secret {
            BASE64_STANDARD.decode(text)?
        } else {
            text.into()
        };
        *file = serde_saphyr::from_slice(&yaml)?;
    }
    Ok(object)
}

pub fn values(stage: &Stage) -> Result<()> {
    let control = &stage.control;
    define_monitoring(control)?;
    ["registry", "zarf"]
        .into_iter()
        .try_for_each(|name| control.namespace(name))?;
    let render = |values: &str| {
        let mut helm = control.helm("template towline --namespace default --values");
        helm.arg(scratch::file("values.yaml", values)?)
            .arg(xtask::root().join("deploy/chart"))
            .run()
    };

    let awkward = "a\"b: $(c)\n# {{ d }}";
    let everything = json!({
        "discover": [{ "namespace": "registry", "answerTimeout": "10m" }], "image": { "pullSecrets": ["mirror"] }, "log": { "access": true, "level": "debug" },
        "routes": [{ "port": 1, "upstream": "https://a", "proxy": "http://ann:hunter2@proxy" }], "maxSurge": 3, "priorityQuota": true,
        "seccompProfile": { "type": "Localhost", "localhostProfile": "a.json" }, "tolerations": [{ "key": "a", "operator": "Exists" }],
        "trust": { "files": { "ca.crt": awkward }, "secretFiles": { "tls.key": awkward }, "configMaps": ["corp.ca"], "secrets": ["client"], "nodeBundle": "/etc/ssl/certs/ca.crt" },
        "proxy": { "https": "http://proxy", "http": "http://ann:hunter2@proxy", "noProxy": awkward, "secret": "proxy" }, "nodeTrust": { "dir": "/etc/containers/certs.d" },
        "raiseMemlock": true, "seLinuxType": "own_t", "appArmorProfile": { "type": "RuntimeDefault" }, "openshift": { "enabled": true },
        "networkPolicy": { "enabled": true, "namespace": "registry", "nodeCIDRs": ["10.0.0.0/8"], "ports": [5000, "https"] },
        "metrics": { "podMonitor": true, "rules": true, "dashboard": true, "labels": { "release": "1" } },
        "podLabels": { "team": "1" }, "podAnnotations": { "note": awkward }, "extraEnv": [{ "name": "A", "value": "1" }],
    });
    let rendered = render(&everything.to_string())?;
    let objects = parse(control, &rendered)?;
    ensure!(objects[0]["data"]["ca.crt"] == awkward, "{}", objects[0]);
    expect_text(
        &json!(objects).to_string(),
        &[
            "PodMonitor",
            "TowlineDown",
            "grafana_dashboard",
            "NetworkPolicy",
            "own_t",
            "TOWLINE_LOG_LEVEL",
            "SYS_RESOURCE",
            "RuntimeDefault",
            "$$(c)",
        ],
    )?;

    let file = scratch::file("values.yaml", everything.to_string())?;
    let dry_run = format!(
        "install --dry-run=client --namespace default --values {}",
        file.display()
    );
    let mut ours = parse(control, &stage.towline(&dry_run).run()?)?;
    ours.retain(|object| object["kind"] != "Namespace");
    ensure!(ours.len() == objects.len());
    for (ours, helms) in ours.into_iter().zip(objects) {
        let (ours, helms) = (essence(ours)?, essence(helms)?);
        ensure!(
            ours == helms,
            "install has\n{ours}\nwhere Helm has\n{helms}"
        );
    }
    shown("with every value set, install and Helm give the same objects");

    let mut renders = vec![rendered];
    for page in fs::read_dir(xtask::root().join("docs"))?.flatten() {
        for example in fs::read_to_string(page.path())?
            .split("```yaml\n# values.yaml")
            .skip(1)
        {
            renders.push(render(example.split("```").next().unwrap_or(""))?);
        }
    }
    ensure!(renders.len() > 2, "the manual's examples were not found");
    for yaml in &renders {
        control
            .kubectl("apply --server-side --force-conflicts --dry-run=server -f -")
            .feed(yaml.as_bytes())?;
    }
    for bad in [
        "redirect: iptables",
        "rotues: []",
        "routes: [{port: 1}]",
        "networkPolicy: {enabled: true}",
    ] {
        ensure!(render(bad).is_err(), "the chart accepts `{bad}`");
    }
    shown(
        "the API server accepts every value and the manual's examples, and the schema refuses mistakes",
    );
    Ok(())
}
