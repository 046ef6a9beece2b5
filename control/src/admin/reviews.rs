//! Lets an admin review the tools of an MCP server.

use std::{collections::BTreeMap, sync::Arc};

use lockkeeper_broker::{Broker, Catalogue, Refreshed, ReviewError, ToolReview};
use lockkeeper_policy::{Actor, Effect, Kind, Record, is_alias_of};
use lockkeeper_store::{Change, ChangeKind, ConnectorRow, OrgStore, Store};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::connectors::about;
use crate::{Admin, Changes, Error, Page, Paging, RequestInput, Result, summary};

/// The most connections that a refresh uses if it names no actor. The tools of the other connections are read when
/// those are next used.
const CONNECTIONS_REFRESHED: u32 = 20;

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewRefresh {
    /// Whose credential to read with. If omitted, the organisation's and those of up to 20 actors.
    pub actor: Option<Actor>,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewReview {
    /// Of the definition that was read.
    pub digest: String,
    pub effect: Effect,
    /// That of the tool as it was read. If given, the review is refused once the tool has another.
    pub revision: Option<String>,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewServerReview {
    /// That of the list of tools that was read, which stands for all that waits in it.
    pub digest: String,
    /// By the tools' names, or by digest where a tool's definitions are to differ.
    pub effects: Option<BTreeMap<String, Effect>>,
    /// For the tools that `effects` does not name.
    pub effect: Option<Effect>,
}

impl RequestInput for NewRefresh {}
impl RequestInput for NewReview {}
impl RequestInput for NewServerReview {}

#[derive(Debug, Serialize, ToSchema)]
pub struct ToolsView {
    #[serde(flatten)]
    pub page: Page<ToolReview>,
    /// Stands for all that waits for review, on every page. Null if nothing does.
    pub digest: Option<String>,
    /// Only in the reply to a refresh.
    #[serde(flatten)]
    pub refreshed: Option<Refreshed>,
}

/// Takes an admin's review of an MCP server's tools.
pub struct ReviewAdmin {
    pub(crate) store: Arc<Store>,
    pub(crate) broker: Arc<Broker>,
    pub(crate) changes: Arc<Changes>,
}

impl ReviewAdmin {
    /// Lists a server's tools with their reviews. A page holds 1000 by default.
    pub async fn server_tools(&self, admin: &Admin, name: &str, paging: &Paging) -> Result<ToolsView> {
        let (_, catalogue) = catalogue_of(&mut self.store.of(&admin.0.org).await?, name).await?;
        tools_view(name, &catalogue, paging)
    }

    /// Reads a server's tools again. The refresh is recorded before it runs, since it may use people's tokens.
    pub async fn refresh_tools(&self, admin: &Admin, name: &str, new: NewRefresh) -> Result<ToolsView> {
        let org = self.changes.entitled_to_connectors(&admin.0.org).await?;
        let (mut change, _) = self.changes.begin(&admin.0).await?;
        let row = server_named(&mut change, name).await?;
        let connections = match &new.actor {
            Some(actor) => {
                let own = change.connections_of(actor).await?.into_iter().find(|own| own.connector == row.id);
                vec![Some(own.ok_or(Error::NotFound("connection"))?)]
            }
            None => {
                let some = change
                    .connections_to(&row.id, "", CONNECTIONS_REFRESHED)
                    .await?
                    .into_iter()
                    .filter(|own| own.lost_at.is_none());
                row.spec.serves_unconnected().then_some(None).into_iter().chain(some.map(Some)).collect()
            }
        };
        let actors: Vec<_> = connections.iter().flatten().map(|own| own.actor.to_string()).collect();
        let record = about(Kind::ConnectorRefreshed, &admin.0.author, name)
            .with_detail([("actors", summary(&actors))]);
        self.changes.commit(change, ChangeKind::Key, record).await?;
        let refreshed = Some(self.broker.connectors.refresh_tools(&org, row, connections).await?);
        Ok(ToolsView { refreshed, ..self.server_tools(admin, name, &Paging::default()).await? })
    }

    pub async fn review_tool(
        &self,
        admin: &Admin,
        name: &str,
        tool: &str,
        new: NewReview,
    ) -> Result<ToolReview> {
        let (mut change, _) = self.changes.begin(&admin.0).await?;
        let (row, mut catalogue) = catalogue_of(&mut change, name).await?;
        let tool = &servers_own(&catalogue, name, tool);
        catalogue.check_revision(tool, new.revision.as_deref())?;
        catalogue.review(tool, new.digest.trim(), new.effect)?;
        let detail = [
            ("tool", tool.to_owned()),
            ("digest", new.digest.trim().to_owned()),
            ("effect", new.effect.to_string()),
        ];
        self.save(
            change,
            &row,
            &catalogue,
            about(Kind::ToolReviewed, &admin.0.author, name).with_detail(detail),
        )
        .await?;
        catalogue.view(name, tool).ok_or(Error::NotFound("tool"))
    }

    /// Reviews all the definitions that are waiting. Each gets a record of its own, as if it had been reviewed alone.
    pub async fn review_server(&self, admin: &Admin, name: &str, new: NewServerReview) -> Result<ToolsView> {
        let (mut change, _) = self.changes.begin(&admin.0).await?;
        let (row, mut catalogue) = catalogue_of(&mut change, name).await?;
        let effects = new.effects.into_iter().flatten();
        let effects = effects.map(|(tool, effect)| (servers_own(&catalogue, name, &tool), effect)).collect();
        let reviewed = catalogue.review_all(new.digest.trim(), &effects, new.effect)?;
        let mut records = reviewed.into_iter().map(|(tool, digest, effect)| {
            about(Kind::ToolReviewed, &admin.0.author, name).with_detail([
                ("tool", tool),
                ("digest", digest),
                ("effect", effect.to_string()),
            ])
        });
        let last = records.next_back().ok_or(ReviewError::StaleDigest)?;
        for record in records {
            change.also(&admin.0.org, ChangeKind::Key, record);
        }
        self.save(change, &row, &catalogue, last).await?;
        tools_view(name, &catalogue, &Paging::default())
    }

    pub async fn forget_definition(
        &self,
        admin: &Admin,
        name: &str,
        tool: &str,
        digest: &str,
        revision: Option<&str>,
    ) -> Result<()> {
        let mut change = self.store.change(&admin.0.org).await?;
        let (row, mut catalogue) = catalogue_of(&mut change, name).await?;
        let tool = &servers_own(&catalogue, name, tool);
        catalogue.check_revision(tool, revision)?;
        catalogue.forget(tool, digest)?;
        let detail = [("tool", tool.to_owned()), ("digest", digest.to_owned())];
        self.save(
            change,
            &row,
            &catalogue,
            about(Kind::ToolForgotten, &admin.0.author, name).with_detail(detail),
        )
        .await
    }

    /// Takes back every approval of a tool, which hides the tool from workers. It is not an error if there is none.
    pub async fn withdraw_tool(&self, admin: &Admin, name: &str, tool: &str) -> Result<()> {
        let mut change = self.store.change(&admin.0.org).await?;
        let (row, mut catalogue) = catalogue_of(&mut change, name).await?;
        let tool = &servers_own(&catalogue, name, tool);
        let mut records = catalogue.withdraw(tool)?.into_iter().map(|digest| {
            about(Kind::ToolForgotten, &admin.0.author, name)
                .with_detail([("tool", tool.to_owned()), ("digest", digest)])
        });
        let Some(last) = records.next_back() else { return Ok(()) };
        for record in records {
            change.also(&admin.0.org, ChangeKind::Key, record);
        }
        self.save(change, &row, &catalogue, last).await
    }

    async fn save(
        &self,
        mut change: Change,
        row: &ConnectorRow,
        catalogue: &Catalogue,
        record: Record<'_>,
    ) -> Result<()> {
        catalogue.write(&mut change, &row.id).await?;
        self.changes.commit(change, ChangeKind::Org, record).await
    }
}

async fn server_named(rows: &mut OrgStore, name: &str) -> Result<ConnectorRow> {
    match rows.connector(name).await?.ok_or(Error::NotFound("connector"))? {
        row if row.spec.server.is_some() => Ok(row),
        _ => Err(Error::in_field(
            "name",
            "only an MCP server's tools are reviewed, and this connector is none",
        )),
    }
}

async fn catalogue_of(rows: &mut OrgStore, name: &str) -> Result<(ConnectorRow, Catalogue)> {
    let row = server_named(rows, name).await?;
    let catalogue = Catalogue::read(rows, &row.id).await?;
    Ok((row, catalogue))
}

/// Returns the server's own name for `tool`. An admin may also give the name that workers see, which begins with the
/// connector's name.
fn servers_own(catalogue: &Catalogue, connector: &str, tool: &str) -> String {
    let has_alias = |name: &&String| is_alias_of(tool, &format!("{connector}_{name}"));
    if let Some(own) = catalogue.names().find(has_alias) {
        return own.clone();
    }
    let bare = tool
        .split_once('_')
        .filter(|(prefix, _)| *prefix == connector && catalogue.names().all(|name| name != tool));
    bare.map_or(tool, |(_, bare)| bare).to_owned()
}

fn tools_view(connector: &str, catalogue: &Catalogue, paging: &Paging) -> Result<ToolsView> {
    let Page { items, next } =
        paging.of_1000().page_of_all(catalogue.names().collect(), |name| (*name).clone())?;
    let items = items.into_iter().filter_map(|name| catalogue.view(connector, name)).collect();
    Ok(ToolsView { page: Page { items, next }, digest: catalogue.queue_digest(), refreshed: None })
}
