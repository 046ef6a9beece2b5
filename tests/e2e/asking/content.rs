//! The rules `push` and `graphql`.

use super::*;

async fn confined() -> Asked {
    let asked = Asked::new().await;
    asked
        .set(
            json!({"push": ["refs/heads/agent/**"], "graphql": "/graphql", "otherwise": "refuse"}),
            json!({}),
        )
        .await;
    asked
}

#[tokio::test]
async fn an_allowed_push_arrives_whole_in_whatever_pieces_and_its_record_names_the_refs() {
    let asked = confined().await;
    let head = commands(&["refs/heads/agent/a", "refs/heads/agent/b/c"], "report-status") + "PACK";
    let body = [head.as_bytes(), &pattern(300_000)].concat();
    for way in Way::INTERCEPTED {
        let (first, rest) = body.split_at(head.len() + 3);
        let pieces = Vec::from_iter(first.chunks(7).chain([rest]).map(<[u8]>::to_vec));
        for request in [push_of(&body), push_of("").map(|_| chunked(pieces))] {
            asked.sandbox.fetch(way, &asked.host(), request).await.assert_ok();
            let seen = asked.origin.only();
            assert!(seen.is_whole && seen.body == body);
            assert_eq!(seen.header("authorization"), Some(&*format!("Bearer {SECRET}")));
        }
    }
    for record in asked.traffic::<4>(&asked.sandbox).await {
        assert_eq!(record["refs"][1], json!({"ref": "refs/heads/agent/b/c", "old": ZERO, "new": COMMIT}));
        assert!(record["bytes_up"].as_u64() > Some(300_000) && text(&record["rule"]).contains("push"));
    }
}

#[tokio::test]
async fn a_push_with_one_other_ref_is_refused_whole_in_gits_own_words_before_any_connection() {
    let asked = confined().await;
    let refs = ["refs/heads/agent/a", "refs/heads/main"];
    for way in Way::INTERCEPTED {
        let body = [commands(&refs, "report-status-v2 side-band-64k").as_bytes(), b"PACK", &pattern(3 << 20)]
            .concat();
        let reply = asked.sandbox.fetch(way, &asked.host(), push_of(body)).await;
        assert_eq!(reply.outcome(), "200 request_not_allowed");
        assert_says(
            &reply.text(),
            &["\u{1}000eunpack ok\n", "ng refs/heads/agent/a ", "a push to refs/heads/main"],
        );
    }
    assert!(asked.send(push(&refs)).await.text().starts_with("000eunpack ok\n"));
    assert_eq!(asked.send(push_of(commands(&refs, "") + "PACK")).await.outcome(), "403 request_not_allowed");
    asked.assert_nothing_left();
    for record in asked.traffic::<4>(&asked.sandbox).await {
        assert_has(&record, json!({"decision": "deny", "bytes_up": 0, "secrets": null}));
        assert_eq!(record["refs"][1]["ref"], "refs/heads/main");
    }
}

#[tokio::test]
async fn a_push_that_cannot_be_judged_is_refused_though_the_rule_allows_every_other_post_and_asks() {
    let asked = Asked::new().await;
    let rule = json!({"push": ["refs/heads/agent/**"], "download_only": false, "methods": ["POST"]});
    asked.set(rule, json!({})).await;
    let allowed = commands(&["refs/heads/agent/a"], "report-status");
    let main = commands(&["refs/heads/main"], "");
    let kind = ("content-type", "application/x-git-receive-pack-request");
    let path = "/app.git/git-receive-pack";
    for request in [
        push_of(packet("push-cert\0report-status") + &main),
        push_of(format!("{allowed}{main}PACK")),
        push_of(format!("0000{main}PACK")),
        push_of(commands(&["refs/heads/agent/../main"], "")),
        posted(path, &[kind, ("content-encoding", "gzip")], &allowed),
        posted(path, &[kind, ("x-http-method-override", "GET")], &main),
        posted(path, &[], &main),
        posted("/app.git/Git-Receive-Pack/", &[kind], &main),
        posted("/app.git/git%2Dreceive-pack;x", &[kind], &main),
        posted("/app.git/info/refs?service=git-receive-pack", &[kind], &main),
        posted("/app.git/x/../git-receive-pack", &[kind], &main),
    ] {
        let what = format!("{request:?}");
        assert_eq!(asked.send(request).await.outcome(), "403 request_not_allowed", "{what}");
    }
    assert!(asked.waiting().await.is_empty());

    // An option could make a repository public, so only the person can let it pass.
    let options =
        commands(&["refs/heads/agent/a"], "report-status push-options") + &packet("repo.private=false");
    assert_eq!(field(&asked.asks(push_of(options + "0000PACK")).await, "Push option"), "repo.private=false");
    asked.assert_nothing_left();
    asked.post("other").await.assert_ok();
}

#[tokio::test]
async fn graphql_queries_count_as_downloads_and_nothing_else_there_does() {
    let asked = confined().await;
    let json = [("content-type", "application/json")];
    for request in [
        graphql("query A {a} mutation B {viewer: deleteRef {id}}"),
        get_with("/graphql?query=mutation%7BcloseIssue%7D", &[]),
        get_with("/GraphQL/?query=mutation%7Ba%7D", &[]),
        posted("/graphql?query=mutation%7Ba%7D", &json, r#"{"query": "{a}"}"#),
        posted("/graphql", &json, r#"{"query": "{a}", "query": "mutation{b}"}"#),
        posted("/graphql", &json, r#"{"extensions": {"persistedQuery": {"sha256Hash": "00"}}}"#),
        posted("/other", &json, r#"{"query": "{a}"}"#),
        graphql(&format!("{{a}} #{}", "x".repeat(256 << 10))),
    ] {
        let what = format!("{:.200}", format!("{request:?}"));
        assert_eq!(asked.send(request).await.outcome(), "403 request_not_allowed", "{what}");
    }
    asked.assert_nothing_left();
    asked.send(graphql("{viewer {login}}")).await.assert_ok();
    assert_eq!(asked.origin.only().body, br#"{"query":"{viewer {login}}"}"#);
    asked.send(get_with("/graphql?query=%7Ba%7D", &[])).await.assert_ok();

    let records = asked.traffic::<10>(&asked.sandbox).await;
    assert_has(&records[0], json!({"graphql": "mutation", "mutations": ["deleteRef"]}));
    assert_has(&records[1], json!({"mutations": ["closeIssue"]}));
    assert_has(&records[5], json!({"graphql": "unknown"}));
    assert_has(&records[8], json!({"graphql": "query", "decision": "allow"}));
}

#[tokio::test]
async fn a_restriction_narrows_pushes_and_queries_and_report_only_records_them() {
    let asked = confined().await;
    let narrow = json!({"host": asked.host(), "download_only": true, "push": ["refs/heads/agent/1", "refs/heads/main"]});
    asked
        .service
        .patch(&session_path(&asked.sandbox), json!({"restrict": {"egress": {"allow": [narrow]}}}))
        .await
        .ok();
    for name in ["refs/heads/agent/2", "refs/heads/main"] {
        assert_eq!(asked.send(push(&[name])).await.outcome(), "200 request_not_allowed");
    }
    assert_eq!(asked.send(graphql("{a}")).await.outcome(), "403 request_not_allowed");
    asked.assert_nothing_left();
    asked.send(push(&["refs/heads/agent/1"])).await.assert_ok();

    asked.set(json!({"push": ["refs/heads/agent/**"]}), json!({"egress": {"report_only": true}})).await;
    asked.send(push(&["refs/heads/main"])).await.assert_ok();
    let [.., waived] = asked.traffic::<5>(&asked.sandbox).await;
    assert_has(&waived, json!({"report_only": true, "code": "request_not_allowed"}));
    assert_eq!(waived["refs"][0]["ref"], "refs/heads/main");
}

#[tokio::test]
async fn a_session_that_has_lost_the_network_still_queries_with_its_private_secret_and_is_never_asked() {
    let asked = Asked::new().await;
    asked.put_secret("api", json!({"hosts": [asked.host()], "private": true})).await;
    let rule = json!({"push": ["refs/heads/agent/**"], "graphql": "/graphql"});
    asked.set(rule, json!({"after_private_read": {"network": "off"}})).await;
    for _ in 0..2 {
        asked.send(graphql("{a}")).await.assert_ok();
    }
    for request in [graphql("mutation{a}"), push(&["refs/heads/agent/a"]), posted("/", &[], "private")] {
        assert_eq!(asked.send(request).await.outcome(), "403 internet_off");
    }
    assert_eq!((asked.origin.take().len(), asked.waiting().await.len()), (2, 0));
}
