//! Reads a policy document or a plain list.

use lockkeeper_policy::{Egress, Mode, Policy};
use serde_json::Value;

use crate::{Document, ListKind, Problem, Problems, list, rules::Findings};

#[derive(Debug)]
pub struct ReadPolicy {
    /// With its rules merged, sorted and in canonical form.
    pub policy: Policy,
    pub form: Form,
    pub warnings: Vec<Problem>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Form {
    Document,
    /// It means `egress: {mode: allowlist, allow: LIST}`.
    List,
}

/// Reads either form.
pub fn read_policy(text: &str) -> Result<ReadPolicy, Problems> {
    let text = text.trim_start_matches('\u{feff}');
    let mut findings = Findings::default();
    let entries = if has_structure(text) {
        let document = Document::from_yaml(text)?;
        match &document.value {
            Value::Array(items) => list::entries_of(&document, items),
            _ => return decode(document),
        }
    } else {
        list::entries(text, &mut findings)
    };
    let allow = findings.read(entries, ListKind::Allow);
    if allow.is_empty() {
        findings.warnings.push(Problem::new(EMPTY));
    }
    let policy =
        Policy { egress: Egress { mode: Mode::Allowlist, allow, ..Egress::default() }, ..Policy::default() };
    Ok(ReadPolicy { policy, form: Form::List, warnings: findings.finish()? })
}

/// Reads YAML or JSON, and no plain list.
pub fn read_policy_document(text: &str) -> Result<ReadPolicy, Problems> {
    decode(Document::from_yaml(text)?)
}

const EMPTY: &str = "the allowlist is empty, so everything is refused";

fn decode(mut document: Document) -> Result<ReadPolicy, Problems> {
    if !document.value.is_object() {
        return Err(
            Problem::new("a policy is keys and values, such as {\"egress\": {\"mode\": \"open\"}}").into()
        );
    }
    let rules = document.normalise_rules(&[
        ("egress.allow", ListKind::Allow),
        ("egress.deny", ListKind::Deny),
        ("mcp.egress.allow", ListKind::Allow),
        ("mcp.egress.deny", ListKind::Deny),
    ]);
    let (mut warnings, policy): (_, Policy) = match (rules, document.decode()) {
        (Err(first), Err(second)) => return Err(Problems([first.0, second.0].concat())),
        (rules, policy) => (rules?, policy?),
    };

    let Egress { mode, allow, .. } = &policy.egress;
    let doubt = match mode {
        Mode::Off if !allow.is_empty() => {
            Some("the mode is off, so these rules allow nothing; write `mode: allowlist`")
        }
        Mode::Allowlist if allow.is_empty() => Some(EMPTY),
        Mode::Open if allow.iter().any(|rule| rule.is_restricted()) => {
            Some("the mode is open, so methods and paths restrict nothing")
        }
        _ => None,
    };
    warnings.extend(doubt.map(|message| document.problem("egress.allow", message)));
    Ok(ReadPolicy { policy, form: Form::Document, warnings })
}

/// Whether this is YAML or JSON with keys or brackets, as against a list of entries.
fn has_structure(text: &str) -> bool {
    const SECTIONS: [&str; 6] = ["egress", "limits", "sessions", "tools", "mcp", "after_private_read"];
    let mut lines = text.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    let Some(first) = lines.next() else { return false };
    // `[2606:2800::1]` is an address and `{host: …}` is one rule.
    let opens_list = first.strip_prefix('[').is_some_and(|rest| {
        rest.split(']').next().is_none_or(|inside| inside.parse::<std::net::Ipv6Addr>().is_err())
    });
    let opens_map = first.starts_with('{') && !first.trim_start_matches(['{', ' ', '"']).starts_with("host");
    // A lone `Domains:` above a list is its title.
    let is_title = first.strip_suffix(':').is_some_and(|key| !SECTIONS.contains(&key));
    opens_list || opens_map || has_key(first) && !is_title || lines.any(has_key)
}

fn has_key(line: &str) -> bool {
    line.trim_start_matches(['-', ' ']).split_once(':').is_some_and(|(key, rest)| {
        key.trim_matches('"').bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'_')
            && !key.is_empty()
            && (rest.is_empty() || rest.starts_with([' ', '\t']))
    })
}

#[cfg(test)]
mod tests;
