//! Stores sessions.

use jiff::Timestamp;
use lockkeeper_policy::{Actor, ActorKind, AuthorityId, OrgId, SessionId, SessionSpec, SessionState};
use sqlx::AssertSqlSafe;

use crate::{
    Change, Damage, OrgStore, PageWindow, Result, Store, TokenHash, Usage,
    engine::db::{FORMAT, FromRow, Row, args},
    random,
};

#[derive(Debug, Clone)]
pub struct SessionRow {
    pub id: SessionId,
    pub org: OrgId,
    pub state: SessionState,
    pub spec: SessionSpec,
    pub authority: AuthorityId,
    pub sandbox_hash: TokenHash,
    pub worker_hash: TokenHash,
    pub created_at: Timestamp,
    /// When the session was last seen in use, or was resumed.
    pub active_at: Timestamp,
    pub ended_at: Option<Timestamp>,
    pub usage: Usage,
    /// The stored row cannot be read, so this value stands in for it as an ended session with no grants.
    pub is_damaged: bool,
}

/// How a client names a session.
#[derive(Clone, PartialEq, Eq, Hash)]
pub enum SessionKey {
    Id(SessionId),
    /// The hash of its worker token.
    Worker(TokenHash),
}

/// A session that may be due to rest or end.
pub struct DueSession {
    pub row: SessionRow,
    due_at: i64,
}

/// What a session has beside its own row.
pub struct Dependants {
    pub has_waiting_calls: bool,
    pub has_files: bool,
    pub has_addresses: bool,
}

impl Store {
    /// Returns those of the named sessions that exist, in any organisation.
    pub async fn sessions_named(&self, keys: &[SessionKey]) -> Result<Vec<SessionRow>> {
        let mut ids = Vec::new();
        let mut workers = Vec::new();
        for key in keys {
            match key {
                SessionKey::Id(id) => ids.push(*args![id.as_str()]),
                SessionKey::Worker(hash) => workers.push(*args![hash]),
            }
        }
        let mut conn = self.main.read().await?;
        let mut rows = conn.for_rows("SELECT * FROM sessions WHERE id IN (VALUES {})", &ids).await?;
        rows.extend(
            conn.for_rows("SELECT * FROM sessions WHERE worker_hash IN (VALUES {})", &workers).await?,
        );
        rows.iter().map(Row::read).collect()
    }

    /// Returns up to `limit` sessions whose time has come, and as many that a change has made due. So one
    /// organisation's change of policy delays no other's expiry.
    pub async fn due_sessions(&self, now: Timestamp, limit: u32) -> Result<Vec<DueSession>> {
        const SQL: &str = "SELECT * FROM (SELECT * FROM sessions WHERE due_at BETWEEN 1 AND $1 ORDER BY due_at LIMIT $2) AS timed
            UNION ALL SELECT * FROM (SELECT * FROM sessions WHERE due_at <= 0 ORDER BY due_at DESC LIMIT $2) AS changed";
        let rows = self.main.read().await?.rows(SQL, args![now, limit]).await?;
        rows.iter().map(|row| Ok(DueSession { row: row.read()?, due_at: row.get("due_at")? })).collect()
    }

    /// Sets the time at which each session is next due, unless a change has made it due anew or holds its row.
    pub async fn postpone_sessions(&self, sessions: &[(DueSession, Timestamp)]) -> Result<()> {
        let mut conn = self.main.write_at_once().await?;
        let sql = format!(
            "WITH later (later_id, was_due_at, until) AS (VALUES {{}}) UPDATE sessions SET due_at = until FROM later
             WHERE id = later_id AND due_at = was_due_at AND id IN (SELECT id FROM sessions WHERE id IN (SELECT later_id FROM later) {})",
            conn.row_lock("FOR NO KEY UPDATE SKIP LOCKED")
        );
        let rows =
            sessions.iter().map(|(session, until)| *args![session.row.id.as_str(), session.due_at, *until]);
        conn.for_rows(&sql, &Vec::from_iter(rows)).await.map(drop)
    }

    /// Finds a session in any organisation. The operator needs this, since an address is bound to a session without
    /// naming the organisation.
    pub async fn find_session(&self, id: &str) -> Result<Option<SessionRow>> {
        self.main.read().await?.optional("SELECT * FROM sessions WHERE id = $1", args![id]).await
    }

    pub async fn prune_sessions(&self, ended_before: Timestamp) -> Result<()> {
        // A session stays for as long as any of its calls or files counts towards the quota.
        const SQL: &str = "DELETE FROM sessions WHERE ended_at < $1
            AND NOT EXISTS (SELECT 1 FROM calls WHERE session = sessions.id AND due_at IS NOT NULL)
            AND NOT EXISTS (SELECT 1 FROM files WHERE session = sessions.id)";
        self.prune(SQL, args![ended_before]).await
    }
}

impl OrgStore {
    pub async fn session(&mut self, id: &str) -> Result<Option<SessionRow>> {
        self.conn.optional("SELECT * FROM sessions WHERE org = $1 AND id = $2", args![&self.org, id]).await
    }

    /// Returns a page of the organisation's sessions, newest first.
    pub async fn sessions(
        &mut self,
        state: Option<SessionState>,
        window: PageWindow<'_>,
    ) -> Result<Vec<SessionRow>> {
        const SQL: &str = "SELECT * FROM sessions WHERE org = $1 AND state = COALESCE($2, state)
                           AND number < COALESCE((SELECT number FROM sessions WHERE org = $1 AND id = $3), $4)
                           ORDER BY number DESC LIMIT $5";
        let state = state.map(SessionState::as_str);
        self.conn.all(SQL, args![&self.org, state, window.after, i64::MAX, window.limit]).await
    }

    pub async fn count_active_sessions(&mut self) -> Result<i64> {
        const SQL: &str = "SELECT COUNT(*) AS value FROM sessions WHERE org = $1 AND state = 'active'";
        self.conn.one(SQL, args![&self.org]).await
    }
}

impl Change {
    pub(crate) async fn lock_session(&mut self, id: &str) -> Result<Option<SessionRow>> {
        let OrgStore { conn, org } = &mut **self;
        let sql = format!(
            "SELECT * FROM sessions WHERE org = $1 AND id = $2 {}",
            conn.row_lock("FOR NO KEY UPDATE")
        );
        conn.rows(AssertSqlSafe(sql), args![&*org, id]).await?.first().map(Row::read).transpose()
    }

    /// Has the janitor look at all of the organisation's sessions again, since their lifetimes have changed.
    pub async fn make_sessions_due(&mut self) -> Result<()> {
        const SQL: &str = "UPDATE sessions SET due_at = $2 WHERE org = $1 AND state IN ('active', 'resting')";
        let due_at = -self.number;
        let OrgStore { conn, org } = &mut **self;
        conn.patiently().await?.execute(SQL, args![&*org, due_at]).await
    }

    pub async fn insert_session(&mut self, row: &SessionRow) -> Result<()> {
        const SQL: &str = "INSERT INTO sessions
                           (org, id, number, state, format, spec, sandbox_hash, worker_hash, created_at, active_at, authority, due_at)
                           VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $9, $10, 0)";
        let number = self.number;
        let OrgStore { conn, org } = &mut **self;
        let id = row.id.as_str();
        let state = row.state.as_str();
        let spec = serde_json::to_string(&row.spec)?;
        let sandbox = row.sandbox_hash.as_bytes();
        let worker = row.worker_hash.as_bytes();
        conn.execute(
            SQL,
            args![
                &*org,
                id,
                number,
                state,
                FORMAT,
                &spec,
                sandbox,
                worker,
                row.created_at,
                row.authority.as_str()
            ],
        )
        .await
    }

    /// Writes the session's state, spec, `active_at` and `ended_at`.
    pub async fn update_session(&mut self, row: &SessionRow) -> Result<Dependants> {
        const SQL: &str = "UPDATE sessions SET state = $3, format = $4, spec = $5, active_at = $6, ended_at = $7, due_at = $8
            WHERE org = $1 AND id = $2 RETURNING
            (SELECT COUNT(*) FROM calls WHERE org = $1 AND status IN ('pending_approval', 'approved') AND session = $2) AS waiting,
            (SELECT COUNT(*) FROM files WHERE session = $2) AS files,
            (SELECT COUNT(*) FROM addresses WHERE session = $2) AS addresses";
        let due_at = row.ended_at.is_none().then_some(-self.number);
        let OrgStore { conn, org } = &mut **self;
        let id = row.id.as_str();
        let state = row.state.as_str();
        let spec = serde_json::to_string(&row.spec)?;
        conn.one(SQL, args![&*org, id, state, FORMAT, &spec, row.active_at, row.ended_at, due_at]).await
    }
}

impl FromRow for Dependants {
    fn from_row(row: &Row) -> Result<Self> {
        Ok(Self {
            has_waiting_calls: row.count("waiting")? > 0,
            has_files: row.count("files")? > 0,
            has_addresses: row.count("addresses")? > 0,
        })
    }
}

impl FromRow for SessionRow {
    fn from_row(row: &Row) -> Result<Self> {
        read(row).or_else(|error| {
            Damage::of(row, ("sessions", "id"), error);
            stand_in(row)
        })
    }
}

fn read(row: &Row) -> Result<SessionRow> {
    Ok(SessionRow {
        id: row.id("id")?,
        org: row.id("org")?,
        state: row.parsed("state")?,
        spec: row.json("spec")?,
        authority: row.id("authority")?,
        sandbox_hash: TokenHash::stored(row.get("sandbox_hash")?)?,
        worker_hash: TokenHash::stored(row.get("worker_hash")?)?,
        created_at: row.time("created_at")?,
        active_at: row.time("active_at")?,
        ended_at: row.optional_time("ended_at")?,
        usage: Usage::from_row(row)?,
        is_damaged: false,
    })
}

fn stand_in(row: &Row) -> Result<SessionRow> {
    let hash = |column| {
        row.get(column).and_then(TokenHash::stored).unwrap_or_else(|_| TokenHash::of(&random::<32>()))
    };
    let spec = SessionSpec {
        private: true,
        ..SessionSpec::bare(Actor { kind: ActorKind::Agent, id: "unreadable".into() })
    };
    Ok(SessionRow {
        id: row.id("id")?,
        org: row.id("org")?,
        state: SessionState::Ended,
        spec,
        authority: String::new().into(),
        sandbox_hash: hash("sandbox_hash"),
        worker_hash: hash("worker_hash"),
        created_at: row.time("created_at").unwrap_or_default(),
        active_at: row.time("active_at").unwrap_or_default(),
        ended_at: row.optional_time("ended_at").unwrap_or_default(),
        usage: Usage::from_row(row).unwrap_or_default(),
        is_damaged: true,
    })
}
