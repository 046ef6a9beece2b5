//! Reads a policy document or a plain list.

use lockkeeper_policy::{Action, Effect, Egress, Mode, NetworkAfterRead, Policy, Rule, ToolRule};
use serde_json::Value;

use crate::{
    Diagnostic, Diagnostics, Document, ListKind, Pasted, list,
    normalize::tidied,
    rules::{self, Findings},
};

/// A policy that has been read without errors.
#[derive(Debug)]
pub struct ReadPolicy {
    /// The policy, with its rules merged, sorted and in canonical form.
    pub policy: Policy,
    pub form: PolicyFormat,
    pub warnings: Vec<Diagnostic>,
    /// The rules that `policy` leaves out because other rules cover them, each with its field.
    pub redundant: Vec<(String, Rule)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PolicyFormat {
    Document,
    /// A plain list, which means `egress: {mode: allowlist, allow: LIST}`.
    List,
}

impl ReadPolicy {
    /// Replaces the rules of `egress` with lists that have already been read, and computes the warnings again.
    pub fn with_rules(mut self, allow: Pasted, deny: Pasted) -> Self {
        for (field, list) in [("egress.allow", &allow), ("egress.deny", &deny)] {
            self.redundant.extend(rules::redundant(field, &list.entries, &list.rules));
        }
        self.policy.egress.allow = allow.rules;
        self.policy.egress.deny = deny.rules;
        self.warnings = egress_warnings(&self.policy.egress)
            .into_iter()
            .map(|message| Diagnostic::in_field("egress.allow", message))
            .collect();
        self
    }

    /// Returns the policy with its redundant rules put back. A merge needs them, since the other policy may lack the
    /// rules that cover them.
    pub fn as_written(&self) -> Policy {
        let mut policy = self.policy.clone();
        for (field, rule) in &self.redundant {
            let egress = if field.starts_with("mcp.") { &mut policy.mcp.egress } else { &mut policy.egress };
            let rules = if field.ends_with("deny") { &mut egress.deny } else { &mut egress.allow };
            rules.push(rule.clone());
        }
        policy
    }
}

/// Reads a policy document or a plain list, whichever `text` is.
pub fn read_policy(text: &str) -> Result<ReadPolicy, Diagnostics> {
    let text = &tidied(text);
    let mut findings = Findings::default();
    let entries = if has_structure(text) {
        let document = Document::from_yaml(text)?;
        match &document.value {
            Value::Array(items) => {
                list::check_not_blocking(text).map(|()| list::entries_of(&document, items))?
            }
            _ => return decode(document),
        }
    } else {
        list::check_not_blocking(text)?;
        list::entries(text, ListKind::Allow, &mut findings)
    };
    let allow = findings.read(entries, ListKind::Allow);
    if allow.is_empty() {
        findings.warnings.push(Diagnostic::new(EMPTY));
    }
    let policy =
        Policy { egress: Egress { mode: Mode::Allowlist, allow, ..Egress::default() }, ..Policy::default() };
    Ok(ReadPolicy { policy, form: PolicyFormat::List, warnings: findings.finish()?, redundant: Vec::new() })
}

/// Reads a policy in YAML or JSON. A plain list is refused.
pub fn read_policy_document(text: &str) -> Result<ReadPolicy, Diagnostics> {
    decode(Document::from_yaml(text)?)
}

/// Reads a policy that a program has put together. Its problems name fields, not lines.
pub fn read_policy_value(value: Value) -> Result<ReadPolicy, Diagnostics> {
    decode(value.into())
}

const EMPTY: &str = "the allowlist is empty, so everything is refused";

fn decode(mut document: Document) -> Result<ReadPolicy, Diagnostics> {
    if !document.value.is_object() {
        return Err(Diagnostic::new(
            "a policy is keys and values, such as {\"egress\": {\"mode\": \"off\"}}",
        )
        .into());
    }
    let rules = document.normalise_rules(&[
        ("egress.allow", ListKind::Allow),
        ("egress.deny", ListKind::Deny),
        ("mcp.egress.allow", ListKind::Allow),
        ("mcp.egress.deny", ListKind::Deny),
    ]);
    let (mut warnings, policy): (_, Policy) = match (rules, document.decode()) {
        (Err(first), Err(second)) => return Err(Diagnostics([first.0, second.0].concat())),
        (rules, policy) => (rules?, policy?),
    };

    warnings.extend(
        egress_warnings(&policy.egress).into_iter().map(|message| document.problem("egress.allow", message)),
    );
    let has_indexes = policy.egress.allow.iter().any(|rule| rule.packages.is_some())
        || !policy.egress.allow_lists.is_empty();
    if policy.after_private_read.network == NetworkAfterRead::Packages && !has_indexes {
        let message = "no rule names a package index, so a private session reaches nothing; add {packages, index} to egress.allow";
        warnings.push(document.problem("after_private_read.network", message));
    }
    for at in 0..policy.tools.rules.len() {
        let messages = policy.tools.rules.get(..=at).into_iter().flat_map(last_tool_rule_warnings);
        warnings.extend(messages.map(|message| document.problem(&format!("tools.rules[{at}]"), message)));
    }
    Ok(ReadPolicy { policy, form: PolicyFormat::Document, warnings, redundant: document.redundant })
}

/// Returns warnings about the ways in which the last of these tool rules does not do what it seems to.
fn last_tool_rule_warnings(rules: &[ToolRule]) -> Vec<String> {
    let Some((rule, earlier)) = rules.split_last() else { return Vec::new() };
    let mut messages = Vec::new();
    if misses_its_tool(rule) {
        messages.push("this allows no call that reaches other people; add `effect: outward`".into());
    }
    if let Some(actor) = rule.actor.as_ref().filter(|actor| actor.contains([',', ';'])) {
        messages.push(format!(
            "this names one actor, whose id is {actor:.80?}; for several, write a rule for each"
        ));
    }
    if let Some(first) = earlier.iter().find(|other| other.shadows(rule)) {
        messages.push(format!(
            "this decides nothing, since the earlier rule for {} covers all that it does",
            first.pattern
        ));
    }
    messages
}

fn misses_its_tool(rule: &ToolRule) -> bool {
    let always_outward = ["mail_send", "mail_reply", "mail_forward", "calendar_respond", "files_share"];
    let is_meant_for_outward =
        rule.recipients.is_some() || always_outward.iter().any(|tool| rule.pattern.ends_with(tool));
    rule.action == Action::Allow && rule.effect != Some(Effect::Outward) && is_meant_for_outward
}

/// Returns warnings about rules that are each valid, but that do not do what they seem to in this `egress` section.
fn egress_warnings(
    Egress { mode, allow, deny, allow_lists, report_only, unlisted, .. }: &Egress,
) -> Vec<String> {
    let is_empty = allow.is_empty() && allow_lists.is_empty();
    let of_mode = match mode {
        Mode::Off if !is_empty => {
            Some("the mode is off, so these rules allow nothing; write `mode: allowlist`")
        }
        Mode::Allowlist if *report_only => {
            Some("report_only is on, so what these rules would refuse is only recorded")
        }
        Mode::Allowlist if is_empty && unlisted.refuses() => Some(EMPTY),
        Mode::Off if !unlisted.refuses() => {
            Some("the mode is off, so nobody is asked; write `mode: allowlist`")
        }
        Mode::Open if !unlisted.refuses() => {
            Some("the mode is open, so unlisted hosts pass and nobody is asked; write `mode: allowlist`")
        }
        Mode::Open if allow.iter().any(|rule| rule.packages.is_some()) => Some(
            "the mode is open, so packages can also be fetched from other hosts, unchecked; write `mode: allowlist`",
        ),
        _ => None,
    };
    of_mode.map(str::to_owned).into_iter().chain(rules::overruled(allow, deny)).collect()
}

/// Whether `text` is YAML or JSON with keys or brackets, rather than a plain list of entries.
pub(crate) fn has_structure(text: &str) -> bool {
    const KEYS: &str = "egress limits sessions tools calls mcp alerts after_private_read mode allow deny allow_lists deny_lists report_only unlisted host methods paths min_age";
    let is_comment = |line: &str| line.starts_with('#') || list::blocking::is_adblock_comment(line);
    let lines =
        || text.split(['\r', '\n']).map(str::trim).filter(|line| !line.is_empty() && !is_comment(line));
    let Some(first) = lines().next() else { return false };
    // `[2606:2800::1]` is an address and `{host: …}` is one rule.
    let opens_list = first.strip_prefix('[').is_some_and(|rest| {
        rest.split(']').next().is_none_or(|inside| inside.parse::<std::net::Ipv6Addr>().is_err())
    });
    let opens_map = first.starts_with('{')
        && !["host", "packages", "index"]
            .iter()
            .any(|key| first.trim_start_matches(['{', ' ', '"']).starts_with(key));
    // A list may have headings such as `Python:`, or one stray `Note: …`.
    let keys: Vec<_> = lines().filter_map(key_of).collect();
    let is_heading =
        |line: &str| key_of(line).is_some_and(|key| line.trim_end().strip_suffix(':') == Some(key));
    let has_only_headings = text.split(['\r', '\n']).filter(|line| key_of(line).is_some()).all(is_heading);
    let is_ours = |key: &&str| KEYS.split(' ').any(|known| known.eq_ignore_ascii_case(key));
    opens_list
        || opens_map
        || keys.len() > 1 && !has_only_headings
        || keys.iter().any(is_ours)
        || key_of(first).is_some() && first.ends_with(['}', ']'])
}

fn key_of(line: &str) -> Option<&str> {
    let (key, rest) = line.trim_start_matches(['-', ' ']).split_once(':')?;
    let key = key.trim_matches('"');
    let is_word = !key.is_empty() && key.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_');
    (is_word && (rest.is_empty() || rest.starts_with([' ', '\t']))).then_some(key)
}

#[cfg(test)]
mod tests;
