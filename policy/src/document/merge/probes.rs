//! Generates sample hosts and requests, one for each case that a set of rules can tell apart.

use std::collections::BTreeSet;

use http::Method;

use super::fitting_both;
use crate::{Content, Host, HostPattern, Operations, PatternScope, Push, RefUpdate, Request, Rule};

/// A text that no rule is likely to name. It serves as a label, as a path segment and as a method.
const OTHER: &str = "w0w";
/// A port that no rule is likely to name, so it stands for all the other ports that open mode allows.
const OTHER_PORT: u16 = 65_533;
const MOST_AT_ONE_HOST: usize = 10_000;

/// Returns a host for each pattern, a host that matches no pattern, and a host for each two patterns that partly
/// overlap.
pub(super) fn hosts<'a>(rules: impl Iterator<Item = &'a Rule>) -> BTreeSet<Host> {
    let patterns: BTreeSet<&HostPattern> = rules.map(|rule| &rule.host).collect();
    let mut hosts = BTreeSet::from_iter(Host::parse(&format!("{OTHER}.example.org")));
    // Patterns are sorted by their base.
    let mut beside = Vec::<(&Host, &str)>::new();
    for pattern in patterns {
        let base = pattern.base();
        let mut fronts = Vec::new();
        match pattern.reach() {
            PatternScope::Exact => {}
            PatternScope::Below | PatternScope::AtAndBelow => fronts.push(OTHER.to_owned()),
            PatternScope::Labels(labels) => {
                fronts.push(labels.replace('*', OTHER));
                beside.retain(|(other, _)| *other == base);
                fronts.extend(
                    beside.iter().rev().take(32).filter_map(|(_, other)| fitting_both(labels, other)),
                );
                beside.push((base, labels));
            }
        }
        hosts.extend(fronts.iter().filter_map(|front| Host::parse(&format!("{front}.{base}")).ok()));
        hosts.extend(pattern.matches(base).then(|| base.clone()));
    }
    hosts
}

/// Returns the ports and requests to try at a host that `rules` match, or `None` if there are too many.
pub(super) fn requests(rules: &[&Rule]) -> Option<(BTreeSet<u16>, Vec<Request>)> {
    let ports: BTreeSet<u16> =
        [80, 443, OTHER_PORT].into_iter().chain(rules.iter().filter_map(|rule| rule.port)).collect();
    let mut methods = BTreeSet::from([OTHER]);
    let mut paths = BTreeSet::from([format!("/{OTHER}")]);
    for rule in rules {
        methods.extend(rule.methods.iter().map(String::as_str));
        methods.extend(["GET", "HEAD"].into_iter().filter(|_| rule.download_only || rule.packages.is_some()));
        if let Some(packages) = &rule.packages {
            let names = packages.allow.iter().chain(&packages.deny).map(|name| name.replace('*', OTHER));
            paths.extend(
                names.chain([OTHER.into()]).map(|name| packages.index.listing_request(&name).0.path().into()),
            );
        }
        paths.extend(rule.paths.iter().map(|path| sample_path(&path.to_string())));
    }
    if ports.len() * methods.len() * paths.len() > MOST_AT_ONE_HOST {
        return None;
    }
    let methods = methods.into_iter().filter_map(|method| method.parse::<Method>().ok());
    let requests = methods.flat_map(|method| {
        paths.iter().filter_map(move |path| Some(Request::recorded(&method, &path.parse().ok()?)))
    });
    let mut requests = Vec::from_iter(requests);
    requests.extend(rules.iter().flat_map(|rule| with_content(rule)));
    if rules.iter().any(|rule| !rule.otherwise.refuses()) {
        let approved = Request::recorded(&OTHER.parse().ok()?, &format!("/{OTHER}").parse().ok()?);
        approved.set_approved();
        requests.push(approved);
    }
    Some((ports, requests))
}

/// Returns a push for each of a rule's ref patterns, and a query for its GraphQL endpoint.
fn with_content(rule: &Rule) -> impl Iterator<Item = Request> {
    let repository = rule.paths.first().map_or(String::new(), |path| sample_path(&path.to_string()));
    let pushes = rule.push.iter().map(move |pattern| {
        let name = pattern.to_string().replace('*', OTHER);
        let updates = vec![RefUpdate { name, old: String::new(), new: String::new() }];
        (format!("{repository}/git-receive-pack"), Content::Push(Push { updates, ..Push::default() }))
    });
    let query = rule
        .graphql
        .iter()
        .map(|path| (sample_path(&path.to_string()), Content::Graphql(Operations::Queries)));
    pushes.chain(query).filter_map(|(path, content)| {
        let request = Request::recorded(&Method::POST, &path.parse().ok()?);
        request.set_content(content);
        Some(request)
    })
}

fn sample_path(pattern: &str) -> String {
    let path = pattern.replace("**", &format!("{OTHER}/{OTHER}")).replace('*', OTHER);
    percent_encoding::utf8_percent_encode(&path, NOT_IN_A_PATH).to_string()
}

const NOT_IN_A_PATH: &percent_encoding::AsciiSet =
    &percent_encoding::CONTROLS.add(b' ').add(b'<').add(b'>').add(b'`').add(b'?').add(b'#');
