//! The view of a whole cluster, for `status --cluster`, `doctor --cluster` and the end of an install.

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

pub struct Survey {
    cluster: Cluster,
    snapshot: ClusterSnapshot,
}

impl Survey {
    /// Looks at towline in the connection's namespace, or else in any.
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

    /// What only the cluster shows. It needs no answer from any node.
    pub async fn findings(&self) -> Result<Findings> {
        findings::gather(&self.cluster, &self.snapshot).await
    }

    /// Runs a command in towline's pod on each node, and reads its JSON.
    pub async fn ask_nodes<T: DeserializeOwned>(
        &self,
        question: NodeCommand,
    ) -> Vec<NodeResult<T>> {
        ask::all(&self.cluster, &self.snapshot, question).await
    }
}

/// Says what the pods of an install warn of, such as a fallback to bind.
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
    let mut nodes_by_note: BTreeMap<String, Vec<String>> = BTreeMap::new();
    for NodeResult { node, pod, outcome } in
        ask::all::<Status>(cluster, &snapshot, NodeCommand::Status).await
    {
        let notes = match outcome {
            Ok(status) => status.warnings,
            Err(problem) if pod.is_some() => vec![problem.to_string()],
            Err(_) => Vec::new(),
        };
        for note in notes {
            nodes_by_note.entry(note).or_default().push(node.clone());
        }
    }
    for (note, names) in nodes_by_note {
        progress(format_args!(
            "warning on {}: {note}",
            nodes::format_names(names)
        ));
    }
}
