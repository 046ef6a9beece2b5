//! Passes many rows to PostgreSQL as one array for each column, so that one prepared statement serves any number.

use sqlx::AssertSqlSafe;

use super::{
    db::{Arg, storable},
    postgres::PgQuery,
    schema::places,
};

/// Returns `sql` with `rows` in place of its `VALUES {}`. The first row gives the columns' types.
pub(super) fn query<'a>(sql: &str, rows: &[impl AsRef<[Arg<'a>]>]) -> PgQuery<'static> {
    let first = rows.first().map_or(&[][..], AsRef::as_ref);
    let sql = sql.replace("VALUES {}", &format!("SELECT * FROM unnest({})", places(1, first.len())));
    let mut query = sqlx::query(AssertSqlSafe(sql));
    for (at, kind) in first.iter().enumerate() {
        let column = rows.iter().map(|row| row.as_ref().get(at).copied());
        query = match kind {
            Arg::Text(_) => query.bind(Vec::from_iter(column.map(|arg| match arg {
                Some(Arg::Text(text)) => text.map(storable),
                _ => None,
            }))),
            Arg::Int(_) => query.bind(Vec::from_iter(column.map(|arg| match arg {
                Some(Arg::Int(number)) => number,
                _ => None,
            }))),
            Arg::Bytes(_) => query.bind(Vec::from_iter(column.map(|arg| match arg {
                Some(Arg::Bytes(bytes)) => bytes,
                _ => None,
            }))),
        };
    }
    query
}
