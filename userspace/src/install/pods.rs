//! Reading pods and nodes.

use serde_json::Value;

use super::cluster::{ApiError, Cluster, items, word};
use crate::route::{Origin, Scheme, guard};

/// Selects towline's pods, however they were installed.
pub const TOWLINE: &str = "app.kubernetes.io/name=towline";

pub async fn linux_nodes(cluster: &Cluster) -> Result<Vec<Value>, ApiError> {
    cluster
        .list("v1", "Node", None, "kubernetes.io/os=linux")
        .await
}

pub fn name(object: &Value) -> &str {
    word(&object["metadata"]["name"])
}

/// For a pod or a node.
pub fn is_ready(object: &Value) -> bool {
    items(&object["status"]["conditions"])
        .iter()
        .any(|c| c["type"] == "Ready" && c["status"] == "True")
}

pub fn is_leaving(object: &Value) -> bool {
    !object["metadata"]["deletionTimestamp"].is_null()
}

/// The node that a DaemonSet's pod is meant for, even before it is scheduled.
pub fn node_of(pod: &Value) -> &str {
    let required =
        &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"];
    pod["spec"]["nodeName"].as_str().unwrap_or(word(
        &required["nodeSelectorTerms"][0]["matchFields"][0]["values"][0],
    ))
}

/// The image that a pod or template runs the launcher in.
pub fn borrowed_image(pod: &Value) -> Option<&str> {
    let container = &pod["spec"]["containers"][0];
    container["image"]
        .as_str()
        .filter(|_| container["command"][0] == "/payload/launcher")
}

pub fn lacks_image(pod: &Value) -> bool {
    pod["status"]["containerStatuses"][0]["state"]["waiting"]["reason"] == "ErrImageNeverPull"
}

/// Why one of towline's pods will not become ready by waiting, and what to do.
pub fn fault(pod: &Value) -> Option<String> {
    let (status, image) = (
        &pod["status"]["containerStatuses"][0],
        word(&pod["spec"]["containers"][0]["image"]),
    );
    let waiting = &status["state"]["waiting"];
    let ended = status["state"]
        .get("terminated")
        .unwrap_or(&status["lastState"]["terminated"]);
    match word(&waiting["reason"]) {
        _ if is_ready(pod) || status["state"]["running"].is_object() => None,
        "ErrImageNeverPull" if borrowed_image(pod).is_some() => Some(format!(
            "the node lacks the borrowed image {image}; run `towline install --airgap` again"
        )),
        "ErrImageNeverPull" | "ErrImagePull" | "ImagePullBackOff" | "InvalidImageName" => {
            Some(format!(
                "the node cannot get the image {image}; import it there, give --image, or use --airgap"
            ))
        }
        "CreateContainerError" | "CreateContainerConfigError" | "RunContainerError" => Some(
            format!("its container cannot start: {}", word(&waiting["message"])),
        ),
        _ if ended.is_object() => {
            let last_words = word(&ended["message"])
                .lines()
                .last()
                .unwrap_or(word(&ended["reason"]));
            Some(format!(
                "it exits with code {}: {last_words}",
                ended["exitCode"]
            ))
        }
        _ => {
            let refused = items(&pod["status"]["conditions"])
                .iter()
                .find(|c| c["reason"] == "Unschedulable");
            refused
                .map(|condition| format!("it cannot be scheduled: {}", word(&condition["message"])))
        }
    }
}

/// The loopback port that an image is pulled from, if it is.
pub fn loopback_port(image: &str) -> Option<u16> {
    let origin = Origin::from_authority(Scheme::Https, image.split_once('/')?.0).ok()?;
    guard::is_redirected_host(&origin.host).then_some(origin.port)
}

/// Those of all of a pod's images.
pub fn loopback_ports(pod: &Value) -> impl Iterator<Item = u16> {
    let containers = ["initContainers", "containers"]
        .into_iter()
        .flat_map(|list| items(&pod["spec"][list]));
    containers.filter_map(|container| loopback_port(word(&container["image"])))
}
