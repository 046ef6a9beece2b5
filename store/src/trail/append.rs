//! Appends many organisations' batches in few statements, touching few database pages for each organisation.

use std::collections::{BTreeMap, HashSet};

use lockkeeper_policy::OrgId;

use super::{ends_group, grow, index, packing::StoredForm};
use crate::{
    Batch, Result,
    engine::db::{Conn, args},
    hour_of,
};

const INDEXED_AT_ONCE_FROM: i64 = 16 << 10;

/// One organisation's part of an append.
#[derive(Default)]
struct OrgAppend {
    batches: i64,
    bytes: i64,
    /// The number and the bytes of the batches that turned out to be stored already.
    repeated: (i64, i64),
    /// The last batch number that has been assigned.
    number: i64,
    last_indexed: i64,
}

pub(super) async fn append(conn: &mut Conn, batches: &[Batch]) -> Result<()> {
    const STORED: &str = "SELECT id FROM batches WHERE id IN (VALUES {})";
    const BATCHES: &str =
        "INSERT INTO batches (org, number, id, format, first_at, last_at, terms, lines) VALUES {}";
    let mut chains = lock_chains(conn, batches).await?;
    let ids = Vec::from_iter(batches.iter().map(|batch| *args![&batch.id]));
    let stored = conn.for_rows(STORED, &ids).await?;
    let mut stored = stored.iter().map(|row| row.get("id")).collect::<Result<HashSet<String>>>()?;

    let forms = Vec::from_iter(batches.iter().map(|batch| StoredForm::of(batch, conn.is_postgres())));
    let mut rows = Vec::new();
    let mut hours = index::Hours::default();
    for (batch, StoredForm { format, terms, lines }) in batches.iter().zip(&forms) {
        let Batch { id, org, first_at, last_at, .. } = batch;
        let chain = chains.entry(org).or_default();
        if !stored.insert(id.clone()) {
            chain.repeated = (chain.repeated.0 + 1, chain.repeated.1 + batch.bytes() as i64);
            continue;
        }
        chain.number += 1;
        let number = chain.number;
        rows.push(*args![org, number, id, *format, *first_at, *last_at, terms, &**lines]);
        // The first and last hour are noted when the batch is indexed.
        for hour in batch.hours.iter().filter(|hour| ![hour_of(*first_at), hour_of(*last_at)].contains(hour))
        {
            hours.add(org, *hour, number);
        }
    }
    conn.insert(BATCHES, &rows).await?;
    hours.store(conn).await?;

    let mut due = Vec::new();
    for (org, OrgAppend { bytes, repeated, number, last_indexed, .. }) in chains {
        if repeated.0 > 0 {
            grow(conn, org, -repeated.0, -repeated.1).await?;
        }
        if ends_group(org, last_indexed, number) || bytes >= INDEXED_AT_ONCE_FROM {
            due.push(org);
        }
    }
    index::catch_up(conn, &due).await
}

/// Locks each organisation's row in `chains`, and reserves numbers for its batches. The rows are locked in order, so
/// that two replicas cannot deadlock.
async fn lock_chains<'a>(conn: &mut Conn, batches: &'a [Batch]) -> Result<BTreeMap<&'a OrgId, OrgAppend>> {
    const SQL: &str = "INSERT INTO chains (org, last, bytes) VALUES {} ON CONFLICT (org)
        DO UPDATE SET last = chains.last + excluded.last, bytes = chains.bytes + excluded.bytes RETURNING org, last, last_indexed";
    let mut chains = BTreeMap::<_, OrgAppend>::new();
    for batch in batches {
        let chain = chains.entry(&batch.org).or_default();
        (chain.batches, chain.bytes) = (chain.batches + 1, chain.bytes + batch.bytes() as i64);
    }
    let rows = Vec::from_iter(chains.iter().map(|(org, chain)| *args![*org, chain.batches, chain.bytes]));
    let mut locked = BTreeMap::new();
    for row in conn.for_rows(SQL, &rows).await? {
        locked.insert(row.id::<OrgId>("org")?, (row.get::<i64>("last")?, row.get("last_indexed")?));
    }
    for (org, chain) in &mut chains {
        let (last, last_indexed) = locked.get(*org).ok_or(sqlx::Error::RowNotFound)?;
        chain.number = last - chain.batches;
        chain.last_indexed = *last_indexed;
    }
    Ok(chains)
}
