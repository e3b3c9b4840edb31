//! Decides whether a request is held, that is, kept waiting while its server is unavailable.
//!
//! Holding helps a client that would otherwise give up, but harms a client that has been held
//! already. containerd repeats a failed request at once, up to five times. When it uses the route
//! as a mirror, it also tries each request of a pull there before it falls back to the next host.

use std::{
    collections::VecDeque,
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use http::Method;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::forward::protocol::path::mirror_parameter;

/// A request counts as a repeat if towline gave up on the same request this recently. The window is
/// short because containerd repeats at once, whereas the kubelet's next pull should be held again.
const REPEAT_WINDOW: Duration = Duration::from_secs(1);
/// The most failed requests that are remembered for the [`REPEAT_WINDOW`]. Each new request
/// searches the list, so the number weighs that search against holding a forgotten request twice.
const MAX_REMEMBERED: usize = 256;

/// An outage that no request has confirmed for this long is ignored. The time outlasts the
/// kubelet's longest pause between pulls, five minutes, so repeated pulls keep an outage confirmed.
const OUTAGE_LIFETIME: Duration = Duration::from_secs(600);

/// How long a request that is not held may take to connect. The time lets a nearby registry that
/// has recovered accept the connection, and adds little to each request if it has not.
const BRIEF_CONNECT_TIMEOUT: Duration = Duration::from_millis(300);
/// How long one request in each [`PROBE_INTERVAL`] may take to connect during an outage. A distant
/// registry may need more than [`BRIEF_CONNECT_TIMEOUT`], and its recovery would go unnoticed.
const PROBE_CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How often a request gets [`PROBE_CONNECT_TIMEOUT`]. The interval weighs how soon a distant
/// registry's recovery is noticed against how many pulls are slowed during the outage.
const PROBE_INTERVAL: Duration = Duration::from_secs(30);

/// How long a fetch waits for an unavailable server. The [`OutageTracker`] chooses this for a
/// client's request, and the fetch's `RetryPolicy` follows from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hold {
    /// Addresses are retried for the route's `holdTimeout`.
    Full,
    /// Each address is tried once, and has this long to connect.
    SingleAttempt(Duration),
}

/// Remembers the requests of one route that found no server. `request` asks the tracker for each
/// request's [`Hold`], and reports how the request ended.
#[derive(Default)]
pub struct OutageTracker {
    hasher: RandomState,
    state: Mutex<OutageRecord>,
}

#[derive(Default)]
struct OutageRecord {
    /// The requests that towline recently gave up on, oldest first.
    given_up: VecDeque<FailedRequest>,
    /// Set when towline gives up on a request, and cleared when a request is served.
    outage: Option<Outage>,
}

struct FailedRequest {
    /// The hash of the method, path and query.
    hash: u64,
    when: Instant,
}

struct Outage {
    /// When towline last gave up on a request.
    confirmed_at: Instant,
    /// When the current [`PROBE_INTERVAL`] began.
    probed_at: Instant,
}

impl OutageTracker {
    /// The hold for a new request, where `target` is its path and query. A repeat is not held, nor
    /// is a request that uses the route as a mirror during an outage.
    pub fn hold_for(&self, method: &Method, target: &str) -> Hold {
        let state = &mut *self.state.lock();
        let is_recent = |failed: &FailedRequest| failed.when.elapsed() < REPEAT_WINDOW;
        state.given_up.retain(is_recent);
        let is_same =
            |failed: &FailedRequest| failed.hash == self.hasher.hash_one((method, target));
        if state.given_up.iter().any(is_same) {
            return Hold::SingleAttempt(BRIEF_CONNECT_TIMEOUT);
        }

        let Some(outage) = &mut state.outage else {
            return Hold::Full;
        };
        if mirror_parameter(target).is_none() || outage.confirmed_at.elapsed() >= OUTAGE_LIFETIME {
            return Hold::Full;
        }
        if outage.probed_at.elapsed() < PROBE_INTERVAL {
            return Hold::SingleAttempt(BRIEF_CONNECT_TIMEOUT);
        }
        outage.probed_at = Instant::now();
        Hold::SingleAttempt(PROBE_CONNECT_TIMEOUT)
    }

    /// Records a request that found no server to serve it within its `hold`.
    pub fn record_gave_up(&self, method: &Method, target: &str, hold: Hold) {
        let now = Instant::now();
        let state = &mut *self.state.lock();
        if state.given_up.len() == MAX_REMEMBERED {
            state.given_up.pop_front();
        }
        let hash = self.hasher.hash_one((method, target));
        state.given_up.push_back(FailedRequest { hash, when: now });
        let probed_at = match (&state.outage, hold) {
            (Some(outage), Hold::SingleAttempt(_)) => outage.probed_at,
            _ => now,
        };
        state.outage = Some(Outage {
            confirmed_at: now,
            probed_at,
        });
    }

    /// Records that a request was served, which ends the outage.
    pub fn record_served(&self) {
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
        let outages = OutageTracker::default();
        assert_eq!(outages.hold_for(&Method::GET, MIRRORED), Hold::Full);
        outages.record_gave_up(&Method::HEAD, "/v2/a/manifests/1", Hold::Full);
        outages
    }

    #[tokio::test(start_paused = true)]
    async fn only_an_immediate_repeat_of_the_same_request_is_not_held() {
        let outages = after_giving_up();
        let hold = |method, target| outages.hold_for(&method, target);
        assert_eq!(
            hold(Method::HEAD, "/v2/a/manifests/1"),
            Hold::SingleAttempt(BRIEF_CONNECT_TIMEOUT)
        );
        assert_eq!(hold(Method::GET, "/v2/a/manifests/1"), Hold::Full);
        assert_eq!(hold(Method::HEAD, "/v2/a/manifests/2?dns=1"), Hold::Full);
        advance(REPEAT_WINDOW).await;
        assert_eq!(hold(Method::HEAD, "/v2/a/manifests/1"), Hold::Full);
    }

    #[tokio::test(start_paused = true)]
    async fn only_the_latest_requests_are_remembered() {
        let outages = OutageTracker::default();
        for number in 0..=MAX_REMEMBERED {
            outages.record_gave_up(&Method::GET, &number.to_string(), Hold::Full);
        }
        let hold = |target| outages.hold_for(&Method::GET, target);
        assert_eq!(
            [hold("0"), hold("1")],
            [Hold::Full, Hold::SingleAttempt(BRIEF_CONNECT_TIMEOUT)]
        );
    }

    #[tokio::test(start_paused = true)]
    async fn a_mirror_is_not_held_again_until_something_is_served() {
        for end in [OutageTracker::record_served, OutageTracker::clear] {
            let outages = after_giving_up();
            advance(10 * REPEAT_WINDOW).await;
            let hold = || outages.hold_for(&Method::GET, MIRRORED);
            assert_eq!(hold(), Hold::SingleAttempt(BRIEF_CONNECT_TIMEOUT));
            end(&outages);
            assert_eq!(hold(), Hold::Full);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_long_outage_is_probed_now_and_then_and_forgotten_when_nobody_asks() {
        let outages = after_giving_up();
        let hold = || outages.hold_for(&Method::GET, MIRRORED);
        advance(PROBE_INTERVAL / 2).await;
        outages.record_gave_up(
            &Method::GET,
            "/other",
            Hold::SingleAttempt(BRIEF_CONNECT_TIMEOUT),
        );
        advance(PROBE_INTERVAL / 2).await;
        assert_eq!(
            [hold(), hold()],
            [PROBE_CONNECT_TIMEOUT, BRIEF_CONNECT_TIMEOUT].map(Hold::SingleAttempt)
        );
        advance(OUTAGE_LIFETIME).await;
        assert_eq!(hold(), Hold::Full);
    }
}
