//! The routes that should exist, kept up to date one change at a time. It does no I/O.
//!
//! A change marks the ports that it concerns as stale, and only those are worked out again.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
    sync::Arc,
};

use towline_common::MAX_ROUTES;

use super::{
    objects::{Event, Namespace, Replaced, Service, Slice},
    resolve::View,
};
use crate::{
    config::{Config, DiscoverConfig, Location, RouteConfig, Target},
    problem::Problem,
    route::{Backend, Route},
};

#[derive(Debug, PartialEq)]
pub struct DesiredRoute {
    pub route: Route,
    /// Whether its namespaces have been listed. Until then its endpoints are unknown.
    pub is_known: bool,
    pub warnings: Vec<Problem>,
}

/// What concerns no single route.
#[derive(Debug, Default)]
pub struct Summary {
    /// The namespaces that have not been listed yet, each with the reason.
    pub unlisted: BTreeMap<String, Problem>,
    pub warnings: Vec<Problem>,
}

#[derive(Default)]
pub struct Catalog {
    config: Arc<Config>,
    /// The index in the config of each port that it names.
    configured: HashMap<u16, usize>,
    namespaces: BTreeMap<String, Followed>,
    /// The Services, by namespace and name, that have each NodePort. When a port moves, two watches
    /// may disagree for a moment.
    exposed: HashMap<u16, BTreeSet<(String, String)>>,
    /// The NodePorts that have routes, and those for which the limit leaves no room.
    discovered: BTreeSet<u16>,
    over_limit: BTreeSet<u16>,
    /// towline may not read its Node, but any endpoint on it tells the zone.
    zone: Option<String>,
    stale: BTreeSet<u16>,
    is_summary_stale: bool,
}

#[derive(Default)]
struct Followed {
    state: Namespace,
    /// The configured ports that lead to each Service.
    named_by: HashMap<String, Vec<u16>>,
    discover: Option<DiscoverConfig>,
}

impl Followed {
    /// The ports that depend on a Service.
    fn ports_of(&self, service: &str) -> impl Iterator<Item = u16> {
        let named = self.named_by.get(service).into_iter().flatten().copied();
        let found = self.state.services.items.get(service);
        let is_discovered = self.discover.is_some();
        let exposed = found.into_iter().flat_map(Service::node_ports);
        named.chain(exposed.filter(move |_| is_discovered))
    }

    fn all_ports(&self) -> impl Iterator<Item = u16> {
        let services = self.state.services.items.keys().chain(self.named_by.keys());
        services.flat_map(|service| self.ports_of(service))
    }
}

impl Catalog {
    pub(super) fn configure(&mut self, config: Arc<Config>) {
        self.mark_all_stale();
        let mut old = std::mem::take(&mut self.namespaces);
        for name in config.namespaces() {
            let state = old.remove(&name).unwrap_or_default().state;
            self.namespaces.insert(
                name,
                Followed {
                    state,
                    ..Followed::default()
                },
            );
        }
        self.configured.clear();
        for (index, route) in config.routes.iter().enumerate() {
            self.configured.insert(route.port, index);
            for target in route.targets() {
                if let Location::Service(service) = &target.location {
                    let followed = self
                        .namespaces
                        .entry(service.namespace.clone())
                        .or_default();
                    followed
                        .named_by
                        .entry(service.name.clone())
                        .or_default()
                        .push(route.port);
                }
            }
        }
        self.exposed.clear();
        for entry in &config.discover {
            let followed = self.namespaces.entry(entry.namespace.clone()).or_default();
            followed.discover = Some(entry.clone());
            for (name, service) in &followed.state.services.items {
                for port in service.node_ports() {
                    self.exposed
                        .entry(port)
                        .or_default()
                        .insert((entry.namespace.clone(), name.clone()));
                }
            }
        }
        self.config = config;
        self.mark_all_stale();
    }

    fn mark_all_stale(&mut self) {
        self.stale
            .extend(self.configured.keys().chain(self.exposed.keys()));
        self.is_summary_stale = true;
    }

    pub(super) fn apply(&mut self, namespace: &str, event: Event) {
        let Some(Followed { state, .. }) = self.namespaces.get_mut(namespace) else {
            return;
        };
        let is_about_one_object;
        match event {
            Event::Services(update) => {
                is_about_one_object = update.is_about_one_object();
                for replaced in state.services.apply(update) {
                    self.note_service(namespace, &replaced);
                }
            }
            Event::Slices(update) => {
                is_about_one_object = update.is_about_one_object();
                for replaced in state.slices.apply(update) {
                    self.note_slice(namespace, &replaced);
                }
            }
        }
        if !is_about_one_object {
            self.stale.extend(self.namespaces[namespace].all_ports());
            self.is_summary_stale = true;
        }
    }

    fn note_service(&mut self, namespace: &str, Replaced { name, old }: &Replaced<Service>) {
        let followed = &self.namespaces[namespace];
        self.stale.extend(followed.ports_of(name));
        if followed.discover.is_none() {
            return;
        }
        let key = (namespace.to_owned(), name.clone());
        for port in old.iter().flat_map(Service::node_ports) {
            self.stale.insert(port);
            let services = self.exposed.entry(port).or_default();
            services.remove(&key);
            if services.is_empty() {
                self.exposed.remove(&port);
            }
        }
        let new = followed.state.services.items.get(name);
        for port in new.into_iter().flat_map(Service::node_ports) {
            self.exposed.entry(port).or_default().insert(key.clone());
        }
    }

    fn note_slice(&mut self, namespace: &str, Replaced { name, old }: &Replaced<Slice>) {
        let Some(followed) = self.namespaces.get_mut(namespace) else {
            return;
        };
        let new = followed.state.slices.items.get(name);
        let endpoints = new.into_iter().flat_map(|slice| &slice.endpoints);
        let zone = endpoints
            .filter(|one| one.is_on_this_node)
            .find_map(|one| one.zone.clone());
        let to = new.map(|slice| slice.service.clone());
        let (from, to) = (
            old.as_ref().map(|slice| slice.service.as_str()),
            to.as_deref(),
        );
        followed.state.move_slice(name, from, to);
        for service in from.into_iter().chain(to) {
            self.stale.extend(followed.ports_of(service));
        }
        if self.zone.is_none() && zone.is_some() {
            self.zone = zone;
            self.mark_all_stale();
        }
    }

    /// The ports that may have changed since the last call, each with its route if it has one.
    pub fn take_changes(&mut self) -> Vec<(u16, Option<DesiredRoute>)> {
        self.keep_to_limit();
        let stale = std::mem::take(&mut self.stale);
        let desired = |port| match self.configured.get(&port) {
            Some(&index) => Some(self.configured_route(&self.config.routes[index])),
            None => self.discovered_route(port),
        };
        stale
            .into_iter()
            .map(|port| (port, desired(port)))
            .collect()
    }

    /// Configured routes come first, and then the NodePorts that have routes already.
    fn keep_to_limit(&mut self) {
        self.is_summary_stale |= !self.over_limit.is_empty();
        for port in &self.stale {
            if self.configured.contains_key(port) || !self.exposed.contains_key(port) {
                self.discovered.remove(port);
                self.over_limit.remove(port);
            } else if !self.discovered.contains(port) {
                self.over_limit.insert(*port);
            }
        }
        let room = (MAX_ROUTES as usize).saturating_sub(self.configured.len());
        while self.discovered.len() > room
            && let Some(port) = self.discovered.pop_last()
        {
            self.over_limit.insert(port);
            self.stale.insert(port);
        }
        while self.discovered.len() < room
            && let Some(port) = self.over_limit.pop_first()
        {
            self.discovered.insert(port);
            self.stale.insert(port);
        }
        self.is_summary_stale |= !self.over_limit.is_empty();
    }

    fn view<'a>(&'a self, name: &'a str) -> View<'a> {
        View {
            name,
            state: &self.namespaces[name].state,
            zone: self.zone.as_deref(),
        }
    }

    fn configured_route(&self, config: &RouteConfig) -> DesiredRoute {
        let mut warnings = Vec::new();
        let mut is_known = true;
        let mut backend = |Target { location, tls }: &Target| match location {
            Location::Url(host) => Backend::at(host.clone(), tls.clone().unwrap_or_default()),
            Location::Service(desired) => {
                let view = self.view(&desired.namespace);
                is_known &= view.state.unlisted().is_none();
                view.named(desired, tls.as_ref(), &mut warnings)
            }
        };
        let route = Route {
            port: config.port,
            source: config.place.clone(),
            registry: backend(&config.registry),
            realm: config.realm.as_ref().map(backend),
            policy: config.policy.clone(),
        };
        DesiredRoute {
            route,
            is_known,
            warnings,
        }
    }

    /// A tenant can only ever get the NodePort that the API server gave it.
    fn discovered_route(&self, port: u16) -> Option<DesiredRoute> {
        if !self.discovered.contains(&port) {
            return None;
        }
        let (namespace, name) = self.exposed.get(&port)?.first()?;
        let entry = self.namespaces[namespace].discover.as_ref()?;
        let view = self.view(namespace);
        let service = view.state.services.items.get(name)?;
        let exposed = service
            .ports
            .iter()
            .find(|one| one.on_nodes == Some(port))?;
        let mut warnings = Vec::new();
        let route = Route {
            port,
            source: format!("Service {namespace}/{name}"),
            registry: view.backend(name, service, exposed, entry.tls.as_ref(), &mut warnings),
            realm: None,
            policy: entry.policy.clone(),
        };
        Some(DesiredRoute {
            route,
            is_known: view.state.unlisted().is_none(),
            warnings,
        })
    }

    /// The summary, if it may have changed since the last call. It follows `take_changes`.
    pub fn take_summary(&mut self) -> Option<Summary> {
        if !std::mem::take(&mut self.is_summary_stale) {
            return None;
        }
        let mut summary = Summary {
            warnings: self.config.warnings.clone(),
            ..Summary::default()
        };
        for (name, Followed { state, .. }) in &self.namespaces {
            summary
                .unlisted
                .extend(state.unlisted().map(|why| (name.clone(), why)));
            summary.warnings.extend(state.services.problem.clone());
            summary
                .warnings
                .extend(state.slices.problem.clone().map(|problem| {
                    if state.slices.forbidden {
                        problem.noting("using ClusterIPs instead")
                    } else {
                        problem
                    }
                }));
        }
        let first_left_out = self
            .over_limit
            .first()
            .and_then(|port| self.exposed.get(port)?.first());
        if let Some((namespace, name)) = first_left_out {
            let cause =
                format!("Service {namespace}/{name} gets no route: the limit is {MAX_ROUTES}");
            let remark = format!("NodePorts left out: {}", self.over_limit.len());
            summary
                .warnings
                .push(Problem::new(cause, "discover fewer NodePorts").noting(&remark));
        }
        Some(summary)
    }

    /// Whether some list has neither arrived nor failed yet.
    pub fn is_pending(&self) -> bool {
        let mut states = self.namespaces.values().map(|followed| &followed.state);
        states.any(|state| state.services.is_pending() || state.slices.is_pending())
    }

    pub fn endpoints_on_this_node(&self) -> BTreeSet<IpAddr> {
        let slices = self
            .namespaces
            .values()
            .flat_map(|followed| followed.state.slices.items.values());
        let endpoints = slices.flat_map(|slice| &slice.endpoints);
        endpoints
            .filter(|one| one.is_on_this_node)
            .map(|one| one.ip)
            .collect()
    }
}

#[cfg(test)]
mod tests;
