//! The routes in service, reconciled with those that should be.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, PoisonError},
};

use tokio::task::JoinSet;

use super::live::{Finding, Live};
use crate::{
    discovery::Desired,
    forward::{Forwarder, Listener, Plan, Workers},
    metrics::Metrics,
    node_trust::NodeTrust,
    redirect::Redirect,
    route::{Backend, Mode, Route},
    status::Status,
    trust::{TrustError, TrustStore},
    upstream::{Network, Peer},
};

pub struct Table {
    pub redirect: Redirect,
    pub trust: TrustStore,
    node_trust: Option<NodeTrust>,
    network: Arc<Network>,
    workers: Arc<Workers>,
    metrics: Arc<Metrics>,
    live: BTreeMap<u16, Live>,
    phase: Phase,
    /// Present warnings, by who reports them.
    warnings: BTreeMap<&'static str, BTreeSet<String>>,
    /// The routes whose certificate could not be published.
    unpublished: BTreeMap<u16, String>,
    attach_error: Option<String>,
}

#[derive(PartialEq)]
enum Phase {
    /// Waiting for these things before the first complete set of routes.
    Syncing(Vec<String>),
    Synced,
    Draining,
}

impl Table {
    pub fn new(
        redirect: Redirect,
        trust: TrustStore,
        node_trust: Option<NodeTrust>,
        network: Arc<Network>,
        workers: Arc<Workers>,
        metrics: Arc<Metrics>,
    ) -> Self {
        let fallback = if let Redirect::Bind { fallback } = &redirect {
            fallback.clone()
        } else {
            None
        };
        let mut table = Self {
            redirect,
            trust,
            node_trust,
            network,
            workers,
            metrics,
            live: BTreeMap::new(),
            phase: Phase::Syncing(vec!["the routes".into()]),
            warnings: BTreeMap::new(),
            unpublished: BTreeMap::new(),
            attach_error: None,
        };
        table.report("redirect", fallback);
        table
    }

    pub fn reconcile(
        &mut self,
        Desired {
            mut routes,
            unsynced,
            mut warnings,
            ..
        }: Desired,
    ) {
        match self.phase {
            // Pulls in flight still want current endpoints, but nothing new opens.
            Phase::Draining => routes.retain(|port, _| self.live.contains_key(port)),
            Phase::Syncing(_) if !unsynced.is_empty() => self.phase = Phase::Syncing(unsynced),
            _ => self.phase = Phase::Synced,
        }
        let mut ports_changed = false;
        for (port, gone) in self
            .live
            .extract_if(.., |port, _| !routes.contains_key(port))
        {
            if let Some(ebpf) = self.redirect.ebpf() {
                ebpf.maps.remove(port);
            }
            gone.forwarder.close();
            gone.forwarder.metrics.retire();
            ports_changed = true;
            tracing::info!("route {port}: released");
        }
        *self
            .network
            .routed
            .write()
            .unwrap_or_else(PoisonError::into_inner) = routes.keys().copied().collect();

        for (port, route) in routes {
            if route.policy.mode == Mode::Direct && self.redirect.ebpf().is_none() {
                warnings.push(format!(
                    "route {port}: `mode: direct` needs eBPF; forwarding instead"
                ));
            }
            if self.live.get(&port).is_some_and(|live| live.route == route) {
                continue;
            }
            match (self.plan(&route), self.live.get_mut(&port)) {
                (Ok(plan), Some(live)) => {
                    live.forwarder.plan.send_replace(Arc::new(plan));
                    live.route = route;
                    live.check_soon();
                }
                (Ok(plan), None) => {
                    let forwarder = Forwarder::new(port, plan, self.metrics.route(port));
                    self.live.insert(port, Live::new(route, forwarder));
                    ports_changed = true;
                }
                (Err(error), _) => warnings.push(format!("route {port}: {error}")),
            }
        }
        self.report("discovery", warnings);
        if ports_changed {
            self.publish_certificates();
        }
    }

    fn plan(&mut self, route: &Route) -> Result<Plan, TrustError> {
        let old = self
            .live
            .get(&route.port)
            .map(|live| live.forwarder.current());
        let mut peer = |backend: &Backend, old: Option<&Peer>| {
            let trust = self.trust.get(&backend.tls.files)?;
            let learnt = old.map(|old| old.endpoints.clone()).unwrap_or_default();
            Ok(Peer::new(
                backend.clone(),
                trust,
                &route.policy.proxy,
                learnt,
                self.network.clone(),
            ))
        };
        let old_realm = old.as_ref().and_then(|old| old.realm.as_ref());
        Ok(Plan {
            registry: peer(&route.registry, old.as_ref().map(|old| &old.registry))?,
            realm: route
                .realm
                .as_ref()
                .map(|realm| peer(realm, old_realm))
                .transpose()?,
            policy: route.policy.clone(),
            server: self.node_trust.as_ref().map(NodeTrust::server),
        })
    }

    /// Starts the checks that are due.
    pub fn check(&mut self, findings: &mut JoinSet<Finding>) {
        // Each takes two descriptors; the rest follow as these finish.
        const AT_ONCE: usize = 128;
        if self.phase == Phase::Draining || findings.len() > AT_ONCE / 2 {
            return;
        }
        let routed = self
            .network
            .routed
            .read()
            .unwrap_or_else(PoisonError::into_inner);
        let waits = |live: &Live| {
            live.listeners.is_empty() && self.unpublished.contains_key(&live.route.port)
        };
        let due = self
            .live
            .values_mut()
            .filter(|live| !waits(live))
            .filter_map(|live| {
                live.check(&mut self.redirect, &self.workers, &|port| {
                    routed.contains(&port)
                })
            });
        for check in due.take(AT_ONCE / 2) {
            findings.spawn(check);
        }
    }

    pub fn conclude(&mut self, finding: &Finding) {
        if let Some(live) = self
            .live
            .get_mut(&finding.port)
            .filter(|_| self.phase != Phase::Draining)
        {
            live.conclude(finding, &mut self.redirect);
        }
    }

    /// Follows what changes without telling: trust files, the node's trust folder, cgroups.
    pub fn maintain(&mut self) {
        for good in self.trust.refresh() {
            self.metrics.count_reload("trust", good);
        }
        self.report("trust", self.trust.warnings());
        self.publish_certificates();
        if let Some(ebpf) = self
            .redirect
            .ebpf()
            .filter(|_| self.phase != Phase::Draining)
        {
            self.attach_error = ebpf.attach().err().map(|error| format!("{error:#}"));
            self.report("attach", self.attach_error.clone());
        }
    }

    fn publish_certificates(&mut self) {
        let Some(node_trust) = &mut self.node_trust else {
            return;
        };
        let (ports, before): (Vec<u16>, _) =
            (self.live.keys().copied().collect(), node_trust.server());
        self.unpublished = node_trust.sync(&ports).unwrap_or_else(|error| {
            ports
                .iter()
                .map(|&port| (port, format!("{error:#}")))
                .collect()
        });
        if !Arc::ptr_eq(&before, &node_trust.server()) {
            for route in self
                .live
                .values()
                .map(|live| live.route.clone())
                .collect::<Vec<_>>()
            {
                if let Ok(plan) = self.plan(&route) {
                    self.live[&route.port]
                        .forwarder
                        .plan
                        .send_replace(Arc::new(plan));
                }
            }
        }
        self.report(
            "node trust",
            self.unpublished
                .values()
                .take(5)
                .cloned()
                .collect::<Vec<_>>(),
        );
    }

    /// Replaces one reporter's warnings, and logs those that are new.
    fn report(&mut self, reporter: &'static str, warnings: impl IntoIterator<Item = String>) {
        let (old, new) = (
            self.warnings.entry(reporter).or_default(),
            BTreeSet::from_iter(warnings),
        );
        for warning in new.difference(old) {
            tracing::warn!("{}", crate::text::one_line(warning));
        }
        *old = new;
    }

    /// Stops taking connections, and returns the listeners for the caller to empty and close.
    pub fn begin_drain(&mut self) -> Vec<Listener> {
        self.phase = Phase::Draining;
        if let Some(ebpf) = self.redirect.ebpf() {
            ebpf.detach();
        }
        self.live.values().for_each(|live| live.forwarder.close());
        self.live
            .values_mut()
            .flat_map(|live| std::mem::take(&mut live.listeners))
            .collect()
    }

    /// Withdraws the node's certificate, unless a successor relies on it.
    pub fn finish(&mut self) {
        self.node_trust = None;
    }

    /// What keeps this instance from being ready. No registry has to be up.
    pub fn waiting_for(&self) -> Vec<String> {
        let mut reasons = match &self.phase {
            Phase::Syncing(reasons) => reasons.clone(),
            Phase::Synced => Vec::new(),
            Phase::Draining => return vec!["pulls in flight to finish, to shut down".into()],
        };
        reasons.extend(self.attach_error.clone());
        reasons.extend(self.live.iter().filter_map(|(port, live)| {
            let problem = live.problem.as_ref()?;
            Some(format!(
                "route {port}: {}",
                self.unpublished.get(port).unwrap_or(problem)
            ))
        }));
        reasons
    }

    pub fn status(&mut self) -> Status {
        let (waiting_for, expiry) = (
            self.waiting_for(),
            self.node_trust.as_ref().map(NodeTrust::expiry),
        );
        let cgroups = self
            .redirect
            .ebpf()
            .into_iter()
            .flat_map(|ebpf| ebpf.cgroups());
        let status = Status {
            version: crate::VERSION.into(),
            cgroups: cgroups.map(|path| path.display().to_string()).collect(),
            redirect: self.redirect.name().into(),
            ready: waiting_for.is_empty(),
            waiting_for,
            warnings: self.warnings.values().flatten().cloned().collect(),
            routes: self
                .live
                .values()
                .map(|live| live.status(&mut self.redirect, expiry))
                .collect(),
        };
        self.metrics.ready.set(status.ready.into());
        self.metrics
            .warnings
            .set(status.warnings.len().try_into().unwrap_or(i64::MAX));
        status
    }
}
