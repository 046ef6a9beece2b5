//! Manages secrets. An admin can set a secret's confidential part, but can never read it back.

mod kinds;
mod new;
mod placement;

use std::sync::Arc;

use jiff::Timestamp;
use lockkeeper_broker::Check;
use lockkeeper_credentials::SecretCache;
use lockkeeper_policy::{
    Author, Binding, Endpoint, Kind, OrgId, PatternScope, Record, SecretSpec, Target, Traffic, check_name,
    decide,
};
use lockkeeper_state::Org;
use lockkeeper_store::{Change, ChangeKind, Keyring, SecretRow, Store};
use serde::Serialize;
use utoipa::ToSchema;

pub use self::new::{CheckedSecret, NewSecret};
pub(crate) use self::{
    kinds::{checked_params, checked_scopes, confidential_field},
    new::check_hosts,
};
use crate::{Admin, Changes, Error, Page, Paging, Result, TrialView, now, record, summary};

const MOST_SECRETS: i64 = 1000;

#[derive(Debug, Serialize, ToSchema)]
pub struct SecretView {
    pub name: String,
    #[serde(flatten)]
    pub binding: Binding,
    #[schema(value_type = String, format = DateTime)]
    pub updated_at: Timestamp,
}

/// Manages an organisation's secrets.
pub struct SecretAdmin {
    pub(crate) store: Arc<Store>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) changes: Arc<Changes>,
    pub(crate) cache: Arc<SecretCache>,
    pub(crate) google_token_url: Endpoint,
}

impl SecretAdmin {
    pub async fn put_secret(&self, admin: &Admin, name: &str, new: NewSecret) -> Result<SecretView> {
        check_name(name).map_err(|invalid| Error::in_field("name", invalid))?;
        let secret = new.check(name, &self.google_token_url)?;
        self.check_source(&*self.changes.org_in_memory(&admin.0.org).await?, &secret)?;
        let (mut change, _) = self.changes.begin(&admin.0).await?;
        let replaced = change.secret(name).await.ok().flatten();
        let record = self.write_secret(&mut change, &admin.0.author, &secret).await?;
        let updated_at = record.time;
        self.changes.commit(change, ChangeKind::Org, record).await?;
        self.revoke_tokens_of(&admin.0.org, replaced).await;
        Ok(SecretView { name: secret.name, binding: secret.binding, updated_at })
    }

    pub(crate) fn check_source(&self, org: &Org, secret: &CheckedSecret) -> Result<()> {
        let Some(from) = secret.binding.spec.value_from() else { return Ok(()) };
        self.cache.check_source(org, from).map_err(|advice| Error::in_field("value_from", advice))
    }

    pub(crate) async fn write_secret<'a>(
        &self,
        change: &mut Change,
        by: &'a Author,
        CheckedSecret { name, binding, sealed }: &CheckedSecret,
    ) -> Result<Record<'a>> {
        if change.count_other_secrets(name).await? >= MOST_SECRETS {
            return Err(Error::QuotaReached(format!("an organisation has at most {MOST_SECRETS} secrets")));
        }
        let record = record(Kind::SecretSet, by).with_detail(detail(name, binding));
        change.put_secret(name, binding, sealed, &self.keyring, record.time).await?;
        Ok(record)
    }

    pub async fn secret(&self, admin: &Admin, name: &str) -> Result<SecretView> {
        let row = self.store.of(&admin.0.org).await?.secret(name).await?;
        row.map(SecretView::from).ok_or(Error::NotFound("secret"))
    }

    pub async fn secrets(&self, admin: &Admin, paging: &Paging) -> Result<Page<SecretView>> {
        let rows = self.store.of(&admin.0.org).await?.secrets().await?;
        let views = rows.into_iter().map(SecretView::from).collect();
        paging.page_of_all(views, |secret| secret.name.clone())
    }

    pub async fn delete_secret(&self, admin: &Admin, name: &str) -> Result<()> {
        let mut change = self.store.change(&admin.0.org).await?;
        if !change.has_secret(name).await? {
            return Err(Error::NotFound("secret"));
        }
        let deleted = change.secret(name).await.ok().flatten();
        let record = remove_secret(&mut change, &admin.0.author, name).await?;
        self.changes.commit(change, ChangeKind::Org, record).await?;
        self.changes.erase_deleted().await;
        self.revoke_tokens_of(&admin.0.org, deleted).await;
        Ok(())
    }

    /// Obtains the secret's credential afresh, and says what is wrong if that fails. The test is recorded before it runs.
    pub async fn try_secret(&self, admin: &Admin, name: &str) -> Result<TrialView> {
        let org = self.changes.org_in_memory(&admin.0.org).await?;
        let (mut change, _) = self.changes.begin(&admin.0).await?;
        let secret = change.secret(name).await?.ok_or(Error::NotFound("secret"))?;
        let record = record(Kind::SecretTested, &admin.0.author).with_detail([("name", name.to_owned())]);
        self.changes.commit(change, ChangeKind::Key, record).await?;
        let (ok, message) = match self.cache.try_secret(&org, &secret).await {
            Ok(shown) => (true, format!("{shown}{}", refused_hosts(&org, &secret.binding))),
            Err(failure) => (false, failure.to_string()),
        };
        Ok(TrialView {
            ok,
            checks: vec![Check { name: "credential", ok, code: None, message: Some(message) }],
        })
    }

    pub(crate) async fn revoke_tokens_of(&self, org: &OrgId, secret: Option<SecretRow>) {
        if let Some((org, secret)) = self.changes.replica.org(org).zip(secret) {
            let cache = self.cache.clone();
            // It has a task of its own, so that it is finished even if the admin's client goes away.
            tokio::spawn(async move { cache.revoke_replaced(&org, &secret).await }).await.ok();
        }
    }
}

pub(crate) async fn remove_secret<'a>(change: &mut Change, by: &'a Author, name: &str) -> Result<Record<'a>> {
    change.delete_secret(name, now()).await?;
    Ok(record(Kind::SecretDeleted, by).with_detail([("name", name.to_owned())]))
}

/// Names the secret's hosts that the policy refuses. That does not fail the test, since the secret itself is in order.
fn refused_hosts(org: &Org, binding: &Binding) -> String {
    let exact = binding.hosts.iter().filter(|rule| *rule.host.reach() == PatternScope::Exact);
    let targets = exact.map(|rule| Target { host: rule.host.base().clone(), port: rule.port.unwrap_or(443) });
    let refused = org.with_egress(|egress, lists| {
        let refused = targets.filter(|target| decide(egress, &[], lists, target, Traffic::Tunnel).is_err());
        Vec::from_iter(refused.map(|target| target.to_string()))
    });
    if refused.is_empty() {
        String::new()
    } else {
        format!("; but the policy does not allow {} yet", refused.join(", "))
    }
}

fn detail(name: &str, binding: &Binding) -> Vec<(&'static str, String)> {
    let mut detail = vec![
        ("name", name.to_owned()),
        ("kind", binding.spec.kind().to_string()),
        ("hosts", summary(&binding.hosts)),
        match &binding.spec {
            SecretSpec::Static(spec) => ("placement", summary(&spec.placement)),
            spec => ("settings", summary(spec)),
        },
        ("other_credentials", binding.other_credentials.to_string()),
    ];
    detail.extend(binding.spec.value_from().map(|from| ("value_from", from.to_string())));
    detail.extend(binding.actors.as_ref().map(|actors| ("actors", summary(actors))));
    detail.extend(binding.private.then(|| ("private", true.to_string())));
    detail
}

impl From<SecretRow> for SecretView {
    fn from(SecretRow { name, binding, updated_at, .. }: SecretRow) -> Self {
        Self { name, binding, updated_at }
    }
}
