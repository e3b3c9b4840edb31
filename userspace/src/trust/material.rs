//! CA bundles and client identities, made from files.

use std::{path::PathBuf, sync::Arc};

use rustls::{InconsistentKeys, RootCertStore, pki_types::CertificateDer, sign::CertifiedKey};

use super::{
    certificate::Certificate,
    crypto::provider,
    pem,
    watched::{File, TrustError, Watched},
};

use crate::problem::Problem;

/// Where Debian, Red Hat, SUSE and Alpine keep their bundle.
const SYSTEM_BUNDLES: [&str; 4] = [
    "/etc/ssl/certs/ca-certificates.crt",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
];

pub struct Bundle {
    pub certificates: Vec<CertificateDer<'static>>,
    pub roots: Arc<RootCertStore>,
    /// When the last of its certificates expires.
    pub expiry: Option<i64>,
}

impl Bundle {
    pub fn parse([file]: &[File; 1]) -> Result<Self, TrustError> {
        let certificates = read_certificates(file)?;
        let mut roots = RootCertStore::empty();
        roots.add_parsable_certificates(certificates.iter().cloned());
        let expiry = certificates
            .iter()
            .filter_map(|der| Some(Certificate::parse(der)?.not_after));
        Ok(Self {
            expiry: expiry.max(),
            certificates,
            roots: Arc::new(roots),
        })
    }
}

pub struct Identity {
    pub key: Arc<CertifiedKey>,
    pub certificate: Option<Certificate>,
}

impl Identity {
    pub fn parse([certificate_file, key_file]: &[File; 2]) -> Result<Self, TrustError> {
        let bad_key = |problem: Problem| TrustError::new(&key_file.path, problem);
        let mut chain = read_certificates(certificate_file)?;
        let key = pem::private_key(&key_file.content).map_err(|error| bad_key(error.into()))?;
        let key = provider().key_provider.load_private_key(key).map_err(|_| {
            bad_key(Problem::new(
                "this kind of key is not supported",
                "use RSA of 2048 to 4096 bits, P-256, P-384 or Ed25519",
            ))
        })?;

        // TLS wants the leaf first, but people also put the CA there.
        let mismatch = Err(InconsistentKeys::KeyMismatch.into());
        let belongs = |der: &CertificateDer<'static>| {
            CertifiedKey::new(vec![der.clone()], key.clone()).keys_match() != mismatch
        };
        let Some(leaf) = chain.iter().position(belongs) else {
            let certificates = certificate_file.path.display();
            return Err(bad_key(Problem::new(
                format!("the key does not match the certificate in {certificates}"),
                "give the pair that was issued together",
            )));
        };
        chain[..=leaf].rotate_right(1);
        let certificate = Certificate::parse(&chain[0]);
        Ok(Self {
            key: Arc::new(CertifiedKey::new(chain, key)),
            certificate,
        })
    }
}

fn read_certificates(file: &File) -> Result<Vec<CertificateDer<'static>>, TrustError> {
    pem::certificates(&file.content).map_err(|error| TrustError::new(&file.path, error))
}

/// The roots that apply where a route names no CA, and to storage.
pub enum SystemRoots {
    File(Watched<Arc<RootCertStore>, 1>),
    /// Mozilla's, for an image that has none, such as a borrowed sandbox image.
    BuiltIn(Arc<RootCertStore>),
}

impl SystemRoots {
    pub fn open() -> Result<Self, TrustError> {
        let open = |path| Watched::open([path], |file| Ok(Bundle::parse(file)?.roots));
        if let Some(path) = std::env::var_os("SSL_CERT_FILE").filter(|path| !path.is_empty()) {
            return open(PathBuf::from(path)).map(Self::File);
        }
        let found = SYSTEM_BUNDLES
            .iter()
            .find_map(|path| open(path.into()).ok());
        Ok(found.map_or_else(
            || {
                Self::BuiltIn(Arc::new(
                    webpki_roots::TLS_SERVER_ROOTS.iter().cloned().collect(),
                ))
            },
            Self::File,
        ))
    }

    pub fn roots(&self) -> &Arc<RootCertStore> {
        match self {
            Self::File(watched) => &watched.value,
            Self::BuiltIn(roots) => roots,
        }
    }
}
