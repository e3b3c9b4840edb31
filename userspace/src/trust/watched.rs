//! A value read from files, which keeps its last good state.
//!
//! A mounted ConfigMap changes by a symlink swap that file watchers miss, so the content is polled.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    path::{Path, PathBuf},
};

use crate::{problem::Problem, text_file};

/// Twenty times a distribution's whole CA bundle.
const MAX_FILE_SIZE: u64 = 4 << 20;

#[derive(Clone, Debug, PartialEq, Eq, Hash, thiserror::Error)]
#[error("{}: {problem}", path.display())]
pub struct TrustError {
    path: PathBuf,
    problem: Problem,
}

impl TrustError {
    pub fn new(path: &Path, problem: impl Into<Problem>) -> Self {
        Self {
            path: path.to_owned(),
            problem: problem.into(),
        }
    }

    pub fn to_problem(&self) -> Problem {
        let place = format!("{}:", self.path.display());
        self.problem.clone().prefixed(place)
    }
}

#[derive(Hash)]
pub struct File {
    pub path: PathBuf,
    pub content: Vec<u8>,
}

impl File {
    pub fn read(path: &Path) -> Result<Self, TrustError> {
        let content = text_file::read_limited(path, MAX_FILE_SIZE).map_err(|error| {
            TrustError::new(path, Problem::caused_by(format!("cannot read it: {error}")))
        })?;
        Ok(Self {
            path: path.to_owned(),
            content,
        })
    }
}

type Parse<T, const N: usize> = fn(&[File; N]) -> Result<T, TrustError>;

pub struct Watched<T, const N: usize> {
    paths: [PathBuf; N],
    parse: Parse<T, N>,
    fingerprint: u64,
    pub value: T,
    /// Why the files' present content is not in use.
    pub broken: Option<TrustError>,
}

impl<T, const N: usize> Watched<T, N> {
    pub fn open(paths: [PathBuf; N], parse: Parse<T, N>) -> Result<Self, TrustError> {
        let (files, fingerprint) = read(&paths);
        Ok(Self {
            value: parse(&files?)?,
            paths,
            parse,
            fingerprint,
            broken: None,
        })
    }

    /// Reads the files again. If they changed, says whether the new content was taken.
    pub fn refresh(&mut self) -> Option<bool> {
        let (files, fingerprint) = read(&self.paths);
        if std::mem::replace(&mut self.fingerprint, fingerprint) == fingerprint {
            return None;
        }
        self.broken = files
            .and_then(|files| (self.parse)(&files))
            .map(|new| self.value = new)
            .err();
        if self.broken.is_none() {
            tracing::info!("reloaded {}", self.paths[0].display());
        }
        Some(self.broken.is_none())
    }
}

fn read<const N: usize>(paths: &[PathBuf; N]) -> (Result<[File; N], TrustError>, u64) {
    let mut files = paths.clone().map(|path| File {
        path,
        content: Vec::new(),
    });
    let outcome = files.iter_mut().try_for_each(|file| {
        *file = File::read(&file.path)?;
        Ok(())
    });
    let files = outcome.map(|()| files);
    let mut hasher = DefaultHasher::new();
    files.hash(&mut hasher);
    (files, hasher.finish())
}
