//! Decides whether the proxy looks inside TLS, and why.

use foldhash::HashMap;

use crate::{HostPattern, Mode, Rule};

/// Whether traffic is inspected, and why. Where a policy and a session's restrictions differ, the later variant wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Inspection {
    /// Not inspected, because the mode is open or the port is neither 80 nor 443.
    Unopened,
    /// Not inspected, because a rule says `inspect: false`.
    Exempt,
    /// Inspected, because an allowed name would otherwise lead to every other site behind the same front end.
    ByDefault,
    /// Inspected, because a rule says `inspect: true` or names a package index, or the rules allow only some requests.
    Needed,
}

impl Inspection {
    /// Chooses the inspection for one host at `port`, given the `rules` that decide on that host.
    pub fn of<'a>(mode: Mode, port: u16, mut rules: impl Iterator<Item = &'a Rule> + Clone) -> Self {
        if rules.clone().any(|rule| rule.inspect == Some(true) || rule.packages.is_some())
            || rules.clone().all(Rule::is_restricted)
        {
            Self::Needed
        } else if rules.any(|rule| rule.inspect == Some(false)) {
            Self::Exempt
        } else if mode == Mode::Allowlist && matches!(port, 80 | 443) {
            Self::ByDefault
        } else {
            Self::Unopened
        }
    }

    pub fn is_on(self) -> bool {
        self >= Self::ByDefault
    }
}

/// Allow rules grouped by host pattern, for telling an admin what a rule does together with the others of its group.
pub struct RulesByHost<'a>(HashMap<&'a HostPattern, Vec<&'a Rule>>);

impl<'a> RulesByHost<'a> {
    pub fn new(rules: impl IntoIterator<Item = &'a Rule>) -> Self {
        let mut by_host = HashMap::<_, Vec<_>>::default();
        for rule in rules {
            by_host.entry(&rule.host).or_default().push(rule);
        }
        Self(by_host)
    }

    /// Whether TLS that `rule` allows is relayed without inspection, for a session that has no secret for that host.
    pub fn is_unopened(&self, mode: Mode, rule: &Rule) -> bool {
        !rule.is_restricted() && !Inspection::of(mode, tls_port(rule), self.adding_up_with(rule)).is_on()
    }

    /// Returns the rules that decide together with `rule` on its HTTPS port, including `rule` itself.
    pub fn adding_up_with(&self, rule: &Rule) -> impl Iterator<Item = &'a Rule> + Clone {
        let port = tls_port(rule);
        let same_host = self.0.get(&rule.host).into_iter().flatten().copied();
        same_host.filter(move |other| other.allows_port(port))
    }
}

fn tls_port(rule: &Rule) -> u16 {
    rule.port.unwrap_or(443)
}
