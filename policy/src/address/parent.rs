//! Describes the company's proxy through which every connection leaves, and the destinations that it is not used for.

use std::{net::IpAddr, str::FromStr};

use ipnet::IpNet;
use serde::{Deserialize, Deserializer, de::Error as _};

use crate::{HostPattern, Invalid, Target, host::split_port, invalid, text::words};

words! {
    /// What a parent proxy is asked to connect to.
    #[derive(Default)]
    ConnectBy {
        /// An address that Lockkeeper has looked up, and that the address guard has cleared.
        #[default]
        Address = "address",
        /// The name. The parent looks it up, so the address guard never sees the address.
        Name = "name",
    }
}

/// This type has no `Debug`, since it holds a password.
#[derive(Clone)]
pub struct ParentProxy {
    pub target: Target,
    /// The user's name and the password, with a colon between them.
    pub credentials: Option<String>,
    pub connect_by: ConnectBy,
    pub except: Vec<DirectHosts>,
}

/// Destinations that are reached without the parent.
#[derive(Debug, Clone)]
pub enum DirectHosts {
    Names(HostPattern, Option<u16>),
    Range(IpNet),
}

impl ParentProxy {
    /// Reads a proxy's URL, in which the scheme may be left out. Returns the target, and the credentials in the URL.
    /// No message quotes the URL, since it may hold a password.
    pub fn read_url(text: &str) -> Result<(Target, Option<String>), Invalid> {
        let (scheme, rest) = text.trim().split_once("://").unwrap_or(("http", text.trim()));
        if !scheme.eq_ignore_ascii_case("http") {
            invalid!("only a proxy that speaks plain HTTP can be a parent; write http://HOST:PORT");
        }
        let (credentials, authority) =
            rest.rsplit_once('@').map_or((None, rest), |(before, after)| (Some(before), after));
        let Ok(target) = Target::parse(authority.trim_end_matches('/'), Some(80)) else {
            invalid!("write the proxy as http://HOST:PORT, with no path; a PAC file is not read");
        };
        let decoded = |written: &str| {
            let pair = percent_encoding::percent_decode_str(written).decode_utf8_lossy();
            if written.contains(':') { pair.into() } else { format!("{pair}:") }
        };
        Ok((target, credentials.map(decoded)))
    }

    /// Whether `target` is reached without the parent, as far as that can be told with no look-up.
    pub fn is_direct(&self, target: &Target) -> bool {
        let is_named = |hosts: &DirectHosts| matches!(hosts, DirectHosts::Names(names, port) if names.matches(&target.host) && port.is_none_or(|port| port == target.port));
        self.except.iter().any(is_named) || target.host.ip().is_some_and(|ip| self.is_direct_address(ip))
    }

    pub fn is_direct_address(&self, ip: IpAddr) -> bool {
        // A parent on another machine would take a loopback address for its own.
        ip.is_loopback() && !self.is_on_loopback()
            || self
                .except
                .iter()
                .any(|hosts| matches!(hosts, DirectHosts::Range(range) if range.contains(&ip)))
    }

    fn is_on_loopback(&self) -> bool {
        self.target.host.ip().map_or(self.target.host.as_str() == "localhost", |ip| ip.is_loopback())
    }
}

impl DirectHosts {
    /// Reads the variable `NO_PROXY` as curl does, where a name stands for all the names below it too. An entry that
    /// cannot be read matches nothing.
    pub fn of_variable(text: &str) -> Vec<Self> {
        let mut all = Vec::new();
        for entry in text.split([',', ' ']) {
            let entry = entry.trim_start_matches(['*', '.']);
            all.extend(
                [entry.to_owned(), format!("*.{entry}")].iter().filter_map(|entry| entry.parse().ok()),
            );
        }
        all
    }
}

impl FromStr for DirectHosts {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim();
        if let Ok(range) = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)) {
            return Ok(Self::Range(range));
        }
        let (names, port) = split_port(text)?;
        Ok(Self::Names(names.parse()?, port))
    }
}

impl<'de> Deserialize<'de> for DirectHosts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_proxy_is_read_as_curl_reads_it() {
        let (target, credentials) = ParentProxy::read_url("ana:p%40ss@w@proxy.example.org:3128/").unwrap();
        assert_eq!(credentials.as_deref(), Some("ana:p@ss@w"));
        let except = DirectHosts::of_variable(
            "corp.example.org, .lab.example.org,10.0.0.0/8,one.example.org:8443,<local>,",
        );
        let parent = ParentProxy { target, credentials, connect_by: ConnectBy::Address, except };
        let is_direct = |authority| parent.is_direct(&Target::parse(authority, Some(443)).unwrap());
        for direct in [
            "corp.example.org",
            "a.b.corp.example.org",
            "a.lab.example.org",
            "10.1.2.3",
            "one.example.org:8443",
            "127.0.0.1",
        ] {
            assert!(is_direct(direct), "{direct}");
        }
        for through in ["notcorp.example.org", "example.org", "11.1.2.3", "one.example.org"] {
            assert!(!is_direct(through), "{through}");
        }
    }
}
