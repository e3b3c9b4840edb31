//! One response's share of a body.

use std::{io, time::Duration};

use bytes::{Buf, Bytes};

use super::{
    progress::{Mismatch, Progress},
    range::Span,
};
use crate::{
    forward::fetch::transport::{ResponseBody, Sender},
    io::{Piece, Piped},
    upstream::Length,
};

pub struct Reader<B> {
    body: B,
    sender: Sender,
    /// What the response said that it carries.
    pub span: Span,
    /// The offset of the body's next byte.
    offset: u64,
    /// The last piece of a range without a length, until the body has been seen to end there too.
    withheld: Option<Bytes>,
}

/// What a reader has for the body.
pub enum Read {
    /// Bytes from the body's next one on.
    Data(Bytes),
    /// The response has no more. Whether the object has is for [`Reader::span`] to tell.
    End,
    /// The same, but it ended with its connection, which may have been cut.
    Closed,
    Silence,
    Broke(io::Error),
    /// The response turned out not to be what it said, before anything of it was delivered.
    Mismatch(Mismatch),
    /// The response is longer than its range, so what was delivered of it may be other bytes.
    Overran,
}

impl<B: ResponseBody> Reader<B> {
    pub fn new(body: B, sender: Sender, span: Span) -> Self {
        Self {
            body,
            sender,
            span,
            offset: span.start,
            withheld: None,
        }
    }

    /// Passes over what has been delivered. It can be cancelled without loss.
    pub async fn next(&mut self, progress: &Progress, timeout: Duration) -> Read {
        let read = self.read(progress, timeout).await;
        if matches!(read, Read::Silence | Read::Broke(_)) {
            self.sender.report_failure();
        }
        read
    }

    /// Only where the response's length vouches for its span, and it has no bytes to pass over.
    pub async fn splice(&mut self, progress: &Progress) -> Option<Piped> {
        let end = self.offset.checked_add(self.body.length().known()?);
        if self.offset != progress.next || end != self.span.end || end > progress.end {
            return None;
        }
        let piped = self.body.splice(progress.read_size).await?;
        self.offset += piped.len() as u64;
        Some(piped)
    }

    async fn read(&mut self, progress: &Progress, timeout: Duration) -> Read {
        loop {
            let next = self.body.next(progress.read_size, timeout).await;
            let mut piece = match (next, self.withheld.take()) {
                (Ok(Piece::Data(piece)), _) => piece,
                (_, Some(last)) => return Read::Data(last),
                (Ok(Piece::End), None) => return self.end(progress),
                (Ok(Piece::Silence), None) => return Read::Silence,
                (Err(error), None) => return Read::Broke(error),
            };
            let start = self.offset;
            self.offset += piece.len() as u64;
            if self.span.end.is_some_and(|end| self.offset > end) {
                return Read::Overran;
            }
            if !progress.agrees_with(start, &piece) {
                return Read::Mismatch(Mismatch::Content);
            }
            if self.offset <= progress.next {
                continue;
            }
            piece.advance(usize::try_from(progress.next - start).unwrap_or(usize::MAX));
            if self.span.end == Some(self.offset) && self.body.length().known().is_none() {
                self.withheld = Some(piece);
                continue;
            }
            return Read::Data(piece);
        }
    }

    fn end(&self, progress: &Progress) -> Read {
        let is_early = self.offset < self.span.end.unwrap_or(progress.next);
        match self.body.length() {
            _ if is_early => Read::Broke(io::ErrorKind::UnexpectedEof.into()),
            Length::UntilClose if self.span.end.is_none() => Read::Closed,
            _ => Read::End,
        }
    }
}
