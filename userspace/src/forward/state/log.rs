//! A route's warnings, limited so that a flood of failures does not flood the log.

use std::{fmt::Display, time::Duration};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::text;

/// At most `BURST` lines pass in each `WINDOW`.
const BURST: u32 = 5;
const WINDOW: Duration = Duration::from_secs(30);

pub struct RouteLog {
    port: u16,
    limit: Mutex<RateLimit>,
}

impl RouteLog {
    pub(super) fn new(port: u16) -> Self {
        Self {
            port,
            limit: Mutex::default(),
        }
    }

    pub fn warn(&self, message: impl Display) {
        let Some(dropped) = self.limit.lock().admit() else {
            return;
        };
        let suppressed = (dropped > 0).then_some(dropped);
        let message = text::one_line(&message.to_string());
        tracing::warn!(suppressed, "route {}: {message}", self.port);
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
