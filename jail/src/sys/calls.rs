//! Receives and answers the system calls that a filter hands over, as seccomp_unotify(2) describes.

use std::{
    io,
    os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd},
};

use seccompiler::sock_filter;

use super::check;

/// Applies `filter` to this thread, and returns the descriptor at which the calls that it hands over arrive.
pub(crate) fn listen(filter: &[sock_filter]) -> io::Result<OwnedFd> {
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_ptr().cast_mut().cast() };
    let apply = |flags: libc::c_ulong| {
        let flags = flags | libc::SECCOMP_FILTER_FLAG_NEW_LISTENER;
        // SAFETY: the kernel only reads `program` and its steps, whose two types have the same layout.
        let listener = unsafe {
            libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &raw const program)
        };
        // SAFETY: the call has returned a new descriptor.
        check(listener).map(|()| unsafe { OwnedFd::from_raw_fd(listener as RawFd) })
    };
    // Since Linux 5.19, this flag keeps a signal from restarting a call that is already being carried out.
    apply(libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV).or_else(|_| apply(0))
}

/// Asks the kernel to switch to the listening thread at once. Until that thread has a call, a signal can cancel the call.
/// A kernel before 6.6 cannot, which is no failure.
pub(crate) fn hurry(listener: &OwnedFd) {
    const SYNC_WAKE_UP: libc::c_ulong = 1;
    // SAFETY: the call takes only numbers.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
}

/// Waits for the next call.
pub(crate) fn next(listener: &OwnedFd) -> io::Result<libc::seccomp_notif> {
    let data = libc::seccomp_data { nr: 0, arch: 0, instruction_pointer: 0, args: [0; 6] };
    let mut call = libc::seccomp_notif { id: 0, pid: 0, flags: 0, data };
    // SAFETY: the kernel writes one `seccomp_notif`.
    let returned =
        unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_RECV, &raw mut call) };
    check(returned.into()).map(|()| call)
}

/// Makes the call `id` return `outcome`.
pub(crate) fn answer(listener: &OwnedFd, id: u64, outcome: io::Result<RawFd>) {
    let (val, error) = match outcome {
        Ok(value) => (value.into(), 0),
        Err(error) => (0, -error.raw_os_error().unwrap_or(libc::EIO)),
    };
    send(listener, libc::seccomp_notif_resp { id, val, error, flags: 0 });
}

/// Lets the kernel carry out the call `id`. Its arguments may have changed by then, so it must be safe with any.
pub(crate) fn let_through(listener: &OwnedFd, id: u64) {
    let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
    send(listener, libc::seccomp_notif_resp { id, val: 0, error: 0, flags });
}

/// Gives a copy of `descriptor` to the process that made the call `id`, and returns the copy's number there.
pub(crate) fn give(
    listener: &OwnedFd,
    id: u64,
    descriptor: &OwnedFd,
    closes_on_exec: bool,
) -> io::Result<RawFd> {
    let newfd_flags = if closes_on_exec { libc::O_CLOEXEC as u32 } else { 0 };
    let request = libc::seccomp_notif_addfd {
        id,
        flags: 0,
        srcfd: descriptor.as_raw_fd() as u32,
        newfd: 0,
        newfd_flags,
    };
    // SAFETY: the kernel only reads `request`.
    let number =
        unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_ADDFD, &raw const request) };
    check(number.into()).map(|()| number)
}

/// This fails only if the process no longer waits, so a failure is ignored.
fn send(listener: &OwnedFd, reply: libc::seccomp_notif_resp) {
    // SAFETY: the kernel only reads `reply`.
    unsafe { libc::ioctl(listener.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SEND, &raw const reply) };
}
