//! Checks the settings that only the connector of an MCP server has.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use lockkeeper_broker::{Connectors, Headers};
use lockkeeper_policy::{CallStatus, ConnectorSpec, Lists, Rulebook, ServerSpec, check_text};
use lockkeeper_state::Org;
use lockkeeper_store::ConnectorRow;

use crate::{ConnectorAdmin, Error, NewConnector, Result};

impl ConnectorAdmin {
    /// Checks the connector's server. A denial keeps its code, and any other failure is reported as a mistake in `url`.
    pub(crate) async fn check_server(
        &self,
        org: &Arc<Org>,
        row: &ConnectorRow,
        draft: Option<(&Rulebook, &Lists)>,
    ) -> Result<()> {
        self.broker.connectors.check_server(org, row.clone(), draft).await.map_err(|failure| {
            match failure.code.status() {
                CallStatus::Denied => failure.into(),
                _ => Error::in_field("url", failure),
            }
        })
    }
}

pub(crate) fn server_spec(new: &NewConnector) -> Result<ConnectorSpec> {
    if new.tenant.is_some() || new.cloud.is_some() || new.groups.is_some() {
        return Err(Error::in_field("kind", "mcp has no tenant, cloud or groups"));
    }
    let url = Connectors::check_server_url(new.url.as_deref().unwrap_or_default())
        .map_err(|advice| Error::in_field("url", advice))?;
    // An issuer is compared letter for letter, so it is kept as it was written.
    let issuer = new
        .issuer
        .as_deref()
        .map(|issuer| Connectors::check_server_url(issuer).map(|_| issuer.trim().to_owned()));
    let server = ServerSpec {
        url: url.into(),
        header_names: new.headers.as_ref().map(Headers::names).unwrap_or_default(),
        plain_headers: new.plain_headers.as_ref().map(plain_headers).transpose()?.unwrap_or_default(),
        actor_headers: Headers::check_names(new.actor_headers.iter().flatten())
            .map_err(|advice| Error::in_field("actor_headers", advice))?,
        issuer: issuer.transpose().map_err(|advice| Error::in_field("issuer", advice))?,
        scopes: new.scopes.as_deref().map(scopes).transpose()?,
        overrides: new.overrides.clone().unwrap_or_default(),
    };
    let client_id = new.client_id.as_deref().map(|id| id.trim().to_owned());
    match &client_id {
        Some(id) => check_text(id, 2048).map_err(|invalid| Error::in_field("client_id", invalid))?,
        None if new.client_secret.is_some() => {
            return Err(Error::in_field("client_id", "give the id that the secret belongs to"));
        }
        None => {}
    }
    if !server.header_names.is_disjoint(&server.actor_headers) {
        return Err(Error::in_field(
            "actor_headers",
            "a header is either the organisation's or each actor's",
        ));
    } else if server
        .plain_headers
        .keys()
        .any(|name| server.header_names.contains(name) || server.actor_headers.contains(name))
    {
        return Err(Error::in_field("plain_headers", "a header is either plain or secret"));
    } else if client_id.is_some()
        && (!server.actor_headers.is_empty() || server.header_names.contains("authorization"))
    {
        return Err(Error::in_field(
            "client_id",
            "people either sign in or use headers; supply one of the two",
        ));
    }
    Ok(ConnectorSpec {
        kind: new.kind,
        client_id,
        tenant: None,
        cloud: None,
        groups: BTreeSet::new(),
        server: Some(server),
        oauth: None,
    })
}

/// Returns `spec` with the server's URL cut to its origin, because some services put a key in the path or query.
pub(crate) fn for_the_trail(spec: &ConnectorSpec) -> ConnectorSpec {
    let origin = |url: &str| {
        Connectors::check_server_url(url).map(|url| url.origin().ascii_serialization()).unwrap_or_default()
    };
    ConnectorSpec {
        server: spec.server.clone().map(|server| ServerSpec { url: origin(&server.url), ..server }),
        ..spec.clone()
    }
}

fn plain_headers(given: &BTreeMap<String, String>) -> Result<BTreeMap<String, String>> {
    let refuse = |advice: &str| Error::in_field("plain_headers", advice);
    let names = Headers::check_names(given.keys()).map_err(|advice| refuse(&advice))?;
    let is_value = |value: &String| {
        (1..=1024).contains(&value.trim().len())
            && value.trim().bytes().all(|byte| (b' '..=b'~').contains(&byte))
    };
    if names.contains("authorization") || names.contains("cookie") {
        return Err(refuse("a credential belongs in headers"));
    } else if !given.values().all(is_value) {
        return Err(refuse("a value is 1 to 1024 printable ASCII characters"));
    }
    Ok(given
        .iter()
        .map(|(name, value)| (name.trim().to_ascii_lowercase(), value.trim().to_owned()))
        .collect())
}

fn scopes(written: &[String]) -> Result<Vec<String>> {
    let all: Vec<_> =
        written.iter().flat_map(|scopes| scopes.split_whitespace()).map(str::to_owned).collect();
    let is_scope = |scope: &String| scope.len() <= 256 && scope.bytes().all(|byte| byte.is_ascii_graphic());
    if all.len() <= 60 && all.iter().all(is_scope) {
        Ok(all)
    } else {
        Err(Error::in_field("scopes", "write at most 60, each of up to 256 printable ASCII characters"))
    }
}
