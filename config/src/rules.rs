//! Checks, warns about and merges one list of rules, wherever it was written.

mod shared_hosting;

use std::collections::HashMap;

use lockkeeper_policy::{PackageRule, PatternScope, Rule, RulesByHost, address::classify};
use serde::Deserialize;
use serde_json::Value;

use self::shared_hosting::{NameOwners, holders};
use crate::{Diagnostic, Diagnostics, Document, document::plain_words};

/// The most rules in one list.
pub(crate) const MAX_RULES: usize = 100_000;
/// The most rules in one list that may share a fixed domain, since such rules are tried one by one.
const MAX_RULES_PER_DOMAIN: usize = 1_000;
/// The most patterns of paths and refs in one list, since each pattern is compiled.
const MAX_PATHS: usize = 2_000;

/// The most `packages` rules in one list, since each is tried on a request for a file.
const MAX_PACKAGE_RULES: usize = 32;

/// What a list of rules is used for, which decides the rules that it may hold.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ListKind {
    Allow,
    Deny,
    /// The hosts that a secret may be sent to.
    Secret,
}

/// An entry as it was written. `place` holds its location, and is the template for any problem about the entry.
pub(crate) struct WrittenEntry {
    pub place: Diagnostic,
    pub value: Value,
}

#[derive(Default)]
pub(crate) struct Findings {
    pub errors: Vec<Diagnostic>,
    pub warnings: Vec<Diagnostic>,
    /// Each valid entry, with its line number.
    pub understood: Vec<(Option<u64>, Rule)>,
    /// Whether named lists, whose rules are not known here, decide together with the list that is being read.
    pub is_beside_lists: bool,
}

impl Document {
    /// Checks the list of rules at each field, and leaves the list merged and in canonical form. Returns the warnings,
    /// or every error.
    pub fn normalise_rules(&mut self, lists: &[(&str, ListKind)]) -> Result<Vec<Diagnostic>, Diagnostics> {
        let mut findings = Findings::default();
        for (field, kind) in lists {
            let pointer = format!("/{}", field.replace('.', "/"));
            let named = self.value.pointer(&format!("{pointer}_lists")).and_then(Value::as_array);
            findings.is_beside_lists = named.is_some_and(|names| !names.is_empty());
            let Some(Value::Array(items)) = self.value.pointer_mut(&pointer) else { continue };
            let written = (std::mem::take(items).into_iter().enumerate())
                .filter(|(_, value)| !value.is_null())
                .map(|(at, value)| WrittenEntry { place: self.problem(&format!("{field}[{at}]"), ""), value })
                .collect();
            let rules = findings.read(written, *kind);
            self.redundant.extend(redundant(field, &std::mem::take(&mut findings.understood), &rules));
            if let (Some(list), Ok(rules)) = (self.value.pointer_mut(&pointer), serde_json::to_value(rules)) {
                *list = rules;
            }
        }
        findings.finish()
    }
}

impl Findings {
    pub fn read(&mut self, entries: Vec<WrittenEntry>, kind: ListKind) -> Vec<Rule> {
        if let Some(problem) = past_a_limit(&entries) {
            self.errors.push(problem);
            return Vec::new();
        }
        let mut rules = Vec::new();
        for WrittenEntry { place, value } in entries {
            let say = |message: String| Diagnostic { message, ..place.clone() };
            match Rule::deserialize(&value).map_err(|e| plain_words(&e)).and_then(|rule| accept(rule, kind)) {
                Ok(rule) => {
                    self.warnings.extend(warning_about(&rule, kind).map(say));
                    self.understood.push((place.line, rule.clone()));
                    rules.push((rule, place));
                }
                // The usual advice for a path is a rule with `paths`, which a deny list would also refuse.
                Err(message) if kind == ListKind::Deny && message.starts_with("this has a path") => {
                    let message = "a deny rule takes no path; write the host alone to deny all of it";
                    self.errors.push(say(format!("{}: {message}", shorten(&value))));
                }
                Err(message) => self.errors.push(say(format!("{}: {message}", shorten(&value)))),
            }
        }

        let by_domain = by_domain(rules.iter().map(|(rule, _)| rule));
        if let Some((domain, _)) = by_domain.iter().find(|(_, rules)| rules.len() > MAX_RULES_PER_DOMAIN) {
            self.errors
                .push(Diagnostic::new(format!("more than {MAX_RULES_PER_DOMAIN} rules are about {domain}")));
            return Vec::new();
        }
        if rules.iter().filter(|(rule, _)| rule.packages.is_some()).count() > MAX_PACKAGE_RULES {
            self.errors.push(Diagnostic::new(format!(
                "a list holds at most {MAX_PACKAGE_RULES} rules for packages"
            )));
        }
        self.warnings.extend(overruled_ages(&rules));
        let by_host = RulesByHost::new(rules.iter().map(|(rule, _)| rule));
        for (rule, place) in rules.iter().filter(|(rule, _)| rule.is_restricted()) {
            let is_open = |other: &&Rule| !other.is_restricted();
            let wider = match kind {
                // Any one of a secret's hosts is enough for it to be sent.
                ListKind::Secret => {
                    around(&by_domain, rule).filter(is_open).find(|other| covers(other, rule, kind))
                }
                _ => by_host.adding_up_with(rule).find(is_open),
            };
            if let Some(wider) = wider {
                let message = if rule.packages.is_some() {
                    format!("{wider} lets every other request to this index out as it is; remove that rule")
                } else {
                    format!(
                        "the methods and paths of {rule} restrict nothing, since {wider} allows every request"
                    )
                };
                self.warnings.push(Diagnostic { message, ..place.clone() });
            }
        }
        merge(rules.into_iter().map(|(rule, _)| rule).collect(), kind, self.is_beside_lists)
    }

    pub fn finish(mut self) -> Result<Vec<Diagnostic>, Diagnostics> {
        self.warnings.sort_by_key(|warning| warning.line);
        Diagnostics::unless_empty(self.errors).map(|()| self.warnings)
    }
}

/// Returns the `entries` that were merged into other rules. `merged` must be sorted.
pub(crate) fn redundant(
    field: &str,
    entries: &[(Option<u64>, Rule)],
    merged: &[Rule],
) -> Vec<(String, Rule)> {
    let left_out = entries.iter().filter(|(_, rule)| merged.binary_search(rule).is_err());
    left_out.map(|(_, rule)| (field.to_owned(), rule.clone())).collect()
}

/// Returns a warning for each allow rule that a deny rule covers entirely.
pub(crate) fn overruled(allow: &[Rule], deny: &[Rule]) -> Vec<String> {
    let by_domain = by_domain(deny.iter());
    let warning = |rule| {
        let denying = around(&by_domain, rule).find(|denying| covers(denying, rule, ListKind::Deny))?;
        Some(format!("{rule} allows nothing, since {denying} is denied"))
    };
    allow.iter().filter_map(warning).collect()
}

/// Sorts by domain, and drops each plain rule that says nothing more than another does.
fn merge(mut rules: Vec<Rule>, kind: ListKind, is_beside_lists: bool) -> Vec<Rule> {
    rules.sort();
    rules.dedup();
    let by_domain = by_domain(rules.iter());
    // The most specific host decides, so a plain rule may be all that keeps a wider host's methods, paths or `inspect`
    // from applying to its own host.
    let may_override = |rule: &Rule| {
        let is_narrow_rival =
            |other: &Rule| !other.is_plain() && other.host.specificity() <= rule.host.specificity();
        kind == ListKind::Allow && (is_beside_lists || around(&by_domain, rule).any(is_narrow_rival))
    };
    let is_needed = |rule: &&Rule| {
        let mut wider = around(&by_domain, rule)
            .filter(|other| other != rule && other.is_plain() && covers(other, rule, kind))
            .peekable();
        !rule.is_plain()
            || wider.peek().is_none()
            || may_override(rule) && wider.all(|other| other.host != rule.host)
    };
    rules.iter().filter(is_needed).cloned().collect()
}

/// Warns of each `packages` rule whose `min_age` does nothing, since a rule for the same packages has a greater one.
fn overruled_ages(rules: &[(Rule, Diagnostic)]) -> Vec<Diagnostic> {
    let indexes = rules.iter().filter_map(|(rule, place)| Some((rule, rule.packages.as_deref()?, place)));
    let indexes = Vec::from_iter(indexes.take(MAX_PACKAGE_RULES));
    let warning = |(_, own, place): &(&Rule, &PackageRule, &Diagnostic)| {
        let (stricter, ..) = indexes.iter().find(|(_, other, _)| {
            other.index == own.index && other.allow == own.allow && other.min_age > own.min_age
        })?;
        let message = format!("{stricter} is for the same packages, and its greater min_age holds");
        Some(Diagnostic { message, ..(*place).clone() })
    };
    indexes.iter().filter_map(warning).collect()
}

fn past_a_limit(entries: &[WrittenEntry]) -> Option<Diagnostic> {
    let at = |entry: &WrittenEntry, message| Diagnostic { message, ..entry.place.clone() };
    if let Some(entry) = entries.get(MAX_RULES) {
        return Some(at(entry, format!("a list holds at most {MAX_RULES} rules; use wildcards")));
    }
    let mut paths = 0;
    let entry = entries.iter().find(|entry| {
        let listed = |key| entry.value.get(key).and_then(Value::as_array).map_or(0, Vec::len);
        paths += listed("paths") + listed("push") + usize::from(entry.value.get("graphql").is_some());
        paths > MAX_PATHS
    });
    entry.map(|entry| at(entry, format!("a list holds at most {MAX_PATHS} paths; use wildcards")))
}

fn accept(rule: Rule, kind: ListKind) -> Result<Rule, String> {
    let base = rule.host.base();
    match (kind, holders(&rule.host)) {
        // A leading hyphen is valid in DNS, but is far more often a bullet that has lost its space.
        _ if rule.host.to_string().starts_with('-') => Err("a host does not begin with a hyphen; put a space after a bullet".into()),
        (ListKind::Secret, _) if rule.packages.as_deref().is_some_and(PackageRule::has_terms) => {
            Err("give only `packages` and `index` here; min_age, allow and deny belong in the policy".into())
        }
        (ListKind::Deny, _) if rule.packages.is_some() => {
            Err("to refuse packages, list their names under `deny` in the index's allow rule".into())
        }
        (ListKind::Secret, _) if rule.port == Some(80) => Err("a secret goes only under TLS; leave out port 80".into()),
        (ListKind::Secret, _) if rule.inspect == Some(false) => {
            Err("a secret can only be set on a request that is inspected; leave out `inspect: false`".into())
        }
        (ListKind::Secret, _) if !rule.push.is_empty() || rule.graphql.is_some() || !rule.otherwise.refuses() => {
            Err("push, graphql and otherwise say what may be sent; write them in the policy's rule for this host".into())
        }
        (ListKind::Deny, _) if !rule.is_plain() => Err(
            "a deny rule names a host and at most a port; to limit methods or paths, write them in an allow rule".into(),
        ),
        (ListKind::Allow | ListKind::Secret, NameOwners::Everyone) => {
            Err(format!("anyone can register a name under {base}; write a domain, such as *.example.{base}"))
        }
        (ListKind::Secret, NameOwners::Customers) => Err(format!(
            "anyone can host under {base} and would be sent the secret; write the exact host, such as name.{base}"
        )),
        _ => Ok(rule),
    }
}

fn warning_about(rule: &Rule, kind: ListKind) -> Option<String> {
    let base = rule.host.base();
    if kind == ListKind::Deny {
        None
    } else if holders(&rule.host) == NameOwners::Customers {
        Some(format!(
            "anyone can host under {base}, so {} lets data out to anyone; prefer exact names",
            rule.host
        ))
    } else if base.ip().and_then(classify).is_some()
        || base.is_cluster_name()
            && (*rule.host.reach() == PatternScope::Exact || base.as_str().contains('.'))
    {
        Some(format!(
            "{} is private, and stays refused unless the operator lists it in private_hosts",
            rule.host
        ))
    } else if rule.packages.as_ref().is_some_and(|packages| packages.index.url().scheme() == "http") {
        Some(
            "this index has no TLS, so packages can be changed on their way, and no secret is sent to it"
                .into(),
        )
    } else if (!rule.push.is_empty() || rule.graphql.is_some())
        && !rule.download_only
        && rule.methods.is_empty()
    {
        Some(format!(
            "{rule} allows every other request, and the host's API can make the same changes; add download_only: true"
        ))
    } else {
        None
    }
}

fn covers(wide: &Rule, narrow: &Rule, kind: ListKind) -> bool {
    let ports = match (wide.port, narrow.port) {
        (None, Some(port)) => kind == ListKind::Deny || wide.allows_port(port),
        (wide, narrow) => wide == narrow,
    };
    ports && wide.host.covers(&narrow.host)
}

type ByDomain<'a> = HashMap<&'a str, Vec<&'a Rule>>;

fn by_domain<'a>(rules: impl Iterator<Item = &'a Rule>) -> ByDomain<'a> {
    let mut map = ByDomain::new();
    rules.for_each(|rule| map.entry(rule.host.base().as_str()).or_default().push(rule));
    map
}

/// Returns the rules about `rule`'s domain or a parent domain. No other rules can cover `rule`.
fn around<'a>(by_domain: &'a ByDomain<'a>, rule: &'a Rule) -> impl Iterator<Item = &'a Rule> {
    std::iter::successors(Some(rule.host.base().as_str()), |name| Some(name.split_once('.')?.1))
        .filter_map(|domain| by_domain.get(domain))
        .flatten()
        .copied()
}

/// Returns the entry as text that is short enough to quote, without any pasted password or query.
fn shorten(value: &Value) -> String {
    let entry = value.get("host").or(value.get("index")).unwrap_or(value);
    let text = entry.as_str().map_or_else(|| entry.to_string(), str::to_owned);
    let text = text.rsplit('@').next().and_then(|text| text.split('?').next()).unwrap_or_default();
    text.chars().take(80).map(|c| if c.is_control() { '\u{fffd}' } else { c }).collect()
}
