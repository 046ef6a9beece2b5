//! Indexes one `egress` section, and decides what that section allows for a target.

use std::sync::Arc;

use super::{Inspection, Refused, Traffic, Verdict, packages, refused, requests::fitting};
use crate::{
    Denial, Egress, Host, HostAnswers, Lists, Mode, NarrowEgress, Need, NetworkAfterRead, Otherwise,
    PackageRule, Policy, Request, Rule, Target,
    egress::index::{HostIndex, IndexedRule},
};

const SMTP: u16 = 25;

/// One `egress` section, indexed for deciding.
#[derive(Debug)]
pub struct Rulebook {
    mode: Mode,
    mode_label: Arc<str>,
    allow: RuleSet,
    deny: RuleSet,
    report_only: bool,
    /// Whether port 25 needs a rule of its own. A restriction that names no mode leaves port 25 to the policy.
    closes_smtp: bool,
    /// A restriction that says nothing of unlisted hosts has `None`.
    unlisted: Option<Otherwise>,
}

/// The parts of a rulebook that affect one host. Two rulebooks with equal `HostRules` decide alike on that host.
#[derive(Debug, PartialEq, Eq)]
pub struct HostRules<'a> {
    mode: Mode,
    report_only: bool,
    /// Whether the person is asked about the host.
    is_asked_about: bool,
    allow: Vec<&'a Rule>,
    deny: Vec<&'a Rule>,
    /// Any of these indexes may keep its files at the host.
    packages: Vec<&'a PackageRule>,
}

impl HostRules<'_> {
    /// Whether every request to the host is refused, whatever its port, method and path.
    pub fn refuses_all(&self) -> bool {
        let is_unlisted = self.mode == Mode::Allowlist
            && !self.report_only
            && !self.is_asked_about
            && self.allow.is_empty()
            && self.packages.is_empty();
        self.mode == Mode::Off || is_unlisted || self.deny.iter().any(|rule| rule.port.is_none())
    }

    pub fn depend_on_paths(&self) -> bool {
        self.allow.iter().any(|rule| !rule.paths.is_empty() || rule.packages.is_some())
    }

    pub fn allow_rules(&self) -> impl Iterator<Item = &Rule> {
        self.allow.iter().copied()
    }

    pub fn deny_rules(&self) -> impl Iterator<Item = &Rule> {
        self.deny.iter().copied()
    }
}

/// The allow rules or the deny rules of a section, with the names of the lists that add to them.
#[derive(Debug)]
struct RuleSet {
    own: HostIndex,
    lists: Vec<String>,
    is_deny: bool,
    /// Whether only the `packages` rules count.
    is_for_packages: bool,
}

impl RuleSet {
    fn indexes<'a>(&'a self, lists: &'a Lists) -> impl Iterator<Item = &'a HostIndex> {
        let named = self.lists.iter().filter_map(|name| lists.get(name));
        let usable = named.filter(|list| self.is_deny || !list.is_deny_only);
        std::iter::once(&self.own).chain(usable.map(|list| &list.index))
    }

    fn matching<'a>(&'a self, lists: &'a Lists, host: &'a Host) -> impl Iterator<Item = &'a IndexedRule> {
        let all = self.indexes(lists).flat_map(move |index| index.matching(host));
        all.filter(|entry| !self.is_for_packages || entry.rule.packages.is_some())
    }

    fn package_rules<'a>(
        &'a self,
        lists: &'a Lists,
    ) -> impl Iterator<Item = (&'a IndexedRule, &'a PackageRule)> {
        self.indexes(lists).flat_map(HostIndex::package_rules)
    }
}

impl Rulebook {
    pub fn of_policy(egress: &Egress) -> Self {
        Self::new("", egress, true)
    }

    /// Returns the rulebook for a session that holds private data, or `None` if the usual one applies.
    pub fn when_private(policy: &Policy) -> Option<Self> {
        let mut rulebook = Self::of_policy(&policy.egress_when_private()?);
        rulebook.allow.is_for_packages = policy.after_private_read.network == NetworkAfterRead::Packages;
        Some(rulebook)
    }

    pub fn of_restriction(narrow: &NarrowEgress) -> Self {
        let is_listing =
            narrow.allow.is_some() || narrow.allow_lists.is_some() || narrow.unlisted == Some(Otherwise::Ask);
        let egress = narrow.clone().or_mode(if is_listing { Mode::Allowlist } else { Mode::Open });
        Self { unlisted: narrow.unlisted, ..Self::new("restrict: ", &egress, narrow.mode.is_some()) }
    }

    /// Whether a host that no rule names can become a question.
    pub fn asks_about_hosts(&self) -> bool {
        self.unlisted == Some(Otherwise::Ask) && self.mode == Mode::Allowlist && !self.report_only
    }

    pub(super) fn forbids_asking(&self) -> bool {
        self.unlisted == Some(Otherwise::Refuse)
    }

    pub fn package_rules<'a>(&'a self, lists: &'a Lists) -> impl Iterator<Item = &'a PackageRule> {
        self.allow.package_rules(lists).map(|(_, rule)| rule).filter(|_| self.mode != Mode::Off)
    }

    pub fn uses_list(&self, name: &str) -> bool {
        self.allow.lists.iter().chain(&self.deny.lists).any(|used| used == name)
    }

    /// Returns the ports that the allow rules for `host` name explicitly.
    pub fn written_ports<'a>(&'a self, lists: &'a Lists, host: &'a Host) -> impl Iterator<Item = u16> {
        self.allow.matching(lists, host).filter_map(|entry| entry.rule.port)
    }

    /// Whether one of the rules that decide on `target` allows `request` and lists its method.
    pub fn names_method_of(&self, lists: &Lists, target: &Target, request: &Request) -> bool {
        self.most_specific(lists, target).iter().any(|entry| entry.rule.names_method_of(request))
    }

    /// Whether one of the rules that decide on `target` has `otherwise: ask`.
    pub fn asks_about_requests(&self, lists: &Lists, target: &Target) -> bool {
        self.most_specific(lists, target).iter().any(|entry| !entry.rule.otherwise.refuses())
    }

    pub fn host_rules<'a>(&'a self, lists: &'a Lists, host: &'a Host) -> HostRules<'a> {
        let rules = |side: &'a RuleSet| side.matching(lists, host).map(|entry| &entry.rule).collect();
        HostRules {
            mode: self.mode,
            report_only: self.report_only,
            is_asked_about: self.asks_about_hosts() && self.allow.matching(lists, host).next().is_none(),
            allow: rules(&self.allow),
            deny: rules(&self.deny),
            packages: self.package_rules(lists).collect(),
        }
    }

    /// Whether one of this section's own deny rules, not counting named lists, denies everything that `rule` allows.
    pub fn denies_all_of(&self, rule: &Rule) -> bool {
        // Looking up any one name below the domain finds the rules that cover all names below it.
        let below = Host::parse(&format!("a.{}", rule.host.base())).ok();
        let mut related =
            [rule.host.base()].into_iter().chain(&below).flat_map(|host| self.deny.own.matching(host));
        related.any(|IndexedRule { rule: deny, .. }| {
            deny.host.covers(&rule.host) && (deny.port.is_none() || deny.port == rule.port)
        })
    }

    fn new(source: &str, egress: &Egress, closes_smtp: bool) -> Self {
        Self {
            mode: egress.mode,
            mode_label: format!("{source}mode {}", egress.mode).into(),
            allow: RuleSet {
                own: HostIndex::new(&format!("{source}allow"), &egress.allow),
                lists: egress.allow_lists.clone(),
                is_deny: false,
                is_for_packages: false,
            },
            deny: RuleSet {
                own: HostIndex::new(&format!("{source}deny"), &egress.deny),
                lists: egress.deny_lists.clone(),
                is_deny: true,
                is_for_packages: false,
            },
            report_only: egress.report_only,
            closes_smtp,
            unlisted: Some(egress.unlisted),
        }
    }

    /// Decides on traffic to `target` by this section alone. If `is_exempt`, the target is inspected only where a rule
    /// needs that.
    pub(super) fn judge(
        &self,
        lists: &Lists,
        answers: Option<&HostAnswers>,
        target: &Target,
        traffic: Traffic<'_>,
        is_exempt: bool,
    ) -> Result<Verdict, Refused> {
        self.check_not_denied(lists, target)?;
        let deciding = self.most_specific(lists, target);
        if deciding.iter().any(|entry| entry.rule.packages.is_some())
            && let Some(outcome) = self.judge_package(lists, target, traffic)
        {
            return outcome;
        }
        let is_closed_smtp = target.port == SMTP && self.closes_smtp;
        let verdict = match deciding.as_slice() {
            [first, ..] => self.judge_by_rules(first, &deciding, target.port, traffic, is_exempt),
            [] if is_closed_smtp && (self.mode == Mode::Open || self.report_only) => {
                return Err(refused(Denial::PortNotAllowed(target.clone()), &self.mode_label));
            }
            [] if self.mode == Mode::Open => Ok(Verdict::new(self.mode_label.clone(), Inspection::Unopened)),
            [] => match (self.unlisted(lists, target), answers) {
                (unlisted @ Refused { denial: Denial::HostNotAllowed(_), .. }, Some(answers))
                    if self.asks_about_hosts() && target.port != SMTP =>
                {
                    self.judge_by_answer(answers, unlisted, target, traffic)
                }
                (unlisted, _) => Err(unlisted),
            },
        };
        match verdict {
            // Even a refusal that is only to be reported must first be certain.
            Err(unread @ Refused { need: Some(Need::Content(_)), .. }) => Err(unread),
            Err(waived) if self.report_only && !is_closed_smtp => {
                let rule = waived.rule.clone().unwrap_or_else(|| self.mode_label.clone());
                Ok(Verdict { waived: Some(Box::new(waived)), ..Verdict::new(rule, Inspection::Unopened) })
            }
            verdict => verdict,
        }
    }

    /// Like [`Self::judge`], but takes `target` for a host at which this section's package indexes may keep files.
    pub(super) fn judge_files(
        &self,
        lists: &Lists,
        target: &Target,
        traffic: Traffic<'_>,
    ) -> Result<Verdict, Refused> {
        self.check_not_denied(lists, target)?;
        match (self.allow.package_rules(lists).next(), traffic) {
            (Some((entry, _)), Traffic::Tunnel) => Ok(Verdict::new(entry.label.clone(), Inspection::Needed)),
            _ => self
                .judge_package(lists, target, traffic)
                .unwrap_or_else(|| self.judge(lists, None, target, traffic, false)),
        }
    }

    /// Returns `None` unless `traffic` is a request to rebuild. Under `report_only`, every request is forwarded.
    fn judge_package(
        &self,
        lists: &Lists,
        target: &Target,
        traffic: Traffic<'_>,
    ) -> Option<Result<Verdict, Refused>> {
        match traffic {
            Traffic::Request(request) if !self.report_only => {
                packages::judge(&Vec::from_iter(self.allow.package_rules(lists)), target, request)
            }
            _ => None,
        }
    }

    fn check_not_denied(&self, lists: &Lists, target: &Target) -> Result<(), Refused> {
        if self.mode == Mode::Off {
            return Err(refused(Denial::InternetOff, &self.mode_label));
        }
        // A missing deny list might have denied anything, so everything is refused.
        if let Some(name) = self.deny.lists.iter().find(|name| !lists.contains_key(*name)) {
            return Err(refused(NO_DENY_LIST, &format!("deny list {name}").into()));
        }
        let mut denying = self.deny.matching(lists, &target.host);
        if let Some(entry) = denying.find(|entry| entry.rule.port.is_none_or(|port| port == target.port)) {
            return Err(refused(Denial::HostDenied(target.host.clone()), &entry.label));
        }

        Ok(())
    }

    /// Returns the matching allow rules that have the most specific host. If the other rules counted too, a wildcard
    /// would void the methods and paths of every name below it.
    fn most_specific<'a>(&'a self, lists: &'a Lists, target: &'a Target) -> Vec<&'a IndexedRule> {
        let matching = self.allow.matching(lists, &target.host);
        let mut entries: Vec<_> = matching.filter(|entry| entry.rule.allows_port(target.port)).collect();
        if entries.len() > 1 {
            let most = entries.iter().map(|entry| entry.rule.host.specificity()).max();
            entries.retain(|entry| Some(entry.rule.host.specificity()) == most);
        }
        entries
    }

    fn unlisted(&self, lists: &Lists, target: &Target) -> Refused {
        let (denial, near_miss) = match self.allow.matching(lists, &target.host).next() {
            Some(entry) => (Denial::PortNotAllowed(target.clone()), Some(entry)),
            None => (
                Denial::HostNotAllowed(target.host.clone()),
                self.allow.indexes(lists).find_map(|index| index.near_miss(&target.host)),
            ),
        };
        Refused { near_miss: near_miss.map(|entry| entry.label.clone()), ..refused(denial, &self.mode_label) }
    }

    fn judge_by_answer(
        &self,
        answers: &HostAnswers,
        unlisted: Refused,
        target: &Target,
        traffic: Traffic<'_>,
    ) -> Result<Verdict, Refused> {
        let entry = match answers.about(target) {
            None => return Err(Refused { need: Some(Need::HostAnswer), ..unlisted }),
            Some(None) => return Err(Refused { denial: Denial::HOST_REJECTED, ..unlisted }),
            Some(Some(entry)) => entry,
        };
        match self.judge_by_rules(entry, &[entry], target.port, traffic, false) {
            Err(_) if entry.rule.download_only => Err(refused(ONLY_DOWNLOADS, &entry.label)),
            verdict => verdict,
        }
    }

    /// Decides by the matching `entries`, any one of which may allow the traffic. `first` is the first of them.
    fn judge_by_rules(
        &self,
        first: &IndexedRule,
        entries: &[&IndexedRule],
        port: u16,
        traffic: Traffic<'_>,
        is_exempt: bool,
    ) -> Result<Verdict, Refused> {
        let find =
            |is_wanted: fn(&Rule) -> bool| entries.iter().copied().find(|entry| is_wanted(&entry.rule));
        let inspection = match Inspection::of(self.mode, port, entries.iter().map(|entry| &entry.rule)) {
            Inspection::ByDefault if is_exempt => Inspection::Exempt,
            inspection => inspection,
        };
        let must_see = || {
            let needing = find(|rule| rule.inspect == Some(true)).unwrap_or(first);
            refused(UNSEEN, &needing.label)
        };
        let is_web_only = || {
            self.mode == Mode::Allowlist
                && matches!(port, 80 | 443)
                && find(|rule| rule.port.is_some() && rule.inspect == Some(false)).is_none()
        };
        let deciding = match (traffic, inspection) {
            (Traffic::Request(request), Inspection::Needed) if request.leaves_http() => {
                return Err(must_see());
            }
            (Traffic::Request(request), _) => fitting(first, entries, request)?,
            (Traffic::Unseen | Traffic::Foreign, Inspection::Needed) => return Err(must_see()),
            (Traffic::Unseen, Inspection::ByDefault) => return Err(refused(NOW_INSPECTED, &first.label)),
            (Traffic::Foreign, _) if is_web_only() => return Err(refused(WEB_ONLY, &first.label)),
            (_, Inspection::Exempt) => find(|rule| rule.inspect == Some(false)).unwrap_or(first),
            _ => find(|rule| !rule.is_restricted()).unwrap_or(first),
        };
        Ok(Verdict::new(deciding.label.clone(), inspection))
    }
}

const NO_DENY_LIST: Denial = Denial::RequestNotAllowed(
    "a deny list that does not exist is in use, so nothing passes; an administrator can define it",
);
const ONLY_DOWNLOADS: Denial = Denial::RequestNotAllowed(
    "the person has allowed only downloads from this host; on the same card they can allow everything",
);
const UNSEEN: Denial =
    Denial::RequestNotAllowed("a rule must see each request to this host, so only HTTP can pass");
const NOW_INSPECTED: Denial =
    Denial::RequestNotAllowed("requests to this host are inspected now; connect again");
const WEB_ONLY: Denial = Denial::RequestNotAllowed(
    "ports 80 and 443 carry only HTTP and TLS; a rule that writes the port and `inspect: false` carries any protocol",
);
