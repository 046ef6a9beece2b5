//! A new connection, up to the point where it is known whose it is and what it wants.

use std::{sync::Arc, time::Duration};

use http::Method;
use lockkeeper_live::{Peer, Waiting};
use lockkeeper_policy::{Denial, Timer};
use tokio::{io::AsyncWriteExt, net::TcpStream, time::timeout};

use crate::{
    Proxy,
    exchange::{self, Door},
    forward,
    head::Head,
    passage::Attempt,
    reply,
    tunnel::{self, Tunnel},
    visit::Visit,
    wire::{Activity, Io, Wire, read_more},
};

const LINGER: Duration = Duration::from_secs(2);

/// Each stage is boxed and dropped before the next, so an idle tunnel holds only the relay.
pub(crate) async fn serve(proxy: Arc<Proxy>, stream: TcpStream, peer: Peer, waiting: Waiting) {
    if let Some((tunnel, stream, early)) = Box::pin(receive(proxy, stream, peer, waiting)).await {
        tunnel.run(stream, early).await;
    }
}

/// Serves the connection until it ends, or until it becomes a tunnel.
async fn receive(
    proxy: Arc<Proxy>,
    mut stream: TcpStream,
    peer: Peer,
    mut waiting: Waiting,
) -> Option<(Box<Tunnel>, TcpStream, Vec<u8>)> {
    let (mut buffer, limit) = (Vec::new(), proxy.options.head_timeout);
    let signed_in = tokio::select! {
        biased;
        signed_in = timeout(limit.duration(), sign_in(&proxy, &mut stream, &mut buffer, peer)) => signed_in,
        () = waiting.shown_out() => return None,
    };
    drop(waiting);
    let (denial, to_head) = match signed_in {
        Ok(Ok((visit, head))) if head.method != Method::CONNECT => {
            let wire = Wire::new(stream, buffer, visit.activity.clone());
            let door = Door::front(visit, head.proxy_authorization);
            return Box::pin(exchange::serve(door, Box::new(wire.clone()), wire)).await;
        }
        Ok(Ok((visit, head))) => match tunnel::open(&visit, &head.uri).await {
            Ok(tunnel) => {
                stream.write_all(b"HTTP/1.1 200 Connection established\r\n\r\n").await.ok()?;
                return Some((tunnel, stream, buffer.split_off(head.length)));
            }
            Err(denial) => (denial, false),
        },
        Ok(Err(refusal)) => refusal?,
        // One that has sent nothing is not waiting for an answer.
        Err(_) if buffer.is_empty() => return None,
        Err(_) => {
            let denial = Denial::TimeLimit(Timer::Head, limit);
            proxy.metrics.count_stranger(&denial);
            (denial, false)
        }
    };
    Box::pin(part(&proxy, peer, stream, &reply::raw(&denial, to_head, true))).await;
    None
}

/// Reads heads until one signs in. The error is the refusal and whether it answers a HEAD, or `None`
/// if the client has gone.
async fn sign_in(
    proxy: &Arc<Proxy>,
    stream: &mut TcpStream,
    buffer: &mut Vec<u8>,
    peer: Peer,
) -> Result<(Arc<Visit>, Head), Option<(Denial, bool)>> {
    let mut challenges = 0;
    let mut fresh = 0;
    loop {
        let head = Head::parse(buffer, fresh).inspect_err(|denial| proxy.metrics.count_stranger(denial));
        let Some(head) = head.map_err(|denial| (denial, false))? else {
            fresh = read_more(stream, buffer).await.ok().filter(|fresh| *fresh > 0).ok_or(None)?;
            continue;
        };
        let attempt =
            || Attempt::of(&head.method, &head.uri, forward::target_of(&head.method, &head.uri).ok());
        let credentials = head.proxy_authorization.as_deref();
        let to_head = head.method == Method::HEAD;
        match proxy.sign_in(peer, credentials, Activity::new(), attempt).await {
            Ok(visit) => return Ok((visit, head)),
            // git asks without credentials first, and then again on the same socket.
            Err(denial @ Denial::SignInRequired) if !head.has_body && challenges < 3 => {
                stream.write_all(&reply::raw(&denial, to_head, false)).await.map_err(|_| None)?;
                buffer.drain(..head.length);
                (challenges, fresh) = (challenges + 1, buffer.len());
            }
            Err(denial) => return Err(Some((denial, to_head))),
        }
    }
}

/// Says the last words and closes. Closing with bytes unread sends a reset that can overtake those
/// words, so it reads on for a moment (RFC 9112, section 9.6). It does that in the lobby, at no
/// session's cost.
pub(crate) async fn part(proxy: &Proxy, peer: Peer, mut io: impl Io, last_words: &[u8]) {
    let mut waiting = proxy.lobby.enter(peer.ip);
    let linger = async {
        io.write_all(last_words).await?;
        io.shutdown().await?;
        let mut unread = Vec::new();
        while read_more(&mut io, &mut unread).await? > 0 {
            unread.clear();
        }
        std::io::Result::Ok(())
    };
    tokio::select! {
        biased;
        _ = timeout(LINGER, linger) => {}
        () = waiting.shown_out() => {}
    }
}
