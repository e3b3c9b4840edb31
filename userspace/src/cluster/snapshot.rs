//! What the commands find out about a cluster before they change anything.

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

#[derive(Default)]
pub struct ClusterSnapshot {
    /// The Linux nodes.
    pub nodes: Vec<Node>,
    /// Those of all namespaces.
    pub pods: Vec<Pod>,
    pub services: Vec<Service>,
    /// towline's, of all namespaces and however they were installed.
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
        let is_its = |set: &&DaemonSet| {
            set.labels()
                .get(OWNER_LABEL)
                .is_some_and(|owner| owner == namespace)
        };
        self.daemon_sets.iter().filter(is_its).collect()
    }

    pub fn pods_of<'a>(&'a self, set: &'a DaemonSet) -> impl Iterator<Item = &'a Pod> {
        self.pods.iter().filter(|pod| pods::belongs_to(pod, set))
    }
}
