//! A body on its way to the client, and the account that is kept of it.

use bytes::Bytes;

use super::{body::Body, read_ahead::walker::ManifestCopy, recorder::RequestRecorder};
use crate::{io::Piped, problem::Problem, upstream::Pool};

pub struct Download {
    body: Body<Pool>,
    recorder: RequestRecorder,
    manifest_copy: Option<Box<ManifestCopy>>,
}

impl Download {
    pub(super) fn new(
        body: Body<Pool>,
        recorder: RequestRecorder,
        manifest_copy: Option<ManifestCopy>,
    ) -> Self {
        Self {
            body,
            recorder,
            manifest_copy: manifest_copy.map(Box::new),
        }
    }

    /// How many bytes are left, if that is known.
    pub fn remaining(&self) -> Option<u64> {
        self.body.remaining()
    }

    /// The next piece, of about `read_size` bytes or fewer, or why the body has to end short.
    pub async fn next(&mut self, read_size: usize) -> Result<Option<Bytes>, Problem> {
        let piece = self.body.next(read_size).await;
        let piece = piece.inspect_err(|problem| self.recorder.failed(problem))?;
        if let (Some(manifest_copy), Some(piece)) = (&mut self.manifest_copy, &piece) {
            manifest_copy.copy(piece);
        }
        self.count(piece.as_ref().map(Bytes::len));
        Ok(piece)
    }

    /// The next piece in a pipe. `None` means that it takes [`Download::next`].
    pub async fn splice(&mut self, read_size: usize) -> Option<Piped> {
        if self.manifest_copy.is_some() {
            return None;
        }
        let piped = self.body.splice(read_size).await?;
        self.count(Some(piped.len()));
        Some(piped)
    }

    /// `None` is the end.
    fn count(&mut self, length: Option<usize>) {
        self.recorder.sent(length.unwrap_or(0));
        if length.is_none() || self.remaining() == Some(0) {
            self.recorder.whole();
            if let Some(manifest_copy) = self.manifest_copy.take() {
                manifest_copy.finish();
            }
        }
    }
}
