//! Implements `lockkeeper run`, which runs one command in a jail and serves the jail's sockets from this process.
//!
//! The sockets are served by a proxy in this process (`embedded`), or forwarded to a server's proxy (`remote`).

mod advice;
mod approvals;
pub mod doctor;
mod embedded;
mod env;
mod learn;
mod limits;
mod options;
mod packages;
mod parent;
mod ports;
pub mod profile;
mod remote;
mod secret_file;
mod secrets;
mod summary;

use std::{
    future::poll_fn,
    io,
    net::SocketAddr,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    task::Poll,
};

use anyhow::{Result, anyhow};
use lockkeeper_config::Settings;
use lockkeeper_jail::{FAILED, Jail, JailSockets, JailSpec, PASSED_SIGNALS};
use lockkeeper_proxy::Sockets;
use tokio::{
    runtime::Builder,
    signal::unix::{SignalKind, signal},
    task::spawn_blocking,
};

pub use self::options::RunArgs;
use self::{
    env::{JailDraft, SessionEnv},
    ports::Ports,
};
use crate::{
    cli::{bad_input, read_settings},
    data_dir::{API_URL, DataDir},
};

/// The exit status that a shell reports for a command that SIGINT has ended.
const INTERRUPTED: u8 = 130;
static WAS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Runs the command in a jail, and returns its exit status.
pub fn run(mut options: RunArgs) -> Result<u8> {
    let profiles = profile::merge(&mut options)?;
    let options = &options;
    let mut settings = read_settings(options.config.as_deref())?;
    let folder = DataDir::of(&settings)?;
    let mut key_files = options.secret_files.clone();
    let mode = match &options.session {
        Some(file) => {
            check_for_session(options)?;
            if profiles.has_network() {
                eprintln!("warning: the session's own rules and secrets hold, in place of the profile's");
            }
            SessionMode::Remote(remote::RemoteSession::read(file)?)
        }
        None => SessionMode::Embedded(Box::new(embedded::EmbeddedConfig::of(
            options,
            &profiles,
            &settings,
            &mut key_files,
        )?)),
    };
    let ports = Ports::of(options, &server_addresses(&settings, &folder))?;
    let draft = JailDraft::of(options, profiles, &mut settings, &folder, key_files)?;

    let sandbox = StartingJail { jail: Jail::begin()?, draft, ports };
    // The umask keeps new files private, since the databases hold sealed secrets and the trail.
    let callers_umask = rustix::process::umask(rustix::fs::Mode::from_raw_mode(0o077));
    let runtime = Builder::new_multi_thread().enable_all().build()?;
    let outcome = match mode {
        SessionMode::Remote(session) => runtime.block_on(session.run(sandbox)),
        SessionMode::Embedded(embedded_config) => {
            runtime.block_on(embedded_config.run(sandbox, &settings, &folder, callers_umask))
        }
    };
    runtime.shutdown_background();
    if matches!(outcome, Ok(INTERRUPTED)) && WAS_INTERRUPTED.load(Relaxed) {
        lockkeeper_jail::die_of_interrupt();
    }
    outcome
}

/// The command line cannot combine these with a session, but a profile could.
fn check_for_session(options: &RunArgs) -> Result<()> {
    let has_lists = !options.allow.is_empty()
        || !options.secrets.is_empty()
        || !options.secret_files.is_empty()
        || !options.packages.is_empty();
    if has_lists || options.policy.is_some() || options.learn.is_some() || options.ask {
        return Err(bad_input(
            "a session has its own policy and secrets; leave out the session, or allow, ask, learn, packages, policy and the secrets",
        ));
    }
    Ok(())
}

/// Returns the addresses where a server with these settings would listen, and the API address that a server on this
/// data folder has announced.
fn server_addresses(settings: &Settings, folder: &DataDir) -> Vec<SocketAddr> {
    let announced = folder.read(API_URL).ok().flatten().and_then(|url| url.split_once("://")?.1.parse().ok());
    settings.listen.all().into_iter().chain(announced).collect()
}

enum SessionMode {
    Embedded(Box<embedded::EmbeddedConfig>),
    Remote(remote::RemoteSession),
}

/// A jail that is being built, and what is to run in it.
struct StartingJail {
    jail: Jail,
    draft: JailDraft,
    ports: Ports,
}

impl StartingJail {
    /// Runs the command to its end, while `serve` serves its sockets.
    async fn run<F>(self, session_env: SessionEnv, serve: impl FnOnce(Sockets) -> F) -> Result<u8>
    where
        F: Future<Output = io::Result<()>>,
    {
        let Some(JailSockets { proxy, transparent, dns, source }) = self.jail.network()? else {
            return Ok(FAILED);
        };
        let ports = self.ports.open(source).await?;
        let spec = self.draft.complete(session_env, proxy.local_addr()?);
        let sockets = Sockets { proxy, transparent: transparent.into_iter().collect(), dns: Some(dns) };
        let status = tokio::select! {
            status = supervise(self.jail, &spec) => status,
            ended = serve(sockets) => Err(anyhow!("the proxy stopped: {ended:?}")),
        };
        ports.close().await;
        status
    }
}

/// Starts the command, and passes it signals until it has ended.
async fn supervise(mut jail: Jail, spec: &JailSpec) -> Result<u8> {
    let watch = |number| Ok((number, signal(SignalKind::from_raw(number))?));
    let mut signals = PASSED_SIGNALS.into_iter().map(watch).collect::<io::Result<Vec<_>>>()?;
    let mut signal_sender = jail.start(spec)?;
    let mut ended = spawn_blocking(|| jail.wait());
    loop {
        let next = poll_fn(|context| {
            let arrived = signals
                .iter_mut()
                .find_map(|(number, signal)| signal.poll_recv(context).is_ready().then_some(*number));
            arrived.map_or(Poll::Pending, Poll::Ready)
        });
        tokio::select! {
            biased;
            number = next => {
                WAS_INTERRUPTED.fetch_or(number == SignalKind::interrupt().as_raw_value(), Relaxed);
                signal_sender.signal(number);
            }
            status = &mut ended => return Ok(status??.code().map_or(FAILED, |code| code as u8)),
        }
    }
}
