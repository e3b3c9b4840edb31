//! The cryptography behind all of towline's TLS.

use std::sync::{Arc, LazyLock};

use rustls::{
    SignatureAlgorithm, SignatureScheme,
    crypto::{CryptoProvider, KeyProvider, WebPkiSupportedAlgorithms, ring},
    pki_types::{PrivateKeyDer, SignatureVerificationAlgorithm},
    sign::{Signer, SigningKey},
};

use super::curves;

/// ring, with AES-128-GCM first: it is the cheapest suite, and many servers honour that order.
/// What ring lacks comes last, so that it is used only where a server needs it.
pub fn provider() -> &'static Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        #[expect(
            deprecated,
            reason = "ring has no post-quantum key exchange; see docs/security.md"
        )]
        let mut provider = ring::default_provider();
        provider
            .cipher_suites
            .sort_by_key(|suite| !format!("{suite:?}").contains("AES_128_GCM"));
        // In Go's order. The first is computed for every hello, and P-384 takes many times as long.
        provider.kx_groups = vec![
            ring::kx_group::X25519,
            ring::kx_group::SECP256R1,
            ring::kx_group::SECP384R1,
            &curves::P521Group,
        ];
        provider.key_provider = &AllKeys;
        let algorithms = &mut provider.signature_verification_algorithms;
        *algorithms = with_more_ecdsa(algorithms);
        Arc::new(provider)
    });
    &PROVIDER
}

/// TLS 1.3 ties a scheme to one curve, which is the first in its list. TLS 1.2 allows any.
fn with_more_ecdsa(ring: &WebPkiSupportedAlgorithms) -> WebPkiSupportedAlgorithms {
    type Algorithms = &'static [&'static dyn SignatureVerificationAlgorithm];
    static SHA256: Algorithms = &[&curves::P521_SHA256];
    static SHA384: Algorithms = &[&curves::P521_SHA384];
    static SHA512: Algorithms = &[
        &curves::P521_SHA512,
        &curves::P384_SHA512,
        &curves::P256_SHA512,
    ];
    let extend = |&(scheme, known): &(SignatureScheme, Algorithms)| {
        let more = match scheme {
            SignatureScheme::ECDSA_NISTP256_SHA256 => SHA256,
            SignatureScheme::ECDSA_NISTP384_SHA384 => SHA384,
            _ => &[],
        };
        (scheme, &*[known, more].concat().leak())
    };
    let mut mapping: Vec<_> = ring.mapping.iter().map(extend).collect();
    mapping.push((SignatureScheme::ECDSA_NISTP521_SHA512, SHA512));
    WebPkiSupportedAlgorithms {
        all: [ring.all, SHA256, SHA384, SHA512].concat().leak(),
        mapping: mapping.leak(),
    }
}

#[derive(Debug)]
struct AllKeys;

impl KeyProvider for AllKeys {
    fn load_private_key(
        &self,
        der: PrivateKeyDer<'static>,
    ) -> Result<Arc<dyn SigningKey>, rustls::Error> {
        ring::sign::any_supported_type(&der)
            .or_else(|error| curves::P521Key::load(&der).ok_or(error))
    }
}

/// Gives libraries, which is to say the Kubernetes client, the same cryptography.
///
/// rustls compares a client's key with its certificate, and cannot parse one of X.509 version 1, as
/// in MicroK8s's kubeconfig. It leaves that out for a key that does not tell its public half. The API
/// server still checks both.
pub fn install_for_libraries() {
    let lenient = CryptoProvider {
        key_provider: &OpaqueKeys,
        ..CryptoProvider::clone(provider())
    };
    let _ = lenient.install_default();
}

#[derive(Debug)]
struct OpaqueKeys;

impl KeyProvider for OpaqueKeys {
    fn load_private_key(
        &self,
        der: PrivateKeyDer<'static>,
    ) -> Result<Arc<dyn SigningKey>, rustls::Error> {
        Ok(Arc::new(OpaqueKey(
            provider().key_provider.load_private_key(der)?,
        )))
    }
}

#[derive(Debug)]
struct OpaqueKey(Arc<dyn SigningKey>);

impl SigningKey for OpaqueKey {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        self.0.choose_scheme(offered)
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        self.0.algorithm()
    }
}
