//! Builds the jail's network: a loopback device, and on it the sockets that the caller serves from outside.
//!
//! There is no other device, so confinement depends on no firewall rule. The one rule here, for
//! transparent mode, is a convenience.

use std::{
    fs,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    net::{Ipv4Addr, TcpListener, UdpSocket},
    os::{
        fd::{AsFd, BorrowedFd, OwnedFd},
        unix::net::UnixStream,
    },
};

use anyhow::{Context, Result};
use ipnet::Ipv4Net;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, netlink::NETFILTER, recvmsg, sendmsg,
};

use crate::{
    SocketSource,
    netlink::{attribute, exchange, nested, notice, request},
};

/// The address at which the caller listens. The rest of `RANGE` is for the DNS stub's answers.
pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 1);
const RANGE: Ipv4Net = Ipv4Net::new_assert(GATEWAY, 15);
const LOOPBACK_DEVICE: u32 = 1;
const BACKLOG: i32 = 4096;
const MOST_DESCRIPTORS: usize = 5;

/// The sockets that listen inside the jail's network, and that the caller serves from outside.
pub struct JailSockets {
    pub proxy: TcpListener,
    /// The transparent listener, or `None` if the kernel does not let the jail add an nftables rule.
    pub transparent: Option<TcpListener>,
    pub dns: (UdpSocket, TcpListener),
    pub source: SocketSource,
}

impl JailSockets {
    /// Builds the network. Also returns the netlink socket that set the rule. Closing that socket waits for the kernel,
    /// so it is best kept open until the end.
    #[expect(clippy::disallowed_methods, reason = "this namespace has no way out")]
    pub(crate) fn build(source: SocketSource) -> Result<(Self, Option<OwnedFd>)> {
        raise_loopback().context("cannot set up the loopback device")?;
        // This lets the command listen on its own port 80, as it can in a container.
        fs::write("/proc/sys/net/ipv4/ip_unprivileged_port_start", "0").ok();
        let listen = |port| -> io::Result<_> {
            let listener = TcpListener::bind((GATEWAY, port))?;
            Ok(rustix::net::listen(&listener, BACKLOG).map(|()| listener)?)
        };
        let proxy = listen(0)?;
        let transparent = listen(0)?;
        let dns = (UdpSocket::bind((GATEWAY, 53))?, listen(53)?);
        let rules = redirect_to(transparent.local_addr()?.port()).inspect_err(|error| {
            eprintln!("warning: transparent mode is off, since nftables cannot be used ({error}); `modprobe -a nft_nat nft_chain_nat` may help. Only tools that use the proxy variables have a way out");
        });
        Ok((Self { proxy, transparent: rules.is_ok().then_some(transparent), dns, source }, rules.ok()))
    }

    pub(crate) fn send(self, to: &UnixStream) -> io::Result<()> {
        let always = [self.proxy.as_fd(), self.dns.0.as_fd(), self.dns.1.as_fd(), self.source.0.as_fd()];
        send_descriptors(
            to,
            &Vec::from_iter(always.into_iter().chain(self.transparent.as_ref().map(AsFd::as_fd))),
        )
    }

    pub(crate) fn receive(from: &UnixStream) -> io::Result<Option<Self>> {
        let mut sockets = receive_descriptors(from)?.into_iter();
        let mut whole = || {
            let proxy = sockets.next()?.into();
            let dns = (sockets.next()?.into(), sockets.next()?.into());
            let source = SocketSource(sockets.next()?.into());
            Some(Self { proxy, dns, source, transparent: sockets.next().map(Into::into) })
        };
        Ok(whole())
    }
}

pub(crate) fn send_descriptors(to: &UnixStream, descriptors: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
    let mut enclosed = SendAncillaryBuffer::new(&mut space);
    enclosed.push(SendAncillaryMessage::ScmRights(descriptors));
    Ok(sendmsg(to, &[IoSlice::new(&[0])], &mut enclosed, SendFlags::NOSIGNAL).map(drop)?)
}

/// Returns the descriptors of one message. There are none if the sender has gone.
pub(crate) fn receive_descriptors(from: &UnixStream) -> io::Result<Vec<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MOST_DESCRIPTORS))];
    let mut enclosed = RecvAncillaryBuffer::new(&mut space);
    rustix::io::retry_on_intr(|| {
        recvmsg(from, &mut [IoSliceMut::new(&mut [0])], &mut enclosed, RecvFlags::CMSG_CLOEXEC)
    })?;
    Ok(match enclosed.drain().next() {
        Some(RecvAncillaryMessage::ScmRights(descriptors)) => descriptors.collect(),
        _ => Vec::new(),
    })
}

/// Does the same as `ip link set lo up; ip address add 198.18.0.1/15 dev lo`. On the loopback device,
/// that makes the whole range local.
fn raise_loopback() -> io::Result<()> {
    let device = LOOPBACK_DEVICE.to_ne_bytes();
    let up = (libc::IFF_UP as u32).to_ne_bytes();
    let address_head = [libc::AF_INET as u8, RANGE.prefix_len(), 0, libc::RT_SCOPE_UNIVERSE];
    let messages = [
        request(libc::RTM_NEWLINK.into(), 0, &[&[0; 4], &device, &up, &up]),
        request(
            libc::RTM_NEWADDR.into(),
            libc::NLM_F_CREATE,
            &[&address_head, &device, &attribute(libc::IFA_LOCAL, GATEWAY.octets())],
        ),
    ];
    exchange(None, &messages).map(drop)
}

/// Adds this rule to a `nat` chain at the output hook:
/// `ip daddr 198.18.0.2-198.19.255.255 meta l4proto tcp dnat to 198.18.0.1:PORT`.
/// Attributes are numbered as in `linux/netfilter/nf_tables.h`.
fn redirect_to(port: u16) -> io::Result<OwnedFd> {
    let number = |kind, value: i32| attribute(kind, value.to_be_bytes());
    let data = |kind, bytes: &[u8]| nested(kind, &[attribute(1, bytes)]);
    let step =
        |name: &str, fields: &[Vec<u8>]| nested(1, &[attribute(1, format!("{name}\0")), nested(2, fields)]);
    let first = libc::NFT_REG_1;
    let second = libc::NFT_REG_2;
    let compare = |how, with: &[u8]| step("cmp", &[number(1, first), number(2, how), data(3, with)]);
    let steps = [
        step(
            "payload",
            &[number(1, first), number(2, libc::NFT_PAYLOAD_NETWORK_HEADER), number(3, 16), number(4, 4)],
        ),
        compare(libc::NFT_CMP_GT, &GATEWAY.octets()),
        compare(libc::NFT_CMP_LTE, &RANGE.broadcast().octets()),
        step("meta", &[number(1, first), number(2, libc::NFT_META_L4PROTO)]),
        compare(libc::NFT_CMP_EQ, &[libc::IPPROTO_TCP as u8]),
        step("immediate", &[number(1, first), data(2, &GATEWAY.octets())]),
        step("immediate", &[number(1, second), data(2, &port.to_be_bytes())]),
        step(
            "nat",
            &[
                number(1, libc::NFT_NAT_DNAT),
                number(2, libc::NFPROTO_IPV4),
                number(3, first),
                number(5, second),
            ],
        ),
    ];

    let table = attribute(1, "lockkeeper\0");
    let chain = "output\0";
    let hook = nested(4, &[number(1, libc::NF_INET_LOCAL_OUT), number(2, libc::NF_IP_PRI_NAT_DST)]);
    let create = |what, attributes: &[&[u8]]| {
        let head = [libc::NFPROTO_IPV4 as u8, 0, 0, 0];
        request(libc::NFNL_SUBSYS_NFTABLES << 8 | what, libc::NLM_F_CREATE, &[&head, &attributes.concat()])
    };
    let bracket = |kind| notice(kind, 0, &[&[0, 0, 0, libc::NFNL_SUBSYS_NFTABLES as u8]]);
    let batch = [
        bracket(libc::NFNL_MSG_BATCH_BEGIN),
        create(libc::NFT_MSG_NEWTABLE, &[&table]),
        create(libc::NFT_MSG_NEWCHAIN, &[&table, &attribute(3, chain), &hook, &attribute(7, "nat\0")]),
        create(libc::NFT_MSG_NEWRULE, &[&table, &attribute(2, chain), &nested(4, &steps)]),
        bracket(libc::NFNL_MSG_BATCH_END),
    ];
    exchange(Some(NETFILTER), &batch)
}
