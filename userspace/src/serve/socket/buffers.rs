//! Sizes a client's socket buffers: small, unless a long body gets a claim on the budget.

use std::{io, net::TcpListener, sync::Arc, time::Duration};

use socket2::SockRef;

use super::client::Client;
use crate::{
    io::{Claim, DEEP_UNSENT, LARGE_READ},
    sys,
};

/// How much of a body is read at once without a claim.
pub const NARROW_READ: usize = 32 << 10;

/// The most unsent data that the kernel queues for a client. The socket counts as writable below
/// half of that, so a read always fits.
const NARROW_UNSENT: u32 = 64 << 10;
const WIDE_UNSENT: usize = 2 << 20;

/// Receive buffers, of which the kernel makes twice as much. Loopback has no delay that would call
/// for more, and the wide one is the most that `net.core.rmem_max` allows by default.
const NARROW_RECEIVE: usize = 64 << 10;
const WIDE_RECEIVE: usize = 208 << 10;

/// What an upload with a wide buffer may hold: in that, in hyper, and on its way out.
const WIDE_UPLOAD: usize = 3 << 20;

/// Accepted sockets inherit these.
pub fn start_narrow(listener: &TcpListener) -> io::Result<()> {
    let socket = SockRef::from(listener);
    socket.set_tcp_notsent_lowat(NARROW_UNSENT)?;
    socket.set_recv_buffer_size(NARROW_RECEIVE)
}

/// A client's send buffer, during one response.
pub struct SendBuffer {
    client: Arc<Client>,
    claim: Claim,
}

impl SendBuffer {
    pub fn new(client: Arc<Client>) -> Self {
        Self {
            client,
            claim: Claim::default(),
        }
    }

    /// Widens it if the budget allows, and returns how much of the body to read at once.
    pub fn widen(&mut self) -> usize {
        let is_fast = self.claim.size() > 0 && self.claim.has_proved_fast();
        let unsent = if is_fast { DEEP_UNSENT } else { WIDE_UNSENT };
        if self.claim.size() < unsent && self.claim.try_resize(unsent) {
            let limit = u32::try_from(unsent).unwrap_or(u32::MAX);
            let _ = SockRef::from(&self.client.tcp).set_tcp_notsent_lowat(limit);
        }
        if self.claim.size() == 0 {
            NARROW_READ
        } else {
            LARGE_READ
        }
    }

    pub fn count_sent(&mut self, bytes: usize) {
        self.claim.count_moved(bytes);
    }
}

/// The end of the body is still in the buffer, so the claim lasts until the client has taken it.
impl Drop for SendBuffer {
    fn drop(&mut self) {
        if self.claim.size() == 0 {
            return;
        }
        let (client, claim) = (self.client.clone(), std::mem::take(&mut self.claim));
        tokio::spawn(async move {
            let _ = SockRef::from(&client.tcp).set_tcp_notsent_lowat(NARROW_UNSENT);
            // Waiting for room would not do, since a socket that has been shut down always has some.
            let is_connected = || client.tcp.peer_addr().is_ok();
            while sys::unsent_bytes(&client.tcp).is_ok_and(|unsent| unsent > NARROW_UNSENT)
                && is_connected()
            {
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
            drop(claim);
        });
    }
}

/// A client's receive buffer, during one upload.
pub struct ReceiveBuffer {
    client: Arc<Client>,
    claim: Claim,
}

impl ReceiveBuffer {
    pub fn new(client: Arc<Client>) -> Self {
        Self {
            client,
            claim: Claim::default(),
        }
    }

    pub fn is_wide(&self) -> bool {
        self.claim.size() > 0
    }

    /// Widens it if the budget allows.
    pub fn count_received(&mut self, bytes: usize) {
        self.claim.count_moved(bytes);
        let is_long = self.claim.moved() > NARROW_RECEIVE as u64;
        if is_long && !self.is_wide() && self.claim.try_resize(WIDE_UPLOAD) {
            let _ = SockRef::from(&self.client.tcp).set_recv_buffer_size(WIDE_RECEIVE);
            self.client.input.allow_large_reads(true);
        }
    }
}

impl Drop for ReceiveBuffer {
    fn drop(&mut self) {
        if self.is_wide() {
            let _ = SockRef::from(&self.client.tcp).set_recv_buffer_size(NARROW_RECEIVE);
            self.client.input.allow_large_reads(false);
        }
    }
}
