//! Turns the configuration and what is known of the cluster into routes. A pure function.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
};

use towline_common::MAX_ROUTES;

use super::{
    choose::{Chosen, choose},
    cluster::{Endpoint, Namespace, Port, Service, Slice},
};
use crate::{
    config::{Config, Location, ServiceRef, Target},
    problem::Problem,
    route::{Addresses, Backend, Origin, Route, Scheme, TlsSettings, guard},
    text,
};

#[derive(Debug, Default)]
pub struct Desired {
    pub routes: BTreeMap<u16, Route>,
    /// The namespaces that have not been listed yet, each with the reason.
    pub unsynced: BTreeMap<String, Problem>,
    pub warnings: Vec<Problem>,
    /// The endpoints that are on this node.
    pub local: BTreeSet<IpAddr>,
}

pub fn resolve<'a>(
    config: &Config,
    namespaces: impl Iterator<Item = (&'a str, &'a Namespace)>,
) -> Desired {
    let namespaces: Vec<_> = namespaces.collect();
    let slices = namespaces
        .iter()
        .flat_map(|(_, state)| state.slices.items.values());
    let endpoints = slices.flat_map(|slice| &slice.endpoints);
    let local: Vec<&Endpoint> = endpoints.filter(|one| one.is_on_this_node).collect();
    // towline may not read its Node, but any endpoint on it tells the zone.
    let zone = local.iter().find_map(|one| one.zone.as_deref());
    let views: BTreeMap<&str, View> = namespaces
        .iter()
        .map(|&(name, state)| (name, View::new(name, state, zone)))
        .collect();
    let mut desired = Desired {
        local: local.iter().map(|one| one.ip).collect(),
        ..Desired::default()
    };
    for (name, View { state, .. }) in &views {
        if !state.services.synced || !(state.slices.synced || state.slices.forbidden) {
            let why = state
                .services
                .problem
                .as_ref()
                .or(state.slices.problem.as_ref());
            let why = why
                .cloned()
                .unwrap_or_else(|| Problem::caused_by("no answer yet"));
            desired.unsynced.insert((*name).to_owned(), why);
        }
        desired.warnings.extend(state.services.problem.clone());
        if let Some(problem) = state.slices.problem.clone() {
            desired.warnings.push(if state.slices.forbidden {
                problem.noting("using ClusterIPs instead")
            } else {
                problem
            });
        }
    }

    let Desired {
        routes, warnings, ..
    } = &mut desired;
    for route in &config.routes {
        let mut backend = |Target { location, tls }: &Target| match location {
            Location::Url(host) => Backend::at(host.clone(), tls.clone().unwrap_or_default()),
            Location::Service(wanted) => {
                views[wanted.namespace.as_str()].named(wanted, tls.as_ref(), warnings)
            }
        };
        let (registry, realm) = (backend(&route.registry), route.realm.as_ref().map(backend));
        let (port, source, policy) = (route.port, route.place.clone(), route.policy.clone());
        routes.insert(
            port,
            Route {
                port,
                source,
                registry,
                realm,
                policy,
            },
        );
    }

    for entry in &config.discover {
        let view = &views[entry.namespace.as_str()];
        for (name, service) in &view.state.services.items {
            // A tenant can only ever get the NodePort that the API server gave it.
            for (port, exposed) in service.ports.iter().filter_map(|p| Some((p.on_nodes?, p))) {
                let source = format!("Service {}/{name}", view.name);
                if routes.contains_key(&port) {
                    continue;
                }
                if routes.len() >= MAX_ROUTES as usize {
                    let cause = format!("{source} gets no route: the limit is {MAX_ROUTES}");
                    warnings.push(Problem::new(cause, "discover fewer NodePorts"));
                    continue;
                }
                let registry = view.backend(name, service, exposed, entry.tls.as_ref(), warnings);
                routes.insert(
                    port,
                    Route {
                        port,
                        source,
                        registry,
                        realm: None,
                        policy: entry.policy.clone(),
                    },
                );
            }
        }
    }
    desired
}

/// A namespace, with its slices by Service.
struct View<'a> {
    name: &'a str,
    state: &'a Namespace,
    slices: HashMap<&'a str, Vec<&'a Slice>>,
    /// This node's.
    zone: Option<&'a str>,
}

impl<'a> View<'a> {
    fn new(name: &'a str, state: &'a Namespace, zone: Option<&'a str>) -> Self {
        let mut slices: HashMap<_, Vec<_>> = HashMap::new();
        for slice in state.slices.items.values() {
            slices
                .entry(slice.service.as_str())
                .or_default()
                .push(slice);
        }
        Self {
            name,
            state,
            slices,
            zone,
        }
    }

    fn named(
        &self,
        wanted: &ServiceRef,
        tls: Option<&TlsSettings>,
        warnings: &mut Vec<Problem>,
    ) -> Backend {
        let ServiceRef {
            namespace,
            name,
            port,
        } = wanted;
        let missing = |why: Problem| Backend {
            addresses: Addresses::Missing(why),
            service: Some(format!("{namespace}/{name}")),
            ..Backend::at(
                self.origin(name, &Port::default(), tls).into(),
                tls.cloned().unwrap_or_default(),
            )
        };
        let services = &self.state.services;
        let Some(service) = services.items.get(name) else {
            return missing(match &services.problem {
                Some(problem) if !services.synced => problem.clone(),
                _ => Problem::caused_by(format!("the Service {namespace}/{name} does not exist")),
            });
        };
        if let Some(host) = &service.external_name {
            let host = text::one_line(host);
            let problem = Problem::new(
                format!(
                    "the Service {namespace}/{name} is of the type ExternalName, and so has no endpoints"
                ),
                format!("give `upstream: https://{host}` in place of `service`"),
            );
            warnings.push(problem.clone());
            return missing(problem);
        }
        let matches = |p: &&Port| {
            port.as_ref()
                .is_none_or(|port| *port == p.name || *port == p.number.to_string())
        };
        if let [only] = service.ports.iter().filter(matches).collect::<Vec<_>>()[..] {
            return self.backend(name, service, only, tls, warnings);
        }
        let offered: Vec<_> = service
            .ports
            .iter()
            .map(|p| format!("{} {}", p.name, p.number))
            .collect();
        let cause = format!(
            "`service.port` must name one TCP port of the Service {namespace}/{name}, which has [{}]",
            offered.join(", ")
        );
        let problem = Problem::new(cause, "give one of those");
        warnings.push(problem.clone());
        missing(problem)
    }

    fn origin(&self, name: &str, port: &Port, tls: Option<&TlsSettings>) -> Origin {
        let scheme = if tls.is_some() || port.https {
            Scheme::Https
        } else {
            Scheme::Http
        };
        let host = tls.and_then(|tls| tls.server_name.clone());
        let host = host.unwrap_or_else(|| format!("{name}.{}.svc", self.name));
        let unknown = if scheme == Scheme::Https { 443 } else { 80 };
        Origin {
            scheme,
            host,
            port: if port.number == 0 {
                unknown
            } else {
                port.number
            },
        }
    }

    fn backend(
        &self,
        name: &str,
        service: &Service,
        port: &Port,
        tls: Option<&TlsSettings>,
        warnings: &mut Vec<Problem>,
    ) -> Backend {
        let namespace = self.name;
        let Chosen {
            all: mut endpoints,
            near,
        } = if self.state.slices.forbidden {
            let ips = service.cluster_ips.iter();
            Chosen {
                all: ips.map(|&ip| (ip, port.number).into()).collect(),
                near: Vec::new(),
            }
        } else {
            let slices = self.slices.get(name).map_or(&[][..], Vec::as_slice);
            choose(slices, &port.name, self.zone)
        };
        endpoints.retain(|endpoint| {
            let Err(why) = guard::check(endpoint.ip()) else {
                return true;
            };
            warnings.push(Problem::caused_by(format!(
                "ignoring the endpoint {endpoint} of the Service {namespace}/{name}, which is {why}"
            )));
            false
        });
        let primary_is_v6 = service.cluster_ips.first().is_some_and(IpAddr::is_ipv6);
        endpoints.sort_by_key(|endpoint| (endpoint.is_ipv6() != primary_is_v6, *endpoint));
        endpoints.dedup();

        let names =
            ["", ".svc", ".svc.cluster.local"].map(|suffix| format!("{name}.{namespace}{suffix}"));
        let hosts = names
            .into_iter()
            .chain([name.to_owned()])
            .chain(service.cluster_ips.iter().map(ToString::to_string));
        let origin = self.origin(name, port, tls);
        Backend {
            authority: origin.authority(),
            origin,
            near,
            affinity: service.affinity,
            service: Some(format!("{namespace}/{name}")),
            aliases: hosts.map(|host| (host, port.number)).collect(),
            tls: tls.cloned().unwrap_or_default(),
            addresses: if endpoints.is_empty() {
                let cause = format!("the Service {namespace}/{name} has no ready endpoints");
                Addresses::Missing(Problem::caused_by(cause))
            } else {
                Addresses::Endpoints(endpoints)
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::discovery::v1::EndpointSlice;

    use super::*;
    use crate::config::Sources;

    fn namespace(endpoints: &[&str]) -> Namespace {
        let mut state = Namespace::default();
        let port = |name: &str, number, on_nodes| Port {
            name: name.into(),
            number,
            on_nodes,
            https: name == "https",
        };
        let service = Service {
            cluster_ips: vec!["fd00:96::9".parse().unwrap()],
            ports: vec![port("http", 80, Some(31999)), port("https", 443, None)],
            ..Service::default()
        };
        state.services.items.insert("reg".into(), service);
        for text in endpoints {
            let address: std::net::SocketAddr = text.parse().unwrap();
            let slice = serde_json::json!({
                "metadata": { "labels": { "kubernetes.io/service-name": "reg" } },
                "ports": [{ "name": "http", "port": address.port() }],
                "endpoints": [{ "addresses": [address.ip()] }],
            });
            let slice: EndpointSlice = serde_json::from_value(slice).unwrap();
            state.slices.items.insert((*text).into(), slice.into());
        }
        (state.services.synced, state.slices.synced) = (true, true);
        state
    }

    fn desired(yaml: &str, state: &Namespace) -> Desired {
        resolve(
            &Sources::default().combine(yaml.as_bytes()).unwrap(),
            [("ns", state)].into_iter(),
        )
    }

    fn endpoints(list: &[&str]) -> Addresses {
        Addresses::Endpoints(
            list.iter()
                .map(|address| address.parse().unwrap())
                .collect(),
        )
    }

    #[test]
    fn endpoints_are_guarded_and_the_primary_family_leads() {
        let state = namespace(&[
            "10.0.0.1:5000",
            "169.254.169.254:80",
            "[::ffff:127.0.0.1]:22",
            "[fd00::1]:5000",
        ]);
        let desired = desired("discover: [{namespace: ns}]", &state);
        assert_eq!(
            desired.routes[&31999].registry.addresses,
            endpoints(&["[fd00::1]:5000", "10.0.0.1:5000"])
        );
        assert_eq!((desired.routes.len(), desired.warnings.len()), (1, 2));
    }

    #[test]
    fn a_configured_port_beats_a_discovered_one() {
        let yaml =
            "{routes: [{port: 31999, upstream: 'https://own'}], discover: [{namespace: ns}]}";
        assert_eq!(
            desired(yaml, &namespace(&[])).routes[&31999]
                .registry
                .origin
                .host,
            "own"
        );
    }

    #[test]
    fn a_port_called_https_is_never_spoken_to_in_the_clear() {
        let yaml = "routes: [{port: 1, service: {namespace: ns, name: reg, port: 443}}]";
        assert_eq!(
            desired(yaml, &namespace(&[])).routes[&1]
                .registry
                .origin
                .to_string(),
            "https://reg.ns.svc"
        );
    }

    #[test]
    fn an_ambiguous_port_lists_the_choices() {
        let desired = desired(
            "routes: [{port: 1, service: {namespace: ns, name: reg}}]",
            &namespace(&[]),
        );
        assert!(
            desired.warnings[0]
                .cause
                .ends_with("which has [http 80, https 443]"),
            "{desired:?}"
        );
    }
}
