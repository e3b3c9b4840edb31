//! A response body, read piece by piece at the pace of whoever asks.

use std::{io, time::Duration};

use bytes::Bytes;

use super::{chunked::take, conn::Conn, endpoints::Blame, http1::Framing, pool::Slot};

pub struct Body {
    /// `None` once the body has been received in full.
    pub(super) conn: Option<Conn>,
    /// Received, and not yet handed out.
    pub(super) unread: Bytes,
    pub(super) framing: Framing,
    /// Where the connection goes afterwards, if it can be reused.
    pub(super) slot: Option<Slot>,
    pub(super) blame: Blame,
}

impl Body {
    /// How many bytes are left, if the server said.
    pub fn remaining(&self) -> Option<u64> {
        match self.framing {
            Framing::Length(left) => Some(left),
            _ => None,
        }
    }

    /// The next piece, which is never empty. Fails after a silence of `stall`.
    pub async fn next(&mut self, stall: Duration) -> io::Result<Option<Bytes>> {
        let next = self.advance(stall).await;
        if next.is_err() {
            self.blame.failed();
        }
        next
    }

    async fn advance(&mut self, stall: Duration) -> io::Result<Option<Bytes>> {
        loop {
            let data = self.decode()?;
            if !data.is_empty() {
                return Ok(Some(data));
            }
            let expected = self.remaining().unwrap_or(0);
            let Some(conn) = &mut self.conn else {
                return Ok(None);
            };
            match conn.read(expected, stall).await? {
                Some(bytes) => self.unread = bytes,
                None if self.framing == Framing::Close => self.conn = None,
                None => return Err(io::ErrorKind::UnexpectedEof.into()),
            }
        }
    }

    /// Takes data out of what has been received, and releases the connection after the last.
    fn decode(&mut self) -> io::Result<Bytes> {
        let (data, done) = match &mut self.framing {
            Framing::Length(left) => {
                let data = take(&mut self.unread, *left);
                *left -= data.len() as u64;
                (data, *left == 0)
            }
            Framing::Chunked(dechunker) => {
                (dechunker.decode(&mut self.unread)?, dechunker.is_done())
            }
            Framing::Close => (std::mem::take(&mut self.unread), false),
        };
        if self.unread.is_empty() {
            // An empty slice would still pin its buffer.
            self.unread = Bytes::new();
        }
        // Bytes beyond the end mean that the server frames differently than we do.
        if done
            && let (Some(conn), Some(slot), true) =
                (self.conn.take(), self.slot.take(), self.unread.is_empty())
        {
            slot.put(conn);
        }
        Ok(data)
    }
}

/// An unwanted body that has already arrived, such as a redirect's, need not cost the connection.
impl Drop for Body {
    fn drop(&mut self) {
        while self.conn.is_some() && self.decode().is_ok_and(|data| !data.is_empty()) {}
    }
}
