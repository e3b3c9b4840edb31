//! Pipes, through which `splice` moves plain bytes from socket to socket without copying them.
//!
//! Like a buffer, a pipe is borrowed for one piece, and in the usual case a thread needs only one.

use std::{cell::Cell, io, os::fd::OwnedFd};

use rustix::pipe::{self, PipeFlags, SpliceFlags};
use tokio::{
    io::Interest,
    net::TcpStream,
    sync::{Semaphore, SemaphorePermit},
};

/// The most that Linux allows by default. It counts pages, and a packet may fill little of one.
const CAPACITY: usize = 1 << 20;

/// All of a user's pipes share 64 MiB, and other programs run as ours. Without a pipe, bytes are copied.
static PIPES: Semaphore = Semaphore::const_new(8);

thread_local! {
    static SPARE: Cell<Option<Ends>> = const { Cell::new(None) };
}

struct Ends {
    reading: OwnedFd,
    writing: OwnedFd,
    _counted: SemaphorePermit<'static>,
}

impl Ends {
    fn open() -> Option<Self> {
        let counted = PIPES.try_acquire().ok()?;
        let (reading, writing) = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK).ok()?;
        // A small one works too.
        let _ = pipe::fcntl_setpipe_size(&writing, CAPACITY);
        Some(Self {
            reading,
            writing,
            _counted: counted,
        })
    }
}

/// A piece of a body that lies in a pipe.
pub struct Piped {
    /// `None` once it has been sent.
    ends: Option<Ends>,
    left: usize,
}

impl Piped {
    /// Up to `most` of the bytes that have arrived, if there are any and a pipe is to be had.
    pub(super) fn take_from(tcp: &TcpStream, most: usize) -> Option<Self> {
        let ends = SPARE.take().or_else(Ends::open)?;
        if let Ok(left @ 1..) =
            pipe::splice(tcp, None, &ends.writing, None, most, SpliceFlags::NONBLOCK)
        {
            return Some(Self {
                ends: Some(ends),
                left,
            });
        }
        SPARE.set(Some(ends));
        None
    }

    /// The bytes that are still in the pipe.
    pub fn len(&self) -> usize {
        self.left
    }

    /// Fails with `WouldBlock` unless the socket takes all that is left.
    pub(super) fn try_send(&mut self, tcp: &TcpStream) -> io::Result<()> {
        while let Some(Ends { reading, .. }) = &self.ends {
            let splice = || {
                Ok(pipe::splice(
                    reading,
                    None,
                    tcp,
                    None,
                    self.left,
                    SpliceFlags::NONBLOCK,
                )?)
            };
            self.left -= tcp.try_io(Interest::WRITABLE, splice)?;
            if self.left == 0 {
                SPARE.set(self.ends.take());
            }
        }
        Ok(())
    }

    pub async fn send(mut self, tcp: &TcpStream) -> io::Result<()> {
        loop {
            match self.try_send(tcp) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => tcp.writable().await?,
                sent => return sent,
            }
        }
    }
}
