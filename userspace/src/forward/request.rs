//! Answers one request: finds its target, fetches, judges and rewrites the answer.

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
        transport::Answer,
    },
    protocol::{
        failure::Failure,
        headers,
        path::{ApiPath, RequestKind},
        relay::{REALM_PREFIX, RELAY_PREFIX, TokenServiceId},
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

/// The limits for the form of a POST for a token.
const MAX_FORM: usize = 64 << 10;
const FORM_TIMEOUT: Duration = Duration::from_secs(60);

/// What the requests of one client connection share.
pub struct Context {
    pub route: Arc<RouteState>,
    pub pool: Pool,
    /// How the client came in.
    pub scheme: Scheme,
    pub is_ipv6: bool,
}

pub enum Content {
    Whole(Bytes),
    Streaming(Box<Download>),
}

/// `upload` is the request's body, unless it is a read without one.
pub async fn answer(
    context: &Context,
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
    // Only the path and query count. Nothing that a client sends chooses the destination.
    let path = uri.path_and_query().map_or("", |path| path.as_str());
    let destination = Destination::of(path);
    let kind = destination.kind(route);

    let mut recorder = RequestRecorder::begin(route, kind, &method, uri.path());
    if method == Method::GET
        && upload.is_none()
        && let Some(reading) = route.read_ahead_store.take(path, &headers)
        && let Some(stored) = reading.finish().await
    {
        return deliver_stored(stored, kind, recorder);
    }
    let mut request = Request {
        context,
        path,
        host,
        kind,
        hold: route.outages.for_request(&method, path),
        fetch: Fetch {
            route: route.clone(),
            transport: context.pool.clone(),
            method,
            headers,
            form: Bytes::new(),
        },
    };
    let fetched = request.fetch(destination, upload).await;
    request.note_hold(&fetched);
    match fetched {
        Ok((start, answer)) => request.deliver(start, answer, recorder),
        Err(failure) => {
            recorder.gave_up(&failure);
            own_answer(&failure, route.port)
        }
    }
}

fn deliver_stored(
    StoredResponse { headers, body }: StoredResponse,
    kind: RequestKind,
    mut recorder: RequestRecorder,
) -> http::Response<Content> {
    debug!("it has been read ahead");
    recorder.answered(StatusCode::OK);
    recorder.passes_when_whole(health::stage(kind, &Method::GET));
    recorder.sent(body.len());
    recorder.whole();
    let mut response = http::Response::new(Content::Whole(body));
    *response.headers_mut() = headers;
    response
}

fn own_answer(failure: &Failure, port: u16) -> http::Response<Content> {
    failure
        .to_response(port)
        .map(|json| Content::Whole(json.into()))
}

/// Where a request's path says that it goes.
enum Destination<'a> {
    Own(Target),
    Relay {
        id: Option<TokenServiceId>,
        query: &'a str,
    },
}

impl<'a> Destination<'a> {
    fn of(path: &'a str) -> Self {
        if let Some(rest) = path.strip_prefix(RELAY_PREFIX) {
            let (id, query) = rest.split_at(rest.find('?').unwrap_or(rest.len()));
            let id = TokenServiceId::parse(id);
            return Self::Relay { id, query };
        }
        Self::Own(match path.strip_prefix(REALM_PREFIX) {
            Some(rest) if rest.starts_with('/') => Target::new(Server::Realm, rest),
            _ => Target::new(Server::Registry, path),
        })
    }

    fn kind(&self, route: &RouteState) -> RequestKind {
        match self {
            Self::Own(target) if target.server == Server::Registry => {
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

struct Request<'a> {
    context: &'a Context,
    /// As the client sent it, with the query.
    path: &'a str,
    host: Option<HeaderValue>,
    kind: RequestKind,
    hold: Hold,
    fetch: Fetch<Pool>,
}

type Fetched = Result<(Target, Answer<upstream::Body>), Failure>;

impl Request<'_> {
    fn retry_policy(&self) -> RetryPolicy {
        RetryPolicy::new(&self.context.route.snapshot().policy, self.hold)
    }

    async fn fetch(&mut self, destination: Destination<'_>, upload: Option<Upload>) -> Fetched {
        let route = &self.context.route;
        let start = match destination {
            Destination::Own(target) => target,
            Destination::Relay { id, query } => {
                let service = Box::pin(self.token_service(id)).await?;
                Target::new(service.server, service.path + query)
            }
        };
        let asks_for_token =
            self.kind == RequestKind::Token && route.token_services.contains(&start);
        let upload = match upload {
            Some(upload) if asks_for_token && self.fetch.method == Method::POST => {
                self.fetch.form = Box::pin(read_form(counted(upload, route))).await?;
                self.fetch.headers.remove(header::EXPECT);
                None
            }
            upload => upload.map(|upload| counted(upload, route)),
        };
        let answer = self.fetch.run(&start, self.retry_policy(), upload).await?;
        Ok((start, answer))
    }

    /// The token service that a relay's id stands for.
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
        let source = Target::new(Server::Registry, &*id.source);
        let mut answer = anonymous.run(&source, self.retry_policy(), None).await?;
        self.rewrite(&mut answer)?;
        route.token_services.find(&id).ok_or_else(unknown)
    }

    fn note_hold(&self, fetched: &Fetched) {
        let outages = &self.context.route.outages;
        match fetched {
            Ok((_, answer)) if !is_busy(answer.response.status) => outages.served(),
            Err(failure) if failure.status != StatusCode::SERVICE_UNAVAILABLE => {}
            _ => outages.gave_up(&self.fetch.method, self.path, self.hold),
        }
    }

    fn rewrite(&self, answer: &mut Answer<upstream::Body>) -> Result<(), Failure> {
        let headers = &mut answer.response.headers;
        headers::strip_hop_by_hop(headers);
        if !Rewriter::concerns(headers) {
            return Ok(());
        }
        let Context {
            route,
            scheme,
            is_ipv6,
            ..
        } = self.context;
        let snapshot = route.snapshot();
        let rewriter = Rewriter {
            names: snapshot.names(),
            dialled: &rewrite::dialled(*scheme, self.host.as_ref(), route.port, *is_ipv6),
            relays: snapshot.policy.follow_redirects,
            challenged: self.path,
        };
        let token_services = rewriter.apply(headers).map_err(Failure::bad_gateway)?;
        if answer.target.server.is_registry() {
            for realm in &token_services {
                debug!("tokens come from {}", realm.server);
                route.token_services.remember(realm);
            }
        }
        Ok(())
    }

    fn deliver(
        self,
        start: Target,
        mut answer: Answer<upstream::Body>,
        mut recorder: RequestRecorder,
    ) -> http::Response<Content> {
        let route = &self.context.route;
        if let Err(failure) = self.rewrite(&mut answer) {
            recorder.gave_up(&failure);
            return own_answer(&failure, route.port);
        }
        let status = answer.response.status;
        recorder.answered(status);
        let (method, server) = (&self.fetch.method, &answer.target.server);
        match health::judge(self.kind, method, server, status, &answer.response.headers) {
            HealthVerdict::Passed(stage) => recorder.passes_when_whole(stage),
            HealthVerdict::Failed(problem) => recorder.failed(&problem),
            HealthVerdict::RefusedElsewhere(problem) => {
                recorder.failed(&problem);
                let mut response = own_answer(&Failure::new(status, problem), route.port);
                if let Some(delay) = answer.response.headers.remove(header::RETRY_AFTER) {
                    response.headers_mut().insert(header::RETRY_AFTER, delay);
                }
                return response;
            }
        }
        if self.kind == RequestKind::Manifest && status.is_success() {
            route
                .health
                .saw_path_prefix(ApiPath::of(&start.path).prefix);
        }

        let is_followed = self.kind == RequestKind::Manifest
            && status == StatusCode::OK
            && route.snapshot().policy.read_ahead;
        let mut walker = None;
        match self.fetch.method {
            Method::HEAD if is_followed => {
                ManifestWalker::new(&self.fetch, self.path).after_head(&answer.response.headers);
            }
            Method::GET if is_followed => {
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

fn counted(upload: Upload, route: &RouteState) -> Upload {
    let counter = route.metrics.request_bytes.clone();
    let count = move |piece: &Outgoing| _ = counter.inc_by(piece.len() as u64);
    Upload {
        pieces: upload.pieces.inspect_ok(count).boxed(),
        ..upload
    }
}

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
            if form.len() > MAX_FORM {
                return Err(refuse(StatusCode::PAYLOAD_TOO_LARGE, "exceeds 64 KiB"));
            }
        }
        Ok(form.into())
    };
    let read = tokio::time::timeout(FORM_TIMEOUT, read).await;
    read.map_err(|_| refuse(StatusCode::REQUEST_TIMEOUT, "stalled"))?
}
