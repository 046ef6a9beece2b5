//! Lets the command connect to the Unix sockets that were made in the jail, and to no others.
//!
//! A read-only mount does not stop a connection to a socket in it, and a filter cannot read an address. So a thread of
//! init makes every `connect` for the command. It works from its own copy of the socket and of the address, which no
//! other thread of the command can swap after the check.
//!
//! A datagram socket can send to any path with no `connect`. The command gets a sequenced-packet socket in its place,
//! which serves as well in a pair and for an `ioctl`.

mod process;

use std::{
    collections::{HashMap, VecDeque},
    io,
    os::fd::{AsRawFd, OwnedFd, RawFd},
    sync::{Arc, mpsc},
    thread,
};

use anyhow::{Context, Result};
use rustix::{
    fs::{OFlags, fcntl_getfl, fstat},
    io::Errno,
    net::{AddressFamily, SocketFlags, SocketType, socket_with, socketpair, sockopt::socket_domain},
    thread::CapabilitySet,
};

use self::process::CallingThread;
use crate::{
    FAILED,
    hardening::keep_capabilities,
    report::say,
    sys::{self, calls},
};

/// The most connections that are being made at once. Each has a thread, which the command's limits do not count.
const MOST_CONNECTING: usize = 256;
/// The most sockets that are remembered after a `bind` which has failed or has yet to finish.
const MOST_BINDING: usize = 64;
/// The files of closed sockets are let go each time that this many more are known.
const FORGET_EVERY: usize = 64;
const UNIX_FAMILY: [u8; 2] = (libc::AF_UNIX as u16).to_ne_bytes();

/// A file's device and inode.
type FileId = (u64, u64);

/// The thread that will answer the command's calls. It ends if this is dropped unused.
pub(crate) struct SocketSupervisor(mpsc::Sender<OwnedFd>);

struct SocketCalls {
    /// Each thread that is connecting holds a clone.
    listener: Arc<OwnedFd>,
    /// The sockets whose `bind` has been let through, and whose files are not known yet.
    binding: VecDeque<OwnedFd>,
    /// The files of the sockets that were bound in the jail. Each is kept open, so that its inode is not reused.
    own: HashMap<FileId, OwnedFd>,
}

impl SocketSupervisor {
    pub fn start() -> Result<Self> {
        let (sender, receiver) = mpsc::channel();
        let supervise = move || {
            let Ok(listener) = receiver.recv() else { return };
            let mut socket_calls =
                SocketCalls { listener: Arc::new(listener), binding: VecDeque::new(), own: HashMap::new() };
            let Err(error) = socket_calls.serve();
            // The jail must end first. With the listener closed, the command could make its own, and answer itself.
            say(&format!("error: cannot watch the command's sockets: {error}"));
            std::process::exit(FAILED.into());
        };
        thread::Builder::new().spawn(supervise).context("cannot start a thread")?;
        Ok(Self(sender))
    }

    pub fn serve(self, listener: OwnedFd) -> Result<()> {
        self.0.send(listener).context("cannot watch the command's sockets")
    }
}

impl SocketCalls {
    fn serve(&mut self) -> io::Result<std::convert::Infallible> {
        // With no capability over files, a path is looked up with the command's own rights.
        keep_capabilities(CapabilitySet::SYS_PTRACE | CapabilitySet::NET_ADMIN)?;
        calls::hurry(&self.listener);
        loop {
            let call = match calls::next(&self.listener) {
                // A signal has interrupted the calling thread, or this one.
                Err(error) if matches!(error.raw_os_error(), Some(libc::ENOENT | libc::EINTR)) => continue,
                call => call?,
            };
            self.learn_files();
            let thread = CallingThread::new(call.pid);
            let [first, second, third, fourth, ..] = call.data.args;
            let answer = |outcome| calls::answer(&self.listener, call.id, outcome);
            match call.data.nr.into() {
                libc::SYS_bind => {
                    self.remember(&thread, first as RawFd);
                    calls::let_through(&self.listener, call.id);
                }
                libc::SYS_socket => answer(self.make_socket(call.id, second as i32)),
                libc::SYS_socketpair => answer(self.make_pair(call.id, second as i32, &thread, fourth)),
                _ => {
                    if let Err(error) = self.connect(call.id, &thread, first as RawFd, second, third as u32) {
                        calls::answer(&self.listener, call.id, Err(error));
                    }
                }
            }
        }
    }

    fn remember(&mut self, thread: &CallingThread, number: RawFd) {
        self.binding.extend(thread.descriptor(number).ok().filter(is_unix));
        if self.binding.len() > MOST_BINDING {
            self.binding.pop_front();
        }
    }

    /// Lets go of the remembered sockets that are bound by now. This comes before each call, so that no call meets a
    /// socket which the command has closed and which only this thread keeps open.
    fn learn_files(&mut self) {
        for socket in std::mem::take(&mut self.binding) {
            let has_name = rustix::net::getsockname(&socket)
                .is_ok_and(|name| name.addr_len() as usize > UNIX_FAMILY.len());
            if !has_name {
                self.binding.push_back(socket);
            } else if let Ok(file) = sys::file_of_socket(&socket)
                && let Ok(id) = id_of(&file)
            {
                if self.own.len().is_multiple_of(FORGET_EVERY) {
                    self.own.retain(|_, file| is_in_use(file));
                }
                self.own.insert(id, file);
            }
        }
    }

    /// Answers the call, now or from another thread, unless this returns an error.
    fn connect(
        &mut self,
        id: u64,
        thread: &CallingThread,
        number: RawFd,
        address: u64,
        length: u32,
    ) -> io::Result<()> {
        let socket = thread.descriptor(number)?;
        if length as usize > size_of::<libc::sockaddr_storage>() {
            return Err(Errno::INVAL.into());
        }
        let mut address = thread.read(address, length as usize)?;
        let mut file = None;
        if is_unix(&socket) {
            // A copy that stayed here would keep the connection open.
            self.binding.retain(|other| id_of(other).ok() != id_of(&socket).ok());
            if let Some(path) = path_in(&address) {
                let own = self.checked(thread.open(path)?)?;
                address = address_of(&own);
                file = Some(own);
            }
        }
        let is_immediate = fcntl_getfl(&socket)?.contains(OFlags::NONBLOCK);
        if !is_immediate && Arc::strong_count(&self.listener) > MOST_CONNECTING {
            return Err(Errno::AGAIN.into());
        }
        let listener = self.listener.clone();
        let connect = move || {
            let outcome = sys::connect(&socket, &address);
            drop((socket, file));
            calls::answer(&listener, id, outcome.map(|()| 0));
        };
        if is_immediate {
            connect();
            return Ok(());
        }
        thread::Builder::new().spawn(connect).map(drop)
    }

    fn checked(&self, file: OwnedFd) -> io::Result<OwnedFd> {
        // A socket that an earlier run has left gives this error outside too, and its program then makes a new one.
        if self.own.contains_key(&id_of(&file)?) { Ok(file) } else { Err(Errno::CONNREFUSED.into()) }
    }

    fn make_socket(&self, id: u64, kind: i32) -> io::Result<RawFd> {
        let socket = socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags_of(kind), None)?;
        calls::give(&self.listener, id, &socket, kind & libc::SOCK_CLOEXEC != 0)
    }

    fn make_pair(&self, id: u64, kind: i32, thread: &CallingThread, numbers: u64) -> io::Result<RawFd> {
        let (one, other) = socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, flags_of(kind), None)?;
        let give = |socket| calls::give(&self.listener, id, socket, kind & libc::SOCK_CLOEXEC != 0);
        thread.write(numbers, [give(&one)?, give(&other)?].map(RawFd::to_ne_bytes).as_flattened())?;
        Ok(0)
    }
}

fn address_of(file: &OwnedFd) -> Vec<u8> {
    [&UNIX_FAMILY, format!("/proc/self/fd/{}", file.as_raw_fd()).as_bytes()].concat()
}

/// Whether a socket is still bound to `file`. A socket of another kind is turned away before its owner can notice.
fn is_in_use(file: &OwnedFd) -> bool {
    let probe = socket_with(AddressFamily::UNIX, SocketType::DGRAM, SocketFlags::CLOEXEC, None)
        .map_err(io::Error::from);
    let outcome = probe.and_then(|probe| sys::connect(probe, &address_of(file)));
    !outcome.is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
}

fn flags_of(kind: i32) -> SocketFlags {
    SocketFlags::from_bits_retain((kind & libc::SOCK_NONBLOCK) as u32) | SocketFlags::CLOEXEC
}

fn is_unix(socket: &OwnedFd) -> bool {
    socket_domain(socket) == Ok(AddressFamily::UNIX)
}

fn id_of(file: &OwnedFd) -> io::Result<FileId> {
    Ok(fstat(file).map(|facts| (facts.st_dev, facts.st_ino))?)
}

/// Returns the path in a Unix socket's address. An abstract name has none, and belongs to the socket's own network.
fn path_in(address: &[u8]) -> Option<&[u8]> {
    address.get(UNIX_FAMILY.len()..)?.split(|byte| *byte == 0).next().filter(|path| !path.is_empty())
}
