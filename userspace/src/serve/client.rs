//! A client's socket, shared between hyper and the body that it is being sent.

use std::{
    future::poll_fn,
    io::{self, IoSlice},
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::{Duration, Instant},
};

use bytes::BufMut;
use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use rustix::event::PollFlags;
use tokio::{
    io::{AsyncRead, AsyncWrite, Interest, ReadBuf},
    net::TcpStream,
    sync::Notify,
    time::timeout,
};

use super::half_close::HangUp;
use crate::{io::Piped, sys};

/// How long a closing connection takes input and drops it: in all, and with none coming. A client
/// may send the whole of a refused upload before it reads the answer.
const LINGER: Duration = Duration::from_secs(30);
const LINGER_IDLE: Duration = Duration::from_secs(1);

/// hyper's buffer grows to the size of its reads, and a stalled upload holds three such pieces. This
/// is just under the size at which it would grow further.
const SMALL_READ: usize = 15 << 10;

/// How long a client may take over a handshake and a request's head while its route closes. Go gives
/// a TLS handshake as long.
const REQUEST_PATIENCE: Duration = Duration::from_secs(10);

pub struct Client {
    pub tcp: TcpStream,
    pub hang_up: HangUp,
    /// Whether hyper has yet to read the end of a request's body.
    pub hyper_awaits_body: AtomicBool,
    /// Whether hyper is to read no more, and told when it tries to.
    is_withheld: AtomicBool,
    on_withheld_read: Notify,
    requests: AtomicU32,
    /// Whether hyper still has bytes that the socket would not take.
    blocked: AtomicBool,
    /// Whether the client's FIN has been read.
    finished: AtomicBool,
    has_large_reads: AtomicBool,
    /// Whether hyper has written all that it was given, and who waits for that.
    is_flushed: AtomicBool,
    on_flush: AtomicWaker,
    /// How many of the next bytes that hyper writes have been sent already.
    sent_ahead: AtomicUsize,
    last_request: Mutex<Instant>,
    /// Whether it has yet to send its first request, or has sent some of the next.
    owes_request: AtomicBool,
    /// Told when a request ends, or a write gets through.
    progress: Notify,
}

impl Client {
    pub fn new(tcp: TcpStream) -> Arc<Self> {
        Arc::new(Self {
            tcp,
            hang_up: HangUp::default(),
            hyper_awaits_body: AtomicBool::new(false),
            is_withheld: AtomicBool::new(false),
            on_withheld_read: Notify::new(),
            requests: AtomicU32::new(0),
            blocked: AtomicBool::new(false),
            finished: AtomicBool::new(false),
            has_large_reads: AtomicBool::new(false),
            is_flushed: AtomicBool::new(true),
            on_flush: AtomicWaker::new(),
            sent_ahead: AtomicUsize::new(0),
            last_request: Mutex::new(Instant::now()),
            owes_request: AtomicBool::new(true),
            progress: Notify::new(),
        })
    }

    /// Waits until the socket has room for a large write.
    ///
    /// Reading from upstream only then is what keeps a slow client cheap: its backlog stays in the
    /// kernel's buffers, and no buffer of ours waits with it.
    pub async fn wait_writable(&self) {
        let check = || sys::check_ready(&self.tcp, PollFlags::OUT);
        // A broken socket shows in the write that follows.
        let _ = self.tcp.async_io(Interest::WRITABLE, check).await;
    }

    /// Notes that hyper is being given bytes to write.
    pub fn expect_flush(&self) {
        self.is_flushed.store(false, Relaxed);
    }

    /// Waits until the kernel has those bytes.
    pub async fn wait_flushed(&self) {
        poll_fn(|cx| {
            if self.is_flushed.load(Relaxed) {
                return Poll::Ready(());
            }
            self.on_flush.register(cx.waker());
            Poll::Pending
        })
        .await;
    }

    /// Sends bytes in place of as many of the next that hyper writes. It must have been flushed.
    pub async fn send_past_hyper(&self, piped: Piped) -> io::Result<()> {
        let length = piped.len();
        piped.send(&self.tcp).await?;
        self.sent_ahead.fetch_add(length, Relaxed);
        Ok(())
    }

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

    pub fn begin_request(self: &Arc<Self>) -> InHand {
        self.requests.fetch_add(1, Relaxed);
        InHand(self.clone())
    }

    /// Whether it has had no request in hand for this long, so that closing it loses nothing.
    pub fn is_idle_for(&self, time: Duration) -> bool {
        self.idle_since()
            .is_some_and(|since| since.elapsed() >= time)
    }

    /// Waits until it has been idle for this long, and has had time to send a request that it owes.
    pub async fn settled(&self, time: Duration) {
        self.idle_for(time).await;
        let deadline = Instant::now() + REQUEST_PATIENCE;
        while self.owes_request.load(Relaxed) && Instant::now() < deadline {
            tokio::time::sleep(time).await;
            self.idle_for(time).await;
        }
    }

    /// Waits until [`Client::is_idle_for`] holds.
    async fn idle_for(&self, time: Duration) {
        while !self.is_idle_for(time) {
            match self.idle_since() {
                Some(since) => tokio::time::sleep_until((since + time).into()).await,
                None => self.progress.notified().await,
            }
        }
    }

    fn idle_since(&self) -> Option<Instant> {
        let is_busy = self.requests.load(Relaxed) > 0 || self.blocked.load(Relaxed);
        (!is_busy).then(|| *self.last_request.lock())
    }

    /// Notes a read that got only `len` bytes, so that no system call has to learn the same again.
    fn emptied(&self, len: usize) {
        if len == 0 {
            self.finished.store(true, Relaxed);
        } else {
            // This clears tokio's readiness. Only this thread sets it, so no event is lost.
            let _ = self
                .tcp
                .try_io::<()>(Interest::READABLE, || Err(io::ErrorKind::WouldBlock.into()));
        }
    }

    /// Ends with a FIN. Closing a socket with unread input sends a reset instead, which can destroy
    /// a response in transit, and after which containerd does not resume.
    pub async fn close(&self) {
        if self.finished.load(Relaxed) {
            return;
        }
        let _ = rustix::net::shutdown(&self.tcp, rustix::net::Shutdown::Write);
        // In a closure, the buffer is on the stack rather than part of every connection's future.
        let read = || self.tcp.try_read(&mut [0; 16 << 10]);
        let discard = async {
            while let Ok(Ok(())) = timeout(LINGER_IDLE, self.tcp.readable()).await {
                match read() {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                    Ok(0) | Err(_) => break,
                    Ok(_) => tokio::task::coop::consume_budget().await,
                }
            }
        };
        let _ = timeout(LINGER, discard).await;
    }
}

/// Keeps a client from counting as idle, until it is dropped.
pub struct InHand(Arc<Client>);

impl InHand {
    pub fn client(&self) -> &Arc<Client> {
        &self.0
    }
}

impl Drop for InHand {
    fn drop(&mut self) {
        self.0.requests.fetch_sub(1, Relaxed);
        *self.0.last_request.lock() = Instant::now();
        self.0.owes_request.store(false, Relaxed);
        self.0.progress.notify_one();
    }
}

/// The socket as hyper and rustls want it.
pub struct Io(pub Arc<Client>);

impl AsyncRead for Io {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.0.is_withheld.load(Relaxed) {
            self.0.on_withheld_read.notify_one();
            return Poll::Pending;
        }
        loop {
            ready!(self.0.tcp.poll_read_ready(cx))?;
            // `try_read_buf` leaves hyper's spare capacity untouched, and so unmapped.
            let is_large = self.0.has_large_reads.load(Relaxed);
            let mut room = (&mut *buf).limit(if is_large { usize::MAX } else { SMALL_READ });
            match self.0.tcp.try_read_buf(&mut room) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Poll::Ready(Err(error)),
                Ok(len) => {
                    self.0.owes_request.store(true, Relaxed);
                    if room.has_remaining_mut() {
                        self.0.emptied(len);
                    }
                    return Poll::Ready(Ok(()));
                }
            }
        }
    }
}

impl AsyncWrite for Io {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if let ahead @ 1.. = self.0.sent_ahead.load(Relaxed) {
            let left_out = ahead.min(bufs.iter().map(|buf| buf.len()).sum());
            self.0.sent_ahead.fetch_sub(left_out, Relaxed);
            return Poll::Ready(Ok(left_out));
        }
        self.0.blocked.store(true, Relaxed);
        loop {
            ready!(self.0.tcp.poll_write_ready(cx))?;
            match self.0.tcp.try_write_vectored(bufs) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                done => {
                    self.0.blocked.store(false, Relaxed);
                    self.0.progress.notify_one();
                    return Poll::Ready(done);
                }
            }
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    /// hyper and rustls call this once they have nothing left to write.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.0.is_flushed.store(true, Relaxed);
        self.0.on_flush.wake();
        Poll::Ready(Ok(()))
    }

    /// [`Client::close`] does that.
    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
