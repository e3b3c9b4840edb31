//! What people need to know of a certificate, in words.

use std::net::IpAddr;

use x509_parser::{
    error::X509Error,
    prelude::{FromDer, GeneralName, ParsedExtension, X509Certificate, X509Name, X509Version},
    public_key::PublicKey,
};

use crate::{clock, problem::Problem, text};

/// ring verifies nothing shorter.
const MIN_RSA_BITS: usize = 2048;

#[derive(Clone, Debug)]
pub struct Certificate {
    pub subject: String,
    pub issuer: String,
    /// The DNS names and IP addresses among its subject alternative names.
    pub names: Vec<String>,
    pub not_before: i64,
    pub not_after: i64,
    /// Whether it names itself as its issuer: by name, and by key if it names one.
    pub self_issued: bool,
    /// Those among its names that are IP addresses written as DNS names, and so match nothing.
    pub misfiled_addresses: Vec<String>,
    /// Whether it is a CA's, and its key usage lets it sign certificates.
    pub may_sign: bool,
    /// How many CAs may stand between it and a server's certificate.
    pub max_path_length: Option<u32>,
    /// Whether its extended key usage, if it has one, allows TLS servers.
    pub allows_servers: bool,
    /// The size of its key, if that is RSA and too short.
    pub weak_rsa_bits: Option<usize>,
}

impl Certificate {
    pub fn parse(der: &[u8]) -> Option<Self> {
        let (_, x509) = X509Certificate::from_der(der).ok()?;
        let alternatives = x509.subject_alternative_name().ok().flatten();
        let names = alternatives
            .iter()
            .flat_map(|extension| &extension.value.general_names);
        let constraints = x509
            .basic_constraints()
            .ok()
            .flatten()
            .map(|found| found.value);
        // Version 1 has no extensions to say so, and old roots are of that version.
        let is_ca = constraints.map_or(x509.version() == X509Version::V1, |found| found.ca);
        let key_usage = x509.key_usage().ok().flatten();
        let purposes = x509.extended_key_usage().ok().flatten();
        Some(Self {
            misfiled_addresses: names.clone().filter_map(misfiled_address).collect(),
            may_sign: is_ca && key_usage.is_none_or(|usage| usage.value.key_cert_sign()),
            max_path_length: constraints.and_then(|found| found.path_len_constraint),
            allows_servers: purposes.is_none_or(|found| found.value.server_auth || found.value.any),
            weak_rsa_bits: rsa_bits(&x509).filter(|&bits| bits < MIN_RSA_BITS),
            subject: display_name(x509.subject()),
            issuer: display_name(x509.issuer()),
            names: names.filter_map(host_name).collect(),
            not_before: x509.validity().not_before.timestamp(),
            not_after: x509.validity().not_after.timestamp(),
            self_issued: x509.subject() == x509.issuer() && !names_another_key(&x509),
        })
    }

    /// What is wrong with its dates at the time `now`, to follow "a certificate that".
    pub fn date_problem(&self, now: i64) -> Option<Problem> {
        if now > self.not_after {
            let cause = format!("expired on {}", clock::timestamp(self.not_after));
            Some(Problem::new(cause, "renew it"))
        } else if now < self.not_before {
            let cause = format!("is not valid before {}", clock::timestamp(self.not_before));
            Some(Problem::new(cause, "check this node's clock"))
        } else {
            None
        }
    }
}

/// Whether the certificate's own key provably did not make its signature.
pub fn fails_own_signature(der: &[u8]) -> bool {
    X509Certificate::from_der(der).is_ok_and(|(_, x509)| {
        x509.verify_signature(None) == Err(X509Error::SignatureVerificationError)
    })
}

/// A CA may issue a certificate with its own name.
fn names_another_key(x509: &X509Certificate<'_>) -> bool {
    let (mut own, mut issuers) = (None, None);
    for extension in x509.extensions() {
        match extension.parsed_extension() {
            ParsedExtension::SubjectKeyIdentifier(id) => own = Some(id),
            ParsedExtension::AuthorityKeyIdentifier(id) => issuers = id.key_identifier.as_ref(),
            _ => {}
        }
    }
    issuers.is_some() && issuers != own
}

fn rsa_bits(x509: &X509Certificate<'_>) -> Option<usize> {
    let Ok(PublicKey::RSA(key)) = x509.public_key().parsed() else {
        return None;
    };
    Some(8 * key.modulus.iter().skip_while(|&&byte| byte == 0).count())
}

fn misfiled_address(name: &GeneralName<'_>) -> Option<String> {
    let GeneralName::DNSName(name) = name else {
        return None;
    };
    Some(name.parse::<IpAddr>().ok()?.to_string())
}

fn display_name(name: &X509Name<'_>) -> String {
    let common = name.iter_common_name().find_map(|part| part.as_str().ok());
    text::one_line(&common.map_or_else(|| name.to_string(), str::to_owned))
}

fn host_name(name: &GeneralName<'_>) -> Option<String> {
    match *name {
        GeneralName::DNSName(dns) => Some(text::one_line(dns)),
        GeneralName::IPAddress(bytes) => {
            let v4 = <[u8; 4]>::try_from(bytes).map(IpAddr::from);
            v4.or_else(|_| <[u8; 16]>::try_from(bytes).map(IpAddr::from))
                .ok()
                .map(|ip| ip.to_string())
        }
        _ => None,
    }
}
