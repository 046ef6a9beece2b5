//! Runs as process 1 of the jail. When this process ends, the kernel ends all the others in the jail.

use std::{
    fs,
    io::{self, Read, Write},
    os::unix::net::UnixStream,
    process::Command,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use nix::{
    sys::{
        signal::{SigSet, Signal, kill},
        signalfd::{SfdFlags, SignalFd},
    },
    unistd::{Pid, getpgid, setsid},
};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    fs::{Access, access},
    process::{WaitOptions, WaitStatus, geteuid, wait},
};

use crate::{
    FAILED, JailSpec, TIMED_OUT, hardening,
    helper::unconfined,
    layout::Layout,
    limits::{HeldLimits, UsageWatch},
    mounts,
    own_sockets::SocketSupervisor,
    report::{printable, say},
};

/// The signals that the caller passes on, and does not act on itself.
pub const PASSED_SIGNALS: [i32; 7] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2, libc::SIGWINCH];

/// The exit statuses that shells give to a command that cannot be started.
const NOT_EXECUTABLE: u8 = 126;
const NOT_FOUND: u8 = 127;
/// How long a command that has run out of time is given to end by itself.
const GRACE: Duration = Duration::from_secs(5);

/// What the helper has decided on, and init carries out.
pub(crate) struct JailPlan<'a> {
    pub spec: &'a JailSpec,
    pub layout: &'a Layout,
    pub limits: &'a HeldLimits,
    /// The signals that were blocked in the caller.
    pub callers_mask: SigSet,
}

/// Makes the mounts, hardens this process, and runs the command. Returns the command's exit status.
pub(crate) fn run(plan: &JailPlan, control: UnixStream) -> Result<u8> {
    let JailPlan { spec, layout, limits, callers_mask } = plan;
    // With a terminal the command stays in the caller's job, so that Ctrl-Z and pipelines work.
    let has_terminal = fs::File::open("/dev/tty").is_ok();
    if !has_terminal {
        setsid()?;
    }
    hardening::mounting_once(|| mounts::enter(layout)).map_err(unconfined)?;
    std::env::set_current_dir(&spec.working_dir).context("cannot enter the working directory")?;
    // These two threads start before the hardening, which holds only for the thread that applies it and for its children.
    let supervisor = SocketSupervisor::start()?;
    let usage = UsageWatch::start(limits, layout)?;
    limits.move_to_cpus()?;
    hardening::apply(spec.unix_sockets, supervisor, limits.has_own_cpus())?;
    if geteuid().is_root() && access(".", Access::WRITE_OK).is_err() {
        say(&printable(&format!(
            "warning: the command cannot write to {}, since root has no privileges in the sandbox; run as the folder's owner",
            spec.working_dir.display()
        )));
    }

    let (program, arguments) = spec.command.split_first().context("there is no command to run")?;
    let mut command = Command::new(program);
    command.args(arguments).envs(spec.env.iter().cloned());
    limits.apply_to(&mut command)?;
    callers_mask.thread_set_mask()?;
    let started = command.spawn();
    SigSet::all().thread_block()?;
    match started {
        Ok(started) => {
            let status =
                supervise(Pid::from_raw(started.id().try_into()?), control, has_terminal, spec.limits.time);
            usage.finish();
            status
        }
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            let advice = if arguments.iter().any(|argument| argument == "--") {
                "if it was meant for a flag, repeat the flag before it"
            } else {
                "if it or its interpreter is installed elsewhere, add that folder with --mount"
            };
            eprintln!("error: {} was not found in the sandbox; {advice}", program.display());
            Ok(NOT_FOUND)
        }
        Err(error) => {
            eprintln!("error: cannot run {}: {error}", program.display());
            Ok(NOT_EXECUTABLE)
        }
    }
}

/// Reaps orphans and passes signals on, until the command has ended, its `time` is over, or the caller has gone.
fn supervise(
    command: Pid,
    mut control: UnixStream,
    has_terminal: bool,
    time: Option<Duration>,
) -> Result<u8> {
    let mut deadline = time.map(|time| Instant::now() + time);
    let mut is_timed_out = false;
    let watch = |signal: Signal| SignalFd::with_flags(&signal.into(), SfdFlags::SFD_NONBLOCK);
    let children = watch(Signal::SIGCHLD)?;
    loop {
        children.read_signal()?;
        let shares_job = || getpgid(Some(command)) == getpgid(None);
        while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG | WaitOptions::UNTRACED) {
            if pid.as_raw_pid() != command.as_raw() {
                continue;
            } else if !status.stopped() {
                return Ok(if is_timed_out { TIMED_OUT } else { status_of(status) });
            }
            // An editor reads Ctrl-Z as a key and stops the job itself, but its signal does not reach the caller. So
            // init tells the caller to stop.
            let has_reached_caller =
                watch(Signal::SIGTSTP)?.read_signal()?.is_some_and(|sent| sent.ssi_pid == 0);
            if has_terminal
                && status.stopping_signal() == Some(libc::SIGTSTP)
                && shares_job()
                && !has_reached_caller
            {
                control.write_all(&[0]).ok();
            }
        }
        if deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            if is_timed_out {
                return Ok(TIMED_OUT);
            }
            is_timed_out = true;
            deadline = Some(Instant::now() + GRACE);
            // A stopped process acts on the first signal only after the second.
            for signal in [Signal::SIGTERM, Signal::SIGCONT] {
                kill(Pid::from_raw(-1), signal).ok();
            }
            say("Lockkeeper ended the command, which reached its limit on time (--timeout).");
        }
        let left =
            deadline.map(|deadline| Timespec::try_from(deadline.saturating_duration_since(Instant::now())));
        let mut waiting = [PollFd::new(&control, PollFlags::IN), PollFd::new(&children, PollFlags::IN)];
        if poll(&mut waiting, left.transpose()?.as_ref()).is_err() || waiting[0].revents().is_empty() {
            continue;
        }
        let mut number = [0];
        if control.read_exact(&mut number).is_err() {
            return Ok(FAILED);
        }
        let signal = Signal::try_from(i32::from(number[0]))?;
        // A signal that was sent to the whole job has reached this process too, so the command already has it.
        let has_it = watch(signal)?.read_signal()?.is_some() && shares_job();
        if !has_it {
            kill(command, signal).ok();
        }
    }
}

/// Converts a wait status to an exit status as a shell does: a signal becomes 128 plus its number.
pub(crate) fn status_of(ended: WaitStatus) -> u8 {
    ended
        .exit_status()
        .or(ended.terminating_signal().map(|signal| 128 + signal))
        .map_or(FAILED, |status| status as u8)
}
