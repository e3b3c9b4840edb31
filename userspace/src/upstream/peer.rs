//! A server, and how to get a connection to it.

use std::{
    collections::HashSet,
    io,
    net::SocketAddr,
    sync::{Arc, PoisonError, RwLock},
    time::Duration,
};

use bytes::Bytes;
use http::Method;
use socket2::{SockRef, TcpKeepalive};
use tokio::{net::TcpStream, time::timeout};

use super::{Egress, Endpoints, Error, Kind, Request, conn::Conn, exchange::read_head};
use crate::{
    route::{Addresses, Backend, Origin, Proxy, ProxyChoice, Scheme, TlsSettings, guard},
    trust::{Certificate, Clients, Trust},
};

/// What all peers share.
#[derive(Default)]
pub struct Network {
    pub egress: Egress,
    /// The loopback ports that lead back into towline.
    pub routed: RwLock<HashSet<u16>>,
}

pub struct Peer {
    pub backend: Backend,
    pub endpoints: Arc<Endpoints>,
    pub proxy: Option<Proxy>,
    pub trust: Trust,
    /// A host that a server named, rather than the administrator.
    foreign: bool,
    /// The value of the `Host` header.
    pub(super) authority: String,
    /// Equal among peers whose connections are interchangeable. It holds secrets.
    pub(super) pool_name: Arc<str>,
    network: Arc<Network>,
}

impl Peer {
    pub fn new(
        backend: Backend,
        trust: Trust,
        choice: &ProxyChoice,
        endpoints: Arc<Endpoints>,
        network: Arc<Network>,
    ) -> Self {
        let proxy = match choice {
            ProxyChoice::Via(proxy) => Some(proxy.clone()),
            ProxyChoice::Default if backend.addresses == Addresses::Resolve => {
                network.egress.proxy_for(&backend.origin).cloned()
            }
            _ => None,
        };
        let via = proxy
            .as_ref()
            .map(|proxy| (&proxy.origin, &proxy.authorization));
        Self {
            pool_name: format!("{} {:?} {via:?}", backend.origin, backend.tls.server_name).into(),
            authority: backend.origin.authority(),
            foreign: false,
            backend,
            endpoints,
            proxy,
            trust,
            network,
        }
    }

    /// A host that this server redirected to. It never sees the client certificate, and its
    /// addresses must pass the guard.
    pub fn foreign(&self, origin: Origin, choice: &ProxyChoice) -> Self {
        let backend = Backend::at(origin, TlsSettings::default());
        let peer = Self::new(
            backend,
            self.trust.clone(),
            choice,
            Arc::default(),
            self.network.clone(),
        );
        Self {
            foreign: true,
            pool_name: format!("foreign {}", peer.pool_name).into(),
            ..peer
        }
    }

    /// The addresses to try. `None` leaves it to the proxy to resolve the host.
    pub async fn addresses(&self) -> Result<Option<Vec<SocketAddr>>, Error> {
        let origin = &self.backend.origin;
        let forbidden = |why| {
            Error::new(
                Kind::Permanent,
                format!("refusing the redirect to {origin}, which is {why}"),
            )
        };
        if self.foreign {
            guard::check_host(&origin.host).map_err(forbidden)?;
        }
        let addresses = match &self.backend.addresses {
            Addresses::Missing(why) => return Err(Error::new(Kind::Unreachable, why)),
            Addresses::Endpoints(endpoints) => endpoints.clone(),
            Addresses::Resolve if self.proxy.is_some() => return Ok(None),
            Addresses::Resolve => self.endpoints.resolve(origin).await.map_err(|error| {
                Error::new(
                    Kind::Unreachable,
                    format!("cannot resolve {}: {error}", origin.host),
                )
            })?,
        };
        if self.foreign {
            addresses
                .iter()
                .try_for_each(|address| guard::check(address.ip()))
                .map_err(forbidden)?;
        }
        Ok(Some(addresses))
    }

    /// Opens a connection that is ready for requests.
    pub(super) async fn connect(
        &self,
        address: Option<SocketAddr>,
        clients: &Clients,
    ) -> Result<Conn, Error> {
        let mut conn = self.dial(address).await?;
        if self.backend.origin.scheme == Scheme::Https {
            let config = if self.foreign {
                &clients.storage
            } else {
                &clients.registry
            };
            let name = self
                .backend
                .tls
                .server_name
                .as_ref()
                .unwrap_or(&self.backend.origin.host);
            let handshake = conn.handshake(config.clone(), name).await;
            handshake.map_err(|error| self.error(Kind::Unreachable, address, &error))?;
        }
        Ok(conn)
    }

    /// Opens a TCP connection, through the proxy if there is one.
    async fn dial(&self, address: Option<SocketAddr>) -> Result<Conn, Error> {
        let origin = &self.backend.origin;
        let Some(proxy) = &self.proxy else {
            let dialled = self.tcp(address.as_slice()).await?;
            return dialled.map_err(|error| self.error(Kind::Unreachable, address, &error));
        };
        let name = format!("the proxy {}", proxy.origin.host_and_port());
        let failed = |error| Error::io(Kind::Unreachable, &name, &error, None);
        let found = tokio::net::lookup_host((proxy.origin.host.as_str(), proxy.origin.port)).await;
        let mut conn = self
            .tcp(&found.map_err(failed)?.collect::<Vec<_>>())
            .await?
            .map_err(failed)?;
        if origin.scheme == Scheme::Http {
            // Plain requests are handed to the proxy; most refuse to tunnel to their ports.
            return Ok(conn);
        }

        let target = address.map_or_else(|| origin.host_and_port(), |address| address.to_string());
        let mut extra = vec![("host", target.as_str())];
        extra.extend(
            proxy
                .authorization
                .as_deref()
                .map(|value| ("proxy-authorization", value)),
        );
        let connect = Request {
            method: Method::CONNECT,
            target: target.clone(),
            ..Request::default()
        };
        conn.queue(&connect.encode("", &extra)).map_err(failed)?;
        let status = read_head(&mut conn, &mut Bytes::new())
            .await
            .map_err(failed)?
            .status;
        let (kind, remedy) = match status.as_u16() {
            200..300 => return Ok(conn),
            401 | 407 => (Kind::Permanent, "check the credentials in the proxy's URL"),
            500.. | 408 | 429 => (Kind::Unreachable, "it cannot reach that host"),
            _ => (
                Kind::Permanent,
                "allow that host and port there, or add the host to NO_PROXY",
            ),
        };
        Err(Error::new(
            kind,
            format!("{name} answered {status} for {target}; {remedy}"),
        ))
    }

    async fn tcp(&self, addresses: &[SocketAddr]) -> Result<io::Result<Conn>, Error> {
        let loops = |address: &&SocketAddr| {
            let routed = self
                .network
                .routed
                .read()
                .unwrap_or_else(PoisonError::into_inner);
            guard::is_redirected_ip(address.ip()) && routed.contains(&address.port())
        };
        if let Some(address) = addresses.iter().find(loops) {
            let problem = format!("{address} would loop back into towline; give the real address");
            return Err(Error::new(Kind::Permanent, problem));
        }
        Ok(TcpStream::connect(addresses).await.and_then(|tcp| {
            tcp.set_nodelay(true)?;
            SockRef::from(&tcp)
                .set_tcp_keepalive(&TcpKeepalive::new().with_time(Duration::from_secs(30)))?;
            Ok(Conn::new(tcp))
        }))
    }

    /// For diagnosis: whether a TCP connection, or a tunnel, can be opened within `limit`.
    pub async fn probe_tcp(
        &self,
        address: Option<SocketAddr>,
        limit: Duration,
    ) -> Option<Result<(), Error>> {
        Some(timeout(limit, self.dial(address)).await.ok()?.map(drop))
    }

    /// For diagnosis: the server's certificate, once verified.
    pub async fn probe_tls(
        &self,
        address: Option<SocketAddr>,
    ) -> Result<Option<Certificate>, Error> {
        let conn = self.connect(address, &self.trust.current()).await?;
        Ok(conn.certificate().and_then(Certificate::parse))
    }

    pub(super) fn error(
        &self,
        kind: Kind,
        address: Option<SocketAddr>,
        error: &io::Error,
    ) -> Error {
        let origin = &self.backend.origin;
        let server = match address.filter(|_| origin.ip().is_none()) {
            Some(address) => format!("{} ({address})", origin.host_and_port()),
            None => origin.host_and_port(),
        };
        let identity = self
            .trust
            .current()
            .identity
            .clone()
            .filter(|_| !self.foreign)
            .map(|own| match own.date_problem(crate::text::now()) {
                Some(problem) => format!("\"{}\", which {problem}", own.subject),
                None => format!(
                    "\"{}\"; it must trust the issuer \"{}\"",
                    own.subject, own.issuer
                ),
            });
        Error::io(kind, &server, error, identity.as_deref())
    }
}
