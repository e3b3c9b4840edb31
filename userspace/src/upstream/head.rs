//! Reads response heads off a connection. What follows a head stays in `unread`.

use std::io;

use bytes::Bytes;
use http::StatusCode;
use tokio::io::Interest;

use super::{http1::Head, limits::invalid};
use crate::io::{Conn, SMALL_READ};

/// Sends what is queued, and waits for a head that is not informational.
pub async fn read_final_head(conn: &mut Conn, unread: &mut Bytes) -> io::Result<Head> {
    // A server that refuses us says why, and closes. Its reason matters more than our failed write.
    let flushed = conn.flush().await;
    loop {
        match read_head(conn, unread).await {
            Ok(head) if head.status.is_informational() => {
                // Deadlines and other requests need their turn, however many of these come.
                tokio::task::yield_now().await;
            }
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
                return Err(flushed.err().unwrap_or(error));
            }
            other => return other,
        }
    }
}

/// Waits for a head of any status. It can be cancelled without loss.
pub async fn read_head(conn: &mut Conn, unread: &mut Bytes) -> io::Result<Head> {
    loop {
        if let Some(head) = try_read_head(conn, unread)? {
            return Ok(head);
        }
        conn.ready(Interest::READABLE).await?;
    }
}

/// A head, if all of one has arrived.
pub fn try_read_head(conn: &mut Conn, unread: &mut Bytes) -> io::Result<Option<Head>> {
    loop {
        if !unread.is_empty()
            && let Some(head) = Head::parse(unread)?
        {
            if head.status == StatusCode::SWITCHING_PROTOCOLS {
                return Err(invalid("it switched protocols unasked"));
            }
            return Ok(Some(head));
        }
        match conn.try_read(SMALL_READ)? {
            None => return Err(io::ErrorKind::UnexpectedEof.into()),
            Some(more) if more.is_empty() => return Ok(None),
            Some(more) if unread.is_empty() => *unread = more,
            Some(more) => *unread = [&unread[..], &more].concat().into(),
        }
    }
}
