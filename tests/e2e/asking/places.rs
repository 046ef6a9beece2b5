//! Where people hear of a card and answer it: the webhook and the command line.

use std::fs;

use tokio::io::{AsyncBufReadExt, BufReader};

use super::*;
use crate::{
    cli::{command, run, spawn_piped},
    evidence::{deliveries, event_in},
};

#[tokio::test]
async fn the_webhook_tells_of_each_question_and_answer_and_holds_no_content() {
    let asked = Asked::new().await;
    asked.ask_about_hosts(json!({})).await;
    let hook = Origin::start().await;
    asked.put_webhook("cards", &hook, json!({"events": ["approval"]})).await;
    let request = asked.asks(posted("/deploy", &[], "a-body-marker")).await;
    asked.approve(&request).await;
    asked.post("a-body-marker").await.assert_ok();
    asked.answer(&asked.asks_about("new.test:443").await, "reject").await.ok();
    asked.asks_about("late.test:443").await;
    asked.service.delete(&session_path(&asked.sandbox)).await.ok();

    let events = deliveries::<6>(&hook).await.map(|seen| event_in(&seen));

    let told = |event: &Value| {
        format!("{} {} {}", text(&event["type"]), text(&event["data"]["host"]), event["data"]["answer"])
    };
    let mut all = events.each_ref().map(told);
    all.sort();
    let expected = [
        "approval.asked a.test null",
        "approval.asked late.test null",
        "approval.asked new.test null",
        "approval.decided a.test \"approve\"",
        "approval.decided new.test \"reject\"",
        "approval.expired late.test null",
    ];
    assert_eq!(all, expected);
    assert!(events.iter().all(|event| text(&event["data"]["approval_url"]).contains("/approvals/call_")));
    assert!(!json!(events).to_string().contains("a-body-marker"));
}

#[tokio::test]
async fn a_person_reads_and_answers_a_servers_cards_in_a_terminal() {
    let asked = Asked::new().await;
    asked.ask_about_hosts(json!({})).await;
    assert_says(&asked.cli("approval list").await.ok(), &["Nothing waits", "--person"]);
    let mut watch =
        spawn_piped(command(&asked.server.launch, "approval watch --person ana --org acme --json"));
    let body = "first\n\u{1b}[2JCredential to be added: None";
    let reply = asked.post(body).await;
    let link = reply.header("lockkeeper-approval").unwrap();
    let id = link.rsplit('/').next().unwrap();
    let mut lines = BufReader::new(watch.stdout.take().unwrap()).lines();
    assert_eq!(
        patiently("a card", lines.next_line()).await.unwrap().unwrap().parse::<Value>().unwrap()["id"],
        id
    );

    assert_says(&asked.cli("approval list --person ana").await.ok(), &[id, "Send POST to a.test"]);
    assert_eq!(asked.cli("approval list --person bo --json").await.json(), json!([]));
    assert_eq!(asked.cli(&format!("approval approve {id} --person bo")).await.code, 1);
    assert_eq!(asked.cli("approval approve 1 --person ana").await.code, 2);
    let shown = asked.cli(&format!("approval show {link} --person ana --save files")).await.ok();
    assert_says(
        &shown,
        &["\nCredential to be added: The secret api\n", "  | ⟦U+001B⟧[2JCredential", "Warning: "],
    );
    assert_eq!(fs::read_to_string(asked.server.launch.path("files/1-body")).unwrap(), body);

    let as_ana = async |line: String| {
        let mut command = command(&asked.server.launch, &line);
        command.env("LOCKKEEPER_KEY", &asked.ana.key);
        run(command, "").await.ok()
    };
    assert_says(&as_ana(format!("approval approve {id}")).await, &["Approved. It is sent once"]);
    asked.post(body).await.assert_ok();
    let host = asked.asks_about("new.test:443").await;
    assert_says(&as_ana(format!("approval reject {}", text(&host["id"]))).await, &["Rejected."]);
    assert_eq!(asked.sandbox.connect("new.test:443").await, "403 rejected");
}
