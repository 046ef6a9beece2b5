//! What was refused, said once the command has ended.

use std::{collections::BTreeMap, io::Write};

use lockkeeper_policy::{Host, Rule, Target};
use lockkeeper_proxy::Refusal;

use crate::cli::output::{printable, table};

const MOST_LINES: usize = 20;
/// The refusals that are for want of a rule.
const UNLISTED: [&str; 3] = ["host_not_allowed", "port_not_allowed", "internet_off"];

/// A rule that might have let a refused target through.
pub struct Wanted {
    pub rule: Rule,
    pub target: Target,
}

/// It is silent if nothing was refused. `advice` says what to do with the rules that are wanted.
pub fn print(
    refusals: Option<Vec<Refusal>>,
    advice: impl FnOnce(Vec<Wanted>) -> Option<String>,
    records: &str,
) {
    let text = match refusals {
        None => "Lockkeeper cannot tell what it refused, if anything.".to_owned(),
        Some(refusals) if refusals.is_empty() => return,
        Some(refusals) => [Some(listed(&refusals)), advice(wanted(&refusals))]
            .into_iter()
            .flatten()
            .collect::<Vec<_>>()
            .join("\n"),
    };
    // Nobody may be reading, and the command's status still counts.
    writeln!(std::io::stderr(), "{text}\nThe records: {records}").ok();
}

fn listed(refusals: &[Refusal]) -> String {
    let mut counts = BTreeMap::<_, u64>::new();
    for refusal in refusals {
        let place = match (&refusal.host, refusal.port) {
            (Some(host), Some(port)) if host.contains(':') => format!("[{host}]:{port}"),
            (Some(host), Some(port)) => format!("{host}:{port}"),
            (Some(host), None) => host.clone(),
            (None, _) if refusal.hosts.is_empty() => "-".into(),
            (None, _) => format!("{}, …", refusal.hosts.join(", ")),
        };
        // Those reasons say whom to ask, and the advice says that better.
        let reason =
            refusal.reason.as_deref().filter(|_| !is_for_want_of_a_rule(refusal)).unwrap_or_default();
        let what = refusal
            .method
            .as_ref()
            .filter(|method| *method != "CONNECT")
            .map_or(place.clone(), |method| format!("{method} {place}"));
        *counts.entry((what, &refusal.code, reason)).or_default() += refusal.count.unwrap_or(1);
    }
    let rows = counts.iter().take(MOST_LINES).map(|((what, code, reason), count)| {
        vec![String::new(), format!("{count}×"), printable(what), printable(code), printable(reason)]
    });
    let more = counts.len().checked_sub(MOST_LINES + 1).map(|more| format!("\n  and {} more", more + 1));
    format!("Lockkeeper refused:\n{}{}", table(rows), more.unwrap_or_default())
}

fn is_for_want_of_a_rule(refusal: &Refusal) -> bool {
    let is_request = refusal.method.as_ref().is_some_and(|method| method != "CONNECT");
    UNLISTED.contains(&refusal.code.as_str()) || refusal.code == "request_not_allowed" && is_request
}

fn wanted(refusals: &[Refusal]) -> Vec<Wanted> {
    let mut wanted = BTreeMap::new();
    for refusal in refusals.iter().filter(|refusal| is_for_want_of_a_rule(refusal)) {
        for host in refusal.host.iter().chain(&refusal.hosts).filter_map(|host| recorded_host(host)) {
            let target = Target { host, port: refusal.port.unwrap_or(443) };
            let rule =
                if matches!(target.port, 80 | 443) { target.host.to_string() } else { target.to_string() };
            wanted.extend(rule.parse::<Rule>().ok().map(|rule| (rule, target)));
        }
    }
    wanted.into_iter().take(MOST_LINES).map(|(rule, target)| Wanted { rule, target }).collect()
}

/// A record has an IPv6 address without its brackets.
pub fn recorded_host(text: &str) -> Option<Host> {
    text.parse::<std::net::IpAddr>().map(Host::from).or_else(|_| Host::parse(text)).ok()
}
