//! Serves HTTP on a sandbox's connection: at the proxy's own port, or inside a tunnel.

mod client_io;
mod idle;
pub(crate) mod read_meter;
mod resets;
pub(crate) mod streams;

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{Arc, atomic::Ordering::SeqCst},
    task::{Context, Poll},
    time::Duration,
};

use hyper::{
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use lockkeeper_dial::{FrameCounting, Transport};
use tokio::time::timeout;

use self::{client_io::ClientIo, streams::StreamSpawner};
use super::{
    deny_response,
    service::{PendingConnect, PendingUpgrade, ProxyService},
};
use crate::{
    client_stream::{ClientStream, Io},
    connection::LONG_FLOW,
    listener::first_request::LARGEST_HEAD,
    tunnel::{
        OpenTunnel,
        connect::{self, ConnectOutcome},
    },
};

/// A sandbox that has closed its writing side may still be waiting for its reply. After this much silence the sandbox
/// is taken to have gone, so that its connection permit is freed and the origin's work stops.
const HALF_CLOSED_QUIET: Duration = Duration::from_secs(10);
/// How long a cut connection stays open, so that the refusal can reach a request that has had no reply yet.
const REFUSAL_GRACE: Duration = Duration::from_millis(250);
const MOST_STREAMS: u32 = 100;
const PREFACE_BYTES: usize = 24;
/// hyper parses more headers than the proxy allows, so that the proxy makes the refusal and can name the limit. hyper's
/// own refusal gives no reason.
const PARSED_HEADERS: usize = 1000;
/// The receive window of one stream. The connection's window is the sum of all its streams' windows. Otherwise uploads
/// that wait for the origin would starve those that are running.
const STREAM_WINDOW: u32 = 64 << 10;

/// Serves requests until the connection ends, or a CONNECT makes it a tunnel.
pub(crate) async fn serve(
    mut service: Arc<ProxyService>,
    mut io: Box<dyn Io>,
    mut client_stream: ClientStream,
) -> Option<OpenTunnel> {
    loop {
        let (pending, stream, early) = serve_until_connect(service, io, client_stream).await?;
        let PendingConnect { conn, auth, uri, keeps_alive } = *pending;
        match Box::pin(connect::answer(conn.clone(), &uri, keeps_alive, stream, early)).await {
            ConnectOutcome::Opened(tunnel) => return Some(tunnel),
            ConnectOutcome::Closed => return None,
            ConnectOutcome::KeptAlive(stream, unread) => {
                client_stream = ClientStream::new(stream, unread, conn.activity.clone());
                io = Box::new(client_stream.clone());
                service = ProxyService::at_proxy_port(conn, auth);
            }
        }
    }
}

/// How hyper has stopped serving a connection.
#[derive(PartialEq)]
enum Stopped {
    BetweenReplies,
    InReply,
    /// The connection is kept alive, and waits for its next request without hyper's buffers.
    Idle,
}

/// Runs hyper until the connection ends or a CONNECT is read. Returns that CONNECT, the socket, and the bytes after it.
async fn serve_until_connect(
    service: Arc<ProxyService>,
    io: Box<dyn Io>,
    client_stream: ClientStream,
) -> Option<(Box<PendingConnect>, Transport, Vec<u8>)> {
    let proxy = service.conn().proxy.clone();
    let peer = service.conn().peer;
    service.client.get_or_init(|| client_stream.downgrade());
    let mut io = ClientIo::new(io, service.clone());
    // The boxes keep hyper's state out of the memory of an idle connection.
    if service.is_http2() {
        if Box::pin(serve_http2(&service, io, &client_stream)).await == Stopped::InReply {
            client_stream.reset();
        }
        service.close_tunnel();
        return None;
    }
    let stopped = loop {
        let stopped;
        (stopped, io) = Box::pin(serve_http1(&service, io, &client_stream)).await;
        if stopped != Stopped::Idle || !idle::until_needed(&service, &mut io).await {
            break stopped;
        }
    };
    let (io, unread) = io.into_parts();
    service.close_tunnel();
    let pending_upgrade = service.take_pending_upgrade();
    drop(service);

    match pending_upgrade {
        _ if stopped == Stopped::InReply => client_stream.reset(),
        None => Box::pin(deny_response::lingering_close(&proxy, peer, io, b"")).await,
        Some(PendingUpgrade::Upgrade(upgraded)) => Box::pin(upgraded.relay(io, unread, &client_stream)).await,
        Some(PendingUpgrade::Connect(pending)) => {
            drop(io);
            let (stream, replay) = client_stream.into_socket()?;
            return Some((pending, stream, [unread, replay].concat()));
        }
    }
    None
}

async fn serve_http2(service: &Arc<ProxyService>, io: ClientIo, client_stream: &ClientStream) -> Stopped {
    let io = FrameCounting::new(io, PREFACE_BYTES, service.small_frames.clone());
    let answer = service_fn(|request| Box::pin(service.clone().answer(service.receive(request))));
    let mut connection = http2::Builder::new(StreamSpawner)
        .auto_date_header(false)
        .max_concurrent_streams(MOST_STREAMS)
        .max_header_list_size(LARGEST_HEAD as u32)
        .max_pending_accept_reset_streams(MOST_STREAMS as usize)
        .initial_connection_window_size(MOST_STREAMS * STREAM_WINDOW)
        .initial_stream_window_size(STREAM_WINDOW)
        .serve_connection(TokioIo::new(io), answer);
    let poll = |connection: &mut _, cx: &mut Context<'_>| Future::poll(Pin::new(connection), cx);
    drive(service, client_stream, &mut connection, poll, http2::Connection::graceful_shutdown).await
}

/// Gives `io` back, with the bytes that hyper has read and not used.
async fn serve_http1(
    service: &Arc<ProxyService>,
    io: ClientIo,
    client_stream: &ClientStream,
) -> (Stopped, ClientIo) {
    let answer = service_fn(|request| Box::pin(service.clone().answer(service.receive(request))));
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(service.conn().proxy.options.keep_alive.duration())
        .half_close(true)
        .auto_date_header(false)
        .preserve_header_case(true)
        .title_case_headers(true)
        .max_header_size(LARGEST_HEAD)
        .max_headers(PARSED_HEADERS)
        .max_buf_size(2 * LARGEST_HEAD)
        .serve_connection(TokioIo::new(io), answer);
    // hyper reports a connection as done while its last reply is still buffered, and writes the rest when polled again.
    // A CONNECT also ends the polling, once the earlier replies have been written.
    let poll = |connection: &mut _, cx: &mut Context<'_>| match http1::Connection::poll_without_shutdown(
        connection, cx,
    ) {
        Poll::Ready(Ok(())) if client_stream.is_blocked() => Poll::Pending,
        Poll::Pending if service.has_read_connect() && !client_stream.is_blocked() => Poll::Ready(Ok(())),
        outcome => outcome,
    };
    let stopped =
        drive(service, client_stream, &mut connection, poll, http1::Connection::graceful_shutdown).await;
    let parts = connection.into_parts();
    let mut io = parts.io.into_inner();
    io.put_back(&parts.read_buf);
    (stopped, io)
}

/// Polls hyper's `connection` beside the watch.
async fn drive<C: Unpin>(
    service: &ProxyService,
    client_stream: &ClientStream,
    connection: &mut C,
    poll: impl Fn(&mut C, &mut Context<'_>) -> Poll<hyper::Result<()>>,
    finish_up: impl Fn(Pin<&mut C>),
) -> Stopped {
    let stopped =
        |outcome| if service.ended_whole(outcome) { Stopped::BetweenReplies } else { Stopped::InReply };
    let earlier_requests = service.answered();
    let poll = |connection: &mut C, cx: &mut Context<'_>| {
        let outcome = poll(connection, cx);
        service.release_written(client_stream);
        outcome
    };
    // A request that has arrived is owed an answer, even if the connection is about to be told to finish.
    if let Poll::Ready(outcome) = poll_fn(|cx| Poll::Ready(poll(connection, cx))).await {
        return stopped(outcome);
    }
    loop {
        let conn = service.conn();
        if conn.proxy.draining.load(SeqCst) {
            finish_up(Pin::new(connection));
        }
        let watched = tokio::select! {
            biased;
            // A request may begin at any time, and is due an opening record soon after.
            watched = conn.watch_for(LONG_FLOW) => watched,
            outcome = poll_fn(|cx| poll(connection, cx)) => return stopped(outcome),
            () = service.until_tools_are_unwanted(client_stream) => return Stopped::InReply,
        };
        if watched.is_err() {
            finish_up(Pin::new(connection));
            return timeout(REFUSAL_GRACE, poll_fn(|cx| poll(connection, cx)))
                .await
                .map_or(Stopped::InReply, stopped);
        }
        if conn.activity.last().elapsed() >= HALF_CLOSED_QUIET && client_stream.has_hung_up() {
            return Stopped::InReply;
        }
        // hyper must have dealt with all that has happened before it is taken to be idle.
        if let Poll::Ready(outcome) = poll_fn(|cx| Poll::Ready(poll(connection, cx))).await {
            return stopped(outcome);
        } else if service.answered() > earlier_requests && idle::is_idle(service, client_stream) {
            finish_up(Pin::new(connection));
            if let Poll::Ready(outcome) = poll_fn(|cx| Poll::Ready(poll(connection, cx))).await {
                return if outcome.is_ok() { Stopped::Idle } else { stopped(outcome) };
            }
        }
    }
}
