//! The one budget for content that is fetched before a client needs it.

use std::sync::Arc;

use bytes::Bytes;
use tokio::sync::{Semaphore, SemaphorePermit};

/// In bytes, for the whole process.
static BUDGET: Semaphore = Semaphore::const_new(64 << 20);

/// The right to hold so many bytes in memory.
#[derive(Clone)]
pub struct Reservation {
    _permit: Arc<SemaphorePermit<'static>>,
}

impl Reservation {
    pub fn try_new(bytes: u64) -> Option<Self> {
        let permit = BUDGET.try_acquire_many(bytes.try_into().ok()?).ok()?;
        Some(Self {
            _permit: Arc::new(permit),
        })
    }

    /// Content that keeps this reservation for as long as it waits for a slow client.
    pub fn cover(&self, content: Box<[u8]>) -> Bytes {
        Bytes::from_owner(Covered {
            content,
            _memory: self.clone(),
        })
    }
}

struct Covered {
    content: Box<[u8]>,
    _memory: Reservation,
}

impl AsRef<[u8]> for Covered {
    fn as_ref(&self) -> &[u8] {
        &self.content
    }
}
