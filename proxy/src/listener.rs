//! Accepts connections. Each listener authenticates a new connection and finds out what the client wants.

mod by_address;
pub(crate) mod dns;
pub(crate) mod first_request;
mod http;
pub(crate) mod proxy_protocol;
pub(crate) mod transparent;

use std::{
    io,
    net::{SocketAddr, SocketAddrV4},
    pin::Pin,
    sync::Arc,
};

use lockkeeper_dial::{Peer, PreAuthPermit};
use tokio::{
    net::{TcpListener, TcpStream, UdpSocket},
    task::JoinSet,
    time::timeout,
};

use crate::{Proxy, client_stream, tunnel::OpenTunnel};

/// The bound sockets at which sandboxes reach the proxy.
pub struct Sockets {
    pub proxy: std::net::TcpListener,
    pub transparent: Vec<std::net::TcpListener>,
    pub dns: Option<(std::net::UdpSocket, std::net::TcpListener)>,
}

/// What a listening socket is for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ListenerKind {
    Proxy,
    Dns,
    Transparent,
}

pub(crate) type OpenListeners = Vec<(ListenerKind, TcpListener)>;

impl Sockets {
    /// Registers the sockets with the current runtime.
    pub(crate) fn open(self) -> io::Result<(OpenListeners, Option<UdpSocket>)> {
        let mut listeners = Vec::new();
        for listener in self.transparent {
            listeners.push((ListenerKind::Transparent, register(listener)?));
        }
        listeners.push((ListenerKind::Proxy, register(self.proxy)?));
        let Some((datagrams, listener)) = self.dns else { return Ok((listeners, None)) };
        listeners.push((ListenerKind::Dns, register(listener)?));
        datagrams.set_nonblocking(true)?;
        Ok((listeners, Some(UdpSocket::from_std(datagrams)?)))
    }
}

impl Proxy {
    /// Accepts connections for as long as the future is polled.
    ///
    /// An `async fn` is compiled in the crate that polls it. The box keeps the whole data path in this crate, which
    /// release builds optimise further than the binary's own.
    pub fn serve(self: Arc<Self>, sockets: Sockets) -> Pin<Box<dyn Future<Output = io::Result<()>> + Send>> {
        Box::pin(self.run_listeners(sockets))
    }

    async fn run_listeners(self: Arc<Self>, sockets: Sockets) -> io::Result<()> {
        let (listeners, datagrams) = sockets.open()?;
        let mut tasks = JoinSet::new();
        for (kind, listener) in listeners {
            tasks.spawn(accept_all(self.clone(), kind, listener));
        }
        if let Some(socket) = datagrams {
            tasks.spawn(async move { self.answer_datagrams(socket).await });
        }
        tasks.join_next().await.transpose().map(drop).map_err(io::Error::other)
    }
}

fn register(listener: std::net::TcpListener) -> io::Result<TcpListener> {
    client_stream::prepare_listener(&listener)?;
    TcpListener::from_std(listener)
}

async fn accept_all(proxy: Arc<Proxy>, kind: ListenerKind, listener: TcpListener) {
    loop {
        let (stream, peer, permit) = proxy.pre_auth.accept(&listener).await;
        tokio::spawn(serve_connection(proxy.clone(), kind, stream, peer, permit));
    }
}

/// The first stage is boxed and dropped before a tunnel runs, so that an idle tunnel holds only its relay.
fn serve_connection(
    proxy: Arc<Proxy>,
    kind: ListenerKind,
    stream: TcpStream,
    peer: Peer,
    permit: PreAuthPermit,
) -> impl Future<Output = ()> {
    let first_stage: Pin<Box<dyn Future<Output = Option<OpenTunnel>> + Send>> = match kind {
        _ if proxy.options.balancers.iter().any(|range| range.contains(&peer.ip)) => {
            Box::pin(serve_balanced(proxy, kind, stream, peer, permit))
        }
        ListenerKind::Proxy => Box::pin(http::serve(proxy, stream, peer, permit)),
        kind => Box::pin(by_address::serve(proxy, kind, transparent::dialled(&stream), stream, peer, permit)),
    };
    async {
        let Some((tunnel, stream, early)) = first_stage.await else { return };
        tunnel.run(stream, early).await;
    }
}

/// Serves a load balancer's connection as one from the sandbox that its PROXY header names.
async fn serve_balanced(
    proxy: Arc<Proxy>,
    kind: ListenerKind,
    mut stream: TcpStream,
    mut peer: Peer,
    mut permit: PreAuthPermit,
) -> Option<OpenTunnel> {
    let header = tokio::select! {
        biased;
        header = timeout(proxy.options.head_timeout.duration(), proxy_protocol::read(&mut stream)) => header,
        () = permit.evicted() => return None,
    };
    let log = |error: &io::Error| tracing::debug!(balancer = %peer.ip, %error, "a load balancer sent no valid PROXY header");
    let ends = header.unwrap_or_else(|elapsed| Err(elapsed.into())).inspect_err(log).ok()?;
    let mut dialled = None::<SocketAddrV4>;
    if let Some(proxy_protocol::Ends { source, destination }) = ends {
        peer.ip = source.ip();
        permit = proxy.pre_auth.enter(peer.ip);
        // Any other destination is the balancer's own address, whose port says nothing of the origin's.
        if let SocketAddr::V4(destination) = destination {
            dialled = Some(destination)
                .filter(|destination| proxy.options.stub_range.net().contains(destination.ip()));
        }
    }
    match kind {
        ListenerKind::Proxy => http::serve(proxy, stream, peer, permit).await,
        kind => by_address::serve(proxy, kind, dialled, stream, peer, permit).await,
    }
}
