//! Sets, lists, tests and deletes an organisation's connectors.

mod losses;
mod oauth;
mod plan;
mod servers;
mod spec;

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;
use lockkeeper_broker::{Begun, Broker, Check, ToolView};
use lockkeeper_policy::{
    Actor, Author, ConnectorKind, ConnectorSpec, Group, Kind, OAuthProviderSpec, Record,
};
use lockkeeper_store::{
    Change, ChangeKind, ConnectorRow, Keyring, OrgStore, PendingCalls, Store, StoreError,
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

pub use self::{losses::ConnectorLosses, spec::NewConnector};
use crate::{
    Admin, Callback, Changes, Error, Page, Paging, Person, RequestInput, Result, Worker, now, record,
};

pub(crate) const ADMINS_OF: &str = "admin:";

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewConsent {
    /// Ask for all that the app's registration lists, its application permissions included.
    pub for_agents: Option<bool>,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewTrial {
    /// Whose connection to try. If omitted, only the app's id and secret, or an MCP server's shared credential.
    pub actor: Option<Actor>,
}

impl RequestInput for NewConsent {}
impl RequestInput for NewTrial {}

#[derive(Debug, Serialize, ToSchema)]
pub struct ConnectorView {
    pub name: String,
    #[serde(flatten)]
    pub spec: ConnectorSpec,
    #[serde(flatten)]
    pub oauth: Option<OAuthProviderSpec>,
    /// Microsoft and Google: the scopes that a person is asked for.
    #[serde(rename = "scopes", skip_serializing_if = "Option::is_none")]
    pub providers_scopes: Option<Vec<String>>,
    /// MCP: the authorization server that people have been sent to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pinned_issuer: Option<String>,
    pub has_client_secret: bool,
    /// Whether an actor with no connection may call its tools, with the organisation's headers or with none.
    pub serves_unconnected: bool,
    /// Only in the reply to a change that has made it another connector, and so has destroyed something.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub dropped: Option<ConnectorLosses>,
    /// To be registered with the app.
    pub redirect_url: String,
    /// When Microsoft's admin consent was last given from here.
    #[schema(value_type = Option<String>, format = DateTime)]
    pub consented_at: Option<Timestamp>,
    #[schema(value_type = String, format = DateTime)]
    pub updated_at: Timestamp,
}

/// A connector that a person can connect to.
#[derive(Debug, Serialize, ToSchema)]
pub struct ConnectorOption {
    pub name: String,
    pub kind: ConnectorKind,
    pub groups: BTreeSet<Group>,
    /// The headers that the person must supply, in place of signing in.
    pub actor_headers: BTreeSet<String>,
    /// For the kind `oauth`, the hosts that the person's token would be sent to. Show them before the person connects.
    pub hosts: BTreeSet<String>,
    pub needs: Needs,
}

/// What a person must do before a connector's tools work for them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Needs {
    SignIn,
    /// Supply its `actor_headers`.
    OwnKey,
    /// An admin has given it the organisation's key, and there is no signing in.
    Nothing,
    /// The server has listed its tools without an account, and has not asked for one so far.
    NothingSoFar,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct TrialView {
    pub ok: bool,
    pub checks: Vec<Check>,
}

/// Manages an organisation's connectors.
pub struct ConnectorAdmin {
    pub(crate) store: Arc<Store>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) broker: Arc<Broker>,
    pub(crate) changes: Arc<Changes>,
}

impl ConnectorAdmin {
    pub async fn put_connector(&self, admin: &Admin, name: &str, new: NewConnector) -> Result<ConnectorView> {
        let row = self.new_row(name, &new)?;
        let org = self.changes.entitled_to_connectors(&admin.0.org).await?;
        if row.spec.server.is_some() {
            self.check_server(&org, &row, None).await?;
        }
        let (mut change, _) = self.changes.begin(&admin.0).await?;
        let plan = self.plan(&mut change, row, new).await?;
        let record = self.write_connector(&mut change, &admin.0.author, name, &plan).await?;
        self.changes.commit(change, ChangeKind::Org, record).await?;
        self.changes.erase_deleted().await;
        Ok(ConnectorView { dropped: plan.dropped, ..self.connector_view(admin, plan.row) })
    }

    pub async fn connector(&self, admin: &Admin, name: &str) -> Result<ConnectorView> {
        Ok(self.connector_view(admin, self.find_connector(&admin.0.org, name).await?))
    }

    pub async fn connectors(&self, admin: &Admin, paging: &Paging) -> Result<Page<ConnectorView>> {
        let rows = self.store.of(&admin.0.org).await?.connectors().await?;
        paging.page_of_all(rows.into_iter().map(|row| self.connector_view(admin, row)).collect(), |view| {
            view.name.clone()
        })
    }

    pub async fn connector_options(&self, person: &Person, paging: &Paging) -> Result<Page<ConnectorOption>> {
        let mut rows = self.store.of(&person.0.org).await?;
        let mut options = Vec::new();
        for row in rows.connectors().await? {
            let rules = row.spec.oauth.iter().flat_map(|provider| &provider.hosts);
            options.push(ConnectorOption {
                hosts: rules.map(|rule| rule.host.to_string()).collect(),
                needs: needs(&mut rows, &row).await?,
                name: row.name,
                kind: row.spec.kind,
                groups: row.spec.groups,
                actor_headers: row.spec.server.map(|server| server.actor_headers).unwrap_or_default(),
            });
        }
        paging.page_of_all(options, |option| option.name.clone())
    }

    /// Lists a worker's tools. A page holds 1000 by default, so that a worker that reads only the first page misses
    /// none.
    pub async fn tools(&self, worker: &Worker, paging: &Paging) -> Result<Page<ToolView>> {
        paging.of_1000().page_of_all(self.broker.resolver.tools(&worker.0).await, |tool| tool.name.clone())
    }

    pub async fn delete_connector(&self, admin: &Admin, name: &str) -> Result<()> {
        let mut change = self.store.change(&admin.0.org).await?;
        match change.connector(name).await {
            Err(StoreError::Damaged(damage)) => change.delete_damaged(&damage).await?,
            row => {
                let row = row?.ok_or(Error::NotFound("connector"))?;
                self.drop_connector(&mut change, &row, &admin.0.author).await?;
            }
        }
        self.changes
            .commit(change, ChangeKind::Org, about(Kind::ConnectorDeleted, &admin.0.author, name))
            .await?;
        self.changes.erase_deleted().await;
        Ok(())
    }

    pub async fn begin_admin_consent(&self, admin: &Admin, name: &str, new: NewConsent) -> Result<Begun> {
        let org = self.changes.entitled_to_connectors(&admin.0.org).await?;
        let row = self.find_connector(&admin.0.org, name).await?;
        Ok(self
            .broker
            .connectors
            .begin_admin_consent(&org, row, &admins_of(name), new.for_agents == Some(true))
            .await?)
    }

    pub async fn complete_admin_consent(
        &self,
        admin: &Admin,
        name: &str,
        callback: &Callback,
    ) -> Result<ConnectorView> {
        let org = self.changes.entitled_to_connectors(&admin.0.org).await?;
        let consented = self
            .broker
            .connectors
            .finish_admin_consent(&org, &admins_of(name), &callback.callback_url)
            .await?;
        let consented = consented.ok_or(Error::NotFound("consent under way"))?;
        let (mut change, _) = self.changes.begin(&admin.0).await?;
        let row = change.connector_by_id(&consented.id).await?.ok_or(Error::NotFound("connector"))?;
        let row = ConnectorRow { consented_at: Some(now()), ..row };
        change.put_connector(&row).await?;
        self.changes
            .commit(change, ChangeKind::Org, about(Kind::ConnectorConsented, &admin.0.author, name))
            .await?;
        Ok(self.connector_view(admin, row))
    }

    /// Tests a connector. The test is recorded before it runs, since it may use a person's token. The admin sees none
    /// of the data that the test reads.
    pub async fn try_connector(&self, admin: &Admin, name: &str, trial: NewTrial) -> Result<TrialView> {
        let org = self.changes.entitled_to_connectors(&admin.0.org).await?;
        let (mut change, _) = self.changes.begin(&admin.0).await?;
        let row = change.connector(name).await?.ok_or(Error::NotFound("connector"))?;
        let connection = match &trial.actor {
            Some(actor) => Some(
                change
                    .connections_of(actor)
                    .await?
                    .into_iter()
                    .find(|own| own.connector == row.id)
                    .ok_or(Error::NotFound("connection"))?,
            ),
            None => None,
        };
        self.changes
            .commit(
                change,
                ChangeKind::Key,
                Record { actor: trial.actor.as_ref(), ..about(Kind::ConnectorTested, &admin.0.author, name) },
            )
            .await?;
        let checks = self.broker.connectors.try_connector(&org, row, connection).await?;
        Ok(TrialView { ok: checks.iter().all(|check| check.ok), checks })
    }

    pub(crate) async fn find_connector(
        &self,
        org: &lockkeeper_policy::OrgId,
        name: &str,
    ) -> Result<ConnectorRow> {
        self.store.of(org).await?.connector(name).await?.ok_or(Error::NotFound("connector"))
    }

    pub(crate) async fn drop_connector(
        &self,
        change: &mut Change,
        row: &ConnectorRow,
        by: &Author,
    ) -> Result<()> {
        self.broker.reaper.withdraw(change, PendingCalls::OnConnector(&row.id), by).await?;
        Ok(change.delete_connector(&row.id).await?)
    }

    fn connector_view(&self, admin: &Admin, row: ConnectorRow) -> ConnectorView {
        let has_client_secret = self.broker.connectors.has_client_secret(&admin.0.org, &row);
        let ConnectorRow { name, mut spec, consented_at, updated_at, issuer, .. } = row;
        let providers = &self.broker.providers;
        ConnectorView {
            name,
            providers_scopes: (spec.server.is_none() && spec.oauth.is_none())
                .then(|| providers.scopes(&spec)),
            oauth: spec.oauth.take(),
            pinned_issuer: issuer,
            has_client_secret,
            serves_unconnected: spec.serves_unconnected(),
            dropped: None,
            spec,
            redirect_url: providers.redirect_url.clone(),
            consented_at,
            updated_at,
        }
    }
}

async fn needs(rows: &mut OrgStore, row: &ConnectorRow) -> Result<Needs> {
    let Some(server) = &row.spec.server else { return Ok(Needs::SignIn) };
    Ok(if !server.actor_headers.is_empty() {
        Needs::OwnKey
    } else if server.header_names.contains("authorization") {
        Needs::Nothing
    } else if row.issuer.is_some() || server.issuer.is_some() || row.spec.client_id.is_some() {
        Needs::SignIn
    } else if rows
        .catalogue(&row.id)
        .await?
        .is_some_and(|catalogue| catalogue.1.iter().any(|tool| tool.awaited.is_none()))
    {
        Needs::NothingSoFar
    } else {
        Needs::SignIn
    })
}

/// Returns the name that a connector's admin consent is begun under. The name stands for all of the organisation's
/// admins, since a short-lived admin key may expire before the consent is finished.
fn admins_of(connector: &str) -> String {
    format!("{ADMINS_OF}{connector}")
}

pub(crate) fn about<'a>(kind: Kind, by: &'a Author, connector: &'a str) -> Record<'a> {
    Record { connector: Some(connector), ..record(kind, by) }
}
