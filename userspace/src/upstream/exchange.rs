//! One request and the head of its response, on one connection.

use std::{io, time::Duration};

use bytes::Bytes;
use http::StatusCode;
use http_body_util::BodyExt;
use hyper::body::{Body, Incoming};
use prometheus_client::metrics::counter::Counter;
use tokio::{io::Interest, time::timeout};

use super::{
    buffer::SMALL_READ,
    conn::Conn,
    http1::{Head, invalid},
};

/// How long to wait for `100 Continue` from a server that may never send one.
const CONTINUE_PATIENCE: Duration = Duration::from_secs(1);

/// How long an upload may stand still. A registry can take minutes to commit a large blob.
const UPLOAD_IDLE: Duration = Duration::from_secs(600);

/// A request's body, which can be sent once.
pub struct Upload {
    pub body: Incoming,
    pub sent: Counter,
    /// Whether any of the request may have reached a server.
    pub started: bool,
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

/// Sends what is queued and waits for the final head. What follows that stays in `unread`.
pub async fn read_head(conn: &mut Conn, unread: &mut Bytes) -> io::Result<Head> {
    // A server that refuses us says why, and closes. Its reason matters more than our failed write.
    let flushed = conn.flush().await;
    loop {
        match next_head(conn, unread).await {
            Ok(head) if head.status.is_informational() => {}
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                return Err(flushed.err().unwrap_or(error));
            }
            other => return other,
        }
    }
}

/// Waits for a head of any status. It can be cancelled without loss.
async fn next_head(conn: &mut Conn, unread: &mut Bytes) -> io::Result<Head> {
    loop {
        if let Some(head) = try_head(conn, unread)? {
            return Ok(head);
        }
        conn.ready(Interest::READABLE).await?;
    }
}

fn try_head(conn: &mut Conn, unread: &mut Bytes) -> io::Result<Option<Head>> {
    loop {
        if !unread.is_empty()
            && let Some(head) = Head::parse(unread)?
        {
            if head.status == StatusCode::SWITCHING_PROTOCOLS {
                return Err(invalid("it switched protocols unasked"));
            }
            return Ok(Some(head));
        }
        match conn
            .try_read(SMALL_READ)?
            .ok_or(io::ErrorKind::UnexpectedEof)?
        {
            more if more.is_empty() => return Ok(None),
            more if unread.is_empty() => *unread = more,
            more => *unread = [&unread[..], &more].concat().into(),
        }
    }
}

/// Streams `upload` after the queued head, a piece at a time, and waits for the final head.
///
/// The server may answer before it has the whole body. The client's body is not touched before the
/// server has agreed to `Expect: 100-continue`, because that is what makes hyper tell the client.
pub async fn upload(
    conn: &mut Conn,
    unread: &mut Bytes,
    upload: &mut Upload,
    expects_continue: bool,
) -> Result<Head, UploadError> {
    let chunked = upload.body.size_hint().exact().is_none();
    let mut finished = upload.body.is_end_stream();
    if expects_continue {
        conn.flush().await?;
        if let Ok(head) = timeout(CONTINUE_PATIENCE, next_head(conn, unread)).await {
            let head = head?;
            if !head.status.is_informational() {
                return Ok(Head {
                    keep_alive: false,
                    ..head
                });
            }
        }
    }
    loop {
        if conn.try_flush().is_err() {
            return Ok(Head {
                keep_alive: false,
                ..timeout(UPLOAD_IDLE, read_head(conn, unread))
                    .await
                    .map_err(io::Error::from)??
            });
        }
        let blocked = conn.has_queued();
        match try_head(conn, unread)? {
            Some(head) if head.status.is_informational() => continue,
            Some(head) => {
                return Ok(Head {
                    keep_alive: head.keep_alive && finished && !blocked,
                    ..head
                });
            }
            None => {}
        }
        let interest = if blocked {
            Interest::READABLE | Interest::WRITABLE
        } else {
            Interest::READABLE
        };
        let frame = tokio::select! {
            ready = conn.ready(interest) => { ready?; continue }
            frame = upload.body.frame(), if !blocked && !finished => frame,
            () = tokio::time::sleep(UPLOAD_IDLE) => return Err(if blocked || finished {
                UploadError::Server(io::ErrorKind::TimedOut.into())
            } else {
                UploadError::Client("it stalled".into())
            }),
        };
        let frame = frame
            .transpose()
            .map_err(|error| UploadError::Client(error.to_string()))?;
        match frame.map(hyper::body::Frame::into_data) {
            Some(Ok(data)) if !data.is_empty() => {
                upload.sent.inc_by(data.len() as u64);
                if chunked {
                    conn.queue(
                        &[format!("{:x}\r\n", data.len()).as_bytes(), &data, b"\r\n"].concat(),
                    )?;
                } else {
                    conn.queue(&data)?;
                    finished = upload.body.is_end_stream();
                }
            }
            Some(_) => {}
            None if chunked => {
                finished = true;
                conn.queue(b"0\r\n\r\n")?;
            }
            None => finished = true,
        }
    }
}
