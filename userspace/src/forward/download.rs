//! A body on its way to the client, and the account that is kept of it.

use bytes::Bytes;

use super::{body::Body, read_ahead::walker::Tap, recorder::Tally};
use crate::{io::Piped, problem::Problem, upstream::Pool};

pub struct Download {
    body: Body<Pool>,
    tally: Tally,
    tap: Option<Box<Tap>>,
}

impl Download {
    pub(super) fn new(body: Body<Pool>, tally: Tally, tap: Option<Tap>) -> Self {
        Self {
            body,
            tally,
            tap: tap.map(Box::new),
        }
    }

    /// How many bytes are left, if that is known.
    pub fn remaining(&self) -> Option<u64> {
        self.body.remaining()
    }

    /// The next piece, of about `read_size` bytes or fewer, or why the body has to end short.
    pub async fn next(&mut self, read_size: usize) -> Result<Option<Bytes>, Problem> {
        let piece = self.body.next(read_size).await;
        let piece = piece.inspect_err(|problem| self.tally.failed(problem))?;
        if let (Some(tap), Some(piece)) = (&mut self.tap, &piece) {
            tap.copy(piece);
        }
        self.count(piece.as_ref().map(Bytes::len));
        Ok(piece)
    }

    /// The next piece in a pipe. `None` means that it takes [`Download::next`].
    pub async fn splice(&mut self, read_size: usize) -> Option<Piped> {
        if self.tap.is_some() {
            return None;
        }
        let piped = self.body.splice(read_size).await?;
        self.count(Some(piped.len()));
        Some(piped)
    }

    /// `None` is the end.
    fn count(&mut self, length: Option<usize>) {
        self.tally.sent(length.unwrap_or(0));
        if length.is_none() || self.remaining() == Some(0) {
            self.tally.whole();
            if let Some(tap) = self.tap.take() {
                tap.finish();
            }
        }
    }
}
