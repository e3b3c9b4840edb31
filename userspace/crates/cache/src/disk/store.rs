//! The files of one node: their index, the threads that work on them, and how the disk is doing.

use std::{
    collections::HashSet,
    fs, io,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio::sync::Semaphore;
use towline_base::{memory, problem::Problem};

use super::{
    folder::{self, Folder},
    index::{Index, Rank},
    thread::DiskThread,
};
use crate::digest::Digest;

/// The cache grows only while this part of the disk stays free, and shrinks below the second. The kubelet starts to
/// collect images at 15%. The gap keeps a disk at the edge from fetching and dropping the same files.
const FREE_PERCENT_TO_GROW: u64 = 20;
const FREE_PERCENT_TO_STAY: u64 = 18;

/// For how long an error or a long wait counts. Pulls pass a slow disk over for as long.
const FAULT_LIFETIME: Duration = Duration::from_secs(60);

pub(crate) struct Store {
    pub(super) folder: Folder,
    pub index: Mutex<Index>,
    /// The objects that are being written.
    pub(super) writing: Mutex<HashSet<Digest>>,
    /// A permit for each byte that may wait for a writing thread.
    pub(super) backlog: Arc<Semaphore>,
    readers: [DiskThread; 2],
    writers: [DiskThread; 2],
    /// Does all that waits for the disk to finish, so that the writers do not.
    pub syncer: DiskThread,
    /// Whether the disk's free space, when it was last measured, left the cache less than a tenth of its size to grow by.
    is_short_of_space: AtomicBool,
    last_error: Mutex<Option<(Instant, Problem)>>,
    last_slow: Mutex<Option<Instant>>,
}

impl Store {
    /// Touches no file. Until [`Self::measure_space`], there is no room.
    pub(crate) fn new(dir: &Path, size: u64) -> Arc<Self> {
        let mut index = Index::default();
        index.size = size;
        Arc::new(Self {
            folder: Folder::new(dir),
            index: Mutex::new(index),
            writing: Mutex::default(),
            backlog: Arc::new(Semaphore::new(memory::shares().pool / 2)),
            readers: [(); 2].map(|()| DiskThread::new()),
            writers: [(); 2].map(|()| DiskThread::new()),
            syncer: DiskThread::new(),
            is_short_of_space: AtomicBool::new(false),
            last_error: Mutex::default(),
            last_slow: Mutex::default(),
        })
    }

    pub(crate) fn start_threads(&self) -> io::Result<()> {
        for (reader, writer) in self.readers.iter().zip(&self.writers) {
            reader.start("cache-read")?;
            writer.start("cache-write")?;
        }
        self.syncer.start("cache-sync")
    }

    pub(super) fn reader(&self, digest: Digest) -> &DiskThread {
        &self.readers[usize::from(digest.0[0] % 2)]
    }

    pub(super) fn writer(&self, digest: Digest) -> &DiskThread {
        &self.writers[usize::from(digest.0[0] % 2)]
    }

    pub(crate) fn has(&self, digest: Digest) -> bool {
        self.index.lock().has(digest)
    }

    pub(crate) fn is_writing(&self, digest: Digest) -> bool {
        self.writing.lock().contains(&digest)
    }

    /// Removes a file. This and the next two functions wait for the disk.
    pub(super) fn remove(&self, digest: Digest) {
        self.index.lock().remove(digest);
        self.folder.remove(digest);
    }

    /// Brings the index up to date with the folder, which another instance or an administrator may have changed.
    pub(crate) fn scan(&self) -> io::Result<()> {
        self.folder.make()?;
        let mut missing: HashSet<_> = self.index.lock().digests().collect();
        for entry in fs::read_dir(&self.folder.objects)? {
            let path = entry?.path();
            let name = path.file_stem().and_then(|name| name.to_str());
            match (name.and_then(Digest::from_hex), path.extension()) {
                (Some(digest), None) if !missing.remove(&digest) => {
                    if let Ok(metadata) = fs::metadata(&path) {
                        self.index
                            .lock()
                            .insert(digest, metadata.len(), Rank::NEWEST);
                    }
                }
                (Some(digest), Some(_))
                    if !self.has(digest) && !self.folder.object(digest).exists() =>
                {
                    let _ = fs::remove_file(path);
                }
                (Some(_), _) => {}
                (None, _) => folder::remove_if_abandoned(&path),
            }
        }
        for digest in missing {
            self.index.lock().remove(digest);
        }
        Ok(())
    }

    /// Sets the quota by the disk's free space. With `may_drop`, also drops what no longer fits.
    pub(crate) fn measure_space(&self, may_drop: bool) -> io::Result<()> {
        let disk = rustix::fs::statvfs(&self.folder.objects)?;
        let (free, total) = (disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize);
        let mut index = self.index.lock();
        let leaving_free = |percent| {
            let room = (index.used + free).saturating_sub(total / 100 * percent);
            room.min(index.size)
        };
        let (quota, most) = (
            leaving_free(FREE_PERCENT_TO_GROW),
            leaving_free(FREE_PERCENT_TO_STAY),
        );
        index.quota = quota;
        let is_short = quota < index.size && quota.saturating_sub(index.used) < index.size / 10;
        self.is_short_of_space.store(is_short, Ordering::Relaxed);
        let dropped = index.shrink(if may_drop { most } else { u64::MAX });
        drop(index);
        for digest in dropped {
            self.folder.remove(digest);
        }
        Ok(())
    }

    pub(crate) fn report(&self, error: &io::Error) {
        let problem = Problem::new(
            format!(
                "the cache cannot use {}: {error}",
                self.folder.root.display()
            ),
            "check that disk, and that towline may write there. Pulls go on without it",
        );
        tracing::debug!("{problem}");
        *self.last_error.lock() = Some((Instant::now(), problem));
    }

    pub(crate) fn report_slow(&self) {
        *self.last_slow.lock() = Some(Instant::now());
    }

    pub(crate) fn is_slow(&self) -> bool {
        let last = *self.last_slow.lock();
        last.is_some_and(|last| last.elapsed() < FAULT_LIFETIME)
    }

    pub(crate) fn warnings(&self) -> Vec<Problem> {
        let (root, mut warnings) = (self.folder.root.display(), Vec::new());
        let error = self.last_error.lock().clone();
        let error = error.filter(|(when, _)| when.elapsed() < FAULT_LIFETIME);
        if let Some((_, problem)) = error {
            warnings.push(problem);
        } else if self.is_short_of_space.load(Ordering::Relaxed) {
            warnings.push(Problem::new(
                format!("the cache stays below its size, to leave {FREE_PERCENT_TO_GROW}% of the disk of {root} free"),
                "free space there, or make the cache smaller",
            ));
        }
        if self.is_slow() {
            warnings.push(Problem::new(
                format!("the disk of {root} is slow, so pulls pass it over"),
                "check that disk, and what else uses it",
            ));
        }
        warnings
    }
}
