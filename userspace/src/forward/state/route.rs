//! What the requests of one route share.

use std::sync::Arc;

use tokio::sync::watch;

use super::{
    affinity::Affinity,
    health::{RouteHealth, Stage},
    log::RouteLog,
    outage::OutageTracker,
    pins::Pins,
    read_ahead_store::ReadAheadStore,
    snapshot::RouteSnapshot,
    token_services::TokenServices,
};
use crate::{
    forward::protocol::target::Server, metrics::RouteMetrics, problem::Problem, upstream::Address,
};

pub struct RouteState {
    pub port: u16,
    pub metrics: RouteMetrics,
    pub health: RouteHealth,
    pub log: RouteLog,
    pub snapshots: watch::Sender<Arc<RouteSnapshot>>,
    pub outages: OutageTracker,
    pub pins: Pins,
    pub token_services: TokenServices,
    pub read_ahead_store: ReadAheadStore,
}

impl RouteState {
    pub fn new(snapshot: RouteSnapshot, metrics: RouteMetrics) -> Arc<Self> {
        Arc::new(Self {
            port: snapshot.port,
            metrics,
            health: RouteHealth::default(),
            log: RouteLog::new(snapshot.port),
            snapshots: watch::Sender::new(Arc::new(snapshot)),
            outages: OutageTracker::default(),
            pins: Pins::default(),
            token_services: TokenServices::default(),
            read_ahead_store: ReadAheadStore::default(),
        })
    }

    pub fn snapshot(&self) -> Arc<RouteSnapshot> {
        self.snapshots.borrow().clone()
    }

    /// Requests that are waiting take up the new plan at once.
    pub fn set_snapshot(&self, snapshot: RouteSnapshot) {
        if !self.snapshot().registry.has_same_terms(&snapshot.registry) {
            // Only the registry that advertised a token service vouches for it.
            self.token_services.clear();
            self.outages.clear();
            self.read_ahead_store.clear();
        }
        self.snapshots.send_replace(Arc::new(snapshot));
    }

    /// Those of the registry's addresses among which the kernel may choose, in direct mode.
    pub fn narrow(&self, addresses: &mut Vec<Address>) {
        let registry = &self.snapshot().registry;
        let near = &registry.backend.near;
        if let Some(lasts) = registry.backend.affinity {
            let affinity = Affinity::Session {
                is_realm: false,
                lasts,
            };
            self.pins
                .sort(addresses, &Server::Registry, affinity, registry);
            if let Some(&first) = addresses.first() {
                self.pins.pin(affinity, first);
            }
            addresses.truncate(1);
        } else if !near.is_empty() {
            addresses.retain(|address| address.is_among(near));
        }
    }

    /// Who serves tokens, as the registry last said.
    pub fn token_service(&self) -> Option<String> {
        self.token_services
            .latest()
            .map(|server| server.to_string())
    }

    /// Reports a failure that a client got to see: in the metrics, the status and the log.
    pub fn fail(&self, stage: Stage, problem: &Problem) {
        self.metrics.failures.inc();
        self.health.failed(stage, problem);
        self.log.warn(problem);
    }
}
