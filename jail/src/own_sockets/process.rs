//! Reaches the descriptors, the memory and the files of a thread whose system call is waiting.

use std::{
    fs,
    io::{self, IoSlice, IoSliceMut},
    os::fd::{OwnedFd, RawFd},
    path::{Path, PathBuf},
};

use nix::sys::uio::{RemoteIoVec, process_vm_readv, process_vm_writev};
use rustix::{
    fs::{Mode, OFlags, ResolveFlags, open, openat, openat2},
    io::Errno,
    process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
};

use crate::files::path_of;

const LOOK_UP: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);
/// With this flag, since Linux 6.9, `pidfd_open` takes any thread.
const PIDFD_THREAD: PidfdFlags = PidfdFlags::from_bits_retain(libc::O_EXCL as u32);

pub(super) struct CallingThread(i32);

impl CallingThread {
    pub fn new(id: u32) -> Self {
        Self(id.cast_signed())
    }

    /// Returns a copy of the thread's descriptor `number`.
    pub fn descriptor(&self, number: RawFd) -> io::Result<OwnedFd> {
        let handle = match pidfd_open(Pid::from_raw(self.0).ok_or(Errno::SRCH)?, PIDFD_THREAD) {
            Err(Errno::INVAL) => pidfd_open(self.process()?, PidfdFlags::empty())?,
            handle => handle?,
        };
        Ok(pidfd_getfd(handle, number, PidfdGetfdFlags::empty())?)
    }

    pub fn read(&self, address: u64, length: usize) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        let place = RemoteIoVec { base: address as usize, len: length };
        let read = process_vm_readv(
            nix::unistd::Pid::from_raw(self.0),
            &mut [IoSliceMut::new(&mut bytes)],
            &[place],
        )?;
        if read == length { Ok(bytes) } else { Err(Errno::FAULT.into()) }
    }

    pub fn write(&self, address: u64, bytes: &[u8]) -> io::Result<()> {
        let place = RemoteIoVec { base: address as usize, len: bytes.len() };
        let written =
            process_vm_writev(nix::unistd::Pid::from_raw(self.0), &[IoSlice::new(bytes)], &[place])?;
        if written == bytes.len() { Ok(()) } else { Err(Errno::FAULT.into()) }
    }

    /// Looks `path` up as the thread would, which may have a root of its own.
    pub fn open(&self, path: &[u8]) -> io::Result<OwnedFd> {
        let path = path_of(path);
        // Programs name a folder by its descriptor when a socket's whole path would be too long.
        if let Some((number, rest)) = below_descriptor(path) {
            let folder = self.descriptor(number)?;
            return Ok(if rest.as_os_str().is_empty() {
                folder
            } else {
                openat(folder, rest, LOOK_UP, Mode::empty())?
            });
        }
        let whole =
            if path.is_absolute() { path.into() } else { fs::read_link(self.entry("cwd"))?.join(path) };
        let root = open(self.entry("root"), LOOK_UP, Mode::empty())?;
        // The kernel asks for another try if anything was renamed while it followed a `..`.
        let attempts = (0..16).map(|_| openat2(&root, &whole, LOOK_UP, Mode::empty(), ResolveFlags::IN_ROOT));
        let mut decided = attempts.filter(|opened| !matches!(opened, Err(Errno::AGAIN)));
        Ok(decided.next().ok_or(Errno::AGAIN)??)
    }

    fn process(&self) -> io::Result<Pid> {
        let status = fs::read(self.entry("status"))?;
        let status = String::from_utf8_lossy(&status);
        let id = status.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok());
        Ok(id.and_then(Pid::from_raw).ok_or(Errno::SRCH)?)
    }

    fn entry(&self, name: &str) -> PathBuf {
        format!("/proc/{}/{name}", self.0).into()
    }
}

/// Splits `/proc/self/fd/NUMBER/REST` into the number and the rest.
fn below_descriptor(path: &Path) -> Option<(RawFd, &Path)> {
    let mut parts = ["/proc/self/fd", "/proc/thread-self/fd", "/dev/fd"]
        .iter()
        .find_map(|folder| path.strip_prefix(folder).ok())?
        .iter();
    Some((parts.next()?.to_str()?.parse().ok()?, parts.as_path()))
}
