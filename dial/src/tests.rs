//! The pool and the dialer, against origins on loopback that follow a script.

use std::{
    io,
    net::{IpAddr, Ipv4Addr},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use http::{Method, Request};
use lockkeeper_policy::{
    Allowed, Denial, Target,
    address::{AddressGuard, Requester, Use},
    decide_on_named,
};
use parking_lot::Mutex;
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use crate::{Client, Dialer, DialerOptions, Retry, SendError, socket::ClearedAddrs};

/// Each request line that an origin has read, with the number of its connection.
type Heard = Arc<Mutex<Vec<(usize, String)>>>;

struct Origin {
    port: u16,
    heard: Heard,
}

impl Origin {
    /// Answers the first `answers` requests on each connection, and hangs up on the next.
    async fn start(answers: usize) -> Self {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
        let origin = Self { port: listener.local_addr().unwrap().port(), heard: Heard::default() };
        let heard = origin.heard.clone();
        tokio::spawn(async move {
            for number in 0..8 {
                let (stream, _) = listener.accept().await.unwrap();
                tokio::spawn(answer(stream, number, answers, heard.clone()));
            }
        });
        origin
    }

    fn connections_used(&self) -> Vec<usize> {
        self.heard.lock().iter().map(|(connection, _)| *connection).collect()
    }
}

async fn answer(stream: TcpStream, number: usize, answers: usize, heard: Heard) -> io::Result<()> {
    let mut lines = BufReader::new(stream).lines();
    for answered in 0..=answers {
        let Some(request_line) = lines.next_line().await? else { break };
        while lines.next_line().await?.is_some_and(|line| !line.is_empty()) {}
        heard.lock().push((number, request_line));
        if answered < answers {
            lines.get_mut().write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok").await?;
        }
    }
    Ok(())
}

fn guard_allowing(host: &str, range: &str) -> AddressGuard {
    let exception = json!({"host": host, "ranges": [range]});
    AddressGuard {
        private_hosts: vec![serde_json::from_value(exception).unwrap()],
        ..AddressGuard::default()
    }
}

fn client(guard: AddressGuard) -> Client {
    let tls =
        rustls::ClientConfig::builder_with_provider(Arc::new(rustls::crypto::aws_lc_rs::default_provider()))
            .with_safe_default_protocol_versions()
            .unwrap()
            .with_root_certificates(rustls::RootCertStore::empty())
            .with_no_client_auth();
    let options = DialerOptions {
        guard,
        // No test looks a name up.
        name_servers: vec![(Ipv4Addr::LOCALHOST, 9).into()],
        parent: None,
        tls,
        lookup_timeout: "1s".parse().unwrap(),
        connect_timeout: "10s".parse().unwrap(),
        idle_connections: 8,
    };
    Client::new(Arc::new(Dialer::new(options).unwrap().for_org(Requester::operator(Use::Egress))))
}

fn loopback_client() -> Client {
    client(guard_allowing("127.0.0.1", "127.0.0.1"))
}

fn allowed(host: &str, port: u16) -> Allowed {
    decide_on_named(&Target::parse(host, Some(port)).unwrap()).unwrap()
}

async fn send(client: &Client, method: Method, port: u16) -> Result<(), SendError> {
    let request =
        Request::builder().method(method).uri(format!("http://127.0.0.1:{port}/")).body(Bytes::new());
    let mut response = client.send(&allowed("127.0.0.1", port), request.unwrap(), Retry::Idempotent).await?;
    assert_eq!(response.body_mut().whole(2).await.unwrap(), "ok");
    Ok(())
}

/// Moves the clock forward. It runs again afterwards, so that no timer fires while a test waits for real I/O.
async fn skip(time: Duration) {
    tokio::time::pause();
    tokio::time::advance(time).await;
    tokio::time::resume();
}

#[tokio::test]
async fn a_connection_is_kept_for_30_seconds_after_its_last_use() {
    let origin = Origin::start(9).await;
    let client = loopback_client();
    for idle in [20, 20, 31] {
        send(&client, Method::GET, origin.port).await.unwrap();
        skip(Duration::from_secs(idle)).await;
        client.expire();
    }
    send(&client, Method::GET, origin.port).await.unwrap();
    assert_eq!(origin.connections_used(), [0, 0, 0, 1]);
}

#[tokio::test]
async fn a_get_is_sent_again_when_a_kept_connection_dies() {
    let origin = Origin::start(1).await;
    let client = loopback_client();
    send(&client, Method::GET, origin.port).await.unwrap();
    send(&client, Method::GET, origin.port).await.unwrap();
    assert_eq!(origin.connections_used(), [0, 0, 1]);
}

#[tokio::test]
async fn a_post_that_may_have_arrived_is_never_sent_again() {
    let origin = Origin::start(1).await;
    let client = loopback_client();
    send(&client, Method::GET, origin.port).await.unwrap();
    let error = send(&client, Method::POST, origin.port).await.unwrap_err();
    assert!(error.maybe_sent);
    assert_eq!(origin.heard.lock().iter().filter(|(_, line)| line.starts_with("POST")).count(), 1);
}

#[tokio::test]
async fn a_private_address_with_no_exception_is_never_dialled() {
    let origin = Origin::start(1).await;
    let error = send(&client(AddressGuard::default()), Method::GET, origin.port).await.unwrap_err();
    assert!(matches!(error, SendError { denial: Denial::PrivateAddress(_), maybe_sent: false }));
    // The origin's first connection is this later one.
    send(&loopback_client(), Method::GET, origin.port).await.unwrap();
    assert_eq!(origin.connections_used(), [0]);
}

#[tokio::test]
async fn only_cleared_addresses_are_tried_and_one_that_refuses_gives_way_to_the_next() {
    let origin = Origin::start(1).await;
    let answers = ["127.0.0.9", "127.0.0.2", "127.0.0.1"].map(|address| address.parse::<IpAddr>().unwrap());
    let addresses = ClearedAddrs::clear(
        &guard_allowing("a.test", "127.0.0.0/30"),
        &Requester::operator(Use::Egress),
        &allowed("a.test", origin.port),
        answers.into_iter(),
        "10s".parse().unwrap(),
    );
    let addresses = addresses.unwrap();
    assert_eq!(addresses.first(), answers[1]);
    assert_eq!(addresses.connect().await.unwrap().dialled.address, Some(answers[2]));
}
