//! Stores the tokens that have been minted for a secret, and the lease with which one replica mints for all.

use jiff::Timestamp;
use lockkeeper_policy::{Grant, OrgId, SessionId};

use crate::{Change, OrgStore, Result, Sealed, SecretRow, Store, engine::db::args};

impl Store {
    /// Takes the sole right to replace the tokens that `secret` holds. Returns false if another replica has that right,
    /// or if the tokens have been replaced since the row was read.
    pub async fn lease_minting(
        &self,
        org: &OrgId,
        secret: &SecretRow,
        now: Timestamp,
        until: Timestamp,
    ) -> Result<bool> {
        const SQL: &str = "INSERT INTO minted_tokens (org, name, number, leased_until) VALUES ($1, $2, 0, $5)
            ON CONFLICT (org, name) DO UPDATE SET leased_until = $5
            WHERE minted_tokens.number = $3 AND minted_tokens.leased_until <= $4 RETURNING number";
        Ok(!self.write_one(SQL, args![org, &secret.name, secret.minted_number, now, until]).await?.is_empty())
    }

    /// Gives up the lease that was taken until `until`.
    pub async fn release_minting(&self, org: &OrgId, name: &str, until: Timestamp) -> Result<()> {
        const SQL: &str =
            "UPDATE minted_tokens SET leased_until = 0 WHERE org = $1 AND name = $2 AND leased_until = $3";
        self.write_one(SQL, args![org, name, until]).await.map(drop)
    }
}

impl OrgStore {
    /// Returns an active session that holds `grant`, and so may need its tokens. A label with the same text counts too.
    pub async fn active_session_with(&mut self, grant: &Grant) -> Result<Option<SessionId>> {
        const SQL: &str =
            "SELECT id FROM sessions WHERE org = $1 AND state = 'active' AND replace(spec, $2, '') <> spec
            ORDER BY number DESC LIMIT 1";
        let rows = self.conn.rows(SQL, args![&self.org, &serde_json::to_string(grant)?]).await?;
        rows.first().map(|row| row.id("id")).transpose()
    }
}

impl Change {
    /// Replaces the tokens of `secret`, and ends the lease. Returns false, and changes nothing, if the secret or its
    /// tokens have been replaced since the row was read.
    pub async fn put_minted_tokens(&mut self, secret: &SecretRow, tokens: &Sealed) -> Result<bool> {
        const SQL: &str = "UPDATE minted_tokens SET number = $5, sealed = $6, leased_until = 0
            WHERE org = $1 AND name = $2 AND number = $3
            AND EXISTS (SELECT 1 FROM secrets WHERE org = $1 AND name = $2 AND number = $4) RETURNING number";
        let number = self.number;
        let OrgStore { conn, org } = &mut **self;
        let values = args![&*org, &secret.name, secret.minted_number, secret.number, number, tokens];
        Ok(!conn.rows(SQL, values).await?.is_empty())
    }

    pub(super) async fn delete_minted_tokens(&mut self, name: &str) -> Result<()> {
        let OrgStore { conn, org } = &mut **self;
        conn.execute("DELETE FROM minted_tokens WHERE org = $1 AND name = $2", args![&*org, name]).await
    }
}
