//! Read buffers, held only while data is in flight.
//!
//! A connection owns no buffer. It borrows one for a read, and the [`Bytes`] that hyper writes to
//! the client give it back when dropped. In the usual case a thread reuses one cache-warm buffer
//! for all of its streams.

use std::{
    cell::RefCell,
    io,
    sync::atomic::{AtomicUsize, Ordering},
};

use bytes::Bytes;

/// The most that one read asks for. System calls and wake-ups are paid per read.
pub const LARGE_READ: usize = 1 << 20;

/// A read of about one TLS record.
pub const SMALL_READ: usize = 17 << 10;

/// What a buffer has beyond a read, for TLS to work in.
pub const SLACK: usize = 128 << 10;

/// Less than this is copied out, rather than tie up a whole buffer.
const WORTH_LENDING: usize = 48 << 10;

/// With this many buffers stuck behind clients, reads become small. That bounds memory even when
/// the kernel, short of socket memory, takes less than it offered.
///
/// A stream that stalls with large socket buffers may hold one, and the budget's open half has room
/// for 32 such streams. The limit is above that, so that they cannot slow down those that move.
const MAX_LENT: usize = 40;

const MAX_SPARE: usize = 2;

static LENT: AtomicUsize = AtomicUsize::new(0);

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

struct Lease(Vec<u8>);

impl AsRef<[u8]> for Lease {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        LENT.fetch_sub(1, Ordering::Relaxed);
        let _ = SPARE.try_with(|spare| {
            let mut spare = spare.borrow_mut();
            if spare.len() < MAX_SPARE {
                spare.push(std::mem::take(&mut self.0));
            }
        });
    }
}

/// Calls `read` with a buffer and the size to read, at most `wanted`. It returns how many bytes at
/// the buffer's start are the result.
pub fn fill(
    wanted: usize,
    read: impl FnOnce(&mut [u8], usize) -> io::Result<usize>,
) -> io::Result<Bytes> {
    let most = if LENT.fetch_add(1, Ordering::Relaxed) < MAX_LENT {
        LARGE_READ
    } else {
        SMALL_READ
    };
    let spare = SPARE.with_borrow_mut(Vec::pop);
    let mut lease = Lease(spare.unwrap_or_else(|| vec![0; LARGE_READ + SLACK]));
    let len = read(&mut lease.0, wanted.min(most))?;
    if len < WORTH_LENDING {
        return Ok(Bytes::copy_from_slice(&lease.0[..len]));
    }
    let mut bytes = Bytes::from_owner(lease);
    bytes.truncate(len);
    Ok(bytes)
}

/// Splits up to `most` bytes off the front. Taking all leaves no hold on the buffer behind.
pub fn take(input: &mut Bytes, most: u64) -> Bytes {
    match usize::try_from(most) {
        Ok(most) if most < input.len() => input.split_to(most),
        _ => std::mem::take(input),
    }
}
