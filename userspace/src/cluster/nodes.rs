//! Reading nodes.

use k8s_openapi::api::core::v1::{ContainerImage, Node, NodeCondition, NodeSystemInfo};
use kube::ResourceExt;

use super::api::{ApiError, Cluster};

/// A kubelet lists only its largest images, by default this many.
const MAX_LISTED_IMAGES: usize = 50;

pub async fn linux_nodes(cluster: &Cluster) -> Result<Vec<Node>, ApiError> {
    cluster.list(None, "kubernetes.io/os=linux").await
}

fn ready_condition(node: &Node) -> Option<&NodeCondition> {
    let mut conditions = node.status.as_ref()?.conditions.iter().flatten();
    conditions.find(|condition| condition.type_ == "Ready")
}

pub fn is_ready(node: &Node) -> bool {
    ready_condition(node).is_some_and(|ready| ready.status == "True")
}

/// Whether its kubelet has stopped reporting, or never has. One that says "not ready" is alive.
pub fn is_unreachable(node: &Node) -> bool {
    ready_condition(node).is_none_or(|ready| ready.status == "Unknown")
}

/// Why it is not ready, in the words of Kubernetes.
pub fn not_ready_reason(node: &Node) -> &str {
    let message = ready_condition(node).and_then(|ready| ready.message.as_deref());
    message
        .unwrap_or("its kubelet has not reported")
        .trim_end_matches('.')
}

fn info(node: &Node) -> Option<&NodeSystemInfo> {
    node.status.as_ref()?.node_info.as_ref()
}

/// `None` if it has not said.
pub fn architecture(node: &Node) -> Option<&str> {
    let architecture = &info(node)?.architecture;
    (!architecture.is_empty()).then_some(architecture)
}

/// Distributions put their name into it, as in `v1.34.1+k3s1`.
pub fn kubelet_version(node: &Node) -> &str {
    info(node).map_or("", |info| &info.kubelet_version)
}

/// The version of the node's container runtime, if that is the one of this name.
pub fn runtime_version(node: &Node, name: &str) -> Option<Vec<u32>> {
    let (runtime, version) = info(node)?.container_runtime_version.split_once("://")?;
    (runtime == name).then(|| version_numbers(version))
}

/// The numbers in a version or a tag, which compare as versions do.
pub fn version_numbers(version: &str) -> Vec<u32> {
    let runs = version.split(|c: char| !c.is_ascii_digit());
    runs.filter_map(|digits| digits.parse().ok()).collect()
}

pub fn images(node: &Node) -> &[ContainerImage] {
    let listed = node
        .status
        .as_ref()
        .and_then(|status| status.images.as_deref());
    listed.unwrap_or_default()
}

pub fn lists_image(node: &Node, image: &str) -> bool {
    let mut names = images(node)
        .iter()
        .flat_map(|image| image.names.iter().flatten());
    // A short name like `pause:3.9` is listed with its registry in front.
    names.any(|name| name == image || name.ends_with(&format!("/{image}")))
}

/// Whether an image that the node does not list is sure to be absent.
pub fn lists_all_images(node: &Node) -> bool {
    (1..MAX_LISTED_IMAGES).contains(&images(node).len())
}

/// Names a few nodes, and counts the rest.
pub fn format_names<S: AsRef<str>>(names: impl IntoIterator<Item = S>) -> String {
    const SHOWN: usize = 5;
    let names: Vec<S> = names.into_iter().collect();
    let shown: Vec<&str> = names.iter().take(SHOWN).map(AsRef::as_ref).collect();
    match names.len().saturating_sub(SHOWN) {
        0 => shown.join(", "),
        more => format!("{} and {more} more", shown.join(", ")),
    }
}

/// Those of `nodes` that pass the test, for people to read. `None` if there is none.
pub fn names_where(nodes: &[Node], test: impl Fn(&Node) -> bool) -> Option<String> {
    let names = nodes
        .iter()
        .filter(|node| test(node))
        .map(ResourceExt::name_any);
    Some(format_names(names)).filter(|names| !names.is_empty())
}
