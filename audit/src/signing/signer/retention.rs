//! Prunes old records. The chain then starts at a checkpoint, so the remaining records still verify.

use jiff::Timestamp;
use lockkeeper_policy::{Author, Kind, OrgId, Record};
use lockkeeper_store::Result;

use crate::{TrailSigner, now};

/// The most batches that one transaction deletes, so that the writers wait only for a moment. A checkpoint that covers
/// more is still deleted whole.
const BATCHES_AT_ONCE: i64 = 64;

impl TrailSigner {
    /// Deletes some of the batches that were signed before `before` and that the `AlertEngine` has read. Returns true
    /// if there may be more to delete.
    pub async fn prune_some(&self, org: &OrgId, before: Timestamp) -> Result<bool> {
        let buffer = self.trail.buffer(org);
        let _guard = buffer.chain.lock().await;
        let store = &self.trail.store;
        let (mut row, mut chain_key) = self.open(org).await?;
        if row.sealed.is_none() {
            return Ok(false);
        }
        let from = chain_key.start.batch;
        let head = chain_key.head.batch;
        // Only what a checkpoint covers can be pruned, and a trail may have gone quiet between two.
        if head > from && store.checkpoints_from(org, head, 1).await?.is_empty() {
            let checkpoint = chain_key.add_checkpoint();
            if !self.store_head(&row, &chain_key, Some(checkpoint)).await? {
                return Ok(false);
            }
            row.version += 1;
        }
        let mut new_start = None;
        for checkpoint in store.checkpoints_from(org, from + 1, BATCHES_AT_ONCE as u32).await? {
            let (position, signed_at) = chain_key.recognise(&checkpoint)?;
            let is_too_far = new_start.is_some() && position.batch > from + BATCHES_AT_ONCE;
            if signed_at >= before || position.batch > row.watched.min(chain_key.head.batch) || is_too_far {
                break;
            }
            new_start = Some(position);
        }
        let Some(start) = new_start else { return Ok(false) };
        // Empty the outbox first. A change's record that is still there would be put back after it was pruned.
        self.trail.recover().await?;
        chain_key.start = start;
        let sealed = chain_key.seal(&self.keyring)?;
        let mut change = store.change_trail(org).await?;
        if change.replace_chain(row.version, &sealed, chain_key.head.batch).await? {
            change.prune_batches(chain_key.start.batch).await?;
            change.commit().await?;
        }
        Ok(true)
    }

    /// Ends a round of pruning by deleting the alerts that last occurred before `before`. If `is_recorded`, also
    /// records how much of the trail has been pruned.
    pub async fn finish_pruning(&self, org: &OrgId, before: Timestamp, is_recorded: bool) -> Result<()> {
        let pruned = self.open(org).await?.1.start.link.seq;
        let mut change = self.trail.store.change_trail(org).await?;
        change.prune_alerts(before).await?;
        if is_recorded {
            let detail = [("up_to_seq", pruned.to_string()), ("before", format!("{before:.3}"))];
            let record = Record { by: Some(&Author::Janitor), ..Record::new(now(), Kind::TrailPruned) };
            change.record(&record.with_detail(detail)).await?;
        }
        change.commit().await
    }
}
