//! Forwards TCP ports between this machine's loopback and the sandbox's, for `--publish` and `--host-port`.

use std::{
    fmt, io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    str::FromStr,
    sync::{Arc, Mutex, PoisonError},
    time::Duration,
};

use anyhow::{Context, Result};
use lockkeeper_jail::SocketSource;
use lockkeeper_policy::{Invalid, invalid};
use rustix::net::sockopt::set_socket_linger;
use tokio::{
    io::copy_bidirectional,
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Semaphore,
    task::{JoinSet, spawn_blocking},
    time::{sleep, timeout},
};
use tokio_util::task::TaskTracker;

use super::RunArgs;
use crate::cli::bad_input;

/// A server or a client may take `localhost` for either.
const LOOPBACKS: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
/// The most connections at once through one listener. Further ones wait.
const MOST_CONNECTIONS: usize = 128;
/// How long the last bytes of a command that has ended may take to arrive.
const DRAIN: Duration = Duration::from_secs(5);

/// A port to listen at on one side, and the port on the other side that its connections go to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct PortPair {
    listening: u16,
    target: u16,
}

/// The checked ports of one run.
pub struct Ports {
    pub published: Vec<PortPair>,
    pub of_host: Vec<PortPair>,
}

/// The listeners of one run, and their connections.
#[derive(Default)]
pub struct OpenPorts {
    listeners: JoinSet<()>,
    relays: TaskTracker,
}

#[derive(Clone)]
enum Side {
    Machine,
    Sandbox(Arc<Mutex<SocketSource>>),
}

impl Ports {
    /// `own` holds the addresses at which a Lockkeeper server listens, which no sandbox may reach.
    pub fn of(options: &RunArgs, own: &[SocketAddr]) -> Result<Self> {
        let [published, of_host] = [&options.publish, &options.host_ports].map(|pairs| {
            let mut pairs = pairs.clone();
            pairs.sort();
            pairs.dedup();
            pairs
        });
        for pair in &of_host {
            if own.iter().any(|address| address.port() == pair.target) {
                return Err(bad_input(format!(
                    "--host-port {pair}: that port is for Lockkeeper's own server"
                )));
            }
            if let Some(other) = published
                .iter()
                .find(|other| other.listening == pair.target || other.target == pair.listening)
            {
                return Err(bad_input(format!(
                    "--publish {other} and --host-port {pair} lead to each other; choose another port for one"
                )));
            }
        }
        Ok(Self { published, of_host })
    }

    /// Listens on both sides. Connections are forwarded until the result is closed or dropped.
    pub async fn open(&self, source: SocketSource) -> Result<OpenPorts> {
        let sandbox = Side::Sandbox(Arc::new(Mutex::new(source)));
        let published = self.published.iter().map(|pair| ("--publish", pair, &Side::Machine, &sandbox));
        let of_host = self.of_host.iter().map(|pair| ("--host-port", pair, &sandbox, &Side::Machine));
        let mut open = OpenPorts::default();
        for (flag, pair, from, to) in published.chain(of_host) {
            let PortPair { listening, target } = *pair;
            for address in LOOPBACKS {
                let listener = match from.listen((address, listening).into()).await {
                    // Not every machine has IPv6.
                    Err(error) if address.is_ipv6() && error.kind() != io::ErrorKind::AddrInUse => continue,
                    listener => listener.with_context(|| {
                        format!("{flag} {pair}: cannot listen at port {listening}; to use another, write OTHER:{target}")
                    })?,
                };
                open.listeners.spawn(forward(listener, to.clone(), target, open.relays.clone()));
            }
        }
        Ok(open)
    }
}

impl OpenPorts {
    pub async fn close(self) {
        drop(self.listeners);
        self.relays.close();
        timeout(DRAIN, self.relays.wait()).await.ok();
    }
}

impl Side {
    async fn socket(&self, address: IpAddr) -> io::Result<TcpSocket> {
        match self.clone() {
            Self::Machine if address.is_ipv4() => TcpSocket::new_v4(),
            Self::Machine => TcpSocket::new_v6(),
            Self::Sandbox(source) => {
                let ask = move || source.lock().unwrap_or_else(PoisonError::into_inner).socket_for(address);
                Ok(TcpSocket::from_std_stream(spawn_blocking(ask).await??.into()))
            }
        }
    }

    async fn listen(&self, address: SocketAddr) -> io::Result<TcpListener> {
        let socket = self.socket(address.ip()).await?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(1024)
    }

    #[expect(clippy::disallowed_methods, reason = "the caller has named this port of the loopback")]
    async fn connect(&self, port: u16) -> Option<TcpStream> {
        for address in LOOPBACKS {
            if let Ok(stream) = self.socket(address).await.ok()?.connect((address, port).into()).await {
                return Some(stream);
            }
        }
        None
    }
}

async fn forward(listener: TcpListener, to: Side, port: u16, relays: TaskTracker) {
    let connections = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    while let Ok(permit) = connections.clone().acquire_owned().await {
        let Ok((client, _)) = listener.accept().await else {
            sleep(Duration::from_millis(50)).await;
            continue;
        };
        let to = to.clone();
        relays.spawn(async move { (relay(client, to.connect(port).await).await, permit) });
    }
}

async fn relay(mut client: TcpStream, server: Option<TcpStream>) -> io::Result<()> {
    // Unless the relay comes to its end, each side gets a reset, and so cannot take a part of the data for the whole.
    client.set_zero_linger()?;
    let Some(mut server) = server else { return Ok(()) };
    server.set_zero_linger()?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    copy_bidirectional(&mut client, &mut server).await?;
    Ok([client, server].iter().try_for_each(|stream| set_socket_linger(stream, None))?)
}

impl FromStr for PortPair {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let text = text.trim().to_lowercase();
        let text = text.strip_suffix("/tcp").unwrap_or(&text);
        let ports =
            ["localhost:", "127.0.0.1:"].iter().find_map(|host| text.strip_prefix(host)).unwrap_or(text);
        let (listening, target) = ports.split_once(':').unwrap_or((ports, ports));
        match (listening.parse(), target.parse()) {
            (Ok(listening @ 1..), Ok(target @ 1..)) => Ok(Self { listening, target }),
            _ => invalid!(
                "write a TCP port from 1 to 65535, such as 3000, or two, such as 8080:3000; only the loopback is ever used"
            ),
        }
    }
}

impl fmt::Display for PortPair {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { listening, target } = self;
        if listening == target { write!(f, "{target}") } else { write!(f, "{listening}:{target}") }
    }
}
