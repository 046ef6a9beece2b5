//! Gives the console's labels for the policy's fields and values. The editors and the previews share these labels.

use lockkeeper_policy::{Action, Mode, Rule, ToolRule};
use maud::{Markup, html};
use serde::Deserialize;
use serde_json::Value;

use crate::{
    format::{code, codes, effect_in_words, mode_in_words, number, plain, text, untrusted},
    units::{self, SIZE, TIME, Units},
};

/// The values that a setting can take, each with its label.
pub(crate) type Choices = &'static [(&'static str, &'static str)];

#[derive(Clone, Copy)]
pub(crate) enum SettingKind {
    Amount(Units),
    Count,
    Choice(Choices),
    Flag,
    Mode,
    /// A list of rules or of other names.
    List,
    ToolRules,
}

const NETWORK_AFTER_READ: Choices = &[
    ("keep", "Keeps its internet access"),
    ("allowlist", "Reaches only the allowed domains"),
    ("packages", "Reaches only the package indexes"),
    ("off", "Loses the internet"),
];
const UNLISTED: Choices = &[("refuse", "Is refused"), ("ask", "Ask the session's person")];
const TOOLS_AFTER_READ: Choices =
    &[("keep", "Follow the same rules"), ("ask", "Ask wherever data could leave")];

const FIELDS: &[(&str, &str, SettingKind)] = &[
    ("egress.mode", "What may sandboxes reach?", SettingKind::Mode),
    ("egress.allow", "Allowed domains", SettingKind::List),
    ("egress.deny", "Blocked domains", SettingKind::List),
    ("egress.allow_lists", "Also allow these lists", SettingKind::List),
    ("egress.deny_lists", "Also block these lists", SettingKind::List),
    ("egress.report_only", "Only report", SettingKind::Flag),
    ("egress.unlisted", "A host that is not listed", SettingKind::Choice(UNLISTED)),
    ("egress.wait", "Hold a request for an answer", SettingKind::Amount(TIME)),
    ("limits.upload", "Largest upload", SettingKind::Amount(SIZE)),
    ("limits.download", "Largest download", SettingKind::Amount(SIZE)),
    ("limits.duration", "Longest connection", SettingKind::Amount(TIME)),
    ("limits.idle", "Close a silent connection after", SettingKind::Amount(TIME)),
    ("limits.connections", "Open connections", SettingKind::Count),
    ("limits.buffered", "Bytes held for a session", SettingKind::Amount(SIZE)),
    ("limits.session_upload", "Uploads in all", SettingKind::Amount(SIZE)),
    ("limits.session_download", "Downloads in all", SettingKind::Amount(SIZE)),
    ("limits.calls", "Calls per session", SettingKind::Count),
    ("limits.approvals", "Cards waiting per session", SettingKind::Count),
    ("limits.call_duration", "Longest call", SettingKind::Amount(TIME)),
    ("limits.file", "Largest file", SettingKind::Amount(SIZE)),
    ("limits.session_files", "Files stored per session", SettingKind::Amount(SIZE)),
    ("sessions.idle", "Rest an idle session after", SettingKind::Amount(TIME)),
    ("sessions.max_age", "End a session after", SettingKind::Amount(TIME)),
    ("tools.read_only", "Read-only", SettingKind::Flag),
    ("tools.rules", "Tool rules", SettingKind::ToolRules),
    ("calls.approve_within", "An approval card expires after", SettingKind::Amount(TIME)),
    ("calls.retention", "Keep calls' content for", SettingKind::Amount(TIME)),
    ("calls.wait", "Hold an MCP call for an answer", SettingKind::Amount(TIME)),
    ("mcp.egress.mode", "Where may MCP servers be?", SettingKind::Mode),
    ("mcp.egress.allow", "Allowed domains for MCP servers", SettingKind::List),
    ("mcp.egress.deny", "Blocked domains for MCP servers", SettingKind::List),
    ("mcp.egress.allow_lists", "Allowed lists for MCP servers", SettingKind::List),
    ("mcp.egress.deny_lists", "Blocked lists for MCP servers", SettingKind::List),
    ("mcp.egress.report_only", "Only report, for MCP servers", SettingKind::Flag),
    (
        "after_private_read.network",
        "After a private read, its sandbox",
        SettingKind::Choice(NETWORK_AFTER_READ),
    ),
    ("after_private_read.tools", "After a private read, its tools", SettingKind::Choice(TOOLS_AFTER_READ)),
    ("alerts.upload_floor", "Smallest upload that raises an alert", SettingKind::Amount(SIZE)),
    ("alerts.upload_factor", "Times the usual upload that raise an alert", SettingKind::Count),
    ("alerts.except_hosts", "Hosts whose uploads are expected", SettingKind::List),
    ("alerts.refusals", "Refusals in a minute that raise an alert", SettingKind::Count),
    ("alerts.end_session", "Alerts that end a session", SettingKind::List),
];

/// Returns the label of a field. An entry of a list gets the label of the list.
pub(crate) fn label(field: &str) -> Option<&'static str> {
    find(field).map(|(_, label, _)| *label)
}

pub(crate) fn kind(field: &str) -> Option<SettingKind> {
    find(field).map(|(.., kind)| *kind)
}

fn find(field: &str) -> Option<&'static (&'static str, &'static str, SettingKind)> {
    FIELDS.iter().find(|(name, ..)| Some(*name) == field.split('[').next())
}

/// Renders the value of a field, or one entry of a list.
pub(crate) fn value(field: &str, value: &Value) -> Markup {
    let stored = plain(value);
    match kind(field) {
        Some(SettingKind::Amount(units)) => text(units::in_words(&stored, units)),
        Some(SettingKind::Count) if let Some(count) = value.as_u64() => text(number(count)),
        Some(SettingKind::Choice(choices))
            if let Some((_, words)) = choices.iter().find(|(known, _)| *known == stored) =>
        {
            text(words)
        }
        Some(SettingKind::Flag) => text(if *value == true { "Yes" } else { "No" }),
        Some(SettingKind::Mode) if let Ok(mode) = Mode::deserialize(value) => text(mode_in_words(mode).0),
        Some(SettingKind::ToolRules) if let Ok(rule) = ToolRule::deserialize(value) => tool_rule(&rule),
        _ if value.is_object()
            && let Ok(rule) = Rule::deserialize(value) =>
        {
            code(rule)
        }
        _ => code(stored),
    }
}

pub(crate) fn action_in_words(action: Action) -> &'static str {
    match action {
        Action::Allow => "Allow",
        Action::Ask => "Ask",
        Action::Off => "Off",
    }
}

fn tool_rule(ToolRule { pattern, actor, effect, recipients, action }: &ToolRule) -> Markup {
    html! {
        (action_in_words(*action)) ": " (code(pattern))
        @if let Some(actor) = actor { ", for " (untrusted(actor)) }
        @if let Some(effect) = effect.map(|effect| effect_in_words(effect).to_lowercase()) { ", where it " (effect) }
        @if let Some(recipients) = recipients { ", to " (codes(recipients)) }
    }
}

#[cfg(test)]
mod tests {
    use lockkeeper_policy::Policy;
    use serde_json::json;

    use super::*;

    #[test]
    fn every_field_of_a_policy_has_a_label() {
        let mut fields = vec![(String::new(), json!(Policy::default()))];
        while let Some((name, value)) = fields.pop() {
            match value {
                Value::Object(inner) => {
                    fields.extend(inner.into_iter().map(|(key, value)| (format!("{name}.{key}"), value)))
                }
                _ => assert!(label(name.trim_start_matches('.')).is_some(), "{name}"),
            }
        }
    }
}
