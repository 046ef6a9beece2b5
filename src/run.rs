//! Implements `lockkeeper run`, which runs one command in a jail and serves the jail's sockets from this process.
//!
//! The sockets are served by a proxy in this process (`embedded`), or forwarded to a server's proxy (`remote`).

mod approvals;
mod embedded;
mod env;
mod learn;
mod options;
mod remote;
mod secret_file;
mod secrets;
mod summary;

use std::{
    future::poll_fn,
    io,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    task::Poll,
};

use anyhow::{Result, anyhow};
use lockkeeper_jail::{FAILED, Jail, JailSockets, JailSpec, PASSED_SIGNALS};
use lockkeeper_proxy::Sockets;
use tokio::{
    runtime::Builder,
    signal::unix::{SignalKind, signal},
    task::spawn_blocking,
};

use self::env::{JailDraft, SessionEnv};
pub use self::options::RunArgs;
use crate::{cli::read_settings, data_dir::DataDir};

/// The exit status that a shell reports for a command that SIGINT has ended.
const INTERRUPTED: u8 = 130;
static WAS_INTERRUPTED: AtomicBool = AtomicBool::new(false);

/// Runs the command in a jail, and returns its exit status.
pub fn run(options: &RunArgs) -> Result<u8> {
    let mut settings = read_settings(options.config.as_deref())?;
    let folder = DataDir::of(&settings)?;
    let mut key_files = options.secret_files.clone();
    let mode = match &options.session {
        Some(file) => SessionMode::Remote(remote::RemoteSession::read(file)?),
        None => {
            SessionMode::Embedded(Box::new(embedded::EmbeddedConfig::of(options, &settings, &mut key_files)?))
        }
    };
    let draft = JailDraft::of(options, &mut settings, &folder, key_files)?;

    let sandbox = StartingJail { jail: Jail::begin()?, draft };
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

enum SessionMode {
    Embedded(Box<embedded::EmbeddedConfig>),
    Remote(remote::RemoteSession),
}

/// A jail that is being built, and what is to run in it.
struct StartingJail {
    jail: Jail,
    draft: JailDraft,
}

impl StartingJail {
    /// Runs the command to its end, while `serve` serves its sockets.
    async fn run<F>(self, session_env: SessionEnv, serve: impl FnOnce(Sockets) -> F) -> Result<u8>
    where
        F: Future<Output = io::Result<()>>,
    {
        let Some(JailSockets { proxy, transparent, dns }) = self.jail.network()? else { return Ok(FAILED) };
        let spec = self.draft.complete(session_env, proxy.local_addr()?);
        let sockets = Sockets { proxy, transparent: transparent.into_iter().collect(), dns: Some(dns) };
        tokio::select! {
            status = supervise(self.jail, &spec) => status,
            ended = serve(sockets) => Err(anyhow!("the proxy stopped: {ended:?}")),
        }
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
