//! A TCP connection, with or without TLS, that reads into pooled buffers.

use std::{io, sync::Arc, time::Duration};

use bytes::Bytes;
use rustix::{event::PollFlags, net::RecvFlags};
use rustls::ClientConfig;
use socket2::SockRef;
use tokio::{
    io::Interest,
    net::TcpStream,
    task::coop::consume_budget,
    time::{Instant, timeout, timeout_at},
};

use super::{
    batch,
    budget::{Claim, DEEP_UNSENT},
    buffer::{self, LARGE_READ, SMALL_READ},
    pipe::Piped,
    tls::TlsClient,
    window::Window,
};
use crate::sys;

/// What waiting for more of a stream came to.
#[derive(Debug, PartialEq, Eq)]
pub enum Piece {
    /// Never empty.
    Data(Bytes),
    End,
    /// Nothing came in time. The stream may still go on.
    Silence,
}

pub struct Conn {
    tcp: TcpStream,
    tls: Option<Box<TlsClient>>,
    /// TLS with a proxy, inside which `tls` runs.
    outer_tls: Option<Box<TlsClient>>,
    outbox: Vec<u8>,
    sent: usize,
    /// What goes out after the outbox.
    piped: Option<Piped>,
    window: Window,
    batch_size: u32,
    unsent_limit: u32,
    send_claim: Claim,
    ack_timeout: Option<Duration>,
}

impl Conn {
    pub fn new(tcp: TcpStream) -> Self {
        Self {
            tcp,
            tls: None,
            outer_tls: None,
            outbox: Vec::new(),
            sent: 0,
            piped: None,
            window: Window::default(),
            batch_size: batch::NONE,
            unsent_limit: 0,
            send_claim: Claim::default(),
            ack_timeout: None,
        }
    }

    /// A second handshake runs inside the first, as through the tunnel of an `https://` proxy.
    pub async fn handshake(&mut self, config: Arc<ClientConfig>, name: &str) -> io::Result<()> {
        let mut hello = Vec::new();
        let tls = TlsClient::start(config, name, &mut hello)?;
        self.queue(&hello)?;
        self.outer_tls = self.tls.replace(Box::new(tls));
        while self.tls.as_ref().is_some_and(|tls| tls.is_handshaking()) {
            self.flush().await?;
            self.ready(Interest::READABLE).await?;
            self.try_read(SMALL_READ)?
                .ok_or(io::ErrorKind::UnexpectedEof)?;
        }
        // Our last handshake message leaves together with the request.
        Ok(())
    }

    pub fn certificate(&self) -> Option<&[u8]> {
        self.tls.as_ref()?.certificate()
    }

    /// Adds to what [`Conn::try_flush`] sends.
    pub fn queue(&mut self, plain: &[u8]) -> io::Result<()> {
        match (&mut self.tls, &mut self.outer_tls) {
            (Some(tls), Some(outer)) => {
                let mut sealed = Vec::new();
                tls.seal(plain, &mut sealed)?;
                outer.seal(&sealed, &mut self.outbox)
            }
            (Some(tls), None) => tls.seal(plain, &mut self.outbox),
            (None, _) => {
                self.outbox.extend_from_slice(plain);
                Ok(())
            }
        }
    }

    /// Like [`Conn::queue`], on a plain connection. Nothing may be added until it has been sent.
    pub fn queue_piped(&mut self, piped: Piped) {
        self.piped = Some(piped);
    }

    pub fn has_queued(&self) -> bool {
        !self.outbox.is_empty() || self.piped.is_some()
    }

    /// Sends as much as the socket takes now.
    pub fn try_flush(&mut self) -> io::Result<()> {
        match self.send_queued() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            sent => sent,
        }
    }

    fn send_queued(&mut self) -> io::Result<()> {
        while self.sent < self.outbox.len() {
            self.sent += self.tcp.try_write(&self.outbox[self.sent..])?;
        }
        (self.outbox, self.sent) = (Vec::new(), 0);
        if let Some(piped) = &mut self.piped {
            piped.try_send(&self.tcp)?;
        }
        self.piped = None;
        Ok(())
    }

    pub async fn flush(&mut self) -> io::Result<()> {
        while self.has_queued() {
            self.tcp.writable().await?;
            self.try_flush()?;
        }
        Ok(())
    }

    pub(super) fn tcp(&self) -> &TcpStream {
        &self.tcp
    }

    /// Every loop over a server's input waits here. A socket that is always ready would never
    /// suspend it, so this also takes turns with the thread's other tasks.
    pub async fn ready(&self, interest: Interest) -> io::Result<()> {
        consume_budget().await;
        self.tcp.ready(interest).await.map(drop)
    }

    /// Reads what has arrived, which may be nothing. `None` is the end of the stream.
    pub fn try_read(&mut self, wanted: usize) -> io::Result<Option<Bytes>> {
        if self.is_closed() {
            return Ok(None);
        }
        let Self {
            tcp,
            tls,
            outer_tls,
            outbox,
            ..
        } = self;
        let mut ended = false;
        let mut read = |into: &mut [u8]| {
            let received = receive(tcp, into)?;
            ended = received == Some(0);
            Ok(received.unwrap_or(0))
        };
        let bytes = buffer::fill(wanted, |buffer, size| match (&mut *tls, &mut *outer_tls) {
            (Some(tls), Some(outer)) => {
                let tunnelled = buffer::fill(size.min(LARGE_READ / 2), |buffer, size| {
                    outer.open(buffer, size, read, outbox)
                })?;
                open_tunnelled(tls, &tunnelled, buffer, outer, outbox)
            }
            (Some(tls), None) => tls.open(buffer, size, read, outbox),
            (None, _) => read(&mut buffer[..size]),
        })?;
        let is_over = ended || (bytes.is_empty() && self.is_closed());
        if !is_over {
            return Ok(Some(bytes));
        }
        // Many servers end without a close_notify; like Go, accept that between records.
        if self
            .layers()
            .any(|tls| tls.is_mid_record() && !tls.is_closed())
        {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(None)
    }

    fn layers(&self) -> impl Iterator<Item = &TlsClient> {
        self.tls.iter().chain(&self.outer_tls).map(Box::as_ref)
    }

    fn is_closed(&self) -> bool {
        self.layers().any(TlsClient::is_closed)
    }

    /// Waits up to `patience` for about `most` bytes more of a body, of which at least `expected`
    /// are still to come. It can be cancelled without loss.
    pub async fn read(
        &mut self,
        expected: u64,
        most: usize,
        silence_timeout: Duration,
    ) -> io::Result<Piece> {
        self.window.before_read(&self.tcp)?;
        let mut batch_size = self.next_batch_size(expected, most);
        // TLS records without data, such as session tickets, do not extend the wait.
        let mut start = Instant::now();
        while !self.is_closed() {
            self.set_batch_size(batch_size)?;
            let is_batch = batch_size != batch::NONE;
            let limit = if is_batch {
                batch::GATHER_TIMEOUT
            } else {
                silence_timeout
            };
            match timeout_at(start + limit, self.ready(Interest::READABLE)).await {
                Ok(ready) => ready?,
                Err(_) if is_batch => {
                    // Some bytes may have come, so only now can a silence begin.
                    (batch_size, start) = (batch::NONE, Instant::now());
                    continue;
                }
                Err(_) => return Ok(Piece::Silence),
            }
            let read = self.try_read(most)?;
            self.window.measure(&self.tcp)?;
            match read {
                Some(bytes) if bytes.is_empty() => {}
                Some(bytes) => {
                    self.window.claim.count_moved(bytes.len());
                    return Ok(Piece::Data(bytes));
                }
                None => break,
            }
        }
        Ok(Piece::End)
    }

    /// Like [`Conn::read`], into a pipe, for a connection without TLS on which bytes keep coming.
    /// If anything else is the case this gives `None`, and a read finds out what.
    pub async fn splice(&mut self, expected: u64, most: usize) -> Option<Piped> {
        if !self.is_plain() {
            return None;
        }
        self.window.before_read(&self.tcp).ok()?;
        self.set_batch_size(self.next_batch_size(expected, most))
            .ok()?;
        // A short splice may only have filled the pipe, so the kernel is asked whether a batch is there.
        let has_batch = || sys::check_ready(&self.tcp, PollFlags::IN);
        let _ = timeout(
            batch::GATHER_TIMEOUT,
            self.tcp.async_io(Interest::READABLE, has_batch),
        )
        .await;
        let most = usize::try_from(expected).map_or(most, |expected| expected.min(most));
        let piped = Piped::take_from(&self.tcp, most)?;
        self.window.claim.count_moved(piped.len());
        let _ = self.window.measure(&self.tcp);
        Some(piped)
    }

    pub fn is_plain(&self) -> bool {
        self.tls.is_none()
    }

    fn next_batch_size(&self, expected: u64, most: usize) -> u32 {
        if most >= LARGE_READ && self.window.has_room_for_batches() {
            batch::next_size(self.batch_size, expected)
        } else {
            batch::NONE
        }
    }

    /// Makes the connection fail if what it sends stays unacknowledged for this long.
    pub fn set_ack_timeout(&mut self, limit: Option<Duration>) -> io::Result<()> {
        if self.ack_timeout != limit {
            SockRef::from(&self.tcp).set_tcp_user_timeout(limit)?;
            self.ack_timeout = limit;
        }
        Ok(())
    }

    /// Makes room for the next piece of an upload. The kernel queues no more than a piece beyond
    /// what is in flight, unless the upload is fast and the budget has room.
    pub fn allow_unsent(&mut self, bytes: usize) -> io::Result<()> {
        self.send_claim.count_moved(bytes);
        let is_deep = self.send_claim.has_proved_fast() && self.send_claim.try_resize(DEEP_UNSENT);
        let limit = if is_deep {
            DEEP_UNSENT
        } else {
            bytes.max(SMALL_READ).next_power_of_two()
        };
        let limit = u32::try_from(limit).unwrap_or(u32::MAX);
        if limit > self.unsent_limit {
            SockRef::from(&self.tcp).set_tcp_notsent_lowat(limit)?;
            self.unsent_limit = limit;
        }
        Ok(())
    }

    /// Gets ready for another request, and says whether it is worth keeping for one.
    pub fn retire_to_pool(&mut self) -> bool {
        self.window.claim.forget_moved();
        (self.unsent_limit, self.send_claim) = (0, Claim::default());
        self.window.suits_pool() && self.set_batch_size(batch::NONE).is_ok()
    }

    fn set_batch_size(&mut self, size: u32) -> io::Result<()> {
        if std::mem::replace(&mut self.batch_size, size) != size {
            sys::set_receive_low_water(&self.tcp, size)?;
            self.window.measure(&self.tcp)?;
        }
        Ok(())
    }

    /// Whether an idle connection has neither been closed nor been sent anything.
    pub fn is_quiet(&mut self) -> bool {
        matches!(self.try_read(SMALL_READ), Ok(Some(bytes)) if bytes.is_empty())
    }
}

/// Decrypts into `buffer` what came out of the `outer` tunnel, and sends any answer back through it.
fn open_tunnelled(
    tls: &mut TlsClient,
    tunnelled: &[u8],
    buffer: &mut [u8],
    outer: &mut TlsClient,
    outbox: &mut Vec<u8>,
) -> io::Result<usize> {
    let copy = |into: &mut [u8]| {
        into.copy_from_slice(tunnelled);
        Ok(into.len())
    };
    let mut answer = Vec::new();
    let len = tls.open(buffer, tunnelled.len(), copy, &mut answer)?;
    if !answer.is_empty() {
        outer.seal(&answer, outbox)?;
    }
    Ok(len)
}

/// One `recv`; `None` if nothing has arrived.
///
/// A short read has emptied the socket, so tokio is told that it is no longer ready. That saves the
/// system call that would find out, and lets the next batch build up.
fn receive(tcp: &TcpStream, into: &mut [u8]) -> io::Result<Option<usize>> {
    let (size, mut received) = (into.len(), None);
    let outcome = tcp.try_io(Interest::READABLE, || {
        let (_, len) = rustix::net::recv(tcp, into, RecvFlags::empty())?;
        received = Some(len);
        if 0 < len && len < size {
            Err(io::ErrorKind::WouldBlock.into())
        } else {
            Ok(())
        }
    });
    match outcome {
        Err(error) if error.kind() != io::ErrorKind::WouldBlock => Err(error),
        _ => Ok(received),
    }
}
