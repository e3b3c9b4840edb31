//! Which loopback ports a configuration routes in a cluster, and to which Services.

use std::ops::RangeInclusive;

use k8s_openapi::api::{
    apps::v1::DaemonSet,
    core::v1::{ConfigMap, Secret, Service},
};
use kube::ResourceExt;

use super::{
    api::{ApiError, Cluster},
    pods,
};
use crate::config::{Config, Location, Sources};

/// The API server's default range.
const NODE_PORTS: RangeInclusive<u16> = 30000..=32767;

const CONFIG_FILE: &str = "config.yaml";

#[derive(Clone, Copy)]
pub struct Routing<'a> {
    pub config: &'a Config,
    /// All of the cluster's.
    pub services: &'a [Service],
}

impl Routing<'_> {
    /// The ports that lead to this Service.
    pub fn ports_of(&self, service: &Service) -> Vec<u16> {
        let namespace = service.namespace().unwrap_or_default();
        let names_it = |location: &Location| match location {
            Location::Service(named) => {
                named.namespace == namespace && named.name == service.name_any()
            }
            Location::Url(_) => false,
        };
        let routes = self.config.routes.iter();
        let named = routes.filter(|route| names_it(&route.registry.location));
        let mut ports: Vec<u16> = named.map(|route| route.port).collect();
        if self
            .config
            .discover
            .iter()
            .any(|entry| entry.namespace == namespace)
        {
            ports.extend(node_ports(service));
        }
        ports
    }

    pub fn is_routed(&self, port: u16) -> bool {
        let is_configured = self.config.routes.iter().any(|route| route.port == port);
        is_configured
            || self
                .services
                .iter()
                .any(|service| self.ports_of(service).contains(&port))
    }

    /// Whether an image comes by way of towline, or did or will. Discovered ports come and go.
    pub fn serves_image(&self, image: &str) -> bool {
        pods::loopback_port(image).is_some_and(|port| {
            self.is_routed(port) || (!self.config.discover.is_empty() && NODE_PORTS.contains(&port))
        })
    }
}

pub fn node_ports(service: &Service) -> impl Iterator<Item = u16> {
    let ports = service.spec.iter().flat_map(|spec| &spec.ports).flatten();
    ports.filter_map(|port| port.node_port?.try_into().ok())
}

/// The routes of these DaemonSets together. `None` if a config file cannot be found or understood.
pub async fn installed_config<'a>(
    cluster: &Cluster,
    sets: impl IntoIterator<Item = &'a DaemonSet>,
) -> Result<Option<Config>, ApiError> {
    let mut places: Vec<_> = sets.into_iter().filter_map(config_place).collect();
    places.sort_unstable();
    places.dedup();
    let mut all = Config::default();
    for (namespace, name) in places {
        let content = config_file(cluster, namespace, name).await?;
        let Some(Ok(config)) = content.map(|content| Sources::default().combine(&content)) else {
            return Ok(None);
        };
        all.routes.extend(config.routes);
        all.discover.extend(config.discover);
    }
    Ok(Some(all))
}

/// The namespace and name of the ConfigMap that the chart mounts. Its Secret has the same name.
fn config_place(set: &DaemonSet) -> Option<(&str, &str)> {
    let mut volumes = pods::template_spec(set)?.volumes.iter().flatten();
    let volume = volumes.find(|volume| volume.name == "config")?;
    let name = match (&volume.config_map, &volume.projected) {
        (Some(map), _) => &map.name,
        (_, projected) => {
            &projected
                .as_ref()?
                .sources
                .as_ref()?
                .first()?
                .config_map
                .as_ref()?
                .name
        }
    };
    Some((set.metadata.namespace.as_deref()?, name))
}

async fn config_file(
    cluster: &Cluster,
    namespace: &str,
    name: &str,
) -> Result<Option<Vec<u8>>, ApiError> {
    let map: Option<ConfigMap> = cluster.get(Some(namespace), name).await?;
    if let Some(text) = map.and_then(|map| map.data?.remove(CONFIG_FILE)) {
        return Ok(Some(text.into()));
    }
    let secret: Option<Secret> = cluster.get(Some(namespace), name).await?;
    Ok(secret.and_then(|secret| Some(secret.data?.remove(CONFIG_FILE)?.0)))
}
