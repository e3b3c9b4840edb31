//! An HTTP/1.1 client made for large bodies: endpoint choice, pooling, egress proxies and TLS. It
//! knows nothing of registries.

mod body;
mod buffer;
pub mod chunked;
mod conn;
pub mod egress;
mod endpoints;
mod error;
mod exchange;
pub mod http1;
mod peer;
mod pool;
mod tls;

use std::{io, net::SocketAddr, time::Duration};

pub use body::Body;
use bytes::Bytes;
use conn::Conn;
pub use egress::Egress;
use endpoints::Blame;
pub use endpoints::Endpoints;
pub use error::{Error, Kind};
pub use exchange::Upload;
use exchange::UploadError;
use futures_util::{StreamExt, stream::FuturesUnordered};
use http::{HeaderMap, StatusCode, header};
pub use http1::Request;
use hyper::body::Body as _;
pub use peer::{Network, Peer};
pub use pool::Pool;
use prometheus_client::metrics::counter::Counter;
use tokio::time::{Instant, timeout_at};

use crate::route::Scheme;

/// How long one address may take to connect while there are others to try.
const CONNECT_PATIENCE: Duration = Duration::from_secs(3);

pub struct Response {
    pub status: StatusCode,
    pub headers: HeaderMap,
    pub body: Body,
}

/// A request on its way to a peer.
pub struct Call<'a> {
    pub pool: &'a Pool,
    pub peer: &'a Peer,
    pub request: &'a Request,
    /// Calls with the same pin go to the same address.
    pub pin: Option<&'a str>,
    /// For connecting, and for the response's head unless there is an upload.
    pub deadline: Instant,
    pub retries: &'a Counter,
}

impl Call<'_> {
    /// Tries each address once, for as long as that is safe. A request with an `upload`, even an
    /// empty one, is never sent twice.
    pub async fn send(&self, upload: Option<&mut Upload>) -> Result<Response, Error> {
        let unresolved = |_| {
            self.peer.error(
                Kind::Unreachable,
                None,
                &io::Error::other("DNS does not answer"),
            )
        };
        let found = timeout_at(self.deadline, self.peer.addresses())
            .await
            .map_err(unresolved)??;
        let addresses: Vec<_> = found.map_or(vec![None], |mut addresses| {
            match self.pin {
                Some(key) => endpoints::pin(&mut addresses, key),
                None => self.peer.endpoints.spread(&mut addresses),
            }
            addresses.into_iter().map(Some).collect()
        });
        match upload {
            Some(upload) => Box::pin(self.send_once(&addresses, upload)).await,
            None => self.race(&addresses).await,
        }
    }

    async fn send_once(
        &self,
        addresses: &[Option<SocketAddr>],
        upload: &mut Upload,
    ) -> Result<Response, Error> {
        let mut errors = Vec::new();
        for (index, &address) in addresses.iter().enumerate() {
            self.retries.inc_by((index > 0).into());
            match self
                .attempt(address, index + 1 == addresses.len(), false, Some(upload))
                .await
            {
                Err(error) if !upload.started => errors.push(error),
                outcome => return outcome,
            }
            if Instant::now() >= self.deadline {
                break;
            }
        }
        Err(Error::verdict(errors))
    }

    /// A silent server may be slow or gone. So the next attempt starts beside the one that waits,
    /// and the first answer wins.
    async fn race(&self, addresses: &[Option<SocketAddr>]) -> Result<Response, Error> {
        let (mut running, mut errors) = (FuturesUnordered::new(), Vec::new());
        // The extra turn is for a pooled connection that was dropped without a word.
        for (index, &address) in addresses.iter().chain(addresses.first()).enumerate() {
            let (now, extra) = (Instant::now(), index == addresses.len());
            if index > 0 && now >= self.deadline || extra && running.is_empty() {
                break;
            }
            self.retries.inc_by((index > 0).into());
            running.push(self.attempt(address, index + 1 >= addresses.len(), !extra, None));
            match timeout_at(
                now + self.deadline.saturating_duration_since(now) / 4,
                running.next(),
            )
            .await
            {
                Ok(Some(Ok(response))) => return Ok(response),
                Ok(failed) => errors.extend(failed.and_then(Result::err)),
                Err(_) => Blame(self.peer.endpoints.clone(), address).failed(),
            }
        }
        while let Some(outcome) = running.next().await {
            match outcome {
                Ok(response) => return Ok(response),
                Err(error) => errors.push(error),
            }
        }
        Err(Error::verdict(errors))
    }

    /// A pooled connection may prove stale, so only what can be repeated may `reuse` one.
    async fn attempt(
        &self,
        address: Option<SocketAddr>,
        last: bool,
        reuse: bool,
        upload: Option<&mut Upload>,
    ) -> Result<Response, Error> {
        let (peer, clients) = (self.peer, self.peer.trust.current());
        let key = pool::Key {
            peer: peer.pool_name.clone(),
            address,
            trust: clients.generation,
        };
        let (slot, blame) = (self.pool.slot(key), Blame(peer.endpoints.clone(), address));

        let outcome = async {
            if reuse && let Some(conn) = slot.take() {
                match self.exchange(conn, address, None).await {
                    Err(_) if Instant::now() < self.deadline => _ = self.retries.inc(),
                    outcome => return outcome,
                }
            }
            let now = Instant::now();
            let patience = (self.deadline.saturating_duration_since(now) / 2).min(CONNECT_PATIENCE);
            let by = if last { self.deadline } else { now + patience };
            let conn = timeout_at(by, Box::pin(peer.connect(address, &clients))).await;
            let conn =
                conn.map_err(|late| peer.error(Kind::Unreachable, address, &late.into()))??;
            self.exchange(conn, address, upload).await
        };
        match outcome.await {
            Ok(Answer {
                conn,
                head,
                framing,
                unread,
            }) => {
                blame.answered();
                let slot = head.keep_alive.then_some(slot);
                let body = Body {
                    conn: Some(conn),
                    unread,
                    framing,
                    slot,
                    blame,
                };
                Ok(Response {
                    status: head.status,
                    headers: head.headers,
                    body,
                })
            }
            Err(error) => {
                if error.kind != Kind::Client {
                    blame.failed();
                }
                Err(error)
            }
        }
    }

    async fn exchange(
        &self,
        mut conn: Conn,
        address: Option<SocketAddr>,
        upload: Option<&mut Upload>,
    ) -> Result<Answer, Error> {
        let failed = |error| self.peer.error(Kind::Interrupted, address, &error);
        let length = upload
            .as_ref()
            .map(|upload| upload.body.size_hint().exact());
        conn.queue(&self.encode(address, length)).map_err(failed)?;

        let mut unread = Bytes::new();
        let mut head = if let Some(upload) = upload {
            upload.started = true;
            let expects = self.request.headers.contains_key(header::EXPECT);
            let sending = Box::pin(exchange::upload(&mut conn, &mut unread, upload, expects));
            sending.await.map_err(|error| match error {
                UploadError::Server(error) => failed(error),
                UploadError::Client(why) => Error::new(
                    Kind::Client,
                    format!("the request's body ended early: {why}"),
                ),
            })?
        } else {
            let head = timeout_at(self.deadline, exchange::read_head(&mut conn, &mut unread)).await;
            head.map_err(io::Error::from).flatten().map_err(failed)?
        };
        if self.plain_proxy().is_some() && head.status == StatusCode::PROXY_AUTHENTICATION_REQUIRED
        {
            let problem = "the proxy answered 407; check the credentials in the proxy's URL";
            return Err(Error::new(Kind::Permanent, problem));
        }
        let framing = head.framing(&self.request.method).map_err(failed)?;
        Ok(Answer {
            conn,
            head,
            framing,
            unread,
        })
    }

    /// `length` is that of an upload, if there is one and it is known.
    #[expect(
        clippy::option_option,
        reason = "no body, a chunked one, or a sized one"
    )]
    fn encode(&self, address: Option<SocketAddr>, length: Option<Option<u64>>) -> Vec<u8> {
        let digits = length.flatten().map(|length| length.to_string());
        let mut extra = vec![("host", self.peer.authority.as_str())];
        match &digits {
            Some(digits) => extra.push(("content-length", digits)),
            None if length.is_some() => extra.push(("transfer-encoding", "chunked")),
            None => {}
        }
        let Some(proxy) = self.plain_proxy() else {
            return self.request.encode("", &extra);
        };
        extra.extend(
            proxy
                .authorization
                .as_deref()
                .map(|value| ("proxy-authorization", value)),
        );
        let host = address.map_or_else(
            || self.peer.authority.clone(),
            |address| address.to_string(),
        );
        self.request.encode(&format!("http://{host}"), &extra)
    }

    /// The proxy, if it relays requests rather than a tunnel.
    fn plain_proxy(&self) -> Option<&crate::route::Proxy> {
        self.peer
            .proxy
            .as_ref()
            .filter(|_| self.peer.backend.origin.scheme == Scheme::Http)
    }
}

struct Answer {
    conn: Conn,
    head: http1::Head,
    framing: http1::Framing,
    unread: Bytes,
}
