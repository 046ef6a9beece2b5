//! Indexes batches by their search terms and their hours.
//!
//! Each term's rows are on a database page of their own, so short batches are indexed a group at a time, with one row
//! for each term of the group. Until then, every search reads them in full.

use std::collections::{BTreeMap, HashSet};

use jiff::Timestamp;
use lockkeeper_policy::{Kind, OrgId};

use super::{GROUP, packing};
use crate::{
    Result, Term,
    engine::db::{Conn, args},
    hour_of,
};

/// The lowest and highest batch with a record from each hour.
#[derive(Default)]
pub(super) struct Hours(BTreeMap<(OrgId, i64), (i64, i64)>);

/// The batches of one group that have one term.
struct Stretch {
    lowest: i64,
    highest: i64,
    first_at: i64,
    last_at: i64,
}

impl Hours {
    /// Each organisation's batches must be added in order.
    pub fn add(&mut self, org: &OrgId, hour: i64, number: i64) {
        self.0.entry((org.clone(), hour)).or_insert((number, number)).1 = number;
    }

    pub async fn store(&self, conn: &mut Conn) -> Result<()> {
        const SQL: &str = "INSERT INTO hours (org, hour, lowest, highest) VALUES {} ON CONFLICT (org, hour) DO UPDATE SET
            lowest = CASE WHEN excluded.lowest < hours.lowest THEN excluded.lowest ELSE hours.lowest END,
            highest = CASE WHEN excluded.highest > hours.highest THEN excluded.highest ELSE hours.highest END";
        let rows =
            self.0.iter().map(|((org, hour), (lowest, highest))| *args![org, *hour, *lowest, *highest]);
        conn.insert(SQL, &Vec::from_iter(rows)).await
    }
}

/// Indexes all the waiting batches of `orgs`, whose rows in `chains` must be locked.
pub(super) async fn catch_up(conn: &mut Conn, orgs: &[&OrgId]) -> Result<()> {
    const WAITING: &str = "SELECT batches.org, number, first_at, last_at, format, terms, CASE WHEN terms = '' THEN lines END AS lines
        FROM chains JOIN batches ON batches.org = chains.org AND number BETWEEN last_indexed + 1 AND last
        WHERE chains.org IN (VALUES {}) ORDER BY number";
    const TERMS: &str = "INSERT INTO batch_terms (org, term, number, span, first_at, last_at) VALUES {}";
    if orgs.is_empty() {
        return Ok(());
    }
    let orgs = Vec::from_iter(orgs.iter().map(|org| *args![*org]));
    // Searches find records of database format 1 by these terms, and count on one batch for each row.
    let kinds = Kind::ADMINISTRATIVE.iter().chain([&Kind::Refusals]).map(|kind| Term::Kind(*kind));
    let singly = HashSet::<String>::from_iter(kinds.chain([Term::Coalesced]).map(Term::key));
    let mut hours = Hours::default();
    let mut groups = BTreeMap::<OrgId, BTreeMap<String, Vec<Stretch>>>::new();
    for row in conn.for_rows(WAITING, &orgs).await? {
        let org = row.id::<OrgId>("org")?;
        let number = row.get("number")?;
        let first_at = row.get("first_at")?;
        let last_at = row.get("last_at")?;
        for time in [first_at, last_at] {
            hours.add(&org, hour_of(Timestamp::from_millisecond(time).unwrap_or_default()), number);
        }
        let by_term = groups.entry(org).or_default();
        for term in packing::terms_of(&row)?.0.lines() {
            let stretches = by_term.entry(term.into()).or_default();
            match stretches
                .last_mut()
                .filter(|stretch| number - stretch.lowest < GROUP && !singly.contains(term))
            {
                Some(stretch) => {
                    stretch.highest = number;
                    stretch.first_at = stretch.first_at.min(first_at);
                    stretch.last_at = stretch.last_at.max(last_at);
                }
                None => stretches.push(Stretch { lowest: number, highest: number, first_at, last_at }),
            }
        }
    }
    let mut rows = Vec::new();
    for (org, by_term) in &groups {
        for (term, stretches) in by_term {
            rows.extend(stretches.iter().map(|Stretch { lowest, highest, first_at, last_at }| {
                *args![org, term, *highest, highest - lowest, *first_at, *last_at]
            }));
        }
    }
    conn.insert(TERMS, &rows).await?;
    hours.store(conn).await?;
    conn.insert("UPDATE chains SET last_indexed = last WHERE org IN (VALUES {})", &orgs).await
}
