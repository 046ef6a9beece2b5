//! Tracks how far each organisation's trail has been written, signed and scanned for alerts. Also stores the trail's
//! checkpoints, and prunes it.

use std::collections::BTreeSet;

use lockkeeper_policy::OrgId;

use super::{grow, index, packing};
use crate::{
    Result, Sealed, Store, TrailChange,
    engine::{
        damage::{RowSource, readable},
        db::{FromRow, Row, args},
    },
};

pub(super) const PUT_CHECKPOINTS: &str = "INSERT INTO checkpoints (org, batch, line) VALUES {} ON CONFLICT (org, batch) DO UPDATE SET line = excluded.line";

/// The state of one organisation's trail.
#[derive(Debug, Default)]
pub struct ChainRow {
    pub last: i64,
    pub bytes: u64,
    pub sealed: Option<Sealed>,
    pub version: i64,
    /// The number of the last batch that has been scanned for alerts and added to the totals.
    pub watched: i64,
    pub baseline: Option<String>,
}

/// A signed line that covers every record up to the end of a batch.
#[derive(Debug)]
pub struct Checkpoint {
    /// The number of the last batch that the checkpoint covers.
    pub batch: i64,
    pub line: String,
}

impl Store {
    pub async fn chain(&self, org: &OrgId) -> Result<ChainRow> {
        Ok(self
            .trail
            .read()
            .await?
            .optional("SELECT * FROM chains WHERE org = $1", args![org])
            .await?
            .unwrap_or_default())
    }

    /// Returns every organisation that has a trail, including deleted organisations, in order of id.
    pub async fn chains(&self) -> Result<Vec<OrgId>> {
        self.trail.read().await?.all("SELECT org FROM chains ORDER BY org", &[]).await
    }

    pub async fn unsigned_chains(&self) -> Result<Vec<(OrgId, ChainRow)>> {
        Ok(readable(&self.trail.read().await?.rows("SELECT * FROM chains WHERE signed < last", &[]).await?))
    }

    /// Returns the organisations that have batches not yet scanned for alerts.
    pub async fn unwatched_chains(&self) -> Result<Vec<(OrgId, ChainRow)>> {
        Ok(readable(&self.trail.read().await?.rows("SELECT * FROM chains WHERE watched < last", &[]).await?))
    }

    /// Returns the checkpoints that cover the batch `number`, earliest first.
    pub async fn checkpoints_from(&self, org: &OrgId, number: i64, limit: u32) -> Result<Vec<Checkpoint>> {
        const SQL: &str = "SELECT * FROM checkpoints WHERE org = $1 AND batch >= $2 ORDER BY batch LIMIT $3";
        self.trail.read().await?.all(SQL, args![org, number, limit]).await
    }

    pub async fn checkpoint_before(&self, org: &OrgId, number: i64) -> Result<Option<Checkpoint>> {
        const SQL: &str =
            "SELECT * FROM checkpoints WHERE org = $1 AND batch < $2 ORDER BY batch DESC LIMIT 1";
        self.trail.read().await?.optional(SQL, args![org, number]).await
    }
}

impl TrailChange {
    /// Replaces the chain's sealed state. Returns false if another writer has replaced `version` meanwhile.
    pub async fn replace_chain(&mut self, version: i64, sealed: &Sealed, signed: i64) -> Result<bool> {
        const SQL: &str = "UPDATE chains SET sealed = $3, signed = $4, version = version + 1 WHERE org = $1 AND version = $2 RETURNING org";
        Ok(!self.conn.rows(SQL, args![&self.org, version, sealed, signed]).await?.is_empty())
    }

    pub async fn put_checkpoint(&mut self, Checkpoint { batch, line }: &Checkpoint) -> Result<()> {
        self.conn.insert(PUT_CHECKPOINTS, &[*args![&self.org, *batch, line]]).await
    }

    /// Records that the trail has been scanned for alerts up to the batch `to`. Returns false if the position is no
    /// longer `from`, because another replica has gone further.
    pub async fn move_watch(&mut self, from: i64, to: i64, baseline: &str) -> Result<bool> {
        const SQL: &str =
            "UPDATE chains SET watched = $3, baseline = $4 WHERE org = $1 AND watched = $2 RETURNING org";
        Ok(!self.conn.rows(SQL, args![&self.org, from, to, baseline]).await?.is_empty())
    }

    /// Deletes the batches up to `number`, with the index rows, totals and checkpoints that only those batches needed.
    pub async fn prune_batches(&mut self, number: i64) -> Result<()> {
        const BATCHES: &str = "DELETE FROM batches WHERE org = $1 AND number <= $2 
            RETURNING format, terms, CASE WHEN terms = '' THEN lines END AS lines, CAST(LENGTH(lines) AS BIGINT) AS bytes";
        const TERMS: &str = "DELETE FROM batch_terms WHERE org = $1 AND term = $2 AND number <= $3";
        const HOURS: &str = "DELETE FROM hours WHERE org = $1 AND highest <= $2 RETURNING hour AS value";
        const TOTALS: &str =
            "DELETE FROM totals WHERE org = $1 AND dimension IN ('host', 'actor') AND hour = $2";
        let Self { conn, org } = self;
        // The hours of the batches must be known, so that their totals go with them.
        index::catch_up(conn, &[org]).await?;
        let mut terms = BTreeSet::new();
        let mut bytes = 0;
        for row in conn.rows(BATCHES, args![&*org, number]).await? {
            let (of_batch, unpacked) = packing::terms_of(&row)?;
            terms.extend(of_batch.lines().map(str::to_owned));
            bytes += unpacked.map_or(row.get("bytes")?, |length| length as i64);
        }
        for term in &terms {
            conn.execute(TERMS, args![&*org, term, number]).await?;
        }
        for hour in conn.all::<i64>(HOURS, args![&*org, number]).await? {
            conn.execute(TOTALS, args![&*org, hour]).await?;
            conn.execute("DELETE FROM refused_targets WHERE org = $1 AND hour = $2", args![&*org, hour])
                .await?;
        }
        conn.execute("DELETE FROM checkpoints WHERE org = $1 AND batch <= $2", args![&*org, number]).await?;
        grow(conn, org, 0, -bytes).await.map(drop)
    }
}

/// Reads the column named `org`.
impl FromRow for OrgId {
    fn from_row(row: &Row) -> Result<Self> {
        row.id("org")
    }
}

impl FromRow for (OrgId, ChainRow) {
    const SOURCE: Option<RowSource> = Some(("chains", "org"));

    fn from_row(row: &Row) -> Result<Self> {
        Ok((row.id("org")?, ChainRow::from_row(row)?))
    }
}

impl FromRow for ChainRow {
    fn from_row(row: &Row) -> Result<Self> {
        Ok(Self {
            last: row.get("last")?,
            bytes: row.get::<i64>("bytes")?.try_into().unwrap_or(0),
            sealed: row.sealed("sealed")?,
            version: row.get("version")?,
            watched: row.get("watched")?,
            baseline: row.get("baseline")?,
        })
    }
}

impl FromRow for Checkpoint {
    fn from_row(row: &Row) -> Result<Self> {
        Ok(Self { batch: row.get("batch")?, line: row.get("line")? })
    }
}
