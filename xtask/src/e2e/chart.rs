//! The chart's values, judged by its schema and by the API server.

use std::fs;

use anyhow::{Result, ensure};
use serde_json::{Value, json};
use xtask::{cluster::ControlPlane, cmd::Run, expect_text, rig::scratch};

use super::{objects::object, shown};

/// Teaches the API server a kind that an operator or OpenShift would bring.
pub fn define(
    control: &ControlPlane,
    group: &str,
    kind: &str,
    plural: &str,
    scope: &str,
) -> Result<()> {
    let schema = json!({ "openAPIV3Schema": { "type": "object", "x-kubernetes-preserve-unknown-fields": true } });
    let versions = json!([{ "name": "v1", "served": true, "storage": true, "schema": schema }]);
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

pub fn values(control: &ControlPlane) -> Result<()> {
    define(
        control,
        "monitoring.coreos.com",
        "PodMonitor",
        "podmonitors",
        "Namespaced",
    )?;
    define(
        control,
        "monitoring.coreos.com",
        "PrometheusRule",
        "prometheusrules",
        "Namespaced",
    )?;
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
        "trust": { "files": { "ca.crt": awkward }, "configMaps": ["corp.ca"], "secrets": ["client"], "nodeBundle": "/etc/ssl/certs/ca.crt" },
        "proxy": { "https": "http://proxy", "noProxy": awkward, "secret": "proxy" }, "nodeTrust": { "dir": "/etc/containers/certs.d" },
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
