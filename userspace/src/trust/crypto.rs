//! The cryptography behind all of towline's TLS.

use std::sync::{Arc, LazyLock};

use rustls::crypto::{CryptoProvider, ring};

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
