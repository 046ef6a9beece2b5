//! Searches and exports the audit log. The filters are the same as the API's, and are kept in the URL.

use axum::{response::Response, routing::get};
use jiff::{Timestamp, civil::DateTime, tz::TimeZone};
use lockkeeper_api::{
    problem::Result,
    routes::audit::{self, Filtered, RecordPage},
};
use lockkeeper_audit::RecordSearch;
use lockkeeper_control::Auditor;
use lockkeeper_policy::Kind;
use maud::{Markup, html};
use serde::de::DeserializeOwned;

use super::{
    records::{self, kind_in_words},
    totals,
};
use crate::{
    PageRoutes,
    context::SignedInAs,
    form::PageForm,
    format::{address, empty, link},
};

const RARE: [&str; 8] = ["session", "tool", "code", "call", "package", "version", "label", "kind"];
const USUAL: [&str; 5] = ["host", "actor", "decision", "since", "until"];

/// The parameter that makes an export leave out the same records as the list does.
const AS_LISTED: &str = "as_listed";

pub(super) fn routes() -> PageRoutes {
    PageRoutes::new().route("/audit", get(show)).route("/audit/export", get(export))
}

async fn show(SignedInAs(auditor, mut cx): SignedInAs<Auditor>) -> Result<Response> {
    let reader = cx.control().audit.reader(auditor);
    let found =
        async { audit::search(&reader, listed(&cx.form, &["cursor", "order", "limit"])?).await }.await;
    let found = cx.form.unless_refused(found);
    let form = &cx.form;
    let export =
        |format| address("/audit/export", filters(form).chain([("format", format), (AS_LISTED, "true")]));
    let body = html! {
        (filter_form(form, "/audit"))
        @if let Some(RecordPage { items, next, complete, .. }) = found {
            @if !complete { (totals::uncounted()) }
            @if items.is_empty() && next.is_none() {
                (empty("No record matches", html! { "Take a filter away, or widen the time." }))
            } @else {
                div.actions {
                    a.button href=(address("/audit/totals", filters(form))) { "Totals by host" }
                    a.button href=(export("unsigned")) { "Export as JSON Lines" }
                    a.button href=(export("csv")) { "Export as CSV" }
                    span.hint { "Exactly what matches, unsigned. For signed evidence, see " (link("/evidence", "Verify and export")) "." }
                }
                section {
                    (records::listed(&items))
                    @if form.given("kind").is_none() { p.hint { (link("/audit?kind=trail_read", "Reads of this log")) " are listed apart." } }
                }
            }
            (cx.pager(next.as_deref(), "Older"))
        }
    };
    Ok(cx.screen("Audit log", body))
}

async fn export(SignedInAs(auditor, cx): SignedInAs<Auditor>) -> Result<Response> {
    let form = &cx.form;
    let query =
        if form.given(AS_LISTED).is_some() { listed(form, &["format"]) } else { filtered(form, &["format"]) };
    audit::export(cx.control(), auditor, query?).await
}

/// Returns the name and value of each filter that is in use.
pub(super) fn filters(form: &PageForm) -> impl Iterator<Item = (&str, &str)> {
    USUAL.into_iter().chain(RARE).filter_map(|name| Some((name, form.given(name)?)))
}

pub(super) fn filter_form(form: &PageForm, path: &str) -> Markup {
    html! {
        section { form method="get" action=(path) {
            (filter_fields(form))
            div.actions {
                button.primary { "Search" }
                @if filters(form).next().is_some() { (link(path, "Clear")) }
            }
        } }
    }
}

fn filter_fields(form: &PageForm) -> Markup {
    let kinds = Vec::from_iter(Kind::ALL.iter().map(|kind| (kind.as_str(), kind_in_words(kind.as_str()))));
    let kinds = Vec::from_iter(
        [("", "Any")].into_iter().chain(kinds.iter().map(|(kind, words)| (*kind, words.as_str()))),
    );
    html! {
        div.columns.small.filters {
            (form.input("host", "Host", "With a port, or without"))
            (form.input("actor", "Actor", "Or who made a change"))
            (form.select("decision", "Decision", "", &[("", "Any"), ("deny", "Refused"), ("allow", "Allowed")]))
            (time_fields(form))
        }
        details open[form.uses(&RARE)] {
            summary { "More filters" }
            div.columns.small {
                (form.input("session", "Session", ""))
                (form.input("tool", "Tool", ""))
                (form.input("code", "Code", "Such as host_not_allowed"))
                (form.input("call", "Call", ""))
                (form.input("package", "Package", ""))
                (form.input("version", "Version", "Of that package"))
                (form.input("label", "Label", "KEY=VALUE"))
                (form.select("kind", "Kind", "", &kinds))
            }
        }
    }
}

pub(super) fn time_fields(form: &PageForm) -> Markup {
    html! {
        @for (name, label) in [("since", "From (UTC)"), ("until", "Before (UTC)")] {
            div.field {
                label for=(name) { (label) }
                input id=(name) name=(name) type="datetime-local" step="1"
                    value=[read_time(form.text(name)).map(|time| time.strftime("%Y-%m-%dT%H:%M:%S"))]
                    aria-invalid=[form.invalid(name)] autofocus[form.mistakes.introduce(name, label)];
                (form.mistakes.beside(name))
            }
        }
    }
}

/// Builds the search for the list, which leaves out `trail_read` records unless the form asks for that kind. Each read
/// of the log leaves such a record, and they would soon be most of what a reviewer sees.
fn listed<T: DeserializeOwned>(form: &PageForm, others: &[&str]) -> Result<Filtered<T>> {
    let Filtered(search, rest) = filtered(form, others)?;
    Ok(Filtered(
        RecordSearch { except_kind: search.kind.is_none().then_some(Kind::TrailRead), ..search },
        rest,
    ))
}

/// Parses the form's filters, and the fields named in `others`, as the API would parse them.
pub(super) fn filtered<T: DeserializeOwned>(form: &PageForm, others: &[&str]) -> Result<Filtered<T>> {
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

/// Parses a time. A browser's time field has no zone, so a time without a zone is taken as UTC.
fn read_time(text: &str) -> Option<Timestamp> {
    text.parse().ok().or_else(|| TimeZone::UTC.to_timestamp(text.parse::<DateTime>().ok()?).ok())
}
