//! The routes in service, reconciled with those that should be.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use tokio::task::JoinSet;

use super::active::{ActiveRoute, Finding};
use crate::{
    discovery::Desired,
    forward::{Forwarder, Plan},
    metrics::Metrics,
    node_trust::NodeTrust,
    problem::Problem,
    redirect::Redirect,
    route::{Mode, Route},
    serve::{Frontend, Listener, Workers},
    status::Status,
    trust::{TrustError, TrustStore},
    upstream::Network,
};

pub struct Table {
    pub redirect: Redirect,
    pub trust: TrustStore,
    node_trust: Option<NodeTrust>,
    network: Arc<Network>,
    workers: Arc<Workers>,
    metrics: Arc<Metrics>,
    active: BTreeMap<u16, ActiveRoute>,
    phase: Phase,
    /// Present warnings, by who reports them.
    warnings: BTreeMap<&'static str, BTreeSet<Problem>>,
    /// The routes whose certificate could not be published.
    unpublished: BTreeMap<u16, Problem>,
    attach_error: Option<Problem>,
}

#[derive(PartialEq)]
enum Phase {
    /// Waiting for these things before the first complete set of routes.
    Syncing(Vec<Problem>),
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
            active: BTreeMap::new(),
            phase: Phase::Syncing(vec![Problem::caused_by("the routes")]),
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
            Phase::Draining => routes.retain(|port, _| self.active.contains_key(port)),
            Phase::Syncing(_) if !unsynced.is_empty() => {
                let reason = |(name, why): (String, Problem)| {
                    why.prefixed(format_args!("the first list of the namespace {name}:"))
                };
                self.phase = Phase::Syncing(unsynced.into_iter().map(reason).collect());
            }
            _ => self.phase = Phase::Synced,
        }
        let mut ports_changed = false;
        for (port, gone) in self
            .active
            .extract_if(.., |port, _| !routes.contains_key(port))
        {
            if let Some(ebpf) = self.redirect.ebpf() {
                ebpf.maps.remove(port);
            }
            gone.frontend.close();
            gone.frontend.forwarder.metrics.retire();
            ports_changed = true;
            tracing::info!("route {port}: released");
        }
        *self.network.routed.write() = routes.keys().copied().collect();

        for (port, route) in routes {
            if route.policy.mode == Mode::Direct && self.redirect.ebpf().is_none() {
                let cause =
                    format!("route {port}: `mode: direct` needs eBPF, so the forwarder serves it");
                warnings.push(Problem::new(cause, "use eBPF, or `mode: proxy`"));
            }
            if self
                .active
                .get(&port)
                .is_some_and(|active| active.route == route)
            {
                continue;
            }
            match (self.plan(&route), self.active.get_mut(&port)) {
                (Ok(plan), Some(active)) => {
                    active.frontend.forwarder.set_plan(plan);
                    active.route = route;
                    active.check_soon();
                }
                (Ok(plan), None) => {
                    let forwarder = Forwarder::new(plan, self.metrics.route(port));
                    let tls = self.node_trust.as_ref().map(NodeTrust::server);
                    let frontend = Frontend::new(forwarder, tls);
                    self.active.insert(port, ActiveRoute::new(route, frontend));
                    ports_changed = true;
                }
                (Err(error), _) => {
                    warnings.push(error.to_problem().prefixed(format_args!("route {port}:")));
                }
            }
        }
        warnings.extend(self.network.warnings());
        self.report("discovery", warnings);
        if ports_changed {
            self.publish_certificates();
        }
    }

    fn plan(&mut self, route: &Route) -> Result<Plan, TrustError> {
        let previous = self.active.get(&route.port);
        let previous = previous.map(|active| active.frontend.forwarder.plan());
        Plan::new(route, previous.as_deref(), &mut self.trust, &self.network)
    }

    /// Starts the checks that are due.
    pub fn check(&mut self, findings: &mut JoinSet<Finding>) {
        // Each takes two descriptors; the rest follow as these finish.
        const AT_ONCE: usize = 128;
        if self.phase == Phase::Draining || findings.len() > AT_ONCE / 2 {
            return;
        }
        let routed = self.network.routed.read();
        let waits = |active: &ActiveRoute| {
            active.listeners.is_empty() && self.unpublished.contains_key(&active.route.port)
        };
        let due = self
            .active
            .values_mut()
            .filter(|active| !waits(active))
            .filter_map(|active| {
                active.check(&mut self.redirect, &self.workers, &|port| {
                    routed.contains(&port)
                })
            });
        for check in due.take(AT_ONCE / 2) {
            findings.spawn(check);
        }
    }

    pub fn conclude(&mut self, finding: &Finding) {
        if let Some(active) = self
            .active
            .get_mut(&finding.port)
            .filter(|_| self.phase != Phase::Draining)
        {
            active.conclude(finding, &mut self.redirect);
        }
    }

    /// Follows what changes without telling: trust files, the node's trust folder, cgroups.
    pub fn maintain(&mut self) {
        for good in self.trust.refresh() {
            self.metrics.count_reload("trust", good);
        }
        self.report("trust", self.trust.warnings());
        self.report("log", crate::log_queue::problem());
        self.publish_certificates();
        if let Some(ebpf) = self
            .redirect
            .ebpf()
            .filter(|_| self.phase != Phase::Draining)
        {
            self.attach_error = ebpf.attach().err().map(|error| Problem::of(&error));
            self.report("attach", self.attach_error.clone());
        }
    }

    fn publish_certificates(&mut self) {
        let Some(node_trust) = &mut self.node_trust else {
            return;
        };
        let (ports, before): (Vec<u16>, _) =
            (self.active.keys().copied().collect(), node_trust.server());
        self.unpublished = node_trust.sync(&ports).unwrap_or_else(|error| {
            ports
                .iter()
                .map(|&port| (port, Problem::of(&error)))
                .collect()
        });
        if !Arc::ptr_eq(&before, &node_trust.server()) {
            for active in self.active.values() {
                active.frontend.set_tls(node_trust.server());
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
    fn report(&mut self, reporter: &'static str, warnings: impl IntoIterator<Item = Problem>) {
        let (old, new) = (
            self.warnings.entry(reporter).or_default(),
            BTreeSet::from_iter(warnings),
        );
        for warning in new.difference(old) {
            tracing::warn!("{}", crate::text::one_line(&warning.to_string()));
        }
        *old = new;
    }

    /// Stops taking connections, and returns the listeners for the caller to empty and close.
    pub fn begin_drain(&mut self) -> Vec<Listener> {
        self.phase = Phase::Draining;
        if let Some(ebpf) = self.redirect.ebpf() {
            ebpf.detach();
        }
        self.active
            .values()
            .for_each(|active| active.frontend.close());
        self.active
            .values_mut()
            .flat_map(|active| std::mem::take(&mut active.listeners))
            .collect()
    }

    /// Withdraws the node's certificate, unless a successor relies on it.
    pub fn finish(&mut self) {
        self.node_trust = None;
    }

    /// What keeps this instance from being ready. No registry has to be up.
    pub fn waiting_for(&self) -> Vec<Problem> {
        let mut reasons = match &self.phase {
            Phase::Syncing(reasons) => reasons.clone(),
            Phase::Synced => Vec::new(),
            Phase::Draining => {
                return vec![Problem::caused_by(
                    "pulls in flight to finish, to shut down",
                )];
            }
        };
        reasons.extend(self.attach_error.clone());
        reasons.extend(self.active.iter().filter_map(|(port, active)| {
            let problem = active.problem.as_ref()?;
            let problem = self.unpublished.get(port).unwrap_or(problem).clone();
            Some(problem.prefixed(format_args!("route {port}:")))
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
        let warnings: Vec<_> = self.warnings.values().flatten().cloned().collect();
        let messages = |problems: &[Problem]| problems.iter().map(ToString::to_string).collect();
        let status = Status {
            version: crate::VERSION.into(),
            cgroups: cgroups.map(|path| path.display().to_string()).collect(),
            redirect: self.redirect.name().into(),
            ready: waiting_for.is_empty(),
            waiting_for: messages(&waiting_for),
            warnings: messages(&warnings),
            waiting_for_details: waiting_for,
            warning_details: warnings,
            routes: self
                .active
                .values()
                .map(|active| active.status(&mut self.redirect, expiry))
                .collect(),
        };
        self.metrics.ready.set(status.ready.into());
        self.metrics
            .warnings
            .set(status.warnings.len().try_into().unwrap_or(i64::MAX));
        status
    }
}
