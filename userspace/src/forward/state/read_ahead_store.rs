//! Holds the responses that are being read ahead, until the client requests them.
//!
//! The store is not a cache. A response goes to at most one request, which must match the request
//! that fetched it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::metrics::ReadAheadMetrics;

/// How long a read-ahead waits for its client's request, and also how long its body may take to
/// arrive. A longer time would serve slower pulls, but would tie up memory for content that nobody
/// wants, and keep a client waiting longer on a slow link.
pub const READ_AHEAD_LIFETIME: Duration = Duration::from_secs(10);

/// How long a route reads nothing ahead after a body was too slow. On such a link each pull would
/// waste its reads, so the pause spans many pulls. It ends because the link may recover.
const SLOW_LINK_PAUSE: Duration = Duration::from_secs(600);

/// The path, query and headers by which the store matches a client's request to a read-ahead.
///
/// Any header may be a credential, so all headers count, except a few that are known neither to be
/// credentials nor to change the content.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct RequestKey {
    path: String,
    headers: Vec<(HeaderName, HeaderValue)>,
}

impl RequestKey {
    pub fn new(path: &str, headers: &HeaderMap) -> Self {
        let is_significant = |name: &HeaderName| {
            !matches!(
                name.as_str(),
                "accept-encoding" | "baggage" | "traceparent" | "tracestate" | "user-agent"
            )
        };
        let significant = headers.iter().filter(|(name, _)| is_significant(name));
        let mut headers: Vec<_> = significant
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        headers.sort_by(|(one, _), (other, _)| one.as_str().cmp(other.as_str()));
        Self {
            path: path.into(),
            headers,
        }
    }
}

/// A complete 200 response that was read ahead, which `request` sends to the client.
pub struct StoredResponse {
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// One read-ahead, under way or finished, which `request` takes from the store. Dropping it cancels
/// the read, and counts it in the metrics as used or wasted.
pub struct ReadAhead {
    task: AbortOnDropHandle<Option<StoredResponse>>,
    began: Instant,
    /// The bytes of the body that have arrived so far.
    received: Counter,
    metrics: ReadAheadMetrics,
    was_used: bool,
}

impl ReadAhead {
    /// Waits for the response. `None` if the read failed, so that the client's request has to be
    /// forwarded.
    pub async fn finish(mut self) -> Option<StoredResponse> {
        let stored = (&mut self.task).await.ok()?;
        self.was_used = stored.is_some();
        stored
    }
}

impl Drop for ReadAhead {
    fn drop(&mut self) {
        self.metrics.count(self.was_used, self.received.get());
    }
}

/// The read-aheads of one route. The manifest walker starts them, and `request` takes them.
#[derive(Default)]
pub struct ReadAheadStore {
    reads: Arc<Mutex<HashMap<RequestKey, ReadAhead>>>,
    paused_until: Mutex<Option<Instant>>,
}

impl ReadAheadStore {
    /// Spawns `read`, unless the store is paused or already has a read for `key`. `read` must add
    /// the bytes that it receives to the counter that it is given.
    pub fn start<F>(
        &self,
        key: RequestKey,
        metrics: ReadAheadMetrics,
        read: impl FnOnce(Counter) -> F,
    ) where
        F: Future<Output = Option<StoredResponse>> + Send + 'static,
    {
        let mut reads = self.reads.lock();
        let is_paused = self
            .paused_until
            .lock()
            .is_some_and(|end| Instant::now() < end);
        if is_paused || reads.contains_key(&key) {
            return;
        }
        let (began, received) = (Instant::now(), Counter::default());
        let task = AbortOnDropHandle::new(tokio::spawn(read(received.clone())));
        reads.insert(
            key.clone(),
            ReadAhead {
                task,
                began,
                received,
                metrics,
                was_used: false,
            },
        );

        let reads = self.reads.clone();
        tokio::spawn(async move {
            tokio::time::sleep_until(began + READ_AHEAD_LIFETIME).await;
            let mut reads = reads.lock();
            if reads.get(&key).is_some_and(|entry| entry.began == began) {
                reads.remove(&key);
            }
        });
    }

    /// Removes and returns the read-ahead that matches a client's request, if there is one.
    pub fn take(&self, path: &str, headers: &HeaderMap) -> Option<ReadAhead> {
        let mut reads = self.reads.lock();
        if reads.is_empty() {
            return None;
        }
        reads.remove(&RequestKey::new(path, headers))
    }

    /// Cancels the stored reads and starts none for [`SLOW_LINK_PAUSE`], which leaves the link to
    /// the clients' own requests.
    pub fn pause(&self) {
        *self.paused_until.lock() = Some(Instant::now() + SLOW_LINK_PAUSE);
        self.clear();
    }

    pub fn clear(&self) {
        self.reads.lock().clear();
    }
}
