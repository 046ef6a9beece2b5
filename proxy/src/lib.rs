//! The egress proxy.
//!
//! 1. A `listener` accepts a connection, and `auth` finds its session. The `connection` module then watches the
//!    connection, and cuts it when a changed policy refuses it or a time limit passes.
//! 2. Each tunnel or request on the connection is admitted as a `flow`, which counts its bytes and writes its record.
//! 3. A `tunnel` is passed through unseen, or is intercepted and served as HTTP.
//! 4. Each HTTP request goes through the phases that `http/pipeline.rs` lists.
//!
//! Under `lockkeeper run --session`, `remote` passes a local sandbox's connections to a server's proxy.

mod ask;
mod auth;
mod client_stream;
mod connection;
mod flow;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod http;
mod listener;
mod metrics;
mod remote;
#[cfg(test)]
mod tests;
mod tunnel;

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use lockkeeper_audit::{Deduplicator, Trail};
use lockkeeper_credentials::{ConnectionTokens, SecretCache, Taint};
use lockkeeper_dial::PreAuthLimiter;
use lockkeeper_policy::{Host, HumanDuration, SessionId, StubRange};
use lockkeeper_state::{ReplicaState, approvals::Asker};
use prometheus_client::registry::Registry;
use tokio::{
    sync::Mutex,
    time::{Interval, MissedTickBehavior, interval, sleep, timeout},
};

pub use self::{
    http::local::handler::{LocalBody, LocalError, LocalFuture, LocalHandler, LocalRequest},
    listener::Sockets,
    remote::{client::Forwarder, server::RecentRefusal},
};

use self::{
    auth::AuthFailures,
    http::packages::cache::Listings,
    listener::dns,
    metrics::ProxyMetrics,
    tunnel::{splice::PipePool, trust::Trust},
};

/// The operator's settings for a [`Proxy`].
pub struct ProxyOptions {
    /// The TLS settings of the proxy's own port, if that port speaks TLS.
    pub tls: Option<Arc<rustls::ServerConfig>>,
    pub head_timeout: HumanDuration,
    pub keep_alive: HumanDuration,
    /// The most connections that may be open without having authenticated.
    pub pre_auth: usize,
    /// The most pipes that `splice` may use. Each pipe takes two file descriptors.
    pub pipes: usize,
    pub stub_range: StubRange,
    /// The load balancers, which begin each connection with a PROXY header.
    pub balancers: Vec<ipnet::IpNet>,
}

/// Where a [`Proxy`] gets the credentials that it sets on requests.
pub struct ProxyCredentials {
    pub secrets: Arc<SecretCache>,
    /// People's tokens. This is `None` where there are no connectors, as under `run`.
    pub connections: Option<Arc<dyn ConnectionTokens>>,
    pub taint: Arc<Taint>,
}

/// The state that all of a replica's proxy connections share.
pub struct Proxy {
    replica: Arc<ReplicaState>,
    trail: Arc<Trail>,
    credentials: ProxyCredentials,
    handlers: Vec<Arc<dyn LocalHandler>>,
    asker: Arc<dyn Asker>,
    options: ProxyOptions,
    pre_auth: Arc<PreAuthLimiter>,
    pipes: Arc<PipePool>,
    auth_failures: AuthFailures,
    recent_refusals: Deduplicator<(SessionId, Host)>,
    trust: Trust,
    listings: Listings,
    /// A sandbox's search of the trail holds this lock and waits for a tick, so searches run singly and spaced out.
    searching: Mutex<Interval>,
    metrics: ProxyMetrics,
    /// Once this is set, a kept-alive connection closes after its current request.
    draining: AtomicBool,
    /// Once this is set, everything that is still open is cut.
    stopping: AtomicBool,
}

impl Proxy {
    pub fn new(
        replica: Arc<ReplicaState>,
        trail: Arc<Trail>,
        credentials: ProxyCredentials,
        handlers: Vec<Arc<dyn LocalHandler>>,
        asker: Arc<dyn Asker>,
        options: ProxyOptions,
        registry: &mut Registry,
    ) -> Arc<Self> {
        let mut search_interval = interval(Duration::from_millis(50));
        search_interval.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Arc::new(Self {
            recent_refusals: Deduplicator::within(dns::SAME_LOOKUP),
            trust: Trust::new(),
            listings: Listings::new(),
            searching: Mutex::new(search_interval),
            metrics: ProxyMetrics::new(registry, replica.clone()),
            replica,
            trail,
            credentials,
            handlers,
            asker,
            pre_auth: PreAuthLimiter::new(options.pre_auth),
            pipes: PipePool::new(options.pipes),
            options,
            auth_failures: AuthFailures::new(),
            draining: AtomicBool::new(false),
            stopping: AtomicBool::new(false),
        })
    }

    /// Returns false while file descriptors have run out, and once the proxy is draining.
    pub fn is_accepting(&self) -> bool {
        self.pre_auth.is_accepting() && !self.draining.load(SeqCst)
    }

    /// Gives open requests and tunnels `grace` to finish. Then cuts the rest, and waits up to a second more for them to
    /// write their records.
    pub async fn drain(&self, grace: HumanDuration) {
        for (phase, wait) in [(&self.draining, grace.duration()), (&self.stopping, Duration::from_secs(1))] {
            phase.store(true, SeqCst);
            self.replica.busy.wake(|_| true);
            let emptied = async {
                while self.replica.capacity.open_connections() > 0 {
                    sleep(Duration::from_millis(10)).await;
                }
            };
            timeout(wait, emptied).await.ok();
        }
    }
}
