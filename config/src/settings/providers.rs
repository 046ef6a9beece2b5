//! The settings for Microsoft's and Google's endpoints, and for the operator's own OAuth apps at those providers. No
//! organisation can set these.

use std::{collections::BTreeMap, path::PathBuf};

use lockkeeper_policy::{Group, Rule};
use schemars::JsonSchema;
use serde::Deserialize;
use url::Url;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ProviderSettings {
    /// The URL to which providers send a browser after consent. The default is `/oauth/callback` under `public_url`.
    #[schemars(with = "Option<String>")]
    pub redirect_url: Option<Url>,
    pub microsoft: MicrosoftSettings,
    pub google: GoogleSettings,
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct MicrosoftSettings {
    pub app: Option<AppSettings>,
    /// Clouds that are added to the built-in clouds, or that replace a built-in cloud of the same name.
    pub clouds: BTreeMap<String, Cloud>,
    /// The scopes to ask for instead of a group's usual scopes.
    #[schemars(with = "BTreeMap<String, Vec<String>>")]
    pub scopes: BTreeMap<Group, Vec<String>>,
}

/// An OAuth app of the operator's, through which the people of any organisation may connect their accounts.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AppSettings {
    pub client_id: String,
    pub client_secret_file: PathBuf,
    /// The Microsoft cloud in which the app is registered. The default is `global`.
    pub cloud: Option<String>,
}

/// The endpoints of one Microsoft cloud. In each URL, `{tenant}` stands for the connector's tenant.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Cloud {
    pub login: String,
    pub graph: String,
    /// If absent, the authorization endpoint is at its usual path under `login`.
    pub authorize_url: Option<String>,
    pub token_url: Option<String>,
    /// The hosts to which Graph may send Lockkeeper for a file's bytes. These hosts never get the token.
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    pub transfer_hosts: Vec<Rule>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct GoogleSettings {
    pub app: Option<AppSettings>,
    pub authorize_url: String,
    pub token_url: String,
    pub revoke_url: String,
    pub gmail: String,
    /// The root URL of the Calendar and Drive APIs.
    pub apis: String,
    pub people: String,
    #[schemars(with = "Vec<String>")]
    pub transfer_hosts: Vec<Rule>,
    #[schemars(with = "BTreeMap<String, Vec<String>>")]
    pub scopes: BTreeMap<Group, Vec<String>>,
}

impl Default for GoogleSettings {
    fn default() -> Self {
        Self {
            app: None,
            authorize_url: "https://accounts.google.com/o/oauth2/v2/auth".into(),
            token_url: "https://oauth2.googleapis.com/token".into(),
            revoke_url: "https://oauth2.googleapis.com/revoke".into(),
            gmail: "https://gmail.googleapis.com".into(),
            apis: "https://www.googleapis.com".into(),
            people: "https://people.googleapis.com".into(),
            transfer_hosts: rules("*.googleusercontent.com"),
            scopes: BTreeMap::new(),
        }
    }
}

impl ProviderSettings {
    /// Returns every cloud that an admin can pick, by name.
    pub fn clouds(&self) -> BTreeMap<String, Cloud> {
        let cloud = |name: &str, login: &str, graph: &str, transfer_hosts| {
            let login = format!("https://{login}");
            let graph = format!("https://{graph}");
            (
                name.to_owned(),
                Cloud {
                    login,
                    graph,
                    authorize_url: None,
                    token_url: None,
                    transfer_hosts: rules(transfer_hosts),
                },
            )
        };
        let global = "*.sharepoint.com *.1drv.com my.microsoftpersonalcontent.com api.onedrive.com *.svc.ms outlook.office.com outlook.office365.com";
        let built_in = [
            cloud("global", "login.microsoftonline.com", "graph.microsoft.com", global),
            cloud(
                "us_government",
                "login.microsoftonline.us",
                "graph.microsoft.us",
                "*.sharepoint.us *.svc.ms outlook.office365.us",
            ),
            cloud(
                "us_dod",
                "login.microsoftonline.us",
                "dod-graph.microsoft.us",
                "*.sharepoint-mil.us *.dps.mil *.svc.ms outlook-dod.office365.us webmail.apps.mil",
            ),
            cloud(
                "china",
                "login.partner.microsoftonline.cn",
                "microsoftgraph.chinacloudapi.cn",
                "*.sharepoint.cn partner.outlook.cn",
            ),
        ];
        built_in.into_iter().chain(self.microsoft.clouds.clone()).collect()
    }

    /// Returns the paths of the files that hold the operator's client secrets.
    pub fn secret_files(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        [&mut self.microsoft.app, &mut self.google.app]
            .into_iter()
            .flatten()
            .map(|app| &mut app.client_secret_file)
    }

    pub(crate) fn mistakes(&self) -> Vec<(String, &'static str)> {
        let google = &self.google;
        let mut urls: Vec<_> = [
            ("authorize_url", &google.authorize_url, false),
            ("token_url", &google.token_url, false),
            ("revoke_url", &google.revoke_url, false),
            ("gmail", &google.gmail, true),
            ("apis", &google.apis, true),
            ("people", &google.people, true),
        ]
        .map(|(key, url, is_root)| (format!("providers.google.{key}"), url, is_root))
        .into();
        for (name, cloud) in &self.microsoft.clouds {
            let given = [
                ("login", Some(&cloud.login), false),
                ("graph", Some(&cloud.graph), true),
                ("authorize_url", cloud.authorize_url.as_ref(), false),
                ("token_url", cloud.token_url.as_ref(), false),
            ];
            urls.extend(given.into_iter().filter_map(|(key, url, is_root)| {
                Some((format!("providers.microsoft.clouds.{name}.{key}"), url?, is_root))
            }));
        }
        let mistake = |(field, url, is_root): (String, &String, bool)| match Url::parse(url) {
            Ok(url) if !["http", "https"].contains(&url.scheme()) || url.query().is_some() => {
                Some((field, "write an https:// URL with no query"))
            }
            Ok(url) if is_root && url.path() != "/" => Some((field, "write https://HOST, with no path")),
            Ok(_) => None,
            Err(_) => Some((field, "write a whole https:// URL")),
        };
        let mut mistakes: Vec<_> = urls.into_iter().filter_map(mistake).collect();
        if self
            .microsoft
            .app
            .iter()
            .flat_map(|app| &app.cloud)
            .any(|cloud| !self.clouds().contains_key(cloud))
        {
            mistakes
                .push(("providers.microsoft.app.cloud".into(), "name a built-in cloud, or one under clouds"));
        }
        mistakes
    }
}

fn rules(hosts: &str) -> Vec<Rule> {
    hosts.split(' ').filter_map(|host| host.parse().ok()).collect()
}
