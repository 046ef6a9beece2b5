//! Defines the API's requests and responses for sessions.

use std::{collections::BTreeMap, net::IpAddr};

use jiff::Timestamp;
use lockkeeper_config::ListKind;
use lockkeeper_policy::{Actor, Grant, Restriction, SessionId, SessionSpec, SessionState, check_text};
use lockkeeper_store::{SessionRow, Token, Usage};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Error, RequestInput, Result};

const MOST_GRANTS: usize = 64;
const MOST_LABELS: usize = 16;
const RESTRICT_RULES: &[(&str, ListKind)] =
    &[("restrict.egress.allow", ListKind::Allow), ("restrict.egress.deny", ListKind::Deny)];

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSession {
    pub actor: Actor,
    /// What is injected for the sandbox. A grant never widens the network policy.
    pub grants: Option<Vec<Grant>>,
    pub restrict: Option<Restriction>,
    /// It holds private data from the start, so the policy's `after_private_read` applies.
    pub private: Option<bool>,
    /// Its sandbox can reach the MCP endpoint through the proxy, and use there what its worker could.
    pub mcp: Option<bool>,
    /// Copied into each of its records.
    pub labels: Option<BTreeMap<String, String>>,
}

#[derive(Debug, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct SessionChange {
    /// Added to those that the session has. None is ever lifted.
    pub restrict: Option<Restriction>,
    pub private: Option<bool>,
}

impl RequestInput for NewSession {
    const RULES: &[(&str, ListKind)] = RESTRICT_RULES;
}

impl RequestInput for SessionChange {
    const RULES: &[(&str, ListKind)] = RESTRICT_RULES;
}

#[derive(Debug, Serialize, ToSchema)]
pub struct SessionView {
    pub id: SessionId,
    pub state: SessionState,
    #[serde(flatten)]
    pub spec: SessionSpec,
    #[schema(value_type = Vec<String>)]
    pub addresses: Vec<IpAddr>,
    pub usage: UsageView,
    #[schema(value_type = String, format = DateTime)]
    pub created_at: Timestamp,
    #[schema(value_type = String, format = DateTime)]
    pub active_at: Timestamp,
    #[schema(value_type = Option<String>, format = DateTime)]
    pub ended_at: Option<Timestamp>,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct UsageView {
    #[serde(flatten)]
    pub used: Usage,
    /// Open now, on the replica that answers.
    pub connections: usize,
}

#[derive(Debug, Serialize, ToSchema)]
pub struct CreatedSession {
    #[serde(flatten)]
    pub session: SessionView,
    /// Good only at the proxy. Shown only here.
    #[schema(value_type = String)]
    pub sandbox_token: Token,
    /// Good only for tools. Shown only here.
    #[schema(value_type = String)]
    pub worker_token: Token,
    /// The sandbox's environment variables.
    pub env: BTreeMap<String, String>,
    /// Files that the sandbox's SDKs and installers need. Write each one, and put its path in the variable that is its
    /// key here.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    #[schema(required = false)]
    pub files: BTreeMap<String, String>,
    /// The organisation's certificate authority.
    pub ca_pem: String,
    /// That and the public roots, for the path that `env` names.
    pub ca_bundle: String,
}

impl NewSession {
    pub(super) fn into_spec(self) -> Result<SessionSpec> {
        check_text(&self.actor.id, 256).map_err(|invalid| Error::in_field("actor.id", invalid))?;
        let grants = self.grants.unwrap_or_default();
        let labels = self.labels.unwrap_or_default();
        if grants.len() > MOST_GRANTS {
            return Err(Error::in_field("grants", format!("a session has at most {MOST_GRANTS} grants")));
        }
        if labels.len() > MOST_LABELS {
            return Err(Error::in_field("labels", format!("a session has at most {MOST_LABELS} labels")));
        }
        for (key, value) in &labels {
            check_text(key, 64)
                .map_err(|invalid| Error::in_field("labels", format!("as a key, {invalid}")))?;
            if key.contains('=') {
                return Err(Error::in_field(
                    "labels",
                    "a key cannot hold =, which parts it from the value in searches",
                ));
            } else if !value.is_empty() {
                check_text(value, 256)
                    .map_err(|invalid| Error::in_field(format!("labels.{key}"), invalid))?;
            }
        }
        let mut distinct = Vec::new();
        for grant in grants {
            if !distinct.contains(&grant) {
                distinct.push(grant);
            }
        }
        let restrictions = self.restrict.into_iter().collect();
        let private = self.private.unwrap_or(false);
        Ok(SessionSpec {
            actor: self.actor,
            grants: distinct,
            restrictions,
            private,
            labels,
            mcp: self.mcp.unwrap_or(false),
            host_answers: Vec::new(),
        })
    }
}

impl SessionView {
    pub(super) fn new(row: SessionRow, addresses: Vec<IpAddr>, connections: usize) -> Self {
        let SessionRow { id, state, spec, usage, created_at, active_at, ended_at, .. } = row;
        let usage = UsageView { used: usage, connections };
        Self { id, state, spec, addresses, usage, created_at, active_at, ended_at }
    }
}
