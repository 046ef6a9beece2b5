//! Reading and replacing an organisation's policy.

use std::collections::BTreeSet;

use lockkeeper_policy::{Kind, Policy, Rule};
use lockkeeper_store::{PolicyRow, StoreError, Subject};

use crate::{Admin, Control, Error, Result, now, record, summary};

/// A policy and its version, which counts from 0 for the default.
pub type Versioned = PolicyRow;

impl Control {
    pub async fn policy(&self, admin: &Admin) -> Result<Versioned> {
        Ok(self.store.of(&admin.0.org).await?.policy().await?)
    }

    /// `may_replace` is asked about the current version, while no other change can run.
    pub async fn put_policy(
        &self,
        admin: &Admin,
        policy: Policy,
        may_replace: impl Fn(i64) -> bool,
    ) -> Result<Versioned> {
        let (mut change, _) = self.begin(&admin.0).await?;
        let version = change.policy_version().await?;
        if !may_replace(version) {
            return Err(Error::Stale);
        }
        self.check_lists(&mut change, &policy).await?;
        let before = match change.policy().await {
            // Writing a new policy is the way out of a damaged one.
            Err(StoreError::Unreadable(_)) => Policy::default(),
            before => before?.policy,
        };
        let row = PolicyRow { version: version + 1, policy };
        change.insert_policy(&row, &admin.0.author, now()).await?;
        let detail =
            [("version", row.version.to_string())].into_iter().chain(differences(&before, &row.policy));
        self.commit(change, Subject::Org, record(Kind::PolicyChanged, &admin.0.author).with_detail(detail))
            .await?;
        Ok(row)
    }
}

/// The rules of `these` that `those` lack, if any, as a record's detail called `name`.
pub(crate) fn only_in(name: &'static str, these: &[Rule], those: &[Rule]) -> Option<(&'static str, String)> {
    let those: BTreeSet<_> = those.iter().collect();
    let rules: Vec<_> = these.iter().filter(|rule| !those.contains(rule)).collect();
    (!rules.is_empty()).then(|| (name, summary(&rules)))
}

/// What a reviewer wants to see at a glance. The store keeps both versions whole.
fn differences(before: &Policy, after: &Policy) -> Vec<(&'static str, String)> {
    macro_rules! if_changed {
        ($name:literal, $($field:ident).+) => {
            (before.$($field).+ != after.$($field).+).then(|| ($name, summary(&after.$($field).+)))
        };
    }
    let (old, new) = (&before.egress, &after.egress);
    [
        Some(("mode", new.mode.to_string())),
        only_in("allow_added", &new.allow, &old.allow),
        only_in("allow_removed", &old.allow, &new.allow),
        only_in("deny_added", &new.deny, &old.deny),
        only_in("deny_removed", &old.deny, &new.deny),
        if_changed!("allow_lists", egress.allow_lists),
        if_changed!("deny_lists", egress.deny_lists),
        if_changed!("report_only", egress.report_only),
        if_changed!("limits", limits),
        if_changed!("sessions", sessions),
        if_changed!("tools", tools),
        if_changed!("calls", calls),
        if_changed!("mcp", mcp),
        if_changed!("after_private_read", after_private_read),
        if_changed!("alerts", alerts),
    ]
    .into_iter()
    .flatten()
    .collect()
}
