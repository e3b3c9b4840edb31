//! What one fetch has tried so far, and how much time it has. It reads no clock and does no I/O.

use std::time::Duration;

use backon::{BackoffBuilder, ExponentialBuilder};
use http::StatusCode;
use tokio::time::Instant;

use crate::{
    forward::{protocol::target::Server, state::outage::Hold},
    problem::Problem,
    route::Policy,
    upstream::{Address, Error, ErrorKind},
};

/// How long one address may take to connect before the next starts beside it (RFC 8305).
const STAGGER: Duration = Duration::from_millis(250);
/// The same for a write, which should leave its replica only if that is gone.
const PINNED_STAGGER: Duration = Duration::from_secs(3);

/// Pauses double, and jitter lengthens each by up to as much again. Connecting costs a server that
/// is away nothing, so those stay short. A server that says that it is busy gets more rest.
const AFTER_ERROR: ExponentialBuilder = PAUSES
    .with_min_delay(Duration::from_micros(12_500))
    .with_max_delay(Duration::from_millis(250));
const AFTER_BUSY: ExponentialBuilder = PAUSES
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(Duration::from_secs(1));
const PAUSES: ExponentialBuilder = ExponentialBuilder::new().without_max_times().with_jitter();

/// A pause that would outlast the hold ends this long before it, for one last try.
const LAST_TRY: Duration = Duration::from_millis(100);

/// How patient a fetch is.
#[derive(Clone, Copy, Debug)]
pub struct RetryPolicy {
    /// For reaching a server that will serve.
    pub hold: Duration,
    /// Whether an address that has failed is tried again within the hold.
    pub repeats: bool,
    /// For a live server that has the request.
    pub answer: Duration,
    /// How long an endpoint may be silent before the next is asked too.
    pub overtake_after: Duration,
    pub stagger: Duration,
    /// Whether a 500 is waited out too, because the client could not be given it anyway.
    pub is_mid_body: bool,
}

impl RetryPolicy {
    pub fn new(policy: &Policy, hold: Hold) -> Self {
        Self {
            hold: match hold {
                Hold::Full => policy.hold_timeout,
                Hold::OneTry(limit) => limit.min(policy.hold_timeout),
            },
            repeats: hold == Hold::Full,
            answer: policy.answer_timeout(),
            overtake_after: policy.hold_timeout / 4,
            stagger: STAGGER,
            is_mid_body: false,
        }
    }

    #[must_use]
    pub fn pinned(self) -> Self {
        Self {
            stagger: PINNED_STAGGER.min(self.hold / 2),
            ..self
        }
    }

    pub fn waits_out(&self, status: StatusCode) -> bool {
        is_busy(status) || (self.is_mid_body && status == StatusCode::INTERNAL_SERVER_ERROR)
    }

    /// How long a request may stay unacknowledged. It covers a few retransmissions.
    pub fn ack_timeout(&self) -> Duration {
        self.overtake_after
            .clamp(Duration::from_millis(500), Duration::from_secs(5))
    }

    /// The least time that an attempt gets, however late it starts. With none, a timeout would
    /// replace the real cause.
    fn grace(&self) -> Duration {
        (self.hold / 2).min(Duration::from_secs(3))
    }
}

/// The statuses with which a server, or an ingress before it, says "not now".
pub fn is_busy(status: StatusCode) -> bool {
    matches!(status.as_u16(), 429 | 502..=504)
}

/// Where things stand with one address. Without a `retry_at`, it is not tried again.
#[derive(Clone, Debug, PartialEq)]
pub enum AttemptState {
    Connecting {
        since: Instant,
        until: Instant,
    },
    Asked(Asked),
    Failed {
        error: Error,
        retry_at: Option<Instant>,
    },
    Busy {
        retry_at: Option<Instant>,
    },
    /// It had the request for all of `answerTimeout`.
    Silent {
        error: Error,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Asked {
    pub since: Instant,
    pub until: Instant,
    pub is_reused: bool,
    /// Whether the endpoint has left its Service. It may still answer, as it shuts down.
    pub has_left: bool,
}

impl AttemptState {
    /// When it times out, if it is under way.
    pub fn running_until(&self) -> Option<Instant> {
        match self {
            Self::Connecting { until, .. } | Self::Asked(Asked { until, .. }) => Some(*until),
            _ => None,
        }
    }

    pub fn retry_at(&self) -> Option<Instant> {
        match self {
            Self::Failed { retry_at, .. } | Self::Busy { retry_at } => *retry_at,
            _ => None,
        }
    }

    /// Whether it is about the endpoint, and so holds for every way there.
    fn has_reached_endpoint(&self) -> bool {
        matches!(
            self,
            Self::Asked(_) | Self::Busy { .. } | Self::Silent { .. }
        )
    }
}

struct Try {
    server: Server,
    address: Address,
    state: AttemptState,
}

pub struct Attempts {
    pub retry_policy: RetryPolicy,
    /// Until when an address that has failed may be tried again.
    pub hold_until: Instant,
    /// Until when one may be tried for the first time. It is never before `hold_until`.
    pub first_tries_until: Instant,
    /// How many redirects lead to the present server.
    pub redirects: usize,
    /// Of the present server, the best first.
    pub addresses: Vec<Address>,
    /// Why it has none.
    lookup_error: Option<Error>,
    server: Server,
    tries: Vec<Try>,
    most_redirects: usize,
    setbacks: usize,
    jitter: fastrand::Rng,
}

impl Attempts {
    pub fn new(
        server: Server,
        retry_policy: RetryPolicy,
        now: Instant,
        jitter: fastrand::Rng,
    ) -> Self {
        Self {
            retry_policy,
            hold_until: now + retry_policy.hold,
            first_tries_until: now + retry_policy.hold,
            redirects: 0,
            addresses: Vec::new(),
            lookup_error: None,
            server,
            tries: Vec::new(),
            most_redirects: 0,
            setbacks: 0,
            jitter,
        }
    }

    /// The addresses of the present server that have been tried.
    pub fn tries(&self) -> impl Iterator<Item = (Address, &AttemptState)> {
        let present = self.tries.iter().filter(|one| one.server == self.server);
        present.map(|one| (one.address, &one.state))
    }

    /// What is known of this address. What its endpoint did by any way comes first.
    pub fn state_of(&self, address: Address) -> Option<&AttemptState> {
        let of_endpoint = self.tries().find(|(other, state)| {
            other.endpoint == address.endpoint && state.has_reached_endpoint()
        });
        let found = of_endpoint.or_else(|| self.tries().find(|(other, _)| *other == address));
        found.map(|(_, state)| state)
    }

    pub fn asked(&self) -> impl Iterator<Item = (Address, Asked)> {
        self.tries().filter_map(|(address, state)| match state {
            AttemptState::Asked(asked) => Some((address, *asked)),
            _ => None,
        })
    }

    pub fn is_running(&self, address: Address) -> bool {
        let mut tries = self.tries();
        tries.any(|(other, state)| other == address && state.running_until().is_some())
    }

    /// Whether a pinned endpoint is still waited for. The other half of the hold is for the others,
    /// as one that is dead may stay listed.
    pub fn insists_on_pin(&self, now: Instant) -> bool {
        self.retry_policy.repeats && now + self.retry_policy.hold / 2 < self.hold_until
    }

    pub fn has_setbacks(&self) -> bool {
        self.setbacks > 0
    }

    pub fn found(&mut self, addresses: Vec<Address>) {
        self.addresses = addresses;
        self.lookup_error = None;
    }

    pub fn found_none(&mut self, error: Error) {
        self.addresses.clear();
        self.lookup_error = Some(error);
    }

    /// Stops connecting to endpoints that are no longer among the addresses. One that has the
    /// request gets one hold more, but no longer keeps the next waiting.
    pub fn drop_departed(&mut self, now: Instant) {
        self.tries.retain_mut(|one| {
            if one.server != self.server || self.addresses.contains(&one.address) {
                return true;
            }
            let AttemptState::Asked(asked) = &mut one.state else {
                return matches!(one.state, AttemptState::Silent { .. });
            };
            asked.has_left = true;
            asked.until = asked.until.min(now + self.retry_policy.hold);
            true
        });
    }

    pub fn connecting(&mut self, address: Address, now: Instant) {
        let until = self.connect_deadline(now);
        self.set(address, AttemptState::Connecting { since: now, until });
    }

    pub fn connect_deadline(&self, now: Instant) -> Instant {
        self.first_tries_until.max(now + self.retry_policy.grace())
    }

    /// Ends the race to connect. Returns the addresses that lost it despite a head start.
    pub fn asking(&mut self, address: Address, is_reused: bool, now: Instant) -> Vec<Address> {
        let started = match self.state_of(address) {
            Some(AttemptState::Connecting { since, .. }) => *since,
            _ => now,
        };
        let mut overtaken = Vec::new();
        self.tries.retain(|one| {
            let AttemptState::Connecting { since, .. } = one.state else {
                return true;
            };
            if since < started {
                overtaken.push(one.address);
            }
            false
        });
        let asked = Asked {
            since: now,
            until: now + self.retry_policy.answer,
            is_reused,
            has_left: false,
        };
        self.set(address, AttemptState::Asked(asked));
        overtaken
    }

    pub fn failed(&mut self, address: Address, error: Error, now: Instant) {
        let retry_at = match error.kind {
            ErrorKind::Permanent => None,
            _ => Some(self.after_pause(AFTER_ERROR, now)),
        };
        self.set(address, AttemptState::Failed { error, retry_at });
    }

    pub fn busy(&mut self, address: Address, retry_after: Option<Duration>, now: Instant) {
        let rested = self.after_pause(AFTER_BUSY, now);
        let asked_for = retry_after.unwrap_or_default();
        let retry_at = if asked_for < self.hold_until.saturating_duration_since(now) {
            // Many nodes may have been told the same time.
            let spread = asked_for.mul_f64(1.0 + self.jitter.f64() / 4.0);
            let latest = (self.hold_until - LAST_TRY).max(now + asked_for);
            Some(rested.max((now + spread).min(latest)))
        } else {
            None
        };
        self.set(address, AttemptState::Busy { retry_at });
    }

    pub fn silent(&mut self, address: Address, error: Error) {
        self.set(address, AttemptState::Silent { error });
    }

    /// A pooled connection was dead, which says nothing of its address.
    pub fn was_stale(&mut self, address: Address, now: Instant) {
        self.remove(address);
        self.first_tries_until = self.connect_deadline(now);
    }

    /// `address` answered with a redirect to `server`.
    pub fn redirected(&mut self, address: Address, server: Server, now: Instant) {
        self.redirects += 1;
        // Time spent on an answer is not taken from the hold; but only once, or it would never end.
        if self.redirects > self.most_redirects
            && let Some(AttemptState::Asked(Asked { since, .. })) = self.state_of(address)
        {
            self.hold_until += now - *since;
            self.most_redirects = self.redirects;
        }
        self.turn_to(server, now);
    }

    /// Goes back to the first server, with a new turn for the addresses that are due.
    pub fn start_over(&mut self, server: Server, now: Instant) {
        self.redirects = 0;
        let is_due = |one: &Try| one.state.retry_at().is_some_and(|at| at <= now);
        self.tries.retain(|one| !is_due(one));
        self.turn_to(server, now);
    }

    /// The route leads elsewhere now, so nothing that has happened counts.
    pub fn moved(&mut self, server: Server, now: Instant) {
        self.tries.clear();
        self.start_over(server, now);
    }

    /// One error for those of all addresses. Waiting is worth it if any of them might recover, but
    /// must not hide what is wrong with the others.
    pub fn error(&self) -> Error {
        let errors = self.tries().filter_map(|(_, state)| match state {
            AttemptState::Failed { error, .. } | AttemptState::Silent { error } => Some(error),
            _ => None,
        });
        let errors: Vec<&Error> = self.lookup_error.iter().chain(errors).collect();
        let is_permanent = |error: &Error| error.kind == ErrorKind::Permanent;
        let rank = |error: &&&Error| (error.kind == ErrorKind::Unroutable, is_permanent(error));
        let Some(&first) = errors.iter().min_by_key(rank) else {
            let problem = Problem::caused_by("time ran out before an address could be tried");
            return Error::new(ErrorKind::Unreachable, problem);
        };
        match errors.iter().find(|error| is_permanent(error)) {
            Some(other) if !is_permanent(first) => {
                let cause = &first.problem.cause;
                let problem = other.problem.clone().prefixed(format_args!("{cause}, and"));
                Error::new(first.kind, problem)
            }
            _ => first.clone(),
        }
    }

    fn turn_to(&mut self, server: Server, now: Instant) {
        self.tries.retain(|one| one.state.running_until().is_none());
        self.server = server;
        self.found(Vec::new());
        self.first_tries_until = self.connect_deadline(now).max(self.hold_until);
    }

    /// Counts a setback. The pause doubles each time that all addresses have had one.
    fn after_pause(&mut self, pauses: ExponentialBuilder, now: Instant) -> Instant {
        let round = (self.setbacks / self.addresses.len().max(1)).min(16);
        self.setbacks += 1;
        let mut pauses = pauses.with_jitter_seed(self.jitter.u64(..)).build();
        let wake = now + pauses.nth(round).unwrap_or_default();
        if now + 2 * LAST_TRY < self.hold_until {
            wake.min(self.hold_until - LAST_TRY)
        } else {
            wake
        }
    }

    fn set(&mut self, address: Address, state: AttemptState) {
        // A new try replaces what is known of the endpoint, by whichever way that was learnt.
        self.tries.retain(|one| {
            let is_rested = matches!(one.state, AttemptState::Busy { .. });
            !(one.server == self.server && one.address.endpoint == address.endpoint && is_rested)
        });
        self.remove(address);
        let server = self.server.clone();
        self.tries.push(Try {
            server,
            address,
            state,
        });
    }

    fn remove(&mut self, address: Address) {
        self.tries
            .retain(|one| one.server != self.server || one.address != address);
    }
}
