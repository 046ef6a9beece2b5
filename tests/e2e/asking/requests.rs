//! `otherwise: ask`: who is asked, how long a client is held, and what a card costs.

use tokio::time::sleep;

use super::*;

on_both_engines!(a_retry_sends_the_frozen_request_once_and_the_trail_tells_the_story);

async fn a_retry_sends_the_frozen_request_once_and_the_trail_tells_the_story(engine: Engine) {
    let asked = Asked::on(engine, Origin::start().await).await;
    let attempt =
        |trace| posted("/deploy?to=prod", &[("x-app", "web"), ("traceparent", trace), ("date", trace)], "v2");
    let approval = asked.asks(attempt("first")).await;
    assert_has(
        &approval,
        json!({"kind": "request", "status": "pending_approval", "session": asked.sandbox.id()}),
    );
    assert_eq!(asked.asks(attempt("second")).await["id"], approval["id"]);
    assert_eq!(
        answer(&person(&asked, "bo").await, &approval, json!({"decision": "approve"})).await.status,
        404
    );
    let forged = json!({"decision": "approve", "digest": "0".repeat(64)});
    assert_eq!(answer(&asked.ana, &approval, forged).await.problem(), "409 stale_digest");
    assert_eq!(
        answer(&asked.ana, &approval, json!({"decision": "approve", "access": "all"})).await.status,
        400
    );
    asked.approve(&approval).await;
    asked.approve(&approval).await;
    asked.assert_nothing_left();

    asked.sandbox.fetch(Way::InterceptedHttp2, &asked.host(), attempt("smuggled")).await.assert_ok();

    let seen = asked.origin.only();
    assert_eq!((&*seen.method, &*seen.target, &*seen.body), ("POST", "/deploy?to=prod", &b"v2"[..]));
    let sent = ["traceparent", "date", "x-app", "authorization"].map(|name| seen.header(name).unwrap());
    assert_eq!(sent, ["first", "first", "web", &format!("Bearer {SECRET}")]);
    assert_eq!(asked.until_status(&approval, "done").await["origin_status"], 200);
    let again = asked.asks(attempt("first")).await;
    assert!(again["id"] != approval["id"] && warnings(&again).contains("a second time"));
    assert!(asked.origin.take().is_empty());

    let story = asked.records(&format!("call={}", text(&approval["id"]))).await;
    let kinds = Vec::from_iter(story.iter().map(|record| text(&record["kind"])));
    assert_eq!(kinds, ["approval_asked", "approval_given", "approval_used", "approval_ended"]);
    assert_has(
        &story[2],
        json!({"host": "a.test", "method": "POST", "path": "/deploy", "digest": approval["digest"]}),
    );
    assert_eq!(story[1]["by"]["id"], "ana");
    let [held, _, passed, _] = asked.traffic(&asked.sandbox).await;
    assert_has(&held, json!({"code": "approval_pending", "approval": approval["id"], "bytes_up": 0}));
    assert_has(
        &passed,
        json!({"decision": "allow", "approval": approval["id"], "secrets": ["api"], "status": 200}),
    );
    assert!(!json!(asked.all_records("").await).to_string().contains("to=prod"));
}

#[tokio::test]
async fn anything_different_is_a_new_question() {
    let asked = Asked::new().await;
    let approved = asked.asks(posted("/a?b", &[("x-app", "web")], "body")).await;
    asked.approve(&approved).await;
    let mut put = posted("/a?b", &[("x-app", "web")], "body");
    *put.method_mut() = http::Method::PUT;
    for request in [
        put,
        posted("/a?c", &[("x-app", "web")], "body"),
        posted("/A?b", &[("x-app", "web")], "body"),
        posted("/a?b", &[("x-app", "wet")], "body"),
        posted("/a?b", &[("x-app", "web"), ("x-more", "1")], "body"),
        posted("/a?b", &[("x-app", "web")], "body "),
    ] {
        assert_ne!(asked.asks(request).await["id"], approved["id"]);
    }
    let same = || posted("/a?b", &[("x-app", "web")], "body");
    let other = asked.sandbox_with(anas(json!({"grants": ["secret:api"]}))).await;
    assert_eq!(other.fetch(Way::Intercepted, &asked.host(), same()).await.outcome(), PENDING);
    assert_eq!(asked.sandbox.fetch(Way::Plain, &asked.host(), same()).await.outcome(), PENDING);
    // The card named a credential, and the request would now go without it.
    asked.put_secret("api", json!({"hosts": ["elsewhere.test"]})).await;
    assert_eq!(field(&asked.asks(same()).await, "Credential to be added"), "None");
    assert_eq!(asked.waiting().await.len(), 9);
    asked.assert_nothing_left();
}

#[tokio::test]
async fn a_held_client_gets_the_origins_reply_or_the_persons_no_which_is_remembered() {
    let asked = Asked::new().await;
    asked.set(json!({}), json!({"egress": {"wait": "1m"}, "limits": {"idle": "1s"}})).await;
    let host = asked.host();
    for way in Way::SEEN {
        let approve = async {
            let approval = asked.only_card().await;
            sleep(Duration::from_millis(if way == Way::Intercepted { 1500 } else { 0 })).await;
            asked.approve(&approval).await;
        };
        let request = posted("/", &[], "").map(|_| chunked([b"in ".to_vec(), b"pieces".to_vec()]));
        tokio::join!(asked.sandbox.fetch(way, &host, request), approve).0.assert_ok();
        assert_eq!(asked.origin.only().body, b"in pieces");
    }
    let reject = async { asked.answer(&asked.only_card().await, "reject").await.ok() };
    assert_eq!(tokio::join!(asked.post("no"), reject).0.outcome(), "403 rejected");
    assert_eq!(asked.post("no").await.outcome(), "403 rejected");
    assert!(asked.waiting().await.is_empty() && asked.origin.take().is_empty());
}

#[tokio::test]
async fn a_client_that_closes_its_side_after_its_request_can_use_an_approval() {
    let asked = Asked::new().await;
    let host = asked.host();
    let send = async || {
        let mut socket = asked.sandbox.try_socket(Way::Intercepted, &host).await.unwrap();
        socket
            .send(format!(
                "POST /deploy HTTP/1.1\r\nHost: {host}\r\nConnection: close\r\nContent-Length: 2\r\n\r\nv2"
            ))
            .await;
        socket.shut_down().await;
        String::from_utf8(socket.read_to_end().await.0).unwrap()
    };
    assert_says(&send().await, &["approval_pending"]);
    asked.approve(&asked.only_card().await).await;
    assert_says(&send().await, &["HTTP/1.1 200"]);
    assert_eq!(asked.origin.only().body, "v2".as_bytes());
}

#[tokio::test]
async fn a_client_that_goes_gives_its_connection_back_and_does_not_use_the_approval_up() {
    for way in Way::INTERCEPTED {
        let asked = Asked::new().await;
        asked.hold_clients().await;
        let host = asked.host();
        let mut socket = asked.sandbox.try_socket(Way::Intercepted, &host).await.unwrap();
        let request = || posted("/deploy", &[], "v2");
        let approval = if way.is_http2() {
            drop(socket);
            tokio::select! {
                reply = asked.sandbox.fetch(way, &host, request()) => panic!("{}", reply.everything()),
                approval = asked.only_card() => approval,
            }
        } else {
            socket
                .send(format!("POST /deploy HTTP/1.1\r\nHost: {host}\r\nContent-Length: 2\r\n\r\nv2"))
                .await;
            let approval = asked.only_card().await;
            drop(socket);
            approval
        };
        let open = async || {
            asked.service.get(&session_path(&asked.sandbox)).await.ok()["usage"]["connections"].take()
        };
        eventually("the connection to be given back", async || (open().await == 0).then_some(())).await;
        asked.approve(&approval).await;
        sleep(Duration::from_millis(300)).await;
        asked.assert_nothing_left();
        asked.send(request()).await.assert_ok();
    }
}

#[tokio::test]
async fn nobody_is_asked_for_an_agent_or_about_what_could_not_be_shown_or_sent() {
    let asked = Asked::new().await;
    asked.set(json!({}), json!({"egress": {"wait": "1m"}, "limits": {"file": "1MiB"}})).await;
    let agent = asked.world.sandbox().await;
    let by_agent = async |request| agent.fetch(Way::Intercepted, &asked.host(), request).await;
    assert_eq!(by_agent(posted("/", &[], "x")).await.outcome(), "403 approval_required");
    assert_says(
        &by_agent(push(&["refs/heads/main"])).await.text(),
        &["ng refs/heads/main", "approval_required"],
    );
    // git's probe ahead of a large push is answered here.
    assert_eq!(asked.send(push_of("0000")).await.outcome(), "200");
    for (request, outcome) in [
        (posted("/", &[], "").map(|_| chunked([vec![0; 1 << 20], vec![0]])), "413 size_limit"),
        (posted("/", &[("x-http-method-override", "DELETE")], "x"), "403 request_not_allowed"),
        (posted("/a/../b", &[], "x"), "403 request_not_allowed"),
        (get_with("/", &[("connection", "upgrade"), ("upgrade", "websocket")]), "403 request_not_allowed"),
        (posted("/", &[("x-api-key", "a-strangers-key")], "x"), "403 foreign_credential"),
    ] {
        assert_eq!(asked.send(request).await.outcome(), outcome);
    }
    let mut socket = asked.sandbox.try_socket(Way::Intercepted, &asked.host()).await.unwrap();
    let announced = format!("POST / HTTP/1.1\r\nHost: {}\r\nContent-Length: 1048577\r\n\r\n", asked.host());
    assert_eq!(socket.ask(announced).await.outcome(), "413 size_limit");
    let narrowed =
        json!({"restrict": {"egress": {"allow": [{"host": asked.host(), "download_only": true}]}}});
    asked.service.patch(&session_path(&asked.sandbox), narrowed).await.ok();
    assert_eq!(asked.post("x").await.outcome(), "403 request_not_allowed");
    assert!(asked.waiting().await.is_empty());
    asked.assert_nothing_left();
}

#[tokio::test]
async fn the_policy_and_the_session_are_checked_again_when_an_approved_request_is_sent() {
    let asked = Asked::new().await;
    let approval = asked.asks(posted("/deploy", &[], "v2")).await;
    asked.approve(&approval).await;
    asked.set(json!({"otherwise": "refuse"}), json!({})).await;
    assert_eq!(asked.post("v2").await.outcome(), "403 request_not_allowed");
    asked.set(json!({}), json!({"egress": {"deny": ["a.test"]}})).await;
    assert_eq!(asked.post("v2").await.outcome(), "403 host_denied");

    asked.hold_clients().await;
    let withdraw_rule = async {
        asked.only_card().await;
        asked.set(json!({"otherwise": "refuse"}), json!({})).await;
    };
    assert_eq!(tokio::join!(asked.post("held"), withdraw_rule).0.outcome(), "403 request_not_allowed");

    asked.set(json!({}), json!({})).await;
    let taken_back = asked.asks(posted("/deploy", &[], "v3")).await;
    asked.approve(&taken_back).await;
    asked.answer(&taken_back, "reject").await.ok();
    assert_eq!(asked.post("v3").await.outcome(), "403 rejected");
    assert_eq!(asked.answer(&taken_back, "approve").await.problem(), "409 not_pending");

    asked.service.delete(&session_path(&asked.sandbox)).await.ok();
    assert_eq!(asked.until_status(&approval, "denied").await["code"], "session_inactive");
    assert!(asked.waiting().await.is_empty());
    asked.assert_nothing_left();
}

#[tokio::test]
async fn an_approval_that_is_not_used_expires_and_the_next_attempt_asks_again() {
    let asked = Asked::new().await;
    asked.set(json!({}), json!({"calls": {"approve_within": "3s"}})).await;
    let approval = asked.asks(posted("/deploy", &[], "v2")).await;
    asked.approve(&approval).await;
    assert_eq!(asked.until_status(&approval, "denied").await["code"], "approval_expired");
    assert_ne!(asked.asks(posted("/deploy", &[], "v2")).await["id"], approval["id"]);
    asked.assert_nothing_left();
}

#[tokio::test]
async fn frozen_bodies_are_sealed_count_towards_the_quota_and_are_deleted_once_sent() {
    let asked = Asked::new().await;
    asked.set_quotas(json!({"stored_data": "4MiB"})).await;
    asked.set(json!({}), json!({"limits": {"approvals": 2}})).await;
    let large = |mark: &str| posted("/", &[], mark.repeat((3 << 20) / mark.len()));
    let approval = asked.asks(large("a-frozen-marker ")).await;
    assert!(asked.stored_bytes().await > 3 << 20);
    assert_eq!(asked.send(large("another")).await.outcome(), "403 quota_reached");
    asked.asks(posted("/", &[("x-note", "a-frozen-marker")], "small")).await;
    assert_eq!(asked.post("third").await.outcome(), "403 too_many_approvals");
    for file in std::fs::read_dir(asked.server.launch.path("data")).unwrap() {
        let bytes = std::fs::read(file.unwrap().path()).unwrap();
        assert!(!String::from_utf8_lossy(&bytes).contains("a-frozen-marker"));
    }

    // The retry is recognised, though there is room neither for its body nor for another card.
    asked.approve(&approval).await;
    asked.send(large("a-frozen-marker ")).await.assert_ok();
    assert!(asked.origin.only().body == "a-frozen-marker ".repeat(3 << 16).as_bytes());
    eventually("the body to be deleted", async || (asked.stored_bytes().await < 100_000).then_some(())).await;
}

#[tokio::test]
async fn a_session_can_have_no_more_frozen_than_it_may_upload_and_its_approved_request_still_passes() {
    let asked = Asked::new().await;
    asked.set(json!({}), json!({"limits": {"session_upload": "100KiB"}})).await;
    let body = "x".repeat(40 << 10);
    let approval = asked.asks(posted("/deploy", &[("user-agent", "m/a,b")], &body)).await;
    asked.asks(posted("/second", &[], &body)).await;
    assert_says(&asked.send(posted("/third", &[], &body)).await.text(), &["limits.session_upload"]);
    asked.approve(&approval).await;
    asked.send(posted("/deploy", &[("user-agent", "m/b,a")], &body)).await.assert_ok();
    assert_eq!(asked.origin.only().header("user-agent"), Some("m/a,b"));
}

#[tokio::test]
async fn a_request_that_only_some_servers_take_for_a_push_or_for_graphql_is_neither_sent_nor_asked_about() {
    let asked = Asked::new().await;
    let typed = [("content-type", "application/x-git-receive-pack-request")];
    let push = posted("/app.git/git-receive-pack?x", &typed, commands(&["refs/heads/main"], "report-status"));
    assert_eq!(asked.send(push).await.status, 403);
    asked.set(json!({"download_only": false, "graphql": "/graphql"}), json!({})).await;
    for path in ["/graphql/x", "/graphql.json"] {
        let mutation = posted(path, &[("content-type", "application/json")], r#"{"query": "mutation {a}"}"#);
        assert_eq!(asked.send(mutation).await.status, 403);
    }
    assert!(asked.waiting().await.is_empty());
    asked.assert_nothing_left();
}
