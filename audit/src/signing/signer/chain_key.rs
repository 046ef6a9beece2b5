//! Holds an organisation's signing key, and the two ends of its chain.
//!
//! The key and the ends are sealed together. Someone who can write to the database but lacks the master key therefore
//! cannot have an altered chain signed again with the same key.

use jiff::Timestamp;
use lockkeeper_policy::OrgId;
use lockkeeper_store::{
    Checkpoint, Keyring, KeyringError, Result, SealContext, Sealed, StoreError, StoredBatch, random,
};
use ring::signature::Ed25519KeyPair;
use serde::{Deserialize, Serialize};

use crate::{
    Cause, Signature, Stage, now,
    signing::chain::{ChainLink, VERSION, public_key},
    stored_record::lines,
};

pub(crate) struct ChainKey {
    pub org: OrgId,
    /// The start of the chain. Every earlier record has been pruned.
    pub start: ChainPosition,
    pub head: ChainPosition,
    seed: [u8; 32],
    pair: Ed25519KeyPair,
}

/// The state of the chain at the end of a batch.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct ChainPosition {
    pub batch: i64,
    pub checkpoint: u64,
    pub link: ChainLink,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct StoredChainKey {
    seed: [u8; 32],
    start: ChainPosition,
    head: ChainPosition,
}

impl ChainKey {
    pub fn new(org: &OrgId) -> Result<Self> {
        let start = ChainPosition { batch: 0, checkpoint: 0, link: ChainLink::first(org) };
        Self::of(org, StoredChainKey { seed: random(), head: start.clone(), start })
    }

    pub fn of(org: &OrgId, StoredChainKey { seed, start, head }: StoredChainKey) -> Result<Self> {
        let pair = Ed25519KeyPair::from_seed_unchecked(&seed).map_err(|_| KeyringError::Damaged)?;
        Ok(Self { org: org.clone(), start, head, seed, pair })
    }

    pub fn seal(&self, keyring: &Keyring) -> Result<Sealed> {
        let stored = StoredChainKey { seed: self.seed, start: self.start.clone(), head: self.head.clone() };
        Ok(keyring.seal_json(&stored, &self.org, SealContext::Chain)?)
    }

    /// Adds the records of `batches` to the chain, which then ends at the batch `reached`.
    pub fn extend(&mut self, batches: &[StoredBatch], reached: i64) {
        let mut scratch = Vec::new();
        for (position, line) in batches.iter().flat_map(lines) {
            scratch.clear();
            self.head.link.append(&mut scratch, position, line);
        }
        self.head.batch = reached;
    }

    /// Counts a checkpoint at the head, and returns it to be stored.
    pub fn add_checkpoint(&mut self) -> Checkpoint {
        self.head.checkpoint += 1;
        Checkpoint { batch: self.head.batch, line: self.sign(Stage::Checkpoint, &self.head, None).line() }
    }

    /// Signs the chain at `position`. `of_export` is the export's id, and why the export starts or ends there.
    pub fn sign(
        &self,
        signed: Stage,
        position: &ChainPosition,
        of_export: Option<(&str, Cause)>,
    ) -> Signature {
        let unsigned = Signature {
            signed,
            version: VERSION,
            org: self.org.clone(),
            seq: position.link.seq,
            hash: position.link.hash.clone(),
            checkpoint: position.checkpoint,
            at: format!("{:.3}", now()),
            export: of_export.map(|(id, _)| id.to_owned()),
            cause: of_export.map(|(_, cause)| cause),
            key: String::new(),
            signature: String::new(),
        };
        unsigned.signed_with(&self.pair)
    }

    /// Checks that this key signed a stored checkpoint, and returns the checkpoint's position and time of signing.
    /// Nothing from the database is signed again without this check.
    pub fn recognise(&self, stored: &Checkpoint) -> Result<(ChainPosition, Timestamp)> {
        let own = serde_json::from_str::<Signature>(&stored.line)
            .ok()
            .filter(|signature| signature.key == public_key(&self.pair) && signature.holds());
        let read = |own: Signature| {
            Some((
                ChainPosition { batch: stored.batch, checkpoint: own.checkpoint, link: own.link() },
                own.at.parse().ok()?,
            ))
        };
        own.and_then(read)
            .ok_or_else(|| StoreError::Unreadable("a checkpoint of the trail has been altered".into()))
    }
}
