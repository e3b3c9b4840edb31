//! One route in the table, and the states that it goes through.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use towline_common::MAX_DIRECT_SLOTS;

use super::check::{Check, CheckContext, CheckOutcome, Experience, Finding};
use crate::{
    discovery::DesiredRoute,
    node_trust::Publication,
    problem::Problem,
    redirect::{Direct, Method, Redirect},
    route::{Backend, Mode},
    serve::{Frontend, Listener},
};

/// How long a listener that has been replaced stays open, for connections on their way to it.
const REPLACEMENT_GRACE: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, PartialEq)]
pub enum RoutePhase {
    /// It lacks something to serve with. It is closed, so another instance keeps the port's pulls.
    Waiting(Problem),
    /// Its first self-test has yet to pass.
    Opening,
    Serving,
    /// Connections to the port do not get served. It keeps what it has, and is tried again.
    Failing(Problem),
}

pub struct ActiveRoute {
    pub desired: Arc<DesiredRoute>,
    pub frontend: Arc<Frontend>,
    pub phase: RoutePhase,
    pub publication: Publication,
    pub listeners: Vec<Listener>,
    experience: Experience,
    direct_endpoints: Vec<SocketAddr>,
    /// Whether the kernel took them.
    direct: Direct,
    /// Whether the kernel's entry differs from the listeners and those endpoints.
    is_entry_stale: bool,
    has_lost_ipv6: bool,
}

impl ActiveRoute {
    pub fn new(desired: DesiredRoute, frontend: Arc<Frontend>, publication: Publication) -> Self {
        Self {
            desired: Arc::new(desired),
            frontend,
            phase: RoutePhase::Opening,
            publication,
            listeners: Vec::new(),
            experience: Experience::default(),
            direct_endpoints: Vec::new(),
            direct: Direct::AsAsked,
            is_entry_stale: false,
            has_lost_ipv6: false,
        }
    }

    /// The next check, unless it is closed and has to wait.
    pub fn check(&mut self, context: &CheckContext) -> Option<Check> {
        if let Some(lack) = self.lack().filter(|_| self.listeners.is_empty()) {
            self.phase = RoutePhase::Waiting(Problem::caused_by(lack));
            return None;
        }
        Some(Check {
            context: context.clone(),
            frontend: self.frontend.clone(),
            listening: self.addresses(),
            experience: self.experience,
        })
    }

    /// Why it does not serve.
    pub fn problem(&self) -> Option<Problem> {
        match &self.phase {
            RoutePhase::Waiting(problem) | RoutePhase::Failing(problem) => Some(problem.clone()),
            RoutePhase::Opening => Some(Problem::caused_by("it is starting")),
            RoutePhase::Serving if self.desired.is_known => None,
            // An edit has led it to a namespace that is new, and its requests are held.
            RoutePhase::Serving => self.lack().map(Problem::caused_by),
        }
    }

    fn lack(&self) -> Option<&'static str> {
        if !self.desired.is_known {
            Some("its Service has not been listed yet")
        } else if self.publication == Publication::Pending {
            Some("the runtime does not trust its certificate yet")
        } else {
            None
        }
    }

    pub fn conclude(&mut self, finding: Finding, redirect: &mut Redirect) {
        let port = self.desired.route.port;
        self.experience = finding.experience;
        self.has_lost_ipv6 = finding.outcome == CheckOutcome::LostIpv6;
        if let Some(listeners) = finding.opened {
            self.replace_listeners(listeners);
        }
        if let Some(direct) = finding
            .direct
            .filter(|direct| *direct != self.direct_endpoints)
        {
            (self.direct_endpoints, self.is_entry_stale) = (direct, true);
        }
        let phase = match (self.update_entry(redirect), finding.outcome) {
            (Err(problem), _) | (_, CheckOutcome::Fails(problem)) => RoutePhase::Failing(problem),
            (_, CheckOutcome::Works | CheckOutcome::LostIpv6) => RoutePhase::Serving,

            (_, CheckOutcome::Opened) if self.phase != RoutePhase::Serving => RoutePhase::Opening,
            (_, CheckOutcome::Opened | CheckOutcome::Unknown) => return,
        };
        match &phase {
            _ if phase == self.phase => {}
            RoutePhase::Serving => tracing::info!(
                "route {port}: 127.0.0.1:{port} leads to {}",
                self.destination()
            ),
            RoutePhase::Failing(problem) => tracing::warn!("route {port}: {problem}"),
            RoutePhase::Waiting(_) | RoutePhase::Opening => {}
        }
        self.phase = phase;
    }

    fn replace_listeners(&mut self, listeners: Vec<Listener>) {
        let old = std::mem::replace(&mut self.listeners, listeners);
        self.is_entry_stale = true;
        if let Some(first) = old.first() {
            let (port, from) = (self.desired.route.port, first.address.port());
            tracing::warn!(
                "route {port}: its private port {from} stopped receiving, as under a new firewall rule, so it has moved"
            );
            tokio::spawn(async move {
                tokio::time::sleep(REPLACEMENT_GRACE).await;
                drop(old);
            });
        }
    }

    /// Lets the kernel send connections here.
    fn update_entry(&mut self, redirect: &mut Redirect) -> Result<(), Problem> {
        let is_due = self.is_entry_stale || self.direct == Direct::NoRoom;
        if let Some(ebpf) = redirect.ebpf()
            && is_due
            && !self.listeners.is_empty()
        {
            self.direct = ebpf.route(
                self.desired.route.port,
                &self.addresses(),
                &self.direct_endpoints,
            )?;
            self.is_entry_stale = false;
        }
        Ok(())
    }

    fn addresses(&self) -> Vec<SocketAddr> {
        self.listeners
            .iter()
            .map(|listener| listener.address)
            .collect()
    }

    fn destination(&self) -> String {
        let Backend {
            origin, service, ..
        } = &self.desired.route.registry;
        service
            .as_ref()
            .map_or_else(|| origin.to_string(), |name| format!("the Service {name}"))
    }

    pub fn warnings(&self, method: Method) -> Vec<Problem> {
        let DesiredRoute {
            route, warnings, ..
        } = &*self.desired;
        let mut warnings = warnings.clone();
        let mut warn = |cause: &str, remedy| {
            warnings.push(Problem::new(
                format!("route {}: {cause}", route.port),
                remedy,
            ));
        };
        if route.policy.mode == Mode::Direct && method == Method::Bind {
            warn(
                "`mode: direct` needs eBPF, so the forwarder serves it",
                "use eBPF, or `mode: proxy`",
            );
        }
        if self.direct == Direct::NoRoom {
            let cause = format!(
                "there is no room for its direct endpoints, of at most {MAX_DIRECT_SLOTS} in all, so the forwarder serves it"
            );
            warn(&cause, "use `mode: direct` on fewer routes");
        }
        if self.has_lost_ipv6 {
            warn(
                "[::1] no longer receives, on any port",
                "look for a firewall rule that diverts loopback ports",
            );
        }
        warnings
    }
}
