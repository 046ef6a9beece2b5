//! `lockkeeper serve`: builds each part, runs them, and stops them in order.

mod descriptors;
mod greeting;
mod keys;
mod listeners;
mod log;

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use http_body_util::BodyExt;
use lockkeeper_api::Api;
use lockkeeper_audit::Trail;
use lockkeeper_broker::{Broker, Providers};
use lockkeeper_certs::Roots;
use lockkeeper_config::Settings;
use lockkeeper_control::{Control, SandboxSetup};
use lockkeeper_dial::Dialer;
use lockkeeper_live::Live;
use lockkeeper_policy::address::AddressGuard;
use lockkeeper_proxy::Proxy;
use lockkeeper_store::{Location, Store};
use prometheus_client::registry::Registry;
use tokio::{
    runtime::{Builder, Handle},
    signal::unix::{SignalKind, signal},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use self::{descriptors::Descriptors, listeners::Listeners};
use crate::data_dir::{DataDir, FIRST_ORG};

/// For the last records to be committed, if the database is away at shutdown.
const LAST_FLUSH: Duration = Duration::from_secs(10);

/// Traffic has threads of its own, so that reading a long policy or searching the trail never holds it up.
pub fn serve(settings: Settings) -> Result<()> {
    log::start(settings.log);
    // The databases hold sealed secrets and the trail.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    let traffic = Builder::new_multi_thread().thread_name("traffic").enable_all().build()?;
    let control = Builder::new_multi_thread().thread_name("control").enable_all().build()?;
    let outcome = control.block_on(run(settings, traffic.handle()));
    traffic.shutdown_background();
    outcome
}

async fn run(settings: Settings, traffic: &Handle) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let (folder, descriptors) = (DataDir::of(&settings)?, Descriptors::claim());
    let listeners = Listeners::bind(&settings.listen)?;
    let mut metrics = Registry::with_prefix("lockkeeper");
    let Parts { control, proxy, dialer } =
        build(&settings, &folder, &listeners, descriptors, &mut metrics).await?;
    let is_new = control.create_first_org(FIRST_ORG).await?;
    // There may be no data folder, or one that cannot be written. Commands then need --api.
    let _announced = folder.announce(&listeners.api_url()).inspect_err(|error| tracing::debug!("{error:#}"));
    greeting::print(&settings, &folder, &listeners, is_new);

    let mut upkeep = JoinSet::new();
    upkeep.spawn(with(control.live.clone(), async |live| live.follow().await));
    upkeep.spawn(with(control.trail.clone(), async |trail| trail.write().await));
    upkeep.spawn(with(control.clone(), async |control| control.keep_house().await));
    upkeep.spawn(with(control.broker.clone(), async |broker| broker.keep_house().await));
    upkeep.spawn(tidy(control.live.clone(), control.broker.clone(), dialer));
    let stop_api = CancellationToken::new();
    let api = Api { control: control.clone(), metrics, unready: readiness(control.clone(), proxy.clone()) };
    let mut api = tokio::spawn(lockkeeper_api::serve(
        api,
        listeners.api,
        descriptors.api,
        settings.timeouts.head,
        stop_api.clone(),
    ));
    let mut accepting = traffic.spawn(proxy.clone().serve(listeners.proxy));

    // A replica that has lost a part must not go on looking healthy.
    let outcome = tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        ended = &mut accepting => Err(anyhow::anyhow!("the proxy stopped: {ended:?}")),
        ended = &mut api => Err(anyhow::anyhow!("the API stopped: {ended:?}")),
        ended = upkeep.join_next() => Err(anyhow::anyhow!("a background task stopped: {ended:?}")),
    };

    tracing::info!(connections = control.live.open_connections(), "draining");
    accepting.abort();
    tokio::join!(proxy.drain(settings.timeouts.drain), control.broker.drain(settings.timeouts.drain));
    stop_api.cancel();
    if !api.is_finished() {
        api.await??;
    }
    let flushed = flush(&control).await;
    upkeep.shutdown().await;
    timeout(Duration::from_secs(1), control.store.close()).await.ok();
    outcome.and(flushed)
}

struct Parts {
    control: Arc<Control>,
    proxy: Arc<Proxy>,
    dialer: Arc<Dialer>,
}

async fn build(
    settings: &Settings,
    folder: &DataDir,
    listeners: &Listeners,
    descriptors: Descriptors,
    metrics: &mut Registry,
) -> Result<Parts> {
    let Settings { network, timeouts, .. } = settings;
    let roots = Roots::load(&network.extra_ca_files).context("network.extra_ca_files")?;
    let dialer = Dialer::new(lockkeeper_dial::Options {
        guard: AddressGuard { listeners: listeners.addresses.to_vec(), ..settings.address_guard() },
        name_servers: network.dns_servers.clone(),
        tls: roots.client_config()?,
        lookup_timeout: timeouts.lookup,
        connect_timeout: timeouts.connect,
        idle_connections: descriptors.idle,
    })?;

    let public_url =
        settings.public_url.as_ref().map_or_else(|| listeners.api_url().to_string(), ToString::to_string);
    let providers = Providers::new(&settings.providers, &public_url).context("providers")?;
    let given_keys = keys::Given::read(folder)?;
    let location = match &settings.database_url {
        Some(url) => Location::Postgres(url),
        None => folder.create().map(|()| Location::Sqlite(folder.path()))?,
    };
    let store = Arc::new(
        Store::open(location).await.map_err(|error| anyhow::anyhow!("cannot open the database: {error}"))?,
    );
    let (vault, operator_key) = given_keys.complete(folder, &store).await?;

    let live =
        Live::load(store.clone(), vault.clone(), dialer.clone(), descriptors.connections, descriptors.calls)
            .await?;
    let trail = Trail::new(store.clone(), metrics);
    let broker = Broker::new(store.clone(), vault.clone(), live.clone(), trail.clone(), providers, metrics);
    trail.recover().await?;
    let options = lockkeeper_proxy::Options {
        head_timeout: timeouts.head,
        keep_alive: timeouts.keep_alive,
        lobby: descriptors.lobby,
        pipes: descriptors.pipes,
    };
    let sandbox = SandboxSetup {
        proxy_authority: listeners.proxy_authority(settings.sandbox.proxy_url.as_ref()),
        ca_bundle_path: settings.sandbox.ca_bundle_path.clone(),
        roots: roots.to_pem(),
    };
    let control = Arc::new(Control { store, vault, live, trail, broker, operator_key, sandbox });
    let Control { live, trail, broker, .. } = &*control;
    let proxy = Proxy::new(
        live.clone(),
        trail.clone(),
        broker.clone(),
        tools_for_sandboxes(control.clone()),
        options,
        metrics,
    );
    Ok(Parts { control, proxy, dialer })
}

/// The MCP endpoint, and no other part of the API. It runs on the threads that this is called on, and not on traffic's.
fn tools_for_sandboxes(control: Arc<Control>) -> lockkeeper_proxy::Tools {
    let threads = Handle::current();
    Box::new(move |session, request| {
        let answering = AbortOnDropHandle::new(threads.spawn(lockkeeper_api::answer_mcp(
            control.clone(),
            session,
            request,
        )));
        Box::pin(async { Some(answering.await.ok()?.map(|body| body.map_err(Into::into).boxed_unsync())) })
    })
}

fn readiness(control: Arc<Control>, proxy: Arc<Proxy>) -> Box<dyn Fn() -> Vec<&'static str> + Send + Sync> {
    Box::new(move || {
        let checks = [
            (proxy.is_accepting(), "the proxy is not accepting connections"),
            (control.live.is_current(), "the database cannot be read"),
            (control.trail.is_writing(), "the audit trail cannot be written"),
        ];
        checks.into_iter().filter(|(holds, _)| !holds).map(|(_, cause)| cause).collect()
    })
}

/// The upkeep that needs no database, and so goes on without one.
async fn tidy(live: Arc<Live>, broker: Arc<Broker>, dialer: Arc<Dialer>) {
    for round in (0..20).cycle() {
        sleep(Duration::from_millis(500)).await;
        live.tidy();
        broker.tidy();
        if round == 0
            && let Err(error) = dialer.read_own_addresses()
        {
            tracing::warn!(%error, "cannot read this machine's addresses; keeping the last known");
        }
    }
}

async fn flush(control: &Control) -> Result<()> {
    let committed = async {
        while control.trail.flush().await.is_err() {
            sleep(Duration::from_millis(200)).await;
        }
    };
    timeout(LAST_FLUSH, committed)
        .await
        .context("the last audit records could not be committed, and are lost")?;
    Ok(timeout(LAST_FLUSH, control.live.save_usage())
        .await
        .context("the last usage could not be saved")??)
}

async fn with<T>(part: Arc<T>, work: impl AsyncFnOnce(&T)) {
    work(&part).await;
}
