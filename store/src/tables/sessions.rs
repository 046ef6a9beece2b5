//! Stores sessions.

use jiff::Timestamp;
use lockkeeper_policy::{Actor, ActorKind, AuthorityId, OrgId, SessionId, SessionSpec, SessionState};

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

impl Store {
    /// Returns a page of all organisations' sessions in order of id, except those that ended before `ended_since`.
    pub async fn current_sessions(
        &self,
        ended_since: Timestamp,
        window: PageWindow<'_>,
    ) -> Result<Vec<SessionRow>> {
        const SQL: &str = "SELECT * FROM sessions WHERE id > $1 AND (ended_at IS NULL OR ended_at >= $2) ORDER BY id LIMIT $3";
        self.main.read().await?.all(SQL, args![window.after.unwrap_or(""), ended_since, window.limit]).await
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
    pub async fn insert_session(&mut self, row: &SessionRow) -> Result<()> {
        const SQL: &str = "INSERT INTO sessions
                           (org, id, number, state, format, spec, sandbox_hash, worker_hash, created_at, active_at, authority)
                           VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $9, $10)";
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
    pub async fn update_session(&mut self, row: &SessionRow) -> Result<()> {
        const SQL: &str =
            "UPDATE sessions SET state = $3, format = $4, spec = $5, active_at = $6, ended_at = $7
                           WHERE org = $1 AND id = $2";
        let OrgStore { conn, org } = &mut **self;
        let id = row.id.as_str();
        let state = row.state.as_str();
        let spec = serde_json::to_string(&row.spec)?;
        conn.execute(SQL, args![&*org, id, state, FORMAT, &spec, row.active_at, row.ended_at]).await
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
