//! Serves a route's listener with hyper, and knows what registries and their clients expect.

mod client;
mod connection;
mod failure;
mod fetch;
pub mod headers;
mod listener;
mod parallel;
pub mod range;
mod record;
pub mod redirect;
mod request;
pub mod rewrite;
mod service;
mod transfer;
mod workers;

use std::sync::Arc;

pub use listener::{Listener, self_test};
use record::Record;
use rustls::ServerConfig;
use tokio::sync::watch;
pub use workers::Workers;

use crate::{metrics::RouteMetrics, route::Policy, upstream::Peer};

/// How a route forwards at present. A change replaces the plan and leaves listeners and
/// connections alone.
pub struct Plan {
    pub registry: Peer,
    pub realm: Option<Peer>,
    pub policy: Policy,
    /// For clients that start with TLS.
    pub server: Option<Arc<ServerConfig>>,
}

/// What the connections of one route share.
pub struct Forwarder {
    pub port: u16,
    pub plan: watch::Sender<Arc<Plan>>,
    pub metrics: RouteMetrics,
    pub record: Record,
    closing: watch::Sender<bool>,
}

impl Forwarder {
    pub fn new(port: u16, plan: Plan, metrics: RouteMetrics) -> Arc<Self> {
        let plan = watch::Sender::new(Arc::new(plan));
        Arc::new(Self {
            port,
            plan,
            metrics,
            record: Record::new(port),
            closing: watch::Sender::new(false),
        })
    }

    /// Ends each connection after its request in hand. The client's next request then opens a new
    /// one, which reaches whoever serves the port by then.
    pub fn close(&self) {
        self.closing.send_replace(true);
    }

    pub fn current(&self) -> Arc<Plan> {
        self.plan.borrow().clone()
    }
}
