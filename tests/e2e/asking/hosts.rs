//! `unlisted: ask`.

use futures_util::future::join_all;

use super::*;
use crate::stub::*;

on_both_engines!(
    parallel_connections_make_one_question_and_the_answer_holds_for_that_session_on_every_replica
);

impl Asked {
    pub(super) async fn ask_about_hosts(&self, more: Value) {
        self.set(json!({}), overlaid(json!({"egress": {"unlisted": "ask"}}), more)).await;
    }

    pub(super) async fn asks_about(&self, host: &str) -> Value {
        self.approval_of(&self.sandbox.try_tunnel(host).await.err().unwrap()).await
    }
}

async fn parallel_connections_make_one_question_and_the_answer_holds_for_that_session_on_every_replica(
    engine: Engine,
) {
    let asked = Asked::on(engine, Origin::start().await).await;
    asked.ask_about_hosts(json!({"egress": {"wait": "1m"}})).await;
    let second = asked.server.launch.start().await;
    let sandboxes = [asked.sandbox.clone(), asked.sandbox.through(&second)];
    let host = asked.origin.at("new.test");
    let ways = [Way::Intercepted, Way::Plain, Way::InterceptedHttp2].repeat(2);
    let held =
        join_all(sandboxes.iter().cycle().zip(ways).map(|(sandbox, way)| sandbox.get(way, &host, "/")));
    let approve = async {
        let approval = asked.only_card().await;
        assert_has(&approval, json!({"kind": "host"}));
        assert_eq!(field(&approval, "Host"), "new.test");
        assert!(asked.dns.was_never_asked());
        assert_eq!(asked.answer(&approval, "approve").await.ok()["status"], "done");
        approval
    };

    let (replies, approval) = tokio::join!(held, approve);

    for reply in replies {
        reply.assert_ok();
    }
    assert_eq!((asked.origin.take().len(), asked.records("kind=approval_asked").await.len()), (6, 1));
    let refused = asked.sandbox.fetch(Way::Intercepted, &host, posted("/", &[], "x")).await;
    assert!(refused.outcome() == "403 request_not_allowed" && refused.text().contains("only downloads"));
    assert!(asked.origin.take().is_empty());

    answer(&asked.ana, &approval, json!({"decision": "approve", "access": "all"})).await.ok();
    assert_eq!(asked.answer(&approval, "approve").await.ok()["result"]["access"], "all");
    asked.sandbox.fetch(Way::EndToEnd, &host, posted("/", &[], "x")).await.assert_ok();

    asked.ask_about_hosts(json!({})).await;
    assert_eq!(asked.sandbox_with(anas(json!({}))).await.connect(&host).await, PENDING);
    for other in ["new.test:443", &asked.origin.at("sub.new.test")] {
        assert_eq!(asked.sandbox.connect(other).await, PENDING);
    }
    asked.set(json!({}), json!({})).await;
    assert_eq!(asked.sandbox.connect(&host).await, "403 host_not_allowed");
}

#[tokio::test]
async fn a_no_is_remembered_and_questions_are_capped() {
    let asked = Asked::new().await;
    asked.ask_about_hosts(json!({"limits": {"approvals": 2}})).await;
    let first = asked.asks_about("n0.test:443").await;
    assert_eq!(asked.asks_about("n0.test:80").await["id"], first["id"]);
    assert_says(&warnings(&asked.asks_about("xn--pple-43d.test:443").await), &["outside ASCII"]);
    assert_eq!(asked.sandbox.connect("n1.test:443").await, "403 too_many_approvals");
    for approval in asked.waiting().await {
        asked.answer(&approval, "reject").await.ok();
    }
    assert_eq!(asked.sandbox.connect("n0.test:80").await, "403 rejected");
    assert_eq!(asked.answer(&first, "approve").await.problem(), "409 not_pending");
    for number in 2..100 {
        asked.answer(&asked.asks_about(&format!("n{number}.test:443")).await, "reject").await.ok();
    }
    assert_eq!(asked.sandbox.connect("n100.test:443").await, "403 too_many_approvals");
    assert!(asked.waiting().await.is_empty() && asked.dns.was_never_asked());
}

#[tokio::test]
async fn what_a_rule_or_the_guard_refuses_never_asks_and_an_answer_opens_neither() {
    let asked = Asked::new().await;
    let policy =
        json!({"egress": {"deny": ["*.denied.test"]}, "after_private_read": {"network": "allowlist"}});
    asked.ask_about_hosts(policy).await;
    for (target, outcome) in [
        ("x.denied.test:443", "403 host_denied"),
        ("a.test:22", "403 port_not_allowed"),
        ("mail.test:25", "403 host_not_allowed"),
        ("127.0.0.9:443", "403 private_address"),
        ("localhost:443", "403 private_address"),
    ] {
        assert_eq!(asked.sandbox.connect(target).await, outcome, "{target}");
    }
    for (session, outcome) in [
        (json!({}), "403 approval_required"),
        (anas(json!({"private": true})), "403 host_not_allowed"),
        (anas(json!({"restrict": {"egress": {"allow": ["a.test"]}}})), "403 host_not_allowed"),
        (anas(json!({"restrict": {"egress": {"unlisted": "refuse"}}})), "403 host_not_allowed"),
    ] {
        assert_eq!(asked.sandbox_with(session).await.connect("new.test:443").await, outcome);
    }
    assert!(asked.waiting().await.is_empty() && asked.dns.was_never_asked());

    asked.dns.answer("inner.test", Answer::of(&["127.0.0.9"]));
    let host = asked.origin.at("new.test");
    for target in ["inner.test:443", &host] {
        asked.answer(&asked.asks_about(target).await, "approve").await.ok();
    }
    assert_eq!(asked.sandbox.connect("inner.test:443").await, "403 private_address");
    asked.sandbox.get(Way::Intercepted, &host, "/").await.assert_ok();
    asked.service.patch(&session_path(&asked.sandbox), json!({"private": true})).await.ok();
    assert_eq!(asked.sandbox.connect(&host).await, "403 host_not_allowed");
}

#[tokio::test]
async fn a_client_that_knows_of_no_proxy_gets_an_address_and_is_held_when_it_connects() {
    let origin = Origin::start().await;
    let world = World::with(with_stub).await;
    world
        .set_policy(json!({"egress": {"mode": "allowlist", "unlisted": "ask", "deny": ["denied.test"]}}))
        .await;
    let sandbox = world.sandbox_with(anas(json!({}))).await;
    world.operator().put(&format!("/v1/addresses/{BOUND}"), json!({"session": sandbox.id()})).await.ok();
    let asked = Asked { ana: person(&world, "ana").await, world, origin, sandbox };

    assert_eq!(look_up(&asked, BOUND, "new.test.", RecordType::A).await.1.len(), 1);
    assert_eq!(look_up(&asked, BOUND, "denied.test.", RecordType::A).await.0, ResponseCode::NXDomain);
    assert!(asked.waiting().await.is_empty());
    let mut socket = Socket::connect(BOUND, asked.server.listener("transparent")).await;
    let approve = async {
        let approval = asked.only_card().await;
        assert!(asked.dns.was_never_asked());
        asked.answer(&approval, "approve").await.ok();
    };
    let request = format!("GET / HTTP/1.1\r\nHost: {}\r\n\r\n", asked.origin.at("new.test"));
    tokio::join!(socket.ask(request), approve).0.assert_ok();
}

#[tokio::test]
async fn a_hosts_card_warns_of_private_data_that_was_read_later_and_its_answer_can_be_taken_back() {
    let asked = Asked::new().await;
    asked.ask_about_hosts(json!({"after_private_read": {"network": "keep"}})).await;
    let host = asked.origin.at("b.test");
    let approval = asked.asks_about(&host).await;
    asked.service.patch(&session_path(&asked.sandbox), json!({"private": true})).await.ok();
    let now = asked.ana.get(&approval_path(&approval)).await.ok();
    assert_says(&now["card"]["warnings"].to_string(), &["has read private data"]);

    answer(&asked.ana, &approval, json!({"decision": "approve", "access": "all"})).await.ok();
    asked.sandbox.fetch(Way::Plain, &host, get_with("/", &[])).await.assert_ok();
    asked.answer(&approval, "reject").await.ok();
    let refused = asked.sandbox.fetch(Way::Plain, &host, get_with("/", &[])).await;
    assert_eq!((refused.header("lockkeeper-denial"), asked.origin.take().len()), (Some("rejected"), 1));
}
