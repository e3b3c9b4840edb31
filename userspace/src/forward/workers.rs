//! The threads of the data path.
//!
//! Each runs a single-threaded runtime with its own connection pool, and a stream stays on one
//! thread: work stealing would drag its buffer from cache to cache.

use std::{
    io,
    num::NonZero,
    os::fd::AsRawFd,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use prometheus_client::metrics::counter::Counter;
use tokio::{
    runtime::{Builder, Handle},
    sync::watch,
};

use super::{Forwarder, connection, record::RateLimit};
use crate::upstream::Pool;

/// One thread moves more than a 10 Gbit/s link carries.
const MAX_THREADS: usize = 4;

/// Below the idle timeouts of common load balancers.
const POOL_IDLE: Duration = Duration::from_secs(50);

/// How long a client may keep a connection without a request. Go's clients give up first.
const CLIENT_IDLE: Duration = Duration::from_secs(120);

/// The same while closing or short of descriptors. A client that is about to send has time to.
pub const BRIEF_IDLE: Duration = Duration::from_millis(500);

pub struct Worker {
    pub runtime: Handle,
    pub pool: Pool,
    connections: AtomicUsize,
}

pub struct Workers {
    threads: Vec<Arc<Worker>>,
    /// Tells connections to close if they have been idle for this long.
    pub(super) sweep: watch::Sender<Duration>,
    file_limit: u64,
    last_shed: Mutex<(Option<Instant>, RateLimit)>,
    refused: Counter,
}

/// A connection's claim on a worker.
pub struct Seat {
    pub workers: Arc<Workers>,
    pub worker: Arc<Worker>,
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.worker.connections.fetch_sub(1, Relaxed);
    }
}

impl Workers {
    /// Starts a thread for each CPU that the cgroup's quota allows.
    pub fn start(file_limit: u64, refused: Counter) -> io::Result<Arc<Self>> {
        let count = std::thread::available_parallelism()
            .map_or(1, NonZero::get)
            .min(MAX_THREADS);
        let start = |index| {
            let runtime = Builder::new_current_thread()
                .enable_all()
                .max_blocking_threads(8)
                .build()?;
            let worker = Worker {
                runtime: runtime.handle().clone(),
                pool: Pool::default(),
                connections: 0.into(),
            };
            std::thread::Builder::new()
                .name(format!("forward-{index}"))
                .spawn(move || runtime.block_on(std::future::pending::<()>()))?;
            Ok(Arc::new(worker))
        };
        let workers = Arc::new(Self {
            threads: (0..count).map(start).collect::<io::Result<_>>()?,
            sweep: watch::Sender::new(CLIENT_IDLE),
            file_limit,
            last_shed: Mutex::default(),
            refused,
        });
        tokio::spawn(workers.clone().keep_house());
        Ok(workers)
    }

    /// One timer for all connections, rather than one for each request.
    async fn keep_house(self: Arc<Self>) {
        loop {
            tokio::time::sleep(Duration::from_secs(10)).await;
            self.close_idle(CLIENT_IDLE, POOL_IDLE);
        }
    }

    fn close_idle(&self, clients: Duration, pooled: Duration) {
        self.sweep.send_replace(clients);
        for worker in &self.threads {
            let pool = worker.pool.clone();
            worker.runtime.spawn(async move { pool.expire(pooled) });
        }
    }

    /// The runtime that accepts connections. A lone connection is served there too.
    pub(super) fn acceptor(&self) -> &Handle {
        &self.threads[0].runtime
    }

    /// Gives a new connection to the worker that has the fewest.
    pub(super) fn assign(
        self: &Arc<Self>,
        tcp: std::net::TcpStream,
        route: Arc<Forwarder>,
        ipv6: bool,
    ) {
        let Some(worker) = self
            .threads
            .iter()
            .min_by_key(|w| w.connections.load(Relaxed))
        else {
            return;
        };
        worker.connections.fetch_add(1, Relaxed);
        let seat = Seat {
            workers: self.clone(),
            worker: worker.clone(),
        };

        // The kernel hands out the lowest free descriptor, so its number says how many are in use.
        // The last eighth is kept for the upstream connections of clients already admitted.
        let in_use = u64::from(tcp.as_raw_fd().unsigned_abs());
        if in_use >= self.file_limit / 4 * 3 {
            self.shed();
        }
        if in_use < self.file_limit / 8 * 7 {
            worker
                .runtime
                .spawn(connection::serve(tcp, route, ipv6, seat));
        } else {
            self.refused.inc();
            connection::refuse(&tcp, route.port, self.file_limit);
        }
    }

    /// Makes room by closing what is idle.
    pub(super) fn shed(&self) {
        let (last, log) = &mut *self
            .last_shed
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        if last.is_none_or(|last| last.elapsed() >= BRIEF_IDLE / 2) {
            *last = Some(Instant::now());
            self.close_idle(BRIEF_IDLE, Duration::ZERO);
            if log.admit().is_some() {
                let limit = self.file_limit;
                tracing::warn!(
                    "close to the limit of {limit} open files; closing idle connections"
                );
            }
        }
    }

    pub fn connections(&self) -> usize {
        self.threads
            .iter()
            .map(|worker| worker.connections.load(Relaxed))
            .sum()
    }

    /// Waits until no client is connected.
    pub async fn drained(&self) {
        while self.connections() > 0 {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}
