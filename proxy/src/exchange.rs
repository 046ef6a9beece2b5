//! Serves HTTP on a sandbox's connection: at the proxy's own port, or inside a tunnel.

use std::{
    convert::Infallible,
    future::poll_fn,
    pin::Pin,
    sync::{
        Arc,
        atomic::{
            AtomicBool,
            Ordering::{Relaxed, SeqCst},
        },
    },
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{Method, Request, Response, Version, header::PROXY_AUTHORIZATION, request};
use hyper::{
    body::{Body as _, Incoming},
    server::conn::{http1, http2},
};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use lockkeeper_dial::{HeadStart, Protocol};
use lockkeeper_policy::{Denial, End, TOOLS_HOST, Target, Timer};
use parking_lot::Mutex;
use tokio::time::timeout;

use crate::{
    download::Reply,
    forward::{self, Destination, Forwarded},
    front,
    head::{LARGEST_HEAD, TOO_LARGE},
    passage::{Attempt, Passage},
    reply,
    tunnel::{self, Opened, Tunnel},
    visit::{LONG_PASSAGE, Visit},
    websocket::WebSocket,
    wire::{Io, Wire},
};

/// A sandbox that has closed its writing side may still be waiting for its reply. After this much
/// quiet it is taken to have gone, so that its seat and the origin's work are freed.
const HALF_CLOSED_QUIET: Duration = Duration::from_secs(10);
/// An MCP client cancels by hanging up, and may send its request again within a second.
const TOOLS_LOOK_EVERY: Duration = Duration::from_millis(200);
/// After a cut, for the refusal to reach a request that has had no reply yet.
const LAST_WORDS: Duration = Duration::from_millis(250);
const MOST_STREAMS: u32 = 100;

/// The way by which a connection's requests come in.
pub(crate) struct Door {
    inside: Option<(Target, Protocol)>,
    /// Its latest request was for the MCP endpoint.
    asks_tools: AtomicBool,
    state: Mutex<State>,
}

struct State {
    visit: Arc<Visit>,
    signed_in: SignedIn,
    /// Inside a tunnel: that tunnel, and what opening it left for its first request.
    tunnel: Option<Passage>,
    head_start: Option<HeadStart>,
    requests: u64,
    /// What the connection becomes once the present reply is written.
    sequel: Option<Sequel>,
}

pub(crate) enum SignedIn {
    /// With this `Proxy-Authorization`, or by its address. A request with another signs in again.
    With(Option<Vec<u8>>),
    /// For the whole connection, whatever its requests say.
    ForGood,
}

enum Sequel {
    Tunnel(Box<Tunnel>),
    WebSocket(Box<WebSocket>),
}

impl Door {
    pub fn front(visit: Arc<Visit>, signed_in: SignedIn) -> Arc<Self> {
        let state = State { visit, signed_in, tunnel: None, head_start: None, requests: 0, sequel: None };
        Arc::new(Self { inside: None, asks_tools: AtomicBool::new(false), state: Mutex::new(state) })
    }

    pub fn inside(tunnel: Passage, protocol: Protocol, head_start: Option<HeadStart>) -> Arc<Self> {
        let (visit, inside) = (tunnel.visit.clone(), Some((tunnel.flow.target.clone(), protocol)));
        let state = State {
            visit,
            signed_in: SignedIn::ForGood,
            tunnel: Some(tunnel),
            head_start,
            requests: 0,
            sequel: None,
        };
        Arc::new(Self { inside, asks_tools: AtomicBool::new(false), state: Mutex::new(state) })
    }

    fn visit(&self) -> Arc<Visit> {
        self.state.lock().visit.clone()
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Response<Reply>, Infallible> {
        // A body that was not read cannot be told from the next request.
        let closes = request.version() < Version::HTTP_2 && !request.body().is_end_stream();
        Ok(self.pass(request).await.unwrap_or_else(|denial| reply::response(&denial, closes)))
    }

    async fn pass(&self, request: Request<Incoming>) -> Result<Response<Reply>, Denial> {
        let (head, body) = request.into_parts();
        let (visit, destination) = match &self.inside {
            Some((target, protocol)) => {
                let mut state = self.state.lock();
                state.requests += 1;
                // The tunnel took the first request's turn.
                let (head_start, takes_turn) = (state.head_start.take(), state.requests > 1);
                (
                    state.visit.clone(),
                    Destination {
                        target: target.clone(),
                        protocol: *protocol,
                        head_start,
                        takes_turn,
                        is_in_tunnel: true,
                    },
                )
            }
            None => {
                let visit = self.sign_in(&head).await?;
                if head.method == Method::CONNECT {
                    let tunnel = Box::pin(tunnel::open(&visit, &head.uri)).await?;
                    self.state.lock().sequel = Some(Sequel::Tunnel(tunnel));
                    return Ok(Response::new(Reply::Own(Bytes::new())));
                }
                let refuse =
                    |denial: Denial| visit.refuse(&Attempt::of(&head.method, &head.uri, None), denial.into());
                let destination = Destination::of_url(&head.uri).map_err(refuse)?;
                (visit, destination)
            }
        };
        self.asks_tools.store(destination.target.host.as_str() == TOOLS_HOST, Relaxed);
        let Forwarded { response, websocket } = forward::forward(&visit, destination, head, body).await?;
        if let Some(websocket) = websocket {
            self.state.lock().sequel = Some(Sequel::WebSocket(websocket));
        }
        Ok(response)
    }

    /// Each request at the proxy's port signs in for itself, and usually just as the last one did.
    async fn sign_in(&self, head: &request::Parts) -> Result<Arc<Visit>, Denial> {
        let credentials = head.headers.get(PROXY_AUTHORIZATION).map(|value| value.as_bytes());
        let last = {
            let state = self.state.lock();
            match &state.signed_in {
                SignedIn::With(last) if last.as_deref() != credentials => state.visit.clone(),
                _ => return Ok(state.visit.clone()),
            }
        };
        let attempt =
            || Attempt::of(&head.method, &head.uri, forward::target_of(&head.method, &head.uri).ok());
        let visit =
            Box::pin(last.proxy.sign_in(last.peer, credentials, last.activity.clone(), attempt)).await?;
        let mut state = self.state.lock();
        (state.visit, state.signed_in) = (visit.clone(), SignedIn::With(credentials.map(<[u8]>::to_vec)));
        // So that the watch moves to the new session.
        last.session().wake();
        Ok(visit)
    }

    /// It must be polled after the connection, which is what raises the flag, and so needs no waker of its own.
    async fn until_tools_are_unwanted(&self, wire: &Wire) {
        loop {
            poll_fn(|_| if self.asks_tools.load(Relaxed) { Poll::Ready(()) } else { Poll::Pending }).await;
            Box::pin(tokio::time::sleep(TOOLS_LOOK_EVERY)).await;
            if self.asks_tools.load(Relaxed) && wire.has_hung_up() {
                return;
            }
        }
    }

    /// Whether the connection ended between replies. It records a head that hyper has refused by itself.
    fn ended_whole(&self, outcome: hyper::Result<()>) -> bool {
        let Err(error) = outcome else { return true };
        if error.is_parse() {
            let denial = if error.is_parse_too_large() {
                TOO_LARGE
            } else {
                Denial::BadRequest("its head cannot be read".into())
            };
            self.state.lock().requests += 1;
            self.visit().refuse(
                &Attempt::unreadable(self.inside.as_ref().map(|(target, _)| target.clone())),
                denial.into(),
            );
        }
        // A timeout is that of a kept connection which has waited long enough for another request.
        error.is_parse() || error.is_timeout()
    }

    /// A tunnel needs a record of its own if it carried no request, was cut between two, or was
    /// recorded as opened.
    fn close_tunnel(&self) {
        let (tunnel, requests) = {
            let mut state = self.state.lock();
            (state.tunnel.take(), state.requests)
        };
        let Some(mut tunnel) = tunnel else { return };
        let is_spoken_for = requests > 0 && !tunnel.flow.notes().has_opening_record;
        match tunnel.flow.check_cut() {
            Ok(()) | Err(Denial::TimeLimit(Timer::Idle, _)) if is_spoken_for => tunnel.leave_no_record(),
            Ok(()) => tunnel.end(End::Complete),
            Err(_) => tunnel.end(End::Cut),
        }
    }
}

/// Serves requests until the connection ends, or a CONNECT makes it a tunnel.
pub(crate) async fn serve(door: Arc<Door>, io: Box<dyn Io>, wire: Wire) -> Option<Opened> {
    let (proxy, peer) = (door.visit().proxy.clone(), door.visit().peer);
    let service = hyper::service::service_fn({
        let door = door.clone();
        move |request| Box::pin(door.clone().answer(request))
    });

    if door.inside.as_ref().is_some_and(|(_, protocol)| protocol.http2) {
        let mut connection = http2::Builder::new(TokioExecutor::new())
            .auto_date_header(false)
            .max_concurrent_streams(MOST_STREAMS)
            .max_header_list_size(LARGEST_HEAD as u32)
            .initial_connection_window_size(2 << 20)
            .initial_stream_window_size(512 << 10)
            .serve_connection(TokioIo::new(io), service);
        let poll = |connection: &mut _, cx: &mut Context<'_>| Future::poll(Pin::new(connection), cx);
        if !drive(&door, &wire, &mut connection, poll, http2::Connection::graceful_shutdown).await {
            wire.reset();
        }
        door.close_tunnel();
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
        .max_buf_size(2 * LARGEST_HEAD)
        .serve_connection(TokioIo::new(io), service);

    // hyper calls a connection done with its last reply still buffered, and writes that when polled again.
    let poll = |connection: &mut _, cx: &mut Context<'_>| match http1::Connection::poll_without_shutdown(
        connection, cx,
    ) {
        Poll::Ready(Ok(())) if wire.is_blocked() => Poll::Pending,
        outcome => outcome,
    };
    let is_whole = drive(&door, &wire, &mut connection, poll, http1::Connection::graceful_shutdown).await;
    let (io, unread) = {
        let parts = connection.into_parts();
        (parts.io.into_inner(), parts.read_buf)
    };
    door.close_tunnel();
    let sequel = door.state.lock().sequel.take();
    drop(door);
    match sequel {
        _ if !is_whole => wire.reset(),
        None => front::part(&proxy, peer, io, b"").await,
        Some(Sequel::WebSocket(websocket)) => websocket.relay(io, unread, &wire).await,
        Some(Sequel::Tunnel(tunnel)) => {
            drop(io);
            let (stream, replay) = wire.into_socket()?;
            return Some((tunnel, stream, [unread, replay].concat()));
        }
    }
    None
}

/// Runs a connection under its visit's watch. False if it stopped in the middle of a reply.
async fn drive<C: Unpin>(
    door: &Door,
    wire: &Wire,
    connection: &mut C,
    poll: impl Fn(&mut C, &mut Context<'_>) -> Poll<hyper::Result<()>>,
    finish_up: impl Fn(Pin<&mut C>),
) -> bool {
    let is_whole = |outcome| door.ended_whole(outcome);
    // A request in a tunnel may begin at any time, and is due an opening record soon after.
    let look_every = if door.inside.is_some() { LONG_PASSAGE } else { HALF_CLOSED_QUIET / 2 };
    // A request that has arrived is owed an answer, even if the connection is about to be told to finish.
    if let Poll::Ready(outcome) = poll_fn(|cx| Poll::Ready(poll(connection, cx))).await {
        return is_whole(outcome);
    }
    loop {
        let visit = door.visit();
        if visit.proxy.draining.load(SeqCst) {
            finish_up(Pin::new(connection));
        }
        let watched = tokio::select! {
            biased;
            watched = visit.watch_for(look_every) => watched,
            outcome = poll_fn(|cx| poll(connection, cx)) => return is_whole(outcome),
            () = door.until_tools_are_unwanted(wire) => return false,
        };
        if watched.is_err() {
            finish_up(Pin::new(connection));
            return timeout(LAST_WORDS, poll_fn(|cx| poll(connection, cx))).await.is_ok_and(is_whole);
        }
        if visit.activity.last().elapsed() >= HALF_CLOSED_QUIET && wire.has_hung_up() {
            return false;
        }
    }
}
