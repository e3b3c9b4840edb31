//! The little that towline keeps of Services and EndpointSlices.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    time::Duration,
};

use k8s_openapi::api::{core::v1 as core, discovery::v1 as discovery};

use crate::problem::Problem;

const DEFAULT_AFFINITY: Duration = Duration::from_secs(3 * 60 * 60);

/// What a watch tells of the objects of one kind.
pub enum Update<T> {
    /// All of them, by name.
    Listed(BTreeMap<String, T>),
    Applied(String, T),
    Deleted(String),
    /// They cannot be followed at present, and the last known stand.
    Interrupted(Problem),
    /// RBAC denies listing or watching them.
    Forbidden(Problem),
    Restored,
}

impl<T> Update<T> {
    pub fn is_about_one_object(&self) -> bool {
        matches!(self, Self::Applied(..) | Self::Deleted(_))
    }
}

pub enum Event {
    Services(Update<Service>),
    Slices(Update<Slice>),
}

#[derive(Debug, Default)]
pub struct Namespace {
    pub services: Listing<Service>,
    pub slices: Listing<Slice>,
    /// The names of each Service's slices.
    slices_by_service: HashMap<String, BTreeSet<String>>,
}

impl Namespace {
    /// Why it is not known yet where its Services lead.
    pub fn unlisted(&self) -> Option<Problem> {
        if self.services.synced && (self.slices.synced || self.slices.forbidden) {
            return None;
        }
        let problem = self
            .services
            .problem
            .as_ref()
            .or(self.slices.problem.as_ref());
        Some(
            problem
                .cloned()
                .unwrap_or_else(|| Problem::caused_by("no answer yet")),
        )
    }

    pub fn slices_of(&self, service: &str) -> Vec<&Slice> {
        let names = self.slices_by_service.get(service).into_iter().flatten();
        names
            .filter_map(|name| self.slices.items.get(name))
            .collect()
    }

    /// Notes that the slice of this name belonged to one Service, and now does to another.
    pub fn move_slice(&mut self, name: &str, from: Option<&str>, to: Option<&str>) {
        if let Some(service) = from
            && let Some(names) = self.slices_by_service.get_mut(service)
        {
            names.remove(name);
            if names.is_empty() {
                self.slices_by_service.remove(service);
            }
        }
        if let Some(service) = to {
            self.slices_by_service
                .entry(service.into())
                .or_default()
                .insert(name.into());
        }
    }
}

/// The objects of one kind, by name, as last seen.
#[derive(Clone, Debug)]
pub struct Listing<T> {
    pub items: BTreeMap<String, T>,
    /// Whether they have ever been listed in full.
    pub synced: bool,
    /// Whether RBAC denies listing or watching them at present.
    pub forbidden: bool,
    pub problem: Option<Problem>,
}

/// An object that has come, gone or been replaced.
pub struct Replaced<T> {
    pub name: String,
    pub old: Option<T>,
}

impl<T> Listing<T> {
    pub fn apply(&mut self, update: Update<T>) -> Vec<Replaced<T>> {
        match update {
            Update::Listed(items) => {
                self.synced = true;
                let mut old = std::mem::replace(&mut self.items, items);
                let names: BTreeSet<String> =
                    old.keys().chain(self.items.keys()).cloned().collect();
                let replaced = |name| Replaced {
                    old: old.remove(&name),
                    name,
                };
                return names.into_iter().map(replaced).collect();
            }
            Update::Applied(name, object) => {
                let old = self.items.insert(name.clone(), object);
                return vec![Replaced { name, old }];
            }
            Update::Deleted(name) => {
                let old = self.items.remove(&name);
                return vec![Replaced { name, old }];
            }
            Update::Interrupted(problem) => self.problem = Some(problem),
            Update::Forbidden(problem) => (self.forbidden, self.problem) = (true, Some(problem)),
            Update::Restored => (self.forbidden, self.problem) = (false, None),
        }
        Vec::new()
    }

    pub fn is_pending(&self) -> bool {
        !self.synced && self.problem.is_none()
    }
}

impl<T> Default for Listing<T> {
    fn default() -> Self {
        Self {
            items: BTreeMap::new(),
            synced: false,
            forbidden: false,
            problem: None,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Service {
    /// The primary family's first. A headless Service has none.
    pub cluster_ips: Vec<IpAddr>,
    pub ports: Vec<Port>,
    /// For how long a client stays with one endpoint, under `sessionAffinity: ClientIP`.
    pub affinity: Option<Duration>,
    /// What it stands for, if it is of the type `ExternalName`.
    pub external_name: Option<String>,
}

/// A TCP port of a Service.
#[derive(Clone, Debug, Default)]
pub struct Port {
    pub name: String,
    pub number: u16,
    /// Its NodePort.
    pub on_nodes: Option<u16>,
    /// Whether it declares that it speaks TLS.
    pub https: bool,
}

impl Service {
    pub fn node_ports(&self) -> impl Iterator<Item = u16> {
        self.ports.iter().filter_map(|port| port.on_nodes)
    }
}

impl From<core::Service> for Service {
    fn from(service: core::Service) -> Self {
        let spec = service.spec.unwrap_or_default();
        let tcp = spec
            .ports
            .into_iter()
            .flatten()
            .filter(|p| p.protocol.as_ref().is_none_or(|p| p == "TCP"));
        let ports = tcp.filter_map(|port| {
            let name = port.name.unwrap_or_default();
            Some(Port {
                number: port.port.try_into().ok()?,
                on_nodes: port
                    .node_port
                    .and_then(|port| port.try_into().ok())
                    .filter(|&port| port != 0),
                https: speaks_tls(port.app_protocol.as_deref(), &name),
                name,
            })
        });
        let cluster_ips = spec
            .cluster_ips
            .iter()
            .flatten()
            .filter_map(|ip| ip.parse().ok())
            .collect();
        let seconds = spec
            .session_affinity_config
            .and_then(|config| config.client_ip?.timeout_seconds);
        let lasts = seconds.map_or(DEFAULT_AFFINITY, |seconds| {
            Duration::from_secs(seconds.unsigned_abs().into())
        });
        let is_external = spec.type_.as_deref() == Some("ExternalName");
        Self {
            cluster_ips,
            ports: ports.collect(),
            affinity: (spec.session_affinity.as_deref() == Some("ClientIP")).then_some(lasts),
            external_name: is_external.then(|| spec.external_name.unwrap_or_default()),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Slice {
    pub service: String,
    /// Each with the name of the Service's port that leads to it.
    pub ports: Vec<(String, u16)>,
    pub endpoints: Vec<Endpoint>,
}

#[derive(Clone, Debug)]
pub struct Endpoint {
    pub ip: IpAddr,
    pub state: EndpointCondition,
    pub is_on_this_node: bool,
    pub zone: Option<String>,
    /// Whether it is hinted for this node. `None` if it has no hints for nodes.
    pub is_for_this_node: Option<bool>,
    /// The zones that it is hinted for.
    pub for_zones: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EndpointCondition {
    Ready,
    /// It is terminating, and still serves.
    Leaving,
    NotServing,
}

impl From<discovery::EndpointSlice> for Slice {
    fn from(slice: discovery::EndpointSlice) -> Self {
        let service = slice
            .metadata
            .labels
            .and_then(|mut l| l.remove("kubernetes.io/service-name"));
        let ports =
            slice.ports.into_iter().flatten().filter_map(|port| {
                Some((port.name.unwrap_or_default(), port.port?.try_into().ok()?))
            });
        let node = crate::sys::node_name();
        let endpoints = slice.endpoints.into_iter();
        Self {
            service: service.unwrap_or_default(),
            ports: ports.collect(),
            endpoints: endpoints
                .filter_map(|one| Endpoint::read(one, &node))
                .collect(),
        }
    }
}

impl Endpoint {
    fn read(endpoint: discovery::Endpoint, node: &str) -> Option<Self> {
        let conditions = endpoint.conditions.unwrap_or_default();
        let state = if conditions.ready != Some(false) {
            EndpointCondition::Ready
        } else if conditions.serving != Some(false) && conditions.terminating == Some(true) {
            EndpointCondition::Leaving
        } else {
            EndpointCondition::NotServing
        };
        let hints = endpoint.hints.unwrap_or_default();
        let for_nodes = hints.for_nodes.filter(|nodes| !nodes.is_empty());
        Some(Self {
            ip: endpoint.addresses.first()?.parse().ok()?,
            state,
            is_on_this_node: endpoint.node_name.as_deref() == Some(node),
            zone: endpoint.zone,
            is_for_this_node: for_nodes.map(|nodes| nodes.iter().any(|one| one.name == node)),
            for_zones: hints
                .for_zones
                .into_iter()
                .flatten()
                .map(|zone| zone.name)
                .collect(),
        })
    }
}

/// Either may say so, since a password sent in the clear cannot be taken back. Only an `appProtocol`
/// that is plain by definition overrules the name.
fn speaks_tls(app_protocol: Option<&str>, name: &str) -> bool {
    // By Istio's convention, a name is a protocol, and then anything after a hyphen.
    let says_tls = |text: &str| matches!(text.split('-').next(), Some("https" | "tls"));
    match app_protocol
        .unwrap_or_default()
        .to_ascii_lowercase()
        .as_str()
    {
        "http" | "kubernetes.io/h2c" | "kubernetes.io/ws" => false,
        "kubernetes.io/wss" => true,
        other => says_tls(other) || says_tls(name),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_tls_if_its_name_or_its_protocol_says_so() {
        for (app_protocol, name, expected) in [
            (None, "https", true),
            (None, "https-registry", true),
            (None, "httpsish", false),
            (None, "http-5000", false),
            (Some("HTTPS"), "http", true),
            (Some("tls"), "https", true),
            (Some("tcp"), "https-5000", true),
            (Some("tls"), "registry", true),
            (Some("https-5000"), "", true),
            (Some("tcp"), "registry", false),
            (Some("http"), "https-registry", false),
        ] {
            assert_eq!(
                speaks_tls(app_protocol, name),
                expected,
                "{app_protocol:?} {name}"
            );
        }
    }
}
