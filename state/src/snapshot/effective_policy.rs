//! Decides what a session may do at this moment, from its organisation's policy narrowed by its own restrictions.

use std::sync::Arc;

use arc_swap::Guard;
use lockkeeper_policy::{
    Allowed, ContentKind, Denial, EffectiveToolRules, Endpoint, Entitlement, Host, HumanDuration, Limits,
    Need, PackageRequest, PackageRule, Quotas, Refused, Rulebook, SessionSpec, SessionState, TOOLS_HOST,
    Target, Traffic, decide_in_session, decide_on_files, decide_on_sign_in, decide_on_tools,
};
use lockkeeper_store::{ConnectorRow, Damage};

use super::{org::OrgState, session::SessionSnapshot};
use crate::Session;

/// A snapshot of a session's policy, taken without a lock. Take a new snapshot for each decision.
pub struct EffectivePolicy {
    pub(super) org: Guard<Arc<OrgState>>,
    pub(super) session: Guard<Arc<SessionSnapshot>>,
}

impl Session {
    pub fn effective_policy(&self) -> EffectivePolicy {
        EffectivePolicy { org: self.org.view.load(), session: self.view.load() }
    }
}

impl EffectivePolicy {
    /// Whether the session may use the proxy at all.
    pub fn check_may_connect(&self) -> Result<(), Denial> {
        self.check_active()?;
        self.check_entitled(Entitlement::Sandbox)?;
        self.org.damaged.iter().try_for_each(|damage| self.check_unharmed_by(damage))
    }

    /// Refuses a session that depends on an unreadable row. There is no way to know at which hosts an unreadable secret
    /// must be masked, or what an unreadable list would narrow.
    fn check_unharmed_by(&self, damage: &Damage) -> Result<(), Denial> {
        let uses_list = |rulebook: &Rulebook| rulebook.uses_list(&damage.row);
        match damage.table {
            "secrets" if self.spec().granted_secrets().any(|name| name == damage.row) => {
                Err(Denial::CredentialUnavailable(damage.row.clone()))
            }
            "lists"
                if uses_list(&self.org.policy.egress) || self.session.restrictions.iter().any(uses_list) =>
            {
                Err(Denial::RequestNotAllowed(
                    "a list that cannot be read is in use, so nothing passes; an administrator can set it again",
                ))
            }
            _ => Ok(()),
        }
    }

    pub fn check_active(&self) -> Result<(), Denial> {
        self.check_not_ended()?;
        match self.session.state {
            SessionState::Resting => {
                Err(Denial::SessionInactive("the session is resting; the platform can resume it"))
            }
            _ => Ok(()),
        }
    }

    pub fn check_not_ended(&self) -> Result<(), Denial> {
        match self.session.state {
            _ if self.org.deleted => {
                Err(Denial::SessionInactive("the session's organisation has been deleted"))
            }
            SessionState::Ended => Err(Denial::SessionInactive("the session has ended; open a new one")),
            _ => Ok(()),
        }
    }

    pub fn check_entitled(&self, to: Entitlement) -> Result<(), Denial> {
        self.org.check_entitled(to)
    }

    pub fn tools(&self) -> EffectiveToolRules<'_> {
        let policy = &self.org.policy;
        EffectiveToolRules {
            tools: &policy.tools,
            asks_when_private: policy.asks_when_private,
            session: &self.session.spec,
        }
    }

    pub fn connector(&self, name: &str) -> Option<&Arc<ConnectorRow>> {
        self.org.connectors.get(name)
    }

    /// Returns the organisation's connectors, in order of name.
    pub fn connectors(&self) -> impl Iterator<Item = &Arc<ConnectorRow>> {
        self.org.connectors.values()
    }

    pub fn decide(&self, target: &Target, traffic: Traffic<'_>) -> Result<Allowed, Refused> {
        if target.host.as_str() == TOOLS_HOST {
            return self.decide_on_tools(target, traffic);
        }
        if self.sign_in_at(target, traffic).is_some() {
            // Nothing is sent to the token endpoint, so no rule has to allow it.
            return match self.decide_on_provider(target, traffic) {
                Err(refused) if matches!(refused.denial, Denial::InternetOff | Denial::HostDenied(_)) => {
                    Err(refused)
                }
                _ => Ok(decide_on_sign_in(target)),
            };
        }
        self.decide_on_forwarding(target, traffic, || self.reads_private_data(target, traffic))
    }

    pub fn has_package_rules(&self) -> bool {
        let mut sections = self.session.restrictions.iter().chain([self.egress()]);
        sections.any(|section| section.package_rules(&self.org.lists).next().is_some())
    }

    /// Returns the request for the same listing at each other index of its kind that may be asked for it.
    pub fn other_indexes_for(&self, wanted: &PackageRequest) -> Vec<PackageRequest> {
        let is_other = |rule: &&PackageRule| {
            rule.index.kind == wanted.index.kind && rule.index != wanted.index && rule.takes(&wanted.name)
        };
        let others = self.package_rules().into_iter().filter(is_other);
        others.map(|rule| PackageRequest { index: rule.index.clone(), ..wanted.clone() }).collect()
    }

    /// Returns the `packages` rules of the narrowest section that has any.
    pub fn package_rules(&self) -> Vec<&PackageRule> {
        let sections = self.session.restrictions.iter().rev().chain([self.egress()]);
        let mut rules = sections.map(|section| Vec::from_iter(section.package_rules(&self.org.lists)));
        rules.find(|rules| !rules.is_empty()).unwrap_or_default()
    }

    /// Decides on traffic that has turned out to carry no credential for private data.
    pub fn decide_without_private_read(
        &self,
        target: &Target,
        traffic: Traffic<'_>,
    ) -> Result<Allowed, Refused> {
        self.decide_on_forwarding(target, traffic, || false)
    }

    fn decide_on_forwarding(
        &self,
        target: &Target,
        traffic: Traffic<'_>,
        is_private_read: impl FnOnce() -> bool,
    ) -> Result<Allowed, Refused> {
        self.decide_by_host(target, traffic, is_private_read).or_else(|refused| {
            decide_on_files(
                self.egress(),
                &self.session.restrictions,
                &self.org.lists,
                target,
                traffic,
                refused,
            )
        })
    }

    fn decide_by_host(
        &self,
        target: &Target,
        traffic: Traffic<'_>,
        is_private_read: impl FnOnce() -> bool,
    ) -> Result<Allowed, Refused> {
        let refused = match self.decide_by(self.egress(), target, traffic) {
            Err(refused) if self.session.spec.private => refused,
            outcome => return outcome,
        };
        match self.decide_on_provider(target, traffic) {
            Ok(allowed) if is_private_read() => Ok(allowed),
            // A query may turn out to be such a read.
            Err(unread @ Refused { need: Some(Need::Content(ContentKind::Graphql)), .. }) => Err(unread),
            // What the narrowed rules need to decide may still come.
            Ok(_) if refused.need.is_some() => Err(refused),
            Ok(_) => Err(Refused {
                denial: Denial::AfterPrivateRead(refused.denial.code()),
                rule: Some("after_private_read".into()),
                ..refused
            }),
            Err(_) => Err(refused),
        }
    }

    /// Decides on a request to the API of a connector that the session has been granted. Only listed reads of the
    /// actor's own data pass there, so the API stays open after the session has read private data.
    pub fn decide_on_provider(&self, target: &Target, traffic: Traffic<'_>) -> Result<Allowed, Refused> {
        self.decide_by(&self.org.policy.egress, target, traffic)
    }

    fn decide_by(
        &self,
        egress: &Rulebook,
        target: &Target,
        traffic: Traffic<'_>,
    ) -> Result<Allowed, Refused> {
        let is_narrowed = self.session.spec.private && self.org.policy.private_egress.is_some();
        let answers = Some(&self.session.host_answers).filter(|_| !is_narrowed);
        decide_in_session(egress, &self.session.restrictions, answers, &self.org.lists, target, traffic)
    }

    /// Whether some host could become a question for the session's person.
    pub fn asks_about_hosts(&self) -> bool {
        self.egress().asks_about_hosts() || self.session.restrictions.iter().any(Rulebook::asks_about_hosts)
    }

    /// How long the sandbox's traffic is held for its person's answer.
    pub fn wait(&self) -> HumanDuration {
        let narrowing =
            self.spec().restrictions.iter().filter_map(|restriction| restriction.egress.as_ref()?.wait);
        narrowing.fold(self.org.policy.wait, Ord::min)
    }

    /// Returns ports such that, if any port of `host` is allowed, one of them is. The last port stands for all the
    /// ports that open mode allows.
    pub fn ports_to_try(&self, host: &Host) -> Vec<u16> {
        let rulebooks = std::iter::once(&self.org.policy.egress).chain(&self.session.restrictions);
        let written = rulebooks.flat_map(|rulebook| rulebook.written_ports(&self.org.lists, host));
        let endpoints = self.secrets().flat_map(|secret| secret.binding.spec.sign_in_endpoints());
        let for_sign_in =
            endpoints.map(Endpoint::target).filter(|target| target.host == *host).map(|target| target.port);
        [443, 80].into_iter().chain(written).chain(for_sign_in).chain([u16::MAX]).collect()
    }

    fn egress(&self) -> &Rulebook {
        let policy = &self.org.policy;
        policy.private_egress.as_ref().filter(|_| self.session.spec.private).unwrap_or(&policy.egress)
    }

    /// The MCP endpoint is not on the internet, so no `egress` rules apply to it.
    fn decide_on_tools(&self, target: &Target, traffic: Traffic<'_>) -> Result<Allowed, Refused> {
        if !self.session.spec.mcp {
            let advice =
                "this session's sandbox has no tools; the platform can open a session with `mcp: true`";
            return Err(Denial::RequestNotAllowed(advice).into());
        }
        self.check_entitled(Entitlement::Connectors)?;
        decide_on_tools(target, traffic)
    }

    pub fn limits(&self) -> Limits {
        self.session.spec.narrow(self.org.policy.limits)
    }

    /// Counts one request against the organisation's rate.
    pub fn check_rate(&self) -> Result<(), Denial> {
        let within = match &self.org.rate {
            Some(rate) => rate.check().is_ok(),
            None => self.quotas().requests_per_second.is_none(),
        };
        within
            .then_some(())
            .ok_or(Denial::RateLimited("the organisation is past its quota of requests a second"))
    }

    pub fn spec(&self) -> &Arc<SessionSpec> {
        &self.session.spec
    }

    pub fn quotas(&self) -> Quotas {
        self.org.settings.quotas
    }
}
