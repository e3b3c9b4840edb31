//! Runs `towline status`, `pulls` or `doctor` in towline's pod on every node, as `kubectl exec`
//! would, and collects the results.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures_util::{StreamExt, stream};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Node, Pod},
};
use kube::{Api, ResourceExt, api::AttachParams};
use serde::de::DeserializeOwned;
use tokio::{
    io::AsyncReadExt,
    time::{Instant, timeout},
};

use crate::{
    cluster::{
        api::Cluster,
        nodes,
        pods::{self, ARCHITECTURE_ANNOTATION, ARCHITECTURE_LABEL},
        scheduling,
        snapshot::ClusterSnapshot,
    },
    problem::Problem,
    progress::progress,
    text,
};

/// The most nodes that run the command at once. Each holds a connection through the API server to a
/// kubelet, so the number trades the survey's speed against load on the API server.
const MAX_CONCURRENT_EXECS: usize = 32;

/// The least time between progress lines. A quick survey prints none, and a slow one does not print
/// a line for each node.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// The most bytes that are read from each of a pod's two output streams. The limit leaves room for
/// a report on very many routes, and keeps a faulty pod from using up this machine's memory.
const MAX_OUTPUT: u64 = 64 << 20;

/// How long `towline status` may take on one node. The command only queries the local daemon, so
/// this is mostly an allowance for a slow exec. A node that has just died delays the survey by this
/// long.
const STATUS_TIMEOUT: Duration = Duration::from_secs(20);

/// How long `towline doctor` may take on one node. This is longer than [`STATUS_TIMEOUT`] because
/// `doctor` tests every route, and its steps may each wait for a timeout of their own.
const DOCTOR_TIMEOUT: Duration = Duration::from_secs(120);

/// The subcommand of `towline` that a survey runs on each node.
#[derive(Clone, Copy)]
pub enum NodeCommand {
    Status,
    Pulls,
    Doctor,
}

impl NodeCommand {
    fn name(self) -> &'static str {
        match self {
            Self::Status => "status",
            Self::Pulls => "pulls",
            Self::Doctor => "doctor",
        }
    }

    fn timeout(self) -> Duration {
        match self {
            Self::Status | Self::Pulls => STATUS_TIMEOUT,
            Self::Doctor => DOCTOR_TIMEOUT,
        }
    }
}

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

/// Runs the command on every node that is meant to have towline. The results are sorted by node name.
pub async fn all<T: DeserializeOwned>(
    cluster: &Cluster,
    snapshot: &ClusterSnapshot,
    command: NodeCommand,
) -> Vec<NodeResult<T>> {
    let serving = serving_pods(snapshot);
    let is_included = |node: &&Node| {
        serving.contains_key(node.name_any().as_str()) || set_for(snapshot, node).is_some()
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
    let ask = |node| {
        ask_node(
            cluster,
            snapshot,
            node,
            serving.get(Node::name_any(node).as_str()).copied(),
            command,
        )
    };
    let mut pending = stream::iter(included)
        .map(ask)
        .buffer_unordered(MAX_CONCURRENT_EXECS);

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
    let mut served = snapshot
        .daemon_sets
        .iter()
        .map(|set| set.annotations().get(ARCHITECTURE_ANNOTATION));
    if let Some(architecture) = nodes::architecture(node)
        && served.all(|served| served.is_some_and(|served| served != architecture))
    {
        return Problem::new(
            format!("the installation has no binary for {architecture}"),
            format!("run `towline install --binary towline-{architecture}`"),
        );
    }
    let problem = Problem::caused_by("the node has no pod of it");
    match set_for(snapshot, node) {
        Some(set) => problem.or_remedy(&format!(
            "`kubectl --namespace {} describe daemonset {}` shows why",
            set.namespace().unwrap_or_default(),
            set.name_any()
        )),
        None => problem,
    }
}

/// The command's output in this pod. `None` if it does not answer.
pub async fn ask_pod<T: DeserializeOwned>(
    cluster: &Cluster,
    pod: &Pod,
    command: NodeCommand,
) -> Option<T> {
    timeout(command.timeout(), exec(cluster, pod, command.name()))
        .await
        .ok()?
        .ok()
}

/// Maps each node's name to the pod of towline that serves the node. Where no pod serves, the pod
/// that is closest to serving stands in.
pub fn serving_pods(snapshot: &ClusterSnapshot) -> HashMap<&str, &Pod> {
    let mut towline_pods: Vec<&Pod> = snapshot
        .daemon_sets
        .iter()
        .flat_map(|set| snapshot.pods_of(set))
        .collect();
    // Best first. Age breaks ties because, during an upgrade, the older pod is the one that serves.
    towline_pods.sort_by_key(|pod| {
        let stands_by = pods::pull_failure(pod).is_some();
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

async fn ask_node<T: DeserializeOwned>(
    cluster: &Cluster,
    snapshot: &ClusterSnapshot,
    node: &Node,
    pod: Option<&Pod>,
    command: NodeCommand,
) -> NodeResult<T> {
    let mut is_silent = false;
    let outcome = async {
        if nodes::is_unreachable(node) {
            return Err(Problem::new(
                format!("the node is down ({})", nodes::not_ready_reason(node)),
                "bring it back, or delete the Node",
            ));
        }
        let not_running = |why: Problem| why.prefixed("towline is not running:");
        let pod = pod.ok_or_else(|| not_running(why_no_pod(snapshot, node)))?;
        if let Some(fault) = pods::fault(pod) {
            return Err(not_running(fault));
        }
        let cause = match timeout(command.timeout(), exec(cluster, pod, command.name())).await {
            Ok(Ok(result)) => return Ok(result),
            Ok(Err(error)) if error.is::<Problem>() => format!("its pod cannot be asked: {error}"),
            Ok(Err(error)) => {
                is_silent = true;
                format!(
                    "its pod cannot be asked: {}",
                    root_cause(&text::explain(error.as_ref()))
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

/// The last part of an error message. The earlier parts name the pod and the node's address, and
/// would prevent grouping the nodes that have the same problem.
fn root_cause(error: &str) -> &str {
    error.rsplit(": ").next().unwrap_or(error)
}

/// Runs `towline <subcommand> --output json` in the pod, and parses the output. The error is a
/// [`Problem`] if the command itself reported it.
async fn exec<T: DeserializeOwned>(cluster: &Cluster, pod: &Pod, subcommand: &str) -> Result<T> {
    let container = pods::main_container(pod).context("it has no container")?;
    // The binary's path depends on how towline was installed. The readiness probe runs the same
    // binary, so take the path from there.
    let binary = container
        .readiness_probe
        .as_ref()
        .and_then(|probe| probe.exec.as_ref()?.command.as_ref()?.first());
    let command = [
        binary.map_or("/towline", String::as_str),
        subcommand,
        "--output",
        "json",
    ];
    let api = Api::<Pod>::namespaced(cluster.client.clone(), &pod.namespace().unwrap_or_default());
    let params = AttachParams::default().container(&container.name);
    let mut process = api.exec(&pod.name_any(), command, &params).await?;

    let (Some(stdout), Some(stderr), Some(exit_status)) =
        (process.stdout(), process.stderr(), process.take_status())
    else {
        return Err(anyhow!("it has no output"));
    };
    let mut json = Vec::new();
    let mut error_output = String::new();
    let (mut stdout, mut stderr) = (stdout.take(MAX_OUTPUT), stderr.take(MAX_OUTPUT));
    tokio::try_join!(
        stdout.read_to_end(&mut json),
        stderr.read_to_string(&mut error_output)
    )?;
    if let Ok(result) = serde_json::from_slice(&json) {
        return Ok(result);
    }
    if let Some(line) = error_output.lines().last() {
        return Err(Problem::caused_by(line).into());
    }
    // The API server reports here, too, that it cannot reach the kubelet.
    let failure = exit_status.await.and_then(|status| status.message);
    Err(anyhow!(failure.unwrap_or_else(|| {
        "the connection ended without an answer".into()
    })))
}
