//! Handles one client request: finds its target, fetches the response, rewrites the response's
//! headers, and records what it says of the route's health.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt};
use http::{HeaderMap, HeaderValue, Method, StatusCode, header, request::Parts};
use tracing::debug;

use super::{
    body::Body,
    download::Download,
    fetch::{
        attempts::{RetryPolicy, is_busy},
        run::Fetch,
        transport::FetchedResponse,
    },
    protocol::{
        failure::Failure,
        headers,
        path::{ApiPath, RequestKind},
        relay::{CONFIGURED_TOKEN_SERVICE_PREFIX, RELAY_PREFIX, TokenServiceId},
        rewrite::{self, Rewriter},
        target::{Server, Target},
    },
    read_ahead::walker::{ManifestCopy, ManifestWalker},
    recorder::RequestRecorder,
    state::{
        health::{self, HealthVerdict},
        outage::Hold,
        read_ahead_store::StoredResponse,
        route::RouteState,
    },
};
use crate::{
    problem::Problem,
    route::Scheme,
    upstream::{self, Outgoing, Pool, Upload},
};

/// The largest form in a POST for a token. The form is held in memory so that it can be sent again.
/// It holds only credentials and scopes, so the limit is generous, and still bounds the memory.
const MAX_FORM_SIZE: usize = 64 << 10;
/// How long a client may take to send that form. A working client sends so little at once, so the
/// timeout only has to free the request of a client that has stalled.
const FORM_TIMEOUT: Duration = Duration::from_secs(60);

/// What the requests of one client connection share. `serve` makes a context for each connection,
/// and `doctor` makes one for its own requests.
pub struct ConnectionContext {
    pub route: Arc<RouteState>,
    /// The idle upstream connections that these requests may use.
    pub pool: Pool,
    /// Whether the client connected with TLS or in plain HTTP. Rewritten URLs use the same scheme.
    pub scheme: Scheme,
    /// Whether the client connected over IPv6.
    pub is_ipv6: bool,
}

/// The body of the response that [`handle`] returns, for `serve` to write to the client.
pub enum Content {
    /// A body that is already complete in memory.
    Whole(Bytes),
    /// A body that is still arriving from upstream.
    Streaming(Box<Download>),
}

/// Forwards one request, and returns the response for the client. A failure becomes an error
/// response. `upload` is the request's body, or `None` for a read without a body.
pub async fn handle(
    context: &ConnectionContext,
    request: Parts,
    upload: Option<Upload>,
) -> http::Response<Content> {
    let route = &context.route;
    let Parts {
        method,
        uri,
        mut headers,
        ..
    } = request;
    let host = headers.remove(header::HOST);
    headers::strip_inbound(&mut headers);
    // Only the path and query are used. Nothing that a client sends chooses the destination host.
    let path = uri.path_and_query().map_or("", |path| path.as_str());
    let destination = Destination::of(path);
    let kind = destination.kind(route);

    let mut recorder = RequestRecorder::begin(route, kind, &method, uri.path());
    if method == Method::GET
        && upload.is_none()
        && let Some(read_ahead) = route.read_ahead_store.take(path, &headers)
        && let Some(stored) = read_ahead.finish().await
    {
        return deliver_stored(stored, kind, recorder);
    }
    let mut request = Request {
        context,
        path,
        host,
        kind,
        hold: route.outages.hold_for(&method, path),
        fetch: Fetch {
            route: route.clone(),
            transport: context.pool.clone(),
            method,
            headers,
            form: Bytes::new(),
        },
    };
    let fetched = request.fetch(destination, upload).await;
    request.update_outages(&fetched);
    match fetched {
        Ok(Fetched { start, answer }) => request.deliver(start, answer, recorder),
        Err(failure) => {
            recorder.gave_up(&failure);
            error_response(&failure, route.port)
        }
    }
}

/// The client's response for a request that was read ahead.
fn deliver_stored(
    StoredResponse { headers, body }: StoredResponse,
    kind: RequestKind,
    mut recorder: RequestRecorder,
) -> http::Response<Content> {
    debug!("it has been read ahead");
    recorder.responded(StatusCode::OK);
    recorder.pass_when_complete(health::stage(kind, &Method::GET));
    recorder.sent(body.len());
    recorder.whole();
    let mut response = http::Response::new(Content::Whole(body));
    *response.headers_mut() = headers;
    response
}

fn error_response(failure: &Failure, port: u16) -> http::Response<Content> {
    failure
        .to_response(port)
        .map(|json| Content::Whole(json.into()))
}

/// Which of the route's servers a request is for, according to its path.
enum Destination<'a> {
    /// The registry or the configured token service.
    Known(Target),
    /// An advertised token service, which has yet to be looked up.
    Relayed {
        /// `None` if the id in the path is malformed.
        id: Option<TokenServiceId>,
        /// The query with its `?`, or empty.
        query: &'a str,
    },
}

impl<'a> Destination<'a> {
    fn of(path: &'a str) -> Self {
        if let Some(rest) = path.strip_prefix(RELAY_PREFIX) {
            let (id, query) = rest.split_at(rest.find('?').unwrap_or(rest.len()));
            let id = TokenServiceId::parse(id);
            return Self::Relayed { id, query };
        }
        Self::Known(match path.strip_prefix(CONFIGURED_TOKEN_SERVICE_PREFIX) {
            Some(rest) if rest.starts_with('/') => {
                Target::new(Server::ConfiguredTokenService, rest)
            }
            _ => Target::new(Server::Registry, path),
        })
    }

    /// The kind of the request. A path at the registry counts as a request for a token if a
    /// challenge has advertised that path.
    fn kind(&self, route: &RouteState) -> RequestKind {
        match self {
            Self::Known(target) if target.server == Server::Registry => {
                match ApiPath::of(&target.path).kind {
                    RequestKind::Other if route.token_services.contains(target) => {
                        RequestKind::Token
                    }
                    kind => kind,
                }
            }
            _ => RequestKind::Token,
        }
    }
}

/// One client request while it is being forwarded.
struct Request<'a> {
    context: &'a ConnectionContext,
    /// The path and query, as the client sent them.
    path: &'a str,
    /// The client's `Host` header, which is used only for rewriting URLs in the response.
    host: Option<HeaderValue>,
    kind: RequestKind,
    hold: Hold,
    fetch: Fetch<Pool>,
}

/// The result of a successful fetch.
struct Fetched {
    /// The target before any redirects, from which a broken body is resumed.
    start: Target,
    answer: FetchedResponse<upstream::Body>,
}

impl Request<'_> {
    fn retry_policy(&self) -> RetryPolicy {
        RetryPolicy::new(&self.context.route.snapshot().policy, self.hold)
    }

    /// Resolves `destination` and runs the fetch loop. The form of a POST for a token is first read
    /// into memory, so that the POST can be retried like a read.
    async fn fetch(
        &mut self,
        destination: Destination<'_>,
        upload: Option<Upload>,
    ) -> Result<Fetched, Failure> {
        let route = &self.context.route;
        let start = match destination {
            Destination::Known(target) => target,
            Destination::Relayed { id, query } => {
                let service = Box::pin(self.token_service(id)).await?;
                Target::new(service.server, service.path + query)
            }
        };
        let is_token_request =
            self.kind == RequestKind::Token && route.token_services.contains(&start);
        let upload = match upload {
            Some(upload) if is_token_request && self.fetch.method == Method::POST => {
                self.fetch.form = Box::pin(read_form(count_upload_bytes(upload, route))).await?;
                self.fetch.headers.remove(header::EXPECT);
                None
            }
            upload => upload.map(|upload| count_upload_bytes(upload, route)),
        };
        let answer = self.fetch.run(&start, self.retry_policy(), upload).await?;
        Ok(Fetched { start, answer })
    }

    /// The advertised token service that `id` identifies. If this instance does not know the
    /// service, it repeats the challenged request without credentials, to see the challenge itself.
    async fn token_service(&self, id: Option<TokenServiceId>) -> Result<Target, Failure> {
        let route = &self.context.route;
        let unknown = || {
            let cause = "the registry advertises no such token service";
            Failure::new(
                StatusCode::NOT_FOUND,
                Problem::new(cause, "start the pull again"),
            )
        };
        let id = id.ok_or_else(unknown)?;
        if let Some(service) = route.token_services.find(&id) {
            return Ok(service);
        }
        debug!("asking the registry for a challenge that another instance has passed on");
        let anonymous = Fetch {
            method: Method::GET,
            headers: HeaderMap::new(),
            ..self.fetch.clone()
        };
        let request_path = Target::new(Server::Registry, &*id.challenged_path);
        let mut answer = anonymous
            .run(&request_path, self.retry_policy(), None)
            .await?;
        self.rewrite(&mut answer)?;
        route.token_services.find(&id).ok_or_else(unknown)
    }

    /// Tells the outage tracker whether the request was served or found no server. A failure other
    /// than a 503 shows neither.
    fn update_outages(&self, fetched: &Result<Fetched, Failure>) {
        let outages = &self.context.route.outages;
        match fetched {
            Ok(Fetched { answer, .. }) if !is_busy(answer.response.status) => {
                outages.record_served();
            }
            Err(failure) if failure.status != StatusCode::SERVICE_UNAVAILABLE => {}
            _ => outages.record_gave_up(&self.fetch.method, self.path, self.hold),
        }
    }

    /// Prepares a response's headers for the client, and remembers any token services that the
    /// registry advertises in them.
    fn rewrite(&self, answer: &mut FetchedResponse<upstream::Body>) -> Result<(), Failure> {
        let headers = &mut answer.response.headers;
        headers::strip_hop_by_hop(headers);
        if !Rewriter::applies_to(headers) {
            return Ok(());
        }
        let ConnectionContext {
            route,
            scheme,
            is_ipv6,
            ..
        } = self.context;
        let snapshot = route.snapshot();
        let rewriter = Rewriter {
            names: snapshot.names(),
            dialled: &rewrite::dialled_origin(*scheme, self.host.as_ref(), route.port, *is_ipv6),
            relays_token_services: snapshot.policy.follow_redirects,
            requires_tls: snapshot.names().scheme_of(&answer.target.server) == Scheme::Https
                && !snapshot.policy.allow_http_redirects,
            request_path: self.path,
        };
        let token_services = rewriter.apply(headers).map_err(Failure::bad_gateway)?;
        if answer.target.server.is_registry() {
            for service in &token_services {
                debug!("tokens come from {}", service.server);
                route.token_services.remember(service);
            }
        }
        Ok(())
    }

    /// Turns the upstream response into the client's response. Also records the health verdict, and
    /// starts reading ahead after a manifest.
    fn deliver(
        self,
        start: Target,
        mut answer: FetchedResponse<upstream::Body>,
        mut recorder: RequestRecorder,
    ) -> http::Response<Content> {
        let route = &self.context.route;
        if let Err(failure) = self.rewrite(&mut answer) {
            recorder.gave_up(&failure);
            return error_response(&failure, route.port);
        }
        let status = answer.response.status;
        recorder.responded(status);
        let (method, server) = (&self.fetch.method, &answer.target.server);
        match health::judge(self.kind, method, server, status, &answer.response.headers) {
            HealthVerdict::Passed(stage) => recorder.pass_when_complete(stage),
            HealthVerdict::Failed(problem) => recorder.failed(&problem),
            HealthVerdict::FailedAtOtherHost(problem) => {
                recorder.failed(&problem);
                let mut response = error_response(&Failure::new(status, problem), route.port);
                if let Some(delay) = answer.response.headers.remove(header::RETRY_AFTER) {
                    response.headers_mut().insert(header::RETRY_AFTER, delay);
                }
                return response;
            }
        }
        if self.kind == RequestKind::Manifest && status.is_success() {
            route
                .health
                .set_path_prefix(ApiPath::of(&start.path).prefix);
        }

        let reads_ahead = self.kind == RequestKind::Manifest
            && status == StatusCode::OK
            && route.snapshot().policy.read_ahead;
        let mut walker = None;
        match self.fetch.method {
            Method::HEAD if reads_ahead => {
                ManifestWalker::new(&self.fetch, self.path).after_head(&answer.response.headers);
            }
            Method::GET if reads_ahead => {
                walker = Some(ManifestWalker::new(&self.fetch, self.path));
            }
            _ => {}
        }

        let reason = answer.response.reason.take();
        let (headers, content) = if let Some(whole) = answer.response.body.take_whole() {
            recorder.sent(whole.len());
            recorder.whole();
            if let Some(walker) = walker {
                walker.after_document(&whole);
            }
            (answer.response.headers, Content::Whole(whole))
        } else {
            let (headers, body) = Body::new(self.fetch, start, answer);
            (
                headers,
                Content::Streaming(Box::new(Download::new(
                    body,
                    recorder,
                    walker.and_then(ManifestCopy::new),
                ))),
            )
        };
        let mut response = http::Response::new(content);
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        if let Some(reason) = reason {
            response.extensions_mut().insert(reason);
        }
        response
    }
}

/// Wraps `upload`, so that its bytes count in the route's metrics as they pass.
fn count_upload_bytes(upload: Upload, route: &RouteState) -> Upload {
    let counter = route.metrics.request_bytes.clone();
    let count = move |piece: &Outgoing| _ = counter.inc_by(piece.len() as u64);
    Upload {
        pieces: upload.pieces.inspect_ok(count).boxed(),
        ..upload
    }
}

/// Reads the body of a POST for a token into memory, within [`MAX_FORM_SIZE`] and [`FORM_TIMEOUT`].
async fn read_form(mut upload: Upload) -> Result<Bytes, Failure> {
    let refuse = |status, why: &str| {
        let cause = format!("a request for a token {why}");
        Failure::new(status, Problem::caused_by(cause))
    };
    let read = async {
        let mut form = Vec::new();
        while let Some(piece) = upload.pieces.next().await {
            let Ok(Outgoing::Bytes(piece)) = piece else {
                return Err(refuse(StatusCode::BAD_REQUEST, "ended early"));
            };
            form.extend(piece);
            if form.len() > MAX_FORM_SIZE {
                return Err(refuse(StatusCode::PAYLOAD_TOO_LARGE, "exceeds 64 KiB"));
            }
        }
        Ok(form.into())
    };
    let read = tokio::time::timeout(FORM_TIMEOUT, read).await;
    read.map_err(|_| refuse(StatusCode::REQUEST_TIMEOUT, "stalled"))?
}
