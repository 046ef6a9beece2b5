//! Provides the steps that administrative changes share: begin a change, commit it with its record, and apply it.

use std::sync::Arc;

use lockkeeper_audit::Trail;
use lockkeeper_policy::{Entitlement, OrgId, Record};
use lockkeeper_state::{Org, ReplicaState};
use lockkeeper_store::{Change, ChangeKind, OrgRow, Store};

use crate::{Error, Result, auth::caller};

/// Begins and commits changes to an organisation.
pub(crate) struct Changes {
    pub(crate) store: Arc<Store>,
    pub(crate) replica: Arc<ReplicaState>,
    pub(crate) trail: Arc<Trail>,
}

impl Changes {
    /// Begins a change, unless the organisation is suspended. A change that only takes access away does not begin here,
    /// because a suspended organisation may still make it.
    pub async fn begin(&self, tenant: &caller::Tenant) -> Result<(Change, OrgRow)> {
        unless_suspended(self.store.change(&tenant.org).await?).await
    }

    /// Like [`Self::begin`], for adding a session. Such changes take turns only if a quota counts the sessions.
    pub async fn begin_for_new_session(&self, tenant: &caller::Tenant) -> Result<(Change, OrgRow)> {
        if self.replica.org(&tenant.org).is_none_or(|org| org.quotas().sessions.is_none()) {
            let (change, org) =
                unless_suspended(self.store.change_for_new_session(&tenant.org).await?).await?;
            if org.settings.quotas.sessions.is_none() {
                return Ok((change, org));
            }
        }
        self.begin(tenant).await
    }

    /// Returns the organisation if it may make or use a connector: it has the entitlement and is not suspended.
    pub async fn entitled_to_connectors(&self, id: &OrgId) -> Result<Arc<Org>> {
        let settings = self.store.of(id).await?.org().await?.ok_or(Error::Unauthenticated)?.settings;
        if settings.suspended {
            return Err(Error::Suspended);
        } else if !settings.entitlements.contains(&Entitlement::Connectors) {
            return Err(Error::NotEntitled(Entitlement::Connectors));
        }
        self.org_in_memory(id).await
    }

    pub async fn org_in_memory(&self, id: &OrgId) -> Result<Arc<Org>> {
        if self.replica.org(id).is_none() {
            self.replica.catch_up().await;
        }
        self.replica.org(id).ok_or(Error::Unauthenticated)
    }

    /// Commits a change with its record. When this returns, the change is on disk and this replica's proxy acts on it,
    /// unless the replica cannot read the change log.
    pub async fn commit(&self, change: Change, kind: ChangeKind, record: Record<'_>) -> Result<()> {
        self.trail.publish(change.commit(kind, record).await?);
        // The change is committed even if this fails. A replica that cannot follow the change log soon stops serving.
        if let Err(error) = self.replica.apply_changes().await {
            tracing::error!(%error, "a change is committed but not yet applied");
        }
        Ok(())
    }

    pub(crate) async fn erase_deleted(&self) {
        if let Err(error) = self.store.erase_deleted().await {
            tracing::warn!(%error, "deleted values are still in the write-ahead log; trying again");
        }
    }

    pub(crate) async fn find_org(&self, id_or_name: &str) -> Result<OrgRow> {
        self.store.find_org(id_or_name).await?.ok_or(Error::NotFound("organisation"))
    }

    pub(crate) async fn begin_for_operator(&self, id_or_name: &str) -> Result<(Change, OrgRow)> {
        let mut change = self.store.change(&self.find_org(id_or_name).await?.id).await?;
        let row = change.org().await?.ok_or(Error::NotFound("organisation"))?;
        Ok((change, row))
    }
}

async fn unless_suspended(mut change: Change) -> Result<(Change, OrgRow)> {
    let org = change.org().await?.ok_or(Error::Unauthenticated)?;
    if org.settings.suspended {
        return Err(Error::Suspended);
    }
    Ok((change, org))
}
