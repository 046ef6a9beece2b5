//! An HTTP client for requests that Lockkeeper makes itself. It follows no redirect, and reads no
//! body without a cap.

use std::sync::Arc;

use bytes::{Bytes, BytesMut};
use http::{Request, Response};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use lockkeeper_policy::{Allowed, Denial, SharePermit};

use crate::{Body, Decoder, OrgDialer, Pool, PooledConn, Protocol, SendError, StreamWindow, Upstream};

/// A client whose connections serve a whole organisation. That is safe, since Lockkeeper writes every request on them.
pub struct Client(Arc<Pool>);

/// Whether a request may be sent again after a kept connection fails.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Retry {
    Idempotent,
    /// The request goes out once, on a new connection. If a kept connection closed just as it was used, nobody could
    /// tell whether the origin had acted.
    Never,
}

/// A reply's body. Dropping it before its end closes the connection.
pub struct CappedBody {
    body: Incoming,
    pooled: Option<PooledConn>,
    read: u64,
    /// The decoder, and the number of decoded bytes that it has produced.
    decoder: Option<Box<(Decoder, u64)>>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BodyError {
    TooLarge,
    EndedEarly,
}

impl Client {
    pub fn new(dialer: Arc<OrgDialer>) -> Self {
        Self(Pool::new(dialer))
    }

    /// Sends `request`, whose URL must be absolute and must name the target that was `allowed`.
    pub async fn send(
        &self,
        allowed: &Allowed,
        request: Request<Bytes>,
        retry: Retry,
    ) -> Result<Response<CappedBody>, SendError> {
        let protocol = Protocol { tls: request.uri().scheme_str() != Some("http"), http2: false };
        let upstream = Upstream {
            allowed,
            protocol,
            window: StreamWindow::Narrow,
            budget: None,
            preconnected: None,
            client: 0,
            on_dialled: &|_| {},
            on_connected: &|| {},
        };
        let (response, pooled) = match retry {
            Retry::Idempotent => self.0.send(upstream, request.map(Body::whole)).await?,
            Retry::Never => Box::pin(self.0.send_on_new(upstream, request.map(Body::whole), false)).await?,
        };
        Ok(response.map(|body| CappedBody { body, pooled: Some(pooled), read: 0, decoder: None }))
    }

    /// Checks whether the address guard would let a request go to the `allowed` target now, without connecting.
    pub async fn check(&self, allowed: &Allowed, tls: bool) -> Result<(), Denial> {
        self.0.dialer.route_for(allowed, tls).await.map(drop)
    }

    /// Takes a permit for a connection that is held open while nobody waits on it.
    pub fn room_to_idle(&self) -> Option<SharePermit> {
        self.0.dialer.idle.take()
    }

    /// Closes the connections that have been idle too long. Returns true if no connection is left.
    pub fn expire(&self) -> bool {
        self.0.expire()
    }
}

impl CappedBody {
    /// Decodes the body as it is read. The cap then applies to both the encoded and the decoded size.
    pub fn decode_with(&mut self, decoder: Decoder) {
        self.decoder = Some(Box::new((decoder, 0)));
    }

    /// Returns the next piece of the body, or `None` at its end. Fails if the whole body is larger than `cap` bytes.
    pub async fn next(&mut self, cap: u64) -> Result<Option<Bytes>, BodyError> {
        while let Some((decoder, given)) = self.decoder.as_deref_mut() {
            if let Some(piece) = decoder.next_piece().map_err(|_| BodyError::EndedEarly)? {
                *given += piece.len() as u64;
                return if *given > cap { Err(BodyError::TooLarge) } else { Ok(Some(piece)) };
            }
            match (self.next_as_sent(cap).await?, self.decoder.as_deref_mut()) {
                (Some(packed), Some((decoder, _))) => decoder.feed(packed),
                (None, Some((decoder, _))) if decoder.finish().is_err() => return Err(BodyError::EndedEarly),
                _ => return Ok(None),
            }
        }
        self.next_as_sent(cap).await
    }

    async fn next_as_sent(&mut self, cap: u64) -> Result<Option<Bytes>, BodyError> {
        if let Some(pooled) = &self.pooled {
            pooled.allow_large_reads();
        }
        loop {
            if self.read.saturating_add(self.body.size_hint().lower()) > cap {
                return Err(BodyError::TooLarge);
            }
            let Some(frame) = self.body.frame().await else {
                if let Some(pooled) = self.pooled.take() {
                    pooled.finish();
                }
                return Ok(None);
            };
            if let Ok(piece) = frame.map_err(|_| BodyError::EndedEarly)?.into_data() {
                self.read += piece.len() as u64;
                return if self.read > cap { Err(BodyError::TooLarge) } else { Ok(Some(piece)) };
            }
        }
    }

    pub async fn whole(&mut self, cap: u64) -> Result<Bytes, BodyError> {
        let mut whole = BytesMut::with_capacity(self.body.size_hint().lower().min(cap).min(1 << 20) as usize);
        while let Some(piece) = self.next(cap).await? {
            whole.extend_from_slice(&piece);
        }
        Ok(whole.freeze())
    }

    /// Returns the uncapped body for the proxy, which counts and caps what it forwards. Returns `None` if the body has
    /// been read to its end.
    pub fn into_stream(self) -> Option<(Incoming, PooledConn)> {
        Some((self.body, self.pooled?))
    }
}
