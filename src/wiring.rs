//! Builds the parts that `serve` and `run` share, from the settings.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use lockkeeper_audit::Trail;
use lockkeeper_certs::Roots;
use lockkeeper_config::Settings;
use lockkeeper_credentials::{CacheDeps, SecretCache, SecretSources};
use lockkeeper_dial::Dialer;
use lockkeeper_policy::{
    Endpoint,
    address::{AddressGuard, ParentProxy},
};
use lockkeeper_state::{ReplicaState, StateDeps};
use lockkeeper_store::{Keyring, Location, OrgRow, Store};
use tokio::time::{sleep, timeout};

use crate::{cli::bad_input, data_dir::DataDir, descriptors::Descriptors};

/// How long shutdown waits for each of its last writes, such as the audit records, if the database is unavailable.
pub const LAST_FLUSH: Duration = Duration::from_secs(10);

/// Builds the dialer, and also returns the roots that it verifies origins against. `listeners` are Lockkeeper's own
/// addresses, which no exception to the address guard opens.
pub fn dialer(
    settings: &Settings,
    parent: Option<ParentProxy>,
    listeners: Vec<SocketAddr>,
    descriptors: Descriptors,
) -> Result<(Arc<Dialer>, Roots)> {
    let Settings { network, timeouts, .. } = settings;
    let roots = Roots::load(&network.extra_ca_files).context("network.extra_ca_files")?;
    let dialer = Dialer::new(lockkeeper_dial::DialerOptions {
        guard: AddressGuard { listeners, ..settings.address_guard() },
        name_servers: network.dns_servers.clone(),
        parent,
        tls: roots.client_config()?,
        lookup_timeout: timeouts.lookup,
        connect_timeout: timeouts.connect,
        idle_connections: descriptors.idle,
    })?;
    Ok((dialer, roots))
}

pub fn parent_proxy(settings: &Settings) -> Result<Option<ParentProxy>> {
    let parent = settings.network.parent_proxy.as_ref().map(|parent| parent.open());
    parent.transpose().context("cannot read network.parent_proxy.password_file")
}

pub fn location<'a>(settings: &'a Settings, folder: &'a DataDir) -> Result<Location<'a>> {
    match &settings.database_url {
        Some(url) => Ok(Location::Postgres(url)),
        None => folder.create().map(|()| Location::Sqlite(folder.path())),
    }
}

pub async fn store(settings: &Settings, folder: &DataDir) -> Result<Arc<Store>> {
    Store::open(location(settings, folder)?)
        .await
        .map(Arc::new)
        .map_err(|error| anyhow!("cannot open the database: {error}"))
}

pub async fn org(store: &Store, id_or_name: &str) -> Result<OrgRow> {
    store
        .find_org(id_or_name)
        .await?
        .ok_or_else(|| bad_input(format!("there is no organisation {id_or_name:?}; name one with --org")))
}

pub fn state_deps(
    settings: &Settings,
    descriptors: Descriptors,
    store: &Arc<Store>,
    keyring: &Arc<Keyring>,
    dialer: &Arc<Dialer>,
) -> StateDeps {
    StateDeps {
        store: store.clone(),
        keyring: keyring.clone(),
        dialer: dialer.clone(),
        shared_lists: settings.lists.indexed(),
        connections: descriptors.connections,
        calls: descriptors.calls,
        buffered: settings.memory.buffered,
    }
}

pub fn secret_cache(
    settings: &Settings,
    store: &Arc<Store>,
    keyring: &Arc<Keyring>,
    replica: &Arc<ReplicaState>,
    trail: &Arc<Trail>,
    dialer: &Arc<Dialer>,
) -> Arc<SecretCache> {
    SecretCache::new(CacheDeps {
        store: store.clone(),
        keyring: keyring.clone(),
        replica: replica.clone(),
        trail: trail.clone(),
        sources: SecretSources::new(settings.secret_sources.clone(), dialer),
    })
}

pub fn google_token_url(settings: &Settings) -> Result<Endpoint> {
    settings.providers.google.token_url.parse().context("providers.google.token_url")
}

pub fn proxy_options(settings: &Settings, descriptors: Descriptors) -> lockkeeper_proxy::ProxyOptions {
    lockkeeper_proxy::ProxyOptions {
        tls: None,
        head_timeout: settings.timeouts.head,
        keep_alive: settings.timeouts.keep_alive,
        pre_auth: descriptors.pre_auth,
        pipes: descriptors.pipes,
        stub_range: settings.sandbox.stub_range,
        balancers: settings.listen.proxy_protocol_from.clone(),
    }
}

pub async fn flush(trail: &Trail) -> Result<()> {
    let committed = async {
        while trail.flush().await.is_err() {
            sleep(Duration::from_millis(200)).await;
        }
    };
    timeout(LAST_FLUSH, committed)
        .await
        .context("the last audit records could not be committed, and are lost")
}

/// Runs the periodic work that needs no database, and so continues during an outage. It calls `tidy` twice a second,
/// gives free memory back to the system every second, and reads this machine's addresses every ten seconds.
pub async fn keep_tidy(dialer: Arc<Dialer>, tidy: impl Fn()) {
    for round in (0..20).cycle() {
        sleep(Duration::from_millis(500)).await;
        tidy();
        // By itself the allocator does so only while it allocates, so an idle replica would stay at its peak.
        if round % 2 == 0 {
            mimalloc::collect(true);
        }
        if round == 0
            && let Err(error) = dialer.read_own_addresses()
        {
            tracing::warn!(%error, "cannot read this machine's addresses; keeping the last known");
        }
    }
}
