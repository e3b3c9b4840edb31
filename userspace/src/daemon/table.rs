//! The routes in service. Each change touches only its own route, and goes on the board.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use rustls::ServerConfig;

use super::{
    active::{ActiveRoute, RoutePhase},
    board::StatusBoard,
    check::{CheckContext, CheckOutcome, Finding},
    route_report::RouteReport,
    schedule::{Next, Schedule},
};
use crate::{
    discovery::DesiredRoute,
    forward::{RouteSnapshot, RouteState},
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
    context: CheckContext,
    /// For clients that start with TLS, under node trust.
    tls: Option<Arc<ServerConfig>>,
    metrics: Arc<Metrics>,
    board: Arc<StatusBoard>,
    routes: BTreeMap<u16, ActiveRoute>,
    checks: Schedule<Finding>,
    is_draining: bool,
}

impl Table {
    pub fn new(
        redirect: Redirect,
        context: CheckContext,
        trust: TrustSet,
        tls: Option<Arc<ServerConfig>>,
        metrics: Arc<Metrics>,
        board: Arc<StatusBoard>,
    ) -> Self {
        Self {
            trust,
            redirect,
            context,
            tls,
            metrics,
            board,
            routes: BTreeMap::new(),
            checks: Schedule::default(),
            is_draining: false,
        }
    }

    /// Changes a route, or adds it. Returns whether it is new.
    pub fn set(&mut self, desired: DesiredRoute) -> bool {
        let port = desired.route.port;
        let Some(active) = self.routes.get_mut(&port) else {
            if !self.is_draining {
                self.add(desired);
            }
            return !self.is_draining;
        };
        if *active.desired == desired {
            return false;
        }
        let route_state = &active.frontend.route_state;
        route_state.set_snapshot(RouteSnapshot::new(
            &desired.route,
            Some(&route_state.snapshot()),
            &self.trust,
            &self.context.network,
        ));
        let concerns_kernel = [&desired, &*active.desired]
            .iter()
            .any(|one| one.route.policy.mode == Mode::Direct);
        active.desired = Arc::new(desired);
        if concerns_kernel || active.phase != RoutePhase::Serving {
            self.check_now(port);
        }
        self.post(port);
        false
    }

    fn add(&mut self, desired: DesiredRoute) {
        let port = desired.route.port;
        self.context.network.routed.write().insert(port);
        let snapshot = RouteSnapshot::new(&desired.route, None, &self.trust, &self.context.network);
        let route_state = RouteState::new(snapshot, self.metrics.route(port));
        let frontend = Frontend::new(route_state, self.tls.clone());
        let publication = if self.tls.is_some() {
            Publication::Pending
        } else {
            Publication::Settled
        };
        self.routes
            .insert(port, ActiveRoute::new(desired, frontend, publication));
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
        self.context.network.routed.write().remove(&port);
        self.board.remove(port);
        gone.frontend.close();
        gone.frontend.route_state.metrics.retire();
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
                match active.and_then(|active| active.check(&self.context)) {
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
        let has_opened = finding.outcome == CheckOutcome::Opened;
        active.conclude(finding, &mut self.redirect);

        let route = &active.desired.route;
        let follows_dns =
            route.policy.mode == Mode::Direct && route.registry.addresses == Addresses::Resolve;
        let mut interval = CHECK_INTERVAL.max(CHECK_SPACING * count);
        if has_opened && active.phase == RoutePhase::Opening {
            interval = Duration::ZERO;
        } else if follows_dns || active.phase != RoutePhase::Serving {
            interval = interval.min(URGENT_INTERVAL);
        }
        // Routes that opened together drift apart.
        self.checks
            .plan(port, interval.mul_f64(0.5 + fastrand::f64()));
        self.post(port);
    }

    fn post(&self, port: u16) {
        if let Some(active) = self.routes.get(&port) {
            self.board.post(RouteReport {
                desired: active.desired.clone(),
                route_state: active.frontend.route_state.clone(),
                problem: active.problem(),
                warnings: active.warnings(self.context.method),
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
