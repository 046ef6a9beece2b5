//! Runs the two processes that stand between the caller and the jail: the helper and its child.
//!
//! The helper still sees the machine's files, with no more rights to them than the command has. It outlives the
//! command, and the caller too if the caller is killed, so the guard always finishes. The helper's child makes the
//! mount and PID namespaces. If the helper made them itself, it would be left with no files and unable to start git.

use std::{
    env, fs, io,
    os::unix::net::UnixStream,
    process::{self, ExitCode},
    thread,
};

use anyhow::{Context, Result, anyhow};
use nix::{
    sched::{CloneFlags, unshare},
    sys::signal::{SigSet, SigmaskHow, killpg},
    unistd::{ForkResult, getpgrp, tcgetpgrp, tcsetpgrp},
};
use rustix::process::{WaitOptions, getegid, geteuid, getpid, set_child_subreaper, setpgid, wait};

use crate::{
    FAILED, JailSockets, JailSpec,
    guard::WorkspaceGuard,
    init::{self, JailPlan},
    layout::Layout,
    limits::HeldLimits,
    ports::SocketMaker,
    report,
    streams::Streams,
    sys,
};

pub(crate) const NAME: &str = "lockkeeper-jail";

/// Advice on letting an ordinary user make namespaces, on systems that forbid it.
pub const NAMESPACE_ADVICE: &str = "\
It needs Linux 5.12 or later, and leave to make user namespaces:
  on most systems: sysctl user.max_user_namespaces=10000 (on older Debian also kernel.unprivileged_userns_clone=1)
  on Ubuntu 24.04 and later: an AppArmor profile that gives this program `userns`, as docs/run.md shows
  in Docker: --security-opt seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined";

/// If this process was started as the helper, does the helper's work and returns the exit status. Call
/// this first in `main`.
pub fn run_if_helper() -> Option<ExitCode> {
    let mut arguments = env::args_os();
    arguments.next().filter(|name| name == NAME)?;
    let control = arguments.next()?.to_str()?.parse().ok()?;
    Some(ExitCode::from(status_or_complaint(run(control))))
}

fn status_or_complaint(outcome: Result<u8>) -> u8 {
    outcome.unwrap_or_else(|error| {
        report::say(&format!("error: {error:#}"));
        FAILED
    })
}

pub(crate) fn unconfined(error: anyhow::Error) -> anyhow::Error {
    anyhow!("cannot confine the command: {error:#}\nThe command was not run. {NAMESPACE_ADVICE}")
}

fn run(control: i32) -> Result<u8> {
    let control =
        UnixStream::from(sys::keep_only(control).context("cannot close descriptors").map_err(unconfined)?);
    // Signals are meant for the command, so all are blocked here. The helper and init also gain nothing by stopping
    // with the command's job.
    let callers_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_BLOCK)?;
    enter_namespaces().map_err(unconfined)?;
    let (mut maker, source) = SocketMaker::pair()?;
    let (network, _rules) = JailSockets::build(source).map_err(unconfined)?;
    if network.send(&control).is_err() {
        return Ok(FAILED);
    }
    maker.serve_until(&control);
    let Some(spec) = JailSpec::receive(&control) else { return Ok(FAILED) };

    let streams = Streams::of_caller()?;
    let limits = HeldLimits::prepare(spec.limits)?;
    let mut layout = Layout::of(&spec)?;
    let guard = WorkspaceGuard::begin(&spec, &mut layout)?;
    let plan = JailPlan { spec: &spec, layout: &layout, limits: &limits, callers_mask };
    let status = confine(&plan, control, streams, maker);
    limits.finish();
    let is_complete = guard.finish(&layout);
    // A script must not go on as if the command's commits were there.
    status.map(|status| if status == 0 && !is_complete { FAILED } else { status })
}

/// Returns once nothing runs in the jail any more.
fn confine(plan: &JailPlan, control: UnixStream, streams: Streams, maker: SocketMaker) -> Result<u8> {
    // If the child is killed, init is reparented to this process, which can then wait for it.
    set_child_subreaper(Some(getpid()))?;
    let ForkResult::Parent { child } = sys::fork()? else {
        drop(maker);
        let status = streams.take_over().and_then(|()| start_init(plan, control));
        process::exit(status_or_complaint(status).into());
    };
    drop(control);
    // The helper leaves the caller's job, so that killing the job does not end the helper.
    setpgid(None, None).ok();
    let relays = streams.relay();
    thread::spawn(move || maker.serve());
    let mut status = FAILED;
    while let Ok(Some((pid, ended))) = wait(WaitOptions::empty()) {
        if pid.as_raw_pid() == child.as_raw() {
            status = init::status_of(ended);
        }
    }
    relays.finish().map(|()| status)
}

fn start_init(plan: &JailPlan, control: UnixStream) -> Result<u8> {
    unshare(CloneFlags::CLONE_NEWNS | CloneFlags::CLONE_NEWPID)
        .context("cannot make namespaces")
        .map_err(unconfined)?;
    let has_terminal = tcgetpgrp(io::stdin()) == Ok(getpgrp());
    if let ForkResult::Child = sys::fork()? {
        return init::run(plan, control);
    }
    drop(control);
    let ended = wait(WaitOptions::empty())?;
    // A shell in the jail takes the terminal, and cannot name the process group to return it to.
    if has_terminal && tcgetpgrp(io::stdin()).is_ok_and(|holder| killpg(holder, None).is_err()) {
        tcsetpgrp(io::stdin(), getpgrp()).ok();
    }
    Ok(ended.map_or(FAILED, |(_, ended)| init::status_of(ended)))
}

/// Enters new user, network and IPC namespaces. The caller's user and group ids stay the same inside,
/// and no other id exists there.
fn enter_namespaces() -> Result<()> {
    let user = geteuid().as_raw();
    let group = getegid().as_raw();
    let all = CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWIPC;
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
