//! Bodies on their way through: counted, capped and, from a host that knows a secret, scrubbed.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use http::{HeaderMap, header::PROXY_AUTHORIZATION};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use lockkeeper_dial::{BoxError, Lease};
use lockkeeper_live::Direction;
use lockkeeper_policy::{Denial, End};

use crate::{
    headers::fields_size,
    inject::Guard,
    passage::{Flow, Passage},
};

/// A sandbox's request body. An error here aborts the request, so the origin never takes it for whole.
pub(crate) struct Upload {
    body: Incoming,
    flow: Arc<Flow>,
}

impl Upload {
    /// `None` if there is no body.
    pub fn new(body: Incoming, flow: &Arc<Flow>) -> Option<Self> {
        (!body.is_end_stream()).then(|| Self { body, flow: flow.clone() })
    }

    pub fn ended_early() -> Denial {
        Denial::BadRequest("its body ended early".into())
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Some(frame) = ready!(Pin::new(&mut self.body).poll_frame(cx)) else {
            return Poll::Ready(self.flow.check_cut().err().map(|denial| Err(denial.into())));
        };
        let mut frame = frame.map_err(|_| self.flow.cut(Self::ended_early().into()))?;
        let trailer_bytes = frame.trailers_mut().map(|trailers| {
            trailers.remove(PROXY_AUTHORIZATION);
            fields_size(trailers)
        });
        self.flow
            .charge_whole(Direction::Up, frame.data_ref().map(Bytes::len).or(trailer_bytes).unwrap_or(0))?;
        Poll::Ready(Some(Ok(frame)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

/// The body of a reply to a sandbox.
pub(crate) enum Reply {
    Own(Bytes),
    Origin(Box<Download>),
}

/// An origin's reply body. It owns the passage, whose record is written when the body is done with.
pub(crate) struct Download {
    passage: Passage,
    body: Incoming,
    lease: Option<Lease>,
    guard: Option<Guard>,
    /// The bytes still to be given out, where the head has announced how many.
    remaining: Option<u64>,
    stage: Stage,
}

enum Stage {
    Reading,
    Trailers(HeaderMap),
    /// hyper drops what it has buffered when a body fails, so it is first given a turn to write that.
    Failing(Denial),
    Done,
}

impl Download {
    pub fn begin(mut passage: Passage, body: Option<Incoming>, guard: Option<Guard>, lease: Lease) -> Reply {
        let Some(body) = body.filter(|body| !body.is_end_stream()) else {
            passage.end(End::Complete);
            lease.finish();
            return Reply::Own(Bytes::new());
        };
        let remaining =
            body.size_hint().exact().filter(|_| guard.as_ref().is_none_or(|guard| guard.decoder.is_none()));
        Reply::Origin(Box::new(Self {
            passage,
            body,
            lease: Some(lease),
            guard,
            remaining,
            stage: Stage::Reading,
        }))
    }

    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Denial>>> {
        loop {
            match std::mem::replace(&mut self.stage, Stage::Done) {
                Stage::Reading => self.stage = Stage::Reading,
                Stage::Trailers(trailers) => return Poll::Ready(Some(Ok(Frame::trailers(trailers)))),
                Stage::Failing(denial) => return Poll::Ready(Some(Err(denial))),
                Stage::Done => return Poll::Ready(None),
            }
            match ready!(self.poll_data(cx)) {
                Ok(data) if data.is_empty() => {}
                Ok(data) => {
                    self.remaining =
                        self.remaining.map(|remaining| remaining.saturating_sub(data.len() as u64));
                    return Poll::Ready(Some(Ok(Frame::data(data))));
                }
                Err(denial) => {
                    self.stage = Stage::Failing(self.passage.fail(denial));
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
            }
        }
    }

    /// The next bytes for the sandbox, which may be none.
    fn poll_data(&mut self, cx: &mut Context<'_>) -> Poll<Result<Bytes, Denial>> {
        self.passage.flow.check_cut()?;
        let mut decoder = self.guard.as_mut().and_then(|guard| guard.decoder.as_mut());
        if let Some(decoded) = decoder.as_mut().map(|decoder| decoder.next()).transpose()?.flatten() {
            return Poll::Ready(Ok(self.pass(decoded)));
        }
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose();
        let frame =
            frame.map_err(|_| Denial::UpstreamFailed("closed the connection before its reply was whole"))?;
        Poll::Ready(match (frame.map(Frame::into_data), decoder) {
            (Some(Ok(data)), Some(decoder)) => {
                decoder.feed(data);
                Ok(Bytes::new())
            }
            (Some(Ok(data)), None) => {
                let data = self.pass(data);
                // hyper stops asking once it has the announced length, so the end is looked for now.
                match self.body.is_end_stream() && self.passage.flow.check_cut().is_ok() {
                    true => self
                        .finish(None)
                        .map(|rest| if rest.is_empty() { data } else { [data, rest].concat().into() }),
                    false => Ok(data),
                }
            }
            (end, _) => self.finish(end.and_then(|frame| frame.err()?.into_trailers().ok())),
        })
    }

    /// What is within the caps goes on, and the cut follows it.
    fn pass(&mut self, mut data: Bytes) -> Bytes {
        data.truncate(self.passage.flow.charge(Direction::Down, data.len()));
        match &mut self.guard {
            Some(guard) => guard.scrubber.feed(data),
            None => data,
        }
    }

    /// The origin's body has ended. Gives what the scrubber was holding.
    fn finish(&mut self, mut trailers: Option<HeaderMap>) -> Result<Bytes, Denial> {
        let mut rest = Bytes::new();
        if let Some(guard) = &mut self.guard {
            guard.decoder.as_ref().map(|decoder| decoder.finish()).transpose()?;
            trailers.iter_mut().for_each(|trailers| guard.scrub_fields(trailers));
            rest = guard.scrubber.release();
        }
        self.passage.flow.charge_whole(Direction::Down, trailers.as_ref().map_or(0, fields_size))?;
        self.stage = trailers.map_or(Stage::Done, Stage::Trailers);
        self.passage.end(End::Complete);
        self.lease.take().into_iter().for_each(Lease::finish);
        Ok(rest)
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        if let Some(guard) = &self.guard {
            self.passage.flow.note_echoes(guard.scrubber.echoed());
        }
    }
}

impl Body for Reply {
    type Data = Bytes;
    type Error = Denial;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Denial>>> {
        match self.get_mut() {
            Self::Own(bytes) => {
                Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes)))))
            }
            Self::Origin(download) => download.poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Own(bytes) => bytes.is_empty(),
            Self::Origin(download) => matches!(download.stage, Stage::Done),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Own(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Origin(download) => download.remaining.map_or_else(SizeHint::default, SizeHint::with_exact),
        }
    }
}
