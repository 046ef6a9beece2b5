//! Gives SQLite and PostgreSQL one interface for connections, statements and rows.

use std::{str::FromStr, sync::Arc, time::Duration};

use jiff::Timestamp;
use lockkeeper_policy::OrgId;
use serde::de::DeserializeOwned;
use sqlx::{
    AssertSqlSafe, Decode, Postgres, Row as _, SqlSafeStr, Sqlite, SqlitePool, Transaction, Type,
    pool::PoolConnection, postgres::PgRow, sqlite::SqliteRow,
};

use super::{
    arrays,
    damage::RowSource,
    postgres::{PgPool, PooledPgConn},
};
use crate::{Numbered, Result, Sealed, StoreError};

/// The version of every JSON document and batch that this release writes.
pub(crate) const FORMAT: i64 = 1;
/// The most rows that [`Conn::for_rows`] puts in one statement on SQLite. Each number of rows makes a different
/// statement there, and a small limit lets the statement cache hold them all.
pub(crate) const ROWS_AT_ONCE: usize = 24;
const ROWS_IN_ARRAYS: usize = 2048;
pub(crate) const STATEMENTS_KEPT: usize = 300;
/// The longest wait for a connection, and on SQLite for the database's lock.
pub(crate) const LONGEST_WAIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) enum Db {
    /// Writers queue for the one connection of `writer`, which is fairer than SQLite's busy loop.
    Sqlite {
        readers: SqlitePool,
        writer: SqlitePool,
    },
    Postgres(Arc<PgPool>),
}

pub(crate) enum Conn {
    Sqlite(PoolConnection<Sqlite>),
    SqliteTransaction(Transaction<'static, Sqlite>),
    Postgres(Box<PooledPgConn>),
}

impl Db {
    pub async fn read(&self) -> Result<Conn> {
        Ok(match self {
            Self::Sqlite { readers, .. } => Conn::Sqlite(readers.acquire().await?),
            Self::Postgres(pool) => Conn::Postgres(Box::new(pool.lend().await?)),
        })
    }

    /// Returns a connection on which each statement commits by itself. A process that stalls between
    /// two statements holds no lock.
    pub async fn write_at_once(&self) -> Result<Conn> {
        match self {
            Self::Sqlite { writer, .. } => Ok(Conn::Sqlite(writer.acquire().await?)),
            Self::Postgres(_) => self.read().await,
        }
    }

    /// Begins a transaction, which is rolled back unless it is committed.
    pub async fn write(&self) -> Result<Conn> {
        Ok(match self {
            Self::Sqlite { writer, .. } => {
                Conn::SqliteTransaction(writer.begin_with("BEGIN IMMEDIATE").await?)
            }
            Self::Postgres(pool) => Conn::Postgres(Box::new(pool.lend().await?.begin("BEGIN").await?)),
        })
    }

    /// Begins a transaction that may stay idle for any length of time, as while it waits to read a file.
    pub async fn long_write(&self) -> Result<Conn> {
        self.write().await?.unhurried().await
    }

    /// Begins a read-only transaction that sees the database as it is now, for however long it is held.
    pub async fn snapshot(&self) -> Result<Conn> {
        const BEGIN: &str = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY";
        let mut conn = match self {
            Self::Sqlite { readers, .. } => Conn::SqliteTransaction(readers.begin().await?),
            Self::Postgres(pool) => Conn::Postgres(Box::new(pool.lend().await?.begin(BEGIN).await?)),
        };
        // The snapshot is not taken until the transaction's first read.
        conn.execute("SELECT version FROM _sqlx_migrations", &[]).await?;
        conn.unhurried().await
    }
}

/// A value for a `$1` placeholder. A NULL has a type too, since PostgreSQL needs one.
#[derive(Clone, Copy)]
pub(crate) enum Arg<'a> {
    Text(Option<&'a str>),
    Int(Option<i64>),
    Bytes(Option<&'a [u8]>),
}

macro_rules! args {
    ($($arg:expr),* $(,)?) => { &[$($crate::engine::db::Arg::from($arg)),*] };
}
pub(crate) use args;

macro_rules! arg_from {
    ($($type:ty => |$value:ident| $variant:ident($convert:expr);)+) => {$(
        impl<'a> From<$type> for Arg<'a> {
            fn from(value: $type) -> Self {
                Some(value).into()
            }
        }

        impl<'a> From<Option<$type>> for Arg<'a> {
            fn from(value: Option<$type>) -> Self {
                Self::$variant(value.map(|$value| $convert))
            }
        }
    )+};
}

arg_from! {
    &'a str => |text| Text(text);
    &'a String => |text| Text(text.as_str());
    &'a OrgId => |id| Text(id.as_str());
    &'a [u8] => |bytes| Bytes(bytes);
    &'a Sealed => |sealed| Bytes(sealed.as_bytes());
    &'a crate::TokenHash => |hash| Bytes(hash.as_bytes());
    i64 => |number| Int(number);
    u32 => |number| Int(number.into());
    u64 => |number| Int(number.try_into().unwrap_or(i64::MAX));
    Timestamp => |time| Int(time.as_millisecond());
}

/// PostgreSQL's text cannot hold a NUL, so nothing stored equals text that has one.
pub(super) fn storable(text: &str) -> &str {
    if text.contains('\0') { "\u{1}" } else { text }
}

macro_rules! bound {
    ($sql:expr, $args:expr) => {
        $args.iter().fold(sqlx::query($sql), |query, arg| match *arg {
            Arg::Text(text) => query.bind(text.map(storable)),
            Arg::Int(number) => query.bind(number),
            Arg::Bytes(bytes) => query.bind(bytes),
        })
    };
}

impl Conn {
    pub async fn rows(&mut self, sql: impl SqlSafeStr, args: &[Arg<'_>]) -> Result<Vec<Row>> {
        self.run(sql.into_sql_str(), args).await
    }

    async fn run(&mut self, sql: sqlx::SqlStr, args: &[Arg<'_>]) -> Result<Vec<Row>> {
        let sqlite = match self {
            Self::Sqlite(conn) => &mut **conn,
            Self::SqliteTransaction(conn) => &mut **conn,
            Self::Postgres(conn) => {
                return Ok(conn.rows(bound!(sql, args)).await?.into_iter().map(Row::Postgres).collect());
            }
        };
        Ok(bound!(sql, args).fetch_all(sqlite).await?.into_iter().map(Row::Sqlite).collect())
    }

    /// Lets each further statement on this connection run for up to ten minutes.
    pub async fn patiently(&mut self) -> Result<&mut Self> {
        if let Self::Postgres(conn) = self {
            conn.be_patient().await?;
        }
        Ok(self)
    }

    async fn unhurried(mut self) -> Result<Self> {
        if let Self::Postgres(_) = self.patiently().await? {
            self.execute("SET LOCAL idle_in_transaction_session_timeout = 0", &[]).await?;
        }
        Ok(self)
    }

    pub async fn insert<'a>(&mut self, sql: &str, rows: &[impl AsRef<[Arg<'a>]>]) -> Result<()> {
        self.for_rows(sql, rows).await.map(drop)
    }

    /// Runs `sql` for `rows`, as many at a time as the engine takes well. `sql` has `VALUES {}` where the rows go.
    pub async fn for_rows<'a>(&mut self, sql: &str, rows: &[impl AsRef<[Arg<'a>]>]) -> Result<Vec<Row>> {
        let mut returned = Vec::new();
        for chunk in rows.chunks(if self.is_postgres() { ROWS_IN_ARRAYS } else { ROWS_AT_ONCE }) {
            returned.extend(self.for_all_rows(sql, chunk).await?);
        }
        Ok(returned)
    }

    /// Like [`Self::for_rows`], in one statement.
    pub async fn for_all_rows<'a>(&mut self, sql: &str, rows: &[impl AsRef<[Arg<'a>]>]) -> Result<Vec<Row>> {
        if let Self::Postgres(conn) = self {
            return Ok(conn.rows(arrays::query(sql, rows)).await?.into_iter().map(Row::Postgres).collect());
        }
        // SQLite looks each named parameter up in a list, which is slow for hundreds of them.
        let groups = rows.iter().map(|row| format!("({})", vec!["?"; row.as_ref().len()].join(", ")));
        let sql = sql.replace("{}", &Vec::from_iter(groups).join(", "));
        let values = Vec::from_iter(rows.iter().flat_map(|row| row.as_ref().iter().copied()));
        self.rows(AssertSqlSafe(sql), &values).await
    }

    pub fn is_postgres(&self) -> bool {
        matches!(self, Self::Postgres(_))
    }

    /// Returns the row-locking `clause` on PostgreSQL, and nothing on SQLite, which has one writer at a
    /// time and no such clause.
    pub fn row_lock(&self, clause: &'static str) -> &'static str {
        if self.is_postgres() { clause } else { "" }
    }

    pub async fn execute(&mut self, sql: &'static str, args: &[Arg<'_>]) -> Result<()> {
        self.rows(sql, args).await.map(drop)
    }

    pub async fn all<T: FromRow>(&mut self, sql: &'static str, args: &[Arg<'_>]) -> Result<Vec<T>> {
        self.rows(sql, args).await?.iter().map(Row::read).collect()
    }

    pub async fn optional<T: FromRow>(&mut self, sql: &'static str, args: &[Arg<'_>]) -> Result<Option<T>> {
        self.rows(sql, args).await?.first().map(Row::read).transpose()
    }

    pub async fn one<T: FromRow>(&mut self, sql: &'static str, args: &[Arg<'_>]) -> Result<T> {
        self.optional(sql, args).await?.ok_or(sqlx::Error::RowNotFound.into())
    }

    pub async fn commit(self) -> Result<()> {
        match self {
            Self::SqliteTransaction(transaction) => Ok(transaction.commit().await?),
            Self::Postgres(conn) => Ok(conn.commit().await?),
            Self::Sqlite(_) => Ok(()),
        }
    }
}

pub(crate) enum Row {
    Sqlite(SqliteRow),
    Postgres(PgRow),
}

pub(crate) trait FromRow: Sized {
    /// The table and key column by which an error names a row that cannot be read.
    const SOURCE: Option<RowSource> = None;

    fn from_row(row: &Row) -> Result<Self>;
}

/// Reads the column named `value`.
impl FromRow for i64 {
    fn from_row(row: &Row) -> Result<Self> {
        row.get("value")
    }
}

/// Reads the column named `sealed`.
impl FromRow for Sealed {
    fn from_row(row: &Row) -> Result<Self> {
        row.sealed("sealed")?.ok_or_else(|| unreadable("sealed"))
    }
}

impl<T: FromRow> FromRow for Numbered<T> {
    fn from_row(row: &Row) -> Result<Self> {
        Ok(Self(row.get("number")?, T::from_row(row)?))
    }
}

impl Row {
    pub fn get<T>(&self, column: &str) -> Result<T>
    where
        T: for<'r> Decode<'r, Sqlite> + for<'r> Decode<'r, Postgres> + Type<Sqlite> + Type<Postgres>,
    {
        let value = match self {
            Self::Sqlite(row) => row.try_get(column),
            Self::Postgres(row) => row.try_get(column),
        };
        // SQLite lets any column hold any type.
        value.map_err(|error| match error {
            sqlx::Error::ColumnDecode { .. } => unreadable(column),
            other => other.into(),
        })
    }

    pub fn id<T: From<String>>(&self, column: &str) -> Result<T> {
        self.get::<String>(column).map(T::from)
    }

    pub fn count(&self, column: &str) -> Result<u64> {
        self.get::<i64>(column)?.try_into().map_err(|_| unreadable(column))
    }

    pub fn parsed<T: FromStr>(&self, column: &str) -> Result<T> {
        self.get::<String>(column)?.parse().map_err(|_| unreadable(column))
    }

    pub fn time(&self, column: &str) -> Result<Timestamp> {
        self.optional_time(column)?.ok_or_else(|| unreadable(column))
    }

    pub fn optional_time(&self, column: &str) -> Result<Option<Timestamp>> {
        self.get::<Option<i64>>(column)?
            .map(Timestamp::from_millisecond)
            .transpose()
            .map_err(|_| unreadable(column))
    }

    pub fn sealed(&self, column: &str) -> Result<Option<Sealed>> {
        Ok(self.get::<Option<Vec<u8>>>(column)?.map(Sealed::stored))
    }

    pub fn json<T: DeserializeOwned>(&self, column: &str) -> Result<T> {
        self.check_format()?;
        Ok(serde_json::from_str(&self.get::<String>(column)?)?)
    }

    pub fn check_format(&self) -> Result<()> {
        match self.get::<i64>("format")? {
            FORMAT => Ok(()),
            other => Err(StoreError::Unreadable(format!("format {other} is from a newer Lockkeeper"))),
        }
    }
}

pub(crate) fn unreadable(column: &str) -> StoreError {
    StoreError::Unreadable(format!("the column {column} holds something unexpected"))
}
