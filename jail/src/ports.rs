//! Gives the caller TCP sockets that belong to the jail's network, with which it forwards ports in and out.

use std::{
    io::{self, Read, Write},
    net::IpAddr,
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixStream,
    },
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    net::{AddressFamily, SocketFlags, SocketType, socket_with},
};

use crate::network::{receive_descriptors, send_descriptors};

const IPV4: u8 = 4;
const IPV6: u8 = 6;

/// The caller's end of the channel to a [`SocketMaker`].
pub struct SocketSource(pub(crate) UnixStream);

/// Makes the sockets in the helper, which is in the jail's network.
pub(crate) struct SocketMaker(UnixStream);

impl SocketSource {
    /// Returns a new non-blocking socket of the same family as `address`. Blocks until the helper has answered.
    pub fn socket_for(&mut self, address: IpAddr) -> io::Result<OwnedFd> {
        self.0.write_all(&[if address.is_ipv4() { IPV4 } else { IPV6 }])?;
        receive_descriptors(&self.0)?.pop().ok_or_else(|| io::ErrorKind::Unsupported.into())
    }
}

impl SocketMaker {
    pub fn pair() -> io::Result<(Self, SocketSource)> {
        UnixStream::pair().map(|(ours, theirs)| (Self(ours), SocketSource(theirs)))
    }

    /// Answers requests until there is something to read from `control`. The helper may start no thread before it forks.
    pub fn serve_until(&mut self, control: &UnixStream) {
        loop {
            let mut waiting = [PollFd::new(control, PollFlags::IN), PollFd::new(&self.0, PollFlags::IN)];
            let is_request = poll(&mut waiting, None).is_ok() && waiting[0].revents().is_empty();
            if !is_request || self.answer().is_err() {
                return;
            }
        }
    }

    /// Answers requests until the caller has closed its end.
    pub fn serve(mut self) {
        while self.answer().is_ok() {}
    }

    fn answer(&mut self) -> io::Result<()> {
        let mut version = [0];
        self.0.read_exact(&mut version)?;
        let family = if version == [IPV4] { AddressFamily::INET } else { AddressFamily::INET6 };
        let socket =
            socket_with(family, SocketType::STREAM, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK, None);
        send_descriptors(&self.0, &Vec::from_iter(socket.iter().map(AsFd::as_fd)))
    }
}
