//! Whom a route trusts and what it presents: read from files, and reloaded when they change.

mod certificate;
mod crypto;
mod curves;
mod material;
pub mod pem;
mod refusal;
mod roots;
mod system;
#[cfg(test)]
mod tests;
mod verify;
mod watched;

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

pub use certificate::Certificate;
pub use crypto::{install_for_libraries, provider};
use material::{Identity, parse_bundle};
use parking_lot::RwLock;
pub use refusal::explain_certificate;
use roots::Roots;
use rustls::{ClientConfig, sign::SingleCertAndKey};
use system::{Places, SystemRoots};
use verify::Verifier;
pub use watched::TrustError;
use watched::Watched;

use crate::{clock, problem::Problem, route::TrustFiles};

/// One generation of a route's TLS settings.
pub struct Clients {
    /// Unique in the process, so that connections made under other trust are never reused.
    pub generation: u64,
    /// For the registry: the route's CA or else the system roots, and the client certificate.
    pub registry: Arc<ClientConfig>,
    /// For the hosts that it names: the route's CA and the system roots, and no certificate.
    pub foreign: Arc<ClientConfig>,
    /// For an `https://` proxy: as in containerd, the same roots and the client certificate.
    pub proxy: Arc<ClientConfig>,
    pub ca_expiry: Option<i64>,
    pub identity: Option<Certificate>,
}

/// A handle on the current [`Clients`] of one set of files.
#[derive(Clone)]
pub struct Trust(Arc<RwLock<Arc<Clients>>>);

impl Trust {
    /// Trusts nobody and reads no file.
    pub fn none() -> Self {
        let roots = Arc::new(Roots::default());
        let clients = clients(&TrustFiles::default(), None, None, &roots);
        Self(Arc::new(RwLock::new(clients)))
    }

    pub fn current(&self) -> Arc<Clients> {
        self.0.read().clone()
    }
}

/// The trust that one configuration needs. It keeps the files loaded, also for routes that do not
/// exist yet.
#[derive(Default)]
pub struct TrustSet(HashMap<TrustFiles, Trust>);

impl TrustSet {
    pub fn load(&mut self, files: &TrustFiles, store: &mut TrustStore) -> Result<(), TrustError> {
        self.0.insert(files.clone(), store.get(files)?);
        Ok(())
    }

    /// Files that have not been loaded vouch for nobody.
    pub fn get(&self, files: &TrustFiles) -> Trust {
        self.0.get(files).cloned().unwrap_or_else(Trust::none)
    }
}

struct Entry {
    ca: Option<Watched<Arc<Roots>, 1>>,
    identity: Option<Watched<Identity, 2>>,
    trust: Trust,
}

/// All trust in use. Routes that name the same files share one entry.
pub struct TrustStore {
    system: SystemRoots,
    entries: HashMap<TrustFiles, Entry>,
}

impl TrustStore {
    pub fn new() -> Self {
        Self {
            system: SystemRoots::open(Places::from_environment()),
            entries: HashMap::new(),
        }
    }

    /// Why there are no system roots, if there are none.
    pub fn lacks_system_roots(&self) -> Option<&Problem> {
        let system = &self.system;
        system.problems.first().filter(|_| system.roots.is_empty())
    }

    /// The trust made from these files, which are read on first use.
    pub fn get(&mut self, files: &TrustFiles) -> Result<Trust, TrustError> {
        if let Some(entry) = self.entries.get(files) {
            return Ok(entry.trust.clone());
        }
        let ca = files
            .ca
            .clone()
            .map(|path| Watched::open([path], parse_bundle))
            .transpose()?;
        let identity = files
            .identity
            .clone()
            .map(|pair| Watched::open(pair.into(), Identity::parse));
        let identity = identity.transpose()?;
        let clients = clients(files, ca.as_ref(), identity.as_ref(), &self.system.roots);
        let trust = Trust(Arc::new(RwLock::new(clients)));
        self.entries.insert(
            files.clone(),
            Entry {
                ca,
                identity,
                trust: trust.clone(),
            },
        );
        Ok(trust)
    }

    /// Makes the next refresh look at the system roots too, which it does not each time.
    pub fn hasten(&mut self) {
        self.system.hasten();
    }

    /// Forgets files that nobody holds a [`Trust`] for, and takes up changes to the others.
    /// Returns, for each change, whether it was good.
    pub fn refresh(&mut self) -> Vec<bool> {
        self.entries
            .retain(|_, entry| Arc::strong_count(&entry.trust.0) > 1);
        let system = self.system.refresh();
        let mut outcomes = Vec::from_iter(system);
        for (
            files,
            Entry {
                ca,
                identity,
                trust,
            },
        ) in &mut self.entries
        {
            let own = [
                ca.as_mut().and_then(Watched::refresh),
                identity.as_mut().and_then(Watched::refresh),
            ];
            if system == Some(true) || own.contains(&Some(true)) {
                let clients = clients(files, ca.as_ref(), identity.as_ref(), &self.system.roots);
                *trust.0.write() = clients;
            }
            outcomes.extend(own.into_iter().flatten());
        }
        outcomes
    }

    /// Broken files and expired certificates.
    pub fn warnings(&self) -> Vec<Problem> {
        let now = clock::now();
        let mut broken = Vec::new();
        let mut warnings = self.system.problems.clone();
        for (
            files,
            Entry {
                ca,
                identity,
                trust,
            },
        ) in &self.entries
        {
            broken.extend(ca.as_ref().and_then(|ca| ca.broken.as_ref()));
            broken.extend(
                identity
                    .as_ref()
                    .and_then(|identity| identity.broken.as_ref()),
            );
            let clients = trust.current();
            if let (Some(path), Some(ca)) = (&files.ca, ca) {
                let place = format!("{}:", path.display());
                warnings.extend(expired(&ca.value, now).map(|problem| problem.prefixed(place)));
            }
            let dates = clients
                .identity
                .as_ref()
                .and_then(|identity| identity.date_problem(now));
            if let (Some((path, _)), Some(problem)) = (&files.identity, dates) {
                let subject = format!("{}: the client certificate", path.display());
                warnings.push(problem.prefixed(subject));
            }
        }
        let kept = |error: &&TrustError| error.to_problem().noting("keeping the last good one");
        warnings.extend(broken.iter().map(kept));
        warnings.sort();
        warnings.dedup();
        warnings
    }
}

/// One warning for all of a bundle's certificates that have expired.
fn expired(roots: &Roots, now: i64) -> Option<Problem> {
    let all = roots.certificates();
    let expired: Vec<_> = all.filter(|root| root.not_after < now).collect();
    let latest = expired.iter().max_by_key(|root| root.not_after)?;
    let (subject, end) = (&latest.subject, clock::timestamp(latest.not_after));
    let problem = Problem::new(
        format!("the certificate \"{subject}\" expired on {end}, and vouches for nothing"),
        "renew or remove it",
    );
    Some(match expired.len() - 1 {
        0 => problem,
        others => problem.noting(&format!("so did {others} more")),
    })
}

/// For a proxy before the API server: the system roots and, as in kubectl, the cluster's CAs.
pub fn for_api_proxy(cluster_cas: &[Vec<u8>]) -> Arc<ClientConfig> {
    let mut own = Roots::default();
    for der in cluster_cas {
        own.add(&der[..].into());
    }
    let system = SystemRoots::open(Places::from_environment());
    let verifier = Verifier {
        roots: Arc::new(own.and(&system.roots)),
        ca_file: None,
        is_for_foreign_hosts: true,
    };
    client_config(verifier, None)
}

fn clients(
    files: &TrustFiles,
    ca: Option<&Watched<Arc<Roots>, 1>>,
    identity: Option<&Watched<Identity, 2>>,
    system: &Arc<Roots>,
) -> Arc<Clients> {
    static GENERATIONS: AtomicU64 = AtomicU64::new(0);
    let (ca, identity) = (
        ca.map(|ca| &ca.value),
        identity.map(|identity| &identity.value),
    );
    let verifier = |roots, is_for_foreign_hosts| Verifier {
        roots,
        ca_file: files.ca.clone(),
        is_for_foreign_hosts,
    };
    let (own, both) = match ca {
        Some(ca) => (ca.clone(), Arc::new(ca.and(system))),
        None => (system.clone(), system.clone()),
    };
    Arc::new(Clients {
        generation: GENERATIONS.fetch_add(1, Ordering::Relaxed),
        registry: client_config(verifier(own, false), identity),
        foreign: client_config(verifier(both.clone(), true), None),
        proxy: client_config(verifier(both, true), identity),
        ca_expiry: ca.and_then(|ca| ca.certificates().map(|root| root.not_after).max()),
        identity: identity.and_then(|identity| identity.certificate.clone()),
    })
}

fn client_config(verifier: Verifier, identity: Option<&Identity>) -> Arc<ClientConfig> {
    let builder = ClientConfig::builder_with_provider(provider().clone())
        .with_safe_default_protocol_versions()
        .expect("ring supports the default TLS versions")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match identity {
        Some(Identity { key, .. }) => {
            builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key.clone())))
        }
        None => builder.with_no_client_auth(),
    };
    // HTTP/2 costs half as much CPU again per byte.
    config.alpn_protocols = vec![b"http/1.1".to_vec()];
    Arc::new(config)
}
