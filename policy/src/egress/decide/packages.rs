//! Judges a request by a section's `packages` rules, and combines the verdicts of two sections.

use std::{cmp::Reverse, sync::Arc};

use super::{Inspection, Refused, Verdict, refused};
use crate::{Denial, PackagePart, PackageRequest, PackageRule, Request, Target, egress::index::IndexedRule};

const OTHER_INDEX: Denial = Denial::RequestNotAllowed(
    "the policy and the session's restriction do not share an index for this package",
);

/// What the `packages` rules make of traffic that is allowed.
#[derive(Debug)]
pub(super) struct PackageVerdict {
    /// A request is not forwarded, but rebuilt as one of these. A file could be that of several indexes.
    pub requests: Vec<PackageRequest>,
    /// How the traffic would be refused, if it passes only because an index may keep its files at the target.
    pub but_for_files: Option<Refused>,
}

impl PackageVerdict {
    fn of(requests: Vec<PackageRequest>) -> Option<Arc<Self>> {
        Some(Arc::new(Self { requests, but_for_files: None }))
    }
}

/// Returns `None` if `request` asks nothing of the indexes of `rules`.
pub(super) fn judge(
    rules: &[(&IndexedRule, &PackageRule)],
    target: &Target,
    request: &Request,
) -> Option<Result<Verdict, Refused>> {
    let is_here = |entry: &IndexedRule| entry.rule.allows_target(target);
    let recognised =
        rules.iter().filter_map(|(entry, rule)| Some((*entry, rule.recognise(request, is_here(entry))?)));
    let mut asked = Vec::from_iter(recognised);
    // Where one index stands below another, a path is the inner one's.
    asked.sort_by_key(|(entry, wanted)| {
        let depth = wanted
            .index
            .below(request.path())
            .filter(|_| is_here(entry))
            .map(|_| wanted.index.url().path().len());
        // Of the rules for one index, the one that names the package most closely gives its `min_age`.
        let specificity = entry.rule.packages.as_ref().map(|rule| rule.specificity_for(&wanted.name));
        (
            Reverse(depth),
            wanted.part == PackagePart::File,
            !is_here(entry),
            Reverse((specificity, wanted.min_age)),
        )
    });
    let (first_entry, first) = asked.first().cloned()?;

    // The rules for one index add up, and `deny` wins.
    let is_denied = |rule: &PackageRule, name: &str| {
        rules.iter().any(|(_, other)| other.index == rule.index && other.denies(name))
    };
    let takes = |rule: &PackageRule, name: &str| rule.takes(name) && !is_denied(rule, name);
    let mut label = None;
    let mut allowed = Vec::<PackageRequest>::new();
    for (entry, wanted) in asked {
        let is_meant =
            wanted.part == first.part && (wanted.part == PackagePart::File || wanted.index == first.index);
        let is_new = is_meant && allowed.iter().all(|earlier| earlier.index != wanted.index);
        if is_new && entry.rule.packages.as_ref().is_some_and(|rule| takes(rule, &wanted.name)) {
            label.get_or_insert(&entry.label);
            allowed.push(wanted);
        }
    }
    let Some(label) = label else {
        let is_elsewhere =
            rules.iter().any(|(_, rule)| rule.index.kind == first.index.kind && takes(rule, &first.name));
        let denial = if is_elsewhere {
            Denial::PackageElsewhere(first.name)
        } else {
            Denial::PackageNotAllowed(first.name)
        };
        return Some(Err(refused(denial, &first_entry.label)));
    };
    let packages = PackageVerdict::of(allowed);
    Some(Ok(Verdict { packages, ..Verdict::new(label.clone(), Inspection::Needed) }))
}

/// Keeps the indexes that both sections allow, each with the greater `min_age`.
pub(super) fn stricter(wide: &Verdict, narrow: &Verdict) -> Result<Option<Arc<PackageVerdict>>, Refused> {
    let (Some(of_wide), Some(of_narrow)) = (wide.packages.as_deref(), narrow.packages.as_deref()) else {
        return Ok(wide.packages.clone().or_else(|| narrow.packages.clone()));
    };
    let in_both = Vec::from_iter(of_wide.requests.iter().filter_map(|wanted| {
        let other = of_narrow.requests.iter().find(|other| other.index == wanted.index)?;
        Some(PackageRequest { min_age: wanted.min_age.max(other.min_age), ..wanted.clone() })
    }));
    if in_both.is_empty() {
        return Err(refused(OTHER_INDEX, &narrow.rule));
    }
    Ok(PackageVerdict::of(in_both))
}
