//! Says how a target that the policy has allowed is reached: directly, or through the parent proxy.

use std::{net::IpAddr, sync::Arc};

use lockkeeper_policy::{Denial, Target, address::ConnectBy};
use tokio::net::TcpStream;

use crate::{
    parent::{Forwarding, Parent},
    socket::ClearedAddrs,
};

/// Holding a `Route` means that the address guard has cleared all that it was shown of the target.
pub struct Route(pub(crate) Way);

pub(crate) enum Way {
    Direct(ClearedAddrs),
    ViaParent(Box<ParentRoute>),
}

pub(crate) struct ParentRoute {
    pub parent: Arc<Parent>,
    pub target: Target,
    /// The addresses that the parent is asked for, or `None` if it is asked for the name.
    pub addresses: Option<ClearedAddrs>,
}

/// What a record says of a connection.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Dialled {
    /// The origin's address, unless only the parent proxy knows it.
    pub address: Option<IpAddr>,
    pub parent_proxy: Option<ConnectBy>,
}

/// An open TCP connection that leads to the target.
#[derive(Debug)]
pub struct Connected {
    pub stream: TcpStream,
    pub dialled: Dialled,
}

impl Dialled {
    pub(crate) fn directly(address: IpAddr) -> Self {
        Self { address: Some(address), parent_proxy: None }
    }

    pub(crate) fn through_parent(address: Option<IpAddr>) -> Self {
        Self {
            address,
            parent_proxy: Some(if address.is_some() { ConnectBy::Address } else { ConnectBy::Name }),
        }
    }
}

impl Route {
    /// What is tried first.
    pub fn first(&self) -> Dialled {
        match &self.0 {
            Way::Direct(addresses) => Dialled::directly(addresses.first()),
            Way::ViaParent(route) => {
                Dialled::through_parent(route.addresses.as_ref().map(ClearedAddrs::first))
            }
        }
    }

    /// Opens a connection that carries any bytes to the target.
    pub async fn connect(&self) -> Result<Connected, Denial> {
        match &self.0 {
            Way::Direct(addresses) => addresses.connect().await,
            Way::ViaParent(route) => Box::pin(route.open_tunnel()).await,
        }
    }

    /// Opens a connection for HTTP/1 with no TLS. With a [`Forwarding`], the connection ends at the parent, and each
    /// request must be addressed to it.
    pub(crate) async fn connect_for_plain_http(
        &self,
        is_upgrade: bool,
    ) -> Result<(Connected, Option<Arc<Forwarding>>), Denial> {
        match &self.0 {
            Way::Direct(addresses) => Ok((addresses.connect().await?, None)),
            Way::ViaParent(route) => Box::pin(route.open_for_plain_http(is_upgrade)).await,
        }
    }
}
