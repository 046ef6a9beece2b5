//! Confines one command to a network that holds only its caller's sockets, and to a few of the machine's files.
//!
//! The caller holds a [`Jail`], which starts this program again as the `helper`. The helper knows none of the caller's
//! secrets. It enters new namespaces, builds the `network`, and sends the network's sockets to the caller. It then
//! decides the `layout`, in which the `guard` covers the files that programs outside would run. As process 1 of the
//! jail, `init` makes the `mounts`, applies the `hardening`, and starts the command within its `limits`. While the
//! command runs, init keeps it to its `own_sockets`, and the helper makes sockets for the caller's `ports`. When the
//! command has ended, the helper carries the command's `git` work out to the real repositories.

#![cfg(target_os = "linux")]

mod checkout;
mod files;
mod git;
mod guard;
mod hardening;
mod helper;
mod init;
mod layout;
mod limits;
mod mounts;
mod netlink;
mod network;
mod own_files;
mod own_sockets;
mod path_mounts;
mod ports;
mod report;
mod spec;
mod streams;
mod sys;

use std::{
    io::{self, Read, Write},
    os::{
        fd::AsRawFd,
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command, ExitStatus},
};

use nix::sys::signal::{Signal, killpg, raise};
use rustix::io::{FdFlags, fcntl_setfd};

#[cfg(target_env = "gnu")]
pub use crate::sys::use_built_in_name_services;
pub use git::user::GIT_SYSTEM_FILE;
pub use helper::{NAMESPACE_ADVICE, run_if_helper};
pub use init::PASSED_SIGNALS;
pub use limits::cgroup_controllers;
pub use network::JailSockets;
pub use path_mounts::tool_variables;
pub use ports::SocketSource;
pub use spec::{File, HOME, JailSpec, Limits, Mount, UnixSockets};

/// The exit status when the jail itself fails. `env` and `docker run` use the same number.
pub const FAILED: u8 = 125;
/// The exit status when the command has run out of time. `timeout` uses the same number.
const TIMED_OUT: u8 = 124;

/// The caller's handle to a jail. Dropping it ends every process inside.
pub struct Jail {
    helper: Child,
    control: UnixStream,
}

impl Jail {
    /// Starts the helper. Call this before any thread starts, and before resource limits, the umask or signal handlers
    /// change, since the command inherits those.
    pub fn begin() -> io::Result<Self> {
        // If `SIGCHLD` is ignored, no child can be waited for.
        sys::restore_default(Signal::SIGCHLD)?;
        let (control, theirs) = UnixStream::pair()?;
        fcntl_setfd(&theirs, FdFlags::empty())?;
        let mut helper = Command::new("/proc/self/exe");
        helper.arg0(helper::NAME).arg(theirs.as_raw_fd().to_string()).env_clear();
        Ok(Self { helper: helper.spawn()?, control })
    }

    /// Waits until the network is built, and returns its sockets. Returns `None` if the network cannot be built, in
    /// which case the helper has printed the reason.
    pub fn network(&self) -> io::Result<Option<JailSockets>> {
        JailSockets::receive(&self.control)
    }

    /// Starts the command, and returns a [`SignalSender`] that passes signals to it.
    pub fn start(&mut self, spec: &JailSpec) -> io::Result<SignalSender> {
        spec.send(&self.control)?;
        self.control.try_clone().map(SignalSender)
    }

    /// Waits until the command, and every process that it started, has ended. If the command suspends itself, the
    /// caller's job is suspended too.
    pub fn wait(mut self) -> io::Result<ExitStatus> {
        while self.control.read_exact(&mut [0]).is_ok() {
            killpg(nix::unistd::getpgrp(), Signal::SIGTSTP)?;
        }
        self.helper.wait()
    }
}

/// Ends this process as Ctrl-C would have, which is how a shell knows to stop its script too.
pub fn die_of_interrupt() {
    sys::restore_default(Signal::SIGINT).and_then(|()| raise(Signal::SIGINT)).ok();
}

/// Passes signals from the caller to the command.
pub struct SignalSender(UnixStream);

impl SignalSender {
    /// Passes on one of [`PASSED_SIGNALS`], unless the terminal has sent it to the command too.
    pub fn signal(&mut self, signal: i32) {
        // If the jail has ended, there is nobody to tell.
        self.0.write_all(&[signal as u8]).ok();
    }
}
