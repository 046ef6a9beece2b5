//! Counts the memory that small DATA frames take while they wait in an HTTP/2 connection.
//!
//! Flow control counts only a frame's bytes. But each waiting frame takes some hundreds of bytes more, and keeps alive
//! the whole buffer that it was read into. So a peer that fills a window with small frames, and sends other things
//! between them, would make the proxy hold hundreds of times that window.

use std::{
    io,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Waker, ready},
};

use bytes::Bytes;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use lockkeeper_policy::{BufferBudget, BufferUse, Denial, Reservation};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// The size of the HTTP/2 library's read buffer. A frame of this size fills the buffer by itself.
const READ_BUFFER: usize = 8 << 10;
/// The memory that a frame takes beyond its bytes. The cost classes double from this value up to [`READ_BUFFER`].
const LEAST_COST: usize = 256;
const COSTS: usize = (READ_BUFFER / LEAST_COST).ilog2() as usize + 1;
/// Costs are charged in whole steps, so that the usual few frames cost nothing.
const STEP: usize = 32 << 10;
/// A little more than the streams that can be open at once.
const STREAM_SLOTS: usize = 128;
const DATA: u8 = 0;
const PADDED: u8 = 8;

/// The small frames that one connection has read, and that no body has given out yet.
pub struct SmallFrames(Mutex<BufferedFrames>);

struct BufferedFrames {
    /// The number of frames in each cost class, cheapest first.
    counts: [usize; COSTS],
    open_bodies: usize,
    reservation: Reservation,
}

/// An HTTP/2 connection that fails once its waiting frames pass their budget.
pub struct FrameCounting<T> {
    io: T,
    frames: Option<Arc<SmallFrames>>,
    heads: FrameHeads,
}

/// A body that releases each small frame from its connection's count when it yields or drops that frame.
pub struct CountedBody {
    body: Incoming,
    frames: Option<Arc<SmallFrames>>,
    has_ended: Option<Arc<AtomicBool>>,
}

/// Finds the frames in a stream of bytes (RFC 9113, section 4.1).
struct FrameHeads {
    /// The number of bytes before the next frame header.
    to_skip: usize,
    /// The bytes of that header that have arrived so far, followed by the pad length of a padded DATA frame.
    head: Vec<u8>,
    /// The offset at which the latest frame ends, counted from the start of the connection's first frame.
    end: u64,
    /// The IDs of recent streams, each with the offset at which its last small DATA frame ends.
    streams: Vec<(u32, u64)>,
    highest_stream: u32,
}

impl SmallFrames {
    pub fn new(budget: &Arc<BufferBudget>) -> Arc<Self> {
        Arc::new(Self(Mutex::new(BufferedFrames {
            counts: [0; COSTS],
            open_bodies: 0,
            reservation: budget.count(0),
        })))
    }

    /// Resets the count. Call this only when no body is open, since the frames of dropped bodies are then gone too.
    pub fn clear(&self) {
        self.change(|counts| *counts = [0; COSTS]).ok();
    }

    pub fn has_open_body(&self) -> bool {
        self.0.lock().open_bodies > 0
    }

    pub(crate) fn are_charged(&self) -> bool {
        self.0.lock().reservation.bytes() > 0
    }

    /// Releases one frame that a body has yielded. Its cost is not known, so the cheapest frame is released.
    fn note_taken(&self) {
        let take = |counts: &mut [usize; COSTS]| {
            if let Some(count) = counts.iter_mut().find(|count| **count > 0) {
                *count -= 1;
            }
        };
        self.change(take).ok();
    }

    fn change(&self, change: impl FnOnce(&mut [usize; COSTS])) -> Result<(), Denial> {
        let BufferedFrames { counts, reservation, .. } = &mut *self.0.lock();
        change(counts);
        let cost: usize =
            counts.iter().enumerate().map(|(doublings, count)| count * (LEAST_COST << doublings)).sum();
        reservation.resize((cost / STEP * STEP) as u64, BufferUse::Refusal)
    }
}

impl<T> FrameCounting<T> {
    /// The peer sends `preface` bytes before its first frame.
    pub fn new(io: T, preface: usize, frames: Option<Arc<SmallFrames>>) -> Self {
        Self { io, frames, heads: FrameHeads::after(preface) }
    }
}

impl CountedBody {
    /// `frames` is the count of the body's connection, if that connection speaks HTTP/2.
    pub fn new(body: Incoming, frames: Option<Arc<SmallFrames>>) -> Self {
        if let Some(frames) = &frames {
            frames.0.lock().open_bodies += 1;
        }
        Self { body, frames, has_ended: None }
    }

    /// Keeps `has_ended` true exactly while nothing of the body is left to read.
    pub fn reporting_end(mut self, has_ended: &Arc<AtomicBool>) -> Self {
        has_ended.store(self.is_end_stream(), SeqCst);
        self.has_ended = (!self.is_end_stream()).then(|| has_ended.clone());
        self
    }
}

impl Body for CountedBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(cx));
        if let (Some(frames), Some(Ok(frame))) = (&self.frames, &frame)
            && frame.data_ref().is_some_and(|data| is_small(data.len()))
        {
            frames.note_taken();
        }
        let is_whole = frame.as_ref().is_none_or(|frame| frame.is_ok() && self.body.is_end_stream());
        if let Some(has_ended) = self.has_ended.take_if(|_| is_whole) {
            has_ended.store(true, SeqCst);
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for CountedBody {
    fn drop(&mut self) {
        let Some(frames) = self.frames.clone() else { return };
        let waiting: usize = frames.0.lock().counts.iter().sum();
        let mut cx = Context::from_waker(Waker::noop());
        for _ in 0..waiting {
            if !matches!(Pin::new(&mut *self).poll_frame(&mut cx), Poll::Ready(Some(Ok(_)))) {
                break;
            }
        }
        frames.0.lock().open_bodies -= 1;
    }
}

impl FrameHeads {
    fn after(preface: usize) -> Self {
        Self { to_skip: preface, head: Vec::new(), end: 0, streams: Vec::new(), highest_stream: 0 }
    }

    /// Counts the small DATA frames that begin in `bytes`, by cost class.
    fn count_small(&mut self, mut bytes: &[u8]) -> [usize; COSTS] {
        let mut counts = [0; COSTS];
        loop {
            let skipped = self.to_skip.min(bytes.len());
            self.to_skip -= skipped;
            let Some((next, rest)) = bytes.get(skipped..).and_then(<[u8]>::split_first) else {
                return counts;
            };
            self.head.push(*next);
            bytes = rest;

            let [high, middle, low, kind, flags, a, b, c, d, ref padding @ ..] = *self.head else { continue };
            let length = u32::from_be_bytes([0, high, middle, low]) as usize;
            if kind == DATA && flags & PADDED != 0 && length > 0 && padding.is_empty() {
                continue;
            }
            self.to_skip = length - padding.len();
            let data = self.to_skip.saturating_sub(padding.first().copied().unwrap_or(0).into());
            self.end += 9 + length as u64;
            self.head.clear();
            if kind == DATA && is_small(data) {
                let distance = self.since_last_of(u32::from_be_bytes([a & 0x7f, b, c, d]));
                let cost = distance.saturating_sub(data).clamp(LEAST_COST, READ_BUFFER).next_power_of_two();
                if let Some(count) = counts.get_mut((cost / LEAST_COST).ilog2() as usize) {
                    *count += 1;
                }
            }
        }
    }

    /// Returns the number of bytes since the stream's last small frame, all of which this frame may keep alive. Returns
    /// 0 for a stream's first frame, which is paid for by its request.
    fn since_last_of(&mut self, stream: u32) -> usize {
        let is_first = stream > self.highest_stream;
        self.highest_stream = self.highest_stream.max(stream);
        let slot = (stream / 2) as usize % STREAM_SLOTS;
        self.streams.resize(self.streams.len().max(slot + 1), (0, 0));
        match self.streams.get_mut(slot).map(|known| std::mem::replace(known, (stream, self.end))) {
            _ if is_first => 0,
            Some((known, end)) if known == stream => (self.end - end).try_into().unwrap_or(usize::MAX),
            _ => usize::MAX,
        }
    }
}

/// An empty frame does not count, since the HTTP/2 library does not keep it.
fn is_small(length: usize) -> bool {
    (1..READ_BUFFER).contains(&length)
}

impl<T: AsyncRead + Unpin> AsyncRead for FrameCounting<T> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { io, frames, heads } = self.get_mut();
        let before = buf.filled().len();
        ready!(Pin::new(io).poll_read(cx, buf))?;
        if let Some(frames) = frames
            && let new = heads.count_small(buf.filled().get(before..).unwrap_or_default())
            && new != [0; COSTS]
        {
            let add = |counts: &mut [usize; COSTS]| {
                counts.iter_mut().zip(new).for_each(|(count, new)| *count += new)
            };
            frames.change(add).map_err(io::Error::other)?;
        }
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for FrameCounting<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.io).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.io.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn frame(kind: u8, flags: u8, payload: &[u8]) -> Vec<u8> {
        let [_, high, middle, low] = (payload.len() as u32).to_be_bytes();
        [&[high, middle, low, kind, flags, 0, 0, 0, 1], payload].concat()
    }

    #[test]
    fn a_small_frame_costs_what_came_since_the_last_whatever_its_padding_and_however_it_is_split() {
        let padded = |data: usize| frame(DATA, PADDED, &[vec![255], vec![0; data + 255]].concat());
        let frames = [
            b"preface".to_vec(),
            frame(DATA, 0, b"first"),
            frame(DATA, 0, &[0; READ_BUFFER - 1]),
            padded(1),
            frame(DATA, 1, b""),
            padded(0),
            frame(1, PADDED, b"x"),
            frame(DATA, 0, &[0; READ_BUFFER]),
            frame(DATA, 0, b"keeps a whole buffer alive"),
        ];
        let bytes = frames.concat();

        for size in (1..300).chain([bytes.len()]) {
            let mut heads = FrameHeads::after(7);
            let counts = bytes.chunks(size).fold([0; COSTS], |sum, piece| {
                let new = heads.count_small(piece);
                std::array::from_fn(|at| sum[at] + new[at])
            });
            assert_eq!(counts, [2, 1, 0, 0, 0, 1], "{size}");
        }
    }
}
