//! Serves the DNS and transparent listeners. Their clients cannot send credentials, and are known by their address.

use std::{net::SocketAddrV4, sync::Arc};

use lockkeeper_dial::{Peer, PreAuthPermit, Transport};
use lockkeeper_policy::Denial;
use tokio::net::TcpStream;

use super::{ListenerKind, dns, transparent};
use crate::{Proxy, client_stream::Activity, flow::RequestSummary, tunnel::OpenTunnel};

const UNBOUND: Denial =
    Denial::SessionInactive("this address is bound to no session; the operator can bind it");

/// Serves the connection until it ends, or until it becomes a tunnel.
pub(super) async fn serve(
    proxy: Arc<Proxy>,
    kind: ListenerKind,
    dialled: Option<SocketAddrV4>,
    stream: TcpStream,
    peer: Peer,
    permit: PreAuthPermit,
) -> Option<OpenTunnel> {
    drop(permit);
    let stream = Transport::Plain(stream);
    if kind == ListenerKind::Dns {
        let conn =
            proxy.authenticate(peer, None, Activity::new(), || RequestSummary::lookup(None)).await.ok()?;
        dns::converse(conn, stream, Vec::new(), proxy.options.stub_range).await;
        return None;
    }
    let summary = || RequestSummary::nameless(dialled.map(|dialled| dialled.port()));
    match proxy.authenticate(peer, None, Activity::new(), summary).await {
        Ok(conn) => transparent::open(conn, stream, dialled, Vec::new()).await,
        Err(denial) => {
            let denial = if denial == Denial::SignInRequired { UNBOUND } else { denial };
            transparent::decline(&proxy, peer, stream, Vec::new(), &denial).await;
            None
        }
    }
}
