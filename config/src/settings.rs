//! Reads and checks the operator's settings file.

pub(crate) mod audit;
pub(crate) mod listen;
pub(crate) mod oidc;
pub(crate) mod parent_proxy;
pub(crate) mod platform;
pub(crate) mod providers;
mod schema;
pub(crate) mod secret_sources;

use std::{
    collections::BTreeMap,
    net::{IpAddr, SocketAddr},
    path::{Path, PathBuf},
};

use ipnet::{IpNet, Ipv6Net};
use lockkeeper_policy::{
    Host, HumanDuration, Size, StubRange, Target,
    address::{self, AddressGuard, PrivateHost},
    check_name,
};
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, de::Error as _};
use url::Url;

use self::schema::{Described, WrittenLists};
use crate::{
    Audit, Collector, Diagnostics, Document, Listen, ListenerTls, NamedLists, Oidc, ParentSettings, Part,
    Platform, ProviderSettings, SecretSource,
};

/// The operator's settings. This type has no `Debug`, since `database_url` may hold a password.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub data_dir: Option<PathBuf>,
    pub database_url: Option<String>,
    #[schemars(with = "Option<String>")]
    pub public_url: Option<Url>,
    /// The only part that this replica serves. If absent, the replica serves both the proxy and the API.
    pub only: Option<Part>,
    pub listen: Listen,
    pub tls: ListenerTls,
    pub sandbox: SandboxSettings,
    pub network: NetworkSettings,
    #[serde(deserialize_with = "taken")]
    #[schemars(with = "WrittenLists")]
    pub lists: NamedLists,
    pub providers: ProviderSettings,
    #[serde(deserialize_with = "sources")]
    pub secret_sources: BTreeMap<String, SecretSource>,
    pub oidc: Option<Oidc>,
    pub platform: Platform,
    pub audit: Audit,
    pub timeouts: Timeouts,
    pub memory: Memory,
    pub log: Log,
}

/// The addresses and paths that a sandbox sees.
#[derive(Debug, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxSettings {
    /// The URL at which sandboxes reach the proxy. If absent, it is the address on which the proxy listens.
    #[schemars(with = "Option<String>")]
    pub proxy_url: Option<Url>,
    pub ca_bundle_path: String,
    /// The range from which the DNS stub answers. The firewall redirects these addresses to `listen.transparent`.
    #[schemars(with = "String")]
    pub stub_range: StubRange,
}

impl Default for SandboxSettings {
    fn default() -> Self {
        Self {
            proxy_url: None,
            ca_bundle_path: "/etc/lockkeeper/ca.pem".into(),
            stub_range: StubRange::default(),
        }
    }
}

#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkSettings {
    /// The name servers to ask. If this is empty, the system's name servers are used.
    #[serde(deserialize_with = "name_servers")]
    #[schemars(with = "Vec<String>")]
    pub dns_servers: Vec<SocketAddr>,
    pub extra_ca_files: Vec<PathBuf>,
    #[serde(deserialize_with = "address::ranges")]
    #[schemars(with = "Vec<String>")]
    pub deny_ranges: Vec<IpNet>,
    #[schemars(with = "Vec<String>")]
    pub nat64_prefixes: Vec<Ipv6Net>,
    #[schemars(with = "Vec<Described<PrivateHost>>")]
    pub private_hosts: Vec<PrivateHost>,
    pub parent_proxy: Option<ParentSettings>,
}

/// The timeouts of the whole replica. Each policy sets its own idle time and duration.
#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Timeouts {
    /// The time allowed for a new connection's request head, and for a TLS handshake with a sandbox.
    #[schemars(with = "Described<HumanDuration>")]
    pub head: HumanDuration,
    /// How long a kept-alive connection waits for its next request.
    #[schemars(with = "Described<HumanDuration>")]
    pub keep_alive: HumanDuration,
    #[schemars(with = "Described<HumanDuration>")]
    pub lookup: HumanDuration,
    /// The time allowed for connecting to an origin, and again for the TLS handshake with it.
    #[schemars(with = "Described<HumanDuration>")]
    pub connect: HumanDuration,
    /// The time allowed for open requests and tunnels to finish after SIGTERM.
    #[schemars(with = "Described<HumanDuration>")]
    pub drain: HumanDuration,
}

impl Default for Timeouts {
    fn default() -> Self {
        Self {
            head: HumanDuration::seconds(10),
            keep_alive: HumanDuration::seconds(30),
            lookup: HumanDuration::seconds(5),
            connect: HumanDuration::seconds(10),
            drain: HumanDuration::seconds(8),
        }
    }
}

#[derive(Debug, Clone, Copy, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Memory {
    /// The most bytes in transit that the replica buffers, for all organisations together.
    #[schemars(with = "Described<Size>")]
    pub buffered: Size,
}

impl Default for Memory {
    fn default() -> Self {
        Self { buffered: Size(1 << 30) }
    }
}

#[derive(Debug, Clone, Copy, Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Log {
    pub format: LogFormat,
    pub debug: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum LogFormat {
    #[default]
    Text,
    #[serde(alias = "JSON")]
    Json,
}

impl Settings {
    pub fn is_database_url(url: &str) -> bool {
        Url::parse(url).is_ok_and(|url| ["postgres", "postgresql"].contains(&url.scheme()))
    }
    /// Reads the settings. Relative paths in them start from `folder`, which holds the settings file.
    pub fn read(text: &str, folder: &Path) -> Result<Self, Diagnostics> {
        let mut document = Document::from_yaml(text)?;
        let lists = NamedLists::take(&mut document, folder)?;
        let mut settings = Self { lists, ..document.decode()? };
        let problems =
            settings.mistakes().into_iter().map(|(field, advice)| document.problem(&field, advice));
        Diagnostics::unless_empty(problems.collect())?;
        let from_folder = |path: &mut PathBuf| *path = folder.join(&*path);
        settings.data_dir.iter_mut().chain(&mut settings.network.extra_ca_files).for_each(from_folder);
        settings.secret_files().for_each(from_folder);
        Ok(settings)
    }

    pub fn secret_files(&mut self) -> impl Iterator<Item = &mut PathBuf> {
        self.providers
            .secret_files()
            .chain(self.audit.webhook.as_mut().map(|webhook| &mut webhook.secret_file))
            .chain(
                [&mut self.tls.proxy, &mut self.tls.api]
                    .into_iter()
                    .flatten()
                    .flat_map(|pair| [&mut pair.cert_file, &mut pair.key_file]),
            )
            .chain(self.oidc.as_mut().and_then(|oidc| oidc.client_secret_file.as_mut()))
            .chain(self.network.parent_proxy.as_mut().and_then(|parent| Some(&mut parent.login.as_mut()?.1)))
            .chain(self.audit.otlp.as_mut().and_then(|collector| collector.headers_file.as_mut()))
            .chain(self.secret_sources.values_mut().map(SecretSource::path_mut))
    }

    /// Builds the address guard from these settings. It does not yet know the machine's addresses or the listeners.
    pub fn address_guard(&self) -> AddressGuard {
        let public_url = self.public_url.as_ref().and_then(|url| {
            Some(Target { host: Host::parse(url.host_str()?).ok()?, port: url.port_or_known_default()? })
        });
        let of_sources = self.secret_sources.values().flat_map(SecretSource::private_hosts);
        AddressGuard {
            deny_ranges: self.network.deny_ranges.clone(),
            nat64_prefixes: self.network.nat64_prefixes.clone(),
            private_hosts: self
                .network
                .private_hosts
                .iter()
                .cloned()
                .chain(of_sources)
                .chain(self.audit.otlp.as_ref().map(Collector::private_host))
                .collect(),
            public_url,
            ..AddressGuard::default()
        }
    }

    fn mistakes(&self) -> Vec<(String, &'static str)> {
        let mut mistakes = self.providers.mistakes();
        mistakes.extend(self.oidc.iter().flat_map(Oidc::mistakes));
        let mut require = |holds: bool, field: &str, advice| {
            if !holds {
                mistakes.push((field.to_owned(), advice));
            }
        };

        require(
            self.database_url.as_deref().is_none_or(Self::is_database_url),
            "database_url",
            "write postgres://USER@HOST/DATABASE, or leave it out to use SQLite",
        );
        require(
            self.public_url.as_ref().is_none_or(|url| ["http", "https"].contains(&url.scheme())),
            "public_url",
            "write an http:// or https:// URL",
        );
        require(
            self.sandbox.proxy_url.as_ref().is_none_or(|url| {
                url.scheme() == "https" || url.scheme() == "http" && self.tls.proxy.is_none()
            }),
            "sandbox.proxy_url",
            "write http://HOST:PORT, or https:// where the proxy has TLS",
        );
        require(
            self.only != Some(Part::Api) || self.sandbox.proxy_url.is_some(),
            "only",
            "sessions must be told where the proxy is; set sandbox.proxy_url",
        );
        require(
            self.only != Some(Part::Proxy) || self.public_url.is_some(),
            "only",
            "links must lead to a replica that serves the API; set public_url",
        );
        require(
            self.listen.proxy != self.listen.api || self.listen.api.port() == 0,
            "listen.api",
            "give the API and the proxy different ports",
        );
        require(
            self.listen.dns.is_none() || !self.listen.transparent.is_empty(),
            "listen.dns",
            "the stub's answers lead to listen.transparent; set that too",
        );
        require(
            self.data_dir.as_ref().is_none_or(|path| !path.starts_with("~")),
            "data_dir",
            "only a shell knows what ~ means; write the whole path",
        );
        require(
            self.listen.proxy_protocol_from.iter().all(|range| range.prefix_len() > 0),
            "listen.proxy_protocol_from",
            "this would let any sandbox claim any address; list only the load balancers",
        );
        for name in self.secret_sources.keys() {
            let advice = "name a source with letters, digits, dots, hyphens or underscores";
            require(check_name(name).is_ok(), &format!("secret_sources.{name}"), advice);
        }
        for (at, prefix) in self.network.nat64_prefixes.iter().enumerate() {
            let advice = "write a /96 prefix; close one of another length with deny_ranges";
            require(prefix.prefix_len() == 96, &format!("network.nat64_prefixes[{at}]"), advice);
        }
        for (at, entry) in self.network.private_hosts.iter().enumerate() {
            let field = |key| format!("network.private_hosts[{at}].{key}");
            require(
                !entry.ranges.is_empty(),
                &field("ranges"),
                "list the ranges that the host may resolve to",
            );
            let advice = "this would match nothing; list some, or leave it out to mean all";
            require(entry.ports.as_ref().is_none_or(|ports| !ports.is_empty()), &field("ports"), advice);
            require(entry.orgs.as_ref().is_none_or(|orgs| !orgs.is_empty()), &field("orgs"), advice);
            let is_loopback =
                |range: &IpNet| range.network().is_loopback() && range.broadcast().is_loopback();
            require(
                !entry.plain_http || entry.ranges.iter().all(is_loopback),
                &field("plain_http"),
                "this needs every range to be loopback, such as 127.0.0.1/32",
            );
        }
        mistakes
    }
}

/// Skips the value of `lists`, which [`NamedLists::take`] has already read.
fn taken<'de, D: Deserializer<'de>>(deserializer: D) -> Result<NamedLists, D::Error> {
    serde::de::IgnoredAny::deserialize(deserializer).map(|_| NamedLists::default())
}

/// Takes a key with nothing after it for no sources.
fn sources<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, SecretSource>, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

fn name_servers<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<SocketAddr>, D::Error> {
    let server = |text: &String| {
        text.parse().or_else(|_| text.parse::<IpAddr>().map(|ip| (ip, 53).into())).map_err(|_| {
            D::Error::custom(format!("{text:?} is not an address; write one such as 192.0.2.53:53"))
        })
    };
    Vec::<String>::deserialize(deserializer)?.iter().map(server).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Settings, String> {
        Settings::read(text, Path::new("/etc/lockkeeper")).map_err(|problems| problems.to_string())
    }

    #[test]
    fn every_key_is_optional_and_paths_start_at_the_file() {
        assert_eq!(read("# nothing yet\n").unwrap().listen.proxy.port(), 3128);
        let text = "network: {extra_ca_files: [root.pem], dns_servers: [192.0.2.53], deny_ranges: ['::ffff:8.8.8.0/120']}";
        let network = read(text).unwrap().network;
        assert_eq!(network.extra_ca_files, [Path::new("/etc/lockkeeper/root.pem")]);
        assert_eq!(network.dns_servers, ["192.0.2.53:53".parse().unwrap()]);
        assert_eq!(network.deny_ranges, ["8.8.8.0/24".parse().unwrap()]);
    }

    #[test]
    fn a_wrong_setting_names_its_line_its_key_and_what_to_write() {
        for (text, expected) in [
            (
                "listen:\n  prox: 127.0.0.1:1\n",
                "line 2: listen.prox: unknown field `prox`, expected one of `proxy`, `api`, `dns`, `transparent`",
            ),
            ("network:\n  deny_range:\n", "line 2: network.deny_range: unknown field"),
            ("public_url: example.org", "line 1: public_url: write a whole URL"),
            ("data_dir: ~/data", "line 1: data_dir: only a shell knows"),
            (
                "listen:\n  proxy: 3128\n",
                "line 2: listen.proxy: 3128 is not an address and port; write one such as",
            ),
            (
                "network:\n  deny_ranges: [10.0.0.0/33]\n",
                "line 2: network.deny_ranges: \"10.0.0.0/33\" is not a range",
            ),
            ("\ndatabase_url: mysql://u:hunter2@db\n", "line 2: database_url: write postgres://"),
            (
                "network:\n  private_hosts:\n    - {host: a.test, ranges: [127.0.0.0/7], plain_http: true}\n",
                "line 3: network.private_hosts[0].plain_http: this needs every range to be loopback",
            ),
        ] {
            let message = read(text).err().unwrap();
            assert!(message.starts_with(expected) && !message.contains("hunter2"), "{message}");
        }
    }
}
