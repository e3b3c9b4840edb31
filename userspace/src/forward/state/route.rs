//! What the requests of one route share.

use std::sync::Arc;

use tokio::sync::watch;

use super::{
    affinity::Tie,
    health::{RouteHealth, Stage},
    log::RouteLog,
    outage::Holds,
    pins::Pins,
    read_ahead_store::Shelf,
    snapshot::Plan,
    token_services::Realms,
};
use crate::{
    forward::protocol::target::Server, metrics::RouteMetrics, problem::Problem, upstream::Address,
};

pub struct Forwarder {
    pub port: u16,
    pub metrics: RouteMetrics,
    pub health: RouteHealth,
    pub log: RouteLog,
    pub plans: watch::Sender<Arc<Plan>>,
    pub holds: Holds,
    pub pins: Pins,
    pub realms: Realms,
    pub shelf: Shelf,
}

impl Forwarder {
    pub fn new(plan: Plan, metrics: RouteMetrics) -> Arc<Self> {
        Arc::new(Self {
            port: plan.port,
            metrics,
            health: RouteHealth::default(),
            log: RouteLog::new(plan.port),
            plans: watch::Sender::new(Arc::new(plan)),
            holds: Holds::default(),
            pins: Pins::default(),
            realms: Realms::default(),
            shelf: Shelf::default(),
        })
    }

    pub fn plan(&self) -> Arc<Plan> {
        self.plans.borrow().clone()
    }

    /// Requests that are waiting take up the new plan at once.
    pub fn set_plan(&self, plan: Plan) {
        if !self.plan().registry.has_same_terms(&plan.registry) {
            // Only the registry that advertised a token service vouches for it.
            self.realms.clear();
            self.holds.clear();
            self.shelf.clear();
        }
        self.plans.send_replace(Arc::new(plan));
    }

    /// Those of the registry's addresses among which the kernel may choose, in direct mode.
    pub fn narrow(&self, addresses: &mut Vec<Address>) {
        let registry = &self.plan().registry;
        let near = &registry.backend.near;
        if let Some(lasts) = registry.backend.affinity {
            let tie = Tie::Affinity {
                is_realm: false,
                lasts,
            };
            self.pins.sort(addresses, &Server::Registry, tie, registry);
            if let Some(&first) = addresses.first() {
                self.pins.pin(tie, first);
            }
            addresses.truncate(1);
        } else if !near.is_empty() {
            addresses.retain(|address| address.is_among(near));
        }
    }

    /// Who serves tokens, as the registry last said.
    pub fn token_service(&self) -> Option<String> {
        self.realms.latest().map(|server| server.to_string())
    }

    /// Reports a failure that a client got to see: in the metrics, the status and the log.
    pub fn fail(&self, stage: Stage, problem: &Problem) {
        self.metrics.failures.inc();
        self.health.failed(stage, problem);
        self.log.warn(problem);
    }
}
