//! Which of a node's images may be borrowed, and which is best.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
};

use k8s_openapi::api::core::v1::Node;

use crate::cluster::{nodes, pods, routing::Routing, snapshot::ClusterSnapshot};

/// OpenShift gives every pod a secret with this in its name, for its own internal registry alone.
const AUTOMATIC_SECRET: &str = "-dockercfg-";
const INTERNAL_REGISTRY: &str = "image-registry.openshift-image-registry.svc";

pub struct Candidates<'a> {
    routing: Routing<'a>,
    /// The images of pods without a pull secret, and of those with one.
    used_openly: HashSet<&'a str>,
    used_with_secret: HashSet<&'a str>,
    /// On how many nodes each name is listed.
    holders: HashMap<&'a str, usize>,
}

impl<'a> Candidates<'a> {
    pub fn new(snapshot: &'a ClusterSnapshot, routing: Routing<'a>) -> Self {
        let mut candidates = Self {
            routing,
            used_openly: HashSet::new(),
            used_with_secret: HashSet::new(),
            holders: HashMap::new(),
        };
        for pod in &snapshot.pods {
            let has_secret = pods::pull_secrets(pod).any(|name| !name.contains(AUTOMATIC_SECRET));
            // The runtime's spelling is the one that the node lists.
            let as_pulled = pods::statuses(pod).filter(|status| !status.image_id.is_empty());
            let as_pulled = as_pulled.flat_map(|status| [&*status.image, &status.image_id]);
            if has_secret {
                candidates
                    .used_with_secret
                    .extend(pods::images(pod).chain(as_pulled));
            } else {
                candidates.used_openly.extend(as_pulled);
            }
        }
        for image in snapshot.nodes.iter().flat_map(nodes::images) {
            for name in image.names.iter().flatten() {
                *candidates.holders.entry(name).or_default() += 1;
            }
        }
        candidates
    }

    /// An image from a routed port could not be pulled again without towline. One that was pulled
    /// with a secret is, from Kubernetes 1.35, kept from pods that lack it.
    pub fn allows(&self, image: &str) -> bool {
        let needs_secret =
            self.used_with_secret.contains(image) && !self.used_openly.contains(image);
        !needs_secret && !image.starts_with(INTERNAL_REGISTRY) && !self.routing.serves_image(image)
    }

    /// The newest sandbox image is best, because the kubelet never collects it. A node lists only
    /// its largest images, so that may be out of sight. Then one that is known to need no secret
    /// and that most nodes have will do, which is kept for as long as towline's container uses it.
    pub fn best_on(&self, node: &'a Node, missing: &[&str]) -> Option<&'a str> {
        let usable = nodes::images(node).iter().filter_map(|image| {
            let names = image.names.iter().flatten().map(String::as_str);
            let names = names.filter(|name| !name.contains('<') && !name.starts_with("sha256:"));
            // A digest is only another name for what its repository's tags are.
            let is_barred = |name: &str| {
                names
                    .clone()
                    .any(|other| repository(other) == repository(name) && !self.allows(other))
            };
            let names = names
                .clone()
                .filter(|name| !is_barred(name) && !missing.contains(name));
            Some((
                names.min_by_key(|name| name.contains('@'))?,
                image.size_bytes,
            ))
        });
        let rank = |&(name, size): &(&str, Option<i64>)| {
            let is_known_to_work = self.used_openly.contains(name);
            (
                sandbox_version(name),
                is_known_to_work,
                self.holders.get(name).copied(),
                Reverse(size),
            )
        };
        usable.max_by_key(rank).map(|(name, _)| name)
    }
}

/// An image's name without its tag or digest.
fn repository(image: &str) -> &str {
    let last_part = image.rfind('/').unwrap_or(0);
    let end = image[last_part..].find([':', '@']);
    end.map_or(image, |end| &image[..last_part + end])
}

/// `None` unless it is a sandbox image by its name.
pub fn sandbox_version(image: &str) -> Option<Vec<u32>> {
    let repository = repository(image);
    let name = repository.rsplit('/').next()?;
    let is_sandbox = name.contains("pause") || ["ose-pod", "pod-infrastructure"].contains(&name);
    let tag = image[repository.len()..]
        .strip_prefix(':')
        .unwrap_or_default();
    is_sandbox.then(|| nodes::version_numbers(tag))
}
