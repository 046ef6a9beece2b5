//! The certificate of one of Lockkeeper's own listeners.

use std::{
    fmt::Display,
    net::IpAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use arc_swap::ArcSwap;
use rustls::{
    ServerConfig,
    client::verify_server_name,
    pki_types::{
        CertificateDer, PrivateKeyDer,
        pem::{self, PemObject},
    },
    server::{ClientHello, ParsedCertificate, ResolvesServerCert},
    sign::CertifiedKey,
};

use crate::{CertError, provider, sandbox_provider};

#[derive(Debug)]
pub struct Serving {
    files: [PathBuf; 2],
    current: ArcSwap<CertifiedKey>,
}

impl Serving {
    pub fn open(cert_file: &Path, key_file: &Path) -> Result<Arc<Self>, CertError> {
        let files = [cert_file.into(), key_file.into()];
        Ok(Arc::new(Self { current: ArcSwap::from_pointee(read(&files)?), files }))
    }

    /// After an error the last good pair stays, as it must while one file has been renewed and the other not yet.
    pub fn read_again(&self) -> Result<(), CertError> {
        read(&self.files).map(|pair| self.current.store(Arc::new(pair)))
    }

    pub fn is_for(&self, address: IpAddr) -> bool {
        let pair = self.current.load();
        let leaf = pair.end_entity_cert().and_then(ParsedCertificate::try_from);
        leaf.and_then(|leaf| verify_server_name(&leaf, &address.into())).is_ok()
    }

    pub fn config(self: &Arc<Self>) -> Result<Arc<ServerConfig>, CertError> {
        let builder =
            ServerConfig::builder_with_provider(sandbox_provider()).with_safe_default_protocol_versions()?;
        let mut config = builder.with_no_client_auth().with_cert_resolver(self.clone());
        config.alpn_protocols = vec![b"http/1.1".to_vec()];
        Ok(Arc::new(config))
    }
}

impl ResolvesServerCert for Serving {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current.load_full())
    }
}

fn read([cert_file, key_file]: &[PathBuf; 2]) -> Result<CertifiedKey, CertError> {
    let fault = |cause: &dyn Display| CertError::File(cert_file.clone(), cause.to_string());
    let chain: Vec<_> = CertificateDer::pem_file_iter(cert_file)
        .and_then(Iterator::collect)
        .map_err(|error| fault(&error))?;
    if chain.is_empty() {
        return Err(fault(&"it holds no certificate"));
    }
    let key = match PrivateKeyDer::from_pem_file(key_file) {
        Err(pem::Error::Io(error)) => return Err(CertError::Unreadable(key_file.clone(), error)),
        // The reader's other errors may quote the file.
        key => key.ok(),
    };
    key.and_then(|key| CertifiedKey::from_der(chain, key, &provider()).ok())
        .ok_or_else(|| CertError::KeyFile(key_file.clone()))
}
