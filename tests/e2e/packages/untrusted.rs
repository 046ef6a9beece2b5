//! An index may lie, stall or send too much.

use std::io::Write;

use flate2::{Compression, write::GzEncoder};

use super::*;

fn gzipped(bytes: &[u8]) -> Vec<u8> {
    let mut packer = GzEncoder::new(Vec::new(), Compression::fast());
    packer.write_all(bytes).unwrap();
    packer.finish().unwrap()
}

fn packed(body: Vec<u8>) -> Response<Body> {
    Response::builder()
        .header("content-type", JSON)
        .header("content-encoding", "gzip")
        .body(full(body))
        .unwrap()
}

#[tokio::test]
async fn a_listing_that_cannot_be_read_gets_a_refusal_that_says_why() {
    let bomb = gzipped(&[b' '; 1 << 20]).repeat(129);
    let hostile = move |seen: &Seen, _: &str| match seen.target.split('/').nth(2).unwrap() {
        "packed" => packed(gzipped(br#"{"files": []}"#)),
        "bomb" => packed(bomb.clone()),
        "login" => document(JSON, "<html>Sign in, says the index"),
        "deep" => document(JSON, format!("{{\"files\": [], \"a\": {}", "[".repeat(100_000))),
        "base" => document("text/html", format!("<base href=\"{}\">", ">".repeat(2000))),
        "binary" => document(JSON, vec![0xff; 10]),
        "loop" => status(302, &[("location", "/simple/loop/")]),
        _ => {
            let (sender, body) = channel();
            tokio::spawn(async move {
                tokio::time::sleep(PATIENCE).await;
                drop(sender);
            });
            Response::new(body)
        }
    };
    let index = Index::with(World::start().await, json!({}), hostile, any_file).await;
    let sandbox = index.world.sandbox().await;
    assert_eq!(index.get(&sandbox, "/simple/packed/").await.json(), json!({"files": []}));
    for (name, cause) in [
        ("bomb", "128MiB"),
        ("login", "not JSON"),
        ("deep", "64 deep"),
        ("binary", "UTF-8"),
        ("base", "base URL"),
    ] {
        let reply = unhurried(index.get(&sandbox, &format!("/simple/{name}/"))).await;
        assert_eq!(reply.outcome(), "502 index_unreadable", "{name}");
        assert!(reply.text().contains(cause) && !reply.text().contains("says the index"), "{}", reply.text());
    }
    assert_eq!(index.file(&sandbox, "/f/login-1.0.tar.gz").await.outcome(), "502 index_unreadable");
    index.origin.take();
    assert_says(&index.get(&sandbox, "/simple/loop/").await.text(), &["more than 5 times"]);
    assert_eq!(index.origin.take().len(), 6);

    let hurried = index.world.sandbox_with(json!({"restrict": {"limits": {"idle": "1s"}}})).await;
    assert_says(&index.get(&hurried, "/simple/stalled/").await.text(), &["index_unreadable", "limits.idle"]);
    eventually("the memory", async || (index.world.server.metric("buffered_bytes").await == 0).then_some(()))
        .await;
}

#[tokio::test]
async fn an_index_leads_nowhere_that_the_guard_or_the_deny_list_refuses() {
    let beyond = Origin::answering(any_file).await;
    let port = beyond.port;
    let inside = Origin::answering_at("127.200.0.9:0", any_file).await;
    let places = [
        ("inside", format!("https://{}", inside.at("inside.test"))),
        ("denied", format!("https://denied.test:{port}")),
        ("plain", format!("http://plain.test:{port}")),
        ("tools", "https://mcp.lockkeeper.internal".to_owned()),
    ];
    let place = move |seen: &Seen| {
        places.iter().find(|(name, _)| seen.target.contains(name)).map(|(_, url)| url.clone())
    };
    let place_of_file = place.clone();
    let lying = move |seen: &Seen, files: &str| match place(seen).filter(|_| seen.target.contains("listed")) {
        Some(place) => listing(seen, &place),
        None => listing(seen, files),
    };
    let redirecting =
        move |seen: &Seen| status(307, &[("location", &(place_of_file(seen).unwrap() + "/mcp"))]);
    let index = Index::with(World::start().await, json!({}), lying, redirecting).await;
    index.world.dns.answer("inside.test", Answer::of(&["127.200.0.9"]));
    let egress = json!({"mode": "allowlist", "allow": index.rules(&json!({})), "deny": ["denied.test"]});
    index.world.set_policy(json!({"egress": egress})).await;
    let sandbox = index.world.sandbox_with(json!({"mcp": true})).await;

    for (name, outcome) in [
        ("inside", "403 private_address"),
        ("denied", "403 host_denied"),
        ("plain", "502 upstream_failed"),
        ("tools", "502 upstream_failed"),
    ] {
        let reply = index.file(&sandbox, &format!("/f/demo_{name}-1.0-py3-none-any.whl")).await;
        assert_eq!(reply.outcome(), outcome, "{name}");
    }
    let listed = sandbox
        .get(Way::Intercepted, &inside.at("inside.test"), "/f/demo_listed_inside-1.0-py3-none-any.whl")
        .await;
    assert_eq!(listed.outcome(), "403 private_address");
    assert_eq!(sandbox.connect(&format!("denied.test:{port}")).await, "403 host_denied");
    assert_eq!(beyond.connections() + inside.connections(), 0);
}

#[tokio::test]
async fn listings_that_outgrow_the_sessions_memory_take_turns_and_all_arrive() {
    let body = json!({"files": [], "about": "x".repeat(3 << 20)}).to_string();
    let sent = bytes::Bytes::from(body.clone());
    let index =
        Index::with(World::start().await, json!({}), move |_, _| document(JSON, sent.clone()), any_file)
            .await;
    let sandbox = index.world.sandbox_with(json!({"restrict": {"limits": {"buffered": "4MiB"}}})).await;
    let replies = futures_util::future::join_all(
        (0..8).map(async |number| index.get(&sandbox, &format!("/simple/a{number}/")).await),
    );
    assert!(replies.await.iter().all(|reply| reply.body == body.as_bytes()));
    let used =
        index.world.service.get(&session_path(&sandbox)).await.ok()["usage"]["bytes_down"].as_u64().unwrap();
    assert_eq!(used >> 20, 24);
}

#[tokio::test]
async fn an_index_cannot_borrow_the_secret_of_a_host_that_it_leads_to() {
    let index = Index::new(json!({})).await;
    for (hosts, is_sent) in
        [(json!([index.files_host()]), false), (json!([index.files_host(), index.host()]), true)]
    {
        for anywhere in [false, true] {
            index.world.put_secret("key", json!({"hosts": hosts, "anywhere": anywhere, "env": "KEY"})).await;
            let sandbox = index.world.sandbox_with(json!({"grants": ["secret:key"]})).await;
            index.file(&sandbox, WHEEL).await.assert_served();
            let sent = index.files.only().header("authorization").map(str::to_owned);
            assert_eq!(sent, is_sent.then(|| format!("Bearer {SECRET}")));
        }
    }
}

#[tokio::test]
async fn an_index_leads_to_no_privileged_port_but_the_webs() {
    let to_mail = |_: &Seen| status(302, &[("location", "https://mail.test:25/")]);
    let index = Index::with(World::start().await, json!({}), listing, to_mail).await;
    assert_eq!(index.file(&index.world.sandbox().await, WHEEL).await.outcome(), "403 host_not_allowed");
    assert!(index.world.dns.lookups().iter().all(|name| !name.contains("mail")));
}

#[tokio::test]
async fn an_index_that_fails_hides_neither_anothers_file_nor_the_host_that_was_tried() {
    let index = Index::new(json!({})).await;
    let broken = Origin::answering(|_| document(JSON, "<html>")).await;
    let [broken, sound] =
        [broken.at("broken.test"), index.host()].map(|host| rule("python", &host, &json!({})));
    for rules in [json!([broken, sound]), json!([sound, broken])] {
        index.world.allow(rules).await;
        index.file(&index.world.sandbox().await, WHEEL).await.assert_served();
    }

    let tried = index.world.sandbox().await.get(Way::Intercepted, "data.test:443", "/data/a-1.0.zip").await;
    assert_eq!(tried.outcome(), "502 index_unreadable");
    let record = eventually("its record", async || index.world.records("host=data.test").await.pop()).await;
    assert_has(&record, json!({"decision": "deny", "code": "host_not_allowed", "path": "/data/a-1.0.zip"}));
}
