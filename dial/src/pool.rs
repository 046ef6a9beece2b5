//! Keeps connections to origins alive between requests.
//!
//! Each session has its own pool. A connection shared between sessions would let one of them
//! leave half a request on it and be answered with another's, credential included.

use std::{error::Error as _, sync::Arc, time::Duration};

use foldhash::HashMap;
use http::{Request, Response, header::UPGRADE};
use hyper::body::Incoming;
use lockkeeper_policy::{Allowed, BufferBudget, Denial, SharePermit, Target, Timer};
use parking_lot::Mutex;
use tokio::{sync::watch, time::Instant};

use crate::{
    Body, Connected, CountedBody, Dialled, OrgDialer, Protocol, Route, StreamWindow,
    conn::{HEAD_TOO_LARGE, Sent, UpstreamConn},
    transport::{Handshake, Transport, WANTS_CERTIFICATE},
};

/// The most idle connections in one pool. The limit covers all origins together, since each connection holds buffers.
const MOST_IDLE: usize = 128;
const IDLE_TIME: Duration = Duration::from_secs(30);

/// An HTTP/2 origin has said that it did not act on the request.
pub const REFUSED_STREAM: Denial = Denial::UpstreamFailed("turned the request away unread; send it again");

type PoolKey = (Target, Protocol, StreamWindow);

/// The kept-alive connections of one session, or of one [`Client`](crate::Client).
pub struct Pool {
    pub(crate) dialer: Arc<OrgDialer>,
    idle: Mutex<HashMap<PoolKey, Vec<Idle>>>,
}

struct Idle {
    conn: UpstreamConn,
    since: Instant,
    /// The [`Upstream::client`] that used the connection last.
    client: usize,
    _descriptor: SharePermit,
}

/// Where a request is to go.
pub struct Upstream<'a> {
    pub allowed: &'a Allowed,
    pub protocol: Protocol,
    pub window: StreamWindow,
    /// The budget for the memory that the connection holds beyond its flow-control window.
    pub budget: Option<&'a Arc<BufferBudget>>,
    pub preconnected: Option<Preconnected>,
    /// Identifies the client connection that the request came from. An HTTP/2 connection to an origin serves one client
    /// connection at a time, so that one client's streams never wait for another's.
    pub client: usize,
    /// Called with each address as it is tried, since the caller may not wait for the outcome.
    pub on_dialled: &'a (dyn Fn(Dialled) + Sync),
    /// Called when there is a connection, and the request is about to go out on it.
    pub on_connected: &'a (dyn Fn() + Sync),
}

/// The look-up or TCP connection that was made for this target when its tunnel was opened, and need not be repeated.
pub enum Preconnected {
    Routed(Route),
    Connected(Connected),
}

/// The reason why a request got no reply.
#[derive(Debug)]
pub struct SendError {
    pub denial: Denial,
    /// Whether the origin may have acted on the request.
    pub maybe_sent: bool,
}

/// Keeps a reply's connection open. Dropping it without [`PooledConn::finish`] closes the connection.
pub struct PooledConn {
    pool: Arc<Pool>,
    key: PoolKey,
    conn: Option<UpstreamConn>,
    upload: Option<watch::Receiver<()>>,
    is_answered: bool,
    is_finished: bool,
}

impl Upstream<'_> {
    fn key(&self) -> PoolKey {
        (self.allowed.target().clone(), self.protocol, self.window)
    }
}

impl Pool {
    pub fn new(dialer: Arc<OrgDialer>) -> Arc<Self> {
        Arc::new(Self { dialer, idle: Mutex::default() })
    }

    /// Sends `request`. If a kept connection turns out to be dead and a retry can do no harm, the request is sent again
    /// on a new connection.
    pub async fn send(
        self: &Arc<Self>,
        upstream: Upstream<'_>,
        mut request: Request<Body>,
    ) -> Result<(Response<Incoming>, PooledConn), SendError> {
        let key = upstream.key();
        let idempotent = request.method().is_idempotent();
        let spare_body = request.body().try_clone().filter(|_| idempotent);
        // A streamed PUT cannot be held for a retry, so it does not risk a kept connection.
        let wants_new = idempotent && spare_body.is_none()
            || matches!(upstream.preconnected, Some(Preconnected::Connected(_)))
            || !upstream.protocol.tls
                && self.dialer.parent_proxy().is_some()
                && request.headers().contains_key(UPGRADE);
        let mut maybe_sent = false;

        if !wants_new && let Some(conn) = self.take(&key, upstream.client).await {
            conn.check(&request)?;
            (upstream.on_dialled)(conn.dialled);
            (upstream.on_connected)();
            let spare = spare_body.map(|body| copy(&request, body));

            let (sent, pooled) = self.start_request(key, conn, request);
            match sent.await {
                Ok(response) => return pooled.answered(response),
                Err(mut failed) => {
                    log_failure(upstream.allowed, failed.error(), "a kept connection to an origin failed");
                    let unsent = failed.take_message();
                    maybe_sent = unsent.is_none() && no_reply(failed.error()).maybe_sent;
                    // A reply that we could not read came from a live origin, and would come again.
                    let spare = spare.filter(|_| !failed.error().is_parse());
                    request = unsent.or(spare).ok_or_else(|| no_reply(failed.error()))?;
                }
            }
        }

        // The future is boxed, since every request's future would otherwise include its size.
        Box::pin(self.send_on_new(upstream, request, maybe_sent)).await
    }

    /// Sends `request` once, on a new connection, which cannot have gone stale.
    pub async fn send_on_new(
        self: &Arc<Self>,
        upstream: Upstream<'_>,
        request: Request<Body>,
        maybe_sent: bool,
    ) -> Result<(Response<Incoming>, PooledConn), SendError> {
        let key = upstream.key();
        let client = upstream.client;
        let allowed = upstream.allowed;
        let on_connected = upstream.on_connected;
        let is_upgrade = request.headers().contains_key(UPGRADE);
        let conn =
            self.open(upstream, is_upgrade).await.map_err(|denial| SendError { denial, maybe_sent })?;
        conn.check(&request)?;
        on_connected();
        if let Some(shared) = conn.share() {
            self.keep(key.clone(), shared, client);
        }

        let (sent, pooled) = self.start_request(key, conn, request);
        match sent.await {
            Ok(response) => pooled.answered(response),
            Err(failed) => {
                log_failure(allowed, failed.error(), "a new connection to an origin failed");
                let mut failure = no_reply(failed.error());
                // Under TLS 1.3 our side of the handshake completes before the origin rejects the lack of a client
                // certificate.
                if pooled.was_asked_for_certificate()
                    && !failed.error().is_parse()
                    && failure.denial != REFUSED_STREAM
                {
                    failure.denial = WANTS_CERTIFICATE;
                }
                Err(SendError { maybe_sent: maybe_sent || failure.maybe_sent, ..failure })
            }
        }
    }

    /// Closes the connections that have been idle too long. Returns true if the pool is then empty.
    pub fn expire(&self) -> bool {
        let mut idle = self.idle.lock();
        idle.retain(|_, kept| {
            kept.retain(|idle| idle.since.elapsed() < IDLE_TIME && !idle.conn.is_closed());
            !kept.is_empty()
        });
        idle.is_empty()
    }

    pub fn clear(&self) {
        self.idle.lock().clear();
    }

    async fn open(&self, upstream: Upstream<'_>, is_upgrade: bool) -> Result<UpstreamConn, Denial> {
        let connect = async |route: Route| {
            (upstream.on_dialled)(route.first());
            match upstream.protocol {
                Protocol { tls: false, http2: false } => route.connect_for_plain_http(is_upgrade).await,
                _ => Ok((route.connect().await?, None)),
            }
        };
        let (Connected { stream, dialled }, forwarding) = match upstream.preconnected {
            Some(Preconnected::Connected(connected)) => (connected, None),
            Some(Preconnected::Routed(route)) => connect(route).await?,
            None => connect(self.dialer.route_for(upstream.allowed, upstream.protocol.tls).await?).await?,
        };
        (upstream.on_dialled)(dialled);
        let shared = &self.dialer.shared;
        let protocol = upstream.protocol;
        let handshakes = async {
            let Handshake { transport, was_asked_for_certificate } = if protocol.tls {
                shared.tls.handshake(&upstream.allowed.target().host, stream, protocol.http2).await?
            } else {
                Handshake { transport: Transport::Plain(stream), was_asked_for_certificate: false }
            };
            let conn =
                UpstreamConn::new(transport, dialled, protocol, upstream.window, upstream.budget).await;
            let mut conn = conn.map_err(|_| {
                if was_asked_for_certificate {
                    WANTS_CERTIFICATE
                } else {
                    Denial::UpstreamFailed("does not speak HTTP")
                }
            })?;
            conn.was_asked_for_certificate = was_asked_for_certificate;
            conn.forwarding = forwarding;
            Ok(conn)
        };
        tokio::time::timeout(shared.connect_timeout.duration(), handshakes)
            .await
            .unwrap_or(Err(Denial::TimeLimit(Timer::Connect, shared.connect_timeout)))
    }

    async fn take(&self, key: &PoolKey, client: usize) -> Option<UpstreamConn> {
        loop {
            let mut conn = {
                let mut idle = self.idle.lock();
                let kept = idle.get_mut(key)?;
                let at = kept.iter().rposition(|idle| idle.client == client || !idle.conn.is_in_use())?;
                let chosen = kept.get_mut(at)?;
                chosen.since = Instant::now();
                chosen.client = client;
                if let Some(frames) = chosen.conn.small_frames().filter(|_| !chosen.conn.is_in_use()) {
                    frames.clear();
                }
                chosen.conn.share().filter(|conn| !conn.is_closed()).unwrap_or_else(|| kept.remove(at).conn)
            };
            if conn.is_usable().await {
                return Some(conn);
            }
        }
    }

    fn keep(&self, key: PoolKey, conn: UpstreamConn, client: usize) {
        let Some(descriptor) = self.dialer.idle.take() else { return };
        let mut idle = self.idle.lock();
        if idle.values().map(Vec::len).sum::<usize>() >= MOST_IDLE {
            idle.retain(|_, kept| !kept.is_empty());
            if let Some(oldest) = idle.values_mut().min_by_key(|kept| kept.first().map(|idle| idle.since)) {
                oldest.remove(0);
            }
        }
        idle.entry(key).or_default().push(Idle {
            conn,
            since: Instant::now(),
            client,
            _descriptor: descriptor,
        });
    }

    /// Begins to send `request`.
    fn start_request(
        self: &Arc<Self>,
        key: PoolKey,
        mut conn: UpstreamConn,
        request: Request<Body>,
    ) -> (impl Future<Output = Sent> + use<>, PooledConn) {
        let upload = request.body().progress();
        (
            conn.send(request),
            PooledConn {
                pool: self.clone(),
                key,
                conn: Some(conn),
                upload,
                is_answered: false,
                is_finished: false,
            },
        )
    }

    fn forget(&self, key: &PoolKey, conn: &UpstreamConn) {
        if let Some(kept) = self.idle.lock().get_mut(key) {
            kept.retain(|idle| !idle.conn.is_same(conn));
        }
    }
}

impl PooledConn {
    fn answered(mut self, response: Response<Incoming>) -> Result<(Response<Incoming>, Self), SendError> {
        self.is_answered = true;
        if let Some(forwarding) = self.conn.as_ref().and_then(|conn| conn.forwarding.as_ref()) {
            forwarding.check_reply(&response)?;
        }
        Ok((response, self))
    }

    /// Whether the origin asked for a client certificate when this connection was made. None was sent.
    pub fn was_asked_for_certificate(&self) -> bool {
        self.conn.as_ref().is_some_and(|conn| conn.was_asked_for_certificate)
    }

    pub fn is_http2(&self) -> bool {
        self.conn.as_ref().is_some_and(UpstreamConn::is_shared)
    }

    /// An HTTP/1 reply is read 8 KiB at a time until this is called, and then 64 KiB at a time.
    pub fn allow_large_reads(&self) {
        if let Some(conn) = &self.conn {
            conn.allow_large_reads();
        }
    }

    /// Wraps this reply's `body`, so that its small HTTP/2 frames are released from the budget as they are read.
    pub fn counted(&self, body: Incoming) -> CountedBody {
        CountedBody::new(body, self.conn.as_ref().and_then(UpstreamConn::small_frames).cloned())
    }

    /// Whether the request's body is still being sent. An origin may answer before it has read the whole request.
    pub fn is_uploading(&self) -> bool {
        self.upload.as_ref().is_some_and(|upload| upload.has_changed().is_ok())
    }

    pub async fn upload_ended(&mut self) {
        if let Some(upload) = &mut self.upload {
            upload.changed().await.ok();
        }
    }

    /// Lets the connection serve another request. Call this once the reply has been read to its end.
    pub fn finish(mut self) {
        self.is_finished = true;
        let is_uploading = self.is_uploading();
        if let Some(conn) = self.conn.take_if(|conn| !conn.is_shared() && !is_uploading) {
            self.pool.keep(self.key.clone(), conn, 0);
        }
    }
}

impl Drop for PooledConn {
    /// Removes an HTTP/2 connection from the pool in three cases:
    ///
    /// - A request went unanswered, so the connection may have died without a sign.
    /// - An upload is still running. If the origin never reads it, it ends only when the connection does.
    /// - The reply was abandoned while small frames are charged. They stay counted until all streams have ended.
    fn drop(&mut self) {
        let has_lost_count = || {
            self.conn.as_ref().and_then(UpstreamConn::small_frames).is_some_and(|frames| frames.are_charged())
        };
        let is_suspect = !self.is_answered || self.is_uploading() || !self.is_finished && has_lost_count();
        if let Some(conn) = self.conn.as_ref().filter(|conn| conn.is_shared() && is_suspect) {
            self.pool.forget(&self.key, conn);
        }
    }
}

fn copy(request: &Request<Body>, body: Body) -> Request<Body> {
    let mut copy = Request::new(body);
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.headers_mut() = request.headers().clone();
    // The extensions hold the letter case of the header names.
    *copy.extensions_mut() = request.extensions().clone();
    copy
}

/// Logs only hyper's own words and fixed codes. The text of an error's source can quote the origin, and so can hold a
/// secret.
fn log_failure(allowed: &Allowed, error: &hyper::Error, message: &str) {
    let source = error.source();
    let io = source.and_then(|source| source.downcast_ref::<std::io::Error>()).map(std::io::Error::kind);
    let http2 = source.and_then(|source| source.downcast_ref::<h2::Error>()).and_then(h2::Error::reason);
    tracing::debug!(
        host = allowed.target().host.as_str(),
        %error,
        io = io.map(tracing::field::display),
        http2 = http2.map(tracing::field::debug),
        "{message}"
    );
}

/// Describes `error` in fixed words, since an error's text can quote the origin, and so can hold a secret.
fn no_reply(error: &hyper::Error) -> SendError {
    let reset = error.source().and_then(|source| source.downcast_ref::<h2::Error>());
    // After a GOAWAY, only the streams above its last stream ID get this error (RFC 9113, section 8.7).
    let is_unread =
        |reset: &h2::Error| reset.is_go_away() || reset.reason() == Some(h2::Reason::REFUSED_STREAM);
    if reset.is_some_and(|reset| reset.is_remote() && is_unread(reset)) {
        return SendError { denial: REFUSED_STREAM, maybe_sent: false };
    }
    let what = if error.is_parse_too_large() {
        HEAD_TOO_LARGE
    } else if error.is_parse() {
        "sent a reply that is not HTTP"
    } else {
        "closed the connection without a reply"
    };
    SendError { denial: Denial::UpstreamFailed(what), maybe_sent: true }
}
