//! The settings for what a replica serves, on which addresses, and with which certificates.

use std::{net::SocketAddr, path::PathBuf};

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error as _};

use super::schema::OneOrMany;

/// A part of Lockkeeper that a replica can serve alone.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Part {
    /// The proxy alone. `listen.api` then serves only health checks and metrics.
    Proxy,
    #[serde(alias = "API")]
    Api,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Listen {
    #[serde(deserialize_with = "listen_address")]
    #[schemars(with = "String")]
    pub proxy: SocketAddr,
    #[serde(deserialize_with = "listen_address")]
    #[schemars(with = "String")]
    pub api: SocketAddr,
    /// The address of transparent mode's DNS stub, on UDP and TCP.
    #[serde(deserialize_with = "optional_address")]
    #[schemars(with = "Option<String>")]
    pub dns: Option<SocketAddr>,
    /// The addresses of transparent mode. Several are needed where no firewall rule can redirect ports 80 and 443 to
    /// the same address.
    #[serde(deserialize_with = "listen_addresses")]
    #[schemars(with = "OneOrMany")]
    pub transparent: Vec<SocketAddr>,
    /// The load balancers, each of whose connections for a sandbox begins with a PROXY header.
    #[serde(deserialize_with = "lockkeeper_policy::address::ranges")]
    #[schemars(with = "Vec<String>")]
    pub proxy_protocol_from: Vec<ipnet::IpNet>,
}

impl Listen {
    pub fn all(&self) -> Vec<SocketAddr> {
        [self.proxy, self.api].into_iter().chain(self.dns).chain(self.transparent.iter().copied()).collect()
    }
}

impl Default for Listen {
    fn default() -> Self {
        Self {
            proxy: ([127, 0, 0, 1], 3128).into(),
            api: ([127, 0, 0, 1], 3129).into(),
            dns: None,
            transparent: Vec::new(),
            proxy_protocol_from: Vec::new(),
        }
    }
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ListenerTls {
    pub proxy: Option<KeyPair>,
    pub api: Option<KeyPair>,
}

#[derive(Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct KeyPair {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
}

fn optional_address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<SocketAddr>, D::Error> {
    let written = Option::<serde_json::Value>::deserialize(deserializer)?;
    written.map(listen_address).transpose().map_err(D::Error::custom)
}

fn listen_addresses<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<SocketAddr>, D::Error> {
    let written = match serde_json::Value::deserialize(deserializer)? {
        serde_json::Value::Array(several) => several,
        one => vec![one],
    };
    let given = written.into_iter().filter(|address| !address.is_null());
    given.map(listen_address).collect::<Result<_, _>>().map_err(D::Error::custom)
}

fn listen_address<'de, D: Deserializer<'de>>(deserializer: D) -> Result<SocketAddr, D::Error> {
    let written = serde_json::Value::deserialize(deserializer)?;
    let address = written.as_str().and_then(|text| text.parse().ok());
    address.ok_or_else(|| {
        D::Error::custom(format!("{written} is not an address and port; write one such as 127.0.0.1:3128"))
    })
}
