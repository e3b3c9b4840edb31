//! Holds the answers that are being read ahead, until the client that they are for asks.
//!
//! It is no cache: an answer goes to one request that is just like the one that fetched it, or to
//! none.

use std::{collections::HashMap, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue};
use parking_lot::Mutex;
use prometheus_client::metrics::counter::Counter;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use crate::metrics::ReadAheadMetrics;

/// How long an answer waits for its client.
pub const LIFETIME: Duration = Duration::from_secs(10);

const PAUSE: Duration = Duration::from_secs(600);

/// A request's path, query and headers. Any header may be a credential, so all count, but for those
/// that are known to be none and to leave the content as it is.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    path: String,
    headers: Vec<(HeaderName, HeaderValue)>,
}

impl Key {
    pub fn new(path: &str, headers: &HeaderMap) -> Self {
        let counts = |name: &HeaderName| {
            !matches!(
                name.as_str(),
                "accept-encoding" | "baggage" | "traceparent" | "tracestate" | "user-agent"
            )
        };
        let counted = headers.iter().filter(|(name, _)| counts(name));
        let mut headers: Vec<_> = counted
            .map(|(name, value)| (name.clone(), value.clone()))
            .collect();
        headers.sort_by(|(one, _), (other, _)| one.as_str().cmp(other.as_str()));
        Self {
            path: path.into(),
            headers,
        }
    }
}

/// A whole answer with the status 200.
pub struct StoredResponse {
    pub headers: HeaderMap,
    pub body: Bytes,
}

/// A read that is under way or done. Dropping it cancels it.
pub struct Reading {
    task: AbortOnDropHandle<Option<StoredResponse>>,
    began: Instant,
    received: Counter,
    metrics: Arc<ReadAheadMetrics>,
    was_used: bool,
}

impl Reading {
    /// `None` if it failed, and the client has to ask for itself.
    pub async fn finish(mut self) -> Option<StoredResponse> {
        let stored = (&mut self.task).await.ok()?;
        self.was_used = stored.is_some();
        stored
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        self.metrics.count(self.was_used, self.received.get());
    }
}

#[derive(Default)]
pub struct ReadAheadStore {
    readings: Arc<Mutex<HashMap<Key, Reading>>>,
    paused_until: Mutex<Option<Instant>>,
}

impl ReadAheadStore {
    /// Starts a read, unless the same one waits already. It counts its bytes as they come.
    pub fn start<F>(
        &self,
        key: Key,
        metrics: Arc<ReadAheadMetrics>,
        read: impl FnOnce(Counter) -> F,
    ) where
        F: Future<Output = Option<StoredResponse>> + Send + 'static,
    {
        let mut all = self.readings.lock();
        let is_paused = self
            .paused_until
            .lock()
            .is_some_and(|end| Instant::now() < end);
        if is_paused || all.contains_key(&key) {
            return;
        }
        let (began, received) = (Instant::now(), Counter::default());
        let task = AbortOnDropHandle::new(tokio::spawn(read(received.clone())));
        all.insert(
            key.clone(),
            Reading {
                task,
                began,
                received,
                metrics,
                was_used: false,
            },
        );

        let all = self.readings.clone();
        tokio::spawn(async move {
            tokio::time::sleep_until(began + LIFETIME).await;
            let mut all = all.lock();
            if all.get(&key).is_some_and(|reading| reading.began == began) {
                all.remove(&key);
            }
        });
    }

    pub fn take(&self, path: &str, headers: &HeaderMap) -> Option<Reading> {
        let mut all = self.readings.lock();
        if all.is_empty() {
            return None;
        }
        all.remove(&Key::new(path, headers))
    }

    /// Leaves the link to the clients' own requests for a while.
    pub fn pause(&self) {
        *self.paused_until.lock() = Some(Instant::now() + PAUSE);
        self.clear();
    }

    pub fn clear(&self) {
        self.readings.lock().clear();
    }
}
