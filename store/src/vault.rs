//! Sealed values.
//!
//! Version 1 is `01 | key id (8) | salt (32) | AES-256-GCM ciphertext and tag`. Each value has a key
//! of its own, derived by HKDF-SHA-256 from the master key, its salt, its organisation and its place.
//! So it opens nowhere else, and the fixed nonce is never used twice with one key.

use base64::prelude::{BASE64_STANDARD, Engine};
use lockkeeper_policy::OrgId;
use ring::{
    aead::{AES_256_GCM, Aad, LessSafeKey, Nonce},
    hkdf::{HKDF_SHA256, Prk, Salt},
    hmac,
};
use secrecy::{ExposeSecret, SecretSlice, zeroize::Zeroizing};

use serde::{Serialize, de::DeserializeOwned};

use crate::token::{TokenHash, hex, random};

const VERSION: u8 = 1;
const HEAD: usize = 1 + 8 + 32;

pub struct Vault {
    master: Prk,
    key_id: [u8; 8],
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sealed(Vec<u8>);

/// The row that a value belongs in.
#[derive(Debug, Clone, Copy)]
pub enum Place<'a> {
    AuthorityKey,
    Secret {
        name: &'a str,
        binding: &'a str,
    },
    ClientSecret {
        connector: &'a str,
        identity: &'a str,
    },
    Registration {
        connector: &'a str,
        issuer: &'a str,
    },
    /// `holder` is whose they are and what they are for, so that editing the row cannot hand them on.
    Tokens {
        connection: &'a str,
        holder: &'a str,
    },
    SignIn {
        connector: &'a str,
        starter: &'a str,
    },
    Frozen {
        call: &'a str,
        session: &'a str,
    },
    Ending {
        call: &'a str,
        session: &'a str,
    },
    Request {
        key: &'a str,
        session: &'a str,
    },
    File {
        handle: &'a str,
        session: &'a str,
    },
    FileChunk {
        handle: &'a str,
        number: &'a str,
    },
    Chain,
    Webhook {
        id: &'a str,
        url: &'a str,
    },
    Delivery {
        id: &'a str,
        endpoint: &'a str,
    },
    /// Handed to a worker, and never stored.
    Cursor {
        connection: &'a str,
        tool: &'a str,
    },
    /// A single sign-on that is under way, which a browser holds as a cookie.
    SignOn,
    /// MCP's `requestState`, which is handed out in the same way.
    RequestState {
        session: &'a str,
        fingerprint: &'a str,
    },
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum VaultError {
    #[error("the master key must be 32 bytes in base64; make one with `openssl rand -base64 32`")]
    BadMasterKey,
    #[error("a sealed value has version {0}, which is from a newer Lockkeeper")]
    UnknownVersion(u8),
    #[error("a value was sealed with another master key")]
    OtherKey,
    #[error("a sealed value has been altered or moved")]
    Damaged,
}

impl Vault {
    pub fn generate_master_key() -> String {
        BASE64_STANDARD.encode(random::<32>())
    }

    pub fn new(master_key: &str) -> Result<Self, VaultError> {
        let key = Zeroizing::new(BASE64_STANDARD.decode(master_key.trim()).unwrap_or_default());
        if key.len() != 32 {
            return Err(VaultError::BadMasterKey);
        }
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), b"lockkeeper key id");
        let key_id = *tag.as_ref().first_chunk().ok_or(VaultError::BadMasterKey)?;
        Ok(Self { master: Salt::new(HKDF_SHA256, b"lockkeeper sealed values").extract(&key), key_id })
    }

    /// Names the master key without telling anything about it.
    pub fn key_id(&self) -> String {
        hex(&self.key_id)
    }

    /// The same for the same bytes, and of no use in guessing them without the master key.
    pub fn fingerprint(&self, bytes: &[u8]) -> Result<TokenHash, VaultError> {
        let key =
            self.master.expand(&[b"fingerprints"], hmac::HMAC_SHA256).map_err(|_| VaultError::Damaged)?;
        Ok(TokenHash::of(hmac::sign(&key.into(), bytes).as_ref()))
    }

    #[expect(clippy::disallowed_methods, reason = "a value is read here only to be sealed")]
    pub fn seal(&self, value: &SecretSlice<u8>, org: &OrgId, place: Place<'_>) -> Result<Sealed, VaultError> {
        self.seal_bytes(value.expose_secret(), org, place)
    }

    pub fn open(
        &self,
        sealed: &Sealed,
        org: &OrgId,
        place: Place<'_>,
    ) -> Result<SecretSlice<u8>, VaultError> {
        Ok(Zeroizing::new(self.open_bytes(sealed, org, place)?).to_vec().into())
    }

    pub fn seal_json(
        &self,
        value: &impl Serialize,
        org: &OrgId,
        place: Place<'_>,
    ) -> Result<Sealed, VaultError> {
        self.seal_bytes(
            &Zeroizing::new(serde_json::to_vec(value).map_err(|_| VaultError::Damaged)?),
            org,
            place,
        )
    }

    /// The error says nothing of the text, as a parser's would.
    pub fn open_json<T: DeserializeOwned>(
        &self,
        sealed: &Sealed,
        org: &OrgId,
        place: Place<'_>,
    ) -> Result<T, VaultError> {
        serde_json::from_slice(&Zeroizing::new(self.open_bytes(sealed, org, place)?))
            .map_err(|_| VaultError::Damaged)
    }

    /// For users' content. A credential goes in by [`Vault::seal`] or [`Vault::seal_json`].
    pub fn seal_bytes(&self, bytes: &[u8], org: &OrgId, place: Place<'_>) -> Result<Sealed, VaultError> {
        let head = [&[VERSION][..], &self.key_id, &random::<32>()].concat();
        let mut text = bytes.to_vec();
        let tag = (self.key_for(&head, org, place)?)
            .seal_in_place_separate_tag(nonce(), Aad::empty(), &mut text)
            .map_err(|_| VaultError::Damaged)?;
        Ok(Sealed([&head, &text, tag.as_ref()].concat()))
    }

    pub fn open_bytes(&self, sealed: &Sealed, org: &OrgId, place: Place<'_>) -> Result<Vec<u8>, VaultError> {
        let (head, text) = sealed.0.split_first_chunk::<HEAD>().ok_or(VaultError::Damaged)?;
        let [version, rest @ ..] = head;
        if *version != VERSION {
            return Err(VaultError::UnknownVersion(*version));
        }
        if !rest.starts_with(&self.key_id) {
            return Err(VaultError::OtherKey);
        }
        let mut text = text.to_vec();
        let plain = self.key_for(head, org, place)?.open_in_place(nonce(), Aad::empty(), &mut text);
        let length = plain.map_err(|_| VaultError::Damaged)?.len();
        text.truncate(length);
        Ok(text)
    }

    fn key_for(&self, head: &[u8], org: &OrgId, place: Place<'_>) -> Result<LessSafeKey, VaultError> {
        let (table, row, extra) = match place {
            Place::AuthorityKey => ("orgs.ca_key", "", ""),
            Place::Secret { name, binding } => ("secrets.sealed", name, binding),
            Place::ClientSecret { connector, identity } => ("connectors.sealed", connector, identity),
            Place::Registration { connector, issuer } => ("connectors.registration", connector, issuer),
            Place::RequestState { session, fingerprint } => ("request state", session, fingerprint),
            Place::Tokens { connection, holder } => ("connections.sealed", connection, holder),
            Place::SignIn { connector, starter } => ("sign_ins.sealed", connector, starter),
            Place::Frozen { call, session } => ("calls.frozen", call, session),
            Place::Ending { call, session } => ("calls.ending", call, session),
            Place::Request { key, session } => ("calls.request_hash", key, session),
            Place::File { handle, session } => ("files.sealed", handle, session),
            Place::FileChunk { handle, number } => ("file_chunks.sealed", handle, number),
            Place::SignOn => ("sign-on", "", ""),
            Place::Chain => ("chains.sealed", "", ""),
            Place::Webhook { id, url } => ("webhooks.sealed", id, url),
            Place::Delivery { id, endpoint } => ("deliveries.sealed", id, endpoint),
            Place::Cursor { connection, tool } => ("cursor", connection, tool),
        };
        // No part can hold a NUL, so no two places give the same bytes.
        let place = [org.as_str(), table, row, extra].join("\0");
        let info = [head, place.as_bytes()];
        let key = self.master.expand(&info, &AES_256_GCM).map_err(|_| VaultError::Damaged)?;
        Ok(LessSafeKey::new(key.into()))
    }
}

fn nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; 12])
}

impl Sealed {
    pub fn stored(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

#[cfg(test)]
#[expect(clippy::disallowed_methods, reason = "the tests compare what was opened")]
mod tests {
    use super::*;

    const KEY: &str = "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";
    const PLACE: Place<'_> = Place::Secret { name: "api", binding: "{}" };

    fn org(id: &str) -> OrgId {
        id.to_owned().into()
    }

    #[test]
    fn a_value_opens_only_with_its_key_in_its_organisation_and_row() {
        let vault = Vault::new(KEY).unwrap();
        let sealed = vault.seal(&b"marker".to_vec().into(), &org("org_a"), PLACE).unwrap();

        assert_eq!(vault.open(&sealed, &org("org_a"), PLACE).unwrap().expose_secret(), b"marker");
        for (id, place) in [
            ("org_b", PLACE),
            ("org_a", Place::AuthorityKey),
            ("org_a", Place::Secret { name: "other", binding: "{}" }),
            ("org_a", Place::Secret { name: "api", binding: "{\"hosts\": []}" }),
        ] {
            assert_eq!(vault.open(&sealed, &org(id), place).unwrap_err(), VaultError::Damaged);
        }
        let other = Vault::new(&Vault::generate_master_key()).unwrap();
        assert_eq!(other.open(&sealed, &org("org_a"), PLACE).unwrap_err(), VaultError::OtherKey);
    }

    #[test]
    fn no_byte_of_a_sealed_value_can_be_changed_or_dropped() {
        let vault = Vault::new(KEY).unwrap();
        let sealed = vault.seal(&b"marker".to_vec().into(), &org("org_a"), PLACE).unwrap();
        for at in 0..sealed.0.len() {
            let mut changed = sealed.clone();
            changed.0[at] ^= 2;
            assert!(vault.open(&changed, &org("org_a"), PLACE).is_err());
            assert!(vault.open(&Sealed(sealed.0[..at].to_vec()), &org("org_a"), PLACE).is_err());
        }
    }

    /// The value was sealed by a second implementation, with Python's `cryptography`.
    #[test]
    fn version_1_still_opens() {
        let sealed = Sealed(
            BASE64_STANDARD
                .decode(
                    "AY4hX3bWTPncBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwcHBwdqaj/B7lwDNuKXd53uO6w6fOp/0jiL",
                )
                .unwrap(),
        );
        let opened = Vault::new(KEY).unwrap().open(&sealed, &org("org_a"), PLACE).unwrap();
        assert_eq!(opened.expose_secret(), b"marker");
    }
}
