//! Listens on a sandbox's sockets, and hands everything that arrives there to a server's proxy. The forwarder decides
//! nothing, and keeps the session's token from the sandbox.

use std::{io, sync::Arc, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use jiff::Timestamp;
use lockkeeper_dial::Transport;
use lockkeeper_policy::Target;
use rustls::ClientConfig;
use serde::de::DeserializeOwned;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional_with_sizes},
    net::{TcpListener, TcpStream, UdpSocket},
    sync::Semaphore,
    task::JoinSet,
    time::{sleep, timeout},
};

use super::server::{HEADER, Handover};
use crate::{
    RecentRefusal, Sockets,
    client_stream::{self, SCRATCH_BYTES},
    listener::{ListenerKind, dns, transparent},
    tunnel::connect::ESTABLISHED,
};

const PATIENCE: Duration = Duration::from_secs(10);
/// This is shorter than the shortest idle time of a session, so that the session is not put to rest while its command
/// works offline.
const KEEP_ACTIVE_EVERY: Duration = Duration::from_secs(30);
const LOOKUPS_IN_FLIGHT: usize = 32;
const LARGEST_ANSWER: u64 = 4 << 20;

/// Passes a local sandbox's connections to a server's proxy, under one session's credentials.
pub struct Forwarder {
    server: Target,
    tls: Option<ClientConfig>,
    credentials: String,
    connections: Arc<Semaphore>,
}

impl Forwarder {
    /// `connections` is the most connections that the forwarder holds at once.
    pub fn new(
        server: Target,
        tls: Option<ClientConfig>,
        session: &str,
        token: &str,
        connections: usize,
    ) -> Arc<Self> {
        let credentials = BASE64_STANDARD.encode(format!("{session}:{token}"));
        Arc::new(Self { server, tls, credentials, connections: Arc::new(Semaphore::new(connections)) })
    }

    /// Checks the credentials, and returns the server's time. An error says why the session cannot be used.
    pub async fn authenticate(&self) -> io::Result<Timestamp> {
        self.ask(Handover::Time).await
    }

    pub async fn refusals(&self, since: Timestamp) -> io::Result<Vec<RecentRefusal>> {
        self.ask(Handover::Refusals(since)).await
    }

    /// Hands connections and DNS queries over to the server, for as long as the future is polled.
    pub async fn serve(self: Arc<Self>, sockets: Sockets) -> io::Result<()> {
        let (listeners, datagrams) = sockets.open()?;
        let mut tasks = JoinSet::new();
        for (kind, listener) in listeners {
            tasks.spawn(self.clone().accept(kind, listener));
        }
        if let Some(socket) = datagrams {
            tasks.spawn(self.clone().pass_datagrams(Arc::new(socket)));
        }
        loop {
            sleep(KEEP_ACTIVE_EVERY).await;
            // A failure is ignored here, since the proxy tells the command why at its next request.
            self.authenticate().await.ok();
        }
    }

    async fn accept(self: Arc<Self>, kind: ListenerKind, listener: TcpListener) {
        while let Ok(permit) = self.connections.clone().acquire_owned().await {
            let Ok((client, _)) = listener.accept().await else {
                sleep(Duration::from_millis(50)).await;
                continue;
            };
            let forwarder = self.clone();
            tokio::spawn(async move { (forwarder.pass(kind, client).await, permit) });
        }
    }

    async fn pass(&self, kind: ListenerKind, mut client: TcpStream) {
        let handover = match kind {
            ListenerKind::Proxy => Handover::Proxy,
            ListenerKind::Dns => Handover::Dns,
            ListenerKind::Transparent => Handover::Transparent(transparent::dialled(&client)),
        };
        let Ok((mut server, head)) = self.hand_over(handover).await else {
            return client_stream::reset(&client);
        };
        let relay = async {
            if head != ESTABLISHED {
                // The refusal is an HTTP reply, which only a client of the proxy's port is sure to understand.
                let refusal = Some(head)
                    .filter(|_| kind == ListenerKind::Proxy)
                    .ok_or(io::ErrorKind::ConnectionRefused)?;
                client.write_all(&refusal).await?;
            }
            copy_bidirectional_with_sizes(&mut client, &mut server, SCRATCH_BYTES, SCRATCH_BYTES).await
        };
        // A stream that was cut on one side must not look complete on the other.
        if relay.await.is_err() {
            client_stream::reset(&client);
            client_stream::reset(server.socket());
        }
    }

    async fn pass_datagrams(self: Arc<Self>, socket: Arc<UdpSocket>) {
        let in_flight = Arc::new(Semaphore::new(LOOKUPS_IN_FLIGHT));
        while let Ok(permit) = in_flight.clone().acquire_owned().await {
            let mut query = Vec::with_capacity(dns::LARGEST_QUERY);
            let Ok((_, from)) = socket.recv_buf_from(&mut query).await else { continue };
            let forwarder = self.clone();
            let socket = socket.clone();
            let ask = async move {
                let (mut server, _) = forwarder.hand_over(Handover::Dns).await?;
                dns::write_message(&mut server, &query).await?;
                socket.send_to(&dns::read_message(&mut server).await?, from).await
            };
            tokio::spawn(async move { (timeout(PATIENCE, ask).await, permit) });
        }
    }

    async fn ask<T: DeserializeOwned>(&self, question: Handover) -> io::Result<T> {
        let (server, head) = self.hand_over(question).await?;
        if head != ESTABLISHED {
            let status =
                String::from_utf8_lossy(&head).lines().next().unwrap_or_default().escape_debug().to_string();
            return Err(io::Error::new(io::ErrorKind::PermissionDenied, format!("it answered {status}")));
        }
        let mut answer = Vec::new();
        timeout(PATIENCE, server.take(LARGEST_ANSWER).read_to_end(&mut answer)).await??;
        Ok(serde_json::from_slice(&answer)?)
    }

    /// Opens a connection to the server for `handover`. Returns the connection, and enough of the server's reply to
    /// tell whether it is a refusal.
    async fn hand_over(&self, handover: Handover) -> io::Result<(Transport, Vec<u8>)> {
        let exchange = async {
            let mut server = lockkeeper_dial::open_own_server(&self.server, self.tls.clone()).await?;
            let Self { server: to, credentials, .. } = self;
            let head = format!(
                "CONNECT {to} HTTP/1.1\r\nProxy-Authorization: Basic {credentials}\r\n{HEADER}: {handover}\r\n\r\n"
            );
            server.write_all(head.as_bytes()).await?;
            let mut head = vec![0; ESTABLISHED.len()];
            server.read_exact(&mut head).await?;
            if head != ESTABLISHED {
                client_stream::read_more(&mut server, &mut head).await?;
            }
            Ok((server, head))
        };
        timeout(PATIENCE, exchange).await?
    }
}
