//! Appending batches to the trail, and finding them again.

use std::collections::BTreeMap;

use jiff::Timestamp;
use lockkeeper_policy::{OrgId, Record};

use crate::{
    Batch, Result, Store, Term,
    db::{Conn, FORMAT, FromRow, Row, args},
    hour_of,
};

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

/// All that is kept beside one organisation's trail, open for writing. Nothing else writes there until this is
/// committed or dropped.
#[must_use]
pub struct TrailChange {
    pub(crate) conn: Conn,
    pub(crate) org: OrgId,
}

impl Store {
    /// Commits all of `batches` or none. Safe to repeat.
    pub async fn append(&self, batches: &[Batch]) -> Result<()> {
        // In order, so that no two replicas each wait for a row that the other has locked.
        let mut by_org = BTreeMap::<_, Vec<_>>::new();
        batches.iter().for_each(|batch| by_org.entry(&batch.org).or_default().push(batch));
        let mut conn = self.trail.write().await?;
        for (org, batches) in by_org {
            append(&mut conn, org, &batches).await?;
        }
        conn.commit().await
    }

    pub async fn change_trail(&self, org: &OrgId) -> Result<TrailChange> {
        let mut conn = self.trail.write().await?;
        grow(&mut conn, org, 0, 0).await?;
        Ok(TrailChange { conn, org: org.clone() })
    }

    /// Moves changes' records from the outbox to the trail, where most of them already are.
    pub async fn empty_outbox(&self) -> Result<()> {
        const HELD: &str = "SELECT * FROM outbox ORDER BY number LIMIT 500";
        loop {
            let held: Vec<(i64, Batch)> = self.main.read().await?.all(HELD, &[]).await?;
            let (numbers, batches): (Vec<_>, Vec<_>) = held.into_iter().unzip();
            let Some(last) = numbers.last() else { return Ok(()) };
            self.append(&batches).await?;
            self.sync_trail().await?;
            let mut conn = self.main.write().await?;
            conn.execute("DELETE FROM outbox WHERE number <= $1", args![*last]).await?;
            conn.commit().await?;
            if numbers.len() < 500 {
                return Ok(());
            }
        }
    }

    /// The batches of `org` from the number `lowest` to `highest`, in order. No index has a say in which they are.
    pub async fn batches(
        &self,
        org: &OrgId,
        (lowest, highest): (i64, i64),
        limit: u32,
    ) -> Result<Vec<StoredBatch>> {
        const SQL: &str = "SELECT number, format, lines FROM batches WHERE org = $1 AND number BETWEEN $2 AND $3 ORDER BY number LIMIT $4";
        self.trail.read().await?.all(SQL, args![org, lowest, highest, limit]).await
    }

    /// The batches of `org` that may hold a match.
    pub async fn find_batches(&self, org: &OrgId, query: BatchQuery<'_>) -> Result<Vec<StoredBatch>> {
        macro_rules! find {
            ($order:literal) => {
                concat!(
                    "SELECT number, format, lines FROM batches WHERE org = $1 AND number IN (
                         SELECT number FROM batch_terms WHERE org = $1 AND term = $2 AND number BETWEEN $3 AND $4
                         AND last_at >= $5 AND first_at <= $6 ORDER BY number ", $order, " LIMIT $7
                     ) ORDER BY number ", $order
                )
            };
        }
        let (BatchQuery { numbers, since, until, limit, .. }, mut term) = (query, String::new());
        query.term.write_key(&mut term);
        let sql = if query.newest_first { find!("DESC") } else { find!("ASC") };
        self.trail.read().await?.all(sql, args![org, &term, numbers.0, numbers.1, since, until, limit]).await
    }

    /// The lowest and highest number of a batch that may have a record from between these times.
    pub async fn batches_between(
        &self,
        org: &OrgId,
        since: Timestamp,
        until: Timestamp,
    ) -> Result<Option<(i64, i64)>> {
        const SQL: &str = "SELECT MIN(lowest) AS lowest, MAX(highest) AS highest FROM hours WHERE org = $1 AND hour BETWEEN $2 AND $3";
        let rows = self.trail.read().await?.rows(SQL, args![org, hour_of(since), hour_of(until)]).await?;
        rows.first().map_or(Ok(None), |row| Ok(row.get::<Option<i64>>("lowest")?.zip(row.get("highest")?)))
    }
}

impl TrailChange {
    pub async fn record(&mut self, record: &Record<'_>) -> Result<()> {
        append(&mut self.conn, &self.org, &[&Batch::new(self.org.clone()).with(record)]).await
    }

    pub async fn commit(self) -> Result<()> {
        self.conn.commit().await
    }
}

async fn append(conn: &mut Conn, org: &OrgId, batches: &[&Batch]) -> Result<()> {
    const INSERT: &str =
        "INSERT INTO batches (org, number, id, format, terms, lines) VALUES ($1, $2, $3, $4, $5, $6)
                          ON CONFLICT (id) DO NOTHING RETURNING number AS value";
    const HOURS: &str = "INSERT INTO hours (org, hour, lowest, highest) VALUES {}
                         ON CONFLICT (org, hour) DO UPDATE SET highest = excluded.highest";
    let (count, bytes) = (batches.len() as i64, batches.iter().map(|batch| batch.bytes() as i64).sum());
    let last = grow(conn, org, count, bytes).await?;
    let (mut number, mut repeated_bytes, mut terms, mut hours) =
        (last - count, 0, Vec::new(), BTreeMap::new());
    for batch in batches {
        let listed = batch.terms_as_text();
        let values = args![org, number + 1, &batch.id, FORMAT, &listed, batch.lines.as_slice()];
        if conn.optional::<i64>(INSERT, values).await?.is_none() {
            repeated_bytes += batch.bytes() as i64;
            continue;
        }
        number += 1;
        terms.extend(batch.terms.iter().map(|term| *args![org, term, number, batch.first_at, batch.last_at]));
        batch.hours.iter().for_each(|hour| hours.entry(*hour).or_insert((number, number)).1 = number);
    }
    if number < last {
        grow(conn, org, number - last, -repeated_bytes).await?;
    }
    conn.insert("INSERT INTO batch_terms (org, term, number, first_at, last_at) VALUES {}", &terms).await?;
    let hours =
        Vec::from_iter(hours.into_iter().map(|(hour, (lowest, highest))| *args![org, hour, lowest, highest]));
    conn.insert(HOURS, &hours).await
}

/// Locks the organisation's trail, and gives the number of its last batch.
pub(crate) async fn grow(conn: &mut Conn, org: &OrgId, batches: i64, bytes: i64) -> Result<i64> {
    const SQL: &str = "INSERT INTO chains (org, last, bytes) VALUES ($1, $2, $3)
        ON CONFLICT (org) DO UPDATE SET last = chains.last + $2, bytes = chains.bytes + $3 RETURNING last AS value";
    conn.one(SQL, args![org, batches, bytes]).await
}

impl FromRow for StoredBatch {
    fn from_row(row: &Row) -> Result<Self> {
        row.check_format()?;
        Ok(Self { number: row.get("number")?, lines: row.get("lines")? })
    }
}
