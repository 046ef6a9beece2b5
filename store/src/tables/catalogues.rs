//! Stores the tool definitions that each MCP server has listed, and the admins' reviews of them.

use jiff::Timestamp;
use lockkeeper_policy::{ConnectorId, Effect};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::{
    Change, Numbered, OrgStore, Result,
    engine::db::{FromRow, Row, args},
};

/// One definition of one tool. No digest is stored beside a definition, so the two can never disagree.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ToolVersion {
    pub name: String,
    pub definition: Box<RawValue>,
    pub seen_at: Timestamp,
    /// The holders of the credentials to which the server has shown this definition while it awaited review.
    pub shown_to: Vec<String>,
    /// The effect that an admin stated in a review, and the time of the review.
    pub review: Option<(Effect, Timestamp)>,
    /// The digest of a definition that has been reviewed, but that the server has not shown yet. `definition` is null.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub awaited: Option<String>,
}

impl OrgStore {
    /// Returns the connector's tool versions, oldest first, with the number of the change that wrote them. Returns
    /// `None` if the connector has been deleted.
    pub async fn catalogue(&mut self, id: &ConnectorId) -> Result<Option<Numbered<Vec<ToolVersion>>>> {
        const SQL: &str = "SELECT format, COALESCE(catalogue, '[]') AS catalogue, catalogue_number AS number
            FROM connectors WHERE org = $1 AND id = $2";
        self.conn.optional(SQL, args![&self.org, id.as_str()]).await
    }

    /// Returns the total bytes of the organisation's catalogues, except that of the connector `id`.
    pub async fn other_catalogues_size(&mut self, id: &ConnectorId) -> Result<i64> {
        const SQL: &str = "SELECT CAST(COALESCE(SUM(catalogue_size), 0) AS BIGINT) AS value FROM connectors WHERE org = $1 AND id <> $2";
        self.conn.one(SQL, args![&self.org, id.as_str()]).await
    }
}

impl Change {
    pub async fn put_catalogue(&mut self, id: &ConnectorId, versions: &[ToolVersion]) -> Result<()> {
        const SQL: &str = "UPDATE connectors SET catalogue = $3, catalogue_size = $4, catalogue_number = $5 WHERE org = $1 AND id = $2";
        let text = serde_json::to_string(versions)?;
        let number = self.number;
        let OrgStore { conn, org } = &mut **self;
        conn.execute(SQL, args![&*org, id.as_str(), &text, text.len() as u64, number]).await
    }
}

impl FromRow for Vec<ToolVersion> {
    fn from_row(row: &Row) -> Result<Self> {
        row.json("catalogue")
    }
}
