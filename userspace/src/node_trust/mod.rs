//! TLS toward the container runtime: a certificate made on the node, published in the runtime's
//! trust folder for each route. All of it is blocking file work.

mod authority;
mod folder;
mod write;

use std::{
    collections::BTreeMap,
    fs::File,
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Context;
use authority::{Authority, DAY, Issued};
use folder::Folder;
use rustls::ServerConfig;

use crate::{
    clock,
    problem::Problem,
    trust::{self, pem},
};

/// A runtime reads its trust folder once per pull. So a key that is new to it, beside another
/// instance, is not used until the pulls that began without it have had this long.
const SETTLING_TIME: Duration = Duration::from_secs(5);

/// Whether a port's route has to wait for its certificate.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Publication {
    /// It is about to be trusted, or another instance's is and ours is not.
    Pending,
    /// It is trusted. Or it cannot be published and no other instance does better, so that plain
    /// HTTP at least should work.
    Settled,
}

pub struct NodeTrust {
    trust_dir: PathBuf,
    state_dir: PathBuf,
    authority: Authority,
    presented: Issued,
    server: Arc<ServerConfig>,
    ports: BTreeMap<u16, Port>,
    state_problem: Option<Problem>,
}

struct Port {
    /// For each name of loopback.
    folders: [Folder; 3],
    published_at: Option<Instant>,
    /// Why its files are missing or outdated.
    problem: Option<Problem>,
    /// What was last told of it.
    told: Publication,
}

impl NodeTrust {
    pub fn open(trust_dir: &Path, state_dir: &Path) -> anyhow::Result<Self> {
        for (folder, mode, flag) in [
            (state_dir, 0o700, "--state-dir"),
            (trust_dir, 0o755, "--node-trust-dir"),
        ] {
            match write::create_folder(folder, mode) {
                // That may pass, and is reported until it does.
                Err(error) if is_disk_full(&error) => {}
                created => created.with_context(|| format!("{flag} must be writable"))?,
            }
        }
        let _lock = write::lock(state_dir);
        let (mut authority, now) = (Authority::open(state_dir)?, clock::now());
        authority.renew(state_dir, now)?;
        let presented = authority
            .current(now)
            .context("the node has no certificate")?
            .clone();
        Ok(Self {
            trust_dir: trust_dir.to_owned(),
            state_dir: state_dir.to_owned(),
            server: server_config(&authority, &presented)?,
            state_problem: authority
                .store(state_dir)
                .err()
                .map(|error| state_problem(&error)),
            authority,
            presented,
            ports: BTreeMap::new(),
        })
    }

    pub fn server(&self) -> Arc<ServerConfig> {
        self.server.clone()
    }

    pub fn expiry(&self) -> i64 {
        self.presented.expiry
    }

    /// Keeps other instances from changing the folders, until the result is dropped.
    pub fn lock(&self) -> [Option<File>; 2] {
        let is_one_folder = self.state_dir == self.trust_dir;
        [
            write::lock(&self.state_dir),
            if is_one_folder {
                None
            } else {
                write::lock(&self.trust_dir)
            },
        ]
    }

    /// Publishes the certificate for a further port.
    pub fn add(&mut self, number: u16) -> Publication {
        let folder = |host| Folder::new(&self.trust_dir.join(format!("{host}:{number}")));
        let mut port = Port {
            folders: ["127.0.0.1", "localhost", "[::1]"].map(folder),
            published_at: None,
            problem: None,
            told: Publication::Pending,
        };
        port.publish(
            &self.authority.bundle().into(),
            &pem::encode(&self.presented.der),
            &self.authority,
        );
        let publication = port.told;
        self.ports.insert(number, port);
        publication
    }

    pub fn remove(&mut self, number: u16) {
        let folders = self
            .ports
            .remove(&number)
            .into_iter()
            .flat_map(|port| port.folders);
        folders.for_each(Folder::withdraw);
    }

    /// Renews the certificate when that is due, and restores what was deleted. Returns the ports
    /// whose publication has changed.
    pub fn maintain(&mut self) -> Vec<(u16, Publication)> {
        let now = clock::now();
        let renewed = self.authority.renew(&self.state_dir, now);
        let stored = renewed.and_then(|()| self.authority.store(&self.state_dir));
        self.state_problem = stored.err().map(|error| state_problem(&error));

        let (bundle, presented) = (
            self.authority.bundle().into(),
            pem::encode(&self.presented.der),
        );
        let mut changed = Vec::new();
        for (&number, port) in &mut self.ports {
            let before = port.told;
            port.publish(&bundle, &presented, &self.authority);
            if port.told != before {
                changed.push((number, port.told));
            }
        }
        self.switch_when_due(now);
        changed
    }

    /// The old certificate serves to its last day, if the runtime cannot be given the new one.
    fn switch_when_due(&mut self, now: i64) {
        let Some(due) = self
            .authority
            .current(now)
            .filter(|&due| *due != self.presented)
        else {
            return;
        };
        let is_published = self.ports.values().all(|port| port.problem.is_none());
        if (is_published || self.presented.expiry - now < DAY)
            && let Ok(server) = server_config(&self.authority, due)
        {
            (self.server, self.presented) = (server, due.clone());
        }
    }

    /// Whether another instance, with another key, serves our ports too.
    pub fn is_beside_another_key(&self) -> bool {
        let first = self.ports.values().next();
        first.is_some_and(|port| port.folders[0].is_shared_with_another_key(&self.authority))
    }

    pub fn warnings(&self) -> Vec<Problem> {
        let of_ports = self.ports.values().filter_map(|port| port.problem.clone());
        let of_ports = of_ports
            .take(5)
            .map(|problem| problem.or_remedy(remedy_for(&self.trust_dir)));
        let of_state = self
            .state_problem
            .clone()
            .map(|problem| problem.or_remedy(remedy_for(&self.state_dir)));
        of_ports.chain(of_state).collect()
    }
}

impl Port {
    /// `presented` is the certificate that clients get, in PEM.
    fn publish(&mut self, bundle: &Arc<str>, presented: &str, authority: &Authority) {
        let outcomes = self
            .folders
            .each_mut()
            .map(|folder| folder.publish(bundle, authority));
        let error = outcomes.into_iter().find_map(Result::err);
        let is_trusted = self.folders.iter().all(|folder| folder.holds(presented));
        self.problem = error.map(|error| {
            let effect = if is_trusted {
                "keeping the last good one"
            } else {
                "pulls over TLS fail on that port"
            };
            Problem::of(&error).noting(effect)
        });
        self.published_at = is_trusted.then(|| self.published_at.unwrap_or_else(Instant::now));
        let has_settled = self
            .published_at
            .is_some_and(|time| time.elapsed() >= SETTLING_TIME);
        let is_second = self.folders.iter().any(Folder::is_second);
        self.told = if is_second && !has_settled {
            Publication::Pending
        } else {
            Publication::Settled
        };
    }
}

impl Drop for NodeTrust {
    fn drop(&mut self) {
        let _locks = self.lock();
        self.ports.clear();
        folder::sweep(&self.trust_dir);
    }
}

fn state_problem(error: &anyhow::Error) -> Problem {
    Problem::of(error).noting("keeping the node's key and certificates in memory")
}

fn remedy_for(folder: &Path) -> &'static str {
    // A mount keeps its folder, and nothing can be written to one that the node has deleted.
    if folder.metadata().is_ok_and(|folder| folder.nlink() == 0) {
        "that folder has been removed on the node, so delete this pod"
    } else {
        "make room there, and see that it is writable. No restart is needed"
    }
}

fn is_disk_full(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(io::Error::kind);
    matches!(
        kind,
        Some(io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded)
    )
}

fn server_config(authority: &Authority, certificate: &Issued) -> anyhow::Result<Arc<ServerConfig>> {
    let mut config = ServerConfig::builder_with_provider(trust::provider().clone())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate.der.clone().into()], authority.key())?;
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}
