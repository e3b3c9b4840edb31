//! A server: its names, its addresses, and the terms on which it is spoken to.

use std::{collections::HashSet, io, net::SocketAddr, sync::Arc, time::Duration};

use parking_lot::RwLock;

use super::net::{
    address::{Address, EndpointHealth},
    egress::Egress,
    error::{Error, ErrorKind},
    resolver::{Freshness, Resolver},
};
use crate::{
    clock,
    problem::Problem,
    route::{
        Addresses, Backend, Host, Origin, Proxy, ProxyChoice, ProxyProtocol, Scheme, TlsSettings,
        guard,
    },
    trust::Trust,
};

/// What all peers share.
#[derive(Default)]
pub struct Network {
    egress: Egress,
    resolver: Resolver,
    /// The loopback ports that lead back into towline.
    pub routed: RwLock<HashSet<u16>>,
    /// The health of hosts that servers name, whose peers last for one request.
    foreign_health: Arc<EndpointHealth>,
}

impl Network {
    pub fn new(egress: Egress) -> Self {
        Self {
            egress,
            ..Self::default()
        }
    }

    pub fn warnings(&self) -> impl Iterator<Item = Problem> {
        let problems = self.egress.problems().cloned();
        problems.map(|problem| problem.noting("whatever needs this proxy will fail"))
    }

    pub fn proxy_for(
        &self,
        backend: &Backend,
        choice: &ProxyChoice,
    ) -> Result<Option<Proxy>, Problem> {
        match choice {
            ProxyChoice::Via(proxy) => Ok(Some(proxy.clone())),
            ProxyChoice::Default if backend.addresses == Addresses::Resolve => {
                self.egress.proxy_for(&backend.origin)
            }
            _ => Ok(None),
        }
    }
}

pub struct Peer {
    pub backend: Backend,
    pub health: Arc<EndpointHealth>,
    pub proxy: Option<Proxy>,
    pub trust: Trust,
    /// Whether a server named this host, rather than the administrator.
    pub(super) is_foreign: bool,
    /// What is wrong with the proxy variable that applies. Going round the proxy is not towline's
    /// to decide, so then there is no way to the server.
    unusable_proxy: Option<Problem>,
    /// Equal among peers that can share connections. It holds secrets.
    pub(super) pool_name: Arc<str>,
    pub(super) network: Arc<Network>,
}

impl Peer {
    pub fn new(
        backend: Backend,
        trust: Trust,
        choice: &ProxyChoice,
        health: Arc<EndpointHealth>,
        network: Arc<Network>,
    ) -> Self {
        let (proxy, unusable_proxy) = match network.proxy_for(&backend, choice) {
            Ok(proxy) => (proxy, None),
            Err(problem) => (None, Some(problem)),
        };
        let login = proxy.as_ref().and_then(Proxy::authorization);
        let (origin, name) = (&backend.origin, &backend.tls.server_name);
        Self {
            pool_name: format!("{origin} {name:?} {proxy:?} {login:?}").into(),
            unusable_proxy,
            is_foreign: false,
            backend,
            health,
            proxy,
            trust,
            network,
        }
    }

    /// A host that this server named. It never sees the client certificate, and must pass the
    /// address guard.
    #[must_use]
    pub fn foreign(&self, host: &Host, choice: &ProxyChoice) -> Self {
        let peer = Self::new(
            Backend::at(host.clone(), TlsSettings::default()),
            self.trust.clone(),
            choice,
            self.network.foreign_health.clone(),
            self.network.clone(),
        );
        Self {
            is_foreign: true,

            pool_name: format!("foreign {}", peer.pool_name).into(),
            ..peer
        }
    }

    /// Whether both mean the same server under the same trust, whatever their endpoints.
    pub fn has_same_terms(&self, other: &Self) -> bool {
        self.pool_name == other.pool_name && self.backend.tls == other.backend.tls
    }

    /// The ways to this server at present; at least one.
    pub async fn addresses(&self, freshness: Freshness) -> Result<Vec<Address>, Error> {
        let origin = &self.backend.origin;
        self.check_foreign(|| guard::check_host(&origin.host))?;
        if let Some(problem) = &self.unusable_proxy {
            return Err(Error::new(ErrorKind::Permanent, problem.clone()));
        }
        let endpoints = match &self.backend.addresses {
            Addresses::Missing(why) => {
                return Err(Error::new(ErrorKind::Unreachable, why.clone()));
            }
            Addresses::Endpoints(endpoints) => endpoints.iter().copied().map(Some).collect(),
            Addresses::Resolve if self.proxy.is_some() => vec![None],
            Addresses::Resolve => {
                let found = self.resolve("", origin, freshness).await?;
                self.check_foreign(|| found.iter().try_for_each(|one| guard::check(one.ip())))?;
                return Ok(found.into_iter().map(Address::direct).collect());
            }
        };
        let Some(proxy) = &self.proxy else {
            let endpoints = endpoints.into_iter().flatten();
            return Ok(endpoints.map(Address::direct).collect());
        };
        let proxies = self.resolve("the proxy ", &proxy.origin, freshness).await?;
        let ways_to = |endpoint| proxies.iter().map(move |&dial| Address { dial, endpoint });
        Ok(endpoints.into_iter().flat_map(ways_to).collect())
    }

    /// The endpoints as last known, without asking DNS.
    pub fn known_endpoints(&self) -> Vec<SocketAddr> {
        let Origin { host, port, .. } = &self.backend.origin;
        match &self.backend.addresses {
            Addresses::Endpoints(endpoints) => endpoints.clone(),
            Addresses::Missing(_) => Vec::new(),
            Addresses::Resolve => {
                let known = self.network.resolver.known(host);
                known.into_iter().map(|ip| (ip, *port).into()).collect()
            }
        }
    }

    async fn resolve(
        &self,
        role: &str,
        Origin { host, port, .. }: &Origin,
        freshness: Freshness,
    ) -> Result<Vec<SocketAddr>, Error> {
        match self.network.resolver.resolve(host, freshness).await {
            Ok(found) => Ok(found.into_iter().map(|ip| (ip, *port).into()).collect()),
            Err(why) => Err(Error::new(
                ErrorKind::Unreachable,
                Problem::caused_by(format!("cannot resolve {role}{host}: {why}")),
            )),
        }
    }

    fn check_foreign(
        &self,
        check: impl FnOnce() -> Result<(), guard::Forbidden>,
    ) -> Result<(), Error> {
        if !self.is_foreign {
            return Ok(());
        }
        check().map_err(|why| {
            let cause = format!("refusing to dial {}, which is {why}", self.backend.origin);
            Error::new(ErrorKind::Permanent, Problem::caused_by(cause))
        })
    }

    /// The proxy, if it relays each request rather than a tunnel. Most proxies refuse to tunnel to
    /// the ports of plain HTTP.
    pub(super) fn relaying_proxy(&self) -> Option<&Proxy> {
        let proxy = self.proxy.as_ref()?;
        let is_plain = self.backend.origin.scheme == Scheme::Http;
        (is_plain && proxy.protocol == ProxyProtocol::Http).then_some(proxy)
    }

    /// The error for [`Peer::addresses`] not having finished when time ran out.
    pub fn lookup_timed_out(&self) -> Error {
        let origin = self
            .proxy
            .as_ref()
            .map_or(&self.backend.origin, |proxy| &proxy.origin);
        let cause = format!("cannot resolve {}: DNS does not answer", origin.host);
        Error::new(ErrorKind::Unreachable, Problem::caused_by(cause))
    }

    /// The error for a connection to `address` that was still not open when time ran out.
    pub fn connect_timed_out(&self, address: Address) -> Error {
        let through = self
            .proxy
            .as_ref()
            .map(|proxy| proxy.origin.host_and_port());
        let through = through.map(|proxy| format!(" through the proxy {proxy}"));
        let cause = format!(
            "connecting to {}{} timed out",
            self.describe(address),
            through.unwrap_or_default()
        );
        Error::new(ErrorKind::Unreachable, Problem::caused_by(cause))
    }

    pub fn answer_timed_out(&self, address: Address, waited: Duration) -> Error {
        let (server, seconds) = (self.describe(address), waited.as_secs_f32());
        let problem = Problem::new(
            format!("{server} timed out, with no answer in {seconds:.0} s"),
            "see its log, or raise answerTimeout if it is that slow",
        );
        Error::new(ErrorKind::Interrupted, problem)
    }

    /// Names this server for people, with the endpoint where that adds something.
    pub fn describe(&self, address: Address) -> String {
        let origin = &self.backend.origin;
        match address.endpoint {
            Some(endpoint) if origin.ip().is_none() => {
                format!("{} ({endpoint})", origin.host_and_port())
            }
            _ => origin.host_and_port(),
        }
    }

    /// Explains an I/O error with this server. It is of `kind` unless it proves permanent.
    pub(super) fn explain(&self, kind: ErrorKind, address: Address, error: &io::Error) -> Error {
        let clients = self.trust.current();
        let identity = clients.identity.as_ref().filter(|_| !self.is_foreign);
        let rejection = identity.map(|own| {
            let name = format!("\"{}\"", own.subject);
            match own.date_problem(clock::now()) {
                Some(problem) => problem.prefixed(format_args!("{name}, which")),
                None => Problem::new(name, format!("it must trust the issuer \"{}\"", own.issuer)),
            }
        });
        Error::from_io(kind, &self.describe(address), error, rejection)
    }
}
