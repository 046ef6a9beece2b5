//! Holds credentials: puts them on requests, and keeps them out of replies.

mod credential;
mod needles;
mod scrub;

use std::sync::{Arc, Weak};

use lockkeeper_policy::Denial;
use lockkeeper_store::{SecretRow, Vault};

pub use credential::{Credential, SecretValue};
pub use scrub::Scrubber;

pub struct Broker {
    vault: Arc<Vault>,
    /// By the number of the change that wrote the secret, which no other value has. Each is kept for as
    /// long as its secret, since it remembers the guesses made at it.
    opened: papaya::HashMap<i64, (Weak<SecretRow>, Arc<Credential>)>,
}

impl Broker {
    pub fn new(vault: Arc<Vault>) -> Arc<Self> {
        Arc::new(Self { vault, opened: papaya::HashMap::new() })
    }

    pub fn credential(&self, secret: &Arc<SecretRow>) -> Result<Arc<Credential>, Denial> {
        let opened = self.opened.pin();
        if let Some((_, credential)) = opened.get(&secret.number) {
            return Ok(credential.clone());
        }
        let log = |error| tracing::error!(secret = secret.name, %error, "cannot open a secret");
        let value = secret.value.as_ref().and_then(|sealed| sealed.open(&self.vault).map_err(log).ok());
        let credential =
            value.and_then(|value| Credential::new(&secret.name, &secret.binding.placement, &value));
        let credential =
            Arc::new(credential.ok_or_else(|| Denial::CredentialUnavailable(secret.name.clone()))?);
        Ok(opened.get_or_insert(secret.number, (Arc::downgrade(secret), credential)).1.clone())
    }

    /// Drops the opened values of secrets that have been replaced or deleted.
    pub fn tidy(&self) {
        self.opened.pin().retain(|_, (secret, _)| secret.strong_count() > 0);
    }
}
