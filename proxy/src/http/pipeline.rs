//! Takes one HTTP request through its phases, in this order.
//!
//! | Phase | Where the work is done |
//! |---|---|
//! | 1. Normalise the head | `headers.rs` |
//! | 2. Authorise, and take memory and audit space | `connection.rs`, which asks `flow.rs` for the decision |
//! | 3. Answer locally, if a handler serves the host, an SDK is signing in, or a package is asked for | `local.rs`, `sign_in.rs`, `packages.rs` |
//! | 4. Hold, if the rules must read the body or the person must approve | `hold.rs` |
//! | 5. Add credentials | `credentials.rs` |
//! | 6. Sign, if the credential is an AWS key | `sign.rs` |
//! | 7. Send | `send.rs`, `request_body.rs` |
//! | 8. Scrub the response and pass it on | `response.rs`, `scrub.rs`, `response_body.rs`, `upgrade.rs` |
//! | 9. Record | `flow/record.rs`, when the request's `FlowGuard` is closed or dropped |

use std::{ops::ControlFlow, sync::Arc};

use http::{Method, StatusCode, Uri, Version, request};
use hyper::body::{Body, SizeHint};
use lockkeeper_dial::{BoxError, CountedBody, Preconnected, Protocol, batching};
use lockkeeper_policy::{BufferUse, Denial, Reservation, Target, Traffic};
use lockkeeper_state::Direction;

use super::{
    credentials::{self, Injected},
    headers,
    hold::{self, HoldOutcome},
    local, packages,
    request_body::{MeteredBody, RequestBody},
    response::{self, Forwarded},
    send,
    server::streams,
    sign_in,
    upgrade::{self, UpgradeOffer},
};
use crate::{
    client_stream::WeakClientStream,
    connection::ClientConnection,
    flow::{FlowGuard, NOW_REBUILT, RequestSummary, costs},
};

/// Where a request goes, and how.
pub(crate) struct Destination {
    pub target: Target,
    pub protocol: Protocol,
    pub preconnected: Option<Preconnected>,
    /// Whether the request counts towards the organisation's rate and its quota of requests.
    pub counts_as_request: bool,
}

impl Destination {
    pub fn of_url(uri: &Uri) -> Result<Self, Denial> {
        let (target, tls) = Target::of_url(uri).map_err(|invalid| Denial::BadRequest(invalid.0))?;
        Ok(Self {
            target,
            protocol: Protocol { tls, http2: false },
            preconnected: None,
            counts_as_request: true,
        })
    }
}

/// Takes a request as far as the head of its response. An error has already been recorded.
pub(crate) async fn run(
    conn: &Arc<ClientConnection>,
    destination: Destination,
    mut head: request::Parts,
    body: CountedBody,
    client: &WeakClientStream,
) -> Result<Forwarded, Denial> {
    let Destination { target, protocol, preconnected, counts_as_request } = destination;
    conn.session().wait_for_flush().await;

    // 1. Normalise. This comes first, so that the request is judged as it will be sent.
    let upgrade_offer = match normalise(conn, &target, &mut head) {
        Ok(offer) => offer,
        Err(denial) => return refuse_unread(head, body, denial).await,
    };

    // 2. Authorise.
    let mut guard = match authorise(conn, target, &head, &body, counts_as_request) {
        Ok(guard) => guard,
        Err(denial) => return refuse_unread(head, body, denial).await,
    };

    // 3. Answer locally. The remaining phases are for requests that are forwarded.
    if let Some(secret) = guard.flow.sign_in.clone() {
        return Box::pin(sign_in::answer(guard, &secret, body)).await;
    } else if guard.flow.is_local() {
        return Box::pin(local::answer(guard, head, body)).await;
    } else if !guard.allowed.package_requests().is_empty() {
        match Box::pin(answer_for_package(guard, &head, &body, client)).await? {
            ControlFlow::Break(response) => return Ok(response),
            ControlFlow::Continue(admitted) => guard = admitted,
        }
    }

    // 4. Hold. An approved request goes on as it was frozen, whatever the client that waits for it has sent.
    let (body, approval) = if guard.flow.is_held() {
        match Box::pin(hold::run(&mut guard, protocol.tls, head, body, client)).await? {
            HoldOutcome::Answered(response) => return Ok(response),
            HoldOutcome::Released(released, body, approval) => {
                head = released;
                (body, approval)
            }
        }
    } else {
        (RequestBody::Client(body), None)
    };

    // 5. Add credentials.
    let (Injected { signing, scrubbing }, upload_room) =
        match add_credentials(&guard, protocol, &mut head, (!body.is_end_stream()).then(|| body.size_hint()))
            .await
        {
            Ok(added) => added,
            Err(denial) => {
                let denial = guard.refuse(denial);
                drop(guard);
                return refuse_unread(head, body, denial).await;
            }
        };

    // 6. Sign.
    streams::end_with(&guard.flow);
    let is_head = head.method == Method::HEAD;
    let request = match signing {
        Some(signing) => Box::pin(signing.sign(&guard, head, body, upload_room)).await,
        None => send::attach_body(&guard, head, body, upload_room).await,
    };
    let request = request.map_err(|denial| guard.refuse(denial))?;

    // 7. Send. An approval is claimed last of all, so that no other refusal uses it up.
    let claim = match approval {
        Some(approval) => Some(approval.claim().await.map_err(|denial| guard.refuse(denial))?),
        None => None,
    };
    let (response, pooled) = send::to_origin(&mut guard, request, protocol, preconnected, claim).await?;
    let status = response.status();
    if status == StatusCode::UNAUTHORIZED {
        credentials::reject(conn, &guard.flow);
    }

    // 8. Scrub the response and pass it on.
    // 9. Record. The response's body owns the guard, which writes the record when the body ends.
    if status == StatusCode::SWITCHING_PROTOCOLS {
        return Box::pin(upgrade::switch(guard, response, upgrade_offer, scrubbing, pooled)).await;
    }
    // The streams of an HTTP/2 connection are woken together anyway.
    if !protocol.http2 {
        batching::next_step().await;
    }
    let is_bodiless = is_head || matches!(status, StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED);
    response::forward(guard, response, is_bodiless, scrubbing, pooled).await
}

/// Returns the request's offer to switch protocols, if it makes one.
fn normalise(
    conn: &ClientConnection,
    target: &Target,
    head: &mut request::Parts,
) -> Result<Option<UpgradeOffer>, Denial> {
    match headers::prepare_request(head, target) {
        Ok(offer) => Ok(offer),
        Err(denial) => {
            let summary = RequestSummary::of(&head.method, &head.uri, Some(target.clone()));
            Err(conn.refuse(&summary, denial.into()))
        }
    }
}

fn authorise(
    conn: &Arc<ClientConnection>,
    target: Target,
    head: &request::Parts,
    body: &CountedBody,
    counts_as_request: bool,
) -> Result<FlowGuard, Denial> {
    let request = conn.as_judged(&target, head, !body.is_end_stream());
    // The head counts twice, since it is copied for a retry.
    let memory = costs::REQUEST + 2 * (costs::of_fields(&head.headers) + headers::target_size(head) as u64);
    conn.admit(target, Some((request, memory)), counts_as_request)
}

/// Continues with a new guard if the request has turned out to be for no package, and the person has allowed its host.
async fn answer_for_package(
    guard: FlowGuard,
    head: &request::Parts,
    body: &CountedBody,
    client: &WeakClientStream,
) -> Result<ControlFlow<Forwarded, FlowGuard>, Denial> {
    let conn = guard.conn.clone();
    let target = guard.flow.target.clone();
    let summary = guard.flow.summary();
    if let Some(response) = packages::answer(guard, head).await? {
        return Ok(ControlFlow::Break(response));
    }
    // Unseen bytes are never taken for a package's, so they make the host a question.
    conn.settle_host(&target, Traffic::Unseen, || summary, || client.has_hung_up()).await?;
    let mut guard = authorise(&conn, target, head, body, false)?;
    match guard.allowed.refusal_but_for_files().cloned() {
        Some(refused) => Err(guard.refuse(refused)),
        None if guard.allowed.package_requests().is_empty() && !guard.flow.is_local() => {
            Ok(ControlFlow::Continue(guard))
        }
        None => Err(guard.refuse(NOW_REBUILT)),
    }
}

/// Checks that the request fits its caps, adds the credentials, and then charges the head. Also returns the memory that is
/// set aside for the request's body.
async fn add_credentials(
    guard: &FlowGuard,
    protocol: Protocol,
    head: &mut request::Parts,
    body: Option<SizeHint>,
) -> Result<(Injected, Reservation), Denial> {
    let FlowGuard { conn, flow, .. } = guard;
    // The head is measured before a credential is added, so that the sandbox cannot learn the credential's length.
    let head_bytes = headers::request_size(head);
    flow.check_room(
        Direction::Up,
        body.as_ref().map_or(0, SizeHint::lower).saturating_add(head_bytes as u64),
    )?;
    let cost = body.map_or(0, |body| costs::of_upload(body.upper()));
    let upload_room = flow.session.buffers.reserve(cost, BufferUse::Request)?;
    let injected = credentials::inject(conn, flow, protocol.tls, head).await?;
    flow.charge_whole(Direction::Up, head_bytes)?;
    Ok((injected, upload_room))
}

/// Refuses a request whose body has not been read.
async fn refuse_unread(
    head: request::Parts,
    body: impl Body<Error: Into<BoxError>> + Unpin,
    denial: Denial,
) -> Result<Forwarded, Denial> {
    if head.version == Version::HTTP_2 {
        drop(head);
        Box::pin(MeteredBody::pass_over(body)).await;
    }
    Err(denial)
}
