//! The rustls crypto provider behind all of towline's TLS: ring, extended by [`curves`].

use std::sync::{Arc, LazyLock};

use rustls::{
    SignatureAlgorithm, SignatureScheme,
    crypto::{CryptoProvider, KeyProvider, WebPkiSupportedAlgorithms, ring},
    pki_types::{PrivateKeyDer, SignatureVerificationAlgorithm},
    sign::{Signer, SigningKey},
};

use super::curves;

/// The provider for every TLS client and server. AES-128-GCM comes first, because it is the
/// cheapest suite and many servers honour the client's order. The algorithms that ring lacks come
/// last, so that they are used only where a server needs them.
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
        // The groups are in Go's order. A key for the first group is computed for every
        // ClientHello, and P-384 takes many times as long as X25519.
        provider.kx_groups = vec![
            ring::kx_group::X25519,
            ring::kx_group::SECP256R1,
            ring::kx_group::SECP384R1,
            &curves::P521Group,
        ];
        provider.key_provider = &RingAndP521Keys;
        let algorithms = &mut provider.signature_verification_algorithms;
        *algorithms = with_more_ecdsa(algorithms);
        Arc::new(provider)
    });
    &PROVIDER
}

/// Adds the ECDSA variants of [`curves`] to ring's algorithms. The order matters: TLS 1.3 ties a
/// signature scheme to one curve, the first in the scheme's list, while TLS 1.2 allows any.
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

/// Loads every kind of private key that ring supports, and P-521 keys.
#[derive(Debug)]
struct RingAndP521Keys;

impl KeyProvider for RingAndP521Keys {
    fn load_private_key(
        &self,
        der: PrivateKeyDer<'static>,
    ) -> Result<Arc<dyn SigningKey>, rustls::Error> {
        ring::sign::any_supported_type(&der)
            .or_else(|error| curves::P521Key::load(&der).ok_or(error))
    }
}

/// Installs the provider as the process's default, which the Kubernetes client uses.
///
/// rustls compares a client's key with its certificate, and fails on a certificate of X.509 version
/// 1, as in MicroK8s's kubeconfig. rustls skips that comparison for a key that does not reveal its
/// public half, so this provider loads such keys. The API server still checks both the key and the
/// certificate.
pub fn install_for_libraries() {
    let lenient = CryptoProvider {
        key_provider: &OpaqueKeys,
        ..CryptoProvider::clone(provider())
    };
    let _ = lenient.install_default();
}

/// Loads private keys as [`OpaqueKey`]s.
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

/// A signing key that does not reveal its public half. See [`install_for_libraries`] for why.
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
