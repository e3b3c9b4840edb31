//! Streams a request's body to the server, while listening for an early answer.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream::BoxStream};
use tokio::{io::Interest, time::timeout};

use super::http1::{head::Head, reader::HeadReader};
use crate::io::{Conn, Piped};

/// How long to wait for `100 Continue` from a server that may never send one.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

/// How long an upload may stand still. A registry can take minutes to commit a large blob.
const UPLOAD_IDLE: Duration = Duration::from_secs(600);

/// A request's body, which can be sent once.
pub struct Upload {
    /// `None` if it is sent in chunks.
    pub length: Option<u64>,
    pub pieces: BoxStream<'static, Result<Outgoing, String>>,
    /// Set once it is known that the connection can take pieces in pipes.
    pub may_splice: Arc<AtomicBool>,
}

pub enum Outgoing {
    Bytes(Bytes),
    /// Only for a body with a length.
    Piped(Piped),
}

impl Outgoing {
    pub fn len(&self) -> usize {
        match self {
            Self::Bytes(bytes) => bytes.len(),
            Self::Piped(piped) => piped.len(),
        }
    }
}

pub enum UploadError {
    Client(String),
    Server(io::Error),
}

impl From<io::Error> for UploadError {
    fn from(error: io::Error) -> Self {
        Self::Server(error)
    }
}

impl Upload {
    /// Sends the body after the queued head, a piece at a time, and waits for the final head.
    ///
    /// The server may answer before it has the whole body. The client's body is not touched before
    /// the server has agreed to `Expect: 100-continue`, because that is what makes hyper tell the
    /// client.
    pub(super) async fn send(
        mut self,
        conn: &mut Conn,
        heads: &mut HeadReader,
        expects_continue: bool,
    ) -> Result<Head, UploadError> {
        // A server that is slow to read leaves data unacknowledged too.
        conn.set_ack_timeout(None)?;
        self.may_splice.store(conn.is_plain(), Relaxed);
        if expects_continue {
            conn.flush().await?;
            if let Ok(head) = timeout(CONTINUE_TIMEOUT, heads.read(conn)).await {
                let head = head?;
                if !head.status.is_informational() {
                    return Ok(head.ending_connection());
                }
            }
        }
        loop {
            if conn.try_flush().is_err() {
                let last_words = timeout(UPLOAD_IDLE, heads.read_final(conn)).await;
                return Ok(last_words.map_err(io::Error::from)??.ending_connection());
            }
            let is_blocked = conn.has_queued();
            let wants_piece = !is_blocked && self.length != Some(0);
            match heads.try_read(conn)? {
                Some(head) if head.status.is_informational() => continue,
                Some(head) if is_blocked || wants_piece => return Ok(head.ending_connection()),
                Some(head) => return Ok(head),
                None => {}
            }
            let interest = if is_blocked {
                Interest::READABLE | Interest::WRITABLE
            } else {
                Interest::READABLE
            };
            tokio::select! {
                ready = conn.ready(interest) => ready?,
                piece = self.pieces.next(), if wants_piece => {
                    self.queue(conn, piece.transpose().map_err(UploadError::Client)?)?;
                }
                () = tokio::time::sleep(UPLOAD_IDLE) => return Err(if wants_piece {
                    UploadError::Client("it stalled".into())
                } else {
                    UploadError::Server(io::ErrorKind::TimedOut.into())
                }),
            }
        }
    }

    /// Frames the next piece, or the end. `length` counts down to what is still to be queued.
    fn queue(&mut self, conn: &mut Conn, piece: Option<Outgoing>) -> Result<(), UploadError> {
        // Pieces are large only if the budget for socket buffers had room for this upload.
        conn.allow_unsent(piece.as_ref().map_or(0, Outgoing::len))?;
        match (piece, &mut self.length) {
            (Some(piece), Some(left)) => {
                *left = left.saturating_sub(piece.len() as u64);
                match piece {
                    Outgoing::Bytes(bytes) => conn.queue(&bytes)?,
                    Outgoing::Piped(piped) => conn.queue_piped(piped),
                }
            }
            (Some(Outgoing::Piped(_)), None) => {
                return Err(UploadError::Client("it has no length".into()));
            }
            (Some(Outgoing::Bytes(piece)), None) if piece.is_empty() => {}
            (Some(Outgoing::Bytes(piece)), None) => {
                let size = format!("{:x}\r\n", piece.len());
                conn.queue(&[size.as_bytes(), &piece, b"\r\n"].concat())?;
            }
            (None, None) => {
                self.length = Some(0);
                conn.queue(b"0\r\n\r\n")?;
            }
            (None, Some(_)) => {
                return Err(UploadError::Client("it is shorter than announced".into()));
            }
        }
        Ok(())
    }
}
