//! Holds a request that the rules cannot judge by its head: reads what it does, and asks its person if that is needed.
//!
//! Nothing of a held request reaches its origin.

mod git_reply;
mod read_ahead;

use http::{Version, header::CONTENT_LENGTH, request};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use lockkeeper_dial::CountedBody;
use lockkeeper_policy::{BufferUse, Content, Denial, Need, Refused, Request};
use lockkeeper_state::approvals::{ApprovedRequest, HeldRequest, RequestApproval};
use tokio::time::Instant;

use self::read_ahead::ReadAhead;
use super::{credentials, request_body::RequestBody, response::Forwarded};
use crate::{
    client_stream::WeakClientStream,
    flow::{FlowGuard, costs},
};

const AGENT: Denial = Denial::ApprovalRequired(
    "this request needs a person's approval, and an agent has no person to ask; an administrator can add a rule",
);

pub(super) enum HoldOutcome {
    /// The rules allow the request. If it has an approval, that must be claimed before it is sent.
    Released(request::Parts, RequestBody, Option<Box<dyn RequestApproval>>),
    /// git has been answered in its own protocol.
    Answered(Forwarded),
}

enum Settled {
    Allowed,
    Approved(Box<ApprovedRequest>, Box<dyn RequestApproval>),
    /// The request is the empty push with which git tests the way for a large one. It is not worth a card.
    Probe,
}

/// An error has been noted on the guard.
pub(super) async fn run(
    guard: &mut FlowGuard,
    is_tls: bool,
    head: request::Parts,
    body: CountedBody,
    client: &WeakClientStream,
) -> Result<HoldOutcome, Denial> {
    let flow = guard.flow.clone();
    let Some(request) = flow.request.as_deref() else { return Err(guard.refuse(Denial::AMBIGUOUS)) };
    let mut body = ReadAhead::new(body, &flow);
    let settled = tokio::select! {
        biased;
        denial = flow.until_cut() => Err(denial.into()),
        settled = settle(guard, request, is_tls, &head, &mut body, client) => settled,
    };
    match settled {
        Ok(Settled::Allowed) => Ok(HoldOutcome::Released(head, body.into_body(), None)),
        Ok(Settled::Approved(approved, approval)) => {
            // Nothing of the waiting client's head is kept, not even the letter case of its headers' names.
            let ApprovedRequest { method, uri, headers, body } = *approved;
            let (mut frozen, ()) = http::Request::new(()).into_parts();
            frozen.version = head.version.max(Version::HTTP_11);
            frozen.method = method;
            frozen.uri = uri;
            frozen.headers = headers;
            Ok(HoldOutcome::Released(frozen, RequestBody::Held(body.boxed_unsync()), Some(approval)))
        }
        Ok(Settled::Probe) => {
            guard.leave_no_record();
            Ok(HoldOutcome::Answered(git_reply::to_probe().into()))
        }
        Err(refused) => {
            let denial = guard.refuse(refused);
            guard.close();
            let reply = match request.content() {
                Some(Content::Push(push)) => git_reply::refusal(push, &denial),
                _ => None,
            };
            body.discard(reply.is_some()).await;
            reply.map(|reply| HoldOutcome::Answered(reply.into())).ok_or(denial)
        }
    }
}

async fn settle(
    guard: &mut FlowGuard,
    request: &Request,
    is_tls: bool,
    head: &request::Parts,
    body: &mut ReadAhead,
    client: &WeakClientStream,
) -> Result<Settled, Refused> {
    let refused = loop {
        match guard.release_hold(request) {
            Ok(()) => return Ok(Settled::Allowed),
            Err(Refused { need: Some(Need::Content(kind)), .. }) if request.content().is_none() => {
                let content = body.read_content(kind, head).await?;
                if let Content::Push(push) = &content {
                    guard.reserve_more(costs::of_push_head(push.pack_at), BufferUse::Request)?;
                }
                request.set_content(content);
            }
            Err(refused @ Refused { need: Some(Need::Approval), .. }) => break refused,
            Err(refused) => return Err(refused),
        }
    };
    if matches!(request.content(), Some(Content::Push(push)) if push.updates.is_empty()) {
        return Ok(Settled::Probe);
    }
    let asked = ask(guard, request, is_tls, head, body, client, &refused).await;
    let (approved, approval) = asked.map_err(|denial| Refused { denial, ..refused })?;
    guard.reserve_more(costs::of_frozen(approved.body.size_hint().upper()), BufferUse::Request)?;
    request.set_approved();
    guard.release_hold(request)?;
    Ok(Settled::Approved(Box::new(approved), approval))
}

/// Freezes the request, and waits for its person's answer for as long as the policy and the client allow.
async fn ask(
    FlowGuard { conn, flow, .. }: &FlowGuard,
    request: &Request,
    is_tls: bool,
    head: &request::Parts,
    body: &mut ReadAhead,
    client: &WeakClientStream,
    refused: &Refused,
) -> Result<(ApprovedRequest, Box<dyn RequestApproval>), Denial> {
    let session = &flow.session;
    session.spec().person().ok_or(AGENT)?;
    let length =
        head.headers.get(CONTENT_LENGTH).and_then(|length| length.to_str().ok()?.parse::<u64>().ok());
    let limit = session.effective_policy().limits().file;
    if length.is_some_and(|length| length > limit.0) {
        return Err(Denial::TooLargeToAsk(limit));
    }
    let masked = conn.proxy.without_secrets(session, request.path());
    let held = HeldRequest {
        target: flow.target.clone(),
        is_tls,
        method: head.method.clone(),
        uri: head.uri.clone(),
        headers: head.headers.clone(),
        content: request.content().cloned(),
        credentials: credentials::preview(conn, flow, is_tls, head.clone()).await?,
        refused: refused.clone(),
        recorded_path: masked.unwrap_or_else(|| request.path().to_owned()),
    };
    let room = session.buffers.reserve(costs::of_frozen(body.most_bytes()), BufferUse::Request)?;
    let (question, approval) = conn.proxy.asker.ask_about_request(session, held, body).await?;
    drop(room);
    flow.log().approval = Some(question.link.id.clone());

    // A client that closes its side once it has sent a request looks as if it had gone. It can still use an approval
    // that was given before it came.
    if question.new_title.is_none() {
        match approval.wait(Instant::now()).await {
            Err(Denial::ApprovalPending(_)) => {}
            approved => return Ok((approved?, approval)),
        }
    }
    let deadline = Instant::now() + session.effective_policy().wait().duration();
    let approved = tokio::select! {
        biased;
        approved = approval.wait(deadline) => Some(approved?),
        () = conn.until_unwanted(|| client.has_hung_up()) => None,
    };
    // A client that has gone will try again, so it must not use the approval up.
    let approved = approved.filter(|_| !client.has_hung_up());
    Ok((approved.ok_or_else(|| Denial::ApprovalPending(Box::new(question.link)))?, approval))
}
