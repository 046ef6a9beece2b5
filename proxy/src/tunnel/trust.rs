//! Tells a client that distrusts the proxy's certificate from one that has opened a connection ahead of need.
//!
//! Node and others check a certificate only after the handshake, and then hang up without sending anything. A browser
//! also leaves connections unused, but it sends its request on another connection.

use std::time::Duration;

use lockkeeper_policy::{Host, SessionId};
use quick_cache::sync::Cache;
use tokio::time::Instant;

use crate::flow::Flow;

const DISTRUST_SHOWS_WITHIN: Duration = Duration::from_secs(3);

/// For each session and host, the time at which a client last began to send inside intercepted TLS.
pub(crate) struct Trust(Cache<(SessionId, Host), Instant>);

impl Trust {
    pub fn new() -> Self {
        Self(Cache::new(4096))
    }

    pub fn note_spoken(&self, session: &SessionId, host: &Host) {
        self.0.insert((session.clone(), host.clone()), Instant::now());
    }

    pub fn has_spoken(&self, tunnel: &Flow) -> bool {
        self.0.contains_key(&(tunnel.session.id.clone(), tunnel.target.host.clone()))
    }

    /// Guesses whether the client of `tunnel` distrusts the certificate. Call this when the client has just hung up,
    /// having sent nothing since its handshake.
    pub fn is_distrust(&self, tunnel: &Flow) -> bool {
        let spoken_at = || self.0.get(&(tunnel.session.id.clone(), tunnel.target.host.clone()));
        tunnel.started.elapsed() < DISTRUST_SHOWS_WITHIN && spoken_at().is_none_or(|at| at < tunnel.started)
    }
}
