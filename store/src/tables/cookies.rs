//! Stores digests of the cookies that origins have set for a session.
//!
//! These rows are not in the change log. A replica reads them when it meets a cookie that it does not know.

use lockkeeper_policy::SessionId;

use crate::{Result, Store, engine::db::args};

impl Store {
    /// Replaces all the digests that `holder` has stored for the session. A holder is one copy of the session in a
    /// replica's memory.
    pub async fn put_cookies(&self, session: &SessionId, holder: &str, digests: &[u8]) -> Result<()> {
        const SQL: &str =
            "INSERT INTO cookies (session, holder, digests) SELECT id, $2, $3 FROM sessions WHERE id = $1
                           ON CONFLICT (session, holder) DO UPDATE SET digests = $3";
        self.write_one(SQL, args![session.as_str(), holder, digests]).await.map(drop)
    }

    /// Returns the digests that the 64 newest holders other than `except` have stored for the session.
    pub async fn cookies(&self, session: &SessionId, except: &str) -> Result<Vec<Vec<u8>>> {
        const SQL: &str =
            "SELECT digests FROM cookies WHERE session = $1 AND holder <> $2 ORDER BY holder DESC LIMIT 64";
        let rows = self.main.read().await?.rows(SQL, args![session.as_str(), except]).await?;
        rows.iter().map(|row| row.get("digests")).collect()
    }

    pub async fn prune_cookies(&self) -> Result<()> {
        const SQL: &str = "DELETE FROM cookies WHERE EXISTS (SELECT 1 FROM sessions WHERE id = cookies.session AND state = 'ended')";
        self.prune(SQL, &[]).await
    }
}
