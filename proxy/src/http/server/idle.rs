//! Holds a kept-alive HTTP/1 connection between two requests, without hyper.
//!
//! hyper keeps 16 KiB of buffers for a connection, and most of a sandbox's connections are idle most of the time.

use std::{sync::atomic::Ordering::SeqCst, time::Duration};

use tokio::time::sleep_until;

use super::client_io::ClientIo;
use crate::{client_stream::ClientStream, http::service::ProxyService};

const IDLE_AFTER: Duration = Duration::from_millis(500);

/// Whether every request has been answered in full, and nothing has moved for a while.
pub(super) fn is_idle(service: &ProxyService, client_stream: &ClientStream) -> bool {
    let conn = service.conn();
    !service.is_http2()
        && conn.activity.last().elapsed() >= IDLE_AFTER
        && service.is_between_requests()
        && !conn.flows.lock().iter().any(|flow| flow.is_request())
        && !client_stream.is_blocked()
}

/// Waits until the sandbox sends something or hangs up. Returns false if the connection is to be closed instead.
pub(super) async fn until_needed(service: &ProxyService, io: &mut ClientIo) -> bool {
    let conn = service.conn();
    let closes_at = conn.activity.last() + conn.proxy.options.keep_alive.duration();
    while !conn.proxy.draining.load(SeqCst) {
        tokio::select! {
            biased;
            is_open = io.read_ahead() => return is_open,
            // hyper meets the same refusal, and closes the connection as it would have.
            watched = conn.watch_for(Duration::MAX) => if watched.is_err() { return true },
            () = sleep_until(closes_at) => return false,
        }
    }
    true
}
