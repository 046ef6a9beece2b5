//! A new connection, up to the point where it is known whose it is and what it wants.

use std::{pin::Pin, sync::Arc, time::Duration};

use http::Method;
use lockkeeper_dial::Transport;
use lockkeeper_live::{Peer, Waiting};
use lockkeeper_policy::{Denial, Timer};
use tokio::{io::AsyncWriteExt, net::TcpStream, time::timeout};

use crate::{
    Proxy,
    exchange::{self, Door, SignedIn},
    forward, handover,
    head::Head,
    passage::Attempt,
    reply, stub, transparent,
    tunnel::{self, Opened},
    visit::Visit,
    wire::{Activity, Io, Wire, read_more},
};

const LINGER: Duration = Duration::from_secs(2);

const UNBOUND: Denial =
    Denial::SessionInactive("this address is bound to no session; the operator can bind it");

/// What a listening socket is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Way {
    Proxy,
    Dns,
    Transparent,
}

/// Each stage is boxed and dropped before the next, so an idle tunnel holds only the relay.
pub(crate) fn serve(
    proxy: Arc<Proxy>,
    way: Way,
    stream: TcpStream,
    peer: Peer,
    waiting: Waiting,
) -> impl Future<Output = ()> {
    let receiving: Pin<Box<dyn Future<Output = Option<Opened>> + Send>> = match way {
        Way::Proxy => Box::pin(receive(proxy, stream, peer, waiting)),
        way => Box::pin(receive_by_address(proxy, way, stream, peer, waiting)),
    };
    async {
        let Some((tunnel, stream, early)) = receiving.await else { return };
        tunnel.run(stream, early).await;
    }
}

/// For the ways in that have no place for credentials.
async fn receive_by_address(
    proxy: Arc<Proxy>,
    way: Way,
    stream: TcpStream,
    peer: Peer,
    waiting: Waiting,
) -> Option<Opened> {
    drop(waiting);
    let (dialled, stream) = (transparent::dialled(&stream), Transport::Plain(stream));
    let attempt = || match way {
        Way::Dns => Attempt::lookup(None),
        _ => Attempt::nameless(dialled.map(|dialled| dialled.port())),
    };
    match (proxy.sign_in(peer, None, Activity::new(), attempt).await, way) {
        (Ok(visit), Way::Dns) => {
            stub::converse(visit, stream, Vec::new(), proxy.options.stub_range).await?;
        }
        (Ok(visit), _) => return transparent::open(visit, stream, dialled, Vec::new()).await,
        (Err(_), Way::Dns) => {}
        (Err(denial), _) => {
            let denial = if denial == Denial::SignInRequired { UNBOUND } else { denial };
            transparent::decline(&proxy, peer, stream, Vec::new(), &denial).await;
        }
    }
    None
}

/// Serves the connection until it ends, or until it becomes a tunnel.
async fn receive(proxy: Arc<Proxy>, stream: TcpStream, peer: Peer, mut waiting: Waiting) -> Option<Opened> {
    let (mut buffer, limit) = (Vec::new(), proxy.options.head_timeout);
    let mut stream = tokio::select! {
        biased;
        stream = timeout(limit.duration(), Transport::accept(stream, proxy.options.tls.as_ref())) => stream.ok()?.ok()?,
        () = waiting.shown_out() => return None,
    };
    let signed_in = tokio::select! {
        biased;
        signed_in = timeout(limit.duration(), sign_in(&proxy, &mut stream, &mut buffer, peer)) => signed_in,
        () = waiting.shown_out() => return None,
    };
    drop(waiting);
    let (denial, to_head) = match signed_in {
        Ok(Ok((visit, head))) if head.method != Method::CONNECT => {
            let wire = Wire::new(stream, buffer, visit.activity.clone());
            let door = Door::front(visit, SignedIn::With(head.proxy_authorization));
            return Box::pin(exchange::serve(door, Box::new(wire.clone()), wire)).await;
        }
        Ok(Ok((visit, Head { handover: Some(what), length, .. }))) => {
            return Box::pin(handover::take(visit, &what, stream, buffer.split_off(length))).await;
        }
        Ok(Ok((visit, head))) => match tunnel::open(&visit, &head.uri).await {
            Ok(tunnel) => {
                stream.write_all(reply::ESTABLISHED).await.ok()?;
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
    stream: &mut Transport,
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
