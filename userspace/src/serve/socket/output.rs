//! hyper's writes to a client's socket, and the spliced bytes that go past it.

use std::{
    future::poll_fn,
    io::{self, IoSlice},
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    task::{Context, Poll, ready},
};

use futures_util::task::AtomicWaker;
use tokio::net::TcpStream;

use crate::io::Piped;

#[derive(Default)]
pub struct Output {
    /// Whether hyper has bytes that it has not written, and who waits for it to write them.
    has_unflushed: AtomicBool,
    on_flush: AtomicWaker,
    /// How many of the next bytes that hyper writes have been sent already.
    sent_ahead: AtomicUsize,
}

impl Output {
    /// Notes that hyper is being given bytes to write.
    pub fn expect_flush(&self) {
        self.has_unflushed.store(true, Relaxed);
    }

    pub fn note_flush(&self) {
        self.has_unflushed.store(false, Relaxed);
        self.on_flush.wake();
    }

    /// Waits until the kernel has the bytes that hyper was given.
    pub async fn wait_flushed(&self) {
        poll_fn(|cx| {
            if !self.has_unflushed.load(Relaxed) {
                return Poll::Ready(());
            }
            self.on_flush.register(cx.waker());
            Poll::Pending
        })
        .await;
    }

    /// Sends bytes in place of as many of the next that hyper writes. It must have been flushed.
    pub async fn send_past_hyper(&self, tcp: &TcpStream, piped: Piped) -> io::Result<()> {
        let length = piped.len();
        piped.send(tcp).await?;
        self.sent_ahead.fetch_add(length, Relaxed);
        Ok(())
    }

    pub fn poll_write(
        &self,
        tcp: &TcpStream,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let ahead @ 1.. = self.sent_ahead.load(Relaxed) {
            let left_out = ahead.min(bufs.iter().map(|buf| buf.len()).sum());
            self.sent_ahead.fetch_sub(left_out, Relaxed);
            return Poll::Ready(Ok(left_out));
        }
        loop {
            ready!(tcp.poll_write_ready(cx))?;
            match tcp.try_write_vectored(bufs) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                done => return Poll::Ready(done),
            }
        }
    }
}
