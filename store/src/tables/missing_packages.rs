//! Stores the packages that a session has asked for in vain, so that replicas and restarts share one count.

use lockkeeper_policy::SessionId;

use crate::{Result, Store, engine::db::args};

impl Store {
    pub async fn add_missing_package(&self, session: &SessionId, name: &str) -> Result<()> {
        const SQL: &str =
            "INSERT INTO missing_packages (session, name) SELECT id, $2 FROM sessions WHERE id = $1
                           ON CONFLICT (session, name) DO NOTHING";
        self.write_one(SQL, args![session.as_str(), name]).await.map(drop)
    }

    pub async fn remove_missing_package(&self, session: &SessionId, name: &str) -> Result<()> {
        const SQL: &str = "DELETE FROM missing_packages WHERE session = $1 AND name = $2";
        self.write_one(SQL, args![session.as_str(), name]).await.map(drop)
    }

    pub async fn missing_packages(&self, session: &SessionId) -> Result<Vec<String>> {
        const SQL: &str = "SELECT name FROM missing_packages WHERE session = $1";
        let rows = self.main.read().await?.rows(SQL, args![session.as_str()]).await?;
        rows.iter().map(|row| row.get("name")).collect()
    }

    pub async fn prune_missing_packages(&self) -> Result<()> {
        const SQL: &str = "DELETE FROM missing_packages
                           WHERE EXISTS (SELECT 1 FROM sessions WHERE id = missing_packages.session AND state = 'ended')";
        self.prune(SQL, &[]).await
    }
}
