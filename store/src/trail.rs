//! Appending batches to the trail, and finding them again.

use jiff::Timestamp;
use lockkeeper_policy::OrgId;
use sqlx::AssertSqlSafe;

use crate::{
    Batch, Result, Store, Term,
    db::{Arg, FORMAT, FromRow, Row, args},
};

/// Rows in one insert. Few sizes, so that the engines' statement caches hold them all.
const TERMS_AT_ONCE: usize = 32;

#[derive(Debug)]
pub struct StoredBatch {
    pub number: i64,
    pub lines: Vec<u8>,
}

#[derive(Debug, Clone, Copy)]
pub struct BatchQuery<'a> {
    pub term: Option<Term<'a>>,
    /// The lowest and highest batch number, both included.
    pub numbers: (i64, i64),
    pub since: Timestamp,
    pub until: Timestamp,
    pub newest_first: bool,
    pub limit: u32,
}

impl Store {
    /// Commits all of `batches` or none. Safe to repeat.
    pub async fn append(&self, batches: &[Batch]) -> Result<()> {
        const INSERT: &str =
            "INSERT INTO batches (org, number, id, format, first_at, last_at, records, lines)
                              VALUES ($1, (SELECT COALESCE(MAX(number), 0) + 1 FROM batches WHERE org = $1),
                                      $2, $3, $4, $5, $6, $7)
                              ON CONFLICT (id) DO NOTHING RETURNING number AS value";
        let mut conn = self.trail.write().await?;
        conn.execute("UPDATE trail SET appends = appends + 1", &[]).await?;
        let mut terms = Vec::new();
        for batch in batches {
            let Batch { org, id, first_at, last_at, records, lines, .. } = batch;
            let values = args![org, id, FORMAT, *first_at, *last_at, *records, lines.as_slice()];
            if let Some(number) = conn.optional::<i64>(INSERT, values).await? {
                terms.extend(batch.terms().map(|term| (org, term.key(), number)));
            }
        }
        for chunk in terms.chunks(TERMS_AT_ONCE) {
            let rows: Vec<_> = (0..chunk.len())
                .map(|at| format!("(${}, ${}, ${})", 3 * at + 1, 3 * at + 2, 3 * at + 3))
                .collect();
            let sql = format!("INSERT INTO batch_terms (org, term, number) VALUES {}", rows.join(", "));
            let values: Vec<Arg<'_>> =
                chunk.iter().flat_map(|(org, term, number)| *args![*org, term, *number]).collect();
            conn.rows(AssertSqlSafe(sql), &values).await?;
        }
        conn.commit().await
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

    pub async fn last_batch(&self, org: &OrgId) -> Result<i64> {
        const SQL: &str = "SELECT COALESCE(MAX(number), 0) AS value FROM batches WHERE org = $1";
        self.trail.read().await?.one(SQL, args![org]).await
    }

    /// The batches of `org` that may hold a match.
    pub async fn batches(&self, org: &OrgId, query: BatchQuery<'_>) -> Result<Vec<StoredBatch>> {
        let (from, term) = match query.term.map(Term::key) {
            Some(term) => {
                ("batch_terms AS i JOIN batches USING (org, number) WHERE term = $7 AND", Some(term))
            }
            None => ("batches AS i WHERE", None),
        };
        let order = if query.newest_first { "DESC" } else { "ASC" };
        let sql = format!(
            "SELECT i.number, format, lines FROM {from} i.org = $1 AND i.number BETWEEN $2 AND $3
             AND last_at + 0 >= $4 AND first_at <= $5 ORDER BY i.number {order} LIMIT $6"
        );
        let mut values =
            args![org, query.numbers.0, query.numbers.1, query.since, query.until, query.limit].to_vec();
        values.extend(term.as_ref().map(Arg::from));
        let rows = self.trail.read().await?.rows(AssertSqlSafe(sql), &values).await?;
        rows.iter().map(StoredBatch::from_row).collect()
    }

    /// The lowest number of a batch with a record from `since` or later.
    pub async fn first_batch_since(&self, org: &OrgId, since: Timestamp) -> Result<i64> {
        const SQL: &str =
            "SELECT COALESCE(MIN(number + 0), $3) AS value FROM batches WHERE org = $1 AND last_at >= $2";
        self.trail.read().await?.one(SQL, args![org, since, i64::MAX]).await
    }
}

impl FromRow for StoredBatch {
    fn from_row(row: &Row) -> Result<Self> {
        row.check_format()?;
        Ok(Self { number: row.get("number")?, lines: row.get("lines")? })
    }
}
