//! What a route remembers of its requests, and its rate-limited log.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use tokio::time::Instant;

use crate::{
    status::{Health, LastError},
    text,
};

/// A route logs at most `BURST` problems in each `WINDOW`.
const BURST: u32 = 5;
const WINDOW: Duration = Duration::from_secs(30);

pub struct Record {
    port: u16,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    health: Health,
    last_error: Option<LastError>,
    token_path: Option<String>,
    limit: RateLimit,
}

impl Record {
    pub fn new(port: u16) -> Self {
        Self {
            port,
            state: Mutex::default(),
        }
    }

    pub fn answered(&self) {
        self.lock().health = Health::Healthy;
    }

    /// Notes a failure that the client gets to see.
    pub fn failed(&self, message: &str) {
        self.lock().health = Health::Failing;
        self.refused(message);
    }

    /// Like [`Record::failed`], where the registry is not at fault.
    pub fn refused(&self, message: &str) {
        let time = text::timestamp(text::now());
        self.lock().last_error = Some(LastError {
            time,
            message: text::one_line(message),
        });
        self.warn(message);
    }

    pub fn warn(&self, message: &str) {
        let Some(dropped) = self.lock().limit.admit() else {
            return;
        };
        let suppressed = (dropped > 0).then_some(dropped);
        tracing::warn!(
            suppressed,
            "route {}: {}",
            self.port,
            text::one_line(message)
        );
    }

    pub fn summary(&self) -> (Health, Option<LastError>) {
        let state = self.lock();
        (state.health, state.last_error.clone())
    }

    /// Remembers the path at which clients get their tokens.
    pub fn set_token_path(&self, path: String) {
        self.lock().token_path = Some(path);
    }

    pub fn is_token_path(&self, path: &str) -> bool {
        self.lock().token_path.as_deref() == Some(path)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[derive(Default)]
pub struct RateLimit {
    window: Option<Instant>,
    seen: u32,
}

impl RateLimit {
    /// Whether to log an event, and if so how many were dropped before it.
    pub fn admit(&mut self) -> Option<u32> {
        if self.window.is_none_or(|start| start.elapsed() >= WINDOW) {
            self.window = Some(Instant::now());
            return Some(std::mem::replace(&mut self.seen, 1).saturating_sub(BURST));
        }
        self.seen = self.seen.saturating_add(1);
        (self.seen <= BURST).then_some(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_flood_is_cut_off_and_counted() {
        let mut limit = RateLimit::default();
        assert_eq!((0..100).filter_map(|_| limit.admit()).count(), 5);
        tokio::time::advance(WINDOW).await;
        assert_eq!((limit.admit(), limit.admit()), (Some(95), Some(0)));
    }
}
