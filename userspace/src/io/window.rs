//! Keeps a connection's receive buffer within the budget for socket buffers.
//!
//! The kernel sizes the buffer to suit the link, which no fixed size could do, and enlarges it only
//! during towline's reads. So the kernel's tuning stays on while the budget has room for the next
//! enlargement, and the size is frozen otherwise.

use std::io;

use socket2::SockRef;
use tokio::net::TcpStream;

use super::budget::Claim;
use crate::sys;

/// The size with which a receive buffer starts under Linux's defaults. This much needs no claim.
const INITIAL_SIZE: usize = 128 << 10;

/// Roughly the factor by which the kernel may enlarge the buffer during one read.
const GROWTH_FACTOR: usize = 4;

/// The buffer size that the kernel needs to gather a full batch. Asking for a batch enlarges the
/// buffer to this size.
const BATCHING_SIZE: usize = 2 << 20;

/// Controls the size of one socket's receive buffer. A `Conn` calls it before and after each read
/// of a body.
#[derive(Default)]
pub struct ReceiveWindow {
    /// The budget's share for what the buffer has beyond [`INITIAL_SIZE`].
    pub claim: Claim,
    state: Sizing,
}

/// Whether the kernel may enlarge the receive buffer.
#[derive(Clone, Copy, Default, PartialEq)]
enum Sizing {
    #[default]
    Growing,
    Frozen,
    /// Before Linux 5.14, freezing takes `SO_RCVBUF`, which cannot be undone.
    FrozenPermanently,
}

impl ReceiveWindow {
    /// Freezes the buffer's size if the budget has no room for the next enlargement, and unfreezes
    /// it once there is room.
    pub fn before_read(&mut self, tcp: &TcpStream) -> io::Result<()> {
        let next_size = (self.size() * GROWTH_FACTOR).max(BATCHING_SIZE);
        match (self.state, self.claim.find_room(next_size)) {
            (Sizing::Growing, false) => self.freeze(tcp)?,
            (Sizing::Frozen, true) => {
                sys::lock_receive_buffer(tcp, false)?;
                self.state = Sizing::Growing;
            }
            _ => {}
        }
        Ok(())
    }

    fn freeze(&mut self, tcp: &TcpStream) -> io::Result<()> {
        // `SO_RCVBUF` also shrinks a large buffer, to `net.core.rmem_max`.
        let loses_nothing = self.size() <= 2 * INITIAL_SIZE;
        if sys::lock_receive_buffer(tcp, true).is_ok() {
            self.state = Sizing::Frozen;
        } else if loses_nothing || self.claim.is_overdrawn() {
            // The kernel doubles the size that it is given.
            SockRef::from(tcp).set_recv_buffer_size(self.size() / 2)?;
            self.state = Sizing::FrozenPermanently;
        }
        Ok(())
    }

    /// Brings the claim up to date, after anything that may have enlarged the buffer.
    pub fn measure(&mut self, tcp: &TcpStream) -> io::Result<()> {
        if self.state == Sizing::Growing {
            let size = SockRef::from(tcp).recv_buffer_size()?;
            self.claim.resize(size.saturating_sub(INITIAL_SIZE));
        }
        Ok(())
    }

    /// Whether the buffer is large enough to gather a batch, or may still grow.
    pub fn has_room_for_batches(&self) -> bool {
        self.state == Sizing::Growing || self.size() >= BATCHING_SIZE
    }

    /// Whether the connection is worth keeping for another request.
    pub fn is_worth_pooling(&self) -> bool {
        self.claim.may_keep_while_idle() && self.state != Sizing::FrozenPermanently
    }

    fn size(&self) -> usize {
        INITIAL_SIZE + self.claim.size()
    }
}
