//! The egress proxy.
//!
//! A connection comes in at `front`, signs in and becomes a `Visit`. Each request or tunnel on it is
//! admitted as a `Passage`, which counts its bytes and leaves its record. A `tunnel` is relayed
//! unseen, or is served as HTTP by `exchange`, which hands each request to `forward`.

mod direct;
mod download;
mod exchange;
mod forward;
mod front;
mod head;
mod headers;
mod inject;
mod metrics;
mod pace;
mod passage;
mod pipes;
mod relay;
mod reply;
mod sign_in;
mod sniff;
mod tools;
mod tunnel;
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

use lockkeeper_audit::Trail;
use lockkeeper_broker::Broker;
use lockkeeper_live::{Live, Lobby};
use lockkeeper_policy::Span;
use prometheus_client::registry::Registry;
use tokio::{
    net::TcpListener,
    time::{sleep, timeout},
};

pub use tools::Tools;

use crate::{metrics::Metrics, pipes::Pipes, sign_in::FailedSignIns};

#[derive(Debug, Clone, Copy)]
pub struct Options {
    pub head_timeout: Span,
    pub keep_alive: Span,
    /// How many connections may wait without having signed in.
    pub lobby: usize,
    /// How many pipes `splice` may use. Each takes two descriptors.
    pub pipes: usize,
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
        Arc::new(Self {
            metrics: Metrics::new(registry, live.clone()),
            live,
            trail,
            broker,
            tools,
            options,
            lobby: Lobby::new(options.lobby),
            pipes: Pipes::new(options.pipes),
            failed_sign_ins: FailedSignIns::new(),
            draining: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
        })
    }

    /// Accepts connections for as long as it is awaited.
    pub async fn serve(self: Arc<Self>, listener: std::net::TcpListener) -> io::Result<()> {
        wire::prepare_listener(&listener)?;
        let listener = TcpListener::from_std(listener)?;
        loop {
            let (stream, peer, waiting) = self.lobby.accept(&listener).await;
            tokio::spawn(front::serve(self.clone(), stream, peer, waiting));
        }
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
