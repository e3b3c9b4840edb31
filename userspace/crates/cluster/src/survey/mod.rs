//! Checks towline across a whole cluster, for the commands' `--cluster` and for the report at the
//! end of an install.

mod ask;
mod barrier;
mod cache;
mod command;
mod exec;
mod findings;
mod image_checks;
mod image_sample;
mod images;
mod injector;
mod install_report;
mod new_pods;
mod permissions;
mod pod_doctor;
mod pull_findings;
mod ready_pods;
mod registries;
mod remedies;
mod rollouts;
mod stuck_pods;
mod unrouted;
mod zarf_secrets;

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Result, bail};
pub use ask::NodeResult;
pub(crate) use ask::ask_pod;
pub(crate) use cache::CacheClient;
pub use command::{NodeCommand, READY_LINE};
pub(crate) use findings::Findings;
pub use images::{ImageReport, ImagesReport};
pub(crate) use injector::{dead_injectors, remedies as injector_remedies};
pub(crate) use install_report::report_on_install;
use pod_doctor::PodDoctor;
use pull_findings::PullChecks;
use serde::de::DeserializeOwned;
pub use stuck_pods::StuckPod;
use towline_base::{
    config::{Config, ConfigError},
    doctor_report::Step,
    problem::Problem,
    status::Status,
};

use crate::cluster::{
    api::{Cluster, ConnectOptions, explain_rbac},
    nodes,
    routing::installed_config,
    snapshot::ClusterSnapshot,
};

/// What a command with `--cluster` looks at.
pub struct Scope {
    pub connection: ConnectOptions,
    /// The only node to ask, and whose pods count.
    pub node: Option<String>,
}

/// A connection to a cluster and a snapshot of it, from which a command with `--cluster` gets its results.
pub struct Survey {
    pub cluster: Cluster,
    pub snapshot: ClusterSnapshot,
    pub connection: ConnectOptions,
    pub node: Option<String>,
}

impl Survey {
    /// Connects and takes the snapshot. The survey covers the towline in `--namespace` if that was
    /// given, and otherwise every towline in the cluster.
    pub async fn begin(Scope { connection, node }: &Scope) -> Result<Self> {
        let cluster = Cluster::connect(connection).await?;
        let mut snapshot = ClusterSnapshot::gather(&cluster).await?;
        if connection.namespace.is_some() {
            snapshot
                .daemon_sets
                .retain(|set| set.metadata.namespace == connection.namespace);
        }
        if let Some(name) = node.as_ref().filter(|name| snapshot.node(name).is_none()) {
            bail!(ConfigError::new(
                format!("--node {name:.253}"),
                "the cluster has no such Linux node; see `kubectl get nodes`"
            ));
        }
        Ok(Self {
            node: node.clone(),
            cluster,
            snapshot,
            connection: connection.clone(),
        })
    }

    /// Finds the problems that show only at the level of the cluster. A node that does not respond costs at most a warning.
    pub async fn findings(&self) -> Result<Findings> {
        let (
            Self {
                cluster, snapshot, ..
            },
            config,
        ) = (self, self.config().await?);
        let pulls = PullChecks {
            cluster,
            snapshot,
            installed: config.as_ref().zip(snapshot.daemon_sets.first()),
            node: self.node.as_deref(),
        };
        let (own, of_pulls) = tokio::join!(
            Box::pin(findings::gather(cluster, snapshot, config.as_ref())),
            Box::pin(pulls.findings())
        );
        let mut findings = own.merged_with(of_pulls);
        for problem in findings.problems.iter_mut().chain(&mut findings.warnings) {
            remedies::add_connection_flags(problem, &self.connection);
        }
        Ok(findings)
    }

    /// Tries a pod's images on its node. Returns the node's name, and each step.
    pub async fn examine_pod(&self, namespace: &str, name: &str) -> Result<(&str, Vec<Step>)> {
        let mut all = self.snapshot.workloads.iter();
        let Some(pod) = all.find(|pod| pod.namespace == namespace && pod.name == name) else {
            bail!(ConfigError::new(
                format!("--pod {namespace}/{name}"),
                format!("there is no such pod; see `kubectl --namespace {namespace} get pods`")
            ));
        };
        let config = self.config().await?;
        let doctor = PodDoctor {
            cluster: &self.cluster,
            snapshot: &self.snapshot,
            connection: &self.connection,
            config: config.as_ref(),
            pod,
            steps: Vec::new(),
        };
        Ok((&pod.node, Box::pin(doctor.examine()).await?))
    }

    /// Checks each image that pods or CronJobs use from a route.
    pub async fn images(&self) -> Result<ImagesReport> {
        let Some(config) = self.config().await? else {
            bail!(Problem::new(
                "towline is not installed, or has lost its config",
                "`towline status --cluster` says more"
            ));
        };
        let mut report =
            images::report(&self.cluster, &self.snapshot, &config, self.node.as_deref()).await?;
        for problem in report.problems_mut() {
            remedies::add_connection_flags(problem, &self.connection);
        }
        Ok(report)
    }

    /// `None` if towline is not installed, or its config is missing or invalid.
    async fn config(&self) -> Result<Option<Config>> {
        let sets = &self.snapshot.daemon_sets;
        let config = installed_config(&self.cluster, sets)
            .await
            .map_err(explain_rbac)?;
        Ok(config.filter(|_| !sets.is_empty()))
    }

    /// Runs the command in towline's pod on each node, and parses the JSON that it prints.
    pub async fn ask_nodes<T: DeserializeOwned>(
        &self,
        command: NodeCommand<'_>,
    ) -> Vec<NodeResult<T>> {
        let mut results =
            ask::all(&self.cluster, &self.snapshot, self.node.as_deref(), command).await;
        for problem in results
            .iter_mut()
            .filter_map(|result| result.outcome.as_mut().err())
        {
            remedies::add_connection_flags(problem, &self.connection);
        }
        results
    }

    /// The same on one node. `None` if it gives no result.
    pub async fn ask_node<T: DeserializeOwned>(
        &self,
        node: &str,
        command: NodeCommand<'_>,
    ) -> Option<T> {
        let pod = *ask::serving_pods(&self.snapshot).get(node)?;
        ask_pod(&self.cluster, pod, command).await
    }

    /// Reports pulls on this node that fail without reaching its towline, whose `status` therefore lacks them.
    pub fn unseen_failure(&self, node: &str, status: &Status) -> Option<Problem> {
        unrouted::failing_past_towline(&self.snapshot, node, status)
    }

    /// For each pod's address, its node, if that is down or is among the `silent` ones.
    pub fn addresses_on_dead_nodes(&self, silent: &[&str]) -> BTreeMap<String, String> {
        let is_dead = |name: &str| {
            silent.contains(&name) || self.snapshot.node(name).is_some_and(nodes::is_unreachable)
        };
        let mut verdicts = BTreeMap::new();
        let on_dead_nodes = self.snapshot.workloads.iter().filter(|pod| {
            *verdicts
                .entry(&pod.node)
                .or_insert_with(|| is_dead(&pod.node))
        });
        on_dead_nodes
            .filter_map(|pod| Some((pod.ip.clone()?, pod.node.clone())))
            .collect()
    }
}

/// The ports for whose registries this installation's cache answers, if there are any.
pub(crate) async fn ports_served_from_cache(cluster: &Cluster) -> Result<Option<String>> {
    let (_, results) = ask::own_statuses(cluster).await?;
    let routes = results
        .into_iter()
        .flat_map(|result| result.outcome)
        .flat_map(|status| status.routes);
    let ports: BTreeSet<_> = routes
        .filter(|route| route.served_from_cache)
        .map(|route| route.port.to_string())
        .collect();
    Ok((!ports.is_empty()).then(|| nodes::format_names(ports)))
}
