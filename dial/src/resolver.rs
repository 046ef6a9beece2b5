//! The only module that looks names up.

use std::{
    io,
    net::{IpAddr, SocketAddr},
    pin::pin,
    sync::Arc,
    time::Duration,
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
use tokio::{
    sync::Semaphore,
    time::{Instant, timeout},
};

const LOOKUPS_IN_FLIGHT: usize = 16;
const NAMES_KEPT: usize = 2048;
const ANSWERS_KEPT: usize = 8;
const LONGEST_TTL: Duration = Duration::from_secs(60);
/// How long one family's answer waits for the other's. Some name servers never answer for IPv6,
/// while many machines can reach only IPv4.
const WAIT_FOR_IPV6: Duration = Duration::from_millis(250);
const WAIT_FOR_IPV4: Duration = Duration::from_secs(2);
/// How long a name server is waited for before the next is asked too.
const ATTEMPT_DELAY: Duration = Duration::from_millis(300);
/// How long an answer is cached if the other family's answer was late or failed.
const PARTIAL_TTL: Duration = Duration::from_secs(1);

#[derive(Default)]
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
    /// One client for each name server, in order. Given several servers, hickory takes the first answer, even a
    /// negative one.
    clients: Vec<TokioResolver>,
    in_flight: Semaphore,
    /// The answers, unfiltered. The address guard checks them again for each connection.
    answers: Cache<Host, (Instant, Arc<[IpAddr]>)>,
}

struct CachedLookup {
    addresses: Vec<IpAddr>,
    valid_until: Instant,
}

impl CachedLookup {
    fn is_found(&self) -> bool {
        !self.addresses.is_empty()
    }
}

impl Resolver {
    pub fn new(servers: &NameServers) -> Self {
        let client = |server: &NameServerConfig| {
            // Search domains and the hosts file are off, so that the name that was checked is the name that is asked
            // for.
            let config = ResolverConfig::from_name_servers(vec![server.clone()]);
            let mut builder = TokioResolver::builder_with_config(config, TokioRuntimeProvider::default());
            let options = builder.options_mut();
            options.use_hosts_file = ResolveHosts::Never;
            options.cache_size = 0;
            options.timeout = Duration::from_secs(2);
            builder.build().inspect_err(|error| tracing::error!(%error, "cannot build a resolver")).ok()
        };
        Self {
            clients: servers.0.iter().filter_map(client).collect(),
            in_flight: Semaphore::new(LOOKUPS_IN_FLIGHT),
            answers: Cache::new(NAMES_KEPT),
        }
    }

    pub fn cached(&self, host: &Host) -> Option<Arc<[IpAddr]>> {
        let (valid_until, addresses) = self.answers.get(host)?;
        (Instant::now() < valid_until).then_some(addresses)
    }

    /// Returns the addresses of `host`, alternating between IPv6 and IPv4, with IPv6 first. The list is never empty.
    pub async fn look_up(&self, host: &Host) -> Option<Arc<[IpAddr]>> {
        let _permit = self.in_flight.acquire().await.ok()?;
        if let Some(found_meanwhile) = self.cached(host) {
            return Some(found_meanwhile);
        }
        // The name is built from labels, since the text parser refuses some names with underscores.
        let name = Name::from_labels(host.as_str().split('.').map(str::as_bytes)).ok()?;
        let ask = |family| ask_in_order(&self.clients, &name, family);
        let families = match select(pin!(ask(RecordType::AAAA)), pin!(ask(RecordType::A))).await {
            Either::Left((v6, v4)) => {
                let v4 = other_family(v6.as_ref(), WAIT_FOR_IPV4, v4).await;
                [v6, v4]
            }
            Either::Right((v4, v6)) => [other_family(v4.as_ref(), WAIT_FOR_IPV6, v6).await, v4],
        };

        let addresses: Arc<[IpAddr]> = (0..ANSWERS_KEPT)
            .flat_map(|at| {
                families.iter().flatten().filter_map(move |answer| answer.addresses.get(at).copied())
            })
            .collect();
        if addresses.is_empty() {
            return None;
        }
        let now = Instant::now();
        let [v6, v4] = families.map(|answer| answer.map_or(now + PARTIAL_TTL, |answer| answer.valid_until));
        self.answers.insert(host.clone(), (v6.min(v4).min(now + LONGEST_TTL), addresses.clone()));
        Some(addresses)
    }
}

/// Waits up to `limit` for the `other` family's answer. If `first` has no address, there is nothing else to connect to,
/// so only the timeout of the whole look-up applies.
async fn other_family(
    first: Option<&CachedLookup>,
    limit: Duration,
    other: impl Future<Output = Option<CachedLookup>>,
) -> Option<CachedLookup> {
    if first.is_some_and(CachedLookup::is_found) { timeout(limit, other).await.ok()? } else { other.await }
}

/// Asks the name servers in order. A later server's negative answer counts only once the earlier servers have failed.
/// Returns `None` if every server fails.
async fn ask_in_order(clients: &[TokioResolver], name: &Name, family: RecordType) -> Option<CachedLookup> {
    let (first, others) = clients.split_first()?;
    let mut first = pin!(ask(first, name, family));
    let others = || Box::pin(ask_in_order(others, name, family));
    match timeout(ATTEMPT_DELAY, &mut first).await {
        Ok(Some(answer)) => Some(answer),
        Ok(None) => others().await,
        Err(_) => match select(first, others()).await {
            Either::Left((Some(answer), _)) => Some(answer),
            Either::Left((None, others)) => others.await,
            Either::Right((Some(later), _)) if later.is_found() => Some(later),
            Either::Right((later, first)) => first.await.or(later),
        },
    }
}

#[expect(clippy::disallowed_methods, reason = "the only look-up")]
async fn ask(client: &TokioResolver, name: &Name, family: RecordType) -> Option<CachedLookup> {
    match client.lookup(name.clone(), family).await {
        Ok(lookup) => Some(CachedLookup {
            addresses: lookup.answers().iter().filter_map(|record| record.data.ip_addr()).collect(),
            valid_until: lookup.valid_until().into(),
        }),
        Err(error) if error.is_no_records_found() => {
            Some(CachedLookup { addresses: Vec::new(), valid_until: Instant::now() + LONGEST_TTL })
        }
        Err(error) => {
            tracing::debug!(%name, %family, %error, "a name server gave no answer");
            None
        }
    }
}
