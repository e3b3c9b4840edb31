//! Puts a body together from its segments.
//!
//! The part that the client needs next never waits for memory: if it was not prefetched, it
//! streams. Whatever goes wrong with a part, the rest of the body carries on as one stream.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, header};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tracing::debug;

use super::{
    budget::Reservation,
    prefetch::Prefetch,
    progress::Progress,
    range::Span,
    reader::Reader,
    source::{Opened, Purpose, Source},
    stream::Stream,
};
use crate::{
    forward::{
        fetch::{
            run::Fetch,
            transport::{Answer, ResponseBody, Sender, Transport},
        },
        protocol::target::Target,
    },
    io::{Piece, Piped},
    problem::Problem,
    upstream::Length,
};

const PART: u64 = 4 << 20;

/// How long the first byte waits for the server to show that it honours ranges.
const RANGE_PROBE_TIMEOUT: Duration = Duration::from_secs(2);

pub enum Body<T: Transport> {
    /// A second request might give other bytes, so it lives and dies with its connection.
    Unrepeatable {
        body: T::Body,
        sender: Sender,
        timeout: Duration,
    },
    Resumable(Segments<T>),
}

impl<T: Transport> Body<T> {
    /// Takes the body of what `fetch` got for `start`, and gives back the headers.
    pub fn new(fetch: Fetch<T>, start: Target, answer: Answer<T::Body>) -> (HeaderMap, Self) {
        Self::with_parts_of(PART, fetch, start, answer)
    }

    pub(super) fn with_parts_of(
        part_size: u64,
        fetch: Fetch<T>,
        start: Target,
        answer: Answer<T::Body>,
    ) -> (HeaderMap, Self) {
        let snapshot = fetch.route.snapshot();
        // A client that asks for ranges is splitting the blob itself, and hangs up on what it does
        // not need. Fetching ahead would multiply that waste.
        let may_split = !fetch.headers.contains_key(header::RANGE);
        let source = Source::new(fetch, start, &answer);
        let Answer {
            response, sender, ..
        } = answer;
        let length = response.body.length();
        let span = Span::of(response.status, &response.headers, length.known());
        let (Some(source), Some(span)) = (source, span) else {
            let body = Self::Unrepeatable {
                body: response.body,
                sender,
                timeout: snapshot.policy.answer_timeout(),
            };
            return (response.headers, body);
        };

        let source = Arc::new(source);
        let reader = Reader::new(response.body, sender, span);
        let mut stream = Stream::new(source.clone(), Purpose::Resume, Some(reader));
        if length == Length::UntilClose && span.end.is_none() {
            stream.verify_end_by_digest();
        }
        let progress = Progress::new(span);
        let width = snapshot.policy.parallel_ranges.into();
        let is_large = progress
            .remaining()
            .is_some_and(|size| size > 2 * part_size);
        let splitting = (may_split && is_large && width > 1).then(|| Splitting {
            connections: Arc::new(Semaphore::new(width)),
            width,
            part_size,
            planned: None,
        });
        let segments = Segments {
            source,
            progress,
            queue: [Segment::streamed(stream, None)].into(),
            splitting,
        };
        (response.headers, Self::Resumable(segments))
    }

    /// How many bytes are left, if that is known.
    pub fn remaining(&self) -> Option<u64> {
        match self {
            Self::Unrepeatable { body, .. } => body.length().known(),
            Self::Resumable(segments) => segments.progress.remaining(),
        }
    }

    /// The next piece in a pipe, if it can be had that way.
    pub async fn splice(&mut self, read_size: usize) -> Option<Piped> {
        let Self::Resumable(Segments {
            progress,
            queue,
            splitting: None,
            ..
        }) = self
        else {
            return None;
        };
        let Segment::Streamed { stream, .. } = queue.front_mut()? else {
            return None;
        };
        progress.read_size = read_size;
        stream.splice(progress).await
    }

    /// The next piece, of about `read_size` bytes or fewer, or why the body has to end short.
    pub async fn next(&mut self, read_size: usize) -> Result<Option<Bytes>, Problem> {
        let (read, sender) = match self {
            Self::Resumable(segments) => {
                segments.progress.read_size = read_size;
                return segments.next().await;
            }
            Self::Unrepeatable {
                body,
                sender,
                timeout,
            } => (body.next(read_size, *timeout).await, sender),
        };
        let what = match read {
            Ok(Piece::Data(piece)) => return Ok(Some(piece)),
            Ok(Piece::End) => return Ok(None),
            Ok(Piece::Silence) => "stalled".into(),
            Err(error) => format!("broke ({error})"),
        };
        sender.report_failure();
        Err(Problem::new(
            format!("a response {what}, and only blobs and manifests can be resumed"),
            "see the registry's log",
        ))
    }
}

pub struct Segments<T: Transport> {
    source: Arc<Source<T>>,
    progress: Progress,
    /// Consecutive, from `progress` on.
    queue: VecDeque<Segment<T>>,
    splitting: Option<Splitting>,
}

enum Segment<T: Transport> {
    Streamed {
        stream: Box<Stream<T>>,
        /// Its place among the blob's connections, if those are counted.
        connection: Option<OwnedSemaphorePermit>,
    },
    Prefetched {
        part: Prefetch,
        end: u64,
    },
}

impl<T: Transport> Segment<T> {
    fn streamed(stream: Stream<T>, connection: Option<OwnedSemaphorePermit>) -> Self {
        let stream = Box::new(stream);
        Self::Streamed { stream, connection }
    }

    /// `None` if it runs to the end of the body.
    fn end(&self) -> Option<u64> {
        match self {
            Self::Streamed { stream, .. } => stream.limit,
            Self::Prefetched { end, .. } => Some(*end),
        }
    }
}

struct Splitting {
    connections: Arc<Semaphore>,
    width: usize,
    part_size: u64,
    /// The offset up to which there are segments. `None` until ranges have proved to work.
    planned: Option<u64>,
}

impl<T: Transport> Segments<T> {
    async fn next(&mut self) -> Result<Option<Bytes>, Problem> {
        if self
            .splitting
            .as_ref()
            .is_some_and(|splitting| splitting.planned.is_none())
        {
            self.splitting = Box::pin(self.split()).await;
        }
        while self.progress.remaining() != Some(0) {
            self.plan_parts();
            let piece = match self.queue.front_mut() {
                Some(Segment::Streamed { stream, .. }) => {
                    match stream.next(&mut self.progress).await {
                        Err(_) if stream.is_part() => None,
                        Ok(None) => return Ok(None),
                        piece => piece?,
                    }
                }
                Some(Segment::Prefetched { part, .. }) => {
                    let piece = part.next().await;
                    piece.inspect(|piece| self.progress.advance(piece))
                }
                None => None,
            };
            if piece.is_some() {
                let offset = Some(self.progress.next);
                self.queue.pop_front_if(|segment| segment.end() == offset);
                return Ok(piece);
            }
            debug!("a part failed, so the rest comes over one connection");
            let rest = Stream::new(self.source.clone(), Purpose::Resume, None);
            self.queue = [Segment::streamed(rest, None)].into();
            self.splitting = None;
        }
        Ok(None)
    }

    /// Asks for the second part. Only if that comes as a range is the first response cut short.
    async fn split(&mut self) -> Option<Splitting> {
        let mut splitting = self.splitting.take()?;
        let memory = Reservation::try_new(PART)?;
        let start = self.progress.next + splitting.part_size;
        let end = start + splitting.part_size;
        let second = self.progress.part(start, end);
        let opening = self.source.open(&second, Some(end), Purpose::Part);
        let opened = tokio::time::timeout(RANGE_PROBE_TIMEOUT, opening).await;
        let (Ok(Ok(Opened::Reader(reader))), Some(Segment::Streamed { stream, connection })) =
            (opened, self.queue.front_mut())
        else {
            debug!("no range came, so the blob stays on one connection");
            return None;
        };
        debug!("fetching the blob over {} connections", splitting.width);
        stream.limit = Some(start);
        *connection = splitting.connections.clone().try_acquire_owned().ok();

        let stream = Stream::new(self.source.clone(), Purpose::Part, Some(reader));
        let part = Prefetch::start(stream, second, splitting.connections.clone(), memory);
        self.queue.push_back(Segment::Prefetched { part, end });
        splitting.planned = Some(end);
        Some(splitting)
    }

    /// Looks twice as far ahead as there are connections, so that these never wait for the client.
    fn plan_parts(&mut self) {
        let (Some(splitting), Some(body_end)) = (&mut self.splitting, self.progress.end) else {
            return;
        };
        while let Some(start) = splitting.planned
            && start < body_end
            && self.queue.len() < 2 * splitting.width
        {
            let memory = Reservation::try_new(PART);
            if memory.is_none() && !self.queue.is_empty() {
                return;
            }
            let end = body_end.min(start + splitting.part_size);
            let mut stream = Stream::new(self.source.clone(), Purpose::Part, None);
            stream.limit = Some(end);
            let connections = splitting.connections.clone();
            self.queue.push_back(match memory {
                Some(memory) => {
                    let progress = self.progress.part(start, end);
                    let part = Prefetch::start(stream, progress, connections, memory);
                    Segment::Prefetched { part, end }
                }
                // Other pulls have all of the budget.
                None => Segment::streamed(stream, connections.try_acquire_owned().ok()),
            });
            splitting.planned = Some(end);
        }
    }
}
