//! Prints a summary of what was refused or cut, once the command has ended.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::Write,
};

use lockkeeper_policy::{Denial, Host, Rule, Target};
use lockkeeper_proxy::RecentRefusal;

use crate::cli::{
    output::{printable, table},
    shell_word,
};

const MOST_LINES: usize = 20;

/// The failures that a change to the rules might have prevented.
pub struct MissingRules {
    /// Each refused target, with a rule that might have let it through.
    pub unlisted: Vec<(Rule, Target)>,
    /// The targets whose clients failed because the proxy inspected their TLS.
    pub inspected: Vec<Target>,
    /// The targets that were sent a credential which is not the session's.
    pub foreign: Vec<Target>,
    /// Whether a question went unanswered while its client waited.
    pub has_unanswered: bool,
    /// Whether a name could not be looked up, or a parent proxy refused an address.
    pub has_no_route: bool,
}

/// Prints the summary, or nothing if all went well. `advice` returns lines that say how to add the missing rules, and
/// `records` is the command that lists the session's records.
pub fn print(
    refusals: Option<Vec<RecentRefusal>>,
    advice: impl FnOnce(MissingRules) -> Vec<String>,
    records: &str,
) {
    let lines = match refusals {
        None => vec!["Lockkeeper cannot tell what it refused, if anything.".to_owned()],
        Some(refusals) if refusals.is_empty() => return,
        Some(refusals) => {
            let refused = refusals.iter().filter(|refusal| !refusal.was_allowed);
            // An allowed request with no reason of its own has only the code for an unreplaced placeholder.
            let failed = refusals.iter().filter(|refusal| refusal.was_allowed && refusal.reason.is_some());
            let lists =
                [listed("Lockkeeper refused:", refused), listed("Allowed, but cut or failed:", failed)];
            lists
                .into_iter()
                .flatten()
                .chain(unreplaced(&refusals))
                .chain(advice(missing_rules(&refusals)))
                .collect()
        }
    };
    // A failed write is ignored: nobody may be reading, and the command's exit status must still be returned.
    writeln!(std::io::stderr(), "{}\nThe records: {records}", lines.join("\n")).ok();
}

fn unreplaced(refusals: &[RecentRefusal]) -> impl Iterator<Item = String> {
    let sent =
        refusals.iter().flat_map(|refusal| refusal.unreplaced.iter().map(|name| (name, &refusal.host)));
    BTreeSet::from_iter(sent).into_iter().take(MOST_LINES).map(|(name, host)| {
        format!(
            "The placeholder of {} went to {} and was not replaced. It is replaced only at the secret's hosts, over HTTPS, in a header that carries credentials.",
            printable(name),
            printable(host.as_deref().unwrap_or("-")),
        )
    })
}

fn listed<'a>(title: &str, refusals: impl Iterator<Item = &'a RecentRefusal>) -> Option<String> {
    let mut counts = BTreeMap::<_, u64>::new();
    for refusal in refusals {
        let place = match (&refusal.host, refusal.port) {
            (Some(host), Some(port)) if host.contains(':') => format!("[{host}]:{port}"),
            (Some(host), Some(port)) => format!("{host}:{port}"),
            (Some(host), None) => host.clone(),
            (None, _) if refusal.hosts.is_empty() => "-".into(),
            (None, _) => format!("{}, …", refusal.hosts.join(", ")),
        };
        // The reason for a missing rule says whom to ask. It is left out, since the advice says that better.
        let reason =
            refusal.reason.as_deref().filter(|_| !is_for_want_of_a_rule(refusal)).unwrap_or_default();
        // The reason names the card, which has gone with a run that had no server.
        let reason = if has_lost_its_card(refusal) { "it was not approved in time" } else { reason };
        let what =
            refusal.method.as_ref().filter(|method| *method != "CONNECT").map_or(place.clone(), |method| {
                format!("{method} {place}{}", refusal.path.as_deref().unwrap_or_default())
            });
        *counts.entry((what, &refusal.code, reason)).or_default() += refusal.count.unwrap_or(1);
    }
    let rows = counts.iter().take(MOST_LINES).map(|((what, code, reason), count)| {
        vec![String::new(), format!("{count}×"), printable(what), printable(code), printable(reason)]
    });
    let more = counts.len().checked_sub(MOST_LINES + 1).map(|more| format!("\n  and {} more", more + 1));
    (!counts.is_empty()).then(|| format!("{title}\n{}{}", table(rows), more.unwrap_or_default()))
}

fn has_lost_its_card(refusal: &RecentRefusal) -> bool {
    refusal.code == "approval_pending"
        && refusal.reason.as_deref().is_some_and(|reason| reason.contains("`lockkeeper approval"))
}

fn is_for_want_of_a_rule(refusal: &RecentRefusal) -> bool {
    let is_request = refusal.method.as_ref().is_some_and(|method| method != "CONNECT");
    let is_unlisted_request = refusal.code == "request_not_allowed"
        && is_request
        && refusal.reason.as_deref().is_none_or(|reason| reason.ends_with("can add one"));
    !refusal.was_allowed
        && (Denial::FOR_WANT_OF_A_RULE.contains(&refusal.code.as_str()) || is_unlisted_request)
}

fn missing_rules(refusals: &[RecentRefusal]) -> MissingRules {
    let targets = |is_chosen: fn(&RecentRefusal) -> bool| {
        let mut targets = BTreeMap::new();
        for refusal in refusals.iter().filter(|refusal| is_chosen(refusal)) {
            for host in refusal.host.iter().chain(&refusal.hosts).filter_map(|host| recorded_host(host)) {
                let target = Target { host, port: refusal.port.unwrap_or(443) };
                let rule = if matches!(target.port, 80 | 443) {
                    target.host.to_string()
                } else {
                    target.to_string()
                };
                targets.extend(
                    rule.parse().ok().and_then(|rule| narrowed(rule, refusal)).map(|rule| (rule, target)),
                );
            }
        }
        targets.into_iter().take(MOST_LINES)
    };
    let is_for_inspection =
        |refusal: &RecentRefusal| Denial::comes_of_inspection(&refusal.code, refusal.reason.as_deref());
    MissingRules {
        has_no_route: refusals.iter().any(|refusal| {
            refusal.code == "dns_failed"
                || refusal.reason.as_deref().is_some_and(|reason| reason.ends_with("connect_by: name"))
        }),
        has_unanswered: refusals.iter().any(has_lost_its_card),
        unlisted: targets(is_for_want_of_a_rule).collect(),
        inspected: targets(is_for_inspection).map(|(_, target)| target).collect(),
        foreign: targets(|refusal| refusal.code == "foreign_credential").map(|(_, target)| target).collect(),
    }
}

/// Narrows `rule` to the method and path of a request that its host's rules have refused. A rule for the whole host
/// would undo those rules.
fn narrowed(rule: Rule, refusal: &RecentRefusal) -> Option<Rule> {
    if refusal.code != "request_not_allowed" || !is_for_want_of_a_rule(refusal) {
        return Some(rule);
    }
    // The trail does not keep a part of a path that looks like a key.
    let parts =
        refusal.path.as_deref()?.split('/').map(|part| if part.contains("[redacted") { "*" } else { part });
    let path = Vec::from_iter(parts).join("/").parse().ok()?;
    Some(Rule { methods: vec![refusal.method.clone()?], paths: vec![path], ..rule })
}

/// Formats `rules` as shell words, such as ` --allow a --allow b` where `before` is `--allow `. Returns
/// `None` if there are no rules.
pub fn as_words(before: &str, rules: impl IntoIterator<Item = Rule>) -> Option<String> {
    let words: String =
        rules.into_iter().map(|rule| format!(" {before}{}", shell_word(&rule.to_string()))).collect();
    Some(words).filter(|words| !words.is_empty())
}

/// Parses the host of an audit record, in which an IPv6 address has no brackets.
pub fn recorded_host(text: &str) -> Option<Host> {
    text.parse::<std::net::IpAddr>().map(Host::from).or_else(|_| Host::parse(text)).ok()
}
