//! Assigns the addresses that the DNS stub answers with. Each address stands for a name, and leads only to Lockkeeper.

use std::{collections::VecDeque, fmt, net::Ipv4Addr, str::FromStr};

use ipnet::Ipv4Net;

use crate::{Host, Invalid, invalid, text::serde_as_text};

/// The most names remembered for each session. Ports 80 and 443 do not depend on this, since a connection to those
/// ports names its own host.
const NAMES_KEPT: usize = 512;

/// The addresses that the stub answers with: either a single address, or enough to tell a session's names apart.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct StubRange(Ipv4Net);

impl StubRange {
    pub fn net(self) -> Ipv4Net {
        self.0
    }
}

/// The default range is set aside for benchmarks (RFC 2544), so no origin has an address in it.
impl Default for StubRange {
    fn default() -> Self {
        Self(const { Ipv4Net::new_assert(Ipv4Addr::new(198, 18, 0, 0), 15) })
    }
}

impl FromStr for StubRange {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        match text.parse().or_else(|_| text.parse::<Ipv4Addr>().map(Ipv4Net::from)) {
            Ok(net) if matches!(net.prefix_len(), 8..=22 | 32) => Ok(Self(net.trunc())),
            _ => invalid!("write one IPv4 address, or a range from /8 to /22, such as 198.18.0.0/15"),
        }
    }
}

impl fmt::Display for StubRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

serde_as_text!(StubRange);

/// The answers that the stub has given to one session, with the least recently used first.
#[derive(Debug, Default)]
pub struct StubNames(VecDeque<(Ipv4Addr, Host)>);

impl StubNames {
    /// Returns the address that stands for `host`. The address is derived from the name, so an address that a client
    /// has cached seldom stands for another name later. The first two addresses and the last address of a range are
    /// never given out.
    pub fn address_of(&mut self, host: &Host, StubRange(net): StubRange) -> Ipv4Addr {
        let Some(choices) = net.hostmask().to_bits().checked_sub(2) else { return net.addr() };
        if let Some((address, _)) = self.touch(|(_, known)| known == host) {
            return address;
        }
        self.0.drain(..self.0.len().saturating_sub(NAMES_KEPT - 1));
        // The hash is FNV-1a, which every replica and release computes alike.
        let hash = host
            .as_str()
            .bytes()
            .fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
        let mut candidates =
            (hash % choices..).map(|n| Ipv4Addr::from_bits(net.addr().to_bits() + 2 + n % choices));
        let address =
            candidates.find(|free| self.0.iter().all(|(taken, _)| taken != free)).unwrap_or(net.addr());
        self.0.push_back((address, host.clone()));
        address
    }

    pub fn name_at(&mut self, address: Ipv4Addr) -> Option<Host> {
        self.touch(|(known, _)| *known == address).map(|(_, host)| host)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn clear(&mut self) {
        *self = Self::default();
    }

    fn touch(&mut self, is_wanted: impl FnMut(&(Ipv4Addr, Host)) -> bool) -> Option<(Ipv4Addr, Host)> {
        let entry = self.0.iter().rposition(is_wanted).and_then(|at| self.0.remove(at))?;
        self.0.push_back(entry.clone());
        Some(entry)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_remembered_names_share_an_address_and_one_in_use_is_never_forgotten() {
        let mut names = StubNames::default();
        let range = "10.0.0.0/22".parse().unwrap();
        let host = |n: usize| Host::parse(&format!("h{n}.test")).unwrap();
        let in_use = names.address_of(&host(0), range);

        for n in 1..3000 {
            let address = names.address_of(&host(n), range);

            assert!((Ipv4Addr::new(10, 0, 0, 2)..Ipv4Addr::new(10, 0, 3, 255)).contains(&address));
            assert_eq!((names.name_at(address), names.name_at(in_use)), (Some(host(n)), Some(host(0))));
        }
        assert_eq!(names.0.len(), NAMES_KEPT);
    }

    #[test]
    fn one_address_stands_for_no_name() {
        let mut names = StubNames::default();
        let address = names.address_of(&Host::parse("a.test").unwrap(), "10.0.0.7".parse().unwrap());
        assert_eq!((address, names.name_at(address)), (Ipv4Addr::new(10, 0, 0, 7), None));
    }
}
