//! The only module that looks names up.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use futures_util::future::{Either, select};
use hickory_resolver::{
    TokioResolver,
    config::{NameServerConfig, ResolveHosts, ResolverConfig},
    net::runtime::TokioRuntimeProvider,
    proto::rr::{Name, RecordType},
    system_conf::read_system_conf,
};
use lockkeeper_policy::Host;
use quick_cache::sync::Cache;
use tokio::sync::Semaphore;

const LOOKUPS_IN_FLIGHT: usize = 16;
const NAMES_KEPT: usize = 2048;
const ANSWERS_KEPT: usize = 8;
const LONGEST_TTL: Duration = Duration::from_secs(60);
/// How long one family's answer waits for the other's. Some name servers never answer for IPv6,
/// while many machines can reach only IPv4.
const WAIT_FOR_IPV6: Duration = Duration::from_millis(250);
const WAIT_FOR_IPV4: Duration = Duration::from_secs(2);
/// For an answer that went on without the other family's.
const PARTIAL_TTL: Duration = Duration::from_secs(1);

pub(crate) struct NameServers(Vec<NameServerConfig>);

impl NameServers {
    pub fn new(addresses: &[SocketAddr]) -> io::Result<Self> {
        if addresses.is_empty() {
            let (system, _) = read_system_conf().map_err(|error| {
                io::Error::other(format!(
                    "cannot read the system's name servers ({error}); set network.dns_servers"
                ))
            })?;
            return Ok(Self(system.name_servers));
        }
        let server = |address: &SocketAddr| {
            let mut server = NameServerConfig::udp_and_tcp(address.ip());
            server.connections.iter_mut().for_each(|connection| connection.port = address.port());
            server
        };
        Ok(Self(addresses.iter().map(server).collect()))
    }
}

pub(crate) struct Resolver {
    /// `None` if it could not be built, and then every look-up fails.
    client: Option<TokioResolver>,
    in_flight: Semaphore,
    /// Answers as they came. The guard judges them anew for each connection.
    answers: Cache<Host, (Instant, Arc<[IpAddr]>)>,
}

struct Answer {
    addresses: Vec<IpAddr>,
    valid_until: Instant,
}

impl Resolver {
    pub fn new(servers: &NameServers) -> Self {
        // No search domains and no hosts file: the name that was checked is the name that is asked for.
        let config = ResolverConfig::from_name_servers(servers.0.clone());
        let mut builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
        let options = builder.options_mut();
        options.use_hosts_file = ResolveHosts::Never;
        options.cache_size = 0;
        options.timeout = Duration::from_secs(2);
        Self {
            client: builder
                .build()
                .inspect_err(|error| tracing::error!(%error, "cannot build a resolver"))
                .ok(),
            in_flight: Semaphore::new(LOOKUPS_IN_FLIGHT),
            answers: Cache::new(NAMES_KEPT),
        }
    }

    pub fn cached(&self, host: &Host) -> Option<Arc<[IpAddr]>> {
        let (valid_until, addresses) = self.answers.get(host)?;
        (Instant::now() < valid_until).then_some(addresses)
    }

    /// The addresses of `host`, with the families taking turns and IPv6 first. Never empty.
    pub async fn look_up(&self, host: &Host) -> Option<Arc<[IpAddr]>> {
        let _turn = self.in_flight.acquire().await.ok()?;
        if let Some(found_meanwhile) = self.cached(host) {
            return Some(found_meanwhile);
        }
        // From labels, since the text parser refuses some names with underscores.
        let name = Name::from_labels(host.as_str().split('.').map(str::as_bytes)).ok()?;
        let (v6, v4) = (pin!(self.ask(&name, RecordType::AAAA)), pin!(self.ask(&name, RecordType::A)));
        let (v6, v4) = match select(v6, v4).await {
            Either::Left((v6, v4)) => {
                let v4 = other_family(v6.as_ref().map(|_| WAIT_FOR_IPV4), v4).await;
                (v6, v4)
            }
            Either::Right((v4, v6)) => (other_family(v4.as_ref().map(|_| WAIT_FOR_IPV6), v6).await, v4),
        };

        let families = [v6, v4];
        let valid_until = families.iter().flatten().map(|answer| answer.valid_until).min()?;
        let addresses: Arc<[IpAddr]> = (0..ANSWERS_KEPT)
            .flat_map(|at| {
                families.iter().flatten().filter_map(move |answer| answer.addresses.get(at).copied())
            })
            .collect();
        self.answers.insert(host.clone(), (valid_until.min(Instant::now() + LONGEST_TTL), addresses.clone()));
        Some(addresses)
    }

    #[expect(clippy::disallowed_methods, reason = "the only look-up")]
    async fn ask(&self, name: &Name, family: RecordType) -> Option<Answer> {
        let lookup = self.client.as_ref()?.lookup(name.clone(), family).await.ok()?;
        let addresses: Vec<_> = lookup.answers().iter().filter_map(|record| record.data.ip_addr()).collect();
        (!addresses.is_empty()).then(|| Answer { addresses, valid_until: lookup.valid_until() })
    }
}

/// With no `patience`, there is nothing else to go on, and it waits for as long as the look-up may.
async fn other_family(
    patience: Option<Duration>,
    other: impl Future<Output = Option<Answer>>,
) -> Option<Answer> {
    let Some(patience) = patience else { return other.await };
    let late = |_| Some(Answer { addresses: Vec::new(), valid_until: Instant::now() + PARTIAL_TTL });
    tokio::time::timeout(patience, other).await.unwrap_or_else(late)
}
