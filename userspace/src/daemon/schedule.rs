//! Which routes are being checked, and when the others will be.

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use tokio::{
    task::{AbortHandle, JoinSet},
    time::{Instant, sleep_until},
};

/// Each check takes descriptors, so the rest follow as these finish.
const AT_ONCE: usize = 32;

/// At most one check runs for each port, and comes to a `T`.
pub struct Schedule<T> {
    turns: HashMap<u16, Turn>,
    queue: BTreeSet<(Instant, u16)>,
    running: JoinSet<(u16, T)>,
}

enum Turn {
    DueAt(Instant),
    Running {
        task: AbortHandle,
        /// Whether something has changed that this check may not have seen.
        is_outdated: bool,
    },
}

pub enum Next<T> {
    Due(u16),
    Finished(u16, T),
}

impl<T> Default for Schedule<T> {
    fn default() -> Self {
        Self {
            turns: HashMap::new(),
            queue: BTreeSet::new(),
            running: JoinSet::new(),
        }
    }
}

impl<T: Send + 'static> Schedule<T> {
    /// Makes a check due after `delay`, unless one is due sooner, or after the one that is running.
    pub fn plan(&mut self, port: u16, delay: Duration) {
        let due = Instant::now() + delay;
        match self.turns.get_mut(&port) {
            Some(Turn::Running { is_outdated, .. }) => *is_outdated = true,
            Some(Turn::DueAt(planned)) if *planned <= due => {}
            _ => {
                self.cancel(port);
                self.turns.insert(port, Turn::DueAt(due));
                self.queue.insert((due, port));
            }
        }
    }

    /// Runs the check of a port that has come due.
    pub fn run(&mut self, port: u16, check: impl Future<Output = T> + Send + 'static) {
        let task = self.running.spawn(async move { (port, check.await) });
        self.turns.insert(
            port,
            Turn::Running {
                task,
                is_outdated: false,
            },
        );
    }

    pub fn cancel(&mut self, port: u16) {
        match self.turns.remove(&port) {
            Some(Turn::DueAt(due)) => _ = self.queue.remove(&(due, port)),
            Some(Turn::Running { task, .. }) => task.abort(),
            None => {}
        }
    }

    /// It can be cancelled without loss.
    pub async fn next(&mut self) -> Next<T> {
        loop {
            let has_room = self.running.len() < AT_ONCE;
            let first = self.queue.first().copied().filter(|_| has_room);
            let due = async {
                let Some((due, port)) = first else {
                    return std::future::pending().await;
                };
                if due > Instant::now() {
                    sleep_until(due).await;
                }
                port
            };
            let joined = tokio::select! {
                biased;
                Some(joined) = self.running.join_next_with_id() => joined,
                port = due => {
                    self.cancel(port);
                    return Next::Due(port);
                }
            };
            // A check that was cancelled as it finished counts for nothing.
            if let Ok((id, (port, finding))) = joined
                && let Some(Turn::Running { task, is_outdated }) = self.turns.get(&port)
                && task.id() == id
            {
                let is_outdated = *is_outdated;
                self.turns.remove(&port);
                if is_outdated {
                    self.plan(port, Duration::ZERO);
                }
                return Next::Finished(port, finding);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[tokio::test(start_paused = true)]
    async fn a_change_during_a_check_brings_another_at_once() {
        let mut schedule = Schedule::default();
        schedule.run(1, async {});
        schedule.plan(1, Duration::ZERO);
        assert!(matches!(schedule.next().await, Next::Finished(1, ())));
        schedule.plan(1, HOUR);
        assert!(matches!(schedule.next().now_or_never(), Some(Next::Due(1))));
    }

    #[tokio::test(start_paused = true)]
    async fn the_finding_for_a_route_that_has_gone_is_dropped() {
        let mut schedule = Schedule::default();
        schedule.run(1, async { "old" });
        tokio::task::yield_now().await;
        schedule.cancel(1);
        schedule.run(1, async { "new" });
        assert!(matches!(schedule.next().await, Next::Finished(1, "new")));
    }
}
