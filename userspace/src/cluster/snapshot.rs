//! Lists a cluster's nodes, pods, Services and towline's DaemonSets once, before a command changes
//! anything.

use anyhow::{Context, Result};
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Node, Pod, Service},
};

use kube::ResourceExt;

use super::{
    api::{ApiError, Cluster, OWNER_LABEL, explain_rbac},
    nodes, pods,
    routing::Routing,
};
use crate::config::Config;

/// The cluster's objects as a command found them. `install`, `preload`, `uninstall` and `survey`
/// base their decisions on one of these.
#[derive(Default)]
pub struct ClusterSnapshot {
    /// The Linux nodes.
    pub nodes: Vec<Node>,
    /// The pods of all namespaces.
    pub pods: Vec<Pod>,
    /// The Services of all namespaces.
    pub services: Vec<Service>,
    /// towline's DaemonSets in all namespaces, however they were installed.
    pub daemon_sets: Vec<DaemonSet>,
}

impl ClusterSnapshot {
    pub async fn gather(cluster: &Cluster) -> Result<Self> {
        let gather = async {
            let (nodes, pods, services, daemon_sets) = tokio::try_join!(
                nodes::linux_nodes(cluster),
                cluster.list(None, ""),
                cluster.list(None, ""),
                cluster.list(None, pods::TOWLINE_SELECTOR),
            )?;
            Ok::<_, ApiError>(Self {
                nodes,
                pods,
                services,
                daemon_sets,
            })
        };
        gather
            .await
            .map_err(explain_rbac)
            .context("cannot inspect the cluster")
    }

    pub fn routing<'a>(&'a self, config: &'a Config) -> Routing<'a> {
        Routing {
            config,
            services: &self.services,
        }
    }

    /// The DaemonSets that `towline install` has made in this namespace.
    pub fn installed_in(&self, namespace: &str) -> Vec<&DaemonSet> {
        let is_owned = |set: &&DaemonSet| {
            set.labels()
                .get(OWNER_LABEL)
                .is_some_and(|owner| owner == namespace)
        };
        self.daemon_sets.iter().filter(is_owned).collect()
    }

    pub fn pods_of<'a>(&'a self, set: &'a DaemonSet) -> impl Iterator<Item = &'a Pod> {
        self.pods.iter().filter(|pod| pods::belongs_to(pod, set))
    }
}
