//! A stretch of a body that is read as the client takes it. When its connection breaks or stalls,
//! the rest comes from another, and the client never knows.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use ring::digest;
use tracing::debug;

use super::{
    progress::Progress,
    reader::{Read, Reader},
    source::{Opened, Purpose, Source},
};
use crate::{
    forward::fetch::transport::Transport,
    io::{Piped, take},
    problem::Problem,
};

/// How many requests in a row may yield no new byte.
const MAX_FRUITLESS: u32 = 5;

/// How many more requests a stream may make. A server that gives a few bytes for each would
/// otherwise be asked without end.
#[derive(Default)]
struct Allowance {
    spent: u64,
    delivered: u64,
}

impl Allowance {
    /// A stream starts with this many, and earns one more for each `BYTES_PER_REQUEST` delivered.
    const FREE: u64 = 64;
    const BYTES_PER_REQUEST: u64 = 16 << 10;

    fn try_spend(&mut self) -> bool {
        let has_one = self.spent < Self::FREE + self.delivered / Self::BYTES_PER_REQUEST;
        self.spent += u64::from(has_one);
        has_one
    }
}

const SHORT_REMEDY: &str = "see the registry's log. The client may resume it, or pull again";

pub struct Stream<T: Transport> {
    source: Arc<Source<T>>,
    purpose: Purpose,
    /// The offset at which it ends, if that is before the body does.
    pub limit: Option<u64>,
    reader: Option<Reader<T::Body>>,
    /// What cost it its last connection, until another has delivered.
    interruption: Option<String>,
    /// Why the last request for more came to nothing.
    last_setback: Option<Problem>,
    fruitless: u32,
    allowance: Allowance,
    /// Where a response last ended with its connection.
    closed_at: Option<u64>,
    /// Of what has been delivered, where the framing cannot tell a cut from the end.
    hash: Option<Box<digest::Context>>,
    stall_timeout: Duration,
    answer_timeout: Duration,
}

impl<T: Transport> Stream<T> {
    pub fn new(source: Arc<Source<T>>, purpose: Purpose, reader: Option<Reader<T::Body>>) -> Self {
        let snapshot = source.fetch.route.snapshot();
        Self {
            source,
            purpose,
            limit: None,
            reader,
            interruption: None,
            last_setback: None,
            fruitless: 0,
            allowance: Allowance::default(),
            closed_at: None,
            hash: None,
            stall_timeout: snapshot.policy.stall_timeout,
            answer_timeout: snapshot.policy.answer_timeout(),
        }
    }

    pub fn is_part(&self) -> bool {
        self.purpose == Purpose::Part
    }

    /// Lets the digest tell when the body is whole. It must start at the object's first byte.
    pub fn verify_end_by_digest(&mut self) {
        let algorithm = self.digest_algorithm();
        self.hash = algorithm.map(|algorithm| Box::new(digest::Context::new(algorithm)));
    }

    /// `None` unless the object's digest is one that can be checked.
    fn digest_algorithm(&self) -> Option<&'static digest::Algorithm> {
        match self.source.digest().split_once(':')? {
            ("sha256", hex) if hex.len() == 64 => Some(&digest::SHA256),
            ("sha512", hex) if hex.len() == 128 => Some(&digest::SHA512),
            _ => None,
        }
    }

    /// The next piece, or why the body has to end short.
    pub async fn next(&mut self, progress: &mut Progress) -> Result<Option<Bytes>, Problem> {
        while self.end(progress) != Some(progress.next) {
            let Some(reader) = &mut self.reader else {
                Box::pin(self.reopen(progress)).await?;
                continue;
            };
            let read = match reader.next(progress, self.stall_timeout).await {
                Read::Silence => Box::pin(self.outlast_stall(progress)).await,
                read => read,
            };
            if let Read::Data(piece) = read {
                return Ok(Some(self.deliver(piece, progress)));
            }
            self.lose_reader(read, progress)?;
        }
        Ok(None)
    }

    /// The next piece in a pipe, while all goes well. Whatever does not is left to [`Stream::next`].
    pub async fn splice(&mut self, progress: &mut Progress) -> Option<Piped> {
        let is_undisturbed =
            self.interruption.is_none() && self.hash.is_none() && self.limit.is_none();
        if !is_undisturbed || !progress.has_tail() {
            return None;
        }
        let piped = self.reader.as_mut()?.splice(progress).await?;
        progress.advance_unseen(piped.len());
        self.allowance.delivered += piped.len() as u64;
        Some(piped)
    }

    fn end(&self, progress: &Progress) -> Option<u64> {
        self.limit.or(progress.end)
    }

    fn deliver(&mut self, mut piece: Bytes, progress: &mut Progress) -> Bytes {
        progress.learn(self.reader.as_ref().and_then(|reader| reader.span.total));
        let wanted = self
            .end(progress)
            .map_or(u64::MAX, |end| end - progress.next);
        let piece = take(&mut piece, wanted);
        progress.advance(&piece);
        if let Some(hash) = &mut self.hash {
            hash.update(&piece);
        }
        self.allowance.delivered += piece.len() as u64;
        self.fruitless = 0;
        self.last_setback = None;
        if let Some(interruption) = self.interruption.take() {
            let route = &self.source.fetch.route;
            route.metrics.resumes.inc();
            route
                .log
                .warn(format_args!("{interruption} and was resumed"));
        }
        piece
    }

    /// Works out whether the body is whole, now that the reader has no more of it.
    fn lose_reader(&mut self, read: Read, progress: &mut Progress) -> Result<(), Problem> {
        let span = self.reader.take().map(|reader| reader.span);
        let here = Some(progress.next);
        let is_size_unknown = progress.end.is_none();
        let what = match read {
            Read::End
                if is_size_unknown
                    && span.is_some_and(|span| span.end.is_none() || span.total == here) =>
            {
                progress.learn(here);
                return Ok(());
            }
            Read::Closed if is_size_unknown && self.is_whole_at_close(progress.next) => {
                progress.learn(here);
                return Ok(());
            }
            Read::Overran => {
                let cause = "a server sent more than the range that it announced";
                return Err(Problem::new(cause, SHORT_REMEDY));
            }
            Read::Mismatch(mismatch) => {
                self.last_setback = Some(Problem::caused_by(mismatch.to_string()));
                "broke".into()
            }
            Read::Silence => "stalled".into(),
            Read::Broke(error) => format!("broke ({error})"),
            Read::End | Read::Closed | Read::Data(_) => "ended early".into(),
        };
        self.interrupted(&what, progress);
        Ok(())
    }

    /// Without a digest to tell, it takes two responses that end at the same byte.
    fn is_whole_at_close(&mut self, offset: u64) -> bool {
        if self.digest_algorithm().is_none() {
            return self.closed_at.replace(offset) == Some(offset);
        }
        self.hash.clone().is_some_and(|hash| {
            let hex = data_encoding::HEXLOWER.encode(hash.finish().as_ref());
            self.source.digest().ends_with(&hex)
        })
    }

    fn interrupted(&mut self, what: &str, progress: &Progress) {
        let event = format!(
            "a {} {what} at byte {}",
            self.source.kind().label(),
            progress.next
        );
        debug!("{event}");
        self.interruption.get_or_insert(event);
    }

    /// Gets a new reader, unless the body proves to be whole or has to end short.
    async fn reopen(&mut self, progress: &mut Progress) -> Result<(), Problem> {
        loop {
            if self.fruitless == MAX_FRUITLESS || !self.allowance.try_spend() {
                let otherwise = || Problem::caused_by("several requests got little or no further");
                let setback = self.last_setback.take().unwrap_or_else(otherwise);
                return Err(self.ends_short(setback));
            }
            self.fruitless += 1;

            match self
                .source
                .open(progress, self.end(progress), self.purpose)
                .await
            {
                Ok(Opened::Reader(reader)) => self.reader = Some(reader),
                Ok(Opened::AlreadyWhole) => progress.learn(Some(progress.next)),
                Err(error) if error.may_pass && !self.is_part() => {
                    self.last_setback = Some(error.problem);
                    continue;
                }
                Err(error) => return Err(self.ends_short(error.problem)),
            }
            return Ok(());
        }
    }

    fn ends_short(&self, why: Problem) -> Problem {
        let event = self
            .interruption
            .as_deref()
            .unwrap_or("a blob lost its parallel ranges");
        why.prefixed(format_args!("{event} and cannot be resumed:"))
            .or_remedy(SHORT_REMEDY)
    }

    /// A silent server may only be pausing, and another request may fail or pause at the same byte.
    /// So the connection is kept until another delivers first, or for `answerTimeout`.
    async fn outlast_stall(&mut self, progress: &Progress) -> Read {
        let end = self.end(progress);
        let Some(reader) = &mut self.reader else {
            return Read::Silence;
        };
        debug!(
            "stalled at byte {}, so asking for the rest beside it",
            progress.next
        );
        let timeout = self.answer_timeout.saturating_sub(self.stall_timeout);
        let rival = async {
            for round in 0..MAX_FRUITLESS {
                if !self.allowance.try_spend() {
                    break;
                }
                let timeout = self.stall_timeout * (1 << round);
                let next_round = tokio::time::sleep(timeout);
                let opened = self.source.open(progress, end, self.purpose).await;
                if let Ok(Opened::Reader(mut rival)) = opened
                    && let Read::Data(piece) = rival.next(progress, timeout).await
                {
                    return Some((rival, piece));
                }
                next_round.await;
            }
            None
        };
        tokio::select! {
            biased;
            read = reader.next(progress, timeout) => read,
            Some((winner, piece)) = rival => {

                self.reader = Some(winner);
                self.interrupted("stalled", progress);
                Read::Data(piece)
            }
        }
    }
}
