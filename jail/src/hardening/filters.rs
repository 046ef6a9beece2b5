//! Builds and applies the filters on the command's system calls.

use std::{collections::BTreeMap, os::fd::OwnedFd};

use anyhow::Result;
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    apply_filter,
};

use crate::sys::calls;

/// The system calls that a filter acts on, each with the cases in which it does. An empty list means always.
type Calls = BTreeMap<i64, Vec<SeccompRule>>;

/// The flags of `unshare` that are known to leave a process all the mounts that it had.
const UNSHARE_FLAGS: i32 = libc::CLONE_FILES
    | libc::CLONE_FS
    | libc::CLONE_NEWCGROUP
    | libc::CLONE_NEWIPC
    | libc::CLONE_NEWNET
    | libc::CLONE_NEWNS
    | libc::CLONE_NEWPID
    | libc::CLONE_NEWTIME
    | libc::CLONE_NEWUSER
    | libc::CLONE_NEWUTS
    | libc::CLONE_SIGHAND
    | libc::CLONE_SYSVSEM
    | libc::CLONE_THREAD
    | libc::CLONE_VM;

pub(super) fn refuse_calls(allows_unix: bool, keeps_cpus: bool) -> Result<()> {
    // Other address families reach past a network namespace. For example, `AF_VSOCK` reaches a virtual machine's host.
    let families = [libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK]
        .into_iter()
        .chain(allows_unix.then_some(libc::AF_UNIX));
    let other_family =
        families.map(|family| argument(0, SeccompCmpOp::Ne, family as u64)).collect::<Result<_>>()?;
    // These ioctls type into the caller's terminal.
    let typing = [libc::TIOCSTI, libc::TIOCLINUX].map(|request| when(1, SeccompCmpOp::Eq, request as _));
    let mut refused = Calls::from([
        (libc::SYS_socket, vec![SeccompRule::new(other_family)?]),
        (libc::SYS_ioctl, typing.into_iter().collect::<Result<_>>()?),
        // io_uring can make sockets that this filter would not see.
        (libc::SYS_io_uring_setup, Vec::new()),
        // The kernel's keyrings hold the caller's tickets and tokens.
        (libc::SYS_keyctl, Vec::new()),
        (libc::SYS_add_key, Vec::new()),
        (libc::SYS_request_key, Vec::new()),
    ]);
    refused.extend(leaving_mounts_behind()?);
    if !allows_unix {
        refused.insert(libc::SYS_socketpair, unix_datagrams()?);
    }
    if keeps_cpus {
        refused.insert(libc::SYS_sched_setaffinity, Vec::new());
    }
    if cfg!(target_arch = "x86_64") {
        // The x32 interface has the same calls under other numbers.
        const X32: i64 = 0x4000_0000;
        const X32_IOCTL: i64 = 514;
        let of_other_filters = [libc::SYS_clone3, libc::SYS_connect, libc::SYS_socketpair];
        let numbers = refused.keys().chain(&of_other_filters).chain(&[X32_IOCTL]);
        let numbers: Vec<_> = numbers.map(|number| (number | X32, Vec::new())).collect();
        refused.extend(numbers);
    }
    apply_filter(&program(refused, SeccompAction::Errno(libc::EPERM as u32))?)?;
    // A filter cannot read the flags of `clone3`, one of which leaves the mounts behind. With this error, C libraries
    // use `clone`.
    let missing = Calls::from([(libc::SYS_clone3, Vec::new())]);
    Ok(apply_filter(&program(missing, SeccompAction::Errno(libc::ENOSYS as u32))?)?)
}

/// Makes the calls that could reach a Unix socket by its path wait for an answer at the returned descriptor.
pub(super) fn hand_over_socket_calls() -> Result<OwnedFd> {
    let handed_over = Calls::from([
        (libc::SYS_bind, Vec::new()),
        (libc::SYS_connect, Vec::new()),
        (libc::SYS_socket, unix_datagrams()?),
        (libc::SYS_socketpair, unix_datagrams()?),
    ]);
    // seccompiler has no name for this action, so another stands in for it.
    let mut program = program(handed_over, SeccompAction::Trace(0))?;
    for step in &mut program {
        if u32::from(step.code) == libc::BPF_RET | libc::BPF_K && step.k == libc::SECCOMP_RET_TRACE {
            step.k = libc::SECCOMP_RET_USER_NOTIF;
        }
    }
    Ok(calls::listen(&program)?)
}

/// The ways into a mount namespace that is no copy of the process's own. A mount keeps its mount point from being
/// renamed only in a namespace that holds the mount. From any other, the command could move `.git` aside.
fn leaving_mounts_behind() -> Result<Calls> {
    let with_flag = |at, flag: u64| when(at, SeccompCmpOp::MaskedEq(flag), flag);
    let unknown = (0..32).map(|bit| 1 << bit).filter(|flag| flag & UNSHARE_FLAGS as u64 == 0);
    let mut unshare = unknown.map(|flag| with_flag(0, flag)).collect::<Result<Vec<_>>>()?;
    let high_flags = SeccompCondition::new(0, SeccompCmpArgLen::Qword, SeccompCmpOp::Gt, u32::MAX.into())?;
    unshare.push(SeccompRule::new(vec![high_flags])?);
    let setns = vec![when(1, SeccompCmpOp::Eq, 0)?, with_flag(1, libc::CLONE_NEWNS as u64)?];
    Ok([(libc::SYS_unshare, unshare), (libc::SYS_setns, setns)].into())
}

/// The cases in which `socket` and `socketpair` make Unix datagram sockets, which can send to any path with no
/// `connect`. `SOCK_RAW` makes such sockets too.
fn unix_datagrams() -> Result<Vec<SeccompRule>> {
    let of_kind = |kind: i32| {
        let is_unix = argument(0, SeccompCmpOp::Eq, libc::AF_UNIX as u64)?;
        Ok(SeccompRule::new(vec![is_unix, argument(1, SeccompCmpOp::MaskedEq(0xf), kind as u64)?])?)
    };
    [libc::SOCK_DGRAM, libc::SOCK_RAW].into_iter().map(of_kind).collect()
}

fn argument(at: u8, how: SeccompCmpOp, value: u64) -> Result<SeccompCondition> {
    Ok(SeccompCondition::new(at, SeccompCmpArgLen::Dword, how, value)?)
}

fn when(at: u8, how: SeccompCmpOp, value: u64) -> Result<SeccompRule> {
    Ok(SeccompRule::new(vec![argument(at, how, value)?])?)
}

fn program(calls: Calls, action: SeccompAction) -> Result<BpfProgram> {
    Ok(SeccompFilter::new(calls, SeccompAction::Allow, action, std::env::consts::ARCH.try_into()?)?
        .try_into()?)
}
