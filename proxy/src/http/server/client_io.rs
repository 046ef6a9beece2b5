//! Wraps a sandbox's connection for the HTTP server, and bounds what that server and TLS can buffer.

use crate::{client_stream::poll_scratch, flow::costs};
use bytes::Bytes;
use std::{
    future::poll_fn,
    io,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};

use super::resets::Resets;
use crate::{client_stream::Io, http::service::ProxyService};

/// One byte less than one of the sizes of hyper's read buffer. A read that filled the buffer would make hyper double
/// it.
const LARGEST_READ: u64 = (32 << 10) - 1;

pub(crate) struct ClientIo {
    io: Box<dyn Io>,
    /// Bytes that have been read from `io` and counted. A read returns these first.
    unread: Bytes,
    service: Arc<ProxyService>,
    resets: Option<Resets>,
}

impl ClientIo {
    pub fn new(io: Box<dyn Io>, service: Arc<ProxyService>) -> Self {
        Self { io, unread: Bytes::new(), resets: service.is_http2().then(Resets::default), service }
    }

    pub fn into_parts(self) -> (Box<dyn Io>, Bytes) {
        (self.io, self.unread)
    }

    /// Has the next read return `bytes` again. They are copied, so that the buffer which holds them can be freed.
    pub fn put_back(&mut self, bytes: &[u8]) {
        self.unread = [bytes, &self.unread].concat().into();
    }

    /// Waits for more bytes, with no buffer meanwhile. Returns false if none will come.
    pub async fn read_ahead(&mut self) -> bool {
        let Self { io, unread, service, .. } = self;
        let read = poll_fn(|cx| {
            poll_scratch(io, cx, costs::USUAL_HEAD, |_, bytes| {
                *unread = [unread, bytes].concat().into();
                bytes.len()
            })
        });
        read.await.is_ok_and(|count| count > 0 && service.note_read(count).is_ok())
    }

    /// Records the streams that the first `written` bytes of `bufs` have refused.
    fn note_written(&mut self, bufs: &[io::IoSlice<'_>], mut written: usize) {
        let Some(resets) = &mut self.resets else { return };
        for buf in bufs {
            let sent = buf.get(..written).unwrap_or(buf);
            written -= sent.len();
            for _ in 0..resets.count(sent) {
                self.service.refuse_unreadable(Resets::denial());
            }
        }
    }
}

impl AsyncRead for ClientIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buf: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if !self.unread.is_empty() {
            let count = self.unread.len().min(buf.remaining());
            buf.put_slice(&self.unread.split_to(count));
            return Poll::Ready(Ok(()));
        }
        let before = buf.filled().len();
        ready!(Pin::new(&mut (&mut self.io).take(LARGEST_READ)).poll_read(cx, buf))?;
        Poll::Ready(self.service.note_read(buf.filled().len() - before).map_err(io::Error::other))
    }
}

impl AsyncWrite for ClientIo {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[io::IoSlice::new(buf)])
    }

    /// TLS accepts writes even while the socket is full. Flushing first means that TLS buffers at most one write.
    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        ready!(Pin::new(&mut self.io).poll_flush(cx))?;
        let written = ready!(Pin::new(&mut self.io).poll_write_vectored(cx, bufs))?;
        self.note_written(bufs, written);
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.io).poll_shutdown(cx)
    }
}
