//! Kept-alive connections to origins.
//!
//! Each session has its own pool. A connection shared between sessions would let one of them
//! leave half a request on it and be answered with another's, credential included.

use std::{
    net::IpAddr,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use http::{Request, Response};
use hyper::body::Incoming;
use lockkeeper_policy::{Allowed, Denial, Held, Target, Timer};
use parking_lot::Mutex;

use crate::{Body, Connected, OrgDialer, Protocol, Route, link::Link, transport::Transport};

const IDLE_PER_ORIGIN: usize = 128;
const IDLE_TIME: Duration = Duration::from_secs(30);

type Key = (Target, Protocol);

pub struct Pool {
    dialer: Arc<OrgDialer>,
    idle: Mutex<HashMap<Key, Vec<Idle>>>,
}

struct Idle {
    link: Link,
    since: Instant,
    _descriptor: Held,
}

/// Where a request is to go.
pub struct Upstream<'a> {
    pub allowed: &'a Allowed,
    pub protocol: Protocol,
    pub head_start: Option<HeadStart>,
}

/// What was done for this same target when its tunnel was opened, and need not be done again.
pub enum HeadStart {
    Routed(Route),
    Connected(Connected),
}

#[derive(Debug)]
pub struct Failure {
    pub denial: Denial,
    pub address: Option<IpAddr>,
    /// Whether the origin may have acted on the request.
    pub maybe_sent: bool,
}

/// Keeps a reply's connection open. Dropping it without [`Lease::finish`] closes the connection.
pub struct Lease {
    pool: Arc<Pool>,
    key: Key,
    link: Option<Link>,
    address: IpAddr,
    upload: Weak<()>,
}

impl Pool {
    pub fn new(dialer: Arc<OrgDialer>) -> Arc<Self> {
        Arc::new(Self { dialer, idle: Mutex::default() })
    }

    /// Sends `request` once, or twice if a kept connection turns out dead and that can do no harm.
    pub async fn send(
        self: &Arc<Self>,
        upstream: Upstream<'_>,
        mut request: Request<Body>,
    ) -> Result<(Response<Incoming>, Lease), Failure> {
        let key = (upstream.allowed.target().clone(), upstream.protocol);
        let idempotent = request.method().is_idempotent();
        let spare_body = request.body().try_clone().filter(|_| idempotent);
        // A long PUT cannot be held for a retry, so it takes no chance on a kept connection.
        let wants_new = idempotent && spare_body.is_none()
            || matches!(upstream.head_start, Some(HeadStart::Connected(_)));
        let mut maybe_sent = false;

        if !wants_new && let Some(mut link) = self.take(&key).await {
            let spare = spare_body.map(|body| copy(&request, body));
            let upload = request.body().progress();
            match link.send(request).await {
                Ok(response) => return Ok((response, self.lease(key, link, upload))),
                Err(mut failed) => {
                    self.forget(&key, &link);
                    let unsent = failed.take_message();
                    maybe_sent = unsent.is_none();
                    // A reply that we could not read came from a live origin, and would come again.
                    let spare = spare.filter(|_| !failed.error().is_parse());
                    request = unsent.or(spare).ok_or_else(|| no_reply(failed.error(), &link))?;
                }
            }
        }

        let mut link =
            Box::pin(self.open(upstream)).await.map_err(|failure| Failure { maybe_sent, ..failure })?;
        if let Some(shared) = link.share() {
            self.keep(key.clone(), shared);
        }
        let upload = request.body().progress();
        match link.send(request).await {
            Ok(response) => Ok((response, self.lease(key, link, upload))),
            Err(failed) => Err(no_reply(failed.error(), &link)),
        }
    }

    /// Closes the connections that have been idle too long. True if none is left.
    pub fn expire(&self) -> bool {
        let mut idle = self.idle.lock();
        idle.retain(|_, kept| {
            kept.retain(|idle| idle.since.elapsed() < IDLE_TIME && !idle.link.is_closed());
            !kept.is_empty()
        });
        idle.is_empty()
    }

    pub fn clear(&self) {
        self.idle.lock().clear();
    }

    async fn open(&self, upstream: Upstream<'_>) -> Result<Link, Failure> {
        let unsent = |address| move |denial| Failure { denial, address, maybe_sent: false };
        let connect = async |route: Route| {
            let address = route.first();
            route.connect().await.map_err(unsent(Some(address)))
        };
        let Connected { stream, address } = match upstream.head_start {
            Some(HeadStart::Connected(connected)) => connected,
            Some(HeadStart::Routed(route)) => connect(route).await?,
            None => connect(self.dialer.route(upstream.allowed).await.map_err(unsent(None))?).await?,
        };
        let (shared, protocol) = (&self.dialer.shared, upstream.protocol);
        let handshakes = async {
            let transport = match protocol.tls {
                true => shared.tls.handshake(&upstream.allowed.target().host, stream, protocol.http2).await?,
                false => Transport::Plain(stream),
            };
            Link::new(transport, address, protocol)
                .await
                .map_err(|_| Denial::UpstreamFailed("does not speak HTTP"))
        };
        tokio::time::timeout(shared.connect_timeout.duration(), handshakes)
            .await
            .unwrap_or(Err(Denial::TimeLimit(Timer::Connect, shared.connect_timeout)))
            .map_err(unsent(Some(address)))
    }

    async fn take(&self, key: &Key) -> Option<Link> {
        loop {
            let mut link = {
                let mut idle = self.idle.lock();
                let kept = idle.get_mut(key)?;
                let last = kept.last_mut()?;
                last.since = Instant::now();
                match last.link.share().filter(|link| !link.is_closed()) {
                    Some(shared) => shared,
                    None => kept.pop()?.link,
                }
            };
            if link.is_usable().await {
                return Some(link);
            }
        }
    }

    fn keep(&self, key: Key, link: Link) {
        let Some(descriptor) = self.dialer.idle.take() else { return };
        let mut idle = self.idle.lock();
        let kept = idle.entry(key).or_default();
        if kept.len() < IDLE_PER_ORIGIN {
            kept.push(Idle { link, since: Instant::now(), _descriptor: descriptor });
        }
    }

    fn forget(&self, key: &Key, link: &Link) {
        if let Some(kept) = self.idle.lock().get_mut(key) {
            kept.retain(|idle| !idle.link.is_same(link));
        }
    }

    fn lease(self: &Arc<Self>, key: Key, link: Link, upload: Weak<()>) -> Lease {
        Lease { pool: self.clone(), key, address: link.address, link: Some(link), upload }
    }
}

impl Lease {
    pub fn address(&self) -> IpAddr {
        self.address
    }

    /// The reply has been read to its end, so the connection can serve another request.
    pub fn finish(mut self) {
        if let Some(link) = self.link.take_if(|link| !link.is_shared() && self.upload.strong_count() == 0) {
            self.pool.keep(self.key.clone(), link);
        }
    }
}

impl Drop for Lease {
    /// An upload that the origin never reads ends only with its connection, so that one takes no more.
    fn drop(&mut self) {
        if let Some(link) =
            self.link.as_ref().filter(|link| link.is_shared() && self.upload.strong_count() > 0)
        {
            self.pool.forget(&self.key, link);
        }
    }
}

fn copy(request: &Request<Body>, body: Body) -> Request<Body> {
    let mut copy = Request::new(body);
    *copy.method_mut() = request.method().clone();
    *copy.uri_mut() = request.uri().clone();
    *copy.headers_mut() = request.headers().clone();
    copy
}

/// In our own words: an error's text can hold the origin's, and those can hold a secret.
fn no_reply(error: &hyper::Error, link: &Link) -> Failure {
    let what = match () {
        () if error.is_parse_too_large() => "sent a reply whose head is too large",
        () if error.is_parse() => "sent a reply that is not HTTP",
        () => "closed the connection without a reply",
    };
    Failure { denial: Denial::UpstreamFailed(what), address: Some(link.address), maybe_sent: true }
}
