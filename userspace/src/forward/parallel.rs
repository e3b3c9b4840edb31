//! Fetches a large blob as ranges over several connections, and delivers them in order.
//!
//! The part that the client needs next never waits for memory: if it was not prefetched, it streams
//! like any other body. Whatever goes wrong with a prefetch, the blob carries on in one piece.

use std::{collections::VecDeque, sync::Arc};

use bytes::Bytes;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit, mpsc},
    task::AbortHandle,
};

use super::{range::Span, transfer::Transfer};

const PART: u64 = 4 << 20;

/// Parts that the whole process may buffer: 64 MiB.
static BUDGET: Semaphore = Semaphore::const_new(16);

/// A range being prefetched. Its pieces can be delivered while it is still arriving.
struct Part {
    end: u64,
    pieces: mpsc::UnboundedReceiver<Bytes>,
    task: AbortHandle,
    _memory: SemaphorePermit<'static>,
}

impl Drop for Part {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub struct Parallel {
    /// Streams whatever is not prefetched, from `next` on; it is the template for parts too.
    stream: Transfer,
    /// Held while `stream` has a connection.
    streaming: Option<OwnedSemaphorePermit>,
    next: u64,
    end: u64,
    /// Consecutive ranges that start at `stream`'s end.
    parts: VecDeque<Part>,
    connections: Arc<Semaphore>,
    width: usize,
    state: State,
}

#[derive(PartialEq)]
enum State {
    Untried,
    Parallel,
    Sequential,
}

impl Parallel {
    /// Gives the transfer back if it is not worth splitting.
    pub fn new(stream: Transfer, width: u16) -> Result<Box<Self>, Box<Transfer>> {
        match stream.span {
            Some(Span {
                next,
                end: Some(end),
                ..
            }) if width > 1 && end - next > 2 * PART => {
                let connections = Arc::new(Semaphore::new(width.into()));
                let streaming = connections.clone().try_acquire_owned().ok();
                let (parts, width, state) = (VecDeque::new(), width.into(), State::Untried);
                Ok(Box::new(Self {
                    stream,
                    streaming,
                    next,
                    end,
                    parts,
                    connections,
                    width,
                    state,
                }))
            }
            _ => Err(Box::new(stream)),
        }
    }

    pub fn remaining(&self) -> u64 {
        self.end - self.next
    }

    pub async fn next(&mut self) -> Result<Option<Bytes>, String> {
        if self.state == State::Untried {
            Box::pin(self.split()).await;
        }
        while self.next < self.end {
            self.prefetch();
            let piece = if self.stream.remaining() != Some(0) {
                self.stream.next().await?
            } else if let Some(part) = self.parts.front_mut() {
                part.pieces.recv().await
            } else {
                // Other pulls have all of the budget.
                self.stream = self.stream.part(self.next, self.end.min(self.next + PART));
                self.streaming = self.connections.clone().try_acquire_owned().ok();
                continue;
            };
            let Some(piece) = piece else {
                self.parts.clear();
                self.state = State::Sequential;
                self.stream = self.stream.part(self.next, self.end);
                continue;
            };
            self.next += piece.len() as u64;
            if self.stream.remaining() == Some(0) && self.streaming.take().is_some() {
                // The first response was for the whole blob; hang up on the rest of it.
                self.stream = self.stream.part(self.next, self.next);
            }
            self.parts.pop_front_if(|part| part.end == self.next);
            return Ok(Some(piece));
        }
        Ok(None)
    }

    /// Asks for the second part. Only if that comes as a range is the first response cut short.
    async fn split(&mut self) {
        self.state = State::Sequential;
        let Ok(memory) = BUDGET.try_acquire() else {
            return;
        };
        let start = self.next + PART;
        let mut second = self.stream.part(start, start + PART);
        let opened = tokio::time::timeout(std::time::Duration::from_secs(2), second.open()).await;
        if opened == Ok(Ok(true))
            && let Some(span) = &mut self.stream.span
        {
            span.end = Some(start);
            self.state = State::Parallel;
            self.spawn(second, start + PART, memory);
        }
    }

    /// Looks twice as far ahead as there are connections, so that these never wait for the client.
    fn prefetch(&mut self) {
        while self.state == State::Parallel && self.parts.len() < 2 * self.width {
            let streamed = self.next + self.stream.remaining().unwrap_or(0);
            let start = self.parts.back().map_or(streamed, |part| part.end);
            let Some(memory) = (start < self.end)
                .then(|| BUDGET.try_acquire().ok())
                .flatten()
            else {
                return;
            };
            let end = self.end.min(start + PART);
            self.spawn(self.stream.part(start, end), end, memory);
        }
    }

    fn spawn(&mut self, mut transfer: Transfer, end: u64, memory: SemaphorePermit<'static>) {
        let (sender, pieces) = mpsc::unbounded_channel();
        let connections = self.connections.clone();
        let task = tokio::spawn(async move {
            // The semaphore is fair, so parts start in order.
            let _connection = connections.acquire().await;
            while let Ok(Some(piece)) = transfer.next().await {
                // Copied, to give the read buffer back.
                let _ = sender.send(Bytes::copy_from_slice(&piece));
            }
        });
        self.parts.push_back(Part {
            end,
            pieces,
            task: task.abort_handle(),
            _memory: memory,
        });
    }
}
