//! Every version of each organisation's policy.

use jiff::Timestamp;
use lockkeeper_policy::{Author, Policy};

use crate::{
    Change, OrgStore, Result,
    db::{FORMAT, FromRow, Row, args},
};

/// Version 0 is the default policy, which is not stored.
#[derive(Debug, Clone, Default)]
pub struct PolicyRow {
    pub version: i64,
    pub policy: Policy,
}

impl OrgStore {
    pub async fn policy_version(&mut self) -> Result<i64> {
        const SQL: &str = "SELECT COALESCE(MAX(version), 0) AS value FROM policies WHERE org = $1";
        self.conn.one(SQL, args![&self.org]).await
    }

    pub async fn policy(&mut self) -> Result<PolicyRow> {
        const SQL: &str = "SELECT * FROM policies WHERE org = $1 ORDER BY version DESC LIMIT 1";
        Ok(self.conn.optional(SQL, args![&self.org]).await?.unwrap_or_default())
    }
}

impl Change {
    pub async fn insert_policy(&mut self, row: &PolicyRow, author: &Author, now: Timestamp) -> Result<()> {
        const SQL: &str = "INSERT INTO policies (org, version, format, document, author, created_at)
                           VALUES ($1, $2, $3, $4, $5, $6)";
        let (document, author) = (serde_json::to_string(&row.policy)?, serde_json::to_string(author)?);
        let OrgStore { conn, org } = &mut **self;
        conn.execute(SQL, args![&*org, row.version, FORMAT, &document, &author, now]).await
    }
}

impl FromRow for PolicyRow {
    fn from_row(row: &Row) -> Result<Self> {
        Ok(Self { version: row.get("version")?, policy: row.json("document")? })
    }
}
