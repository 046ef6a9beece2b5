//! Applies a configuration in one change, so that it takes effect whole or not at all. A dry run drops the change.

use std::{collections::BTreeMap, sync::Arc};

use lockkeeper_config::Diagnostic;
use lockkeeper_policy::{
    Binding, Difference, Endpoint, Lists, NamedList, Policy, Record, SecretSpec, WebhookSpec, check_name,
};
use lockkeeper_state::Org;
use lockkeeper_store::{Change, ChangeKind, SecretRow, WebhookRow, is_same_secret};
use serde_json::{Value, json};

use super::{
    Applied, ApplyOptions, Configuration, ConfigurationAdmin, ItemAction, ItemChange, Mistakes, Wanted,
    export::{list_fields, secret_fields, webhook_fields},
    wanted::WantedWebhook,
    within,
};
use crate::{
    Admin, Error, NewList, NewSecret, Result,
    admin::{
        lists::{remove_list, write_list},
        policy::{policy_before, write_policy},
        secrets::{confidential_field, remove_secret},
    },
};

pub(super) const NOT_STORED: &str = "none is stored here; give it, as {env: NAME} or {file: PATH} in a file";

/// A change that is being put together, with what has been done in it.
pub(super) struct Draft<'a> {
    pub parts: &'a ConfigurationAdmin,
    pub admin: &'a Admin,
    pub org: Arc<Org>,
    pub prune: bool,
    pub change: Change,
    pub applied: Applied,
    pub records: Vec<Record<'a>>,
    replaced_secrets: Vec<SecretRow>,
    gone_webhooks: Vec<WebhookRow>,
}

impl ConfigurationAdmin {
    pub async fn apply(&self, admin: &Admin, wanted: Wanted, options: ApplyOptions) -> Result<Applied> {
        let Wanted { policy, lists, secrets, connectors, webhooks, mut warnings } = wanted;
        let mut mistakes = Mistakes::default();
        let org = self.changes.org_in_memory(&admin.0.org).await?;
        let draft_lists = self.lists_after(admin, &lists, options.prune).await?;
        // A rule may be for the tools of a connector that this document adds.
        if let Some(policy) = policy.as_ref().filter(|_| connectors.is_empty()) {
            let idle = self.policies.idle_tool_rules(admin, policy).await.unwrap_or_default();
            warnings.extend(idle.into_iter().map(|warning| within("policy", warning)));
        }
        let draft_policy = match &policy {
            Some(policy) => policy.clone(),
            None => self.policies.policy(admin).await?.policy,
        };
        // Addresses are looked up before the change begins, since it holds up other changes.
        let connector_names = self.connector_names(admin, &connectors).await?;
        let webhook_names = Vec::from_iter(webhooks.keys().cloned());
        let webhooks = self.check_webhooks(admin, webhooks, &mut mistakes).await?;
        let mut connectors =
            self.check_connectors(admin, connectors, (&draft_policy, &draft_lists), &mut mistakes).await?;

        let mut draft = Draft {
            parts: self,
            admin,
            org,
            prune: options.prune,
            change: self.changes.begin(&admin.0).await?.0,
            applied: Applied { warnings, ..Applied::default() },
            records: Vec::new(),
            replaced_secrets: Vec::new(),
            gone_webhooks: Vec::new(),
        };
        // Deleting comes first, so that what goes makes room for what comes.
        draft.prune_lists(&lists).await?;
        let sizes =
            BTreeMap::from_iter(draft.change.lists().await?.into_iter().map(|list| (list.name, list.size)));
        let mut shrinking_first = Vec::from_iter(&lists);
        shrinking_first
            .sort_by_key(|(name, new)| sizes.get(*name).is_none_or(|size| *size < new.rules.len() as u64));
        for (name, new) in shrinking_first {
            let item = format!("lists.{name}");
            mistakes.of(&item, draft.list(&item, name, new).await)?;
        }
        mistakes.of("policy", draft.policy(policy).await)?;
        let changes_rules = !draft.records.is_empty();
        draft.prune_secrets(&secrets).await?;
        for (name, new) in secrets {
            let item = format!("secrets.{name}");
            mistakes.of(&item, draft.secret(&item, &name, new).await)?;
        }
        for (name, is_named) in &connector_names {
            if !is_named {
                draft.prune_connector(name).await?;
            }
        }
        for name in connector_names.keys() {
            let item = format!("connectors.{name}");
            if let Some(checked) = connectors.remove(name) {
                mistakes.of(&item, draft.connector(&item, name, checked).await)?;
            }
        }
        draft.prune_webhooks(&webhook_names).await?;
        for (name, spec) in webhooks {
            let item = format!("webhooks.{name}");
            mistakes.of(&item, draft.webhook(&item, &name, spec).await)?;
        }
        mistakes.finish()?;

        if !options.dry_run {
            return draft.commit().await;
        }
        let mut applied = draft.abandon();
        if changes_rules {
            let replay = self.policies.replay_with_lists(admin, &draft_policy, &draft_lists, None).await?;
            applied.replay = Some(replay);
        }
        Ok(applied)
    }

    /// Returns the lists that the policy can name once `wanted` is applied.
    async fn lists_after(
        &self,
        admin: &Admin,
        wanted: &BTreeMap<String, NewList>,
        prune: bool,
    ) -> Result<Lists> {
        let mut lists =
            if prune { self.lists.shared_lists.indexed() } else { self.policies.named_lists(admin).await? };
        for (name, new) in wanted {
            let list = NamedList::new(name, &new.rules, None, new.deny_only == Some(true));
            lists.insert(name.clone(), list);
        }
        Ok(lists)
    }

    /// Returns the webhooks that are in order. An address that is stored already is not checked again.
    async fn check_webhooks(
        &self,
        admin: &Admin,
        wanted: BTreeMap<String, WantedWebhook>,
        mistakes: &mut Mistakes,
    ) -> Result<BTreeMap<String, WebhookSpec>> {
        let known = self.store.of(&admin.0.org).await?.webhooks().await?;
        let mut checked = BTreeMap::new();
        for (name, WantedWebhook { url, events, min_severity }) in wanted {
            let stored_url = known.iter().find(|row| row.name == name).map(|row| &row.spec.url);
            let check = async {
                let url = url.as_ref().or(stored_url).ok_or_else(|| Error::in_field("url", NOT_STORED))?;
                let spec =
                    WebhookSpec::new(url, events, min_severity).map_err(|why| Error::in_field("url", why))?;
                if stored_url != Some(&spec.url) {
                    self.webhooks.check_webhook(admin, &name, &spec).await?;
                }
                Ok(spec)
            };
            let outcome = check.await;
            checked.extend(mistakes.of(&format!("webhooks.{name}"), outcome)?.map(|spec| (name, spec)));
        }
        Ok(checked)
    }
}

impl Draft<'_> {
    async fn list(&mut self, item: &str, name: &str, new: &NewList) -> Result<()> {
        let deny_only = self.parts.lists.check_list(&mut self.change, name, new).await?;
        let head = self.change.lists().await?.into_iter().find(|list| list.name == name);
        let rules = self.change.list(name).await.ok().flatten();
        let before = rules.zip(head).map(|(rules, head)| list_fields(&rules, head.is_deny_only));
        if self.note(item, before, list_fields(&new.rules, deny_only), None) {
            let by = &self.admin.0.author;
            self.records.push(write_list(&mut self.change, by, name, &new.rules, deny_only).await?);
        }
        Ok(())
    }

    async fn policy(&mut self, wanted: Option<Policy>) -> Result<()> {
        let before = policy_before(&mut self.change).await?;
        if let Some(after) = wanted.as_ref().or(before.as_ref()) {
            self.parts.lists.check_lists(&mut self.change, after).await?;
        }
        if let Some(policy) = wanted
            && self.note("policy", before.as_ref().map(Policy::in_full), policy.in_full(), None)
        {
            self.records.push(write_policy(&mut self.change, &self.admin.0.author, policy, None).await?.1);
        }
        Ok(())
    }

    async fn secret(&mut self, item: &str, name: &str, new: NewSecret) -> Result<()> {
        let secrets = &self.parts.secrets;
        let field = confidential_field(new.kind);
        let old = self.change.secret(name).await.ok().flatten();
        if !new.has_value() {
            let old = old.filter(|old| old.binding.spec.kind() == new.kind);
            let old = old.ok_or_else(|| Error::in_field(field, NOT_STORED))?;
            let fields = secret_fields(&new.binding_beside(&old, &secrets.google_token_url)?);
            let differences = Difference::between(&secret_fields(&old.binding), &fields);
            let Some(Difference { field: changed, .. }) = differences.first() else { return Ok(()) };
            // Otherwise an admin could send a value that they do not know to a host of their own.
            let advice = format!(
                "a change to {changed} needs the value again; give it, as {{env: NAME}} or {{file: PATH}} in a file"
            );
            return Err(Error::in_field(field, advice));
        }
        check_name(name).map_err(|invalid| Error::in_field("name", invalid))?;
        let secret = new.check(name, &secrets.google_token_url)?;
        let stored_value = old.as_ref().and_then(|old| old.value.as_ref()?.open(&secrets.keyring).ok());
        let is_same = stored_value.is_some_and(|value| is_same_secret(&value, &secret.sealed))
            && old
                .as_ref()
                .is_some_and(|old| google_account(&old.binding) == google_account(&secret.binding));
        let before = old.as_ref().map(|old| secret_fields(&old.binding));
        if self.note(item, before, secret_fields(&secret.binding), (!is_same).then_some(field)) {
            secrets.check_source(&self.org, &secret)?;
            self.records.push(secrets.write_secret(&mut self.change, &self.admin.0.author, &secret).await?);
            self.replaced_secrets.extend(old);
        }
        Ok(())
    }

    async fn webhook(&mut self, item: &str, name: &str, spec: WebhookSpec) -> Result<()> {
        let old = self.change.webhook(name).await?.map(|old| old.spec);
        let has_moved = old.as_ref().is_some_and(|old| old.url != spec.url);
        if self.note(
            item,
            old.as_ref().map(webhook_fields),
            webhook_fields(&spec),
            has_moved.then_some("url"),
        ) {
            let written =
                self.parts.webhooks.write_webhook(&mut self.change, self.admin, name, spec, false).await?;
            self.records.push(written.record);
            self.gone_webhooks.extend(written.replaced);
            if let Some(noted) = self.applied.changes.last_mut() {
                noted.secret = written.secret;
            }
        }
        Ok(())
    }

    async fn prune_lists(&mut self, named: &BTreeMap<String, NewList>) -> Result<()> {
        for list in self.change.lists().await? {
            if !named.contains_key(&list.name) && self.note_unnamed(format!("lists.{}", list.name)) {
                self.records.push(remove_list(&mut self.change, &self.admin.0.author, &list.name).await?);
            }
        }
        Ok(())
    }

    async fn prune_secrets(&mut self, named: &BTreeMap<String, NewSecret>) -> Result<()> {
        for row in self.change.secrets().await? {
            if !named.contains_key(&row.name) && self.note_unnamed(format!("secrets.{}", row.name)) {
                self.records.push(remove_secret(&mut self.change, &self.admin.0.author, &row.name).await?);
                self.replaced_secrets.push(row);
            }
        }
        Ok(())
    }

    async fn prune_webhooks(&mut self, named: &[String]) -> Result<()> {
        for row in self.change.webhooks().await? {
            if !named.contains(&row.name) && self.note_unnamed(format!("webhooks.{}", row.name)) {
                let by = &self.admin.0.author;
                self.records.push(self.parts.webhooks.remove_webhook(&mut self.change, by, &row).await?);
                self.gone_webhooks.push(row);
            }
        }
        Ok(())
    }

    /// Notes how an item differs from what is stored, and returns whether it does. `hidden` names a field that has
    /// changed in a way that `before` and `after` may not show.
    pub(super) fn note(
        &mut self,
        item: &str,
        before: Option<Value>,
        after: Value,
        hidden: Option<&str>,
    ) -> bool {
        let action = if before.is_some() { ItemAction::Change } else { ItemAction::Add };
        let hidden = hidden.filter(|_| before.is_some());
        let mut differences = Difference::between(&before.unwrap_or(json!({})), &after);
        for values in differences.iter_mut().flat_map(|found| [&mut found.removed, &mut found.added]) {
            *values = std::mem::take(values).into_iter().flat_map(shown).collect();
        }
        differences.retain(|found| !found.removed.is_empty() || !found.added.is_empty());
        if let Some(field) = hidden.filter(|field| differences.iter().all(|found| found.field != *field)) {
            differences.push(Difference {
                field: field.into(),
                removed: vec![ItemChange::HIDDEN.into()],
                added: vec![ItemChange::HIDDEN.into()],
            });
        }
        if differences.is_empty() {
            return false;
        }
        self.applied.changes.push(ItemChange { item: item.into(), action, differences, secret: None });
        true
    }

    /// Notes an item that the document does not name, and returns whether it is to be deleted.
    pub(super) fn note_unnamed(&mut self, item: String) -> bool {
        if self.prune {
            let action = ItemAction::Delete;
            self.applied.changes.push(ItemChange { item, action, differences: Vec::new(), secret: None });
        } else {
            self.applied.unnamed.push(item);
        }
        self.prune
    }

    pub(super) fn warn(&mut self, item: &str, message: String) {
        self.applied.warnings.push(Diagnostic::in_field(item, message));
    }

    async fn commit(self) -> Result<Applied> {
        let Self { parts, admin, mut change, applied, mut records, replaced_secrets, gone_webhooks, .. } =
            self;
        let Some(last) = records.pop() else { return Ok(applied) };
        for record in records {
            change.also(&admin.0.org, ChangeKind::Key, record);
        }
        parts.changes.commit(change, ChangeKind::Org, last).await?;
        parts.changes.erase_deleted().await;
        parts.webhooks.forget_deliveries(admin, &gone_webhooks).await;
        for secret in replaced_secrets {
            parts.secrets.revoke_tokens_of(&admin.0.org, Some(secret)).await;
        }
        Ok(applied)
    }

    fn abandon(mut self) -> Applied {
        for change in &mut self.applied.changes {
            change.secret = None;
        }
        self.applied
    }
}

/// Returns what a Google secret has from its key file and from the operator, which a document does not show.
fn google_account(binding: &Binding) -> Option<(&String, &Option<String>, &Endpoint)> {
    let SecretSpec::Google(spec) = &binding.spec else { return None };
    Some((&spec.client_email, &spec.project_id, &spec.token_url))
}

/// Returns the values that a difference shows for `value`: none for an absent field, and a list's entries one by one.
fn shown(value: Value) -> Vec<Value> {
    match value {
        Value::Null => Vec::new(),
        Value::Array(entries) => entries,
        _ if value == Configuration::stored() => vec![ItemChange::HIDDEN.into()],
        Value::Object(headers) if headers.values().any(|value| *value == Configuration::stored()) => {
            headers.keys().map(|name| format!("{name}: {}", ItemChange::HIDDEN).into()).collect()
        }
        _ => vec![value],
    }
}
