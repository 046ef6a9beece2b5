//! Certificate authorities, the leaves that they mint, and TLS configuration.

mod authority;
mod roots;

use std::{
    path::PathBuf,
    sync::{Arc, LazyLock},
};

use rustls::crypto::{CryptoProvider, ring as provider};

pub use authority::{Authority, NewAuthority};
pub use roots::Roots;

#[derive(Debug, thiserror::Error)]
pub enum CertError {
    #[error("cannot make a certificate: {0}")]
    Mint(#[from] rcgen::Error),
    #[error("cannot configure TLS: {0}")]
    Tls(#[from] rustls::Error),
    #[error("too many new certificates were asked for")]
    TooMany,
    #[error("{path}: {1}; give a file of PEM certificates", path = .0.display())]
    File(PathBuf, String),
}

/// The one place where the ciphers are chosen.
pub fn provider() -> Arc<CryptoProvider> {
    static PROVIDER: LazyLock<Arc<CryptoProvider>> = LazyLock::new(|| {
        #[expect(deprecated, reason = "ring has no post-quantum key exchange, which docs/limits.md says")]
        let mut crypto = provider::default_provider();
        // P-384 first would make each handshake up to ten times dearer.
        crypto.kx_groups =
            vec![provider::kx_group::X25519, provider::kx_group::SECP256R1, provider::kx_group::SECP384R1];
        Arc::new(crypto)
    });
    PROVIDER.clone()
}
