//! The cards that wait for a person. A card shows all that would be sent, as text.

use axum::{
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use lockkeeper_broker::{Approval, Card, FieldKind, FileInfo};
use lockkeeper_control::{Error, Person};
use lockkeeper_policy::CallStatus;
use maud::{Markup, html};

use crate::{
    console::{
        Routes,
        form::decode,
        show::{
            Tone, below, bytes, code, effect, empty, facts, link, notice, relative, sentence, table,
            untrusted,
        },
        visit::{By, Visit},
    },
    extract::Path,
    problem::Result,
    routes::files,
};

pub(super) fn routes() -> Routes {
    Routes::new()
        .route("/approvals", get(list))
        .route("/approvals/{id}", get(show).post(answer))
        .route("/approvals/{id}/attachments/{handle}", get(attachment))
}

async fn list(By(person, visit): By<Person>) -> Result<Response> {
    let page = visit.control().approvals(&person, &visit.paging(25)).await?;
    let row = |Approval { id, card, .. }: &Approval| {
        let gist = card.fields.iter().filter(|field| !matches!(field.kind, FieldKind::LongText)).take(5);
        let gist = Vec::from_iter(gist.map(|field| format!("{}: {:.60}", field.label, field.value)));
        [
            html! { (link(&below("/approvals", id), &card.title)) div.hint { (untrusted(&gist.join(" · "))) } },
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
        (visit.pager(page.next.as_deref(), "More"))
    };
    Ok(visit.screen("Approvals", body))
}

async fn show(By(person, visit): By<Person>, Path(id): Path<String>) -> Result<Response> {
    page(&person, &visit, &id, None).await
}

async fn answer(By(person, mut visit): By<Person>, Path(id): Path<String>) -> Result<Response> {
    let outcome =
        visit.control().answer(&person, &id, &decode(visit.form.object(&["decision", "digest"]))?).await;
    match visit.form.unless_refused(outcome) {
        Some(call) if call.status == CallStatus::Done => {
            Ok(Redirect::to(&below("/approvals", &id)).into_response())
        }
        call => {
            page(
                &person,
                &visit,
                &id,
                call.and_then(|call| call.message).filter(|_| visit.form.text("decision") == "approve"),
            )
            .await
        }
    }
}

async fn attachment(
    By(person, visit): By<Person>,
    Path((id, handle)): Path<(String, String)>,
) -> Result<Response> {
    let file = visit.control().broker.approval_attachment(person.approver(), &id, &handle).await?;
    Ok(files::stream(file.ok_or(Error::NotFound("attachment"))?))
}

async fn page(person: &Person, visit: &Visit, id: &str, why: Option<String>) -> Result<Response> {
    let Approval { tool, status, digest, card, .. } =
        visit.control().broker.approval(person.approver(), id).await?;
    let (path, may_approve) = (below("/approvals", id), visit.control().may_approve(person));
    let buttons = html! {
        input type="hidden" name="digest" value=(digest);
        input type="hidden" name="page" value=(path);
        div.actions {
            @if may_approve {
                button.primary name="decision" value="approve" { "Approve" }
            } @else {
                button.primary formaction="/sign-in/issuer" { "Use single sign-on to approve" }
            }
            button name="decision" value="reject" { "Reject" }
            span.hint { "Approving does exactly this, once. The card expires " (relative(card.expires_at)) "." }
        }
    };
    let body = html! {
        p.lead { (effect(card.effect)) " An assistant has asked for this, through " (code(&tool)) "." }
        @if let Some((tone, words)) = outcome(status) {
            (notice(tone, html! { p role="status" {
                strong { (words) } @if let Some(why) = &why { " " (untrusted(&sentence(why))) } " " (link("/approvals", "Your other approvals"))
            } }))
        }
        @for warning in &card.warnings { (notice(Tone::Wary, html! { p { bdi { (sentence(warning)) } } })) }
        section.card { (content(&card, &path)) }
        @if status == CallStatus::PendingApproval { (visit.form.post(&path, buttons)) }
    };
    Ok(visit.screen(&card.title, body))
}

/// The broker has already spelt out what would not be seen.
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

fn outcome(status: CallStatus) -> Option<(Tone, &'static str)> {
    Some(match status {
        CallStatus::PendingApproval => return None,
        CallStatus::Running => (Tone::Plain, "Approved, and under way. Reload to see how it went."),
        CallStatus::Done => (Tone::Good, "Approved, and done."),
        CallStatus::Denied => {
            (Tone::Plain, "This was not done: it was rejected, refused, or not answered in time.")
        }
        CallStatus::Failed => (Tone::Bad, "This failed, and did not take effect."),
        CallStatus::Unknown => {
            (Tone::Wary, "This may or may not have taken effect. Check before you ask for it again.")
        }
    })
}
