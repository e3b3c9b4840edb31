//! How a route forwards at present.

use std::sync::Arc;

use crate::{
    forward::protocol::target::{Names, Server},
    route::{Backend, Policy, Route},
    trust::TrustSet,
    upstream::{Network, Peer},
};

/// One snapshot of a route. A change replaces the plan, and leaves listeners and connections alone.
pub struct RouteSnapshot {
    pub port: u16,
    pub registry: Arc<Peer>,
    /// The token service that the route's `realm` key names.
    pub realm: Option<Arc<Peer>>,
    pub policy: Policy,
}

impl RouteSnapshot {
    /// Keeps what the `previous` plan has learnt of the endpoints' health.
    pub fn new(
        route: &Route,
        previous: Option<&Self>,
        trust: &TrustSet,
        network: &Arc<Network>,
    ) -> Self {
        let peer = |backend: &Backend, previous: Option<&Arc<Peer>>| {
            let trust = trust.get(&backend.tls.files);
            let health = previous.map(|peer| peer.health.clone()).unwrap_or_default();
            let proxy = &route.policy.proxy;
            Arc::new(Peer::new(
                backend.clone(),
                trust,
                proxy,
                health,
                network.clone(),
            ))
        };
        let previous_realm = previous.and_then(|snapshot| snapshot.realm.as_ref());
        Self {
            port: route.port,
            registry: peer(&route.registry, previous.map(|snapshot| &snapshot.registry)),
            realm: route
                .realm
                .as_ref()
                .map(|realm| peer(realm, previous_realm)),
            policy: route.policy.clone(),
        }
    }

    pub fn names(&self) -> Names<'_> {
        Names {
            port: self.port,
            registry: &self.registry.backend,
            realm: self.realm.as_ref().map(|realm| &realm.backend),
        }
    }

    /// Whether `server` is another than in the `old` plan, or is reached or trusted in another way.
    pub fn has_moved(&self, server: &Server, old: &Self) -> bool {
        let is_same = match (old.peer(server), self.peer(server)) {
            (Some(old), Some(new)) => old.has_same_terms(&new),
            _ => false,
        };
        !is_same || self.policy.proxy != old.policy.proxy
    }

    /// `None` for the route's `realm`, if it has none.
    pub fn peer(&self, server: &Server) -> Option<Arc<Peer>> {
        match server {
            Server::Registry => Some(self.registry.clone()),
            Server::Realm => self.realm.clone(),
            Server::RegistryOverTls(host) | Server::TokenService(host) | Server::Other(host) => {
                let proxy = &self.policy.proxy;
                let peer = self.registry.foreign(host, proxy);
                Some(Arc::new(peer))
            }
        }
    }
}
