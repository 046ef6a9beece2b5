//! Searching, signing and exporting a trail of ten million records. It needs 6 GB of disk.
//!
//! `cargo bench --bench trail`. See docs/performance.md for the method.

#![expect(clippy::indexing_slicing, clippy::unwrap_used, reason = "a benchmark fails by panicking")]

use std::{
    process::Stdio,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use lockkeeper_policy::{
    Actor, ActorKind, CallFacts, CallStatus, Decision, End, Kind, Labels, OrgId, Record,
};
use lockkeeper_store::{Batch, Location, Store};
use lockkeeper_testkit::{Api, Launch, Server, figures::spread, process::resident_kib};
use serde_json::json;

const RECORDS: u64 = 10_000_000;
const DAYS: u32 = 30;
const DAY: Duration = Duration::from_secs(86_400);
const ROUNDS: u32 = 9;

#[tokio::main]
async fn main() {
    // Nothing is dialled, so nothing asks this name server.
    let mut launch = Launch::new(env!("CARGO_BIN_EXE_lockkeeper"), ([127, 0, 0, 1], 53).into());
    launch.settings["log"] = json!({});
    let mut server = launch.start().await;
    let made = server.operator().post("/v1/orgs", json!({"name": "acme"})).await.ok();
    server.terminate();
    server.wait().await;
    let (org, first) = (OrgId::from(made["id"].as_str().unwrap().to_owned()), Timestamp::now() - DAY * DAYS);
    let store = Store::open(Location::Sqlite(&launch.path("data"))).await.unwrap();
    fill(&store, &org, first).await;

    let (began, server) = (Instant::now(), launch.start().await);
    while !store.unsigned_chains().await.unwrap().is_empty()
        || !store.unwatched_chains().await.unwrap().is_empty()
    {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    println!("Signed and watched {RECORDS} records in {:.0} s.\n", began.elapsed().as_secs_f64());
    search(&server.with_key(made["admin_key"].as_str().unwrap()), first).await;
    export(&server);
}

/// Batches of 1 to 100 records, of the five sessions that are at work at the time.
async fn fill(store: &Store, org: &OrgId, first: Timestamp) {
    let (mut rng, mut batches, mut left) = (fastrand::Rng::with_seed(1), Vec::new(), 0);
    for n in 0..RECORDS {
        if left == 0 {
            if batches.len() == 1000 {
                store.append(&std::mem::take(&mut batches)).await.unwrap();
            }
            batches.push(Batch::new(org.clone()));
            left = rng.u32(1..=100);
        }
        left -= 1;
        let number = n / 500 + rng.u64(..5);
        let (session, actor) = (
            format!("ses_{number:020}").into(),
            Actor { kind: ActorKind::Agent, id: format!("agent{}", number % 200) },
        );
        let (labels, path) = (
            Labels::from([("team".into(), format!("t{}", number % 50))]),
            format!("/packages/{}/-/1.0.{n}.tgz", rng.u32(..)),
        );
        // A few hosts get most requests, and 2,000 get the rest.
        let host =
            format!("h{}.example.org", if rng.u32(..10) == 0 { rng.u32(..2000) } else { rng.u32(..5) });
        let call = rng.u32(..1000).eq(&0).then(|| CallFacts {
            call: format!("call_{n}").into(),
            tool: "m365_mail_read".into(),
            effect: None,
            outcome: CallStatus::Done,
            recipients: Vec::new(),
            attachments: Vec::new(),
            digest: None,
            approved_by: None,
        });
        let is_refused = rng.u32(..1000) == 0;
        batches.last_mut().unwrap().push(&Record {
            session: Some(&session),
            actor: Some(&actor),
            labels: Some(&labels),
            host: Some(&host),
            port: Some(443),
            method: Some("GET"),
            path: Some(&path),
            decision: if is_refused { Decision::Deny } else { Decision::Allow },
            code: is_refused.then_some("host_not_allowed"),
            rule: Some("allow *.example.org"),
            source: Some([10, 0, 0, 2].into()),
            address: Some([192, 0, 2, 1].into()),
            status: Some(200),
            call: call.as_ref(),
            bytes_up: rng.u64(300..900),
            bytes_down: rng.u64(..500_000),
            duration_ms: Some(rng.u64(..300)),
            end: Some(End::Complete),
            ..Record::new(
                first + (DAY * DAYS).mul_f64(n as f64 / RECORDS as f64),
                if call.is_some() { Kind::Call } else { Kind::Request },
            )
        });
    }
    store.append(&batches).await.unwrap();
}

async fn search(admin: &Api, first: Timestamp) {
    // Each round has its own days and its own value, and so reads batches that no round before it has.
    type Query = fn(u32) -> String;
    let rows: [(&str, Query, usize); 11] = [
        ("No filter", |_| "audit?".into(), 100),
        (
            "Session",
            |day| {
                format!(
                    "audit?session=ses_{:020}",
                    (u64::from(day) * 2 + 1) * RECORDS / 500 / 2 / u64::from(DAYS)
                )
            },
            100,
        ),
        ("Label", |day| format!("audit?label=team=t{day}"), 100),
        ("Actor", |day| format!("audit?actor=agent{day}"), 100),
        ("Host, a common one", |_| "audit?host=h1.example.org".into(), 100),
        ("Host, one record in 20,000", |day| format!("audit?host=h{}.example.org", 100 + day), 80),
        ("Host that is not there", |_| "audit?host=absent.example.org".into(), 0),
        ("Tool", |_| "audit?tool=m365_mail_read".into(), 100),
        ("Decision", |_| "audit?decision=deny".into(), 100),
        ("Code", |_| "audit?code=host_not_allowed".into(), 100),
        ("Totals by host", |_| "audit/totals?by=host".into(), 100),
    ];
    println!("| First page, for seven days | ms |\n|---|--:|");
    for (title, query, fewest) in rows {
        let mut times = Vec::new();
        for day in (0..ROUNDS).map(|round| round * 5 / 2) {
            let (since, began) = (first + DAY * day, Instant::now());
            let reply =
                admin.get(&format!("/v1/{}&since={since}&until={}", query(day), since + DAY * 7)).await;
            times.push(began.elapsed().as_secs_f64() * 1e3);
            assert!(reply.ok()["items"].as_array().unwrap().len() >= fewest, "{title}");
        }
        println!("| {title} | {} |", spread(times.into_iter(), 1));
    }
}

fn export(server: &Server) {
    let (began, command) = (Instant::now(), |line: &str| {
        let mut command = server.launch.command();
        command.args(line.split(' ')).stdout(Stdio::piped());
        command
    });
    let mut export = command("audit export --org acme").spawn().unwrap();
    let mut verify = command("audit verify - --json").stdin(export.stdout.take().unwrap()).spawn().unwrap();
    let (before, mut most) = (resident_kib(server.pid()), 0.0_f64);
    while verify.try_wait().unwrap().is_none() {
        most = most.max(resident_kib(server.pid()));
        std::thread::sleep(Duration::from_millis(100));
    }
    let verdict: serde_json::Value =
        serde_json::from_slice(&verify.wait_with_output().unwrap().stdout).unwrap();
    assert!(export.wait().unwrap().success() && verdict["verified"]["records"].as_u64() > Some(RECORDS));
    let (seconds, [before, most]) = (began.elapsed().as_secs_f64(), [before, most].map(|kib| kib / 1024.0));
    println!(
        "\nExported and verified in {seconds:.0} s. The server held {before:.0} MiB before, and {most:.0} MiB at most."
    );
}
