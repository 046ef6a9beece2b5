//! Measures what a minted token and a signature cost beside a static secret, and the memory that a signed upload takes.

use std::{cell::Cell, time::Duration};

use bytes::Bytes;
use futures_util::{future::join_all, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use lockkeeper_testkit::{
    Launch, Origin, Sandbox, Way,
    figures::spread,
    full,
    process::{resident_kib, settled_kib},
};
use serde_json::{Value, json};

use crate::{
    load::Workload,
    peer::{Peer, furnish, launch, new_org},
    rounds,
    site::{AWS_KEY_ID, ORIGIN, Site, TOKEN},
};

pub const PARTS: [&str; 2] = ["secrets", "upload"];

/// What an S3 SDK adds to a request when it signs with the placeholder.
const SIGNED_FIELDS: [(&str, &str); 3] = [
    ("x-amz-date", "20270101T000000Z"),
    ("x-amz-content-sha256", "UNSIGNED-PAYLOAD"),
    (
        "authorization",
        "AWS4-HMAC-SHA256 Credential=lockkeeper-placeholder-api/20270101/eu-west-1/s3/aws4_request, \
         SignedHeaders=host;x-amz-content-sha256;x-amz-date, \
         Signature=5d672d79c15b13162d9279b0855cfba6789a8edb4c82c400e06b5924a6f2b5d7",
    ),
];
const PIECE_BYTES: usize = 64 << 10;

pub async fn measure(site: &Site, is_wanted: impl Fn(&str) -> bool) {
    if is_wanted("secrets") {
        compare(site).await;
    }
    if is_wanted("upload") {
        println!("| A signed upload of (MiB) | Growth in resident memory (MiB) |\n|--:|--:|");
        for mebibytes in [16, 1024] {
            println!("| {mebibytes} | {:.1} |", upload(site, mebibytes << 20).await);
        }
        println!();
    }
}

fn aws_secret(host: &str) -> Value {
    json!({
        "kind": "aws", "hosts": [host], "access_key_id": AWS_KEY_ID, "secret_access_key": TOKEN, "services": ["s3"],
    })
}

async fn compare(site: &Site) {
    let fixed = json!({"value": TOKEN, "hosts": [ORIGIN]});
    let minted = json!({
        "kind": "oauth", "hosts": [ORIGIN], "token_url": format!("https://{ORIGIN}:8443/token"), "client_id": "bench",
        "client_secret": "the-clients-secret",
    });
    let signed = String::from_iter(SIGNED_FIELDS.map(|(name, value)| format!("{name}: {value}\r\n")));
    println!("| Secret | CPU, against a static secret | Goal |\n|---|--:|--:|");
    for (title, secret, fields, goal) in
        [("A cached token", &minted, "", 1.05), ("A signature", &aws_secret(ORIGIN), &signed, 1.25)]
    {
        let mut ratios = Vec::new();
        for _ in 0..rounds() {
            let peers = [holding(site, &fixed, fields).await, holding(site, secret, fields).await];
            // Both work at once on one core, so that the machine's noise falls on both alike.
            let costs =
                join_all(peers.iter().map(|peer| Workload::Intercepted.seconds_each(peer, (32, 1, 1600))))
                    .await;
            ratios.push(costs[1] / costs[0]);
        }
        println!("| {title} | {} | {goal} |", spread(ratios.into_iter(), 2));
    }
    println!();
}

/// Returns a proxy whose session holds `secret`, and whose clients add `fields` to each request.
async fn holding(site: &Site, secret: &Value, fields: &str) -> Peer {
    let server = launch(site).start().await;
    let [admin, service] = new_org(&server, "bench").await;
    let session = furnish(&admin, &service, 1).await;
    admin.put("/v1/secrets/api", secret.clone()).await.ok();
    let mut peer = Peer::serving(server, &[(admin.key, session)]);
    peer.further_fields = fields.to_owned();
    peer
}

/// Returns the most MiB that the proxy's resident memory grows by while it signs and passes on one body.
async fn upload(site: &Site, length: usize) -> f64 {
    let origin = Origin::handling(async |request| {
        let (head, mut body) = request.into_parts();
        assert!(head.headers["authorization"].to_str().unwrap().contains(AWS_KEY_ID));
        let mut received = 0;
        while let Some(frame) = body.frame().await {
            received += frame.unwrap().data_ref().map_or(0, Bytes::len);
        }
        Response::new(full(received.to_string()))
    });
    let origin = origin.await;
    let host = origin.at("a.test");
    let server = Launch::new(env!("CARGO_BIN_EXE_lockkeeper"), site.dns.address).start().await;
    let [admin, service] = new_org(&server, "bench").await;
    let limits = json!({"upload": "2GiB", "session_upload": "2GiB"});
    admin
        .put("/v1/policy", json!({"egress": {"mode": "allowlist", "allow": [host]}, "limits": limits}))
        .await
        .ok();
    admin.put("/v1/secrets/api", aws_secret(&host)).await.ok();
    let session = json!({"actor": {"kind": "agent", "id": "bench"}, "grants": ["secret:api"]});
    let sandbox = Sandbox::new(server.proxy, service.post("/v1/sessions", session).await.ok());
    let put = async |length: usize| {
        let piece = Bytes::from(vec![b'x'; PIECE_BYTES]);
        let pieces = (0..length / PIECE_BYTES).map(move |_| Ok(Frame::data(piece.clone())));
        let mut request = Request::put("/object").header("content-length", length);
        for (name, value) in SIGNED_FIELDS {
            request = request.header(name, value);
        }
        let body = StreamBody::new(stream::iter(pieces)).boxed();
        let reply = sandbox.fetch(Way::Intercepted, &host, request.body(body).unwrap()).await;
        assert_eq!(reply.text(), length.to_string());
    };

    put(PIECE_BYTES).await;
    let before = settled_kib(server.pid()).await;
    let most = Cell::new(before);
    let watch = async {
        loop {
            most.set(most.get().max(resident_kib(server.pid())));
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::select! {
        () = put(length) => {}
        () = watch => {}
    }
    (most.get() - before) / 1024.0
}
