//! Renders audit records, each as one row that expands to show all of its fields.

use lockkeeper_policy::{ApprovalKind, CallStatus, Decision, End, Kind};
use maud::{Markup, html};
use serde_json::{Map, Value};

use crate::format::{
    Tone, badge, below, bytes, code, facts, joined, link, moment, number, plain, sentence, shortened, table,
    untrusted,
};

/// The most characters of a name that the "Who" column shows. The record's fields have the whole name.
const LONGEST_NAME: usize = 40;

struct RecordFields<'a>(&'a Map<String, Value>);

pub(super) fn listed(records: &[Map<String, Value>]) -> Markup {
    let row = |record| {
        let record = RecordFields(record);
        [
            record.time(),
            record.outcome(),
            html! { details { summary { (record.subject()) } (record.fields()) } },
            record.moved("up"),
            record.moved("down"),
            record.who(),
        ]
    };
    html! { div.log { (table(["Time (UTC)", "Outcome", "What", "Sent#", "Received#", "Who"], records.iter().map(row))) } }
}

/// Turns a snake-case name into a label, such as "Policy changed" for `policy_changed`.
pub(super) fn kind_in_words(kind: &str) -> String {
    sentence(&kind.replace('_', " ")).trim_end_matches('.').to_owned()
}

impl RecordFields<'_> {
    fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name)?.as_str()
    }

    fn inner(&self, outer: &str, name: &str) -> Option<&str> {
        self.0.get(outer)?.get(name)?.as_str()
    }

    fn number(&self, name: &str) -> Option<u64> {
        self.0.get(name)?.as_u64().filter(|number| *number > 0)
    }

    fn time(&self) -> Markup {
        self.text("time").and_then(|time| time.parse().ok()).map(moment).unwrap_or_default()
    }

    fn is(&self, kind: Kind) -> bool {
        self.text("kind") == Some(kind.as_str())
    }

    fn is_traffic(&self) -> bool {
        self.text("host").or(self.text("tool")).is_some()
    }

    fn outcome(&self) -> Markup {
        let end = self.text("end").and_then(|end| end.parse().ok());
        let was_answered = self.number("status").is_some();
        let (tone, words) = match (self.text("outcome").and_then(|outcome| outcome.parse().ok()), end) {
            _ if self.text("code") == Some("approval_pending") => (Tone::Wary, "Held"),
            _ if self.text("decision") == Some(Decision::Deny.as_str()) => (Tone::Bad, "Refused"),
            _ if !self.is_traffic() => (Tone::Plain, "Event"),
            (Some(CallStatus::PendingApproval), _) => (Tone::Wary, "Asked"),
            (Some(CallStatus::Approved), _) => (Tone::Good, "Approved"),
            (Some(CallStatus::Running), _) => (Tone::Plain, "Sending"),
            (Some(CallStatus::Unknown), _) => (Tone::Wary, "Unknown"),
            (Some(CallStatus::Failed), _) => (Tone::Wary, "Failed"),
            (_, Some(End::Cut)) => (Tone::Bad, "Cut"),
            (_, Some(End::ClientClosed)) if self.text("code") == Some("bad_request") => {
                (Tone::Wary, "Given up")
            }
            (_, Some(End::OriginFailed)) if was_answered => (Tone::Wary, "Broke off"),
            (_, Some(End::OriginFailed)) => (Tone::Wary, "Failed"),
            _ if self.is(Kind::Uploading) => (Tone::Plain, "Sending"),
            _ if self.0.get("report_only") == Some(&true.into()) => (Tone::Wary, "Reported"),
            _ if self.is(Kind::TunnelOpened) || self.is(Kind::RequestOpened) => (Tone::Plain, "Opened"),
            _ if self.text("code").is_none() => (Tone::Good, "Allowed"),
            _ if was_answered => (Tone::Wary, "Delivered"),
            _ => (Tone::Wary, "Failed"),
        };
        badge(tone, words)
    }

    /// Renders the bytes moved in one direction. The record of an upload in progress shows only the new bytes, and the
    /// closing record shows the total.
    fn moved(&self, direction: &str) -> Markup {
        html! {
            @if self.is(Kind::Uploading) {
                @if let Some(more) = self.number(&format!("noted_{direction}")) { "+" (bytes(more)) }
            } @else if let Some(all) = self.number(&format!("bytes_{direction}")) { (bytes(all)) }
        }
    }

    fn subject(&self) -> Markup {
        let kind = self.text("kind").unwrap_or_default();
        let place = self.text("host").map(|host| {
            let port =
                self.number("port").filter(|port| ![80, 443].contains(port)).map(|port| format!(":{port}"));
            format!(
                "{host}{}{}",
                port.unwrap_or_default(),
                shortened(self.text("path").unwrap_or_default(), 80)
            )
        });
        let named =
            ["name", "tool", "version", "kind"].into_iter().find_map(|name| self.inner("detail", name));
        let thing = self
            .text("tool")
            .filter(|tool| tool.parse::<ApprovalKind>().is_err())
            .or(place.as_deref())
            .or(named)
            .or(self.text("connector"));
        let hosts = self.0.get("hosts").and_then(Value::as_array).filter(|_| place.is_none());
        html! {
            @match self.text("method") {
                Some(method) if self.is(Kind::Request) => (untrusted(method)),
                _ => (kind_in_words(kind)),
            }
            @if let Some(thing) = thing { " " (code(thing)) }
            @if let Some(hosts) = hosts {
                " " (code(joined(hosts.iter().map(plain)))) @if hosts.len() > 1 { " and perhaps others, together" }
            }
            span.hint {
                @if let Some(count) = self.number("count").filter(|count| *count > 1) { " × " (number(count)) }
                @if let Some(code) = self.text("code").filter(|code| *code != kind) { " · " (untrusted(code)) }
            }
        }
    }

    fn who(&self) -> Markup {
        let author = ["name", "id", "kind"].into_iter().find_map(|name| self.inner("by", name));
        match (self.inner("actor", "id"), self.text("session"), author) {
            (Some(actor), Some(session), None) => {
                link(&below("/sessions", session), &shortened(actor, LONGEST_NAME))
            }
            (actor, _, author) => {
                author.or(actor).map(|name| untrusted(&shortened(name, LONGEST_NAME))).unwrap_or_default()
            }
        }
    }

    fn fields(&self) -> Markup {
        let shown = |name: &str, value: &Value| match value {
            Value::Null => Markup::default(),
            Value::String(id) if name == "session" => link(&below("/sessions", id), id),
            Value::Object(inner) => {
                html! { @for (name, value) in inner { div { (untrusted(&format!("{name}: {}", plain(value)))) } } }
            }
            value => untrusted(&plain(value)),
        };
        facts(self.0.iter().map(|(name, value)| (name.as_str(), shown(name, value))))
    }
}
