//! Lists a cluster's nodes, pods, Services and towline's DaemonSets once, before a command changes
//! anything.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{Node, Pod, Service},
};
use kube::ResourceExt;
use towline_base::config::{Config, ZARF_NAMESPACE};
use towline_kube::zarf_objects::{self, ZarfDaemonSet};

use super::{
    api::{ApiError, Cluster, OWNER_LABEL, explain_rbac},
    nodes, pods,
    routing::Routing,
    workloads::Workload,
};

/// The cluster's objects as a command found them. `install`, `preload`, `uninstall` and `survey`
/// base their decisions on one of these.
#[derive(Default)]
pub struct ClusterSnapshot {
    /// The Linux nodes.
    pub nodes: Vec<Node>,
    /// towline's own pods in all namespaces, however they were installed.
    pub pods: Vec<Pod>,
    /// The pods of all namespaces.
    pub workloads: Vec<Workload>,
    /// The Services of all namespaces.
    pub services: Vec<Service>,
    /// towline's DaemonSets in all namespaces, however they were installed.
    pub daemon_sets: Vec<DaemonSet>,
    /// The DaemonSets of `towline preload`.
    pub preloads: Vec<DaemonSet>,
    /// The host ports of Zarf's proxy mode. Empty in any other mode.
    pub zarf_ports: Vec<u16>,
}

impl ClusterSnapshot {
    pub(crate) async fn gather(cluster: &Cluster) -> Result<Self> {
        let mut snapshot = Self::gather_own(cluster).await?;
        let preload_selector = format!("app.kubernetes.io/name={}", pods::PRELOAD_NAME);
        let rest = tokio::try_join!(
            cluster.list_reduced::<Pod, _>(None, "", Workload::from),
            cluster.list(None, ""),
            cluster.list(None, &preload_selector),
        );
        (snapshot.workloads, snapshot.services, snapshot.preloads) =
            rest.map_err(cannot_inspect)?;
        for name in [zarf_objects::PROXY, zarf_objects::INJECTOR] {
            let set: Option<DaemonSet> = cluster
                .get(Some(ZARF_NAMESPACE), name)
                .await
                .map_err(cannot_inspect)?;
            let address = set.and_then(|set| ZarfDaemonSet::from(set).address);
            snapshot
                .zarf_ports
                .extend(address.map(|address| address.port()));
        }
        Ok(snapshot)
    }

    /// Lists only the nodes, and towline's own pods and DaemonSets.
    pub(crate) async fn gather_own(cluster: &Cluster) -> Result<Self> {
        let own = tokio::try_join!(
            nodes::linux_nodes(cluster),
            cluster.list(None, pods::TOWLINE_SELECTOR),
            cluster.list(None, pods::TOWLINE_SELECTOR),
        );
        let (nodes, pods, daemon_sets) = own.map_err(cannot_inspect)?;
        Ok(Self {
            nodes,
            pods,
            daemon_sets,
            ..Self::default()
        })
    }

    pub fn node(&self, name: &str) -> Option<&Node> {
        self.nodes
            .iter()
            .find(|node| node.metadata.name.as_deref() == Some(name))
    }

    /// The pods that serve this Service.
    pub(crate) fn behind<'a>(&'a self, service: &'a Service) -> impl Iterator<Item = &'a Workload> {
        self.workloads.iter().filter(|pod| pod.is_behind(service))
    }

    /// The pods that may have to pull again. Those of `preload` only hold another pod's image.
    pub(crate) fn running_pods(&self) -> impl Iterator<Item = &Workload> + Clone {
        self.workloads
            .iter()
            .filter(|pod| !pod.has_ended && !pod.is_preload())
    }

    /// Says which pods use images on a loopback port that `was_routed`, if the port is not routed any more or their node is
    /// among the `left_nodes`. Zarf's own proxy can serve its host ports to any runtime but CRI-O, so those count only there.
    pub(crate) fn users_of_lost_ports(
        &self,
        was_routed: impl Fn(u16) -> bool,
        is_routed: impl Fn(u16) -> bool,
        left_nodes: &BTreeSet<String>,
    ) -> Option<String> {
        let (mut verdicts, mut lost) = (BTreeMap::new(), BTreeSet::new());
        let cri_o = self.nodes.iter().filter(|node| nodes::runs_cri_o(node));
        let cri_o: BTreeSet<_> = cri_o.map(ResourceExt::name_any).collect();
        let mut users = self.running_pods().filter(|pod| {
            let port = pod
                .image_names()
                .filter_map(pods::loopback_port)
                .find(|&port| {
                    let (was, is) = *verdicts
                        .entry(port)
                        .or_insert_with(|| (was_routed(port), is_routed(port)));
                    let needs_towline =
                        !self.zarf_ports.contains(&port) || cri_o.contains(&pod.node);
                    was && needs_towline && (!is || left_nodes.contains(&pod.node))
                });
            lost.extend(port);
            port.is_some()
        });
        let first = users.next()?;
        let who = match users.count() {
            0 => format!("Pod {first} uses"),
            more => format!("Pod {first} and {more} more use"),
        };
        let ports = nodes::format_names(lost.iter().map(u16::to_string));
        Some(format!(
            "{who} images on routed ports ({ports}), and would be unable to pull them again"
        ))
    }

    pub(crate) fn routing<'a>(&'a self, config: &'a Config) -> Routing<'a> {
        Routing {
            config,
            services: &self.services,
            zarf_ports: &self.zarf_ports,
        }
    }

    /// The DaemonSets that `towline install` has made in this namespace.
    pub(crate) fn installed_in(&self, namespace: &str) -> Vec<&DaemonSet> {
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

fn cannot_inspect(error: ApiError) -> anyhow::Error {
    explain_rbac(error).context("cannot inspect the cluster")
}
