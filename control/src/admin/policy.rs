//! Reads and saves an organisation's policy, and keeps its history.

pub(crate) mod allowed_hosts;
pub(crate) mod allowing;
pub(crate) mod check;
pub(crate) mod replay;
pub(crate) mod suggestions;

use std::{collections::BTreeSet, sync::Arc};

use lockkeeper_audit::Trail;
use lockkeeper_broker::Broker;
use lockkeeper_policy::{Author, Difference, Egress, Kind, Lists, Policy, Record, Rule};
use lockkeeper_state::ReplicaState;
use lockkeeper_store::{Change, ChangeKind, OrgStore, PolicyHead, PolicyRow, Store, StoreError};
use serde::Serialize;
use utoipa::ToSchema;

use crate::{Admin, Changes, Error, ListAdmin, Page, Paging, Result, now, record, summary};

/// A policy and its version, which counts from 0 for the default.
pub type Versioned = PolicyRow;

#[derive(Debug, Serialize, ToSchema)]
pub struct VersionView {
    pub version: i64,
    /// Null for version 0, the default.
    pub saved: Option<PolicyHead>,
    pub policy: Policy,
    pub against: i64,
    /// What leads from the version `against` to this one.
    pub differences: Vec<Difference>,
}

/// Saves an organisation's policy, and says what a policy would do.
pub struct PolicyAdmin {
    pub(crate) store: Arc<Store>,
    pub(crate) replica: Arc<ReplicaState>,
    pub(crate) trail: Arc<Trail>,
    pub(crate) broker: Arc<Broker>,
    pub(crate) changes: Arc<Changes>,
    pub(crate) lists: Arc<ListAdmin>,
}

impl PolicyAdmin {
    pub async fn policy(&self, admin: &Admin) -> Result<Versioned> {
        Ok(self.store.of(&admin.0.org).await?.policy().await?)
    }

    pub async fn policy_at(&self, admin: &Admin, version: i64) -> Result<Versioned> {
        self.store
            .of(&admin.0.org)
            .await?
            .policy_at(version)
            .await?
            .ok_or(Error::NotFound("version of the policy"))
    }

    /// Lists the saved versions of the policy, newest first.
    pub async fn policy_versions(&self, admin: &Admin, paging: &Paging) -> Result<Page<PolicyHead>> {
        let mut rows = self.store.of(&admin.0.org).await?;
        let heads = rows.policy_heads(paging.before_number()?, paging.rows_to_read()?).await?;
        paging.page(heads, |head| head.version.to_string())
    }

    /// Returns a version of the policy, with its differences from the version `against`. By default, that is the
    /// version before it.
    pub async fn policy_version(
        &self,
        admin: &Admin,
        version: i64,
        against: Option<i64>,
    ) -> Result<VersionView> {
        let policy = self.policy_at(admin, version).await?.policy;
        let against = against.unwrap_or((version - 1).max(0));
        let differences = policy.differences_from(&self.policy_at(admin, against).await?.policy);
        let saved = self.store.of(&admin.0.org).await?.policy_heads(version + 1, 1).await?.pop();
        Ok(VersionView { version, saved, policy, against, differences })
    }

    /// Saves a new version of the policy, if `may_replace` returns true for the current version. `may_replace` is
    /// called while no other change can run.
    pub async fn put_policy(
        &self,
        admin: &Admin,
        policy: Policy,
        may_replace: impl Fn(i64) -> bool,
    ) -> Result<Versioned> {
        self.save_policy(admin, policy, may_replace, None).await
    }

    /// Saves an earlier version as the newest, so that the history loses nothing.
    pub async fn restore_policy(
        &self,
        admin: &Admin,
        version: i64,
        may_replace: impl Fn(i64) -> bool,
    ) -> Result<Versioned> {
        let policy = self.policy_at(admin, version).await?.policy;
        self.save_policy(admin, policy, may_replace, Some(version)).await
    }

    /// The lists that the organisation's policy can name.
    pub async fn named_lists(&self, admin: &Admin) -> Result<Lists> {
        Ok(self.current_org(admin).await?.with_egress(|_, lists| lists.clone()))
    }

    async fn save_policy(
        &self,
        admin: &Admin,
        policy: Policy,
        may_replace: impl Fn(i64) -> bool,
        restored: Option<i64>,
    ) -> Result<Versioned> {
        let (mut change, _) = self.changes.begin(&admin.0).await?;
        if !may_replace(change.policy_version().await?) {
            return Err(Error::Stale);
        }
        self.lists.check_lists(&mut change, &policy).await?;
        let (row, record) = write_policy(&mut change, &admin.0.author, policy, restored).await?;
        self.changes.commit(change, ChangeKind::Org, record).await?;
        Ok(row)
    }
}

/// Returns the policy that is about to be replaced. A damaged one must not block the write that repairs it.
pub(crate) async fn policy_before(rows: &mut OrgStore) -> Result<Option<Policy>> {
    match rows.policy().await {
        Err(StoreError::Unreadable(_)) => Ok(None),
        before => Ok(Some(before?.policy)),
    }
}

/// Adds a version of the policy to `change`, and returns it with its record.
pub(crate) async fn write_policy<'a>(
    change: &mut Change,
    by: &'a Author,
    policy: Policy,
    restored: Option<i64>,
) -> Result<(Versioned, Record<'a>)> {
    let before = policy_before(change).await?.unwrap_or_default();
    let row = PolicyRow { version: change.policy_version().await? + 1, policy };
    change.insert_policy(&row, by, now()).await?;
    if row.policy.sessions != before.sessions {
        change.make_sessions_due().await?;
    }
    let detail = [("version", row.version.to_string())]
        .into_iter()
        .chain(restored.map(|version| ("restored", version.to_string())))
        .chain(differences(&before, &row.policy));
    let record = record(Kind::PolicyChanged, by).with_detail(detail);
    Ok((row, record))
}

/// Returns the rules that are in `these` but not in `those`, if any, as a record's detail called `name`.
pub(crate) fn only_in(name: &'static str, these: &[Rule], those: &[Rule]) -> Option<(&'static str, String)> {
    let those: BTreeSet<_> = those.iter().collect();
    let rules: Vec<_> = these.iter().filter(|rule| !those.contains(rule)).collect();
    (!rules.is_empty()).then(|| (name, summary(&rules)))
}

/// Summarises a change of policy for its record, so that a reviewer sees it at a glance. The store keeps both versions
/// whole.
fn differences(before: &Policy, after: &Policy) -> Vec<(&'static str, String)> {
    macro_rules! if_changed {
        ($old:expr, $field:ident) => {
            ($old.$field != *$field).then(|| (stringify!($field), summary($field)))
        };
    }
    // The patterns have no `..`, so that a new field cannot be left out of the trail.
    let Policy { egress: new, limits, sessions, tools, calls, mcp, after_private_read, alerts } = after;
    let old = &before.egress;
    let Egress { mode, allow, deny, allow_lists, deny_lists, report_only, unlisted, wait } = new;
    [
        Some(("mode", mode.to_string())),
        only_in("allow_added", allow, &old.allow),
        only_in("allow_removed", &old.allow, allow),
        only_in("deny_added", deny, &old.deny),
        only_in("deny_removed", &old.deny, deny),
        if_changed!(old, allow_lists),
        if_changed!(old, deny_lists),
        if_changed!(old, report_only),
        if_changed!(old, unlisted),
        if_changed!(old, wait),
        if_changed!(before, limits),
        if_changed!(before, sessions),
        if_changed!(before, tools),
        if_changed!(before, calls),
        if_changed!(before, mcp),
        if_changed!(before, after_private_read),
        if_changed!(before, alerts),
    ]
    .into_iter()
    .flatten()
    .collect()
}
