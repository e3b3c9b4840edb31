//! TLS toward the container runtime: a certificate made on the node, published in the runtime's
//! trust folder for each route.
//!
//! Two instances share these folders during an upgrade. Each holds a shared lock on the
//! certificates that it relies on, and a file is removed only by whoever can lock it exclusively,
//! so the last one out removes it. The kernel releases the locks of a killed process.

mod authority;
mod write;

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, File},
    os::unix::fs::{DirBuilderExt, MetadataExt},
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::Context;
use authority::Authority;
use rustls::ServerConfig;
use write::write_atomically;

use crate::{problem::Problem, text, trust};

/// The one file that towline keeps in a route's folder.
const FILE_NAME: &str = "towline.crt";

pub struct NodeTrust {
    trust_dir: PathBuf,
    state_dir: PathBuf,
    authority: Authority,
    server: Arc<ServerConfig>,
    /// The files published, each with our shared lock on it.
    published: BTreeMap<PathBuf, File>,
}

impl NodeTrust {
    pub fn open(trust_dir: &Path, state_dir: &Path) -> anyhow::Result<Self> {
        for (folder, mode, flag) in [
            (state_dir, 0o700, "--state-dir"),
            (trust_dir, 0o755, "--node-trust-dir"),
        ] {
            DirBuilder::new()
                .recursive(true)
                .mode(mode)
                .create(folder)
                .with_context(|| {
                    format!(
                        "{flag}: cannot create {}; it must be writable",
                        folder.display()
                    )
                })?;
        }
        let _lock = lock(state_dir)?;
        let authority = Authority::settle(state_dir, text::now())?;
        Ok(Self {
            trust_dir: trust_dir.to_owned(),
            state_dir: state_dir.to_owned(),
            server: server_config(&authority)?,
            authority,
            published: BTreeMap::new(),
        })
    }

    pub fn server(&self) -> Arc<ServerConfig> {
        self.server.clone()
    }

    pub fn expiry(&self) -> i64 {
        self.authority.expiry
    }

    /// Renews the certificate when that is due, and publishes it for exactly these ports.
    /// Restores what was deleted. Returns the ports for which that failed, and why.
    pub fn sync(&mut self, ports: &[u16]) -> anyhow::Result<BTreeMap<u16, Problem>> {
        let _lock = lock(&self.state_dir)?;
        let settled = Authority::settle(&self.state_dir, text::now())?;
        if settled.current != self.authority.current {
            self.server = server_config(&settled)?;
        }
        self.authority = settled;

        let mut old = std::mem::take(&mut self.published);
        let mut failed = BTreeMap::new();
        for &port in ports {
            for host in ["127.0.0.1", "localhost", "[::1]"] {
                let path = self
                    .trust_dir
                    .join(format!("{host}:{port}"))
                    .join(FILE_NAME);
                match self.publish(&path, old.remove(&path)) {
                    Ok(file) => _ = self.published.insert(path, file),
                    Err(error) => _ = failed.insert(port, Problem::of(&error)),
                }
            }
        }
        for (path, ours) in old {
            drop(ours);
            withdraw(&path);
        }
        Ok(failed)
    }

    /// Removes the certificates that no living instance relies on, such as a killed one's.
    pub fn sweep(&self) {
        let Ok(_lock) = lock(&self.state_dir) else {
            return;
        };
        for folder in fs::read_dir(&self.trust_dir)
            .into_iter()
            .flatten()
            .flatten()
        {
            withdraw(&folder.path().join(FILE_NAME));
        }
    }

    fn publish(&self, path: &Path, held: Option<File>) -> anyhow::Result<File> {
        if !fs::read(path).is_ok_and(|content| content == self.authority.bundle.as_bytes()) {
            if let Some(folder) = path.parent() {
                fs::create_dir_all(folder)
                    .with_context(|| format!("cannot create {}", folder.display()))?;
            }
            write_atomically(path, &self.authority.bundle, 0o644)?;
        }
        let inode = fs::metadata(path)?.ino();
        if let Some(held) = held.filter(|held| held.metadata().is_ok_and(|m| m.ino() == inode)) {
            return Ok(held);
        }
        let file = File::open(path)?;
        // Only a stranger could hold it exclusively now, and must not be able to block us.
        let _ = file.try_lock_shared();
        Ok(file)
    }
}

impl Drop for NodeTrust {
    fn drop(&mut self) {
        self.published.clear();
        self.sweep();
    }
}

/// Serialises changes among instances.
fn lock(state_dir: &Path) -> anyhow::Result<File> {
    let folder = File::open(state_dir).and_then(|folder| folder.lock().map(|()| folder));
    folder.with_context(|| format!("cannot lock {}", state_dir.display()))
}

fn withdraw(path: &Path) {
    if File::open(path).is_ok_and(|file| file.try_lock().is_ok()) && fs::remove_file(path).is_ok() {
        // This fails, as it should, while the folder holds someone else's files.
        let _ = path.parent().map(fs::remove_dir);
    }
}

fn server_config(authority: &Authority) -> anyhow::Result<Arc<ServerConfig>> {
    let mut config = ServerConfig::builder_with_provider(trust::provider().clone())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![authority.current.clone()], authority.key.clone_key())?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}
