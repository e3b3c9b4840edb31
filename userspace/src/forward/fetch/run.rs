//! The one loop that gets a response: for a client's request, a resume, a parallel part or a read ahead.
//!
//! It does what [`retry::next`] decides, and writes what comes of that into the [`Attempts`].

use std::{
    future::ready,
    sync::Arc,
    task::Poll,
    time::{Duration, SystemTime},
};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, StatusCode, header};
use tokio::{
    sync::watch,
    time::{Instant, sleep_until},
};
use tracing::debug;

use super::{
    admit::admit,
    attempts::{AttemptState, Attempts, RetryPolicy},
    retry::{self, Decision, Outcome},
    transport::{Answer, Attempt, Sender, Transport},
};
use crate::{
    forward::{
        protocol::{
            failure::Failure,
            headers::{self, DIGEST},
            path::without_query,
            target::{Target, is_redirect},
        },
        state::{affinity::Affinity, route::RouteState, snapshot::RouteSnapshot},
    },
    problem::Problem,
    upstream::{self, Address, Error, ErrorKind, Freshness, Peer, Response, Upload},
};

/// An upload cannot be repeated, so it takes only a connection that has just proved to be alive. No
/// server's idle timeout is as short.
const JUST_USED: Duration = Duration::from_millis(500);

/// A request, less its target and any body that streams.
#[derive(Clone)]
pub struct Fetch<T> {
    pub route: Arc<RouteState>,
    pub transport: T,
    pub method: Method,
    pub headers: HeaderMap,
    /// The form of a POST for a token, which is held in memory so that it can be repeated.
    pub form: Bytes,
}

impl<T> Fetch<T> {
    /// What is sent to `target`, whose server may see these `headers`.
    fn request<'a>(&'a self, target: &'a Target, headers: &'a HeaderMap) -> upstream::Request<'a> {
        let method = self.method_at(target);
        upstream::Request {
            method,
            target: &target.path,
            host: target.host.as_deref(),
            headers,
            body: if method == Method::POST {
                &self.form
            } else {
                &[]
            },
        }
    }

    fn method_at(&self, target: &Target) -> &Method {
        if target.becomes_get && self.method == Method::POST {
            &Method::GET
        } else {
            &self.method
        }
    }
}

impl<T: Transport> Fetch<T> {
    /// With an `upload`, the request is sent once at most, and whatever answers it is final.
    pub async fn run(
        &self,
        start: &Target,
        retry_policy: RetryPolicy,
        upload: Option<Upload>,
    ) -> Result<Answer<T::Body>, Failure> {
        let mut snapshots = self.route.snapshots.subscribe();
        let snapshot = snapshots.borrow_and_update().clone();
        let retry_policy = match Affinity::of(&self.method, start, &snapshot.registry) {
            Affinity::Write(_) => retry_policy.pinned(),
            _ => retry_policy,
        };
        let server = start.server.clone();
        let mut run = Run {
            fetch: self,
            start,
            target: start.clone(),
            peer: snapshot.registry.clone(),
            snapshot,
            snapshots,
            attempts: Attempts::new(server, retry_policy, Instant::now(), fastrand::Rng::new()),
            running: Running::new(),
            may_reuse: true,
            upload,

            answer: None,
            digest: None,
            next_try_is_retry: false,
            was_held: false,
        };
        run.look_up().await?;
        run.finish().await
    }
}

/// One run of a fetch.
struct Run<'a, T: Transport> {
    fetch: &'a Fetch<T>,
    start: &'a Target,
    target: Target,
    snapshots: watch::Receiver<Arc<RouteSnapshot>>,
    /// The snapshot of the route under which attempts are made, and the target's peer in it.
    snapshot: Arc<RouteSnapshot>,
    peer: Arc<Peer>,
    attempts: Attempts,
    running: Running<T>,
    upload: Option<Upload>,

    /// The latest answer that was no redirect.
    answer: Option<Answer<T::Body>>,
    /// What a redirect said of the content. Storage does not know it.
    digest: Option<HeaderValue>,
    may_reuse: bool,
    next_try_is_retry: bool,
    was_held: bool,
}

impl<T: Transport> Run<'_, T> {
    async fn finish(&mut self) -> Result<Answer<T::Body>, Failure> {
        let mut outcome = Outcome::NoAnswer;
        loop {
            let now = Instant::now();
            let decision = retry::next(outcome, &self.attempts, now);
            outcome = Outcome::NoAnswer;
            match decision {
                Decision::Deliver => {
                    return self
                        .answer
                        .take()
                        .ok_or_else(|| self.failure(self.attempts.error()));
                }
                Decision::Fail(error) => return Err(self.failure(error)),
                Decision::Follow(address, target) => {
                    debug!("following a redirect to {}", target.server);
                    self.attempts
                        .redirected(address, target.server.clone(), now);
                    self.target = target;
                    self.next_try_is_retry = false;
                    self.look_up().await?;
                }
                Decision::StartOver => {
                    debug!("asking {} for a new redirect", self.start.server);
                    self.attempts.start_over(self.start.server.clone(), now);
                    self.return_to_start();
                    self.look_up().await?;
                }
                Decision::NextAddress(address) => self.try_address(address, now),
                Decision::WaitUntil(wake) => match self.wait(wake).await {
                    Some((address, Ok(Finished::Connected(connection)))) => {
                        if let Some(upload) = self.upload.take() {
                            return Box::pin(self.send_once(address, connection, upload)).await;
                        }
                        self.ask(address, connection, false);
                    }
                    Some((address, Ok(Finished::Answered(response)))) => {
                        outcome = self.answered(address, response)?;
                    }
                    Some((address, Err(error))) => self.failed(address, error),
                    None => {
                        self.time_out_attempts();
                        self.look_up().await?;
                    }
                },
            }
        }
    }

    /// Takes a new snapshot of the route, is admitted under it, and finds the target's addresses.
    async fn look_up(&mut self) -> Result<(), Failure> {
        let found = loop {
            self.take_snapshot()?;
            let is_in_trouble =
                self.attempts.has_setbacks() || self.attempts.tries().next().is_some();
            let freshness = if is_in_trouble && self.attempts.asked().next().is_none() {
                Freshness::Urgent
            } else {
                Freshness::Routine
            };
            let deadline = self.attempts.connect_deadline(Instant::now());
            tokio::select! {
                biased;
                found = self.fetch.transport.addresses(&self.peer, freshness) => break found,
                _ = self.snapshots.changed() => {}
                () = sleep_until(deadline) => break Err(self.peer.lookup_timed_out()),
            }
        };
        match found {
            Ok(addresses) => self.take_addresses(addresses),
            Err(error) if error.kind == ErrorKind::Permanent => return Err(self.failure(error)),
            Err(error) => self.attempts.found_none(error),
        }
        // DNS often names only some of a host's addresses, so one that it leaves out has not left.
        if self.peer.backend.service.is_some() {
            self.attempts.drop_departed(Instant::now());
        }
        self.cancel_unwanted();
        Ok(())
    }

    fn take_snapshot(&mut self) -> Result<(), Failure> {
        let snapshot = self.snapshots.borrow_and_update().clone();
        if !Arc::ptr_eq(&snapshot, &self.snapshot)
            && snapshot.has_moved(&self.start.server, &self.snapshot)
        {
            debug!("the route has changed, so the request moves with it");
            self.attempts
                .moved(self.start.server.clone(), Instant::now());
            self.answer = None;
            self.return_to_start();
        }
        let method = self.fetch.method_at(&self.target);
        admit(
            &snapshot,
            &self.fetch.route.token_services,
            method,
            &self.target,
        )?;
        self.peer = snapshot.peer(&self.target.server).ok_or_else(|| {
            let problem = Problem::new("the route has no `realm`", "start the pull again");
            Failure::bad_gateway(problem)
        })?;
        self.snapshot = snapshot;
        Ok(())
    }

    fn return_to_start(&mut self) {
        self.target = self.start.clone();
        self.digest = None;
    }

    fn take_addresses(&mut self, mut addresses: Vec<Address>) {
        let pins = &self.fetch.route.pins;
        if self.attempts.insists_on_pin(Instant::now()) {
            pins.insist(&mut addresses, self.affinity());
        }
        let known = &self.attempts.addresses;
        if addresses.len() == known.len() && addresses.iter().all(|one| known.contains(one)) {
            return;
        }
        pins.sort(
            &mut addresses,
            &self.target.server,
            self.affinity(),
            &self.peer,
        );
        self.attempts.found(addresses);
    }

    fn affinity(&self) -> Affinity<'_> {
        Affinity::of(&self.fetch.method, &self.target, &self.peer)
    }

    fn try_address(&mut self, address: Address, now: Instant) {
        if self.next_try_is_retry {
            self.fetch.route.metrics.retries.inc();
        }
        self.next_try_is_retry = true;
        for (silent, _) in self.attempts.asked() {
            debug!("{silent} is silent, so {address} is asked too");
            self.peer.health.failed(silent);
        }
        let transport = &self.fetch.transport;
        let is_upload = self.upload.is_some();
        let max_idle = if is_upload { JUST_USED } else { Duration::MAX };
        let pooled = self
            .may_reuse
            .then(|| transport.reuse(&self.peer, address, max_idle));
        let attempt = match pooled.flatten() {
            Some(connection) if is_upload => Box::pin(ready(Ok(connection))),
            Some(connection) => return self.ask(address, connection, true),
            None => {
                debug!("connecting to {} at {address}", self.target.server);
                transport.connect(&self.peer, address)
            }
        };
        self.attempts.connecting(address, now);
        self.running.add(address, Step::Connect(attempt));
    }

    fn ask(&mut self, address: Address, connection: T::Connection, is_reused: bool) {
        debug!(is_reused, "asking {} at {address}", self.target.server);
        self.win_race(address, is_reused);
        let headers = headers::for_server(&self.fetch.headers, &self.target.server);
        let request = self.fetch.request(&self.target, &headers);
        let ack_timeout = self.attempts.retry_policy.ack_timeout();
        let attempt = self
            .fetch
            .transport
            .exchange(connection, &request, ack_timeout);
        self.running.add(address, Step::Ask(attempt));
    }

    fn win_race(&mut self, address: Address, is_reused: bool) {
        for slower in self.attempts.asking(address, is_reused, Instant::now()) {
            debug!("{slower} is slower to connect than {address}");
            self.peer.health.failed(slower);
        }
        self.cancel_unwanted();
    }

    /// Once an upload has begun nothing cancels or repeats it, whatever becomes of the route.
    async fn send_once(
        &mut self,
        address: Address,
        connection: T::Connection,
        upload: Upload,
    ) -> Result<Answer<T::Body>, Failure> {
        debug!("uploading to {} at {address}", self.target.server);
        self.win_race(address, false);
        let _in_use = self.fetch.route.pins.pin(self.affinity(), address);
        let headers = headers::for_server(&self.fetch.headers, &self.target.server);
        let request = self.fetch.request(&self.target, &headers);
        let sending = self
            .fetch
            .transport
            .exchange_upload(connection, request, upload);
        match sending.await {
            Ok(response) => {
                self.report_status(address, response.status);
                Ok(self.answer_from(address, response))
            }
            Err(error) => {
                if error.kind != ErrorKind::Client {
                    self.peer.health.failed(address);
                }
                Err(self.failure(error))
            }
        }
    }

    /// `None` if no attempt has finished: the time has come, or the route has changed.
    async fn wait(&mut self, wake: Instant) -> Option<(Address, Result<Finished<T>, Error>)> {
        let is_idle = !self
            .attempts
            .tries()
            .any(|(_, state)| state.running_until().is_some());
        if is_idle && !self.was_held {
            debug!("holding the request");
            self.was_held = true;
            self.fetch.route.metrics.held.inc();
        }
        tokio::select! {
            biased;
            finished = self.running.next() => Some(finished),
            _ = self.snapshots.changed() => None,
            () = sleep_until(wake) => None,
        }
    }

    fn answered(
        &mut self,
        address: Address,
        mut response: Response<T::Body>,
    ) -> Result<Outcome, Failure> {
        let status = response.status;
        debug!(
            "{address} answered {status} for {}",
            without_query(&self.start.path)
        );
        self.report_status(address, status);

        let policy = &self.snapshot.policy;
        if is_redirect(status)
            && policy.follow_redirects
            && let Some(location) = response.headers.get(header::LOCATION)
        {
            let names = self.snapshot.names();
            let allow_http = policy.allow_http_redirects;
            let next = self
                .target
                .redirected(status, location.as_bytes(), names, allow_http);
            self.digest = self.digest.take().or(response.headers.remove(DIGEST));
            return Ok(Outcome::Redirected(
                address,
                next.map_err(Failure::bad_gateway)?,
            ));
        }
        if self.attempts.retry_policy.waits_out(status) {
            let retry_after = retry::retry_after(&response.headers, SystemTime::now());
            self.attempts.busy(address, retry_after, Instant::now());
        }
        self.answer = Some(self.answer_from(address, response));
        Ok(Outcome::Answered(status))
    }

    fn answer_from(&self, address: Address, mut response: Response<T::Body>) -> Answer<T::Body> {
        headers::strip_unless_registry(&mut response.headers, &self.target.server);
        if let Some(digest) = &self.digest {
            response.headers.entry(DIGEST).or_insert(digest.clone());
        }

        Answer {
            response,
            target: self.target.clone(),
            sender: Sender::new(self.peer.health.clone(), address),
        }
    }

    fn report_status(&self, address: Address, status: StatusCode) {
        if status.is_server_error() || status == StatusCode::TOO_MANY_REQUESTS {
            self.peer.health.failed(address);
        } else {
            self.peer.health.served(address);
            self.fetch.route.pins.pin(self.affinity(), address);
        }
    }

    fn failed(&mut self, address: Address, error: Error) {
        let now = Instant::now();
        let state = self.attempts.state_of(address);
        if matches!(state, Some(AttemptState::Asked(asked)) if asked.is_reused) {
            debug!("a pooled connection was dead: {}", error.problem);
            self.may_reuse = false;
            return self.attempts.was_stale(address, now);
        }
        debug!("{}", error.problem);
        self.peer.health.failed(address);
        self.attempts.failed(address, error, now);
    }

    fn time_out_attempts(&mut self) {
        let now = Instant::now();
        let is_late =
            |state: &AttemptState| state.running_until().is_some_and(|until| until <= now);
        let tries = self.attempts.tries();
        let late = tries.filter(|(_, state)| is_late(state));
        let late: Vec<_> = late
            .map(|(address, state)| (address, state.clone()))
            .collect();
        for (address, state) in late {
            let AttemptState::Asked(asked) = state else {
                self.failed(address, self.peer.connect_timed_out(address));
                continue;
            };
            let error = self
                .peer
                .answer_timed_out(address, asked.until - asked.since);
            debug!("{}", error.problem);
            self.peer.health.failed(address);
            self.attempts.silent(address, error);
        }
    }

    fn cancel_unwanted(&mut self) {
        self.running
            .retain(|address| self.attempts.is_running(address));
    }

    fn failure(&self, error: Error) -> Failure {
        Failure::of_upstream(error, &self.target.server)
    }
}

enum Step<T: Transport> {
    Connect(Attempt<T::Connection>),
    Ask(Attempt<Response<T::Body>>),
}

enum Finished<T: Transport> {
    Connected(T::Connection),
    Answered(Response<T::Body>),
}

/// The attempts of one fetch that are under way. Dropping one cancels it.
struct Running<T: Transport>(Vec<(Address, Step<T>)>);

impl<T: Transport> Running<T> {
    fn new() -> Self {
        Self(Vec::new())
    }

    fn add(&mut self, address: Address, step: Step<T>) {
        self.0.push((address, step));
    }

    fn retain(&mut self, is_wanted: impl Fn(Address) -> bool) {
        self.0.retain(|(address, _)| is_wanted(*address));
    }

    /// Waits for the first to finish, which is for ever if there is none.
    async fn next(&mut self) -> (Address, Result<Finished<T>, Error>) {
        std::future::poll_fn(|cx| {
            for (index, (address, step)) in self.0.iter_mut().enumerate() {
                let polled = match step {
                    Step::Connect(attempt) => attempt.as_mut().poll(cx).map_ok(Finished::Connected),
                    Step::Ask(attempt) => attempt.as_mut().poll(cx).map_ok(Finished::Answered),
                };
                if let Poll::Ready(result) = polled {
                    let address = *address;
                    self.0.remove(index);
                    return Poll::Ready((address, result));
                }
            }
            Poll::Pending
        })
        .await
    }
}

#[cfg(test)]
mod tests;
