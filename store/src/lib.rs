//! Stores Lockkeeper's data in SQLite or PostgreSQL, with each query written once, and seals the secret values.
//!
//! An organisation's rows are read through an [`OrgStore`] and written through a [`Change`], which commits only
//! together with its audit record.

mod backup;
mod change;
mod engine;
mod keyring;
mod org_snapshot;
mod tables;
mod token;
mod trail;

use std::sync::atomic::AtomicBool;

use lockkeeper_policy::OrgId;

pub use backup::BackupHead;
pub use change::Change;
pub use change::log::{ChangeEntry, ChangeKind};
pub use engine::damage::Damage;
pub use engine::open::Location;
pub use hex::encode as hex;
pub use keyring::{Keyring, KeyringError, SealContext, Sealed, is_same_secret};
pub use org_snapshot::OrgSnapshot;
pub use tables::addresses::AddressRow;
pub use tables::authorities::AuthorityRow;
pub use tables::calls::{CallContent, CallProgress, CallRow, HeldFacts, PendingCalls, ServerFacts};
pub use tables::catalogues::ToolVersion;
pub use tables::connections::{Account, ConnectionRow, StoredTokens};
pub use tables::connectors::ConnectorRow;
pub use tables::console_sessions::{ConsoleIdentity, ConsoleSessionRow, console_session_name};
pub use tables::deliveries::DeliveryRow;
pub use tables::files::{FileChunk, FileGrowth};
pub use tables::keys::{KeyRow, PersonTokenRow};
pub use tables::lists::ListHead;
pub use tables::master_keys::MasterKeys;
pub use tables::oauth_states::OAuthStateRow;
pub use tables::orgs::{OrgRow, OrgSettings};
pub use tables::policies::{PolicyHead, PolicyRow};
pub use tables::replicas::ReplicaRow;
pub use tables::secrets::{SealedSecret, SecretRow};
pub use tables::sessions::{Dependants, DueSession, SessionKey, SessionRow};
pub use tables::submissions::SubmissionRow;
pub use tables::usage::{DailyUsage, SessionUsage, USAGE_ROWS_AT_ONCE, Usage, UsageQuery, UsageRow, day_of};
pub use tables::webhooks::WebhookRow;
pub use token::{Token, TokenHash, random, random_id, sha256_hex};
pub use trail::batch::{Batch, Term, hour_of};
pub use trail::chains::{ChainRow, Checkpoint};
pub use trail::refused_targets::{MOST_REFUSED_TARGETS, RefusalCount, RefusedTarget};
pub use trail::rounds::{ORGS_IN_A_ROUND, SignedStretch, WatchedStretch};
pub use trail::totals::{Dimension, MoreTotals, Totals};
pub use trail::{BatchQuery, StoredBatch, TrailChange, ends_group};

use self::engine::db::{self, Conn, Db};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    // The message omits the line number in PostgreSQL's own source, which a user would take for a line
    // of a settings file.
    #[error("the database failed: {}", .0.as_database_error().map_or(.0.to_string(), |error| error.message().into()))]
    Sql(sqlx::Error),
    #[error(
        "the database is behind a pooler that shares each session among connections; at PgBouncer set \
         pool_mode = session for this database, or have database_url name PostgreSQL itself"
    )]
    SharedSessions,
    #[error(
        "the database has not proved its name by TLS ({0}); in database_url, add sslrootcert=FILE for a private \
         authority, use the host name that its certificate has, or add sslmode=disable where nobody else can reach \
         the network"
    )]
    Unverified(String),
    #[error("the database cannot be brought to this version's format: {0}")]
    Migrate(sqlx::migrate::MigrateError),
    #[error("a newer Lockkeeper has upgraded it; run that version, or restore a backup from before")]
    Newer,
    #[error("{0}")]
    Backup(String),
    #[error(transparent)]
    File(#[from] std::io::Error),
    #[error("a stored value cannot be read: {0}")]
    Unreadable(String),
    #[error(transparent)]
    Damaged(Box<Damage>),
    #[error("retention has pruned records while they were being exported")]
    Pruned,
    #[error(transparent)]
    Keyring(#[from] KeyringError),
}

/// This is written by hand because `#[from]` would make the cause a `source`, and the cause would then be printed again
/// after the message that already includes it.
impl From<sqlx::Error> for StoreError {
    fn from(error: sqlx::Error) -> Self {
        Self::Sql(error)
    }
}

impl StoreError {
    pub fn timed_out() -> Self {
        Self::Sql(sqlx::Error::Io(std::io::ErrorKind::TimedOut.into()))
    }
}

impl From<serde_json::Error> for StoreError {
    fn from(error: serde_json::Error) -> Self {
        Self::Unreadable(error.to_string())
    }
}

pub type Result<T> = std::result::Result<T, StoreError>;

/// A handle to the database. Its own methods serve the work that spans organisations: the operator's requests,
/// authentication and the replica's background jobs.
pub struct Store {
    main: Db,
    /// The trail's database. On PostgreSQL it is the same database as `main`, with a connection pool of its own.
    trail: Db,
    /// A connection to the trail's database that no reader of the trail can occupy. Replicas' leases are renewed,
    /// read and deleted through it. On SQLite it is the trail's writer connection.
    lease: Db,
    permits: change::permits::ChangePermits,
    /// Deleted rows may still be in SQLite's write-ahead log.
    owes_erasure: AtomicBool,
}

/// The store as one organisation sees it. Looking up an id from another organisation gives `None`, just as an id that
/// never existed does.
pub struct OrgStore {
    conn: Conn,
    org: OrgId,
}

impl Store {
    pub async fn of(&self, org: &OrgId) -> Result<OrgStore> {
        Ok(OrgStore { conn: self.main.read().await?, org: org.clone() })
    }

    /// Begins a transaction with no log entry or audit record, for rows that replicas do not follow and reviewers need
    /// not read. The caller must commit it.
    async fn write(&self, org: &OrgId) -> Result<OrgStore> {
        Ok(OrgStore { conn: self.main.write().await?, org: org.clone() })
    }

    /// Runs and commits one statement, and returns its rows.
    async fn write_one(&self, sql: &'static str, args: &[db::Arg<'_>]) -> Result<Vec<db::Row>> {
        self.main.write_at_once().await?.rows(sql, args).await
    }

    /// Runs and commits one statement with a long time limit, since it may have many rows to delete.
    async fn prune(&self, sql: &'static str, args: &[db::Arg<'_>]) -> Result<()> {
        self.main.write_at_once().await?.patiently().await?.execute(sql, args).await
    }
}

impl OrgStore {
    pub fn id(&self) -> &OrgId {
        &self.org
    }
}

/// A row, preceded by the number that orders it in its list.
pub struct Numbered<T>(pub i64, pub T);

/// One page of a list of sessions.
#[derive(Debug, Clone, Copy)]
pub struct PageWindow<'a> {
    /// The id of the last item on the previous page.
    pub after: Option<&'a str>,
    pub limit: u32,
}
