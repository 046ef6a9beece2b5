//! Holds credentials: puts them on requests, and keeps them out of replies.

mod credential;
mod needles;
mod scrub;

use std::sync::{Arc, Weak};

use lockkeeper_policy::Denial;
use lockkeeper_store::{SecretRow, Vault};
use quick_cache::sync::Cache;

pub use credential::{Credential, SecretValue};
pub use scrub::Scrubber;

const CREDENTIALS_KEPT: usize = 10_000;

pub struct Broker {
    vault: Arc<Vault>,
    /// By the number of the change that wrote the secret, which no other value has.
    opened: Cache<i64, (Weak<SecretRow>, Arc<Credential>)>,
}

impl Broker {
    pub fn new(vault: Arc<Vault>) -> Arc<Self> {
        Arc::new(Self { vault, opened: Cache::new(CREDENTIALS_KEPT) })
    }

    pub fn credential(&self, secret: &Arc<SecretRow>) -> Result<Arc<Credential>, Denial> {
        if let Some((_, credential)) = self.opened.get(&secret.number) {
            return Ok(credential);
        }
        let log = |error| tracing::error!(secret = secret.name, %error, "cannot open a secret");
        let value = secret.value.as_ref().and_then(|sealed| sealed.open(&self.vault).map_err(log).ok());
        let credential =
            value.and_then(|value| Credential::new(&secret.name, &secret.binding.placement, &value));
        let credential =
            Arc::new(credential.ok_or_else(|| Denial::CredentialUnavailable(secret.name.clone()))?);
        self.opened.insert(secret.number, (Arc::downgrade(secret), credential.clone()));
        Ok(credential)
    }

    /// Drops the opened values of secrets that have been replaced or deleted.
    pub fn tidy(&self) {
        self.opened.retain(|_, (secret, _)| secret.strong_count() > 0);
    }
}
