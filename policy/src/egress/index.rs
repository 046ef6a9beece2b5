//! Finds the rules for a host in a time that depends on its labels, not on the number of rules.

use std::sync::Arc;

use foldhash::HashMap;

use crate::{Host, PackageRule, PatternScope, Rule};

/// A rule, with the label by which records name it.
#[derive(Debug, Clone)]
pub(crate) struct IndexedRule {
    pub rule: Rule,
    pub label: Arc<str>,
}

/// Rules indexed by the fixed part of their host pattern.
#[derive(Debug, Default)]
pub(crate) struct HostIndex {
    by_domain: HashMap<Box<str>, Vec<IndexedRule>>,
    /// The `packages` rules once more, since their files may be on any host.
    packages: Vec<IndexedRule>,
}

impl HostIndex {
    /// Indexes `rules`. `list` says where the rules come from, such as `allow`, and begins each rule's label.
    pub fn new(list: &str, rules: &[Rule]) -> Self {
        let mut index = Self::default();
        for rule in rules {
            let label = match &rule.packages {
                Some(packages) => format!("{list} {}", packages.in_brief()),
                None => format!("{list} {rule}"),
            };
            let entry = IndexedRule { rule: rule.clone(), label: label.into() };
            index.packages.extend(rule.packages.is_some().then(|| entry.clone()));
            index
                .by_domain
                .entry(rule.host.base().as_str().into())
                .or_insert_with(|| Vec::with_capacity(1))
                .push(entry);
        }
        index
    }

    /// Returns the rules whose pattern matches `host`, starting with those that have the longest fixed part.
    pub fn matching<'a>(&'a self, host: &'a Host) -> impl Iterator<Item = &'a IndexedRule> {
        self.around(host.as_str()).filter(|entry| entry.rule.host.matches(host))
    }

    pub fn package_rules(&self) -> impl Iterator<Item = (&IndexedRule, &PackageRule)> {
        self.packages.iter().filter_map(|entry| Some((entry, entry.rule.packages.as_deref()?)))
    }

    pub fn rules(&self) -> impl Iterator<Item = &Rule> {
        self.by_domain.values().flatten().map(|entry| &entry.rule)
    }

    /// Returns a rule that does not match `host`, though its author may have meant it to.
    pub fn near_miss<'a>(&'a self, host: &'a Host) -> Option<&'a IndexedRule> {
        self.around(host.as_str()).next().or_else(|| {
            let with_www = self.by_domain.get(format!("www.{}", host.as_str()).as_str())?;
            with_www.iter().find(|entry| *entry.rule.host.reach() != PatternScope::Below)
        })
    }

    /// Returns the rules indexed under `name` or a parent domain.
    fn around<'a>(&'a self, name: &'a str) -> impl Iterator<Item = &'a IndexedRule> {
        let first = Some(name).filter(|_| !self.by_domain.is_empty());
        std::iter::successors(first, |name| Some(name.split_once('.')?.1))
            .filter_map(|domain| self.by_domain.get(domain))
            .flatten()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Generates names from a few labels, some of which end others, so that matches and near matches are both common.
    fn name(labels: std::ops::Range<usize>) -> impl Strategy<Value = String> {
        prop::collection::vec(prop::sample::select(&["a", "b", "ab", "ba"][..]), labels)
            .prop_map(|labels| format!("{}.test", labels.join(".")))
    }

    fn pattern() -> impl Strategy<Value = String> {
        (prop::sample::select(&["", "*.", ".", "a*.", "b.*.", "a*b*."][..]), name(1..3))
            .prop_map(|(front, base)| format!("{front}{base}"))
    }

    /// A reference matcher that works on the text alone, one character at a time.
    fn plain_match(pattern: &str, host: &str) -> bool {
        fn walk(pattern: &[u8], host: &[u8]) -> bool {
            match (pattern.split_first(), host.split_first()) {
                (Some((b'*', rest)), next) => {
                    walk(rest, host) || next.is_some_and(|(byte, tail)| *byte != b'.' && walk(pattern, tail))
                }
                (Some((wanted, rest)), Some((byte, tail))) => wanted == byte && walk(rest, tail),
                (wanted, byte) => wanted.is_none() && byte.is_none(),
            }
        }
        match (pattern.strip_prefix("*."), pattern.strip_prefix('.')) {
            (Some(base), _) => host.ends_with(&format!(".{base}")),
            (_, Some(base)) => host == base || host.ends_with(pattern),
            _ => walk(pattern.as_bytes(), host.as_bytes()),
        }
    }

    proptest! {
            #![proptest_config(crate::seeded(2000))]

            #[test]
            fn the_index_agrees_with_a_plain_scan(
                patterns in prop::collection::vec(pattern(), 0..12),
                host in name(1..5),
            ) {
                let rules: Vec<Rule> = patterns.iter().map(|pattern| pattern.parse().unwrap()).collect();
                let index = HostIndex::new("allow", &rules);
    let parsed = Host::parse(&host).unwrap();

                let mut found: Vec<_> = index.matching(&parsed).map(|entry| entry.rule.to_string()).collect();
                let mut expected: Vec<_> = patterns.into_iter().filter(|pattern| plain_match(pattern, &host)).collect();

                found.sort();
                expected.sort();
                prop_assert_eq!(found, expected);
            }

            #[test]
            fn a_covering_pattern_matches_all_that_the_covered_one_does(
                wide in pattern(),
                narrow in pattern(),
                hosts in prop::collection::vec(name(1..5), 50),
            ) {
                let [wide_host, narrow_host] = [&wide, &narrow].map(|text| text.parse::<Rule>().unwrap().host);
                let covers = wide_host.covers(&narrow_host);
                prop_assert!(!covers || wide == narrow || wide_host.specificity() < narrow_host.specificity());
                for host in hosts.iter().filter(|host| covers && plain_match(&narrow, host)) {
                    prop_assert!(plain_match(&wide, host), "{wide} does not match {host}");
                }
            }
        }
}
