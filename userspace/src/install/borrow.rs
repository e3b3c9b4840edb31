//! Chooses, for each node, an image that it already has for the launcher to run in.
//!
//! Nodes with the same choice share a DaemonSet. One of those also takes the nodes that join later.

use std::{cmp::Reverse, collections::BTreeMap};

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::{
    cluster::{items, word},
    detect::Facts,
    pods,
};
use crate::text;

#[derive(Debug, PartialEq)]
pub struct Group {
    pub name: String,
    pub image: String,
    /// With `open`, the nodes that it leaves to other groups; otherwise its own.
    nodes: Vec<String>,
    open: bool,
}

pub fn assign(facts: &Facts, given: Option<&str>) -> Result<Vec<Group>> {
    let mut by_image: BTreeMap<&str, Vec<&Value>> =
        given.map(|image| (image, Vec::new())).into_iter().collect();
    for node in facts.nodes.iter().filter(|_| given.is_none()) {
        match choose(node, facts) {
            Some(image) => by_image.entry(image).or_default().push(node),
            None if !pods::is_ready(node) => {}
            None => bail!(
                "the node {} reports no image to borrow; name one that all nodes have with --host-image",
                pods::name(node)
            ),
        }
    }
    ensure!(
        !by_image.is_empty(),
        "there is no node to find an image on; name one with --host-image"
    );

    // Nodes that join later are likeliest to resemble the youngest.
    let youngest = |nodes: &[&Value]| {
        nodes
            .iter()
            .map(|node| word(&node["metadata"]["creationTimestamp"]).to_owned())
            .max()
    };
    let open = by_image
        .iter()
        .max_by_key(|(_, nodes)| youngest(nodes))
        .map_or("", |(image, _)| *image);
    let existing = |image: &str| {
        facts
            .daemon_sets
            .iter()
            .find(|set| set.borrowed.as_deref() == Some(image))
    };
    let plain_name_taken = by_image
        .keys()
        .any(|image| existing(image).is_some_and(|set| set.name == "towline"));
    let group = |&image: &&str| {
        let listed = by_image
            .iter()
            .filter(|(other, _)| (**other == image) != (image == open));
        Group {
            name: match existing(image) {
                Some(set) => set.name.clone(),
                None if image == open && !plain_name_taken => "towline".into(),
                None => format!("towline-{:.8}", text::sha256(image.as_bytes())),
            },
            image: image.into(),
            nodes: listed
                .flat_map(|(_, nodes)| nodes)
                .map(|node| pods::name(node).into())
                .collect(),
            open: image == open,
        }
    };
    Ok(by_image.keys().map(group).collect())
}

/// What works on a node stays. Otherwise the newest sandbox image is best, because the kubelet
/// never collects it. A node lists only its largest images, so that may be out of sight; then the
/// one that most nodes have will do, which is kept for as long as towline's container uses it.
fn choose<'a>(node: &'a Value, facts: &'a Facts) -> Option<&'a str> {
    let here = || {
        facts
            .pods
            .iter()
            .filter(|pod| pods::node_of(pod) == pods::name(node))
    };
    let missing: Vec<_> = here()
        .filter(|pod| pods::lacks_image(pod))
        .filter_map(pods::borrowed_image)
        .collect();
    let working = here()
        .filter(|pod| pods::is_ready(pod) && !pods::is_leaving(pod))
        .filter_map(pods::borrowed_image);
    let rank = |(image, size): &(&str, u64)| {
        let repository = image
            .rsplit('/')
            .next()
            .and_then(|last| last.split([':', '@']).next())
            .unwrap_or("");
        let sandbox =
            repository.contains("pause") || ["ose-pod", "pod-infrastructure"].contains(&repository);
        let version: Vec<u32> = image
            .rsplit(':')
            .next()
            .unwrap_or("")
            .split(['.', 'v', '-'])
            .filter_map(|n| n.parse().ok())
            .collect();
        let holders = || {
            facts
                .nodes
                .iter()
                .filter(|other| images(other).any(|(name, _)| name == *image))
                .count()
        };
        (
            sandbox.then_some(version),
            if sandbox { 0 } else { holders() },
            Reverse(*size),
        )
    };
    let listed = || {
        images(node)
            .filter(|(image, _)| !missing.contains(image))
            .max_by_key(rank)
            .map(|(image, _)| image)
    };
    working
        .into_iter()
        .find(|image| !missing.contains(image))
        .or_else(listed)
}

/// Each image's name, a tag if it has one, and its size.
fn images(node: &Value) -> impl Iterator<Item = (&str, u64)> {
    items(&node["status"]["images"]).iter().filter_map(|image| {
        let names = items(&image["names"])
            .iter()
            .map(word)
            .filter(|name| !name.contains('<') && !name.starts_with("sha256:"));
        Some((
            names.min_by_key(|name| name.contains('@'))?,
            image["sizeBytes"].as_u64().unwrap_or(0),
        ))
    })
}

impl Group {
    pub fn affinity(&self) -> Option<Value> {
        // A field requirement takes one value. Those of a term must all hold, and one term must.
        let operator = if self.open { "NotIn" } else { "In" };
        let each = self
            .nodes
            .iter()
            .map(|node| json!({ "key": "metadata.name", "operator": operator, "values": [node] }));
        let terms: Vec<_> = match (self.open, self.nodes.is_empty()) {
            (true, true) => return None,
            (true, false) => vec![json!({ "matchFields": each.collect::<Vec<_>>() })],
            (false, _) => each
                .map(|field| json!({ "matchFields": [field] }))
                .collect(),
        };
        Some(
            json!({ "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": { "nodeSelectorTerms": terms } } }),
        )
    }

    pub fn describe_nodes(&self) -> String {
        match (self.open, self.nodes.is_empty()) {
            (true, true) => "all nodes".into(),
            (true, false) => "all other nodes".into(),
            (false, _) => self.nodes.join(", "),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::install::detect::DaemonSet;

    fn node(name: &str, images: &[&str]) -> Value {
        let images: Vec<_> = images
            .iter()
            .map(|image| json!({ "names": ["x@sha256:1", image], "sizeBytes": image.len() }))
            .collect();
        let status =
            json!({ "images": images, "conditions": [{ "type": "Ready", "status": "True" }] });
        json!({ "metadata": { "name": name, "creationTimestamp": name }, "status": status })
    }

    fn images_of(facts: &Facts) -> Vec<String> {
        assign(facts, None)
            .unwrap()
            .iter()
            .map(|group| format!("{} on {}", group.image, group.describe_nodes()))
            .collect()
    }

    #[test]
    fn the_newest_sandbox_image_is_preferred_and_then_the_commonest() {
        let nodes = vec![node("a", &["r/app:1", "r/pause:3.9", "r/pause:3.10"])];
        assert_eq!(
            images_of(&Facts {
                nodes,
                ..Facts::default()
            }),
            ["r/pause:3.10 on all nodes"]
        );
        let nodes = vec![
            node("a", &["r/x:1", "r/proxy:1"]),
            node("b", &["r/y:1", "r/proxy:1"]),
        ];
        assert_eq!(
            images_of(&Facts {
                nodes,
                ..Facts::default()
            }),
            ["r/proxy:1 on all nodes"]
        );
    }

    #[test]
    fn a_working_node_stays_put_and_one_without_its_image_moves() {
        let pod = |node: &str, status: Value| {
            let container = json!({ "image": "r/pause:1", "command": ["/payload/launcher"] });
            json!({ "spec": { "nodeName": node, "containers": [container] }, "status": status })
        };
        let facts = Facts {
            nodes: vec![
                node("a", &["r/pause:1", "r/pause:2"]),
                node("b", &["r/pause:1", "r/other:1"]),
            ],
            pods: vec![
                pod(
                    "a",
                    json!({ "conditions": [{ "type": "Ready", "status": "True" }] }),
                ),
                pod(
                    "b",
                    json!({ "containerStatuses": [{ "state": { "waiting": { "reason": "ErrImageNeverPull" } } }] }),
                ),
            ],
            daemon_sets: vec![DaemonSet {
                name: "towline".into(),
                borrowed: Some("r/pause:1".into()),
            }],
            ..Facts::default()
        };
        assert_eq!(
            images_of(&facts),
            ["r/other:1 on all other nodes", "r/pause:1 on a"]
        );
        assert_eq!(assign(&facts, None).unwrap()[1].name, "towline");
    }
}
