//! Reads and advances many organisations' trails at once, so that signing and watching cost few statements and commits
//! however many organisations are busy.

use std::collections::{HashMap, HashSet};

use lockkeeper_policy::OrgId;

use super::{GROUP, chains::PUT_CHECKPOINTS, totals};
use crate::{
    Checkpoint, MoreTotals, Result, Sealed, Store, StoredBatch,
    engine::db::{Conn, FromRow, args},
};

/// The most organisations to pass to one call, which bounds its memory and the time for which it holds their locks.
pub const ORGS_IN_A_ROUND: usize = 200;

/// A chain that has been signed further, from its `version` on.
pub struct SignedStretch {
    pub org: OrgId,
    pub version: i64,
    pub sealed: Sealed,
    /// The last batch that `sealed` covers.
    pub signed: i64,
    pub checkpoint: Option<Checkpoint>,
}

/// Batches that have been scanned, and have raised nothing.
pub struct WatchedStretch<'a> {
    pub org: &'a OrgId,
    /// The batches after the first number, up to and including the second.
    pub batches: (i64, i64),
    pub baseline: String,
    pub totals: &'a MoreTotals,
    /// The endpoints that take every record.
    pub streams: Vec<String>,
}

impl Store {
    /// Returns each organisation's batches after the first number, up to and including the second. An organisation is
    /// left out if they are many or long, or if one cannot be read.
    pub async fn short_stretches(
        &self,
        wanted: &[(&OrgId, i64, i64)],
    ) -> Result<HashMap<OrgId, Vec<StoredBatch>>> {
        const SQL: &str = "WITH wanted (wanted_org, lowest, highest) AS (VALUES {})
            SELECT org, number, format, CASE WHEN LENGTH(lines) <= 8192 THEN lines END AS lines FROM wanted CROSS JOIN batches
            WHERE org = wanted_org AND number BETWEEN lowest AND highest ORDER BY number";
        let short =
            wanted.iter().filter(|(_, after, last)| (1..=GROUP).contains(&last.saturating_sub(*after)));
        let ranges = Vec::from_iter(short.map(|(org, after, last)| *args![*org, after + 1, *last]));
        let mut found = HashMap::<OrgId, Vec<_>>::new();
        let mut left_out = HashSet::new();
        for row in self.trail.read().await?.for_rows(SQL, &ranges).await? {
            let is_short = matches!(row.get::<Option<Vec<u8>>>("lines"), Ok(Some(_)));
            match StoredBatch::from_row(&row) {
                Ok(batch) if is_short => found.entry(row.id("org")?).or_default().push(batch),
                _ => drop(left_out.insert(row.id::<OrgId>("org")?)),
            }
        }
        found.retain(|org, _| !left_out.contains(org));
        Ok(found)
    }

    /// Stores each stretch, unless another writer has replaced its `version` meanwhile. Returns the organisations whose
    /// stretch is stored.
    pub async fn advance_signing(&self, mut stretches: Vec<SignedStretch>) -> Result<HashSet<OrgId>> {
        const SQL: &str = "WITH later (later_org, later_sealed, later_signed) AS (VALUES {})
            UPDATE chains SET sealed = later_sealed, signed = later_signed, version = version + 1 FROM later WHERE org = later_org";
        let mut conn = self.trail.write().await?;
        let versions = lock(&mut conn, "version", stretches.iter().map(|stretch| &stretch.org)).await?;
        stretches.retain(|stretch| versions.get(&stretch.org) == Some(&stretch.version));
        let chains = stretches.iter().map(|stretch| *args![&stretch.org, &stretch.sealed, stretch.signed]);
        conn.insert(SQL, &Vec::from_iter(chains)).await?;
        let checkpoints = stretches.iter().filter_map(|SignedStretch { org, checkpoint, .. }| {
            checkpoint.as_ref().map(|Checkpoint { batch, line }| *args![org, *batch, line])
        });
        conn.insert(PUT_CHECKPOINTS, &Vec::from_iter(checkpoints)).await?;
        conn.commit().await?;
        Ok(stretches.into_iter().map(|stretch| stretch.org).collect())
    }

    /// Stores each stretch, unless another replica has gone further. Returns the organisations whose stretch is stored.
    pub async fn advance_watching(&self, mut stretches: Vec<WatchedStretch<'_>>) -> Result<HashSet<OrgId>> {
        const SQL: &str = "WITH later (later_org, later_watched, later_baseline) AS (VALUES {})
            UPDATE chains SET watched = later_watched, baseline = later_baseline FROM later WHERE org = later_org";
        const STREAMS: &str = "INSERT INTO streams (org, endpoint, queued) VALUES {} ON CONFLICT DO NOTHING";
        let mut conn = self.trail.write().await?;
        let watched = lock(&mut conn, "watched", stretches.iter().map(|stretch| stretch.org)).await?;
        stretches.retain(|stretch| watched.get(stretch.org) == Some(&stretch.batches.0));
        let chains =
            stretches.iter().map(|stretch| *args![stretch.org, stretch.batches.1, &stretch.baseline]);
        conn.insert(SQL, &Vec::from_iter(chains)).await?;
        totals::add(
            &mut conn,
            &Vec::from_iter(stretches.iter().map(|stretch| (stretch.org, stretch.totals))),
        )
        .await?;
        let streams = stretches.iter().flat_map(|WatchedStretch { org, batches, streams, .. }| {
            streams.iter().map(|endpoint| *args![*org, endpoint, batches.0])
        });
        conn.insert(STREAMS, &Vec::from_iter(streams)).await?;
        conn.commit().await?;
        Ok(stretches.into_iter().map(|stretch| stretch.org.clone()).collect())
    }
}

/// Locks the organisations' rows in `chains`, in the order in which an append does. Returns one `column` of each.
async fn lock(
    conn: &mut Conn,
    column: &str,
    orgs: impl Iterator<Item = &OrgId>,
) -> Result<HashMap<OrgId, i64>> {
    let order = conn.row_lock(r#"ORDER BY org COLLATE "C" FOR NO KEY UPDATE"#);
    let sql = format!("SELECT org, {column} AS value FROM chains WHERE org IN (VALUES {{}}) {order}");
    let rows = conn.for_rows(&sql, &Vec::from_iter(orgs.map(|org| *args![org]))).await?;
    rows.iter().map(|row| Ok((row.id("org")?, row.get("value")?))).collect()
}
