//! What a connection takes, when it is idle and when its sandbox reads nothing.

use std::time::Duration;

use bytes::Bytes;
use http::{Request, Response};
use lockkeeper_testkit::{
    Origin, Reply, Way, full,
    process::{resident_kib, settled_kib},
};
use serde_json::json;

use crate::{Org, start};

/// All of one session, and within its default limits.
const CONNECTIONS: usize = 500;
/// For the connections and their bytes together.
const ALLOWED_MIB: f64 = 128.0;
const CASES: [(&str, Way, &str); 6] = [
    ("A tunnel that is not inspected, idle", Way::EndToEnd, "/small"),
    ("The same, with a reply that is not read", Way::EndToEnd, "/large"),
    ("Inspected HTTP/1.1, idle", Way::Intercepted, "/small"),
    ("The same, with a reply that is not read", Way::Intercepted, "/large"),
    ("Inspected HTTP/2, idle", Way::InterceptedHttp2, "/small"),
    ("The same, with a reply that is not read", Way::InterceptedHttp2, "/large"),
];

pub async fn measure() -> bool {
    let large = Bytes::from(vec![b'x'; 64 << 20]);
    let origin = Origin::handling(move |request| {
        let body = if request.uri().path() == "/large" { large.clone() } else { large.slice(..1024) };
        std::future::ready(Response::new(full(body)))
    });
    let origin = origin.await;
    let host = origin.at("a.test");
    println!(
        "| Connection | Each (KiB) | {CONNECTIONS} of them (MiB) | Counted in the budget (MiB) |\n|---|--:|--:|--:|"
    );
    let mut is_met = true;
    for (title, way, path) in CASES {
        let (server, _dns) = start().await;
        let org = Org::new(&server, "acme", origin.port).await;
        let rule = json!({"host": host, "inspect": way.is_intercepted()});
        org.admin.put("/v1/policy", json!({"egress": {"mode": "allowlist", "allow": [rule]}})).await.ok();
        let sandbox = org.sandbox().await;
        sandbox.get(way, &host, "/small").await;
        let before = settled_kib(server.pid()).await;

        let mut clients = Vec::new();
        let mut sockets = Vec::new();
        let mut unread = Vec::new();
        for _ in 0..CONNECTIONS {
            if path == "/large" && !way.is_http2() {
                let mut socket = sandbox.try_socket(way, &host).await.unwrap();
                socket.send(format!("GET {path} HTTP/1.1\r\nHost: {host}\r\n\r\n")).await;
                assert!(socket.read_head().await.starts_with("HTTP/1.1 200"));
                sockets.push(socket);
                continue;
            }
            let mut http = sandbox.open(way, &host).await;
            let reply = http.send(Request::get(path).body(full("")).unwrap()).await.unwrap();
            assert_eq!(reply.status(), 200);
            if path == "/large" {
                unread.push(reply);
            } else {
                assert_eq!(Reply::read(reply).await.body.len(), 1024);
            }
            clients.push(http);
        }
        tokio::time::sleep(Duration::from_secs(5)).await;

        let growth = resident_kib(server.pid()) - before;
        let counted = server.metric("buffered_bytes").await >> 20;
        println!("| {title} | {:.0} | {:.0} | {counted} |", growth / CONNECTIONS as f64, growth / 1024.0);
        is_met &= growth / 1024.0 < ALLOWED_MIB;
    }
    is_met
}
