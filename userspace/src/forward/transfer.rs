//! A body that outlives its upstream connection: when that breaks or stalls, the rest is fetched by
//! `Range`, and the reader never knows.

use std::{io, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use tokio::time::Instant;

use super::{
    fetch::{Backoff, DIGEST, Fetch},
    headers,
    range::{Mismatch, Span},
    request::Kind,
};
use crate::upstream::{Body, Response, chunked::take};

/// How many resumes in a row may yield no new byte.
const MAX_FRUITLESS: u32 = 5;

/// What must be the same for two responses to be parts of one body.
#[derive(Clone, PartialEq)]
struct Identity {
    encoding: Option<HeaderValue>,
    /// Of a manifest, whose tag may move. A blob's digest is in its path.
    digest: Option<HeaderValue>,
}

impl Identity {
    fn of(kind: Kind, headers: &HeaderMap) -> Self {
        let get = |name| headers.get(name).cloned();
        let digest = get(DIGEST).filter(|_| kind == Kind::Manifest);
        Self {
            encoding: get(header::CONTENT_ENCODING),
            digest,
        }
    }
}

pub struct Transfer {
    fetch: Fetch,
    body: Option<Body>,
    /// What is still owed. `None` if this body cannot be resumed.
    pub span: Option<Span>,
    identity: Identity,
    /// How many of the body's next bytes were delivered from an earlier one.
    skip: u64,
    fruitless: u32,
    stall: Duration,
}

impl Transfer {
    pub fn new(mut fetch: Fetch, status: StatusCode, headers: &HeaderMap, body: Body) -> Self {
        let identity = Identity::of(fetch.kind(), headers);
        let fixed = fetch.kind() == Kind::Blob || identity.digest.is_some();
        // An encoding without a length is made on the fly, and differently each time.
        let stable = identity.encoding.is_none() || body.remaining().is_some();
        let span = Span::of(status, headers, body.remaining()).ok();
        let span = span.filter(|_| fetch.request.method == Method::GET && fixed && stable);
        headers::remove_where(&mut fetch.request.headers, headers::is_conditional);
        let stall = fetch.route.plan.borrow().policy.stall_timeout;
        Self {
            fetch,
            body: Some(body),
            span,
            identity,
            skip: 0,
            fruitless: 0,
            stall,
        }
    }

    /// A transfer of bytes `next..end` of the same object, which has no connection yet.
    pub fn part(&self, next: u64, end: u64) -> Self {
        Self {
            fetch: self.fetch.clone(),
            body: None,
            span: self.span.map(|span| Span {
                next,
                end: Some(end),
                ..span
            }),
            identity: self.identity.clone(),
            skip: 0,
            fruitless: 0,
            stall: self.stall,
        }
    }

    pub fn remaining(&self) -> Option<u64> {
        self.span
            .map_or_else(|| self.body.as_ref()?.remaining(), |span| span.remaining())
    }

    /// The next piece, or why the body has to end short.
    pub async fn next(&mut self) -> Result<Option<Bytes>, String> {
        while self.span.is_none_or(|span| span.remaining() != Some(0)) {
            let Some(body) = &mut self.body else {
                Box::pin(self.open()).await?;
                continue;
            };
            let cause = match (body.next(self.stall).await, &mut self.span) {
                (Ok(piece), None) => return Ok(piece),
                (Ok(Some(mut piece)), Some(span)) => {
                    self.skip -= take(&mut piece, self.skip).len() as u64;
                    let piece = take(&mut piece, span.remaining().unwrap_or(u64::MAX));
                    if piece.is_empty() {
                        continue;
                    }
                    span.next += piece.len() as u64;
                    self.fruitless = 0;
                    return Ok(Some(piece));
                }
                (Ok(None), Some(span)) if span.end.is_none() && self.skip == 0 => break,
                (Ok(None), _) => io::ErrorKind::UnexpectedEof.into(),
                (Err(error), _) => error,
            };
            Box::pin(self.resume(cause)).await?;
        }
        Ok(None)
    }

    async fn resume(&mut self, cause: io::Error) -> Result<(), String> {
        self.body = None;
        let what = match cause.kind() {
            io::ErrorKind::TimedOut => {
                format!("stalled for {}", humantime::format_duration(self.stall))
            }
            _ => format!("broke ({cause})"),
        };
        let Some(Span { next, .. }) = self.span else {
            return Err(format!(
                "a response {what}, and only blobs and manifests can be resumed"
            ));
        };
        let event = format!("a {} {what} at byte {next}", self.fetch.kind().label());
        self.fruitless += 1;
        if self.fruitless > MAX_FRUITLESS {
            return Err(format!(
                "{event}, and {MAX_FRUITLESS} attempts to resume it got no further"
            ));
        }
        self.open()
            .await
            .map_err(|why| format!("{event} and cannot be resumed: {why}"))?;
        self.fetch.route.metrics.resumes.inc();
        self.fetch
            .route
            .record
            .warn(&format!("{event} and was resumed"));
        Ok(())
    }

    /// Gets a connection that continues the span. Returns whether the server honoured the range.
    pub async fn open(&mut self) -> Result<bool, String> {
        let Some(span) = &mut self.span else {
            return Err("it has no known range".into());
        };
        let range = HeaderValue::try_from(span.to_range()).map_err(|error| error.to_string())?;
        self.fetch.request.headers.insert(header::RANGE, range);

        let (deadline, mut backoff) = (self.fetch.deadline(), Backoff::default());
        // A part goes straight to storage while that URL holds, since the client's token may not. A
        // resume goes through the registry, which may know a better place.
        let shortcut = match self.fetch.landed.as_ref().filter(|_| self.fruitless == 0) {
            Some(hop) => self.fetch.send_to(hop, deadline).await.ok(),
            None => None,
        };
        let mut shortcut = shortcut.filter(|response| response.status.is_success());
        let Response {
            status,
            headers,
            body,
        } = loop {
            if let Some(response) = shortcut.take() {
                break response;
            }
            let response = self
                .fetch
                .send(deadline, None)
                .await
                .map_err(|failure| failure.message)?;
            let status = response.status;
            if !status.is_server_error() && status != StatusCode::TOO_MANY_REQUESTS {
                break response;
            }
            drop(response);
            backoff.wait(deadline).await;
            if Instant::now() >= deadline {
                return Err(Mismatch::Status(status).to_string());
            }
        };
        if status == StatusCode::RANGE_NOT_SATISFIABLE && span.is_ended_by(&headers) {
            span.end = Some(span.next);
            return Ok(true);
        }
        let offered =
            Span::of(status, &headers, body.remaining()).map_err(|error| error.to_string())?;
        if Identity::of(self.fetch.kind(), &headers) != self.identity {
            return Err("its digest or encoding changed".into());
        }
        self.skip = span
            .continue_with(offered)
            .map_err(|error| error.to_string())?;
        self.body = Some(body);
        Ok(status == StatusCode::PARTIAL_CONTENT)
    }
}
