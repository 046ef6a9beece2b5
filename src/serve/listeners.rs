//! The listening sockets, and how others are to name them.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener, UdpSocket},
};

use anyhow::{Context, Result};
use lockkeeper_config::Listen;
use lockkeeper_proxy::Sockets;
use url::Url;

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

pub struct Listeners {
    pub sandboxes: Sockets,
    pub api: TcpListener,
    /// By their keys in `listen`, with the ports that the system chose for any 0.
    pub addresses: Vec<(&'static str, SocketAddr)>,
    pub proxy_address: SocketAddr,
    pub api_address: SocketAddr,
}

impl Listeners {
    pub fn bind(listen: &Listen) -> Result<Self> {
        let mut addresses = Vec::new();
        let advice =
            |address, key| format!("cannot listen on {address} (set listen.{key} to use another address)");
        let mut bind = |address, key| {
            let listener = TcpListener::bind(address).with_context(|| advice(address, key))?;
            rustix::net::listen(&listener, BACKLOG)?;
            addresses.push((key, listener.local_addr()?));
            anyhow::Ok(listener)
        };
        let (proxy, api) = (bind(listen.proxy, "proxy")?, bind(listen.api, "api")?);
        let transparent =
            listen.transparent.iter().map(|address| bind(*address, "transparent")).collect::<Result<_>>()?;
        let dns = listen.dns.map(|address| {
            let listener = bind(address, "dns")?;
            anyhow::Ok((datagrams_beside(&listener).with_context(|| advice(address, "dns"))?, listener))
        });
        let (dns, proxy_address, api_address) = (dns.transpose()?, proxy.local_addr()?, api.local_addr()?);
        Ok(Self {
            sandboxes: Sockets { proxy, transparent, dns },
            api,
            addresses,
            proxy_address,
            api_address,
        })
    }

    pub fn api_url(&self) -> String {
        format!("http://{}", from_this_machine(self.api_address))
    }

    /// Where sandboxes find the proxy, as `host:port`.
    pub fn proxy_authority(&self, proxy_url: Option<&Url>) -> String {
        match proxy_url.and_then(|url| url.host_str().zip(url.port_or_known_default())) {
            Some((host, port)) => format!("{host}:{port}"),
            None => from_this_machine(self.proxy_address).to_string(),
        }
    }
}

#[expect(clippy::disallowed_methods, reason = "the stub only answers")]
fn datagrams_beside(listener: &TcpListener) -> io::Result<UdpSocket> {
    UdpSocket::bind(listener.local_addr()?)
}

fn from_this_machine(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(IpAddr::V4(Ipv4Addr::LOCALHOST));
    }
    address
}
