//! Turns a connection from a client that knows of no proxy into a tunnel to the host that the client names.
//!
//! The proxy never connects to the address that the client dialled. The address serves only to recall the name for
//! which the DNS stub gave it out.

use std::{
    net::{SocketAddr, SocketAddrV4},
    sync::{Arc, atomic::Ordering::SeqCst},
    time::Duration,
};

use lockkeeper_dial::{Peer, Transport};
use lockkeeper_policy::{BufferUse, Denial, Target, Timer};
use tokio::{net::TcpStream, time::timeout};

use crate::{
    Proxy,
    client_stream::read_more,
    connection::ClientConnection,
    flow::{RequestSummary, costs},
    http::deny_response,
    tunnel::{
        self, OpenTunnel,
        sniff::{Preface, Sniffer},
    },
};

/// How long a refusal waits for the client's first bytes, which show whether it speaks TLS or HTTP.
const FIRST_BYTES_WAIT: Duration = Duration::from_millis(250);
const NAMELESS: Denial = Denial::RequestNotAllowed(
    "this connection names no host; connect by name, so that DNS, TLS or the Host header tells where it goes",
);

/// Returns the address that the client dialled, if a firewall rule in this network namespace has redirected it here.
pub(crate) fn dialled(stream: &TcpStream) -> Option<SocketAddrV4> {
    #[cfg(target_os = "linux")]
    let original = socket2::SockRef::from(stream).original_dst_v4().ok()?.as_socket_ipv4();
    #[cfg(not(target_os = "linux"))]
    let original = None::<SocketAddrV4>;
    let local = stream.local_addr().ok()?;
    original.filter(|original| {
        SocketAddr::V4(*original) != SocketAddr::new(local.ip().to_canonical(), local.port())
    })
}

/// Finds the connection's target and opens a tunnel to it, or refuses. `early` holds the bytes that have already been
/// read.
pub(crate) async fn open(
    conn: Arc<ClientConnection>,
    mut stream: Transport,
    dialled: Option<SocketAddrV4>,
    early: Vec<u8>,
) -> Option<OpenTunnel> {
    conn.is_transparent.store(true, SeqCst);
    let mut sniffer = Sniffer::new(early);
    let limit = conn.proxy.options.head_timeout;
    let target = tokio::select! {
        biased;
        target = timeout(limit.duration(), find_target(&conn, &mut stream, dialled, &mut sniffer)) => target,
        denial = conn.watch() => Ok(Err(denial)),
    };
    let refuse = |denial: Denial| {
        conn.refuse(&RequestSummary::nameless(dialled.map(|dialled| dialled.port())), denial.into())
    };
    let opened = match target {
        Ok(Ok(target)) => tunnel::open(&conn, target?, stream.socket()).await,
        Ok(Err(denial)) => Err(refuse(denial)),
        // Browsers connect ahead of need, and health checks send nothing. Neither is worth a record.
        Err(_) if sniffer.bytes.is_empty() && dialled.is_none_or(is_web) => return None,
        Err(_) if sniffer.bytes.is_empty() => Err(refuse(NAMELESS)),
        Err(_) => Err(refuse(Denial::TimeLimit(Timer::Head, limit))),
    };
    match opened {
        Ok(tunnel) => Some((tunnel, stream, sniffer.bytes)),
        Err(denial) => {
            let proxy = conn.proxy.clone();
            let peer = conn.peer;
            drop(conn);
            decline(&proxy, peer, stream, sniffer.bytes, &denial).await;
            None
        }
    }
}

fn is_web(dialled: SocketAddrV4) -> bool {
    matches!(dialled.port(), 80 | 443)
}

/// Returns `None` if the client has closed without sending anything.
async fn find_target(
    conn: &ClientConnection,
    stream: &mut Transport,
    dialled: Option<SocketAddrV4>,
    sniffer: &mut Sniffer,
) -> Result<Option<Target>, Denial> {
    let recalled = dialled.and_then(|dialled| {
        Some(Target { host: conn.session().names.lock().name_at(*dialled.ip())?, port: dialled.port() })
    });
    // On a port other than 80 and 443 the origin may speak first, so the client's bytes are not awaited.
    if recalled.is_some() && !dialled.is_some_and(is_web) {
        return Ok(recalled);
    }
    let mut ended = false;
    let mut reservation = conn.session().buffers.count(0);
    let preface = loop {
        reservation.resize(costs::of_unfinished(sniffer.bytes.len()), BufferUse::Request)?;
        match sniffer.read(true, ended)? {
            Some(_) if sniffer.bytes.is_empty() => return Ok(None),
            Some(preface) => break preface,
            None => ended = read_more(stream, &mut sniffer.bytes).await.unwrap_or(0) == 0,
        }
    };
    let named = match preface {
        Preface::Hello(Some(name)) => Target::parse(&name, Some(443)).ok(),
        Preface::Head(head) => head.host.and_then(|host| Target::parse(&host, Some(80)).ok()),
        _ => None,
    };
    let at_dialled_port =
        |named: Target| Target { port: dialled.map_or(named.port, |dialled| dialled.port()), ..named };
    named.map(at_dialled_port).or(recalled).map(Some).ok_or(NAMELESS)
}

/// Refuses with a TLS alert or an HTTP reply, whichever the client can read. `first` is what the client has sent.
pub(crate) async fn decline(
    proxy: &Proxy,
    peer: Peer,
    mut stream: Transport,
    mut first: Vec<u8>,
    denial: &Denial,
) {
    if first.is_empty() {
        let mut pre_auth_permit = proxy.pre_auth.enter(peer.ip);
        tokio::select! {
            _ = timeout(FIRST_BYTES_WAIT, read_more(&mut stream, &mut first)) => {}
            () = pre_auth_permit.evicted() => return,
        }
    }
    let final_bytes = match first.as_slice() {
        [] => Vec::new(),
        [0x16, ..] => deny_response::TLS_ALERT.to_vec(),
        first => deny_response::raw(denial, first.starts_with(b"HEAD "), true),
    };
    deny_response::lingering_close(proxy, peer, stream, &final_bytes).await;
}
