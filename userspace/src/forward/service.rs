//! Answers one request.

use std::{io, sync::Arc, time::Instant};

use bytes::Bytes;
use http::{HeaderValue, Method, StatusCode, header};
use http_body_util::{BodyExt, Either, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::body::{Body as _, Frame, Incoming};

use super::{
    Forwarder,
    client::Client,
    failure::Failure,
    fetch::Fetch,
    headers,
    parallel::Parallel,
    request::Kind,
    rewrite::{self, REALM_PREFIX, Rewriter},
    transfer::Transfer,
};
use crate::{
    route::Scheme,
    upstream::{self, Pool, Upload},
};

pub const SELF_TEST_PATH: &str = "/.towline/self-test";
pub const SELF_TEST_ANSWER: &str = "this is towline, on port ";

/// A body this short is written without asking the socket for room first.
const ALWAYS_FITS: u64 = 32 << 10;

type Response = http::Response<Either<Full<Bytes>, UnsyncBoxBody<Bytes, io::Error>>>;

/// What the requests of one connection share.
pub struct Session {
    pub route: Arc<Forwarder>,
    pub client: Arc<Client>,
    pub pool: Pool,
    pub scheme: Scheme,
    pub ipv6: bool,
}

pub async fn respond(session: &Session, request: http::Request<Incoming>) -> Response {
    let whole = |text: String| Either::Left(Full::from(text));
    if request.method() == Method::OPTIONS && request.uri().path() == SELF_TEST_PATH {
        let port = session
            .client
            .tcp
            .local_addr()
            .map_or(0, |address| address.port());
        return Response::new(whole(format!("{SELF_TEST_ANSWER}{port}")));
    }
    let route = &session.route;
    let mut response = forward(session, request).await.unwrap_or_else(|failure| {
        if failure.status.is_server_error() {
            route.metrics.failures.inc();
            route.record.failed(&failure.message);
        } else {
            route.record.refused(&failure.message);
        }
        failure.to_response(route.port).map(whole)
    });
    if *route.closing.borrow() {
        response
            .headers_mut()
            .insert(header::CONNECTION, HeaderValue::from_static("close"));
    }
    response
}

async fn forward(session: &Session, request: http::Request<Incoming>) -> Result<Response, Failure> {
    let route = &session.route;
    let (
        http::request::Parts {
            method,
            uri,
            mut headers,
            ..
        },
        body,
    ) = request.into_parts();
    let host = headers.remove(header::HOST);
    headers::strip_inbound(&mut headers);
    // Only the path and query count. Nothing that a client sends chooses the destination.
    let target = uri.path_and_query().map_or("", |target| target.as_str());
    let relayed = target
        .strip_prefix(REALM_PREFIX)
        .filter(|rest| rest.starts_with('/'));
    let mut fetch = Fetch {
        route: route.clone(),
        pool: session.pool.clone(),
        request: upstream::Request {
            method,
            target: relayed.unwrap_or(target).to_owned(),
            headers,
        },
        to_realm: relayed.is_some(),
        landed: None,
    };
    let mut tally = Tally::begin(session, &fetch, uri.path());

    let mut upload = (!fetch.request.is_read() || !body.is_end_stream()).then(|| Upload {
        body,
        sent: route.metrics.request_bytes.clone(),
        started: false,
    });
    let answer = async {
        admit(&fetch, uri.path())?;
        fetch.send(fetch.deadline(), upload.as_mut()).await
    };
    let answer = answer.await;
    tally.answered(
        answer
            .as_ref()
            .map_or_else(|failure| failure.status, |answer| answer.status),
    );
    let upstream::Response {
        status,
        mut headers,
        body,
    } = answer?;
    route.record.answered();

    let plan = route.current();
    headers::strip_hop_by_hop(&mut headers);
    if Rewriter::concerns(&headers) {
        let rewriter = Rewriter {
            registry: &plan.registry.backend,
            realm: plan.realm.as_ref().map(|realm| &realm.backend),
            dialled: &rewrite::dialled(session.scheme, host.as_ref(), route.port, session.ipv6),
        };
        if let Some(path) = rewriter.apply(&mut headers) {
            route.record.set_token_path(path);
        }
    }

    let source = match Parallel::new(
        Transfer::new(fetch, status, &headers, body),
        plan.policy.parallel_ranges,
    ) {
        Ok(parallel) => Source::Parallel(parallel),
        Err(single) => Source::Single(single),
    };
    let frames = futures_util::stream::try_unfold(Pump { source, tally }, Pump::step);
    let mut response = Response::new(Either::Right(StreamBody::new(frames).boxed_unsync()));
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    Ok(response)
}

/// Refuses what must not be forwarded.
fn admit(fetch: &Fetch, path: &str) -> Result<(), Failure> {
    let upstream::Request { method, target, .. } = &fetch.request;
    if method == Method::CONNECT || !target.starts_with('/') {
        let problem = "this is a registry's address, not a proxy's; requests need a path";
        return Err(Failure::new(StatusCode::METHOD_NOT_ALLOWED, problem));
    }
    let plan = fetch.route.current();
    let peer = plan
        .realm
        .as_ref()
        .filter(|_| fetch.to_realm)
        .unwrap_or(&plan.registry);
    let pull_only = peer.backend.tls.files.identity.is_some() && !plan.policy.allow_push;
    let pulls =
        method.is_safe() || method == Method::POST && fetch.route.record.is_token_path(path);
    if pull_only && !pulls {
        // A POST outside the registry API may be for a token endpoint that this instance has not
        // been told of yet. After a 405, containerd asks for its token by GET.
        let status = if target.starts_with("/v2/") {
            StatusCode::FORBIDDEN
        } else {
            StatusCode::METHOD_NOT_ALLOWED
        };
        let problem = "the route is pull-only, because it lends its client certificate to \
                       everything on the node; set allowPush to change that";
        return Err(Failure::new(status, problem));
    }
    Ok(())
}

enum Source {
    Single(Box<Transfer>),
    Parallel(Box<Parallel>),
}

/// Moves a body to the client, one piece at a time.
struct Pump {
    source: Source,
    tally: Tally,
}

impl Pump {
    async fn step(mut self) -> io::Result<Option<(Frame<Bytes>, Self)>> {
        let remaining = match &self.source {
            Source::Single(transfer) => transfer.remaining(),
            Source::Parallel(parallel) => Some(parallel.remaining()),
        };
        if remaining.is_none_or(|left| left > ALWAYS_FITS) {
            self.tally.client.room().await;
        }
        let piece = match &mut self.source {
            Source::Single(transfer) => transfer.next().await,
            Source::Parallel(parallel) => parallel.next().await,
        };
        let route = &self.tally.route;
        match piece {
            Ok(Some(piece)) => {
                route.metrics.response_bytes.inc_by(piece.len() as u64);
                self.tally.bytes += piece.len() as u64;
                Ok(Some((Frame::data(piece), self)))
            }
            Ok(None) => Ok(None),
            Err(problem) => {
                route.metrics.failures.inc();
                route.record.failed(&problem);
                // hyper drops what it has not written when a body fails; let it write first.
                tokio::task::yield_now().await;
                self.tally.client.room().await;
                Err(io::Error::other(problem))
            }
        }
    }
}

/// Accounts for a request, however it ends.
struct Tally {
    route: Arc<Forwarder>,
    client: Arc<Client>,
    kind: &'static str,
    start: Instant,
    status: Option<StatusCode>,
    is_download: bool,
    bytes: u64,
    /// Method and path, for the access log. The query may hold a secret.
    access: Option<(Method, String)>,
}

impl Tally {
    fn begin(session: &Session, fetch: &Fetch, path: &str) -> Self {
        session.route.metrics.in_flight.inc();
        session.client.begin_request();
        let (kind, method) = (fetch.kind(), &fetch.request.method);
        let logged = tracing::enabled!(target: "access", tracing::Level::INFO);
        Self {
            route: session.route.clone(),
            client: session.client.clone(),
            kind: kind.label(),
            start: Instant::now(),
            status: None,
            is_download: kind == Kind::Blob && method == Method::GET,
            bytes: 0,
            access: logged.then(|| (method.clone(), path.to_owned())),
        }
    }

    fn answered(&mut self, status: StatusCode) {
        self.status = Some(status);
        self.route.metrics.count_request(self.kind, status.as_u16());
        self.route
            .metrics
            .first_byte
            .observe(self.start.elapsed().as_secs_f64());
    }
}

impl Drop for Tally {
    fn drop(&mut self) {
        let (metrics, seconds) = (&self.route.metrics, self.start.elapsed().as_secs_f64());
        metrics.in_flight.dec();
        self.client.end_request();
        if self.is_download && self.status.is_some_and(|status| status.is_success()) {
            metrics.blob_duration.observe(seconds);
        }
        if let Some((method, path)) = &self.access {
            let (route, status) = (self.route.port, self.status.map(|status| status.as_u16()));
            tracing::info!(target: "access", route, %method, path, status, bytes = self.bytes, seconds, "request");
        }
    }
}
