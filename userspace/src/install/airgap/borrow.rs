//! Chooses, for each node, an image that it already has for the launcher to run in.
//!
//! Nodes with the same architecture and image share a DaemonSet. Nothing on a Node tells that it has
//! been re-imaged, and nothing of towline's runs there to react. So for each architecture one
//! DaemonSet, with the image that nodes are moving to, has a pod on every node. Where its image is
//! still missing that pod stands by, and it starts when the node comes back with the image.

use std::collections::BTreeMap;

use anyhow::{Result, bail};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Node, Pod},
};
use kube::ResourceExt;

use super::candidates::{Candidates, sandbox_version};
use crate::{
    cluster::{nodes, pods, routing::Routing, snapshot::ClusterSnapshot},
    config::ConfigError,
    hash,
    problem::Problem,
};

pub const ARCHITECTURE_LABEL: &str = "kubernetes.io/arch";

/// The nodes that one DaemonSet serves.
#[derive(Debug, PartialEq)]
pub struct NodeGroup {
    pub name: String,
    pub architecture: &'static str,
    pub image: String,
    pub nodes: Vec<String>,
    /// Whether it has pods on all other nodes of its architecture too, present and future.
    pub is_catch_all: bool,
}

pub struct ImageChooser<'a> {
    snapshot: &'a ClusterSnapshot,
    /// What earlier installs left.
    installed: &'a [&'a DaemonSet],
    candidates: Candidates<'a>,
    /// The administrator's choice.
    named: Option<&'a str>,
    /// Whether nodes pull at every start, so that they need not have that image.
    pub always_pulls: bool,
}

impl<'a> ImageChooser<'a> {
    pub fn new(
        snapshot: &'a ClusterSnapshot,
        installed: &'a [&'a DaemonSet],
        routing: Routing<'a>,
        named: Option<&'a str>,
    ) -> Result<Self> {
        if let Some(image) = named.filter(|image| routing.serves_image(image)) {
            let problem = format!(
                "{image} comes from a port that towline itself serves; name an image that nodes have without it"
            );
            bail!(ConfigError::new("--host-image", problem));
        }
        let candidates = Candidates::new(snapshot, routing);
        Ok(Self {
            snapshot,
            installed,
            candidates,
            named,
            always_pulls: false,
        })
    }

    pub fn groups(&self, architectures: &[&'static str]) -> Result<Vec<NodeGroup>> {
        let mut groups = Vec::new();
        for &architecture in architectures {
            // A node that has not told its architecture counts as of the first.
            let is_of_it = |node: &&Node| {
                nodes::architecture(node).unwrap_or(architectures[0]) == architecture
            };
            let by_image = self.assign(self.snapshot.nodes.iter().filter(is_of_it))?;
            let coming = self.coming_image(architecture, &by_image)?;
            groups.extend(by_image.iter().map(|(&image, nodes)| {
                NodeGroup {
                    name: self
                        .existing(architecture, image)
                        .map(ResourceExt::name_any)
                        .unwrap_or_default(),
                    architecture,
                    image: image.into(),
                    nodes: nodes.iter().map(|node| node.name_any()).collect(),
                    is_catch_all: image == coming,
                }
            }));
        }
        self.name_new(&mut groups);
        Ok(groups)
    }

    fn assign(
        &self,
        nodes: impl Iterator<Item = &'a Node>,
    ) -> Result<BTreeMap<&'a str, Vec<&'a Node>>> {
        let mut by_image: BTreeMap<_, Vec<_>> = self
            .named
            .map(|image| (image, Vec::new()))
            .into_iter()
            .collect();
        for node in nodes {
            match self.choose(node) {
                Some(image) => by_image.entry(image).or_default().push(node),
                None if !nodes::is_ready(node) => {}
                None => bail!(Problem::new(
                    format!(
                        "the node {} reports no image to borrow, other than any from a routed port \
                         or behind a pull secret",
                        node.name_any()
                    ),
                    "name one that it has with --host-image",
                )),
            }
        }
        Ok(by_image)
    }

    /// The named image wherever it is or may be; else what works on the node; else the best there.
    fn choose(&self, node: &'a Node) -> Option<&'a str> {
        if self.always_pulls && self.named.is_some() {
            return self.named;
        }
        let name = node.name_any();
        let own = self
            .installed
            .iter()
            .flat_map(|set| self.snapshot.pods_of(set));
        let here: Vec<&Pod> = own.filter(|pod| pods::node_of(pod) == name).collect();
        let images_of = |test: fn(&Pod) -> bool| -> Vec<&'a str> {
            let pods = here.iter().filter(|pod| test(pod));
            pods.filter_map(|pod| pods::borrowed_image(pod.spec.as_ref()?))
                .collect()
        };
        let missing = images_of(|pod| pods::pull_failure(pod).is_some());
        let mut working = images_of(pods::is_serving);
        working.retain(|image| !missing.contains(image) && self.candidates.allows(image));

        let named = self.named.filter(|image| !missing.contains(image));
        let is_there = |image: &&str| working.contains(image) || nodes::lists_image(node, image);
        let may_be_unlisted = working.is_empty() && !nodes::lists_all_images(node);
        if let Some(image) = named.filter(|image| is_there(image) || may_be_unlisted) {
            return Some(image);
        }
        let newest_working = working
            .iter()
            .max_by_key(|image| sandbox_version(image))
            .copied();
        newest_working
            .or_else(|| self.candidates.best_on(node, &missing))
            .or(named)
    }

    /// The image that replaced and new nodes are likeliest to have.
    fn coming_image(
        &self,
        architecture: &str,
        by_image: &BTreeMap<&'a str, Vec<&Node>>,
    ) -> Result<&'a str> {
        let likelihood = |&(&image, nodes): &(&&'a str, &Vec<&Node>)| {
            let set = self.existing(architecture, image);
            let has_just_appeared = set.is_none();
            let was_coming = set.is_some_and(|set| !is_pinned(set));
            let youngest = nodes.iter().map(|node| node.creation_timestamp()).max();
            (
                has_just_appeared,
                was_coming,
                sandbox_version(image),
                youngest,
            )
        };
        let likeliest = by_image
            .iter()
            .max_by_key(likelihood)
            .map(|(&image, _)| image);
        match self.named.or(likeliest) {
            Some(image) => Ok(image),
            None => bail!(Problem::new(
                "there is no node to find an image on",
                "name one with --host-image"
            )),
        }
    }

    fn existing(&self, architecture: &str, image: &str) -> Option<&'a DaemonSet> {
        self.installed.iter().copied().find(|set| {
            let borrowed = pods::template_spec(set).and_then(pods::borrowed_image);
            borrowed == Some(image)
                && self
                    .architecture_of(set)
                    .is_none_or(|own| own == architecture)
        })
    }

    /// One from a cluster of one architecture does not say which, but its working pods show it.
    fn architecture_of(&self, set: &'a DaemonSet) -> Option<&'a str> {
        let selector = pods::template_spec(set)?.node_selector.as_ref();
        if let Some(architecture) = selector.and_then(|labels| labels.get(ARCHITECTURE_LABEL)) {
            return Some(architecture);
        }
        let working = self
            .snapshot
            .pods_of(set)
            .find(|pod| pods::is_serving(pod))?;
        let mut nodes = self.snapshot.nodes.iter();
        nodes::architecture(nodes.find(|node| node.name_any() == pods::node_of(working))?)
    }

    /// A new group never takes over a DaemonSet that borrows: its pods serve until the new are ready.
    fn name_new(&self, groups: &mut [NodeGroup]) {
        let borrows = |set: &&&DaemonSet| {
            pods::template_spec(set)
                .and_then(pods::borrowed_image)
                .is_some()
        };
        let mut is_plain_name_free = !self
            .installed
            .iter()
            .filter(borrows)
            .any(|set| set.name_any() == "towline");
        let mut taken = Vec::new();
        for group in groups {
            if group.name.is_empty() || taken.contains(&group.name) {
                group.name = if group.is_catch_all && std::mem::take(&mut is_plain_name_free) {
                    "towline".into()
                } else {
                    let identity = format!("{} {}", group.architecture, group.image);
                    format!("towline-{:.8}", hash::sha256(identity.as_bytes()))
                };
            }
            taken.push(group.name.clone());
        }
    }
}

/// Whether it is for named nodes alone.
pub fn is_pinned(set: &DaemonSet) -> bool {
    let affinity =
        pods::template_spec(set).and_then(|spec| spec.affinity.as_ref()?.node_affinity.as_ref());
    let required = affinity.and_then(|affinity| {
        affinity
            .required_during_scheduling_ignored_during_execution
            .as_ref()
    });
    let terms = required
        .iter()
        .flat_map(|required| &required.node_selector_terms);
    terms
        .flat_map(|term| &term.match_fields)
        .flatten()
        .any(|field| field.operator == "In")
}

#[cfg(test)]
mod tests;
