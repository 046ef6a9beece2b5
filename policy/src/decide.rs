//! The egress decision. The proxy and `policy check` both come through [`decide`].

use std::sync::Arc;

use crate::{
    Denial, Egress, Fit, Host, Lists, Mode, NarrowEgress, Request, Rule, Target,
    index::{Entry, HostIndex},
};

const SMTP: u16 = 25;

/// What a sandbox wants to send to a target.
#[derive(Debug, Clone, Copy)]
pub enum Ask<'a> {
    /// A tunnel that has carried nothing yet, or whose requests are each decided on their own.
    Tunnel,
    /// TLS or HTTP that names the target, relayed without looking at its requests.
    Unseen,
    /// Bytes that are neither TLS nor HTTP.
    Foreign,
    Request(&'a Request),
}

/// Proof that policy let this target through. Only this module makes one, and no look-up starts without it.
#[derive(Debug, Clone)]
pub struct Allowed {
    target: Target,
    verdict: Verdict,
}

impl Allowed {
    pub fn target(&self) -> &Target {
        &self.target
    }

    /// The deciding rule, as records name it.
    pub fn rule(&self) -> &str {
        &self.verdict.rule
    }

    /// Whether a rule needs to see each request.
    pub fn must_inspect(&self) -> bool {
        self.verdict.inspect
    }

    /// The refusal that `report_only` waived, if any.
    pub fn waived(&self) -> Option<&Refused> {
        self.verdict.waived.as_deref()
    }
}

/// A refusal, with what an admin needs to understand it. A sandbox is told only the `denial`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Refused {
    pub denial: Denial,
    pub rule: Option<Arc<str>>,
    /// A rule that almost matched.
    pub near_miss: Option<Arc<str>>,
}

impl From<Denial> for Refused {
    fn from(denial: Denial) -> Self {
        Self { denial, rule: None, near_miss: None }
    }
}

/// Passes what the organisation's `policy` and every one of the session's `restrictions` pass.
pub fn decide(
    policy: &Rulebook,
    restrictions: &[Rulebook],
    lists: &Lists,
    target: &Target,
    ask: Ask<'_>,
) -> Result<Allowed, Refused> {
    let mut verdict = policy.judge(lists, target, ask)?;
    for restriction in restrictions {
        let narrowed = restriction.judge(lists, target, ask)?;
        verdict.inspect |= narrowed.inspect;
        verdict.waived = verdict.waived.or(narrowed.waived);
    }
    Ok(Allowed { target: target.clone(), verdict })
}

/// For a place that an admin or the operator has named. Only what open mode refuses is refused, and the guard
/// comes after this.
pub fn decide_on_named(target: &Target) -> Result<Allowed, Denial> {
    let open = Rulebook::of_policy(&Egress { mode: Mode::Open, ..Egress::default() });
    decide(&open, &[], &Lists::new(), target, Ask::Tunnel).map_err(|refused| refused.denial)
}

/// For a session whose sandbox may reach the MCP endpoint. `target` is that endpoint's host.
pub fn decide_on_tools(target: &Target, ask: Ask<'_>) -> Result<Allowed, Refused> {
    const ONLY_MCP: Denial =
        Denial::RequestNotAllowed("only /mcp is served under this name, on ports 80 and 443");
    let is_endpoint = match ask {
        Ask::Tunnel => true,
        Ask::Request(request) => request.path() == "/mcp",
        Ask::Unseen | Ask::Foreign => false,
    };
    let rule = Arc::from("session mcp");
    match is_endpoint && matches!(target.port, 80 | 443) {
        true => {
            Ok(Allowed { target: target.clone(), verdict: Verdict { rule, inspect: true, waived: None } })
        }
        false => Err(refused(ONLY_MCP, &rule)),
    }
}

#[derive(Debug, Clone)]
struct Verdict {
    rule: Arc<str>,
    inspect: bool,
    waived: Option<Box<Refused>>,
}

/// One `egress` section, indexed for deciding.
#[derive(Debug)]
pub struct Rulebook {
    mode: Mode,
    mode_label: Arc<str>,
    allow: Side,
    deny: Side,
    report_only: bool,
    /// A restriction that names no mode leaves port 25 to the policy.
    closes_smtp: bool,
}

/// All of a rulebook that bears on one host. Two that are equal decide alike on it.
#[derive(Debug, PartialEq, Eq)]
pub struct HostTerms<'a> {
    mode: Mode,
    report_only: bool,
    allow: Vec<&'a Rule>,
    deny: Vec<&'a Rule>,
}

impl HostTerms<'_> {
    /// Whether nothing passes, whatever its port, method and path.
    pub fn refuses_all(&self) -> bool {
        let is_unlisted = self.mode == Mode::Allowlist && !self.report_only && self.allow.is_empty();
        self.mode == Mode::Off || is_unlisted || self.deny.iter().any(|rule| rule.port.is_none())
    }
}

/// What allows, or what denies.
#[derive(Debug)]
struct Side {
    own: HostIndex,
    lists: Vec<String>,
}

impl Side {
    fn indexes<'a>(&'a self, lists: &'a Lists) -> impl Iterator<Item = &'a HostIndex> {
        std::iter::once(&self.own).chain(self.lists.iter().filter_map(|name| Some(&lists.get(name)?.index)))
    }

    fn matching<'a>(&'a self, lists: &'a Lists, host: &'a Host) -> impl Iterator<Item = &'a Entry> {
        self.indexes(lists).flat_map(move |index| index.matching(host))
    }
}

impl Rulebook {
    pub fn of_policy(egress: &Egress) -> Self {
        Self::new("", egress, true)
    }

    pub fn of_restriction(narrow: &NarrowEgress) -> Self {
        let is_listing = narrow.allow.is_some() || narrow.allow_lists.is_some();
        let egress = narrow.clone().or_mode(if is_listing { Mode::Allowlist } else { Mode::Open });
        Self::new("restrict: ", &egress, narrow.mode.is_some())
    }

    /// The ports that its allow rules write for `host`.
    pub fn written_ports<'a>(&'a self, lists: &'a Lists, host: &'a Host) -> impl Iterator<Item = u16> {
        self.allow.matching(lists, host).filter_map(|entry| entry.rule.port)
    }

    pub fn terms_for<'a>(&'a self, lists: &'a Lists, host: &'a Host) -> HostTerms<'a> {
        let rules = |side: &'a Side| side.matching(lists, host).map(|entry| &entry.rule).collect();
        HostTerms {
            mode: self.mode,
            report_only: self.report_only,
            allow: rules(&self.allow),
            deny: rules(&self.deny),
        }
    }

    /// Whether one of its own deny rules leaves nothing of what `rule` allows.
    pub fn denies_all_of(&self, rule: &Rule) -> bool {
        // A rule for the names below a domain is found by any one of them.
        let below = Host::parse(&format!("a.{}", rule.host.base())).ok();
        let mut related =
            [rule.host.base()].into_iter().chain(&below).flat_map(|host| self.deny.own.matching(host));
        related.any(|Entry { rule: deny, .. }| {
            deny.host.covers(&rule.host) && (deny.port.is_none() || deny.port == rule.port)
        })
    }

    fn new(source: &str, egress: &Egress, closes_smtp: bool) -> Self {
        Self {
            mode: egress.mode,
            mode_label: format!("{source}mode {}", egress.mode).into(),
            allow: Side {
                own: HostIndex::new(&format!("{source}allow"), &egress.allow),
                lists: egress.allow_lists.clone(),
            },
            deny: Side {
                own: HostIndex::new(&format!("{source}deny"), &egress.deny),
                lists: egress.deny_lists.clone(),
            },
            report_only: egress.report_only,
            closes_smtp,
        }
    }

    fn judge(&self, lists: &Lists, target: &Target, ask: Ask<'_>) -> Result<Verdict, Refused> {
        if self.mode == Mode::Off {
            return Err(refused(Denial::InternetOff, &self.mode_label));
        }
        // There is no telling what a list that has gone would deny.
        if let Some(name) = self.deny.lists.iter().find(|name| !lists.contains_key(*name)) {
            return Err(refused(NO_DENY_LIST, &format!("deny list {name}").into()));
        }
        let mut denying = self.deny.matching(lists, &target.host);
        if let Some(entry) = denying.find(|entry| entry.rule.port.is_none_or(|port| port == target.port)) {
            return Err(refused(Denial::HostDenied(target.host.clone()), &entry.label));
        }
        let smtp_closed = target.port == SMTP && self.closes_smtp;
        if self.mode == Mode::Open && !smtp_closed {
            return self.judge_open(lists, target, ask);
        }
        match self.judge_by_list(lists, target, ask) {
            Err(_) if smtp_closed && (self.mode == Mode::Open || self.report_only) => {
                Err(refused(Denial::PortNotAllowed(target.clone()), &self.mode_label))
            }
            Err(waived) if self.report_only => {
                let rule = waived.rule.clone().unwrap_or_else(|| self.mode_label.clone());
                Ok(Verdict { rule, inspect: false, waived: Some(Box::new(waived)) })
            }
            verdict => verdict,
        }
    }

    /// Allow rules add nothing to open mode, but one can still ask to look inside.
    fn judge_open(&self, lists: &Lists, target: &Target, ask: Ask<'_>) -> Result<Verdict, Refused> {
        let mut matching = self.allow.matching(lists, &target.host);
        match matching.find(|entry| entry.rule.inspect && entry.rule.allows_port(target.port)) {
            Some(entry) if matches!(ask, Ask::Unseen | Ask::Foreign) => Err(refused(UNSEEN, &entry.label)),
            Some(entry) => Ok(Verdict { rule: entry.label.clone(), inspect: true, waived: None }),
            None => Ok(Verdict { rule: self.mode_label.clone(), inspect: false, waived: None }),
        }
    }

    fn judge_by_list(&self, lists: &Lists, target: &Target, ask: Ask<'_>) -> Result<Verdict, Refused> {
        let (mut for_host, mut for_port, mut unrestricted, mut inspecting) = (None, None, None, None);
        let mut best_fit = (Fit::No, None);
        for entry in self.allow.matching(lists, &target.host) {
            for_host.get_or_insert(entry);
            if !entry.rule.allows_port(target.port) {
                continue;
            }
            for_port.get_or_insert(entry);
            if entry.rule.inspect {
                inspecting.get_or_insert(entry);
            }
            if !entry.rule.is_restricted() {
                unrestricted.get_or_insert(entry);
            }
            if let Ask::Request(request) = ask
                && best_fit.0 != Fit::Yes
                && let fit = entry.rule.fit(request)
                && fit > best_fit.0
            {
                best_fit = (fit, Some(entry));
            }
        }

        let Some(first) = for_port else {
            let (denial, near_miss) = match for_host {
                Some(entry) => (Denial::PortNotAllowed(target.clone()), Some(entry)),
                None => (
                    Denial::HostNotAllowed(target.host.clone()),
                    self.allow.indexes(lists).find_map(|index| index.near_miss(&target.host)),
                ),
            };
            let near_miss = near_miss.map(|entry| entry.label.clone());
            return Err(Refused { near_miss, ..refused(denial, &self.mode_label) });
        };
        let inspect = inspecting.is_some() || unrestricted.is_none();
        let deciding = match (ask, best_fit) {
            (Ask::Request(_), (Fit::Yes, Some(entry))) => entry,
            (Ask::Request(_), (_, Some(entry))) => return Err(refused(Denial::AMBIGUOUS, &entry.label)),
            (Ask::Request(_), _) if first.rule.download_only => return Err(refused(NO_UPLOAD, &first.label)),
            (Ask::Request(_), _) => return Err(refused(NO_RULE, &first.label)),
            (Ask::Unseen | Ask::Foreign, _) if inspect => {
                return Err(refused(UNSEEN, &inspecting.unwrap_or(first).label));
            }
            (Ask::Foreign, _) if matches!(target.port, 80 | 443) => {
                return Err(refused(WEB_ONLY, &first.label));
            }
            _ => unrestricted.unwrap_or(first),
        };
        Ok(Verdict { rule: deciding.label.clone(), inspect, waived: None })
    }
}

const NO_RULE: Denial = Denial::RequestNotAllowed(
    "no rule for this host allows this method and path; an administrator can add one",
);
const NO_UPLOAD: Denial = Denial::RequestNotAllowed(
    "the rule for this host is download_only, and does not cover this request; an administrator can add one",
);
const NO_DENY_LIST: Denial = Denial::RequestNotAllowed(
    "a deny list that does not exist is in use, so nothing passes; an administrator can define it",
);
const UNSEEN: Denial =
    Denial::RequestNotAllowed("a rule must see each request to this host, so only HTTP can pass");
const WEB_ONLY: Denial =
    Denial::RequestNotAllowed("ports 80 and 443 carry only HTTP and TLS; ask for a rule with another port");

fn refused(denial: Denial, rule: &Arc<str>) -> Refused {
    Refused { denial, rule: Some(rule.clone()), near_miss: None }
}

#[cfg(test)]
mod tests;
