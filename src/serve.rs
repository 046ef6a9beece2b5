//! `lockkeeper serve`: builds each part, runs them, and stops them in order.

mod banner;
mod handlers;
mod listeners;
mod log;
mod reload;

use std::{convert::Infallible, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use lockkeeper_api::{Api, ReadinessCheck};
use lockkeeper_audit::{AlertEngine, OtlpExporter, SigningSecret, Trail, TrailSigner, WebhookDispatcher};
use lockkeeper_broker::{Broker, Providers, SandboxTokens};
use lockkeeper_certs::ReloadingCert;
use lockkeeper_config::{Collector, OperatorsWebhook, Part, Settings};
use lockkeeper_control::{Control, ControlDeps, Issuer, SandboxSetup, create_first_org};
use lockkeeper_dial::{Dialer, batching};
use lockkeeper_policy::WebhookSpec;
use lockkeeper_proxy::{Proxy, ProxyCredentials};
use lockkeeper_state::ReplicaState;
use prometheus_client::registry::Registry;
use tokio::{
    runtime::{Builder, Handle},
    signal::unix::{SignalKind, signal},
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use self::listeners::Listeners;
use crate::{
    cli::{own_command, read_settings},
    data_dir::{DataDir, FIRST_ORG},
    descriptors::Descriptors,
    keys,
    wiring::{self, LAST_FLUSH},
};

/// Runs the server until it stops. Sandbox traffic has its own threads, so that reading a long policy or searching the
/// trail never delays it.
pub fn serve(config: Option<&Path>) -> Result<()> {
    let settings = read_settings(config)?;
    log::start(settings.log);
    // Only the owner may read new files, since the databases hold sealed secrets and the trail.
    rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    let traffic = Builder::new_multi_thread()
        .thread_name("traffic")
        .on_thread_unpark(batching::note_thread_woke)
        .enable_all()
        .build()?;
    let control = Builder::new_multi_thread().thread_name("control").enable_all().build()?;
    let outcome = control.block_on(run(settings, config, traffic.handle()));
    traffic.shutdown_background();
    outcome
}

async fn run(settings: Settings, config: Option<&Path>, traffic: &Handle) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let folder = DataDir::of(&settings)?;
    let descriptors = Descriptors::claim();
    let listeners = Listeners::bind(&settings)?;
    let mut metrics = Registry::with_prefix("lockkeeper");
    let Parts { control, proxy, dialer, is_new } = tokio::select! {
        built = build(&settings, &folder, &listeners, descriptors, &mut metrics) => built?,
        never = warn_while_waiting() => match never {},
        _ = terminate.recv() => return Ok(()),
        _ = interrupt.recv() => return Ok(()),
    };
    // The announcement may fail, since the data folder may be missing or read-only. Commands then need --api.
    let announce = || {
        folder
            .announce(&listeners.url_for_commands(&settings))
            .inspect_err(|error| tracing::debug!("{error:#}"))
    };
    let _announced = (settings.only != Some(Part::Proxy)).then(announce);
    let link = if is_new && settings.only != Some(Part::Proxy) {
        Some(control.logins.create_first_link(FIRST_ORG).await?.url)
    } else {
        None
    };
    banner::print(&settings, &folder, &listeners, &own_command(config, &folder), link);

    let mut background = JoinSet::new();
    background.spawn(with(control.deps.replica.clone(), async |replica| replica.follow().await));
    background.spawn(with(control.deps.replica.usage.clone(), async |usage| usage.run_saving().await));
    background.spawn(with(control.deps.trail.clone(), async |trail| trail.write().await));
    background.spawn(with(control.clone(), async |control| control.jobs.run_expiry().await));
    background.spawn(with(control.deps.broker.clone(), async |broker| broker.reaper.run_reaper().await));
    background.spawn(with(control.clone(), async |control| {
        control.deps.replica.run_heartbeat(|| control.deps.trail.written_at()).await
    }));
    background.spawn(with(control.clone(), async |control| control.jobs.run_signing().await));
    background.spawn(with(control.clone(), async |control| control.jobs.run_pruning().await));
    background.spawn(with(control.clone(), async |control| control.key_rotation.run_rewrapping().await));
    let certificates = listeners.proxy_tls.iter().chain(&listeners.api_tls).cloned().collect();
    background.spawn(reload::keep_reading(folder.clone(), control.deps.keyring.clone(), certificates));
    let alert_engine = AlertEngine::new(
        control.deps.store.clone(),
        control.deps.replica.clone(),
        control.deps.dispatcher.clone(),
        &mut metrics,
    );
    background.spawn(with(control.clone(), async |control| control.jobs.run_alerts(alert_engine).await));
    background.spawn(control.deps.dispatcher.clone().deliver(descriptors.deliveries));
    let tidied = control.clone();
    background.spawn(wiring::keep_tidy(dialer, move || {
        tidied.deps.replica.tidy();
        tidied.deps.broker.tidy();
        tidied.deps.secret_cache.tidy();
        if let Some(issuer) = &tidied.deps.issuer {
            issuer.tidy();
        }
    }));
    let stop_api = CancellationToken::new();
    let api = Api::new(control.clone(), &settings, metrics, readiness(control.clone(), proxy.clone()));
    let pages =
        lockkeeper_console::pages(control.clone(), settings.public_url.clone(), api.parse_limiter.clone());
    let mut api = tokio::spawn(lockkeeper_api::serve(
        api,
        pages,
        listeners.api,
        listeners.api_tls.as_ref().map(ReloadingCert::config).transpose()?,
        descriptors.api,
        settings.timeouts.head,
        stop_api.clone(),
    ));
    let mut accepting = match listeners.sandboxes {
        Some(sockets) => traffic.spawn(proxy.clone().serve(sockets)),
        None => traffic.spawn(std::future::pending()),
    };

    // A replica that has lost a part must not go on looking healthy.
    let outcome = tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
        ended = &mut accepting => Err(anyhow::anyhow!("the proxy stopped: {ended:?}")),
        ended = &mut api => Err(anyhow::anyhow!("the API stopped: {ended:?}")),
        ended = background.join_next() => Err(anyhow::anyhow!("a background task stopped: {ended:?}")),
    };

    tracing::info!(connections = control.deps.replica.capacity.open_connections(), "draining");
    accepting.abort();
    tokio::join!(proxy.drain(settings.timeouts.drain), control.deps.broker.drain(settings.timeouts.drain));
    stop_api.cancel();
    if !api.is_finished() {
        api.await??;
    }
    let flushed = flush(&control).await;
    background.shutdown().await;
    if flushed.is_ok()
        && !timeout(LAST_FLUSH, control.deps.replica.membership.give_up_lease())
            .await
            .is_ok_and(|ended| ended.is_ok())
    {
        tracing::warn!("cannot give up the lease, so the trail will tell of a gap though nothing is lost");
    }
    timeout(Duration::from_secs(1), control.deps.store.close()).await.ok();
    outcome.and(flushed)
}

async fn warn_while_waiting() -> Infallible {
    loop {
        sleep(Duration::from_secs(5)).await;
        tracing::warn!("still opening the database; this replica or another may be migrating it");
    }
}

struct Parts {
    control: Arc<Control>,
    proxy: Arc<Proxy>,
    dialer: Arc<Dialer>,
    /// Whether nothing has changed since the first organisation was created.
    is_new: bool,
}

async fn build(
    settings: &Settings,
    folder: &DataDir,
    listeners: &Listeners,
    descriptors: Descriptors,
    metrics: &mut Registry,
) -> Result<Parts> {
    let (dialer, roots) = wiring::dialer(
        settings,
        wiring::parent_proxy(settings)?,
        listeners.addresses.iter().map(|(_, address)| *address).collect(),
        descriptors,
    )?;
    let public_url = settings.public_url.as_ref().map_or_else(|| listeners.url("api"), ToString::to_string);
    let mut providers = Providers::new(&settings.providers, &public_url).context("providers")?;
    providers.approval_url = settings.platform.approval_url.clone().unwrap_or(providers.approval_url);
    let issuer = settings.oidc.as_ref().map(|oidc| Issuer::new(oidc, &providers.public_url, &dialer));
    let issuer = issuer.transpose().context("oidc.client_secret_file")?;
    let operators_webhook =
        settings.audit.webhook.as_ref().map(with_secret).transpose().context("audit.webhook.secret_file")?;
    let collector = settings.audit.otlp.as_ref().map(|collector| open_collector(collector, &dialer));
    let collector = collector.transpose().context("audit.otlp.headers_file")?;
    let given_keys = keys::ExistingKeys::read(folder)?;
    let set_up = folder.lock_for_set_up();
    let store = wiring::store(settings, folder).await?;
    let (keyring, operator_key) = given_keys.complete(folder, &store).await?;
    create_first_org(&store, &keyring, FIRST_ORG).await?;
    drop(set_up);
    let is_new = store.last_entry().await?.is_some_and(|entry| entry.number == 1);

    let replica =
        ReplicaState::load(wiring::state_deps(settings, descriptors, &store, &keyring, &dialer)).await?;
    let trail = Trail::new(store.clone(), metrics);
    let broker =
        Broker::new(store.clone(), keyring.clone(), replica.clone(), trail.clone(), providers, metrics);
    trail.recover().await?;
    let proxy_url = settings.sandbox.proxy_url.clone().map_or_else(|| listeners.url("proxy").parse(), Ok)?;
    let sandbox = SandboxSetup {
        proxy_authority: format!(
            "{}:{}",
            proxy_url.host_str().unwrap_or_default(),
            proxy_url.port_or_known_default().unwrap_or_default()
        ),
        proxy_has_tls: proxy_url.scheme() == "https",
        ca_bundle_path: settings.sandbox.ca_bundle_path.clone(),
        roots: roots.to_pem(),
    };
    let shared_lists = settings.lists.clone();
    let signer = Arc::new(TrailSigner::new(trail.clone(), keyring.clone()));
    let retention = settings.audit.retention;
    let mut webhooks = WebhookDispatcher::new(
        store.clone(),
        keyring.clone(),
        replica.clone(),
        broker.providers.approval_url.clone(),
        metrics,
    );
    if let Some((spec, secret)) = operators_webhook {
        webhooks = webhooks.with_operators_webhook(spec, secret, &dialer);
    }
    if let Some(collector) = collector {
        webhooks = webhooks.with_collector(collector);
    }
    let webhooks = Arc::new(webhooks.printing_records(settings.audit.stdout));
    let secret_cache = wiring::secret_cache(settings, &store, &keyring, &replica, &trail, &dialer);
    let credentials = ProxyCredentials {
        secrets: secret_cache.clone(),
        connections: Some(Arc::new(SandboxTokens(broker.connectors.clone()))),
        taint: broker.taint.clone(),
    };
    let control = Control::new(ControlDeps {
        secret_cache,
        google_token_url: wiring::google_token_url(settings)?,
        store,
        keyring,
        replica,
        trail,
        signer,
        dispatcher: webhooks,
        broker,
        retention,
        operator_key,
        issuer: issuer.map(Arc::new),
        sandbox: Arc::new(sandbox),
        shared_lists: Arc::new(shared_lists),
    });
    let ControlDeps { replica, trail, .. } = &control.deps;
    let proxy = Proxy::new(
        replica.clone(),
        trail.clone(),
        credentials,
        handlers::all(&control),
        control.deps.broker.held.clone(),
        lockkeeper_proxy::ProxyOptions {
            tls: listeners.proxy_tls.as_ref().map(ReloadingCert::config).transpose()?,
            ..wiring::proxy_options(settings, descriptors)
        },
        metrics,
    );
    Ok(Parts { control, proxy, dialer, is_new })
}

fn with_secret(
    OperatorsWebhook { spec, secret_file }: &OperatorsWebhook,
) -> Result<(WebhookSpec, SigningSecret)> {
    let text = lockkeeper_config::read_key_file(secret_file)
        .with_context(|| format!("cannot read {}", secret_file.display()))?;
    Ok((spec.clone(), SigningSecret::read(&text)?))
}

fn open_collector(
    Collector { spec, headers_file, .. }: &Collector,
    dialer: &Arc<Dialer>,
) -> Result<OtlpExporter> {
    let read = |file: &std::path::PathBuf| {
        lockkeeper_config::read_key_file(file).with_context(|| format!("cannot read {}", file.display()))
    };
    let headers = headers_file.as_ref().map(read).transpose()?.unwrap_or_default();
    Ok(OtlpExporter::new(spec.clone(), &headers, dialer)?)
}

fn readiness(control: Arc<Control>, proxy: Arc<Proxy>) -> ReadinessCheck {
    Box::new(move || {
        let has_key = control.deps.keyring.current_key_id().is_some();
        let checks = [
            (proxy.is_accepting(), "the proxy is not accepting connections"),
            (has_key, "the database needs a master key that this replica has not been given"),
            (
                control.deps.replica.membership.has_lease() || !has_key,
                "the lease has lapsed: the database cannot be read, or the audit trail written",
            ),
            (control.deps.trail.is_writing(), "the audit trail cannot be written"),
        ];
        checks.into_iter().filter(|(holds, _)| !holds).map(|(_, cause)| cause).collect()
    })
}

async fn flush(control: &Control) -> Result<()> {
    wiring::flush(&control.deps.trail).await?;
    Ok(timeout(LAST_FLUSH, control.deps.replica.usage.save_usage())
        .await
        .context("the last usage could not be saved")??)
}

async fn with<T>(part: Arc<T>, work: impl AsyncFnOnce(&T)) {
    work(&part).await;
}
