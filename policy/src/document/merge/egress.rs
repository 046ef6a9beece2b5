//! Merges an `egress` section, and finds its conflicts by trying requests on the base, on each side and on the result.

use std::collections::{BTreeSet, HashMap};

use super::{Merged, probes};
use crate::{
    Egress, Host, Lists, Mode, Request, Rule, RuleMatch, Rulebook, RulesByHost, Target, Traffic, decide,
};

/// Roughly the most comparisons of a request with a rule or a path that one merge may make.
const MOST_WORK: usize = 5_000_000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum EgressEdit<'a> {
    Mode(Mode),
    ReportOnly(bool),
    Entry { entry: EditedEntry<'a>, is_deny: bool, is_added: bool },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum EditedEntry<'a> {
    Rule(&'a Rule),
    List(&'a str),
}

type Edits<'a> = BTreeSet<EgressEdit<'a>>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum View {
    /// Treats each version as an enforced allowlist, since rules that are dormant today can conflict too.
    RulesAlone,
    AsWritten,
}

/// The sides whose edits the merged section goes against.
#[derive(Default, Clone, Copy, PartialEq, Eq)]
struct Loss {
    ours: bool,
    theirs: bool,
}

/// One value for each version of the section.
#[derive(Clone, Copy)]
struct Versions<T> {
    base: T,
    ours: T,
    theirs: T,
    merged: T,
}

pub(super) fn merge(base: &Egress, ours: &Egress, theirs: &Egress, lists: &Lists) -> Merged<Egress> {
    let our_edits = edits(base, ours);
    let mut their_edits = edits(base, theirs);
    let mut our_conflicts = Edits::new();
    let mut their_conflicts = Edits::new();
    if ours.mode != base.mode
        && ours.mode != theirs.mode
        && their_edits.remove(&EgressEdit::Mode(theirs.mode))
    {
        our_conflicts.insert(EgressEdit::Mode(ours.mode));
        their_conflicts.insert(EgressEdit::Mode(theirs.mode));
    }

    // Dropping one of their edits can reveal another conflict, so the loop repeats until all our edits hold.
    let mut work_left = MOST_WORK;
    let mut views = [View::RulesAlone, View::AsWritten].as_slice();
    while let Some((view, later)) = views.split_first()
        && !our_edits.is_empty()
        && !their_edits.is_empty()
    {
        let mut given_up = Edits::new();
        for conflict in conflicts(*view, base, &our_edits, &their_edits, lists, &mut work_left) {
            our_conflicts.extend(conflict.ours);
            their_conflicts.extend(&conflict.theirs);
            given_up.extend(conflict.theirs.into_iter().filter(|_| conflict.loss.ours));
        }
        their_edits.retain(|edit| !given_up.contains(edit));
        if given_up.is_empty() {
            views = later;
        }
    }
    Merged {
        // The caller merges `unlisted` and `wait`, as it does every setting that stands alone.
        section: Egress {
            unlisted: theirs.unlisted,
            wait: theirs.wait,
            ..apply(&apply(base, &their_edits), &our_edits)
        },
        our_conflicts: apply(base, &our_conflicts),
        their_conflicts: apply(base, &their_conflicts),
    }
}

fn entries(egress: &Egress, is_deny: bool) -> BTreeSet<EditedEntry<'_>> {
    let (rules, lists) =
        if is_deny { (&egress.deny, &egress.deny_lists) } else { (&egress.allow, &egress.allow_lists) };
    rules.iter().map(EditedEntry::Rule).chain(lists.iter().map(|name| EditedEntry::List(name))).collect()
}

fn edits<'a>(base: &'a Egress, edited: &'a Egress) -> Edits<'a> {
    let mut edits = Edits::new();
    edits.extend((edited.mode != base.mode).then_some(EgressEdit::Mode(edited.mode)));
    edits.extend(
        (edited.report_only != base.report_only).then_some(EgressEdit::ReportOnly(edited.report_only)),
    );
    for is_deny in [false, true] {
        let before = entries(base, is_deny);
        let after = entries(edited, is_deny);
        for entry in before.symmetric_difference(&after) {
            edits.insert(EgressEdit::Entry { entry: *entry, is_deny, is_added: after.contains(entry) });
        }
    }
    edits
}

fn apply(base: &Egress, edits: &Edits<'_>) -> Egress {
    let mut egress = Egress {
        mode: base.mode,
        report_only: base.report_only,
        unlisted: base.unlisted,
        wait: base.wait,
        ..Egress::default()
    };
    let mut allowing = entries(base, false);
    let mut denying = entries(base, true);
    for edit in edits {
        match *edit {
            EgressEdit::Mode(mode) => egress.mode = mode,
            EgressEdit::ReportOnly(report_only) => egress.report_only = report_only,
            EgressEdit::Entry { entry, is_deny, is_added } => {
                let side = if is_deny { &mut denying } else { &mut allowing };
                if is_added {
                    side.insert(entry);
                } else {
                    side.remove(&entry);
                }
            }
        }
    }
    for (side, rules, lists) in [
        (allowing, &mut egress.allow, &mut egress.allow_lists),
        (denying, &mut egress.deny, &mut egress.deny_lists),
    ] {
        for entry in side {
            match entry {
                EditedEntry::Rule(rule) => rules.push(rule.clone()),
                EditedEntry::List(name) => lists.push(name.to_owned()),
            }
        }
    }
    egress
}

/// The edits that conflict at one host.
struct Conflict<'a> {
    ours: Vec<EgressEdit<'a>>,
    theirs: Vec<EgressEdit<'a>>,
    loss: Loss,
}

fn conflicts<'a>(
    view: View,
    base: &Egress,
    ours: &Edits<'a>,
    theirs: &Edits<'a>,
    lists: &'a Lists,
    work_left: &mut usize,
) -> Vec<Conflict<'a>> {
    let their_section = apply(base, theirs);
    let sections = Versions {
        base,
        ours: &apply(base, ours),
        theirs: &their_section,
        merged: &apply(&their_section, ours),
    };
    let is_enforced = |section: &Egress| section.mode == Mode::Allowlist && !section.report_only;
    if view == View::AsWritten && sections.all().into_iter().all(is_enforced) {
        return Vec::new();
    }
    let books = sections.map(|section| match view {
        View::RulesAlone => {
            Rulebook::of_policy(&Egress { mode: Mode::Allowlist, report_only: false, ..section.clone() })
        }
        View::AsWritten => Rulebook::of_policy(section),
    });
    let books =
        Versions { base: &books.base, ours: &books.ours, theirs: &books.theirs, merged: &books.merged };
    let all_entries: BTreeSet<_> = sections
        .all()
        .into_iter()
        .flat_map(|section| [entries(section, false), entries(section, true)])
        .flatten()
        .collect();
    let our_index = EditsByDomain::new(ours, lists);
    let their_index = EditsByDomain::new(theirs, lists);

    let mut found = Vec::new();
    for host in probes::hosts(all_entries.iter().flat_map(|entry| entry.rules(lists))) {
        let our_rules = our_index.matching(&host);
        let their_rules = their_index.matching(&host);
        let our_settings = settings(ours, view);
        let their_settings = settings(theirs, view);
        if our_rules.is_empty() && our_settings.is_empty()
            || their_rules.is_empty() && their_settings.is_empty()
        {
            continue;
        }
        let Some(mut loss) = loss_at(&host, books, lists, &our_rules, &their_rules, work_left) else {
            // There are too many requests to try. Edits that cannot be shown to be compatible count as a conflict.
            let [ours, theirs] = [ours, theirs].map(|edits| Vec::from_iter(edits.iter().copied()));
            return vec![Conflict { ours, theirs, loss: Loss { ours: true, theirs: true } }];
        };
        loss.ours |= voids_restriction(&their_rules, &our_rules, ours);
        loss.theirs |= voids_restriction(&our_rules, &their_rules, theirs);
        if loss == Loss::default() {
            continue;
        }
        // Conflicts between rules are settled by this point, so if a side has changed a setting, that is the cause.
        let causes =
            |settings: Vec<EgressEdit<'a>>, rules: Vec<(EgressEdit<'a>, &Rule)>, others: &Edits<'a>| {
                let is_own = |edit: &EgressEdit<'a>| !others.contains(edit);
                let own = Vec::from_iter(settings.into_iter().filter(is_own));
                let rules = Vec::from_iter(rules.into_iter().map(|(edit, _)| edit));
                // If both sides removed a rule and one side added a narrower rule, the other side's only edit is the
                // removal that they share.
                let own_rules = Vec::from_iter(rules.iter().copied().filter(is_own));
                [own, own_rules, rules].into_iter().find(|edits| !edits.is_empty()).unwrap_or_default()
            };
        found.push(Conflict {
            ours: causes(our_settings, our_rules, theirs),
            theirs: causes(their_settings, their_rules, ours),
            loss,
        });
    }
    found
}

/// Returns the edits of `mode` and `report_only`, which affect every host. They sort before all other edits.
fn settings<'a>(edits: &Edits<'a>, view: View) -> Vec<EgressEdit<'a>> {
    edits
        .iter()
        .copied()
        .take_while(|edit| view == View::AsWritten && !matches!(edit, EgressEdit::Entry { .. }))
        .collect()
}

/// Finds whose edits the merge goes against at `host`. Returns `None` if there are too many requests to try, or if
/// trying them would take more than `work_left`.
fn loss_at(
    host: &Host,
    books: Versions<&Rulebook>,
    lists: &Lists,
    our_rules: &[(EgressEdit<'_>, &Rule)],
    their_rules: &[(EgressEdit<'_>, &Rule)],
    work_left: &mut usize,
) -> Option<Loss> {
    let host_rules = books.all().map(|book| book.host_rules(lists, host));
    let rules =
        Vec::from_iter(host_rules.iter().flat_map(|rules| rules.allow_rules().chain(rules.deny_rules())));
    let (ports, requests) = probes::requests(&rules)?;
    let patterns: usize = rules.iter().map(|rule| 1 + rule.paths.len()).sum();
    *work_left = work_left.checked_sub(ports.len() * requests.len() * (4 + patterns))?;
    let mut loss = Loss::default();
    for (port, request) in ports.iter().flat_map(|port| requests.iter().map(move |request| (*port, request)))
    {
        let target = Target { host: host.clone(), port };
        let verdicts = books.map(|book| {
            decide(book, &[], lists, &target, Traffic::Request(request))
                .ok()
                .map(|allowed| allowed.must_inspect())
        });
        let passes = verdicts.map(|verdict| verdict.is_some());
        let we_allow = adds_rule_for(our_rules, port, request);
        let they_allow = adds_rule_for(their_rules, port, request);
        // An added rule is meant to hold, even if another rule already allowed the same request when it was written.
        loss.ours |= passes.undoes(passes.ours) || we_allow && passes.ours && !passes.merged;
        loss.theirs |= passes.undoes(passes.theirs) || they_allow && passes.theirs && !passes.merged;
        // Neither side allows the request, but the merged section would.
        loss.ours |= passes.merged && !(passes.ours || passes.theirs || we_allow || they_allow);
        if passes.all() == [true; 4] {
            loss.ours |= verdicts.undoes(verdicts.ours);
            loss.theirs |= verdicts.undoes(verdicts.theirs);
        }
    }
    Some(loss)
}

fn adds_rule_for(rules: &[(EgressEdit<'_>, &Rule)], port: u16, request: &Request) -> bool {
    added(rules).any(|(_, rule)| rule.allows_port(port) && rule.fit(request) == RuleMatch::Yes)
}

/// Whether one side allows a whole host that the other side adds with methods or paths, which then restrict nothing.
fn voids_restriction<'a>(
    wider: &[(EgressEdit<'a>, &'a Rule)],
    narrower: &[(EgressEdit<'a>, &'a Rule)],
    narrower_side: &Edits<'a>,
) -> bool {
    let whole = added(wider).filter(|(edit, rule)| !rule.is_restricted() && !narrower_side.contains(edit));
    let whole = RulesByHost::new(whole.map(|(_, rule)| rule));
    added(narrower).any(|(_, rule)| rule.is_restricted() && whole.adding_up_with(rule).next().is_some())
}

/// Returns the allow rules that these edits add.
fn added<'a>(rules: &[(EgressEdit<'a>, &'a Rule)]) -> impl Iterator<Item = (EgressEdit<'a>, &'a Rule)> {
    rules
        .iter()
        .copied()
        .filter(|(edit, _)| matches!(edit, EgressEdit::Entry { is_deny: false, is_added: true, .. }))
}

impl<'a> EditedEntry<'a> {
    fn rules(self, lists: &'a Lists) -> Vec<&'a Rule> {
        match self {
            Self::Rule(rule) => vec![rule],
            Self::List(name) => lists.get(name).into_iter().flat_map(|list| list.index.rules()).collect(),
        }
    }
}

/// Each rule that an edit adds or removes, by its fixed domain.
struct EditsByDomain<'a>(HashMap<&'a str, Vec<(EgressEdit<'a>, &'a Rule)>>);

impl<'a> EditsByDomain<'a> {
    fn new(edits: &Edits<'a>, lists: &'a Lists) -> Self {
        let mut by_domain = HashMap::<_, Vec<_>>::new();
        for edit in edits {
            let EgressEdit::Entry { entry, .. } = edit else { continue };
            for rule in entry.rules(lists) {
                by_domain.entry(rule.host.base().as_str()).or_default().push((*edit, rule));
            }
        }
        Self(by_domain)
    }

    fn matching(&self, host: &Host) -> Vec<(EgressEdit<'a>, &'a Rule)> {
        let domains = std::iter::successors(Some(host.as_str()), |name| Some(name.split_once('.')?.1));
        let related = domains.filter_map(|domain| self.0.get(domain)).flatten();
        related.filter(|(_, rule)| rule.host.matches(host)).copied().collect()
    }
}

impl<T: Copy> Versions<T> {
    fn all(self) -> [T; 4] {
        [self.base, self.ours, self.theirs, self.merged]
    }

    fn map<U>(self, make: impl Fn(T) -> U) -> Versions<U> {
        Versions {
            base: make(self.base),
            ours: make(self.ours),
            theirs: make(self.theirs),
            merged: make(self.merged),
        }
    }

    /// Whether one side has changed a decision to `decided`, but the merged section decides otherwise.
    fn undoes(self, decided: T) -> bool
    where
        T: PartialEq,
    {
        decided != self.base && decided != self.merged
    }
}
