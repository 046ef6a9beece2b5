//! Appends batches of records to the audit trail, and finds them again.

mod append;
pub(crate) mod batch;
pub(crate) mod chains;
mod index;
mod packing;
pub(crate) mod refused_targets;
pub(crate) mod rounds;
pub(crate) mod totals;

use jiff::Timestamp;
use lockkeeper_policy::{Kind, OrgId, Record};
use sqlx::AssertSqlSafe;

use self::append::append;
use crate::{
    Batch, Result, Store, Term,
    engine::{
        damage::readable,
        db::{Conn, FromRow, Row, args},
    },
    hour_of,
};

/// The number of short batches that are indexed together, and that share a checkpoint while many organisations are busy.
const GROUP: i64 = 64;

#[derive(Debug)]
pub struct StoredBatch {
    pub number: i64,
    pub lines: Vec<u8>,
}

#[derive(Debug, Clone, Copy)]
pub struct BatchQuery<'a> {
    pub term: Term<'a>,
    /// The lowest and highest batch number, both included.
    pub numbers: (i64, i64),
    pub since: Timestamp,
    pub until: Timestamp,
    pub newest_first: bool,
    pub limit: u32,
}

/// A write transaction on one organisation's trail and the tables beside it. Nothing else writes to them until this
/// transaction is committed or dropped.
#[must_use]
pub struct TrailChange {
    pub(crate) conn: Conn,
    pub(crate) org: OrgId,
}

impl Store {
    /// Commits either all of `batches` or none. Repeating the call is safe, since a batch is stored only once.
    pub async fn append(&self, batches: &[Batch]) -> Result<()> {
        let mut conn = self.trail.write().await?;
        append(&mut conn, batches).await?;
        conn.commit().await
    }

    pub async fn change_trail(&self, org: &OrgId) -> Result<TrailChange> {
        let mut conn = self.trail.write().await?;
        grow(&mut conn, org, 0, 0).await?;
        Ok(TrailChange { conn, org: org.clone() })
    }

    /// Moves the audit records of changes from the outbox to the trail. Most of them are in the trail already.
    pub async fn empty_outbox(&self) -> Result<()> {
        const HELD: &str = "SELECT * FROM outbox WHERE number > $1 ORDER BY number LIMIT 2000";
        let mut after = 0_i64;
        loop {
            let rows = self.main.read().await?.rows(HELD, args![after]).await?;
            let Some(last) = rows.last() else { return Ok(()) };
            after = last.get("number")?;
            // A record that cannot be read stays in the outbox.
            let (numbers, batches): (Vec<i64>, Vec<Batch>) =
                readable::<(i64, Batch)>(&rows).into_iter().unzip();
            if !batches.is_empty() {
                self.append(&batches).await?;
                self.sync_trail().await?;
                let numbers = Vec::from_iter(numbers.into_iter().map(|number| *args![number]));
                let mut conn = self.main.write().await?;
                conn.for_rows("DELETE FROM outbox WHERE number IN (VALUES {})", &numbers).await?;
                conn.commit().await?;
            }
            if rows.len() < 2000 {
                return Ok(());
            }
        }
    }

    /// Returns the batches of `org` numbered from `lowest` to `highest`, in order. The result does not
    /// depend on the search index.
    pub async fn batches(
        &self,
        org: &OrgId,
        (lowest, highest): (i64, i64),
        limit: u32,
    ) -> Result<Vec<StoredBatch>> {
        const SQL: &str = "SELECT number, format, lines FROM batches WHERE org = $1 AND number BETWEEN $2 AND $3 ORDER BY number LIMIT $4";
        self.trail.read().await?.all(SQL, args![org, lowest, highest, limit]).await
    }

    /// Returns the batches of `org` that may hold a record which matches `query`.
    pub async fn find_batches(&self, org: &OrgId, query: BatchQuery<'_>) -> Result<Vec<StoredBatch>> {
        let BatchQuery { term, numbers, since, until, newest_first, limit } = query;
        let order = if newest_first { "DESC" } else { "ASC" };
        let having = |terms: &str| {
            format!(
                "SELECT CASE WHEN number - span < $3 THEN $3 ELSE number - span END AS lowest,
                        CASE WHEN number > $4 THEN $4 ELSE number END AS highest FROM (
                     SELECT DISTINCT number, span FROM batch_terms WHERE org = $1 AND {terms} AND number BETWEEN $3 AND $8
                     AND number - span <= $4 AND last_at >= $5 AND first_at <= $6 ORDER BY number {order} LIMIT $7
                 ) AS found"
            )
        };
        let mut indexed = having("term = $2");
        // Database format 1 does not index a change by its author, so every administrative record may match.
        if let Term::Actor(_) = term {
            let kinds = Kind::ADMINISTRATIVE.iter().map(|kind| format!("'{}'", Term::Kind(*kind).key()));
            indexed += " UNION ALL ";
            indexed += &having(&format!("term IN ({})", Vec::from_iter(kinds).join(", ")));
        } else if let Term::UncountedHosts = term {
            let any_fold = Term::Kind(Kind::Refusals).key();
            let newer_fold = Term::Coalesced.key();
            indexed += " UNION ALL ";
            indexed += &having(&format!(
                "term = '{any_fold}' AND number < COALESCE(
                     (SELECT MIN(number) FROM batch_terms WHERE org = $1 AND term = '{newer_fold}'), {}
                 )",
                i64::MAX
            ));
        }
        let sql = format!(
            "SELECT number, format, lines FROM batches WHERE org = $1 AND number IN (
                 SELECT number FROM ({indexed}) AS stretches CROSS JOIN batches
                 WHERE org = $1 AND number BETWEEN lowest AND highest
                 UNION ALL SELECT number FROM batches WHERE org = $1 AND number <= $4 AND number > (
                     SELECT CASE WHEN last_indexed < $3 THEN $3 - 1 ELSE last_indexed END FROM chains WHERE org = $1
                 )
             ) ORDER BY number {order} LIMIT $7"
        );
        let key = term.key();
        let values =
            args![org, &key, numbers.0, numbers.1, since, until, limit, numbers.1.saturating_add(GROUP)];
        let rows = self.trail.read().await?.rows(AssertSqlSafe(sql), values).await?;
        rows.iter().map(StoredBatch::from_row).collect()
    }

    /// Returns the lowest and highest numbers of the batches that may hold a record from between these times.
    pub async fn batches_between(
        &self,
        org: &OrgId,
        since: Timestamp,
        until: Timestamp,
    ) -> Result<Option<(i64, i64)>> {
        const SQL: &str = "SELECT MIN(lowest) AS lowest, MAX(highest) AS highest FROM (
                SELECT lowest, highest FROM hours WHERE org = $1 AND hour BETWEEN $2 AND $3
                UNION ALL SELECT number, number FROM batches WHERE org = $1
                AND number > (SELECT last_indexed FROM chains WHERE org = $1) AND last_at / 3600000 >= $2 AND first_at / 3600000 <= $3
            ) AS stretches";
        let rows = self.trail.read().await?.rows(SQL, args![org, hour_of(since), hour_of(until)]).await?;
        rows.first().map_or(Ok(None), |row| Ok(row.get::<Option<i64>>("lowest")?.zip(row.get("highest")?)))
    }
}

impl TrailChange {
    pub async fn record(&mut self, record: &Record<'_>) -> Result<()> {
        append(&mut self.conn, &[Batch::new(self.org.clone()).with(record)]).await
    }

    pub async fn commit(self) -> Result<()> {
        self.conn.commit().await
    }
}

/// Whether a group of the organisation's batches ends after the batch `after`, and by the batch `last`. Organisations'
/// groups end at different numbers, so that equally busy ones do not all fall due at once.
pub fn ends_group(org: &OrgId, after: i64, last: i64) -> bool {
    let offset = org.as_str().bytes().fold(0, |offset, byte| (offset * 31 + i64::from(byte)) % GROUP);
    after.saturating_add(offset) / GROUP < last.saturating_add(offset) / GROUP
}

/// Locks the organisation's trail and adds to its counts of batches and bytes. Returns its last batch's number.
pub(crate) async fn grow(conn: &mut Conn, org: &OrgId, batches: i64, bytes: i64) -> Result<i64> {
    const SQL: &str = "INSERT INTO chains (org, last, bytes) VALUES ($1, $2, $3)
        ON CONFLICT (org) DO UPDATE SET last = chains.last + $2, bytes = chains.bytes + $3 RETURNING last AS value";
    conn.one(SQL, args![org, batches, bytes]).await
}

impl FromRow for StoredBatch {
    fn from_row(row: &Row) -> Result<Self> {
        Ok(Self { number: row.get("number")?, lines: packing::lines_of(row)? })
    }
}
