//! Backs up and restores the whole store, as JSON Lines that either engine can load.
//!
//! The first line is a [`BackupHead`]. Each table follows, as a line with its name and columns and then one array for
//! each row, with bytes in base64. The last line is the SHA-256 of all the lines before it. Sealed values stay sealed.

use std::io::{self, BufRead, Write};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::{
    Location, Result, Store, StoreError,
    engine::{
        db::{Conn, Db, ROWS_AT_ONCE},
        open::MIGRATIONS,
        schema::{self, ColumnType, ColumnValue, Table},
    },
    hex,
};

const VERSION: u32 = 1;
const UNUSED: &str = "it holds no installation";
const CUT_SHORT: &str = "it ends before its last line, so it has been cut short";

/// The first line of a backup.
#[derive(Serialize, Deserialize)]
pub struct BackupHead {
    lockkeeper_backup: u32,
    migrations: usize,
    pub made_at: Timestamp,
    /// The ids of the master keys that the backup's values are sealed with.
    pub master_keys: Vec<String>,
}

/// A transaction on each of SQLite's two files, or a single transaction on PostgreSQL.
struct BackupTransaction {
    main: Conn,
    trail: Option<Conn>,
}

struct BackupLines<T> {
    file: T,
    digest: Context,
    count: u64,
}

impl Store {
    /// Writes a snapshot of the store while servers go on using it. No migration is run, so those
    /// servers may be of an older release.
    pub async fn back_up(location: Location<'_>, to: impl Write) -> Result<BackupHead> {
        let store = Self::open_at(location, 0).await?;
        let outcome = store.dump(to).await;
        store.close().await;
        outcome
    }

    async fn dump(&self, to: impl Write) -> Result<BackupHead> {
        let migrations = self.format().await?;
        // The trail's snapshot is taken second, so that a record which has already left the outbox is in the trail.
        let mut whole = self.whole(Db::snapshot).await?;
        let keys = whole.main.master_keys().await?;
        let master_keys = [keys.current.ok_or_else(|| bad(UNUSED))?].into_iter().chain(keys.former).collect();
        let head =
            BackupHead { lockkeeper_backup: VERSION, migrations, made_at: Timestamp::now(), master_keys };
        let mut lines = BackupLines::new(to);
        lines.write(&json!(head))?;
        for table in schema::tables(migrations).await? {
            lines.write(&title(&table))?;
            let mut pages = table.pages();
            while let Some(rows) = pages.next(whole.of(&table)).await? {
                rows.into_iter().try_for_each(|row| lines.write(&row.into_iter().map(written).collect()))?;
            }
        }
        lines.write(&lines.last())?;
        Ok(lines.file.flush().map(|()| head)?)
    }

    /// Returns the number of migrations that the database has had.
    async fn format(&self) -> Result<usize> {
        const SQL: &str = "SELECT COUNT(*) AS value FROM _sqlx_migrations";
        // These are the error codes of PostgreSQL and of SQLite for a missing table.
        let is_missing = |code: &str| matches!(code, "42P01" | "1");
        match self.main.read().await?.one::<i64>(SQL, &[]).await {
            Err(StoreError::Sql(sqlx::Error::Database(error)))
                if error.code().is_some_and(|code| is_missing(&code)) =>
            {
                Err(bad(UNUSED))
            }
            Ok(0) => Err(bad(UNUSED)),
            count => {
                usize::try_from(count?).ok().filter(|count| *count <= MIGRATIONS).ok_or(StoreError::Newer)
            }
        }
    }

    /// Restores a backup into a database that has never been used. A damaged backup leaves no rows behind.
    pub async fn restore(location: Location<'_>, from: impl BufRead) -> Result<BackupHead> {
        let mut lines = BackupLines::new(from);
        let head = lines.read().ok().and_then(|line| BackupHead::deserialize(line).ok());
        let head = head.ok_or_else(|| {
            bad("this is not what `lockkeeper backup` writes; unpack it if it is compressed")
        })?;
        if head.lockkeeper_backup > VERSION || head.migrations > MIGRATIONS {
            return Err(bad("it is from a newer Lockkeeper"));
        }
        // The later migrations are run by the next process that opens the store.
        let store = Self::open_at(location, head.migrations).await?;
        let outcome = store.load(&mut lines, head.migrations).await;
        store.close().await;
        outcome.map(|()| head)
    }

    async fn load(&self, lines: &mut BackupLines<impl BufRead>, migrations: usize) -> Result<()> {
        let tables = schema::tables(migrations).await?;
        let mut whole = self.whole(Db::long_write).await?;
        if !whole.main.is_unused().await? {
            return Err(bad(
                "the database holds an installation; name an empty database, or a new data folder",
            ));
        }
        let mut end = lines.last();
        let mut line = lines.read()?;
        for table in &tables {
            if line != title(table) {
                return Err(lines.damaged());
            }
            whole.of(table).rows(sqlx::AssertSqlSafe(format!("DELETE FROM {}", table.name)), &[]).await?;
            let mut rows = Vec::new();
            loop {
                end = lines.last();
                line = lines.read()?;
                rows.extend(
                    line.as_array().map(|row| read(table, row).ok_or_else(|| lines.damaged())).transpose()?,
                );
                if rows.len() == ROWS_AT_ONCE || !line.is_array() {
                    insert(whole.of(table), table, &std::mem::take(&mut rows)).await?;
                }
                if !line.is_array() {
                    break;
                }
            }
        }
        if line != end {
            return Err(bad("its checksum does not hold, so it has been changed"));
        }
        // In the first format, one counter numbers everything.
        if migrations > 1 {
            whole.main.number_after(&tables).await?;
        }
        // If a server was running during the backup, it may since have sent the calls that were waiting for approval.
        // So those calls expire at once.
        if !whole.trail().rows("SELECT id FROM replicas", &[]).await?.is_empty() {
            whole
                .main
                .execute("UPDATE calls SET due_at = 0 WHERE status IN ('pending_approval', 'approved')", &[])
                .await?;
        }
        // The main database commits last, because the store counts as never used until then.
        if let Some(trail) = whole.trail {
            trail.commit().await?;
            self.sync_trail().await?;
        }
        whole.main.commit().await
    }

    async fn whole(&self, begin: impl AsyncFn(&Db) -> Result<Conn>) -> Result<BackupTransaction> {
        let main = begin(&self.main).await?;
        Ok(BackupTransaction {
            main,
            trail: if self.is_remote() { None } else { Some(begin(&self.trail).await?) },
        })
    }
}

impl BackupTransaction {
    fn of(&mut self, table: &Table) -> &mut Conn {
        if table.is_of_trail { self.trail() } else { &mut self.main }
    }

    fn trail(&mut self) -> &mut Conn {
        self.trail.as_mut().unwrap_or(&mut self.main)
    }
}

impl<T> BackupLines<T> {
    fn new(file: T) -> Self {
        Self { file, digest: Context::new(&SHA256), count: 0 }
    }

    /// Returns the checksum line that must come next if the backup ends here.
    fn last(&self) -> Value {
        json!({"sha256": hex(self.digest.clone().finish().as_ref())})
    }

    fn damaged(&self) -> StoreError {
        bad(format!("line {} is damaged", self.count))
    }
}

impl<T: Write> BackupLines<T> {
    fn write(&mut self, line: &Value) -> io::Result<()> {
        let line = format!("{line}\n");
        self.digest.update(line.as_bytes());
        self.file.write_all(line.as_bytes())
    }
}

impl<T: BufRead> BackupLines<T> {
    fn read(&mut self) -> Result<Value> {
        let mut line = Vec::new();
        self.file.read_until(b'\n', &mut line)?;
        let text = line.trim_ascii_end();
        [text, b"\n"].into_iter().for_each(|part| self.digest.update(part));
        self.count += 1;
        serde_json::from_slice(text)
            .map_err(|_| if line.ends_with(b"\n") { self.damaged() } else { bad(CUT_SHORT) })
    }
}

fn title(table: &Table) -> Value {
    json!({"table": table.name, "columns": table.names()})
}

fn written(column_value: ColumnValue) -> Value {
    match column_value {
        ColumnValue::Int(number) => number.into(),
        ColumnValue::Text(text) => text.into(),
        ColumnValue::Bytes(bytes) => bytes.map(|bytes| BASE64_STANDARD.encode(bytes)).into(),
    }
}

fn read(table: &Table, row: &[Value]) -> Option<Vec<ColumnValue>> {
    let column_value = |((_, kind), value): (&(String, ColumnType), &Value)| {
        let text = || Option::<String>::deserialize(value).ok();
        Some(match kind {
            ColumnType::Int => ColumnValue::Int(Option::deserialize(value).ok()?),
            ColumnType::Text => ColumnValue::Text(text()?),
            ColumnType::Bytes => {
                ColumnValue::Bytes(text()?.map(|text| BASE64_STANDARD.decode(text)).transpose().ok()?)
            }
        })
    };
    (row.len() == table.columns.len()).then(|| table.columns.iter().zip(row).map(column_value).collect())?
}

async fn insert(conn: &mut Conn, table: &Table, rows: &[Vec<ColumnValue>]) -> Result<()> {
    let rows = Vec::from_iter(rows.iter().map(|row| Vec::from_iter(row.iter().map(ColumnValue::arg))));
    conn.insert(&format!("INSERT INTO {} ({}) VALUES {{}}", table.name, table.names().join(", ")), &rows)
        .await
}

fn bad(why: impl Into<String>) -> StoreError {
    StoreError::Backup(why.into())
}
