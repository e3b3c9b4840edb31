//! Waits for the pods, and tells what happens on each node.

use std::{collections::BTreeMap, time::Duration};

use anyhow::{Result, bail};
use serde_json::Value;
use tokio::time::{Instant, sleep};

use super::{
    cluster::{ApiError, Cluster, Id, word},
    manifests::REVISION,
    output::say,
    pods,
};

/// How long a fault must last before it ends the wait.
const FAULT_PATIENCE: Duration = Duration::from_secs(10);

pub struct Progress<'a> {
    cluster: &'a Cluster,
    deadline: Instant,
    /// What was last said of each node.
    told: BTreeMap<String, String>,
}

#[derive(Default)]
struct Snapshot {
    ready: usize,
    /// The pods that are still to become ready, or even to be made.
    awaited: u64,
    faults: Vec<String>,
    /// The latest warning about each awaited pod or DaemonSet.
    warnings: Vec<String>,
}

impl<'a> Progress<'a> {
    pub fn new(cluster: &'a Cluster, timeout: Duration) -> Self {
        Self {
            cluster,
            deadline: Instant::now() + timeout,
            told: BTreeMap::new(),
        }
    }

    /// Returns on how many nodes these DaemonSets are ready.
    pub async fn await_ready(&mut self, sets: &[Value]) -> Result<usize> {
        let mut fine_at = Instant::now();
        loop {
            let snapshot = self.look(sets).await.unwrap_or_else(|refusal| Snapshot {
                awaited: 1,
                warnings: vec![refusal.message],
                ..Snapshot::default()
            });
            if snapshot.awaited == 0 {
                return Ok(snapshot.ready);
            } else if snapshot.faults.is_empty() {
                fine_at = Instant::now();
            } else if fine_at.elapsed() >= FAULT_PATIENCE {
                bail!("towline cannot start: {}", snapshot.faults.join("; "));
            }
            if Instant::now() >= self.deadline {
                let why = snapshot
                    .faults
                    .iter()
                    .chain(&snapshot.warnings)
                    .fold(String::new(), |all, one| format!("{all} ({one})"));
                bail!(
                    "--timeout ran out{why}; the rollout goes on, and `towline status --cluster` shows it"
                );
            }
            sleep(Duration::from_secs(1)).await;
        }
    }

    async fn look(&mut self, sets: &[Value]) -> Result<Snapshot, ApiError> {
        let (cluster, mut snapshot) = (self.cluster, Snapshot::default());
        let namespace = Some(cluster.namespace.as_str());
        let all_pods = cluster.list("v1", "Pod", namespace, pods::TOWLINE).await?;
        let nodes = pods::linux_nodes(cluster).await?;
        let mut events = cluster.list("v1", "Event", namespace, "").await?;
        events.sort_by_key(|event| word(&event["lastTimestamp"]).to_owned());
        let warning = |object: &Value| {
            let latest = events
                .iter()
                .rfind(|event| event["involvedObject"]["uid"] == object["metadata"]["uid"]);
            latest
                .filter(|event| event["type"] == "Warning")
                .map(|event| format!("{}: {}", pods::name(object), word(&event["message"]).trim()))
        };

        for set in sets {
            let live = cluster.get(&Id::of(set)).await?.unwrap_or_default();
            let own = all_pods.iter().filter(|pod| {
                pod["metadata"]["ownerReferences"][0]["uid"] == live["metadata"]["uid"]
            });
            let mut by_node: BTreeMap<&str, Vec<&Value>> = BTreeMap::new();
            own.filter(|pod| !pods::is_leaving(pod))
                .for_each(|pod| by_node.entry(pods::node_of(pod)).or_default().push(pod));

            let wanted = live["status"]["desiredNumberScheduled"]
                .as_u64()
                .unwrap_or(0);
            let unmade = wanted.saturating_sub(by_node.len() as u64);
            snapshot.awaited += unmade
                + u64::from(live["status"]["observedGeneration"] != live["metadata"]["generation"]);
            snapshot.faults.extend(
                warning(&live).filter(|message| unmade > 0 && message.contains("Error creating")),
            );

            let revision = &set["spec"]["template"]["metadata"]["annotations"][REVISION];
            for (node, here) in by_node {
                let new = here
                    .iter()
                    .find(|pod| pod["metadata"]["annotations"][REVISION] == *revision);
                let state = match new {
                    _ if !nodes
                        .iter()
                        .any(|known| pods::name(known) == node && pods::is_ready(known)) =>
                    {
                        "the node is not ready; not waiting for it".to_owned()
                    }
                    Some(pod) if pods::is_ready(pod) => {
                        snapshot.ready += 1;
                        "ready".to_owned()
                    }
                    _ => {
                        snapshot.awaited += 1;
                        snapshot.warnings.extend(new.and_then(|pod| warning(pod)));
                        let fault = new.and_then(|pod| pods::fault(pod));
                        snapshot
                            .faults
                            .extend(fault.iter().map(|fault| format!("{node}: {fault}")));
                        fault.unwrap_or_else(|| {
                            if new.is_some() {
                                "starting"
                            } else {
                                "waiting for its turn"
                            }
                            .into()
                        })
                    }
                };
                if self.told.insert(node.to_owned(), state.clone()).as_ref() != Some(&state) {
                    say(format_args!("  {node}: {state}"));
                }
            }
        }
        Ok(snapshot)
    }
}
