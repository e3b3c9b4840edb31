//! Keeps a connection's receive buffer within the budget.
//!
//! The kernel sizes it to suit the link, which no fixed size could, and enlarges it only during our
//! reads. So it is left alone while the budget has room for the next step, and frozen otherwise.

use std::io;

use socket2::SockRef;
use tokio::net::TcpStream;

use super::budget::Claim;
use crate::sys;

/// A buffer starts with this size under Linux's defaults, and so much needs no claim.
const INITIAL_SIZE: usize = 128 << 10;

/// One read may enlarge it by about this factor.
const GROWTH: usize = 4;

/// It takes a buffer of this size to gather a batch, and asking for batches makes it so.
const BATCHING_SIZE: usize = 2 << 20;

#[derive(Default)]
pub struct Window {
    pub claim: Claim,
    state: Sizing,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Sizing {
    #[default]
    Growing,
    Frozen,
    /// Before Linux 5.14, freezing takes `SO_RCVBUF`, which cannot be undone.
    FrozenForGood,
}

impl Window {
    pub fn before_read(&mut self, tcp: &TcpStream) -> io::Result<()> {
        let next_size = (self.size() * GROWTH).max(BATCHING_SIZE);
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
            // The kernel doubles it.
            SockRef::from(tcp).set_recv_buffer_size(self.size() / 2)?;
            self.state = Sizing::FrozenForGood;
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

    pub fn has_room_for_batches(&self) -> bool {
        self.state == Sizing::Growing || self.size() >= BATCHING_SIZE
    }

    /// Whether the connection is worth keeping for another request.
    pub fn suits_pool(&self) -> bool {
        self.claim.is_spare() && self.state != Sizing::FrozenForGood
    }

    fn size(&self) -> usize {
        INITIAL_SIZE + self.claim.size()
    }
}
