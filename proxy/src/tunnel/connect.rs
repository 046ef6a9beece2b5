//! Answers a CONNECT. A CONNECT that follows other requests on its connection comes here too, once hyper has given the
//! socket back.

use std::sync::Arc;

use http::{Method, Uri};
use lockkeeper_dial::Transport;
use tokio::io::AsyncWriteExt;

use super::OpenTunnel;
use crate::{
    connection::ClientConnection, flow::RequestSummary, http::deny_response,
    listener::first_request::target_of,
};

pub(crate) const ESTABLISHED: &[u8] = b"HTTP/1.1 200 Connection established\r\n\r\n";

pub(crate) enum ConnectOutcome {
    Opened(OpenTunnel),
    /// The CONNECT was refused, and the socket can carry further requests. The bytes came after the CONNECT's head.
    KeptAlive(Transport, Vec<u8>),
    Closed,
}

/// Opens the tunnel and writes the 200, or writes the refusal. `early` came after the request's head.
pub(crate) async fn answer(
    conn: Arc<ClientConnection>,
    uri: &Uri,
    keeps_alive: bool,
    mut stream: Transport,
    early: Vec<u8>,
) -> ConnectOutcome {
    let opened = match target_of(&Method::CONNECT, uri) {
        Ok(target) => super::open(&conn, target, stream.socket()).await,
        Err(denial) => Err(conn.refuse(&RequestSummary::of(&Method::CONNECT, uri, None), denial.into())),
    };
    let denial = match opened {
        Ok(tunnel) => {
            let is_written = write(&conn, &mut stream, ESTABLISHED).await;
            return if is_written {
                ConnectOutcome::Opened((tunnel, stream, early))
            } else {
                ConnectOutcome::Closed
            };
        }
        Err(denial) => denial,
    };
    let response = deny_response::raw(&denial, false, !keeps_alive);
    if keeps_alive {
        let is_written = write(&conn, &mut stream, &response).await;
        return if is_written { ConnectOutcome::KeptAlive(stream, early) } else { ConnectOutcome::Closed };
    }
    let proxy = conn.proxy.clone();
    let peer = conn.peer;
    // The session's connection permit is not held while the socket lingers.
    drop(conn);
    Box::pin(deny_response::lingering_close(&proxy, peer, stream, &response)).await;
    ConnectOutcome::Closed
}

/// A client that has left earlier responses unread can block the write, so the connection's time limits apply to it.
async fn write(conn: &ClientConnection, stream: &mut Transport, response: &[u8]) -> bool {
    let writing = async {
        stream.write_all(response).await?;
        stream.flush().await
    };
    tokio::select! {
        biased;
        written = writing => written.is_ok(),
        _ = conn.watch() => false,
    }
}
