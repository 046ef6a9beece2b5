//! Decides which addresses may be dialled, taking the operator's exceptions into account.

mod parent;
mod ranges;
pub(crate) mod stub;

use std::net::{IpAddr, SocketAddr};

use ipnet::{IpNet, Ipv6Net};
use serde::Deserialize;

pub use self::{
    parent::{ConnectBy, DirectHosts, ParentProxy},
    ranges::classify,
};

use crate::{HostPattern, OrgId, Target, text::words};

/// The reason why the guard refuses a destination. It names no address, since a sandbox must not learn internal DNS
/// answers.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Reserved {
    #[error("a loopback address")]
    Loopback,
    #[error("a private address")]
    Private,
    #[error("a link-local address")]
    LinkLocal,
    #[error("a reserved address")]
    Special,
    #[error("a cloud platform's internal address")]
    Platform,
    #[error("in a range that the operator has closed")]
    Denied,
    #[error("the proxy's own machine")]
    Own,
    #[error("the parent proxy")]
    Parent,
    #[error("a cluster or local name")]
    ClusterName,
}

words! {
    /// What a connection is made for.
    Use { Egress = "egress", Connector = "connector", Webhook = "webhook", SignIn = "sign_in", SecretSource = "secret_source", Collector = "collector" }
}

/// An exception to the address guard. An exception is tied to a name, never to a range alone.
#[derive(Debug, Clone, Deserialize, utoipa::ToSchema)]
#[serde(deny_unknown_fields)]
pub struct PrivateHost {
    #[schema(value_type = String)]
    pub host: HostPattern,
    #[serde(deserialize_with = "ranges")]
    #[schema(value_type = Vec<String>)]
    pub ranges: Vec<IpNet>,
    /// The ports that the exception covers. If absent, it covers all ports.
    pub ports: Option<Vec<u16>>,
    /// The names or ids of the organisations that the exception is for. If absent, it is for all organisations.
    pub orgs: Option<Vec<String>>,
    #[serde(default = "egress_only")]
    #[schema(inline)]
    pub uses: Vec<Use>,
    #[serde(default)]
    pub plain_http: bool,
}

fn egress_only() -> Vec<Use> {
    vec![Use::Egress]
}

/// Reads a list of ranges, in which a bare address stands for itself.
pub fn ranges<'de, D: serde::Deserializer<'de>>(deserializer: D) -> Result<Vec<IpNet>, D::Error> {
    let range = |text: &String| {
        let range = text.parse().or_else(|_| text.parse::<IpAddr>().map(IpNet::from)).map_err(|_| {
            serde::de::Error::custom(format!("{text:?} is not a range; write one such as 10.1.2.0/24"))
        })?;
        // Addresses are compared in canonical form, so a mapped range would never match one.
        Ok(match range {
            IpNet::V6(net) if net.prefix_len() >= 96 && net.addr().to_ipv4_mapped().is_some() => {
                IpNet::new(net.addr().to_canonical(), net.prefix_len() - 96).unwrap_or(range)
            }
            _ => range,
        })
    };
    Vec::<String>::deserialize(deserializer)?.iter().map(range).collect()
}

/// The organisation that wants a connection, and the connection's purpose.
#[derive(Debug, Clone)]
pub struct Requester {
    pub org: OrgId,
    pub org_name: String,
    pub purpose: Use,
}

impl Requester {
    /// Returns a requester that belongs to no organisation, and so gets only the exceptions that are for all of them.
    pub fn operator(purpose: Use) -> Self {
        Self { org: String::new().into(), org_name: String::new(), purpose }
    }
}

/// Refuses destinations that are private, reserved or on this machine, unless the operator has made an exception.
#[derive(Debug, Clone, Default)]
pub struct AddressGuard {
    /// The ranges that are always refused, even if `private_hosts` covers them.
    pub deny_ranges: Vec<IpNet>,
    /// The site's own NAT64 /96 prefixes. An address under such a prefix leads to the IPv4 address in its last 32 bits.
    pub nat64_prefixes: Vec<Ipv6Net>,
    pub private_hosts: Vec<PrivateHost>,
    /// The addresses of this machine's interfaces.
    pub own_addresses: Vec<IpAddr>,
    /// The addresses on which Lockkeeper listens. No exception can open them.
    pub listeners: Vec<SocketAddr>,
    /// The host and port of the `public_url` setting.
    pub public_url: Option<Target>,
}

impl AddressGuard {
    /// Checks a target's name, before any DNS look-up.
    pub fn check_name(&self, requester: &Requester, target: &Target) -> Result<(), Reserved> {
        let is_web = |port| port == 80 || port == 443;
        let is_ours = |ours: &Target| {
            ours.host == target.host && (ours.port == target.port || is_web(ours.port) && is_web(target.port))
        };
        if self.public_url.as_ref().is_some_and(is_ours) {
            return Err(Reserved::Own);
        }
        if target.host.is_cluster_name() && self.exceptions(requester, target).next().is_none() {
            return Err(Reserved::ClusterName);
        }
        Ok(())
    }

    /// Checks a target's name, and also its address if the target is written as an IP address.
    pub fn check_unresolved(&self, requester: &Requester, target: &Target) -> Result<(), Reserved> {
        self.check_name(requester, target)?;
        target.host.ip().map_or(Ok(()), |ip| self.check_address(requester, target, ip).map(drop))
    }

    /// Checks one DNS `answer` for a target, and returns the address to dial.
    pub fn check_address(
        &self,
        requester: &Requester,
        target: &Target,
        answer: IpAddr,
    ) -> Result<SocketAddr, Reserved> {
        let ip = answer.to_canonical();
        let behind = ranges::embedded(ip, &self.nat64_prefixes).map(IpAddr::V4);
        let forms = || [Some(ip), behind].into_iter().flatten();
        if forms().any(|ip| self.deny_ranges.iter().any(|range| range.contains(&ip))) {
            return Err(Reserved::Denied);
        }
        if forms().any(|ip| self.is_listener(ip, target.port)) {
            return Err(Reserved::Own);
        }
        let reserved = forms()
            .find_map(classify)
            .or_else(|| forms().any(|ip| self.own_addresses.contains(&ip)).then_some(Reserved::Own));
        let excepted = || self.exceptions(requester, target).flat_map(|e| &e.ranges).any(|r| r.contains(&ip));
        match reserved {
            // An unspecified address reaches this machine under another spelling.
            Some(reserved) if ip.is_unspecified() || !excepted() => Err(reserved),
            _ => Ok(SocketAddr::new(ip, target.port)),
        }
    }

    /// Whether a connection may go without TLS. A sandbox's connection always may. A connection that carries
    /// Lockkeeper's credentials may do so only to a loopback address that the operator has named.
    pub fn allows_plain_http(&self, requester: &Requester, target: &Target, answer: IpAddr) -> bool {
        let mut excepted = self
            .exceptions(requester, target)
            .filter(|entry| entry.plain_http)
            .flat_map(|entry| &entry.ranges);
        requester.purpose == Use::Egress || excepted.any(|range| range.contains(&answer.to_canonical()))
    }

    /// Whether an exception lets `target` be on this machine's loopback.
    pub fn may_be_on_loopback(&self, requester: &Requester, target: &Target) -> bool {
        self.exceptions(requester, target)
            .flat_map(|entry| &entry.ranges)
            .any(|range| range.addr().is_loopback())
    }

    fn is_listener(&self, ip: IpAddr, port: u16) -> bool {
        let is_local = ip.is_loopback() || self.own_addresses.contains(&ip);
        self.listeners.iter().any(|listener| {
            listener.port() == port
                && (listener.ip().to_canonical() == ip || listener.ip().is_unspecified() && is_local)
        })
    }

    fn exceptions(&self, requester: &Requester, target: &Target) -> impl Iterator<Item = &PrivateHost> {
        let is_requester =
            |org: &String| org == requester.org.as_str() || org.eq_ignore_ascii_case(&requester.org_name);
        self.private_hosts.iter().filter(move |entry| {
            entry.host.matches(&target.host)
                && entry.uses.contains(&requester.purpose)
                && entry.ports.as_ref().is_none_or(|ports| ports.contains(&target.port))
                && entry.orgs.as_ref().is_none_or(|orgs| orgs.iter().any(is_requester))
        })
    }
}

#[cfg(test)]
mod tests;
