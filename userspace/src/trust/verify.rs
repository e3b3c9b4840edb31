//! Verifies a server's certificate with webpki, and explains a refusal.

use std::{path::PathBuf, sync::Arc};

use rustls::{
    CertificateError, DigitallySignedStruct, Error, OtherError, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

use super::certificate::{self, Certificate};
use crate::problem::Problem;

/// Why a certificate was refused, if that is what ended a handshake. It follows the server's name.
pub fn refusal_within(error: &Error) -> Option<&Problem> {
    let Error::InvalidCertificate(CertificateError::Other(other)) = error else {
        return None;
    };
    other.0.downcast_ref()
}

#[derive(Debug)]
pub struct Verifier {
    pub roots: Arc<RootCertStore>,
    /// The route's CA file. A server may present one of these as its own, which webpki refuses if,
    /// like the output of `openssl req -x509`, it calls itself a CA.
    pub pinned: Vec<CertificateDer<'static>>,
    /// Where those came from.
    pub ca_file: Option<PathBuf>,
    /// Whether it is for the hosts that a server names. The route's `serverName` is not for those.
    pub is_for_foreign_hosts: bool,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    /// A problem's cause names what the server presented.
    fn check(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<(), Problem> {
        let seconds = i64::try_from(now.as_secs()).unwrap_or(i64::MAX);
        let facts = Certificate::parse(leaf)
            .ok_or_else(|| Problem::new("a certificate that cannot be parsed", "reissue it"))?;
        if let Some(problem) = facts.date_problem(seconds) {
            return Err(problem.prefixed("a certificate that"));
        }
        if facts.names.is_empty() {
            return Err(Problem::new(
                "a certificate with no subject alternative name (SAN)",
                format!(
                    "a common name does not count, so reissue it with {} as a SAN",
                    name.to_str()
                ),
            ));
        }
        let parsed = ParsedCertificate::try_from(leaf).map_err(|error| {
            Problem::new(
                format!("a certificate that cannot be used: {error}"),
                "reissue it",
            )
        })?;

        if !self.pinned.contains(leaf) {
            rustls::client::verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &self.roots,
                intermediates,
                now,
                self.algorithms.all,
            )
            .map_err(|error| self.explain_chain(&error, &facts, intermediates))?;
        } else if facts.self_issued && certificate::fails_own_signature(leaf) {
            let cause = "a self-signed certificate whose signature is wrong";
            return Err(Problem::new(cause, "reissue it"));
        }
        self.check_name(&parsed, &facts, name)
    }

    fn check_name(
        &self,
        parsed: &ParsedCertificate<'_>,
        facts: &Certificate,
        name: &ServerName<'_>,
    ) -> Result<(), Problem> {
        let host = name.to_str();
        // A Service has a short and a fully qualified DNS name; certificates carry either.
        let qualified = host
            .ends_with(".svc")
            .then(|| format!("{host}.cluster.local"));
        let qualified = qualified.and_then(|name| ServerName::try_from(name).ok());
        let mut names = std::iter::once(name).chain(qualified.as_ref());
        if names.any(|name| rustls::client::verify_server_name(parsed, name).is_ok()) {
            return Ok(());
        }
        let shown = facts.names[..facts.names.len().min(8)].join(", ");
        let remedy = if self.is_for_foreign_hosts {
            "reissue it with this SAN"
        } else {
            "set serverName to one of those, or reissue it with this SAN"
        };
        let cause = format!("a certificate for {shown}, not for the name {host}");
        Err(Problem::new(cause, remedy))
    }

    fn explain_chain(
        &self,
        error: &Error,
        leaf: &Certificate,
        sent: &[CertificateDer<'_>],
    ) -> Problem {
        use CertificateError as E;
        let top = sent.last().and_then(|der| Certificate::parse(der));
        let issuer = &top.as_ref().unwrap_or(leaf).issuer;
        match error {
            Error::InvalidCertificate(E::UnknownIssuer | E::BadSignature | E::Other(_))
                if leaf.self_issued =>
            {
                let subject = &leaf.subject;
                self.untrusted(&format!(
                    "the untrusted self-signed certificate \"{subject}\", which"
                ))
            }
            Error::InvalidCertificate(E::UnknownIssuer) => self.untrusted(&format!(
                "a certificate from the unknown issuer \"{issuer}\", which"
            )),
            Error::InvalidCertificate(E::BadSignature) => self.untrusted(&format!(
                "a certificate from an issuer \"{issuer}\" with another key than the trusted one \
                 of that name, and which"
            )),
            Error::InvalidCertificate(E::Expired | E::ExpiredContext { .. }) => {
                Problem::new("an intermediate certificate that has expired", "renew it")
            }
            other => {
                Problem::caused_by(format!("a certificate chain that cannot be used: {other}"))
            }
        }
    }

    /// Completes "…, which" with where the issuer is missing.
    fn untrusted(&self, what: &str) -> Problem {
        match &self.ca_file {
            Some(path) => Problem::new(
                format!("{what} {} does not contain", path.display()),
                "add it there, no restart needed",
            ),
            None if self.is_for_foreign_hosts => Problem::new(
                format!("{what} the system roots do not contain"),
                "add it to those",
            ),
            None => Problem::new(
                format!("{what} the system roots do not contain"),
                "give it as the route's caFile",
            ),
        }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _ocsp: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(leaf, intermediates, name, now)
            .map(|()| ServerCertVerified::assertion())
            .map_err(|what| {
                let refusal = Arc::new(what.prefixed("presented"));
                CertificateError::Other(OtherError(refusal)).into()
            })
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
