//! Lists and ends sessions, and shows everything that one session did.

use axum::{
    response::Response,
    routing::{get, post},
};
use lockkeeper_api::{
    extract::{Path, invalid},
    problem::Result,
};
use lockkeeper_audit::{Order, RecordSearch};
use lockkeeper_control::{Auditor, Error, SessionManager, SessionView, TotalsPage};
use lockkeeper_policy::SessionState;
use lockkeeper_store::{Dimension, Totals};
use maud::{Markup, html};
use serde_json::json;

use super::{first, packages, records, totals};
use crate::{
    PageRoutes,
    context::{PageContext, SignedInAs, onward},
    format::{
        Tone, address, badge, below, bytes, code, codes, count, empty, facts, link, number, relative,
        section, shortened, table, text, untrusted,
    },
};

const MOST_HOSTS: u32 = 500;

pub(super) fn routes() -> PageRoutes {
    PageRoutes::new()
        .route("/sessions", get(list))
        .route("/sessions/{id}", get(timeline))
        .route("/sessions/{id}/end", post(end))
}

async fn list(SignedInAs(overseer, cx): SignedInAs<SessionManager>) -> Result<Response> {
    let chosen = cx.form.text("state").parse().unwrap_or(SessionState::Active);
    let page = cx.control().sessions.sessions(&overseer, Some(chosen), &cx.paging(50)).await?;
    let body = html! {
        nav.actions.tabs aria-label="State" { @for state in SessionState::ALL {
            a.button href=(address("/sessions", [("state", state.as_str())])) aria-current=[(*state == chosen).then_some("true")] {
                (in_words(*state).1)
            }
        } }
        section { (listed(&cx, &page.items)) }
        (cx.pager(page.next.as_deref(), "Older"))
    };
    Ok(cx.screen("Sessions", body))
}

pub(super) fn listed(cx: &PageContext, sessions: &[SessionView]) -> Markup {
    if sessions.is_empty() {
        return empty(
            "No sessions here",
            html! {
                "Your platform opens one for each piece of work. To try one, run " code { "lockkeeper session create" } "."
            },
        );
    }
    let row = |session: &SessionView| {
        let used = &session.usage.used;
        [
            html! {
                (link(&below("/sessions", &session.id), &session.spec.actor.id)) " " span.hint { (session.spec.actor.kind) }
                @if session.spec.private { " " (badge(Tone::Wary, "Private data")) }
                div.hint {
                    (untrusted(session.id.as_str()))
                    @for (key, value) in session.spec.labels.iter() { " · " (untrusted(&shortened(&format!("{key}={value}"), 60))) }
                }
            },
            relative(session.active_at),
            text(number(used.requests)),
            text(number(used.calls)),
            text(bytes(used.bytes_up)),
            text(bytes(used.bytes_down)),
            end_button(cx, session),
        ]
    };
    table(["Actor", "Last active", "Requests#", "Calls#", "Sent#", "Received#", ""], sessions.iter().map(row))
}

/// Shows one session's records. The audit trail outlives the session, and is all that an auditor may read about it.
async fn timeline(SignedInAs(auditor, cx): SignedInAs<Auditor>, Path(id): Path<String>) -> Result<Response> {
    let session = match cx.acting_as::<SessionManager>() {
        Some(overseer) => match cx.control().sessions.session(&overseer, &id).await {
            Err(Error::NotFound(_)) => None,
            found => Some(found?),
        },
        None => None,
    };
    let after = cx.form.given("cursor").map(str::parse).transpose().map_err(invalid)?;
    let search = RecordSearch {
        session: Some(id.clone()),
        order: Order::Oldest,
        after,
        limit: 200,
        ..RecordSearch::default()
    };
    let reader = cx.control().audit.reader(auditor);
    let found = reader.search(&search).await?;
    if session.is_none() && found.records.is_empty() && found.next.is_none() && search.after.is_none() {
        return Err(Error::NotFound("session").into());
    }
    let by_host = match search.after {
        None => Some(reader.totals(Dimension::Host, &search, &first(MOST_HOSTS)).await?),
        Some(_) => None,
    };
    let fetched = if search.after.is_none() {
        Some(reader.packages(&RecordSearch { order: Order::Newest, ..search.clone() }).await?)
    } else {
        None
    };
    let body = html! {
        p.lead { (code(&id)) }
        @if let Some(by_host) = &by_host { (section("What it sent, and where", sent(&id, by_host))) }
        @if let Some(fetched) = &fetched { (packages::of_session(&id, fetched)) }
        @if let Some(session) = &session { section { (about(session)) (end_button(&cx, session)) } }
        (section("Timeline", html! {
            p.hint { "Network and tools together, oldest first. " (link(&address("/audit", [("session", id.as_str())]), "Filter or export it")) "." }
            (records::listed(&found.records))
        }))
        (cx.pager(found.next.map(|next| next.to_string()).as_deref(), "Later"))
    };
    Ok(cx.screen("Session", body))
}

fn sent(id: &str, TotalsPage { items, next, complete, .. }: &TotalsPage) -> Markup {
    let mut sum = Totals::default();
    for total in items {
        sum += total.totals;
    }
    let reached = items.iter().filter(|total| total.name.is_some() && total.totals.requests > 0).count();
    let filter = [("session", id)];
    html! {
        @if !complete { (totals::uncounted()) }
        @if next.is_some() {
            p { "These are the " (MOST_HOSTS) " hosts that it sent the most. " (link(&address("/audit/totals", filter), "See them all")) "." }
        } @else if !items.is_empty() {
            p {
                "It sent " strong { (bytes(sum.bytes_up)) } " and received " (bytes(sum.bytes_down)) ". It reached "
                (count(reached, "hosts")) ", made " (count(sum.calls, "tool calls")) ", and was refused " (count(sum.refusals, "times")) "."
            }
        }
        (totals::by_host(items, 15, &filter))
    }
}

fn about(SessionView { state, spec, addresses, usage, created_at, active_at, .. }: &SessionView) -> Markup {
    let used = &usage.used;
    let (tone, state) = in_words(*state);
    facts([
        ("Actor", untrusted(&spec.actor.to_string())),
        (
            "State",
            html! { (badge(tone, state)) @if spec.private { " " (badge(Tone::Wary, "Holds private data")) } },
        ),
        ("Began", html! { (relative(*created_at)) ", last active " (relative(*active_at)) }),
        (
            "Used",
            html! {
                "Requests " (number(used.requests)) " · calls " (number(used.calls)) " · sent " (bytes(used.bytes_up))
                " · received " (bytes(used.bytes_down)) " · open now " (usage.connections)
            },
        ),
        ("Granted", codes(&spec.grants)),
        (
            "Narrowed by",
            html! { @for restriction in &spec.restrictions { div { (code(json!(restriction))) } } },
        ),
        ("Allowed by its person", codes(spec.host_answers.iter().filter_map(|answer| answer.rule()))),
        ("Addresses", codes(addresses)),
        ("Labels", codes(spec.labels.iter().map(|(key, value)| format!("{key}={value}")))),
    ])
}

fn end_button(cx: &PageContext, session: &SessionView) -> Markup {
    let consequence = "Its connections close and its tokens stop working, for good.";
    html! {
        @if session.state != SessionState::Ended {
            (cx.form.dangerous(&(below("/sessions", &session.id) + "/end"), "End now", consequence))
        }
    }
}

async fn end(
    SignedInAs(overseer, cx): SignedInAs<SessionManager>,
    Path(id): Path<String>,
) -> Result<Response> {
    cx.control().sessions.end_session(&overseer, &id).await?;
    Ok(onward("/sessions", "ended"))
}

fn in_words(state: SessionState) -> (Tone, &'static str) {
    match state {
        SessionState::Active => (Tone::Good, "Active"),
        SessionState::Resting => (Tone::Plain, "Resting"),
        SessionState::Ended => (Tone::Plain, "Ended"),
    }
}
