//! Tests a connector for an admin. The tests change nothing at the provider, and report only what worked and what
//! failed.

use std::{sync::Arc, time::Duration};

use lockkeeper_policy::{CallCode, Group, Lists, Rulebook};
use lockkeeper_state::Org;
use lockkeeper_store::{ConnectionRow, ConnectorRow};
use parking_lot::Mutex;
use serde::Serialize;
use utoipa::ToSchema;

use crate::{
    Connectors, Refreshed,
    failure::{CallFailure, Result},
    providers::{Vendor, client::ProviderClient, microsoft},
    send_state::SendState,
    tools::probe,
};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(15);

#[derive(Debug, Serialize, ToSchema)]
pub struct Check {
    /// `app`, `token`, a group of tools, or an MCP server's `tools`. For a secret, `credential`.
    pub name: &'static str,
    pub ok: bool,
    pub code: Option<CallCode>,
    pub message: Option<String>,
}

impl Connectors {
    /// Checks that the policy and the address guard currently allow requests to the connector's MCP server. A `draft`
    /// of `mcp.egress`, with its lists, takes the policy's place.
    pub async fn check_server(
        self: &Arc<Self>,
        org: &Arc<Org>,
        connector: ConnectorRow,
        draft: Option<(&Rulebook, &Lists)>,
    ) -> Result<()> {
        let ctx = self.ctx(org, Arc::new(connector));
        let mut egress = ctx.egress();
        egress.draft = draft;
        egress.check(http::Method::POST, &ctx.server_spec()?.url).await
    }

    /// Reads an MCP server's tools with each of `connections`, where `None` stands for the organisation's credential.
    /// Fails only if every read fails, or if `connections` is empty.
    pub async fn refresh_tools(
        self: &Arc<Self>,
        org: &Arc<Org>,
        connector: ConnectorRow,
        connections: Vec<Option<ConnectionRow>>,
    ) -> Result<Refreshed> {
        let ctx = self.ctx(org, Arc::new(connector));
        let outcome = Mutex::default();
        let read = async |connection: Option<ConnectionRow>| {
            ctx.clone().server(connection.map(Arc::new))?.refresh(&outcome).await
        };
        let nobody = || {
            CallFailure::new(
                CallCode::NotConnected,
                "the server's tools are read with actors' credentials, and nobody has connected yet",
            )
        };
        let outcomes = futures_util::future::join_all(connections.into_iter().map(read)).await;
        outcomes.into_iter().reduce(Result::or).ok_or_else(nobody)??;
        let mut outcome: Refreshed = outcome.into_inner();
        outcome.skipped.sort();
        outcome.skipped.dedup();
        Ok(outcome)
    }

    /// Tests the connector's OAuth app or, given a `connection`, that connection's token and each group of tools. For
    /// an MCP server, this tests that its tools can be listed.
    pub async fn try_connector(
        self: &Arc<Self>,
        org: &Arc<Org>,
        connector: ConnectorRow,
        connection: Option<ConnectionRow>,
    ) -> Result<Vec<Check>> {
        let ctx = self.ctx(org, Arc::new(connector));
        if ctx.connector.spec.server.is_some() {
            let listed = ctx.server(connection.map(Arc::new))?.refresh(&Mutex::default()).await;
            return Ok(vec![check("tools", listed)]);
        }
        if let Some(provider) = ctx.provider_oauth() {
            return Ok(vec![match connection {
                Some(connection) => {
                    check("token", ctx.token_source(Arc::new(connection)).bearer(None).await.map(drop))
                }
                None => check("app", provider.try_client().await),
            }]);
        }
        let app = ctx.app()?;
        let Some(connection) = connection else { return Ok(vec![check("app", app.try_app().await)]) };
        let client = ProviderClient {
            line: app.for_connection(Arc::new(connection)),
            send_state: SendState::new(REQUEST_TIMEOUT, None),
        };
        let account = &client.line;
        let token = check("token", client.line.bearer(None).await.map(drop));
        let try_group = async |group| {
            if !account.app.provider.covers(&account.connection.account, group) {
                return Some(Err(CallFailure::new(CallCode::ScopeMissing, "the consent does not cover it")));
            }
            if let Some(verdict) = check_roles(&client, group).await {
                return Some(verdict);
            }
            let late =
                |_| Some(Err(CallFailure::new(CallCode::TimeLimit, "the provider did not answer in time")));
            tokio::time::timeout_at(client.send_state.deadline.into(), probe(&client, group))
                .await
                .unwrap_or_else(late)
        };
        let groups: Vec<_> = account.app.connector.spec.groups.iter().copied().filter(|_| token.ok).collect();
        let outcomes = futures_util::future::join_all(groups.iter().copied().map(try_group)).await;
        let checks = groups
            .into_iter()
            .zip(outcomes)
            .filter_map(|(group, outcome)| Some(check(group.as_str(), outcome?)));
        Ok([token].into_iter().chain(checks).collect())
    }
}

/// Checks that a Microsoft agent's token has a role for `group`, since a write cannot be tested by making one. Returns
/// `None` if the token's roles cannot tell.
async fn check_roles(client: &ProviderClient, group: Group) -> Option<Result<()>> {
    let account = &client.line;
    let sufficient = microsoft::roles(group);
    let wanted = sufficient
        .first()
        .filter(|_| account.is_agents() && account.app.provider.kind == Vendor::Microsoft)?;
    let bearer = account.bearer(None).await.ok()?;
    let is_granted = bearer.roles.as_ref()?.iter().any(|role| sufficient.contains(&role.as_str()));
    let advice = format!(
        "the app's token lacks the application permission {wanted}; add it, and consent for agents again"
    );
    Some(if is_granted { Ok(()) } else { Err(CallFailure::new(CallCode::ScopeMissing, advice)) })
}

fn check(name: &'static str, outcome: Result<()>) -> Check {
    let failure = outcome.err();
    Check {
        name,
        ok: failure.is_none(),
        code: failure.as_ref().map(|failure| failure.code),
        message: failure.as_ref().map(CallFailure::in_full),
    }
}
