//! Stores the trail's hourly totals for each host and each actor.

use std::{
    collections::BTreeMap,
    ops::{AddAssign, RangeInclusive},
};

use lockkeeper_policy::OrgId;
use serde::{Deserialize, Serialize};
use sqlx::AssertSqlSafe;
use utoipa::ToSchema;

use crate::{
    Result, Store, TrailChange,
    engine::db::{Conn, args},
};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum Dimension {
    Host,
    Actor,
    Hour,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, ToSchema)]
pub struct Totals {
    /// Requests and tunnels that were let through.
    pub requests: u64,
    /// Tool calls that were not denied.
    pub calls: u64,
    pub refusals: u64,
    pub bytes_up: u64,
    pub bytes_down: u64,
}

impl AddAssign for Totals {
    fn add_assign(&mut self, more: Self) {
        self.requests = self.requests.saturating_add(more.requests);
        self.calls = self.calls.saturating_add(more.calls);
        self.refusals = self.refusals.saturating_add(more.refusals);
        self.bytes_up = self.bytes_up.saturating_add(more.bytes_up);
        self.bytes_down = self.bytes_down.saturating_add(more.bytes_down);
    }
}

impl Dimension {
    /// Returns the dimension whose rows are read. Totals by hour are summed from the actors' rows.
    fn stored_as(self) -> &'static str {
        if self == Self::Host { "host" } else { "actor" }
    }
}

impl Store {
    /// Returns the totals of the `limit` hosts, actors or hours that uploaded most, and the number of the last batch
    /// that the totals cover.
    pub async fn totals(
        &self,
        org: &OrgId,
        by: Dimension,
        hours: RangeInclusive<i64>,
        limit: u32,
    ) -> Result<(Vec<(String, Totals)>, i64)> {
        let name = if by == Dimension::Hour { "CAST(hour AS TEXT)" } else { "name" };
        let sums = ["requests", "calls", "refusals", "bytes_up", "bytes_down"]
            .map(|column| format!("CAST(SUM({column}) AS BIGINT) AS {column}"))
            .join(", ");
        // A single statement reads the totals and the batch number, so that both come from the same snapshot.
        let sql = format!(
            "SELECT * FROM (SELECT {name} AS name, {sums} FROM totals WHERE org = $1 AND dimension = $2 AND hour BETWEEN $3 AND $4
                            GROUP BY 1 ORDER BY 5 DESC, 2 DESC, 4 DESC, 1 LIMIT $5) AS largest
             UNION ALL SELECT NULL, watched, 0, 0, 0, 0 FROM chains WHERE org = $1"
        );
        let values = args![org, by.stored_as(), *hours.start(), *hours.end(), limit];
        let mut totals = Vec::new();
        let mut watched = 0;
        for row in self.trail.read().await?.rows(AssertSqlSafe(sql), values).await? {
            let Some(name) = row.get("name")? else {
                watched = row.get("requests")?;
                continue;
            };
            let requests = row.count("requests")?;
            let calls = row.count("calls")?;
            let refusals = row.count("refusals")?;
            let bytes_up = row.count("bytes_up")?;
            let bytes_down = row.count("bytes_down")?;
            totals.push((name, Totals { requests, calls, refusals, bytes_up, bytes_down }));
        }
        Ok((totals, watched))
    }
}

/// What to add to one organisation's totals, for each host or actor in each hour.
pub type MoreTotals = BTreeMap<(Dimension, i64, String), Totals>;

impl TrailChange {
    pub async fn add_totals(&mut self, more: &MoreTotals) -> Result<()> {
        add(&mut self.conn, &[(&self.org, more)]).await
    }
}

pub(super) async fn add(conn: &mut Conn, more: &[(&OrgId, &MoreTotals)]) -> Result<()> {
    const SQL: &str =
        "INSERT INTO totals (org, dimension, hour, name, requests, calls, refusals, bytes_up, bytes_down) VALUES {}
         ON CONFLICT (org, dimension, hour, name) DO UPDATE SET requests = totals.requests + excluded.requests,
         calls = totals.calls + excluded.calls, refusals = totals.refusals + excluded.refusals,
         bytes_up = totals.bytes_up + excluded.bytes_up, bytes_down = totals.bytes_down + excluded.bytes_down";
    let mut rows = Vec::new();
    for (org, totals) in more {
        for ((by, hour, name), &Totals { requests, calls, refusals, bytes_up, bytes_down }) in *totals {
            rows.push(*args![
                *org,
                by.stored_as(),
                *hour,
                name,
                requests,
                calls,
                refusals,
                bytes_up,
                bytes_down
            ]);
        }
    }
    conn.insert(SQL, &rows).await
}
