//! Records of the trail, each as one line that opens to all of its fields.

use maud::{Markup, html};
use serde_json::{Map, Value};

use crate::console::show::{
    Tone, badge, below, bytes, code, facts, link, moment, plain, sentence, table, untrusted,
};

struct Record<'a>(&'a Map<String, Value>);

pub(super) fn listed(records: &[Map<String, Value>]) -> Markup {
    let row = |record| {
        let record = Record(record);
        [
            record.time(),
            record.outcome(),
            html! { details { summary { (record.subject()) } (record.fields()) } },
            record.who(),
        ]
    };
    html! { div.log { (table(["Time (UTC)", "Outcome", "What", "Who"], records.iter().map(row))) } }
}

/// Such as "Policy changed".
pub(super) fn kind_in_words(kind: &str) -> String {
    sentence(&kind.replace('_', " ")).trim_end_matches('.').to_owned()
}

impl Record<'_> {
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

    fn outcome(&self) -> Markup {
        let is_traffic = self.text("host").or(self.text("tool")).is_some();
        match (self.text("decision"), self.text("outcome"), self.text("code")) {
            (Some("deny"), ..) => badge(Tone::Bad, "Refused"),
            (_, Some("pending_approval"), _) => badge(Tone::Wary, "Asked"),
            (_, Some("running"), _) => badge(Tone::Plain, "Sending"),
            (_, Some("unknown"), _) => badge(Tone::Wary, "Unknown"),
            _ if self.0.get("report_only") == Some(&true.into()) => badge(Tone::Wary, "Reported"),
            _ if self.text("end") == Some("cut") => badge(Tone::Bad, "Cut"),
            (.., Some(_)) if is_traffic => badge(Tone::Wary, "Failed"),
            _ if is_traffic => badge(Tone::Good, "Allowed"),
            _ => badge(Tone::Plain, "Event"),
        }
    }

    fn subject(&self) -> Markup {
        let kind = self.text("kind").unwrap_or_default();
        let place = self.text("host").map(|host| {
            let port =
                self.number("port").filter(|port| ![80, 443].contains(port)).map(|port| format!(":{port}"));
            let path = String::from_iter(self.text("path").unwrap_or_default().chars().take(80));
            format!("{host}{}{path}", port.unwrap_or_default())
        });
        let named =
            ["name", "tool", "version", "kind"].into_iter().find_map(|name| self.inner("detail", name));
        let thing = self.text("tool").or(place.as_deref()).or(named).or(self.text("connector"));
        html! {
            @match self.text("method") {
                Some(method) if kind == "request" => (untrusted(method)),
                _ => (kind_in_words(kind)),
            }
            @if let Some(thing) = thing { " " (code(thing)) }
            span.hint {
                @if let Some(count) = self.number("count").filter(|count| *count > 1) { " × " (count) }
                @if let Some(code) = self.text("code").filter(|code| *code != kind) { " · " (untrusted(code)) }
                @else if let Some(sent) = self.number("bytes_up") { " · sent " (bytes(sent)) }
            }
        }
    }

    fn who(&self) -> Markup {
        let author = ["name", "id", "kind"].into_iter().find_map(|name| self.inner("by", name));
        match (self.inner("actor", "id"), self.text("session"), author) {
            (Some(actor), Some(session), None) => link(&below("/sessions", session), actor),
            (actor, _, author) => author.or(actor).map(untrusted).unwrap_or_default(),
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
