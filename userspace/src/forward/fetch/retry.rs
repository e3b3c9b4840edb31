//! What a fetch does next. Every choice between delivering, following, trying again, waiting and
//! giving up is made here, by a pure function.

use std::time::{Duration, SystemTime};

use http::{HeaderMap, StatusCode, header};
use tokio::time::Instant;

use super::attempts::{AttemptState, Attempts};
use crate::{
    forward::protocol::target::Target,
    problem::Problem,
    upstream::{Address, Error, ErrorKind, http1::head::parse_number},
};

/// As many as Go's clients follow.
pub const MAX_REDIRECTS: usize = 10;

/// A name whose addresses keep changing must not have ever more of them asked.
const MAX_ASKED_AT_ONCE: usize = 16;

/// How often a waiting fetch looks for new addresses; more often while no server has its request.
const LOOK_AGAIN_WHILE_ASKED: Duration = Duration::from_secs(1);
const LOOK_AGAIN_WHILE_HELD: Duration = Duration::from_millis(250);

/// What has just happened. The history has it already.
#[derive(Debug)]
pub enum Outcome {
    Answered(StatusCode),
    Redirected(Address, Target),
    /// The fetch is new, an attempt has started or failed, the route has changed, or time has passed.
    NoAnswer,
}

#[derive(Debug, PartialEq)]
pub enum Decision {
    /// Give the client the latest answer.
    Deliver,
    /// Go where this address redirected to.
    Follow(Address, Target),
    /// Go back to the first server for a new redirect, because storage URLs expire.
    StartOver,
    /// Try this address, beside any attempt that is under way.
    NextAddress(Address),
    /// Wait until then, or until an attempt ends or the route changes.
    WaitUntil(Instant),
    Fail(Error),
}

pub fn next(outcome: Outcome, attempts: &Attempts, now: Instant) -> Decision {
    match outcome {
        Outcome::Answered(status) if !attempts.retry_policy.waits_out(status) => Decision::Deliver,
        Outcome::Redirected(..) if attempts.redirects == MAX_REDIRECTS => {
            let cause = format!("the request was redirected more than {MAX_REDIRECTS} times");
            let problem = Problem::new(cause, "look for a loop in the registry's configuration");
            Decision::Fail(Error::new(ErrorKind::Permanent, problem))
        }
        Outcome::Redirected(address, target) => Decision::Follow(address, target),
        Outcome::Answered(_) | Outcome::NoAnswer => try_or_wait(attempts, now),
    }
}

fn try_or_wait(attempts: &Attempts, now: Instant) -> Decision {
    let timeouts = attempts
        .tries()
        .filter_map(|(_, state)| state.running_until());
    let next_timeout = timeouts.min();
    let is_idle = next_timeout.is_none();
    let candidate = best_candidate(attempts, now);

    let may_wait = attempts.retry_policy.repeats && now < attempts.hold_until;
    if is_idle && (is_hopeless(attempts) || (candidate.is_none() && !may_wait)) {
        return give_up(attempts);
    }

    let look_again = match attempts.asked().next() {
        Some(_) => LOOK_AGAIN_WHILE_ASKED,
        None => LOOK_AGAIN_WHILE_HELD,
    };
    let wake = next_timeout
        .unwrap_or(attempts.hold_until)
        .min(now + look_again);
    let Some(candidate) = candidate else {
        return Decision::WaitUntil(wake);
    };
    let start = candidate.ready_at.max(next_turn(attempts, now));
    if start > now {
        Decision::WaitUntil(wake.min(start))
    } else if candidate.is_repeat && attempts.redirects > 0 && is_idle {
        Decision::StartOver
    } else {
        Decision::NextAddress(candidate.address)
    }
}

struct Candidate {
    address: Address,
    ready_at: Instant,
    is_repeat: bool,
}

/// The address that is ready first. Among equals, one that has not been tried goes first.
fn best_candidate(attempts: &Attempts, now: Instant) -> Option<Candidate> {
    let asked = attempts.asked().count();
    if asked == MAX_ASKED_AT_ONCE {
        return None;
    }
    // While the request waits for a silent endpoint anyway, trying another costs no time.
    let allows_first_try = now < attempts.first_tries_until || asked > 0;
    let allows_repeat = attempts.retry_policy.repeats && now < attempts.hold_until;
    let candidate = |&address: &Address| {
        let state = attempts.state_of(address);
        let ready_at = match state {
            None if allows_first_try => now,
            Some(state) if allows_repeat => state.retry_at()?.max(now),
            _ => return None,
        };
        let is_repeat = state.is_some();
        Some(Candidate {
            address,
            ready_at,
            is_repeat,
        })
    };
    let candidates = attempts.addresses.iter().filter_map(candidate);
    candidates.min_by_key(|candidate| (candidate.ready_at, candidate.is_repeat))
}

/// When the attempts that are under way have had their head start.
fn next_turn(attempts: &Attempts, now: Instant) -> Instant {
    let retry_policy = &attempts.retry_policy;
    let head_starts = attempts.tries().filter_map(|(_, state)| match state {
        AttemptState::Connecting { since, .. } => Some(*since + retry_policy.stagger),
        AttemptState::Asked(asked) if !asked.has_left => {
            Some(asked.since + retry_policy.overtake_after)
        }
        _ => None,
    });
    head_starts.max().unwrap_or(now)
}

/// Whether each address has said its last word. One that the node has no route to does not keep
/// the request waiting if the others have.
fn is_hopeless(attempts: &Attempts) -> bool {
    let mut has_last_word = false;
    for &address in &attempts.addresses {
        match attempts.state_of(address) {
            Some(AttemptState::Failed { error, .. }) if error.kind == ErrorKind::Unroutable => {}
            Some(state) if state.retry_at().is_none() => has_last_word = true,
            _ => return false,
        }
    }
    has_last_word
}

/// A server's own last answer tells the client more than towline's would.
fn give_up(attempts: &Attempts) -> Decision {
    let mut tries = attempts.tries();
    if tries.any(|(_, state)| matches!(state, AttemptState::Busy { .. })) {
        Decision::Deliver
    } else {
        Decision::Fail(attempts.error())
    }
}

/// How long a `Retry-After` asks to wait. A date counts from the response's own `Date`, since the
/// clock of an air-gapped node may be far off.
pub fn retry_after(headers: &HeaderMap, now: SystemTime) -> Option<Duration> {
    let text = |name| Some(headers.get(name)?.to_str().ok()?.trim());
    let date = |name| httpdate::parse_http_date(text(name)?).ok();
    if let Some(seconds) = text(header::RETRY_AFTER).and_then(parse_number) {
        return Some(Duration::from_secs(seconds));
    }
    let sent = date(header::DATE).unwrap_or(now);
    date(header::RETRY_AFTER)?.duration_since(sent).ok()
}

#[cfg(test)]
mod tests;
