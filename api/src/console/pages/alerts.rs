//! Alerts, with their evidence.

use axum::{
    response::Response,
    routing::{get, post},
};
use lockkeeper_control::{Admin, AlertState, Auditor, NewAcknowledgement};
use lockkeeper_policy::{Alert, AlertKind, Evidence, SessionId, Severity};
use maud::{Markup, html};

use super::records::kind_in_words;
use crate::{
    console::{
        Routes,
        show::{
            Tone, address, badge, below, count, empty, facts, joined, link, relative, sentence, table,
            untrusted,
        },
        visit::{By, Visit, onward},
    },
    extract::Path,
    problem::Result,
};

pub(super) fn routes() -> Routes {
    Routes::new().route("/alerts", get(list)).route("/alerts/{id}", post(acknowledge))
}

async fn list(By(auditor, visit): By<Auditor>) -> Result<Response> {
    let is_open = visit.form.text("state") != "acknowledged";
    let state = if is_open { AlertState::Open } else { AlertState::Acknowledged };
    let page = visit.control().alerts(&auditor, Some(state), &visit.paging(25)).await?;
    let body = html! {
        nav.actions.tabs aria-label="State" {
            a.button href="/alerts" aria-current=[is_open.then_some("true")] { "Open" }
            a.button href="/alerts?state=acknowledged" aria-current=[(!is_open).then_some("true")] { "Acknowledged" }
        }
        @if page.items.is_empty() {
            (empty("No alerts here", html! {
                "Lockkeeper watches for unusual uploads, bursts of refusals, echoed secrets and changed tools."
                @if visit.acting_as::<Admin>().is_some() { " " (link("/webhooks", "Add a webhook")) " to be told at once." }
            }))
        }
        @for alert in &page.items { (in_full(&visit, alert)) }
        (visit.pager(page.next.as_deref(), "Older"))
    };
    Ok(visit.screen("Alerts", body))
}

async fn acknowledge(By(admin, visit): By<Admin>, Path(id): Path<String>) -> Result<Response> {
    let note = visit.form.given("note").map(Into::into);
    visit.control().acknowledge(&admin, &id, NewAcknowledgement { note }).await?;
    Ok(onward("/alerts", "acknowledged"))
}

pub(super) fn in_brief(alerts: &[Alert]) -> Markup {
    let row = |alert: &Alert| {
        [
            severity(alert.severity),
            link(&format!("/alerts#{}", alert.id), &sentence(&alert.summary)),
            relative(alert.last_at),
        ]
    };
    table(["Severity", "What", "Last"], alerts.iter().map(row))
}

fn in_full(visit: &Visit, alert: &Alert) -> Markup {
    let (Evidence { actors, sessions, hosts, ended_sessions, .. }, is_admin) =
        (&alert.evidence, visit.acting_as::<Admin>().is_some());
    let timelines = |sessions: &[SessionId]| html! { @for id in sessions { (link(&below("/sessions", id), id.as_str())) " " } };
    let note = html! {
        div.field { label for={ "note-" (alert.id) } { "What did you find?" } input id={ "note-" (alert.id) } name="note" maxlength="250"; }
        button { "Acknowledge" }
    };
    html! {
        section id=(alert.id) {
            h2 { (kind_in_words(alert.kind.as_str())) " " (severity(alert.severity)) }
            p { (untrusted(&sentence(&alert.summary))) }
            (facts([
                ("When", html! { (relative(alert.last_at)) @if alert.count > 1 { ", " (count(alert.count, "times")) ", first " (relative(alert.first_at)) } }),
                ("Actors", html! { @if !actors.is_empty() { (untrusted(&joined(actors))) } }),
                ("Sessions", timelines(sessions)),
                ("Ended for it", timelines(ended_sessions)),
                ("Hosts", html! { @for host in hosts { (link(&address("/audit", [("host", host.as_str())]), host)) " " } }),
                ("Next", html! { @if is_admin && alert.kind == AlertKind::ToolChanged { (link("/connectors", "Review the tool")) } }),
                ("Acknowledged", html! { @if let Some(done) = &alert.acknowledged {
                    "By " (untrusted(done.by.name())) ", " (relative(done.at)) @if let Some(note) = &done.note { ": " (untrusted(note)) }
                } }),
            ]))
            @if is_admin && alert.acknowledged.is_none() { (visit.form.post(&below("/alerts", &alert.id), note)) }
        }
    }
}

fn severity(severity: Severity) -> Markup {
    match severity {
        Severity::Low => badge(Tone::Plain, "Low"),
        Severity::Medium => badge(Tone::Wary, "Medium"),
        Severity::High => badge(Tone::Bad, "High"),
    }
}
