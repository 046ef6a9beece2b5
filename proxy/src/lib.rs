//! The egress proxy.
//!
//! A connection comes in at `front`, signs in and becomes a `Visit`. Each request or tunnel on it is
//! admitted as a `Passage`, which counts its bytes and leaves its record. A `tunnel` is relayed
//! unseen, or is served as HTTP by `exchange`, whose `door` hands each request to `forward`. That sends it
//! to its origin, unless it is for the MCP endpoint (`tools`) or is a connector's read (`direct`). At a secret's
//! host the request passes `inject`, and its reply passes `guard`. `answer` and `download` bring the reply back.
//!
//! A client that knows of no proxy asks the DNS `stub`, and its `transparent` connection becomes a tunnel too.
//! Under `run --session`, a `gateway` passes each connection to the server, which takes it in `handover`.

mod answer;
mod client_io;
mod cookies;
mod costs;
mod direct;
mod door;
mod download;
mod exchange;
mod forward;
mod front;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod gateway;
mod go_ahead;
mod guard;
mod handover;
mod head;
mod headers;
mod inject;
mod metrics;
mod outbox;
mod pace;
mod passage;
mod pipes;
mod read_meter;
mod relay;
mod reply;
mod resets;
mod sign_in;
mod sniff;
mod streams;
mod stub;
mod tools;
mod transparent;
mod trust;
mod tunnel;
mod unreplaced;
mod upgrade;
mod upload;
mod visit;
mod websocket;
mod wire;

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use lockkeeper_audit::{Repeats, Trail};
use lockkeeper_broker::Broker;
use lockkeeper_live::{Live, Lobby};
use lockkeeper_policy::{Host, SessionId, Span, StubRange};
use prometheus_client::registry::Registry;
use tokio::{
    net::{TcpListener, UdpSocket},
    sync::Mutex,
    task::JoinSet,
    time::{Interval, MissedTickBehavior, interval, sleep, timeout},
};

pub use gateway::Gateway;
pub use handover::Refusal;
pub use tools::Tools;

use crate::{front::Way, metrics::Metrics, pipes::Pipes, sign_in::FailedSignIns, trust::Trust};

/// Where sandboxes come in.
pub struct Sockets {
    pub proxy: std::net::TcpListener,
    pub transparent: Vec<std::net::TcpListener>,
    pub dns: Option<(std::net::UdpSocket, std::net::TcpListener)>,
}

type Listeners = Vec<(Way, TcpListener)>;

impl Sockets {
    fn open(self) -> io::Result<(Listeners, Option<UdpSocket>)> {
        let (datagrams, dns) = self.dns.unzip();
        let transparent = self.transparent.into_iter().map(|listener| (Way::Transparent, listener));
        let all =
            transparent.chain([(Way::Proxy, self.proxy)]).chain(dns.map(|listener| (Way::Dns, listener)));
        let listeners = all.map(|(way, listener)| {
            wire::prepare_listener(&listener)?;
            Ok((way, TcpListener::from_std(listener)?))
        });
        let datagrams =
            datagrams.map(|socket| socket.set_nonblocking(true).and_then(|()| UdpSocket::from_std(socket)));
        Ok((listeners.collect::<io::Result<_>>()?, datagrams.transpose()?))
    }
}

pub struct Options {
    /// For the proxy's own port.
    pub tls: Option<Arc<rustls::ServerConfig>>,
    pub head_timeout: Span,
    pub keep_alive: Span,
    /// How many connections may wait without having signed in.
    pub lobby: usize,
    /// How many pipes `splice` may use. Each takes two descriptors.
    pub pipes: usize,
    pub stub_range: StubRange,
}

pub struct Proxy {
    live: Arc<Live>,
    trail: Arc<Trail>,
    broker: Arc<Broker>,
    tools: Tools,
    options: Options,
    lobby: Arc<Lobby>,
    pipes: Arc<Pipes>,
    failed_sign_ins: FailedSignIns,
    recent_refusals: Repeats<(SessionId, Host)>,
    trust: Trust,
    /// Held, and paced, for a search of the trail.
    searching: Mutex<Interval>,
    metrics: Metrics,
    /// Kept-alive connections close after their request.
    draining: AtomicBool,
    /// Everything still open is cut.
    stopping: AtomicBool,
}

impl Proxy {
    pub fn new(
        live: Arc<Live>,
        trail: Arc<Trail>,
        broker: Arc<Broker>,
        tools: Tools,
        options: Options,
        registry: &mut Registry,
    ) -> Arc<Self> {
        let mut pace = interval(Duration::from_millis(50));
        pace.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Arc::new(Self {
            recent_refusals: Repeats::within(stub::SAME_LOOKUP),
            trust: Trust::new(),
            searching: Mutex::new(pace),
            metrics: Metrics::new(registry, live.clone()),
            live,
            trail,
            broker,
            tools,
            lobby: Lobby::new(options.lobby),
            pipes: Pipes::new(options.pipes),
            options,
            failed_sign_ins: FailedSignIns::new(),
            draining: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
        })
    }

    /// Accepts connections for as long as it is awaited.
    pub async fn serve(self: Arc<Self>, sockets: Sockets) -> io::Result<()> {
        let (listeners, datagrams) = sockets.open()?;
        let mut ways = JoinSet::new();
        for (way, listener) in listeners {
            let proxy = self.clone();
            ways.spawn(async move {
                loop {
                    let (stream, peer, waiting) = proxy.lobby.accept(&listener).await;
                    tokio::spawn(front::serve(proxy.clone(), way, stream, peer, waiting));
                }
            });
        }
        if let Some(socket) = datagrams {
            ways.spawn(async move { self.answer_datagrams(socket).await });
        }
        ways.join_next().await.transpose().map(drop).map_err(io::Error::other)
    }

    /// False while descriptors have run out, and once it is draining.
    pub fn is_accepting(&self) -> bool {
        self.lobby.is_accepting() && !self.draining.load(SeqCst)
    }

    /// Gives open requests and tunnels `grace` to finish, and cuts the rest. All have left their
    /// records when this returns.
    pub async fn drain(&self, grace: Span) {
        for (phase, wait) in [(&self.draining, grace.duration()), (&self.stopping, Duration::from_secs(1))] {
            phase.store(true, SeqCst);
            self.live.wake(|_| true);
            let emptied = async {
                while self.live.open_connections() > 0 {
                    sleep(Duration::from_millis(10)).await;
                }
            };
            timeout(wait, emptied).await.ok();
        }
    }
}
