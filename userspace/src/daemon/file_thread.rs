//! Blocking file work, on a thread of its own. A disk that hangs then stops only that work.

use std::{
    io,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::time::timeout;

use crate::problem::Problem;

/// A step that takes longer than this hangs.
const HANG_TIMEOUT: Duration = Duration::from_secs(5);

/// Each may take a sync to disk, and a long step would look like a hang.
const ORDERS_AT_ONCE: usize = 16;

pub trait FileWork: Send + 'static {
    type Order: Send;
    type Report: Send;

    /// The thread's name, and what it does.
    const NAME: &str;
    const ACTIVITY: &str;
    /// How often it takes a step without orders.
    const INTERVAL: Duration;

    fn step(&mut self, orders: Vec<Self::Order>) -> Self::Report;
}

pub struct FileThread<W: FileWork> {
    orders: mpsc::Sender<W::Order>,
    reports: tokio::sync::mpsc::Receiver<W::Report>,
    busy_since: Arc<Mutex<Option<Instant>>>,
}

impl<W: FileWork> FileThread<W> {
    pub fn start(mut work: W) -> io::Result<Self> {
        let (orders, inbox) = mpsc::channel();
        let (outbox, reports) = tokio::sync::mpsc::channel(1);
        let thread = Self {
            orders,
            reports,
            busy_since: Arc::default(),
        };
        let busy_since = thread.busy_since.clone();
        std::thread::Builder::new()
            .name(W::NAME.into())
            .spawn(move || {
                let mut first = Err(RecvTimeoutError::Timeout);
                while !matches!(first, Err(RecvTimeoutError::Disconnected)) {
                    *busy_since.lock() = Some(Instant::now());
                    let report = work.step(
                        first
                            .into_iter()
                            .chain(inbox.try_iter().take(ORDERS_AT_ONCE))
                            .collect(),
                    );
                    *busy_since.lock() = None;
                    let _ = outbox.blocking_send(report);
                    first = inbox.recv_timeout(W::INTERVAL);
                }
                // The end of the reports tells that this, too, is done.
                drop(work);
            })?;
        Ok(thread)
    }

    pub fn order(&self, order: W::Order) {
        let _ = self.orders.send(order);
    }

    /// It can be cancelled without loss.
    pub async fn report(&mut self) -> Option<W::Report> {
        self.reports.recv().await
    }

    pub fn hang(&self) -> Option<Problem> {
        let hangs = self
            .busy_since
            .lock()
            .is_some_and(|since| since.elapsed() > HANG_TIMEOUT);
        let cause = format!("{} hangs (keeping the last good state)", W::ACTIVITY);
        hangs.then(|| {
            Problem::new(
                cause,
                "check that they are plain files, and their file system",
            )
        })
    }

    /// Lets the work end and clean up, unless it hangs.
    pub async fn finish(mut self) {
        drop(self.orders);
        let _ = timeout(HANG_TIMEOUT, async {
            while self.reports.recv().await.is_some() {}
        })
        .await;
    }
}
