//! The little that towline keeps of Services and EndpointSlices.

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
};

use k8s_openapi::api::{core::v1 as core, discovery::v1 as discovery};

use crate::problem::Problem;

#[derive(Clone, Debug, Default)]
pub struct Namespace {
    pub services: Listing<Service>,
    pub slices: Listing<Slice>,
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

impl<T> Listing<T> {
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
}

/// A TCP port of a Service.
#[derive(Clone, Debug, Default)]
pub struct Port {
    pub name: String,
    pub number: u16,
    /// Its NodePort.
    pub on_nodes: Option<u16>,
    /// Whether it declares itself to be HTTPS.
    pub https: bool,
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
                https: speaks_https(port.app_protocol.as_deref(), &name),
                name,
            })
        });
        let cluster_ips = spec
            .cluster_ips
            .iter()
            .flatten()
            .filter_map(|ip| ip.parse().ok())
            .collect();
        Self {
            cluster_ips,
            ports: ports.collect(),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Slice {
    pub service: String,
    /// Each ready endpoint, with the name of the Service's port that leads to it.
    pub ready: Vec<(String, SocketAddr)>,
    /// The addresses that are on this node.
    pub local: Vec<IpAddr>,
}

impl From<discovery::EndpointSlice> for Slice {
    fn from(slice: discovery::EndpointSlice) -> Self {
        let service = slice
            .metadata
            .labels
            .and_then(|mut l| l.remove("kubernetes.io/service-name"));
        let ips: Vec<IpAddr> = slice
            .endpoints
            .iter()
            .filter(|endpoint| endpoint.conditions.as_ref().and_then(|c| c.ready) != Some(false))
            .filter_map(|endpoint| endpoint.addresses.first()?.parse().ok())
            .collect();
        let mut ready = Vec::new();
        for port in slice.ports.into_iter().flatten() {
            let name = port.name.unwrap_or_default();
            if let Some(number) = port.port.and_then(|number| u16::try_from(number).ok()) {
                ready.extend(ips.iter().map(|&ip| (name.clone(), (ip, number).into())));
            }
        }
        let node = Some(crate::sys::node_name());
        let here = slice
            .endpoints
            .iter()
            .filter(|endpoint| endpoint.node_name == node);
        let local = here
            .filter_map(|endpoint| endpoint.addresses.first()?.parse().ok())
            .collect();
        Self {
            service: service.unwrap_or_default(),
            ready,
            local,
        }
    }
}

/// By Istio's convention, a port's name is its protocol, and then anything after a hyphen.
fn speaks_https(app_protocol: Option<&str>, name: &str) -> bool {
    let named = name.split_once('-').map_or(name, |(protocol, _)| protocol);
    app_protocol.unwrap_or(named).eq_ignore_ascii_case("https")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_ports_protocol_comes_before_its_name() {
        for (app_protocol, name, expected) in [
            (None, "https", true),
            (None, "https-registry", true),
            (None, "httpsish", false),
            (None, "http-5000", false),
            (Some("HTTPS"), "http", true),
            (Some("http"), "https-registry", false),
        ] {
            assert_eq!(
                speaks_https(app_protocol, name),
                expected,
                "{app_protocol:?} {name}"
            );
        }
    }
}
