//! Decides whether a server's certificate is accepted.

use std::{path::PathBuf, sync::Arc};

use rustls::{
    CertificateError, DigitallySignedStruct, Error, OtherError, SignatureScheme,
    client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    crypto::{self, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, ServerName, UnixTime},
};
use webpki::EndEntityCert;

use super::{
    certificate::{self, Certificate},
    crypto::provider,
    refusal::{self, Refused},
    roots::{self, ChainError, Roots},
};
use crate::problem::Problem;

#[derive(Debug)]
pub struct Verifier {
    pub roots: Arc<Roots>,
    /// Where the route's own roots came from.
    pub ca_file: Option<PathBuf>,
    /// Whether it is for the hosts that a server names.
    pub is_for_foreign_hosts: bool,
}

impl Verifier {
    /// A problem's cause names what the server presented.
    fn check(
        &self,
        der: &CertificateDer<'_>,
        intermediates: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        now: UnixTime,
    ) -> Result<(), Problem> {
        let facts = Certificate::parse(der)
            .ok_or_else(|| Problem::new("a certificate that cannot be parsed", "reissue it"))?;
        check_alone(&facts, name, now)?;
        let leaf = EndEntityCert::try_from(der)
            .map_err(|error| Problem::new(refusal::in_words(&error), "reissue it"))?;
        let refused = Refused {
            leaf: &facts,
            intermediates,
            roots: &self.roots,
            ca_file: self.ca_file.as_deref(),
            is_foreign_host: self.is_for_foreign_hosts,
        };

        // As in Go, a certificate that is itself trusted needs no chain. webpki would refuse one
        // that calls itself a CA, as the output of `openssl req -x509` does.
        if !self.roots.contains(der) {
            match self.roots.verify(&leaf, intermediates, now) {
                Ok(()) => {}
                Err(ChainError::Webpki(error)) => return Err(refused.for_chain(&error)),
                Err(ChainError::Authority(problem)) => return Err(problem),
            }
        } else if facts.self_issued && certificate::fails_own_signature(der) {
            let cause = "a self-signed certificate whose signature is wrong";
            return Err(Problem::new(cause, "reissue it"));
        }
        if has_name(&leaf, name) {
            Ok(())
        } else {
            Err(refused.for_name(&name.to_str()))
        }
    }
}

/// What is wrong with a server's certificate whoever issued it.
fn check_alone(leaf: &Certificate, name: &ServerName<'_>, now: UnixTime) -> Result<(), Problem> {
    if let Some(problem) = leaf.date_problem(roots::seconds(now)) {
        return Err(problem.prefixed("a certificate that"));
    }
    if leaf.names.is_empty() {
        return Err(Problem::new(
            "a certificate with no subject alternative name (SAN)",
            format!(
                "a common name does not count, so reissue it with {} as a SAN",
                name.to_str()
            ),
        ));
    }
    if !leaf.allows_servers {
        return Err(Problem::new(
            refusal::NOT_FOR_SERVERS,
            "reissue it with serverAuth",
        ));
    }
    match leaf.weak_rsa_bits {
        Some(bits) => Err(Problem::new(
            format!("a certificate whose RSA key has only {bits} bits"),
            "reissue it with 2048 or more",
        )),
        None => Ok(()),
    }
}

/// A Service has a short and a fully qualified DNS name; certificates carry either.
fn has_name(leaf: &EndEntityCert<'_>, name: &ServerName<'_>) -> bool {
    let is_for = |name: &ServerName<'_>| leaf.verify_is_valid_for_subject_name(name).is_ok();
    let host = name.to_str();
    let qualified = || ServerName::try_from(format!("{host}.cluster.local"));
    is_for(name) || (host.ends_with(".svc") && qualified().is_ok_and(|name| is_for(&name)))
}

fn algorithms() -> &'static WebPkiSupportedAlgorithms {
    &provider().signature_verification_algorithms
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
            .map_err(|what| CertificateError::Other(OtherError(Arc::new(what))).into())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls12_signature(message, certificate, signature, algorithms())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        crypto::verify_tls13_signature(message, certificate, signature, algorithms())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        algorithms().supported_schemes()
    }
}

#[cfg(test)]
mod tests;
