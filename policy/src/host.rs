//! Parses each destination once, into the single spelling that is checked, looked up and recorded.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    sync::Arc,
};

use crate::{Invalid, invalid};

/// A lower-case ASCII name with no trailing dot, or an address in its canonical form.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Host {
    text: Arc<str>,
    ip: Option<IpAddr>,
}

impl Host {
    /// Reads a host as it appears in a URL: ASCII only, with an IPv6 address in brackets.
    pub fn parse(text: &str) -> Result<Self, Invalid> {
        if let Some(inside) = text.strip_prefix('[') {
            return match inside.strip_suffix(']').map(str::parse::<Ipv6Addr>) {
                Some(Ok(ip)) => Ok(IpAddr::V6(ip).into()),
                _ => invalid!("only an IPv6 address, with no zone, may stand in brackets"),
            };
        }
        let name = text.strip_suffix('.').unwrap_or(text);
        if name.is_empty() || name.len() > 253 {
            invalid!("a host name has 1 to 253 characters");
        }
        if !name.split('.').all(is_label) {
            invalid!("a host name is made of letters, digits, hyphens and underscores, 1 to 63 between dots");
        }
        // Resolvers read `127.1` and `0x7f000001` as addresses, so they must never pass as names.
        if name.rsplit('.').next().is_some_and(is_number) {
            return match name.parse::<Ipv4Addr>() {
                Ok(ip) => Ok(IpAddr::V4(ip).into()),
                Err(_) => invalid!("write an IPv4 address as four decimal numbers, such as 192.0.2.1"),
            };
        }
        let text = if name.bytes().any(|byte| byte.is_ascii_uppercase()) {
            name.to_ascii_lowercase().into()
        } else {
            name.into()
        };
        Ok(Self { text, ip: None })
    }

    /// Reads a host as a person writes it, which may be in any script (UTS 46).
    pub fn parse_typed(text: &str) -> Result<Self, Invalid> {
        Self::parse(&to_ascii(text)?)
    }

    /// Reads back the text that [`Host::as_str`] returned.
    pub fn of_record(text: &str) -> Option<Self> {
        text.parse::<IpAddr>().map(Self::from).or_else(|_| Self::parse(text)).ok()
    }

    /// The name, or the address without brackets.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.ip
    }

    /// True for names that mean something only inside a cluster or on a local network.
    pub fn is_cluster_name(&self) -> bool {
        const ZONES: [&str; 6] = ["svc", "local", "internal", "localhost", "localdomain", "home.arpa"];
        let under = |zone| self.text.strip_suffix(zone).is_some_and(|rest: &str| rest.ends_with('.'));
        self.ip.is_none() && (!self.text.contains('.') || ZONES.into_iter().any(under))
    }
}

impl From<IpAddr> for Host {
    fn from(ip: IpAddr) -> Self {
        let ip = ip.to_canonical();
        Self { text: ip.to_string().into(), ip: Some(ip) }
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.ip {
            Some(IpAddr::V6(_)) => write!(f, "[{}]", self.text),
            _ => f.write_str(&self.text),
        }
    }
}

/// A host and a TCP port.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Target {
    pub host: Host,
    pub port: u16,
}

impl Target {
    /// Reads `host:port`. Without a `default_port`, the port must be written.
    pub fn parse(authority: &str, default_port: Option<u16>) -> Result<Self, Invalid> {
        let (host, port) = split_port(authority)?;
        let host = Host::parse(host)?;
        match port.or(default_port) {
            Some(port) => Ok(Self { host, port }),
            None => invalid!("write the destination as host:port"),
        }
    }

    /// Returns a URL's target, and whether the URL uses TLS.
    pub fn of_url(url: &http::Uri) -> Result<(Self, bool), Invalid> {
        let (tls, authority) = match (url.scheme_str(), url.authority()) {
            (Some("http" | "ws"), Some(authority)) => (false, authority),
            (Some("https" | "wss"), Some(authority)) => (true, authority),
            _ => invalid!("write a whole http:// or https:// URL"),
        };
        Ok((Self::parse(authority.as_str(), Some(if tls { 443 } else { 80 }))?, tls))
    }

    /// Returns the target of an `http` or `https` URL.
    pub fn of_parsed(url: &url::Url) -> Result<Self, Invalid> {
        match (url.scheme(), url.host_str(), url.port_or_known_default()) {
            ("http" | "https", Some(host), Some(port @ 1..)) => Ok(Self { host: Host::parse(host)?, port }),
            _ => invalid!("write a whole http:// or https:// URL"),
        }
    }

    /// Whether a `Host` header or `:authority` names this target. The header may leave out the port.
    pub fn is_named_by(&self, authority: &str) -> bool {
        split_port(authority).is_ok_and(|(host, port)| {
            port.is_none_or(|port| port == self.port)
                && (self.host.ip.is_none() && host == self.host.as_str()
                    || Host::parse(host).is_ok_and(|host| host == self.host))
        })
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

pub(crate) fn split_port(authority: &str) -> Result<(&str, Option<u16>), Invalid> {
    let Some((host, digits)) = authority.rsplit_once(':').filter(|_| !authority.ends_with(']')) else {
        return Ok((authority, None));
    };
    match digits.parse() {
        Ok(port @ 1..) if !digits.starts_with('+') => Ok((host, Some(port))),
        _ => invalid!("a port is a number from 1 to 65535"),
    }
}

pub(crate) fn to_ascii(text: &str) -> Result<String, Invalid> {
    idna::domain_to_ascii(text).or_else(|_| invalid!("this is not a valid international domain name"))
}

pub(crate) fn is_label(label: &str) -> bool {
    (1..=63).contains(&label.len())
        && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_')
}

/// The URL Standard's "ends in a number" test, for one label.
fn is_number(label: &str) -> bool {
    match label.strip_prefix("0x").or_else(|| label.strip_prefix("0X")) {
        Some(hex) => hex.bytes().all(|byte| byte.is_ascii_hexdigit()),
        None => label.bytes().all(|byte| byte.is_ascii_digit()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_host_becomes_one() {
        for (written, canonical) in [
            ("A.TEST", "a.test"),
            ("a.test.", "a.test"),
            ("my_bucket.a.test", "my_bucket.a.test"),
            ("[2606:2800:0::1]", "[2606:2800::1]"),
            ("[::ffff:1.2.3.4]", "1.2.3.4"),
            ("1.2.3.4.", "1.2.3.4"),
        ] {
            assert_eq!(Host::parse(written).unwrap().to_string(), canonical);
        }
        assert_eq!(Host::parse_typed("Bücher.test").unwrap().as_str(), "xn--bcher-kva.test");
    }

    #[test]
    fn odd_numbers_and_stray_bytes_are_never_hosts() {
        let long = format!("{}.test", "a".repeat(64));
        for written in [
            "2130706433",
            "0x7f000001",
            "127.1",
            "0177.0.0.1",
            "0x7f.0.0.1",
            "a.1",
            "[a.test]",
            "[1.2.3.4]",
            "[fe80::1%eth0]",
            "::1",
            "a.test@b.test",
            "a..test",
            "a.test..",
            ".a.test",
            "a%2etest",
            "a b.test",
            "bücher.test",
            "a.test\0",
            "",
            ".",
            &long,
        ] {
            assert!(Host::parse(written).is_err(), "{written:?}");
        }
    }

    #[test]
    fn a_port_is_plain_digits_in_range() {
        for written in
            ["a.test:0", "a.test:65536", "a.test:+80", "a.test:", "a.test", "[::1]", "a.test:80:80"]
        {
            assert!(Target::parse(written, None).is_err(), "{written}");
        }
        assert_eq!(Target::parse("[::1]", Some(80)).unwrap().to_string(), "[::1]:80");
    }

    #[test]
    fn a_host_header_names_a_target_with_its_port_or_none() {
        let target = Target::parse("a.test:8443", None).unwrap();
        for header in ["a.test", "A.Test.:8443"] {
            assert!(target.is_named_by(header), "{header}");
        }
        for header in ["b.test", "a.test:443", "a.test@b.test", "b.test@a.test", ""] {
            assert!(!target.is_named_by(header), "{header}");
        }
    }

    #[test]
    fn cluster_names_are_told_from_public_ones() {
        let is_cluster = |name| Host::parse(name).unwrap().is_cluster_name();
        for name in
            ["db", "localhost", "a.localhost", "a.b.svc", "a.svc.cluster.local", "metadata.google.internal"]
        {
            assert!(is_cluster(name), "{name}");
        }
        for name in ["internal.example.org", "a.notlocal", "[2606:2800::1]"] {
            assert!(!is_cluster(name), "{name}");
        }
    }
}
