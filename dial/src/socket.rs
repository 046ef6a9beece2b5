//! The only module that opens outbound sockets.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use lockkeeper_policy::{
    Allowed, Denial, Host, HumanDuration, Target, Timer,
    address::{AddressGuard, Requester},
};
use rustls::ClientConfig;
use tokio::{net::TcpStream, time::timeout};

use crate::{
    Connected, Dialled,
    transport::{OriginTls, Transport},
};

/// How long an attempt runs alone before the next address is tried beside it (RFC 8305, section 5).
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// One or more addresses that the guard cleared for a target that policy allowed.
#[derive(Debug)]
pub(crate) struct ClearedAddrs {
    first: SocketAddr,
    others: Vec<SocketAddr>,
    limit: HumanDuration,
}

impl ClearedAddrs {
    /// Keeps the addresses that the guard clears, even if it refuses others of the same name. Fails if none is left.
    pub(crate) fn clear(
        guard: &AddressGuard,
        requester: &Requester,
        allowed: &Allowed,
        answers: impl Iterator<Item = IpAddr>,
        limit: HumanDuration,
    ) -> Result<Self, Denial> {
        let mut refusal = None;
        let mut cleared =
            answers.filter_map(|answer| match guard.check_address(requester, allowed.target(), answer) {
                Ok(address) => Some(address),
                Err(range) => {
                    let host = allowed.target().host.as_str();
                    tracing::debug!(host, address = %answer, ?range, "the address guard refused an address");
                    refusal = Some(range);
                    None
                }
            });
        match cleared.next() {
            Some(first) => Ok(Self { first, others: cleared.collect(), limit }),
            None => Err(refusal
                .map_or_else(|| Denial::DnsFailed(allowed.target().host.clone()), Denial::PrivateAddress)),
        }
    }

    /// Takes the parent proxy's addresses as they are, since the operator has named it.
    pub fn of_parent(addresses: &[IpAddr], port: u16, limit: HumanDuration) -> Option<Self> {
        let mut addresses = addresses.iter().map(|ip| SocketAddr::new(*ip, port));
        Some(Self { first: addresses.next()?, others: addresses.collect(), limit })
    }

    pub fn all(&self) -> impl Iterator<Item = SocketAddr> {
        [self.first].into_iter().chain(self.others.iter().copied())
    }

    /// The address that is tried first.
    pub fn first(&self) -> IpAddr {
        self.first.ip()
    }

    pub async fn connect(&self) -> Result<Connected, Denial> {
        let attempts = async {
            if self.others.is_empty() { open(self.first).await } else { Box::pin(self.race()).await }
        };
        match timeout(self.limit.duration(), attempts).await {
            Ok(Ok(connected)) => Ok(connected),
            Ok(Err(error)) if error.kind() == io::ErrorKind::ConnectionRefused => {
                Err(Denial::UpstreamFailed("refused the connection"))
            }
            Ok(Err(_)) => Err(Denial::UpstreamFailed("cannot be reached")),
            Err(_) => {
                tracing::debug!(address = %self.first, others = self.others.len(), "no address answered in time");
                Err(Denial::TimeLimit(Timer::Connect, self.limit))
            }
        }
    }

    async fn race(&self) -> io::Result<Connected> {
        let mut waiting = self.others.iter();
        let mut running: FuturesUnordered<_> = [open(self.first)].into_iter().collect();
        loop {
            let failure = match timeout(ATTEMPT_DELAY, running.next()).await {
                Ok(Some(Ok(connected))) => return Ok(connected),
                Ok(Some(Err(error))) => error,
                Ok(None) | Err(_) => io::ErrorKind::TimedOut.into(),
            };
            running.extend(waiting.next().copied().map(open));
            if running.is_empty() {
                return Err(failure);
            }
        }
    }
}

#[expect(clippy::disallowed_methods, reason = "the only connection to a host that someone else chose")]
async fn open(cleared: SocketAddr) -> io::Result<Connected> {
    // The sandbox is told only that the origin cannot be reached. The operator needs the cause.
    let stream = TcpStream::connect(cleared)
        .await
        .inspect_err(|error| tracing::debug!(address = %cleared, %error, "cannot connect to an origin"))?;
    stream.set_nodelay(true)?;
    Ok(Connected { stream, dialled: Dialled::directly(cleared.ip()) })
}

#[expect(clippy::disallowed_methods, reason = "only the operator names the parent proxy")]
pub(crate) async fn look_up_parent(host: &Host) -> Option<Arc<[IpAddr]>> {
    let found = tokio::net::lookup_host((host.as_str(), 0)).await.ok()?;
    Some(found.map(|address| address.ip().to_canonical()).collect())
}

/// Connects to a Lockkeeper server wherever the user says it is, with no address guard. Only the command line may call
/// this.
#[expect(clippy::disallowed_methods, reason = "no organisation, sandbox or remote server chose this host")]
pub async fn open_own_server(server: &Target, tls: Option<ClientConfig>) -> io::Result<Transport> {
    let stream = TcpStream::connect((server.host.as_str(), server.port)).await?;
    stream.set_nodelay(true)?;
    match tls {
        Some(config) => {
            let handshake = OriginTls::new(config).handshake(&server.host, stream, false).await;
            Ok(handshake.map_err(io::Error::other)?.transport)
        }
        None => Ok(Transport::Plain(stream)),
    }
}
