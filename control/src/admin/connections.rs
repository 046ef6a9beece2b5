//! Makes, lists and removes the connections of people and agents to their accounts.

use std::sync::Arc;

use jiff::Timestamp;
use lockkeeper_broker::{AgentIdentity, AuthCompleted, Begun, Broker, Headers};
use lockkeeper_policy::{Actor, ActorKind, Author, ConnectionId, Kind, OrgId, Record, check_text};
use lockkeeper_state::ReplicaState;
use lockkeeper_store::{
    ChangeKind, ConnectionRow, ConnectorRow, Keyring, OrgStore, PendingCalls, Store, TokenHash, random_id,
};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::connectors::{ADMINS_OF, about};
use crate::{
    Admin, Changes, ConnectorAdmin, ConsoleUser, Error, Page, Paging, Person, RequestInput, Result, now,
};

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewConnection {
    pub connector: String,
}

/// Has no `Debug`, since the address holds a code.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Callback {
    /// The whole address that the provider sent the browser to.
    pub callback_url: String,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct OwnHeaders {
    /// A value for each of the connector's `actor_headers`.
    #[schema(value_type = std::collections::BTreeMap<String, String>)]
    pub headers: Headers,
}

impl RequestInput for OwnHeaders {}
impl RequestInput for NewConnection {}
impl RequestInput for Callback {}

#[derive(Debug, Serialize, ToSchema)]
pub struct ConnectionView {
    pub id: ConnectionId,
    pub connector: String,
    pub actor: Actor,
    /// The account's address. For an agent, the one that it is pinned to.
    pub mailbox: Option<String>,
    /// `active`, or `reconnect` once the provider has refused its grant.
    pub state: &'static str,
    /// What the person consented to.
    pub scopes: Option<Vec<String>>,
    /// At Microsoft and Google: those that the consent covers, whatever the policy says of them.
    pub tools: Vec<String>,
    /// At an MCP server: the headers that are the actor's credential.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    pub header_names: Vec<String>,
    /// An agent's own app or service account.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub client_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
}

/// The kind of OAuth flow that a browser finishes when it comes back from a provider.
pub enum CallbackKind {
    Connection,
    /// An admin's consent for the connector of this name.
    AdminConsent(String),
}

/// Manages people's and agents' connections.
pub struct ConnectionAdmin {
    pub(crate) store: Arc<Store>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) replica: Arc<ReplicaState>,
    pub(crate) broker: Arc<Broker>,
    pub(crate) changes: Arc<Changes>,
    pub(crate) connectors: Arc<ConnectorAdmin>,
}

impl ConnectionAdmin {
    /// Returns the kind of flow that `state` stands for, or `None` if `user` cannot finish that flow. This does not use
    /// up `state`.
    pub async fn flow_of(&self, user: &ConsoleUser, state: &str) -> Result<Option<CallbackKind>> {
        let starter =
            self.store.starter_of(user.org(), &TokenHash::of(state.as_bytes())).await?.unwrap_or_default();
        let is_own = user.acting_as::<Person>().is_some_and(|person| person.actor().to_string() == starter);
        let consent = starter.strip_prefix(ADMINS_OF).filter(|_| user.acting_as::<Admin>().is_some());
        Ok(consent
            .map(|name| CallbackKind::AdminConsent(name.to_owned()))
            .or(is_own.then_some(CallbackKind::Connection)))
    }

    /// Whether anybody can still finish the flow that `state` stands for.
    pub async fn is_under_way(&self, state: &str) -> Result<bool> {
        Ok(self.store.has_sign_in(&TokenHash::of(state.as_bytes()), now()).await?)
    }

    pub async fn begin_connection(&self, person: &Person, new: &NewConnection) -> Result<Begun> {
        let org = self.changes.entitled_to_connectors(&person.0.org).await?;
        let row = self.connectors.find_connector(&person.0.org, &new.connector).await?;
        Ok(self.broker.connectors.begin_sign_in(&org, row, &person.actor()).await?)
    }

    pub async fn complete_connection(&self, person: &Person, callback: &Callback) -> Result<ConnectionView> {
        let org = self.changes.entitled_to_connectors(&person.0.org).await?;
        let completed = self
            .broker
            .connectors
            .finish_sign_in(&org, &person.actor().to_string(), &callback.callback_url)
            .await?;
        let completed = completed.ok_or(Error::NotFound(
            "sign-in of this person's under way; it lasts 15 minutes, and can be finished once",
        ))?;
        self.store_connection(&org.id, person.actor(), completed, &person.0.author).await
    }

    pub async fn put_own_headers(
        &self,
        person: &Person,
        connector: &str,
        own: OwnHeaders,
    ) -> Result<ConnectionView> {
        self.changes.entitled_to_connectors(&person.0.org).await?;
        let credential = own
            .headers
            .of_actor(self.connectors.find_connector(&person.0.org, connector).await?, ActorKind::Person);
        let credential = credential.map_err(|problem| Error::Invalid(problem.into()))?;
        self.store_connection(&person.0.org, person.actor(), credential, &person.0.author).await
    }

    pub async fn own_connections(&self, person: &Person, paging: &Paging) -> Result<Page<ConnectionView>> {
        paging.page_of_all(self.connections_of(&person.0.org, &person.actor()).await?, |view| {
            view.connector.clone()
        })
    }

    /// Removes one of the person's connections. `which` is the connection's id, or its connector's name.
    pub async fn disconnect(&self, person: &Person, which: &str) -> Result<()> {
        let removed = self
            .remove(&person.0.org, &person.actor(), &person.0.author, |row, connector| {
                row.id.as_str() == which || connector.name == which
            })
            .await;
        removed?.then_some(()).ok_or(Error::NotFound("connection"))
    }

    pub async fn connections_to(
        &self,
        admin: &Admin,
        connector: &str,
        paging: &Paging,
    ) -> Result<Page<ConnectionView>> {
        let connector = self.connectors.find_connector(&admin.0.org, connector).await?;
        let after = paging.cursor.as_deref().unwrap_or_default();
        let limit = paging.rows_to_read()?;
        let rows = self.store.of(&admin.0.org).await?.connections_to(&connector.id, after, limit).await?;
        paging.page(rows.into_iter().map(|row| self.connection_view(&connector, row)), |view| {
            view.id.to_string()
        })
    }

    pub async fn connections_of_person(
        &self,
        admin: &Admin,
        id: &str,
        paging: &Paging,
    ) -> Result<Page<ConnectionView>> {
        paging.page_of_all(self.connections_of(&admin.0.org, &actor(ActorKind::Person, id)).await?, |view| {
            view.connector.clone()
        })
    }

    /// Removes all of a person's connections. It is not an error if there are none.
    pub async fn disconnect_person(&self, admin: &Admin, id: &str) -> Result<()> {
        self.remove(&admin.0.org, &actor(ActorKind::Person, id), &admin.0.author, |_, _| true).await.map(drop)
    }

    pub async fn put_agent_connection(
        &self,
        admin: &Admin,
        id: &str,
        connector: &str,
        identity: AgentIdentity,
    ) -> Result<ConnectionView> {
        check_text(id, 256).map_err(|invalid| Error::in_field("id", invalid))?;
        self.changes.entitled_to_connectors(&admin.0.org).await?;
        let credential = self
            .broker
            .connectors
            .agent_credential(self.connectors.find_connector(&admin.0.org, connector).await?, identity)?;
        self.store_connection(&admin.0.org, actor(ActorKind::Agent, id), credential, &admin.0.author).await
    }

    pub async fn agent_connection(&self, admin: &Admin, id: &str, connector: &str) -> Result<ConnectionView> {
        let all = self.connections_of(&admin.0.org, &actor(ActorKind::Agent, id)).await?;
        all.into_iter().find(|view| view.connector == connector).ok_or(Error::NotFound("connection"))
    }

    pub async fn delete_agent_connection(&self, admin: &Admin, id: &str, name: &str) -> Result<()> {
        let removed = self
            .remove(&admin.0.org, &actor(ActorKind::Agent, id), &admin.0.author, |_, connector| {
                connector.name == name
            })
            .await;
        removed?.then_some(()).ok_or(Error::NotFound("connection"))
    }

    /// Stores an actor's connection. Connecting the same account again keeps the existing connection, and so keeps the
    /// approvals that wait on it.
    async fn store_connection(
        &self,
        org: &OrgId,
        actor: Actor,
        completed: AuthCompleted,
        by: &Author,
    ) -> Result<ConnectionView> {
        // The credential is tried before anything is replaced, so that a mistyped key cannot displace a working one.
        if let Some(refusal) =
            self.broker.connectors.refusal_of(&self.changes.org_in_memory(org).await?, &completed).await?
        {
            return Err(Error::in_field("headers", format!("{refusal}, so it was not saved; check the key")));
        }
        let mut change = self.store.change(org).await?;
        let account = completed.account.clone();
        let connector =
            change.connector_by_id(&completed.connector.id).await?.ok_or(Error::NotFound("connector"))?;
        let mut row = ConnectionRow {
            id: random_id(ConnectionId::PREFIX),
            org: org.clone(),
            connector: connector.id.clone(),
            actor,
            number: 0,
            account,
            created_at: now(),
            lost_at: None,
        };
        match change.connections_of(&row.actor).await?.into_iter().find(|old| old.connector == connector.id) {
            Some(old)
                if !old.account.key.is_empty()
                    && (&old.account.key, &old.account.address)
                        == (&row.account.key, &row.account.address) =>
            {
                row.id = old.id;
                row.created_at = old.created_at;
            }
            Some(old) => {
                self.broker.reaper.withdraw(&mut change, PendingCalls::OnConnection(&old.id), by).await?;
                change.delete_connection(&old.id).await?;
            }
            None => {}
        }
        change.put_connection(&row, &completed.seal(&self.keyring, &row)?).await?;
        self.changes
            .commit(
                change,
                ChangeKind::Connections(row.actor.clone()),
                describe(Kind::ConnectionMade, by, &connector, &row),
            )
            .await?;
        // The tools that the server shows this actor join the review queue. If they cannot be read now, they are read
        // when the connection is first used.
        if let Some(org) = self.replica.org(org).filter(|_| connector.spec.server.is_some()) {
            let stored = org.connection(&row.actor, &connector).map(|stored| Some((*stored).clone()));
            self.broker.connectors.refresh_tools(&org, connector.clone(), Vec::from_iter(stored)).await.ok();
        }
        Ok(self.connection_view(&connector, row))
    }

    /// Deletes the actor's connections that `chosen` selects, and then asks each provider to revoke the tokens. Returns
    /// false if no connection was selected.
    async fn remove(
        &self,
        org: &OrgId,
        actor: &Actor,
        by: &Author,
        chosen: impl Fn(&ConnectionRow, &ConnectorRow) -> bool,
    ) -> Result<bool> {
        let mut change = self.store.change(org).await?;
        let mut removed = Vec::new();
        for (connector, row) in with_connectors(&mut change, actor)
            .await?
            .into_iter()
            .filter(|(connector, row)| chosen(row, connector))
        {
            self.broker.reaper.withdraw(&mut change, PendingCalls::OnConnection(&row.id), by).await?;
            let tokens = change.tokens(&row.id).await?;
            change.delete_connection(&row.id).await?;
            removed.push((connector, row, tokens));
        }
        let change_kind = || ChangeKind::Connections(actor.clone());
        let Some(((connector, row, _), others)) = removed.split_last() else { return Ok(false) };
        for (connector, row, _) in others {
            change.also(org, change_kind(), describe(Kind::ConnectionRemoved, by, connector, row));
        }
        self.changes
            .commit(change, change_kind(), describe(Kind::ConnectionRemoved, by, connector, row))
            .await?;
        self.changes.erase_deleted().await;

        for (connector, row, tokens) in removed {
            if let Some((org, tokens)) = self.replica.org(org).zip(tokens)
                && let Err(fault) = self.broker.connectors.revoke(&org, connector, &row, &tokens.sealed).await
            {
                tracing::warn!(connection = %row.id, %fault, "a connection is deleted, but its provider could not be told");
            }
        }
        Ok(true)
    }

    async fn connections_of(&self, org: &OrgId, actor: &Actor) -> Result<Vec<ConnectionView>> {
        let all = with_connectors(&mut self.store.of(org).await?, actor).await?;
        Ok(all.into_iter().map(|(connector, row)| self.connection_view(&connector, row)).collect())
    }

    fn connection_view(&self, connector: &ConnectorRow, row: ConnectionRow) -> ConnectionView {
        ConnectionView {
            tools: self.broker.resolver.tools_covered(connector, &row),
            id: row.id,
            connector: connector.name.clone(),
            actor: row.actor,
            mailbox: row.account.address,
            state: if row.lost_at.is_some() { "reconnect" } else { "active" },
            scopes: row.account.scopes,
            header_names: row.account.header_names,
            client_id: row.account.client_id,
            tenant: row.account.tenant,
            created_at: row.created_at,
        }
    }
}

async fn with_connectors(rows: &mut OrgStore, actor: &Actor) -> Result<Vec<(ConnectorRow, ConnectionRow)>> {
    let connectors = rows.connectors().await?;
    let connections = rows.connections_of(actor).await?;
    let pair = |row: ConnectionRow| {
        Some((connectors.iter().find(|connector| connector.id == row.connector)?.clone(), row))
    };
    Ok(connections.into_iter().filter_map(pair).collect())
}

fn actor(kind: ActorKind, id: &str) -> Actor {
    Actor { kind, id: id.to_owned() }
}

fn describe<'a>(
    kind: Kind,
    by: &'a Author,
    connector: &'a ConnectorRow,
    row: &'a ConnectionRow,
) -> Record<'a> {
    let account = &row.account;
    let detail = [
        ("mailbox", account.address.clone()),
        ("scopes", account.scopes.as_ref().map(crate::summary)),
        ("client_id", account.client_id.clone()),
    ];
    Record { actor: Some(&row.actor), ..about(kind, by, &connector.name) }
        .with_detail(detail.into_iter().filter_map(|(name, value)| Some((name, value?))))
}
