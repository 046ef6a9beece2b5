//! Creates, changes and deletes organisations for the operator.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use lockkeeper_policy::{
    Author, Entitlement, HumanDuration, Kind, OrgId, Quotas, Record, Role, Size, check_text, given,
};
use lockkeeper_state::ReplicaState;
use lockkeeper_store::{Change, ChangeKind, Keyring, OrgRow, OrgSettings, Store, Token, random_id};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{
    Changes, Error, NewKey, Operator, Page, Paging, RequestInput, Result, auth::keys, now,
    operator::authorities, record, summary,
};

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewOrg {
    /// Unique, in any letter case.
    pub name: String,
    /// All of them if omitted.
    pub entitlements: Option<BTreeSet<Entitlement>>,
    pub quotas: Option<Quotas>,
}

/// What is omitted stays as it is.
#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct OrgChange {
    pub suspended: Option<bool>,
    pub entitlements: Option<BTreeSet<Entitlement>>,
    #[serde(default)]
    pub quotas: QuotaChange,
}

/// A null lifts that quota.
#[derive(Debug, Default, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct QuotaChange {
    #[serde(deserialize_with = "given")]
    pub sessions: Option<Option<u32>>,
    #[serde(deserialize_with = "given")]
    pub connections: Option<Option<u32>>,
    #[serde(deserialize_with = "given")]
    pub requests_per_second: Option<Option<u32>>,
    #[serde(deserialize_with = "given")]
    pub buffered: Option<Option<Size>>,
    #[serde(deserialize_with = "given")]
    pub stored_data: Option<Option<Size>>,
    #[serde(deserialize_with = "given")]
    pub stored_trail: Option<Option<Size>>,
    #[serde(deserialize_with = "given")]
    pub trail_retention: Option<Option<HumanDuration>>,
    #[serde(deserialize_with = "given")]
    pub daily_requests: Option<Option<u64>>,
    #[serde(deserialize_with = "given")]
    pub daily_calls: Option<Option<u64>>,
    #[serde(deserialize_with = "given")]
    pub daily_upload: Option<Option<Size>>,
    #[serde(deserialize_with = "given")]
    pub daily_download: Option<Option<Size>>,
}

impl RequestInput for NewOrg {}
impl RequestInput for OrgChange {}

#[derive(Debug, Serialize, ToSchema)]
pub struct OrgView {
    pub id: OrgId,
    pub name: String,
    pub suspended: bool,
    pub entitlements: BTreeSet<Entitlement>,
    pub quotas: Quotas,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct CreatedOrg {
    #[serde(flatten)]
    pub org: OrgView,
    /// Shown only here.
    #[schema(value_type = String)]
    pub admin_key: Token,
    /// Shown only here.
    #[schema(value_type = String)]
    pub service_key: Token,
}

/// Manages organisations and their certificate authorities.
pub struct Orgs {
    pub(crate) store: Arc<Store>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) replica: Arc<ReplicaState>,
    pub(crate) changes: Arc<Changes>,
}

impl Orgs {
    pub async fn create_org(&self, _: &Operator, new: NewOrg) -> Result<CreatedOrg> {
        let (mut change, row) = insert_org(&self.store, &self.keyring, new).await?;
        let mut first_key = async |role| {
            let key = keys::insert(&mut change, NewKey { name: None, role, expires_in: None }).await?;
            change.also(
                &row.id,
                ChangeKind::Key,
                keys::describe(Kind::KeyCreated, &Author::Operator, &key.view),
            );
            Result::Ok(key.key)
        };
        let admin_key = first_key(Role::Admin).await?;
        let service_key = first_key(Role::Service).await?;
        self.commit_org(change, Kind::OrgCreated, &row).await?;
        Ok(CreatedOrg { org: row.into(), admin_key, service_key })
    }

    pub async fn orgs(&self, _: &Operator, paging: &Paging) -> Result<Page<OrgView>> {
        paging.page_of_numbered(self.store.orgs(paging.after_number()?, paging.rows_to_read()?).await?)
    }

    pub async fn org(&self, _: &Operator, id_or_name: &str) -> Result<OrgView> {
        self.changes.find_org(id_or_name).await.map(OrgView::from)
    }

    pub async fn change_org(&self, _: &Operator, id_or_name: &str, wanted: OrgChange) -> Result<OrgView> {
        let (mut change, mut row) = self.changes.begin_for_operator(id_or_name).await?;
        let OrgSettings { suspended, entitlements, quotas } = row.settings;
        row.settings = OrgSettings {
            suspended: wanted.suspended.unwrap_or(suspended),
            entitlements: wanted.entitlements.unwrap_or(entitlements),
            quotas: Quotas {
                sessions: wanted.quotas.sessions.unwrap_or(quotas.sessions),
                connections: wanted.quotas.connections.unwrap_or(quotas.connections),
                requests_per_second: wanted.quotas.requests_per_second.unwrap_or(quotas.requests_per_second),
                buffered: wanted.quotas.buffered.unwrap_or(quotas.buffered),
                stored_data: wanted.quotas.stored_data.unwrap_or(quotas.stored_data),
                stored_trail: wanted.quotas.stored_trail.unwrap_or(quotas.stored_trail),
                trail_retention: wanted.quotas.trail_retention.unwrap_or(quotas.trail_retention),
                daily_requests: wanted.quotas.daily_requests.unwrap_or(quotas.daily_requests),
                daily_calls: wanted.quotas.daily_calls.unwrap_or(quotas.daily_calls),
                daily_upload: wanted.quotas.daily_upload.unwrap_or(quotas.daily_upload),
                daily_download: wanted.quotas.daily_download.unwrap_or(quotas.daily_download),
            },
        };
        change.set_settings(&row.settings).await?;
        self.commit_org(change, Kind::OrgChanged, &row).await?;
        // Saving usage makes a new quota apply to today's usage at once. If this fails, the next periodic save has the
        // same effect.
        if row.settings.quotas != quotas && !row.settings.suspended {
            self.replica.usage.save_usage_of(&row.id).await.ok();
        }
        Ok(row.into())
    }

    pub async fn delete_org(&self, _: &Operator, id_or_name: &str) -> Result<()> {
        let (mut change, row) = self.changes.begin_for_operator(id_or_name).await?;
        change.delete_org().await?;
        self.commit_org(change, Kind::OrgDeleted, &row).await?;
        tracing::info!(org = %row.id, name = row.name, "organisation deleted");
        self.changes.erase_deleted().await;
        Ok(())
    }

    async fn commit_org(&self, change: Change, kind: Kind, row: &OrgRow) -> Result<()> {
        self.changes.commit(change, ChangeKind::Org, describe(kind, row)).await
    }
}

/// Creates an organisation called `name`, with no keys, if the database has never been changed. The record of its
/// creation reaches the trail through the outbox.
pub async fn create_first_org(store: &Store, keyring: &Keyring, name: &str) -> Result<()> {
    if !store.is_unused().await? {
        return Ok(());
    }
    match insert_org(store, keyring, NewOrg { name: name.into(), entitlements: None, quotas: None }).await {
        Ok((change, row)) => {
            Ok(change.commit(ChangeKind::Org, describe(Kind::OrgCreated, &row)).await.map(drop)?)
        }
        // Another replica started at the same moment.
        Err(Error::NameTaken) => Ok(()),
        Err(error) => Err(error),
    }
}

async fn insert_org(store: &Store, keyring: &Keyring, new: NewOrg) -> Result<(Change, OrgRow)> {
    let name = new.name.trim();
    check_text(name, 100).map_err(|invalid| Error::in_field("name", invalid))?;
    if name.to_lowercase().starts_with(OrgId::PREFIX)
        && name.len() == random_id::<String>(OrgId::PREFIX).len()
    {
        return Err(Error::in_field("name", "this looks like an organisation's id; choose another name"));
    }
    let settings = OrgSettings {
        suspended: false,
        entitlements: new.entitlements.unwrap_or_else(|| Entitlement::ALL.iter().copied().collect()),
        quotas: new.quotas.unwrap_or_default(),
    };
    let row = OrgRow { id: random_id(OrgId::PREFIX), name: name.into(), settings, created_at: now() };
    let authority = authorities::generate(keyring, &row.id)?;
    let mut change = store.change(&row.id).await?;
    if !change.insert_org(&row).await? {
        return Err(Error::NameTaken);
    }
    change.insert_authority(&authority).await?;
    Ok((change, row))
}

fn describe(kind: Kind, row: &OrgRow) -> Record<'static> {
    let OrgSettings { suspended, entitlements, quotas } = &row.settings;
    record(kind, &Author::Operator).with_detail([
        ("name", row.name.clone()),
        ("suspended", suspended.to_string()),
        ("entitlements", summary(entitlements)),
        ("quotas", summary(quotas)),
    ])
}

impl From<OrgRow> for OrgView {
    fn from(OrgRow { id, name, settings, created_at, .. }: OrgRow) -> Self {
        let OrgSettings { suspended, entitlements, quotas } = settings;
        Self { id, name, suspended, entitlements, quotas, created_at }
    }
}
