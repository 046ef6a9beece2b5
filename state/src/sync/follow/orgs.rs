//! Reads organisations into memory, and reuses the parts that have not changed.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use lockkeeper_policy::{Lists, NamedList, OrgId};
use lockkeeper_store::{Damage, ListHead, OrgSnapshot, PolicyRow, Result, StoreError};

use crate::{
    Org, ReplicaState,
    snapshot::{
        authority,
        org::{CompiledPolicy, OrgState},
    },
};

/// Whether a stored policy, list or secret can be assumed to match the copy in memory that has the same number.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum ReloadMode {
    /// A number still means the same contents, so the copy in memory is kept.
    KeepUnchanged,
    /// Numbers may have been reused, as after a restore or a fail-over that lost commits, so everything is read again.
    MayBeReused,
}

impl ReplicaState {
    pub(super) async fn read_orgs(&self, ids: &[OrgId], mode: ReloadMode) -> Result<()> {
        let mut all = self.store.snapshots(ids).await?;
        let before = |id: &OrgId| {
            self.org(id).filter(|_| mode == ReloadMode::KeepUnchanged).map(|org| org.view.load_full())
        };
        let kept_policy = |snapshot: &OrgSnapshot| {
            Some(before(&snapshot.org.id)?.policy.clone())
                .filter(|policy| policy.version == snapshot.policy_version)
        };
        let changed = Vec::from_iter(
            all.values().filter(|snapshot| kept_policy(snapshot).is_none()).map(|snapshot| &snapshot.org.id),
        );
        let mut policies = self.store.latest_policies(&changed).await?;
        for id in ids {
            let Some(snapshot) = all.remove(id) else {
                if let Some(org) = self.org(id) {
                    self.remove_org(&org);
                }
                continue;
            };
            let policy = match (kept_policy(&snapshot), policies.remove(id).transpose()) {
                (Some(kept), _) => kept,
                (None, Err(StoreError::Unreadable(error))) => {
                    tracing::error!(
                        table = "policies", row = snapshot.policy_version, org = %id, %error,
                        "the stored policy cannot be read, so egress is off"
                    );
                    CompiledPolicy::new(&PolicyRow {
                        version: snapshot.policy_version,
                        ..PolicyRow::default()
                    })
                }
                (None, read) => CompiledPolicy::new(&read?.unwrap_or_default()),
            };
            let org = self.put_org(snapshot, policy, before(id).as_deref()).await?;
            org.epoch.fetch_add((mode == ReloadMode::MayBeReused).into(), SeqCst);
            self.busy.wake(|session| session.org.id == *id);
        }
        Ok(())
    }

    async fn put_org(
        &self,
        snapshot: OrgSnapshot,
        policy: Arc<CompiledPolicy>,
        before: Option<&OrgState>,
    ) -> Result<Arc<Org>> {
        let OrgSnapshot {
            org: row,
            is_first,
            lists,
            secrets,
            connectors,
            webhooks,
            authorities,
            mut damaged,
            ..
        } = snapshot;
        let lists = self.read_lists(&row.id, lists, before, &mut damaged).await?;
        let quotas = row.settings.quotas;
        let view = OrgState {
            is_default: is_first,
            damaged,
            webhooks: webhooks.into_iter().map(Arc::new).collect(),
            authorities: authority::reuse_loaded(
                before.map_or(&[], |before| &before.authorities),
                authorities,
            ),
            ..OrgState::new(row.settings.clone(), policy, lists, secrets, connectors, before)
        };
        let org = self.org(&row.id).unwrap_or_else(|| Arc::new(Org::new(self, row, view.clone())));
        if before.is_none_or(|before| before.settings.quotas != quotas) {
            // Later changes and the lease wait for this function, so it must not wait for the lock. If the lock is
            // taken, the next round of saving reads the allowances.
            match org.ledger.saving.try_lock() {
                Ok(_saving) => self.usage.read_allowances(&org, &quotas).await?,
                Err(_) => org.allowances.forget_day(),
            }
        }
        org.replace_view(view);
        self.orgs.pin().insert(org.id.clone(), org.clone());
        self.capacity.count_neighbours();
        Ok(org)
    }

    /// Merges the organisation's lists with the operator's. The organisation's own list wins, so a new list of the same
    /// name from the operator changes nothing for that organisation.
    async fn read_lists(
        &self,
        org: &OrgId,
        heads: Vec<ListHead>,
        before: Option<&OrgState>,
        damaged: &mut Vec<Damage>,
    ) -> Result<Lists> {
        let mut lists = self.shared_lists.clone();
        lists.retain(|name, _| !damaged.iter().any(|damage| damage.table == "lists" && damage.row == *name));
        for ListHead { name, number, is_deny_only, .. } in heads {
            let known =
                before.and_then(|before| before.lists.get(&name)).filter(|list| list.number == Some(number));
            let list = match known {
                Some(list) => Some(list.clone()),
                None => match self.store.of(org).await?.list(&name).await {
                    Err(StoreError::Unreadable(cause)) => {
                        let damage =
                            Damage { table: "lists", row: name.clone(), org: org.to_string(), cause };
                        damage.log();
                        damaged.push(damage);
                        None
                    }
                    rules => rules?.map(|rules| NamedList::new(&name, &rules, Some(number), is_deny_only)),
                },
            };
            lists.remove(&name);
            lists.extend(list.map(|list| (name, list)));
        }
        Ok(lists)
    }

    fn remove_org(&self, org: &Arc<Org>) {
        let (secrets, connectors, webhooks, authorities) = Default::default();
        org.replace_view(OrgState {
            deleted: true,
            secrets,
            connectors,
            webhooks,
            authorities,
            ..OrgState::clone(&org.view.load())
        });
        self.orgs.pin().remove(&org.id);
        self.capacity.count_neighbours();
        self.sessions.remove_org(&org.id);
        self.addresses.remove_org(&org.id);
        self.busy.wake(|session| session.org.id == org.id);
    }
}
