//! Stores the source addresses that the operator has bound to sessions.

use std::net::IpAddr;

use jiff::Timestamp;
use lockkeeper_policy::{OrgId, SessionId};

use crate::{
    Change, OrgStore, Result, Store,
    engine::{
        damage::{RowSource, readable},
        db::{FromRow, Row, args},
    },
};

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct AddressRow {
    pub ip: IpAddr,
    pub org: OrgId,
    pub session: SessionId,
    pub expires_at: Option<Timestamp>,
}

const BY_IP: &str = "SELECT * FROM addresses WHERE ip = $1";

impl Store {
    pub async fn find_address(&self, ip: IpAddr) -> Result<Option<AddressRow>> {
        self.main.read().await?.optional(BY_IP, args![&ip.to_string()]).await
    }

    pub async fn addresses_of_all(&self, sessions: &[&SessionId]) -> Result<Vec<AddressRow>> {
        const SQL: &str = "SELECT * FROM addresses WHERE session IN (VALUES {})";
        let ids = Vec::from_iter(sessions.iter().map(|id| *args![id.as_str()]));
        Ok(readable(&self.main.read().await?.for_rows(SQL, &ids).await?))
    }

    /// Returns every address whose row can be read. An address with an unreadable row is bound to no session.
    pub async fn addresses(&self) -> Result<Vec<AddressRow>> {
        Ok(readable(&self.main.read().await?.rows("SELECT * FROM addresses", &[]).await?))
    }
}

impl OrgStore {
    /// Returns the session's addresses, skipping rows that cannot be read.
    pub async fn addresses_of(&mut self, session: &SessionId) -> Result<Vec<AddressRow>> {
        const SQL: &str = "SELECT * FROM addresses WHERE org = $1 AND session = $2 ORDER BY ip";
        Ok(readable(&self.conn.rows(SQL, args![&self.org, session.as_str()]).await?))
    }
}

/// Addresses belong to the operator's network, so these methods work across organisations.
impl Change {
    /// No other change binds `ip` until this one has ended.
    pub async fn holder_of(&mut self, ip: IpAddr) -> Result<Option<AddressRow>> {
        self.lock(&ip.to_string()).await?;
        self.conn.optional(BY_IP, args![&ip.to_string()]).await
    }

    pub async fn bind_address(&mut self, row: &AddressRow) -> Result<()> {
        const SQL: &str = "INSERT INTO addresses (ip, org, session, expires_at) VALUES ($1, $2, $3, $4)
                           ON CONFLICT (ip) DO UPDATE SET org = $2, session = $3, expires_at = $4";
        self.conn
            .execute(SQL, args![&row.ip.to_string(), &row.org, row.session.as_str(), row.expires_at])
            .await
    }

    /// Returns false if another change has released the address first.
    pub async fn release_address(&mut self, row: &AddressRow) -> Result<bool> {
        const SQL: &str = "DELETE FROM addresses WHERE ip = $1 AND session = $2 RETURNING ip";
        Ok(!self.conn.rows(SQL, args![&row.ip.to_string(), row.session.as_str()]).await?.is_empty())
    }
}

impl FromRow for AddressRow {
    const SOURCE: Option<RowSource> = Some(("addresses", "ip"));

    fn from_row(row: &Row) -> Result<Self> {
        Ok(Self {
            ip: row.parsed("ip")?,
            org: row.id("org")?,
            session: row.id("session")?,
            expires_at: row.optional_time("expires_at")?,
        })
    }
}
