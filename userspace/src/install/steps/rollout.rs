//! Waits for DaemonSets' pods, and tells what happens on each node.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, bail};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Event, Node, Pod},
};
use kube::{Resource, ResourceExt};
use tokio::time::{Instant, sleep};

use crate::{
    cluster::{
        api::{ApiError, Cluster},
        nodes,
        pods::{self, DAEMON_SET_LABEL, REVISION_ANNOTATION},
    },
    install::plan::manifests::PlannedDaemonSet,
    problem::Problem,
    progress::progress,
};

/// How long a fault must last before it ends the wait.
const FAULT_TIMEOUT: Duration = Duration::from_secs(10);

/// On more nodes than this, only faults get a line of their own.
const FEW_NODES: usize = 20;

pub struct Rollout<'a> {
    cluster: &'a Cluster,
    deadline: Instant,
    /// Why a pod will not become ready by waiting.
    find_fault: fn(&Pod) -> Option<Problem>,
    /// What was last said of each node, and of all together.
    told: BTreeMap<String, String>,
    told_count: usize,
}

#[derive(Clone, PartialEq)]
enum NodeState {
    Ready,
    Starting,
    AwaitsItsTurn,
    /// It is not waited for.
    NodeNotReady(String),
    Faulty(Problem),
}

#[derive(Default)]
struct Snapshot {
    nodes: BTreeMap<String, NodeState>,
    /// Also those that have no pod yet.
    cluster_size: usize,
    /// Whether the controller has yet to act, or the API server did not answer.
    is_unsettled: bool,
    /// What keeps pods from being made at all.
    refusals: Vec<String>,
    /// The latest warning about each pod that is waited for.
    warnings: Vec<String>,
}

impl Snapshot {
    fn count(&self, wanted: fn(&NodeState) -> bool) -> usize {
        self.nodes.values().filter(|state| wanted(state)).count()
    }

    fn is_finished(&self) -> bool {
        let awaited =
            self.count(|state| !matches!(state, NodeState::Ready | NodeState::NodeNotReady(_)));
        awaited == 0 && !self.is_unsettled
    }

    /// Equal ones together.
    fn faults(&self) -> Vec<String> {
        let mut nodes_by_fault: BTreeMap<&Problem, Vec<&str>> = BTreeMap::new();
        for (node, state) in &self.nodes {
            if let NodeState::Faulty(fault) = state {
                nodes_by_fault.entry(fault).or_default().push(node);
            }
        }
        let faults = nodes_by_fault
            .into_iter()
            .map(|(fault, names)| format!("{}: {fault}", nodes::format_names(names)));
        faults.chain(self.refusals.clone()).collect()
    }

    fn why_none_is_ready(&self) -> Problem {
        let cause = match self.nodes.values().next() {
            Some(NodeState::NodeNotReady(complaint)) => {
                format!(
                    "no node is Ready ({}: {complaint})",
                    nodes::format_names(self.nodes.keys())
                )
            }
            _ => "no Linux node matches the nodeSelector, affinity and tolerations".into(),
        };
        Problem::new(
            cause,
            "all objects are applied, so pods start once there is such a node",
        )
    }
}

impl<'a> Rollout<'a> {
    pub fn new(
        cluster: &'a Cluster,
        timeout: Duration,
        find_fault: fn(&Pod) -> Option<Problem>,
    ) -> Self {
        Self {
            cluster,
            deadline: Instant::now() + timeout,
            find_fault,
            told: BTreeMap::new(),
            told_count: 0,
        }
    }

    /// Waits until the pods on all Ready nodes are ready, however few those are.
    pub async fn await_settled(&mut self, sets: &[&PlannedDaemonSet]) -> Result<()> {
        self.wait(sets, false).await.map(drop)
    }

    /// The same, but fails if there are none. Returns on how many nodes they are ready.
    pub async fn await_ready(&mut self, sets: &[&PlannedDaemonSet]) -> Result<usize> {
        self.wait(sets, true).await
    }

    async fn wait(&mut self, sets: &[&PlannedDaemonSet], needs_a_node: bool) -> Result<usize> {
        let mut last_hopeful = Instant::now();
        loop {
            let snapshot = self.look(sets).await.unwrap_or_else(|error| Snapshot {
                is_unsettled: true,
                warnings: vec![error.message],
                ..Snapshot::default()
            });
            self.tell(&snapshot);
            let ready = snapshot.count(|state| *state == NodeState::Ready);
            if snapshot.is_finished() && (ready > 0 || !needs_a_node) {
                return Ok(ready);
            }
            let faults = snapshot.faults();
            if faults.is_empty() && !snapshot.is_finished() {
                last_hopeful = Instant::now();
            }
            let is_out_of_time = Instant::now() >= self.deadline;
            if snapshot.is_finished() && (is_out_of_time || last_hopeful.elapsed() >= FAULT_TIMEOUT)
            {
                bail!(
                    snapshot
                        .why_none_is_ready()
                        .prefixed("it is ready on no node, because")
                );
            } else if last_hopeful.elapsed() >= FAULT_TIMEOUT {
                bail!("the pods cannot start: {}", faults.join(". "));
            } else if is_out_of_time {
                let reasons = faults.iter().chain(&snapshot.warnings).take(5);
                let reasons: Vec<_> = reasons.map(|reason| format!(" ({reason})")).collect();
                bail!(Problem::new(
                    format!("--timeout ran out{}", reasons.concat()),
                    "the rollout goes on, and `towline status --cluster` shows it",
                ));
            }
            // Each look lists all nodes and pods, which a large cluster should be spared.
            sleep(Duration::from_secs(1 + snapshot.nodes.len() as u64 / 200)).await;
        }
    }

    async fn look(&self, sets: &[&PlannedDaemonSet]) -> Result<Snapshot, ApiError> {
        let cluster = self.cluster;
        let all_nodes = nodes::linux_nodes(cluster).await?;
        let all_nodes: BTreeMap<_, _> = all_nodes
            .iter()
            .map(|node| (node.name_any(), node))
            .collect();
        let mut snapshot = Snapshot {
            cluster_size: all_nodes.len(),
            ..Snapshot::default()
        };
        for PlannedDaemonSet { set, stands_by_on } in sets {
            let namespace = set.metadata.namespace.as_deref();
            let live: DaemonSet = cluster
                .get(namespace, &set.name_any())
                .await?
                .unwrap_or_default();
            let own: Vec<Pod> = cluster
                .list(namespace, &format!("{DAEMON_SET_LABEL}={}", set.name_any()))
                .await?;
            let events: Vec<Event> = cluster.list(namespace, "").await?;

            let mut by_node: BTreeMap<&str, Vec<&Pod>> = BTreeMap::new();
            for pod in own
                .iter()
                .filter(|pod| pods::belongs_to(pod, &live) && !pods::is_terminating(*pod))
            {
                by_node.entry(pods::node_of(pod)).or_default().push(pod);
            }
            let status = live.status.clone().unwrap_or_default();
            let lacks_pods =
                by_node.len() < status.desired_number_scheduled.try_into().unwrap_or(0);
            snapshot.is_unsettled |=
                lacks_pods || status.observed_generation != live.metadata.generation;
            if lacks_pods {
                snapshot.refusals.extend(
                    latest_warning(&events, &live)
                        .filter(|message| message.contains("Error creating")),
                );
            }

            let revision = pods::template(set).and_then(|template| {
                template
                    .metadata
                    .as_ref()?
                    .annotations
                    .as_ref()?
                    .get(REVISION_ANNOTATION)
            });
            by_node.retain(|node, _| !stands_by_on.iter().any(|other| other == node));
            for (node, here) in by_node {
                let current = here
                    .into_iter()
                    .find(|pod| pod.annotations().get(REVISION_ANNOTATION) == revision);
                let state = self.state_of(all_nodes.get(node).copied(), current);
                if let (NodeState::Starting, Some(pod)) = (&state, current) {
                    snapshot.warnings.extend(latest_warning(&events, pod));
                }
                // Of several DaemonSets on a node, the one that is behind counts.
                let known = snapshot
                    .nodes
                    .entry(node.into())
                    .or_insert(NodeState::Ready);
                if *known == NodeState::Ready {
                    *known = state;
                }
            }
        }
        Ok(snapshot)
    }

    /// A node without its network plugin is not Ready, but a pod on the host's network can be.
    fn state_of(&self, node: Option<&Node>, pod: Option<&Pod>) -> NodeState {
        match (node, pod) {
            (None, _) => NodeState::NodeNotReady("it is gone".into()),
            (Some(node), Some(pod)) if pods::is_ready(pod) && !nodes::is_unreachable(node) => {
                NodeState::Ready
            }
            (Some(node), _) if !nodes::is_ready(node) => {
                NodeState::NodeNotReady(nodes::not_ready_reason(node).into())
            }
            (_, Some(pod)) => (self.find_fault)(pod).map_or(NodeState::Starting, NodeState::Faulty),
            (_, None) => NodeState::AwaitsItsTurn,
        }
    }

    fn tell(&mut self, snapshot: &Snapshot) {
        let (total, is_large) = (snapshot.nodes.len(), snapshot.cluster_size > FEW_NODES);
        for (node, state) in &snapshot.nodes {
            let news = match state {
                NodeState::Faulty(fault) => fault.to_string(),
                NodeState::NodeNotReady(_) => "the node is not ready; not waiting for it".into(),
                _ if is_large => continue,
                NodeState::Ready => "ready".into(),
                NodeState::Starting => "starting".into(),
                NodeState::AwaitsItsTurn => "waiting for its turn".into(),
            };
            if self.told.get(node) != Some(&news) {
                progress(format_args!("  {node}: {news}"));
                self.told.insert(node.clone(), news);
            }
        }
        let ready = snapshot.count(|state| *state == NodeState::Ready);
        if is_large && self.told_count != ready {
            progress(format_args!("  ready on {ready} of {total} nodes"));
            self.told_count = ready;
        }
    }
}

/// The message of the object's latest event, if that is a warning.
fn latest_warning(events: &[Event], object: &impl Resource) -> Option<String> {
    let about_it = events
        .iter()
        .filter(|event| event.involved_object.uid == object.meta().uid);
    let latest = about_it.max_by_key(|event| &event.last_timestamp)?;
    let message = latest.message.as_deref().unwrap_or_default().trim();
    (latest.type_.as_deref() == Some("Warning"))
        .then(|| format!("{}: {message}", object.name_any()))
}
