//! Stores the tool calls that must outlast a request or a replica, and the cards about sandboxes' traffic.
//!
//! A call's status changes only inside a [`Change`], so reading the status there and then writing it is atomic.

use jiff::Timestamp;
use lockkeeper_policy::{
    CallCode, CallFacts, CallId, ConnectionId, ConnectorId, ContentFacts, OrgId, SessionId,
};
use serde::{Deserialize, Serialize};

use crate::{
    Change, Numbered, OrgStore, Result, Sealed, Store, TokenHash,
    engine::{
        damage::{RowSource, readable},
        db::{FORMAT, FromRow, Row, args},
    },
};

#[derive(Debug, Clone)]
pub struct CallRow {
    pub id: CallId,
    pub org: OrgId,
    pub session: SessionId,
    /// The person who was asked to approve the call.
    pub person: Option<String>,
    /// The connection that the call uses, or the connector's id if the credential is the organisation's.
    pub connection: Option<ConnectionId>,
    /// The hash of the call's `Idempotency-Key`, and the hash of the request. The second is sealed, so that it cannot
    /// be used to guess the request.
    pub key: Option<(TokenHash, Sealed)>,
    pub progress: CallProgress,
    pub created_at: Timestamp,
    /// The call's next deadline. A waiting call's approval card expires then, a running call's lease lapses, and an
    /// ended call's content is deleted.
    pub due_at: Option<Timestamp>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct CallProgress {
    pub facts: CallFacts,
    pub connector: Option<String>,
    pub rule: Option<String>,
    pub code: Option<CallCode>,
    /// Once this is true, the call may have been sent.
    pub is_claimed: bool,
    pub server: Option<ServerFacts>,
    /// The handles of files that were copied for the call's approval card. They are deleted when the call ends.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub own_files: Vec<String>,
    /// Set if the row is not a tool call's, but that of a card about a sandbox's traffic.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub held: Option<HeldFacts>,
}

impl CallProgress {
    pub fn new(facts: CallFacts) -> Self {
        let (connector, rule, code, server, own_files, held) = Default::default();
        Self { facts, connector, rule, code, is_claimed: false, server, own_files, held }
    }
}

/// The extra facts in the audit records of a card about a sandbox's request, or about a host.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HeldFacts {
    pub host: String,
    pub port: u16,
    /// The method and the redacted path. A card about a host has neither.
    pub method: Option<String>,
    pub path: Option<String>,
    pub content: Option<ContentFacts>,
}

/// The extra facts in the audit records of a call to an MCP server.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ServerFacts {
    pub host: String,
    pub port: u16,
    /// The call was let through only because of `report_only`.
    pub is_waived: bool,
    /// The server echoed the credential that it was sent.
    pub has_echoed: bool,
}

/// The parts of a call that are deleted after the retention time.
#[derive(Debug, Default)]
pub struct CallContent {
    pub frozen: Option<Sealed>,
    pub ending: Option<Sealed>,
}

/// Selects among the calls that are waiting for approval.
#[derive(Debug, Clone, Copy)]
pub enum PendingCalls<'a> {
    /// These include the session's approved requests that have not been sent.
    InSession(&'a SessionId),
    OnConnection(&'a ConnectionId),
    OnConnector(&'a ConnectorId),
}

macro_rules! select {
    ($rest:literal) => {
        concat!(
            "SELECT id, org, session, number, person, connection, key_hash, request_hash, format, progress, created_at, due_at FROM calls ",
            $rest
        )
    };
}

impl Store {
    /// Stores a call that is under way, before anything has been decided about it. Returns false if the call is already
    /// stored, or if another call has its idempotency key.
    pub async fn open_call(&self, row: &CallRow) -> Result<bool> {
        let mut rows = self.write(&row.org).await?;
        let is_new = rows.insert_call(row).await?;
        rows.conn.commit().await.map(|()| is_new)
    }

    /// Extends a running call's lease. Returns false if the call is no longer running.
    pub async fn renew_call(&self, id: &CallId, until: Timestamp) -> Result<bool> {
        const SQL: &str = "UPDATE calls SET due_at = $2 WHERE id = $1 AND status = 'running' RETURNING id";
        Ok(!self.write_one(SQL, args![id.as_str(), until]).await?.is_empty())
    }

    /// Returns a batch of the calls that are due, from all organisations. Rows that cannot be read are skipped, so that
    /// no number of them holds up the other calls.
    pub async fn due_calls(&self, now: Timestamp) -> Result<Vec<CallRow>> {
        const AT_ONCE: usize = 500;
        const SQL: &str = select!("WHERE due_at <= $1 ORDER BY due_at, id LIMIT $2 OFFSET $3");
        let mut conn = self.main.read().await?;
        let mut due = Vec::new();
        for skipped in (0_u64..).step_by(AT_ONCE) {
            let rows = conn.rows(SQL, args![now, AT_ONCE as u64, skipped]).await?;
            due.extend(readable(&rows));
            if rows.len() < AT_ONCE || due.len() >= AT_ONCE {
                break;
            }
        }
        Ok(due)
    }

    /// Deletes the content of each call in `ids` that has ended and is due. The rows stay, so that a request which
    /// repeats an idempotency key still sends nothing.
    pub async fn erase_calls(&self, org: &OrgId, ids: &[&CallId], now: Timestamp) -> Result<()> {
        const DUE: &str = "SELECT size AS value FROM calls WHERE org = $1 AND id = $2 AND due_at <= $3 AND status NOT IN ('running', 'pending_approval', 'approved')";
        const ERASE: &str = "UPDATE calls SET frozen = NULL, ending = NULL, size = 0, due_at = NULL WHERE org = $1 AND id = $2";
        let mut rows = self.write(org).await?;
        rows.count_stored(0).await?;
        for id in ids {
            if let Some(size) = rows.conn.optional::<i64>(DUE, args![org, id.as_str(), now]).await? {
                rows.conn.execute(ERASE, args![org, id.as_str()]).await?;
                rows.count_stored(-size).await?;
            }
        }
        rows.conn.commit().await
    }
}

impl OrgStore {
    pub async fn call(&mut self, id: &str) -> Result<Option<CallRow>> {
        self.conn.optional(select!("WHERE org = $1 AND id = $2"), args![&self.org, id]).await
    }

    pub async fn call_by_key(&mut self, session: &SessionId, key: &TokenHash) -> Result<Option<CallRow>> {
        self.conn
            .optional(
                select!("WHERE org = $1 AND session = $2 AND key_hash = $3"),
                args![&self.org, session.as_str(), key],
            )
            .await
    }

    pub async fn call_content(&mut self, id: &CallId) -> Result<CallContent> {
        const SQL: &str = "SELECT frozen, ending FROM calls WHERE org = $1 AND id = $2";
        Ok(self.conn.optional(SQL, args![&self.org, id.as_str()]).await?.unwrap_or_default())
    }

    pub async fn waiting_calls(&mut self, which: PendingCalls<'_>) -> Result<Vec<CallRow>> {
        let (sql, id) = match which {
            PendingCalls::InSession(id) => (
                select!("WHERE org = $1 AND status IN ('pending_approval', 'approved') AND session = $2"),
                id.as_str(),
            ),
            PendingCalls::OnConnection(id) => {
                (select!("WHERE org = $1 AND status = 'pending_approval' AND connection = $2"), id.as_str())
            }
            PendingCalls::OnConnector(id) => (
                select!(
                    "WHERE org = $1 AND status = 'pending_approval' AND (connection = $2 OR connection IN (SELECT id FROM connections WHERE connector = $2))"
                ),
                id.as_str(),
            ),
        };
        self.conn.all(sql, args![&self.org, id]).await
    }

    /// Returns the calls that are waiting for `person`'s approval and are numbered above `after`, oldest first.
    pub async fn calls_waiting_for(
        &mut self,
        person: &str,
        now: Timestamp,
        after: i64,
        limit: u32,
    ) -> Result<Vec<Numbered<CallRow>>> {
        const SQL: &str = select!(
            "WHERE org = $1 AND person = $2 AND status = 'pending_approval' AND due_at > $3 AND number > $4 ORDER BY number LIMIT $5"
        );
        self.conn.all(SQL, args![&self.org, person, now, after, limit]).await
    }

    pub async fn has_unfinished_calls(&mut self, session: &SessionId) -> Result<bool> {
        const SQL: &str = "SELECT COUNT(*) AS value FROM calls WHERE org = $1 AND status IN ('pending_approval', 'approved', 'running') AND session = $2";
        Ok(self.conn.one::<i64>(SQL, args![&self.org, session.as_str()]).await? > 0)
    }

    async fn insert_call(&mut self, row: &CallRow) -> Result<bool> {
        const SQL: &str = "INSERT INTO calls (org, id, session, key_hash, request_hash, status, format, progress, size, created_at, due_at)
            VALUES ($1, $2, $3, $4, $5, $6, $7, $8, 0, $9, $10) ON CONFLICT DO NOTHING RETURNING id";
        let (key, request) = row.key.clone().unzip();
        let progress = serde_json::to_string(&row.progress)?;
        let id = row.id.as_str();
        let session = row.session.as_str();
        let status = row.progress.facts.outcome.as_str();
        let values = args![
            &self.org,
            id,
            session,
            key.as_ref(),
            request.as_ref(),
            status,
            FORMAT,
            &progress,
            row.created_at,
            row.due_at
        ];
        Ok(!self.conn.rows(SQL, values).await?.is_empty())
    }
}

impl Change {
    /// Returns the call if it is due and has not ended. This locks the call's row, because a lease is
    /// renewed outside any change.
    pub async fn overdue_call(&mut self, id: &CallId, now: Timestamp) -> Result<Option<CallRow>> {
        const LOCK: &str = "UPDATE calls SET due_at = due_at
            WHERE org = $1 AND id = $2 AND due_at <= $3 AND status IN ('running', 'pending_approval', 'approved') RETURNING id";
        let OrgStore { conn, org } = &mut **self;
        if conn.rows(LOCK, args![&*org, id.as_str(), now]).await?.is_empty() {
            Ok(None)
        } else {
            self.call(id.as_str()).await
        }
    }

    /// Stores the call, with any `content` that it has gained. Returns the bytes that the organisation now stores.
    pub async fn put_call(&mut self, row: &CallRow, content: &CallContent) -> Result<u64> {
        const SQL: &str = "UPDATE calls SET number = COALESCE(number, (SELECT COALESCE(MAX(number), 0) + $3 FROM calls WHERE org = $1 AND person = $4)), person = $4, connection = $5, status = $6, format = $7, progress = $8,
                frozen = COALESCE($9, frozen), ending = COALESCE($10, ending), size = size + $11, due_at = $12
            WHERE org = $1 AND id = $2";
        let CallContent { frozen, ending } = content;
        let size: usize = frozen.iter().chain(ending).map(|sealed| sealed.as_bytes().len()).sum();
        let stored = self.count_stored(size as i64).await?;
        self.insert_call(row).await?;

        let next = row.person.as_ref().map(|_| 1_i64);
        let OrgStore { conn, org } = &mut **self;
        let mut progress = row.progress.clone();
        // The row stays after the call has stopped counting towards the quota, so drop these lists. The trail has them.
        if progress.facts.outcome.is_final() {
            (progress.facts.recipients, progress.facts.attachments) = Default::default();
        }
        let status = progress.facts.outcome.as_str();
        let progress = serde_json::to_string(&progress)?;
        let person = row.person.as_ref();
        let connection = row.connection.as_ref().map(ConnectionId::as_str);
        let values = args![
            &*org,
            row.id.as_str(),
            next,
            person,
            connection,
            status,
            FORMAT,
            &progress,
            frozen.as_ref(),
            ending.as_ref(),
            size as u64,
            row.due_at
        ];
        conn.execute(SQL, values).await.map(|()| stored)
    }

    /// Detaches the idempotency key from the call, so that the key can be used again. The call's row stays.
    pub async fn free_key(&mut self, id: &CallId) -> Result<()> {
        const SQL: &str = "UPDATE calls SET key_hash = NULL, request_hash = NULL WHERE org = $1 AND id = $2";
        let OrgStore { conn, org } = &mut **self;
        conn.execute(SQL, args![&*org, id.as_str()]).await
    }
}

impl FromRow for CallRow {
    const SOURCE: Option<RowSource> = Some(("calls", "id"));

    fn from_row(row: &Row) -> Result<Self> {
        let key = row.get::<Option<Vec<u8>>>("key_hash")?.map(TokenHash::stored).transpose()?;
        Ok(Self {
            id: row.id("id")?,
            org: row.id("org")?,
            session: row.id("session")?,
            person: row.get("person")?,
            connection: row.get::<Option<String>>("connection")?.map(ConnectionId::from),
            key: key.zip(row.sealed("request_hash")?),
            progress: row.json("progress")?,
            created_at: row.time("created_at")?,
            due_at: row.optional_time("due_at")?,
        })
    }
}

impl FromRow for CallContent {
    fn from_row(row: &Row) -> Result<Self> {
        Ok(Self { frozen: row.sealed("frozen")?, ending: row.sealed("ending")? })
    }
}
