//! Opens the database, migrates it to this release's format, and closes it.

use std::{path::Path, sync::atomic::Ordering::SeqCst, time::Duration};

use sqlx::{
    ConnectOptions, Connection, SqlSafeStr,
    migrate::{MigrateError, Migration, MigrationType, Migrator},
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};

use super::{
    db::{Db, LONGEST_WAIT, STATEMENTS_KEPT},
    postgres::{PgPool, check_own_session, connect, options_of, within},
};
use crate::{Result, Store, StoreError, change::permits::ChangePermits};

const MAIN_FILE: &str = "lockkeeper.db";
pub(crate) const SQLITE: &[&str] = &[
    include_str!("../../migrations/sqlite/0001_first.sql"),
    include_str!("../../migrations/sqlite/0002_second.sql"),
];
pub(crate) const SQLITE_TRAIL: &[&str] = &[
    include_str!("../../migrations/sqlite-trail/0001_first.sql"),
    include_str!("../../migrations/sqlite-trail/0002_second.sql"),
];
const POSTGRES: &[&str] = &[
    include_str!("../../migrations/postgres/0001_first.sql"),
    include_str!("../../migrations/postgres/0002_second.sql"),
];
/// The number of migrations. The three lists are equally long, so that one number names a format in both engines.
pub(crate) const MIGRATIONS: usize = POSTGRES.len();
const _: () = assert!(SQLITE.len() == MIGRATIONS && SQLITE_TRAIL.len() == MIGRATIONS);

/// Where the database is.
#[derive(Clone, Copy)]
pub enum Location<'a> {
    /// The folder that holds `lockkeeper.db` and `trail.db`.
    Sqlite(&'a Path),
    Postgres(&'a str),
}

impl Store {
    /// Whether `folder` holds an SQLite store.
    pub fn is_in(folder: &Path) -> bool {
        folder.join(MAIN_FILE).exists()
    }

    pub async fn open(location: Location<'_>) -> Result<Self> {
        Self::open_at(location, MIGRATIONS).await
    }

    /// Opens the store and runs the first `migrations` migrations. With 0, the database keeps whichever format it has.
    pub(crate) async fn open_at(location: Location<'_>, migrations: usize) -> Result<Self> {
        let [sqlite_main, sqlite_trail, postgres] = [SQLITE, SQLITE_TRAIL, POSTGRES]
            .map(|scripts| (migrations > 0).then(|| migrator(scripts.iter().take(migrations))));
        let (main, trail, lease) = match location {
            Location::Sqlite(folder) => {
                // A change is on disk before it is acknowledged. The trail is synced at checkpoints.
                let main = sqlite(&folder.join(MAIN_FILE), SqliteSynchronous::Full, sqlite_main).await?;
                let trail = sqlite(&folder.join("trail.db"), SqliteSynchronous::Normal, sqlite_trail).await?;
                (main, trail.clone(), trail)
            }
            Location::Postgres(url) => {
                let options = options_of(url)?;
                let mut connection = connect(&options).await?;
                check_own_session(&mut connection, &options).await?;
                if let Some(migrator) = postgres {
                    // The migrator takes a lock at every start, and a frozen replica could hold that lock for ever.
                    within(LONGEST_WAIT, sqlx::raw_sql("SET lock_timeout = '15s'").execute(&mut connection))
                        .await?;
                    migrator.run(&mut connection).await.map_err(unless_newer)?;
                }
                let pool = |size| Db::Postgres(PgPool::new(options.clone(), size));
                (pool(8), pool(4), pool(1))
            }
        };
        Ok(Self { main, trail, lease, permits: ChangePermits::default(), owes_erasure: false.into() })
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.trail, Db::Postgres(_))
    }

    /// Clears deleted rows out of SQLite's write-ahead log. On PostgreSQL, vacuuming does the equivalent.
    pub async fn erase_deleted(&self) -> Result<()> {
        self.owes_erasure.store(true, SeqCst);
        self.finish_erasing().await
    }

    /// Truncates SQLite's write-ahead log if an erasure is pending. Changes are blocked meanwhile, so this does not
    /// wait for a slow reader, such as a backup, and leaves the erasure to the next call.
    pub async fn finish_erasing(&self) -> Result<()> {
        if let (Db::Sqlite { writer, .. }, true) = (&self.main, self.owes_erasure.load(SeqCst)) {
            let _no_writes = writer.acquire().await?;
            let options = SqliteConnectOptions::clone(&writer.connect_options());
            let mut connection = options.busy_timeout(Duration::from_millis(250)).connect().await?;
            let is_busy =
                sqlx::query_scalar("PRAGMA wal_checkpoint(TRUNCATE)").fetch_one(&mut connection).await?;
            self.owes_erasure.store(is_busy, SeqCst);
            connection.close().await?;
        }
        Ok(())
    }

    /// Flushes the trail's committed transactions to disk. PostgreSQL does so at each commit.
    pub async fn sync_trail(&self) -> Result<()> {
        if let Db::Sqlite { writer, .. } = &self.trail {
            // Committing any page syncs everything before it in the log. A WAL checkpoint would not do, since it may
            // find no work and sync nothing.
            const SQL: &str =
                "PRAGMA synchronous = FULL; PRAGMA user_version = 0; PRAGMA synchronous = NORMAL";
            sqlx::raw_sql(SQL).execute(writer).await?;
        }
        Ok(())
    }

    pub async fn close(&self) {
        for db in [&self.main, &self.trail, &self.lease] {
            match db {
                Db::Sqlite { readers, writer } => {
                    readers.close().await;
                    writer.close().await;
                }
                Db::Postgres(pool) => pool.close().await,
            }
        }
    }
}

async fn sqlite(path: &Path, synchronous: SqliteSynchronous, migrator: Option<Migrator>) -> Result<Db> {
    let options = SqliteConnectOptions::new()
        .filename(path)
        .create_if_missing(true)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(synchronous)
        .busy_timeout(LONGEST_WAIT)
        .pragma("secure_delete", "ON")
        .statement_cache_capacity(STATEMENTS_KEPT)
        .disable_statement_logging();
    // All connections are opened now and kept, so that the store still works if file descriptors run out later.
    let pool = |size| {
        (SqlitePoolOptions::new().min_connections(size).max_connections(size))
            .idle_timeout(None)
            .max_lifetime(None)
            .test_before_acquire(false)
            .acquire_timeout(LONGEST_WAIT)
    };
    let writer = pool(1).connect_with(options.clone()).await?;
    if let Some(migrator) = migrator {
        migrator.run(&writer).await.map_err(unless_newer)?;
    }
    Ok(Db::Sqlite { readers: pool(3).connect_with(options.read_only(true)).await?, writer })
}

fn migrator(scripts: impl Iterator<Item = &'static &'static str>) -> Migrator {
    let migration = |(version, sql): (i64, &&'static str)| {
        Migration::new(version, "".into(), MigrationType::Simple, (*sql).into_sql_str(), false)
    };
    Migrator::with_migrations((1..).zip(scripts).map(migration).collect())
}

fn unless_newer(error: MigrateError) -> StoreError {
    if let MigrateError::VersionMissing(_) = error { StoreError::Newer } else { StoreError::Migrate(error) }
}
