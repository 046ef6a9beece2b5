//! Works out the flags that would have let a command's refused traffic through.

use std::collections::BTreeSet;

use lockkeeper_config::Settings;
use lockkeeper_policy::{Egress, Rule, Target, Traffic, exemption_for};

use super::summary;
use crate::cli::policy::Offline;

/// Returns the `--allow` flags for those `unlisted` rules that would let their targets through.
pub fn allow_flags(
    unlisted: Vec<(Rule, Target)>,
    egress: &Egress,
    settings: &Settings,
    org: &str,
) -> Option<String> {
    let unlisted: Vec<_> =
        unlisted.into_iter().flat_map(|(rule, target)| with_displaced(rule, target, egress)).collect();
    let mut egress = egress.clone();
    egress.allow.extend(unlisted.iter().map(|(rule, _)| rule.clone()));
    let offline = Offline::new(&egress, settings, org).ok()?;
    let helping = unlisted.into_iter().filter(|(_, target)| offline.decide(target, Traffic::Tunnel).is_ok());
    summary::as_words("--allow ", BTreeSet::from_iter(helping.map(|(rule, _)| rule)))
}

/// Returns the `--allow` flags that stop the inspection of those `targets` for which no rule needs it.
pub fn exemption_flags(
    targets: &[Target],
    egress: &Egress,
    settings: &Settings,
    org: &str,
) -> Option<String> {
    let offline = Offline::new(egress, settings, org).ok()?;
    let exemption = |target| exemption_for(target, |target| offline.decide(target, Traffic::Tunnel).ok());
    summary::as_words("--allow ", targets.iter().filter_map(exemption))
}

/// Returns `rule`, and a copy for its host of each wildcard rule that it would take the place of.
fn with_displaced(rule: Rule, target: Target, egress: &Egress) -> Vec<(Rule, Target)> {
    let matching = || egress.allow.iter().filter(|written| written.allows_target(&target));
    let deciding = matching().map(|written| written.host.specificity()).max();
    let displaced = matching()
        .filter(|written| written.host != rule.host && Some(written.host.specificity()) == deciding);
    let copies = displaced.map(|written| Rule { host: rule.host.clone(), ..written.clone() });
    copies.chain([rule.clone()]).map(|rule| (rule, target.clone())).collect()
}
