//! Runs a tunnel from its opening to its end.
//!
//! `connect` answers a CONNECT, and `open` decides on the tunnel and reaches its origin. The tunnel then waits for the
//! sandbox's first bytes, which `sniff` reads. Those bytes decide whether the tunnel goes on in `passthrough` or in
//! `intercept`.

pub(crate) mod connect;
mod intercept;
mod open;
mod passthrough;
pub(crate) mod relay;
pub(crate) mod sniff;
pub(crate) mod splice;
pub(crate) mod trust;

use lockkeeper_dial::{Connected, Route, Transport};
use lockkeeper_policy::{End, Refused};

pub(crate) use self::open::open;
use self::{
    relay::{Relay, RelayError},
    sniff::{Sniffer, TunnelProtocol},
};
use crate::{client_stream, flow::FlowGuard, http::deny_response};

pub(crate) struct Tunnel {
    guard: FlowGuard,
    mode: TunnelMode,
    relay: Relay,
    server_first: ServerFirst,
}

/// A tunnel, the sandbox's socket, and the bytes that the sandbox has already sent for the origin.
pub(crate) type OpenTunnel = (Box<Tunnel>, Transport, Vec<u8>);

/// How the policy says to carry a tunnel. Plain HTTP on port 80 and plain HTTP/2 are intercepted in any mode.
enum TunnelMode {
    /// The bytes are relayed unseen, so the origin is connected at once.
    Passthrough(Connected),
    /// A rule or a credential needs each request to be seen. The origin is not connected until a request is allowed.
    Intercept(Route),
    /// The tunnel leads to the MCP endpoint, to a secret's token endpoint, or to a host that may only keep packages'
    /// files. The proxy answers for these, and looks no name up unless a request is to leave.
    Local,
}

/// What the origin has sent while the sandbox's first bytes are awaited.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ServerFirst {
    Silent,
    /// HTTP/2 settings. They are left unread, since the proxy may be about to answer the sandbox itself.
    Settings,
    /// A greeting, as SSH or MySQL send. It is relayed at once.
    Greeting,
}

/// How a tunnel goes on once it is no longer being relayed.
enum TunnelOutcome {
    Closed(Result<(), RelayError>),
    Refused(Refused, Box<Sniffer>),
    /// The tunnel is to be served as HTTP, starting with the bytes that were sniffed.
    Intercept(TunnelProtocol, Vec<u8>),
}

impl Tunnel {
    /// Carries the tunnel to its end. `early` is what the sandbox sent without waiting for the 200.
    pub async fn run(mut self: Box<Self>, mut client: Transport, early: Vec<u8>) {
        let conn = self.guard.conn.clone();
        let outcome = tokio::select! {
            biased;
            _ = conn.watch() => TunnelOutcome::Closed(Err(RelayError::Cut)),
            outcome = self.passthrough(&mut client, early) => outcome,
        };
        drop(conn);
        match outcome {
            TunnelOutcome::Closed(Ok(())) => self.guard.end(End::Complete),
            TunnelOutcome::Closed(Err(error)) => {
                client_stream::reset(client.socket());
                if let TunnelMode::Passthrough(origin) = &self.mode {
                    client_stream::reset(&origin.stream);
                }
                error.end(&mut self.guard);
            }
            TunnelOutcome::Refused(refused, sniffer) => {
                Box::pin(self.refuse(client, refused, sniffer.is_tls())).await
            }
            TunnelOutcome::Intercept(protocol, replay) => {
                Box::pin(self.intercept(client, protocol, replay)).await
            }
        }
    }

    /// Refuses a tunnel after the 200 has been sent, with a TLS alert or an HTTP response.
    async fn refuse(mut self: Box<Self>, client: Transport, refused: Refused, is_tls: bool) {
        let denial = self.guard.refuse(refused);
        let proxy = self.guard.conn.proxy.clone();
        let peer = self.guard.conn.peer;
        drop(self);
        let response =
            if is_tls { deny_response::TLS_ALERT.to_vec() } else { deny_response::raw(&denial, false, true) };
        deny_response::lingering_close(&proxy, peer, client, &response).await;
    }
}
