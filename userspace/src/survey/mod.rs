//! Checks towline across a whole cluster, for `status --cluster`, `doctor --cluster` and the
//! warnings at the end of an install.

mod ask;
mod findings;
mod registries;

use std::collections::BTreeMap;

use anyhow::Result;
pub use ask::{NodeCommand, NodeResult};
pub use findings::Findings;
use serde::de::DeserializeOwned;

use crate::{
    cluster::{
        api::{Cluster, ConnectOptions},
        nodes,
        snapshot::ClusterSnapshot,
    },
    progress::progress,
    status::Status,
};

/// A connection to a cluster and a snapshot of it, from which `status --cluster` and
/// `doctor --cluster` get their results.
pub struct Survey {
    cluster: Cluster,
    snapshot: ClusterSnapshot,
}

impl Survey {
    /// Connects and takes the snapshot. The survey covers the towline in `--namespace` if that was
    /// given, and otherwise every towline in the cluster.
    pub async fn begin(connection: &ConnectOptions) -> Result<Self> {
        let cluster = Cluster::connect(connection).await?;
        let mut snapshot = ClusterSnapshot::gather(&cluster).await?;
        if connection.namespace.is_some() {
            snapshot
                .daemon_sets
                .retain(|set| set.metadata.namespace == connection.namespace);
        }
        Ok(Self { cluster, snapshot })
    }

    /// Finds the problems that show only at the level of the cluster. No node has to respond.
    pub async fn findings(&self) -> Result<Findings> {
        findings::gather(&self.cluster, &self.snapshot).await
    }

    /// Runs the command in towline's pod on each node, and parses the JSON that it prints.
    pub async fn ask_nodes<T: DeserializeOwned>(&self, command: NodeCommand) -> Vec<NodeResult<T>> {
        ask::all(&self.cluster, &self.snapshot, command).await
    }
}

/// Prints the warnings of this installation's pods, such as a fallback to bind. `install` calls
/// this as its last step.
pub async fn report_warnings(cluster: &Cluster) {
    let mut snapshot = match ClusterSnapshot::gather(cluster).await {
        Ok(snapshot) => snapshot,
        Err(error) => {
            return progress(format_args!(
                "note: not asking the pods for warnings: {error:#}"
            ));
        }
    };
    snapshot.daemon_sets.retain(|set| cluster.owns(set));
    let mut nodes_by_warning: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for NodeResult { node, pod, outcome } in
        ask::all::<Status>(cluster, &snapshot, NodeCommand::Status).await
    {
        let warnings = match outcome {
            Ok(status) => status.warnings,
            Err(problem) if pod.is_some() => vec![problem.to_string()],
            Err(_) => Vec::new(),
        };
        for warning in warnings {
            nodes_by_warning
                .entry(warning)
                .or_default()
                .push(node.clone());
        }
    }
    for (warning, names) in nodes_by_warning {
        progress(format_args!(
            "warning on {}: {warning}",
            nodes::format_names(names)
        ));
    }
}
