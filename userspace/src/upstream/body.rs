//! A response body, read piece by piece at the pace of whoever asks.

use std::{io, time::Duration};

use bytes::Bytes;

use super::{http1::head::Framing, pool::Slot};
use crate::io::{Conn, Piece, Piped, take};

/// What a body's framing tells of its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Length {
    /// This many bytes are left.
    Known(u64),
    /// A last chunk marks the end.
    Chunked,
    /// It ends with the connection, so a cut looks like the end.
    UntilClose,
}

impl Length {
    pub fn known(self) -> Option<u64> {
        match self {
            Self::Known(left) => Some(left),
            Self::Chunked | Self::UntilClose => None,
        }
    }
}

pub struct Body {
    /// `None` once the body has been received in full.
    conn: Option<Conn>,
    /// Received, and not yet handed out.
    unread: Bytes,
    framing: Framing,
    /// Where the connection goes afterwards, if it can be reused.
    slot: Option<Slot>,
}

impl Body {
    pub(super) fn new(conn: Conn, unread: Bytes, framing: Framing, slot: Option<Slot>) -> Self {
        Self {
            conn: Some(conn),
            unread,
            framing,
            slot,
        }
    }

    pub fn length(&self) -> Length {
        match self.framing {
            Framing::Length(left) => Length::Known(left),
            Framing::Chunked(_) => Length::Chunked,
            Framing::Close => Length::UntilClose,
        }
    }

    /// All of the body, if it came together with the head.
    pub fn take_whole(&mut self) -> Option<Bytes> {
        let has_arrived = self.length().known()? <= self.unread.len() as u64;
        has_arrived.then(|| self.decode().ok())?
    }

    /// Waits up to `patience` for the next piece, of about `most` bytes or fewer.
    /// It can be cancelled without loss.
    pub async fn next(&mut self, most: usize, timeout: Duration) -> io::Result<Piece> {
        loop {
            let data = self.decode()?;
            if !data.is_empty() {
                return Ok(Piece::Data(data));
            }
            let expected = self.length().known().unwrap_or(0);
            let Some(conn) = &mut self.conn else {
                return Ok(Piece::End);
            };
            // A long body has to outlast a brief outage, in which keep-alive probes get lost.
            conn.set_ack_timeout(None)?;
            match conn.read(expected, most, timeout).await? {
                Piece::Data(bytes) => self.unread = bytes,
                Piece::Silence => return Ok(Piece::Silence),
                Piece::End if self.framing == Framing::Close => self.conn = None,
                Piece::End => return Err(io::ErrorKind::UnexpectedEof.into()),
            }
        }
    }

    /// The next piece in a pipe, if the framing and the connection allow that. See [`Conn::splice`].
    pub async fn splice(&mut self, most: usize) -> Option<Piped> {
        let (Framing::Length(left), Some(conn)) = (&mut self.framing, &mut self.conn) else {
            return None;
        };
        if !self.unread.is_empty() {
            return None;
        }
        conn.set_ack_timeout(None).ok()?;
        let piped = conn.splice(*left, most).await?;
        *left -= piped.len() as u64;
        if *left == 0 {
            self.release();
        }
        Some(piped)
    }

    /// Takes data out of what has been received, and releases the connection after the last.
    fn decode(&mut self) -> io::Result<Bytes> {
        let (data, is_last) = match &mut self.framing {
            Framing::Length(left) => {
                let data = take(&mut self.unread, *left);
                *left -= data.len() as u64;
                (data, *left == 0)
            }
            Framing::Chunked(dechunker) => {
                (dechunker.decode_all(&mut self.unread)?, dechunker.is_done())
            }
            Framing::Close => (std::mem::take(&mut self.unread), false),
        };
        if self.unread.is_empty() {
            // An empty slice would still pin its buffer.
            self.unread = Bytes::new();
        }
        if is_last {
            self.release();
        }
        Ok(data)
    }

    fn release(&mut self) {
        // Bytes beyond the end mean that the server frames differently than we do.
        let is_clean = self.unread.is_empty();
        if let (Some(conn), Some(slot)) = (self.conn.take(), self.slot.take())
            && is_clean
        {
            slot.put(conn);
        }
    }
}

/// An unwanted body that has already arrived, such as a redirect's, need not cost the connection.
impl Drop for Body {
    fn drop(&mut self) {
        if self.conn.is_some() {
            let _ = self.decode();
        }
    }
}
