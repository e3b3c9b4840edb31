//! One route in service.

use std::{
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    problem::Problem,
    redirect::Redirect,
    route::{Addresses, Backend, Mode, Route, Scheme},
    serve::{self, Frontend, Listener, Workers},
    status::{EndpointStatus, Health, RouteStatus},
    upstream::Freshness,
};

/// How often a route is checked again, where it depends on something that may change.
const RECHECK: Duration = Duration::from_secs(5);

pub struct ActiveRoute {
    pub route: Route,
    pub frontend: Arc<Frontend>,
    pub listeners: Vec<Listener>,
    /// Why connections to the port do not reach us. `None` means that they do.
    pub problem: Option<Problem>,
    /// When the next check is due, if one is.
    due: Option<Instant>,
    /// Identifies the latest check, so that an overtaken one is ignored.
    checks: u64,
    /// Whether a connection has reached the present listeners.
    verified: bool,
}

/// What was found out about a route, away from the table's lock.
pub struct Finding {
    pub port: u16,
    check: u64,
    frontend: Arc<Frontend>,
    reachable: bool,
    direct: Vec<SocketAddr>,
}

impl ActiveRoute {
    pub fn new(route: Route, frontend: Arc<Frontend>) -> Self {
        Self {
            route,
            frontend,
            listeners: Vec::new(),
            problem: Some(Problem::caused_by("it is starting")),
            due: Some(Instant::now()),
            checks: 0,
            verified: false,
        }
    }

    pub fn check_soon(&mut self) {
        self.due = Some(Instant::now());
    }

    /// If it is time, opens the listeners and returns the check that lets them go live.
    pub fn check(
        &mut self,
        redirect: &mut Redirect,
        workers: &Arc<Workers>,
        is_routed: &dyn Fn(u16) -> bool,
    ) -> Option<impl Future<Output = Finding> + use<>> {
        let (port, binds) = (self.route.port, redirect.ebpf().is_none());
        let taken = !binds
            && self
                .listeners
                .iter()
                .any(|listener| is_routed(listener.address.port()));
        if !taken {
            self.due.filter(|due| *due <= Instant::now())?;
        }
        self.due = None;
        if self.listeners.is_empty() || taken {
            let serve = |socket| {
                Listener::serve(socket, self.frontend.clone(), workers.clone())
                    .map_err(|error| Problem::caused_by(format!("cannot listen: {error}")))
            };
            let opened = redirect
                .listen(port, is_routed)
                .and_then(|all| all.into_iter().map(serve).collect());
            match opened {
                Ok(listeners) => (self.listeners, self.verified) = (listeners, false),
                Err(problem) => {
                    self.fail(problem);
                    return None;
                }
            }
            // A new private listener takes over from an old one without a gap.
            if taken && let Some(ebpf) = redirect.ebpf() {
                let _ = ebpf.maps.set(port, &self.addresses(), &[]);
            }
        }

        self.checks += 1;
        let test = self
            .listeners
            .first()
            .map(|first| first.address)
            .filter(|_| binds || !self.verified);
        let check = self.checks;
        let frontend = self.frontend.clone();
        Some(async move {
            let reachable = match test {
                Some(address) => serve::self_test(address).await,
                None => true,
            };
            let plan = frontend.forwarder.plan();
            let mut direct = Vec::new();
            if plan.policy.mode == Mode::Direct
                && plan.registry.backend.origin.scheme == Scheme::Http
            {
                let lookup = plan.registry.addresses(Freshness::Urgent);
                if let Ok(Ok(mut found)) =
                    tokio::time::timeout(Duration::from_secs(2), lookup).await
                {
                    frontend.forwarder.narrow(&mut found);
                    direct.extend(found.iter().filter_map(|address| address.endpoint));
                }
            }
            Finding {
                port,
                check,
                frontend,
                reachable,
                direct,
            }
        })
    }

    /// Lets the kernel send connections here, if the check went well.
    pub fn conclude(&mut self, finding: &Finding, redirect: &mut Redirect) {
        if finding.check != self.checks || !Arc::ptr_eq(&finding.frontend, &self.frontend) {
            return;
        }
        let port = self.route.port;
        let outcome = match (redirect.ebpf(), finding.reachable) {
            (Some(ebpf), true) => ebpf.route(port, &self.addresses(), &finding.direct),
            (None, true) => Ok(()),
            (Some(_), false) => {
                self.listeners.clear();
                Err(Problem::new(
                    "its private listener receives nothing",
                    "look for a firewall rule that diverts loopback ports",
                ))
            }
            (None, false) => Err(Problem::new(
                format!(
                    "127.0.0.1:{port} is bound but receives nothing, because a NAT rule diverts it, \
                     as kube-proxy's iptables mode and OVN do"
                ),
                "only --redirect ebpf works there",
            )),
        };
        if let Err(problem) = outcome {
            return self.fail(problem);
        }
        self.verified = true;
        if self.problem.take().is_some() {
            let Backend {
                origin, service, ..
            } = &self.route.registry;
            let to = service
                .as_ref()
                .map_or_else(|| origin.to_string(), |name| format!("the Service {name}"));
            tracing::info!("route {port}: 127.0.0.1:{port} leads to {to}");
        }
        let follows_dns = self.route.policy.mode == Mode::Direct
            && self.route.registry.addresses == Addresses::Resolve;
        if follows_dns || redirect.ebpf().is_none() {
            self.due.get_or_insert(Instant::now() + RECHECK);
        }
    }

    fn fail(&mut self, problem: Problem) {
        if self.problem.as_ref() != Some(&problem) {
            tracing::warn!("route {}: {problem}", self.route.port);
        }
        self.problem = Some(problem);
        self.due = Some(
            Instant::now()
                + if self.listeners.is_empty() {
                    RECHECK / 5
                } else {
                    RECHECK
                },
        );
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        self.listeners
            .iter()
            .map(|listener| listener.address)
            .collect()
    }

    /// The route's state. Taking it also brings the metrics up to date that nothing else sets.
    pub fn status(&self, redirect: &mut Redirect, node_expiry: Option<i64>) -> RouteStatus {
        let Route {
            port,
            source,
            registry,
            policy,
            ..
        } = &self.route;
        let forwarder = &self.frontend.forwarder;
        let metrics = &forwarder.metrics;
        let plan = forwarder.plan();
        let counts = redirect.ebpf().map(|ebpf| ebpf.maps.counts(*port));
        if let Some(counts) = counts {
            metrics.set_redirects("proxy", counts.proxied);
            if policy.mode == Mode::Direct {
                metrics.set_redirects("direct", counts.direct);
            }
        }
        let clients = plan.registry.trust.current();
        metrics.set_expiry("ca", clients.ca_expiry);
        metrics.set_expiry(
            "client",
            clients.identity.as_ref().map(|identity| identity.not_after),
        );
        metrics.set_expiry("node", node_expiry);

        let (mut health, last_error) = forwarder.health.summary();
        if self.problem.is_some() || matches!(registry.addresses, Addresses::Missing(_)) {
            health = Health::Failing;
        }
        metrics.failing.set((health == Health::Failing).into());
        let addresses = plan.registry.known_endpoints();
        metrics
            .set_endpoints((registry.addresses != Addresses::Resolve).then_some(addresses.len()));
        let endpoint = |address: SocketAddr| EndpointStatus {
            address: address.to_string(),
            failing: plan.registry.health.is_failing(address),
        };
        RouteStatus {
            port: *port,
            source: source.clone(),
            mode: policy.mode,
            upstream: registry.origin.to_string(),
            service: registry.service.clone(),
            path_prefix: forwarder.health.path_prefix(),
            endpoints: addresses.into_iter().map(endpoint).collect(),
            health,
            in_flight: metrics.in_flight.get(),
            bytes: metrics.response_bytes.get(),
            redirects: counts.map_or(0, |counts| counts.proxied + counts.direct),
            last_error,
        }
    }
}
