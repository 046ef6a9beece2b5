//! The settings for a company's proxy, through which Lockkeeper reaches everything else.

use std::{io, path::PathBuf};

use lockkeeper_policy::{
    Invalid, Target,
    address::{ConnectBy, DirectHosts, ParentProxy},
    invalid,
};
use schemars::JsonSchema;
use serde::Deserialize;

use super::schema::Described;

#[derive(Debug, Clone, Deserialize, JsonSchema)]
#[serde(try_from = "WrittenParent")]
#[schemars(with = "WrittenParent")]
pub struct ParentSettings {
    target: Target,
    /// The user's name, and the file that holds the password.
    pub(super) login: Option<(String, PathBuf)>,
    connect_by: ConnectBy,
    except: Vec<DirectHosts>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WrittenParent {
    url: String,
    username: Option<String>,
    password_file: Option<PathBuf>,
    #[serde(default)]
    #[schemars(with = "Described<ConnectBy>")]
    connect_by: ConnectBy,
    #[serde(default)]
    #[schemars(with = "Vec<String>")]
    except: Vec<DirectHosts>,
}

impl TryFrom<WrittenParent> for ParentSettings {
    type Error = Invalid;

    fn try_from(
        WrittenParent { url, username, password_file, connect_by, except }: WrittenParent,
    ) -> Result<Self, Invalid> {
        let (target, credentials) = ParentProxy::read_url(&url)?;
        if credentials.is_some() {
            invalid!("keep the password out of url; give username and password_file");
        } else if username.is_some() != password_file.is_some() {
            invalid!("give both username and password_file, or neither");
        } else if username.as_ref().is_some_and(|name| name.contains(':')) {
            invalid!("a username cannot hold a colon");
        }
        Ok(Self { target, login: username.zip(password_file), connect_by, except })
    }
}

impl ParentSettings {
    /// Reads the password.
    pub fn open(&self) -> io::Result<ParentProxy> {
        let Self { target, login, connect_by, except } = self.clone();
        let pair = |(name, file)| {
            crate::read_key_file(file).map(|text| format!("{name}:{}", text.trim_end_matches(['\r', '\n'])))
        };
        Ok(ParentProxy { target, credentials: login.map(pair).transpose()?, connect_by, except })
    }
}
