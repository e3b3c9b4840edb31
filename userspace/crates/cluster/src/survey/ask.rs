//! Runs a command in towline's pod on every node, and collects the results.

use std::{collections::HashMap, time::Duration};

use futures_util::{StreamExt, stream};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Node, Pod},
};
use kube::ResourceExt;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout};
use towline_base::{
    problem::Problem, progress::progress, remedy, remedy::Command, status::Status, text,
};

use super::{
    barrier::{Barrier, Member},
    command::NodeCommand,
    exec::{ExecError, exec},
};
use crate::cluster::{
    api::Cluster,
    faults, nodes,
    pods::{self, ARCHITECTURE_ANNOTATION, ARCHITECTURE_LABEL},
    scheduling,
    snapshot::ClusterSnapshot,
};

/// The least time between progress lines. A quick survey prints none, and a slow one does not print
/// a line for each node.
pub(super) const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// What a survey got from one node, for the command line to print.
pub struct NodeResult<T> {
    pub node: String,
    /// The name of towline's pod on the node, if there is one.
    pub pod: Option<String>,
    /// The command's parsed output, or why there is none.
    pub outcome: Result<T, Problem>,
    /// Whether the node's kubelet could not be reached, as when the node has only just died.
    pub is_silent: bool,
}

/// The status of each node of this installation, and the snapshot in which their pods were found.
pub(super) async fn own_statuses(
    cluster: &Cluster,
) -> anyhow::Result<(ClusterSnapshot, Vec<NodeResult<Status>>)> {
    let mut snapshot = ClusterSnapshot::gather_own(cluster).await?;
    snapshot.daemon_sets.retain(|set| cluster.owns(set));
    let results = all(cluster, &snapshot, None, NodeCommand::Status).await;
    Ok((snapshot, results))
}

/// Runs the command on every node that is meant to have towline, or on the `only` one. The results are sorted by node name.
pub(crate) async fn all<T: DeserializeOwned>(
    cluster: &Cluster,
    snapshot: &ClusterSnapshot,
    only: Option<&str>,
    command: NodeCommand<'_>,
) -> Vec<NodeResult<T>> {
    let serving = serving_pods(snapshot);
    let is_included = |node: &&Node| match only {
        Some(name) => node.name_any() == name,
        None => serving.contains_key(node.name_any().as_str()) || set_for(snapshot, node).is_some(),
    };
    let included: Vec<&Node> = snapshot.nodes.iter().filter(is_included).collect();
    let total = included.len();
    if total == 0 {
        return Vec::new();
    }
    progress(format_args!(
        "Asking {total} {}.",
        if total == 1 { "node" } else { "nodes" }
    ));
    let barrier = Barrier::default();
    let ask = |node| {
        ask_node(
            cluster,
            snapshot,
            node,
            serving.get(Node::name_any(node).as_str()).copied(),
            command,
            command.is_in_step().then(|| barrier.join()),
        )
    };
    let mut pending = stream::iter(included)
        .map(ask)
        .buffer_unordered(command.concurrency(total));

    let mut results = Vec::with_capacity(total);
    let mut last_progress = Instant::now();
    while let Some(result) = pending.next().await {
        results.push(result);
        if last_progress.elapsed() >= PROGRESS_INTERVAL && results.len() < total {
            progress(format_args!("  asked {} of {total}", results.len()));
            last_progress = Instant::now();
        }
    }
    results.sort_by(|one, other| one.node.cmp(&other.node));
    results
}

/// A DaemonSet that the administrator's selector, affinity and tolerations put on this node. The selector
/// that `--airgap` adds for its binary's architecture does not count.
fn set_for<'a>(snapshot: &'a ClusterSnapshot, node: &Node) -> Option<&'a DaemonSet> {
    snapshot.daemon_sets.iter().find(|set| {
        let mut pod = pods::template_spec(set).cloned().unwrap_or_default();
        if set.annotations().contains_key(ARCHITECTURE_ANNOTATION) {
            pod.node_selector
                .get_or_insert_default()
                .remove(ARCHITECTURE_LABEL);
        }
        scheduling::allows(&pod, node)
    })
}

fn why_no_pod(snapshot: &ClusterSnapshot, node: &Node) -> Problem {
    if snapshot.daemon_sets.is_empty() {
        return Problem::caused_by("it is not installed");
    }
    let mut served = snapshot
        .daemon_sets
        .iter()
        .map(|set| set.annotations().get(ARCHITECTURE_ANNOTATION));
    if let Some(architecture) = nodes::architecture(node)
        && served.all(|served| served.is_some_and(|served| served != architecture))
    {
        return Problem::new(
            format!("the installation has no binary for {architecture}"),
            remedy![
                "run ",
                Command::towline(format!("install --binary towline-{architecture}"))
            ],
        );
    }
    let cause = "the node has no pod of it";
    let Some(set) = set_for(snapshot, node) else {
        return Problem::new(
            cause,
            "give towline a nodeSelector, an affinity and tolerations that include the node",
        );
    };
    let (namespace, name) = (set.namespace().unwrap_or_default(), set.name_any());
    Problem::new(
        cause,
        remedy![
            Command::kubectl(format!("--namespace {namespace} describe daemonset {name}")),
            " shows why"
        ],
    )
}

/// The command's output in this pod. `None` if it does not answer.
pub(crate) async fn ask_pod<T: DeserializeOwned>(
    cluster: &Cluster,
    pod: &Pod,
    command: NodeCommand<'_>,
) -> Option<T> {
    timeout(command.timeout(), exec(cluster, pod, command, None))
        .await
        .ok()?
        .ok()
}

/// Maps each node's name to the pod of towline that serves the node. Where no pod serves, the pod
/// that is closest to serving stands in.
pub(crate) fn serving_pods(snapshot: &ClusterSnapshot) -> HashMap<&str, &Pod> {
    let mut towline_pods: Vec<&Pod> = snapshot
        .daemon_sets
        .iter()
        .flat_map(|set| snapshot.pods_of(set))
        .collect();
    // Best first. Age breaks ties because, during an upgrade, the older pod is the one that serves.
    towline_pods.sort_by_key(|pod| {
        let stands_by = pods::lacks_image(pod);
        (
            pods::is_terminating(*pod),
            !pods::is_ready(pod),
            stands_by,
            pod.creation_timestamp(),
        )
    });
    // Reversed, because the map keeps the last pod that it is given for a node.
    towline_pods
        .into_iter()
        .rev()
        .map(|pod| (pods::node_of(pod), pod))
        .collect()
}

/// Runs the command in `pod`, which serves `node`, and explains any failure.
pub(super) async fn ask_node<T: DeserializeOwned>(
    cluster: &Cluster,
    snapshot: &ClusterSnapshot,
    node: &Node,
    pod: Option<&Pod>,
    command: NodeCommand<'_>,
    member: Option<Member<'_>>,
) -> NodeResult<T> {
    let mut is_silent = false;
    let outcome = async {
        // The other nodes must not wait for this one once it has failed.
        let member = member;
        if nodes::is_unreachable(node) {
            return Err(Problem::new(
                format!("the node is down ({})", nodes::not_ready_reason(node)),
                "bring it back, or delete the Node",
            ));
        }
        let not_running = |why: Problem| why.prefixed("towline is not running:");
        let pod = pod.ok_or_else(|| not_running(why_no_pod(snapshot, node)))?;
        if let Some(fault) = faults::of_towline(pod) {
            return Err(not_running(fault));
        }
        let cause = match timeout(command.timeout(), exec(cluster, pod, command, member)).await {
            Ok(Ok(result)) => return Ok(result),
            Ok(Err(ExecError::Reported(error))) => {
                let remedy =
                    "upgrade towline if the pod is older than this command, and see its log";
                return Err(Problem::new(
                    format!("its pod cannot be asked: {error}"),
                    remedy,
                ));
            }
            Ok(Err(ExecError::Forbidden(why))) => {
                let why = without_names(&text::one_line(&why), node, pod);
                return Err(Problem::new(
                    format!("these credentials may not run a command in its pod ({why})"),
                    format!(
                        "grant them both `get` and `create` on pods/exec in the namespace {}",
                        pod.namespace().unwrap_or_default()
                    ),
                ));
            }
            Ok(Err(ExecError::Unreached(why))) => {
                is_silent = true;
                format!(
                    "its pod cannot be asked: {}",
                    without_names(&text::one_line(&why), node, pod)
                )
            }
            Err(_) => {
                is_silent = true;
                "its pod does not answer".into()
            }
        };
        Err(Problem::new(
            cause,
            "check that the node and its kubelet are up",
        ))
    };
    NodeResult {
        node: node.name_any(),
        pod: pod.map(ResourceExt::name_any),
        outcome: outcome.await,
        is_silent,
    }
}

/// Puts placeholders for the names and addresses of a node and its pod into the API server's `message`. Nodes with the
/// same problem then have the same words, and are listed together.
fn without_names(message: &str, node: &Node, pod: &Pod) -> String {
    let addresses = node
        .status
        .iter()
        .flat_map(|status| status.addresses.iter().flatten());
    let node_names = addresses
        .map(|entry| entry.address.clone())
        .chain([node.name_any()]);
    let names = node_names
        .map(|name| (name, "NODE"))
        .chain([(pod.name_any(), "POD")]);
    names.fold(message.into(), |message, (name, placeholder)| {
        let is_in_word = |neighbour: Option<char>| neighbour.is_some_and(char::is_alphanumeric);
        let (mut replaced, mut done) = (String::new(), 0);
        for (start, _) in message.match_indices(&name) {
            let end = start + name.len();
            if !is_in_word(message[..start].chars().next_back())
                && !is_in_word(message[end..].chars().next())
            {
                replaced.extend([&message[done..start], placeholder]);
                done = end;
            }
        }
        replaced + &message[done..]
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn an_error_loses_what_differs_between_nodes_and_nothing_else() {
        let address = json!({ "type": "InternalIP", "address": "10.0.0.1" });
        let node = from_value(
            json!({ "metadata": { "name": "a" }, "status": { "addresses": [address] } }),
        )
        .unwrap();
        let pod = from_value(json!({ "metadata": { "name": "towline-x" } })).unwrap();
        assert_eq!(
            without_names(
                "exec/towline-x on a: dial 10.0.0.1:10250 by 10.0.0.12: refused",
                &node,
                &pod
            ),
            "exec/POD on NODE: dial NODE:10250 by 10.0.0.12: refused"
        );
    }
}
