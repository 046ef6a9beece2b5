//! Serves HTTP on a sandbox's connection: at the proxy's own port, or inside a tunnel.

mod client_io;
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

use hyper::server::conn::{http1, http2};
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

/// Runs hyper until the connection ends or a CONNECT is read. Returns that CONNECT, the socket, and the bytes after it.
async fn serve_until_connect(
    service: Arc<ProxyService>,
    io: Box<dyn Io>,
    client_stream: ClientStream,
) -> Option<(Box<PendingConnect>, Transport, Vec<u8>)> {
    let proxy = service.conn().proxy.clone();
    let peer = service.conn().peer;
    service.client.get_or_init(|| client_stream.downgrade());
    let hyper_service = hyper::service::service_fn({
        let service = service.clone();
        move |request| Box::pin(service.clone().answer(service.receive(request)))
    });
    let io = ClientIo::new(io, service.clone());

    if service.is_http2() {
        let io = FrameCounting::new(io, PREFACE_BYTES, service.small_frames.clone());
        let mut connection = http2::Builder::new(StreamSpawner)
            .auto_date_header(false)
            .max_concurrent_streams(MOST_STREAMS)
            .max_header_list_size(LARGEST_HEAD as u32)
            .max_pending_accept_reset_streams(MOST_STREAMS as usize)
            .initial_connection_window_size(MOST_STREAMS * STREAM_WINDOW)
            .initial_stream_window_size(STREAM_WINDOW)
            .serve_connection(TokioIo::new(io), hyper_service);
        let poll = |connection: &mut _, cx: &mut Context<'_>| Future::poll(Pin::new(connection), cx);
        if !drive(&service, &client_stream, &mut connection, poll, http2::Connection::graceful_shutdown).await
        {
            client_stream.reset();
        }
        service.close_tunnel();
        return None;
    }

    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(proxy.options.keep_alive.duration())
        .half_close(true)
        .auto_date_header(false)
        .preserve_header_case(true)
        .title_case_headers(true)
        .max_header_size(LARGEST_HEAD)
        .max_headers(PARSED_HEADERS)
        .max_buf_size(2 * LARGEST_HEAD)
        .serve_connection(TokioIo::new(io), hyper_service);

    // hyper reports a connection as done while its last reply is still buffered, and writes the rest when polled again.
    // A CONNECT also ends the polling, once the earlier replies have been written.
    let poll = |connection: &mut _, cx: &mut Context<'_>| match http1::Connection::poll_without_shutdown(
        connection, cx,
    ) {
        Poll::Ready(Ok(())) if client_stream.is_blocked() => Poll::Pending,
        Poll::Pending if service.has_read_connect() && !client_stream.is_blocked() => Poll::Ready(Ok(())),
        outcome => outcome,
    };
    let is_whole =
        drive(&service, &client_stream, &mut connection, poll, http1::Connection::graceful_shutdown).await;
    let (io, unread) = {
        let parts = connection.into_parts();
        (parts.io.into_inner().io, parts.read_buf)
    };
    service.close_tunnel();
    let pending_upgrade = service.take_pending_upgrade();
    drop(service);
    match pending_upgrade {
        _ if !is_whole => client_stream.reset(),
        None => deny_response::lingering_close(&proxy, peer, io, b"").await,
        Some(PendingUpgrade::Upgrade(upgraded)) => upgraded.relay(io, unread, &client_stream).await,
        Some(PendingUpgrade::Connect(pending)) => {
            drop(io);
            let (stream, replay) = client_stream.into_socket()?;
            return Some((pending, stream, [unread, replay].concat()));
        }
    }
    None
}

/// Polls hyper's `connection` beside the watch. Returns false if the connection stopped in the middle of a reply.
async fn drive<C: Unpin>(
    service: &ProxyService,
    client_stream: &ClientStream,
    connection: &mut C,
    poll: impl Fn(&mut C, &mut Context<'_>) -> Poll<hyper::Result<()>>,
    finish_up: impl Fn(Pin<&mut C>),
) -> bool {
    let is_whole = |outcome| service.ended_whole(outcome);
    let poll = |connection: &mut C, cx: &mut Context<'_>| {
        let outcome = poll(connection, cx);
        service.release_written(client_stream);
        outcome
    };
    // A request that has arrived is owed an answer, even if the connection is about to be told to finish.
    if let Poll::Ready(outcome) = poll_fn(|cx| Poll::Ready(poll(connection, cx))).await {
        return is_whole(outcome);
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
            outcome = poll_fn(|cx| poll(connection, cx)) => return is_whole(outcome),
            () = service.until_tools_are_unwanted(client_stream) => return false,
        };
        if watched.is_err() {
            finish_up(Pin::new(connection));
            return timeout(REFUSAL_GRACE, poll_fn(|cx| poll(connection, cx))).await.is_ok_and(is_whole);
        }
        if conn.activity.last().elapsed() >= HALF_CLOSED_QUIET && client_stream.has_hung_up() {
            return false;
        }
    }
}
