//! Keeps the change log, which replicas follow.
//!
//! On PostgreSQL an entry takes its number just before its change commits, under no common lock. So an entry can appear
//! after one with a higher number, and the number of a change that has failed never appears.

use std::ops::RangeInclusive;

use jiff::Timestamp;
use lockkeeper_policy::{Actor, OrgId, SessionId};

use crate::{
    Batch, Damage, Result, Store,
    engine::db::{Conn, FORMAT, FromRow, Row, args},
};

/// What a replica has to read again after a change.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum ChangeKind {
    /// The organisation's settings, policy, lists, secrets, connectors and webhooks, or the fact that it is deleted.
    Org,
    /// The session, if the replica holds it.
    Session(SessionId),
    /// The addresses that are bound to the session, and the session too.
    Addresses(SessionId),
    /// All of this actor's connections.
    Connections(Actor),
    /// Nothing has to be read again, but a task that waits for one of this session's calls should check the call.
    Calls(SessionId),
    /// Nothing has to be read again, since API keys are read from the store each time they are used.
    Key,
    /// Nothing has changed, but a replica is waiting to hear that the others have come this far.
    Barrier,
}

/// One entry in the change log.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ChangeEntry {
    pub number: i64,
    pub org: OrgId,
    pub subject: ChangeKind,
    /// The time distinguishes this entry from another that took the same number after the database went
    /// back to an earlier state.
    at: Timestamp,
}

macro_rules! insert_entry {
    ($number:literal) => {
        concat!(
            "INSERT INTO change_log (number, org, subject, id, at) VALUES (",
            $number,
            ", $1, $2, $3, $4) RETURNING number AS value"
        )
    };
}

impl Store {
    pub async fn last_entry(&self) -> Result<Option<ChangeEntry>> {
        self.main.read().await?.optional("SELECT * FROM change_log ORDER BY number DESC LIMIT 1", &[]).await
    }

    pub async fn changes_from(&self, number: i64, limit: u32) -> Result<Vec<ChangeEntry>> {
        const SQL: &str = "SELECT * FROM change_log WHERE number >= $1 ORDER BY number LIMIT $2";
        self.main.read().await?.all(SQL, args![number, limit]).await
    }

    pub async fn changes_within(&self, ranges: &[RangeInclusive<i64>]) -> Result<Vec<ChangeEntry>> {
        const SQL: &str = "WITH wanted (lowest, highest) AS (VALUES {})
            SELECT change_log.* FROM wanted JOIN change_log ON number BETWEEN lowest AND highest ORDER BY number";
        let ranges = Vec::from_iter(ranges.iter().map(|range| *args![*range.start(), *range.end()]));
        self.main.read().await?.for_rows(SQL, &ranges).await?.iter().map(Row::read).collect()
    }

    /// Returns the numbers in `range` that no entry has, up to the last that one has.
    pub async fn gaps_in_change_log(&self, range: RangeInclusive<i64>) -> Result<Vec<RangeInclusive<i64>>> {
        const SQL: &str = "SELECT * FROM (
                SELECT COALESCE(LAG(number) OVER (ORDER BY number) + 1, $1) AS lowest, number - 1 AS highest
                FROM change_log WHERE number BETWEEN $1 AND $2
            ) AS before WHERE lowest <= highest";
        let rows = self.main.read().await?.rows(SQL, args![*range.start(), *range.end()]).await?;
        rows.iter().map(|row| Ok(row.get("lowest")?..=row.get("highest")?)).collect()
    }

    /// Logs a barrier, and returns its number. A replica that has seen this number, or any higher one, has also seen
    /// every change that was committed before this call.
    pub async fn log_barrier(&self, org: &OrgId) -> Result<i64> {
        self.main.write_at_once().await?.log(org, &ChangeKind::Barrier, Timestamp::now()).await
    }

    /// Deletes log entries older than `before`. The last of them always stays, since replicas may be positioned there.
    pub async fn prune_changes(&self, before: Timestamp) -> Result<()> {
        const SQL: &str =
            "DELETE FROM change_log WHERE number < (SELECT MAX(number) FROM change_log WHERE at < $1)";
        self.prune(SQL, args![before]).await
    }
}

impl Conn {
    /// Logs a change, and holds its record in the outbox under the same number.
    pub(super) async fn log_with_record(&mut self, subject: &ChangeKind, record: &Batch) -> Result<()> {
        const BOTH: &str = concat!(
            "WITH entry AS (",
            insert_entry!("nextval('log_numbers')"),
            ") INSERT INTO outbox (number, org, at, id, terms, format, line) SELECT value, $1, $4, $5, $6, $7, $8 FROM entry"
        );
        const HOLD: &str = "INSERT INTO outbox (number, org, at, id, terms, format, line) VALUES ($1, $2, $3, $4, $5, $6, $7)";
        let Batch { id, org, first_at, lines, .. } = record;
        let terms = record.terms_as_text();
        if self.is_postgres() {
            let (kind, about) = subject.as_stored();
            self.execute(
                BOTH,
                args![org, kind, about.as_ref(), *first_at, id, &terms, FORMAT, lines.as_slice()],
            )
            .await
        } else {
            let number = self.log(org, subject, *first_at).await?;
            self.execute(HOLD, args![number, org, *first_at, id, &terms, FORMAT, lines.as_slice()]).await
        }
    }

    async fn log(&mut self, org: &OrgId, subject: &ChangeKind, at: Timestamp) -> Result<i64> {
        let sql = if self.is_postgres() {
            insert_entry!("nextval('log_numbers')")
        } else {
            insert_entry!("(SELECT COALESCE(MAX(number), 0) + 1 FROM change_log)")
        };
        let (kind, about) = subject.as_stored();
        self.one(sql, args![org, kind, about.as_ref(), at]).await
    }
}

impl ChangeKind {
    fn as_stored(&self) -> (&'static str, Option<String>) {
        match self {
            Self::Org => ("org", None),
            Self::Session(id) => ("session", Some(id.to_string())),
            Self::Addresses(id) => ("addresses", Some(id.to_string())),
            Self::Connections(actor) => ("connections", Some(actor.to_string())),
            Self::Calls(id) => ("calls", Some(id.to_string())),
            Self::Key => ("key", None),
            Self::Barrier => ("barrier", None),
        }
    }
}

impl FromRow for ChangeEntry {
    fn from_row(row: &Row) -> Result<Self> {
        let read = || {
            Ok(match row.get::<String>("subject")?.as_str() {
                "session" => ChangeKind::Session(row.id("id")?),
                "addresses" => ChangeKind::Addresses(row.id("id")?),
                "connections" => ChangeKind::Connections(row.parsed("id")?),
                "calls" => ChangeKind::Calls(row.id("id")?),
                "key" => ChangeKind::Key,
                "barrier" => ChangeKind::Barrier,
                _ => ChangeKind::Org,
            })
        };
        let subject = read().unwrap_or_else(|error| {
            Damage::of(row, ("change_log", "number"), error);
            ChangeKind::Org
        });
        Ok(Self {
            number: row.get("number")?,
            org: row.id("org")?,
            subject,
            at: row.time("at").unwrap_or_default(),
        })
    }
}
