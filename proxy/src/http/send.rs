//! Sends a request to its origin, on a connection from the session's pool.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::Either;
use http::{Request, Response, Version, request};
use hyper::body::{Body as _, Incoming};
use lockkeeper_dial::{
    Body, PooledConn, Preconnected, Protocol, SendError, StreamWindow, Upstream, WANTS_CERTIFICATE,
};
use lockkeeper_policy::{BufferUse, Denial, Reservation, Size};
use lockkeeper_state::approvals::SendOutcome;
use tokio::sync::oneshot;

use super::{
    credentials::unreplaced,
    request_body::{MeteredBody, RequestBody, expect_continue::ContinueSignal},
};
use crate::flow::{FlowGuard, costs};

/// The body of an idempotent request is buffered if it is no larger than this, so that the request can be retried.
const REPLAYABLE_BODY: Size = Size(64 << 10);

/// Gives the request a body that is counted and capped as it is sent. `room` is the memory set aside for the body.
pub(super) async fn attach_body(
    guard: &FlowGuard,
    head: request::Parts,
    body: RequestBody,
    room: Reservation,
) -> Result<Request<Body>, Denial> {
    let is_replayable = head.method.is_idempotent()
        && head.version < Version::HTTP_2
        && body.size_hint().upper().is_some_and(|size| size <= REPLAYABLE_BODY.0);
    unreplaced::search_head(&guard.flow, &head);
    let mut request = Request::from_parts(head, Body::whole(Bytes::new()));
    let Some(mut upload) = MeteredBody::new(body, &guard.flow, Some(room)) else { return Ok(request) };
    upload.watch_for_credentials(request.headers());
    if is_replayable {
        *request.body_mut() = Body::whole(Box::pin(upload.into_whole(REPLAYABLE_BODY)).await?);
    } else {
        upload.wait_for(ContinueSignal::for_request(&mut request));
        *request.body_mut() = Body::stream(upload);
    }
    Ok(request)
}

/// Returns the head of the origin's response. An error has been noted on the guard, as refused or as failed.
/// An approved request has a `claim`, which is told the outcome.
pub(super) async fn to_origin(
    guard: &mut FlowGuard,
    request: Request<Body>,
    protocol: Protocol,
    preconnected: Option<Preconnected>,
    claim: Option<oneshot::Sender<SendOutcome>>,
) -> Result<(Response<Incoming>, PooledConn), Denial> {
    guard.has_wide_window =
        protocol.http2 && guard.reserve_more(costs::WIDE_WINDOW, BufferUse::WideWindow).is_ok();
    let FlowGuard { conn, flow, allowed, has_wide_window, .. } = &*guard;
    let on_dialled = |dialled| flow.log().dialled = dialled;
    let on_connected = || flow.log().awaits_opening_record = true;
    let upstream = Upstream {
        allowed,
        protocol,
        window: if *has_wide_window { StreamWindow::Wide } else { StreamWindow::Narrow },
        budget: Some(&flow.session.buffers),
        preconnected,
        client: Arc::as_ptr(conn).addr(),
        on_dialled: &on_dialled,
        on_connected: &on_connected,
    };
    let pool = &flow.session.pool;
    // On a kept connection the pool might send a request twice, or lose it.
    let sending = match claim {
        None => Either::Left(pool.send(upstream, request)),
        Some(_) => Either::Right(Box::pin(pool.send_on_new(upstream, request, false))),
    };
    let sent = tokio::select! {
        biased;
        sent = sending => sent,
        denial = flow.until_cut() => Err(SendError { denial, maybe_sent: true }),
    };
    if let Some(claim) = claim {
        claim.send(outcome_of(&sent)).ok();
    }
    match sent {
        Ok((response, pooled)) => {
            let mut log = guard.flow.log();
            log.status = Some(response.status().as_u16());
            log.was_asked_for_certificate = pooled.was_asked_for_certificate();
            Ok((response, pooled))
        }
        Err(SendError { denial, .. }) if denial == WANTS_CERTIFICATE => {
            guard.flow.log().was_asked_for_certificate = true;
            Err(guard.fail(Denial::ClientCertificateRequired))
        }
        Err(SendError { denial, maybe_sent: true }) => Err(guard.fail(denial)),
        Err(SendError { denial, maybe_sent: false }) => Err(guard.refuse(denial)),
    }
}

fn outcome_of(sent: &Result<(Response<Incoming>, PooledConn), SendError>) -> SendOutcome {
    match sent {
        Ok((response, _)) => SendOutcome::Answered(response.status()),
        Err(SendError { denial, maybe_sent: true }) => SendOutcome::MaybeSent(denial.clone()),
        Err(SendError { denial, maybe_sent: false }) => SendOutcome::NotSent(denial.clone()),
    }
}
