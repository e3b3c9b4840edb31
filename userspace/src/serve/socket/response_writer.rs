//! Moves a body to the client, one piece at a time.
//!
//! A piece in memory goes through hyper. One in a pipe goes straight to the socket, and hyper, which
//! counts the body's bytes, gets as many stand-ins, which the socket then leaves out.

use std::{io, pin::pin, sync::LazyLock};

use bytes::Bytes;
use futures_util::{Stream, stream};
use hyper::body::Frame;
use tracing::{Instrument, Span};

use super::{
    buffers::{NARROW_READ, SendBuffer},
    client::InFlightGuard,
};
use crate::{
    forward::{Delivery, Download},
    io::LARGE_READ,
};

/// Never read, and so never in memory.
static STAND_INS: LazyLock<Vec<u8>> = LazyLock::new(|| vec![0; LARGE_READ]);

pub struct ResponseWriter {
    download: Box<Download>,
    buffer: SendBuffer,
    in_flight: InFlightGuard,
    delivery: Delivery,
    span: Span,
}

impl ResponseWriter {
    pub fn new(
        download: Box<Download>,
        in_flight: InFlightGuard,
        delivery: Delivery,
        span: Span,
    ) -> Self {
        // For the head.
        in_flight.client().output.expect_flush();
        Self {
            download,
            buffer: SendBuffer::new(in_flight.client().clone()),
            in_flight,
            delivery,
            span,
        }
    }

    pub fn frames(self) -> impl Stream<Item = io::Result<Frame<Bytes>>> {
        stream::try_unfold(self, |mut writer| async move {
            let Some(piece) = writer.next_frame().await? else {
                return Ok(None);
            };
            writer.buffer.count_sent(piece.len());
            Ok(Some((Frame::data(piece), writer)))
        })
    }

    async fn next_frame(&mut self) -> io::Result<Option<Bytes>> {
        let client = self.in_flight.client();
        let is_short = self
            .download
            .remaining()
            .is_some_and(|left| left <= NARROW_READ as u64);
        let mut read_size = NARROW_READ;
        if !is_short {
            read_size = self.buffer.widen();
            client.wait_writable().await;
        }
        if self.download.may_splice(self.delivery, read_size) {
            client.output.wait_flushed().await;
            if let Some(piped) = self.download.splice_recorded(read_size).await {
                let length = piped.len();
                client.output.send_past_hyper(&client.tcp, piped).await?;
                return Ok(Some(Bytes::from_static(&STAND_INS[..length])));
            }
        }

        let next = {
            let next = pin!(
                self.download
                    .read_recorded(read_size)
                    .instrument(self.span.clone())
            );
            client.hang_up.within_body(&client.tcp, next).await
        };
        match next.ok_or(io::ErrorKind::ConnectionAborted)? {
            Ok(piece) => {
                client.output.expect_flush();
                Ok(piece)
            }
            Err(problem) => {
                // hyper drops what it has not written when a body fails; let it write first.
                client.output.wait_flushed().await;
                Err(io::Error::other(problem))
            }
        }
    }
}
