//! Signs each organisation's committed records into one chain, and prunes the oldest records.

mod chain_key;
mod retention;

use std::{pin::Pin, sync::Arc};

use lockkeeper_policy::OrgId;
use lockkeeper_store::{ChainRow, Checkpoint, Keyring, Result, SealContext, SignedStretch, ends_group};

pub(crate) use self::chain_key::ChainKey;

use crate::{Signature, Stage, Trail, stored_record::read_on};

/// The most bytes that one checkpoint covers, so that no organisation waits long for another.
const BYTES_PER_CHECKPOINT: usize = 4 << 20;

/// Signs, exports and prunes trails, with each organisation's own key.
pub struct TrailSigner {
    pub(crate) trail: Arc<Trail>,
    keyring: Arc<Keyring>,
}

impl TrailSigner {
    pub fn new(trail: Arc<Trail>, keyring: Arc<Keyring>) -> Self {
        Self { trail, keyring }
    }

    /// Adds one checkpoint, unless another replica does so first. Returns true if more batches are
    /// waiting to be signed.
    pub fn sign_some<'a>(
        &'a self,
        org: &'a OrgId,
    ) -> Pin<Box<dyn Future<Output = Result<bool>> + Send + 'a>> {
        Box::pin(async move {
            let buffer = self.trail.buffer(org);
            let _guard = buffer.chain.lock().await;
            let (row, chain_key) = self.open(org).await?;
            Ok(self
                .sign_next(&row, chain_key)
                .await?
                .is_some_and(|chain_key| chain_key.head.batch < row.last))
        })
    }

    /// Returns a signature that covers all that this replica has recorded, and all that other replicas have committed.
    pub async fn signature(&self, org: &OrgId) -> Result<Signature> {
        let chain_key = self.sign_all(org).await?;
        Ok(chain_key.sign(Stage::Checkpoint, &chain_key.head, None))
    }

    /// Signs the whole trail, and returns once the signed records are on disk. A signature of records that a crash then
    /// lost would look like a roll-back.
    pub(crate) async fn sign_all(&self, org: &OrgId) -> Result<ChainKey> {
        self.trail.flush_org(org).await?;
        let (mut row, mut chain_key) = self.open(org).await?;
        let last = row.last;
        while chain_key.head.batch < last || row.sealed.is_none() {
            self.sign_some(org).await?;
            (row, chain_key) = self.open(org).await?;
        }
        self.trail.store.sync_trail().await.map(|()| chain_key)
    }

    /// Loads the organisation's chain and key. Makes a new key if the organisation has none yet.
    pub(crate) async fn open(&self, org: &OrgId) -> Result<(ChainRow, ChainKey)> {
        let row = self.trail.store.chain(org).await?;
        let chain_key = self.key_of(org, &row)?;
        Ok((row, chain_key))
    }

    /// Signs the trails that have only a few short batches waiting, all in one commit. Returns the others, among
    /// them any whose chain was moved meanwhile, as pruning does.
    ///
    /// A checkpoint would take more room than such batches, so one is stored only for each group of them. In between,
    /// the sealed head of the chain vouches for the records, and yields a signature on demand.
    pub fn sign_together<'a>(
        &'a self,
        due: &'a [(OrgId, ChainRow)],
    ) -> Pin<Box<dyn Future<Output = Result<Vec<&'a OrgId>>> + Send + 'a>> {
        Box::pin(async move {
            let store = &self.trail.store;
            let opened = Vec::from_iter(due.iter().map(|(org, row)| (org, row, self.key_of(org, row).ok())));
            let wanted =
                opened.iter().filter_map(|(org, row, key)| Some((*org, key.as_ref()?.head.batch, row.last)));
            let mut short = store.short_stretches(&Vec::from_iter(wanted)).await?;
            let mut stretches = Vec::new();
            for (org, row, chain_key) in opened {
                let Some((mut chain_key, batches)) = chain_key.zip(short.remove(org)) else { continue };
                let is_checkpoint_due = ends_group(org, chain_key.head.batch, row.last);
                chain_key.extend(&batches, row.last);
                let checkpoint = is_checkpoint_due.then(|| chain_key.add_checkpoint());
                let sealed = chain_key.seal(&self.keyring)?;
                stretches.push(SignedStretch {
                    org: org.clone(),
                    version: row.version,
                    sealed,
                    signed: row.last,
                    checkpoint,
                });
            }
            let signed = store.advance_signing(stretches).await?;
            Ok(due.iter().map(|(org, _)| org).filter(|org| !signed.contains(*org)).collect())
        })
    }

    fn key_of(&self, org: &OrgId, row: &ChainRow) -> Result<ChainKey> {
        match &row.sealed {
            Some(sealed) => ChainKey::of(org, self.keyring.open_json(sealed, org, SealContext::Chain)?),
            None => ChainKey::new(org),
        }
    }

    /// Signs the next batches and stores their checkpoint. Returns `None` if another replica has moved
    /// the chain meanwhile.
    async fn sign_next(&self, row: &ChainRow, mut chain_key: ChainKey) -> Result<Option<ChainKey>> {
        let after = chain_key.head.batch;
        let (batches, reached) =
            read_on(&self.trail.store, &chain_key.org, after, row.last, BYTES_PER_CHECKPOINT).await?;
        chain_key.extend(&batches, reached);
        let checkpoint = (reached > after).then(|| chain_key.add_checkpoint());
        Ok(self.store_head(row, &chain_key, checkpoint).await?.then_some(chain_key))
    }

    /// Returns false if another replica has moved the chain since `row` was read.
    async fn store_head(
        &self,
        row: &ChainRow,
        chain_key: &ChainKey,
        checkpoint: Option<Checkpoint>,
    ) -> Result<bool> {
        let sealed = chain_key.seal(&self.keyring)?;
        let mut change = self.trail.store.change_trail(&chain_key.org).await?;
        if !change.replace_chain(row.version, &sealed, chain_key.head.batch).await? {
            return Ok(false);
        } else if let Some(checkpoint) = checkpoint {
            change.put_checkpoint(&checkpoint).await?;
        }
        change.commit().await.map(|()| true)
    }
}
