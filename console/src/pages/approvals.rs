//! Shows the approval cards that wait for a person, and takes the answers. A card shows all that would be sent, as
//! text.

use std::collections::BTreeSet;

use axum::{
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use lockkeeper_api::{extract::Path, problem::Result, routes::files};
use lockkeeper_broker::{Approval, Card, FieldKind, FileInfo};
use lockkeeper_control::{Error, Person};
use lockkeeper_policy::{ApprovalKind, CallCode, CallStatus, HostAccess};
use maud::{Markup, html};

use crate::{
    PageRoutes,
    context::{PageContext, SignedInAs},
    form::decode,
    format::{
        Tone, below, bytes, code, count, effect, empty, facts, joined, link, notice, relative, sentence,
        shortened, table, untrusted,
    },
};

const FIELDS_IN_GIST: usize = 5;
const GIST_LENGTH: usize = 60;

pub(super) fn routes() -> PageRoutes {
    PageRoutes::new()
        .route("/approvals", get(list))
        .route("/approvals/{id}", get(show).post(answer))
        .route("/approvals/{id}/attachments/{handle}", get(attachment))
}

async fn list(SignedInAs(person, cx): SignedInAs<Person>) -> Result<Response> {
    let page = cx.control().people.approvals(&person, &cx.paging(25)).await?;
    let row = |Approval { id, card, .. }: &Approval| {
        [
            html! { (link(&below("/approvals", id), &card.title)) div.hint { (untrusted(&gist(card))) } },
            effect(card.effect),
            relative(card.expires_at),
        ]
    };
    let body = html! {
        @if page.items.is_empty() {
            (empty("Nothing waits for you", html! {
                "When an assistant wants to send or change something in your name, it appears here. "
                (link("/connections", "See what it is connected to")) "."
            }))
        } @else {
            section { (table(["Wants to", "Effect", "Expires"], page.items.iter().map(row))) }
        }
        (cx.pager(page.next.as_deref(), "More"))
    };
    Ok(cx.screen("Approvals", body))
}

/// Summarises a card in one line: every address field, the beginnings of a few other fields, and the number of
/// attachments. Further fields are counted, except for long text, which is left out.
fn gist(card: &Card) -> String {
    let (addresses, others): (Vec<_>, Vec<_>) =
        card.fields.iter().partition(|field| field.kind == FieldKind::Addresses);
    let lines = others.iter().filter(|field| field.kind != FieldKind::LongText);
    let mut parts = Vec::from_iter(
        addresses.iter().map(|field| format!("{}: {}", field.label, recipients(&field.value))),
    );
    parts.extend(
        lines
            .clone()
            .take(FIELDS_IN_GIST)
            .map(|field| format!("{}: {}", field.label, shortened(&field.value, GIST_LENGTH))),
    );
    match lines.count().saturating_sub(FIELDS_IN_GIST) {
        0 => {}
        more => parts.push(format!("and {}", count(more, "more fields"))),
    }
    if !card.attachments.is_empty() {
        parts.push(count(card.attachments.len(), "attachments"));
    }
    parts.join(" · ")
}

/// Lists the recipients. If the list is too long, gives their number and their domains instead.
fn recipients(listed: &str) -> String {
    let all = Vec::from_iter(listed.split(", "));
    if listed.chars().count() <= GIST_LENGTH || all.len() == 1 {
        return listed.to_owned();
    }
    let domains = BTreeSet::from_iter(all.iter().map(|one| one.rsplit('@').next().unwrap_or(one)));
    let places =
        if domains.len() > FIELDS_IN_GIST { count(domains.len(), "domains") } else { joined(domains) };
    format!("{}, at {places}", count(all.len(), "recipients"))
}

async fn show(SignedInAs(person, cx): SignedInAs<Person>, Path(id): Path<String>) -> Result<Response> {
    page(&person, &cx, &id).await
}

async fn answer(SignedInAs(person, mut cx): SignedInAs<Person>, Path(id): Path<String>) -> Result<Response> {
    let mut answer = cx.form.object(&["decision", "digest", "access"]);
    // A button sends one field, so the buttons that choose an access approve as well.
    if answer.contains_key("access") {
        answer.entry("decision").or_insert("approve".into());
    }
    let outcome = cx.control().people.answer(&person, &id, &decode(answer)?).await;
    match cx.form.unless_refused(outcome) {
        Some(_) => Ok(Redirect::to(&below("/approvals", &id)).into_response()),
        None => page(&person, &cx, &id).await,
    }
}

async fn attachment(
    SignedInAs(person, cx): SignedInAs<Person>,
    Path((id, handle)): Path<(String, String)>,
) -> Result<Response> {
    let file =
        cx.control().deps.broker.approvals.approval_attachment(person.approver(), &id, &handle).await?;
    Ok(files::stream(file.ok_or(Error::NotFound("attachment"))?))
}

async fn page(person: &Person, cx: &PageContext, id: &str) -> Result<Response> {
    let approval = cx.control().deps.broker.approvals.approval(person.approver(), id).await?;
    let Approval { kind, tool, status, access, digest, card, .. } = &approval;
    let path = below("/approvals", id);
    let may_approve = cx.control().people.may_approve(person);
    let is_pending = *status == CallStatus::PendingApproval;
    let may_widen = *access == Some(HostAccess::Downloads) && may_approve;
    let buttons = html! {
        input type="hidden" name="digest" value=(digest);
        input type="hidden" name="page" value=(path);
        div.actions {
            @if may_widen {
                button name="access" value="all" { "Allow everything" }
            } @else if !is_pending {
                button name="decision" value="reject" { "Take the approval back" }
            } @else {
                @if !may_approve {
                    button.primary formaction="/sign-in/issuer" { "Use single sign-on to approve" }
                } @else if *kind == ApprovalKind::Host {
                    button.primary name="access" value="downloads" { "Allow downloads only" }
                    button name="access" value="all" { "Allow everything" }
                } @else {
                    button.primary name="decision" value="approve" { "Approve" }
                }
                button name="decision" value="reject" { "Reject" }
                span.hint {
                    @if *kind == ApprovalKind::Host { "Your answer holds for this session." } @else { "Approving does exactly this, once." }
                    " The card expires " (relative(card.expires_at)) "."
                }
            }
        }
    };
    let body = html! {
        p.lead {
            (effect(card.effect)) " "
            @match kind {
                ApprovalKind::Call => { "An assistant has asked for this, through " (code(tool)) "." }
                ApprovalKind::Request => "Code in your sandbox wants to send this request, which no rule allows.",
                ApprovalKind::Host => "Code in your sandbox wants to reach this host, which no rule names.",
            }
        }
        @if let Some((tone, words)) = outcome(&approval) {
            (notice(tone, html! { p role="status" {
                strong { (words) } @if let Some(why) = reason(&approval) { " " (why) } " " (link("/approvals", "Your other approvals"))
            } }))
        }
        @for warning in &card.warnings { (notice(Tone::Wary, html! { p { bdi { (sentence(warning)) } } })) }
        section.card { (content(card, &path)) }
        @if is_pending || may_widen || *status == CallStatus::Approved { (cx.form.post(&path, buttons)) }
    };
    Ok(cx.screen(&card.title, body))
}

/// Renders a card's fields and attachments. The broker has already spelt out the fields' invisible characters.
fn content(card: &Card, path: &str) -> Markup {
    let fields = card.fields.iter().map(|field| {
        (
            field.label.as_str(),
            match field.kind {
                FieldKind::LongText => html! { div.letter dir="auto" { (field.value) } },
                _ => html! { bdi.exact { (field.value) } },
            },
        )
    });
    let file = |FileInfo { handle, name, content_type, size, .. }: &FileInfo| {
        html! {
            div { (link(&below(&format!("{path}/attachments"), handle), name)) " " span.hint { (bytes(*size)) ", " (untrusted(content_type)) } }
        }
    };
    facts(
        fields
            .chain([("Attachments", html! { @for attachment in &card.attachments { (file(attachment)) } })]),
    )
}

fn outcome(
    Approval { kind, status, code, is_error, access, origin_status, .. }: &Approval,
) -> Option<(Tone, &'static str)> {
    Some(match (status, code) {
        (CallStatus::PendingApproval, _) => return None,
        (CallStatus::Approved, _) => (
            Tone::Good,
            "Approved. It is sent once: now if the sandbox is still waiting, and otherwise when it tries again.",
        ),
        (CallStatus::Done, _) if *access == Some(HostAccess::Downloads) => {
            (Tone::Good, "This session may download from the host.")
        }
        (CallStatus::Done, _) if access.is_some() => {
            (Tone::Good, "This session may send anything to the host.")
        }
        (CallStatus::Done, _) if origin_status.is_some_and(|status| status >= 400) => {
            (Tone::Bad, "Approved and sent, but the server answered that it failed.")
        }
        (CallStatus::Done, _) if origin_status.is_some() => (Tone::Good, "Approved, and sent."),
        (CallStatus::Running, _) => (Tone::Plain, "Approved, and under way. Reload to see how it went."),
        (CallStatus::Done, _) if *is_error => {
            (Tone::Bad, "Approved and sent, but the server answered that it failed.")
        }
        (CallStatus::Done, _) => (Tone::Good, "Approved, and done."),
        (CallStatus::Denied, Some(CallCode::Rejected)) => {
            (Tone::Plain, "This was not done: you rejected it.")
        }
        (CallStatus::Denied, Some(CallCode::ApprovalExpired)) if *kind == ApprovalKind::Request => {
            (Tone::Plain, "This was not sent: the card expired first.")
        }
        (CallStatus::Denied, Some(CallCode::ApprovalExpired)) => {
            (Tone::Plain, "This was not done: the card expired before it was answered.")
        }
        (CallStatus::Denied, _) => (Tone::Wary, "This was not done: it was refused."),
        (CallStatus::Failed, _) => (Tone::Bad, "This failed, and did not take effect."),
        (CallStatus::Unknown, _) => {
            (Tone::Wary, "This may or may not have taken effect. Check before you ask for it again.")
        }
    })
}

/// Renders the call's message, unless the card was rejected or has expired. The message of such a card is advice for
/// the model, and tells the person nothing more.
fn reason(Approval { code, message, is_error, origin_status, .. }: &Approval) -> Option<Markup> {
    if let Some(status) = origin_status {
        return Some(html! { "The server's status was " (status) "." });
    }
    let message = message.as_deref().filter(|message| !message.is_empty())?;
    match code {
        _ if *is_error => Some(html! { "It said: " q { (untrusted(message)) } }),
        Some(CallCode::Rejected | CallCode::ApprovalExpired) => None,
        _ => Some(untrusted(&sentence(message))),
    }
}
