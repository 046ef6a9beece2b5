//! Wraps the system calls that no library offers safely.

#![expect(unsafe_code, reason = "the one module that may")]

pub(crate) mod calls;

use std::{
    io,
    os::{
        fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd},
        unix::process::CommandExt,
    },
    process::Command,
};

use nix::{
    sys::signal::{SigHandler, Signal, signal},
    unistd::ForkResult,
};
use rustix::{
    mount::MountAttrFlags,
    process::{Resource, Rlimit, setrlimit},
};

/// Closes every descriptor above standard error except `kept`, and takes ownership of `kept`. The helper calls this
/// before anything else, so nothing in the process owns any of those descriptors.
pub(crate) fn keep_only(kept: RawFd) -> io::Result<OwnedFd> {
    let number = u32::try_from(kept).ok().filter(|number| *number > 2).ok_or(io::ErrorKind::InvalidInput)?;
    for (first, last) in
        [(3, number - 1), (number + 1, u32::MAX)].into_iter().filter(|(first, last)| first <= last)
    {
        // SAFETY: the call takes only numbers, and no owner is left with a closed descriptor.
        check(unsafe { libc::syscall(libc::SYS_close_range, first, last, 0) })?;
    }
    // SAFETY: the call takes only numbers.
    check(unsafe { libc::fcntl(kept, libc::F_SETFD, libc::FD_CLOEXEC) }.into())?;
    // SAFETY: the call above has shown that `kept` is open, and `kept` has no other owner.
    Ok(unsafe { OwnedFd::from_raw_fd(kept) })
}

/// Forks the process. Only the helper and its child may call this, once they are in the user namespace.
pub(crate) fn fork() -> nix::Result<ForkResult> {
    // SAFETY: the kernel lets no process with a second thread enter a user namespace, and the helper starts its own
    // threads only after its fork.
    unsafe { nix::unistd::fork() }
}

pub(crate) fn restore_default(of: Signal) -> nix::Result<()> {
    // SAFETY: the call installs no handler, and the handler that it replaces is not used.
    unsafe { signal(of, SigHandler::SigDfl) }.map(drop)
}

/// Adds `attributes` to a mount, and to those below it if `recursively`.
pub(crate) fn restrict_mount(
    mount: impl AsFd,
    attributes: MountAttrFlags,
    recursively: bool,
) -> io::Result<()> {
    let change =
        libc::mount_attr { attr_set: attributes.bits().into(), attr_clr: 0, propagation: 0, userns_fd: 0 };
    let flags = libc::AT_EMPTY_PATH | if recursively { libc::AT_RECURSIVE } else { 0 };
    let mount = mount.as_fd().as_raw_fd();
    let size = size_of_val(&change);
    // SAFETY: the kernel only reads the path and `change`, which outlive the call.
    check(unsafe {
        libc::syscall(libc::SYS_mount_setattr, mount, c"".as_ptr(), flags, &raw const change, size)
    })
}

/// Makes `command` join cgroups before it runs, through their open `cgroup.procs` files, and take `tasks` as its
/// limit on processes.
pub(crate) fn limit_at_start(command: &mut Command, cgroups: Vec<OwnedFd>, tasks: Option<u64>) {
    let prepare = move || {
        for cgroup in &cgroups {
            rustix::io::write(cgroup, b"0")?;
        }
        if tasks.is_some() {
            setrlimit(Resource::Nproc, Rlimit { current: tasks, maximum: tasks })?;
        }
        Ok(())
    };
    // SAFETY: the closure only makes system calls, so it needs no lock that another thread held at the fork.
    unsafe { command.pre_exec(prepare) };
}

/// Whether two processes have one address space, as a parent and its child have between `vfork` and `exec`.
pub(crate) fn share_memory(one: u64, other: u64) -> bool {
    const KCMP_VM: libc::c_long = 1;
    // SAFETY: the call takes only numbers.
    unsafe { libc::syscall(libc::SYS_kcmp, one, other, KCMP_VM, 0, 0) == 0 }
}

/// Connects `socket` to an address that is given as the bytes of a `sockaddr`.
pub(crate) fn connect(socket: impl AsFd, address: &[u8]) -> io::Result<()> {
    let length = address.len() as libc::socklen_t;
    // SAFETY: the kernel only reads `length` bytes of `address`.
    check(unsafe { libc::connect(socket.as_fd().as_raw_fd(), address.as_ptr().cast(), length) }.into())
}

/// Opens the file that a Unix socket is bound to. This needs `CAP_NET_ADMIN` in the socket's network.
pub(crate) fn file_of_socket(socket: impl AsFd) -> io::Result<OwnedFd> {
    const SIOCUNIXFILE: libc::Ioctl = 0x89e0;
    // SAFETY: the call takes only numbers.
    let file = unsafe { libc::ioctl(socket.as_fd().as_raw_fd(), SIOCUNIXFILE) };
    // SAFETY: the call has returned a new descriptor.
    check(file.into()).map(|()| unsafe { OwnedFd::from_raw_fd(file) })
}

/// Keeps a static glibc from loading the modules that `nsswitch.conf` names, which belong to another glibc and can
/// crash the process. Names are then looked up in `/etc/hosts` and DNS, and users in `/etc/passwd`.
#[cfg(target_env = "gnu")]
pub fn use_built_in_name_services() {
    unsafe extern "C" {
        fn __nss_configure_lookup(
            database: *const libc::c_char,
            services: *const libc::c_char,
        ) -> libc::c_int;
    }
    for (database, services) in [(c"hosts", c"files dns"), (c"passwd", c"files"), (c"group", c"files")] {
        // SAFETY: glibc only reads the two texts, which last as long as the program.
        unsafe { __nss_configure_lookup(database.as_ptr(), services.as_ptr()) };
    }
}

fn check(returned: libc::c_long) -> io::Result<()> {
    if returned < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
