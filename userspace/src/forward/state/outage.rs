//! Whether a request is held while its server is away.
//!
//! Holding helps a client that would otherwise give up. It harms one that has been held already:
//! containerd repeats a failed request at once, up to five times, and with the route as a mirror it
//! tries each request of a pull there before it falls back.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use http::Method;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::forward::protocol::path::mirror_parameter;

/// A request is a repeat if the same one was given up this recently.
const REPEAT_WINDOW: Duration = Duration::from_secs(1);
const MAX_REMEMBERED: usize = 256;

/// An outage that no request has confirmed for this long is forgotten.
const OUTAGE_LIFETIME: Duration = Duration::from_secs(600);

/// How long a request that is not held may take to connect...
const BRIEF: Duration = Duration::from_millis(300);
/// ...except for one in each `PROBE_INTERVAL`, so that a distant registry's return is noticed.
const PROBE: Duration = Duration::from_secs(3);
const PROBE_INTERVAL: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    /// For the route's `holdTimeout`.
    Full,
    /// Each address is tried once, and has this long to connect.
    OneTry(Duration),
}

#[derive(Default)]
pub struct OutageTracker {
    hasher: RandomState,
    state: Mutex<OutageRecord>,
}

#[derive(Default)]
struct OutageRecord {
    /// Hashes of the requests that were given up, oldest first.
    given_up: VecDeque<(u64, Instant)>,
    /// Set from a hold that ran out until the next request that is served.
    outage: Option<Outage>,
}

struct Outage {
    confirmed: Instant,
    probed: Instant,
}

impl OutageTracker {
    pub fn for_request(&self, method: &Method, target: &str) -> Hold {
        let state = &mut *self.state.lock();
        let is_recent = |when: &Instant| when.elapsed() < REPEAT_WINDOW;
        state.given_up.retain(|(_, when)| is_recent(when));
        let is_this = |(hash, _): &(u64, _)| *hash == self.hasher.hash_one((method, target));
        if state.given_up.iter().any(is_this) {
            return Hold::OneTry(BRIEF);
        }

        let Some(outage) = &mut state.outage else {
            return Hold::Full;
        };
        if mirror_parameter(target).is_none() || outage.confirmed.elapsed() >= OUTAGE_LIFETIME {
            return Hold::Full;
        }
        if outage.probed.elapsed() < PROBE_INTERVAL {
            return Hold::OneTry(BRIEF);
        }
        outage.probed = Instant::now();
        Hold::OneTry(PROBE)
    }

    /// Notes a request that found no server to serve it in the time that it had.
    pub fn gave_up(&self, method: &Method, target: &str, hold: Hold) {
        let now = Instant::now();
        let state = &mut *self.state.lock();
        if state.given_up.len() == MAX_REMEMBERED {
            state.given_up.pop_front();
        }
        let hash = self.hasher.hash_one((method, target));
        state.given_up.push_back((hash, now));
        let probed = match (&state.outage, hold) {
            (Some(outage), Hold::OneTry(_)) => outage.probed,
            _ => now,
        };
        state.outage = Some(Outage {
            confirmed: now,
            probed,
        });
    }

    pub fn served(&self) {
        self.state.lock().outage = None;
    }

    pub fn clear(&self) {
        *self.state.lock() = OutageRecord::default();
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const MIRRORED: &str = "/v2/a/blobs/b?x=1&ns=docker.io";

    fn after_giving_up() -> OutageTracker {
        let holds = OutageTracker::default();
        assert_eq!(holds.for_request(&Method::GET, MIRRORED), Hold::Full);
        holds.gave_up(&Method::HEAD, "/v2/a/manifests/1", Hold::Full);
        holds
    }

    #[tokio::test(start_paused = true)]
    async fn only_an_immediate_repeat_of_the_same_request_is_not_held() {
        let holds = after_giving_up();
        let hold = |method, target| holds.for_request(&method, target);
        assert_eq!(hold(Method::HEAD, "/v2/a/manifests/1"), Hold::OneTry(BRIEF));
        assert_eq!(hold(Method::GET, "/v2/a/manifests/1"), Hold::Full);
        assert_eq!(hold(Method::HEAD, "/v2/a/manifests/2?dns=1"), Hold::Full);
        advance(REPEAT_WINDOW).await;
        assert_eq!(hold(Method::HEAD, "/v2/a/manifests/1"), Hold::Full);
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_latest_requests_are_remembered() {
        let holds = OutageTracker::default();
        for number in 0..=MAX_REMEMBERED {
            holds.gave_up(&Method::GET, &number.to_string(), Hold::Full);
        }
        let hold = |target| holds.for_request(&Method::GET, target);
        assert_eq!([hold("0"), hold("1")], [Hold::Full, Hold::OneTry(BRIEF)]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_mirror_is_not_held_again_until_something_is_served() {
        for end in [OutageTracker::served, OutageTracker::clear] {
            let holds = after_giving_up();
            advance(10 * REPEAT_WINDOW).await;
            let hold = || holds.for_request(&Method::GET, MIRRORED);
            assert_eq!(hold(), Hold::OneTry(BRIEF));
            end(&holds);
            assert_eq!(hold(), Hold::Full);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_long_outage_is_probed_now_and_then_and_forgotten_when_nobody_asks() {
        let holds = after_giving_up();
        let hold = || holds.for_request(&Method::GET, MIRRORED);
        advance(PROBE_INTERVAL / 2).await;
        holds.gave_up(&Method::GET, "/other", Hold::OneTry(BRIEF));
        advance(PROBE_INTERVAL / 2).await;
        assert_eq!([hold(), hold()], [PROBE, BRIEF].map(Hold::OneTry));
        advance(OUTAGE_LIFETIME).await;
        assert_eq!(hold(), Hold::Full);
    }
}
