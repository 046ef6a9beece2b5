//! Reads from PostgreSQL what a stretch of work has cost it.

use std::time::Duration;

use sqlx::{Connection, PgConnection};

const COUNTERS: &str = "SELECT
    (SELECT SUM(calls) FROM pg_stat_statements JOIN pg_database ON oid = dbid WHERE datname = current_database())::float8,
    txid_snapshot_xmax(txid_current_snapshot())::float8,
    (pg_current_wal_insert_lsn() - '0/0')::float8,
    (SELECT SUM(pg_total_relation_size(name::regclass))
     FROM unnest('{batches,batch_terms,hours,checkpoints,totals,chains}'::text[]) AS name)::float8";
const WAITING: &str = "SELECT COUNT(*)::float8 FROM pg_stat_activity WHERE wait_event_type = 'Lock' AND datname = current_database()";
const UNSIGNED_FOR: &str = "SELECT COALESCE(MAX(EXTRACT(EPOCH FROM clock_timestamp())
    - (SELECT first_at FROM batches WHERE org = chains.org AND number = signed + 1) / 1000.0), 0)::float8
    FROM chains WHERE signed < last";

pub struct Cost {
    pub statements: f64,
    /// Transactions that have written.
    pub commits: f64,
    pub wal_bytes: f64,
    pub trail_bytes: f64,
    /// The mean number of connections that were waiting for a lock.
    pub waiting: f64,
    /// The age of the oldest unsigned record at its worst, in seconds.
    pub unsigned_for: f64,
}

pub async fn cost_of<T>(url: &str, work: impl Future<Output = T>) -> (Cost, T) {
    const SET_UP: &str =
        "CREATE EXTENSION IF NOT EXISTS pg_stat_statements; SET pg_stat_statements.track = none; ANALYZE";
    let mut database = PgConnection::connect(url).await.unwrap();
    sqlx::raw_sql(SET_UP).execute(&mut database).await.unwrap();
    let before: (f64, f64, f64, f64) = sqlx::query_as(COUNTERS).fetch_one(&mut database).await.unwrap();
    let mut waiting = Vec::<f64>::new();
    let mut unsigned_for = 0.0_f64;
    let sampling = async {
        let mut database = PgConnection::connect(url).await.unwrap();
        sqlx::raw_sql("SET pg_stat_statements.track = none").execute(&mut database).await.unwrap();
        loop {
            tokio::time::sleep(Duration::from_millis(47)).await;
            waiting.push(sqlx::query_scalar(WAITING).fetch_one(&mut database).await.unwrap());
            if waiting.len().is_multiple_of(4) {
                unsigned_for = unsigned_for
                    .max(sqlx::query_scalar(UNSIGNED_FOR).fetch_one(&mut database).await.unwrap());
            }
        }
    };
    let done = tokio::select! {
        done = work => done,
        () = sampling => unreachable!(),
    };
    let after: (f64, f64, f64, f64) = sqlx::query_as(COUNTERS).fetch_one(&mut database).await.unwrap();
    let cost = Cost {
        statements: after.0 - before.0,
        commits: after.1 - before.1,
        wal_bytes: after.2 - before.2,
        trail_bytes: after.3 - before.3,
        waiting: waiting.iter().sum::<f64>() / waiting.len() as f64,
        unsigned_for,
    };
    (cost, done)
}
