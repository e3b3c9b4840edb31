//! Explains in plain words why a server's certificate was refused.
//!
//! Each cause is worded to complete the sentence "the server presented …".

use std::path::Path;

use rustls::{CertificateError, pki_types::CertificateDer};
use towline_base::problem::Problem;

use super::{certificate::Certificate, roots::Roots};

/// The remedy for a chain that webpki cannot accept. A certificate that is itself trusted needs no
/// chain.
const PIN_REMEDY: &str = "add the server's own certificate to caFile";

/// Explains a refusal by towline's verifier or by the Kubernetes client's. The cause starts with
/// "presented", and the caller puts the server's name in front.
pub(crate) fn explain_certificate(error: &CertificateError) -> Problem {
    use CertificateError as E;
    let what = match error {
        E::Other(other) if let Some(problem) = other.0.downcast_ref::<Problem>() => {
            return problem.clone().prefixed("presented");
        }
        E::Other(other) if let Some(error) = other.0.downcast_ref() => describe(error),
        E::UnknownIssuer => "a certificate from an unknown issuer",
        E::Expired | E::ExpiredContext { .. } => "a certificate that has expired",
        E::NotValidYet | E::NotValidYetContext { .. } => "a certificate that is not valid yet",
        E::NotValidForName | E::NotValidForNameContext { .. } => "a certificate for another name",
        E::BadSignature => "a certificate that does not match a signature",
        E::InvalidPurpose | E::InvalidPurposeContext { .. } => NOT_FOR_SERVERS,
        E::UnsupportedSignatureAlgorithmContext { .. }
        | E::UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => UNSUPPORTED_ALGORITHM,
        _ => MALFORMED,
    };
    Problem::caused_by(format!("presented {what}"))
}

pub(crate) const NOT_FOR_SERVERS: &str =
    "a certificate whose extended key usage leaves out TLS servers";
const UNSUPPORTED_ALGORITHM: &str = "a certificate with an unsupported kind of key or signature";
const MALFORMED: &str = "a certificate that is malformed";

/// What the server presented, according to webpki's error.
pub(crate) fn describe(error: &webpki::Error) -> &'static str {
    use webpki::Error as E;
    match error {
        E::CaUsedAsEndEntity => "as its own a certificate that is marked as a CA's (CA:TRUE)",
        E::EndEntityUsedAsCa => "an intermediate certificate that is no CA's",
        E::CertExpired { .. } => "an intermediate certificate that has expired",
        E::CertNotValidYet { .. } => "an intermediate certificate that is not valid yet",
        E::BadDerTime => "a certificate with a date before 1970, or a malformed one",
        E::CertDistrusted => "a certificate from a CA that browsers no longer trust",
        E::NameConstraintViolation => {
            "a certificate that is outside its CA's name constraints, or under a directoryName, \
             email or URI constraint, which towline cannot check"
        }
        E::PathLenConstraintViolated => "a chain that is longer than one of its CAs allows",
        #[expect(deprecated, reason = "towline's own rule for key usage returns it")]
        E::RequiredEkuNotFound | E::RequiredEkuNotFoundContext(_) => NOT_FOR_SERVERS,
        E::UnsupportedCriticalExtension => {
            "a certificate with a critical extension that towline cannot check"
        }
        E::UnsupportedCertVersion => "a certificate that is not of X.509 version 3",
        E::UnsupportedSignatureAlgorithmContext(context) => {
            weak_hash(&context.signature_algorithm_id).unwrap_or(UNSUPPORTED_ALGORITHM)
        }
        E::UnsupportedSignatureAlgorithmForPublicKeyContext(_) => UNSUPPORTED_ALGORITHM,
        E::MaximumNameConstraintComparisonsExceeded
        | E::MaximumPathBuildCallsExceeded
        | E::MaximumPathDepthExceeded
        | E::MaximumSignatureChecksExceeded => "a chain that is too long to check",
        _ => MALFORMED,
    }
}

/// Describes a signature that uses MD5 or SHA-1. `algorithm` starts with an object identifier in
/// DER.
fn weak_hash(algorithm: &[u8]) -> Option<&'static str> {
    const SHA1: &str = "a certificate that is signed with SHA-1";
    match algorithm {
        [6, 9, 0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 1, 4, ..] => {
            Some("a certificate that is signed with MD5")
        }
        [6, 9, 0x2a, 0x86, 0x48, 0x86, 0xf7, 0x0d, 1, 1, 5, ..]
        | [6, 7, 0x2a, 0x86, 0x48, 0xce, 0x3d, 4, 1, ..] => Some(SHA1),
        _ => None,
    }
}

/// What the verifier knows about a certificate that it refuses, from which to word the cause and
/// the remedy.
pub(crate) struct Refusal<'a> {
    pub leaf: &'a Certificate,
    pub intermediates: &'a [CertificateDer<'a>],
    pub roots: &'a Roots,
    pub ca_file: Option<&'a Path>,
    /// Whether the server is a host other than the registry. The route's `serverName` does not
    /// apply to such a host, so it is no remedy.
    pub is_foreign_host: bool,
}

impl Refusal<'_> {
    /// Explains why webpki found no path from the leaf to a root.
    pub(crate) fn explain_chain(&self, error: &webpki::Error) -> Problem {
        use webpki::Error as E;
        let sent = self.intermediates.iter();
        let sent: Vec<_> = sent.filter_map(|der| Certificate::parse(der)).collect();
        let issuer = &sent.last().unwrap_or(self.leaf).issuer;
        match error {
            E::UnknownIssuer | E::InvalidSignatureForPublicKey | E::CaUsedAsEndEntity
                if self.leaf.self_issued =>
            {
                let subject = &self.leaf.subject;
                self.untrusted(&format!(
                    "the untrusted self-signed certificate \"{subject}\", which"
                ))
            }
            E::UnknownIssuer => self.untrusted(&format!(
                "a certificate from the unknown issuer \"{issuer}\", which"
            )),
            E::InvalidSignatureForPublicKey => self.weak_issuer(&sent).unwrap_or_else(|| {
                self.untrusted(&format!(
                    "a certificate from an issuer \"{issuer}\" with another key than the trusted \
                     one of that name, and which"
                ))
            }),
            // The leaf has been parsed, so the extension is an intermediate's.
            E::UnsupportedCriticalExtension => Problem::new(
                "an intermediate certificate with a critical extension that towline cannot check, such as policy constraints",
                format!("add the certificate of its CA \"{}\" to caFile", self.leaf.issuer),
            )
            .and_remedy(PIN_REMEDY),
            E::CertExpired { .. } => Problem::new(describe(error), "renew it"),
            E::CertNotValidYet { .. } => Problem::new(describe(error), "check this node's clock"),
            _ => Problem::new(describe(error), "reissue it").and_remedy(PIN_REMEDY),
        }
    }

    /// Looks for an issuer whose RSA key is too short, which webpki reports as a wrong signature.
    /// `sent` are the intermediates that the server sent.
    fn weak_issuer(&self, sent: &[Certificate]) -> Option<Problem> {
        let is_issuer = |ca: &&Certificate| {
            let mut chain = sent.iter().chain([self.leaf]);
            chain.any(|issued| issued.issuer == ca.subject)
        };
        let mut issuers = sent
            .iter()
            .chain(self.roots.certificates())
            .filter(is_issuer);
        let (subject, bits) = issuers.find_map(|ca| Some((&ca.subject, ca.weak_rsa_bits?)))?;
        let cause = format!("a certificate from \"{subject}\", whose RSA key has only {bits} bits");
        Some(Problem::new(cause, "use a CA with 2048 or more").and_remedy(PIN_REMEDY))
    }

    /// Explains why the leaf is not valid for `host`.
    pub(crate) fn explain_name(&self, host: &str) -> Problem {
        let Certificate {
            names,
            addresses_as_dns_names,
            ..
        } = self.leaf;
        if addresses_as_dns_names.iter().any(|address| address == host) {
            return Problem::new(
                format!("a certificate that has the IP address {host} as a DNS name"),
                format!("reissue it with the SAN IP:{host}"),
            );
        }
        if let Some((_, domain)) = host.trim_end_matches('.').split_once('.')
            && !domain.contains('.')
            && names
                .iter()
                .any(|name| name.eq_ignore_ascii_case(&format!("*.{domain}")))
        {
            return Problem::new(
                format!(
                    "a certificate whose wildcard *.{domain} is too wide, as it covers a whole top-level domain"
                ),
                format!("reissue it with the SAN DNS:{host}"),
            );
        }
        let shown = names[..names.len().min(8)].join(", ");
        let remedy = if self.is_foreign_host {
            "reissue it with this SAN"
        } else {
            "set serverName to one of those, or reissue it with this SAN"
        };
        let cause = format!("a certificate for {shown}, not for the name {host}");
        Problem::new(cause, remedy)
    }

    /// Completes `what`, which ends in "which", with the file or the roots that lack the issuer.
    fn untrusted(&self, what: &str) -> Problem {
        match self.ca_file {
            Some(path) => Problem::new(
                format!("{what} {} does not contain", path.display()),
                "add it there, or repeat the route's `towline install` with --ca-file",
            ),
            None if self.is_foreign_host => Problem::new(
                format!("{what} the system roots do not contain"),
                "add it to those",
            ),
            None => Problem::new(
                format!("{what} the system roots do not contain"),
                "give it as the route's caFile, or with --ca-file",
            ),
        }
    }
}
