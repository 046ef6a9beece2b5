//! Defines a secret as an admin writes it, and checks what all kinds of secret have in common.

use std::collections::BTreeMap;

use lockkeeper_config::ListKind;
use lockkeeper_credentials::{RsaKey, SecretValue, ServiceAccountKey};
use lockkeeper_policy::{
    Actor, Binding, ClientAuth, Endpoint, OtherCredentials, Rule, SecretKind, SecretSpec, ValueFrom,
    check_text, placeholder_for,
};
use lockkeeper_store::SecretRow;
use secrecy::SecretSlice;
use serde::Deserialize;
use utoipa::ToSchema;

use crate::{Error, RequestInput, Result, sessions::sandbox};

const MOST_HOSTS: usize = 100;
const MOST_ACTORS: usize = 1000;

/// The confidential part is supplied with every change, so that nobody can redirect a value that they do not know.
#[derive(Default, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSecret {
    /// `static` if omitted.
    #[serde(default)]
    pub kind: SecretKind,
    /// The only places that the credential is sent to.
    pub hosts: Vec<Rule>,
    /// A variable that is to hold the placeholder in the sandbox.
    pub env: Option<String>,
    /// What the sandbox holds in place of the secret. If omitted, `lockkeeper-placeholder-NAME`.
    pub placeholder: Option<String>,
    /// The only actors whose sessions can be granted the secret, such as `person:ana`. If omitted, all.
    pub actors: Option<Vec<String>>,
    /// Whether using the secret marks a session private.
    #[serde(default)]
    pub private: bool,
    /// Whether credentials that are not the session's pass at its hosts. `refuse` if omitted.
    #[serde(default)]
    pub other_credentials: OtherCredentials,

    /// static: the key or token.
    #[schema(value_type = Option<String>)]
    pub value: Option<SecretValue>,
    /// static: in place of `value`, where to read it, as `SOURCE:NAME`.
    pub value_from: Option<ValueFrom>,
    /// static: `Authorization` if omitted.
    pub header: Option<String>,
    /// static: `{}` stands for the value. If omitted, `Bearer {}` in `Authorization` and `{}` elsewhere.
    pub format: Option<String>,
    /// static: sends the value as this user's password, in Basic authentication.
    pub username: Option<String>,
    /// static: sends the value in this query parameter, and in no header.
    pub query: Option<String>,
    /// static: sends the value only where the sandbox puts the placeholder, in a header that carries credentials.
    #[serde(default)]
    pub anywhere: bool,

    /// oauth: the token endpoint.
    pub token_url: Option<Endpoint>,
    /// oauth.
    pub client_id: Option<String>,
    /// oauth.
    #[schema(value_type = Option<String>)]
    pub client_secret: Option<SecretValue>,
    /// oauth: `basic` if omitted.
    pub client_auth: Option<ClientAuth>,
    /// oauth: further fields of the request for a token, such as `audience`. They can be read back.
    pub params: Option<BTreeMap<String, String>>,
    /// oauth and google.
    pub scopes: Option<Vec<String>>,

    /// google: the service account's key file, as JSON.
    #[schema(value_type = Option<Object>)]
    pub service_account: Option<ServiceAccountKey>,
    /// google: the user to act as, by domain-wide delegation.
    pub subject: Option<String>,

    /// github_app: the App's id, or its client id.
    #[schema(value_type = Option<String>)]
    pub app_id: Option<serde_json::Value>,
    /// github_app: the App's private key, in PEM.
    #[schema(value_type = Option<String>)]
    pub private_key: Option<RsaKey>,
    /// github_app.
    pub installation_id: Option<u64>,
    /// github_app: the names of the repositories, without their owner.
    pub repositories: Option<Vec<String>>,
    /// github_app: such as `{"contents": "read"}`.
    pub permissions: Option<BTreeMap<String, String>>,
    /// github_app: `https://api.github.com` if omitted.
    pub api_url: Option<Endpoint>,

    /// aws.
    pub access_key_id: Option<String>,
    /// aws.
    #[schema(value_type = Option<String>)]
    pub secret_access_key: Option<SecretValue>,
    /// aws: the services that requests may be signed for, by their signing names, such as `s3`.
    pub services: Option<Vec<String>>,
    /// aws: the regions that requests may be signed for. If omitted, all.
    pub regions: Option<Vec<String>>,
    /// aws: a role that each session assumes under its own id.
    pub role_arn: Option<String>,
    /// aws: the external id that the role asks for.
    pub external_id: Option<String>,
    /// aws: where the role is assumed. If omitted, at AWS in the first of `regions`.
    pub sts_url: Option<Endpoint>,
}

impl RequestInput for NewSecret {
    const RULES: &[(&str, ListKind)] = &[("hosts", ListKind::Secret)];
}

/// A secret that is ready to be sealed.
pub struct CheckedSecret {
    pub name: String,
    pub binding: Binding,
    /// The confidential part. It is empty if the value comes from a source.
    pub(crate) sealed: SecretSlice<u8>,
}

impl NewSecret {
    /// Checks these settings for a secret called `name`. Only the operator says where `google_token_url` is.
    pub fn check(self, name: &str, google_token_url: &Endpoint) -> Result<CheckedSecret> {
        self.check_with(name, google_token_url, None)
    }

    /// Whether these settings give their confidential part, or a source for it.
    pub(crate) fn has_value(&self) -> bool {
        [&self.value, &self.client_secret, &self.secret_access_key].into_iter().any(Option::is_some)
            || self.value_from.is_some()
            || self.service_account.is_some()
            || self.private_key.is_some()
    }

    /// Returns what settings that lack their confidential part come to, for comparing them with the `stored` secret.
    pub(crate) fn binding_beside(self, stored: &SecretRow, google_token_url: &Endpoint) -> Result<Binding> {
        Ok(self.check_with(&stored.name, google_token_url, Some(&stored.binding.spec))?.binding)
    }

    fn check_with(
        mut self,
        name: &str,
        google_token_url: &Endpoint,
        stored: Option<&SecretSpec>,
    ) -> Result<CheckedSecret> {
        check_hosts(&self.hosts)?;
        if let Some(variable) = &self.env {
            sandbox::check_variable(variable).map_err(|why| Error::in_field("env", why))?;
        }
        let actors = self.actors.as_deref().map(checked_actors).transpose()?;
        let placeholder =
            self.checked_placeholder()?.or_else(|| self.anywhere.then(|| placeholder_for(name)));
        let (spec, sealed) = self.take_spec(google_token_url, stored)?;
        let Self { hosts, env, other_credentials, private, .. } = self;
        let binding = Binding { hosts, spec, placeholder, env, other_credentials, actors, private };
        Ok(CheckedSecret { name: name.to_owned(), binding, sealed })
    }

    fn checked_placeholder(&self) -> Result<Option<String>> {
        let Some(text) = self.placeholder.as_deref().map(str::trim) else { return Ok(None) };
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.~+@".contains(&byte);
        if !(4..=256).contains(&text.len()) || !text.bytes().all(is_allowed) {
            return Err(Error::in_field(
                "placeholder",
                "write 4 to 256 letters, digits, or any of - _ . ~ + @",
            ));
        }
        if [&self.value, &self.client_secret, &self.secret_access_key]
            .into_iter()
            .flatten()
            .any(|value| value.is_in(text))
        {
            return Err(Error::in_field(
                "placeholder",
                "the sandbox sees this, so it must not hold the secret",
            ));
        }
        Ok(Some(text.to_owned()))
    }
}

pub(crate) fn check_hosts(hosts: &[Rule]) -> Result<()> {
    if (1..=MOST_HOSTS).contains(&hosts.len()) {
        Ok(())
    } else {
        Err(Error::in_field("hosts", format!("list the 1 to {MOST_HOSTS} hosts that it may be sent to")))
    }
}

fn checked_actors(written: &[String]) -> Result<Vec<String>> {
    if !(1..=MOST_ACTORS).contains(&written.len()) {
        return Err(Error::in_field(
            "actors",
            format!("list 1 to {MOST_ACTORS} actors, or leave this out to mean all"),
        ));
    }
    let checked = |(at, text): (usize, &String)| {
        let actor = text.trim().parse::<Actor>().and_then(|actor| check_text(&actor.id, 256).map(|()| actor));
        let actor = actor.map_err(|why| Error::in_field(format!("actors[{at}]"), why))?;
        Ok(Actor { id: actor.id.trim().to_owned(), ..actor }.to_string())
    };
    written.iter().enumerate().map(checked).collect()
}
