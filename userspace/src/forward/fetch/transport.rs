//! What the fetch loop asks of the network. [`Pool`] is the real one; tests put a simulation in its
//! place, so that minutes of waiting pass on a paused clock.

use std::{sync::Arc, time::Duration};

use futures_util::future::BoxFuture;

use crate::{
    forward::protocol::target::Target,
    upstream::{
        self, Address, EndpointHealth, Error, Freshness, Peer, Pool, Request, Response,
        ResponseBody, Upload,
    },
};

/// One attempt, which borrows nothing, so that several can run side by side.
pub type Attempt<T> = BoxFuture<'static, Result<T, Error>>;

/// Each method does what the function of that name in [`upstream`] does.
pub trait Transport: Clone + Send + Sync + 'static {
    type Connection: Send + 'static;
    type Body: ResponseBody;

    fn addresses(
        &self,
        peer: &Peer,
        freshness: Freshness,
    ) -> impl Future<Output = Result<Vec<Address>, Error>> + Send;

    fn reuse(
        &self,
        peer: &Arc<Peer>,
        address: Address,
        max_idle: Duration,
    ) -> Option<Self::Connection>;

    fn connect(&self, peer: &Arc<Peer>, address: Address) -> Attempt<Self::Connection>;

    fn exchange(
        &self,
        connection: Self::Connection,
        request: &Request,
        ack_timeout: Duration,
    ) -> Attempt<Response<Self::Body>>;

    fn exchange_upload<'a>(
        &self,
        connection: Self::Connection,
        request: Request<'a>,
        upload: Upload,
    ) -> BoxFuture<'a, Result<Response<Self::Body>, Error>>;
}

/// What a fetch returns: a response, and where it came from.
pub struct FetchedResponse<B> {
    pub response: Response<B>,
    /// The server and path that gave the response, after any redirects.
    pub target: Target,
    pub responder: Responder,
}

/// The address that a response came from, kept so that a failure in its body counts against it.
pub struct Responder {
    health: Arc<EndpointHealth>,
    address: Address,
}

impl Responder {
    pub fn new(health: Arc<EndpointHealth>, address: Address) -> Self {
        Self { health, address }
    }

    pub fn report_failure(&self) {
        self.health.record_failure(self.address);
    }
}

impl Transport for Pool {
    type Connection = upstream::Connection;
    type Body = upstream::Body;

    fn addresses(
        &self,
        peer: &Peer,
        freshness: Freshness,
    ) -> impl Future<Output = Result<Vec<Address>, Error>> + Send {
        peer.addresses(freshness)
    }

    fn reuse(
        &self,
        peer: &Arc<Peer>,
        address: Address,
        max_idle: Duration,
    ) -> Option<Self::Connection> {
        upstream::reuse(self, peer, address, max_idle)
    }

    fn connect(&self, peer: &Arc<Peer>, address: Address) -> Attempt<Self::Connection> {
        Box::pin(upstream::connect(self.clone(), peer.clone(), address))
    }

    fn exchange(
        &self,
        connection: Self::Connection,
        request: &Request,
        ack_timeout: Duration,
    ) -> Attempt<Response> {
        Box::pin(upstream::exchange(connection, request, ack_timeout))
    }

    fn exchange_upload<'a>(
        &self,
        connection: Self::Connection,
        request: Request<'a>,
        upload: Upload,
    ) -> BoxFuture<'a, Result<Response, Error>> {
        Box::pin(upstream::exchange_upload(connection, request, upload))
    }
}
