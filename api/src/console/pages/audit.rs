//! The audit log. Its filters are the API's, and stand in the address.

use axum::{response::Response, routing::get};
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use lockkeeper_control::Auditor;
use lockkeeper_policy::Kind;
use maud::{Markup, html};
use serde::de::DeserializeOwned;

use super::records::{self, kind_in_words};
use crate::{
    console::{
        Routes,
        form::Form,
        show::{address, empty, link},
        visit::By,
    },
    problem::Result,
    routes::audit::{self, Filtered, RecordPage},
};

const RARE: [&str; 6] = ["session", "tool", "code", "call", "label", "kind"];
const USUAL: [&str; 5] = ["host", "actor", "decision", "since", "until"];

pub(super) fn routes() -> Routes {
    Routes::new().route("/audit", get(show)).route("/audit/export", get(export))
}

async fn show(By(auditor, mut visit): By<Auditor>) -> Result<Response> {
    let reader = visit.control().reader(auditor);
    let found =
        async { audit::search(&reader, filtered(&visit.form, &["cursor", "order", "limit"])?).await }.await;
    let found = visit.form.unless_refused(found);
    let form = &visit.form;
    let filters =
        Vec::from_iter(USUAL.into_iter().chain(RARE).filter_map(|name| Some((name, form.given(name)?))));
    let export = |format| address("/audit/export", filters.iter().copied().chain([("format", format)]));
    let body = html! {
        section { form method="get" action="/audit" {
            (filter_fields(form))
            div.actions {
                button.primary { "Search" }
                @if !filters.is_empty() { (link("/audit", "Clear")) }
            }
        } }
        @if let Some(RecordPage { mut items, next, .. }) = found {
            // Reading the log leaves a record, which would soon be most of what a reviewer reads.
            @let () = items.retain(|record| form.given("kind").is_some() || record.get("kind") != Some(&Kind::TrailRead.as_str().into()));
            @if items.is_empty() && next.is_none() {
                (empty("No record matches", html! { "Take a filter away, or widen the time." }))
            } @else {
                div.actions {
                    a.button href=(export("jsonl")) { "Export as JSON Lines" }
                    a.button href=(export("csv")) { "Export as CSV" }
                    span.hint { "All that matches. For signed evidence, see " (link("/evidence", "Verify and export")) "." }
                }
                section {
                    (records::listed(&items))
                    @if form.given("kind").is_none() { p.hint { (link("/audit?kind=trail_read", "Reads of this log")) " are listed apart." } }
                }
            }
            (visit.pager(next.as_deref(), "Older"))
        }
    };
    Ok(visit.screen("Audit log", body))
}

async fn export(By(auditor, visit): By<Auditor>) -> Result<Response> {
    audit::export(visit.control(), auditor, filtered(&visit.form, &["format"])?).await
}

fn filter_fields(form: &Form) -> Markup {
    let kinds = Vec::from_iter(Kind::ALL.iter().map(|kind| (kind.as_str(), kind_in_words(kind.as_str()))));
    let kinds = Vec::from_iter(
        [("", "Any")].into_iter().chain(kinds.iter().map(|(kind, words)| (*kind, words.as_str()))),
    );
    html! {
        div.columns.small.filters {
            (form.input("host", "Host", ""))
            (form.input("actor", "Actor", ""))
            (form.select("decision", "Decision", "", &[("", "Any"), ("deny", "Refused"), ("allow", "Allowed")]))
            (time_fields(form))
        }
        details open[RARE.iter().any(|name| form.given(name).is_some())] {
            summary { "More filters" }
            div.columns.small {
                (form.input("session", "Session", ""))
                (form.input("tool", "Tool", ""))
                (form.input("code", "Code", "Such as host_not_allowed"))
                (form.input("call", "Call", ""))
                (form.input("label", "Label", "KEY=VALUE"))
                (form.select("kind", "Kind", "", &kinds))
            }
        }
    }
}

pub(super) fn time_fields(form: &Form) -> Markup {
    html! {
        @for (name, label) in [("since", "From (UTC)"), ("until", "Before (UTC)")] {
            div.field {
                label for=(name) { (label) }
                input id=(name) name=(name) type="datetime-local" step="1"
                    value=[read_time(form.text(name)).map(|time| time.strftime("%Y-%m-%dT%H:%M:%S"))];
            }
        }
    }
}

/// The form's filters and the `others` of its fields, as the API reads them.
fn filtered<T: DeserializeOwned>(form: &Form, others: &[&str]) -> Result<Filtered<T>> {
    let value = |name: &str, text: &str| match read_time(text) {
        Some(time) if ["since", "until"].contains(&name) => time.to_string(),
        _ => text.to_owned(),
    };
    let given = USUAL
        .iter()
        .chain(&RARE)
        .chain(others)
        .filter_map(|name| Some((name, value(name, form.given(name)?))));
    Filtered::read(&url::form_urlencoded::Serializer::new(String::new()).extend_pairs(given).finish())
}

/// A browser's time field has no zone.
fn read_time(text: &str) -> Option<Timestamp> {
    text.parse().ok().or_else(|| TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok())
}
