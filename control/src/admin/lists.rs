//! Manages named lists of rules. An organisation can use its own lists and the operator's.

use std::{collections::BTreeMap, sync::Arc};

use lockkeeper_config::{ListKind, NamedLists};
use lockkeeper_policy::{Author, Kind, Policy, Record, Rule, check_name};
use lockkeeper_store::{Change, ChangeKind, OrgStore, Store};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::policy::only_in;
use crate::{Admin, Changes, Error, Page, Paging, RequestInput, Result, record};

const MOST_LISTS: usize = 100;
/// The most rules in all of an organisation's lists together.
const MOST_RULES: u64 = 100_000;

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewList {
    pub rules: Vec<Rule>,
    /// It is a list of what to block, which no policy can use to allow. If omitted, a list stays what it was.
    pub deny_only: Option<bool>,
}

impl RequestInput for NewList {
    fn rules_in(body: &serde_json::Value) -> &'static [(&'static str, ListKind)] {
        let is_deny_only = body.get("deny_only").is_some_and(|flag| flag == true);
        if is_deny_only { &[("rules", ListKind::Deny)] } else { &[("rules", ListKind::Allow)] }
    }
}

#[derive(Debug, Serialize, ToSchema)]
pub struct ListView {
    pub name: String,
    pub owner: ListOwner,
    /// How many rules it has.
    pub size: u64,
    pub deny_only: bool,
    /// Left out where lists are listed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rules: Option<Vec<Rule>>,
}

#[derive(Debug, Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum ListOwner {
    Operator,
    Organisation,
}

/// Manages an organisation's named lists.
pub struct ListAdmin {
    pub(crate) store: Arc<Store>,
    pub(crate) shared_lists: Arc<NamedLists>,
    pub(crate) changes: Arc<Changes>,
}

impl ListAdmin {
    pub async fn put_list(&self, admin: &Admin, name: &str, new: NewList) -> Result<ListView> {
        let (mut change, _) = self.changes.begin(&admin.0).await?;
        let deny_only = self.check_list(&mut change, name, &new).await?;
        if deny_only
            && change.policy().await?.policy.lists().any(|(field, used)| used == name && is_allowing(field))
        {
            let advice = format!(
                "this is a list of what to block, and the policy allows by {name}; give it another name"
            );
            return Err(Error::in_field("deny_only", advice));
        }
        let record = write_list(&mut change, &admin.0.author, name, &new.rules, deny_only).await?;
        self.changes.commit(change, ChangeKind::Org, record).await?;
        Ok(ListView {
            name: name.to_owned(),
            owner: ListOwner::Organisation,
            size: new.rules.len() as u64,
            deny_only,
            rules: Some(new.rules),
        })
    }

    /// Checks a list's name and size, and returns whether the list will be one of what to block.
    pub(crate) async fn check_list(&self, rows: &mut OrgStore, name: &str, new: &NewList) -> Result<bool> {
        check_name(name).map_err(|invalid| Error::in_field("name", invalid))?;
        let (same, others): (Vec<_>, Vec<_>) =
            rows.lists().await?.into_iter().partition(|list| list.name == name);
        if same.is_empty() && self.shared_lists.rules.contains_key(name) {
            return Err(Error::OperatorsList);
        }
        if others.len() >= MOST_LISTS
            || others.iter().map(|list| list.size).sum::<u64>() + new.rules.len() as u64 > MOST_RULES
        {
            let limit =
                format!("an organisation has at most {MOST_LISTS} lists, with {MOST_RULES} rules in all");
            return Err(Error::QuotaReached(limit));
        }
        Ok(new.deny_only.unwrap_or(same.iter().any(|list| list.is_deny_only)))
    }

    pub async fn list(&self, admin: &Admin, name: &str) -> Result<ListView> {
        let mut rows = self.store.of(&admin.0.org).await?;
        let view = self.usable_lists(&mut rows).await?.remove(name).ok_or(Error::NotFound("list"))?;
        let rules = rows.list(name).await?.or_else(|| self.shared_lists.rules.get(name).cloned());
        Ok(ListView { rules, ..view })
    }

    pub async fn lists(&self, admin: &Admin, paging: &Paging) -> Result<Page<ListView>> {
        let all = self.usable_lists(&mut self.store.of(&admin.0.org).await?).await?;
        paging.page_of_all(all.into_values().collect(), |list| list.name.clone())
    }

    pub async fn delete_list(&self, admin: &Admin, name: &str) -> Result<()> {
        let mut change = self.store.change(&admin.0.org).await?;
        match self.usable_lists(&mut change).await?.get(name).ok_or(Error::NotFound("list"))?.owner {
            ListOwner::Operator => return Err(Error::OperatorsList),
            ListOwner::Organisation => {}
        }
        if let Some((field, _)) = change.policy().await?.policy.lists().find(|(_, used)| *used == name) {
            return Err(Error::ListInUse(field));
        }
        let record = remove_list(&mut change, &admin.0.author, name).await?;
        self.changes.commit(change, ChangeKind::Org, record).await
    }

    pub(crate) async fn check_lists(&self, rows: &mut OrgStore, policy: &Policy) -> Result<()> {
        let usable = self.usable_lists(rows).await?;
        for (field, name) in policy.lists() {
            let missing =
                || Error::in_field(field, format!("there is no list called {name}; define it first"));
            if usable.get(name).ok_or_else(missing)?.deny_only && is_allowing(field) {
                return Err(Error::in_field(
                    field,
                    format!("{name} is a list of what to block; use it as a deny list"),
                ));
            }
        }
        Ok(())
    }

    /// Returns the operator's lists and the organisation's by name, without their rules.
    async fn usable_lists(&self, rows: &mut OrgStore) -> Result<BTreeMap<String, ListView>> {
        let shared = self.shared_lists.rules.iter().map(|(name, rules)| ListView {
            name: name.clone(),
            owner: ListOwner::Operator,
            size: rules.len() as u64,
            deny_only: self.shared_lists.deny_only.contains(name),
            rules: None,
        });
        let own = rows.lists().await?.into_iter().map(|list| ListView {
            name: list.name,
            owner: ListOwner::Organisation,
            size: list.size,
            deny_only: list.is_deny_only,
            rules: None,
        });
        Ok(shared.chain(own).map(|view| (view.name.clone(), view)).collect())
    }
}

pub(crate) async fn write_list<'a>(
    change: &mut Change,
    by: &'a Author,
    name: &str,
    rules: &[Rule],
    deny_only: bool,
) -> Result<Record<'a>> {
    // A damaged list must not block this write, because writing the list again is the way to repair it.
    let before = change.list(name).await.ok().flatten().unwrap_or_default();
    change.put_list(name, rules, deny_only).await?;
    let detail = [
        Some(("name", name.to_owned())),
        deny_only.then(|| ("deny_only", "true".to_owned())),
        only_in("added", rules, &before),
        only_in("removed", &before, rules),
    ];
    Ok(record(Kind::ListSet, by).with_detail(detail.into_iter().flatten()))
}

pub(crate) async fn remove_list<'a>(change: &mut Change, by: &'a Author, name: &str) -> Result<Record<'a>> {
    change.delete_list(name).await?;
    Ok(record(Kind::ListDeleted, by).with_detail([("name", name.to_owned())]))
}

fn is_allowing(field: &str) -> bool {
    field.ends_with("allow_lists")
}
