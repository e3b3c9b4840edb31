//! towline's files in one of the runtime's `<host:port>` folders.
//!
//! Two instances share these during an upgrade. Each holds a shared lock on the files that it relies
//! on, and a file is removed only by whoever can lock it exclusively, so the last one out removes it.
//! The kernel releases the locks of a killed process.
//!
//! The file is `towline.crt`. While a living instance with another key has that, ours is
//! `towline-<key id>.crt`.

use std::{
    fs::{self, File, Metadata, TryLockError},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use super::{
    authority::Authority,
    write::{create_folder, write_atomically},
};

const MAIN_NAME: &str = "towline.crt";

pub struct Folder {
    main: Slot,
    /// Once it has been written it stays, since a runtime may have listed it and not yet read it.
    own: Option<Slot>,
}

struct Slot {
    path: PathBuf,
    held: Option<Held>,
}

/// A file with our lock on it.
struct Held {
    _file: File,
    version: Version,
    content: Arc<str>,
}

/// Tells, without a descriptor, whether a file has been replaced or written to.
#[derive(PartialEq)]
struct Version {
    inode: u64,
    size: u64,
    changed: (i64, i64),
}

impl From<Metadata> for Version {
    fn from(file: Metadata) -> Self {
        Self {
            inode: file.ino(),
            size: file.len(),
            changed: (file.ctime(), file.ctime_nsec()),
        }
    }
}

impl Folder {
    pub fn new(path: &Path) -> Self {
        Self {
            main: Slot {
                path: path.join(MAIN_NAME),
                held: None,
            },
            own: None,
        }
    }

    /// Makes sure that the runtime finds the `bundle` here.
    pub fn publish(&mut self, bundle: &Arc<str>, authority: &Authority) -> anyhow::Result<()> {
        self.main.let_go_if_changed();
        if self.main.held.is_none() && is_anothers(&self.main.path, authority) {
            let path = self
                .main
                .path
                .with_file_name(format!("towline-{}.crt", authority.id()));
            self.own.get_or_insert(Slot { path, held: None });
        } else {
            self.own.take_if(|own| own.held.is_none());
            self.main.fill(bundle)?;
        }
        self.own.iter_mut().try_for_each(|own| {
            own.let_go_if_changed();
            own.fill(bundle)
        })
    }

    /// Whether the runtime finds this certificate here, if only in an outdated bundle.
    pub fn holds(&self, pem: &str) -> bool {
        let mut held = self.slots().flat_map(|slot| &slot.held);
        held.any(|held| held.content.contains(pem))
    }

    /// Whether an instance with another key was here first, and still is.
    pub fn is_second(&self) -> bool {
        self.own.is_some() && self.main.held.is_none()
    }

    /// Whether a living instance with another key has a file here.
    pub fn is_shared_with_another_key(&self, authority: &Authority) -> bool {
        let mut files = self.main.path.parent().into_iter().flat_map(towlines_files);
        files.any(|path| is_anothers(&path, authority))
    }

    pub fn withdraw(self) {
        let paths: Vec<_> = self.slots().map(|slot| slot.path.clone()).collect();
        drop(self);
        for path in paths {
            remove_if_unused(&path);
        }
    }

    fn slots(&self) -> impl Iterator<Item = &Slot> {
        std::iter::once(&self.main).chain(&self.own)
    }
}

impl Slot {
    fn let_go_if_changed(&mut self) {
        let version = fs::metadata(&self.path).ok().map(Version::from);
        self.held
            .take_if(|held| version.as_ref() != Some(&held.version));
    }

    fn fill(&mut self, bundle: &Arc<str>) -> anyhow::Result<()> {
        let is_filled = |slot: &Self| {
            slot.held
                .as_ref()
                .is_some_and(|held| held.content == *bundle)
        };
        if self.held.is_none() {
            self.held = hold(&self.path).ok();
        }
        if !is_filled(self) {
            self.path
                .parent()
                .map(|folder| create_folder(folder, 0o755))
                .transpose()?;
            write_atomically(&self.path, bundle, 0o644)?;
            self.held = Some(hold(&self.path)?);
        }
        Ok(())
    }
}

fn hold(path: &Path) -> std::io::Result<Held> {
    let file = File::open(path)?;
    // Only a stranger could hold it exclusively now, and must not be able to block us.
    let _ = file.try_lock_shared();
    Ok(Held {
        version: file.metadata()?.into(),
        content: std::io::read_to_string(&file)?.into(),
        _file: file,
    })
}

/// Whether a living instance relies on this file, and has another key.
fn is_anothers(path: &Path, authority: &Authority) -> bool {
    let has_other_key =
        fs::read(path).is_ok_and(|content| authority.own_among(&content).next().is_none());
    let is_locked = |file: File| matches!(file.try_lock(), Err(TryLockError::WouldBlock));
    has_other_key && File::open(path).is_ok_and(is_locked)
}

fn towlines_files(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    let is_key_id = |id: &str| id.len() == 12 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let ours = entries.filter(move |entry| {
        let name = entry.file_name();
        let id = name
            .to_str()
            .and_then(|name| name.strip_prefix("towline-")?.strip_suffix(".crt"));
        name == MAIN_NAME || id.is_some_and(is_key_id)
    });
    ours.map(|entry| entry.path())
}

/// Removes the certificates that no living instance relies on, such as a killed one's.
pub fn sweep(trust_dir: &Path) {
    for folder in fs::read_dir(trust_dir).into_iter().flatten().flatten() {
        towlines_files(&folder.path()).for_each(|path| remove_if_unused(&path));
    }
}

fn remove_if_unused(path: &Path) {
    if File::open(path).is_ok_and(|file| file.try_lock().is_ok()) && fs::remove_file(path).is_ok() {
        // This fails, as it should, while the folder holds someone else's files.
        let _ = path.parent().map(fs::remove_dir);
    }
}
