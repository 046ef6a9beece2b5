//! Seals and opens stored values with the master keys.
//!
//! Version 1 is `01 | key id (8) | salt (16) | wrapped key (32 + 16) | ciphertext and tag`. Both the wrapped key and
//! the ciphertext use AES-256-GCM. Each value is encrypted with a random key of its own, with its organisation and
//! [`SealContext`] as associated data. That key is wrapped with a key that HKDF-SHA-256 derives from the master key,
//! the version, the key id and the salt. So no key is used with the fixed nonce twice, and a value can move to another
//! master key without being decrypted.

mod seal_context;

use std::sync::OnceLock;

use base64::prelude::{BASE64_STANDARD, Engine};
use lockkeeper_policy::OrgId;
use parking_lot::RwLock;
use ring::{
    aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey},
    hkdf::{HKDF_SHA256, Prk, Salt},
    hmac,
};
use secrecy::{ExposeSecret, SecretSlice, zeroize::Zeroizing};
use serde::{Serialize, de::DeserializeOwned};

pub use self::seal_context::SealContext;
use crate::{
    hex,
    token::{TokenHash, random},
};

const VERSION: u8 = 1;
/// The length of the version, key id and salt, from which the wrapping key is derived.
const LABEL: usize = 1 + 8 + 16;
const HEAD: usize = LABEL + 32 + 16;

/// The master keys that this process holds. It seals with the current key, and opens with any of them.
pub struct Keyring {
    keys: RwLock<Keys>,
    fingerprint_key: OnceLock<hmac::Key>,
}

#[derive(Default)]
struct Keys {
    /// The keys, with those given most recently first. No key is ever dropped, since rows in memory may
    /// be sealed with it.
    held: Vec<MasterKey>,
    current: Option<[u8; 8]>,
}

struct MasterKey {
    id: [u8; 8],
    root: Prk,
}

/// An encrypted value, which opens only with its master key, organisation and [`SealContext`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Sealed(Vec<u8>);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum KeyringError {
    #[error("the master key must be 32 bytes in base64; make one with `openssl rand -base64 32`")]
    BadMasterKey,
    #[error("a sealed value has version {0}, which is from a newer Lockkeeper")]
    UnknownVersion(u8),
    #[error("the database needs a master key that this process has not been given")]
    OtherKey,
    #[error("a sealed value has been altered or moved")]
    Damaged,
}

impl Keyring {
    pub fn generate_master_key() -> String {
        BASE64_STANDARD.encode(random::<32>())
    }

    /// Makes a keyring that seals with the first of `master_keys`, until a store names another key.
    pub fn new(master_keys: &str) -> Result<Self, KeyringError> {
        let keyring = Self { keys: RwLock::default(), fingerprint_key: OnceLock::new() };
        keyring.add_keys(master_keys)?;
        keyring.seal_with(&keyring.first_key_id()).map(|()| keyring)
    }

    /// Adds one or more master keys, separated by commas or white space.
    pub fn add_keys(&self, master_keys: &str) -> Result<(), KeyringError> {
        let written = master_keys.split([',', ' ', '\t', '\r', '\n']).filter(|key| !key.is_empty());
        let given =
            written.map(MasterKey::read).collect::<Option<Vec<_>>>().filter(|given| !given.is_empty());
        let given = given.ok_or(KeyringError::BadMasterKey)?;
        let mut keys = self.keys.write();
        keys.held.retain(|held| given.iter().all(|key| key.id != held.id));
        keys.held.splice(..0, given);
        Ok(())
    }

    /// Makes the key `id` the current key. After an error, nothing can be sealed until a later call succeeds.
    pub fn seal_with(&self, id: &str) -> Result<(), KeyringError> {
        let mut keys = self.keys.write();
        keys.current = keys.held.iter().map(|key| key.id).find(|held| hex(held) == id);
        keys.current.map(drop).ok_or(KeyringError::OtherKey)
    }

    /// Returns the id of the first key in the list that was last given. An id reveals nothing about its key.
    pub fn first_key_id(&self) -> String {
        self.keys.read().held.first().map(|key| hex(key.id)).unwrap_or_default()
    }

    pub fn current_key_id(&self) -> Option<String> {
        self.keys.read().current.map(hex)
    }

    /// Returns the ids of all the keys, with the current key's first.
    pub fn key_ids(&self) -> Vec<String> {
        let keys = self.keys.read();
        let others = keys.held.iter().map(|key| key.id).filter(|id| Some(*id) != keys.current);
        keys.current.into_iter().chain(others).map(hex).collect()
    }

    /// Returns a keyed hash of `bytes`. Equal bytes have equal fingerprints, but without the master key a fingerprint
    /// is of no use in guessing the bytes.
    pub fn fingerprint(&self, bytes: &[u8]) -> Result<TokenHash, KeyringError> {
        Ok(TokenHash::of(
            hmac::sign(self.fingerprint_key.get().ok_or(KeyringError::OtherKey)?, bytes).as_ref(),
        ))
    }

    pub(crate) fn new_fingerprint_key(&self) -> Result<Sealed, KeyringError> {
        self.seal_bytes(&random::<32>(), &String::new().into(), SealContext::FingerprintKey)
    }

    pub(crate) fn use_fingerprint_key(&self, sealed: &Sealed) -> Result<(), KeyringError> {
        let key =
            Zeroizing::new(self.open_bytes(sealed, &String::new().into(), SealContext::FingerprintKey)?);
        self.fingerprint_key.get_or_init(|| hmac::Key::new(hmac::HMAC_SHA256, &key));
        Ok(())
    }

    #[expect(clippy::disallowed_methods, reason = "a value is read here only to be sealed")]
    pub fn seal(
        &self,
        value: &SecretSlice<u8>,
        org: &OrgId,
        context: SealContext<'_>,
    ) -> Result<Sealed, KeyringError> {
        self.seal_bytes(value.expose_secret(), org, context)
    }

    pub fn open(
        &self,
        sealed: &Sealed,
        org: &OrgId,
        context: SealContext<'_>,
    ) -> Result<SecretSlice<u8>, KeyringError> {
        Ok(Zeroizing::new(self.open_bytes(sealed, org, context)?).to_vec().into())
    }

    pub fn seal_json(
        &self,
        value: &impl Serialize,
        org: &OrgId,
        context: SealContext<'_>,
    ) -> Result<Sealed, KeyringError> {
        self.seal_bytes(
            &Zeroizing::new(serde_json::to_vec(value).map_err(|_| KeyringError::Damaged)?),
            org,
            context,
        )
    }

    /// Opens a value and parses it as JSON. The parser's error is discarded, since it could quote the plaintext.
    pub fn open_json<T: DeserializeOwned>(
        &self,
        sealed: &Sealed,
        org: &OrgId,
        context: SealContext<'_>,
    ) -> Result<T, KeyringError> {
        serde_json::from_slice(&Zeroizing::new(self.open_bytes(sealed, org, context)?))
            .map_err(|_| KeyringError::Damaged)
    }

    /// Seals users' content. Use [`Keyring::seal`] or [`Keyring::seal_json`] for a credential.
    pub fn seal_bytes(
        &self,
        bytes: &[u8],
        org: &OrgId,
        context: SealContext<'_>,
    ) -> Result<Sealed, KeyringError> {
        let key = Zeroizing::new(random::<32>());
        Ok(Sealed([self.wrap(&*key)?, encrypt(&cipher(&*key)?, &context.within(org), bytes)?].concat()))
    }

    pub fn open_bytes(
        &self,
        sealed: &Sealed,
        org: &OrgId,
        context: SealContext<'_>,
    ) -> Result<Vec<u8>, KeyringError> {
        let (head, text) = sealed.0.split_at_checked(HEAD).ok_or(KeyringError::Damaged)?;
        decrypt(&cipher(&self.unwrap_key(head)?)?, &context.within(org), text)
    }

    /// Returns the same value under the current master key, or `None` if it is already under that key
    /// or cannot be moved.
    pub(crate) fn rewrap(&self, sealed: &Sealed) -> Option<Sealed> {
        let (head, text) = sealed.0.split_at_checked(HEAD)?;
        let is_current = head.get(1..)?.starts_with(&self.keys.read().current?);
        let key = self.unwrap_key(head).ok().filter(|_| !is_current)?;
        Some(Sealed([&self.wrap(&key).ok()?, text].concat()))
    }

    fn wrap(&self, key: &[u8]) -> Result<Vec<u8>, KeyringError> {
        let id = self.keys.read().current.ok_or(KeyringError::OtherKey)?;
        let label = [&[VERSION][..], &id, &random::<16>()].concat();
        let wrapped = encrypt(&self.wrapping_key(&label)?, &[], key)?;
        Ok([label, wrapped].concat())
    }

    fn unwrap_key(&self, head: &[u8]) -> Result<Zeroizing<Vec<u8>>, KeyringError> {
        let (label, wrapped) = head.split_at_checked(LABEL).ok_or(KeyringError::Damaged)?;
        decrypt(&self.wrapping_key(label)?, &[], wrapped).map(Zeroizing::new)
    }

    fn wrapping_key(&self, label: &[u8]) -> Result<LessSafeKey, KeyringError> {
        let (version, rest) = label.split_first().ok_or(KeyringError::Damaged)?;
        if *version != VERSION {
            return Err(KeyringError::UnknownVersion(*version));
        }
        let keys = self.keys.read();
        let info = [label];
        let master = keys.held.iter().find(|key| rest.starts_with(&key.id)).ok_or(KeyringError::OtherKey)?;
        Ok(LessSafeKey::new(
            master.root.expand(&info, &AES_256_GCM).map_err(|_| KeyringError::Damaged)?.into(),
        ))
    }
}

impl MasterKey {
    fn read(text: &str) -> Option<Self> {
        let key = Zeroizing::new(BASE64_STANDARD.decode(text).ok().filter(|key| key.len() == 32)?);
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), b"lockkeeper key id");
        Some(Self {
            id: *tag.as_ref().first_chunk()?,
            root: Salt::new(HKDF_SHA256, b"lockkeeper sealed values").extract(&key),
        })
    }
}

fn cipher(key: &[u8]) -> Result<LessSafeKey, KeyringError> {
    UnboundKey::new(&AES_256_GCM, key).map(LessSafeKey::new).map_err(|_| KeyringError::Damaged)
}

fn encrypt(key: &LessSafeKey, associated_data: &[u8], plain: &[u8]) -> Result<Vec<u8>, KeyringError> {
    let mut text = plain.to_vec();
    key.seal_in_place_append_tag(nonce(), Aad::from(associated_data), &mut text)
        .map_err(|_| KeyringError::Damaged)?;
    Ok(text)
}

fn decrypt(key: &LessSafeKey, associated_data: &[u8], text: &[u8]) -> Result<Vec<u8>, KeyringError> {
    let mut text = text.to_vec();
    let length = key
        .open_in_place(nonce(), Aad::from(associated_data), &mut text)
        .map_err(|_| KeyringError::Damaged)?
        .len();
    text.truncate(length);
    Ok(text)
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

/// Compares two secrets by their digests, so that the time taken tells nothing about either.
#[expect(clippy::disallowed_methods, reason = "the values are read here only to be hashed")]
pub fn is_same_secret(one: &SecretSlice<u8>, other: &SecretSlice<u8>) -> bool {
    crate::sha256_hex(one.expose_secret()) == crate::sha256_hex(other.expose_secret())
}

#[cfg(test)]
#[expect(clippy::disallowed_methods, reason = "the tests compare what was opened")]
mod tests {
    use super::*;

    const KEY: &str = "AAECAwQFBgcICQoLDA0ODxAREhMUFRYXGBkaGxwdHh8=";
    const PLACE: SealContext<'_> = SealContext::Secret { name: "api", binding: "{}" };

    fn org(id: &str) -> OrgId {
        id.to_owned().into()
    }

    #[test]
    fn a_value_opens_only_with_its_key_in_its_organisation_and_row() {
        let keyring = Keyring::new(KEY).unwrap();
        let sealed = keyring.seal(&b"marker".to_vec().into(), &org("org_a"), PLACE).unwrap();

        assert_eq!(keyring.open(&sealed, &org("org_a"), PLACE).unwrap().expose_secret(), b"marker");
        for (id, place) in [
            ("org_b", PLACE),
            ("org_a", SealContext::Chain),
            ("org_a", SealContext::Secret { name: "other", binding: "{}" }),
            ("org_a", SealContext::Secret { name: "api", binding: "{\"hosts\": []}" }),
        ] {
            assert_eq!(keyring.open(&sealed, &org(id), place).unwrap_err(), KeyringError::Damaged);
        }
        let other = Keyring::new(&Keyring::generate_master_key()).unwrap();
        assert_eq!(other.open(&sealed, &org("org_a"), PLACE).unwrap_err(), KeyringError::OtherKey);
    }

    #[test]
    fn no_byte_of_a_sealed_value_can_be_changed_or_dropped() {
        let keyring = Keyring::new(KEY).unwrap();
        let sealed = keyring.seal(&b"marker".to_vec().into(), &org("org_a"), PLACE).unwrap();
        for at in 0..sealed.0.len() {
            let mut changed = sealed.clone();
            changed.0[at] ^= 2;
            assert!(keyring.open(&changed, &org("org_a"), PLACE).is_err());
            assert!(keyring.open(&Sealed(sealed.0[..at].to_vec()), &org("org_a"), PLACE).is_err());
        }
    }

    #[test]
    fn a_value_that_is_moved_needs_only_the_new_key() {
        let keyring = Keyring::new(KEY).unwrap();
        let new = Keyring::generate_master_key();
        let sealed = keyring.seal_bytes(b"marker", &org("org_a"), PLACE).unwrap();
        keyring.add_keys(&format!("{new},\r\n{KEY}\n")).unwrap();
        assert_eq!(keyring.rewrap(&sealed), None);

        keyring.seal_with(&keyring.first_key_id()).unwrap();
        let moved = keyring.rewrap(&sealed).unwrap();

        let open = |key: &str| Keyring::new(key).unwrap().open_bytes(&moved, &org("org_a"), PLACE);
        assert_eq!((open(&new), open(KEY)), (Ok(b"marker".to_vec()), Err(KeyringError::OtherKey)));
    }

    /// The value was sealed by a second implementation, with Python's `cryptography`.
    #[test]
    fn version_1_still_opens() {
        let sealed = Sealed(
            BASE64_STANDARD
                .decode(
                    "AY4hX3bWTPncBwcHBwcHBwcHBwcHBwcHB0PAPDHg2lt/X2DUi91O9XRXb765xyI3YLFcbxdUf681fCqVQlpHIckeQUwgXzf9HYuiF09CTW17wDpbzAs40mYctv1gf+c=",
                )
                .unwrap(),
        );
        let opened = Keyring::new(KEY).unwrap().open(&sealed, &org("org_a"), PLACE).unwrap();
        assert_eq!(opened.expose_secret(), b"marker");
    }
}
