//! The cryptography behind all of towline's TLS.

use std::sync::{Arc, LazyLock};

use rustls::{
    SignatureAlgorithm, SignatureScheme,
    crypto::{CryptoProvider, KeyProvider, ring},
    pki_types::PrivateKeyDer,
    sign::{Signer, SigningKey},
};

/// ring, with AES-128-GCM first: it is the cheapest suite, and many servers honour that order.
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
        Arc::new(provider)
    });
    &PROVIDER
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
