//! Reads a held request's body. Its bytes are not charged here, since they do not leave.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::request;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, SizeHint};
use lockkeeper_dial::{BoxError, CountedBody};
use lockkeeper_policy::{
    BufferUse, Content, ContentKind, Denial, LONGEST_GRAPHQL, Operations, PushReader, Reservation,
};
use lockkeeper_state::{
    Direction,
    approvals::{Asking, BodyPieces},
};

use crate::{
    flow::Flow,
    http::request_body::{MeteredBody, RequestBody},
};

/// A client's body, whose beginning may have been read in order to judge the request.
pub(super) struct ReadAhead {
    beginning: Vec<u8>,
    memory: Reservation,
    rest: CountedBody,
    has_ended: bool,
    read: u64,
    flow: Arc<Flow>,
}

impl ReadAhead {
    pub fn new(rest: CountedBody, flow: &Arc<Flow>) -> Self {
        let has_ended = rest.is_end_stream();
        flow.set_uploading(!has_ended);
        let memory = flow.session.buffers.count(0);
        Self { beginning: Vec::new(), memory, rest, has_ended, read: 0, flow: flow.clone() }
    }

    /// Reads as much of the body as it takes to know what the request does.
    pub async fn read_content(
        &mut self,
        kind: ContentKind,
        head: &request::Parts,
    ) -> Result<Content, Denial> {
        if kind == ContentKind::Graphql {
            while !self.has_ended && self.beginning.len() <= LONGEST_GRAPHQL {
                self.read_more().await?;
            }
            return Ok(Content::Graphql(Operations::of_request(
                &head.method,
                &head.uri,
                &head.headers,
                &self.beginning,
            )));
        }
        let mut reader = match PushReader::new(&head.headers) {
            Ok(reader) => reader,
            Err(why) => return Ok(Content::UnreadablePush(why)),
        };
        loop {
            match reader.read(&self.beginning, self.has_ended) {
                Ok(None) => self.read_more().await?,
                Ok(Some(push)) => return Ok(Content::Push(push)),
                Err(why) => return Ok(Content::UnreadablePush(why)),
            }
        }
    }

    /// The most bytes that the body can still yield, if that is known.
    pub fn most_bytes(&self) -> Option<u64> {
        self.size_hint().upper()
    }

    pub fn into_body(self) -> RequestBody {
        RequestBody::Held(self.boxed_unsync())
    }

    /// Reads what is left of a refused request. git reads no reply until it has sent all of its pack, so for git the
    /// reading goes on as far as an upload could.
    pub async fn discard(mut self, is_for_git: bool) {
        if !is_for_git {
            return MeteredBody::pass_over(self.rest).await;
        }
        let limits = self.flow.session.effective_policy().limits();
        let to_end = async {
            while self.read <= limits.upload.0
                && let Some(Ok(frame)) = self.rest.frame().await
            {
                self.read += frame.data_ref().map_or(0, |data| data.len() as u64);
            }
        };
        tokio::time::timeout(limits.duration.duration(), to_end).await.ok();
    }

    async fn read_more(&mut self) -> Result<(), Denial> {
        let piece = self.next_from_client().await?.unwrap_or_default();
        self.beginning.extend_from_slice(&piece);
        self.memory.resize(self.beginning.capacity() as u64, BufferUse::Request)
    }

    async fn next_from_client(&mut self) -> Result<Option<Bytes>, Denial> {
        let frame = if self.has_ended { None } else { self.rest.frame().await };
        self.has_ended = frame.is_none() || self.rest.is_end_stream();
        self.flow.set_uploading(!self.has_ended);
        let Some(frame) = frame else { return Ok(None) };
        let trailers = |_| Denial::BadRequest("a request that a rule must read cannot have trailers".into());
        let piece = frame.map_err(|_| Denial::BodyEndedEarly)?.into_data().map_err(trailers)?;
        self.read += piece.len() as u64;
        // Nobody is asked about a body that could not be sent.
        self.flow.check_room(Direction::Up, self.read)?;
        Ok(Some(piece))
    }

    fn take_beginning(&mut self) -> Option<Bytes> {
        self.memory.shrink_to(0);
        Some(Bytes::from(std::mem::take(&mut self.beginning))).filter(|piece| !piece.is_empty())
    }
}

impl BodyPieces for ReadAhead {
    fn next(&mut self) -> Asking<'_, Option<Bytes>> {
        Box::pin(async {
            match self.take_beginning() {
                None => self.next_from_client().await,
                beginning => Ok(beginning),
            }
        })
    }
}

impl Body for ReadAhead {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        match self.take_beginning() {
            Some(beginning) => Poll::Ready(Some(Ok(Frame::data(beginning)))),
            None if self.has_ended => Poll::Ready(None),
            None => Pin::new(&mut self.rest).poll_frame(cx).map_err(Into::into),
        }
    }

    fn is_end_stream(&self) -> bool {
        self.beginning.is_empty() && (self.has_ended || self.rest.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        let read = self.beginning.len() as u64;
        let rest = if self.has_ended { Some(0) } else { self.rest.size_hint().exact() };
        rest.map_or_else(SizeHint::default, |rest| SizeHint::with_exact(read + rest))
    }
}
