//! The objects to apply, made from the committed renders of the chart.
//!
//! The chart alone says what an object looks like. A feature is whatever its render adds to the
//! plain one; this file only fills in names and data.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{
    borrow::Group,
    cluster::{Id, OWNER_LABEL},
    payload::Payload,
    routes::Routes,
};
use crate::text;

/// On a pod, tells which install it stems from.
pub const REVISION: &str = "towline/revision";

macro_rules! render {
    ($name:literal) => {
        serde_saphyr::from_multiple::<Value>(include_str!(concat!(
            "../../../deploy/manifests/",
            $name,
            ".yaml"
        )))?
    };
}

pub struct Choices<'a> {
    pub namespace: &'a str,
    pub routes: &'a Routes,
    pub cluster_wide: bool,
    pub openshift: bool,
    pub zarf_grant: bool,
    pub node_trust: Option<&'a str>,
    pub image: Option<&'a str>,
    pub airgap: Option<(Payload, Vec<Group>)>,
}

/// In the order in which they are applied.
#[derive(Default)]
pub struct Manifests {
    /// What must exist before a pod can be tried.
    pub foundation: Vec<Value>,
    pub support: Vec<Value>,
    pub daemon_sets: Vec<Value>,
}

impl Manifests {
    pub fn build(choices: &Choices) -> Result<Self> {
        let plain = Value::Array(render!("towline"));
        let mut objects = plain.clone();
        for (wanted, render) in [
            (choices.cluster_wide, render!("variants/zarf")),
            (!choices.cluster_wide, render!("variants/discover")),
            (choices.openshift, render!("variants/openshift")),
            (choices.zarf_grant, render!("variants/zarf-scc")),
            (choices.node_trust.is_some(), render!("variants/node-trust")),
            (choices.airgap.is_some(), render!("variants/airgap")),
        ] {
            if wanted {
                overlay(&mut objects, &plain, &render.into());
            }
        }

        let mut manifests = Self::default();
        for object in objects.as_array_mut().into_iter().flatten() {
            manifests.add(object.take(), choices)?;
        }
        manifests
            .foundation
            .sort_by_key(|object| object["kind"] != "Namespace");
        Ok(manifests)
    }

    pub fn all(&self) -> impl Iterator<Item = &Value> {
        self.foundation
            .iter()
            .chain(&self.support)
            .chain(&self.daemon_sets)
    }

    fn add(&mut self, mut object: Value, choices: &Choices) -> Result<()> {
        let (Id { kind, name, .. }, namespace) = (Id::of(&object), choices.namespace);
        object["metadata"]["labels"][OWNER_LABEL] = namespace.into();
        for pointer in ["/metadata/namespace", "/subjects/0/namespace"] {
            if let Some(place) = object.pointer_mut(pointer) {
                *place = namespace.into();
            }
        }
        match kind.as_str() {
            "Namespace" => self.foundation.push_mut(object)["metadata"]["name"] = namespace.into(),
            "ServiceAccount" => self.foundation.push(object),
            "SecurityContextConstraints" => {
                self.foundation.push_mut(object)["users"] =
                    json!([format!("system:serviceaccount:{namespace}:towline")]);
            }
            "Role" | "RoleBinding" => {
                for watched in choices.routes.config.namespaces() {
                    self.support.push_mut(object.clone())["metadata"]["namespace"] = watched.into();
                }
            }
            "ConfigMap" if name == "towline" => {
                for (name, data) in choices
                    .airgap
                    .iter()
                    .flat_map(|(payload, _)| &payload.parts)
                {
                    let mut part = json!({ "apiVersion": "v1", "kind": kind, "metadata": object["metadata"], "immutable": true, "binaryData": data });
                    part["metadata"]["name"] = name.as_str().into();
                    self.support.push(part);
                }
                self.support.push_mut(object)["data"] = json!(choices.routes.files);
            }
            "DaemonSet" => self.daemon_sets = daemon_sets(object, choices)?,
            _ => self.support.push(object),
        }
        Ok(())
    }
}

fn daemon_sets(mut set: Value, choices: &Choices) -> Result<Vec<Value>> {
    let pod = &mut set["spec"]["template"]["spec"];
    if let Some(folder) = choices.node_trust {
        volume(pod, "node-trust")?["hostPath"]["path"] = folder.into();
    }
    if let Some(image) = choices.image {
        pod["containers"][0]["image"] = image.into();
    }
    let mut sets = Vec::new();
    if let Some((payload, groups)) = &choices.airgap {
        pod["containers"][0]["command"][1] = payload.sha256.as_str().into();
        let sources = payload
            .parts
            .iter()
            .map(|(name, _)| json!({ "configMap": { "name": name } }));
        volume(pod, "payload")?["projected"]["sources"] = sources.collect();
        for group in groups {
            let set = sets.push_mut(set.clone());
            set["metadata"]["name"] = group.name.as_str().into();
            set["spec"]["selector"]["matchLabels"]["towline/daemonset"] =
                group.name.as_str().into();
            let template = &mut set["spec"]["template"];
            template["metadata"]["labels"]["towline/daemonset"] = group.name.as_str().into();
            template["spec"]["containers"][0]["image"] = group.image.as_str().into();
            if let Some(affinity) = group.affinity() {
                template["spec"]["affinity"] = affinity;
            }
        }
    } else {
        sets.push(set);
    }
    for template in sets.iter_mut().map(|set| &mut set["spec"]["template"]) {
        // With the config in it, a finished rollout means that the new routes are live.
        let revision = text::sha256(
            json!([template, choices.routes.files])
                .to_string()
                .as_bytes(),
        );
        template["metadata"]["annotations"][REVISION] = revision[..16].into();
    }
    Ok(sets)
}

fn volume<'a>(pod: &'a mut Value, name: &str) -> Result<&'a mut Value> {
    let mut volumes = pod["volumes"].as_array_mut().into_iter().flatten();
    volumes
        .find(|volume| volume["name"] == name)
        .with_context(|| format!("the chart has no volume {name}"))
}

/// Makes to `target` the additions and changes that lead from `plain` to `variant`.
fn overlay(target: &mut Value, plain: &Value, variant: &Value) {
    let key = |item: &Value| json!([item["kind"], item["metadata"]["name"], item["name"]]);
    match (target, variant) {
        _ if plain == variant => {}
        (Value::Object(target), Value::Object(variant)) => {
            for (name, value) in variant {
                overlay(
                    target.entry(name).or_insert(Value::Null),
                    &plain[name],
                    value,
                );
            }
        }
        (Value::Array(target), Value::Array(variant))
            if variant.iter().all(|item| key(item) != key(&Value::Null)) =>
        {
            for item in variant {
                let before = super::cluster::items(plain)
                    .iter()
                    .find(|old| key(old) == key(item));
                match target.iter_mut().find(|own| key(own) == key(item)) {
                    Some(own) => overlay(own, before.unwrap_or(&Value::Null), item),
                    None => target.push(item.clone()),
                }
            }
        }
        (target, variant) => *target = variant.clone(),
    }
}
