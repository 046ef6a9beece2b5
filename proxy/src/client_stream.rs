//! Reads and writes a sandbox's socket, and tracks when bytes last moved on it.

use std::{
    cell::RefCell,
    future::poll_fn,
    io,
    pin::Pin,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use lockkeeper_dial::Transport;
use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec};
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
    time::Instant,
};

pub(crate) const SCRATCH_BYTES: usize = 64 << 10;

thread_local! {
    static SCRATCH: RefCell<Box<[u8]>> = RefCell::new(vec![0; SCRATCH_BYTES].into());
}

/// Reads at most `most` bytes into the thread's buffer and lends them to `take`, so that a waiting connection holds no
/// buffer.
pub(crate) fn poll_scratch<T>(
    source: &mut (impl AsyncRead + Unpin),
    cx: &mut Context<'_>,
    most: usize,
    take: impl FnOnce(&mut Context<'_>, &[u8]) -> T,
) -> Poll<io::Result<T>> {
    SCRATCH.with_borrow_mut(|scratch| {
        let mut buffer = ReadBuf::new(scratch.get_mut(..most.min(SCRATCH_BYTES)).unwrap_or_default());
        ready!(Pin::new(source).poll_read(cx, &mut buffer))?;
        Poll::Ready(Ok(take(cx, buffer.filled())))
    })
}

/// Appends the bytes that have arrived to `buffer`, and returns their number.
pub(crate) async fn read_more(
    source: &mut (impl AsyncRead + Unpin),
    buffer: &mut Vec<u8>,
) -> io::Result<usize> {
    poll_fn(|cx| {
        poll_scratch(source, cx, SCRATCH_BYTES, |_, bytes| {
            buffer.extend_from_slice(bytes);
            bytes.len()
        })
    })
    .await
}

/// Sets socket options on the listener. Accepted sockets inherit them, which saves system calls on each.
pub(crate) fn prepare_listener(listener: &std::net::TcpListener) -> io::Result<()> {
    let socket = SockRef::from(listener);
    socket.set_tcp_nodelay(true)?;
    // With megabytes queued in the kernel, a slow reader would look idle.
    #[cfg(target_os = "linux")]
    socket.set_tcp_notsent_lowat(512 << 10)?;
    socket.set_nonblocking(true)
}

/// Makes the close a reset, so that the peer cannot take a cut stream for a whole one.
pub(crate) fn reset(stream: &TcpStream) {
    SockRef::from(stream).set_linger(Some(Duration::ZERO)).ok();
}

/// Whether the peer has closed at least its writing side.
pub(crate) fn has_hung_up(stream: &TcpStream) -> bool {
    #[cfg(target_os = "linux")]
    const CLOSED: PollFlags = PollFlags::RDHUP;
    #[cfg(not(target_os = "linux"))]
    const CLOSED: PollFlags = PollFlags::HUP;
    rustix::event::poll(&mut [PollFd::new(stream, CLOSED)], Some(&Timespec::default())) == Ok(1)
}

/// When bytes last moved on a connection, in either direction.
pub(crate) struct Activity {
    origin: Instant,
    micros: AtomicU64,
    /// Wakes the connection's watch when an upload may be due a record.
    pub uploaded: tokio::sync::Notify,
}

impl Activity {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { origin: Instant::now(), micros: AtomicU64::new(0), uploaded: Default::default() })
    }

    pub fn touch(&self) {
        self.micros.store(self.origin.elapsed().as_micros() as u64, Relaxed);
    }

    pub fn last(&self) -> Instant {
        self.origin + Duration::from_micros(self.micros.load(Relaxed))
    }
}

/// The socket as TLS and hyper see it. The caller keeps a clone, with which to reset the socket or take it back.
#[derive(Clone)]
pub(crate) struct ClientStream {
    socket: Arc<Mutex<Socket>>,
    activity: Arc<Activity>,
}

/// Tells whether a [`ClientStream`]'s sandbox is still there, without keeping the socket open.
#[derive(Default)]
pub(crate) struct WeakClientStream(Weak<Mutex<Socket>>);

impl WeakClientStream {
    pub fn has_hung_up(&self) -> bool {
        self.0.upgrade().is_none_or(|socket| has_hung_up(socket.lock().stream.socket()))
    }
}

struct Socket {
    stream: Transport,
    /// Bytes that have already been read for inspection. A read returns these first.
    replay: Bytes,
    is_blocked: bool,
}

impl ClientStream {
    pub fn new(stream: Transport, replay: Vec<u8>, activity: Arc<Activity>) -> Self {
        Self {
            socket: Arc::new(Mutex::new(Socket { stream, replay: replay.into(), is_blocked: false })),
            activity,
        }
    }

    /// Returns the socket and the bytes that are yet to be replayed, or `None` if another clone still exists.
    pub fn into_socket(self) -> Option<(Transport, Bytes)> {
        let Socket { stream, replay, .. } = Arc::into_inner(self.socket)?.into_inner();
        Some((stream, replay))
    }

    pub fn reset(&self) {
        reset(self.socket.lock().stream.socket());
    }

    /// Whether the last write had to wait.
    pub fn is_blocked(&self) -> bool {
        self.socket.lock().is_blocked
    }

    /// Whether the sandbox has closed at least its writing side.
    pub fn has_hung_up(&self) -> bool {
        has_hung_up(self.socket.lock().stream.socket())
    }

    pub fn downgrade(&self) -> WeakClientStream {
        WeakClientStream(Arc::downgrade(&self.socket))
    }

    fn moving<T>(&self, io: impl FnOnce(&mut Socket) -> Poll<io::Result<T>>) -> Poll<io::Result<T>> {
        let outcome = ready!(io(&mut self.socket.lock()));
        self.activity.touch();
        Poll::Ready(outcome)
    }
}

impl AsyncRead for ClientStream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.moving(|Socket { stream, replay, .. }| {
            if replay.is_empty() {
                return Pin::new(stream).poll_read(cx, buf);
            }
            buf.put_slice(&replay.split_to(replay.len().min(buf.remaining())));
            Poll::Ready(Ok(()))
        })
    }
}

impl AsyncWrite for ClientStream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[io::IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.moving(|socket| {
            let written = Pin::new(&mut socket.stream).poll_write_vectored(cx, bufs);
            socket.is_blocked = written.is_pending();
            written
        })
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut socket = self.socket.lock();
        let flushed = Pin::new(&mut socket.stream).poll_flush(cx);
        // TLS accepts a write whole, so only the flush shows that the socket is full.
        if let Transport::Tls(_) = socket.stream {
            socket.is_blocked = flushed.is_pending();
        }
        flushed
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket.lock().stream).poll_shutdown(cx)
    }
}

/// A [`ClientStream`], bare or under TLS.
pub(crate) trait Io: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Io for T {}
