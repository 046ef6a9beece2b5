//! One HTTP connection to an origin.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::Either;
use http::{
    HeaderValue, Request, Response, Uri, Version,
    header::{HOST, TRANSFER_ENCODING},
    uri::Scheme,
};
use http_body_util::BodyExt;
use hyper::{
    body::{Body as _, Incoming},
    client::conn::{TrySendError, http1, http2},
};
use hyper_util::rt::TokioIo;
use lockkeeper_policy::{BufferBudget, Target};
use parking_lot::Mutex;
use rustls::ClientConfig;
use tokio::task::JoinSet;

use crate::{
    Body, BoxError, Dialled, FrameCounting, SendError, SmallFrames, batching::batched,
    early_response::EarlyResponseIo, parent::Forwarding, socket, transport::Transport,
};

const LARGEST_HEAD: usize = 128 << 10;
const MOST_HEADERS: usize = 1000;
pub(crate) const HEAD_TOO_LARGE: &str =
    "sent a reply whose head is larger than 128KiB, or has more than 1000 headers";
/// The size of a read is one byte less than a size of hyper's buffer, because a read that fills the buffer doubles it.
const SMALL_READ: usize = (8 << 10) - 1;
const LARGE_READ: usize = (64 << 10) - 1;
/// The most streams that a sandbox can open on one connection.
const MOST_STREAMS: u32 = 100;

/// How much of one reply an HTTP/2 origin may send ahead of its reader.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum StreamWindow {
    Narrow,
    Wide,
}

impl StreamWindow {
    pub const fn bytes(self) -> u32 {
        match self {
            Self::Narrow => 32 << 10,
            Self::Wide => 512 << 10,
        }
    }
}

/// The protocol to use with an origin. HTTP/2 is used only where the sandbox used it, as it would be without a proxy.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Protocol {
    pub tls: bool,
    /// Whether to use HTTP/2. Under TLS it is offered through ALPN, and without TLS it is assumed.
    pub http2: bool,
}

/// A handle to a connection. The connection closes when its last handle is dropped, whatever it was doing.
pub(crate) struct UpstreamConn {
    sender: Sender,
    pub dialled: Dialled,
    /// Set if the connection ends at the parent proxy.
    pub forwarding: Option<Arc<Forwarding>>,
    /// Whether the origin asked for a client certificate in the TLS handshake. None was sent.
    pub was_asked_for_certificate: bool,
    tls: bool,
    tasks: Arc<Tasks>,
}

enum Sender {
    /// An HTTP/1 sender, and the most bytes that one read on its connection returns.
    One(http1::SendRequest<Body>, Arc<AtomicUsize>),
    Two(http2::SendRequest<Body>, Option<Arc<SmallFrames>>),
}

pub(crate) type Sent = Result<Response<Incoming>, TrySendError<Request<Body>>>;

type Tasks = Mutex<JoinSet<()>>;

/// Ties the tasks that hyper starts to their connection.
#[derive(Clone)]
struct Spawner(std::sync::Weak<Tasks>);

impl<F: Future<Output: Send> + Send + 'static> hyper::rt::Executor<F> for Spawner {
    fn execute(&self, task: F) {
        let Some(tasks) = self.0.upgrade() else { return };
        let mut tasks = tasks.lock();
        while tasks.try_join_next().is_some() {}
        tasks.spawn(async { drop(task.await) });
    }
}

impl UpstreamConn {
    /// Small HTTP/2 frames that wait for their reader count against `budget`.
    pub async fn new(
        transport: Transport,
        dialled: Dialled,
        protocol: Protocol,
        window: StreamWindow,
        budget: Option<&Arc<BufferBudget>>,
    ) -> hyper::Result<Self> {
        use hyper::rt::Executor;
        let tasks = Arc::new(Tasks::default());
        let spawner = Spawner(Arc::downgrade(&tasks));
        let sender = if transport.agreed_on_http2() || protocol.http2 && !protocol.tls {
            let frames = budget.map(SmallFrames::new);
            let (sender, connection) = http2::Builder::new(spawner.clone())
                // This limit holds until the origin's SETTINGS frame gives its own.
                .initial_max_send_streams(1)
                .initial_stream_window_size(window.bytes())
                // The connection's window has room for every stream's, so an unread reply blocks no other.
                .initial_connection_window_size(MOST_STREAMS * window.bytes())
                .max_header_list_size(LARGEST_HEAD as u32)
                .handshake(TokioIo::new(FrameCounting::new(transport, 0, frames.clone())))
                .await?;
            spawner.execute(connection);
            Sender::Two(sender, frames)
        } else {
            let read_size = Arc::new(AtomicUsize::new(SMALL_READ));
            let (sender, connection) = http1::Builder::new()
                .preserve_header_case(true)
                .title_case_headers(true)
                .allow_spaces_after_header_name_in_responses(true)
                .allow_obsolete_multiline_headers_in_responses(true)
                .ignore_invalid_headers_in_responses(true)
                .max_headers(MOST_HEADERS)
                .max_buf_size(LARGEST_HEAD)
                .handshake(TokioIo::new(EarlyResponseIo::new(transport, read_size.clone())))
                .await?;
            spawner.execute(batched(connection.with_upgrades()));
            Sender::One(sender, read_size)
        };
        Ok(Self {
            sender,
            dialled,
            forwarding: None,
            was_asked_for_certificate: false,
            tls: protocol.tls,
            tasks,
        })
    }

    /// Returns another handle if this is an HTTP/2 connection, which carries many requests at once.
    pub fn share(&self) -> Option<Self> {
        let Sender::Two(sender, frames) = &self.sender else { return None };
        Some(Self {
            sender: Sender::Two(sender.clone(), frames.clone()),
            tasks: self.tasks.clone(),
            forwarding: None,
            ..*self
        })
    }

    pub fn is_shared(&self) -> bool {
        matches!(self.sender, Sender::Two(..))
    }

    /// Raises the size of HTTP/1 reads for the rest of the current reply.
    pub fn allow_large_reads(&self) {
        if let Sender::One(_, read_size) = &self.sender {
            read_size.store(LARGE_READ, Relaxed);
        }
    }

    pub fn small_frames(&self) -> Option<&Arc<SmallFrames>> {
        match &self.sender {
            Sender::One(..) => None,
            Sender::Two(_, frames) => frames.as_ref(),
        }
    }

    /// Whether another handle has a request on this connection.
    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.tasks) > 1
    }

    pub fn is_same(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.tasks, &other.tasks)
    }

    pub fn is_closed(&self) -> bool {
        match &self.sender {
            Sender::One(sender, _) => sender.is_closed(),
            Sender::Two(sender, _) => sender.is_closed(),
        }
    }

    /// Whether the connection can take a request. After an HTTP/1 reply this may wait briefly, since the connection's
    /// own task needs a moment to notice that the reply has ended.
    pub async fn is_usable(&mut self) -> bool {
        match &mut self.sender {
            Sender::One(sender, _) if !sender.is_ready() => {
                matches!(
                    Box::pin(tokio::time::timeout(Duration::from_millis(50), sender.ready())).await,
                    Ok(Ok(()))
                )
            }
            _ => !self.is_closed(),
        }
    }

    /// Refuses a request that must not go out on this connection.
    pub fn check(&self, request: &Request<Body>) -> Result<(), SendError> {
        let checked = if self.forwarding.is_some() { Forwarding::check(request) } else { Ok(()) };
        checked.map_err(|denial| SendError { denial, maybe_sent: false })
    }

    /// Sends a request that has a `Host` header, in this connection's version of HTTP.
    pub fn send(&mut self, mut request: Request<Body>) -> impl Future<Output = Sent> + use<> {
        match &mut self.sender {
            Sender::One(sender, read_size) => {
                read_size.store(SMALL_READ, Relaxed);
                as_http1(&mut request);
                if let Some(forwarding) = &self.forwarding {
                    forwarding.address(&mut request);
                }
                Either::Left(sender.try_send_request(request))
            }
            Sender::Two(sender, _) => {
                as_http2(&mut request, self.tls);
                Either::Right(sender.try_send_request(request))
            }
        }
    }
}

fn as_http1(request: &mut Request<Body>) {
    *request.version_mut() = Version::HTTP_11;
    if let Some(authority) = request.uri().authority() {
        if !request.headers().contains_key(HOST)
            && let Ok(host) = HeaderValue::from_str(authority.as_str())
        {
            request.headers_mut().insert(HOST, host);
        }
        *request.uri_mut() = request.uri().path_and_query().cloned().map(Uri::from).unwrap_or_default();
    }
    // Left to itself, hyper would drop a GET's body of unknown length.
    if request.body().size_hint().exact().is_none() {
        request.headers_mut().insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
}

fn as_http2(request: &mut Request<Body>, tls: bool) {
    *request.version_mut() = Version::HTTP_2;
    let Some(host) = request.headers_mut().remove(HOST) else { return };
    let mut parts = request.uri().clone().into_parts();
    parts.scheme = Some(if tls { Scheme::HTTPS } else { Scheme::HTTP });
    parts.authority = host.as_bytes().try_into().ok();
    // Without an authority the request fails, which is right.
    *request.uri_mut() = Uri::from_parts(parts).unwrap_or_default();
}

/// Sends one request from the command line to Lockkeeper's own API. The connection lasts as long as the body is read.
pub async fn request_own_api(
    target: &Target,
    tls: Option<ClientConfig>,
    request: Request<Body>,
) -> Result<Response<Body>, BoxError> {
    let protocol = Protocol { tls: tls.is_some(), http2: false };
    let transport = socket::open_own_server(target, tls).await?;
    let dialled = Dialled::directly(transport.socket().peer_addr()?.ip());
    let mut conn = UpstreamConn::new(transport, dialled, protocol, StreamWindow::Wide, None).await?;
    let response = conn.send(request).await.map_err(TrySendError::into_error)?;
    conn.allow_large_reads();
    Ok(response.map(|body| Body::stream(body.map_frame(move |frame| (frame, &conn).0).map_err(Into::into))))
}
