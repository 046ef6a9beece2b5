//! A reply's body on its way to the sandbox: counted, capped and, from a host that knows a secret, scrubbed.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Instant,
};

use bytes::Bytes;
use http::HeaderMap;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use lockkeeper_dial::Lease;
use lockkeeper_live::Direction;
use lockkeeper_policy::{Denial, End};

use crate::{headers::fields_size, inject::Guard, pace::Pace, passage::Passage, tools};

/// The most that is scrubbed before the thread may be given to others.
const SCRUBBED_AT_ONCE: usize = 16 << 10;

pub(crate) enum Reply {
    Own(Bytes),
    Origin(Box<Download>),
    Tools(Box<tools::Answer>),
}

/// It owns the passage until the body has ended, or until it is dropped.
pub(crate) struct Download {
    open: Option<(Passage, Lease)>,
    body: Incoming,
    guard: Option<Guard>,
    /// Read from the origin, and not yet scrubbed.
    unscrubbed: Bytes,
    pace: Pace,
    /// The bytes still to be given out, where the head has announced how many.
    remaining: Option<u64>,
    /// What follows the data. A failure waits a turn, since hyper drops what it has buffered when a body fails.
    last: Option<Result<HeaderMap, Denial>>,
}

enum Piece {
    More(Bytes),
    Last(Bytes, Option<HeaderMap>),
}

impl Download {
    pub fn begin(passage: Passage, body: Option<Incoming>, mut guard: Option<Guard>, lease: Lease) -> Reply {
        let Some(body) = body.filter(|body| !body.is_end_stream()) else {
            complete(passage, lease);
            return Reply::Own(Bytes::new());
        };
        let length = body.size_hint().exact();
        guard.iter_mut().for_each(|guard| guard.scrubber.set_patient(length.is_some()));
        let remaining = length.filter(|_| guard.as_ref().is_none_or(|guard| guard.decoder.is_none()));
        let (open, unscrubbed, pace) = (Some((passage, lease)), Bytes::new(), Pace::default());
        Reply::Origin(Box::new(Self { open, body, guard, unscrubbed, pace, remaining, last: None }))
    }

    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Denial>>> {
        while let Some((passage, _)) = &self.open {
            ready!(passage.flow.poll_in_step(cx));
            ready!(self.pace.poll_turn(cx));
            match ready!(self.poll_piece(cx)).and_then(|piece| self.pass(piece)) {
                Ok(data) if data.is_empty() => {}
                Ok(data) => {
                    self.remaining =
                        self.remaining.map(|remaining| remaining.saturating_sub(data.len() as u64));
                    return Poll::Ready(Some(Ok(Frame::data(data))));
                }
                Err(denial) => {
                    self.last = self.open.take().map(|(mut passage, _)| Err(passage.fail(denial)));
                    cx.waker().wake_by_ref();
                    return Poll::Pending;
                }
            }
        }
        Poll::Ready(self.last.take().map(|last| last.map(Frame::trailers)))
    }

    /// The next of the origin's body, unpacked if it has to be scrubbed.
    fn poll_piece(&mut self, cx: &mut Context<'_>) -> Poll<Result<Piece, Denial>> {
        self.open.iter().try_for_each(|(passage, _)| passage.flow.check_cut())?;
        let most = if self.guard.is_some() { SCRUBBED_AT_ONCE } else { usize::MAX };
        let mut decoder = self.guard.as_mut().and_then(|guard| guard.decoder.as_mut());
        while self.unscrubbed.is_empty() {
            if let Some(decoded) = decoder.as_mut().map(|decoder| decoder.next_piece()).transpose()?.flatten()
            {
                self.unscrubbed = decoded;
                break;
            }
            let frame = ready!(Pin::new(&mut self.body).poll_frame(cx)).transpose();
            let frame = frame
                .map_err(|_| Denial::UpstreamFailed("closed the connection before its reply was whole"))?;
            match (frame.map(Frame::into_data), &mut decoder) {
                (Some(Ok(data)), Some(decoder)) => decoder.feed(data),
                (Some(Ok(data)), None) => self.unscrubbed = data,
                (end, decoder) => {
                    decoder.as_ref().map(|decoder| decoder.finish()).transpose()?;
                    return Poll::Ready(Ok(Piece::Last(
                        Bytes::new(),
                        end.and_then(|frame| frame.err()?.into_trailers().ok()),
                    )));
                }
            }
        }
        let data = self.unscrubbed.split_to(self.unscrubbed.len().min(most));
        // hyper stops asking once it has the announced length, so the end is looked for now.
        let is_last = self.unscrubbed.is_empty() && decoder.is_none() && self.body.is_end_stream();
        Poll::Ready(Ok(if is_last { Piece::Last(data, None) } else { Piece::More(data) }))
    }

    /// What is within the caps goes on, and the cut follows it.
    fn pass(&mut self, piece: Piece) -> Result<Bytes, Denial> {
        let Some(flow) = self.open.as_ref().map(|(passage, _)| &passage.flow) else {
            return Ok(Bytes::new());
        };
        let (mut data, mut trailers, is_last) = match piece {
            Piece::More(data) => (data, None, false),
            Piece::Last(data, trailers) => (data, trailers, true),
        };
        data.truncate(flow.charge(Direction::Down, data.len()));
        flow.charge(Direction::Down, trailers.as_ref().map_or(0, fields_size));
        if let Some(guard) = &mut self.guard {
            let began = Instant::now();
            trailers.iter_mut().for_each(|trailers| guard.scrub_fields(trailers));
            // A cut may fall inside a secret, so what is held back then stays here.
            data = if is_last && flow.check_cut().is_ok() {
                guard.scrubber.feed_last(data)
            } else {
                guard.scrubber.feed(data)
            };
            flow.note_scrubbing(&guard.scrubber);
            self.pace.worked_since(began);
        }
        if is_last && flow.check_cut().is_ok() {
            self.last = trailers.map(Ok);
            self.open.take().into_iter().for_each(|(passage, lease)| complete(passage, lease));
        }
        Ok(data)
    }
}

/// The reply has ended. If the origin is still reading the request, the passage lasts until that has too.
fn complete(mut passage: Passage, mut lease: Lease) {
    passage.end(End::Complete);
    if !lease.is_uploading() {
        return lease.finish();
    }
    tokio::spawn(async move {
        tokio::select! {
            () = lease.upload_ended() => {}
            _ = passage.flow.until_cut() => {}
            _ = passage.visit.watch() => {}
        }
        match passage.flow.check_cut() {
            Ok(()) => lease.finish(),
            // A client that has its answer may well stop sending.
            Err(Denial::BadRequest(_)) => {}
            Err(_) => passage.end(End::Cut),
        }
    });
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
            Self::Tools(answer) => answer.poll_frame(cx),
        }
    }

    fn is_end_stream(&self) -> bool {
        match self {
            Self::Own(bytes) => bytes.is_empty(),
            Self::Origin(download) => download.open.is_none() && download.last.is_none(),
            Self::Tools(answer) => answer.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match self {
            Self::Own(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Self::Origin(download) => download.remaining.map_or_else(SizeHint::default, SizeHint::with_exact),
            Self::Tools(answer) => answer.size_hint(),
        }
    }
}
