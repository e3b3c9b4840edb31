//! The system's roots, which apply where a route names no CA, and to the hosts that servers name.

use std::{
    env, fs,
    hash::{DefaultHasher, Hash, Hasher},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use rustls_native_certs::{ErrorKind, load_certs_from_paths};

use super::{pem, roots::Roots, watched::File};
use crate::{problem::Problem, sys};

/// A folder of roots has hundreds of files, so it is looked at less often than a route's own.
const POLL_INTERVAL: Duration = Duration::from_secs(3);

/// Where the roots are kept.
#[derive(Default)]
pub struct Places {
    /// `SSL_CERT_FILE`. It is the administrator's, and may have any form that a `caFile` may.
    pub chosen: Option<PathBuf>,
    /// The distribution's bundle.
    pub bundle: Option<PathBuf>,
    pub folders: Vec<PathBuf>,
}

impl Places {
    pub fn from_environment() -> Self {
        let variable = |name| env::var_os(name).filter(|value| !value.is_empty());
        let mut places = Self {
            chosen: variable("SSL_CERT_FILE").map(PathBuf::from),
            ..Self::default()
        };
        if places.chosen.is_none() {
            places.bundle = openssl_probe::probe().cert_file;
            places.folders = openssl_probe::candidate_cert_dirs()
                .map(Into::into)
                .collect();
        }
        if let Some(list) = variable("SSL_CERT_DIR") {
            let folders = env::split_paths(&list);
            places.folders = folders.filter(|path| path != Path::new("")).collect();
        }
        places
    }

    /// Changes whenever one of the files does.
    fn fingerprint(&self) -> u64 {
        let entries = self.folders.iter().flat_map(fs::read_dir).flatten();
        let mut files: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        files.extend(self.chosen.iter().chain(&self.bundle).cloned());
        let mut hasher = DefaultHasher::new();
        for file in files.iter().flat_map(fs::metadata) {
            (file.ino(), file.len(), file.ctime(), file.ctime_nsec()).hash(&mut hasher);
        }
        hasher.finish()
    }

    fn load(&self) -> Loaded {
        let mut loaded = Loaded::default();
        if let Some(path) = &self.chosen {
            loaded.add_chosen(path);
        }
        if let Some(path) = &self.bundle {
            loaded.add_native(path, load_certs_from_paths(Some(path), None));
        }
        if self.chosen.is_none() && self.bundle.is_none() {
            // An image may have no bundle, as a borrowed sandbox image has none.
            loaded.roots = Roots::built_in();
        }
        loaded.is_partial |= loaded.roots.is_empty();
        for path in &self.folders {
            loaded.add_native(path, load_certs_from_paths(None, Some(path)));
        }
        loaded
    }
}

#[derive(Default)]
struct Loaded {
    roots: Roots,
    problems: Vec<Problem>,
    /// Whether the main file gave nothing, or the process lacked the means to read another.
    is_partial: bool,
}

impl Loaded {
    fn add_chosen(&mut self, path: &Path) {
        let file = match File::read(path) {
            Ok(file) => file,
            Err(error) => return self.problems.push(error.to_problem()),
        };
        for entry in pem::entries(&file.content) {
            match entry {
                Ok(der) => _ = self.roots.add(&der),
                Err(error) => self.skip(path, error.into()),
            }
        }
    }

    fn add_native(&mut self, path: &Path, found: rustls_native_certs::CertificateResult) {
        let mut damaged = found
            .certs
            .iter()
            .filter(|der| !self.roots.add(der))
            .count();
        for error in found.errors {
            match error.kind {
                ErrorKind::Io { inner, path } => {
                    self.is_partial |= sys::is_shortage(&inner);
                    self.skip(
                        &path,
                        Problem::caused_by(format!("cannot read it: {inner}")),
                    );
                }
                _ => damaged += 1,
            }
        }
        if damaged > 0 {
            let cause = format!("{damaged} of its certificates cannot be parsed");
            self.skip(path, Problem::new(cause, "mend or remove what is damaged"));
        }
    }

    fn skip(&mut self, path: &Path, problem: Problem) {
        let problem = problem.prefixed(format_args!("{}:", path.display()));
        self.problems.push(problem.noting("skipped"));
    }
}

pub struct SystemRoots {
    places: Places,
    /// Of the files in use. `None` while those that are there now could not be taken.
    fingerprint: Option<u64>,
    next_poll: Instant,
    pub roots: Arc<Roots>,
    /// What could not be used.
    pub problems: Vec<Problem>,
}

impl SystemRoots {
    pub fn open(places: Places) -> Self {
        let fingerprint = Some(places.fingerprint());
        let Loaded {
            mut roots,
            problems,
            ..
        } = places.load();
        // `SSL_CERT_FILE` is meant to replace all others, even while it is broken.
        if roots.is_empty() && places.chosen.is_none() {
            roots = Roots::built_in();
        }
        Self {
            places,
            fingerprint,
            next_poll: Instant::now() + POLL_INTERVAL,
            roots: Arc::new(roots),
            problems,
        }
    }

    pub fn hasten(&mut self) {
        self.next_poll = Instant::now();
    }

    /// If the files have changed, says whether the new content was taken.
    pub fn refresh(&mut self) -> Option<bool> {
        if Instant::now() < self.next_poll {
            return None;
        }
        self.next_poll = Instant::now() + POLL_INTERVAL;
        let fingerprint = self.places.fingerprint();
        if self.fingerprint == Some(fingerprint) {
            return None;
        }
        let Loaded {
            roots,
            problems,
            is_partial,
        } = self.places.load();
        self.problems = problems;
        if is_partial || roots.is_empty() {
            let problem = Problem::new(
                "the system roots are empty, or cannot be read",
                "restore them",
            );
            self.problems
                .push(problem.noting("keeping the last good one"));
            // The cause may pass without any change to the files.
            let is_news = self.fingerprint.take().is_some();
            return is_news.then_some(false);
        }
        self.fingerprint = Some(fingerprint);
        self.roots = Arc::new(roots);
        tracing::info!("reloaded the system roots");
        Some(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_that_is_emptied_keeps_its_roots_and_gains_none() {
        let own = rcgen::generate_simple_self_signed(["a".into()])
            .unwrap()
            .cert;
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, own.pem()).unwrap();
        let mut system = SystemRoots::open(Places {
            bundle: Some(file.path().into()),
            ..Places::default()
        });
        fs::write(&file, "").unwrap();
        system.hasten();
        assert_eq!(system.refresh(), Some(false));
        assert!(system.roots.contains(own.der()) && system.problems.len() == 1);
    }
}
