//! Finds registries that serve their own image. Such a registry can start only on a node that
//! already has the image, so it can deadlock when its pod moves.

use k8s_openapi::api::core::v1::{Node, Pod, Service};
use kube::ResourceExt;

use crate::{
    cluster::{
        nodes, pods,
        routing::{Routing, node_ports},
        snapshot::ClusterSnapshot,
    },
    problem::Problem,
};

/// A registry whose pods pull an image from the registry itself. `findings` checks each of these
/// for a deadlock.
pub struct SelfHostedRegistry<'a> {
    service: &'a Service,
    pods: Vec<&'a Pod>,
    /// The loopback ports that lead to the Service: its routes and its NodePorts.
    ports: Vec<u16>,
}

/// Finds every Service that has a pod whose image comes from one of the Service's own ports.
pub fn self_hosted<'a>(
    snapshot: &'a ClusterSnapshot,
    routing: Routing,
) -> Vec<SelfHostedRegistry<'a>> {
    let registry = |service: &'a Service| {
        let mut ports = routing.ports_of(service);
        ports.extend(node_ports(service));
        if ports.is_empty() {
            return None;
        }
        let pods = pods::behind_service(service, &snapshot.pods).collect();
        let registry = SelfHostedRegistry {
            service,
            pods,
            ports,
        };
        let serves_itself = registry
            .pods
            .iter()
            .any(|pod| registry.own_image(pod).is_some());
        serves_itself.then_some(registry)
    };
    snapshot.services.iter().filter_map(registry).collect()
}

impl<'a> SelfHostedRegistry<'a> {
    /// The first of the pod's images that comes from this registry.
    fn own_image(&self, pod: &'a Pod) -> Option<&'a str> {
        let is_own = |image: &&str| {
            pods::loopback_port(image).is_some_and(|port| self.ports.contains(&port))
        };
        pods::images(pod).find(is_own)
    }

    /// Reports a registry that has no ready pod, and a pod on a node that lacks the image. The
    /// check does not wait for the pull to fail, because that takes a whole `holdTimeout`.
    pub fn deadlock(&self, snapshot: &ClusterSnapshot) -> Option<Problem> {
        if self.pods.iter().any(|pod| pods::is_ready(pod)) {
            return None;
        }
        let (pod, image) = self.pods.iter().find_map(|&pod| {
            let image = self.own_image(pod)?;
            let node = snapshot
                .nodes
                .iter()
                .find(|node| node.name_any() == pods::node_of(pod))?;
            let is_stuck = pods::pull_failure(pod).is_some() || !has_image(snapshot, node, image);
            is_stuck.then_some((pod, image))
        })?;
        let nodes_with_image = nodes::names_where(&snapshot.nodes, |node| {
            nodes::is_ready(node) && has_image(snapshot, node, image)
        });
        let node = pods::node_of(pod);
        let remedy = match nodes_with_image {
            Some(nodes_with_image) => format!(
                "{image} is on {nodes_with_image}. Uncordon one of those, run `kubectl cordon {node}` and cordon any other node without it, \
                 delete the pod, and once it runs, run `towline preload`"
            ),
            None => format!(
                "no node lists {image}, though one that ran it may have it: send the pod back there. \
                 Otherwise import it on {node}, or for Zarf's registry run `zarf init` again"
            ),
        };
        let cause = format!(
            "the registry's Pod {} on {node} is stuck pulling its image from itself",
            pods::full_name(pod)
        );
        Some(Problem::new(cause, remedy))
    }

    /// Reports the ready nodes that lack the registry's image. Draining or losing the registry's
    /// node could move its pod to one of them, and cause a deadlock.
    pub fn deadlock_risk(&self, snapshot: &ClusterSnapshot) -> Option<Problem> {
        let image = self.pods.iter().find_map(|pod| self.own_image(pod))?;
        let lacking = nodes::names_where(&snapshot.nodes, |node| {
            nodes::is_ready(node) && !has_image(snapshot, node, image)
        })?;
        Some(Problem::new(
            format!(
                "the registry {} serves its own image {image}, so it could not start on {lacking}, where that is missing",
                pods::full_name(self.service)
            ),
            "run `towline preload`",
        ))
    }
}

/// Whether the node is known to have the image. A node lists only its largest images, and updates
/// the list slowly, so a container that has started from the image also counts.
fn has_image(snapshot: &ClusterSnapshot, node: &Node, image: &str) -> bool {
    let name = node.name_any();
    let mut pods_on_node = snapshot
        .pods
        .iter()
        .filter(|pod| pods::node_of(pod) == name);
    let has_started = |pod: &Pod| {
        pods::statuses(pod).all(|status| !status.image_id.is_empty())
            && pods::statuses(pod).next().is_some()
    };
    nodes::lists_image(node, image)
        || pods_on_node.any(|pod| pods::images(pod).any(|used| used == image) && has_started(pod))
}
