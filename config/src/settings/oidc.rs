//! The settings for the operator's single sign-on, and for what its claims mean to Lockkeeper.

use std::{collections::BTreeMap, path::PathBuf};

use schemars::JsonSchema;
use serde::Deserialize;

use super::platform::web_url;

/// The OpenID Connect settings. A claim is named as it appears in a token, or by a path such as `realm_access.roles`.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Oidc {
    pub issuer: String,
    pub client_id: String,
    /// The file that holds the client secret. If absent, Lockkeeper is a public client.
    pub client_secret_file: Option<PathBuf>,
    /// The scopes to ask for. The default is `openid`, `profile` and `email`.
    pub scopes: Option<Vec<String>>,
    /// The name or id of the organisation that everyone belongs to.
    pub org: Option<String>,
    /// The claim that says which organisation a person belongs to. It is used instead of `org`.
    pub org_claim: Option<String>,
    /// Maps each value of `org_claim` to an organisation. If absent, the value is itself a name or an id.
    pub orgs: Option<BTreeMap<String, String>>,
    /// The claim that holds a person's id, as that person's sessions have it. The default is `sub`.
    pub person_claim: Option<String>,
    /// The claim whose values are compared with `admins` and `auditors`. The default is `groups`.
    pub role_claim: Option<String>,
    /// The values of `role_claim` that make somebody an admin.
    #[serde(default)]
    pub admins: Vec<String>,
    #[serde(default)]
    pub auditors: Vec<String>,
    /// The audiences of the tokens that the API accepts as a person's. The default is `client_id`.
    pub audiences: Option<Vec<String>>,
    /// Whether a person must come through the issuer to approve a call. A person for whom only a key vouches then
    /// cannot approve.
    #[serde(default)]
    pub required_for_approvals: bool,
}

impl Oidc {
    pub(crate) fn mistakes(&self) -> impl Iterator<Item = (String, &'static str)> {
        let checks = [
            (
                web_url(&self.issuer).is_some(),
                "issuer",
                "write the issuer's URL, exactly as its tokens have it",
            ),
            (self.org.is_some() != self.org_claim.is_some(), "org", "give either org or org_claim"),
            (
                self.orgs.is_none() || self.org_claim.is_some(),
                "orgs",
                "this maps the values of org_claim; set that",
            ),
        ];
        checks
            .into_iter()
            .filter(|(holds, ..)| !holds)
            .map(|(_, key, advice)| (format!("oidc.{key}"), advice))
    }
}
