//! Writes changes to an organisation's rows.
//!
//! On PostgreSQL, organisations share no lock. On SQLite, all changes take turns.

pub(crate) mod log;
pub(crate) mod permits;

use std::ops::{Deref, DerefMut};

use lockkeeper_policy::{OrgId, Record};

use self::permits::ChangePermit;
use crate::{
    Batch, ChangeKind, OrgStore, Result, SessionRow, Store, TokenHash,
    engine::{
        db::{Conn, args},
        postgres::{PATIENCE, within},
        schema::Table,
    },
};

pub(crate) const NEXT_OF_INSTALLATION: &str =
    "UPDATE installation SET last_change = last_change + 1 RETURNING last_change AS value";

/// A write transaction on one organisation's rows.
#[must_use]
pub struct Change {
    rows: OrgStore,
    /// Marks the rows that this change writes. It is above the number of every change that had ended when this began.
    pub(crate) number: i64,
    entries: Vec<(ChangeKind, Batch)>,
    _permit: ChangePermit,
}

impl Store {
    /// Begins a change beside which no other change to the organisation runs.
    pub async fn change(&self, org: &OrgId) -> Result<Change> {
        self.begin_change(org, true).await
    }

    /// Begins a change that adds a session. Only other changes to single sessions run beside it.
    pub async fn change_for_new_session(&self, org: &OrgId) -> Result<Change> {
        self.begin_change(org, false).await
    }

    /// Begins a change to one session and what belongs to it. Only changes to other sessions run beside it. Returns
    /// `None` if the organisation has no such session.
    pub async fn change_session(&self, org: &OrgId, id: &str) -> Result<Option<(Change, SessionRow)>> {
        let mut change = self.begin_change(org, false).await?;
        Ok(change.lock_session(id).await?.map(|row| (change, row)))
    }

    async fn begin_change(&self, org: &OrgId, is_exclusive: bool) -> Result<Change> {
        // A lock on the organisation's row would not do, since shared holders could keep a change of policy out for ever.
        const EXCLUSIVE: &str = "SELECT nextval('row_numbers') AS value FROM pg_advisory_xact_lock($1)";
        const SHARED: &str = "SELECT nextval('row_numbers') AS value FROM pg_advisory_xact_lock_shared($1)";
        let _permit = within(PATIENCE, self.permits.acquire(org, is_exclusive)).await?;
        let mut conn = self.main.write().await?;
        let number = if conn.is_postgres() {
            conn.one(if is_exclusive { EXCLUSIVE } else { SHARED }, args![lock_key(org.as_str())]).await?
        } else {
            conn.one(NEXT_OF_INSTALLATION, &[]).await?
        };
        Ok(Change { rows: OrgStore { conn, org: org.clone() }, number, entries: Vec::new(), _permit })
    }

    /// Whether the database has never had an organisation.
    pub async fn is_unused(&self) -> Result<bool> {
        self.main.read().await?.is_unused().await
    }
}

impl Change {
    /// Commits the change together with the log entry that replicas follow and the audit record that reviewers read.
    /// There is no other way to commit.
    ///
    /// Returns the change's records. They reach the trail through the outbox even if the caller drops them.
    pub async fn commit(mut self, subject: ChangeKind, record: Record<'_>) -> Result<Vec<Batch>> {
        self.also(&self.org.clone(), subject, record);
        let Self { rows: OrgStore { mut conn, .. }, entries, _permit, .. } = self;
        for (subject, record) in &entries {
            conn.log_with_record(subject, record).await?;
        }
        conn.commit().await?;
        Ok(entries.into_iter().map(|(_, record)| record).collect())
    }

    /// Adds a log entry and an audit record for a further effect of this change, perhaps on another organisation.
    pub fn also(&mut self, org: &OrgId, subject: ChangeKind, record: Record<'_>) {
        self.entries.push((subject, Batch::new(org.clone()).with(&record)));
    }

    /// Waits until no other change holds the lock called `name`, and holds it to the end of this one.
    pub(crate) async fn lock(&mut self, name: &str) -> Result<()> {
        if self.conn.is_postgres() {
            self.conn.execute("SELECT 1 FROM pg_advisory_xact_lock($1)", args![lock_key(name)]).await?;
        }
        Ok(())
    }
}

impl Conn {
    pub(crate) async fn is_unused(&mut self) -> Result<bool> {
        Ok(self.one::<i64>("SELECT last_change AS value FROM installation", &[]).await? == 0)
    }

    /// Moves the counters past every number in `tables`, which a backup has filled. A backup holds no sequence.
    pub(crate) async fn number_after(&mut self, tables: &[Table]) -> Result<()> {
        const SEQUENCES: &str = "SELECT setval('row_numbers', last_change), setval('log_numbers', (SELECT MAX(number) FROM change_log)) FROM installation";
        let is_of_log = |table: &Table| matches!(table.name.as_str(), "change_log" | "outbox");
        for table in tables.iter().filter(|table| !table.is_of_trail && !is_of_log(table)) {
            for column in table.names().into_iter().filter(|name| name.ends_with("number")) {
                let highest = format!("(SELECT MAX({column}) FROM {})", table.name);
                let sql =
                    format!("UPDATE installation SET last_change = {highest} WHERE last_change < {highest}");
                self.rows(sqlx::AssertSqlSafe(sql), &[]).await?;
            }
        }
        if self.is_postgres() {
            self.execute(SEQUENCES, &[]).await?;
        }
        Ok(())
    }
}

/// Two names that share a key only take turns.
fn lock_key(name: &str) -> i64 {
    i64::from_le_bytes(TokenHash::of(name.as_bytes()).as_bytes().first_chunk().copied().unwrap_or_default())
}

impl Deref for Change {
    type Target = OrgStore;

    fn deref(&self) -> &OrgStore {
        &self.rows
    }
}

impl DerefMut for Change {
    fn deref_mut(&mut self) -> &mut OrgStore {
        &mut self.rows
    }
}
