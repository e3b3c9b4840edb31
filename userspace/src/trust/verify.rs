//! Verifies a server's certificate with webpki, and explains a refusal.

use std::sync::Arc;

use rustls::{
    CertificateError, DigitallySignedStruct, Error, OtherError, RootCertStore, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
    server::ParsedCertificate,
};

use super::certificate::{self, Certificate};

/// Why a certificate was refused, to follow the server's name.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(String);

impl Refusal {
    /// The refusal inside a handshake error, if that is what ended the handshake.
    pub fn within(error: &Error) -> Option<&Self> {
        let Error::InvalidCertificate(CertificateError::Other(other)) = error else {
            return None;
        };
        other.0.downcast_ref()
    }
}

#[derive(Debug)]
pub struct Verifier {
    pub roots: Arc<RootCertStore>,
    /// The route's CA file. A server may present one of these as its own, which webpki refuses if,
    /// like the output of `openssl req -x509`, it calls itself a CA.
    pub pinned: Vec<CertificateDer<'static>>,
    /// Follows "which" in a refusal: where the issuer is missing, and what to do about it.
    pub remedy: String,
    pub algorithms: WebPkiSupportedAlgorithms,
}

impl Verifier {
    fn check(
        &self,
        leaf: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<(), String> {
        let seconds = i64::try_from(now.as_secs()).unwrap_or(i64::MAX);
        let facts = Certificate::parse(leaf).ok_or("a certificate that cannot be parsed")?;
        if let Some(problem) = facts.date_problem(seconds) {
            return Err(format!("a certificate that {problem}"));
        }
        let host = name.to_str();
        if facts.names.is_empty() {
            return Err(format!(
                "a certificate with no subject alternative name (SAN); a common name does not \
                 count, so reissue it with {host} as a SAN"
            ));
        }
        let parsed = ParsedCertificate::try_from(leaf)
            .map_err(|error| format!("a certificate that cannot be used: {error}"))?;

        if !self.pinned.contains(leaf) {
            let (roots, algorithms) = (&self.roots, self.algorithms.all);
            rustls::client::verify_server_cert_signed_by_trust_anchor(
                &parsed,
                roots,
                intermediates,
                now,
                algorithms,
            )
            .map_err(|error| self.explain_chain(&error, &facts, intermediates))?;
        } else if facts.self_issued && certificate::fails_own_signature(leaf) {
            return Err("a self-signed certificate whose signature is wrong; reissue it".into());
        }

        // A Service has a short and a fully qualified DNS name; certificates carry either.
        let qualified = host
            .ends_with(".svc")
            .then(|| format!("{host}.cluster.local"));
        let qualified = qualified.and_then(|name| ServerName::try_from(name).ok());
        let mut names = std::iter::once(name).chain(qualified.as_ref());
        if names.any(|name| rustls::client::verify_server_name(&parsed, name).is_ok()) {
            return Ok(());
        }
        let shown = &facts.names[..facts.names.len().min(8)];
        Err(format!(
            "a certificate for {}, not for the name {host}; set serverName to one of those, or \
             reissue it with this SAN",
            shown.join(", ")
        ))
    }

    fn explain_chain(
        &self,
        error: &Error,
        leaf: &Certificate,
        sent: &[CertificateDer<'_>],
    ) -> String {
        use CertificateError as E;
        let top = sent.last().and_then(|der| Certificate::parse(der));
        let issuer = &top.as_ref().unwrap_or(leaf).issuer;
        match error {
            Error::InvalidCertificate(E::UnknownIssuer | E::BadSignature | E::Other(_))
                if leaf.self_issued =>
            {
                format!(
                    "the untrusted self-signed certificate \"{}\", which {}",
                    leaf.subject, self.remedy
                )
            }
            Error::InvalidCertificate(E::UnknownIssuer) => {
                format!(
                    "a certificate from the unknown issuer \"{issuer}\", which {}",
                    self.remedy
                )
            }
            Error::InvalidCertificate(E::BadSignature) => format!(
                "a certificate from an issuer \"{issuer}\" with another key than the trusted one \
                 of that name, and which {}",
                self.remedy
            ),
            Error::InvalidCertificate(E::Expired | E::ExpiredContext { .. }) => {
                "an intermediate certificate that has expired; renew it".into()
            }
            other => format!("a certificate chain that cannot be used: {other}"),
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
                CertificateError::Other(OtherError(Arc::new(Refusal(format!("presented {what}")))))
                    .into()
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
