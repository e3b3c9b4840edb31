//! Gets a response for a request: holds it while the server is away, and follows blob redirects.

use std::{sync::Arc, time::Duration};

use http::header;
use tokio::time::{Instant, sleep_until};

use super::{
    Forwarder,
    failure::Failure,
    headers,
    redirect::{Hop, MAX_HOPS},
    request::Kind,
};
use crate::upstream::{self, Call, Pool, Request, Response, Upload};

#[derive(Clone)]
pub struct Fetch {
    pub route: Arc<Forwarder>,
    pub pool: Pool,
    pub request: Request,
    /// Whether it is for the route's `realm` rather than its registry.
    pub to_realm: bool,
    /// Where redirects last led.
    pub landed: Option<Box<Hop>>,
}

impl Fetch {
    pub fn deadline(&self) -> Instant {
        Instant::now() + self.route.plan.borrow().policy.hold_timeout
    }

    pub fn kind(&self) -> Kind<'_> {
        let path = self.request.target.split('?').next().unwrap_or("");
        match Kind::of(path) {
            _ if self.to_realm => Kind::Token,
            Kind::Other if self.route.record.is_token_path(path) => Kind::Token,
            kind => kind,
        }
    }

    pub async fn send(
        &mut self,
        deadline: Instant,
        mut upload: Option<&mut Upload>,
    ) -> Result<Response, Failure> {
        let route = self.route.clone();
        let metrics = &route.metrics;
        let mut changes = self.route.plan.subscribe();
        let mut backoff = Backoff::default();
        loop {
            let error = match self.follow(deadline, upload.as_deref_mut()).await {
                Ok((response, landed)) => {
                    self.landed = landed.map(Box::new);
                    return Ok(response);
                }
                Err(error) => error,
            };
            let mendable = matches!(
                error.kind,
                upstream::Kind::Unreachable | upstream::Kind::Interrupted
            );
            if !mendable || upload.as_ref().is_some_and(|upload| upload.started) {
                return Err(error.into());
            }
            if backoff.is_fresh() {
                metrics.held.inc();
            }
            tokio::select! {
                () = backoff.wait(deadline) => {}
                // New endpoints are worth trying at once.
                _ = changes.changed() => {}
            }
            if Instant::now() >= deadline {
                return Err(error.into());
            }
            metrics.retries.inc();
        }
    }

    /// One attempt, from the registry to wherever it redirects. Each attempt starts there anew,
    /// because storage URLs expire.
    async fn follow(
        &self,
        deadline: Instant,
        upload: Option<&mut Upload>,
    ) -> Result<(Response, Option<Hop>), upstream::Error> {
        let permanent = |problem: String| upstream::Error::new(upstream::Kind::Permanent, problem);
        let (plan, kind) = (self.route.current(), self.kind());
        let first = Call {
            pool: &self.pool,
            peer: match &plan.realm {
                Some(realm) if self.to_realm => realm,
                None if self.to_realm => return Err(permanent("the route has no `realm`".into())),
                _ => &plan.registry,
            },
            request: &self.request,
            // An upload's state may be known to one replica only. It has no id before its first
            // response, so its repository stands in.
            pin: if let Kind::Upload { repository } = kind {
                Some(repository)
            } else {
                None
            },
            deadline,
            retries: &self.route.metrics.retries,
        };
        let follows = kind == Kind::Blob && upload.is_none() && plan.policy.follow_redirects;
        let mut response = first.send(upload).await?;

        let mut hop = None;
        for count in 0..=MAX_HOPS {
            let moved = follows && matches!(response.status.as_u16(), 301..=303 | 307 | 308);
            let Some(location) = response.headers.get(header::LOCATION).filter(|_| moved) else {
                if matches!(
                    hop,
                    Some(Hop {
                        origin: Some(_),
                        ..
                    })
                ) {
                    // The client would answer a challenge from storage with the registry's login.
                    response.headers.remove(header::WWW_AUTHENTICATE);
                    response.headers.remove(header::SET_COOKIE);
                }
                return Ok((response, hop));
            };
            if count == MAX_HOPS {
                break;
            }
            let from = hop.unwrap_or_else(|| Hop {
                origin: None,
                target: self.request.target.clone(),
            });
            let to = from
                .follow(
                    location.as_bytes(),
                    &plan.registry.backend,
                    plan.policy.allow_http_redirects,
                )
                .map_err(|error| permanent(error.to_string()))?;
            let digest = response.headers.remove(DIGEST);
            drop(response);

            response = Box::pin(self.send_to(&to, deadline)).await?;
            if let Some(digest) = digest {
                response.headers.entry(DIGEST).or_insert(digest);
            }
            hop = Some(to);
        }
        Err(permanent(format!(
            "a blob was redirected more than {MAX_HOPS} times"
        )))
    }

    pub async fn send_to(&self, hop: &Hop, deadline: Instant) -> Result<Response, upstream::Error> {
        let plan = self.route.current();
        let foreign = hop
            .origin
            .clone()
            .map(|origin| plan.registry.foreign(origin, &plan.policy.proxy));
        let request = &Request {
            method: self.request.method.clone(),
            target: hop.target.clone(),
            headers: match foreign {
                Some(_) => headers::for_other_origin(&self.request.headers),
                None => self.request.headers.clone(),
            },
        };
        let (peer, retries) = (
            foreign.as_ref().unwrap_or(&plan.registry),
            &self.route.metrics.retries,
        );
        Call {
            pool: &self.pool,
            peer,
            request,
            pin: None,
            deadline,
            retries,
        }
        .send(None)
        .await
    }
}

pub const DIGEST: http::HeaderName = http::HeaderName::from_static("docker-content-digest");

/// Pauses that double from 25 ms to half a second. Someone is waiting, so they stay short.
#[derive(Default)]
pub struct Backoff(Duration);

impl Backoff {
    fn is_fresh(&self) -> bool {
        self.0.is_zero()
    }

    pub fn wait(&mut self, deadline: Instant) -> tokio::time::Sleep {
        self.0 = (self.0 * 2).clamp(Duration::from_millis(25), Duration::from_millis(500));
        // An attempt with no time left would only replace the real cause with a timeout.
        let wake = Instant::now() + self.0;
        sleep_until(if wake + Duration::from_millis(100) < deadline {
            wake
        } else {
            deadline
        })
    }
}
