//! The process between the caller and the jail: it is in every new namespace but that of process ids.

use std::{env, fs, io, os::unix::net::UnixStream, process::ExitCode};

use anyhow::{Context, Result, anyhow};
use nix::{
    sched::{CloneFlags, unshare},
    sys::signal::{SigSet, SigmaskHow, killpg},
    unistd::{ForkResult, getpgrp, tcgetpgrp, tcsetpgrp},
};
use rustix::process::{WaitOptions, getegid, geteuid, wait};

use crate::{Cell, FAILED, Network, init, sys};

pub(crate) const NAME: &str = "lockkeeper-jail";

/// How to let an ordinary user make namespaces, where one cannot.
const ADVICE: &str = "\
The command was not run. It needs Linux 5.12 or later, and leave to make user namespaces:
  on most systems: sysctl user.max_user_namespaces=10000 (on older Debian also kernel.unprivileged_userns_clone=1)
  on Ubuntu 24.04 and later: an AppArmor profile that gives this program `userns`, as docs/run.md shows
  in Docker: --security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined";

/// Call it first in `main`. If this process was started as the helper, it does that work and gives the exit status.
pub fn run_if_helper() -> Option<ExitCode> {
    let mut arguments = env::args_os();
    arguments.next().filter(|name| name == NAME)?;
    let control = arguments.next()?.to_str()?.parse().ok()?;
    Some(ExitCode::from(run(control).unwrap_or_else(|error| {
        eprintln!("error: {error:#}");
        FAILED
    })))
}

pub(crate) fn unconfined(error: anyhow::Error) -> anyhow::Error {
    anyhow!("cannot confine the command: {error:#}\n{ADVICE}")
}

fn run(control: i32) -> Result<u8> {
    let control =
        UnixStream::from(sys::keep_only(control).context("cannot close descriptors").map_err(unconfined)?);
    // Signals are for the command. Stopping with its job does the helper and init no good either.
    let callers_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    enter_namespaces().map_err(unconfined)?;
    let (network, _rules) = Network::build().map_err(unconfined)?;
    let Some(cell) = network.send(&control).ok().and_then(|()| Cell::receive(&control)) else {
        return Ok(FAILED);
    };

    let has_terminal = tcgetpgrp(io::stdin()) == Ok(getpgrp());
    if let ForkResult::Child = sys::fork()? {
        return init::run(&cell, control, callers_mask);
    }
    drop(control);
    let ended = wait(WaitOptions::empty())?;
    // A shell in the jail takes the terminal, and cannot name the group to give it back to.
    if has_terminal && tcgetpgrp(io::stdin()).is_ok_and(|holder| killpg(holder, None).is_err()) {
        tcsetpgrp(io::stdin(), getpgrp()).ok();
    }
    Ok(ended.map_or(FAILED, |(_, ended)| init::status_of(ended)))
}

/// The caller keeps their own ids inside, and no other id exists there.
fn enter_namespaces() -> Result<()> {
    let (user, group) = (geteuid().as_raw(), getegid().as_raw());
    let all = CloneFlags::CLONE_NEWUSER
        | CloneFlags::CLONE_NEWNS
        | CloneFlags::CLONE_NEWNET
        | CloneFlags::CLONE_NEWPID
        | CloneFlags::CLONE_NEWIPC;
    unshare(all).context("cannot make namespaces")?;
    for (file, text) in [
        ("uid_map", format!("{user} {user} 1")),
        ("setgroups", "deny".into()),
        ("gid_map", format!("{group} {group} 1")),
    ] {
        fs::write(format!("/proc/self/{file}"), text).with_context(|| format!("cannot write {file}"))?;
    }
    Ok(())
}
