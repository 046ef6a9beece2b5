//! The settings for the folders and Vault servers that a static secret's value can come from.

use std::path::PathBuf;

use lockkeeper_policy::{
    Endpoint, Invalid,
    address::{PrivateHost, Use},
    invalid,
};
use schemars::JsonSchema;
use serde::Deserialize;

/// Where a Vault server usually is. The operator has named the server, so it needs no entry in `private_hosts` there.
const PRIVATE_RANGES: [&str; 3] = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16"];
const LOOPBACK_RANGES: [&str; 2] = ["127.0.0.0/8", "::1/128"];

/// In a folder or a path, `{org}` stands for an organisation's name and `{org_id}` for its id.
#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenSource")]
#[schemars(with = "WrittenSource")]
pub enum SecretSource {
    Folder(PathBuf),
    Vault(Box<VaultSettings>),
}

/// A key-value engine of version 2, in Vault or OpenBao.
#[derive(Debug, Clone)]
pub struct VaultSettings {
    pub url: Endpoint,
    pub mount: String,
    pub path: String,
    pub token_file: PathBuf,
    pub namespace: Option<String>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WrittenSource {
    folder: Option<String>,
    #[schemars(with = "Option<String>")]
    url: Option<Endpoint>,
    mount: Option<String>,
    path: Option<String>,
    token_file: Option<PathBuf>,
    namespace: Option<String>,
}

impl TryFrom<WrittenSource> for SecretSource {
    type Error = Invalid;

    fn try_from(written: WrittenSource) -> Result<Self, Invalid> {
        match written {
            WrittenSource {
                folder: Some(folder),
                url: None,
                mount: None,
                path: None,
                token_file: None,
                namespace: None,
            } => check_template("folder", &folder).map(|()| Self::Folder(folder.into())),
            WrittenSource {
                folder: None,
                url: Some(url),
                mount,
                path: Some(path),
                token_file: Some(token_file),
                namespace,
            } => {
                check_template("path", &path)?;
                let mount = mount.as_deref().unwrap_or("secret").trim_matches('/').to_owned();
                Ok(Self::Vault(Box::new(VaultSettings {
                    url,
                    mount,
                    path: path.trim_matches('/').into(),
                    token_file,
                    namespace,
                })))
            }
            _ => invalid!("give either folder, or Vault's url, path and token_file"),
        }
    }
}

/// Requires a place of its own for each organisation. An admin can send any value there to a host of their choice.
fn check_template(key: &str, template: &str) -> Result<(), Invalid> {
    if !template.contains("{org}") && !template.contains("{org_id}") {
        invalid!(
            "{key} must hold {{org}} or {{org_id}}, or else each organisation could use the others' secrets"
        );
    }
    if template.replace("{org}", "").replace("{org_id}", "").contains(['{', '}']) {
        invalid!("{key} can hold {{org}} and {{org_id}}, and nothing else in braces");
    }
    Ok(())
}

impl SecretSource {
    /// The file or folder that the source reads on this machine.
    pub(super) fn path_mut(&mut self) -> &mut PathBuf {
        match self {
            Self::Folder(folder) => folder,
            Self::Vault(vault) => &mut vault.token_file,
        }
    }

    /// The exceptions to the address guard that let Lockkeeper, and no sandbox, reach a Vault server.
    pub(super) fn private_hosts(&self) -> Vec<PrivateHost> {
        let Self::Vault(vault) = self else { return Vec::new() };
        let target = vault.url.target();
        let exception = |ranges: &[&str], plain_http| PrivateHost {
            host: target.host.clone().into(),
            ranges: ranges.iter().filter_map(|range| range.parse().ok()).collect(),
            ports: Some(vec![target.port]),
            orgs: None,
            uses: vec![Use::SecretSource],
            plain_http,
        };
        vec![exception(&PRIVATE_RANGES, false), exception(&LOOPBACK_RANGES, true)]
    }
}
