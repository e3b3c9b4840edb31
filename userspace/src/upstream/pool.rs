//! Idle connections. Each worker thread has a pool of its own.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::net::address::Address;
use crate::io::Conn;

const MAX_IDLE_PER_ADDRESS: usize = 32;

/// Connections are interchangeable only if all of this is equal.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Key {
    pub peer: Arc<str>,
    pub address: Address,
    pub trust: u64,
}

type Idle = HashMap<Key, Vec<(Conn, Instant)>>;

#[derive(Clone, Default)]
pub struct Pool(Arc<Mutex<Idle>>);

impl Pool {
    pub(super) fn slot(&self, key: Key) -> Slot {
        Slot {
            pool: self.clone(),
            key,
        }
    }

    /// Closes the connections that have been idle for `age`, or that the server has closed.
    pub fn expire(&self, age: Duration) {
        self.0.lock().retain(|_, idle| {
            idle.retain_mut(|(conn, since)| since.elapsed() < age && conn.is_quiet());
            !idle.is_empty()
        });
    }
}

/// The place in a pool for one kind of connection.
pub struct Slot {
    pool: Pool,
    key: Key,
}

impl Slot {
    /// The connection that was used last, unless it has been idle for longer than `max_idle`.
    pub fn take(&self, max_idle: Duration) -> Option<Conn> {
        let mut all = self.pool.0.lock();
        let idle = all.get_mut(&self.key)?;
        std::iter::from_fn(|| idle.pop_if(|(_, since)| since.elapsed() <= max_idle))
            .find_map(|(mut conn, _)| conn.is_quiet().then_some(conn))
    }

    pub fn clear(&self) {
        self.pool.0.lock().remove(&self.key);
    }

    pub fn put(self, mut conn: Conn) {
        let mut all = self.pool.0.lock();
        let idle = all.entry(self.key).or_default();
        if idle.len() < MAX_IDLE_PER_ADDRESS && conn.retire_to_pool() {
            idle.push((conn, Instant::now()));
        }
    }
}
