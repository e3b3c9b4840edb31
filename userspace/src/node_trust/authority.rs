//! The node's own key and certificates, kept in the state folder.
//!
//! | file | content |
//! |---|---|
//! | `node.key` | a P-256 key in PKCS#8 PEM, mode 0600 |
//! | `node.crt` | its self-signed certificates in PEM, oldest first |
//!
//! A runtime reads its trust folder once per pull, so a certificate must be published well before
//! it is presented, and stay published until it expires.

use std::{fs, io, path::Path};

use anyhow::Context;
use rcgen::{CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, KeyPair, PublicKeyData};
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use time::OffsetDateTime;

use super::write::write_atomically;
use crate::{
    problem::Problem,
    trust::{Certificate, pem},
};

const DAY: i64 = 24 * 60 * 60;
const LIFETIME: i64 = 365 * DAY;
/// A successor is published this long before a certificate expires...
const PUBLISH_AHEAD: i64 = 90 * DAY;
/// ...and presented from this long before.
const SWITCH_AHEAD: i64 = 30 * DAY;

pub struct Authority {
    pub key: PrivateKeyDer<'static>,
    /// The certificate to present.
    pub current: CertificateDer<'static>,
    pub expiry: i64,
    /// All certificates to publish, in PEM.
    pub bundle: String,
}

impl Authority {
    /// Reads the state, makes what is missing or due at the time `now`, and stores it. The caller
    /// holds the folder's lock.
    pub fn settle(folder: &Path, now: i64) -> anyhow::Result<Self> {
        let (key_file, certificate_file) = (folder.join("node.key"), folder.join("node.crt"));
        let key = if let Some(text) = read_optional(&key_file)? {
            KeyPair::from_pem(&text).map_err(|_| {
                let cause = format!("{} is damaged", key_file.display());
                Problem::new(cause, "remove it to get a new key")
            })?
        } else {
            let key = KeyPair::generate()?;
            write_atomically(&key_file, &key.serialize_pem(), 0o600)?;
            key
        };

        let stored = read_optional(&certificate_file)?.unwrap_or_default();
        let public = key.der_bytes();
        let mut live: Vec<(CertificateDer<'static>, i64)> = pem::certificates(stored.as_bytes())
            .unwrap_or_default()
            .into_iter()
            .filter(|der| der.windows(public.len()).any(|window| window == public))
            .filter_map(|der| {
                let facts = Certificate::parse(&der).filter(|c| c.date_problem(now).is_none())?;
                Some((der, facts.not_after))
            })
            .collect();
        if live.last().is_none_or(|(_, end)| end - now < PUBLISH_AHEAD) {
            live.push((issue(&key, now)?, now + LIFETIME));
        }

        let bundle: String = live.iter().map(|(der, _)| pem::encode(der)).collect();
        if bundle != stored {
            write_atomically(&certificate_file, &bundle, 0o644)?;
        }
        let due = live
            .iter()
            .take_while(|(_, end)| end - now < SWITCH_AHEAD)
            .count();
        let (current, expiry) = live.swap_remove(due);
        let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
        Ok(Self {
            key,
            current,
            expiry,
            bundle,
        })
    }
}

fn issue(key: &KeyPair, now: i64) -> anyhow::Result<CertificateDer<'static>> {
    let mut params = CertificateParams::new(["127.0.0.1", "::1", "localhost"].map(String::from))?;
    params
        .distinguished_name
        .push(DnType::CommonName, format!("towline loopback {now}"));
    params.serial_number = Some(now.unsigned_abs().into());
    params.is_ca = IsCa::ExplicitNoCa;
    params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
    // A node's clock may still be set back a little.
    params.not_before = OffsetDateTime::from_unix_timestamp(now - DAY)?;
    params.not_after = OffsetDateTime::from_unix_timestamp(now + LIFETIME)?;
    Ok(params.self_signed(key)?.into())
}

fn read_optional(path: &Path) -> anyhow::Result<Option<String>> {
    match fs::read(path) {
        Ok(bytes) => Ok(Some(String::from_utf8_lossy(&bytes).into_owned())),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: i64 = 1_800_000_000;

    #[test]
    fn a_renewal_is_published_two_months_before_its_use() {
        let folder = tempfile::tempdir().unwrap();
        let on = |day| Authority::settle(folder.path(), START + day * DAY).unwrap();
        let count = |authority: &Authority| authority.bundle.matches("BEGIN").count();
        let first = on(0);
        assert_eq!(on(270).bundle, first.bundle);

        let announced = on(276);
        assert_eq!((count(&announced), &announced.current), (2, &first.current));
        assert_eq!(on(334).current, first.current);

        let switched = on(336);
        assert_ne!(switched.current, first.current);
        assert_eq!(
            (&switched.bundle, &switched.key),
            (&announced.bundle, &first.key)
        );
        assert_eq!(on(366).bundle, pem::encode(&switched.current));
    }

    #[test]
    fn a_lost_key_retires_its_certificates() {
        let folder = tempfile::tempdir().unwrap();
        let first = Authority::settle(folder.path(), START).unwrap();
        fs::remove_file(folder.path().join("node.key")).unwrap();
        let second = Authority::settle(folder.path(), START).unwrap();
        assert!(!second.bundle.contains(&first.bundle));
    }
}
