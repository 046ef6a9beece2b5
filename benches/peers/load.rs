//! The workloads. Every reply is checked.

use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::future::join_all;
use http::Request;
use http_body_util::{BodyExt, Empty};
use hyper::client::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo};
use lockkeeper_testkit::{
    Reply, Sandbox, Socket,
    figures::median,
    process::{cpu_seconds, resident_kib, settled_kib},
    x25519_connector,
};
use tokio::{io::AsyncReadExt, time::sleep};

use crate::{
    peer::Peer,
    site::{LARGE_BYTES, ORIGIN, SMALL_BYTES, small},
};

const IDLE_TUNNELS: usize = 5000;
/// Longer than the trail waits to be committed, watched and signed.
const LAST_RECORDS: Duration = Duration::from_millis(2300);

#[derive(Clone, Copy, PartialEq)]
pub enum Workload {
    Plain,
    Connect,
    Bulk,
    Idle,
    Intercepted,
    Handshake,
    /// Squid signs handshakes with its authority's own key, so the kind of that key sets its cost.
    HandshakeRsa,
    /// With this many secrets at the host.
    InspectedBulk(usize),
    IdleInspected,
    SlowInspected,
    Http2,
}

impl Workload {
    pub const ALL: [Self; 13] = [
        Self::Plain,
        Self::Connect,
        Self::Bulk,
        Self::Idle,
        Self::Intercepted,
        Self::Handshake,
        Self::HandshakeRsa,
        Self::Http2,
        Self::InspectedBulk(0),
        Self::InspectedBulk(1),
        Self::InspectedBulk(10),
        Self::IdleInspected,
        Self::SlowInspected,
    ];

    pub fn name(self) -> &'static str {
        self.words().0
    }

    pub fn title(self) -> &'static str {
        self.words().1
    }

    fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Plain => ("plain", "Plain HTTP, 1 KiB replies, 64 kept-alive connections (µs a request)"),
            Self::Connect => ("connect", "CONNECT, one exchange, close; 32 at a time (µs a tunnel)"),
            Self::Bulk => ("bulk", "Bulk through one tunnel (s a GiB)"),
            Self::Idle => ("idle", "Idle tunnel, among 5,000 (KiB)"),
            Self::Intercepted => {
                ("intercepted", "Intercepted, header injected, 64 kept-alive connections (µs a request)")
            }
            Self::Handshake => {
                ("handshake", "Intercepted, a new handshake each time; Squid's key is P-256 (µs a request)")
            }
            Self::HandshakeRsa => ("handshake-rsa", "The same; Squid's key is RSA-2048 (µs a request)"),
            Self::Http2 => (
                "http2",
                "Intercepted HTTP/2, 8 streams on each of 8 connections; Squid has HTTP/1.1 (µs a request)",
            ),
            Self::InspectedBulk(0) => ("bulk-0", "Intercepted bulk, no secret (s a GiB)"),
            Self::InspectedBulk(1) => ("bulk-1", "Intercepted bulk, scrubbed for one secret (s a GiB)"),
            Self::InspectedBulk(_) => ("bulk-10", "The same, for ten secrets (s a GiB)"),
            Self::IdleInspected => ("idle-intercepted", "Idle intercepted connection, among 1,000 (KiB)"),
            Self::SlowInspected => {
                ("slow", "Intercepted connection whose reply is not read, among 200 (KiB)")
            }
        }
    }

    pub fn is_intercepted(self) -> bool {
        !matches!(self, Self::Plain | Self::Connect | Self::Bulk | Self::Idle)
    }

    pub fn secrets(self) -> usize {
        if let Self::InspectedBulk(secrets) = self { secrets } else { self.is_intercepted().into() }
    }

    /// How many times less than Squid it is meant to cost.
    pub fn goal(self) -> Option<f64> {
        match self {
            Self::Plain | Self::Bulk | Self::Intercepted => Some(3.5),
            Self::Connect => Some(2.0),
            Self::Idle => Some(10.0),
            Self::Handshake | Self::HandshakeRsa | Self::InspectedBulk(..=1) | Self::IdleInspected => {
                Some(4.0)
            }
            Self::InspectedBulk(_) | Self::SlowInspected | Self::Http2 => None,
        }
    }

    /// The cost of one unit of work, in the unit that the title names.
    pub async fn measure(self, peer: Peer) -> f64 {
        // Clients at once, connections of each in turn, and requests on each connection.
        let shape = match self {
            Self::Http2 if peer.speaks_http2 => (8, 1, 6400),
            Self::Plain | Self::Intercepted | Self::Http2 => (64, 1, 800),
            Self::InspectedBulk(_) => (1, 1, 4),
            Self::IdleInspected => return idle_inspected(&peer, 1000, "/small").await,
            Self::SlowInspected => return idle_inspected(&peer, 200, "/large").await,
            Self::Connect => (32, 400, 1),
            Self::Handshake | Self::HandshakeRsa => (32, 150, 1),
            Self::Bulk => (1, 1, 16),
            Self::Idle => return idle(&peer, IDLE_TUNNELS).await.0,
        };
        let seconds = self.seconds_each(&peer, shape).await;
        if matches!(self, Self::Bulk | Self::InspectedBulk(_)) {
            seconds * f64::from(1 << 30) / LARGE_BYTES as f64
        } else {
            seconds * 1e6
        }
    }

    /// The proxy's CPU time for each request.
    pub async fn seconds_each(
        self,
        peer: &Peer,
        (clients, connections, requests): (usize, usize, usize),
    ) -> f64 {
        let records = |connections, requests| {
            clients * connections * if matches!(self, Self::Connect | Self::Bulk) { 1 } else { requests }
        };
        self.run(peer, clients, 1, 1).await;

        let before = cpu_seconds(peer.pid);
        self.run(peer, clients, connections, requests).await;
        sleep(LAST_RECORDS).await;
        let seconds = cpu_seconds(peer.pid) - before;

        peer.assert_recorded(records(1, 1) + records(connections, requests)).await;
        seconds / (clients * connections * requests) as f64
    }

    async fn run(self, peer: &Peer, clients: usize, connections: usize, requests: usize) {
        let fields = format!("Host: {ORIGIN}\r\nUser-Agent: bench\r\nAccept: */*\r\n{}", peer.further_fields);
        let client = async |sandbox: &Sandbox| {
            if self == Self::Http2 && peer.speaks_http2 {
                return over_http2(peer, sandbox, requests).await;
            }
            let connector = x25519_connector(sandbox.ca_pem(), "http/1.1");
            let mut exchange = match self {
                Self::Plain => {
                    Exchange::new(sandbox.head(&format!("GET http://{ORIGIN}/small"), &fields), SMALL_BYTES)
                }
                Self::Bulk | Self::InspectedBulk(_) => {
                    Exchange::new(sandbox.anonymous().head("GET /large", &fields), LARGE_BYTES)
                }
                _ => Exchange::new(sandbox.anonymous().head("GET /small", &fields), SMALL_BYTES),
            };
            for _ in 0..connections {
                let mut socket = match self {
                    Self::Plain => sandbox.socket().await,
                    _ if !self.is_intercepted() => peer.tunnel(sandbox, 8080).await,
                    _ => Socket::new(
                        peer.tunnel(sandbox, 443).await.start_tls(&connector, ORIGIN).await.unwrap(),
                    ),
                };
                for _ in 0..requests {
                    exchange.on(&mut socket).await;
                }
            }
        };
        join_all(peer.sandboxes.iter().cycle().take(clients).map(client)).await;
    }
}

async fn over_http2(peer: &Peer, sandbox: &Sandbox, requests: usize) {
    const STREAMS: usize = 8;
    let connector = x25519_connector(sandbox.ca_pem(), "h2");
    let tls = peer.tunnel(sandbox, 443).await.start_tls(&connector, ORIGIN).await.unwrap();
    let (sender, connection) = http2::handshake(TokioExecutor::new(), TokioIo::new(tls)).await.unwrap();
    tokio::spawn(connection);
    let expected = small();
    let stream = async |first: usize| {
        let mut sender = sender.clone();
        for _ in (first..requests).step_by(STREAMS) {
            let request = Request::get(format!("https://{ORIGIN}/small"))
                .header("user-agent", "bench")
                .header("accept", "*/*");
            let response = sender.send_request(request.body(Empty::<Bytes>::new()).unwrap()).await.unwrap();
            assert_eq!(response.status(), 200);
            assert!(response.into_body().collect().await.unwrap().to_bytes() == expected);
        }
    };
    join_all((0..STREAMS).map(stream)).await;
}

/// The KiB that each of `count` intercepted connections takes once it has asked for `path` and read 1 KiB of the body.
/// At the end each must still deliver.
async fn idle_inspected(peer: &Peer, count: usize, path: &str) -> f64 {
    let sandbox = &peer.sandboxes[0];
    let connector = x25519_connector(sandbox.ca_pem(), "http/1.1");
    let request = format!("GET {path} HTTP/1.1\r\nHost: {ORIGIN}\r\n\r\n");
    let read_some = async |socket: &mut Socket, asks: bool| {
        if asks {
            socket.send(&request).await;
            assert_eq!(Reply::of_head(&socket.read_head().await).status, 200);
        }
        let mut piece = [0; SMALL_BYTES];
        socket.0.read_exact(&mut piece).await.unwrap();
        assert!(piece == small().as_bytes());
    };
    Workload::Handshake.run(peer, 1, 32, 1).await;
    let before = settled_kib(peer.pid).await;
    let mut sockets = Vec::new();
    for _ in 0..count {
        let mut socket =
            Socket::new(peer.tunnel(sandbox, 443).await.start_tls(&connector, ORIGIN).await.unwrap());
        read_some(&mut socket, true).await;
        sockets.push(socket);
    }
    sleep(LAST_RECORDS).await;
    let each = (resident_kib(peer.pid) - before) / count as f64;
    for socket in &mut sockets {
        read_some(socket, path == "/small").await;
    }
    each
}

struct Exchange {
    request: String,
    length: usize,
    /// Each piece of the reply's body.
    expected: String,
    buffer: Vec<u8>,
}

impl Exchange {
    fn new(request: String, length: usize) -> Self {
        let expected = small().repeat(length.min(256 << 10) / SMALL_BYTES);
        Self { request, length, buffer: vec![0; expected.len()], expected }
    }

    async fn on(&mut self, socket: &mut Socket) {
        socket.send(&self.request).await;
        let head = Reply::of_head(&socket.read_head().await);
        assert_eq!(
            (head.status, head.header("content-length")),
            (200, Some(self.length.to_string().as_str()))
        );
        for _ in 0..self.length / self.buffer.len() {
            socket.0.read_exact(&mut self.buffer).await.unwrap();
            assert!(self.buffer == self.expected.as_bytes());
        }
    }
}

/// The KiB that each of `count` tunnels takes, and the median milliseconds of a new one and its exchange beside them.
/// Each has carried one exchange, and at the end must still carry another.
pub async fn idle(peer: &Peer, count: usize) -> (f64, f64) {
    const NEW: usize = 32;
    let mut exchange = Exchange::new(format!("GET /small HTTP/1.1\r\nHost: {ORIGIN}\r\n\r\n"), SMALL_BYTES);
    let mut tunnels = Vec::new();
    let mut times = Vec::new();
    Workload::Connect.run(peer, 1, NEW, 1).await;
    let before = settled_kib(peer.pid).await;
    for _ in 0..count {
        let mut tunnel = peer.tunnel(&peer.sandboxes[0], 8080).await;
        exchange.on(&mut tunnel).await;
        tunnels.push(tunnel);
    }
    sleep(Duration::from_secs(2)).await;
    let each = (resident_kib(peer.pid) - before) / count as f64;

    for _ in 0..NEW {
        let began = Instant::now();
        exchange.on(&mut peer.tunnel(&peer.sandboxes[0], 8080).await).await;
        times.push(began.elapsed().as_secs_f64() * 1e3);
    }
    for mut tunnel in tunnels {
        exchange.on(&mut tunnel).await;
    }
    peer.assert_recorded(2 * NEW + count).await;
    (each, median(&mut times))
}
