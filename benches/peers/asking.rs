//! Measures what a rule that reads and asks costs the requests that it does not concern, and the memory that freezing
//! a push takes.

use std::time::Instant;

use bytes::Bytes;
use futures_util::{future::join_all, stream};
use http::{Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use lockkeeper_testkit::{
    Launch, Origin, Sandbox, Way,
    figures::spread,
    full,
    process::{settled_kib, take_peak_kib},
};
use serde_json::{Value, json};

use crate::{
    load::Workload,
    peer::{Peer, furnish, launch, new_org},
    rounds,
    site::{ORIGIN, Site},
};

pub const PARTS: [&str; 2] = ["asking", "freeze"];
const PIECE_BYTES: usize = 64 << 10;

pub async fn measure(site: &Site, is_wanted: impl Fn(&str) -> bool) {
    if is_wanted("asking") {
        let plain = json!({"mode": "allowlist", "allow": [{"host": ORIGIN, "download_only": true}]});
        let rule = json!({
            "host": ORIGIN, "download_only": true, "push": ["refs/heads/agent/**"], "graphql": "/graphql",
            "otherwise": "ask",
        });
        let asking = json!({"mode": "allowlist", "allow": [rule], "unlisted": "ask"});
        let mut ratios = Vec::new();
        for _ in 0..rounds() {
            let peers = [under(site, &plain).await, under(site, &asking).await];
            // Both work at once on one core, so that the machine's noise falls on both alike.
            let costs =
                join_all(peers.iter().map(|peer| Workload::Intercepted.seconds_each(peer, (32, 1, 1600))))
                    .await;
            ratios.push(costs[1] / costs[0]);
        }
        println!(
            "A download under rules that read and ask, against download_only: {}\n",
            spread(ratios.into_iter(), 2)
        );
    }
    if is_wanted("freeze") {
        println!(
            "| A push of (MiB) | Growth in resident memory (MiB) | Frozen in (s) | Sent in (s) |\n|--:|--:|--:|--:|"
        );
        for mebibytes in [10, 100, 1000] {
            let [growth, frozen, sent] = push(site, mebibytes << 20).await;
            println!("| {mebibytes} | {growth:.1} | {frozen:.1} | {sent:.1} |");
        }
        println!();
    }
}

async fn under(site: &Site, egress: &Value) -> Peer {
    let server = launch(site).start().await;
    let [admin, service] = new_org(&server, "bench").await;
    let session = furnish(&admin, &service, 1).await;
    let mut policy = admin.get("/v1/policy").await.ok();
    policy["egress"] = egress.clone();
    admin.put("/v1/policy", policy).await.ok();
    Peer::serving(server, &[(admin.key, session)])
}

/// Freezes, approves and sends one push. Returns the growth in MiB, and the seconds of each of the two attempts.
async fn push(site: &Site, length: usize) -> [f64; 3] {
    let origin = Origin::handling(async |request| {
        let mut body = request.into_body();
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
    let rule = json!({"host": host, "download_only": true, "otherwise": "ask"});
    let policy =
        json!({"egress": {"mode": "allowlist", "allow": [rule], "wait": "0s"}, "limits": {"file": "1GiB"}});
    admin.put("/v1/policy", policy).await.ok();
    let session =
        service.post("/v1/sessions", json!({"actor": {"kind": "person", "id": "bench"}})).await.ok();
    let sandbox = Sandbox::new(server.proxy, session);
    let token = service.post("/v1/person-tokens", json!({"person": "bench"})).await.ok();
    let person = server.with_key(token["token"].as_str().unwrap());

    let attempt = async |length: usize| {
        let command = format!("{:040} {length:040x} refs/heads/main\0report-status", 0);
        let mut first = format!("{:04x}{command}0000PACK", command.len() + 4).into_bytes();
        first.resize(PIECE_BYTES, 0);
        let piece = Bytes::from(vec![b'x'; PIECE_BYTES]);
        let pieces = [first.into()].into_iter().chain(std::iter::repeat_n(piece, length / PIECE_BYTES - 1));
        let request = Request::post("/app.git/git-receive-pack")
            .header("content-type", "application/x-git-receive-pack-request")
            .body(StreamBody::new(stream::iter(pieces.map(|piece| Ok(Frame::data(piece))))).boxed());
        let began = Instant::now();
        let reply =
            lockkeeper_testkit::unhurried(sandbox.fetch(Way::Intercepted, &host, request.unwrap())).await;
        (reply, began.elapsed().as_secs_f64())
    };
    let approved = async |length: usize| {
        let (reply, frozen) = attempt(length).await;
        assert_eq!(reply.outcome(), "200 approval_pending");
        let card = person.get("/v1/approvals").await.ok()["items"][0].take();
        let answer = json!({"decision": "approve", "digest": card["digest"]});
        person.post(&format!("/v1/approvals/{}", card["id"].as_str().unwrap()), answer).await.ok();
        let (reply, sent) = attempt(length).await;
        assert_eq!(reply.text(), length.to_string());
        (frozen, sent)
    };

    approved(PIECE_BYTES).await;
    let before = settled_kib(server.pid()).await;
    take_peak_kib(server.pid());
    let (frozen, sent) = approved(length).await;
    [(take_peak_kib(server.pid()) - before) / 1024.0, frozen, sent]
}
