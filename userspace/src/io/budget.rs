//! A budget for socket buffers.
//!
//! cgroup v2 charges them to the pod, and those of a stalled stream are full. Left to itself, the
//! kernel lets them grow to several MiB each. So a stream starts with small buffers, which cost
//! about 250 KiB in all, and has large ones only while it holds a [`Claim`] for them.
//!
//! Full buffers cannot be taken back, so stalled streams may use up the budget. Half of it is
//! therefore kept for streams that have shown that they move.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

/// What each half of the budget holds.
const CAPACITY: usize = 64 << 20;

/// A stream that has moved this many bytes may use the reserved half.
const PROOF_OF_SPEED: u64 = 16 << 20;

/// The unsent data that a stream which has proved fast may claim, so that it is seldom woken. It is
/// all that Linux allows by default.
pub const DEEP_UNSENT: usize = 4 << 20;

/// The bytes that are claimed of each half.
#[derive(Default)]
struct Budget {
    open: AtomicUsize,
    reserved: AtomicUsize,
}

static BUDGET: Budget = Budget {
    open: AtomicUsize::new(0),
    reserved: AtomicUsize::new(0),
};

/// One stream's share of the budget, until it is dropped.
pub struct Claim {
    budget: &'static Budget,
    half: &'static AtomicUsize,
    size: usize,
    moved: u64,
}

impl Default for Claim {
    fn default() -> Self {
        Self::on(&BUDGET)
    }
}

impl Claim {
    fn on(budget: &'static Budget) -> Self {
        Self {
            budget,
            half: &budget.open,
            size: 0,
            moved: 0,
        }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    pub fn moved(&self) -> u64 {
        self.moved
    }

    pub fn has_proved_fast(&self) -> bool {
        self.moved >= PROOF_OF_SPEED
    }

    pub fn count_moved(&mut self, bytes: usize) {
        self.moved += bytes as u64;
    }

    /// Starts over for another body, whose client may be slow.
    pub fn forget_moved(&mut self) {
        self.moved = 0;
    }

    /// Makes the claim `size` bytes, if there is room for that.
    pub fn try_resize(&mut self, size: usize) -> bool {
        let fits = self.size >= size || self.find_room(size);
        if fits {
            self.resize(size);
        }
        fits
    }

    /// Whether the claim could grow to `size`. It moves to the half that has the room.
    pub fn find_room(&mut self, size: usize) -> bool {
        let Budget { open, reserved } = self.budget;
        let halves: &[&AtomicUsize] = if self.has_proved_fast() {
            &[reserved, open]
        } else {
            &[open]
        };
        for &half in halves {
            let is_current = std::ptr::eq(half, self.half);
            let own = if is_current { self.size } else { 0 };
            if half.load(Relaxed) - own + size > CAPACITY {
                continue;
            }
            if !is_current {
                half.fetch_add(self.size, Relaxed);
                self.half.fetch_sub(self.size, Relaxed);
                self.half = half;
            }
            return true;
        }
        false
    }

    /// Records a size that is a fact already, with room or without.
    pub fn resize(&mut self, size: usize) {
        if size != self.size {
            self.half.fetch_add(size, Relaxed);
            self.half.fetch_sub(self.size, Relaxed);
            self.size = size;
        }
    }

    /// Whether more is claimed of its half than that holds.
    pub fn is_overdrawn(&self) -> bool {
        self.half.load(Relaxed) > CAPACITY
    }

    /// Whether an idle connection may keep it, since others have no need of it.
    pub fn is_spare(&self) -> bool {
        self.size == 0 || self.half.load(Relaxed) <= CAPACITY / 2
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    fn claims_that_fit(budget: &'static Budget, moved: usize) -> Vec<Claim> {
        let claim = |_| {
            let mut claim = Claim::on(budget);
            claim.count_moved(moved);
            claim.try_resize(MIB).then_some(claim)
        };
        (0..1000).filter_map(claim).collect()
    }

    #[test]
    fn stalled_streams_leave_half_to_those_that_move() {
        let budget = Box::leak(Box::default());
        let stalled = claims_that_fit(budget, 15 * MIB);
        let moving = claims_that_fit(budget, 16 * MIB);
        assert_eq!((stalled.len(), moving.len()), (64, 64));
        drop((stalled, moving));
        assert_eq!(claims_that_fit(budget, 16 * MIB).len(), 128);
    }

    #[test]
    fn a_stream_that_proves_fast_gives_its_share_back_to_newcomers() {
        let budget = Box::leak(Box::default());
        let mut stalled = claims_that_fit(budget, 0);
        assert!(!stalled[0].try_resize(8 * MIB) && !stalled[0].is_spare());
        stalled[0].count_moved(16 * MIB);
        assert!(stalled[0].try_resize(8 * MIB));
        assert_eq!(claims_that_fit(budget, 0).len(), 1);
    }
}
