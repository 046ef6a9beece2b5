//! An organisation's certificate authorities, each unsealed when it first intercepts a connection.

use std::sync::{Arc, OnceLock};

use jiff::Timestamp;
use lockkeeper_certs::Authority;
use lockkeeper_policy::{AuthorityId, Denial};
use lockkeeper_store::{AuthorityRow, Place};

use crate::Session;

pub(crate) struct Sleeping {
    row: AuthorityRow,
    opened: OnceLock<Option<Arc<Authority>>>,
}

/// Those that are `known` keep their leaves.
pub(crate) fn keeping(known: &[Arc<Sleeping>], rows: Vec<AuthorityRow>) -> Vec<Arc<Sleeping>> {
    let one = |row: AuthorityRow| {
        let same = known.iter().find(|known| known.row.id == row.id).cloned();
        same.unwrap_or_else(|| Arc::new(Sleeping { row, opened: OnceLock::new() }))
    };
    rows.into_iter().map(one).collect()
}

impl Session {
    /// The one that its sandbox was told to trust, or the current one if that has been removed.
    pub fn authority(&self) -> Result<Arc<Authority>, Denial> {
        let (org, view) = (&self.org, self.org.view.load());
        let find = |id: &AuthorityId| view.authorities.iter().find(|known| known.row.id == *id);
        let current = || {
            find(
                &AuthorityRow::current(view.authorities.iter().map(|known| &known.row), Timestamp::now())?.id,
            )
        };
        let open = |AuthorityRow { id, key, .. }: &AuthorityRow| -> Result<_, Box<dyn std::error::Error>> {
            let key = org.vault.open(key, &org.id, Place::AuthorityKey { id: id.as_str() })?;
            Ok(Arc::new(Authority::open(&org.id, id, &key)?))
        };
        let log = |error| tracing::error!(org = %org.id, %error, "cannot open the certificate authority");
        let opened =
            |known: &Arc<Sleeping>| known.opened.get_or_init(|| open(&known.row).map_err(log).ok()).clone();
        (find(&self.authority).or_else(current).and_then(opened))
            .ok_or(Denial::Unavailable("the organisation's certificate authority cannot be loaded"))
    }
}
