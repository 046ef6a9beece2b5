//! Builds the variables and files in which a sandbox's programs find placeholders where they look for credentials, and
//! in which its installers find their indexes.

use std::collections::BTreeMap;

use lockkeeper_policy::{PackageRule, SecretSpec, placeholder_for};
use lockkeeper_store::{ConnectorRow, SecretRow};
use serde_json::json;

use super::sandbox::check_variable;

/// If two grants use one variable, the earlier grant has it.
#[derive(Default)]
pub struct Placeholders {
    pub env: BTreeMap<String, String>,
    /// The contents of files, each by the variable that must hold the file's path.
    pub files: BTreeMap<String, String>,
}

impl Placeholders {
    pub(crate) fn add_secret(&mut self, SecretRow { name, binding, .. }: &SecretRow) {
        let placeholder = &*binding.placeholder(name);
        if let Some(variable) = &binding.env {
            self.set(variable, placeholder);
        }
        match &binding.spec {
            SecretSpec::Static(_) | SecretSpec::Oauth(_) => {}
            SecretSpec::GithubApp(spec) => {
                // `gh` reads one variable for github.com, and another for every other server.
                let is_enterprise = spec.api_url.target().host.as_str() != "api.github.com";
                self.set("GH_TOKEN", placeholder);
                if is_enterprise {
                    self.set("GH_ENTERPRISE_TOKEN", placeholder);
                }
            }
            SecretSpec::Aws(spec) => {
                self.set("AWS_ACCESS_KEY_ID", placeholder);
                self.set("AWS_SECRET_ACCESS_KEY", placeholder);
                self.set("AWS_EC2_METADATA_DISABLED", "true");
                if spec.regions.is_some() {
                    self.set("AWS_REGION", spec.home_region());
                    self.set("AWS_DEFAULT_REGION", spec.home_region());
                }
            }
            SecretSpec::Google(spec) => {
                self.set("CLOUDSDK_AUTH_ACCESS_TOKEN", placeholder);
                if let Some(project) = &spec.project_id {
                    self.set("GOOGLE_CLOUD_PROJECT", project);
                }
                // Of the files that Google's SDKs take, this kind needs no private key.
                let file = json!({
                    "type": "authorized_user", "client_id": placeholder, "client_secret": placeholder, "refresh_token": placeholder,
                });
                self.files.entry("GOOGLE_APPLICATION_CREDENTIALS".into()).or_insert(file.to_string());
            }
        }
    }

    pub(crate) fn add_connector(&mut self, connector: &ConnectorRow) {
        if let Some(variable) = connector.spec.oauth.as_ref().and_then(|provider| provider.env.as_ref()) {
            self.set(variable, &placeholder_for(&connector.name));
        }
    }

    pub(crate) fn point_installers<'a>(&mut self, rules: impl IntoIterator<Item = &'a PackageRule>) {
        for settings in PackageRule::point_installers(rules) {
            for (variable, value) in settings.env {
                self.set(variable, &value);
            }
            self.files.extend(settings.files.into_iter().map(|(variable, text)| (variable.into(), text)));
        }
    }

    fn set(&mut self, variable: &str, value: &str) {
        if check_variable(variable).is_ok() {
            self.env.entry(variable.to_owned()).or_insert_with(|| value.to_owned());
        }
    }
}
