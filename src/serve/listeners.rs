//! The two listening sockets, and how others are to name them.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};

use anyhow::{Context, Result};
use lockkeeper_config::Listen;
use url::Url;

/// The kernel lowers it to `net.core.somaxconn`.
const BACKLOG: i32 = 4096;

pub struct Listeners {
    pub proxy: TcpListener,
    pub api: TcpListener,
    /// The proxy's and the API's, with the ports that the system chose for any 0.
    pub addresses: [SocketAddr; 2],
}

impl Listeners {
    pub fn bind(listen: &Listen) -> Result<Self> {
        let bind = |address, key| {
            let listener = TcpListener::bind(address).with_context(|| {
                format!("cannot listen on {address} (set listen.{key} to use another address)")
            })?;
            rustix::net::listen(&listener, BACKLOG)?;
            anyhow::Ok(listener)
        };
        let (proxy, api) = (bind(listen.proxy, "proxy")?, bind(listen.api, "api")?);
        Ok(Self { addresses: [proxy.local_addr()?, api.local_addr()?], proxy, api })
    }

    pub fn api_url(&self) -> String {
        format!("http://{}", from_this_machine(self.addresses[1]))
    }

    /// Where sandboxes find the proxy, as `host:port`.
    pub fn proxy_authority(&self, proxy_url: Option<&Url>) -> String {
        match proxy_url.and_then(|url| url.host_str().zip(url.port_or_known_default())) {
            Some((host, port)) => format!("{host}:{port}"),
            None => from_this_machine(self.addresses[0]).to_string(),
        }
    }
}

fn from_this_machine(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(IpAddr::V4(Ipv4Addr::LOCALHOST));
    }
    address
}
