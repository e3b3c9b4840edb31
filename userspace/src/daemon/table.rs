//! The routes in service. Each change touches only its own route, and goes on the board.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use rustls::ServerConfig;

use super::{
    active::{ActiveRoute, State},
    board::Board,
    check::{Finding, Site, Verdict},
    route_report::Notice,
    schedule::{Next, Schedule},
};
use crate::{
    discovery::Wanted,
    forward::{Forwarder, Plan},
    metrics::Metrics,
    node_trust::Publication,
    problem::Problem,
    redirect::Redirect,
    route::{Addresses, Mode},
    serve::{Frontend, Listener},
    sys,
    trust::TrustSet,
};

/// How often a route is checked. With many routes that is less often, so that the checks of all
/// are at least `CHECK_SPACING` apart.
const CHECK_INTERVAL: Duration = Duration::from_secs(2);
const CHECK_SPACING: Duration = Duration::from_millis(50);

/// The longest interval for a route that does not serve, or whose check follows DNS for the kernel.
const URGENT_INTERVAL: Duration = Duration::from_secs(5);

pub struct Table {
    pub trust: TrustSet,
    redirect: Redirect,
    site: Site,
    /// For clients that start with TLS, under node trust.
    tls: Option<Arc<ServerConfig>>,
    metrics: Arc<Metrics>,
    board: Arc<Board>,
    routes: BTreeMap<u16, ActiveRoute>,
    checks: Schedule<Finding>,
    is_draining: bool,
}

impl Table {
    pub fn new(
        redirect: Redirect,
        site: Site,
        trust: TrustSet,
        tls: Option<Arc<ServerConfig>>,
        metrics: Arc<Metrics>,
        board: Arc<Board>,
    ) -> Self {
        Self {
            trust,
            redirect,
            site,
            tls,
            metrics,
            board,
            routes: BTreeMap::new(),
            checks: Schedule::default(),
            is_draining: false,
        }
    }

    /// Changes a route, or adds it. Returns whether it is new.
    pub fn set(&mut self, wanted: Wanted) -> bool {
        let port = wanted.route.port;
        let Some(active) = self.routes.get_mut(&port) else {
            if !self.is_draining {
                self.add(wanted);
            }
            return !self.is_draining;
        };
        if *active.wanted == wanted {
            return false;
        }
        let forwarder = &active.frontend.forwarder;
        forwarder.set_plan(Plan::new(
            &wanted.route,
            Some(&forwarder.plan()),
            &self.trust,
            &self.site.network,
        ));
        let concerns_kernel = [&wanted, &*active.wanted]
            .iter()
            .any(|one| one.route.policy.mode == Mode::Direct);
        active.wanted = Arc::new(wanted);
        if concerns_kernel || active.state != State::Serving {
            self.check_now(port);
        }
        self.post(port);
        false
    }

    fn add(&mut self, wanted: Wanted) {
        let port = wanted.route.port;
        self.site.network.routed.write().insert(port);
        let plan = Plan::new(&wanted.route, None, &self.trust, &self.site.network);
        let forwarder = Forwarder::new(plan, self.metrics.route(port));
        let frontend = Frontend::new(forwarder, self.tls.clone());
        let publication = if self.tls.is_some() {
            Publication::Pending
        } else {
            Publication::Settled
        };
        self.routes
            .insert(port, ActiveRoute::new(wanted, frontend, publication));
        self.check_now(port);
        self.post(port);
    }

    /// Returns whether there was such a route.
    pub fn remove(&mut self, port: u16) -> bool {
        let Some(gone) = self.routes.remove(&port) else {
            return false;
        };
        if let Some(ebpf) = self.redirect.ebpf() {
            ebpf.maps.remove(port);
        }
        self.checks.cancel(port);
        self.site.network.routed.write().remove(&port);
        self.board.remove(port);
        gone.frontend.close();
        gone.frontend.forwarder.metrics.retire();
        tracing::info!("route {port}: released");
        true
    }

    pub fn set_tls(&mut self, config: Arc<ServerConfig>) {
        if !self
            .tls
            .as_ref()
            .is_some_and(|old| Arc::ptr_eq(old, &config))
        {
            for active in self.routes.values() {
                active.frontend.set_tls(config.clone());
            }
            self.tls = Some(config);
        }
    }

    pub fn set_publication(&mut self, port: u16, publication: Publication) {
        if let Some(active) = self.routes.get_mut(&port) {
            active.publication = publication;
            self.check_now(port);
        }
    }

    /// Lets the routes that wait for their certificate open without it.
    pub fn give_up_publications(&mut self) {
        let pending = self
            .routes
            .iter()
            .filter(|(_, active)| active.publication == Publication::Pending);
        for port in pending.map(|(port, _)| *port).collect::<Vec<_>>() {
            self.set_publication(port, Publication::Settled);
        }
    }

    fn check_now(&mut self, port: u16) {
        if !self.is_draining {
            self.checks.plan(port, Duration::ZERO);
        }
    }

    /// Starts or concludes one route's check, when that is due. It can be cancelled without loss.
    pub async fn check_routes(&mut self) {
        match self.checks.next().await {
            Next::Due(port) => {
                let active = self.routes.get_mut(&port);
                match active.and_then(|active| active.check(&self.site)) {
                    Some(check) => self.checks.run(port, check.run()),
                    None => self.post(port),
                }
            }
            Next::Finished(port, finding) => self.conclude(port, finding),
        }
    }

    fn conclude(&mut self, port: u16, finding: Finding) {
        let count = u32::try_from(self.routes.len()).unwrap_or(u32::MAX);
        let Some(active) = self.routes.get_mut(&port) else {
            return;
        };
        let has_opened = finding.verdict == Verdict::Opened;
        active.conclude(finding, &mut self.redirect);

        let route = &active.wanted.route;
        let follows_dns =
            route.policy.mode == Mode::Direct && route.registry.addresses == Addresses::Resolve;
        let mut interval = CHECK_INTERVAL.max(CHECK_SPACING * count);
        if has_opened && active.state == State::Opening {
            interval = Duration::ZERO;
        } else if follows_dns || active.state != State::Serving {
            interval = interval.min(URGENT_INTERVAL);
        }
        // Routes that opened together drift apart.
        self.checks
            .plan(port, interval.mul_f64(0.5 + fastrand::f64()));
        self.post(port);
    }

    fn post(&self, port: u16) {
        if let Some(active) = self.routes.get(&port) {
            self.board.post(Notice {
                wanted: active.wanted.clone(),
                forwarder: active.frontend.forwarder.clone(),
                problem: active.problem(),
                warnings: active.warnings(self.site.method),
            });
        }
    }

    /// Attaches to the cgroups that have appeared.
    pub fn follow_cgroups(&mut self) {
        let Some(ebpf) = self.redirect.ebpf().filter(|_| !self.is_draining) else {
            return;
        };
        let error = match ebpf.attach() {
            // The shortage is reported as such, and what is attached stays so.
            Err(error) if error.downcast_ref().is_some_and(sys::is_shortage) => return,
            attached => attached.err(),
        };
        self.board
            .set_cgroups(ebpf.cgroups(), error.map(|error| Problem::of(&error)));
    }

    /// Stops taking connections, and returns the listeners for the caller to empty and close.
    pub fn begin_drain(&mut self) -> Vec<Listener> {
        self.is_draining = true;
        self.checks = Schedule::default();
        self.board.set_draining();
        if let Some(ebpf) = self.redirect.ebpf() {
            ebpf.detach();
        }
        let mut listeners = Vec::new();
        for active in self.routes.values_mut() {
            active.frontend.close();
            listeners.append(&mut active.listeners);
        }
        listeners
    }
}
