//! Asks every node, by running a command in towline's pod there.

use std::{collections::HashMap, time::Duration};

use anyhow::{Context, Result, anyhow};
use futures_util::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{Api, ResourceExt, api::AttachParams};
use serde::de::DeserializeOwned;
use tokio::{
    io::AsyncReadExt,
    time::{Instant, timeout},
};

use crate::{
    cluster::{api::Cluster, nodes, pods, snapshot::ClusterSnapshot},
    problem::Problem,
    progress::progress,
    text,
};

/// Each holds a connection through the API server to a kubelet.
const AT_ONCE: usize = 32;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);
const MAX_OUTPUT: u64 = 64 << 20;

#[derive(Clone, Copy)]
pub enum NodeCommand {
    Status,
    Doctor,
}

impl NodeCommand {
    /// The subcommand, and how long it may take.
    fn terms(self) -> (&'static str, Duration) {
        match self {
            Self::Status => ("status", Duration::from_secs(20)),
            Self::Doctor => ("doctor", Duration::from_secs(120)),
        }
    }
}

pub struct NodeResult<T> {
    pub node: String,
    pub pod: Option<String>,
    pub outcome: Result<T, Problem>,
}

/// In the order of the nodes' names.
pub async fn all<T: DeserializeOwned>(
    cluster: &Cluster,
    snapshot: &ClusterSnapshot,
    question: NodeCommand,
) -> Vec<NodeResult<T>> {
    let serving = serving_pods(snapshot);
    let total = snapshot.nodes.len();
    progress(format_args!(
        "Asking {total} {}.",
        if total == 1 { "node" } else { "nodes" }
    ));
    let visit = |node| {
        visit(
            cluster,
            node,
            serving.get(Node::name_any(node).as_str()).copied(),
            question,
        )
    };
    let mut visits = stream::iter(&snapshot.nodes)
        .map(visit)
        .buffer_unordered(AT_ONCE);

    let mut answers = Vec::with_capacity(total);
    let mut last_told = Instant::now();
    while let Some(answer) = visits.next().await {
        answers.push(answer);
        if last_told.elapsed() >= PROGRESS_INTERVAL && answers.len() < total {
            progress(format_args!("  asked {} of {total}", answers.len()));
            last_told = Instant::now();
        }
    }
    answers.sort_by(|one, other| one.node.cmp(&other.node));
    answers
}

/// For each node, the pod that serves it or comes closest to that.
pub fn serving_pods(snapshot: &ClusterSnapshot) -> HashMap<&str, &Pod> {
    let mut own: Vec<&Pod> = snapshot
        .daemon_sets
        .iter()
        .flat_map(|set| snapshot.pods_of(set))
        .collect();
    // During an upgrade, the older pod is the one that serves.
    own.sort_by_key(|pod| {
        let stands_by = pods::pull_failure(pod).is_some();
        (
            pods::is_terminating(*pod),
            !pods::is_ready(pod),
            stands_by,
            pod.creation_timestamp(),
        )
    });
    own.into_iter()
        .rev()
        .map(|pod| (pods::node_of(pod), pod))
        .collect()
}

async fn visit<T: DeserializeOwned>(
    cluster: &Cluster,
    node: &Node,
    pod: Option<&Pod>,
    question: NodeCommand,
) -> NodeResult<T> {
    let outcome = async {
        if nodes::is_unreachable(node) {
            return Err(Problem::new(
                format!("the node is down ({})", nodes::not_ready_reason(node)),
                "bring it back, or delete the Node",
            ));
        }
        let not_running = |why: Problem| why.prefixed("towline is not running:");
        let pod = pod.ok_or_else(|| {
            not_running(Problem::new(
                "the node has no pod of it",
                "see the DaemonSet's nodeSelector and events",
            ))
        })?;
        if let Some(fault) = pods::fault(pod) {
            return Err(not_running(fault));
        }
        let (subcommand, limit) = question.terms();
        let cause = match timeout(limit, exec(cluster, pod, subcommand)).await {
            Ok(Ok(answer)) => return Ok(answer),
            Ok(Err(error)) if !error.is::<kube::Error>() => {
                format!("its pod cannot be asked: {error}")
            }
            Ok(Err(error)) => format!(
                "its pod cannot be asked: {}",
                reason(&text::explain(error.as_ref()))
            ),
            Err(_) => "its pod does not answer".into(),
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
    }
}

/// The last part of an error. The earlier ones name the pod and the node's address, and would keep
/// equal findings apart.
fn reason(error: &str) -> &str {
    error.rsplit(": ").next().unwrap_or(error)
}

async fn exec<T: DeserializeOwned>(cluster: &Cluster, pod: &Pod, subcommand: &str) -> Result<T> {
    let container = pods::main_container(pod).context("it has no container")?;
    // The probe knows where the binary is.
    let probe = container
        .readiness_probe
        .as_ref()
        .and_then(|probe| probe.exec.as_ref()?.command.as_ref()?.first());
    let command = [
        probe.map_or("/towline", String::as_str),
        subcommand,
        "--output",
        "json",
    ];
    let api = Api::<Pod>::namespaced(cluster.client.clone(), &pod.namespace().unwrap_or_default());
    let params = AttachParams::default().container(&container.name);
    let mut process = api.exec(&pod.name_any(), command, &params).await?;

    let (Some(stdout), Some(stderr), Some(ending)) =
        (process.stdout(), process.stderr(), process.take_status())
    else {
        return Err(anyhow!("it has no output"));
    };
    let mut json = Vec::new();
    let mut complaint = String::new();
    let (mut stdout, mut stderr) = (stdout.take(MAX_OUTPUT), stderr.take(MAX_OUTPUT));
    tokio::try_join!(
        stdout.read_to_end(&mut json),
        stderr.read_to_string(&mut complaint)
    )?;
    if let Ok(answer) = serde_json::from_slice(&json) {
        return Ok(answer);
    }
    let last_words = complaint.lines().last().map(str::to_owned);
    let failure = ending.await.and_then(|status| status.message);
    let why = last_words.or(failure.map(|message| reason(&message).to_owned()));
    Err(anyhow!(why.unwrap_or_else(|| {
        "the connection ended without an answer".into()
    })))
}
