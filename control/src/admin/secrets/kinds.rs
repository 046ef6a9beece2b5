//! Checks the fields that belong to each kind of secret. No message quotes a field, which may hold a misplaced key.

use std::collections::BTreeMap;

use lockkeeper_credentials::SecretValue;
use lockkeeper_policy::{
    AwsSpec, ClientCredentialsSpec, Endpoint, GitHubAppSpec, GoogleSpec, SecretKind, SecretSpec, StaticSpec,
    check_text,
};
use secrecy::SecretSlice;
use serde_json::Value;

use crate::{Error, NewSecret, Result};

const GITHUBS_API: &str = "https://api.github.com";
const GITHUB_DOMAINS: [&str; 2] = [".github.com", ".githubusercontent.com"];
const AWS_DOMAINS: [&str; 3] = [".amazonaws.com", ".amazonaws.com.cn", ".aws"];
const MOST_ITEMS: usize = 100;
/// GitHub takes no more in one token.
const MOST_REPOSITORIES: usize = 500;
/// The parameters that Lockkeeper sets itself.
const OWN_PARAMS: [&str; 9] = [
    "client_id",
    "client_secret",
    "code_challenge",
    "code_challenge_method",
    "grant_type",
    "redirect_uri",
    "response_type",
    "scope",
    "state",
];

/// A kind's settings, and its confidential part if that was given.
type Taken = (SecretSpec, Option<SecretSlice<u8>>);

impl NewSecret {
    /// The confidential part may be missing only if the settings are to be compared with a `stored` secret.
    pub(super) fn take_spec(
        &mut self,
        google_token_url: &Endpoint,
        stored: Option<&SecretSpec>,
    ) -> Result<(SecretSpec, SecretSlice<u8>)> {
        self.check_fields_fit_kind()?;
        let (spec, sealed) = match self.kind {
            SecretKind::Static => self.take_static(),
            SecretKind::Oauth => self.take_oauth(),
            SecretKind::Google => self.take_google(google_token_url, stored),
            SecretKind::GithubApp => self.take_github_app(),
            SecretKind::Aws => self.take_aws(),
        }?;
        match sealed.or_else(|| stored.map(|_| Vec::new().into())) {
            None if self.kind == SecretKind::Static => {
                Err(Error::in_field("value", "give the value, or the source that it comes from"))
            }
            sealed => Ok((spec, required(confidential_field(self.kind), sealed)?)),
        }
    }

    fn check_fields_fit_kind(&self) -> Result<()> {
        use SecretKind::{Aws, GithubApp, Google, Oauth, Static};
        let fields: [(&str, bool, &[SecretKind]); 28] = [
            ("value", self.value.is_some(), &[Static]),
            ("value_from", self.value_from.is_some(), &[Static]),
            ("header", self.header.is_some(), &[Static]),
            ("format", self.format.is_some(), &[Static]),
            ("username", self.username.is_some(), &[Static]),
            ("query", self.query.is_some(), &[Static]),
            ("anywhere", self.anywhere, &[Static]),
            ("token_url", self.token_url.is_some(), &[Oauth]),
            ("client_id", self.client_id.is_some(), &[Oauth]),
            ("client_secret", self.client_secret.is_some(), &[Oauth]),
            ("client_auth", self.client_auth.is_some(), &[Oauth]),
            ("params", self.params.is_some(), &[Oauth]),
            ("scopes", self.scopes.is_some(), &[Oauth, Google]),
            ("service_account", self.service_account.is_some(), &[Google]),
            ("subject", self.subject.is_some(), &[Google]),
            ("app_id", self.app_id.is_some(), &[GithubApp]),
            ("private_key", self.private_key.is_some(), &[GithubApp]),
            ("installation_id", self.installation_id.is_some(), &[GithubApp]),
            ("repositories", self.repositories.is_some(), &[GithubApp]),
            ("permissions", self.permissions.is_some(), &[GithubApp]),
            ("api_url", self.api_url.is_some(), &[GithubApp]),
            ("access_key_id", self.access_key_id.is_some(), &[Aws]),
            ("secret_access_key", self.secret_access_key.is_some(), &[Aws]),
            ("services", self.services.is_some(), &[Aws]),
            ("regions", self.regions.is_some(), &[Aws]),
            ("role_arn", self.role_arn.is_some(), &[Aws]),
            ("external_id", self.external_id.is_some(), &[Aws]),
            ("sts_url", self.sts_url.is_some(), &[Aws]),
        ];
        match fields.into_iter().find(|(_, is_given, kinds)| *is_given && !kinds.contains(&self.kind)) {
            Some((field, _, kinds)) => {
                let kinds = Vec::from_iter(kinds.iter().map(|kind| kind.as_str())).join(" or ");
                Err(Error::in_field(
                    field,
                    format!("this is for the kind {kinds}, and the secret's kind is {}", self.kind),
                ))
            }
            None => Ok(()),
        }
    }

    /// Whether one of the hosts is in one of `domains`. If none is, a key must not go to the public service by default.
    fn has_host_with(&self, domains: &[&str]) -> bool {
        let mut names = self.hosts.iter().map(|rule| format!(".{}", rule.host.base()));
        names.any(|name| domains.iter().any(|domain| name.ends_with(domain)))
    }

    fn take_static(&mut self) -> Result<Taken> {
        let placement = self.placement()?;
        let sealed = match (self.value.take(), &self.value_from) {
            (value, None) => value.map(|value| value.0),
            (None, Some(_)) => Some(Vec::new().into()),
            (Some(_), Some(_)) => {
                return Err(Error::in_field("value_from", "give a value or a source, and not both"));
            }
        };
        Ok((SecretSpec::Static(StaticSpec { placement, value_from: self.value_from.take() }), sealed))
    }

    fn take_oauth(&mut self) -> Result<Taken> {
        let spec = ClientCredentialsSpec {
            token_url: required("token_url", self.token_url.take())?,
            client_id: line("client_id", &required("client_id", self.client_id.take())?)?,
            client_auth: self.client_auth.unwrap_or_default(),
            scopes: checked_scopes(&self.scopes.take().unwrap_or_default())?,
            params: checked_params(self.params.take().unwrap_or_default())?,
        };
        Ok((SecretSpec::Oauth(spec), self.client_secret.take().map(|secret| secret.0)))
    }

    fn take_google(&mut self, token_url: &Endpoint, stored: Option<&SecretSpec>) -> Result<Taken> {
        let (client_email, project_id, key) = match (self.service_account.take(), stored) {
            (None, Some(SecretSpec::Google(stored))) => {
                (stored.client_email.clone(), stored.project_id.clone(), None)
            }
            (file, _) => {
                let file = required("service_account", file)?;
                (file.client_email, file.project_id, Some(file.key.0.to_bytes()))
            }
        };
        let scopes = checked_scopes(&self.scopes.take().unwrap_or_default())?;
        if scopes.is_empty() {
            return Err(Error::in_field(
                "scopes",
                "list at least one, such as https://www.googleapis.com/auth/devstorage.read_only",
            ));
        }
        let spec = GoogleSpec {
            token_url: token_url.clone(),
            client_email,
            project_id,
            scopes,
            subject: self.subject.as_deref().map(|subject| line("subject", subject)).transpose()?,
        };
        Ok((SecretSpec::Google(spec), key))
    }

    fn take_github_app(&mut self) -> Result<Taken> {
        let app_id = match required("app_id", self.app_id.take())? {
            Value::String(text) => text,
            other => other.to_string(),
        };
        let repositories = self.repositories.take().unwrap_or_default();
        // GitHub takes an empty list for all of the installation's repositories, and likewise for permissions.
        let advice = "list the repositories by name, without their owner, such as [api, website]";
        let repositories = words("repositories", &repositories, MOST_REPOSITORIES, b"-_.", advice)?;
        if self.api_url.is_none() && !self.has_host_with(&GITHUB_DOMAINS) {
            return Err(Error::in_field(
                "api_url",
                "none of the hosts is github.com's, so give the server's API, such as https://git.example.org/api/v3",
            ));
        }
        let spec = GitHubAppSpec {
            api_url: self
                .api_url
                .take()
                .map_or_else(|| GITHUBS_API.parse(), Ok)
                .map_err(|why| Error::in_field("api_url", why))?,
            app_id: word("app_id", &app_id, b"._", "write the App's id or its client id")?,
            installation_id: required("installation_id", self.installation_id)?,
            repositories,
            permissions: checked_permissions(self.permissions.take().unwrap_or_default())?,
        };
        Ok((SecretSpec::GithubApp(spec), self.private_key.take().map(|key| key.0.to_bytes())))
    }

    fn take_aws(&mut self) -> Result<Taken> {
        let in_lower_case =
            |words: Vec<String>| Vec::from_iter(words.iter().map(|word| word.to_ascii_lowercase()));
        let services = self.services.take().unwrap_or_default();
        let services = words(
            "services",
            &services,
            MOST_ITEMS,
            b"-_.",
            "list the services by their signing names, such as [s3, sqs]",
        )?;
        let advice = "list regions such as [eu-west-1], or leave this out to mean all";
        let regions = self
            .regions
            .take()
            .map(|regions| words("regions", &regions, MOST_ITEMS, b"-_", advice))
            .transpose()?;
        let role_arn = self.role_arn.as_deref().map(|arn| line("role_arn", arn)).transpose()?;
        if role_arn.as_ref().is_some_and(|arn| !arn.starts_with("arn:") || !arn.contains(":role/")) {
            return Err(Error::in_field(
                "role_arn",
                "write a role's ARN, such as arn:aws:iam::111122223333:role/agents",
            ));
        } else if role_arn.is_none() && (self.external_id.is_some() || self.sts_url.is_some()) {
            return Err(Error::in_field(
                "role_arn",
                "an external id and an address of STS are for a role; name the role",
            ));
        }
        let key_id = required("access_key_id", self.access_key_id.take())?;
        let secret_key = self.secret_access_key.take();
        if secret_key.as_ref().is_some_and(SecretValue::is_an_aws_key_id) {
            return Err(Error::in_field(
                "secret_access_key",
                "this is an access key's id; the two may be swapped",
            ));
        } else if key_id.trim().starts_with("ASIA") {
            return Err(Error::in_field(
                "access_key_id",
                "this key is temporary, and needs a session token; give a lasting key, with role_arn for a role",
            ));
        } else if role_arn.is_some() && self.sts_url.is_none() && !self.has_host_with(&AWS_DOMAINS) {
            return Err(Error::in_field(
                "sts_url",
                "none of the hosts is AWS's, so say where the role is assumed",
            ));
        } else if secret_key.as_ref().is_some_and(|key| key.is_in(&key_id)) {
            return Err(Error::in_field(
                "access_key_id",
                "this can be read back, so it must not hold the secret key",
            ));
        }
        let spec = AwsSpec {
            access_key_id: word(
                "access_key_id",
                &key_id,
                b"-_.@+=",
                "write the access key's id, which is one word",
            )?,
            services: in_lower_case(services),
            regions: regions.map(in_lower_case),
            role_arn,
            external_id: self.external_id.as_deref().map(|id| line("external_id", id)).transpose()?,
            sts_url: self.sts_url.take(),
        };
        Ok((SecretSpec::Aws(spec), secret_key.map(|key| key.0)))
    }
}

/// Returns the field that holds a kind's confidential part.
pub(crate) fn confidential_field(kind: SecretKind) -> &'static str {
    match kind {
        SecretKind::Static => "value",
        SecretKind::Oauth => "client_secret",
        SecretKind::Google => "service_account",
        SecretKind::GithubApp => "private_key",
        SecretKind::Aws => "secret_access_key",
    }
}

/// Returns the scopes one by one, even if several were written as one text with spaces.
pub(crate) fn checked_scopes(written: &[String]) -> Result<Vec<String>> {
    let scopes =
        Vec::from_iter(written.iter().flat_map(|scopes| scopes.split_whitespace()).map(str::to_owned));
    let is_scope = |scope: &String| scope.len() <= 1000 && scope.bytes().all(|byte| byte.is_ascii_graphic());
    if scopes.len() > MOST_ITEMS || !scopes.iter().all(is_scope) {
        return Err(Error::in_field(
            "scopes",
            format!("list at most {MOST_ITEMS} scopes, each a word of ASCII"),
        ));
    }
    Ok(scopes)
}

pub(crate) fn checked_params(params: BTreeMap<String, String>) -> Result<BTreeMap<String, String>> {
    if let Some(own) = OWN_PARAMS.iter().find(|own| params.contains_key(**own)) {
        return Err(Error::in_field("params", format!("Lockkeeper sets {own} itself; leave it out here")));
    }
    let is_param =
        |(name, value): (&String, &String)| check_text(name, 100).and(check_text(value, 2000)).is_ok();
    if params.len() > 20 || !params.iter().all(is_param) {
        return Err(Error::in_field("params", "give at most 20 names, each with one line of text"));
    }
    Ok(params)
}

fn checked_permissions(written: BTreeMap<String, String>) -> Result<BTreeMap<String, String>> {
    let wrong = || {
        Error::in_field(
            "permissions",
            "name each permission with read, write or admin, such as contents: read",
        )
    };
    if !(1..=MOST_ITEMS).contains(&written.len()) {
        return Err(wrong());
    }
    let checked = |(name, level): (String, String)| {
        let name = name.trim().to_ascii_lowercase().replace(['-', ' '], "_");
        let level = level.trim().to_ascii_lowercase();
        let is_known = is_word(&name, b"_") && ["read", "write", "admin"].contains(&level.as_str());
        is_known.then_some((name, level)).ok_or_else(wrong)
    };
    written.into_iter().map(checked).collect()
}

fn required<T>(field: &str, given: Option<T>) -> Result<T> {
    given.ok_or_else(|| Error::in_field(field, "this kind of secret needs it; fill this in"))
}

fn line(field: &str, text: &str) -> Result<String> {
    check_text(text, 1000).map(|()| text.trim().to_owned()).map_err(|why| Error::in_field(field, why))
}

/// Whether `text` consists of letters, digits and `others`.
fn is_word(text: &str, others: &[u8]) -> bool {
    (1..=128).contains(&text.len())
        && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || others.contains(&byte))
}

fn word(field: &str, text: &str, others: &[u8], advice: &str) -> Result<String> {
    Some(text.trim().to_owned())
        .filter(|text| is_word(text, others))
        .ok_or_else(|| Error::in_field(field, advice))
}

fn words(field: &str, written: &[String], most: usize, others: &[u8], advice: &str) -> Result<Vec<String>> {
    let written = Vec::from_iter(written.iter().flat_map(|words| words.split_whitespace()));
    if written.len() > most {
        return Err(Error::in_field(field, format!("list at most {most}")));
    } else if written.is_empty() {
        return Err(Error::in_field(field, advice));
    }
    written.iter().map(|text| word(field, text, others, advice)).collect()
}
