//! Sets, lists, tests and deletes an organisation's webhooks.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use lockkeeper_audit::{SigningSecret, WebhookDispatcher};
use lockkeeper_broker::Broker;
use lockkeeper_policy::{Author, Event, Kind, Record, Severity, WebhookSpec, check_name};
use lockkeeper_store::{
    Change, ChangeKind, DeliveryRow, Keyring, PendingCalls, Store, StoreError, WebhookRow, random_id,
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Admin, Changes, Error, Page, Paging, RequestInput, Result, now, record, summary};

const MOST_WEBHOOKS: usize = 20;

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewWebhook {
    /// Public, and https.
    pub url: String,
    /// `alert` and `approval` if omitted.
    pub events: Option<BTreeSet<Event>>,
    /// Alerts below this are not sent. `high` if omitted.
    pub min_severity: Option<Severity>,
    /// Makes a new secret though the URL stays.
    #[serde(default)]
    pub new_secret: bool,
}

impl RequestInput for NewWebhook {}

#[derive(Debug, Serialize, ToSchema)]
pub struct WebhookView {
    pub name: String,
    #[serde(flatten)]
    pub spec: WebhookSpec,
    /// Shown only when it is made: with a new webhook, a new URL or `new_secret`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
    pub state: WebhookState,
    /// Why the latest delivery that was tried has not arrived.
    pub failure: Option<String>,
    #[schema(value_type = String, format = DateTime)]
    pub updated_at: Timestamp,
}

/// By the latest delivery that was tried, a test included.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum WebhookState {
    Untried,
    Working,
    Failing,
    /// It takes no events, so nothing is sent to it.
    NoEvents,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct WebhookTrial {
    pub ok: bool,
    pub failure: Option<String>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct DeliveryView {
    /// Its `webhook-id`.
    pub id: String,
    pub event: String,
    pub state: DeliveryState,
    pub attempts: u64,
    /// Why the last attempt failed.
    pub failure: Option<String>,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub next_attempt_at: Option<Timestamp>,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
}

#[derive(Debug, Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "lowercase")]
pub enum DeliveryState {
    Waiting,
    Delivered,
    Failed,
}

/// A webhook that has been written to a change.
pub(crate) struct WrittenWebhook<'a> {
    pub row: WebhookRow,
    /// The signing secret, if it is new.
    pub secret: Option<String>,
    /// The webhook that had this name and another URL. Its deliveries are to be forgotten after the commit.
    pub replaced: Vec<WebhookRow>,
    pub record: Record<'a>,
}

/// Manages an organisation's webhooks.
pub struct WebhookAdmin {
    pub(crate) store: Arc<Store>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) dispatcher: Arc<WebhookDispatcher>,
    pub(crate) broker: Arc<Broker>,
    pub(crate) changes: Arc<Changes>,
}

impl WebhookAdmin {
    pub async fn put_webhook(&self, admin: &Admin, name: &str, new: NewWebhook) -> Result<WebhookView> {
        let spec = WebhookSpec::new(&new.url, new.events, new.min_severity)
            .map_err(|why| Error::in_field("url", why))?;
        self.check_webhook(admin, name, &spec).await?;
        let (mut change, _) = self.changes.begin(&admin.0).await?;
        let WrittenWebhook { row, secret, replaced, record } =
            self.write_webhook(&mut change, admin, name, spec, new.new_secret).await?;
        self.changes.commit(change, ChangeKind::Org, record).await?;
        self.forget_deliveries(admin, &replaced).await;
        Ok(WebhookView { secret, ..self.webhook_view(admin, row).await? })
    }

    /// Checks a webhook's name and address. That takes a look-up, so no change may be open.
    pub(crate) async fn check_webhook(&self, admin: &Admin, name: &str, spec: &WebhookSpec) -> Result<()> {
        check_name(name).map_err(|invalid| Error::in_field("name", invalid))?;
        let org = self.changes.org_in_memory(&admin.0.org).await?;
        self.dispatcher.check(&org, spec).await.map_err(|why| Error::in_field("url", why))
    }

    pub(crate) async fn write_webhook<'a>(
        &self,
        change: &mut Change,
        admin: &'a Admin,
        name: &str,
        spec: WebhookSpec,
        new_secret: bool,
    ) -> Result<WrittenWebhook<'a>> {
        let by = &admin.0.author;
        let (same_name, others): (Vec<_>, Vec<_>) =
            change.webhooks().await?.into_iter().partition(|row| row.name == name);
        if others.len() >= MOST_WEBHOOKS {
            return Err(Error::QuotaReached(format!("an organisation has at most {MOST_WEBHOOKS} webhooks")));
        } else if others.iter().any(|other| other.name.eq_ignore_ascii_case(name)) {
            return Err(Error::in_field(
                "name",
                "rules match names in any letter case, and another webhook has this one",
            ));
        }
        let (kept, replaced): (Vec<_>, Vec<_>) =
            same_name.into_iter().partition(|old| old.spec.url == spec.url);
        for old in &replaced {
            self.withdraw_callbacks(change, old, by).await?;
        }
        let id = kept.first().map_or_else(|| random_id("whk_"), |old| old.id.clone());
        let (shown, secret) = match kept.into_iter().next().filter(|_| !new_secret) {
            Some(old) => (None, old.secret),
            None => SigningSecret::generate(&self.keyring, &admin.0.org, WebhookRow::place(&id, &spec))
                .map(|(text, sealed)| (Some(text), sealed))?,
        };
        let row = WebhookRow { id, name: name.to_owned(), spec, secret, updated_at: now() };
        change.put_webhook(&row).await?;
        let mut record = about(Kind::WebhookSet, by, &row);
        record.detail.get_or_insert_default().extend([
            ("events", summary(&row.spec.events)),
            ("min_severity", row.spec.min_severity.to_string()),
            ("new_secret", shown.is_some().to_string()),
        ]);
        Ok(WrittenWebhook { row, secret: shown, replaced, record })
    }

    pub(crate) async fn remove_webhook<'a>(
        &self,
        change: &mut Change,
        by: &'a Author,
        row: &WebhookRow,
    ) -> Result<Record<'a>> {
        self.withdraw_callbacks(change, row, by).await?;
        change.delete_webhook(&row.name).await?;
        Ok(about(Kind::WebhookDeleted, by, row))
    }

    pub async fn webhook(&self, admin: &Admin, name: &str) -> Result<WebhookView> {
        self.webhook_view(admin, self.find_webhook(admin, name).await?).await
    }

    pub async fn webhooks(&self, admin: &Admin, paging: &Paging) -> Result<Page<WebhookView>> {
        let rows = self.store.of(&admin.0.org).await?.webhooks().await?;
        let mut views = Vec::new();
        for row in rows {
            views.push(self.webhook_view(admin, row).await?);
        }
        paging.page_of_all(views, |view| view.name.clone())
    }

    /// Deletes a webhook, along with the deliveries that are still waiting.
    pub async fn delete_webhook(&self, admin: &Admin, name: &str) -> Result<()> {
        let mut change = self.store.change(&admin.0.org).await?;
        let row = match change.webhook(name).await {
            Err(StoreError::Damaged(damage)) => {
                change.delete_damaged(&damage).await?;
                let record =
                    record(Kind::WebhookDeleted, &admin.0.author).with_detail([("name", name.to_owned())]);
                return self.changes.commit(change, ChangeKind::Org, record).await;
            }
            row => row?.ok_or(Error::NotFound("webhook"))?,
        };
        let record = self.remove_webhook(&mut change, &admin.0.author, &row).await?;
        self.changes.commit(change, ChangeKind::Org, record).await?;
        self.changes.erase_deleted().await;
        self.forget_deliveries(admin, &[row]).await;
        Ok(())
    }

    pub async fn try_webhook(&self, admin: &Admin, name: &str) -> Result<WebhookTrial> {
        let (mut change, org) = self.changes.begin(&admin.0).await?;
        let row = change.webhook(name).await?.ok_or(Error::NotFound("webhook"))?;
        self.changes
            .commit(change, ChangeKind::Key, about(Kind::WebhookTested, &admin.0.author, &row))
            .await?;
        let failure = self.dispatcher.test(&org.id, &row).await?;
        Ok(WebhookTrial { ok: failure.is_none(), failure })
    }

    /// Lists a webhook's deliveries, newest first.
    pub async fn deliveries(&self, admin: &Admin, name: &str, paging: &Paging) -> Result<Page<DeliveryView>> {
        let id = self.find_webhook(admin, name).await?.id;
        paging.page_of_numbered(
            self.store.deliveries(&admin.0.org, &id, paging.before_number()?, paging.rows_to_read()?).await?,
        )
    }

    async fn webhook_view(&self, admin: &Admin, row: WebhookRow) -> Result<WebhookView> {
        let last = self.store.last_tried_delivery(&admin.0.org, &row.id).await?;
        let state = match &last {
            _ if row.spec.events.is_empty() => WebhookState::NoEvents,
            None => WebhookState::Untried,
            Some(delivery) if delivery.failure.is_some() => WebhookState::Failing,
            Some(_) => WebhookState::Working,
        };
        let failure = last.and_then(|delivery| delivery.failure);
        Ok(WebhookView {
            name: row.name,
            spec: row.spec,
            secret: None,
            state,
            failure,
            updated_at: row.updated_at,
        })
    }

    async fn find_webhook(&self, admin: &Admin, name: &str) -> Result<WebhookRow> {
        self.store.of(&admin.0.org).await?.webhook(name).await?.ok_or(Error::NotFound("webhook"))
    }

    async fn withdraw_callbacks(&self, change: &mut Change, row: &WebhookRow, by: &Author) -> Result<()> {
        Ok(self.broker.reaper.withdraw(change, PendingCalls::OnConnector(&row.id.clone().into()), by).await?)
    }

    /// Deletes the deliveries of webhooks that were deleted or replaced. If this fails, the change to the webhooks
    /// stays committed, and the `WebhookDispatcher` drops the deliveries that are waiting.
    pub(crate) async fn forget_deliveries(&self, admin: &Admin, gone: &[WebhookRow]) {
        for row in gone {
            let forget = async {
                let mut change = self.store.change_trail(&admin.0.org).await?;
                change.forget_endpoint(&row.id).await?;
                change.commit().await
            };
            forget
                .await
                .unwrap_or_else(|error| tracing::warn!(%error, "cannot delete a webhook's deliveries"));
        }
    }
}

fn about<'a>(kind: Kind, by: &'a Author, row: &WebhookRow) -> Record<'a> {
    record(kind, by).with_detail([("name", row.name.clone()), ("host", row.spec.host())])
}

impl From<DeliveryRow> for DeliveryView {
    fn from(DeliveryRow { id, event, due_at, attempts, failure, created_at, .. }: DeliveryRow) -> Self {
        let state = match (due_at, &failure) {
            (Some(_), _) => DeliveryState::Waiting,
            (None, None) => DeliveryState::Delivered,
            (None, Some(_)) => DeliveryState::Failed,
        };
        Self { id, event, state, attempts, failure, next_attempt_at: due_at, created_at }
    }
}
