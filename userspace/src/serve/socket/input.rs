//! hyper's reads from a client's socket, which a long upload may widen or take over.

use std::{
    io,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    task::{Context, Poll, ready},
};

use bytes::BufMut;
use tokio::{
    io::{Interest, ReadBuf},
    net::TcpStream,
    sync::Notify,
};

/// hyper's buffer grows to the size of its reads, and a stalled upload holds three such pieces. This
/// is just under the size at which it would grow further.
const SMALL_READ: usize = 15 << 10;

#[derive(Default)]
pub struct Input {
    /// Whether hyper has yet to read the end of a request's body.
    pub hyper_awaits_body: AtomicBool,
    /// Whether hyper is to read no more, and told when it tries to.
    is_withheld: AtomicBool,
    on_withheld_read: Notify,
    has_large_reads: AtomicBool,
    has_ended: AtomicBool,
}

impl Input {
    /// From now on, hyper gets nothing more from the socket.
    pub fn withhold_from_hyper(&self) {
        self.is_withheld.store(true, Relaxed);
    }

    /// Waits until hyper, from which the socket is withheld, has passed on all that it had read.
    pub async fn hyper_has_run_dry(&self) {
        self.on_withheld_read.notified().await;
    }

    pub fn allow_large_reads(&self, allowed: bool) {
        self.has_large_reads.store(allowed, Relaxed);
    }

    /// Whether the client's FIN has been read.
    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Relaxed)
    }

    pub fn poll_read(
        &self,
        tcp: &TcpStream,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.is_withheld.load(Relaxed) {
            self.on_withheld_read.notify_one();
            return Poll::Pending;
        }
        loop {
            ready!(tcp.poll_read_ready(cx))?;
            // `try_read_buf` leaves hyper's spare capacity untouched, and so unmapped.
            let is_large = self.has_large_reads.load(Relaxed);
            let mut room = (&mut *buf).limit(if is_large { usize::MAX } else { SMALL_READ });
            match tcp.try_read_buf(&mut room) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Poll::Ready(Err(error)),
                Ok(len) => {
                    if room.has_remaining_mut() {
                        self.emptied(tcp, len);
                    }
                    return Poll::Ready(Ok(()));
                }
            }
        }
    }

    /// Notes a read that got only `len` bytes, so that no system call has to learn the same again.
    fn emptied(&self, tcp: &TcpStream, len: usize) {
        if len == 0 {
            self.has_ended.store(true, Relaxed);
        } else {
            // This clears tokio's readiness. Only this thread sets it, so no event is lost.
            let _ = tcp.try_io::<()>(Interest::READABLE, || Err(io::ErrorKind::WouldBlock.into()));
        }
    }
}
