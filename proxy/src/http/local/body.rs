//! Counts and caps a response body that a local handler streams to the sandbox.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{Response, response::Parts};
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::{Body, Frame, SizeHint};
use lockkeeper_dial::BoxError;
use lockkeeper_policy::{BufferUse, Denial, End};
use lockkeeper_state::Direction;

use crate::{
    flow::{FlowGuard, costs},
    http::{
        outbox::{Outbox, Piece},
        response::{self, Forwarded},
        response_body::ResponseBody,
    },
};

const FAILED: Denial = Denial::Unavailable("the MCP endpoint failed");

/// Owns the request's guard until the body has ended, or until the body is dropped.
pub(crate) struct LocalStream {
    guard: Option<FlowGuard>,
    body: UnsyncBoxBody<Bytes, BoxError>,
    outbox: Arc<Outbox>,
    /// The size of the largest frame so far, which the guard has reserved.
    reserved: u64,
    /// Whether the body is made of bytes that have been charged already.
    is_prepaid: bool,
    /// The bytes that are still to come, if the head has announced a length which the body does not know.
    remaining: Option<u64>,
}

impl LocalStream {
    pub fn respond(
        guard: FlowGuard,
        head: Parts,
        body: UnsyncBoxBody<Bytes, BoxError>,
    ) -> Result<Forwarded, Denial> {
        Self::new(body).begin(guard, head)
    }

    /// Like [`Self::respond`], for a body of `length` bytes that is not to be charged.
    pub fn respond_prepaid(
        guard: FlowGuard,
        head: Parts,
        body: UnsyncBoxBody<Bytes, BoxError>,
        length: Option<u64>,
    ) -> Result<Forwarded, Denial> {
        Self { is_prepaid: true, remaining: length, ..Self::new(body) }.begin(guard, head)
    }

    fn new(body: UnsyncBoxBody<Bytes, BoxError>) -> Self {
        Self { guard: None, body, outbox: Outbox::new(None), reserved: 0, is_prepaid: false, remaining: None }
    }

    fn begin(mut self, mut guard: FlowGuard, mut head: Parts) -> Result<Forwarded, Denial> {
        if let Err(denial) = response::charge_head(&guard, &mut head, self.body.size_hint().lower()) {
            return Err(guard.fail(denial));
        }
        if self.is_end_stream() {
            guard.end(End::Complete);
        }
        self.guard = Some(guard);
        Ok(Response::from_parts(head, ResponseBody::Local(Box::new(self))).into())
    }

    pub fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Piece>, Denial>>> {
        let Some(guard) = &mut self.guard else { return Poll::Ready(None) };
        ready!(self.outbox.poll_room(cx, costs::SMALL_OUTBOX));
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose();
        let mut pass = |frame: Option<Frame<Bytes>>| {
            let length = frame.as_ref().and_then(Frame::data_ref).map_or(0, Bytes::len);
            guard.reserve_more((length as u64).saturating_sub(self.reserved), BufferUse::Request)?;
            self.reserved = self.reserved.max(length as u64);
            self.remaining = self.remaining.map(|remaining| remaining.saturating_sub(length as u64));
            guard.flow.charge_whole(Direction::Down, if self.is_prepaid { 0 } else { length }).map(|()| frame)
        };
        let frame = frame.map_err(|_| FAILED).and_then(&mut pass).map_err(|denial| guard.fail(denial))?;
        guard.note_answered();
        let frame = frame.map(|frame| frame.map_data(|data| self.outbox.piece(data)));

        // hyper stops polling once it has the announced length, so the end of the body must be detected here.
        let has_ended = frame.is_none() || self.is_end_stream();
        if let Some(mut guard) = self.guard.take_if(|_| has_ended) {
            guard.end(End::Complete);
            self.outbox.keep(guard);
        }
        Poll::Ready(frame.map(Ok))
    }

    pub fn is_end_stream(&self) -> bool {
        self.remaining == Some(0) || self.body.is_end_stream()
    }

    pub fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
