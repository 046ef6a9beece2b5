//! An approved request is sent at most once.

use futures_util::future::join_all;
use tokio::sync::mpsc;

use super::*;

on_both_engines!(
    retries_on_two_replicas_send_once,
    a_request_that_a_killed_replica_was_sending_is_not_sent_again
);

async fn retries_on_two_replicas_send_once(engine: Engine) {
    let asked = Asked::on(engine, Origin::start().await).await;
    let second = asked.server.launch.start().await;
    let sandboxes = [asked.sandbox.clone(), asked.sandbox.through(&second)];
    let host = asked.host();
    let burst = async |body: &str| {
        let each = sandboxes.iter().cycle().take(8);
        let replies =
            join_all(each.map(|sandbox| sandbox.fetch(Way::Intercepted, &host, posted("/", &[], body))));
        Vec::from_iter(replies.await.iter().map(Reply::outcome))
    };
    assert_eq!(burst("retried").await, [PENDING; 8]);
    asked.approve(&asked.only_card().await).await;
    let outcomes = burst("retried").await;
    assert_eq!(outcomes.iter().filter(|outcome| *outcome == "200").count(), 1, "{outcomes:?}");
    assert_eq!(asked.origin.only().body, b"retried");
    for late in asked.waiting().await {
        asked.answer(&late, "reject").await.ok();
    }

    // A client that the other replica holds is woken by an answer at this one.
    asked.hold_clients().await;
    asked.at(&second).admin.post("/v1/policy/check", json!({"url": "a.test"})).await.ok();
    let held = sandboxes[1].fetch(Way::Intercepted, &host, posted("/", &[], "held"));
    tokio::join!(held, async { asked.approve(&asked.only_card().await).await }).0.assert_ok();
    assert_eq!(asked.origin.only().body, b"held");
}

async fn a_request_that_a_killed_replica_was_sending_is_not_sent_again(engine: Engine) {
    let (arrived, mut arrivals) = mpsc::unbounded_channel();
    let silent = Origin::scripted(move |mut socket: Socket| {
        let arrived = arrived.clone();
        async move {
            arrived.send(socket.read_head().await).unwrap();
            socket.read_to_end().await;
        }
    });
    let mut asked = Asked::on(engine, silent.await).await;
    let restart = async |asked: &mut Asked| {
        asked.world.server.kill();
        asked.world.start_again().await;
        asked.sandbox = asked.sandbox.through(&asked.server);
        asked.ana = asked.server.with_key(&asked.ana.key);
    };
    let approval = asked.asks(posted("/deploy", &[], "v2")).await;
    asked.approve(&approval).await;
    restart(&mut asked).await;

    tokio::select! {
        reply = asked.post("v2") => panic!("{}", reply.everything()),
        head = arrivals.recv() => assert!(head.unwrap().starts_with("POST /deploy ")),
    }
    restart(&mut asked).await;

    assert_says(&warnings(&asked.asks(posted("/deploy", &[], "v2")).await), &["a second time"]);
    asked.until_status(&approval, "unknown").await;
    assert!(arrivals.is_empty());
}

#[tokio::test]
async fn an_approved_put_is_not_repeated_when_its_connection_dies() {
    let (arrived, mut arrivals) = mpsc::unbounded_channel();
    let dying = Origin::scripted(move |mut socket: Socket| {
        let arrived = arrived.clone();
        async move {
            let mut head = socket.read_head().await;
            if head.starts_with("GET") {
                socket.send("HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok").await;
                head = socket.read_head().await;
            }
            arrived.send(head).ok();
        }
    });
    let asked = Asked::on(Engine::Sqlite, dying.await).await;
    let put = || Request::put("/file").body(full("small")).unwrap();
    let approval = asked.asks(put()).await;
    asked.approve(&approval).await;
    asked.send(get_with("/", &[])).await.assert_ok();

    assert_eq!(asked.send(put()).await.outcome(), "502 upstream_failed");

    asked.until_status(&approval, "unknown").await;
    assert!(arrivals.recv().await.unwrap().starts_with("PUT /file ") && arrivals.is_empty());
}
