//! Stores organisations and their settings.

use std::collections::BTreeSet;

use jiff::Timestamp;
use lockkeeper_policy::{Entitlement, OrgId, Quotas};
use serde::{Deserialize, Serialize};

use crate::{
    Change, Damage, Numbered, OrgStore, Result, Store,
    change::NEXT_OF_INSTALLATION,
    engine::db::{FORMAT, FromRow, Row, args},
};

#[derive(Debug, Clone)]
pub struct OrgRow {
    pub id: OrgId,
    pub name: String,
    pub settings: OrgSettings,
    pub created_at: Timestamp,
}

/// What the operator has decided for an organisation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct OrgSettings {
    pub suspended: bool,
    pub entitlements: BTreeSet<Entitlement>,
    pub quotas: Quotas,
}

impl Store {
    /// Finds an organisation by its id, or by its name in any letter case.
    pub async fn find_org(&self, id_or_name: &str) -> Result<Option<OrgRow>> {
        const SQL: &str = "SELECT * FROM orgs WHERE id = $1 OR lower_name = $2";
        self.main.read().await?.optional(SQL, args![id_or_name, &id_or_name.to_lowercase()]).await
    }

    /// Returns the organisations numbered above `after`, oldest first, each with its number.
    pub async fn orgs(&self, after: i64, limit: u32) -> Result<Vec<Numbered<OrgRow>>> {
        const SQL: &str = "SELECT * FROM orgs WHERE number > $1 ORDER BY number LIMIT $2";
        self.main.read().await?.all(SQL, args![after, limit]).await
    }
}

impl OrgStore {
    /// Returns the organisation's row, or `None` once the organisation has been deleted.
    pub async fn org(&mut self) -> Result<Option<OrgRow>> {
        self.conn.optional("SELECT * FROM orgs WHERE id = $1", args![&self.org]).await
    }
}

impl Change {
    /// Inserts the organisation. Returns false if the name is taken.
    pub async fn insert_org(&mut self, row: &OrgRow) -> Result<bool> {
        const SQL: &str = "INSERT INTO orgs (id, number, name, lower_name, format, standing, created_at)
                           VALUES ($1, $2, $3, $4, $5, $6, $7) ON CONFLICT DO NOTHING RETURNING id";
        let lower_name = row.name.to_lowercase();
        let settings = serde_json::to_string(&row.settings)?;
        // A sequence passes over numbers, and the first organisation is known by its number.
        let number = if self.conn.is_postgres() {
            self.conn.one(NEXT_OF_INSTALLATION, &[]).await?
        } else {
            self.number
        };
        let OrgStore { conn, org } = &mut **self;
        let values = args![&*org, number, &row.name, &lower_name, FORMAT, &settings, row.created_at];
        Ok(!conn.rows(SQL, values).await?.is_empty())
    }

    pub async fn set_settings(&mut self, settings: &OrgSettings) -> Result<()> {
        const SQL: &str = "UPDATE orgs SET format = $2, standing = $3 WHERE id = $1";
        let OrgStore { conn, org } = &mut **self;
        conn.execute(SQL, args![&*org, FORMAT, &serde_json::to_string(settings)?]).await
    }

    /// Deletes the organisation and everything that it owns, except its trail.
    pub async fn delete_org(&mut self) -> Result<()> {
        let OrgStore { conn, org } = &mut **self;
        conn.patiently().await?.execute("DELETE FROM orgs WHERE id = $1", args![&*org]).await
    }
}

/// An organisation whose row cannot be read is suspended and has no entitlements, until the operator
/// writes its settings again.
impl FromRow for OrgRow {
    fn from_row(row: &Row) -> Result<Self> {
        let id: OrgId = row.id("id")?;
        let read = || {
            Ok(Self {
                id: id.clone(),
                name: row.get("name")?,
                settings: row.json("standing")?,
                created_at: row.time("created_at")?,
            })
        };
        Ok(read().unwrap_or_else(|error| {
            Damage::of(row, ("orgs", "id"), error);
            Self {
                id: id.clone(),
                name: row.get("name").unwrap_or_else(|_| id.to_string()),
                settings: OrgSettings {
                    suspended: true,
                    entitlements: BTreeSet::new(),
                    quotas: Quotas::default(),
                },
                created_at: row.time("created_at").unwrap_or_default(),
            }
        }))
    }
}
