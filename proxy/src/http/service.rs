//! Takes each request from hyper, finds its session and its destination, and hands it to the pipeline.

use std::{
    future::pending,
    sync::{
        Arc, OnceLock,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::Duration,
};

use http::{
    Method, Request, Response, Uri, Version,
    header::{CONNECTION, PROXY_AUTHORIZATION},
    request,
};
use hyper::body::{Body as _, Incoming};
use lockkeeper_dial::{CountedBody, Preconnected, Protocol, REFUSED_STREAM, SmallFrames};
use lockkeeper_policy::{BufferUse, Denial, End, TOOLS_HOST, Target, Timer, Traffic};
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::{
    deny_response::{self, BodyFormat},
    headers,
    pipeline::{self, Destination},
    response::Forwarded,
    response_body::ResponseBody,
    server::read_meter::ReadMeter,
    upgrade::Upgraded,
};
use crate::{
    client_stream::{ClientStream, WeakClientStream},
    connection::ClientConnection,
    flow::{FlowGuard, RequestSummary, costs},
    listener::first_request::{LARGEST_HEAD, TOO_LARGE, TOO_MANY_HEADERS, unreadable_url},
};

/// How often the proxy checks whether an MCP client has hung up. Such a client cancels by hanging up, and may send its
/// request again within a second.
const TOOLS_LOOK_EVERY: Duration = Duration::from_millis(200);

/// The hyper service of one client connection.
pub(crate) struct ProxyService {
    /// The tunnel's target and protocol, if the connection is inside a tunnel.
    inside: Option<(Target, Protocol)>,
    /// Whether the latest request was for the MCP endpoint.
    asks_tools: AtomicBool,
    on_tools_request: Notify,
    read: ReadMeter,
    /// How many requests hyper has handed over, and how many of them have the head of their reply.
    received: AtomicU64,
    answered: AtomicU64,
    /// Whether the latest request's body has been read to its end.
    has_body_ended: Arc<AtomicBool>,
    /// Set once the connection is being served.
    pub client: OnceLock<WeakClientStream>,
    /// The count of the connection's small frames, if the connection speaks HTTP/2.
    pub small_frames: Option<Arc<SmallFrames>>,
    state: Mutex<ServiceState>,
}

struct ServiceState {
    conn: Arc<ClientConnection>,
    auth: Auth,
    /// The tunnel's guard, if the connection is inside a tunnel.
    tunnel: Option<FlowGuard>,
    /// The origin connection or the addresses that opening the tunnel has left for its first request.
    preconnected: Option<Preconnected>,
    requests: u64,
    /// What the connection becomes once the present reply is written.
    pending_upgrade: Option<PendingUpgrade>,
}

#[derive(Clone)]
pub(crate) enum Auth {
    /// The client authenticated with this `Proxy-Authorization`, or by its address if `None`. A request with other
    /// credentials is authenticated again.
    With(Option<Vec<u8>>),
    /// The authentication holds for the whole connection, whatever credentials its requests carry.
    PerConnection,
}

pub(crate) enum PendingUpgrade {
    /// A CONNECT has been read. hyper writes no response to it.
    Connect(Box<PendingConnect>),
    /// The origin has agreed to switch protocols, and hyper writes its 101.
    Upgrade(Box<Upgraded>),
}

pub(crate) struct PendingConnect {
    pub conn: Arc<ClientConnection>,
    pub auth: Auth,
    pub uri: Uri,
    /// Whether the connection may carry further requests if the CONNECT is refused.
    pub keeps_alive: bool,
}

impl ProxyService {
    pub fn at_proxy_port(conn: Arc<ClientConnection>, auth: Auth) -> Arc<Self> {
        Arc::new(Self::new(conn, auth))
    }

    pub fn in_tunnel(tunnel: FlowGuard, protocol: Protocol, preconnected: Option<Preconnected>) -> Arc<Self> {
        tunnel.conn.is_multiplexed.store(protocol.http2, SeqCst);
        let mut service = Self {
            inside: Some((tunnel.flow.target.clone(), protocol)),
            small_frames: protocol.http2.then(|| SmallFrames::new(&tunnel.flow.session.buffers)),
            ..Self::new(tunnel.conn.clone(), Auth::PerConnection)
        };
        service.state.get_mut().tunnel = Some(tunnel);
        service.state.get_mut().preconnected = preconnected;
        Arc::new(service)
    }

    fn new(conn: Arc<ClientConnection>, auth: Auth) -> Self {
        let state =
            ServiceState { conn, auth, tunnel: None, preconnected: None, requests: 0, pending_upgrade: None };
        Self {
            inside: None,
            asks_tools: false.into(),
            on_tools_request: Notify::new(),
            read: ReadMeter::default(),
            received: 0.into(),
            answered: 0.into(),
            has_body_ended: Arc::default(),
            client: OnceLock::new(),
            small_frames: None,
            state: Mutex::new(state),
        }
    }

    pub fn conn(&self) -> Arc<ClientConnection> {
        self.state.lock().conn.clone()
    }

    fn client(&self) -> &WeakClientStream {
        self.client.get_or_init(WeakClientStream::default)
    }

    pub fn is_in_tunnel(&self) -> bool {
        self.inside.is_some()
    }

    pub fn is_http2(&self) -> bool {
        self.inside.as_ref().is_some_and(|(_, protocol)| protocol.http2)
    }

    pub fn has_read_connect(&self) -> bool {
        !self.is_in_tunnel() && matches!(self.state.lock().pending_upgrade, Some(PendingUpgrade::Connect(_)))
    }

    pub fn take_pending_upgrade(&self) -> Option<PendingUpgrade> {
        self.state.lock().pending_upgrade.take()
    }

    /// Notes that the server has read `count` more bytes. An error has already been recorded, and closes the
    /// connection.
    pub fn note_read(&self, count: usize) -> Result<(), Denial> {
        if let Some(target) = self.tls_target().filter(|_| count > 0 && !self.read.has_read()) {
            let conn = self.conn();
            conn.proxy.trust.note_spoken(&conn.session().id, &target.host);
        }
        let counted = self.read.note_read(count, || self.conn().session().buffers.clone());
        counted.map_err(|denial| self.refuse_unreadable(denial))
    }

    /// Returns the tunnel's target, if the connection is inside intercepted TLS.
    fn tls_target(&self) -> Option<&Target> {
        self.inside.as_ref().filter(|(_, protocol)| protocol.tls).map(|(target, _)| target)
    }

    /// Notes that a head has ended, and wraps the request's body. Call this as soon as a request has been read.
    pub fn receive(&self, request: Request<Incoming>) -> Request<CountedBody> {
        self.read.note_head();
        self.received.fetch_add(1, Relaxed);
        request
            .map(|body| CountedBody::new(body, self.small_frames.clone()).reporting_end(&self.has_body_ended))
    }

    pub fn answered(&self) -> u64 {
        self.answered.load(Relaxed)
    }

    /// Whether the next byte from an HTTP/1 client begins a request, and none waits for its answer.
    pub fn is_between_requests(&self) -> bool {
        self.received.load(Relaxed) == self.answered() && self.has_body_ended.load(SeqCst)
    }

    /// Answers a request with its response or with a refusal. An error resets the request's HTTP/2 stream.
    pub async fn answer(
        self: Arc<Self>,
        request: Request<CountedBody>,
    ) -> Result<Response<ResponseBody>, h2::Error> {
        let is_head = request.method() == Method::HEAD;
        // An unread body cannot be told from the next request, so a refusal must then close the connection.
        let closes = request.version() < Version::HTTP_2 && !request.body().is_end_stream();
        let format = BodyFormat::for_request(request.headers());
        let response = match self.handle(request).await {
            Ok(response) => response,
            Err(denial) if !self.is_http2() => deny_response::response(&denial, format, closes, None),
            Err(denial) => self.refuse_stream(&denial, format)?,
        };
        self.answered.fetch_add(1, Relaxed);
        // In HTTP/1, hyper drops the body itself.
        Ok(if self.is_http2() && is_head { response.map(|_| ResponseBody::Own(None)) } else { response })
    }

    /// Refuses an HTTP/2 request. The refusal counts against the session's memory until the sandbox has read it. If
    /// there is no room even for the refusal, the stream is reset.
    fn refuse_stream(
        &self,
        denial: &Denial,
        format: BodyFormat,
    ) -> Result<Response<ResponseBody>, h2::Error> {
        // The client then sends the request again by itself (RFC 9113, section 8.7).
        if *denial == REFUSED_STREAM {
            return Err(h2::Reason::REFUSED_STREAM.into());
        }
        let conn = self.conn();
        let room = conn.session().buffers.reserve(costs::REFUSAL, BufferUse::Refusal);
        let room = room.map_err(|_| h2::Reason::ENHANCE_YOUR_CALM)?;
        conn.hold_until_written(0);
        Ok(deny_response::response(denial, format, false, Some(room)))
    }

    async fn handle(&self, request: Request<CountedBody>) -> Result<Response<ResponseBody>, Denial> {
        let (head, body) = request.into_parts();
        let (conn, destination) = match &self.inside {
            Some((target, protocol)) => self.route_in_tunnel(target, *protocol),
            None => self.route_at_proxy_port(&head, !body.is_end_stream()).await?,
        };
        if conn.session().effective_policy().asks_about_hosts() {
            Box::pin(self.settle_host(&conn, &destination.target, &head, !body.is_end_stream())).await?;
        }
        let is_for_tools = destination.target.host.as_str() == TOOLS_HOST;
        self.asks_tools.store(is_for_tools, Relaxed);
        if is_for_tools {
            self.on_tools_request.notify_one();
        }
        let Forwarded { response, upgraded } =
            pipeline::run(&conn, destination, head, body, self.client()).await?;
        if let Some(upgraded) = upgraded {
            self.state.lock().pending_upgrade = Some(PendingUpgrade::Upgrade(upgraded));
        }
        Ok(response)
    }

    /// In a tunnel, there is a question left only if the tunnel was opened for packages' files.
    async fn settle_host(
        &self,
        conn: &ClientConnection,
        target: &Target,
        head: &request::Parts,
        has_body: bool,
    ) -> Result<(), Denial> {
        let summary = || RequestSummary::of(&head.method, &head.uri, Some(target.clone()));
        let request = conn.as_judged(target, head, has_body);
        conn.settle_host(target, Traffic::Request(&request), summary, || self.client().has_hung_up()).await
    }

    fn hand_back_connect(&self, conn: Arc<ClientConnection>, head: &request::Parts, has_body: bool) {
        let asks_to_close =
            headers::tokens(&head.headers, &CONNECTION).any(|token| token.eq_ignore_ascii_case(b"close"));
        let keeps_alive = head.version == Version::HTTP_11 && !has_body && !asks_to_close;
        let mut state = self.state.lock();
        let connect = PendingConnect { conn, auth: state.auth.clone(), uri: head.uri.clone(), keeps_alive };
        state.pending_upgrade = Some(PendingUpgrade::Connect(Box::new(connect)));
    }

    /// Inside a tunnel, every request goes to the tunnel's target.
    fn route_in_tunnel(&self, target: &Target, protocol: Protocol) -> (Arc<ClientConnection>, Destination) {
        let mut state = self.state.lock();
        state.requests += 1;
        let destination = Destination {
            target: target.clone(),
            protocol,
            preconnected: state.preconnected.take(),
            // The tunnel itself was counted as the first request.
            counts_as_request: state.requests > 1,
        };
        (state.conn.clone(), destination)
    }

    /// At the proxy's port, a request's URL names its destination.
    async fn route_at_proxy_port(
        &self,
        head: &request::Parts,
        has_body: bool,
    ) -> Result<(Arc<ClientConnection>, Destination), Denial> {
        let conn = self.connection_for(head).await?;
        if head.method == Method::CONNECT {
            self.hand_back_connect(conn, head, has_body);
            // This future needs no waker. When hyper's present poll returns, the server sees the CONNECT, takes
            // the socket back and drops the future.
            return pending().await;
        }
        match Destination::of_url(&head.uri) {
            Ok(destination) => Ok((conn, destination)),
            Err(denial) => {
                Err(conn.refuse(&RequestSummary::of(&head.method, &head.uri, None), denial.into()))
            }
        }
    }

    /// Authenticates a request at the proxy's port. Its credentials are usually those of the previous request, whose
    /// `ClientConnection` is then reused.
    async fn connection_for(&self, head: &request::Parts) -> Result<Arc<ClientConnection>, Denial> {
        let credentials = head.headers.get(PROXY_AUTHORIZATION).map(|value| value.as_bytes());
        let last = {
            let state = self.state.lock();
            match &state.auth {
                Auth::With(last) if last.as_deref() != credentials => state.conn.clone(),
                _ => return Ok(state.conn.clone()),
            }
        };
        let summary = || RequestSummary::at_proxy_port(&head.method, &head.uri);
        let conn =
            Box::pin(last.proxy.authenticate(last.peer, credentials, last.activity.clone(), summary)).await?;
        let mut state = self.state.lock();
        state.conn = conn.clone();
        state.auth = Auth::With(credentials.map(<[u8]>::to_vec));
        // The watch is waiting on the previous session, and must wake to move to the new one.
        last.session().wake();
        Ok(conn)
    }

    /// Releases the memory of what has been written. Call this after the connection has been polled.
    pub fn release_written(&self, client_stream: &ClientStream) {
        self.conn().release_written(|| client_stream.is_blocked());
        if let Some(frames) = self.small_frames.as_ref().filter(|frames| !frames.has_open_body()) {
            frames.clear();
        }
    }

    /// Completes when a client whose latest request was for the MCP endpoint has hung up.
    pub async fn until_tools_are_unwanted(&self, client_stream: &ClientStream) {
        loop {
            while !self.asks_tools.load(Relaxed) {
                self.on_tools_request.notified().await;
            }
            Box::pin(tokio::time::sleep(TOOLS_LOOK_EVERY)).await;
            if self.asks_tools.load(Relaxed) && client_stream.has_hung_up() {
                return;
            }
        }
    }

    /// Returns whether the connection ended between replies. Also records a head that hyper has refused by itself.
    pub fn ended_whole(&self, outcome: hyper::Result<()>) -> bool {
        let Err(error) = outcome else { return true };
        if error.is_parse() {
            self.refuse_unreadable(self.why_unreadable(&error));
        }
        // A timeout means that a kept-alive connection has waited long enough for another request.
        error.is_parse() || error.is_timeout()
    }

    pub fn refuse_unreadable(&self, denial: Denial) -> Denial {
        self.state.lock().requests += 1;
        let target = self.inside.as_ref().map(|(target, _)| target.clone());
        self.conn().refuse(&RequestSummary::unreadable(target), denial.into())
    }

    /// Explains a parse error. hyper has one error for both a long head and too many headers, and only an error's
    /// message shows that the URL was bad.
    fn why_unreadable(&self, error: &hyper::Error) -> Denial {
        if error.is_parse_too_large() {
            if self.read.since_head() < LARGEST_HEAD { TOO_MANY_HEADERS } else { TOO_LARGE }
        } else if error.to_string() == "invalid URI" {
            unreadable_url()
        } else if self.is_in_tunnel() {
            Denial::BadRequest(
                "its head cannot be read; a protocol other than HTTP needs a rule with `inspect: false`"
                    .into(),
            )
        } else {
            Denial::BadRequest("its head cannot be read".into())
        }
    }

    fn has_shown_distrust(&self, tunnel: &FlowGuard) -> bool {
        let proxy = &tunnel.conn.proxy;
        let has_hung_up_silently =
            self.tls_target().is_some() && !self.read.has_read() && !proxy.draining.load(SeqCst);
        has_hung_up_silently && proxy.trust.is_distrust(&tunnel.flow)
    }

    /// Ends the tunnel, if there is one. A tunnel needs a record of its own if it carried no request, was cut between
    /// two requests, or has an opening record.
    pub fn close_tunnel(&self) {
        let (tunnel, requests) = {
            let mut state = self.state.lock();
            (state.tunnel.take(), state.requests)
        };
        let Some(mut tunnel) = tunnel else { return };
        // An installer may open more connections to a host of files than it comes to use.
        let is_for_files = tunnel.allowed.refusal_but_for_files().is_some();
        let is_spare = is_for_files && tunnel.conn.proxy.trust.has_spoken(&tunnel.flow);
        let is_covered_by_requests = (requests > 0 || is_spare) && !tunnel.flow.log().has_opening_record;
        match tunnel.flow.check_cut() {
            _ if is_for_files && is_covered_by_requests => tunnel.leave_no_record(),
            Ok(()) | Err(Denial::TimeLimit(Timer::Idle, _)) if is_covered_by_requests => {
                tunnel.leave_no_record()
            }
            Ok(()) if self.has_shown_distrust(&tunnel) => {
                tunnel.refuse(Denial::CertificateRefused("hung up when it had seen the proxy's certificate"));
            }
            Ok(()) => tunnel.end(End::Complete),
            Err(_) => tunnel.end(End::Cut),
        }
    }
}
