//! Opening the database, bringing it to this release's format, and closing it.

use std::{path::Path, time::Duration};

use sqlx::{
    ConnectOptions, SqlSafeStr,
    migrate::{Migration, MigrationType, Migrator},
    postgres::{PgConnectOptions, PgPoolOptions},
    sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions, SqliteSynchronous},
};

use crate::{
    Result, Store, Vault,
    db::{Db, args},
};

const MAIN_FILE: &str = "lockkeeper.db";
const SQLITE: &[&str] = &[include_str!("../migrations/sqlite/0001_first.sql")];
const SQLITE_TRAIL: &[&str] = &[include_str!("../migrations/sqlite-trail/0001_first.sql")];
const POSTGRES: &[&str] = &[include_str!("../migrations/postgres/0001_first.sql")];

const LONGEST_WAIT: Duration = Duration::from_secs(5);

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
        match location {
            Location::Sqlite(folder) => {
                // A change is on disk before it is acknowledged. The trail is synced at checkpoints.
                let main = sqlite(&folder.join(MAIN_FILE), SqliteSynchronous::Full, SQLITE).await?;
                let trail = sqlite(&folder.join("trail.db"), SqliteSynchronous::Normal, SQLITE_TRAIL).await?;
                Ok(Self { main, lease: trail.clone(), trail })
            }
            Location::Postgres(url) => {
                let options = url.parse::<PgConnectOptions>()?.disable_statement_logging();
                // Not through the pool, which would retry and then report only that it timed out.
                migrator(POSTGRES).run(&mut options.connect().await?).await?;
                let pool = |size| {
                    let pool = PgPoolOptions::new().max_connections(size).acquire_timeout(LONGEST_WAIT);
                    Db::Postgres(pool.connect_lazy_with(options.clone()))
                };
                Ok(Self { main: pool(8), trail: pool(4), lease: pool(1) })
            }
        }
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.trail, Db::Postgres(_))
    }

    /// The id of the master key that this database's values are sealed with, once it has one.
    pub async fn master_key_id(&self) -> Result<Option<String>> {
        let rows = self.main.read().await?.rows("SELECT master_key_id FROM installation", &[]).await?;
        rows.first().map_or(Ok(None), |row| row.get("master_key_id"))
    }

    /// Ties a new database to `vault`. False if it is tied to another key.
    pub async fn adopt(&self, vault: &Vault) -> Result<bool> {
        const SQL: &str = "UPDATE installation SET master_key_id = $1 WHERE master_key_id IS NULL";
        let mut conn = self.main.write().await?;
        conn.execute(SQL, args![&vault.key_id()]).await?;
        conn.commit().await?;
        Ok(self.master_key_id().await? == Some(vault.key_id()))
    }

    /// Clears deleted rows out of SQLite's write-ahead log. PostgreSQL's vacuum does the like by itself.
    pub async fn erase_deleted(&self) -> Result<()> {
        if let Db::Sqlite { writer, .. } = &self.main {
            sqlx::query("PRAGMA wal_checkpoint(TRUNCATE)").execute(writer).await?;
        }
        Ok(())
    }

    /// Puts what the trail has committed on disk. PostgreSQL does so at each commit.
    pub async fn sync_trail(&self) -> Result<()> {
        if let Db::Sqlite { writer, .. } = &self.trail {
            // A commit of any page syncs all that stands before it. A checkpoint may find nothing to do, and sync nothing.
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

async fn sqlite(path: &Path, synchronous: SqliteSynchronous, migrations: &[&'static str]) -> Result<Db> {
    let options = SqliteConnectOptions::new()
        .filename(path)
        .create_if_missing(true)
        .journal_mode(SqliteJournalMode::Wal)
        .synchronous(synchronous)
        .busy_timeout(LONGEST_WAIT)
        .pragma("secure_delete", "ON")
        .disable_statement_logging();
    // Opened now and kept, so that running out of descriptors later does not take the store away.
    let pool = |size| {
        (SqlitePoolOptions::new().min_connections(size).max_connections(size))
            .idle_timeout(None)
            .max_lifetime(None)
            .test_before_acquire(false)
            .acquire_timeout(LONGEST_WAIT)
    };
    let writer = pool(1).connect_with(options.clone()).await?;
    migrator(migrations).run(&writer).await?;
    Ok(Db::Sqlite { readers: pool(3).connect_with(options.read_only(true)).await?, writer })
}

fn migrator(scripts: &[&'static str]) -> Migrator {
    let migration = |(version, sql): (i64, &&'static str)| {
        Migration::new(version, "".into(), MigrationType::Simple, (*sql).into_sql_str(), false)
    };
    Migrator::with_migrations((1..).zip(scripts).map(migration).collect())
}
