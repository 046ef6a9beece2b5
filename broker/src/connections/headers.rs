//! Validates and seals the fixed headers for an MCP server: the organisation's, and each actor's own.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use http::HeaderName;
use lockkeeper_config::Diagnostic;
use lockkeeper_credentials::{Credential, SecretText, SecretValue};
use lockkeeper_policy::{ActorKind, CallCode, OrgId};
use lockkeeper_state::Org;
use lockkeeper_store::{Account, ConnectorRow, SealContext, Sealed};
use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use url::form_urlencoded;

use super::{
    AuthCompleted, ConnectorCtx,
    tokens::{TokenOrigin, Tokens},
};
use crate::{
    Connectors,
    failure::{CallFailure, Result},
};

const MOST: usize = 16;
/// Header names with these prefixes belong to HTTP or to MCP, and cannot be supplied.
const RESERVED: [&str; 5] = ["accept", "content-", "mcp-", "proxy-", "transfer-"];
const RESERVED_WHOLE: [&str; 9] =
    ["connection", "expect", "host", "keep-alive", "last-event-id", "te", "trailer", "upgrade", "user-agent"];

/// Secret headers that a user has supplied. Their names have been checked, and are in lower case.
pub struct Headers(HiddenHeaders);

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct HiddenHeaders(BTreeMap<String, SecretText>);

/// The secrets that are sealed into an MCP connector.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct ServerSecrets {
    headers: HiddenHeaders,
    pub client_secret: Option<SecretText>,
}

impl<'de> Deserialize<'de> for Headers {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        // serde's own error message would quote the secret, if a header were written as a single string.
        let advice = r#"write names and values, such as {"Authorization": "Bearer …"}; a value is 1 to 8192 printable ASCII characters"#;
        let given = BTreeMap::<String, SecretValue>::deserialize(deserializer)
            .map_err(|_| D::Error::custom(advice))?;
        Self::check_names(given.keys()).map_err(D::Error::custom)?;
        let hidden = given
            .iter()
            .map(|(name, value)| (name.trim().to_ascii_lowercase(), SecretText::of_bytes(&value.0)));
        Ok(Self(HiddenHeaders(hidden.collect())))
    }
}

impl std::fmt::Debug for Headers {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.names().fmt(f)
    }
}

impl Headers {
    pub fn none() -> Self {
        Self(HiddenHeaders::default())
    }

    /// Validates header names, and returns them in lower case.
    pub fn check_names<'a>(
        names: impl IntoIterator<Item = &'a String>,
    ) -> std::result::Result<BTreeSet<String>, String> {
        let mut checked = BTreeSet::new();
        for name in names {
            let name = name.trim().parse::<HeaderName>().ok().filter(|name| name.as_str().len() <= 100);
            let name = name.ok_or("write each header's name alone, such as X-Api-Key")?.to_string();
            if RESERVED.iter().any(|start| name.starts_with(start)) || RESERVED_WHOLE.contains(&name.as_str())
            {
                return Err(format!("{name} is set by Lockkeeper itself"));
            } else if !checked.insert(name) || checked.len() > MOST {
                return Err(format!("name at most {MOST} headers, and each once"));
            }
        }
        Ok(checked)
    }

    pub fn names(&self) -> BTreeSet<String> {
        self.0.0.keys().cloned().collect()
    }

    /// Makes these headers an actor's credential for `connector`. An agent may add to the headers that the
    /// admin has named. A person must supply exactly those, because another header could change whom the
    /// organisation's headers act for.
    pub fn of_actor(
        self,
        connector: ConnectorRow,
        kind: ActorKind,
    ) -> std::result::Result<AuthCompleted, Diagnostic> {
        let names = self.names();
        let wanted = connector.spec.server.as_ref().map(|server| &server.actor_headers);
        let fits = |wanted: &&BTreeSet<_>| {
            if kind == ActorKind::Agent { names.is_superset(wanted) } else { names == **wanted }
        };
        if names.is_empty() || wanted.filter(fits).is_none() {
            let wanted = Vec::from_iter(wanted.into_iter().flatten().map(String::as_str)).join(", ");
            let advice = match wanted.is_empty() {
                true if kind == ActorKind::Agent => "supply at least one".into(),
                true => {
                    "this connector takes none from a person; an admin can name some in actor_headers".into()
                }
                false => format!("supply these: {wanted}"),
            };
            return Err(Diagnostic::in_field("headers", advice));
        }
        let account = Account { header_names: names.into_iter().collect(), ..Account::default() };
        Ok(AuthCompleted {
            connector: Arc::new(connector),
            account,
            tokens: Tokens { source: TokenOrigin::Headers(self.0), access: None },
        })
    }
}

impl HiddenHeaders {
    pub fn credential(&self, name: &str, others: Vec<Vec<u8>>) -> Option<Credential> {
        Credential::headers(
            name,
            self.0.iter().map(|(header, value)| (header.as_str(), value.reveal())),
            others,
        )
    }
}

impl Connectors {
    /// Seals an MCP connector's secrets. A secret that is not supplied keeps the value that it has in `row`.
    pub fn seal_server_secrets(
        &self,
        org: &OrgId,
        row: &ConnectorRow,
        headers: Option<Headers>,
        client_secret: Option<SecretValue>,
    ) -> Result<Sealed> {
        let kept = self.server_secrets(org, row)?;
        let secrets = ServerSecrets {
            headers: headers.map_or(kept.headers, |headers| headers.0),
            client_secret: client_secret.map(|secret| SecretText::of_bytes(&secret.0)).or(kept.client_secret),
        };
        Ok(self.keyring.seal_json(
            &secrets,
            org,
            SealContext::ClientSecret { connector: row.id.as_str(), identity: &row.spec.identity() },
        )?)
    }

    /// Tries an actor's new headers at the MCP server, and returns the failure if the server refuses them.
    pub async fn refusal_of(
        self: &Arc<Self>,
        org: &Arc<Org>,
        new: &AuthCompleted,
    ) -> Result<Option<CallFailure>> {
        let TokenOrigin::Headers(own) = &new.tokens.source else { return Ok(None) };
        let ctx = self.ctx(org, new.connector.clone());
        let Some(credential) = ctx.credential_with(own)? else { return Ok(None) };
        Ok(ctx.trial_server(credential).refusal().await)
    }

    pub fn has_client_secret(&self, org: &OrgId, row: &ConnectorRow) -> bool {
        if row.spec.server.is_some() {
            self.server_secrets(org, row).is_ok_and(|secrets| secrets.client_secret.is_some())
        } else {
            row.secret.is_some()
        }
    }

    pub(super) fn server_secrets(&self, org: &OrgId, row: &ConnectorRow) -> Result<ServerSecrets> {
        let seal_context =
            SealContext::ClientSecret { connector: row.id.as_str(), identity: &row.spec.identity() };
        Ok(row
            .secret
            .as_ref()
            .map(|sealed| self.keyring.open_json(sealed, org, seal_context))
            .transpose()?
            .unwrap_or_default())
    }
}

impl ConnectorCtx {
    /// Returns the credential that sends the organisation's headers. Replies are also searched for the
    /// connector's client secret, and for any key in the query of the server's URL.
    pub fn shared_credential(&self) -> Result<Option<Arc<Credential>>> {
        self.credential_with(&HiddenHeaders::default())
    }

    fn credential_with(&self, own: &HiddenHeaders) -> Result<Option<Arc<Credential>>> {
        let ServerSecrets { mut headers, client_secret } =
            self.connectors.server_secrets(&self.org.id, &self.connector)?;
        headers.0.extend(own.0.clone());
        let query = self.server_spec()?.url.split_once('?').unwrap_or_default().1;
        let keys = form_urlencoded::parse(query.as_bytes())
            .filter(|(name, _)| names_a_key(name))
            .map(|(_, value)| value.as_bytes().to_vec());
        let others: Vec<_> = keys.chain(client_secret.map(|secret| secret.reveal().into())).collect();
        if headers.0.is_empty() && others.is_empty() {
            return Ok(None);
        }
        let unusable = || {
            CallFailure::new(
                CallCode::AppMisconfigured,
                "the connector's headers cannot be used; an admin must supply them again",
            )
        };
        let credential = headers.credential(&format!("connector:{}", self.connector.name), others);
        Ok(Some(Arc::new(credential.ok_or_else(unusable)?)))
    }
}

/// Whether a query parameter's name suggests a secret. Other parameters hold ordinary words, lists and ids,
/// which often appear in results and must not be masked there.
fn names_a_key(name: &str) -> bool {
    ["key", "token", "secret", "auth", "password", "sig"]
        .iter()
        .any(|word| name.to_ascii_lowercase().contains(word))
}
