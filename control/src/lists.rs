//! Named lists of rules: an organisation's own, and the operator's, which every organisation can use.

use std::collections::BTreeMap;

use lockkeeper_config::ListKind;
use lockkeeper_policy::{Kind, Policy, Rule, check_name};
use lockkeeper_store::{OrgStore, Subject};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Admin, Control, Error, Input, Page, Paging, Result, policy::only_in, record};

const MOST_LISTS: usize = 100;
/// In all of an organisation's lists together.
const MOST_RULES: u64 = 100_000;

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewList {
    pub rules: Vec<Rule>,
}

impl Input for NewList {
    const RULES: &[(&str, ListKind)] = &[("rules", ListKind::Allow)];
}

#[derive(Debug, Serialize, ToSchema)]
pub struct ListView {
    pub name: String,
    pub owner: ListOwner,
    /// How many rules it has.
    pub size: u64,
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

impl Control {
    pub async fn put_list(&self, admin: &Admin, name: &str, NewList { rules }: NewList) -> Result<ListView> {
        check_name(name).map_err(|invalid| Error::in_field("name", invalid))?;
        let (mut change, _) = self.begin(&admin.0).await?;
        let (same, others): (Vec<_>, Vec<_>) =
            change.lists().await?.into_iter().partition(|list| list.name == name);
        if same.is_empty() && self.shared_lists.contains_key(name) {
            return Err(Error::OperatorsList);
        }
        if others.len() >= MOST_LISTS
            || others.iter().map(|list| list.size).sum::<u64>() + rules.len() as u64 > MOST_RULES
        {
            let limit =
                format!("an organisation has at most {MOST_LISTS} lists, with {MOST_RULES} rules in all");
            return Err(Error::QuotaReached(limit));
        }
        // Writing it anew is the way out of a damaged one.
        let before = change.list(name).await.ok().flatten().unwrap_or_default();
        change.put_list(name, &rules).await?;
        let detail = [
            Some(("name", name.to_owned())),
            only_in("added", &rules, &before),
            only_in("removed", &before, &rules),
        ];
        let record = record(Kind::ListSet, &admin.0.author).with_detail(detail.into_iter().flatten());
        self.commit(change, Subject::Org, record).await?;
        Ok(ListView::whole(name, ListOwner::Organisation, rules))
    }

    pub async fn list(&self, admin: &Admin, name: &str) -> Result<ListView> {
        let own = self
            .store
            .of(&admin.0.org)
            .await?
            .list(name)
            .await?
            .map(|rules| (ListOwner::Organisation, rules));
        let found = own.or_else(|| Some((ListOwner::Operator, self.shared_lists.get(name)?.clone())));
        found.map(|(owner, rules)| ListView::whole(name, owner, rules)).ok_or(Error::NotFound("list"))
    }

    pub async fn lists(&self, admin: &Admin, paging: &Paging) -> Result<Page<ListView>> {
        let all = self.usable_lists(&mut self.store.of(&admin.0.org).await?).await?;
        let views = all.into_iter().map(|(name, (owner, size))| ListView { name, owner, size, rules: None });
        paging.page_of_all(views.collect(), |list| list.name.clone())
    }

    pub async fn delete_list(&self, admin: &Admin, name: &str) -> Result<()> {
        let mut change = self.store.change(&admin.0.org).await?;
        match self.usable_lists(&mut change).await?.get(name).ok_or(Error::NotFound("list"))? {
            (ListOwner::Operator, _) => return Err(Error::OperatorsList),
            (ListOwner::Organisation, _) => {}
        }
        if let Some((field, _)) = change.policy().await?.policy.lists().find(|(_, used)| *used == name) {
            return Err(Error::ListInUse(field));
        }
        change.delete_list(name).await?;
        let record = record(Kind::ListDeleted, &admin.0.author).with_detail([("name", name.to_owned())]);
        self.commit(change, Subject::Org, record).await
    }

    pub(crate) async fn check_lists(&self, rows: &mut OrgStore, policy: &Policy) -> Result<()> {
        let usable = self.usable_lists(rows).await?;
        policy.lists().find(|(_, name)| !usable.contains_key(*name)).map_or(Ok(()), |(field, name)| {
            Err(Error::in_field(field, format!("there is no list called {name}; define it first")))
        })
    }

    async fn usable_lists(&self, rows: &mut OrgStore) -> Result<BTreeMap<String, (ListOwner, u64)>> {
        let shared = self
            .shared_lists
            .iter()
            .map(|(name, rules)| (name.clone(), (ListOwner::Operator, rules.len() as u64)));
        let own =
            rows.lists().await?.into_iter().map(|list| (list.name, (ListOwner::Organisation, list.size)));
        Ok(shared.chain(own).collect())
    }
}

impl ListView {
    fn whole(name: &str, owner: ListOwner, rules: Vec<Rule>) -> Self {
        Self { name: name.to_owned(), owner, size: rules.len() as u64, rules: Some(rules) }
    }
}
