//! Exports a stretch of the chain, between a signed start and a signed end.
//!
//! The records' hashes are computed from what is stored at the time of the export, while the signatures
//! cover what was stored at the time of signing. A record that has been altered in the database
//! therefore gives an export that does not verify.

use std::sync::Arc;

use lockkeeper_policy::OrgId;
use lockkeeper_store::{Checkpoint, Result, StoreError, random_id};

use crate::{
    Cause, Signature, Stage, TrailSigner,
    signing::chain::ChainLink,
    stored_record::{BATCHES_AT_ONCE, lines},
};

pub(super) struct SignedExport {
    signer: Arc<TrailSigner>,
    org: OrgId,
    link: ChainLink,
    /// The numbers of the next batch to export and of the last.
    numbers: (i64, i64),
    /// How many checkpoints the end line counts.
    checkpoints: u64,
    /// The signed start and end lines. Each becomes `None` once it has been written.
    start: Option<String>,
    end: Option<String>,
}

impl SignedExport {
    /// Begins an export that runs from the last checkpoint before the batch `lowest` to the first
    /// checkpoint that covers `highest`.
    pub async fn begin(signer: Arc<TrailSigner>, org: &OrgId, (lowest, highest): (i64, i64)) -> Result<Self> {
        let chain_key = signer.sign_all(org).await?;
        let store = &signer.trail.store;
        let start = match store.checkpoint_before(org, lowest.min(chain_key.head.batch + 1)).await? {
            Some(checkpoint) if checkpoint.batch > chain_key.start.batch => {
                (chain_key.recognise(&checkpoint)?.0, Cause::Range)
            }
            _ => (
                chain_key.start.clone(),
                if chain_key.start.batch == 0 { Cause::Beginning } else { Cause::Retention },
            ),
        };
        let end = match store.checkpoints_from(org, highest, 1).await?.first() {
            Some(checkpoint) if checkpoint.batch < chain_key.head.batch => {
                (chain_key.recognise(checkpoint)?.0, Cause::Range)
            }
            _ => (chain_key.head.clone(), Cause::Latest),
        };
        let id: String = random_id("exp_");
        Ok(Self {
            org: org.clone(),
            numbers: (start.0.batch + 1, end.0.batch),
            start: Some(chain_key.sign(Stage::Start, &start.0, Some((&id, start.1))).line()),
            end: Some(chain_key.sign(Stage::End, &end.0, Some((&id, end.1))).line()),
            checkpoints: end.0.checkpoint,
            link: start.0.link,
            signer,
        })
    }

    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        let line = |text: String| (text + "\n").into_bytes();
        if let Some(start) = self.start.take() {
            return Ok(Some(line(start)));
        }
        let store = &self.signer.trail.store;
        let (next, last) = self.numbers;
        let checkpoints = store.checkpoints_from(&self.org, next, BATCHES_AT_ONCE).await?;
        let batches = store.batches(&self.org, self.numbers, BATCHES_AT_ONCE).await?;
        let has_gap = next <= last && batches.first().is_none_or(|first| first.number > next);
        if has_gap && self.signer.open(&self.org).await?.1.start.batch >= next {
            return Err(StoreError::Pruned);
        }
        let Some(reached) = batches.last().map(|batch| batch.number) else {
            return Ok(self.end.take().map(line));
        };

        let mut out = Vec::new();
        // Pruning may have added a checkpoint at the very end since that was signed.
        let is_later = |checkpoint: &Checkpoint| {
            checkpoint.batch == last
                && serde_json::from_str::<Signature>(&checkpoint.line)
                    .is_ok_and(|own| own.checkpoint > self.checkpoints)
        };
        let checkpoints = Vec::from_iter(checkpoints.into_iter().filter(|checkpoint| !is_later(checkpoint)));
        let mut checkpoints = checkpoints.into_iter().peekable();
        for batch in &batches {
            lines(batch).for_each(|(position, text)| self.link.append(&mut out, position, text));
            while let Some(checkpoint) = checkpoints.next_if(|checkpoint| checkpoint.batch <= batch.number) {
                out.extend(line(checkpoint.line));
            }
        }
        self.numbers.0 = reached + 1;
        Ok(Some(out))
    }
}
